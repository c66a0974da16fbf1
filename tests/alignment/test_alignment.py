"""The alignment of two platforms recovers planted cell types and gene efficiencies."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

from nichelens.data.runtime.errors import NichelensError
from nichelens.models.alignment.aligned_cells import align_cells
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.datasets import load_dataset_pair
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.alignment.matching import align_states
from nichelens.models.alignment.platform_effect import estimate_platform_effect
from nichelens.models.alignment.shared_genes import MAX_GENES
from nichelens.models.remap.model.tile_models import MISFIT_RANGE
from nichelens.models.stats.distances import normalize_rows
from tests.alignment.two_platforms import N_TYPES, TwoPlatforms, observe_counts, sample_counts
from tests.builders import build_imported_dataset

ALL_TYPES = list(range(N_TYPES))


def simulate_pair(reference_types=ALL_TYPES, query_types=ALL_TYPES, **options):
    """Return the counts and the types of a sequenced reference, and those of an imaged query."""
    rng, platforms = np.random.default_rng(1), TwoPlatforms.simulate(0, **options)
    reference_types, query_types = rng.choice(reference_types, 600), rng.choice(query_types, 600)
    return (
        sample_counts(platforms.sequencing_rates, reference_types, rng),
        reference_types,
        sample_counts(platforms.imaging_rates, query_types, rng),
        query_types,
    )


def align_counts(reference_counts, query_counts):
    reference = observe_counts(reference_counts, query_counts.shape[1])
    return align_cells(reference, observe_counts(query_counts), np.random.default_rng(0))


def score_nearest_neighbours(reference_points, reference_types, query_points, query_types):
    """Return the fraction of query cells, of the reference's types, whose nearest reference cell has their type."""
    is_correct = reference_types[(query_points @ reference_points.T).argmax(axis=1)] == query_types
    return is_correct[np.isin(query_types, reference_types)].mean()


def score_alignment(reference, reference_types, query, query_types):
    reference_points, query_points = (side.compute_points(slice(None)) for side in (reference, query))
    return score_nearest_neighbours(reference_points, reference_types, query_points, query_types)


@pytest.mark.parametrize(
    ("reference_types", "query_types", "n_panel_genes"),
    [
        (ALL_TYPES, ALL_TYPES, 30),
        (ALL_TYPES, [0] * 30 + ALL_TYPES, 60),
        ([0] * 30 + ALL_TYPES, ALL_TYPES, 60),
        ([0, 1, 2, 3, 4], [2, 3, 4, 5, 6, 7], 60),
    ],
    ids=["30 genes", "skewed query", "skewed reference", "types of one side"],
)
def test_cells_meet_their_own_type(reference_types, query_types, n_panel_genes):
    reference_counts, reference_types, query_counts, query_types = simulate_pair(
        reference_types, query_types, n_panel_genes=n_panel_genes
    )
    reference, query = align_counts(reference_counts, query_counts)
    assert score_alignment(reference, reference_types, query, query_types) > 0.95


def test_query_of_two_types_is_aligned_where_z_scores_fail():
    reference_counts, reference_types, query_counts, query_types = simulate_pair(query_types=[0] * 9 + [1])
    reference, query = align_counts(reference_counts, query_counts)
    assert score_alignment(reference, reference_types, query, query_types) > 0.95
    reference_z, query_z = (
        normalize_rows(stats.zscore(np.log1p(100 * counts / counts.sum(axis=1, keepdims=True))))
        for counts in (reference_counts[:, :60], query_counts)
    )
    assert score_nearest_neighbours(reference_z, reference_types, query_z, query_types) < 0.6


def test_libraries_with_their_own_gene_efficiencies_are_aligned():
    reference_counts, reference_types, query_counts, query_types = simulate_pair()
    rng = np.random.default_rng(2)
    efficiencies = np.minimum(0.5 * rng.lognormal(0, 0.7, (4, 60)), 1)[rng.integers(4, size=600)]
    reference, query = align_counts(reference_counts, rng.binomial(query_counts, efficiencies))
    assert score_alignment(reference, reference_types, query, query_types) > 0.95


