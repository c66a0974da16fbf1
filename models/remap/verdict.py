"""Judge a query's mapping from its agreement with the reference, its novel cells and the precision of its posterior.

The held-out validation of the reference is an upper bound. A level is handled as its index in `VERDICT_LEVELS`.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import rel_entr

from nichelens.data.core.layout_verdicts import find_median_level
from nichelens.data.core.standard_outputs import VERDICT_LEVELS
from nichelens.data.runtime.formatting import format_count
from nichelens.models.alignment.agreement import MIN_STRONG_SCORE, MIN_WEAK_SCORE
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.novelty import flag_novel_states
from nichelens.models.alignment.populations import flag_unmatched_populations
from nichelens.models.alignment.validation import AlignmentValidation, validate_alignment
from nichelens.models.metrics.spatial_mapping import SupportLevel
from nichelens.models.remap.inputs.query import MappingQuery
from nichelens.models.remap.model.prediction import MappingModel
from nichelens.models.remap.model.tile_models import TileModel
from nichelens.models.remap.output import PairingVerdict

REJECTED, UNVERIFIED, ROUGH, GOOD = range(len(VERDICT_LEVELS))
AGREEMENT_BOUNDS = {"mismatch": REJECTED, "inconclusive": UNVERIFIED, "weak": ROUGH, "strong": GOOD}
SUPPORT_BOUNDS = {"none": REJECTED, "unknown": UNVERIFIED, "rough": ROUGH, "good": GOOD}
SUPPORT_REASONS = {
    "none": "Even held-out cells of the reference are mapped little better than at random.",
    "unknown": "The reference has too few cells for held-out validation.",
    "rough": "Even held-out cells of the reference are mapped only roughly.",
}
MIN_ROUGH_PRECISION, MIN_GOOD_PRECISION = 1.1, 4.0  # a random placement has 1
MIN_SAME_PLATFORM_SCORE = 0.75  # from here on, held-out accuracy can stand in for a posterior that the model lacks
MAX_DOUBTFUL_FRACTION = 0.1  # of rejected and unverified cells, in a good mapping
MAX_PRECISION_CELLS = 2000


@dataclass(frozen=True, eq=False)
class QueryAssessment:
    """The verdict of one pairing, with its evidence for each cell. All arrays have the shape (n_cells,).

    Attributes
    ----------
    support_level
        The rating of the held-out cells, which bounds all levels.
    agreement_scores, precisions
        The values of the cell's expression state, as `PairingVerdict` defines them. Without a posterior, the
        precisions are NaN.
    level_indices
        Indices into `VERDICT_LEVELS`.
    """

    verdict: PairingVerdict
    support_level: SupportLevel
    is_novel: np.ndarray
    agreement_scores: np.ndarray
    precisions: np.ndarray
    level_indices: np.ndarray


def assess_query(
    query: MappingQuery, model: MappingModel, support_level: SupportLevel, reference: ObservedCells | None
) -> QueryAssessment:
    """Judge the mapping of `query` by `model`, whose held-out validation reached `support_level`.

    `reference` has the cells on which `model` was trained, or is None for a stored model.
    """
    cells, validation = query.aligned_cells, _validate_measured_genes(query)
    agreement, scores = validation.agreement, validation.state_scores
    is_novel, is_unchecked = _flag_cells(query, validation, reference)
    bound = min(AGREEMENT_BOUNDS[agreement.level], SUPPORT_BOUNDS[support_level])
    if isinstance(model, TileModel):
        precisions = _estimate_state_precisions(query, model)
        precision = math.exp(cells.alignment.query_states.proportions @ np.log(precisions))
        is_precise = precisions >= MIN_GOOD_PRECISION
        bound = bound if precision >= MIN_ROUGH_PRECISION else REJECTED
    else:
        precisions, precision = np.full(len(scores), np.nan, np.float32), None
        is_precise = scores >= MIN_SAME_PLATFORM_SCORE
    # A low score alone rejects no cell: a type with a single marker among the shared genes cannot predict others.
    state_levels = np.select(
        [scores < MIN_WEAK_SCORE, (scores >= MIN_STRONG_SCORE) & is_precise], [UNVERIFIED, GOOD], ROUGH
    )
    state_indices = cells.clustering.assign_states()
    own_levels = np.select([is_novel, is_unchecked], [REJECTED, UNVERIFIED], state_levels[state_indices])
    fractions = np.bincount(own_levels, minlength=len(VERDICT_LEVELS)) / len(own_levels)
    level_index = min(bound, VERDICT_LEVELS.index(find_median_level(fractions)))
    if fractions[:ROUGH].sum() >= MAX_DOUBTFUL_FRACTION:
        level_index = min(level_index, ROUGH)
    reasons = [agreement.describe()]
    if agreement.level != "mismatch":
        reasons += filter(None, [SUPPORT_REASONS.get(support_level), *_describe_cells(fractions, precision)])
    if n_unchecked_cells := int(is_unchecked.sum()):
        reasons.append(
            f"{format_count(n_unchecked_cells, 'cell')} in rare populations cannot be verified, because they match no "
            "state of the reused model. Train on the reference to test whether it lacks them."
        )
    verdict = PairingVerdict(
        level=VERDICT_LEVELS[level_index], agreement=agreement, precision=precision, reasons=reasons
    )
    level_indices = np.minimum(own_levels, bound).astype(np.int8)
    return QueryAssessment(
        verdict, support_level, is_novel, scores[state_indices], precisions[state_indices], level_indices
    )


def _flag_cells(
    query: MappingQuery, validation: AlignmentValidation, reference: ObservedCells | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks (n_cells,) of the novel cells, and of the cells whose novelty cannot be tested.

    A rare population can lack a state although the reference has its cells. Only `reference` can show its absence.
    """
    cells, match = query.aligned_cells, query.population_match
    is_novel = flag_novel_states(cells, validation, query.platform_effect, reference=reference)
    is_novel, is_unchecked = flag_unmatched_populations(cells, is_novel, match, reference), np.zeros(len(cells), bool)
    if reference is None:
        is_unchecked = flag_unmatched_populations(cells, is_unchecked, match)
    return is_novel & ~is_unchecked, is_unchecked


