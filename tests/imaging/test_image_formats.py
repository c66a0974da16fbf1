"""Every supported image format yields the pixels that were written, and a damaged file yields a message."""

import json
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from nichelens.data.imaging.images.headers import list_image_files, read_image_header
from nichelens.data.imaging.images.source_image import COVERAGE_BAND
from nichelens.data.imaging.sources import ImagePart
from nichelens.data.runtime.errors import NichelensError
from tests.imaging.image_builders import (
    build_source,
    generate_pixels,
    read_channels,
    store_image,
    write_linked_ome_files,
)

STAINS = generate_pixels((5, 75, 291))
RGB = generate_pixels((3, 75, 291), np.uint8)
SMOOTH_RGB = np.stack([*np.mgrid[:75, :255], np.full((75, 255), 200)], axis=2).astype(np.uint8)


def interleave(channels):
    return np.moveaxis(channels, 0, 2)


def write_ome_zarr(path, pixels, axes, zarr_format, labels=(), dataset_path="0", **options):
    scale = {"type": "scale", "scale": [0.5] * pixels.ndim}
    attributes = {
        "multiscales": [
            {
                "axes": [{"name": axis, "unit": "micrometer"} for axis in axes],
                "datasets": [{"path": dataset_path, "coordinateTransformations": [scale]}],
            }
        ],
        "omero": {"channels": [{"label": label} for label in labels]},
    }
    attributes = attributes if zarr_format == 2 else {"ome": attributes}
    zarr.create_group(path, zarr_format=zarr_format, attributes=attributes).create_array("0", data=pixels, **options)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">", "bigtiff": True, "rowsperstrip": 7},
        {"compression": "lzw", "predictor": True, "rowsperstrip": 7},
        {"compression": "zlib", "tile": (48, 80), "byteorder": ">", "metadata": None},
        {"compression": "zstd", "planarconfig": "separate", "tile": (16, 16)},
        {"planarconfig": "separate"},
        {"ome": True, "tile": (32, 32)},
        {"imagej": True},
        {"imagej": True, "truncate": True},
    ],
    ids=str,
)
def test_tiff_layouts_are_lossless(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", STAINS, **options)
    image = store_image(tmp_path, tmp_path / "a.tif")
    assert (image.width, image.height, image.is_rgb) == (291, 75, False)
    np.testing.assert_array_equal(read_channels(image), STAINS)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "uint32", "float16", "float32", "float64"])
def test_pixel_types_keep_their_values(tmp_path, dtype):
    pixels = np.random.default_rng(0).integers(0 if dtype[0] in "bu" else -120, 120, (20, 30)).astype(dtype)
    if dtype.startswith("float"):
        pixels[3, :3] = np.nan, np.inf, -np.inf
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack")
    image = store_image(tmp_path, tmp_path / "a.tif")
    np.testing.assert_array_equal(read_channels(image)[0], pixels)
    assert np.isfinite(read_channels(image, 1)).all()


@pytest.mark.parametrize("options", [{"ome": True}, {"imagej": True}, {}], ids=str)
def test_middle_plane_of_z_stack_is_used(tmp_path, options):
    stack = generate_pixels((5, 2, 20, 30))
    tifffile.imwrite(tmp_path / "a.tif", stack, metadata={"axes": "ZCYX"}, **options)
    np.testing.assert_array_equal(read_channels(store_image(tmp_path, tmp_path / "a.tif")), stack[2])


def test_cycles_become_channels_with_distinct_names(tmp_path):
    cycles = generate_pixels((2, 2, 20, 30))
    metadata = {"axes": "TCYX", "Labels": ["DAPI", "CD3", "DAPI", " "]}
    tifffile.imwrite(tmp_path / "a.tif", cycles, imagej=True, metadata=metadata)
    assert read_image_header(tmp_path / "a.tif").channel_names == ("DAPI", "CD3", "DAPI (2)", "Channel 4")
    np.testing.assert_array_equal(read_channels(store_image(tmp_path, tmp_path / "a.tif")), cycles.reshape(4, 20, 30))


def test_appended_pages_become_channels(tmp_path):
    for channel in STAINS:
        tifffile.imwrite(tmp_path / "a.tif", channel, append=True)
    np.testing.assert_array_equal(read_channels(store_image(tmp_path, tmp_path / "a.tif")), STAINS)


