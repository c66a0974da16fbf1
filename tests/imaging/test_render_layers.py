"""`nichelens render` draws planted images, outlines and transcripts at their known pixels."""

import numpy as np
import pytest

from nichelens.dashboard.maps.tissue_layers import TRANSCRIPT_COLOURS
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.palette import parse_hex_colour
from nichelens.data.library import Library
from tests.imaging.planted_tissue import CENTRES, TRANSCRIPT_OFFSETS, add_planted_tissue, attach_planted_section
from tests.maps.test_render_command import invoke_render, render_pixels

PX_PER_UM = 10
REGION_OPTIONS = ["--section", "left", "--region", 0, 0, 80, 60, "--bare", "--width", 80 * PX_PER_UM]
BLACK, WHITE = [0, 0, 0], [255, 255, 255]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    library = Library(tmp_path_factory.mktemp("planted"))
    attach_planted_section(add_planted_tissue(library), "left")
    return library


def get_colours(pixels, points_um):
    columns, rows = (np.asarray(points_um) * PX_PER_UM).astype(int).T
    return pixels[rows, columns].tolist()


def test_channels_have_the_requested_colour_and_contrast(library, tmp_path):
    options = ["--layers", "image", "--channels", "dapi, <b>Membrane</b>", "--channel-colour", "DAPI", "blue"]
    options += ["--channel-colour", "<b>Membrane</b>", "#ff0000", "--contrast", "DAPI", 0, 1250]
    pixels = render_pixels(library, tmp_path, *REGION_OPTIONS, *options, "--contrast", "<b>Membrane</b>", 200, 1200)
    expected = [[51, 0, 204], [51, 0, 0], [0, 0, 204], BLACK]  # 255 * 200 / 1000 and 255 * 1000 / 1250
    np.testing.assert_allclose(get_colours(pixels, [(10, 10), (20, 20), (70, 50), (60, 20)]), expected, atol=1)
    rows, columns = np.nonzero(pixels[:200, 600:, 2] > 102)
    np.testing.assert_allclose([columns.mean() + 600.5, rows.mean() + 0.5], [700, 100], atol=0.25)


def test_image_below_cells_is_the_nuclear_stain_in_grey(library, tmp_path):
    pixels = render_pixels(library, tmp_path, *REGION_OPTIONS, "--layers", "image,cells", "--cell-opacity", 0)
    nucleus, membrane = get_colours(pixels, [(10, 10), (20, 20)])
    assert membrane == BLACK
    assert min(nucleus) == max(nucleus) > 150


def test_cells_fill_their_outlines_and_transcripts_lie_on_top(library, tmp_path):
    pixels = render_pixels(library, tmp_path, *REGION_OPTIONS, "--layers", "cells")
    colours = [parse_hex_colour(colour) for colour in get_column_colours(library.dataset("tissue")).values()]
    assert get_colours(pixels, CENTRES + 7.5) == colours * 6
    assert get_colours(pixels, CENTRES + 8.5) == [WHITE] * 12

    options = [*REGION_OPTIONS, "--genes", "gcg,Ins", "--cell-style", "filled", "--cell-opacity", 1]
    pixels = render_pixels(library, tmp_path, *options, "--layers", "cells,transcripts")
    for gene, colour in zip(["Gcg", "Ins"], TRANSCRIPT_COLOURS, strict=False):
        assert get_colours(pixels, CENTRES + TRANSCRIPT_OFFSETS[gene]) == [parse_hex_colour(colour)] * 12
    pixels = render_pixels(library, tmp_path, *options, "--layers", "transcripts,cells")
    assert get_colours(pixels, CENTRES + TRANSCRIPT_OFFSETS["Ins"]) == colours * 6


@pytest.mark.parametrize("width_px", [24, 800])
def test_plain_outlines_are_drawn_at_any_size(library, tmp_path, width_px):
    pixels = render_pixels(library, tmp_path, *REGION_OPTIONS, "--layers", "outlines", "--width", width_px)
    darkness = (255 - pixels[..., 0]).astype(float)
    cell_darkness = darkness[: width_px // 4, : width_px // 4]
    assert cell_darkness.max() > 30
    rows, columns = np.indices(cell_darkness.shape) + 0.5
    centre = [np.average(axis, weights=cell_darkness) for axis in (columns, rows)]
    np.testing.assert_allclose(centre, width_px / 8, atol=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--layers", "image", "--section", "right"], "Section 'right' has no image"),
        (["--layers", "nuclei"], "tissue has no nucleus outlines"),
        (["--channels", "DAPI"], "--channels needs the layer 'image'"),
        (
            ["--layers", "image", "--channels", "CD45"],
            "--channels has no 'CD45'. Choose from '<b>Membrane</b>', 'DAPI'",
        ),
        (["--layers", "image", "--image", "H&E"], "--image has no 'H&E'"),
        (["--layers", "image", "--contrast", "DAPI", 5, 5], "finite LOW < HIGH"),
        (["--layers", "image", "--channel-colour", "DAPI", "sky"], "not 'sky'"),
        (["--layers", "transcripts", "--genes", "Sst"], "'Sst'"),
        (["--layers", "transcripts", "--transcript-colour", "probability"], "has not been denoised"),
    ],
)
def test_unavailable_layers_and_invalid_options_write_no_file(library, tmp_path, options, message):
    result = invoke_render(library, tmp_path / "map.png", *options)
    assert result.exit_code != 0
    assert message in " ".join(result.output.split())
    assert not (tmp_path / "map.png").exists()
