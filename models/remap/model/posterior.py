"""The sites of a reference, and the posterior of query cells over them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Sites:
    """Positions (n_sites, n_axes) in the reference, each with the tile and the expression state of the cell there."""

    positions: np.ndarray
    tile_indices: np.ndarray
    state_indices: np.ndarray

    def select_rows(self, rows: np.ndarray) -> Sites:
        return Sites(*(array[rows] for array in vars(self).values()))

    def delete_rows(self, rows: np.ndarray) -> Sites:
        return Sites(*(np.delete(array, rows, axis=0) for array in vars(self).values()))


@dataclass(frozen=True, eq=False)
class Posterior:
    """What is known about the sites of some query cells. All probabilities and likelihoods are positive.

    Attributes
    ----------
    tile_probabilities
        Shape (n_cells, n_tiles).
    state_likelihoods
        Each cell's relative likelihood under each expression state of the reference. Shape (n_cells, n_states).
    population_indices
        Each cell's index in the model's `PopulationSites`, or -1. None if the model has none.
    """

    tile_probabilities: np.ndarray
    state_likelihoods: np.ndarray
    population_indices: np.ndarray | None = None

    def mix_with(self, other: Posterior, weight: np.float32) -> Posterior:
        """Return the mixture in which `other` has `weight`."""
        return Posterior(
            (1 - weight) * self.tile_probabilities + weight * other.tile_probabilities,
            (1 - weight) * self.state_likelihoods + weight * other.state_likelihoods,
        )
