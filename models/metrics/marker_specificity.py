"""Marker-based metrics of misassigned transcripts: markers of different cell types should not occur in one cell."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.stats.sampling import compute_group_size_limit

MAX_MARKERS_PER_TYPE = 6
MAX_MARKERS = 600  # in all types, because the tables have a row for every pair
N_EM_ITERATIONS = 30
MAX_MIXTURE_CELLS = 10_000  # cells on which the Poisson mixture is fitted
GENE_BLOCK_SIZE = 16  # the EM of this many genes stays in the CPU's cache
MAX_LOG_ODDS = 40.0  # prevents overflow and subnormal numbers
MIN_DETECTED_FRACTION = 0.15  # fraction of the cells of a marker's type that must express it
MIN_FOLD_ENRICHMENT = 4.0  # ratio of a marker's mean to the upper quartile of the other cell types
# Thresholds on the overlap of two genes; see `MarkerSet.from_genes_by_type`.
MAX_EXCLUSIVE_OVERLAP, MIN_COEXPRESSED_OVERLAP = 0.3, 0.6


def call_positive_cells(values: np.ndarray) -> np.ndarray:
    """Classify cells as positive for each gene, by fitting a two-component Poisson mixture per gene with EM.

    `values` has shape (n_cells, n_genes) and is normalized by library size. The result is a mask of that shape.
    """
    is_positive = np.empty(values.shape, bool)

    def call_block(start: int) -> None:
        columns = slice(start, start + GENE_BLOCK_SIZE)
        is_positive[:, columns] = _call_positive_block(np.ascontiguousarray(values[:, columns].T)).T

    parallel_map(call_block, range(0, values.shape[1], GENE_BLOCK_SIZE))
    return is_positive


def _call_positive_block(values: np.ndarray) -> np.ndarray:
    """Implement `call_positive_cells` for transposed `values`, of shape (n_genes, n_cells)."""
    sample = np.ascontiguousarray(values[:, :: -(-values.shape[1] // MAX_MIXTURE_CELLS)], np.float32)
    mean, responsibilities = sample.mean(axis=1, keepdims=True), np.empty_like(sample)
    low_rate, high_rate = 0.1 * mean + 1e-6, np.quantile(sample, 0.99, axis=1, keepdims=True) + 1
    high_weight = np.full(mean.shape, 0.1)
    for _ in range(N_EM_ITERATIONS):
        np.multiply(sample, np.log(low_rate / high_rate).astype(np.float32), out=responsibilities)
        responsibilities -= (np.log(high_weight / (1 - high_weight)) - high_rate + low_rate).astype(np.float32)
        np.exp(responsibilities.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS, out=responsibilities), out=responsibilities)
        responsibilities += 1
        np.divide(1, responsibilities, out=responsibilities)
        high_weight = responsibilities.mean(axis=1, keepdims=True).astype(float).clip(1e-6, 1 - 1e-6)
        high_contribution = np.vecdot(responsibilities, sample)[:, None] / sample.shape[1]
        low_rate = np.maximum((mean - high_contribution) / (1 - high_weight), 1e-6)
        high_rate = np.maximum(high_contribution / high_weight, 2 * low_rate)
    prior_log_odds = np.log(high_weight / (1 - high_weight))
    return values > np.maximum((high_rate - low_rate - prior_log_odds) / np.log(high_rate / low_rate), 0)


def compute_double_positive_rates(is_positive: np.ndarray) -> np.ndarray:
    """Return the (n_genes, n_genes) Jaccard indices of (n_cells, n_genes) calls, or NaN where no cell is positive."""
    indicators = is_positive.astype(np.float32)
    intersections = indicators.T @ indicators
    unions = np.diag(intersections)[:, None] + np.diag(intersections) - intersections
    return intersections / np.where(unions > 0, unions, np.nan)


def compute_cosine_similarity(matrix: np.ndarray) -> np.ndarray:
    """Return the cosine similarities between the columns of `matrix`, with NaN for an all-zero column."""
    norms = np.linalg.norm(matrix, axis=0)
    unit_columns = matrix / np.where(norms > 0, norms, np.nan)
    return unit_columns.T @ unit_columns


@dataclass(frozen=True, eq=False)
class MarkerSet:
    """Marker genes of several cell types, and the pairs of them that should or should not be co-expressed.

    Attributes
    ----------
    type_names
        The cell types that have markers.
    gene_indices, type_codes
        The gene index and cell type of each marker. Shape (n_markers,).
    is_exclusive, is_coexpressed
        The upper-triangular masks of the mutually exclusive and the co-expressed pairs. Shape (n_markers, n_markers).
    """

    type_names: tuple[str, ...]
    gene_indices: np.ndarray
    type_codes: np.ndarray
    is_exclusive: np.ndarray
    is_coexpressed: np.ndarray

    @classmethod
    def from_genes_by_type(
        cls, genes_by_type: dict[str, np.ndarray], mean_expression: np.ndarray | None = None
    ) -> MarkerSet:
        """Build the set from the gene indices of each cell type.

        By default, markers of one type are co-expressed and markers of different types are exclusive. With the
        (n_types, n_genes) `mean_expression`, pairs are classified by their overlap instead: the highest fraction of
        both genes' maximum expression that any one cell type reaches.
        """
        genes_by_type = {name: genes for name, genes in genes_by_type.items() if len(genes)}
        gene_indices = np.concatenate([np.empty(0, int), *genes_by_type.values()])
        type_codes = np.repeat(np.arange(len(genes_by_type)), [len(genes) for genes in genes_by_type.values()])
        is_exclusive, is_coexpressed = type_codes[:, None] != type_codes, type_codes[:, None] == type_codes
        if mean_expression is not None:
            relative_expression = mean_expression[:, gene_indices] / mean_expression[:, gene_indices].max(axis=0)
            overlap = reduce(np.maximum, (np.minimum.outer(row, row) for row in relative_expression))
            is_exclusive, is_coexpressed = overlap < MAX_EXCLUSIVE_OVERLAP, overlap > MIN_COEXPRESSED_OVERLAP
        return cls(tuple(genes_by_type), gene_indices, type_codes, np.triu(is_exclusive, 1), np.triu(is_coexpressed, 1))


def select_specific_markers(
    positive_fractions: np.ndarray, min_on_target: float, max_off_target: float
) -> list[np.ndarray]:
    """Select the marker gene indices of each cell type in dissociated data.

    A marker's value in the (n_types, n_genes) `positive_fractions` is above `min_on_target` for one type and below
    `max_off_target` for every other.
    """
    second_highest, highest = np.sort(positive_fractions, axis=0)[-2:]
    scores = highest * ((highest > min_on_target) & (second_highest < max_off_target))
    return _select_top_genes(positive_fractions.argmax(axis=0), scores, len(positive_fractions))


def select_enriched_markers(mean_expression: np.ndarray, detected_fractions: np.ndarray) -> list[np.ndarray]:
    """Select the marker gene indices of each cell type by fold enrichment. Both arguments are (n_types, n_genes).

    This suits spatial data, where misassigned transcripts leave no gene specific to one type.
    """
    sorted_means, top_types = np.sort(mean_expression, axis=0), mean_expression.argmax(axis=0)
    enrichment = sorted_means[-1] / (np.quantile(sorted_means[:-1], 0.75, axis=0) + 0.02)
    is_detected = detected_fractions[top_types, np.arange(len(top_types))] > MIN_DETECTED_FRACTION
    scores = enrichment * ((enrichment > MIN_FOLD_ENRICHMENT) & is_detected)
    return _select_top_genes(top_types, scores, len(mean_expression))


def _select_top_genes(gene_types: np.ndarray, scores: np.ndarray, n_types: int) -> list[np.ndarray]:
    """Return, for each type, the indices of its highest-scoring genes. Genes that score zero are excluded."""
    ranked_gene_indices = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]
    ranked_types = gene_types[ranked_gene_indices]
    marker_counts = np.minimum(np.bincount(ranked_types, minlength=n_types), MAX_MARKERS_PER_TYPE)
    max_count = int(np.clip(compute_group_size_limit(marker_counts, MAX_MARKERS), 1, MAX_MARKERS_PER_TYPE))
    return [ranked_gene_indices[ranked_types == code][:max_count] for code in range(n_types)]
