"""Leiden clustering, UMAP and the neighbour graph that both use."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.manifold import trustworthiness
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsClassifier

from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.embedding import clustering, umap, umap_optimizer
from nichelens.models.analysis.embedding.knn import build_landmark_graph, find_nearest_neighbours
from nichelens.models.running import run
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.similarity import SimilarityTask
from nichelens.models.tasks.umap import Umap
from tests.builders import simulate_striped_tissue


def simulate_blobs(n_points):
    """Return points in five well-separated Gaussian clusters, and the cluster of each."""
    rng = np.random.default_rng(0)
    cluster_codes = rng.integers(5, size=n_points)
    points = 6 * rng.normal(size=(5, 12))[cluster_codes] + rng.normal(size=(n_points, 12))
    return points.astype(np.float32), cluster_codes


def test_leiden_assigns_points_that_are_not_landmarks_to_their_cluster(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_LANDMARKS", 300)
    points, cluster_codes = simulate_blobs(3000)
    assert adjusted_rand_score(cluster_codes, clustering.cluster_leiden(points, resolution=0.5, seed=0)) == 1


def test_umap_separates_clusters_and_is_reproducible():
    points, cluster_codes = simulate_blobs(2000)
    embedding = umap.compute_umap(points, seed=1, progress=Progress(), max_landmarks=500)
    classifier = KNeighborsClassifier().fit(embedding[::2], cluster_codes[::2])
    assert classifier.score(embedding[1::2], cluster_codes[1::2]) == 1
    np.testing.assert_array_equal(embedding, umap.compute_umap(points, seed=1, progress=Progress(), max_landmarks=500))


def test_umap_preserves_a_swiss_roll_better_than_its_initialization():
    angle, height = np.random.default_rng(0).uniform([4, 0], [14, 40], (1500, 2)).T
    points = np.column_stack([angle * np.cos(angle), height, angle * np.sin(angle)]).astype(np.float32)
    assert trustworthiness(points, umap._initialize_embedding(points, 0)) < 0.93
    assert trustworthiness(points, umap.compute_umap(points, seed=0, progress=Progress())) > 0.99


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(2, 1200), st.integers(1, 40), st.sampled_from([0.0, 1e3]), st.booleans())
def test_landmark_graph_equals_brute_force_search(n_points, n_neighbours, offset, has_duplicates):
    points = np.random.default_rng(n_points).normal(offset, 1, (n_points, 7))
    if has_duplicates:
        points[: n_points // 2] = points[0]
    graph = build_landmark_graph(points, n_neighbours=n_neighbours, max_landmarks=n_points, seed=0)
    distances = cdist(points, points)
    np.fill_diagonal(distances, np.inf)
    np.testing.assert_allclose(graph.distances, np.sort(distances)[:, : min(n_neighbours, n_points - 1)], atol=2e-3)
    np.testing.assert_allclose(graph.distances, np.take_along_axis(distances, graph.neighbours, axis=1))


@pytest.mark.parametrize("n_neighbours", [1, 5, 100])
def test_equidistant_candidates_are_ordered_by_index_across_blocks(n_neighbours):
    lattice = np.random.default_rng(0).integers(-3, 4, (1250, 3))
    candidates, queries = np.vstack([lattice, -lattice]).astype(np.float32), lattice[:50].astype(np.float32)
    expected = np.argsort(cdist(queries, candidates), axis=1, kind="stable")[:, :n_neighbours]
    np.testing.assert_array_equal(find_nearest_neighbours(candidates, queries, n_neighbours), expected)


def test_force_tables_hold_the_gradients_of_the_cross_entropy():
    distances = np.geomspace(0.5, 30, 50)
    bins = (distances**2).astype(np.float32).view(np.uint32) >> umap_optimizer.TABLE_SHIFT
    similarities = 1 / (1 + 0.9922 * (distances + np.array([[-1e-6], [1e-6]])) ** (2 * 1.1122))
    for table, probabilities in zip(umap_optimizer.build_force_tables(), [similarities, 1 - similarities], strict=True):
        np.testing.assert_allclose(
            table[bins] * distances, np.diff(np.log(probabilities), axis=0)[0] / 2e-6, rtol=0.015
        )


def test_clusters_and_umap_share_the_graph_of_one_representation(library, monkeypatch):
    dataset, seeds = library.add_dataset(simulate_striped_tissue(200), "tissue"), []
    compute_representation = SimilarityTask.compute_representation

    def record_seed(task, *arguments):
        seeds.append(task.seed)
        return compute_representation(task, *arguments)

    monkeypatch.setattr(SimilarityTask, "compute_representation", record_seed)
    for task in Clusters(), Umap(), Clusters(resolution=0.3), Clusters(seed=1):
        run(task, dataset)
    assert seeds == [0, 1]
    assert library.dataset(dataset.id).manifest.current_results.keys() == {"clusters", "umap"}
