"""Judge whether a query fits a reference, without known positions or labels, by cross-validation over genes.

The alignment matches every query state to something, even in an unrelated tissue. A match is real only if it predicts
genes that played no part in it.
"""

from dataclasses import dataclass

import numpy as np

from nichelens.models.alignment.agreement import Agreement
from nichelens.models.alignment.aligned_cells import AlignedCells
from nichelens.models.alignment.matching import MATCH_TEMPERATURE, MEAN_RATE, align_states
from nichelens.models.alignment.states import ExpressionStates
from nichelens.models.stats.categorical import softmax
from nichelens.models.stats.distances import normalize_rows

N_FOLDS = 4
TYPE_BANDWIDTH = 0.2  # the correlation distance within which reference states count as one type


@dataclass(frozen=True, eq=False)
class AlignmentValidation:
    """The agreement of a query with a reference on held-out genes.

    Attributes
    ----------
    agreement
        The agreement of the whole query.
    state_scores
        The score of each query state, as defined by `Agreement.score`. Shape (n_query_states,).
    """

    agreement: Agreement
    state_scores: np.ndarray

    def compute_cell_scores(self, query: AlignedCells) -> np.ndarray:
        """Return the score (n_cells,) of each cell. `Agreement.judge_group` takes the mean of any group's scores."""
        return query.map_blocks(lambda rows: query.clustering.compute_memberships(rows) @ self.state_scores)


def validate_alignment(reference: ExpressionStates, query: ExpressionStates) -> AlignmentValidation:
    """Predict each fold of genes from the states that match on the other folds, and score the predictions.

    The arguments are those of `align_states`. The result is deterministic.
    """
    reference_values, query_values = _normalize_rates(reference), _normalize_rates(query)
    baseline = _compute_baseline(reference_values, reference.proportions)
    n_genes = len(baseline)
    fold_indices = np.argsort(np.argsort(baseline)) % N_FOLDS  # balances the folds by abundance
    predicted_values = np.empty_like(query_values)
    for fold_index in range(N_FOLDS):
        is_held_out = fold_indices == fold_index
        similarity = align_states(reference.select_genes(~is_held_out), query.select_genes(~is_held_out)).similarity
        predicted_values[:, is_held_out] = softmax(similarity / MATCH_TEMPERATURE) @ reference_values[:, is_held_out]
    # Abundant genes tend to be abundant in any tissue, so the baseline is regressed out of both sides.
    basis = np.linalg.qr(np.stack([np.ones(n_genes), baseline], axis=1)).Q
    observed, predicted = (
        normalize_rows(values - values @ basis @ basis.T) for values in (query_values, predicted_values)
    )
    state_scores, weights = (observed * predicted).sum(axis=1), query.proportions
    # The exact variance over all permutations of the genes, doubled since any two folds predict each other.
    null_variance = 2 * weights @ ((observed @ observed.T) * (predicted @ predicted.T)) @ weights / (n_genes - 1)
    agreement = Agreement(score=float(weights @ state_scores), null_std=float(np.sqrt(null_variance)), n_genes=n_genes)
    return AlignmentValidation(agreement, state_scores.astype(np.float32))


def _normalize_rates(states: ExpressionStates) -> np.ndarray:
    return np.log1p(states.rates * (MEAN_RATE / (states.proportions @ states.rates).mean()), dtype=np.float64)


def _compute_baseline(values: np.ndarray, proportions: np.ndarray) -> np.ndarray:
    """Return the mean (n_genes,) of `values` over types. A mean over cells would leave a dominant type no markers."""
    directions = normalize_rows(values - proportions @ values)
    weights = proportions / (np.exp((directions @ directions.T - 1) / TYPE_BANDWIDTH) @ proportions + 1e-9)
    return weights @ values / weights.sum()
