"""The files that the command and the Python API write, as independent programs read them."""

import io
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest
from click.testing import CliRunner
from PIL import Image

from nichelens.dashboard.api import FigureFormat, Panel, get_source_data, list_figures, save_figure
from nichelens.dashboard.cli import main
from nichelens.dashboard.printing.drawing import Box, Drawing, Page, Raster
from nichelens.dashboard.printing.figure_files import encode_figure
from nichelens.dashboard.printing.files import encode_pages
from nichelens.dashboard.style import parse_hex_colour
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.editing.orientation import orient_sections
from nichelens.models.api import Workspace
from tests.builders import simulate_striped_tissue
from tests.figures.helpers import build_plot_panel, run_poppler

TYPE_NAMES = ["$T_reg$", "<b>γδ</b> & co", "=1+1", "Т-клетка"]
MAP_LINK = "explore?beside=none&section=s0"


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    imported, workspace = simulate_striped_tissue(600), Workspace(tmp_path_factory.mktemp("library"), quiet=True)
    imported.columns["cell_type"] = imported.columns["cell_type"].cat.rename_categories(TYPE_NAMES)
    workspace.library.add_dataset(imported, "tissue")
    return workspace["tissue"]


def invoke_figure(atlas, *arguments):
    return CliRunner().invoke(main, ["figure", *map(str, arguments), "--library", str(atlas.library.directory)])


def test_pdf_has_exact_size_embedded_fonts_real_text_and_sharp_cells(atlas, tmp_path):
    path = tmp_path / "figure.pdf"
    options = "--width", 180, "--height", 70, "--font-size", 6, "--dpi", 100, "--title", "Stripes"
    assert invoke_figure(atlas, path, MAP_LINK, "colocalization", *options).exit_code == 0
    size = re.search(r"Page size: +([\d.]+) x ([\d.]+)", run_poppler("pdfinfo", path)).groups()
    assert np.array(size, float) * 25.4 / 72 == pytest.approx([180, 70], abs=0.01)
    fonts = run_poppler("pdffonts", path).splitlines()[2:]
    assert fonts
    assert all(re.search(r"LiberationSans\S* +CID TrueType +\S+ +yes yes yes", line) for line in fonts)
    text = run_poppler("pdftotext", "-raw", path, "-")
    assert all(expected in text for expected in [*TYPE_NAMES, "Stripes", "µm", "Neighbourhood enrichment"])
    outline = run_poppler("pdftohtml", "-xml", "-i", "-stdout", "-zoom", 1, path)
    assert set(re.findall(r'<fontspec id="\d+" size="(\d+)"', outline)) == {"6", "7"}  # the letters are 1 pt larger
    (image,) = [
        line.split() for line in run_poppler("pdfimages", "-list", path).splitlines() if " image  " in line[:20]
    ]
    assert min(int(image[-4]), int(image[-3])) >= 300


def test_png_and_pdf_show_cells_and_scale_bar_to_scale(atlas, tmp_path):
    for suffix in "png", "pdf":
        save_figure(atlas, Panel(MAP_LINK, title=""), tmp_path / f"map.{suffix}", FigureFormat(width_mm=127, dpi=200))
    run_poppler("pdftoppm", "-r", 200, "-png", "-singlefile", tmp_path / "map.pdf", tmp_path / "from-pdf")
    assert Image.open(tmp_path / "map.png").info["dpi"] == pytest.approx((200, 200), abs=0.01)
    cells = get_source_data(atlas, MAP_LINK)
    expected_um = cells.groupby("cell_type")[["x (µm)", "y (µm)"]].mean().loc[TYPE_NAMES].to_numpy()
    colours = get_column_colours(atlas.dataset)
    for name in "map", "from-pdf":
        pixels = np.array(Image.open(tmp_path / f"{name}.png").convert("RGB"), int)
        assert pixels.shape[1] == pytest.approx(1000, abs=1)
        dark_counts = (pixels.max(axis=2) < 60).cumsum(axis=1)[:, 300]
        map_pixels = pixels[: dark_counts.argmax() - 10, :850]
        centres_px = np.array(
            [
                np.argwhere((np.abs(map_pixels - parse_hex_colour(colours[name])) < 3).all(axis=2)).mean(axis=0)
                for name in TYPE_NAMES
            ]
        )
        bar_row = pixels[dark_counts.argmax()].max(axis=1) < 60
        bar_length_px = np.argmin(bar_row[bar_row.argmax() :])
        px_per_um = np.polyfit(expected_um[:, 0], centres_px[:, 1], 1)[0]
        assert bar_length_px / px_per_um == pytest.approx(50, rel=0.03)
        assert np.corrcoef(expected_um[:, 1], -centres_px[:, 0])[0, 1] > 0.9  # not upside down


def test_svg_has_literal_text_and_names_the_axes_of_an_embedding(atlas, tmp_path):
    save_figure(atlas, "explore#beside", tmp_path / "umap.svg")
    texts = {text.text for text in ElementTree.parse(tmp_path / "umap.svg").findall(".//{*}text")}
    assert texts == {"UMAP: cell type", "UMAP 1", "UMAP 2", *TYPE_NAMES}


