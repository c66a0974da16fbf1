"""Move the boundaries between domains to where the individual cells support them, under a Potts prior."""

from functools import partial

import numpy as np
from scipy import sparse

from nichelens.models.analysis.domains.features import CellFeatures
from nichelens.models.analysis.domains.mixture import TiedMixture
from nichelens.models.analysis.spatial.row_blocks import compute_by_rows, sum_row_blocks

COUPLING = 7.0  # the log prior odds for a domain that all of a cell's neighbours have
FACTOR_WEIGHT = 0.35  # of the Gaussian log-likelihood of the factors; the cell states have the rest
# The most that one cell can count against a domain. Without it, single cells would leave the domain around them, and
# the domains would turn into cell types.
MAX_EVIDENCE = 4.0
N_ITERATIONS, N_SWEEPS = 2, 3
STATE_PSEUDOCOUNT = 0.5


def refine_domains(codes: np.ndarray, features: CellFeatures, graph: sparse.csr_array) -> np.ndarray:
    """Return new domain `codes`, by mean-field expectation-maximization in a hidden Markov random field.

    A cell with the code -1 keeps it, and a domain that would vanish keeps its cells.
    """
    n_domains = codes.max() + 1
    probabilities = np.eye(n_domains + 1, n_domains, dtype=np.float32)[codes]
    shape = probabilities.shape
    for _ in range(N_ITERATIONS):
        evidence = _compute_log_likelihoods(probabilities, features)
        # Without the neighbours' evidence, the prior erodes small, curved domains.
        evidence = compute_by_rows(partial(_add_neighbour_means, graph, evidence), shape)
        for _ in range(N_SWEEPS):
            probabilities = compute_by_rows(partial(_update_probabilities, graph, evidence, probabilities), shape)
        del evidence
    refined_codes = np.where(codes < 0, -1, probabilities.argmax(axis=1))
    while len(lost_codes := _find_empty_codes(refined_codes, n_domains)) and np.isin(codes, lost_codes).any():
        refined_codes = np.where(np.isin(codes, lost_codes), codes, refined_codes)
    return refined_codes


def _find_empty_codes(codes: np.ndarray, n_domains: int) -> np.ndarray:
    return np.flatnonzero(np.bincount(codes + 1, minlength=n_domains + 1)[1:] == 0)


def _add_neighbour_means(graph: sparse.csr_array, values: np.ndarray, rows: slice) -> np.ndarray:
    return values[rows] + graph[rows] @ values


def _update_probabilities(
    graph: sparse.csr_array, evidence: np.ndarray, probabilities: np.ndarray, rows: slice
) -> np.ndarray:
    """Return the mean-field update of `rows`. The logits are bounded, so their exponentials cannot overflow."""
    weights = np.exp(evidence[rows] + COUPLING * (graph[rows] @ probabilities))
    return weights / np.einsum("ij->i", weights)[:, None]


def _compute_log_likelihoods(probabilities: np.ndarray, features: CellFeatures) -> np.ndarray:
    """Fit the domains, and return each cell's log-likelihoods (n_cells, n_domains) relative to its best."""
    observed_rows = slice(None) if features.is_observed.all() else features.is_observed
    mixture = TiedMixture.from_responsibilities(features.factors[observed_rows], probabilities[observed_rows].T)
    slopes, intercepts = mixture.compute_discriminants()
    counts = sum_row_blocks(lambda rows: features.states[rows].T @ probabilities[rows], len(probabilities))
    counts += STATE_PSEUDOCOUNT
    enrichment = (counts / counts.sum(axis=0) / (counts.sum(axis=1, keepdims=True) / counts.sum())).astype(np.float32)

    def compute_evidence(rows: slice) -> np.ndarray:
        evidence = (1 - FACTOR_WEIGHT) * np.log(np.maximum(features.states[rows] @ enrichment, 1e-30))
        evidence += FACTOR_WEIGHT * (features.factors[rows] @ slopes.T + intercepts)
        evidence[~features.is_observed[rows]] = 0
        # NumPy reduces a short axis much faster if it is the first one.
        return np.maximum(evidence - np.ascontiguousarray(evidence.T).max(axis=0)[:, None], -MAX_EVIDENCE)

    return compute_by_rows(compute_evidence, probabilities.shape)
