"""The admixture model: a cell's counts are its type's profile plus the profiles of the types around it.

A VAE is flexible enough to learn "T cell beside fibroblasts" as a cell state, and then retains that contamination. This
model has one profile per type, so it can explain such a cell only by its neighbours. Its estimate of the true counts is
an upper bound for the VAE's.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from nichelens.models.resolvi import admixture_kernels, vectorized_kernels
from nichelens.models.resolvi.admixture_kernels import MIN_SOURCE_RATIO
from nichelens.models.resolvi.anchor import AnchorCells, estimate_max_rates
from nichelens.models.resolvi.exposure import ExposedCells
from nichelens.models.resolvi.training_data import FOREIGN_MARKER, OWN_MARKER, SHARED_GENE
from nichelens.models.stats.arrays import is_on_device, sum_rows_by_group

HALF_WEIGHT_EXPOSURE = 0.04  # the exposure per count at which a cell has half of its weight in the initial profile
N_TYPE_ROUNDS, N_STATE_ROUNDS = 5, 2
SLOPE_PSEUDOCOUNT = 20.0  # counts; shrinks the slope of a pair towards the mean slope
GENE_PSEUDOCOUNT, PROFILE_PSEUDOCOUNT = 0.05, 5.0  # counts, for each gene and for the mean profile
# A metacell that the model fits worse than both limits is a state with a profile of its own.
MAX_DEVIANCES = 5.0, 0.07  # per cell and per count
PURITY_PENALTY = 0.2  # the weight of a marker's removable counts against its own counts in a profile
SPECIFIC_MARKER_RATIO = 15.0  # the minimum ratio of a penalized gene's highest rate to its rate in the median type
# The limits are lower if its counts from a source exceed a multiple of what its exposure predicts.
MAX_DEVIANCES_WITH_EXCESS = 2.5, 0.04
MAX_EXPOSURE_RATIO, MIN_EXCESS_FRACTION = 2.0, 0.01
MIN_STATE_CELLS = 10
OWN_MARKER_RATIO = 2.0  # the minimum ratio of a marker's rate to its rate in the median type
FOREIGN_MARKER_RATIO = 10.0  # the minimum ratio of a gene's highest rate to its rate in a state to which it is foreign
MIN_INITIAL_OWN_FRACTION = 0.05  # of a state's raw counts of a gene; EM cannot move a rate away from zero


@dataclass(frozen=True, eq=False)
class AdmixtureModel:
    """The parameters of the model. A state is a type, or a metacell that differs from the rest of its type.

    Attributes
    ----------
    metacell_states
        The state of each metacell. State t < n_types is the remainder of type t. Shape (n_metacells,).
    state_types
        The type of each state. Shape (n_states,).
    own_profiles
        The true expression of each state, which sums to 1 over genes. Shape (n_states, n_genes).
    source_profiles
        The true expression of each type, over all its states. Shape (n_types, n_genes).
    slopes
        The expected counts per unit of exposure. It is 0 for the state's own type. Shape (n_states, n_types).
    mean_slope
        The slope of all pairs together.
    max_rates
        The anchor's bounds of the types' profiles, which are 1 where there is none. Shape (n_types, n_genes).
    """

    metacell_states: np.ndarray
    state_types: np.ndarray
    own_profiles: np.ndarray
    source_profiles: np.ndarray
    slopes: np.ndarray
    mean_slope: float
    max_rates: np.ndarray

    def attribute_counts(self, cells: ExposedCells) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the output of `attribute_cells`. The two fractions are on the device of the counts."""
        states, probabilities = _merge_equal_states(self.metacell_states[cells.metacells], cells.probabilities)
        kernels = vectorized_kernels if is_on_device(cells.counts) else admixture_kernels
        arrays = cells.sources, cells.exposures, states, probabilities, self.slopes, self.own_profiles
        own_fractions, removable_fractions, source_counts = kernels.attribute_cells(
            cells.counts.indptr.astype(np.int64),  # fixed types, so that the kernel is compiled once
            cells.counts.indices.astype(np.int32, copy=False),
            cells.counts.data,
            *(np.asarray(array, like=cells.counts.data) for array in (*arrays, self.source_profiles)),
        )
        return own_fractions, removable_fractions, np.asarray(source_counts)

    def classify_genes(self) -> np.ndarray:
        """Return the (n_states, n_genes) role of each gene in each state."""
        max_rates, median_rates = self.source_profiles.max(axis=0), np.median(self.source_profiles, axis=0)
        own_rates = np.maximum(self.own_profiles, self.source_profiles[self.state_types])
        is_own_marker = own_rates > np.maximum(max_rates / MIN_SOURCE_RATIO, OWN_MARKER_RATIO * median_rates)
        is_foreign_marker = max_rates > FOREIGN_MARKER_RATIO * self.own_profiles
        return np.select([is_own_marker, is_foreign_marker], [OWN_MARKER, FOREIGN_MARKER], SHARED_GENE).astype(np.int8)