def test_wide_panels_are_restricted_to_variable_genes(library):
    reference_counts, reference_types, query_counts, query_types = simulate_pair()
    rng, rows = np.random.default_rng(2), slice(200)
    datasets = [
        library.add_dataset(
            build_imported_dataset(np.hstack([rng.poisson(0.05, (200, 4940)), counts[rows, :60]])), name
        )
        for name, counts in (("reference", reference_counts), ("query", query_counts))
    ]
    reference, query = align_cells(*load_dataset_pair(*datasets, rng), rng)
    assert query.cells.expression.n_genes == MAX_GENES
    assert score_alignment(reference, reference_types[rows], query, query_types[rows]) > 0.95


def test_too_few_shared_genes_are_refused(library):
    counts = np.random.default_rng(0).poisson(2, (50, 40))
    reference = library.add_dataset(build_imported_dataset(counts), "reference")
    query = library.add_dataset(build_imported_dataset(counts[:, :5]), "query")
    with pytest.raises(NichelensError, match="share 5 measured genes"):
        load_dataset_pair(reference, query, np.random.default_rng(0))


def test_gene_efficiencies_are_recovered_despite_a_different_composition():
    rng, rates = np.random.default_rng(0), TwoPlatforms.simulate(0).imaging_rates
    reference_counts = sample_counts(rates, rng.choice(ALL_TYPES, 2000), rng)
    counts = sample_counts(rates, rng.choice([0] * 20 + ALL_TYPES, 2000), rng)
    assert estimate_platform_effect(align_counts(reference_counts, counts)[1], rng).log_efficiency_std < 0.03
    efficiencies = rng.uniform(0.1, 1, 60)
    thinned_counts = rng.binomial(counts, efficiencies)
    effect = estimate_platform_effect(align_counts(reference_counts, thinned_counts)[1], rng)
    assert np.abs(np.log(effect.efficiency / efficiencies)).mean() < 0.08
    assert np.abs(np.log(thinned_counts.mean(axis=0) / reference_counts.mean(axis=0) / efficiencies)).mean() > 0.2
    assert effect.misfit < MISFIT_RANGE[0]


def test_background_and_type_specific_deviations_are_a_misfit():
    reference_counts, _, query_counts, _ = simulate_pair()
    effect = estimate_platform_effect(align_counts(reference_counts, query_counts)[1], np.random.default_rng(0))
    assert effect.misfit > MISFIT_RANGE[1]


def test_alignment_ignores_sequencing_depth_and_gene_order():
    reference_counts, _, query_counts, _ = simulate_pair()
    alignment = align_counts(reference_counts, query_counts)[0].alignment
    order = np.random.default_rng(0).permutation(60)
    query_states = replace(alignment.query_states, means=7 * alignment.query_states.means).select_genes(order)
    changed_alignment = align_states(alignment.reference_states.select_genes(order), query_states)
    np.testing.assert_allclose(changed_alignment.similarity, alignment.similarity, atol=1e-3)


def test_masked_genes_are_not_read():
    counts = simulate_pair()[0].astype(np.float32)
    expression = ExpressionMatrix(
        sparse.csr_array(counts), np.arange(600), np.arange(60), measured_mask=np.arange(160) < 100
    )
    cells = ObservedCells.from_expression(expression, np.random.default_rng(0))
    np.testing.assert_array_equal(cells.library_sizes, counts[:, :100].sum(axis=1))
    np.testing.assert_allclose(cells.scores, observe_counts(counts[:, :100], 60).scores, atol=1e-5)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(1, 60), st.sampled_from(["random", "identical cells", "silent genes"]))
def test_degenerate_queries_get_finite_unit_points(seed, n_cells, kind):
    rng = np.random.default_rng(seed)
    reference_counts, query_counts = rng.poisson(1, (30, 10)), rng.poisson(1, (n_cells, 10))
    if kind == "identical cells":
        reference_counts[:], query_counts[:] = reference_counts[0], query_counts[0]
    if kind == "silent genes":
        reference_counts[:, 1:5], query_counts[:, 3:] = 0, 0
    reference_counts[:, 0] += 1
    query_counts[:, 0] += 1
    reference, query = align_counts(reference_counts, query_counts)
    for side in reference, query:
        np.testing.assert_allclose(np.linalg.norm(side.compute_points(slice(None)), axis=1), 1, atol=0.01)
    effect = estimate_platform_effect(query, rng)
    assert np.isfinite([*effect.efficiency, effect.misfit]).all()
