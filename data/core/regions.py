"""Named regions of a tissue: polygons with holes, each in the plane of one section.

A region is stored as an immutable table, which `Manifest.regions` names by its hash. Its coordinates are the imported
ones, so a later correction of the unit moves it together with the cells. Each polygon identifies its plane by an anchor
cell instead of a section name, because sections can be renamed and the section role can move to another column. The
table also names the planes of its time, so that a plane which is divided later passes its outlines to all its parts.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from scipy.spatial import KDTree

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, build_groups_from_codes
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.store.atomic_io import read_mapped_array, stage_file, translate_read_errors
from nichelens.data.store.filesystem import make_directory, path_exists
from nichelens.data.store.parquet import read_parquet, write_parquet

MAX_REGION_VERTICES = 5_000_000

type Outlines = dict[str, np.ndarray]
"""Disjoint shapely polygons by the name of their plane. An empty array means that the plane is known to have none."""


@dataclass(frozen=True)
class Region:
    """A named region, in the current unit of the dataset's measured positions.

    Attributes
    ----------
    outlines
        The polygons in each plane. A plane that is absent was not annotated.
    source
        How the outlines were made, as sentences for the methods text.
    fingerprint
        The string that identifies the name and the outlines in result keys.
    """

    name: str
    outlines: Outlines = field(compare=False)
    source: str
    fingerprint: str


def get_region_planes(dataset: Dataset) -> Groups:
    """Return the plane of each cell: its coordinate system, or its section if the sections are stacked in 3D."""
    if not dataset.is_spatial:
        raise NichelensError(
            f"{dataset.name} has no measured positions. Regions and distances need them, because the error of a "
            "predicted position is larger than a margin."
        )
    layout = dataset.layout("measured")
    return layout.facets if layout.positions.shape[1] > 2 else layout.coordinate_systems


def get_plane_name(dataset: Dataset, section: str) -> str:
    """Return the name of the plane that contains `section`, which may also be the name of a plane."""
    planes, sections = get_region_planes(dataset), dataset.sections
    if section in planes.names:
        return section
    if section not in sections.names:
        raise NichelensError(f"There is no section {section!r}. There are {format_choices(sections.names)}.")
    return planes.names[0]


def compute_region_fingerprint(name: str, version: str) -> str:
    """Return the fingerprint of the region `name` whose table has the hash `version`."""
    return compute_digest(name, version)


def read_region(dataset: Dataset, name: str) -> Region:
    """Return the region `name`, without the planes that have no cells in `dataset`."""
    if (version := dataset.manifest.regions.get(name)) is None:
        raise NichelensError(
            f"{dataset.name} has no region {name!r}. It has {format_choices(dataset.manifest.regions)}."
        )
    all_planes, planes = get_region_planes(dataset.unfiltered), get_region_planes(dataset)
    path = dataset.paths.get_region_file(version)
    anchors, polygons, source = _read_table(
        _TableRequest(path, dataset.position_scale, all_planes.fingerprint, dataset)
    )
    visible_names = {plane_name for plane_name, size in zip(planes.names, planes.sizes, strict=True) if size}
    rows_by_plane = Groups(all_planes.codes[anchors], all_planes.names).iter_members()
    outlines = {
        plane_name: polygons[rows][~shapely.is_empty(polygons[rows])]
        for plane_name, rows in zip(all_planes.names, rows_by_plane, strict=True)
        if len(rows) and plane_name in visible_names
    }
    return Region(name, outlines, source, compute_region_fingerprint(name, version))


def write_region(dataset: Dataset, outlines: Outlines, source: str) -> str:
    """Store `outlines`, which are in the current unit of the positions, and return the hash of their table."""
    vertex_count = sum(shapely.get_num_coordinates(polygons).sum() for polygons in outlines.values())
    if vertex_count > MAX_REGION_VERTICES:
        raise NichelensError(f"The region has {vertex_count:,} vertices, and the limit is {MAX_REGION_VERTICES:,}.")
    planes, positions = get_region_planes(dataset.unfiltered), dataset.unfiltered.layout("measured").positions[:, :2]
    tables = []
    for plane_name, cell_indices in zip(planes.names, planes.iter_members(), strict=True):
        if (polygons := outlines.get(plane_name)) is None:
            continue
        if len(polygons):
            cell_indices = cell_indices[np.isfinite(positions[cell_indices, 0])]
            tree = KDTree(positions[cell_indices], balanced_tree=False)
            anchors = cell_indices[tree.query(shapely.get_coordinates(shapely.point_on_surface(polygons)))[1]]
        else:
            polygons, anchors = np.array([shapely.Polygon()]), cell_indices[:1]
        geometry = shapely.to_wkb(scale_polygons(polygons, 1 / dataset.position_scale))
        tables.append(pd.DataFrame({"anchor": anchors, "geometry": geometry}))
    table = pd.concat(tables, ignore_index=True)
    table.attrs = {"source": source, "planes": planes.fingerprint}
    geometry_bytes = np.frombuffer(b"".join(table["geometry"]), np.uint8)
    version = compute_digest(table["anchor"].to_numpy(), geometry_bytes, table.attrs)
    make_directory(dataset.paths.regions)
    if not path_exists(planes_path := dataset.paths.get_planes_file(planes.fingerprint)):
        with stage_file(planes_path) as temporary_path:
            np.save(temporary_path, planes.codes)
    with stage_file(dataset.paths.get_region_file(version)) as temporary_path:
        write_parquet(temporary_path, table)
    return version


def scale_polygons(polygons: np.ndarray, factor: float) -> np.ndarray:
    """Return `polygons` with all coordinates multiplied by `factor`."""
    return shapely.transform(polygons, lambda coordinates: coordinates * factor)


def merge_polygons(geometries: np.ndarray) -> np.ndarray:
    """Return the disjoint, valid polygons that cover the areas of `geometries`, whose rings may cross themselves."""
    polygons = split_polygons(shapely.make_valid(geometries, method="structure", keep_collapsed=False))
    return split_polygons(shapely.disjoint_subset_union_all(polygons))


def split_polygons(geometries: np.ndarray | shapely.Geometry) -> np.ndarray:
    """Return the parts of `geometries` that have an area. A collection may contain multi-polygons."""
    parts = shapely.get_parts(shapely.get_parts(geometries))
    return parts[shapely.area(parts) > 0]


def locate_points(polygons: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the index of the polygon that covers each of the n x 2 `points`, or -1. Of several, it is the last."""
    order = np.argsort(points[:, 0])
    x, y = np.ascontiguousarray(points[order].T, np.float64)
    polygon_indices, bounds = np.full(len(points), -1, np.int32), shapely.bounds(polygons).reshape(-1, 4)
    starts, stops = np.searchsorted(x, bounds[:, 0]), np.searchsorted(x, bounds[:, 2], "right")
    # Copies, because preparing a geometry modifies it, and a prepared one must not be shared between threads.
    for index, polygon in enumerate(scale_polygons(polygons, 1)):
        strip_y = y[starts[index] : stops[index]]
        rows = starts[index] + np.flatnonzero((strip_y >= bounds[index, 1]) & (strip_y <= bounds[index, 3]))
        shapely.prepare(polygon)
        polygon_indices[order[rows[shapely.intersects_xy(polygon, x[rows], y[rows])]]] = index
    return polygon_indices


