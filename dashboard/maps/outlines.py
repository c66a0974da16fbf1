"""Convert the polygons of regions to the line layers of a map."""

import numpy as np
import shapely

from nichelens.dashboard.maps.layers import LineLayer
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.regions import Outlines, get_plane_name

MAX_VERTICES = 80_000  # that are sent to the browser for one region; more are simplified
MAX_SIMPLIFICATION_STEPS = 6


def build_outline_layers(
    dataset: Dataset,
    outlines: Outlines,
    colour: str,
    *,
    section: str | None = None,
    width_px: float = 1,
    is_dotted: bool = False,
) -> list[LineLayer]:
    """Return one layer for each section, or only for `section`, of a map of the measured positions."""
    section = section if section in dataset.sections.names else None  # as in `MapSpec.from_layout`
    polygons_by_index = {
        index: polygons
        for index, name in enumerate(dataset.sections.names)
        if section in (None, name) and len(polygons := outlines.get(get_plane_name(dataset, name), np.empty(0)))
    }
    for step in range(MAX_SIMPLIFICATION_STEPS):
        vertex_count = sum(shapely.get_num_coordinates(polygons).sum() for polygons in polygons_by_index.values())
        if vertex_count <= MAX_VERTICES:
            break
        mean_length = sum(shapely.length(polygons).sum() for polygons in polygons_by_index.values()) / vertex_count
        polygons_by_index = {
            index: shapely.simplify(polygons, mean_length * 2**step / 4, preserve_topology=False)
            for index, polygons in polygons_by_index.items()
        }
    return [
        LineLayer(_join_rings(polygons), index, colour=colour, width_px=width_px, is_dotted=is_dotted)
        for index, polygons in polygons_by_index.items()
    ]


def _join_rings(polygons: np.ndarray) -> np.ndarray:
    """Return the vertices of all rings as one polyline, which a row of NaN interrupts between two rings."""
    vertices, ring_indices = shapely.get_coordinates(shapely.get_rings(shapely.get_parts(polygons)), return_index=True)
    return np.insert(vertices, np.flatnonzero(np.diff(ring_indices)) + 1, np.nan, axis=0)
