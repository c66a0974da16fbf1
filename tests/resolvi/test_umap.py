"""The quality of Nichelens's UMAP, compared with umap-learn on the same simulated cell types."""

import sys
import warnings
from unittest.mock import MagicMock

import numpy as np
from scipy.spatial import KDTree
from sklearn.manifold import trustworthiness
from sklearn.metrics import silhouette_score

from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.embedding.umap import N_NEIGHBOURS, compute_umap
from tests.reference_process import start_reference_process

N_TYPES, N_CELLS_PER_TYPE, N_DIMENSIONS = 6, 100, 20


def simulate_cell_types():
    """Return points and type codes. Each type varies in a random plane of its own, plus isotropic noise."""
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 2, (N_TYPES, 1, N_DIMENSIONS))
    within_type_offsets = rng.normal(size=(N_TYPES, N_CELLS_PER_TYPE, 2)) @ rng.normal(
        0, 0.6, (N_TYPES, 2, N_DIMENSIONS)
    )
    points = (centres + within_type_offsets).reshape(-1, N_DIMENSIONS)
    points += rng.normal(0, 0.3, points.shape)
    return points.astype(np.float32), np.repeat(np.arange(N_TYPES), N_CELLS_PER_TYPE)


def score_layout(points, type_codes, embedding):
    neighbour_indices, embedded_neighbour_indices = (
        KDTree(coordinates).query(coordinates, N_NEIGHBOURS + 1)[1][:, 1:] for coordinates in (points, embedding)
    )
    return {
        "trustworthiness": trustworthiness(points, embedding, n_neighbors=N_NEIGHBOURS),
        "knn_recall": (neighbour_indices[:, :, None] == embedded_neighbour_indices[:, None, :]).any(axis=2).mean(),
        "silhouette": silhouette_score(embedding, type_codes),
    }


def embed_with_umap_learn(points):
    # Importing pynndescent compiles for a minute, and umap-learn finds exact neighbours of so few points without it.
    sys.modules |= dict.fromkeys(("pynndescent", "pynndescent.distances", "pynndescent.sparse"), MagicMock())
    with warnings.catch_warnings(action="ignore"):  # umap-learn warns about its seed and a disconnected graph
        from umap import UMAP

        return UMAP(n_neighbors=N_NEIGHBOURS, min_dist=0.3, random_state=0).fit_transform(points)


def test_umap_preserves_neighbours_and_separates_types_as_well_as_umap_learn(tmp_path):
    points, type_codes = simulate_cell_types()
    with start_reference_process(NUMBA_OPT="0", NUMBA_CACHE_DIR=str(tmp_path)) as executor:
        reference_embedding = executor.submit(embed_with_umap_learn, points).result()
    expected = score_layout(points, type_codes, reference_embedding)
    actual = score_layout(points, type_codes, compute_umap(points, seed=0, progress=Progress()))
    assert actual["trustworthiness"] > expected["trustworthiness"] - 0.002
    assert actual["knn_recall"] > expected["knn_recall"] - 0.02
    assert actual["silhouette"] > expected["silhouette"] - 0.05
