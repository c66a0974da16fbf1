"""Cell coordinates from the shapes elements that a SpatialData table annotates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from nichelens.data.readers.common.files import open_parquet, translate_parse_errors
from nichelens.data.readers.common.positions import XENIUM_PIXEL_UM, XENIUM_SCALE, parse_length_unit
from nichelens.data.readers.common.raw_dataset import PositionScale, RawDataset, build_id_index
from nichelens.data.readers.common.type_conversion import to_strings
from nichelens.data.readers.formats.anndata_elements import read_optional_element
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.store.filesystem import is_directory, is_regular_file, list_directory

AXES = ("x", "y")
MAX_CENTROID_ERROR = 0.005  # as a fraction of the extent of the cells
PREFERRED_SYSTEM = "global"  # the default coordinate system of spatialdata


@dataclass(frozen=True, eq=False)
class _Transformation:
    """An affine map from a shapes element to a named coordinate system."""

    matrix: np.ndarray  # shape (3, 3), in homogeneous coordinates
    unit: str  # the length unit of the target coordinate system


@dataclass(frozen=True, eq=False)
class _Shapes:
    """The centroids of one shapes element."""

    ids: pd.Index
    centroids: np.ndarray  # shape (n_shapes, 2), in the element's intrinsic coordinates
    transformations: dict[str, _Transformation]  # by the name of the target coordinate system


@dataclass(frozen=True)
class ShapesLink:
    """The link between a table and the shapes that it annotates.

    Attributes
    ----------
    region_key
        The column that names each cell's shapes element.
    instance_key
        The column of each cell's id within that element.
    directories
        The directory of each annotated element, by name.
    """

    region_key: str
    instance_key: str
    directories: dict[str, Path]


def get_link_column(dataset: RawDataset, root: Any, key: str) -> str | None:
    """Return the column that the table's attribute `key` ("region_key" or "instance_key") names, or None."""
    name = read_optional_element(root, f"uns/spatialdata_attrs/{key}") or root.attrs.get(key)
    return name if isinstance(name, str) and name in dataset.columns else None


def find_shapes(dataset: RawDataset, root: Any, table_path: Path) -> ShapesLink | None:
    """Return the link to the shapes in the store that contains `table_path`, or None if there are none."""
    region_key, instance_key = (get_link_column(dataset, root, key) for key in ("region_key", "instance_key"))
    if not region_key or not instance_key or table_path.parent.name not in ("tables", "table"):
        return None
    regions = set(to_strings(dataset.columns[region_key].drop_duplicates()).dropna())
    elements = filter(is_directory, list_directory(table_path.parent.parent / "shapes"))
    directories = {path.name: path for path in elements if path.name in regions}
    return ShapesLink(region_key, instance_key, directories) if directories else None


def assign_shape_positions(dataset: RawDataset, link: ShapesLink) -> tuple[RawDataset, bool]:
    """Set each cell's coordinates to the centroid of the shape with its instance id, or to NaN if there is none.

    Returns
    -------
    The dataset, and whether the regions are tiles of one coordinate system as opposed to separate sections.
    """
    elements = {name: _read_shapes(directory) for name, directory in link.directories.items()}
    system, scale, is_tiled = _select_coordinate_system(list(elements.values()))
    positions = np.full((len(dataset.cell_ids), 2), np.nan)
    instance_ids = build_id_index(dataset.columns[link.instance_key])
    regions = to_strings(dataset.columns[link.region_key])
    cell_indices_by_region = regions.groupby(regions).indices
    for name, shapes in elements.items():
        cell_indices = cell_indices_by_region[name]
        shape_indices = shapes.ids.get_indexer(instance_ids[cell_indices])
        if shape_indices.max() < 0:
            raise NichelensError(
                f"No value of the table's column {link.instance_key!r} "
                f"({format_choices(instance_ids[cell_indices[:2]])}) "
                f"is an id of the shapes {name!r} ({format_choices(shapes.ids[:2])}). Correct the ids, or import "
                "without coordinates (--positions none)."
            )
        matrix = shapes.transformations[system].matrix if system else np.eye(3)
        positions[cell_indices[shape_indices >= 0]] = (
            shapes.centroids[shape_indices[shape_indices >= 0]] @ matrix[:2, :2].T + matrix[:2, 2]
        )
    suffix = f", in the coordinate system {system!r}" if system else ""
    note = f"Coordinates are the centroids of the shapes {format_choices(elements)}{suffix}."
    return replace(dataset, positions=positions, position_scale=scale, y_down=True).with_notes(note), is_tiled


def adopt_shape_convention(dataset: RawDataset, link: ShapesLink) -> RawDataset:
    """Give `dataset` the scale and the y direction of the shapes, if its coordinates are their centroids."""
    try:
        shape_dataset, _ = assign_shape_positions(dataset, link)
    except NichelensError:  # the table's own coordinates need no shapes
        return dataset
    assert dataset.positions is not None
    assert shape_dataset.positions is not None
    distances = np.hypot(*(dataset.positions[:, :2] - shape_dataset.positions).T)
    if not (is_valid := np.isfinite(distances)).any():
        return dataset
    if np.median(distances[is_valid]) > MAX_CENTROID_ERROR * np.ptp(shape_dataset.positions[is_valid], axis=0).max():
        return dataset
    return replace(dataset, position_scale=shape_dataset.position_scale, y_down=True)


