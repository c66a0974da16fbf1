"""Embed libraries with and without integration, and score the embeddings against the planted truth."""

import numpy as np

from nichelens.models.analysis.embedding.harmony import HarmonyModel, estimate_ridge_effects
from nichelens.models.analysis.embedding.integration import integrate_batches
from nichelens.models.analysis.embedding.pca import MAX_COMPONENTS, MAX_INPUT_COMPONENTS, compute_pca
from nichelens.models.metrics.batch_mixing import NeighbourScores


def compute_scores(counts, max_components=MAX_COMPONENTS):
    n_cells, n_genes = counts.shape
    return compute_pca(
        counts, np.arange(n_cells), np.ones(n_genes, bool), value_scale="counts", seed=0, max_components=max_components
    )


def embed_integrated(libraries):
    scores = compute_scores(libraries.counts, MAX_INPUT_COMPONENTS)
    return integrate_batches(scores, libraries.batches, libraries.conditions, seed=0)


def embed_with_harmony(libraries):
    """Return the principal components after Harmony as published, which knows no conditions."""
    scores, batches = compute_scores(libraries.counts), libraries.batches
    model = HarmonyModel.fit(
        scores,
        batches,
        lambda membership, *_: estimate_ridge_effects(scores, batches, membership),
        np.random.default_rng(0),
    )
    model.subtract_effects(scores, batches)
    return scores


def score_neighbours(points, libraries):
    """Return the type agreement, and the mixing of libraries among cells with the same type and the same response."""
    scores = NeighbourScores.from_points(
        points, libraries.types, libraries.batches, libraries.is_responding.astype(int)
    )
    return scores.label_agreement, scores.batch_mixing.compute_total()


def compute_shift_ratio(points, libraries):
    """Return the distance from the responding to the other cells of type 0, relative to that without batch effects."""
    is_type, is_responding = libraries.types == 0, libraries.is_responding
    distances = [
        np.linalg.norm(scores[is_type & is_responding].mean(axis=0) - scores[is_type & ~is_responding].mean(axis=0))
        for scores in (points, compute_scores(libraries.clean_counts))
    ]
    return distances[0] / distances[1]
