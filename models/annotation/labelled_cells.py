"""Subsample labelled cells without losing the rare types, and sum their expression by type."""

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.stats.sampling import compute_group_size_limit


def sample_by_type(labels: Groups, max_cells: int, rng: np.random.Generator) -> np.ndarray:
    """Return the sorted indices of about `max_cells` labelled cells, or of all if there are fewer.

    One cap applies to every type, so only the most frequent types lose cells.
    """
    cap = max(compute_group_size_limit(labels.sizes, max_cells), 1)
    return np.sort(np.concatenate([rng.permutation(rows)[:cap] for rows in labels.iter_members()]))


def sum_by_type(expression: ExpressionMatrix, labels: Groups) -> np.ndarray:
    """Return the total (n_types, n_genes) of each gene in each type. `labels` has one code per row of `expression`."""
    indicator = labels.to_indicator_matrix().tocsc()
    return np.sum([indicator[:, rows] @ values for rows, values in expression.iter_blocks()], axis=0)
