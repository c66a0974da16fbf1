"""The interface that all REMAP models implement, and the records that they return. Does not import torch."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nichelens.data.core.neighbours.search import NeighbourTable
from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.states import ExpressionStates
from nichelens.models.remap.inputs.query import MappingQuery
from nichelens.models.remap.model.validation import ValidationSet

TABLE_NEIGHBOURS = 100  # neighbours per cell in the table of a pair-distance layout
MAX_SMALL_QUERY_CELLS = 100_000


def choose_sample_count(n_cells: int) -> int:
    """Return the number of posterior samples. A small query gets more, since each is noisier and cheaper."""
    return 8 if n_cells <= MAX_SMALL_QUERY_CELLS else 2


def choose_table_count(n_samples: int) -> int:
    """Return the number of samples of a pair-distance layout: half of `n_samples`, since each needs a table."""
    return math.ceil(n_samples / 2)


def create_empty_table(n_samples: int, n_cells: int) -> NeighbourTable:
    """Return a table of the shape (n_samples, n_cells, TABLE_NEIGHBOURS) in which no cell has a neighbour."""
    shape = n_samples, n_cells, TABLE_NEIGHBOURS
    return NeighbourTable(np.full(shape, -1, np.int32), np.full(shape, np.inf, np.float32))


@dataclass(frozen=True, eq=False)
class TileProbabilities:
    """The most probable tiles of each cell.

    Attributes
    ----------
    centres
        The centres of all tiles. Shape (n_tiles, n_axes).
    tile_indices, probabilities
        In descending order of probability. Shape (n_cells, k).
    """

    centres: np.ndarray
    tile_indices: np.ndarray
    probabilities: np.ndarray


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's output for the cells of a query. A field is None if the model does not provide it.

    Attributes
    ----------
    positions
        The point estimates. Shape (n_cells, n_axes).
    layout_positions
        Positions that together form a plausible tissue, to be displayed instead of the point estimates.
    uncertainty
        The expected error of each position, in the reference's unit. Shape (n_cells,).
    position_samples
        Posterior samples. Shape (n_samples, n_cells, n_axes). If `is_distance_based` is True, the last axis has the
        n_dimensions of the embedding instead.
    is_distance_based
        Whether the model predicts pair distances. `positions` are then only for display, and neighbours come from
        `neighbour_table` or else from `position_samples`.
    layout_system_indices
        The reference's coordinate system of each of `layout_positions`, if several lie side by side. Shape (n_cells,).
    """

    positions: np.ndarray
    layout_positions: np.ndarray | None = None
    uncertainty: np.ndarray | None = None
    position_samples: np.ndarray | None = None
    tile_probabilities: TileProbabilities | None = None
    is_distance_based: bool = False
    neighbour_table: NeighbourTable | None = None
    layout_system_indices: np.ndarray | None = None

    @property
    def displayed_positions(self) -> np.ndarray:
        return self.positions if self.layout_positions is None else self.layout_positions


class MappingModel(Protocol):
    """A trained model that can map any query with the same genes."""

    @property
    def states(self) -> ExpressionStates:
        """The reference's expression states, to which a query is aligned."""

    def predict(
        self, query: MappingQuery, *, n_samples: int, rng: np.random.Generator, progress: Progress
    ) -> Prediction:
        """Predict the positions of the cells of `query`. `n_samples` is the requested number of posterior samples."""


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """A trained model with its held-out predictions and diagnostics.

    Attributes
    ----------
    n_input_systems
        The number of coordinate systems of the reference before stitching.
    coordinate_system_names
        The names of its coordinate systems after stitching.
    n_tiles, n_refinement_rounds
        The numbers of tiles and of calibration rounds. They are None for the published REMAP method, which has no
        tile classifier.
    """

    model: MappingModel
    validation: ValidationSet
    n_input_systems: int
    coordinate_system_names: tuple[str, ...]
    n_tiles: int | None = None
    n_refinement_rounds: int | None = None