def fit_admixture(
    cells: ExposedCells, metacell_types: np.ndarray, anchor: AnchorCells | None, seed: int
) -> AdmixtureModel:
    """Fit the profiles and slopes by EM, with each cell in its most probable type.

    With `anchor`, the profile of each type is bounded by the dissociated cells of that type.
    """
    cells = cells.select_first_candidates()
    model = _initialize_model(cells, metacell_types)
    if anchor:
        model = replace(model, max_rates=estimate_max_rates(anchor, model.source_profiles))
    for _ in range(N_TYPE_ROUNDS):
        model = _update_model(model, cells)
    model, metacell_states = add_states(model, cells, cells.metacells[:, 0], metacell_types, seed)
    model = replace(model, metacell_states=np.where(metacell_states >= 0, metacell_states, metacell_types))
    for _ in range(N_STATE_ROUNDS):
        model = _update_model(model, cells)
    return model


def _initialize_model(cells: ExposedCells, metacell_types: np.ndarray) -> AdmixtureModel:
    """Start from the least exposed cells of each type, because EM is slow to unlearn contamination."""
    types, n_types = metacell_types[cells.metacells[:, 0]], metacell_types.max() + 1
    exposures = (cells.exposures * (cells.sources != types[:, None])).sum(axis=1) / cells.counts.sum(axis=1)
    cell_weights = 1 / np.square(1 + (np.sqrt(2) - 1) * exposures / HALF_WEIGHT_EXPOSURE)
    type_counts = cells.sum_counts(np.repeat(cell_weights, np.diff(cells.counts.indptr)), types, n_types)
    profiles, slopes = _to_profiles(type_counts), 1 - np.eye(n_types, dtype=np.float32)
    return AdmixtureModel(metacell_types, np.arange(n_types), profiles, profiles, slopes, 1.0, np.ones_like(profiles))


def _update_model(model: AdmixtureModel, cells: ExposedCells) -> AdmixtureModel:
    """Run one round of EM."""
    states, (n_states, n_types) = model.metacell_states[cells.metacells[:, 0]], model.slopes.shape
    own_fractions, removable_fractions, source_counts = model.attribute_counts(cells)
    own_counts = cells.sum_counts(own_fractions, states, n_states)
    own_counts = _shrink_foreign_markers(model, own_counts, cells.sum_counts(removable_fractions, states, n_states))
    type_counts = own_counts[:n_types]
    np.minimum(type_counts, model.max_rates * type_counts.sum(axis=1, keepdims=True), out=type_counts)
    is_other_type = model.state_types[:, None] != np.arange(n_types)
    pair_counts, pair_exposures = (
        cells.sum_by_source(values, states, (n_states, n_types)) * is_other_type
        for values in (source_counts, cells.exposures)
    )
    mean_slope = pair_counts.sum() / (pair_exposures.sum() + 1)
    slopes = (pair_counts + SLOPE_PSEUDOCOUNT * mean_slope) / (pair_exposures + SLOPE_PSEUDOCOUNT) * is_other_type
    return replace(
        model,
        own_profiles=_to_profiles(own_counts),
        source_profiles=_to_profiles(sum_rows_by_group(own_counts, model.state_types, n_types)),
        slopes=slopes.astype(np.float32),
        mean_slope=float(mean_slope),
    )


def _shrink_foreign_markers(model: AdmixtureModel, own_counts: np.ndarray, removable_counts: np.ndarray) -> np.ndarray:
    """Shrink the (n_states, n_genes) `own_counts` of other types' markers, unless they dwarf `removable_counts`.

    If nearly all cells of a type are exposed to a source, the likelihood hardly changes when their profile absorbs
    part of its contamination. This penalty selects the purest of those solutions.
    """
    max_rates, median_rates = model.source_profiles.max(axis=0), np.median(model.source_profiles, axis=0)
    is_foreign = max_rates > np.maximum(MIN_SOURCE_RATIO * model.own_profiles, SPECIFIC_MARKER_RATIO * median_rates)
    return np.square(own_counts) / (own_counts + PURITY_PENALTY * is_foreign * removable_counts + 1e-9)


