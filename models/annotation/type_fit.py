"""Find the query's states that do not fit the type that the classifier gives them.

A classifier must choose some type, even for a population that the reference lacks. Such a state tends to resemble its
type much less than the query's true cells of that type do, and to express genes more than any reference type does.
"""

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.models.alignment.aligned_cells import AlignedCells
from nichelens.models.annotation.classifier import normalize_features
from nichelens.models.annotation.labelled_cells import sum_by_type

MAX_MISFIT = 0.8  # a lower limit finds more missing types, and leaves more cells of known types unassigned


def compute_type_features(reference: AlignedCells, labels: Groups) -> np.ndarray:
    """Return the features (n_types, n_genes) of each type's mean. `labels` has the type of each cell of `reference`."""
    type_rates = sum_by_type(reference.cells.expression, labels)
    type_rates /= np.bincount(labels.codes, reference.cells.library_sizes)[:, None]
    return reference.translation.translate_rates(type_rates).astype(np.float32)


def flag_unfit_cells(
    query: AlignedCells, state_types: np.ndarray, reference: AlignedCells, type_features: np.ndarray
) -> np.ndarray:
    """Return a boolean mask (n_cells,) of the cells of `query` whose states do not fit their `state_types`."""
    state_features = query.state_features
    columns = np.arange(state_features.shape[1])
    similarity = (
        normalize_features(state_features, columns, query) @ normalize_features(type_features, columns, query).T
    )
    similarity_gaps = (similarity.max(axis=0) - similarity)[np.arange(len(state_types)), state_types]
    excess = np.maximum(state_features - np.vstack([reference.state_features, type_features]).max(axis=0), 0)
    excess_fractions = np.linalg.norm(excess, axis=1) / (np.linalg.norm(state_features, axis=1) + 1e-9)
    return query.flag_cells(similarity_gaps + excess_fractions > MAX_MISFIT)
