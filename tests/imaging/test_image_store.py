"""The pyramid, links, size estimates and default appearance of stored images."""

import os
import shutil

import msgspec
import numpy as np
import pytest
import tifffile
from scipy.ndimage import gaussian_filter

from nichelens.data.core.palette import parse_hex_colour
from nichelens.data.imaging.images import pyramid
from nichelens.data.imaging.images.channels import ImageChannel
from nichelens.data.imaging.images.source_image import COVERAGE_BAND
from nichelens.data.imaging.images.store import estimate_image_bytes, find_image_problem, open_image, write_image
from nichelens.data.imaging.sources import ImagePart
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.filesystem import get_directory_size
from tests.imaging.image_builders import build_source, generate_pixels, read_channels, store_image, write_store


def generate_texture(shape, seed=0):
    """Return bright spots with values from 0 to 1 on a black background."""
    texture = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 3).clip(0)
    return texture / texture.max()


@pytest.mark.parametrize("seed", range(3))
def test_each_level_holds_the_means_of_squares(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(pyramid, "BLOCK_SIDE_PX", 512)
    pixels = generate_pixels(np.random.default_rng(seed).integers(513, 1100, 2), np.uint8, seed)
    image = store_image(tmp_path, pixels)
    assert read_channels(image, image.n_levels - 1).shape == (1, 1, 1)
    for level in range(7):
        side = 2**level
        rows, columns = (size // side for size in pixels.shape)
        expected = pixels[: rows * side, : columns * side].reshape(rows, side, columns, side).mean(axis=(1, 3))
        errors = read_channels(image, level)[0, :rows, :columns] - expected
        assert np.abs(errors).max() <= level / 2
        assert abs(errors.mean()) < 0.1


def test_mosaic_matches_channels_by_name_and_stores_no_empty_tiles(tmp_path):
    fields = generate_pixels((3, 90, 70, 2))
    offsets, names = [(0, 200), (50, 250), (30_001, 9_000)], [("a", "b"), ("b", "a"), ("a", "b")]
    directory = write_store(tmp_path, *map(ImagePart, fields, names, offsets, strict=True))
    image = open_image(directory)
    assert (image.width, image.height) == (30_071, 9_090)
    assert get_directory_size(directory) < 3 * fields.nbytes
    expected = np.zeros((400, 300), np.uint16)
    expected[200:290, :70], expected[250:340, 50:120] = fields[0, ..., 0], fields[1, ..., 1]
    corner = image.get_bounds(0).get_block(0, 0, expected.shape)
    np.testing.assert_array_equal(image.read_region(0, 0, corner)[0], expected)
    assert image.read_region(0, COVERAGE_BAND, corner).sum() == 255 * (2 * 90 * 70 - 40 * 20)


def test_progress_rises_to_one(tmp_path):
    updates = []
    write_image(
        tmp_path, build_source(generate_pixels((600, 600, 2))), is_linked=False, progress=Progress(updates.append)
    )
    fractions = [update.fraction for update in updates]
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1]) == (0, 1)


@pytest.fixture
def linked_file(tmp_path):
    pixels = generate_pixels((2, 530, 601))
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    return tmp_path / "a.tif", pixels, write_store(tmp_path, tmp_path / "a.tif", is_linked=True)