@pytest.mark.parametrize(("options", "expected"), [([], (255, 255, 255)), (["--theme", "dark"], (0x1B, 0x20, 0x27))])
def test_background_is_light_unless_requested(atlas, tmp_path, options, expected):
    invoke_figure(atlas, tmp_path / "map.png", MAP_LINK, "--dpi", 72, *options)
    assert Image.open(tmp_path / "map.png").getpixel((0, 0)) == expected


def test_map_data_has_the_cells_in_their_own_coordinates(library):
    imported = simulate_striped_tissue(100)
    orient_sections(library.add_dataset(imported, "tissue"), "measured", ["s0"], degrees=90)
    table = get_source_data(Workspace(library.directory, quiet=True), MAP_LINK)
    is_visible = (imported.columns["sample"] == "s0").to_numpy()
    assert table["cell"].tolist() == imported.cell_ids[is_visible].tolist()
    assert table["cell_type"].tolist() == imported.columns["cell_type"][is_visible].tolist()
    np.testing.assert_allclose(table[["x (µm)", "y (µm)"]], imported.positions[is_visible], atol=1e-3)


def test_zip_has_one_table_per_panel_with_the_plotted_values(atlas, tmp_path):
    save_figure(atlas, [Panel(MAP_LINK, title="../Map"), Panel("genes#dots", title="Dots")], tmp_path / "data.zip")
    with zipfile.ZipFile(tmp_path / "data.zip") as archive:
        assert archive.namelist() == ["a_Map.csv", "b_Dots.csv"]
        dots = pd.read_csv(io.BytesIO(archive.read("b_Dots.csv"))).set_index(["group", "gene"])
    imported = simulate_striped_tissue(600)
    is_expressed = imported.values.toarray()[imported.columns["cell_type"] == "Type 2", 0] > 0
    assert dots.loc[("'=1+1", "Gene0"), "fraction_expressing"] == pytest.approx(is_expressed.mean())


def test_table_of_traces_names_series_categories_and_intervals():
    trace = go.Scatter(x=["A", "B"], y=[1, 2], name="Mean", error_y={"array": [0.5, 1], "arrayminus": [0, 0.25]})
    table = build_plot_panel(
        go.Figure(trace, {"xaxis": {"title": "Section"}, "yaxis": {"title": "Counts"}})
    ).chart.tabulate()
    assert table.to_dict("list") == {
        "series": ["Mean", "Mean"],
        "Section": ["A", "B"],
        "Counts": [1, 2],
        "Counts, lower": [1, 1.75],
        "Counts, upper": [1.5, 3],
    }


def test_character_without_font_is_reported_and_retained_in_svg():
    panels = [build_plot_panel(go.Figure(go.Bar(y=[1])), title="A\U00013000\x00")]
    assert "No installed font has '\U00013000'" in encode_figure(panels, FigureFormat(), "pdf").notes[0]
    assert "\U00013000" in "".join(
        ElementTree.fromstring(encode_figure(panels, FigureFormat(), "svg").content).itertext()
    )


@pytest.mark.parametrize("file_format", ["pdf", "svg"])
def test_rasters_of_a_large_vector_file_have_a_bounded_resolution(file_format):
    drawing, render_image = Drawing(), Mock(return_value=Image.new("RGBA", (1, 1)))
    drawing.add_item(Raster(Box(0, 0, 720, 720), render_image), None)
    encode_pages([Page(drawing, 720, 720, (1, 1, 1, 1))], file_format, dpi=1200)
    render_image.assert_called_with(pytest.approx(800))  # 64 million pixels on 10 x 10 inches


def test_concurrent_exports_equal_sequential_ones():
    def encode_bars(count):
        return encode_figure([build_plot_panel(go.Figure(go.Bar(y=np.arange(count))))], FigureFormat(), "svg").content

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode_bars, range(2, 6))) == list(map(encode_bars, range(2, 6)))


def test_figures_of_a_page_are_listed(atlas):
    assert list(list_figures(atlas, "http://localhost:8050/lab/genes?tab=de")) == [
        "volcano",
        "dots",
        "violins",
        "tissue",
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["out.tiff", "explore"], "its suffix must be one of '.pdf'"),
        (["out.pdf"], "Give either links"),
        (["out.pdf", "explorer"], "There is no page 'explorer'"),
        (["out.pdf", "genes?tab=volcano"], "has no tab 'volcano'"),
        (["out.pdf", "genes#volcano"], "has no figure 'volcano'. Its figures are 'dots'"),
        (["out.pdf", "genes?type=Glia"], "'Glia'"),
        (["out.pdf", "explore?beside=none&colour=gene&gene=Absent"], "Absent"),
        (["out.pdf", "explore?dataset=other"], "other"),
        (["out.pdf", MAP_LINK, "--title", "A", "--title", "B"], "--title is given more often"),
        (["out.pdf", "--story", "Absent"], "There is no story 'Absent'"),
        (["out.csv", MAP_LINK, MAP_LINK], "write a .zip file"),
        (["out.png", MAP_LINK, "--width", 300, "--height", 350, "--dpi", 1200], "exceeds the limit"),
        (["existing.pdf", MAP_LINK], "already exists"),
    ],
)
def test_invalid_request_gives_message_and_changes_no_file(atlas, tmp_path, arguments, expected):
    (tmp_path / "existing.pdf").write_text("Earlier")
    result = invoke_figure(atlas, tmp_path / arguments[0], *arguments[1:])
    assert isinstance(result.exception, SystemExit)
    assert expected in result.output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["Earlier"]
