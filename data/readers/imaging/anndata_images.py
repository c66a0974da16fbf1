"""The images that scanpy and squidpy keep in `uns["spatial"]`. Source coordinates are those of `obsm["spatial"]`."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from nichelens.data.imaging.images.bitmaps import open_array
from nichelens.data.imaging.sources import ImageSource, ImagingSource, SourceCells
from nichelens.data.readers.common.files import translate_parse_errors
from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.metadata import ROLE_COLUMN_NAMES
from nichelens.data.readers.common.raw_dataset import build_id_index
from nichelens.data.readers.common.type_conversion import to_strings
from nichelens.data.readers.formats.anndata_elements import open_anndata, read_annotations, read_optional_element
from nichelens.data.readers.imaging.source_cells import to_arrow_ids
from nichelens.data.readers.imaging.source_files import SourceFiles
from nichelens.data.readers.imaging.visium import PREVIEW_KEYS, build_preview_image
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.memory import check_memory

LIBRARY_COLUMN_NAMES = ("library_id", "library", *ROLE_COLUMN_NAMES["section"])
SEGMENTATION_KEY = "segmentation"  # squidpy's label image


def read_anndata_imaging(files: SourceFiles) -> list[ImagingSource]:
    """Return a source for each library that has an image."""
    path = files.register_store(files.known_files["counts"])
    with open_anndata(path) as root:
        libraries = {
            name: group for name, group in _list_children(root, "uns/spatial") if _list_children(group, "images")
        }
        if not libraries:
            return []
        obs, _ = read_annotations(root, "obs")
        library_names = _find_library_names(
            obs, [name for name, _ in _list_children(root, "uns/spatial") if name != "is_single"]
        )
        positions = next(
            (read_optional_element(root, f"obsm/{key}") for key in ("spatial", "X_spatial") if f"obsm/{key}" in root),
            None,
        )
        sources = []
        for name, group in libraries.items():
            if library_names is not None and not (library_names == name).any():
                continue  # a subset keeps the images of all libraries
            library_files = replace(files, directory=path)
            library_files.paths.append(path)
            description = f"the image of the library {name!r}"
            cells = library_files.read_part(
                description, partial(_select_cells, obs, positions, library_names, name, path.name)
            )
            read_cells = partial(replace, cells) if cells else None
            image = library_files.read_part(description, partial(_read_image, group, read_cells)) if cells else None
            sources.append(library_files.build_source("AnnData", read_cells, [image], slide_name=name))
            if not cells:
                break  # the other libraries have the same problem
        return sources


def _list_children(group: Any, key: str) -> list[tuple[str, Any]]:
    if hasattr(group, "shape") or key not in group or hasattr(group[key], "shape"):
        return []
    return [(name, group[key][name]) for name in sorted(group[key])]


def _find_library_names(obs: pd.DataFrame, libraries: Collection[str]) -> np.ndarray | None:
    """Return each cell's library, or None if the file does not say."""
    named_columns = [column for name in LIBRARY_COLUMN_NAMES if (column := find_column(obs, name))]
    other_columns = [column for column in obs if not pd.api.types.is_numeric_dtype(obs[column])]
    # Clusters are often named "0", "1", ..., as are the libraries that `concat` numbers.
    is_numbered = all(name.isdigit() for name in libraries)
    match_counts = {}
    for column in dict.fromkeys(named_columns if is_numbered else named_columns + other_columns):
        match_counts[column] = to_strings(obs[column].drop_duplicates()).isin(libraries).sum()
    if any(match_counts.values()):
        return to_strings(obs[max(match_counts, key=match_counts.__getitem__)]).fillna("").to_numpy(object)
    has_several_slides = not obs.index.is_unique or any(obs[column].nunique() > 1 for column in named_columns)
    if {"array_row", "array_col"} <= set(obs):
        has_several_slides = obs.duplicated(["array_row", "array_col"]).any()
    return np.full(len(obs), next(iter(libraries)), object) if len(libraries) == 1 and not has_several_slides else None


def _select_cells(
    obs: pd.DataFrame, positions: Any, library_names: np.ndarray | None, name: str, file_name: str
) -> SourceCells:
    if np.ndim(positions) != 2 or np.shape(positions)[0] != len(obs) or np.shape(positions)[1] < 2:
        raise NichelensError(f"{file_name} has no coordinates in obsm['spatial'], to which the image would refer.")
    if library_names is None:
        raise NichelensError(
            f"No column of {file_name} says which cells belong to it. Add a column 'library_id' with the keys of "
            f"uns['spatial'], such as {format_choices([name])}."
        )
    is_member = library_names == name
    ids = to_arrow_ids(build_id_index(obs.index)[is_member])
    return SourceCells(ids, np.asarray(positions, np.float64)[is_member, :2])


def _read_image(library: Any, read_cells: Callable[[], SourceCells] | None) -> ImageSource | None:
    """Return the image with the largest scale factor that can be read. Raise the first error if none can."""
    scale_factors = read_optional_element(library, "scalefactors")
    scale_factors = dict(scale_factors) if isinstance(scale_factors, dict) else {}
    scale_factors.setdefault("tissue_fullres_scalef", 1)  # CELLxGENE's key, which has no factor
    arrays = {
        key: array for key, array in _list_children(library, "images") if len(getattr(array, "shape", ())) in (2, 3)
    }
    keys = [key for key in arrays if key != SEGMENTATION_KEY]
    errors = []
    for key in sorted(keys, key=lambda key: (key not in (*PREVIEW_KEYS, "fullres"), -max(arrays[key].shape))):
        try:
            return build_preview_image(_read_pixels(arrays[key]), key, scale_factors, read_cells)
        except NichelensError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return None


def _read_pixels(array: Any) -> np.ndarray:
    """Read an image. scanpy stores RGB as floats from 0 to 1, which take a quarter of the memory as uint8."""
    if array.dtype.kind not in "fiu" or not array.size:
        raise NichelensError("The image has no numeric pixels.")
    check_memory("Reading the image", 2 * array.size * array.dtype.itemsize)
    with translate_parse_errors("The image", "an array"):
        pixels = np.asarray(array[...])
    if pixels.ndim == 2 or pixels.shape[2] not in (3, 4):
        return pixels
    (reader,) = open_array(pixels, "", has_channel_names=False).readers
    return np.moveaxis(reader.decode(reader.bounds), 0, 2)
