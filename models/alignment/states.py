"""Expression states: fine, overlapping clusters of one dataset's cells, whose mean counts are almost free of noise."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.expression import MAX_SAMPLE_CELLS
from nichelens.models.stats.blocks import split_into_blocks
from nichelens.models.stats.distances import normalize_rows
from nichelens.models.stats.kmeans import fit_kmeans
from nichelens.models.stats.sampling import subsample_indices

MAX_STATES, CELLS_PER_STATE = 200, 20
# A small dataset gets smaller states, or several types would share one.
SMALL_DATASET_STATES, MIN_CELLS_PER_STATE = 30, 6
MAX_POPULATION_CELLS = 500  # from which the mean of a rare population is computed
MEMBERSHIP_TEMPERATURE = 0.05  # in units of cosine similarity
# A cell's transcripts are not independent, so their effective number saturates at this value.
MAX_EFFECTIVE_COUNTS = 40.0
PRIOR_WEIGHT = 0.1  # in cells: a pseudo-count prior that keeps every state's mean of every gene positive


@dataclass(frozen=True, eq=False)
class ExpressionStates:
    """The mean expression of the shared genes in each state. The states also form a multinomial mixture.

    Attributes
    ----------
    means
        The mean counts of each state, all positive. Shape (n_states, n_genes).
    proportions
        The fraction of cells in each state. Shape (n_states,).
    library_sizes
        The mean sum over all measured genes, of shape (n_states,). None in models of versions before 0.6.0.
    signal_fractions
        The fraction of each gene's variance between states that is not Poisson noise, of shape (n_genes,). None if the
        values are not counts.
    """

    means: np.ndarray
    proportions: np.ndarray
    library_sizes: np.ndarray | None = None
    signal_fractions: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.means)

    @cached_property
    def rates(self) -> np.ndarray:
        """The means (n_states, n_genes) as fractions of the library size."""
        return self.profiles if self.library_sizes is None else self.means / self.library_sizes[:, None]

    @cached_property
    def profiles(self) -> np.ndarray:
        """The multinomial probabilities (n_states, n_genes) of each state."""
        return self.means / self.means.sum(axis=1, keepdims=True)

    def select_genes(self, columns: np.ndarray) -> ExpressionStates:
        signal_fractions = None if self.signal_fractions is None else self.signal_fractions[columns]
        return replace(self, means=self.means[:, columns], signal_fractions=signal_fractions)

    def scale_genes(self, factors: np.ndarray) -> ExpressionStates:
        """Return the states with their means multiplied by `factors`, such as another platform's gene efficiencies."""
        return ExpressionStates((self.means * factors).astype(np.float32), self.proportions)

    def compute_log_likelihood(self, counts: np.ndarray) -> np.ndarray:
        """Return the multinomial log-likelihood per transcript (n_cells, n_states) of `counts`."""
        return counts @ np.log(self.profiles).T / np.maximum(counts.sum(axis=1, keepdims=True), 1e-9)


