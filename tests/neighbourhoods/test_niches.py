"""Niche factors and subpopulations, against scikit-learn, SciPy and planted structure."""

import tracemalloc

import numpy as np
import pytest
from scipy.optimize import nnls
from sklearn.decomposition import NMF
from sklearn.metrics import adjusted_rand_score

from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.spatial import niches, type_fractions
from nichelens.models.analysis.spatial.neighbours import NeighbourhoodSpec
from nichelens.models.analysis.spatial.niches import find_niches
from nichelens.models.running import run
from nichelens.models.tasks.niches import Niches, NichesOutput, Subpopulations, SubpopulationsOutput
from tests.neighbourhoods.builders import CELL_TYPES, build_dense_graph, build_groups, build_layout, encode_one_hot

THREE_RINGS = NeighbourhoodSpec((15, 50, 100))


def test_factors_and_loadings_match_sklearn_nmf_and_scipy_nnls():
    rng = np.random.default_rng(0)
    layout = build_layout(rng.uniform(0, 300, (600, 2)))
    labels = build_groups((layout.positions[:, 0] // 100 + (rng.random(600) < 0.3)).astype(int))
    ring_fractions = [
        build_dense_graph(layout, outer_edge, inner_edge=inner_edge)
        @ encode_one_hot(labels)
        / (outer_edge - inner_edge)
        for inner_edge, outer_edge in [(0, 15), (15, 50), (50, 100)]
    ]
    features = np.hstack(ring_fractions)
    expected_factors = NMF(3, init="nndsvd", max_iter=2000, random_state=0).fit(features).components_

    fit = find_niches(layout, labels, THREE_RINGS, n_factors=3)

    factors = fit.weights.reshape(3, -1)
    assert (np.corrcoef(factors, expected_factors)[:3, 3:].max(axis=1) > 0.999).all()
    solutions = np.array([nnls(factors.T, row)[0] for row in features])
    np.testing.assert_allclose(fit.loadings, solutions / solutions.sum(axis=1, keepdims=True), atol=2e-3)
    assert (np.diff(fit.loadings.mean(axis=0)) <= 0).all()


@pytest.mark.parametrize("ring_options", [{}, {"radii": (20, 40, 60)}])
def test_niches_recover_the_layers_and_the_lesion(library, tissue, ring_options):
    output = NichesOutput.from_result(run(Niches(factors=3, **ring_options), tissue))
    lesion = output.factor_names[2]
    assert lesion in ("3: Astro + Micro", "3: Micro + Astro")
    assert list(output.weight_table.columns[:4]) == ["factor", "ring", "label", "weight"]
    assert len(output.weight_table) == 3 * 3 * len(CELL_TYPES)
    niche_labels = library.dataset("tissue").get_labels("niche")
    assert adjusted_rand_score(tissue.get_labels("region").codes, niche_labels.codes) > 0.85
    mean_loadings = output.sample_loadings.query("factor == @lesion").groupby("condition")["loading"].mean()
    lesion_area_fraction = np.pi * 80**2 / 400**2
    assert mean_loadings["ill"] - mean_loadings["healthy"] == pytest.approx(lesion_area_fraction, abs=0.03)


@pytest.mark.parametrize("method", ["k-means", "top-factor"])
def test_subpopulations_of_one_type_follow_the_regions(library, tissue, method):
    result = run(Subpopulations(anchor="Micro", factors=3, clusters=3, method=method), tissue)
    subpopulations = library.dataset("tissue").get_labels("niche_subpopulation")
    is_anchor = tissue.get_labels().codes == CELL_TYPES.index("Micro")
    assert ((subpopulations.codes >= 0) == is_anchor).all()
    assert {name.partition(": ")[2] for name in subpopulations.names} >= {"Micro near Inner", "Micro near Outer"}
    assert adjusted_rand_score(tissue.get_labels("region").codes[is_anchor], subpopulations.codes[is_anchor]) > 0.8
    sample_table = SubpopulationsOutput.from_result(result).sample_table
    np.testing.assert_allclose(sample_table.groupby("replicate")["share"].sum(), 1)


def test_same_seed_gives_identical_loadings(tissue):
    first_fit, second_fit = (
        find_niches(tissue.layout(), tissue.get_labels(), NeighbourhoodSpec((15, 50))) for _ in range(2)
    )
    np.testing.assert_array_equal(first_fit.loadings, second_fit.loadings)


def test_sampled_fit_scores_all_cells_if_most_have_no_labelled_neighbour(monkeypatch):
    monkeypatch.setattr(niches, "MAX_FIT_CELLS", 40)
    section_codes = np.arange(4000) % 20
    layout = build_layout(np.random.default_rng(0).uniform(0, 100, (4000, 2)), section_codes)
    type_codes = np.where(section_codes < 2, section_codes, -1)  # two sections are labelled, each with one type
    fit = find_niches(layout, build_groups(type_codes), NeighbourhoodSpec((5,)), n_factors=2)
    assert (np.isfinite(fit.loadings[:, 0]) == (type_codes >= 0)).all()
    assert adjusted_rand_score(fit.top_factor.codes, type_codes) == 1


@pytest.mark.parametrize("n_position_samples", [1, 2])
def test_memory_is_far_below_cells_times_types(monkeypatch, n_position_samples):
    monkeypatch.setattr(niches, "MAX_FIT_CELLS", 200)
    monkeypatch.setattr(type_fractions, "MAX_POOLED_ENTRIES", 500_000)
    rng, n_cells, n_types = np.random.default_rng(0), 20_000, 300
    samples = rng.uniform(0, 100, (n_position_samples, n_cells, 2))
    layout = build_layout(samples[0], np.arange(n_cells) // 500, position_samples=samples)
    labels = build_groups(rng.integers(n_types, size=n_cells))
    tracemalloc.start()
    fit = find_niches(layout, labels, NeighbourhoodSpec((2, 4, 8)), n_factors=2)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(fit.loadings).all()
    assert peak_bytes < 4 * n_cells * 3 * n_types / 3


def test_rank_deficient_input_gives_finite_factors():
    codes = np.arange(400) % 2  # each section has a single type
    layout = build_layout(np.random.default_rng(0).uniform(0, 100, (400, 2)), codes)
    fit = find_niches(layout, build_groups(codes), THREE_RINGS, n_factors=6)
    assert np.isfinite(fit.weights).all()
    np.testing.assert_allclose(fit.loadings.sum(axis=1), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"anchor": "Neuron"}, "no cell type 'Neuron'. There are 'Astro'"),
        ({"factors": 16}, "at most 15 factors"),
        ({"ranks": (50, 15)}, "above the one before"),
        ({"radii": (1e-5, 2e-5)}, "No cells"),
    ],
)
def test_invalid_options_raise(tissue, options, message):
    with pytest.raises(NichelensError, match=message):
        run(Niches(**options), tissue)
