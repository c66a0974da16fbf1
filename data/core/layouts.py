"""The spatial layout of a dataset's cells, measured or predicted, and neighbour queries on it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.data.core.neighbours.search import NeighbourBlock, NeighbourTable, find_nearest_neighbours
from nichelens.data.core.results import Result
from nichelens.data.core.standard_outputs import LayoutOutput


@dataclass(frozen=True, eq=False)
class Layout:
    """The positions of the cells, with a way to find their neighbours.

    Analyses must call `iter_neighbours` instead of reading `positions`, because a predicted layout may define its
    neighbours by posterior samples or by a table.

    Attributes
    ----------
    positions
        The positions to display, with NaN for a cell that has none. Shape (n_cells, 2 or 3).
    coordinate_systems
        The coordinate system of each cell. Cells in different coordinate systems are never neighbours.
    facets
        The groups of cells that can be plotted on one pair of axes.
    unit
        "µm", or None if the unit is unknown.
    y_down
        Whether y increases downwards.
    fingerprint
        The string that identifies this layout in result keys.
    position_samples
        Posterior samples of predicted positions. Shape (n_samples, n_cells, 2 or 3).
    neighbour_table
        Precomputed neighbours. If there are any, `positions` is for display only.
    point_estimates
        The positions of least expected error, if `positions` is a posterior sample instead.
    point_estimate_facets
        The facets of `point_estimates`, if they differ from `facets`.
    """

    kind: Literal["measured", "predicted"]
    positions: np.ndarray
    coordinate_systems: Groups
    facets: Groups
    unit: str | None
    y_down: bool
    fingerprint: str
    position_samples: np.ndarray | None = None
    neighbour_table: NeighbourTable | None = None
    point_estimates: np.ndarray | None = None
    point_estimate_facets: Groups | None = None

    @property
    def has_sections_side_by_side(self) -> bool:
        """Whether `facets` are unrelated reference sections, and `point_estimates` an embedding across them."""
        return self.point_estimate_facets is not None

    @property
    def metric_positions(self) -> np.ndarray:
        """The positions on which to measure distances that are longer than those between neighbours."""
        return self.positions if self.neighbour_table is None or self.point_estimates is None else self.point_estimates

    @property
    def n_position_samples(self) -> int:
        """The number of samples over which an analysis averages; 1 for a measured layout."""
        if self.neighbour_table is not None:
            return len(self.neighbour_table.indices)
        return 1 if self.position_samples is None else len(self.position_samples)

    @property
    def max_neighbours(self) -> int | None:
        """The number of neighbours per cell in `neighbour_table`, or None. A larger `k` gives padded results."""
        return None if self.neighbour_table is None else self.neighbour_table.indices.shape[2]

    def iter_neighbours(
        self, k: int, sample_index: int = 0, *, query_mask: np.ndarray | None = None, radius: float = np.inf
    ) -> Iterator[NeighbourBlock]:
        """Yield the nearest neighbours of the cells, in blocks that bound the memory use.

        Parameters
        ----------
        k
            The number of neighbours per cell.
        sample_index
            The index of the position sample, below `n_position_samples`.
        query_mask
            The mask of the query cells, shape (n_cells,). None queries all cells. Any cell can be a neighbour.
        radius
            The maximum distance of a neighbour, in `unit`.
        """
        if self.neighbour_table is not None:
            return self.neighbour_table.iter_neighbours(k, sample_index, query_mask, radius)
        positions = self.positions if self.position_samples is None else self.position_samples[sample_index]
        return find_nearest_neighbours(positions, self.coordinate_systems, k, query_mask=query_mask, radius=radius)


@lru_cache(maxsize=16)
def read_predicted_layout(result: Result) -> Layout:
    """Return the layout of a result whose output is a `LayoutOutput`."""
    output = LayoutOutput.from_result(result)
    indices, distances = output.neighbour_indices, output.neighbour_distances
    facets = Groups(output.facet_codes, output.facet_names)
    return Layout(
        kind="predicted",
        positions=output.positions,
        coordinate_systems=Groups(output.coordinate_system_codes, output.coordinate_system_names),
        facets=result.get_column(output.section_column).groups if output.section_column else facets,
        unit=output.unit,
        y_down=output.y_down,
        fingerprint=result.key,
        position_samples=output.position_samples,
        neighbour_table=None if indices is None or distances is None else NeighbourTable(indices, distances),
        point_estimates=output.mean_positions if output.is_sampled else None,
        point_estimate_facets=facets if output.section_column else None,
    )