def temper_log_likelihood(log_likelihood: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Convert the `log_likelihood` per transcript of `counts` to one per cell, of `MAX_EFFECTIVE_COUNTS` at most."""
    library_sizes = counts.sum(axis=1, keepdims=True)
    return log_likelihood * (library_sizes * MAX_EFFECTIVE_COUNTS / (library_sizes + MAX_EFFECTIVE_COUNTS))


@dataclass(frozen=True, eq=False)
class StateClustering:
    """The states of `cells`, with the soft assignment of any cell to them.

    Attributes
    ----------
    centres
        The unit-length centre of each state in the space of `cells.scores`. Shape (n_states, n_components).
    n_populations
        The number of rare populations. They are the last states, and each has exactly its own cells.
    """

    cells: ObservedCells
    centres: np.ndarray
    states: ExpressionStates
    n_populations: int = 0

    @classmethod
    def fit(cls, cells: ObservedCells, rng: np.random.Generator, *, max_states: int = MAX_STATES) -> StateClustering:
        """Cluster a sample of `cells` by k-means into at most `max_states` states, and add their rare populations."""
        rows = np.sort(rng.permutation(len(cells))[:MAX_SAMPLE_CELLS])
        n_states = max(len(rows) // CELLS_PER_STATE, min(len(rows) // MIN_CELLS_PER_STATE, SMALL_DATASET_STATES), 2)
        centres = normalize_rows(fit_kmeans(cells.scores[rows], min(n_states, max_states), rng)[0]).astype(np.float32)
        memberships = _compute_memberships(cells.scores[rows], centres)
        counts, library_sizes = cells.expression.read_rows(rows), cells.library_sizes[rows]
        totals, library_totals, sizes = memberships.T @ counts, library_sizes @ memberships, memberships.sum(axis=0)
        pseudo_counts = PRIOR_WEIGHT * (counts.mean(axis=0) + 0.01 * counts.mean() + 1e-9)

        def build_states(totals: np.ndarray, library_totals: np.ndarray, sizes: np.ndarray) -> ExpressionStates:
            return ExpressionStates(
                means=((totals + pseudo_counts) / (sizes[:, None] + PRIOR_WEIGHT)).astype(np.float32),
                proportions=sizes / sizes.sum(),
                library_sizes=(library_totals + PRIOR_WEIGHT * library_sizes.mean()) / (sizes + PRIOR_WEIGHT),
            )

        states, signal_fractions = build_states(totals, library_totals, sizes), None
        if cells.expression.scale == "counts":
            signal_fractions = _compute_signal_fractions(states, memberships, library_sizes)
        if population_rows := cells.list_population_rows():
            samples = [subsample_indices(members, MAX_POPULATION_CELLS, 0) for members in population_rows]
            states = build_states(
                np.vstack([totals, *(cells.expression.read_rows(sample).sum(axis=0) for sample in samples)]),
                np.append(library_totals, [cells.library_sizes[sample].sum() for sample in samples]),
                np.append(sizes, np.array(list(map(len, samples)), np.float32)),
            )
            fractions = np.array(list(map(len, population_rows)), np.float32) / len(cells)
            states = replace(states, proportions=np.append(sizes / sizes.sum() * (1 - fractions.sum()), fractions))
            population_centres = np.stack([cells.scores[sample].mean(axis=0) for sample in samples])
            centres = np.vstack([centres, normalize_rows(population_centres)])
        return cls(cells, centres, replace(states, signal_fractions=signal_fractions), len(population_rows))

    @property
    def n_common_states(self) -> int:
        return len(self.centres) - self.n_populations

    def without_populations(self) -> StateClustering:
        """Return the common states only, among which the cells of the rare populations are then shared too."""
        states, common = self.states, slice(self.n_common_states)
        assert states.library_sizes is not None
        proportions = states.proportions[common] / states.proportions[common].sum()
        states = replace(
            states, means=states.means[common], proportions=proportions, library_sizes=states.library_sizes[common]
        )
        cells = replace(self.cells, population_codes=None, population_markers=())
        return StateClustering(cells, self.centres[common], states)

    def compute_memberships(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the probabilities (n_rows, n_states) with which the cells `rows` belong to each state."""
        return np.asarray(self.compute_block_memberships(rows))

    def compute_block_memberships(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the output of `compute_memberships` on the device of the cells' expression."""
        memberships = self.compute_common_memberships(rows)
        if not self.n_populations:
            return memberships
        assert self.cells.population_codes is not None
        codes, to_device = self.cells.population_codes[rows, None], self.cells.expression.to_device
        if (is_common := codes < 0).sum() < len(codes):
            memberships *= to_device(is_common.astype(np.float32))
        return np.hstack([memberships, to_device((codes == np.arange(self.n_populations)).astype(np.float32))])

    def compute_common_memberships(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the memberships (n_rows, n_common_states) that `rows` would have without the rare populations."""
        scores = self.cells.expression.to_device(self.cells.scores[rows])
        return _compute_memberships(scores, self.centres[: self.n_common_states])

    def compute_group_shares(self, rows: np.ndarray, group_size: int) -> np.ndarray:
        """Return the share (n_common_states,) that a group, of which `rows` are a sample, has in each common state."""
        memberships = np.asarray(self.compute_common_memberships(rows), np.float64).mean(axis=0)
        return memberships * (group_size / len(self.cells)) / (self.states.proportions[: self.n_common_states] + 1e-12)

    def assign_states(self) -> np.ndarray:
        """Return the index of each cell's most probable state."""
        expression, centres = self.cells.expression, self.centres[: self.n_common_states]
        blocks = split_into_blocks(expression.to_device(self.cells.scores), expression.block_size)
        state_indices = np.asarray(np.concatenate([(scores @ centres.T).argmax(axis=1) for scores in blocks]))
        if self.n_populations:
            for state_index, rows in enumerate(self.cells.list_population_rows(), self.n_common_states):
                state_indices[rows] = state_index
        return state_indices


def _compute_signal_fractions(
    states: ExpressionStates, memberships: np.ndarray, library_sizes: np.ndarray
) -> np.ndarray:
    """Compare the variance of the states' rates with what it would be if all cells had the same Poisson rates."""
    mean_rates, state_totals = states.proportions @ states.rates, library_sizes @ memberships
    noise_per_rate = states.proportions @ (library_sizes @ memberships**2 / (state_totals**2 + 1e-30))
    variance = states.proportions @ (states.rates - mean_rates) ** 2
    return np.clip(1 - noise_per_rate * mean_rates / (variance + 1e-30), 0, 1)


def _compute_memberships(scores: np.ndarray, centres: np.ndarray) -> np.ndarray:
    # Cosine similarities are bounded, so this softmax needs no shift by the maximum.
    memberships = scores @ (centres.T / np.float32(MEMBERSHIP_TEMPERATURE))
    np.exp(memberships, out=memberships)
    memberships /= memberships.sum(axis=-1, keepdims=True)
    return memberships
