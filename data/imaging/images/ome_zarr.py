"""Open the multiscale images of OME-Zarr and SpatialData, in Zarr format 2 or 3."""

import math
import warnings
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from nichelens.data.imaging.images.pixel_readers import (
    ImageFile,
    PixelReader,
    Region,
    check_image_size,
    convert_to_micrometres,
    join_contained_path,
)
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.filesystem import is_directory, list_directory, walk_files

DEFAULT_AXES = "tczyx"  # of OME-Zarr before version 0.3
MIN_CHUNK_SIDE_PX = 512  # smaller chunks are read together, because each call to zarr is slow


def open_ome_zarr(path: Path) -> ImageFile:
    """Open the full resolution of the image in the group `path`. Of a z-stack, only the middle plane is opened."""
    import zarr

    with warnings.catch_warnings(action="ignore"):  # about extensions of the format, which users cannot change
        group_path, attributes = _find_image_group(path)
        multiscale = attributes["multiscales"][0]
        array_path = join_contained_path(group_path, str(multiscale["datasets"][0]["path"]), path)
        array = zarr.open_array(array_path, mode="r")
    if "pickle" in repr(array.metadata).lower():
        raise ValueError("its chunks are pickled, and reading them could run code")
    if array.dtype.kind not in "buif":
        raise ValueError(f"its pixels have the type {array.dtype}")
    axes = _read_axes(multiscale, array.ndim)
    axis_names = [axis["name"].lower() for axis in axes]
    readers = _create_readers(path, array, axis_names)
    omero = attributes.get("omero") or (multiscale.get("metadata") or {}).get("omero") or {}
    channels = omero.get("channels") or (attributes.get("channels_metadata") or {}).get("channels") or []
    names = [str(channel.get("label", "")) for channel in channels]
    x_index = axis_names.index("x")
    return ImageFile(
        readers=readers,
        channel_names=[] if names == [str(index) for index in range(len(names))] else names,
        channel_colours=["#" + str(channel.get("color", "")).removeprefix("#").lower() for channel in channels],
        pixel_size_um=convert_to_micrometres(_read_scale(multiscale, x_index), axes[x_index].get("unit", "")),
        paths=tuple(dict.fromkeys([path, group_path, array_path])),
    )


def list_symbolic_links(paths: tuple[Path, ...]) -> list[Path]:
    """Return the links among the metadata files and chunks of an image, given its `ImageFile.paths`."""
    *group_paths, array_path = paths
    links = [path for path in walk_files(array_path) if path.is_symlink()]
    if directory_link := next(filter(is_directory, links), None):
        raise NichelensError(f"The image {paths[0]} has a link to a directory, {directory_link}. Copy its content.")
    return [path for group_path in group_paths for path in list_directory(group_path) if path.is_symlink()] + links


def read_group_attributes(path: Path) -> dict[str, Any]:
    """Return the attributes of a Zarr group, including those that OME-Zarr 0.5 nests under "ome"."""
    import zarr

    with warnings.catch_warnings(action="ignore"):  # about extensions of the format, which users cannot change
        attributes: dict[str, Any] = zarr.open_group(path, mode="r", use_consolidated=False).attrs.asdict()
    return attributes | attributes.get("ome", {})


def _find_image_group(path: Path) -> tuple[Path, dict[str, Any]]:
    if not list_directory(path, ".zgroup") + list_directory(path, "zarr.json"):
        raise NichelensError(f"{path} is a directory, but no OME-Zarr image. Choose an image file in it.")
    attributes = read_group_attributes(path)
    if "multiscales" in attributes:
        return path, attributes
    if "bioformats2raw.layout" in attributes:
        return _find_image_group(path / "0")
    raise NichelensError(f"The Zarr group {path} is no image: it has no 'multiscales'. Choose an image's group in it.")


def _read_axes(multiscale: dict[str, Any], n_dimensions: int) -> list[dict[str, str]]:
    systems = multiscale.get("coordinateSystems") or [multiscale]
    axes = systems[0].get("axes") or DEFAULT_AXES[-n_dimensions:]
    if len(axes) != n_dimensions:
        raise ValueError(f"its metadata has {len(axes)} axes, and its array {n_dimensions}")
    return [{"name": axis} if isinstance(axis, str) else axis for axis in axes]


def _read_scale(multiscale: dict[str, Any], axis_index: int) -> float:
    transforms = [
        transform
        for owner in (multiscale["datasets"][0], multiscale)
        for transform in owner.get("coordinateTransformations", [])
    ]
    return math.prod(transform["scale"][axis_index] for transform in transforms if "scale" in transform)


def _create_readers(path: Path, array: Any, axis_names: list[str]) -> tuple[PixelReader, ...]:
    """Return one reader for each set of channels that share their chunks."""
    spatial_axes = y_axis, x_axis = axis_names.index("y"), axis_names.index("x")
    shape = array.shape[y_axis], array.shape[x_axis]
    other_sizes = [size for name, size in zip(axis_names, array.shape, strict=True) if name not in ("x", "y", "z")]
    check_image_size(str(path), shape, math.prod(other_sizes))
    chunk_height, chunk_width = (
        min(-(-MIN_CHUNK_SIDE_PX // array.chunks[axis]) * array.chunks[axis], array.shape[axis])
        for axis in spatial_axes
    )
    slices_by_axis = []
    for name, size, chunk_size in zip(axis_names, array.shape, array.chunks, strict=True):
        step = chunk_size if name == "c" else 1
        starts = [size // 2] if name in ("x", "y", "z") else range(0, size, step)
        slices_by_axis.append([slice(start, min(start + step, size)) for start in starts])
    return tuple(
        PixelReader(
            path=path,
            shape=shape,
            dtype=array.dtype,
            n_samples=math.prod(axis_slice.stop - axis_slice.start for axis_slice in slices),
            decode=partial(_read_region, array, slices, spatial_axes),
            chunk_shape=(chunk_height, chunk_width),
        )
        for slices in product(*slices_by_axis)
    )


def _read_region(array: Any, slices: tuple[slice, ...], spatial_axes: tuple[int, int], region: Region) -> np.ndarray:
    selection = list(slices)
    selection[spatial_axes[0]] = slice(region.top, region.bottom)
    selection[spatial_axes[1]] = slice(region.left, region.right)
    return np.moveaxis(array[tuple(selection)], spatial_axes, (-2, -1)).reshape(-1, *region.shape)
