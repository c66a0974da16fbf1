"""The export draws data at their positions, and lays out texts legibly at any size."""

import numpy as np
import plotly.graph_objects as go
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nichelens.dashboard.figures.axes import build_category_axis
from nichelens.dashboard.maps.facet_arrangement import FacetSpec
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.printing.composition import Panel, compose_page, list_page_notes
from nichelens.dashboard.printing.drawing import POINTS_PER_MM, Markers, Shape
from nichelens.dashboard.printing.maps import MapChart
from nichelens.dashboard.style import escape_text
from nichelens.data.core.groups import Groups
from nichelens.data.figure_layouts import FigureFormat, Titles
from nichelens.data.runtime.errors import NichelensError
from tests.figures.helpers import build_plot_panel, compose_plot, list_items, list_layout_faults, list_text_outlines

RED, BLUE = (1, 0, 0, 1), (0, 0, 1, 1)


def get_text_centres(page):
    return {text: np.array(outline.centroid.coords[0]) for text, outline in list_text_outlines(page)}


def get_filled_bounds(page, colour):
    vertices = np.concatenate(
        [shape.path.vertices + offset for shape, offset in list_items(page, Shape) if shape.fill == colour]
    )
    return vertices.min(axis=0), vertices.max(axis=0)


def build_bar_figure(names):
    bars = go.Bar(x=np.arange(len(names)) + 1, y=np.arange(len(names)), orientation="h")
    return go.Figure(bars, {"xaxis": {"title": "Cells"}, "yaxis": build_category_axis(names, 200)})


@pytest.mark.parametrize(
    ("axis_type", "x", "labels"), [("linear", [0, 20], ["0", "20"]), ("log", [1, 1000], ["1", "1,000"])]
)
def test_markers_lie_at_the_ticks_of_their_values(axis_type, x, labels):
    layout = {"xaxis": {"type": axis_type}, "yaxis": {"tickformat": ".0%", "autorange": "reversed"}}
    page = compose_plot(go.Figure(go.Scatter(x=x, y=[0.2, 0.6], mode="markers"), layout))
    ((markers, offset),), centres = list_items(page, Markers), get_text_centres(page)
    expected = [
        (centres[x_label][0], centres[y_label][1]) for x_label, y_label in zip(labels, ["20%", "60%"], strict=True)
    ]
    np.testing.assert_allclose(markers.points + offset, expected, atol=0.3)
    assert centres["20%"][1] < centres["60%"][1]


@pytest.mark.parametrize("mode", ["stack", "group"])
def test_bars_are_stacked_or_grouped(mode):
    bars = [go.Bar(x=["A"], y=[value], marker_color=colour) for value, colour in ((1, "red"), (3, "blue"))]
    page = compose_plot(go.Figure(bars, {"barmode": mode}))
    (red_start, red_end), (blue_start, blue_end) = (get_filled_bounds(page, colour) for colour in (RED, BLUE))
    assert (blue_end - blue_start) / (red_end - red_start) == pytest.approx([1, 3])
    expected_corner = (red_start[0], red_start[1]) if mode == "stack" else (red_end[0], red_end[1])
    assert (blue_start[0], blue_end[1]) == pytest.approx(expected_corner)


def test_heatmap_entry_lies_at_its_row_and_column():
    heatmap = go.Heatmap(
        z=[[0, 0, 1], [0, np.nan, 0]], x=list("ABC"), y=list("PQ"), colorscale=["blue", "red"], showscale=False
    )
    page = compose_plot(go.Figure(heatmap))
    centres = get_text_centres(page)
    assert np.mean(get_filled_bounds(page, RED), axis=0) == pytest.approx((centres["C"][0], centres["P"][1]), abs=0.3)


def test_dot_legend_shrinks_with_the_dots():
    names = [f"Gene{index}" for index in range(30)]
    dots = go.Scatter(x=np.arange(30), y=np.zeros(30), mode="markers", marker_size=[18] * 30, showlegend=False)
    entry = go.Scatter(x=[None], y=[None], mode="markers", name="100%", marker_size=18, showlegend=True)
    page = compose_plot(
        go.Figure([dots, entry], {"xaxis": build_category_axis(names), "yaxis": build_category_axis(["T"])}),
        width_mm=89,
    )
    (markers, _), (swatch, _) = list_items(page, Markers)
    assert swatch.diameters[0] == pytest.approx(markers.diameters[0])
    assert markers.diameters[0] <= np.diff(markers.points[:, 0]).min()


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.integers(1, 70),
    st.integers(1, 60),
    st.floats(50, 300),
    st.none() | st.floats(50, 200),
    st.sampled_from([5, 7, 8.5, 10]),
)
def test_page_has_the_requested_size_and_no_overlapping_text(row_count, name_length, width_mm, height_mm, font_size_pt):
    names = [f"{'Wide ' * 12:.{name_length}}{index}" for index in range(row_count)]
    page = compose_plot(build_bar_figure(names), width_mm=width_mm, height_mm=height_mm, font_size_pt=font_size_pt)
    assert page.width == pytest.approx(width_mm * POINTS_PER_MM)
    assert page.height == pytest.approx(height_mm * POINTS_PER_MM if height_mm else page.drawing.bounds.height + 3)
    assert list_layout_faults(page) == []
    sizes = {run.text: run.size for run in page.drawing.iter_texts()}
    assert sizes["Cells"] == font_size_pt == max(sizes.values())
    assert bool(page.drawing.notes) == (not set(names) <= set(sizes))


