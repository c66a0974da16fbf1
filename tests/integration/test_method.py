"""Integration recovers the structure that simulated libraries have without their batch effects."""

import numpy as np
import pytest

from nichelens.models.analysis.embedding import integration
from nichelens.models.analysis.embedding.harmony import RIDGE_LAMBDA, estimate_ridge_effects
from nichelens.models.analysis.embedding.integration import integrate_batches
from nichelens.models.analysis.embedding.strata import MAX_CONDITIONS_PER_BLOCK, Strata, has_replicate_batches
from nichelens.models.metrics.batch_mixing import NeighbourScores, compute_retention
from tests.integration.scoring import (
    compute_scores,
    compute_shift_ratio,
    embed_integrated,
    embed_with_harmony,
    score_neighbours,
)
from tests.integration.simulation import COMPOSITIONS, simulate_libraries

SIZES = (300,) * 6


def test_condition_shift_survives_where_plain_harmony_removes_it():
    libraries = simulate_libraries(SIZES)
    raw, harmony, integrated = (
        compute_scores(libraries.counts),
        embed_with_harmony(libraries),
        embed_integrated(libraries),
    )
    assert score_neighbours(raw, libraries)[1] < 0.1
    assert score_neighbours(integrated, libraries) == pytest.approx((1, 1), abs=0.06)
    assert compute_shift_ratio(integrated, libraries) == pytest.approx(1, abs=0.12)
    assert compute_shift_ratio(harmony, libraries) < 0.4
    assert compute_shift_ratio(raw, libraries) > 1.15


@pytest.mark.parametrize(
    "arguments",
    [
        {"design": "crossed"},
        {"sizes": (450,) * 4, "seed": 1},
        {"efficiency_std": 0.8},
        {"responding": "all", "efficiency_std": 0.15},
        {"responding": "library", "design": "single", "efficiency_std": 0.25},
        {"sizes": (100,) * 6, "n_types": 1, "efficiency_std": 0.15},
        {"sizes": (20,) * 120},
    ],
    ids=["crossed", "two per condition", "strong", "all types", "one library", "one type", "many libraries"],
)
def test_response_keeps_its_size(arguments):
    libraries = simulate_libraries(**{"sizes": SIZES} | arguments)
    points = embed_integrated(libraries)
    assert compute_shift_ratio(points, libraries) == pytest.approx(1, abs=0.15)
    assert score_neighbours(points, libraries)[1] > 0.9


