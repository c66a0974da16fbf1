"""Batch integration metrics of an embedding: conservation of cell type labels, and batch mixing."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

N_NEIGHBOURS = 15


class IntegrationScores(NamedTuple):
    """Scores for which 1 is ideal.

    Attributes
    ----------
    label_agreement
        The balanced accuracy of a leave-one-out kNN classifier of the labels.
    batch_mixing
        The fraction of neighbours from other batches, divided by the fraction expected under perfect mixing within
        each label. It is NaN if no label occurs in more than one batch.
    """

    label_agreement: float
    batch_mixing: float


def score_embedding(points: np.ndarray, label_codes: np.ndarray, batch_codes: np.ndarray) -> IntegrationScores:
    """Score an embedding of shape (n_cells, n_dimensions), given the (n_cells,) label and batch of each cell."""
    labels, batches = (np.unique(codes, return_inverse=True)[1] for codes in (label_codes, batch_codes))
    neighbour_indices = KDTree(points).query(points, min(N_NEIGHBOURS + 1, len(points)))[1][:, 1:]
    contingency = sparse.coo_array((np.ones(len(labels)), (labels, batches))).toarray()
    expected_mixing = np.mean(1 - contingency[labels, batches] / contingency.sum(axis=1)[labels])
    observed_mixing = np.mean(batches[neighbour_indices] != batches[:, None])
    batch_mixing = observed_mixing / expected_mixing if expected_mixing > 0 else np.nan
    return IntegrationScores(compute_label_agreement(neighbour_indices, labels), float(batch_mixing))


def compute_label_agreement(neighbour_indices: np.ndarray, label_codes: np.ndarray) -> float:
    """Return the balanced accuracy of a majority vote among each cell's neighbours (n_cells, n_neighbours)."""
    labels = np.unique(label_codes, return_inverse=True)[1]
    rows = np.repeat(np.arange(len(labels)), neighbour_indices.shape[1])
    votes = sparse.coo_array((np.ones(neighbour_indices.size), (rows, labels[neighbour_indices].ravel()))).toarray()
    return float(np.mean(np.bincount(labels, votes.argmax(axis=1) == labels) / np.bincount(labels)))
