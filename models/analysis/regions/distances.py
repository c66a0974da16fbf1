"""The distance of each cell to the boundary of a region or to the nearest cell of a type, and bands of distance."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import shapely
from scipy.spatial import KDTree

from nichelens.data.core.groups import Groups
from nichelens.data.core.layouts import Layout
from nichelens.data.core.regions import Outlines, locate_points, split_polygons
from nichelens.data.runtime.formatting import format_number
from nichelens.data.runtime.parallel import N_CPUS
from nichelens.models.analysis.regions.tissue import Tissue, round_length

MARGIN_BAND_NAMES = "Core", "Inner margin", "Outer margin", "Distant"
DEFAULT_MARGIN_UM = 50.0
MAX_CELLULAR_SPACING_UM = 25  # with a larger spacing, as of spots, a margin of 50 µm would hold too few of them
MARGIN_SPACINGS = 4
# A segment of a boundary is a margin if a disc beside it, on the outside, holds this many cells that are outside too.
# The radius of the disc and its gap from the segment are multiples of the cell spacing.
MIN_PROBE_CELLS, PROBE_RADIUS, PROBE_GAP = 3, 4, 1
CANDIDATE_SEGMENTS = 3  # with the nearest midpoints, among which the nearest segment is searched


def locate_cells(tissue: Tissue, outlines: Outlines) -> np.ndarray:
    """Return each cell's index into the concatenated polygons of `outlines`, or -1 if it is in none."""
    object_indices = np.full(len(tissue.points), -1, np.int32)
    offsets = dict(zip(outlines, np.cumsum([0, *map(len, outlines.values())]).tolist(), strict=False))
    for plane_name, cell_indices in tissue.iter_planes():
        if len(polygons := outlines.get(plane_name, np.empty(0))):
            polygon_indices = locate_points(polygons, tissue.points[cell_indices])
            object_indices[cell_indices] = np.where(polygon_indices < 0, -1, polygon_indices + offsets[plane_name])
    return object_indices


def compute_boundary_distances(tissue: Tissue, outlines: Outlines) -> np.ndarray:
    """Return each cell's distance to the boundary of `outlines`, which is negative inside.

    For a cell inside, only the parts of the boundary that face other tissue count, so neither the edge of the tissue
    nor an empty lumen is a margin. The distance is NaN in a plane without such a part, or without a polygon.
    """
    distances, is_inside = np.full(len(tissue.points), np.nan, np.float32), locate_cells(tissue, outlines) >= 0
    for plane_name, cell_indices in tissue.iter_planes():
        inner_indices, outer_indices = cell_indices[is_inside[cell_indices]], cell_indices[~is_inside[cell_indices]]
        if not len(outlines.get(plane_name, ())) or not len(outer_indices):
            continue
        starts, ends = _split_boundary(outlines[plane_name], tissue.points[cell_indices], tissue.spacing)
        outer_points = tissue.points[outer_indices]
        # The smallest float keeps a cell outside even if its distance rounds to zero.
        outer_distances = _measure_to_segments(outer_points, starts, ends)
        distances[outer_indices] = np.maximum(outer_distances, np.finfo(np.float32).tiny)
        if (is_margin := _faces_tissue(starts, ends, outer_points, tissue.spacing)).any():
            inner_points = tissue.points[inner_indices]
            distances[inner_indices] = -_measure_to_segments(inner_points, starts[is_margin], ends[is_margin])
    return distances


def compute_nearest_distances(layout: Layout, is_target: np.ndarray) -> np.ndarray:
    """Return each cell's distance to the nearest other target cell of its coordinate system, or NaN if it has none."""
    distances = np.full(len(is_target), np.nan, np.float32)
    for cell_indices, tree in _build_target_trees(layout, is_target):
        for is_own_type in False, True:  # the nearest target of a target cell is that cell itself
            indices = cell_indices[is_target[cell_indices] == is_own_type]
            distances[indices] = tree.query(layout.positions[indices], [1 + is_own_type], workers=N_CPUS)[0][:, 0]
    return np.where(np.isinf(distances), np.float32(np.nan), distances)


def count_nearby_targets(layout: Layout, is_target: np.ndarray, radius: float) -> np.ndarray:
    """Return the number of other target cells within `radius` of each cell."""
    counts = np.zeros(len(is_target))
    for indices, tree in _build_target_trees(layout, is_target):
        target_counts = tree.query_ball_point(layout.positions[indices], radius, return_length=True, workers=N_CPUS)
        counts[indices] = target_counts - is_target[indices]
    return counts