def test_four_stains_that_were_saved_as_rgba_stay_four_channels(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STAINS[:4], photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(read_channels(store_image(tmp_path, tmp_path / "a.tif")), STAINS[:4])


def test_qptiff_names_and_colours_are_read(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.qptiff") as writer:
        for pixels, name, colour in (STAINS[0], "DAPI", "0,0,255"), (STAINS[1], "CD8", "255,128,0"):
            xml = f"<Description><Name>Dye</Name><Biomarker>{name}</Biomarker><Color>{colour}</Color></Description>"
            writer.write(pixels, description=xml, software="PerkinElmer-QPI", metadata=None, tile=(32, 32))
        writer.write(SMOOTH_RGB[:9, :9], metadata=None)
    image = store_image(tmp_path, tmp_path / "a.qptiff")
    assert [(channel.name, channel.colour) for channel in image.channels] == [("DAPI", "#0000ff"), ("CD8", "#ff8000")]


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: tifffile.imwrite(path, interleave(RGB), photometric="rgb"),
        lambda path: tifffile.imwrite(path, RGB, photometric="rgb", planarconfig="separate", ome=True, tile=(32, 32)),
        lambda path: tifffile.imwrite(
            path, RGB, ome=True, photometric="minisblack", metadata={"axes": "CYX", "Channel": {"Name": list("RGB")}}
        ),
        lambda path: tifffile.imwrite(path, interleave(np.r_[RGB, RGB[:1] * 0]), photometric="rgb", extrasamples=[0]),
        lambda path: Image.fromarray(interleave(RGB)).save(path, "PNG"),
        lambda path: write_ome_zarr(path, RGB, "cyx", 2, "rgb"),
    ],
)
def test_rgb_formats_are_lossless(tmp_path, write_file):
    write_file(tmp_path / "a")
    image = store_image(tmp_path, tmp_path / "a")
    assert image.is_rgb
    np.testing.assert_array_equal(read_channels(image), RGB)


@pytest.mark.parametrize(
    ("mode", "file_format"), [("P", "TIFF"), ("P", "PNG"), ("YCbCr", "TIFF"), ("RGB", "JPEG"), ("L", "JPEG")]
)
def test_colour_encodings_agree_with_pillow(tmp_path, mode, file_format):
    picture = Image.fromarray(SMOOTH_RGB).convert(mode)
    picture.save(tmp_path / "a", file_format, quality=95) if file_format == "JPEG" else picture.save(
        tmp_path / "a", file_format
    )
    difference = interleave(read_channels(store_image(tmp_path, tmp_path / "a"))).astype(int) - picture.convert("RGB")
    assert np.abs(difference).mean() < 1


def test_slide_scan_is_read_at_full_resolution_with_its_pixel_size(tmp_path):
    options = {"compression": "jpeg", "compressionargs": {"level": 95}, "metadata": None}
    with tifffile.TiffWriter(tmp_path / "a.svs") as writer:
        writer.write(SMOOTH_RGB, description="Aperio Image Library v12\n255x75|MPP = 0.25", tile=(48, 48), **options)
        writer.write(SMOOTH_RGB[::4, ::4], description="Aperio Image Library v12\n", **options)
    assert read_image_header(tmp_path / "a.svs").pixel_size_um == pytest.approx(0.25)
    actual = interleave(read_channels(store_image(tmp_path, tmp_path / "a.svs"))).astype(int)
    assert np.abs(actual - tifffile.imread(tmp_path / "a.svs")).mean() < 0.5


@pytest.mark.parametrize(("file_format", "size_format"), [("JPEG", ">HH"), ("PNG", ">II")])
def test_header_of_bitmap_with_size_of_slide_is_read(tmp_path, file_format, size_format):
    Image.fromarray(SMOOTH_RGB[:, :75]).save(path := tmp_path / "a", file_format)
    path.write_bytes(
        path.read_bytes().replace(struct.pack(size_format, 75, 75), struct.pack(size_format, 40_000, 40_000), 1)
    )
    header = read_image_header(path)
    assert (header.width, header.height, header.is_rgb) == (40_000, 40_000, True)


def test_transparent_palette_entry_of_png_is_uncovered(tmp_path):
    picture = Image.fromarray(SMOOTH_RGB).convert("P")
    picture.save(tmp_path / "a.png", transparency=picture.getpixel((0, 0)))
    coverage = store_image(tmp_path, tmp_path / "a.png").read_region(0, COVERAGE_BAND)[0]
    np.testing.assert_array_equal(coverage, Image.open(tmp_path / "a.png").convert("RGBA").getchannel("A"))


def test_resolution_for_printing_is_no_pixel_size(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STAINS[0], resolution=(300, 300), resolutionunit="inch")
    assert read_image_header(tmp_path / "a.tif").pixel_size_um is None


def test_png_keeps_16_bits_and_opacity(tmp_path):
    (tmp_path / "grey.png").write_bytes(imagecodecs.png_encode(STAINS[0]))
    np.testing.assert_array_equal(read_channels(store_image(tmp_path, tmp_path / "grey.png")), STAINS[:1])
    alpha = np.where(STAINS[:1] > 30_000, 255, 0).astype(np.uint8)
    Image.fromarray(interleave(np.r_[RGB, alpha])).save(tmp_path / "rgba.png")
    image = store_image(tmp_path, tmp_path / "rgba.png")
    np.testing.assert_array_equal(image.read_region(0, COVERAGE_BAND), alpha)
    np.testing.assert_array_equal(read_channels(image), RGB * (alpha > 0))


