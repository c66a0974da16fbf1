"""Compare the rare populations of a query with a reference, on the marker genes that distinguish them.

A rare population can differ from a common type in a dozen genes. Similarity over all genes hardly reflects that, so
these comparisons use the population's markers only.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.alignment.aligned_cells import AlignedCells
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.alignment.states import MAX_POPULATION_CELLS, StateClustering
from nichelens.models.stats.sampling import subsample_indices

MIN_MARKER_T = 4.0  # the t statistic of a marker's excess
MARKERS_PER_GROUP = 12
MAX_BACKGROUND_SHARE = 0.1  # a state in which a population has a larger share is not part of its background
# A match must lie nearer to the population than to the common states that resemble it.
MIN_MATCHED_FRACTION = 0.5
# The reference contains a population if, at either fraction of its excess, the reference's cells that reach it
# outnumber those expected for independent markers by this factor and this count.
CELL_FRACTIONS, MIN_ENRICHMENT, MIN_EXTRA_CELLS = np.array([0.5, 0.75]), 2, 10


@dataclass(frozen=True, eq=False)
class PopulationMatch:
    """The best match of each rare population among some candidates. Both attributes have the shape (n_populations,).

    Attributes
    ----------
    candidate_indices
        The matching candidate, or -1 if there is none.
    is_distinct
        Whether the shared genes distinguish the population from the common states. Only then can it have a match.
    """

    candidate_indices: np.ndarray
    is_distinct: np.ndarray


def match_populations(query: AlignedCells, candidate_features: np.ndarray) -> PopulationMatch:
    """Match each rare population of `query` to a row of `candidate_features` (n_candidates, n_genes)."""
    clustering, cells = query.clustering, query.cells
    candidate_indices, is_distinct = np.full(clustering.n_populations, -1), np.zeros(clustering.n_populations, bool)
    for index, rows in enumerate(cells.list_population_rows()):
        features = query.state_features[clustering.n_common_states + index]
        excess, background = compute_marker_excess(query, rows, features)
        is_distinct[index] = np.linalg.norm(excess) > query.alignment.padding
        if is_distinct[index]:
            fractions = _compute_excess_fractions(candidate_features, background, excess)
            distances = np.linalg.norm(candidate_features - features, axis=1)
            if (is_match := fractions >= MIN_MATCHED_FRACTION).any():
                candidate_indices[index] = np.where(is_match, distances, np.inf).argmin()
    return PopulationMatch(candidate_indices, is_distinct)


def compute_marker_excess(cells: AlignedCells, rows: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compare the group `rows`, whose mean has these `features`, with the common states that are nearest to it.

    Returns the excess of `features` over those states, which is zero unless it is significant, and the features of
    those states. Both have the shape (n_genes,).
    """
    sample = subsample_indices(rows, MAX_POPULATION_CELLS, 0)
    background_rates = _compute_background_rates(cells.clustering, sample, len(rows))
    rates = cells.cells.expression.read_rows(sample) / cells.cells.library_sizes[sample, None]
    background = cells.translation.translate_rates(background_rates)
    is_marker = _compute_t_statistics(rates, background_rates) > MIN_MARKER_T
    return np.maximum(features - background, 0) * is_marker, background


def flag_unmatched_populations(
    query: AlignedCells, is_novel: np.ndarray, match: PopulationMatch, reference: ObservedCells | None = None
) -> np.ndarray:
    """Set the mask `is_novel` (n_cells,) in place for each distinct population, by whether it lacks a match.

    A population is not flagged if `reference` has cells with its markers, which may be too few to form a state.
    """
    population_rows, is_absent = query.cells.list_population_rows(), match.is_distinct & (match.candidate_indices < 0)
    if reference is not None and is_absent.any():
        is_absent[is_absent] = ~_search_reference_cells(query, np.flatnonzero(is_absent), reference)
    for index in np.flatnonzero(match.is_distinct):
        is_novel[population_rows[index]] = is_absent[index]
    return is_novel


