"""The search for rare populations, and their clusters and UMAP islands."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from benchmarks.rare_populations import create_programmes, plant_populations, score_island, score_recovery
from nichelens.data.core.scales import to_natural_log
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.embedding import clustering, pca, rare_seeds, seed_scheduling, umap
from nichelens.models.analysis.embedding.marker_excess import StateModel
from nichelens.models.analysis.embedding.rare_populations import find_rare_populations
from nichelens.models.api import Atlas
from nichelens.models.stats.ranking import SAMPLE_STRIDE, find_highest
from nichelens.models.tasks.clusters import Clusters, ClustersOutput
from nichelens.models.tasks.umap import Umap, UmapOutput
from tests.builders import build_imported_dataset, simulate_striped_tissue
from tests.core.test_embedding import simulate_blobs

N_CELLS, N_GENES, N_TYPES = 6000, 120, 4
NAMES = ("rare 1", "rare 2")


def simulate_counts():
    """Return overdispersed counts of very unequal depth, with 10 markers per type, and the type of each cell."""
    rng = np.random.default_rng(0)
    type_codes = rng.integers(N_TYPES, size=N_CELLS)
    rates = np.where(np.arange(N_GENES) // 10 == type_codes[:, None], 5, 0.2) * rng.lognormal(0, 0.6, (N_CELLS, 1))
    return rng.poisson(rates * rng.gamma(3, 1 / 3, rates.shape)).astype(np.float32), type_codes


def search_populations(values, value_scale="counts", gene_mask=None, max_components=N_TYPES - 1, **options):
    arguments = sparse.csr_array(values), np.arange(N_CELLS), np.ones(N_GENES, bool) if gene_mask is None else gene_mask
    points = pca.compute_pca(*arguments, value_scale=value_scale, seed=0, max_components=max_components)
    return find_rare_populations(*arguments, points, value_scale=value_scale, seed=0, **options)


@pytest.fixture(scope="module")
def programmes():
    return create_programmes(N_GENES, (1.0, 0.8))


@pytest.fixture(scope="module")
def planted(programmes):
    counts, type_codes = simulate_counts()
    adata = ad.AnnData(counts, pd.DataFrame({"cell_type": type_codes.astype(str)}, np.arange(N_CELLS).astype(str)))
    plant_populations(adata, programmes)
    return adata.X.toarray(), adata.obs["cell_type"].to_numpy()


@pytest.mark.parametrize("value_scale", ["counts", "log"])
def test_populations_outside_the_principal_components_are_found_with_their_markers(planted, programmes, value_scale):
    counts, labels = planted
    populations = search_populations(counts if value_scale == "counts" else np.log1p(counts), value_scale)
    assert len(populations.marker_indices) == len(programmes)
    for programme in programmes:
        assert score_recovery(populations.codes, labels == programme.name) > 0.95
        code = np.bincount(populations.codes[labels == programme.name] + 1).argmax() - 1
        assert set(populations.marker_indices[code][:8]) <= set(programme.gene_indices)


@pytest.mark.parametrize("value_scale", ["counts", "linear", "log2", "scaled"])
def test_excess_equals_the_dense_z_scores(value_scale):
    counts, type_codes = (array[:500] for array in simulate_counts())
    values = {"log2": np.log2(1 + counts), "scaled": np.log1p(counts) - 0.5}.get(value_scale, counts)
    rows, gene_mask = np.arange(500), np.arange(N_GENES) > 3
    model = StateModel.fit(sparse.csr_array(values), rows, gene_mask, type_codes, value_scale=value_scale, seed=0)
    if value_scale == "counts":
        values = values * np.minimum(model.target_sum / (values @ gene_mask), 1)[:, None]
    z_scores = (to_natural_log(values, value_scale) - model.means[type_codes]) * model.inverse_stds[type_codes]
    expected = np.where(z_scores > 2.5, z_scores.clip(max=6), 0)
    is_complete = np.count_nonzero(expected, axis=1) <= 16
    assert expected[is_complete].any()
    np.testing.assert_allclose(model.compute_excess(rows).toarray()[is_complete], expected[is_complete], rtol=1e-4)


@pytest.mark.parametrize("lower_bound", [-np.inf, 2.5])
@pytest.mark.parametrize("sample_offset", [0, 10])
def test_highest_values_are_found_even_if_the_sample_is_biased(lower_bound, sample_offset):
    values = np.random.default_rng(0).normal(size=3000)
    values[::SAMPLE_STRIDE] += sample_offset
    expected = np.argsort(-values)[:200]
    assert set(find_highest(values, 200, lower_bound)) == set(expected[values[expected] > lower_bound])


def test_threads_find_the_same_populations_as_a_serial_search(planted, monkeypatch):
    expected = search_populations(planted[0])
    monkeypatch.setattr(rare_seeds, "BLOCK_SIZE", 100)
    monkeypatch.setattr(seed_scheduling, "MIN_PARALLEL_CELLS", 0)
    monkeypatch.setattr(seed_scheduling, "N_THREADS", 4)
    populations = search_populations(planted[0])
    np.testing.assert_array_equal(populations.codes, expected.codes)
    np.testing.assert_equal(populations.marker_indices, expected.marker_indices)


@pytest.mark.parametrize("thread_count", [1, 4])
def test_seeds_are_skipped_by_the_cells_visited_before_their_turn(monkeypatch, thread_count):
    monkeypatch.setattr(seed_scheduling, "MIN_PARALLEL_CELLS", 0)
    monkeypatch.setattr(seed_scheduling, "N_THREADS", thread_count)
    # The consumer visits seed 1. Seed 2 overlaps only that skipped seed, and seed 3 overlaps seed 2.
    seeds = np.array([[0, 1, 2, 3], [4, 5, 6, 7], [6, 7, 8, 9], [8, 9, 10, 11], [9, 12, 13, 14]])
    is_visited, results = np.zeros(15, bool), []
    for result in seed_scheduling.map_new_seeds(np.ndarray.tolist, seeds, is_visited):
        results.append(result)
        is_visited[[4, 5]] = True
    assert results == seeds[[0, 2, 4]].tolist()


def test_isolated_population_needs_only_one_marker():
    counts, _ = simulate_counts()
    counts[:30] = np.random.default_rng(0).poisson(np.where(np.arange(N_GENES) == N_GENES - 1, 60, 0.2), (30, N_GENES))
    populations = search_populations(counts, max_components=10)
    assert score_recovery(populations.codes, np.arange(N_CELLS) < 30) > 0.95
    assert [markers[0] for markers in populations.marker_indices] == [N_GENES - 1]


def test_noise_and_single_outliers_form_no_population():
    counts, _ = simulate_counts()
    counts[:60] += 20 * (np.random.default_rng(0).random((60, N_GENES)) < 0.1)
    assert search_populations(counts).marker_indices == []


def test_doublets_form_no_population():
    counts, type_codes = simulate_counts()
    first, second = (np.flatnonzero(type_codes == code)[:40] for code in range(2))
    counts[first] += counts[second]
    assert search_populations(counts).marker_indices == []


def test_genes_of_a_whole_batch_form_no_population_if_the_batches_are_given():
    counts, _ = simulate_counts()
    counts[:40, -10:] += 6
    assert len(search_populations(counts).marker_indices) == 1
    assert search_populations(counts, batch_codes=np.arange(N_CELLS) // 40).marker_indices == []
    assert len(search_populations(counts, batch_codes=np.arange(N_CELLS) // 500).marker_indices) == 1


def test_excluded_genes_form_no_population():
    counts, _ = simulate_counts()
    counts[:40, -10:] += 6
    assert search_populations(counts, gene_mask=np.arange(N_GENES) < N_GENES - 10).marker_indices == []


def test_counts_of_excluded_genes_hide_no_population():
    counts, _ = simulate_counts()
    counts[:30, -10:] += np.random.default_rng(0).poisson(5, (30, 10))
    gene_mask = ~np.isin(np.arange(N_GENES), np.arange(60, 110))
    counts[:, ~gene_mask] = np.where(np.arange(N_CELLS) < 2000, 40, 0)[:, None]  # a section with a larger panel
    assert score_recovery(search_populations(counts, gene_mask=gene_mask).codes, np.arange(N_CELLS) < 30) > 0.95


def test_methods_text_omits_the_search_if_there_are_too_few_cells(library):
    dataset = library.add_dataset(simulate_striped_tissue(1000), "tissue")
    selection = dataset.create_selection(np.arange(1000) > 0).fingerprint
    for task_class in Clusters, Umap:
        assert "rare populations" in task_class().resolve_defaults(dataset).describe_methods(dataset)
        assert "rare" not in task_class(selection=selection).resolve_defaults(dataset).describe_methods(dataset)


@pytest.mark.parametrize("is_selection", [False, True])
def test_default_tasks_show_populations_that_their_sample_lacks(library, planted, monkeypatch, is_selection):
    monkeypatch.setattr(clustering, "MAX_LANDMARKS", 200)
    counts, labels = planted
    imported = build_imported_dataset(
        counts, columns={"sample": pd.Categorical(np.arange(N_CELLS) % 3)}, section="sample"
    )
    atlas = Atlas(library, library.add_dataset(imported, "cells").id, quiet=True)
    is_selected = np.arange(N_CELLS) >= 0 if not is_selection else labels != "0"
    options = {"selection": atlas.select(is_selected)} if is_selection else {}
    clusters, embedding = atlas.run("clusters", **options), atlas.run("umap", **options)
    codes = ClustersOutput.from_result(clusters).cell_table.iloc[:, 0].to_numpy()[is_selected]
    coordinates = UmapOutput.from_result(embedding).coordinates[is_selected]
    assert clusters.parameters["integrate"]
    for name in NAMES:
        is_member = labels[is_selected] == name
        assert score_recovery(codes, is_member) > 0.95
        assert score_island(coordinates, is_member) > 0.95
    assert "2 clusters came from the search for rare populations" in " ".join(clusters.notes)


def test_population_that_has_a_cluster_or_an_island_is_not_split():
    points, codes = simulate_blobs(1000)
    rare_codes = np.where((codes == 0) & (np.arange(1000) % 40 > 0), 0, -1)
    np.testing.assert_array_equal(
        *(clustering.cluster_leiden(points, resolution=0.5, seed=0, rare_codes=rare) for rare in (None, rare_codes))
    )
    expected = umap.compute_umap(points, seed=0, progress=Progress())
    umap.separate_rare_populations(coordinates := expected.copy(), rare_codes, points[rare_codes >= 0], seed=0)
    np.testing.assert_array_equal(coordinates, expected)


def test_islands_lie_apart_from_each_other_and_from_all_other_cells():
    points = np.random.default_rng(0).normal(size=(600, 5)).astype(np.float32)
    rare_codes = np.maximum(np.arange(600) // 12 - 47, -1)
    coordinates = umap.compute_umap(points, seed=0, progress=Progress())
    umap.separate_rare_populations(coordinates, rare_codes, points[rare_codes >= 0], seed=0)
    extent = np.ptp(coordinates[rare_codes < 0], axis=0).max()
    for code in range(3):
        assert cdist(coordinates[rare_codes == code], coordinates[rare_codes != code]).min() > 0.015 * extent


@pytest.mark.parametrize("n_distinct_cells", [3, 2000])
def test_lanczos_iteration_gives_the_components_of_the_full_decomposition(planted, monkeypatch, n_distinct_cells):
    counts = planted[0][np.arange(2000) % n_distinct_cells]
    arguments = sparse.csr_array(counts), np.arange(2000), np.ones(N_GENES, bool)
    expected = pca.compute_pca(*arguments, value_scale="counts", seed=0, max_components=8)
    monkeypatch.setattr(pca, "MIN_LANCZOS_SIZE", 0)
    scores = pca.compute_pca(*arguments, value_scale="counts", seed=0, max_components=8)
    np.testing.assert_allclose(np.abs(scores), np.abs(expected), atol=1e-3)


def test_pca_does_not_depend_on_the_block_size(planted, monkeypatch):
    arguments = sparse.csr_array(planted[0]), np.arange(2000), np.ones(N_GENES, bool)
    expected = pca.compute_pca(*arguments, value_scale="counts", seed=0)
    monkeypatch.setattr(pca, "BLOCK_ENTRIES", 10_000)
    np.testing.assert_array_equal(pca.compute_pca(*arguments, value_scale="counts", seed=0), expected)
