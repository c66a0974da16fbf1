"""The parts of the domain model, against independent computations."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import linalg, special, stats

from nichelens.data.core.groups import Groups, build_groups_from_codes
from nichelens.data.core.layouts import Layout
from nichelens.data.core.neighbours.search import NeighbourTable, find_nearest_neighbours
from nichelens.models.analysis.domains.features import CellFeatures
from nichelens.models.analysis.domains.graph import build_averaging_graph
from nichelens.models.analysis.domains.mixture import VARIANCE_FLOOR, TiedMixture
from nichelens.models.analysis.domains.potts import refine_domains
from nichelens.models.analysis.domains.search import MixtureSearch
from nichelens.models.analysis.domains.segmentation import find_domains


def build_layout(n_cells=600, n_systems=1):
    systems = build_groups_from_codes(np.arange(n_cells) % n_systems)
    return Layout("measured", np.random.default_rng(0).random((n_cells, 2)), systems, systems, None, False, "layout")


def build_graph(layout):
    return build_averaging_graph(layout, np.ones(len(layout.positions), bool), 12)[1]


def test_graph_averages_within_mask_and_coordinate_system():
    layout, mask = build_layout(n_systems=2), np.arange(600) % 3 > 0
    cell_indices, graph = build_averaging_graph(layout, mask, 12)
    assert np.array_equal(cell_indices, np.flatnonzero(mask))
    assert np.diff(graph.indptr).min() >= 12
    np.testing.assert_allclose(graph @ (cell_indices % 2), cell_indices % 2, atol=1e-5)


def test_graph_follows_stored_neighbours_instead_of_displayed_positions():
    layout = build_layout()
    (block,) = find_nearest_neighbours(layout.positions, layout.coordinate_systems, 12)
    order = np.argsort(block.cells)
    table = NeighbourTable(block.indices[order][None], block.distances[order][None])
    predicted = replace(layout, kind="predicted", positions=layout.positions[::-1], neighbour_table=table)
    np.testing.assert_allclose(build_graph(predicted).toarray(), build_graph(layout).toarray())


def test_factors_solve_the_generalized_eigenproblem_on_observed_cells():
    layout, rng, rows = build_layout(), np.random.default_rng(1), np.arange(100, 600)
    graph = build_graph(layout)
    scores = (np.c_[layout.positions, np.sin(9 * layout.positions)] + rng.normal(3, 0.3, (600, 4)))[rows]
    centred, weights = scores - scores.mean(axis=0), graph[rows][:, rows]
    products = centred.T @ weights @ centred / weights.sum()
    values, vectors = linalg.eigh((products + products.T) / 2, centred.T @ centred / len(rows))
    factors = CellFeatures.from_scores(scores, rows, graph, seed=0).factors
    np.testing.assert_allclose(abs(factors[rows]), abs(centred @ vectors * np.sqrt(values))[:, ::-1], atol=0.01)
    assert not factors[:100].any()


def test_mixture_matches_scipy_densities():
    rng = np.random.default_rng(0)
    codes = rng.integers(3, size=300)
    points = (rng.normal(size=(300, 2)) + np.array([[0, 0], [3, 0], [0, 2]])[codes]).astype(np.float32)
    points -= points.mean(axis=0)
    mixture = TiedMixture.from_responsibilities(points, np.eye(3, dtype=np.float32)[:, codes])
    means = np.array([points[codes == code].mean(axis=0) for code in range(3)])
    covariance = np.cov((points - means[codes]).T, ddof=0) + VARIANCE_FLOOR * np.cov(points.T, ddof=0)
    logits = np.array([stats.multivariate_normal(mean, covariance).logpdf(points) for mean in means])
    expected = special.softmax(logits + np.log(np.bincount(codes))[:, None], axis=0)
    np.testing.assert_allclose(mixture.compute_responsibilities(points), expected, atol=1e-3)


@pytest.mark.parametrize(("third_mean", "expected"), [((10, 0), 0), ((10, 3), 1.5), ((26, 0), 0), ((0, 60), 10 * 0.95)])
def test_separation_is_the_distance_from_a_blend(third_mean, expected):
    mixture = TiedMixture(np.full(3, 1 / 3), np.array([(0, 0), (20, 0), third_mean], float), 4 * np.eye(2))
    assert mixture.measure_separation() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_search_finds_rare_components(seed):
    rng = np.random.default_rng(seed)
    codes = np.repeat(np.arange(6), [1200, 500, 40, 40, 40, 40])
    points = (rng.normal(size=(len(codes), 8)) + 9 * np.eye(6, 8)[codes]).astype(np.float32)
    points -= points.mean(axis=0)
    mixture = MixtureSearch(points, rng).find_best(6, n_starts=1, n_moves=24)
    predicted_codes = mixture.compute_responsibilities(points).argmax(axis=0)
    assert np.sort(np.bincount(predicted_codes)).tolist() == [40, 40, 40, 40, 500, 1200]


def test_refinement_moves_a_boundary_to_the_cells_and_keeps_every_domain():
    layout = build_layout()
    graph, x = build_graph(layout), layout.positions[:, 0]
    true_codes = (x > 0.5).astype(int)
    initial_codes = np.r_[2, -1, (x[2:] > 0.56)]
    codes = refine_domains(initial_codes, CellFeatures.from_labels(Groups(true_codes, ("a", "b")), graph), graph)
    assert codes[:2].tolist() == [2, -1]
    assert (codes != true_codes).sum() < 0.4 * (initial_codes != true_codes).sum()


def test_noisier_input_is_smoothed_more():
    layout = build_layout()
    graph, noise = build_graph(layout), np.random.default_rng(0).normal(size=(600, 3))
    signal = np.eye(4)[(layout.positions > 0.5) @ [1, 2]][:, :3]
    steps = [
        find_domains(
            CellFeatures.from_scores(signal + sd * noise, np.arange(600), graph, 0), graph, 2
        ).n_smoothing_steps
        for sd in (0.1, 1)
    ]
    assert steps[0] == 1
    assert steps[1] >= 3


def test_scattered_cells_of_another_type_stay_in_the_domain_around_them():
    layout = build_layout()
    graph, x = build_graph(layout), layout.positions[:, 0]
    domain_codes = (x > 0.5).astype(int)
    is_scattered = (x < 0.3) & (np.arange(600) % 40 == 0)
    features = CellFeatures.from_labels(Groups(domain_codes | is_scattered, ("a", "b")), graph)
    assert refine_domains(domain_codes, features, graph)[is_scattered].tolist() == [0] * is_scattered.sum()


def test_domains_of_a_predicted_layout_pool_its_posterior_samples():
    layout = build_layout()
    samples = layout.positions + np.random.default_rng(1).normal(0, 0.04, (4, 600, 2))
    graph = build_graph(replace(layout, kind="predicted", positions=np.zeros((600, 2)), position_samples=samples))
    true_codes = (layout.positions[:, 0] > 0.4).astype(int)
    codes = find_domains(CellFeatures.from_labels(Groups(true_codes, ("a", "b")), graph), graph, 2).codes
    assert (codes == 1 - true_codes).mean() > 0.95
