"""Detect query cells from populations that are absent from the reference.

A query state is novel if the query's own states explain its counts much better than the reference's do. Between
technologies that holds for ordinary types too, so there a state is novel if its match in the alignment is poor.
"""

from dataclasses import dataclass, replace

import numpy as np

from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.alignment.agreement import MIN_WEAK_SCORE
from nichelens.models.alignment.aligned_cells import AlignedCells
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.expression import MAX_SAMPLE_CELLS, ExpressionMatrix
from nichelens.models.alignment.matching import MATCH_TEMPERATURE, PlatformAlignment
from nichelens.models.alignment.platform_effect import PlatformEffect, estimate_platform_effect
from nichelens.models.alignment.populations import flag_unmatched_populations, match_populations
from nichelens.models.alignment.states import PRIOR_WEIGHT, ExpressionStates
from nichelens.models.alignment.validation import AlignmentValidation, validate_alignment
from nichelens.models.stats.categorical import softmax

# The log-likelihood ratio per transcript is about 0 between samples of one type, and 0.3 to 2 between major types.
MIN_LOG_RATIO = 0.12
LOG_RATIO_PER_EFFICIENCY_STD = 0.1  # estimated efficiencies are less exact the more they differ
BASELINE_QUANTILE, BASELINE_WEIGHT = 0.25, 3.0  # of the cells' ratios, which shows what the platform alone causes
MIN_TOTAL_LOG_RATIO = 4.0  # summed over a cell's transcripts, so that a cell with very few is not flagged
MIN_SUPPORTING_CELLS = 10  # reference cells that must fit a query state to form an additional reference state
PRIOR_COUNTS_PER_GENE = 0.5  # shrinks the additional state towards that query state, as few cells are noisy
# The platforms are different technologies if both the efficiencies and what they leave unexplained exceed these.
MAX_SAME_PLATFORM_STD, MAX_SAME_PLATFORM_MISFIT = 0.4, 0.02
# Between technologies, a novel state's agreement is low relative to that of the well-matched states.
WELL_MATCHED_QUANTILE, MAX_RELATIVE_SCORE = 0.75, 0.6
MIN_SIMILARITY_GAP = 0.3  # by which another query state must fit a novel state's match better
DOUBLE_GAP_LIBRARY_SIZE = 30.0  # the states of cells with few counts are noisier, and need a wider gap
MAX_NOVEL_SIMILARITY = 0.45  # below this, a high likelihood ratio replaces the gap


@dataclass(frozen=True, eq=False)
class _LikelihoodRatio:
    """Compares the best state of the query with the best state of the reference, on the query's platform."""

    reference_states: list[ExpressionStates]
    query_halves: list[ExpressionStates]

    def compute_log_ratios(self, counts: np.ndarray, half_indices: tuple[int, ...] = (0, 1)) -> np.ndarray:
        """Return the ratio per transcript (n_cells,). A cell must be absent from one of the halves `half_indices`."""
        query = [self.query_halves[index].compute_log_likelihood(counts).max(axis=1) for index in half_indices]
        reference = [states.compute_log_likelihood(counts).max(axis=1) for states in self.reference_states]
        return np.min(query, axis=0) - np.max(reference, axis=0)


def flag_novel_cells(
    query: AlignedCells,
    validation: AlignmentValidation | None = None,
    effect: PlatformEffect | None = None,
    *,
    reference: ObservedCells | None = None,
) -> np.ndarray:
    """Return a boolean mask (n_cells,) of the cells of `query` that are unlike any population of the reference.

    A missing common type that has a close relative in the reference is not detected. The `validation` and the platform
    `effect` of `query` are computed unless they are given. Without the cells of the `reference`, the query is
    compared only with its states, which omit its rare types.
    """
    match = match_populations(query, query.alignment.reference_state_features)
    is_novel = flag_novel_states(query, validation, effect, reference=reference)
    return flag_unmatched_populations(query, is_novel, match, reference)


def flag_novel_states(
    query: AlignedCells,
    validation: AlignmentValidation | None = None,
    effect: PlatformEffect | None = None,
    *,
    reference: ObservedCells | None = None,
) -> np.ndarray:
    """Return the mask of `flag_novel_cells` by the common states alone, to which the rare cells then belong too."""
    validation = validation or validate_alignment(query.alignment.reference_states, query.alignment.query_states)
    query = query.without_populations()
    alignment, rng = query.alignment, np.random.default_rng(0)
    validation = replace(validation, state_scores=validation.state_scores[: len(alignment.query_states)])
    if validation.agreement.level == "mismatch":  # efficiencies that were fitted to false matches mean nothing
        return validation.compute_cell_scores(query) < MIN_WEAK_SCORE
    effect = effect or estimate_platform_effect(query, rng)
    ratio, state_log_ratios = _fit_likelihood_ratio(query, effect, rng)
    baseline, median = np.quantile(
        state_log_ratios, [BASELINE_QUANTILE, 0.5], weights=alignment.query_states.proportions, method="inverted_cdf"
    )
    threshold = MIN_LOG_RATIO + LOG_RATIO_PER_EFFICIENCY_STD * effect.log_efficiency_std
    threshold += BASELINE_WEIGHT * max(baseline, 0)
    is_novel_state = state_log_ratios > threshold
    if effect.log_efficiency_std > MAX_SAME_PLATFORM_STD and max(effect.misfit, median) > MAX_SAME_PLATFORM_MISFIT:
        return query.flag_cells(_find_unmatched_states(alignment, validation, is_novel_state))
    if reference is not None and is_novel_state.any():
        candidates = ExpressionStates(
            alignment.query_states.means[is_novel_state], alignment.query_states.proportions[is_novel_state]
        ).scale_genes(1 / effect.efficiency)
        rare_states = _fit_rare_states(reference.expression, alignment.reference_states, candidates, threshold / 2)
        if len(rare_states):
            ratio, state_log_ratios = _fit_likelihood_ratio(query, effect, rng, rare_states)
            is_novel_state &= state_log_ratios > threshold
    if not is_novel_state.any():
        return np.zeros(len(query), bool)

    def flag_block(rows: slice) -> np.ndarray:
        is_novel = np.asarray(query.clustering.compute_block_memberships(rows) @ is_novel_state > 0.5)
        counts = query.cells.expression.read_block(rows.start + np.flatnonzero(is_novel))
        log_ratios = ratio.compute_log_ratios(counts)
        is_novel[is_novel] = (log_ratios > threshold / 2) & (log_ratios * counts.sum(axis=1) > MIN_TOTAL_LOG_RATIO)
        return is_novel

    return query.map_blocks(flag_block)