@pytest.mark.parametrize("options", [{}, {"compression": "zlib", "tile": (2048, 1024)}], ids=str)
def test_linked_image_equals_copy_at_every_level(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", generate_pixels((1100, 1001), np.uint8), **options)
    linked, copied = (write_store(tmp_path, tmp_path / "a.tif", is_linked=is_linked) for is_linked in (True, False))
    assert get_directory_size(linked) < 0.3 * get_directory_size(copied)
    assert open_image(linked).linked_paths == (tmp_path / "a.tif",)
    assert open_image(linked).channels[0].value_range == open_image(copied).channels[0].value_range
    for level in range(4):
        np.testing.assert_array_equal(
            read_channels(open_image(linked), level), read_channels(open_image(copied), level)
        )


def test_array_is_copied_instead_of_linked(tmp_path):
    assert store_image(tmp_path, generate_pixels((9, 9)), is_linked=True).linked_paths == ()


def test_moved_link_keeps_coarse_levels_and_recovers(linked_file, tmp_path):
    path, pixels, directory = linked_file
    path.rename(tmp_path / "moved.tif")
    assert f"{path.name} has been moved" in find_image_problem(directory)
    with pytest.raises(NichelensError, match="has been moved"):
        read_channels(open_image(directory), 1)
    assert read_channels(open_image(directory), 2).mean() == pytest.approx(pixels.mean(), rel=0.01)
    shutil.copy(tmp_path / "moved.tif", path)
    assert find_image_problem(directory) is None
    np.testing.assert_array_equal(read_channels(open_image(directory)), pixels)


def test_changed_link_never_yields_other_pixels(linked_file):
    path, pixels, directory = linked_file
    status = path.stat()
    tifffile.imwrite(path, pixels[::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(NichelensError, match=f"{path.name} has changed"):
        read_channels(open_image(directory))
    os.utime(path, ns=(0, 0))
    assert "has changed" in find_image_problem(directory)


@pytest.mark.parametrize("name", ["image.json", "tiles.bin"])
def test_missing_or_truncated_store_is_named(tmp_path, name):
    directory = write_store(tmp_path, generate_pixels((40, 40)))
    assert find_image_problem(directory) is None
    os.truncate(directory / name, 100)
    assert name in find_image_problem(directory)
    (directory / name).unlink()
    assert name in find_image_problem(directory)


def test_corrupt_tile_is_detected(tmp_path):
    path = write_store(tmp_path, generate_pixels((40, 40))) / "tiles.bin"
    data = bytearray(path.read_bytes())
    data[1000] ^= 1
    path.write_bytes(data)
    with pytest.raises(NichelensError, match=r"tiles\.bin is missing or damaged"):
        read_channels(open_image(path.parent))


@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize("options", [{}, {"compression": "zstd", "tile": (256, 256)}], ids=str)
def test_size_estimate_is_close_for_mostly_empty_image(tmp_path, options, is_linked):
    pixels = np.zeros((2000, 2500), np.uint16)
    pixels[700:1500, 300:900] = np.random.default_rng(0).poisson(100 + 2000 * generate_texture((800, 600)))
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    stored_bytes = get_directory_size(write_store(tmp_path, tmp_path / "a.tif", is_linked=is_linked))
    assert 0.75 < estimate_image_bytes(build_source(tmp_path / "a.tif"), is_linked=is_linked) / stored_bytes < 1.33


@pytest.mark.parametrize(
    ("offset", "noise", "amplitude", "tissue_side", "n_hot_pixels", "dtype"),
    [
        (0, 0, 85, 400, 0, np.uint8),
        (0, 0, 3000, 40, 0, np.uint16),
        (5000, 10, 600, 400, 0, np.uint16),
        (100, 5, 3000, 40, 0, np.uint16),
        (100, 5, 1000, 400, 500, np.uint16),
        (-2, 1e-5, 1e-3, 400, 0, np.float32),
    ],
)
def test_automatic_contrast_spans_the_signal(tmp_path, offset, noise, amplitude, tissue_side, n_hot_pixels, dtype):
    rng = np.random.default_rng(0)
    pixels = rng.normal(offset, noise, (400, 400))
    pixels[:tissue_side, :tissue_side] += amplitude * generate_texture((tissue_side, tissue_side))
    pixels.flat[rng.choice(pixels.size, n_hot_pixels)] = 65535
    pixels = pixels.astype(dtype)
    [channel] = store_image(tmp_path, ImagePart(pixels, ("DAPI",))).channels
    low, high = (np.array(channel.default_limits) - offset) / amplitude
    assert abs(low) < 0.1
    assert 0.5 < high <= 1.02
    assert channel.value_range == (pixels.min(), pixels.max())


def test_channel_with_the_histogram_of_earlier_versions_opens():
    record = {"name": "DAPI", "colour": "#1f4dff", "limits": [0, 9], "range": [0, 12], "default": True}
    channel = msgspec.convert(record | {"histogram": {"edges": [0, 12], "counts": [5]}}, ImageChannel)
    assert (channel.name, channel.default_limits, channel.value_range) == ("DAPI", (0, 9), (0, 12))


@pytest.mark.parametrize("value", [0, 7, -7, np.nan])
def test_constant_image_has_distinct_limits(tmp_path, value):
    low, high = store_image(tmp_path, np.full((20, 20), value, np.float32)).channels[0].default_limits
    assert low < high


def test_many_correlated_channels_do_not_start_as_white(tmp_path):
    names = ("Blank", "CD3", "DAPI-1", "DAPI-2", *(f"marker {index}" for index in range(36)))
    stain = (1000 + 3000 * generate_texture((60, 60)) ** 0.3).astype(np.uint16)
    image = store_image(tmp_path, ImagePart(np.dstack([stain] * 40), names))
    defaults = [channel for channel in image.channels if channel.is_default]
    assert [channel.name for channel in defaults] == ["CD3", "DAPI-1", "marker 0", "marker 1"]
    assert len({channel.colour for channel in defaults}) == 4
    assert np.argmax(parse_hex_colour(defaults[1].colour)) == 2
    rgb = 0
    for channel in defaults:
        low, high = channel.default_limits
        levels = np.interp(stain, (low, low + channel.dimming * (high - low)), (0, 1))
        rgb = rgb + levels[..., None] * parse_hex_colour(channel.colour)
    assert (rgb.max(axis=2) > 255).mean() < 0.05


def test_unlabelled_brightfield_planes_keep_their_colours(tmp_path):
    planes = [(240 - 100 * generate_texture((30, 30), seed)).astype(np.uint8) for seed in range(3)]
    appearance = [(channel.colour, channel.default_limits) for channel in store_image(tmp_path, *planes).channels]
    assert appearance == [("#ff0000", (0, 255)), ("#00ff00", (0, 255)), ("#0000ff", (0, 255))]