@pytest.mark.parametrize("seed", [0, 11, 13])
def test_conditions_without_response_are_mixed(seed):
    libraries = simulate_libraries(SIZES, fold_change=1, seed=seed)
    scores = NeighbourScores.from_points(
        embed_integrated(libraries), libraries.types, libraries.batches, libraries.conditions
    )
    assert abs(scores.condition_separation.compute_total()) < 0.05


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composition_is_not_taken_for_batch_effect(name):
    composition = COMPOSITIONS[name]
    sizes = (1800 // len(composition),) * len(composition)
    libraries = simulate_libraries(sizes, design="single", composition=composition, efficiency_std=0.2)
    agreement, mixing = score_neighbours(embed_integrated(libraries), libraries)
    assert agreement > 0.98
    assert mixing > 0.9


def test_tiny_libraries_are_corrected():
    libraries = simulate_libraries((800, 600, 30, 10, 3, 1), design="single")
    points, is_tiny = embed_integrated(libraries), np.isin(libraries.batches, [2, 3])
    centres = np.array([points[libraries.types == code].mean(axis=0) for code in range(8)])
    distances = np.linalg.norm(points - centres[libraries.types], axis=1)
    assert distances[is_tiny].mean() < 1.15 * distances[libraries.batches < 2].mean()


@pytest.mark.parametrize("composition", [None, COMPOSITIONS["uneven"]], ids=["even", "uneven"])
def test_without_batch_effect_distances_are_unchanged(composition):
    libraries = simulate_libraries(SIZES, efficiency_std=0, composition=composition)
    raw, integrated = (
        np.linalg.norm(points[:900] - points[900:], axis=1)
        for points in (compute_scores(libraries.counts), embed_integrated(libraries))
    )
    assert np.quantile(np.abs(integrated / raw - 1), 0.95) < 0.04


@pytest.mark.parametrize("length", [12, 30])
def test_libraries_along_a_trajectory_keep_their_order(length):
    rng, batches = np.random.default_rng(0), np.repeat(np.arange(4), 400)
    times = rng.beta(1 + batches, 4 - batches)
    scores = (rng.normal(size=(1600, 30)) + rng.normal(0, 0.5, (4, 30))[batches]).astype(np.float32)
    scores[:, 0] = length * times + rng.normal(size=1600)
    points = integrate_batches(scores, batches, np.zeros_like(batches), seed=0)
    assert abs(np.corrcoef(points[:, 0], scores[:, 0])[0, 1]) > 0.97
    spread = abs(points[batches == 3, 0].mean() - points[batches == 0, 0].mean())
    assert spread == pytest.approx(length * 0.6, rel=0.1)


def test_cells_outside_the_fitted_sample_are_corrected(monkeypatch):
    monkeypatch.setattr(integration, "MAX_FIT_CELLS", 700)
    libraries = simulate_libraries(SIZES)
    assert score_neighbours(embed_integrated(libraries), libraries)[1] > 0.9


def test_confounded_batches_are_not_changed():
    scores, batches = np.random.default_rng(0).normal(size=(200, 30)).astype(np.float32), np.arange(200) % 2
    np.testing.assert_array_equal(integrate_batches(scores, batches, batches, seed=0), scores)


@pytest.mark.parametrize("seed", range(12))
def test_random_designs_give_finite_scores(seed):
    rng = np.random.default_rng(seed)
    n_cells, n_pcs = rng.choice([5, 40, 300]), rng.choice([2, 10])
    scores = rng.choice([0, 1, 1e3]) * rng.integers(3, size=(n_cells, n_pcs)).astype(np.float32)
    batches = rng.integers(-1, rng.integers(1, 9), n_cells)
    conditions = [rng.integers(-1, 3, n_cells), batches % 3 - 1, 0 * batches][seed % 3]
    points = integrate_batches(scores.astype(np.float32), batches, conditions, seed=seed)
    assert points.shape == scores.shape
    assert np.isfinite(points).all()


def test_missing_conditions_do_not_link_batches():
    batches = np.repeat(np.arange(2), 100)
    conditions = np.where(np.arange(200) % 2, batches, -1)
    assert not has_replicate_batches(batches, conditions)
    assert Strata.from_codes(batches, conditions).block_sizes.tolist() == [1, 1]


def test_crossed_conditions_form_one_block_of_bounded_size():
    strata = Strata.from_codes(np.arange(3000) % 2, np.arange(3000) // 50)
    assert strata.block_sizes.tolist() == [2]
    assert len(set(strata.stratum_conditions)) == MAX_CONDITIONS_PER_BLOCK


def test_ridge_effects_equal_normal_equations():
    rng = np.random.default_rng(0)
    scores, batches, membership = rng.normal(size=(60, 4)), np.arange(60) % 3, rng.dirichlet(np.ones(2), 60)
    design = np.column_stack([np.ones(60), np.eye(3)[batches]])
    weighted_design = design.T * membership[:, 1]
    expected = np.linalg.solve(
        weighted_design @ design + RIDGE_LAMBDA * np.diag([0, 1, 1, 1]), weighted_design @ scores
    )
    np.testing.assert_allclose(estimate_ridge_effects(scores, batches, membership)[:, 1], expected[1:], atol=1e-7)


def test_measures_reach_their_limits():
    rng, batches, zeros = np.random.default_rng(0), np.arange(800) % 4, np.zeros(800, int)
    points = rng.normal(size=(800, 5)).astype(np.float32)
    shifted_points = points + 50 * np.eye(5, dtype=np.float32)[batches]
    mixed, separate = (NeighbourScores.from_points(p, zeros, batches, batches % 2) for p in (points, shifted_points))
    for scores, mixing in (mixed, 1), (separate, 0):
        assert scores.batch_mixing.compute_total() == pytest.approx(mixing, abs=0.05)
        assert scores.condition_separation.compute_total() == pytest.approx(1 - mixing, abs=0.05)
    assert compute_retention(points, shifted_points, batches).compute_total() > 0.999
    assert compute_retention(points, rng.permutation(points), batches).compute_total() == pytest.approx(
        15 / 199, abs=0.02
    )