@pytest.mark.parametrize("divisor", [1.0, 255.0])
def test_float_rgb_array_becomes_bytes(tmp_path, divisor):
    np.testing.assert_array_equal(read_channels(store_image(tmp_path, interleave(RGB) / divisor)), RGB)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ome_zarr_axes_are_read_by_name(tmp_path, zarr_format):
    stack = generate_pixels((1, 3, 3, 30, 600))  # with x before y
    path = write_ome_zarr(tmp_path / "a", stack, "tczxy", zarr_format, ["x", "y", "z"], chunks=(1, 2, 1, 30, 520))
    header = read_image_header(path)
    assert (header.width, header.height, header.channel_names, header.pixel_size_um) == (30, 600, ("x", "y", "z"), 0.5)
    np.testing.assert_array_equal(read_channels(store_image(tmp_path, path)), stack[0, :, 1].swapaxes(1, 2))


def test_zarr_is_not_followed_out_of_its_directory_or_unpickled(tmp_path):
    path = write_ome_zarr(tmp_path / "a", RGB, "cyx", 2)
    with pytest.raises(NichelensError, match="outside its directory"):
        read_image_header(write_ome_zarr(tmp_path / "b", RGB, "cyx", 2, dataset_path="../a/0"))
    chunk_path = path / "0" / "0.0.0"
    chunk_path.symlink_to(chunk_path.rename(tmp_path / "chunk"))
    assert chunk_path in list_image_files(build_source(path))
    metadata_path = path / "0" / ".zarray"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | {"compressor": {"id": "pickle"}}))
    with pytest.raises(NichelensError, match="pickle"):
        read_image_header(path)


@pytest.mark.parametrize("prefix", ["", "GSM1_"])
def test_any_linked_ome_file_names_the_whole_image(tmp_path, prefix):
    channels = STAINS[:3, :40, :50]
    paths = [path.rename(path.with_name(prefix + path.name)) for path in write_linked_ome_files(tmp_path, channels)]
    assert read_image_header(paths[0]).pixel_size_um == pytest.approx(0.2125)
    assert set(list_image_files(build_source(paths[1]))) == set(paths)
    np.testing.assert_array_equal(read_channels(store_image(tmp_path, paths[2])), channels)
    paths[1].unlink()
    with pytest.raises(NichelensError, match=f"{paths[1].name} is missing"):
        read_image_header(paths[0])


@pytest.mark.parametrize(
    ("name", "message"),
    [("../a.tif", "outside"), ("..\\a.tif", "outside"), ("{directory}/a.tif", "outside"), ("", "without naming")],
)
def test_ome_header_is_not_followed_out_of_its_directory(tmp_path, name, message):
    channels, names = STAINS[:2, :32, :32], ["focus_0.ome.tif", name.format(directory=tmp_path)]
    tifffile.imwrite(tmp_path / "a.tif", channels[1])
    (tmp_path / "image").mkdir()
    with pytest.raises(NichelensError, match=message):
        read_image_header(write_linked_ome_files(tmp_path / "image", channels, names)[0])


@pytest.mark.parametrize("fraction", [0, 0.001, 0.45, 0.9])
@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: tifffile.imwrite(path, STAINS),
        lambda path: tifffile.imwrite(path, STAINS, compression="zlib", metadata=None),
        lambda path: tifffile.imwrite(path, STAINS, ome=True, tile=(32, 32)),
        lambda path: Image.fromarray(interleave(RGB)).save(path, "JPEG"),
        lambda path: Image.fromarray(interleave(RGB)).save(path, "PNG"),
    ],
)
def test_truncated_file_is_named(tmp_path, write_file, fraction):
    write_file(path := tmp_path / "truncated")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(NichelensError, match=str(path)):
        store_image(tmp_path, path)


def test_invalid_and_oversized_sources_are_refused(tmp_path, monkeypatch):
    Image.fromarray(SMOOTH_RGB).save(tmp_path / "a.jpg")
    monkeypatch.setenv("NICHELENS_MEMORY_GB", "0.0001")
    for part, message in [
        (tmp_path / "a.jpg", "tiled OME-TIFF"),
        (tmp_path / "absent.tif", "does not exist"),
        (tmp_path, "no OME-Zarr image"),
        (np.zeros((2, 2, 257)), "257 channels"),
        (np.zeros((0, 2)), "no pixels"),
        (np.array([["a"]]), "numeric"),
        (np.broadcast_to(np.uint8(1), (10**6, 10**6, 2)), "all channels together"),
        (ImagePart(STAINS[0], offset_px=(10**6, 0)), "on each side"),
        (ImagePart(STAINS[0], ("a", "b")), "1 channel, but 2 channel names"),
    ]:
        with pytest.raises(NichelensError, match=message):
            store_image(tmp_path, part)


def test_real_xenium_files_agree_with_tifffile(shared_data, tmp_path):
    path = shared_data / "imaging/xenium_v3_tiny/morphology_focus/morphology_focus_0002.ome.tif"
    image = store_image(tmp_path, path)
    assert [channel.name for channel in image.channels] == [
        "DAPI",
        "ATP1A1/CD45/E-Cadherin",
        "18S",
        "alphaSMA/Vimentin",
    ]
    expected = tifffile.imread(path, key=0, is_ome=False)
    np.testing.assert_array_equal(image.read_region(0, 2)[0], expected)
    low, high = image.channels[2].default_limits
    assert (
        0.3 < (np.quantile(expected[expected > 0], 0.95) - low) / (high - low) < 1
    )  # although 99% of the image is zero