def find_marker_columns(
    expression: ExpressionMatrix, groups: Iterable[np.ndarray], is_eligible: np.ndarray, sample: np.ndarray
) -> list[np.ndarray]:
    """Return the top markers of each group among the columns in the mask `is_eligible`, best first.

    `groups` has the rows of each group in `expression`, and `sample` the values of random cells.
    """
    background = _transform_counts(sample)
    means, stds = background.mean(axis=0), background.std(axis=0)
    markers = []
    for rows in groups:
        values = _transform_counts(expression.read_rows(subsample_indices(rows, MAX_POPULATION_CELLS, 0)))
        columns = np.flatnonzero(is_eligible & (_compute_t_statistics(values, means) > MIN_MARKER_T))
        effect_sizes = ((values.mean(axis=0) - means) / (stds + stds.mean()))[columns]
        markers.append(columns[np.argsort(-effect_sizes)[:MARKERS_PER_GROUP]])
    return markers


def _search_reference_cells(
    query: AlignedCells, population_indices: np.ndarray, reference: ObservedCells
) -> np.ndarray:
    """Return whether cells of `reference` co-express the markers of each of these populations of `query`."""
    population_rows, features = query.cells.list_population_rows(), query.state_features
    profiles = [
        compute_marker_excess(query, population_rows[index], features[query.clustering.n_common_states + index])
        for index in population_indices
    ]
    columns = np.flatnonzero(np.any([excess for excess, _ in profiles], axis=0))
    translation, rng = query.alignment.reference_translation, np.random.default_rng(0)
    translation = replace(translation, slopes=translation.slopes[columns], offsets=translation.offsets[columns])
    expression = reference.expression.select_genes(columns)
    n_blocks = len(expression.list_block_rows())
    marker_profiles = [
        (np.flatnonzero(excess[columns]), background[excess > 0], excess[excess > 0]) for excess, background in profiles
    ]

    def count_cells(start: int, rng: np.random.Generator) -> np.ndarray:
        """Return the counts (2, n_populations, n_fractions) of a block, as observed and with independent genes."""
        rows = slice(start, None, n_blocks)  # interleaved, as cells may be sorted
        features = translation.translate_rates(expression.read_rows(rows) / reference.library_sizes[rows, None])
        by_gene = features[rng.permutation(len(features))].T.copy()
        # The cells are in random order, so a random rotation of each gene shuffles it relative to the others.
        windows = sliding_window_view(np.hstack([by_gene, by_gene]), len(features), axis=1)
        shuffled = windows[np.arange(len(columns)), rng.integers(len(features), size=len(columns))]
        fractions = [
            [
                _compute_excess_fractions(block[markers].T, background, excess)
                for markers, background, excess in marker_profiles
            ]
            for block in (by_gene, shuffled)
        ]
        return (np.array(fractions)[:, :, None] >= CELL_FRACTIONS[:, None]).sum(axis=3)

    counts = np.sum(parallel_map(count_cells, range(n_blocks), rng.spawn(n_blocks)), axis=0)
    return (counts[0] >= MIN_ENRICHMENT * counts[1] + MIN_EXTRA_CELLS).any(axis=1)


def _compute_excess_fractions(features: np.ndarray, background: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Return the fraction of a population's `excess` over its `background` that each row of `features` has."""
    # Clipping keeps one highly expressed marker from compensating for the absence of the others.
    return np.clip(features - background, 0, excess) @ excess / (excess @ excess)


def _compute_background_rates(clustering: StateClustering, rows: np.ndarray, group_size: int) -> np.ndarray:
    """Return the mean rates (n_genes,) of the common states that are nearest to `rows`, which sample a group."""
    memberships = np.asarray(clustering.compute_common_memberships(rows), np.float64)
    shares = clustering.compute_group_shares(rows, group_size)
    memberships *= shares <= max(MAX_BACKGROUND_SHARE, shares.min())
    weights = (memberships / memberships.sum(axis=1, keepdims=True)).mean(axis=0)
    return weights @ clustering.states.rates[: clustering.n_common_states]


def _transform_counts(counts: np.ndarray) -> np.ndarray:
    return np.sqrt(counts / (counts.sum(axis=1, keepdims=True) + np.float32(1e-9)))


def _compute_t_statistics(values: np.ndarray, null_means: np.ndarray) -> np.ndarray:
    return (values.mean(axis=0) - null_means) * np.sqrt(len(values) - 1) / (values.std(axis=0) + 1e-9)
