"""The query of a REMAP model, aligned to that model's reference."""

from dataclasses import dataclass

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.models.alignment.aligned_cells import AlignedCells, align_query
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.alignment.platform_effect import PlatformEffect, estimate_platform_effect
from nichelens.models.alignment.populations import PopulationMatch, match_populations
from nichelens.models.alignment.states import ExpressionStates, StateClustering


@dataclass(frozen=True, eq=False)
class MappingQuery:
    """The cells to map, with the model's genes in the order of training. Every cell expresses one of these genes.

    `population_match` has the reference's state of each rare population of the query.
    """

    aligned_cells: AlignedCells
    platform_effect: PlatformEffect
    population_match: PopulationMatch

    @classmethod
    def from_clustering(
        cls, clustering: StateClustering, reference_states: ExpressionStates, rng: np.random.Generator
    ) -> MappingQuery:
        aligned_cells = align_query(reference_states, clustering)
        platform_effect = estimate_platform_effect(aligned_cells, rng)
        population_match = match_populations(aligned_cells, aligned_cells.alignment.reference_state_features)
        return cls(aligned_cells, platform_effect, population_match)

    def __len__(self) -> int:
        return len(self.aligned_cells)

    @property
    def expression(self) -> ExpressionMatrix:
        return self.aligned_cells.cells.expression

    @property
    def specimens(self) -> Groups:
        """The specimen of each cell. A neighbour table links only cells of the same specimen."""
        return self.aligned_cells.cells.batches