def add_states(
    model: AdmixtureModel, cells: ExposedCells, group_codes: np.ndarray, group_types: np.ndarray, seed: int
) -> tuple[AdmixtureModel, np.ndarray]:
    """Give a profile of its own to each group of cells that is not its current states plus its neighbours.

    Contamination brings the whole profile of the source. A state that shares only some genes with another type, or that
    has no such neighbours, is fitted badly, and would lose those genes without this step.

    Parameters
    ----------
    model
        The model to extend.
    cells, group_codes
        Cells with one candidate each, and the group of each.
    group_types
        The type of each group. Shape (n_groups,).
    seed
        The seed of the simulated counts.

    Returns
    -------
    The extended model, and the new state of each group, or -1 if it needs none.
    """
    n_groups, (n_states, n_types) = len(group_types), model.slopes.shape
    observed = cells.sum_counts(np.ones(1, np.float32), group_codes, n_groups)
    library_sizes, n_cells = observed.sum(axis=1), np.bincount(group_codes, minlength=n_groups)
    cell_source_counts = model.attribute_counts(cells)[2]
    source_counts = cells.sum_by_source(cell_source_counts, group_codes, (n_groups, n_types))
    own_counts = np.bincount(
        group_codes * n_states + model.metacell_states[cells.metacells[:, 0]],
        np.asarray(cells.counts.sum(axis=1)) - cell_source_counts.sum(axis=1),
        n_groups * n_states,
    ).reshape(n_groups, n_states)
    expected = np.maximum(own_counts, 0) @ model.own_profiles + source_counts @ model.source_profiles
    # Sparse counts have a large deviance by chance, which a simulated sample measures.
    simulated = np.random.default_rng(seed).poisson(expected)
    deviances = (special.kl_div(observed, expected) - special.kl_div(simulated, expected)).sum(axis=1)
    exposures = cells.sum_by_source(cells.exposures, group_codes, (n_groups, n_types))
    excess_counts = source_counts - MAX_EXPOSURE_RATIO * model.mean_slope * exposures
    exceeds_exposure = excess_counts.max(axis=1) > MIN_EXCESS_FRACTION * library_sizes
    per_cell, per_count = np.where(exceeds_exposure[:, None], MAX_DEVIANCES_WITH_EXCESS, MAX_DEVIANCES).T
    limits = np.maximum(per_cell * n_cells, per_count * library_sizes)
    new_indices = np.flatnonzero((deviances > limits) & (n_cells >= MIN_STATE_CELLS))

    slopes = model.mean_slope * (group_types[new_indices, None] != np.arange(n_types))
    contamination, observed = (slopes * exposures[new_indices]) @ model.source_profiles, observed[new_indices]
    profiles = _to_profiles(np.maximum(observed - contamination, MIN_INITIAL_OWN_FRACTION * observed))
    group_states = np.full(n_groups, -1)
    group_states[new_indices] = n_states + np.arange(len(new_indices))
    extended_model = replace(
        model,
        state_types=np.concatenate([model.state_types, group_types[new_indices]]),
        own_profiles=np.concatenate([model.own_profiles, profiles]),
        slopes=np.concatenate([model.slopes, slopes], dtype=np.float32),
    )
    return extended_model, group_states


def _to_profiles(counts: np.ndarray) -> np.ndarray:
    """Convert (n_groups, n_genes) counts to positive fractions that sum to 1 in each row."""
    smoothed = counts + GENE_PSEUDOCOUNT + PROFILE_PSEUDOCOUNT * counts.sum(axis=0) / (counts.sum() + 1)
    return (smoothed / smoothed.sum(axis=1, keepdims=True)).astype(np.float32)


def _merge_equal_states(states: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Add the last candidate's probability to the first's where their states are equal, and move padding to the end."""
    probabilities = probabilities.copy()
    if states.shape[1] > 1:
        is_equal = states[:, 0] == states[:, -1]
        probabilities[is_equal, 0] += probabilities[is_equal, -1]
        probabilities[is_equal, -1] = 0
    order = np.argsort(-probabilities, axis=1, kind="stable")
    return np.take_along_axis(states, order, axis=1), np.take_along_axis(probabilities, order, axis=1)
