"""Read the viewport of a map from the URL, which stores it together with the id of its plane."""

from dataclasses import replace
from itertools import product

import numpy as np

from nichelens.dashboard.framework.renamed_groups import iter_group_versions
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.maps.facet_arrangement import PLANE_ID_LENGTH, build_facet_grid, compute_grid_key
from nichelens.dashboard.maps.facets import FacetGrid, Viewport
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.data.editing.orientation import iter_former_orientations

ZOOM_PREFIX = "zoom-"  # of the query parameters of all viewports
# Limits on each side of a viewport, relative to the width of the whole map. The upper one limits its coordinates too.
MIN_RELATIVE_SIDE = 1e-5
MAX_RELATIVE_SIDE = 1e3


def read_viewport(url_state: UrlState, parameter: str, spec: MapSpec) -> Viewport | None:
    """Return the viewport in a query parameter, or None if it is absent, invalid or belongs to another map.

    A viewport that was stored before sections were flipped or rotated, or groups renamed, is moved to show the same
    cells.
    """
    numbers, plane_id = url_state.get_numbers(parameter), url_state.get_text(f"{parameter}-of")
    if len(numbers) != 4 or not plane_id:
        return None
    left, right, bottom, top = numbers
    viewport, grid = (left, right, bottom, top), spec.grid
    map_width = grid.viewport[1] - grid.viewport[0]
    if not all(MIN_RELATIVE_SIDE < side / map_width < MAX_RELATIVE_SIDE for side in (right - left, top - bottom)):
        return None
    if max(map(abs, viewport)) >= MAX_RELATIVE_SIDE * map_width:
        return None
    if plane_id == grid.plane_id:
        return viewport
    former_grid = _find_former_grid(spec, plane_id)
    return transform_viewport(viewport, former_grid, grid) if former_grid else None


def _find_former_grid(spec: MapSpec, plane_id: str) -> FacetGrid | None:
    """Search the dataset's earlier orientations and group names for the grid that had `plane_id`."""
    if spec.dataset is None:
        return None
    orientations = [spec.facets.orientation, *iter_former_orientations(spec.dataset)]
    for split, orientation in product(iter_group_versions(spec.dataset, spec.facets.split), orientations):
        facets = replace(spec.facets, split=split, orientation=orientation)
        if compute_grid_key(facets)[:PLANE_ID_LENGTH] == plane_id:
            return build_facet_grid(facets)
    return None


def transform_viewport(viewport: Viewport, source: FacetGrid, target: FacetGrid) -> Viewport:
    """Return the smallest viewport on `target` with the content of `viewport` on `source`, a grid of the same cells."""
    left, right, bottom, top = viewport
    points = source.find_points_in_viewport(viewport)
    if not len(points):
        points = np.hypot(source.x - (left + right) / 2, source.y - (bottom + top) / 2).argmin(keepdims=True)
    facet_indices = np.unique(source.facet_indices[points])
    if len(facet_indices) > 1:  # each facet has its own transform, so only the cells can be followed
        x, y, margin = target.x[points], target.y[points], target.cell_spacing
        return x.min() - margin, x.max() + margin, y.min() - margin, y.max() + margin
    corners = np.array([[left, bottom], [left, top], [right, bottom], [right, top]])
    x, y = target.facets[facet_indices[0]].to_plane(source.facets[facet_indices[0]].to_section(corners)).T
    return x.min(), x.max(), y.min(), y.max()
