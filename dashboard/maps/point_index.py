"""The spatial index of the points of a `FacetGrid`, with which a query costs only what it covers."""

from dataclasses import dataclass

import numpy as np

from nichelens.data.core.spatial_bins import BinLayout, sort_into_bins


@dataclass(frozen=True, eq=False)
class PointIndex:
    """Copies of a grid's arrays in spatial order. `points` has the index of each entry in the grid's own order."""

    layout: BinLayout
    bin_offsets: np.ndarray
    points: np.ndarray
    cell_indices: np.ndarray
    x: np.ndarray
    y: np.ndarray

    @classmethod
    def from_points(cls, x: np.ndarray, y: np.ndarray, cell_indices: np.ndarray) -> PointIndex:
        layout, bin_offsets, order = sort_into_bins(x, y)
        return cls(layout, bin_offsets, order, cell_indices.take(order), x.take(order), y.take(order))

    def find_ranges(self, viewport: tuple[float, float, float, float], margin: float = 0) -> np.ndarray:
        """Return n x 2 starts and stops that include the entries within `margin` of `viewport`, and some near them."""
        left, right, bottom, top = viewport
        return self.layout.find_ranges(self.bin_offsets, (left - margin, bottom - margin, right + margin, top + margin))
