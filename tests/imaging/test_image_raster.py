"""Drawn images agree with an independent computation, under any transform and however a window is cut."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from scipy.ndimage import map_coordinates

from nichelens.dashboard.maps import image_raster
from nichelens.dashboard.maps.facets import Facet
from nichelens.dashboard.maps.image_raster import rasterize_image
from nichelens.dashboard.maps.layers import ChannelStyle, ImageLayer
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.data.imaging.affine import build_affine, transform_points
from nichelens.data.imaging.placement import Placement
from nichelens.data.imaging.sources import ImagePart
from tests.imaging.image_builders import generate_pixels, write_store

WHITE = (ChannelStyle("Channel 1", "#ffffff", (0, 255)),)
NOISE = generate_pixels((301, 533, 2))
NOISE_STYLES = ChannelStyle("Channel 1", "#ff8000", (1000, 60_000)), ChannelStyle("Channel 2", "#40ff80", (0, 30_000))
SPOT_CENTRE = np.array([1190.3, 1270.8])


def draw(placements, bounds, size, channels=WHITE, facet_bounds=None):
    """Draw (directory, transform) pairs. `bounds` (left, top, right, bottom) are in a section whose y points down."""
    facet = Facet("", 0, np.diag([1.0, -1.0]), np.zeros(2), (0, 0), facet_bounds)
    layer = ImageLayer(tuple(Placement(None, *placement, frozenset([0])) for placement in placements), channels)
    window = RasterWindow((bounds[0], bounds[2], -bounds[3], -bounds[1]), *size)
    return rasterize_image(SimpleNamespace(facets=[facet]), layer, window)


def draw_pixels(*arguments, **options):
    return np.asarray(draw(*arguments, **options).convert("RGBA")).astype(int)


def generate_transform(seed, scale, centre):
    """Return a random rotation, flip and shear that maps `centre` near the origin."""
    rng = np.random.default_rng(seed)
    angle, matrix = rng.uniform(0, 2 * np.pi), np.eye(3)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix[:2, :2] = scale * rotation @ [[(-1) ** seed, rng.uniform(-0.2, 0.2)], [0, 1]]
    matrix[:2, 2] = rng.uniform(-1, 1, 2) - matrix[:2, :2] @ centre
    return matrix


@pytest.fixture(scope="module")
def noise_directory(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("noise"), NOISE)


@pytest.fixture(scope="module")
def spot_directory(tmp_path_factory):
    """A Gaussian spot far from the origin of an image whose size is odd at every level."""
    x, y = (np.exp(-(((np.arange(1537) + 0.5 - centre) / 60) ** 2) / 2) for centre in SPOT_CENTRE)
    return write_store(tmp_path_factory.mktemp("spot"), np.outer(255 * y, x).round().astype(np.uint8))


def test_identity_reproduces_rgb_pixels(tmp_path):
    pixels = generate_pixels((270, 300, 3), np.uint8)
    picture = draw([(write_store(tmp_path, pixels), np.eye(3))], (0, 0, 300, 270), (300, 270))
    assert picture.mode == "RGB"
    np.testing.assert_array_equal(picture, pixels)


@pytest.mark.parametrize("seed", range(4))
def test_warp_agrees_with_scipy(noise_directory, seed):
    transform = generate_transform(seed, 1 + seed, (500, 256))
    actual = draw_pixels([(noise_directory, transform)], (-150, -150, 150, 150), (300, 300), NOISE_STYLES)
    centres = np.stack(np.meshgrid(*[np.arange(300) - 149.5] * 2), axis=2)
    x, y = np.moveaxis(transform_points(np.linalg.inv(transform), centres), 2, 0)
    colours = np.interp(NOISE[..., :1], (1000, 60_000), (0, 1)) * [255, 128, 0]
    colours = (colours + np.interp(NOISE[..., 1:], (0, 30_000), (0, 1)) * [64, 255, 128]).clip(0, 255)
    expected = np.dstack(
        [map_coordinates(c, [y - 0.5, x - 0.5], order=1, mode="nearest") for c in colours.transpose(2, 0, 1)]
    )
    depth = np.min([x, y, 533 - x, 301 - y], axis=0)
    assert np.abs(actual[..., :3] - expected)[depth > 0.01].max() < 2.5
    assert set(actual[depth > 0.01, 3]) == {255}
    assert set(actual[depth < -0.01, 3]) == {0}


@pytest.mark.parametrize("level", range(7))
def test_every_level_is_registered(spot_directory, level):
    transform, side = generate_transform(level, 0.5**level, SPOT_CENTRE), 2 * (320 >> level)
    weights = draw_pixels([(spot_directory, transform)], (-side / 2, -side / 2, side / 2, side / 2), (side, side))[
        ..., 0
    ]
    coordinates = np.arange(side) + 0.5 - side / 2
    centroid = [np.average(coordinates, weights=weights.sum(axis=axis)) for axis in (0, 1)]
    assert np.abs(centroid - transform_points(transform, SPOT_CENTRE)).max() < 0.03  # in the window's pixels


@pytest.mark.parametrize("scale", [0.5, 0.3, 0.11, (1, 0.3)])
def test_stripes_do_not_alias(tmp_path, scale):
    stripes = np.zeros((400, 400), np.uint8)
    stripes[::2] = 200
    pixels = draw_pixels([(write_store(tmp_path, stripes), build_affine(scale))], (0, 0, 40, 40), (40, 40))
    assert np.abs(pixels[..., 0] - 100).max() <= 1


@pytest.mark.parametrize(
    "transform",
    [build_affine(scale, (-160, -90)) for scale in (1, 0.5, 2**-0.5, 2, 16)]
    + [generate_transform(seed, 0.2 * 2**seed, (256, 256)) for seed in range(4)],
)
def test_cutting_a_window_changes_nothing(noise_directory, transform, monkeypatch):
    def draw_square(left, top, side):
        return draw_pixels(
            [(noise_directory, transform)], (left, top, left + side, top + side), (side, side), NOISE_STYLES
        )

    whole, starts = draw_square(-192, -192, 384), range(-192, 192, 96)
    with ThreadPoolExecutor(4) as pool:
        rows = pool.map(lambda top: np.hstack([draw_square(left, top, 96) for left in starts]), starts)
    np.testing.assert_array_equal(np.vstack(list(rows)), whole)
    monkeypatch.setattr(image_raster, "BLOCK_SHAPE", (100, 150))
    np.testing.assert_array_equal(draw_square(-192, -192, 384), whole)


def test_gaps_of_a_mosaic_show_the_image_below_and_facets_clip(tmp_path):
    field = np.full((40, 41), 150, np.uint8)
    mosaic = write_store(tmp_path, ImagePart(field), ImagePart(field, offset_px=(80, 0))), np.eye(3)
    below = write_store(tmp_path, np.full((20, 121), 200, np.uint8)), np.eye(3)
    styles = (ChannelStyle("Channel 1", "#ff0000", (100, 200)),)
    pixels = draw_pixels([below, mosaic], (0, 0, 120, 40), (60, 20), styles, facet_bounds=(0, 100, -40, 0))
    assert pixels[5, [10, 30, 45, 55], ::3].tolist() == [[128, 255], [255, 255], [128, 255], [0, 0]]
    assert pixels[15, 30, 3] == 0
    np.testing.assert_allclose(pixels[15, 20, ::3], 128, atol=2)  # half covered, in the colour of the field
    np.testing.assert_allclose(pixels[5, 20, ::3], [191, 255], atol=1)


def test_nan_is_black_and_absent_channels_are_ignored(tmp_path):
    directory = write_store(tmp_path, np.array([[np.nan, -1, 0, np.inf]], np.float32))
    styles = ChannelStyle("Channel 1", "#ffffff", (-2, 2)), ChannelStyle("absent", "#ff0000")
    assert draw_pixels([(directory, np.eye(3))], (0, 0, 4, 1), (4, 1), styles)[0, :, 0].tolist() == [0, 64, 128, 255]
    assert draw_pixels([(directory, np.eye(3))], (0, 0, 4, 1), (4, 1), ())[0].tolist() == [[0, 0, 0, 255]] * 4


@pytest.mark.parametrize("side", [1e-6, 1e12])
def test_extreme_zoom_is_drawn(noise_directory, side):
    pixels = draw_pixels([(noise_directory, np.eye(3))], (9, 9, 9 + side, 9 + side), (8, 8), NOISE_STYLES)
    assert set(pixels[..., 3].flat) == {255 if side < 1 else 0}


def test_drawing_keeps_no_file_open(tmp_path):
    directories = [write_store(tmp_path, NOISE[:8, :8]) for _ in range(3)]
    assert draw([(directory, np.eye(3)) for directory in directories], (0, 0, 8, 8), (8, 8)).mode == "RGB"
    assert [file.path for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))] == []