def get_default_margin(tissue: Tissue, unit: str | None) -> float:
    """Return the default width of a band: 50 µm for cells, and otherwise a round multiple of the spacing."""
    is_cellular = unit is not None and tissue.spacing <= MAX_CELLULAR_SPACING_UM
    return DEFAULT_MARGIN_UM if is_cellular else round_length(MARGIN_SPACINGS * tissue.spacing)


def name_bands(edges: Sequence[float], unit: str | None) -> tuple[str, ...]:
    """Return the names of the bands below, between and above the increasing `edges`."""
    if len(edges) == len(MARGIN_BAND_NAMES) - 1 and edges[1] == 0:
        return MARGIN_BAND_NAMES
    texts, suffix = [format_number(edge) for edge in edges], f" {unit}" if unit else ""
    if len(set(texts)) < len(texts):
        texts = [repr(edge) for edge in edges]
    inner_names = [f"{low} to {high}{suffix}" for low, high in pairwise(texts)]
    return f"Up to {texts[0]}{suffix}", *inner_names, f"Over {texts[-1]}{suffix}"


def assign_bands(distances: np.ndarray, edges: Sequence[float], unit: str | None) -> Groups:
    """Return the band of each cell. A band includes its upper edge, and a cell without a distance is in none."""
    codes = np.where(np.isnan(distances), -1, np.searchsorted(edges, distances)).astype(np.int32)
    return Groups(codes, name_bands(edges, unit))


def _build_target_trees(layout: Layout, is_target: np.ndarray) -> list[tuple[np.ndarray, KDTree]]:
    """Return the cell indices and a tree of the target cells, for each coordinate system that has any."""
    has_position = np.isfinite(layout.positions).all(axis=1)
    systems = (indices[has_position[indices]] for indices in layout.coordinate_systems.iter_members())
    return [
        (indices, KDTree(layout.positions[indices[is_target[indices]]], balanced_tree=False))
        for indices in systems
        if is_target[indices].any()
    ]


def _split_boundary(polygons: np.ndarray, points: np.ndarray, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and ends of short segments of all rings, directed so that the outside is on their right."""
    low, high = points.min(axis=0), points.max(axis=0)
    extent = float((high - low).max()) + spacing
    # Clipping bounds the number of segments of an outline that is drawn far beyond the tissue.
    clipped = split_polygons(shapely.intersection(polygons, shapely.box(*(low - 2 * extent), *(high + 2 * extent))))
    polygons, max_length = (clipped, max(spacing, extent / 1e5)) if len(clipped) else (polygons, np.inf)
    rings = shapely.get_rings(shapely.orient_polygons(polygons))
    vertices, ring_indices = shapely.get_coordinates(
        shapely.segmentize(rings, min(max_length, 1e30)), return_index=True
    )
    is_segment = (np.diff(ring_indices) == 0) & np.diff(vertices, axis=0).any(axis=1)
    return vertices[:-1][is_segment], vertices[1:][is_segment]


def _faces_tissue(starts: np.ndarray, ends: np.ndarray, outer_points: np.ndarray, spacing: float) -> np.ndarray:
    """Return whether each segment has tissue on its outside."""
    dx, dy = (ends - starts).T
    normals = np.column_stack([dy, -dx]) / np.hypot(dx, dy)[:, None]
    probes = (starts + ends) / 2 + normals * (PROBE_RADIUS + PROBE_GAP) * spacing
    tree = KDTree(outer_points, balanced_tree=False)
    distances, _ = tree.query(probes, [MIN_PROBE_CELLS], distance_upper_bound=PROBE_RADIUS * spacing, workers=N_CPUS)
    return np.isfinite(distances[:, 0])


def _measure_to_segments(points: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the distance of each point to the nearest segment."""
    ranks = list(range(1, min(CANDIDATE_SEGMENTS, len(starts)) + 1))
    _, candidates = KDTree((starts + ends) / 2, balanced_tree=False).query(points, ranks, workers=N_CPUS)
    squared_distances = np.full(len(points), np.inf)
    for segment_indices in candidates.T:
        offsets, directions = points - starts[segment_indices], (ends - starts)[segment_indices]
        fractions = (np.vecdot(offsets, directions) / np.vecdot(directions, directions)).clip(0, 1)
        offsets -= fractions[:, None] * directions
        np.minimum(squared_distances, np.vecdot(offsets, offsets), out=squared_distances)
    return np.sqrt(squared_distances)
