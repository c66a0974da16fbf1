"""Selection of the coordinates in an AnnData file, and inference of their unit."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nichelens.data.readers.common.import_options import resolve_choice
from nichelens.data.readers.common.positions import (
    COSMX_GLOBAL,
    PROSEG_SCALE,
    infer_coordinate_convention,
    infer_cosmx_scale,
    parse_length_unit,
    set_positions_from_columns,
)
from nichelens.data.readers.common.raw_dataset import RawDataset
from nichelens.data.readers.formats.anndata_elements import read_optional_element
from nichelens.data.readers.formats.spatialdata_shapes import (
    adopt_shape_convention,
    assign_shape_positions,
    find_shapes,
    get_link_column,
)
from nichelens.data.readers.inference.embedding_columns import find_coordinate_columns

# spatialdata-io and squidpy store CosMx global coordinates under these keys, and per-field ones under "spatial".
GLOBAL_KEYS = ("global", "spatial_fov")
# Lower-case `obsm` keys that hold coordinates, in order of preference.
POSITION_KEYS = (*GLOBAL_KEYS, "spatial", "x_spatial", "coordinates", "xy", "coords", "x_spatial_coords")
# Values of `ImportOptions.positions` that are not `obsm` keys.
COSMX_GLOBAL_OPTION = ", ".join(COSMX_GLOBAL)
SHAPES_OPTION = "shapes"


def assign_anndata_positions(dataset: RawDataset, root: Any, path: Path, requested: str | None) -> RawDataset:
    """Set the coordinates from an `obsm` array, a pair of `obs` columns or SpatialData shapes.

    Parameters
    ----------
    dataset
        The dataset, with the `obsm` arrays in `embeddings`.
    root
        The open AnnData group.
    path
        The path of that group, which may be a table within a SpatialData store.
    requested
        The value of `ImportOptions.positions`, or None to select the coordinates automatically.
    """
    column_pairs = {f"{x}, {y}": (x, y) for x, y in find_coordinate_columns(dataset)}
    shapes = find_shapes(dataset, root, path)
    alternatives = _list_position_options(dataset, list(column_pairs), has_shapes=shapes is not None)
    selected_option = resolve_choice("positions", alternatives, requested, default=alternatives[0])
    dataset = dataset.with_alternatives("positions", selected_option, alternatives)

    regions_are_tiles = selected_option in (*GLOBAL_KEYS, COSMX_GLOBAL_OPTION) and _is_cosmx(dataset)
    if selected_option in column_pairs:
        dataset = set_positions_from_columns(dataset, *column_pairs[selected_option])
    elif selected_option == SHAPES_OPTION and shapes:
        dataset, regions_are_tiles = assign_shape_positions(dataset, shapes)
    elif selected_option != "none":
        dataset = _set_positions_from_obsm(dataset, selected_option)
        dataset = _infer_platform_scale(dataset, root, [x for x, _ in column_pairs.values()])
        if dataset.position_scale.um_per_unit is None and (regions_are_tiles or selected_option == "spatial_fov"):
            dataset = replace(dataset, position_scale=infer_cosmx_scale(dataset.columns))
        if shapes and dataset.position_scale.um_per_unit is None:
            dataset = adopt_shape_convention(dataset, shapes)
        elif selected_option == "spatial" and _has_images(root):
            dataset = replace(dataset, y_down=True)  # otherwise the images would be shown mirrored
    if not regions_are_tiles and dataset.roles is None:
        dataset = _add_region_sections(dataset, root)
    for key in "spatial_units", "spatial_unit":
        if isinstance(unit := read_optional_element(root, f"uns/{key}"), str):
            return replace(dataset, position_scale=parse_length_unit(unit, "according to the file"))
    return dataset


def _list_position_options(dataset: RawDataset, column_options: list[str], *, has_shapes: bool) -> list[str]:
    """Return the valid values of `ImportOptions.positions`, in order of preference."""
    obsm_keys = [key for key, array in dataset.embeddings.items() if array.shape[1] <= 3]
    standard_keys = [key for name in POSITION_KEYS for key in obsm_keys if key.lower() == name]
    cosmx_options = [COSMX_GLOBAL_OPTION] if COSMX_GLOBAL_OPTION in column_options else []
    shape_options = [SHAPES_OPTION] if has_shapes else []
    return list(dict.fromkeys([*cosmx_options, *standard_keys, *column_options, *shape_options, "none", *obsm_keys]))


def _set_positions_from_obsm(dataset: RawDataset, key: str) -> RawDataset:
    embeddings = dict(dataset.embeddings)
    positions = embeddings.pop(key).astype(np.float64)
    note = f"Coordinates are read from obsm[{key!r}]."
    return replace(dataset, positions=positions, embeddings=embeddings).with_notes(note)


def _has_images(root: Any) -> bool:
    libraries = root["uns/spatial"] if "uns/spatial" in root else {}
    names = list(libraries) if hasattr(libraries, "keys") else []
    return any(f"uns/spatial/{name}/images/{key}" in root for name in names for key in ("hires", "lowres"))


def _is_cosmx(dataset: RawDataset) -> bool:
    names = set(dataset.columns)
    return bool(names & {COSMX_GLOBAL[0], "CenterX_local_px", "Mean.DAPI", "fov_labels"}) or {"fov", "cell_ID"} <= names


def _add_region_sections(dataset: RawDataset, root: Any) -> RawDataset:
    """Make each region of a SpatialData table a section, since each has its own coordinate system."""
    key = get_link_column(dataset, root, "region_key")
    if key is None or "section" in dataset.columns or dataset.columns[key].nunique() < 2:
        return dataset
    return replace(dataset, columns=dataset.columns.assign(section=dataset.columns[key]))


def _infer_platform_scale(dataset: RawDataset, root: Any, x_columns: list[str]) -> RawDataset:
    """Infer the unit of `obsm` coordinates from a vendor's x column that equals them, or from ProSeg's metadata."""
    assert dataset.positions is not None
    for x_column in x_columns:
        x = pd.to_numeric(dataset.columns[x_column], errors="coerce").to_numpy(np.float64, na_value=np.nan)
        if np.allclose(x, dataset.positions[:, 0], equal_nan=True):
            scale, y_down = infer_coordinate_convention(dataset.columns, x_column)
            if scale.um_per_unit:
                return replace(dataset, position_scale=scale, y_down=y_down)
    if "uns/proseg_run" in root:
        return replace(dataset, position_scale=PROSEG_SCALE, y_down=True)
    return dataset
