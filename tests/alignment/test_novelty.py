"""The novelty flag finds populations that the reference lacks, and spares those that only the platform changed."""

import numpy as np
import pytest
from scipy import sparse

from nichelens.models.alignment.aligned_cells import align_query
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.alignment.novelty import flag_novel_cells
from nichelens.models.alignment.states import StateClustering
from tests.alignment.test_validation import align_counts, simulate_tissue

N_GENES, CELLS_PER_TYPE = 150, 100


def compute_flagged_fractions(reference_rates, query_rates, rng):
    """Return the flagged fraction of each row of `query_rates`."""
    reference_counts, query_counts = (
        rng.poisson(np.repeat(rates, CELLS_PER_TYPE, axis=0)).astype(np.float32)
        for rates in (reference_rates, query_rates)
    )
    is_novel = flag_novel_cells(align_counts(reference_counts, query_counts, rng))
    return is_novel.reshape(-1, CELLS_PER_TYPE).mean(axis=1)


@pytest.mark.parametrize("n_missing_types", [1, 4])
def test_missing_types_are_flagged_within_one_platform(n_missing_types):
    rng = np.random.default_rng(n_missing_types)
    rates = simulate_tissue(rng, N_GENES)
    fractions = compute_flagged_fractions(rates[n_missing_types:], rates, rng)
    assert fractions[:n_missing_types].min() > 0.9
    assert fractions[n_missing_types:].max() < 0.03


def observe_counts(counts, rng):
    return ObservedCells.from_expression(ExpressionMatrix.from_sparse(sparse.csr_array(counts, dtype=np.float32)), rng)


@pytest.mark.parametrize(("n_rare_cells", "expected_fraction"), [(0, 1), (3, 1), (30, 0)])
def test_type_without_a_reference_state_is_flagged_only_if_the_reference_lacks_its_cells(
    n_rare_cells, expected_fraction
):
    rng = np.random.default_rng(0)
    rates = simulate_tissue(rng, N_GENES)  # type 0 is absent from the reference, and type 1 from its sample
    sampled_counts = rng.poisson(np.repeat(rates[2:], CELLS_PER_TYPE, axis=0))
    reference = observe_counts(np.vstack([sampled_counts, rng.poisson(rates[1], (n_rare_cells, N_GENES))]), rng)
    states = StateClustering.fit(observe_counts(sampled_counts, rng), rng).states
    query_counts = rng.poisson(np.repeat(rates, CELLS_PER_TYPE, axis=0) * rng.lognormal(0, 0.2, N_GENES))
    query = align_query(states, StateClustering.fit(observe_counts(query_counts, rng), rng))
    fractions = flag_novel_cells(query, reference=reference).reshape(-1, CELLS_PER_TYPE).mean(axis=1)
    np.testing.assert_allclose(fractions, [1, expected_fraction, 0, 0, 0, 0, 0, 0], atol=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_only_the_missing_type_is_flagged_between_technologies(seed):
    rng = np.random.default_rng(seed)
    rates = simulate_tissue(rng, N_GENES)
    imaged_rates = 0.6 * rates[1:] + 0.4 * rates[1:].mean(axis=0)  # spill-over
    sequenced_rates = rates * rng.lognormal(0, 1, N_GENES) * rng.lognormal(0, 0.5, rates.shape)
    fractions = compute_flagged_fractions(imaged_rates, sequenced_rates, rng)
    assert fractions[0] > 0.9
    assert fractions[1:].max() < 0.03


def test_most_cells_of_an_unrelated_tissue_are_flagged():
    rng = np.random.default_rng(0)
    assert compute_flagged_fractions(simulate_tissue(rng, N_GENES), simulate_tissue(rng, N_GENES), rng).mean() > 0.7
