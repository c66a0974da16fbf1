"""Correct the probabilities of the types that are rare in the query, by each cell's counts and the type's frequency.

The classifier's prior for such a type is far above its frequency, so the small fraction of other cells that get its
label outnumber its own. Lowering the prior alone would lose those too, because the classifier's odds are tempered and
rely mostly on states. A likelihood ratio of the cell's own counts supplies the missing evidence.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.alignment.aligned_cells import AlignedCells
from nichelens.models.annotation.classifier import compute_priors
from nichelens.models.stats.blocks import split_into_blocks

MAX_RARE_FRACTION = 0.015  # of the query's cells that the classifier gives the type, including false positives
MIN_TESTED_PROBABILITY = 0.01
# A type's most probable candidates are tested: this number, plus a multiple of the cells that have its label.
BASE_CANDIDATES, CANDIDATES_PER_LABELLED_CELL = 3000, 2
MAX_BACKGROUND_CELLS, MAX_GENES = 3000, 100
BLOCK_SIZE = 512  # cells whose counts fit in the processor's cache
INVERSE_DISPERSION = 8.0  # of the negative binomial
BACKGROUND_FRACTION = 0.05  # of a gene's mean rate is added to both hypotheses, so that no single count decides
LIKELIHOOD_WEIGHT = 0.4  # below 1, because genes are correlated and the classifier has seen the same counts
N_ROUNDS, N_FREQUENCY_ITERATIONS = 3, 20
PRIOR_CELLS = 50  # added to a type's estimated size, which would otherwise shrink to 0 if the evidence is weak
# A type's rates move this far towards those of its cells in the query, which are shrunk by this many pseudo-cells.
# Without the reference's share, the estimate could drift to any cluster of another type.
QUERY_RATE_WEIGHT, RATE_PRIOR_CELLS = 0.5, 10
# A type that the counts cannot separate from its relatives is estimated to be absent, which inflates their probability.
# In the denominator of a probability it therefore has at least its reference frequency, and a loss has this exponent.
DENOMINATOR_EXPONENT = 0.25
MAX_PROBABILITY, MAX_LOG_ODDS_CHANGE = 1 - 1e-5, 30.0


@dataclass(frozen=True, eq=False)
class RareTypeModel:
    """Compares each rare type with a cell's states of other types.

    Attributes
    ----------
    query
        The cells, with their common states only.
    state_types
        The most probable type of each state.
    type_features
        The features (n_types, n_genes) of each type's mean in the reference.
    type_sizes
        The number of reference cells of each type.
    is_rare
        Whether each type is tested.
    """

    query: AlignedCells
    state_types: np.ndarray
    type_features: np.ndarray
    type_sizes: np.ndarray
    is_rare: np.ndarray

    @classmethod
    def from_shares(
        cls,
        query: AlignedCells,
        state_types: np.ndarray,
        type_features: np.ndarray,
        type_sizes: np.ndarray,
        label_shares: np.ndarray,
    ) -> RareTypeModel:
        """Select the rare types by the fraction of cells that has each label. None is tested without counts."""
        is_rare = (label_shares <= MAX_RARE_FRACTION) & (query.cells.expression.scale == "counts")
        return cls(query, state_types, type_features, type_sizes, is_rare)

    def select_candidates(self, probabilities: np.ndarray) -> sparse.csr_array:
        """Return the entries of `probabilities` (n_rows, n_types) that can be their row's maximum after the test."""
        is_retained = (probabilities > MIN_TESTED_PROBABILITY) & self.is_rare
        is_retained[np.arange(len(probabilities)), np.where(is_retained, 0, probabilities).argmax(axis=1)] = True
        indptr = np.append(0, is_retained.sum(axis=1).cumsum()).astype(np.int32)
        codes = is_retained.nonzero()[1].astype(np.int32)
        return sparse.csr_array((probabilities[is_retained], codes, indptr), probabilities.shape)

    def predict_labels(self, candidates: sparse.csr_array, matched_types: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's type and its probability, given the output of `select_candidates` for all cells.

        `matched_types` has, for each cell, the type that its rare population matches, and otherwise no type's code.
        """
        label_counts = np.bincount(_find_maxima(candidates)[0], minlength=len(self.is_rare))
        by_type = candidates.tocsc()
        denominators = by_type.copy()

        def adjust_type(code: int) -> None:
            start, stop = by_type.indptr[code : code + 2]
            probabilities = by_type.data[start:stop]
            max_candidates = BASE_CANDIDATES + CANDIDATES_PER_LABELLED_CELL * label_counts[code]
            n_tested = min(np.count_nonzero(probabilities > MIN_TESTED_PROBABILITY), max_candidates)
            if len(entries := start + np.argsort(-probabilities, kind="stable")[:n_tested]):
                rows = by_type.indices[entries]
                is_matched = matched_types[rows] == code
                factors, frequency = self._estimate_odds_factors(code, rows, by_type.data[entries], is_matched)
                by_type.data[entries] *= factors
                frequency_ratio = self.type_sizes[code] / self.type_sizes.sum() / frequency
                denominators.data[entries] *= np.maximum(
                    factors, np.minimum(frequency_ratio * factors, 1) ** DENOMINATOR_EXPONENT
                )

        parallel_map(adjust_type, np.flatnonzero(self.is_rare))
        codes, maxima = _find_maxima(by_type.tocsr())
        omitted_probabilities = np.maximum(1 - candidates.sum(axis=1), 0)
        return codes, maxima / (omitted_probabilities + denominators.sum(axis=1))

    def _estimate_odds_factors(
        self, code: int, rows: np.ndarray, probabilities: np.ndarray, is_matched: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Fit a type's frequency and rates to its candidates `rows`, most probable first, by expectation-maximization.

        If any candidate `is_matched`, only those update the rates, which similar types could otherwise dominate.
        Returns the factor on each candidate's odds, and the frequency.
        """
        counts = self._read_counts(code, rows, probabilities)
        log_odds = logit(np.minimum(probabilities, MAX_PROBABILITY))
        prior_log_odds = float(logit(compute_priors(self.type_sizes)[code]))
        posteriors, size = np.zeros(len(rows), np.float32), probabilities.sum()
        for _ in range(N_ROUNDS):
            weights = posteriors * is_matched if is_matched.any() else posteriors
            evidence = LIKELIHOOD_WEIGHT * counts.compute_log_ratios(weights) - prior_log_odds
            for _ in range(N_FREQUENCY_ITERATIONS):
                frequency = float(size + PRIOR_CELLS) / (len(self.query) + PRIOR_CELLS)
                changes = evidence + math.log(frequency)
                posteriors = expit(log_odds + changes)
                size = posteriors.sum()
        factors = np.exp(changes.clip(-MAX_LOG_ODDS_CHANGE, MAX_LOG_ODDS_CHANGE))
        # The null omits the type's own states, which biases the ratio against a similar type that shares them.
        return factors / np.maximum(factors * counts.own_memberships, 1), frequency

    def _read_counts(self, code: int, rows: np.ndarray, probabilities: np.ndarray) -> _CandidateCounts:
        """Read the genes that differ most between a type and the other states of its candidates `rows`."""
        cells, clustering = self.query.cells, self.query.clustering
        is_other = self.state_types != code
        if not is_other.any():  # the few states of a small query can all have one type
            is_other = ~is_other

        def compute_weights(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return each cell's weights of the other states, and its total membership in the type's own states."""
            weights = clustering.compute_memberships(block)
            own_memberships = weights[:, ~is_other].sum(axis=1)
            weights[:, ~is_other] = 0
            weights /= weights.sum(axis=1, keepdims=True)
            return weights, own_memberships

        background = BACKGROUND_FRACTION * (clustering.states.proportions @ clustering.states.rates)
        state_rates = (clustering.states.rates + background).astype(np.float32)
        type_rates = (self.query.translation.compute_rates(self.type_features[code]) + background).astype(np.float32)
        sample = slice(MAX_BACKGROUND_CELLS)
        null_rates = np.average(compute_weights(rows[sample])[0], axis=0, weights=probabilities[sample]) @ state_rates
        columns = np.sort(np.argsort(-np.abs(np.sqrt(type_rates) - np.sqrt(null_rates)))[:MAX_GENES])
        expression, state_rates = cells.expression.select_genes(columns), state_rates[:, columns]
        blocks = split_into_blocks(rows, expression.block_size)
        null_blocks, membership_blocks = zip(
            *((weights @ state_rates, own) for weights, own in map(compute_weights, blocks)), strict=True
        )
        return _CandidateCounts(
            counts=np.vstack([expression.read_rows(block) for block in blocks]),
            library_sizes=cells.library_sizes[rows].astype(np.float32),
            type_rates=type_rates[columns],
            null_rates=np.vstack(null_blocks),
            own_memberships=np.concatenate(membership_blocks),
        )


@dataclass(frozen=True, eq=False)
class _CandidateCounts:
    """The candidates of one type, on the genes that test it.

    Attributes
    ----------
    counts, null_rates
        Each cell's counts, and the mean rates of its states of other types. Shape (n_cells, n_genes).
    type_rates
        The type's rates in the reference, translated to the query's platform. Shape (n_genes,).
    library_sizes, own_memberships
        Each cell's library size, and its total membership in the type's own states. Shape (n_cells,).
    """

    counts: np.ndarray
    library_sizes: np.ndarray
    type_rates: np.ndarray
    null_rates: np.ndarray
    own_memberships: np.ndarray

    def compute_log_ratios(self, posteriors: np.ndarray) -> np.ndarray:
        """Return each cell's log-likelihood ratio, with the type's rates updated by the other cells' `posteriors`."""
        exposures = posteriors * self.library_sizes
        mean_size = (exposures.sum() + np.median(self.library_sizes)) / (posteriors.sum() + 1)
        prior_counts = RATE_PRIOR_CELLS * mean_size * self.type_rates
        totals, total_exposure = posteriors @ self.counts, exposures.sum() + RATE_PRIOR_CELLS * mean_size

        def compute_block(rows: slice) -> np.ndarray:
            counts, library_sizes = self.counts[rows], self.library_sizes[rows, None]
            rates = np.maximum(totals - posteriors[rows, None] * counts, 0) + prior_counts
            rates *= QUERY_RATE_WEIGHT / (total_exposure - exposures[rows, None])
            rates += (1 - QUERY_RATE_WEIGHT) * self.type_rates
            return _compute_log_ratios(counts, library_sizes * rates, library_sizes * self.null_rates[rows])

        starts = range(0, len(posteriors), BLOCK_SIZE)
        return np.concatenate([compute_block(slice(start, start + BLOCK_SIZE)) for start in starts])


def _compute_log_ratios(counts: np.ndarray, means: np.ndarray, null_means: np.ndarray) -> np.ndarray:
    """Return the negative binomial log-likelihood ratio (n_cells,) of `means` against `null_means`."""
    log_scale_ratios = np.log((means + INVERSE_DISPERSION) / (null_means + INVERSE_DISPERSION))
    return (counts * np.log(means / null_means) - (counts + INVERSE_DISPERSION) * log_scale_ratios).sum(axis=1)


def _find_maxima(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the column and the value of each row's largest entry. SciPy's argmax loops over the rows in Python."""
    maxima = np.maximum.reduceat(matrix.data, matrix.indptr[:-1])
    entries = np.flatnonzero(matrix.data == np.repeat(maxima, np.diff(matrix.indptr)))
    return matrix.indices[entries[np.searchsorted(entries, matrix.indptr[:-1])]], maxima
