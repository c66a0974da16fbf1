"""The linear assignment problem, by shortest augmenting paths on integer costs, compiled with numba.

The algorithm is that of `scipy.optimize.linear_sum_assignment`. With 32-bit integers and no branches, its inner loop is
vectorized, which makes it several times faster on a few hundred rows.
"""

import numba
import numpy as np

from nichelens.models.remap.model.tile_kernels import find_row_maximum

COST_RESOLUTION, MAX_COST = 1 / 1024, 250.0  # costs are rounded and clipped, so that a search key fits into 31 bits
COLUMN_BITS = 9
MAX_SIZE = 1 << COLUMN_BITS
_INFINITY = np.int32(1 << 20)  # exceeds every distance, which is at most three times the largest integer cost


def solve_assignment(scores: np.ndarray) -> np.ndarray:
    """Return each row's column in the permutation with the highest sum of the square `scores`, of up to `MAX_SIZE`."""
    costs = np.empty(scores.shape, np.int32)
    _convert_to_costs(np.ascontiguousarray(scores, np.float32), np.empty((2, len(scores)), np.float32), costs)
    return _find_shortest_paths(costs)


@numba.njit(cache=True, nogil=True)
def _convert_to_costs(scores: np.ndarray, offsets: np.ndarray, costs: np.ndarray) -> None:
    """Write the negated `scores` to `costs`, less the minima of rows and then of columns. `offsets` is scratch."""
    size, score_bits, row_maxima, column_minima = len(scores), scores.view(np.int32), offsets[0], offsets[1]
    for column in range(size):
        column_minima[column] = np.inf
    for row in range(size):
        row_maximum = row_maxima[row] = find_row_maximum(score_bits, row)
        for column in range(size):
            cost, minimum = row_maximum - scores[row, column], column_minima[column]
            column_minima[column] = cost if cost < minimum else minimum
    max_cost = np.float32(MAX_COST)
    for row in range(size):
        row_maximum = row_maxima[row]
        for column in range(size):
            cost = row_maximum - scores[row, column] - column_minima[column]
            costs[row, column] = np.int32((cost if cost < max_cost else max_cost) * np.float32(1 / COST_RESOLUTION))


@numba.njit(cache=True, nogil=True)
def _find_shortest_paths(costs: np.ndarray) -> np.ndarray:
    size = len(costs)
    row_by_column, column_by_row = np.full(size, -1, np.int32), np.full(size, -1, np.int32)
    prices, distances, previous_rows = np.zeros(size, np.int32), np.empty(size, np.int32), np.empty(size, np.int32)
    # The low bits of a search key: the column, and one bit that prefers a free column among equal distances.
    suffixes, visited_masks = np.arange(size).astype(np.int32), np.empty(size, np.int32)
    for free_row in range(size):
        distances[:], visited_masks[:] = _INFINITY, 0
        row, offset = np.int32(free_row), np.int32(0)
        while True:
            row_costs, best_key = costs[row], np.int32(2**31 - 1)
            for column in range(size):
                distance = np.int32(row_costs[column] - prices[column] + offset)
                previous_rows[column] = row if distance < distances[column] else previous_rows[column]
                distance = distances[column] = min(distance, distances[column])
                key = np.int32(distance << COLUMN_BITS + 1 | suffixes[column] | visited_masks[column])
                best_key = min(best_key, key)
            nearest = best_key & MAX_SIZE - 1
            visited_masks[nearest], row = 2**31 - 1, row_by_column[nearest]
            if row < 0:
                break
            offset = np.int32(distances[nearest] - costs[row, nearest] + prices[nearest])
        path_length = distances[nearest]
        for column in range(size):
            prices[column] += min(distances[column] - path_length, 0)
        suffixes[nearest] |= MAX_SIZE
        while nearest >= 0:
            row = row_by_column[nearest] = previous_rows[nearest]
            nearest, column_by_row[row] = column_by_row[row], nearest
    return column_by_row
