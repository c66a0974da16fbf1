"""Cross-validation over genes accepts a query of the reference's tissue, and no other."""

import numpy as np
import pytest
from scipy import sparse

from nichelens.models.alignment.agreement import Agreement
from nichelens.models.alignment.aligned_cells import align_cells
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.alignment.validation import validate_alignment


def simulate_tissue(rng, n_genes, n_types=8):
    """Return the rates (n_types, n_genes) of a tissue. All tissues share the genes' abundances."""
    abundances = np.random.default_rng(n_genes).lognormal(0, 1, n_genes)
    return abundances * np.where(rng.random((n_types, n_genes)) < 0.2, 4.0, 0.3)


def align_counts(reference_counts, query_counts, rng):
    """Return the aligned query."""
    sides = (ExpressionMatrix.from_sparse(sparse.csr_array(counts)) for counts in (reference_counts, query_counts))
    return align_cells(*(ObservedCells.from_expression(side, rng) for side in sides), rng)[1]


def validate_tissues(reference_rates, query_rates, rng):
    """Sample cells of equally frequent types, the query's with other gene efficiencies, and validate the alignment."""
    efficiencies = rng.lognormal(0, 0.6, reference_rates.shape[1])
    reference_counts = rng.poisson(np.repeat(reference_rates, 60, axis=0)).astype(np.float32)
    query_counts = rng.poisson(np.repeat(query_rates, 60, axis=0) * efficiencies).astype(np.float32)
    query = align_counts(reference_counts, query_counts, rng)
    return query, validate_alignment(query.alignment.reference_states, query.alignment.query_states)


@pytest.mark.parametrize(("n_genes", "n_query_types"), [(30, 8), (100, 1), (100, 2), (1000, 8)])
def test_same_tissue_on_another_platform_matches(n_genes, n_query_types):
    rng = np.random.default_rng(n_genes + n_query_types)
    rates = simulate_tissue(rng, n_genes)
    assert validate_tissues(rates, rates[:n_query_types], rng)[1].agreement.level == "strong"


def test_unrelated_tissues_never_pass_and_their_z_scores_are_standard():
    agreements = []
    for rng in np.random.default_rng(0).spawn(12):
        agreements.append(validate_tissues(simulate_tissue(rng, 100), simulate_tissue(rng, 100), rng)[1].agreement)
    assert {agreement.level for agreement in agreements} == {"mismatch"}
    z_scores = np.array([agreement.score / agreement.null_std for agreement in agreements])
    assert 0.6 < np.sqrt(np.mean(z_scores**2)) < 1.4


def test_cell_scores_identify_the_types_that_the_reference_lacks():
    rng = np.random.default_rng(1)
    rates = simulate_tissue(rng, 200)
    query, validation = validate_tissues(rates[:7], rates, rng)
    type_scores = validation.compute_cell_scores(query).reshape(8, -1).mean(axis=1)
    assert [validation.agreement.judge_group(score) for score in type_scores] == ["strong"] * 7 + ["mismatch"]


def test_score_within_chance_that_excludes_a_strong_match_is_a_mismatch():
    assert Agreement(score=0.16, null_std=0.16, n_genes=25).level == "mismatch"
    assert Agreement(score=0.3, null_std=0.16, n_genes=25).level == "inconclusive"


def test_high_score_on_few_genes_is_inconclusive_for_the_query_and_its_groups():
    agreement = Agreement(score=0.6, null_std=0.25, n_genes=12)
    assert agreement.level == agreement.judge_group(0.9) == "inconclusive"
    assert "too few" in agreement.describe()