def _find_unmatched_states(
    alignment: PlatformAlignment, validation: AlignmentValidation, has_high_ratio: np.ndarray
) -> np.ndarray:
    """Return a mask of the query states whose match predicts held-out genes poorly.

    The match must also belong to another query state, or be dissimilar while the state `has_high_ratio`.
    """
    similarity, scores = alignment.similarity.max(axis=1), validation.state_scores
    gaps = softmax(alignment.similarity / MATCH_TEMPERATURE) @ alignment.similarity.max(axis=0) - similarity
    weights, library_sizes = alignment.query_states.proportions, alignment.query_states.library_sizes
    assert library_sizes is not None
    min_gaps = MIN_SIMILARITY_GAP * (1 + DOUBLE_GAP_LIBRARY_SIZE / library_sizes)
    typical_score = np.quantile(scores, WELL_MATCHED_QUANTILE, weights=weights, method="inverted_cdf")
    is_dissimilar = has_high_ratio & (similarity < MAX_NOVEL_SIMILARITY)
    return ((gaps > min_gaps) | is_dissimilar) & (scores < MAX_RELATIVE_SCORE * typical_score)


def _fit_rare_states(
    reference: ExpressionMatrix, states: ExpressionStates, candidates: ExpressionStates, min_log_ratio: float
) -> ExpressionStates:
    """Return a state for each of `candidates` that at least `MIN_SUPPORTING_CELLS` cells of `reference` fit.

    The reference's `states` are fitted to a sample, so they omit a type that is rare there but common in the query.
    A cell fits its best candidate if the log ratio per transcript to its best state exceeds `min_log_ratio`.
    """
    # A cell that is drawn from a state exceeds this for a given candidate with a probability below 1 / n_cells.
    min_total_log_ratio = np.log(len(reference))

    def sum_supporting_cells(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the summed counts (n_candidates, n_genes) and the number (n_candidates,) of the supporting cells."""
        counts = reference.read_rows(rows)
        candidate_fit, state_fit = candidates.compute_log_likelihood(counts), states.compute_log_likelihood(counts)
        log_ratios = candidate_fit.max(axis=1) - state_fit.max(axis=1)
        is_supporting = (log_ratios > min_log_ratio) & (log_ratios * counts.sum(axis=1) > min_total_log_ratio)
        indicator = np.eye(len(candidates), dtype=np.float32)[candidate_fit[is_supporting].argmax(axis=1)]
        return indicator.T @ counts[is_supporting], indicator.sum(axis=0)

    block_sums = parallel_map(sum_supporting_cells, reference.list_block_rows())
    totals, sizes = (np.sum(arrays, axis=0) for arrays in zip(*block_sums, strict=True))
    totals += PRIOR_COUNTS_PER_GENE * reference.n_genes * candidates.profiles
    is_supported = sizes >= MIN_SUPPORTING_CELLS
    return ExpressionStates(totals[is_supported] / sizes[is_supported, None], sizes[is_supported] / len(reference))


def _fit_likelihood_ratio(
    query: AlignedCells, effect: PlatformEffect, rng: np.random.Generator, rare_states: ExpressionStates | None = None
) -> tuple[_LikelihoodRatio, np.ndarray]:
    """Fit to a sample of `query`. Also return each state's log ratio per transcript, cross-validated over cells."""
    scaled_states = query.alignment.reference_states.scale_genes(effect.efficiency)
    # Misassigned transcripts blur imaged cells towards the mean, so a purer form of a known state is not novel.
    contrast = scaled_states.means / (scaled_states.proportions @ scaled_states.means)
    sharpened_states = scaled_states.scale_genes(contrast ** min(effect.log_efficiency_std, 1))
    rows = rng.permutation(len(query))[:MAX_SAMPLE_CELLS]
    counts, memberships = query.cells.expression.read_rows(rows), query.clustering.compute_memberships(rows)
    pseudo_counts = PRIOR_WEIGHT * (counts.mean(axis=0) + 0.01 * counts.mean())
    halves = [slice(0, None, 2), slice(1, None, 2)]
    proportions = query.alignment.query_states.proportions
    ratio = _LikelihoodRatio(
        [scaled_states, sharpened_states, *([rare_states.scale_genes(effect.efficiency)] if rare_states else [])],
        [ExpressionStates(memberships[half].T @ counts[half] + pseudo_counts, proportions) for half in halves],
    )
    log_ratios, library_sizes = np.empty(len(rows), np.float32), counts.sum(axis=1)
    for index, half in enumerate(halves):
        log_ratios[half] = ratio.compute_log_ratios(counts[half], (1 - index,))
    return ratio, (log_ratios * library_sizes) @ memberships / (library_sizes @ memberships + 1e-9)
