"""Outline the areas in which some cell types are concentrated, as contours of their smoothed local fraction."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely

from nichelens.data.core.groups import Groups, build_groups_from_codes
from nichelens.data.core.regions import Outlines, locate_points, split_polygons
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.regions.tissue import Tissue, estimate_spacing

# Lengths are multiples of the cell spacing around the member cells.
DEFAULT_SMOOTHING = 1.25
MIN_SMOOTHING = 0.5
MAX_FILLED_HOLE_SIDE = 40  # a larger empty hole is a cavity of the organ, not a lumen of the object
SIMPLIFICATION_TOLERANCE = 0.1
MIN_RELATIVE_DENSITY = 0.2  # of cells; this ends an outline about one cell beyond the edge of the tissue
MAX_DEFAULT_FRACTION = 0.5
BACKGROUND_Z_SCORE = 4  # by which the default fraction exceeds that of randomly scattered members
NEIGHBOUR_COUNT = 20
KERNEL_RADIUS = 3  # standard deviations
MAX_RASTER_PIXELS = 100_000_000


@dataclass(frozen=True)
class OutlineSettings:
    """The parameters of `find_outlines`.

    Attributes
    ----------
    spacing
        The cell spacing around the member cells.
    smoothing
        The standard deviation of the Gaussian kernel.
    min_fraction
        The local fraction of members at the outline.
    min_cells
        The number of members that an object needs, and the number of cells that a hole needs.
    """

    spacing: float
    smoothing: float
    min_fraction: float
    min_cells: int


def resolve_settings(
    tissue: Tissue,
    is_member: np.ndarray,
    is_labelled: np.ndarray,
    *,
    smoothing: float | None,
    min_fraction: float | None,
    min_cells: int,
) -> OutlineSettings:
    """Return the settings, with defaults for those that are None. They are the same in all sections.

    The default fraction is halfway between the typical fractions around members and around other cells, so that thin
    or mixed structures are found too. It stays well above the latter, so that scattered members give no outline.
    """
    cells, neighbours, distances = tissue.sample_neighbours(NEIGHBOUR_COUNT, is_member, is_labelled & ~is_member)
    spacing = estimate_spacing(distances[is_member[cells]])
    smoothing = max(DEFAULT_SMOOTHING * spacing if smoothing is None else smoothing, MIN_SMOOTHING * spacing)
    if min_fraction is None:
        member_counts, labelled_counts = (
            (mask[neighbours] & (neighbours >= 0)).sum(axis=1) for mask in (is_member, is_labelled)
        )
        fractions, is_query_member = member_counts / np.maximum(labelled_counts, 1), is_member[cells]
        background = float(fractions[~is_query_member].mean()) if not is_query_member.all() else 1
        effective_count = 4 * math.pi * (smoothing / spacing) ** 2 * is_labelled.mean()
        noise_limit = background + BACKGROUND_Z_SCORE * math.sqrt(background * (1 - background) / effective_count)
        midpoint = (float(np.median(fractions[is_query_member])) + background) / 2
        min_fraction = round(min(max(midpoint, noise_limit, 2 / effective_count), MAX_DEFAULT_FRACTION), 2) or 0.01
    return OutlineSettings(spacing, smoothing, min_fraction, min_cells)


def find_outlines(
    tissue: Tissue, is_member: np.ndarray, is_labelled: np.ndarray, settings: OutlineSettings, progress: Progress
) -> Outlines:
    """Return the outlines of the members in every plane that has labelled cells.

    Cells that are not labelled count as tissue, but neither for nor against the fraction of members.
    """
    outlines, add_count = {}, progress.create_counter(len(tissue.points))
    for plane_name, cell_indices in tissue.iter_planes():
        if not is_labelled[cell_indices].any():
            continue
        arrays = [np.empty(0, object)]
        for rows in _iter_fragments(tissue.points[cell_indices], 2 * (KERNEL_RADIUS + 1) * settings.smoothing):
            if is_member[indices := cell_indices[rows]].sum() >= settings.min_cells:
                points = np.asarray(tissue.points[indices], np.float64)
                contours = _trace_contours(points, is_member[indices], is_labelled[indices], settings)
                arrays.append(_clean_polygons(contours, points, is_member[indices], settings))
            add_count(len(rows))
        outlines[plane_name] = np.concatenate(arrays)
    return outlines


def find_most_clustered_group(tissue: Tissue, groups: Groups) -> str:
    """Return the group whose cells have most neighbours of their own group, beyond those expected by chance."""
    cells, neighbours, _ = tissue.sample_neighbours(NEIGHBOUR_COUNT, groups.codes >= 0)
    codes = groups.codes[cells]
    own_fractions = ((groups.codes[neighbours] == codes[:, None]) & (neighbours >= 0)).mean(axis=1)
    excess_sums = np.bincount(codes, own_fractions - groups.sizes[codes] / groups.sizes.sum(), len(groups))
    return groups.names[(excess_sums / (np.bincount(codes, minlength=len(groups)) + NEIGHBOUR_COUNT)).argmax()]


def _iter_fragments(points: np.ndarray, min_gap: float) -> Iterator[np.ndarray]:
    """Yield the rows of each piece of tissue, so that the empty space between pieces is never rasterized."""
    from scipy import ndimage

    grid_indices = []
    for coordinates in points.T:
        bins, rows = np.unique(np.floor(coordinates / min_gap), return_inverse=True)
        grid_indices.append(np.cumsum(np.minimum(np.diff(bins, prepend=bins[0]), 2)).astype(np.intp)[rows])
    is_occupied = np.zeros([indices.max() + 1 for indices in grid_indices], bool)
    is_occupied[*grid_indices] = True
    return build_groups_from_codes(ndimage.label(is_occupied, np.ones((3, 3)))[0][*grid_indices] - 1).iter_members()


def _trace_contours(
    points: np.ndarray, is_member: np.ndarray, is_labelled: np.ndarray, settings: OutlineSettings
) -> np.ndarray:
    """Return the polygons within which both the fraction of members and the density of cells are high enough."""
    import contourpy
    from scipy import ndimage

    pixel_size = max(settings.spacing / 2, settings.smoothing / 3)
    padding = (KERNEL_RADIUS + 1) * settings.smoothing
    origin = points.min(axis=0) - padding
    width, height = np.ceil((points.max(axis=0) + padding - origin) / pixel_size).astype(int) + 1
    if width * height > MAX_RASTER_PIXELS:
        raise NichelensError(
            f"A section is too large to outline with a smoothing of {settings.smoothing:g}. Increase the smoothing."
        )
    columns, rows = np.rint((points - origin) / pixel_size).astype(np.intp).T

    def compute_density(weights: np.ndarray) -> np.ndarray:
        image = np.zeros((height, width), np.float32)
        np.add.at(image, (rows, columns), weights.astype(np.float32) * (settings.spacing / pixel_size) ** 2)
        return ndimage.gaussian_filter(image, settings.smoothing / pixel_size, truncate=KERNEL_RADIUS, output=image)

    member_excess = compute_density(is_member - settings.min_fraction * is_labelled)
    field = np.minimum(member_excess, compute_density(np.ones(len(points))) - MIN_RELATIVE_DENSITY)
    generator = contourpy.contour_generator(z=field, fill_type="ChunkCombinedOffsetOffset")
    chunks: Any = generator.filled(1e-6, np.inf)  # its type depends on the fill type
    (vertices,), (ring_offsets,), (polygon_offsets,) = chunks
    if vertices is None:
        return np.empty(0, object)
    offsets = ring_offsets, polygon_offsets
    return shapely.from_ragged_array(shapely.GeometryType.POLYGON, origin + vertices * pixel_size, offsets)


def _clean_polygons(
    polygons: np.ndarray, points: np.ndarray, is_member: np.ndarray, settings: OutlineSettings
) -> np.ndarray:
    """Drop the polygons with few members, fill the holes with few cells, and simplify the outlines."""
    member_counts = np.bincount(locate_points(polygons, points[is_member]) + 1, minlength=len(polygons) + 1)[1:]
    if not len(polygons := polygons[member_counts >= settings.min_cells]):
        return polygons
    rings, polygon_indices = shapely.get_rings(polygons, return_index=True)
    is_retained = np.diff(polygon_indices, prepend=-1) > 0  # the first ring of a polygon is its exterior
    holes = shapely.polygons(rings[~is_retained])
    order = np.argsort(-(areas := shapely.area(holes)))  # holes can be nested, and a cell counts for the innermost
    cell_counts = np.bincount(np.append(order, len(holes))[locate_points(holes[order], points)], None, len(holes) + 1)
    is_large = areas > (MAX_FILLED_HOLE_SIDE * settings.spacing) ** 2
    is_retained[~is_retained] = (cell_counts[:-1] >= settings.min_cells) | is_large
    polygons = shapely.polygons(rings[is_retained], indices=polygon_indices[is_retained])
    return split_polygons(shapely.make_valid(shapely.simplify(polygons, SIMPLIFICATION_TOLERANCE * settings.spacing)))
