"""Colour encodings, and their rasterization."""

import numpy as np
import pytest

from nichelens.dashboard.maps.colormap import MISSING_INDEX, encode_groups, encode_values
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.raster import rasterize_discs
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.data.core.groups import Groups
from nichelens.data.core.palette import MAX_COLOURS, convert_to_oklab, get_categorical_palette, parse_hex_colour
from tests.maps.builders import build_grid, simulate_positions

IMAGE_WIDTH_PX = 60


@pytest.fixture(scope="module")
def positions():
    """Return enough positions that each pixel has dozens of cells."""
    return simulate_positions(200_000)


def rasterize_grid(grid, encoding, highlight=None):
    units_per_px = (grid.viewport[1] - grid.viewport[0]) / IMAGE_WIDTH_PX
    return rasterize_discs(grid, CellLayer(encoding, highlight), RasterWindow.from_zoom(grid.viewport, units_per_px, 1))


@pytest.mark.parametrize(("y_down", "top_group"), [(False, "high"), (True, "low")])
def test_raster_follows_direction_of_y_axis(positions, y_down, top_group):
    encoding = encode_groups("y", Groups((positions[:, 1] > 50).astype(int), ("low", "high")))
    image = rasterize_grid(build_grid(positions, y_down=y_down), encoding).convert("RGBA")
    assert list(image.getpixel((30, 8))[:3]) == parse_hex_colour(dict(encoding.legend_key)[top_group])


def test_dense_pixels_preserve_fractions_and_means_regardless_of_cell_order(positions):
    grid, is_last_tenth = build_grid(positions), np.arange(len(positions)) >= 0.9 * len(positions)
    interior = slice(5, 50), slice(5, 55)
    categorical = encode_groups("group", Groups(is_last_tenth.astype(int), ("common", "rare")))
    assert np.mean(np.array(rasterize_grid(grid, categorical))[interior] == 1) == pytest.approx(0.1, abs=0.03)

    alphas = np.array(rasterize_grid(grid, categorical, highlight=is_last_tenth).convert("RGBA"))[interior][..., 3]
    assert np.mean(alphas == 255) == pytest.approx(0.1, abs=0.03)

    continuous = encode_values("value", is_last_tenth.astype(float), limits=(0, 1))
    median_index = np.median(np.array(rasterize_grid(grid, continuous))[interior])
    assert median_index == pytest.approx(0.1 * (MAX_COLOURS - 1), abs=2)


def test_limits_of_rare_gene_ignore_zeros_and_nan_is_missing():
    values = np.zeros(10_000, np.float32)
    values[:5], values[-1] = 3, np.nan
    encoding = encode_values("rare", values)
    assert encoding.limits == (0, 3)
    assert encoding.palette_indices[[0, 5, -1]].tolist() == [MAX_COLOURS - 1, 0, MISSING_INDEX]
    assert encoding.format_value(9999) == "not measured"


def test_first_forty_palette_colours_are_distinguishable():
    lab = convert_to_oklab(np.array([parse_hex_colour(colour) for colour in get_categorical_palette()[:40]]))
    assert np.linalg.norm(lab[:, None] - lab, axis=2)[np.triu_indices(40, 1)].min() > 0.07