@pytest.mark.parametrize(("name_length", "expected_mm"), [(10, 89), (60, 183)])
def test_automatic_width_is_one_column_if_labels_fit(name_length, expected_mm):
    assert compose_plot(build_bar_figure(["N" * 5 + "n" * name_length])).width == pytest.approx(
        expected_mm * POINTS_PER_MM
    )


def test_labels_of_close_points_do_not_overlap():
    x, y = np.random.default_rng(0).normal(size=(2, 12))
    annotations = [{"x": x[index], "y": y[index], "text": f"Gene{index}", "xshift": 9} for index in range(12)]
    layout = {"annotations": annotations, "xaxis": {"range": [-9, 9]}, "yaxis": {"range": [-9, 9]}}
    page = compose_plot(go.Figure(go.Scatter(x=x, y=y, mode="markers"), layout), width_mm=89)
    assert list_layout_faults(page) == []
    assert sum(run.text.startswith("Gene") for run in page.drawing.iter_texts()) == 12


def test_edited_titles_replace_or_remove_the_defaults_and_stay_literal():
    figure = go.Figure(go.Scatter(x=[1], y=[1]), {"xaxis": {"title": "Old x"}, "yaxis": {"title": "Old y"}})
    page = compose_page([build_plot_panel(figure, title="<b>$x$</b>", x_title="a &amp; b", y_title="")], FigureFormat())
    texts = {run.text for run in page.drawing.iter_texts()}
    assert {"<b>$x$</b>", "a &amp; b"} <= texts
    assert not {"Old x", "Old y"} & texts


def test_zoom_of_the_browser_limits_the_markers():
    panel = build_plot_panel(go.Figure(go.Scatter(x=[1, 2, 9], y=[1, 2, 3], mode="markers")), view={"xaxis": (0, 3)})
    assert len(list_items(compose_page([panel], FigureFormat()), Markers)[0][0].points) == 2


def test_panels_fill_the_grid_by_span_and_share_equal_legends():
    def build_panel(name, span=1):
        return build_plot_panel(go.Figure(go.Bar(y=[1], name=escape_text(name), showlegend=True)), span=span)

    panels = [build_panel("Shared"), build_panel("Shared"), build_panel("Wide", 2), build_panel("Last")]
    page = compose_page(panels, FigureFormat(column_count=3, letter_case="upper"))
    a, b, c, d = (get_text_centres(page)[letter] for letter in "ABCD")
    assert (a[1], c[1], a[0]) == pytest.approx((b[1], d[1], c[0]), abs=0.1)
    assert d[0] - c[0] == pytest.approx(2 * (b[0] - a[0]), abs=0.1)
    assert [run.text for run in page.drawing.iter_texts()].count("Shared") == 1
    assert list_layout_faults(page) == []


def test_titles_of_many_small_sections_do_not_overlap():
    sections = Groups(np.arange(216) // 2, tuple(f"0415_M{index}_S" for index in range(108)))
    positions = np.tile([[0.0, 0], [1, 1]], (108, 1)) * np.where(sections.codes == 20, 9, 1)[:, None]
    chart = MapChart(MapSpec("", FacetSpec("small sections", positions, sections), []))
    page = compose_page([Panel(chart, Titles(), Titles())], FigureFormat(width_mm=183))
    assert len(list(page.drawing.iter_texts())) == 108
    assert list_layout_faults(page) == []


def test_unsupported_features_are_reported():
    panel = build_plot_panel(go.Figure(go.Scatter(y=[1, 2], line_shape="spline", marker_gradient_type="radial")))
    (note,) = list_page_notes(compose_page([panel], FigureFormat()), [panel])
    assert "'line.shape', 'marker.gradient.type'" in note
    with pytest.raises(NichelensError, match="'pie' trace"):
        build_plot_panel(go.Figure(go.Pie(values=[1])))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"font_size_pt": 4.9}, "font size must be from 5 to 24 pt, not 4.9"),
        ({"width_mm": float("nan")}, "width must be from 30 to 300 mm"),
        ({"dpi": 10**6}, "resolution must be from 72 to 1,200 dpi"),
        ({"width_mm": 30, "height_mm": 20, "font_size_pt": 24}, "does not fit"),
    ],
)
def test_impossible_format_is_refused(arguments, expected):
    with pytest.raises(NichelensError, match=expected):
        compose_plot(build_bar_figure(["A", "B"]), **arguments)
