"""Select the smallest values in each row of a matrix in host memory, compiled with numba."""

import numba
import numpy as np

from nichelens.models.remap.model.tile_kernels import EXPONENT_BIAS, MANTISSA_BITS, to_ordered_key

SUBSETS_PER_RESULT, MAX_SUBSET_SIZE = 4, 31  # a subset has one bit per key in an int32
LANE_COUNT = 32  # loops over a multiple of this length have no scalar remainder
MAX_KEY = np.int32(2**31 - 1)


def find_smallest(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns (n_rows, k) and the values of the smallest float32 `values` of each row, in ascending order.

    It is many times faster than `np.argpartition` on long rows.
    """
    columns = np.empty((len(values), k), np.int32)
    bits = np.ascontiguousarray(values).view(np.int32)
    _select_in_rows(bits, columns, create_selection_buffers(values.shape[1]))
    return columns, np.take_along_axis(values, columns, axis=1)


def create_selection_buffers(n_keys: int) -> np.ndarray:
    """Return the scratch memory of `select_smallest_keys` for up to `n_keys` keys. Row 0 is left to the caller."""
    return np.empty((5, n_keys + LANE_COUNT), np.int32)


@numba.njit(cache=True, nogil=True)
def _select_in_rows(bits: np.ndarray, columns: np.ndarray, buffers: np.ndarray) -> None:
    keys = buffers[0, : bits.shape[1]]
    for row in range(len(bits)):
        for column in range(len(keys)):
            keys[column] = to_ordered_key(bits[row, column])
        select_smallest_keys(keys, columns[row], buffers)


@numba.njit(cache=True, nogil=True)
def select_smallest_keys(keys: np.ndarray, indices: np.ndarray, buffers: np.ndarray) -> None:
    """Fill `indices` with those of the smallest int32 `keys`, in ascending order. There must be enough `keys`."""
    k, minima, subsets, selected_keys, selected_indices = len(indices), buffers[1], buffers[2], buffers[3], buffers[4]
    # The k-th smallest of the minima of disjoint subsets bounds the k-th smallest key, and few more are below it.
    n_subsets = max(SUBSETS_PER_RESULT * k, len(keys) // MAX_SUBSET_SIZE + 1)
    n_subsets = min(-(-n_subsets // LANE_COUNT) * LANE_COUNT, len(keys))
    for subset in range(n_subsets):
        minima[subset] = MAX_KEY
    for start in range(0, len(keys), n_subsets):
        chunk = keys[start : start + n_subsets]
        for subset in range(len(chunk)):
            minima[subset] = min(minima[subset], chunk[subset])
    bound = _find_bound(minima[:n_subsets], k)
    masks = minima  # bit i of a subset's mask tells whether its i-th key is below the bound
    for subset in range(n_subsets):
        masks[subset] = 0
    for start in range(0, len(keys), n_subsets):
        chunk, bit = keys[start : start + n_subsets], np.int32(1 << start // n_subsets)
        for subset in range(len(chunk)):
            masks[subset] |= bit if chunk[subset] < bound else 0
    n_subsets_below = n_selected = 0
    for subset in range(n_subsets):
        subsets[np.uint64(n_subsets_below)] = subset
        n_subsets_below += masks[subset] != 0
    for subset in subsets[:n_subsets_below]:
        mask = masks[subset]
        while mask:
            lowest_bit = (np.float32(mask & -mask).view(np.int32) >> MANTISSA_BITS) - EXPONENT_BIAS
            index, mask = lowest_bit * n_subsets + subset, mask & mask - 1
            selected_indices[n_selected], selected_keys[n_selected] = index, keys[index]
            n_selected += 1
    _sort_by_rank(selected_keys, selected_indices, n_selected, minima, indices)
    for index in range(len(keys)):  # keys that equal the bound may be numerous, so only the missing ones are taken
        if n_selected >= k:
            break
        if keys[index] == bound:
            indices[n_selected] = index
            n_selected += 1


@numba.njit(inline="always")
def _count_below(keys: np.ndarray, bound: np.int32) -> np.int32:
    count = np.int32(0)
    for index in range(len(keys)):
        count = np.int32(count + (keys[index] < bound))
    return count


@numba.njit
def _find_bound(keys: np.ndarray, k: int) -> np.int32:
    """Return a bound that at least `k` of `keys` do not exceed, and that few more are below, by bisection."""
    lower = upper = keys[0]
    for index in range(len(keys)):
        lower, upper = min(lower, keys[index]), max(upper, keys[index])
    while lower < upper:
        middle = np.int32((np.int64(lower) + upper + 1) >> 1)
        count = _count_below(keys, middle)
        if k <= count <= k + k // 16:
            return middle
        lower, upper = (middle, upper) if count < k else (lower, np.int32(middle - 1))
    return upper


@numba.njit
def _sort_by_rank(keys: np.ndarray, values: np.ndarray, count: int, ranks: np.ndarray, output: np.ndarray) -> None:
    """Write the `values` of the smallest of the first `count` of `keys` to `output`, in ascending order.

    Counting the smaller keys takes quadratic time, but it is vectorized and has no unpredictable branch. `ranks` is
    scratch memory.
    """
    padded_count = -(-count // LANE_COUNT) * LANE_COUNT
    for index in range(padded_count):
        ranks[index], keys[index] = 0, keys[index] if index < count else MAX_KEY
    for start in range(0, count, 4):
        key_0, key_1, key_2, key_3 = keys[start], keys[start + 1], keys[start + 2], keys[start + 3]
        for index in range(padded_count):
            key = keys[index]
            ranks[index] += (key_0 < key) + (key_1 < key) + (key_2 < key) + (key_3 < key)
    for index in range(len(output)):
        output[index] = -1
    for index in range(count):
        rank = np.uint64(ranks[index])
        while rank < len(output) and output[rank] >= 0:  # an equal key has this rank
            rank += np.uint64(1)
        if rank < len(output):
            output[rank] = values[index]