def _validate_measured_genes(query: MappingQuery) -> AlignmentValidation:
    """Validate the alignment without the genes of a reused model that the query lacks."""
    alignment, gene_indices = query.aligned_cells.alignment, query.expression.gene_indices
    columns = np.arange(query.expression.n_genes) if gene_indices is None else np.flatnonzero(gene_indices >= 0)
    return validate_alignment(
        alignment.reference_states.select_genes(columns), alignment.query_states.select_genes(columns)
    )


def _estimate_state_precisions(query: MappingQuery, model: TileModel) -> np.ndarray:
    """Return the exponential (n_states,) of the mean divergence of the cells' posteriors from a random placement."""
    rows = slice(None, None, math.ceil(len(query) / MAX_PRECISION_CELLS))
    probabilities = np.asarray(model.build_posterior_function(query)(rows).tile_probabilities)
    sampler = getattr(model, "sampler", None)  # a pair-distance model of an earlier version has none
    tile_sizes = sampler.cell_counts.sum(axis=1) + 1 if sampler else np.ones(probabilities.shape[1])
    divergences = rel_entr(probabilities, (tile_sizes / tile_sizes.sum()).astype(np.float32)).sum(axis=1)
    memberships = query.aligned_cells.clustering.compute_memberships(rows) + np.float32(1e-9)
    return np.exp(divergences @ memberships / memberships.sum(axis=0)).astype(np.float32)


def _describe_cells(level_fractions: np.ndarray, precision: float | None) -> list[str]:
    sentences = []
    if precision is not None:
        sentences.append(f"A typical cell is located {precision:.1f} times as precisely as by a random placement.")
    elif level_fractions[GOOD] <= 0.5:
        sentences.append("The method gives no posterior, so its precision on this query is unknown.")
    if level_fractions[REJECTED] >= 0.01:
        sentences.append(f"{level_fractions[REJECTED]:.0%} of the cells are unlike the reference.")
    if level_fractions[UNVERIFIED] >= 0.01:
        sentences.append(f"Held-out genes do not confirm the match of {level_fractions[UNVERIFIED]:.0%} of the cells.")
    return sentences
