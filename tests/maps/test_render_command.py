"""`nichelens render` draws cells at their known positions, and rejects invalid options."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

from nichelens.dashboard.cli import main
from nichelens.dashboard.maps.colormap import encode_values
from nichelens.dashboard.maps.layers import CellLayer, LineLayer, MarkerLayer, RareCellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.printing.map_image import render_map_png
from nichelens.dashboard.style import parse_hex_colour
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.editing.orientation import orient_sections
from tests.builders import build_imported_dataset, simulate_striped_tissue

# One cell of each type. The first three are in the section "left", and the last is in "right".
POSITIONS = np.array([[1020.0, 510.0], [1180.0, 530.0], [1100.0, 590.0], [1100.0, 550.0]])
TYPE_NAMES = ["A", "$B$", "_C", "D"]
REGION_OPTIONS = ["--section", "left", "--region", 1000, 500, 1200, 600]


def add_four_cells(library, *, y_down=False):
    columns = {
        "sample": pd.Categorical(["left", "left", "left", "right"]),
        "cell_type": pd.Categorical(TYPE_NAMES),
        "area": [1.0, 2.0, 3.0, 4.0],
    }
    counts = np.array([[0, 9], [9, 1], [0, 9], [0, 9]])
    imported = build_imported_dataset(counts, POSITIONS, columns, section="sample", label="cell_type")
    return library.add_dataset(replace(imported, y_down=y_down), "tissue")


def invoke_render(library, path, *options):
    return CliRunner().invoke(main, ["render", "tissue", *map(str, [path, "--library", library.directory, *options])])


def render_pixels(library, tmp_path, *options):
    """Return the height x width x 3 pixels that the command writes."""
    result = invoke_render(library, tmp_path / "map.png", *options)
    assert result.exit_code == 0, result.output
    return np.array(Image.open(tmp_path / "map.png"))


def find_centroid(pixels, colour):
    """Return the mean x and y of the pixels with a colour, measured from the top left corner; None without any."""
    rows, columns = np.nonzero((np.asarray(pixels) == parse_hex_colour(colour)).all(axis=2))
    return (columns.mean() + 0.5, rows.mean() + 0.5) if len(rows) else None


@pytest.mark.parametrize("y_down", [False, True])
@pytest.mark.parametrize("width_px", [400, 1234, 3000])
def test_bare_region_maps_positions_to_pixels_within_one_pixel(library, tmp_path, y_down, width_px):
    dataset = add_four_cells(library, y_down=y_down)
    pixels = render_pixels(library, tmp_path, *REGION_OPTIONS, "--bare", "--width", width_px)
    assert pixels.shape == (width_px // 2, width_px, 3)
    colours, px_per_um = get_column_colours(dataset), width_px / 200
    for name, (x, y) in zip(TYPE_NAMES[:3], POSITIONS[:3], strict=True):
        expected = (x - 1000) * px_per_um, (y - 500 if y_down else 600 - y) * px_per_um
        assert find_centroid(pixels, colours[name]) == pytest.approx(expected, abs=1)
    assert find_centroid(pixels, colours["D"]) is None


def test_region_ignores_saved_orientation_and_whole_section_applies_it(library, tmp_path):
    dataset = add_four_cells(library)
    expected = render_pixels(library, tmp_path, *REGION_OPTIONS, "--bare", "--width", 400)
    orient_sections(dataset, "measured", ["left"], degrees=90)
    np.testing.assert_array_equal(render_pixels(library, tmp_path, *REGION_OPTIONS, "--bare", "--width", 400), expected)
    assert render_pixels(library, tmp_path, "--section", "left", "--bare", "--width", 400).shape == (800, 400, 3)


@pytest.mark.parametrize(("colour", "brightest_index"), [("Gene0", 1), ("area", 2)])
def test_colour_option_accepts_gene_or_numeric_column(library, tmp_path, colour, brightest_index):
    add_four_cells(library)
    pixels = render_pixels(library, tmp_path, *REGION_OPTIONS, "--bare", "--width", 200, "--colour", colour)
    brightness = [pixels[int(600 - y), int(x - 1000)].sum() for x, y in POSITIONS[:3]]
    assert np.argmax(brightness) == brightest_index


def test_default_image_adds_title_legend_and_scale_bar(library, tmp_path):
    dataset = add_four_cells(library)
    pixels = render_pixels(library, tmp_path, *REGION_OPTIONS, "--width", 416)  # with two margins of 8 pixels
    colours, top = get_column_colours(dataset), 29
    title, plot_area, scale_bar_strip, legend = np.split(pixels, [top, top + 200, top + 218])
    assert title.min() < 100
    assert find_centroid(plot_area, colours["A"]) == pytest.approx((8 + 2 * 20, 2 * 90), abs=1)
    assert all(find_centroid(legend, colour) for colour in colours.values())
    dark_pixel_counts = (scale_bar_strip[:, :110].max(axis=2) < 60).sum(axis=1)  # left of the bar's label
    assert dark_pixel_counts.max() == pytest.approx(100, abs=1)  # 50 µm at 2 pixels per µm


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--colour", "Nothing"], "--colour 'Nothing' is neither a column nor a gene"),
        (["--section", "middle"], "--section 'middle' is not in tissue"),
        (["--layers", "cells,stain"], "--layers has no layer 'stain'"),
        (["--layout", "predicted"], "predicted"),
        (["--region", 0, 0, 10, 10], "Add --section"),
        (["--section", "left", "--region", 10, 0, 10, 10], "X0 < X1"),
        (["--section", "left", "--region", 0, 0, "inf", 10], "X0 < X1"),
        (["--section", "left", "--region", 0, 0, 1, 1e6], "exceeds the limit"),
        (["--width", 0], "--width"),
    ],
)
def test_invalid_option_gives_message_and_writes_no_file(library, tmp_path, options, expected):
    add_four_cells(library)
    result = invoke_render(library, tmp_path / "map.png", *options)
    assert isinstance(result.exception, SystemExit)
    assert expected in result.output
    assert not (tmp_path / "map.png").exists()


def test_dissociated_dataset_is_rejected(library, tmp_path):
    library.add_dataset(simulate_striped_tissue(50, spatial=False), "tissue")
    result = invoke_render(library, tmp_path / "map.png")
    assert isinstance(result.exception, SystemExit)
    assert "positions" in result.output


def test_layers_are_drawn_in_order_at_their_section_coordinates(library):
    dataset = library.add_dataset(simulate_striped_tissue(200, n_sections=1), "tissue")
    positions, is_first = dataset.layout().positions, np.arange(200) == 0
    encoding = encode_values("value", is_first.astype(float))
    marker = MarkerLayer(np.array([[100.0, 200.0]]), 0, colour="#ff0000", size_px=9)
    line = LineLayer(np.array([[50.0, 200.0], [150.0, 200.0]]), 0, colour="#0000ff", width_px=15, has_arrows=True)

    def render_layers(*layers):
        spec = MapSpec.from_layout("", dataset, layers)
        (left, bottom), (right, top) = spec.grid.facets[0].to_plane(np.array([[0, 0], [400, 300]]))
        png = render_map_png(replace(spec, viewport=(left, right, bottom, top)), width_px=400, bare=True)
        return Image.open(io.BytesIO(png))

    marker_on_top = render_layers(CellLayer(encoding), line, marker)
    assert find_centroid(marker_on_top, "#ff0000") == pytest.approx((100, 100), abs=1)
    assert find_centroid(render_layers(marker, line), "#ff0000") is None
    rare_cells = render_layers(RareCellLayer(encoding, is_first))
    assert find_centroid(rare_cells, encoding.palette[-1]) == pytest.approx(
        (positions[0, 0], 300 - positions[0, 1]), abs=1
    )