def _select_coordinate_system(elements: list[_Shapes]) -> tuple[str | None, PositionScale, bool]:
    """Return the target system (None for intrinsic coordinates), its scale, and whether the elements are tiled."""
    system = _find_common_system(elements)
    if not system:
        return None, PositionScale(), False
    matrices = [shapes.transformations[system].matrix for shapes in elements]
    is_tiled = any(not np.allclose(matrix[:, 2], matrices[0][:, 2]) for matrix in matrices)
    # spatialdata-io stores Xenium shapes in µm, with a transformation to image pixels.
    is_xenium = all(np.allclose(matrix[:2, :2] * XENIUM_PIXEL_UM, np.eye(2)) for matrix in matrices)
    if is_xenium and not is_tiled:
        return None, XENIUM_SCALE, False
    units = {shapes.transformations[system].unit for shapes in elements}
    scale = parse_length_unit(units.pop(), "according to the store") if len(units) == 1 else PositionScale()
    return system, scale, is_tiled


def _find_common_system(elements: list[_Shapes]) -> str | None:
    """Return a coordinate system to which all `elements` have a transformation, or None."""
    common_systems = [
        name for name in elements[0].transformations if all(name in shapes.transformations for shapes in elements)
    ]
    return PREFERRED_SYSTEM if PREFERRED_SYSTEM in common_systems else next(iter(common_systems), None)


def _read_shapes(directory: Path) -> _Shapes:
    """Read the ids, centroids and transformations of the shapes element in `directory`."""
    shape_ids, geometries = read_geometries(directory)
    with translate_parse_errors(f"shapes/{directory.name}", "SpatialData shapes"):
        transformations = parse_transformations(_open_group(directory).attrs)
    if not shape_ids.is_unique:
        duplicates = format_choices(shape_ids[shape_ids.duplicated()].unique()[:3])
        raise NichelensError(f"The shapes {directory.name!r} repeat the ids {duplicates}. Keep one shape per cell.")
    return _Shapes(shape_ids, shapely.bounds(shapely.centroid(geometries))[:, :2], transformations)


def _open_group(directory: Path) -> Any:
    import zarr

    return zarr.open_group(directory, mode="r", use_consolidated=False)


def read_geometries(
    directory: Path, id_column: str | None = None, selected_ids: pd.Index | None = None
) -> tuple[pd.Index, np.ndarray]:
    """Read the ids and the shapely geometries of a shapes element.

    Parameters
    ----------
    id_column
        A column that replaces the index as the ids, if the element has it.
    selected_ids
        If given, only the shapes with these ids are returned.
    """
    with translate_parse_errors(f"shapes/{directory.name}", "SpatialData shapes"):
        if is_parquet := is_regular_file(directory / "shapes.parquet"):
            table = open_parquet(directory / "shapes.parquet").read().to_pandas()
            ids = build_id_index(table[id_column] if id_column in table else table.index)
            geometries = table["geometry"].to_numpy(object)
        else:  # shapes format 0.1 has ragged arrays
            group = _open_group(directory)
            offsets = tuple(group[key][:].ravel() for key in sorted(group) if key.startswith("offset"))
            ids = build_id_index(group["Index"][:])
            geometries = shapely.from_ragged_array(_get_ragged_type(group), group["coords"][:], offsets or None)
        rows = slice(None) if selected_ids is None else ids.isin(selected_ids)
        return ids[rows], shapely.from_wkb(geometries[rows], on_invalid="fix") if is_parquet else geometries[rows]


def has_polygons(directory: Path) -> bool:
    """Return whether a shapes element has polygons, as opposed to circles."""
    with translate_parse_errors(f"shapes/{directory.name}", "SpatialData shapes"):
        if is_regular_file(directory / "shapes.parquet"):
            return "radius" not in open_parquet(directory / "shapes.parquet").schema_arrow.names
        return bool(_get_ragged_type(_open_group(directory)) != shapely.GeometryType.POINT)


def _get_ragged_type(group: Any) -> shapely.GeometryType:
    return shapely.GeometryType(group.attrs["spatialdata_attrs"]["geos"]["type"])


def parse_transformations(attributes: Mapping[str, Any]) -> dict[str, _Transformation]:
    """Return the transformations in the `attributes` of an element, by the name of their coordinate system."""
    return {
        spec["output"]["name"]: _Transformation(_build_matrix(spec), spec["output"]["axes"][0].get("unit") or "")
        for spec in attributes.get("coordinateTransformations", ())
    }


def _build_matrix(transformation: dict[str, Any]) -> np.ndarray:
    """Convert an OME-NGFF coordinate transformation to a 3 x 3 homogeneous matrix on x and y."""
    kind, matrix = transformation["type"], np.eye(3)
    if kind == "sequence":
        for step in transformation["transformations"]:
            matrix = _build_matrix({key: transformation[key] for key in ("input", "output")} | step) @ matrix
        return matrix
    input_axes, output_axes = (
        [[axis["name"] for axis in transformation[side]["axes"]].index(name) for name in AXES]
        for side in ("input", "output")
    )
    if kind == "scale":
        matrix[[0, 1], [0, 1]] = np.array(transformation["scale"])[input_axes]
    elif kind == "translation":
        matrix[:2, 2] = np.array(transformation["translation"])[input_axes]
    elif kind == "affine":
        matrix[:2] = np.array(transformation["affine"])[np.ix_(output_axes, [*input_axes, -1])]
    elif kind == "mapAxis":
        matrix[:2, :2] = [[transformation["mapAxis"].get(target) == source for source in AXES] for target in AXES]
    elif kind != "identity":
        raise NichelensError(
            f"The shapes have a coordinate transformation of type {kind!r}, which is not supported. "
            "Store their centroids in the table's obsm['spatial']."
        )
    return matrix
