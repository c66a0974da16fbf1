"""The cells of two datasets in the feature space of their alignment."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.matching import PlatformAlignment, Translation, align_states
from nichelens.models.alignment.states import ExpressionStates, StateClustering

STATE_WEIGHT = 0.7  # the weight of a cell's states in its features; its own noisy counts have the rest


@dataclass(frozen=True, eq=False)
class AlignedCells:
    """The cells of one side of `alignment`, whose features are computed on demand. `rows` index `cells`.

    Features and points are on the device of the cells' expression.
    """

    clustering: StateClustering
    translation: Translation
    alignment: PlatformAlignment

    @property
    def cells(self) -> ObservedCells:
        return self.clustering.cells

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def state_features(self) -> np.ndarray:
        """The features (n_states, n_genes) of this side's states."""
        return self.translation.translate_rates(self.clustering.states.rates)

    def without_populations(self) -> AlignedCells:
        """Return the query's cells with their common states only. See `StateClustering.without_populations`."""
        if not self.clustering.n_populations:
            return self
        clustering, alignment = self.clustering.without_populations(), self.alignment
        similarity, coupling = (
            matrix[: len(clustering.states)] for matrix in (alignment.similarity, alignment.coupling)
        )
        alignment = replace(
            alignment, query_states=clustering.states, similarity=similarity, coupling=coupling / coupling.sum()
        )
        return AlignedCells(clustering, self.translation, alignment)

    def translate_rows(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the features (n_rows, n_genes) of the own counts of `rows`."""
        rates = self.cells.expression.read_block(rows) / self.cells.library_sizes[rows, None]
        return self.translation.translate_rates(rates)

    def compute_features(self, rows: np.ndarray | slice, state_weight: float = STATE_WEIGHT) -> np.ndarray:
        """Return the features (n_rows, n_genes) of `rows`, shrunk by `state_weight` towards those of their states."""
        features = self.translate_rows(rows)
        features *= np.float32(1 - state_weight)
        features += self.clustering.compute_block_memberships(rows) @ (np.float32(state_weight) * self.state_features)
        return features

    def build_projector(self, weights: np.ndarray) -> Callable[[np.ndarray | slice], np.ndarray]:
        """Return a function of `rows` that equals `compute_features(rows) @ weights`, but forms no features."""
        expression, translation = self.cells.expression, self.translation
        own_weights = ((1 - STATE_WEIGHT) * translation.slopes[:, None] * weights).astype(np.float32, order="C")
        # A cell's memberships sum to 1, so the offsets of its own features can be added to every state.
        state_features = STATE_WEIGHT * self.state_features + (1 - STATE_WEIGHT) * translation.offsets
        state_weights = (state_features @ weights).astype(np.float32)

        def project_rows(rows: np.ndarray | slice) -> np.ndarray:
            values = expression.read_log_rows(rows, translation.rate_scale / self.cells.library_sizes[rows])
            return values @ own_weights + self.clustering.compute_memberships(rows) @ state_weights

        return project_rows

    def compute_points(self, rows: np.ndarray | slice, state_weight: float = STATE_WEIGHT) -> np.ndarray:
        """Return the unit-length points (n_rows, n_dimensions) of `rows`."""
        return self.alignment.project_features(self.compute_features(rows, state_weight))

    def flag_cells(self, state_mask: np.ndarray) -> np.ndarray:
        """Return a mask (n_cells,) of the cells that belong mostly to the states in `state_mask`."""
        if not state_mask.any():
            return np.zeros(len(self), bool)
        return self.map_blocks(lambda rows: self.clustering.compute_block_memberships(rows) @ state_mask > 0.5)

    def map_blocks(self, function: Callable[[slice], np.ndarray]) -> np.ndarray:
        """Call `function` on the rows of each block of cells in parallel, and concatenate its results."""
        return np.asarray(np.concatenate(parallel_map(function, self.cells.expression.list_block_rows())))


def align_cells(
    reference: ObservedCells, query: ObservedCells, rng: np.random.Generator
) -> tuple[AlignedCells, AlignedCells]:
    """Cluster and align two sets of cells with the same shared genes. Return the reference and the query."""
    reference_clustering = StateClustering.fit(reference, rng)
    aligned_query = align_query(reference_clustering.states, StateClustering.fit(query, rng))
    alignment = aligned_query.alignment
    return AlignedCells(reference_clustering, alignment.reference_translation, alignment), aligned_query


def align_query(reference_states: ExpressionStates, query: StateClustering) -> AlignedCells:
    """Align the cells of `query` to a reference of which only the states are needed, such as a stored model's."""
    alignment = align_states(reference_states, query.states)
    return AlignedCells(query, alignment.query_translation, alignment)