@dataclass(frozen=True)
class _TableRequest:
    """The cache key of a region's table, for the present unit and planes of `dataset`."""

    path: Path
    position_scale: float
    planes_fingerprint: str
    dataset: Dataset = field(compare=False)


@lru_cache(maxsize=64)
def _read_table(request: _TableRequest) -> tuple[np.ndarray, np.ndarray, str]:
    """Return the anchor and the polygon of each row, and the source. An empty polygon marks an annotated plane."""
    with translate_read_errors(request.path):
        table = read_parquet(request.path)
        polygons = scale_polygons(shapely.from_wkb(table["geometry"].to_numpy()), request.position_scale)
    anchors, dataset = table["anchor"].to_numpy(), request.dataset.unfiltered
    if (fingerprint := table.attrs.get("planes", request.planes_fingerprint)) != request.planes_fingerprint:
        former_planes = build_groups_from_codes(read_mapped_array(dataset.paths.get_planes_file(fingerprint)))
        anchors, polygons = _distribute_polygons(dataset, former_planes, anchors, polygons)
    return anchors, polygons, table.attrs["source"]


def _distribute_polygons(
    dataset: Dataset, former_planes: Groups, anchors: np.ndarray, polygons: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Repeat each polygon in every present plane of which it covers cells, and mark the others as annotated."""
    plane_codes, positions = get_region_planes(dataset).codes, dataset.layout("measured").positions[:, :2]
    rows_by_plane = Groups(former_planes.codes[anchors], former_planes.names).iter_members()
    tables = [pd.DataFrame({"anchor": anchors, "row": np.arange(len(anchors))})]
    for cell_indices, rows in zip(former_planes.iter_members(), rows_by_plane, strict=True):
        if len(rows):
            cell_rows = np.append(rows, -1)[locate_points(polygons[rows], positions[cell_indices])]
            tables.append(pd.DataFrame({"anchor": cell_indices, "row": cell_rows}))
    table = pd.concat(tables)
    table = table.assign(plane=plane_codes[table["anchor"]]).drop_duplicates(["plane", "row"])
    return table["anchor"].to_numpy(), np.append(polygons, shapely.Polygon())[table["row"]]
