"""Seeds of rare populations: small groups of outlying cells that resemble each other."""

from functools import partial

import numba
import numpy as np
from scipy import sparse

from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.analysis.embedding.knn import find_nearest_neighbours
from nichelens.models.analysis.embedding.marker_excess import insert_descending
from nichelens.models.stats.blocks import split_into_blocks

SEED_SIZE = 8
OUTLIER_FRACTION, MIN_OUTLIERS = 0.02, 4000
MAX_MARKER_OUTLIERS, MAX_ISOLATED_OUTLIERS = 50_000, 10_000  # comparing outliers takes quadratic time
BLOCK_SIZE = 2000  # outliers that one thread compares with all others at a time
SHARED_Z_OFFSET = 1.5  # subtracted from the z-scores that two outliers share, so that weak ones count less


def find_marker_seeds(excess: sparse.csr_array) -> np.ndarray:
    """Return (n_seeds, SEED_SIZE) rows of `excess` that share high z-scores, those that share most first."""
    outliers = _select_outliers(excess.sum(axis=1), MAX_MARKER_OUTLIERS)
    by_cell = excess[outliers]
    by_cell.data -= SHARED_Z_OFFSET
    by_gene = by_cell.tocsc()
    arrays = by_cell.indptr, by_cell.indices, by_cell.data, by_gene.indptr, by_gene.indices, by_gene.data
    blocks = split_into_blocks(np.arange(len(outliers)), BLOCK_SIZE)
    results = parallel_map(partial(_find_most_similar_rows, *arrays), blocks)
    similarities, neighbours = (np.concatenate(parts) for parts in zip(*results, strict=True))
    order = np.argsort(-similarities[:, -1], kind="stable")[: np.count_nonzero(similarities[:, -1])]
    return outliers[neighbours[order]]


def find_isolated_seeds(points: np.ndarray, squared_state_distances: np.ndarray) -> np.ndarray:
    """Return (n_seeds, SEED_SIZE) neighbouring rows of `points`, those far from all states for their spread first."""
    outliers = _select_outliers(squared_state_distances, MAX_ISOLATED_OUTLIERS)
    seeds = outliers[find_nearest_neighbours(points[outliers], points[outliers], SEED_SIZE)]
    spreads = points[seeds].var(axis=1).sum(axis=1)
    return seeds[np.argsort(spreads / (squared_state_distances[seeds].min(axis=1) + 1e-12), kind="stable")]


def _select_outliers(scores: np.ndarray, max_count: int) -> np.ndarray:
    count = int(np.clip(OUTLIER_FRACTION * len(scores), min(MIN_OUTLIERS, len(scores) // 10), max_count))
    return np.sort(np.argpartition(-scores, count)[:count])


@numba.njit(cache=True, nogil=True)
def _find_most_similar_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    entries: np.ndarray,
    column_indptr: np.ndarray,
    column_indices: np.ndarray,
    column_entries: np.ndarray,
    rows: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the highest sums of elementwise minima of `rows` with any row of a CSR and CSC matrix, and those rows."""
    shape = len(rows), SEED_SIZE
    similarities, neighbours = np.zeros(shape, np.float32), np.zeros(shape, np.int32)
    sums = np.zeros(len(indptr) - 1, np.float32)
    for position, row in enumerate(rows):
        for entry in range(indptr[row], indptr[row + 1]):
            for index in range(column_indptr[indices[entry]], column_indptr[indices[entry] + 1]):
                sums[column_indices[index]] += min(entries[entry], column_entries[index])
        for column in indices[indptr[row] : indptr[row + 1]]:
            for other in column_indices[column_indptr[column] : column_indptr[column + 1]]:
                if sums[other] > similarities[position, SEED_SIZE - 1]:
                    similarity = float(sums[other])
                    insert_descending(similarities[position], neighbours[position], SEED_SIZE - 1, similarity, other)
                sums[other] = 0
    return similarities, neighbours
