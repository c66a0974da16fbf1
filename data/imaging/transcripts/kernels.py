"""Loops over the records of a transcript store, compiled with numba.

A *run* is a range of records in one tile. It is a row of five integers: the first record, the record after the last,
the lattice x and y of the tile's corner, and the index of the run's gene in the query.
"""

from typing import Any

import numba
import numpy as np

from nichelens.data.imaging.transcripts.layout import TILE_LEVEL

POSITION_MASK = 2**TILE_LEVEL - 1
MAX_HISTOGRAM_SIZE = 1024  # bins in a tile


@numba.njit(inline="always")
def _find_first(values: np.ndarray, start: int, stop: int, value: int) -> int:
    """Return the index of the first of the sorted `values[start:stop]` that is not less than `value`."""
    count = stop - start
    while count > 1:
        half = count >> 1
        start += half * (values[np.uint64(start + half - 1)] < value)
        count -= half
    return start + (count > 0 and values[np.uint64(start)] < value)


@numba.njit(cache=True, nogil=True)
def find_runs(
    tiles: np.ndarray,
    ranges: np.ndarray,
    codes: np.ndarray,
    box: tuple[int, int, int, int],
    range_indices: np.ndarray,
    query_codes: np.ndarray,
) -> np.ndarray:
    """Return the non-empty runs in the tiles that intersect the inclusive lattice `box`, in the order of the query.

    Entry i of the query selects the records with `query_codes[i]` (any, if it is -1) in `ranges[:, range_indices[i]]`.
    """
    x0, y0, x1, y1 = box[0] >> TILE_LEVEL, box[1] >> TILE_LEVEL, box[2] >> TILE_LEVEL, box[3] >> TILE_LEVEL
    selected_tiles, tile_count = np.empty(len(tiles), np.int64), 0
    for tile in range(len(tiles)):
        if y0 <= tiles[tile, 1] <= y1 and x0 <= tiles[tile, 0] <= x1:
            selected_tiles[tile_count] = tile
            tile_count += 1
    runs, run_count = np.empty((tile_count * len(query_codes), 5), np.int64), 0
    for entry in range(len(query_codes)):
        code, range_index = query_codes[entry], range_indices[entry]
        for tile in selected_tiles[:tile_count]:
            start, stop = ranges[tile, range_index, 0], ranges[tile, range_index, 1]
            if code >= 0:
                start = _find_first(codes, start, stop, code)
                stop = _find_first(codes, start, stop, code + 1)
            if start < stop:
                run = runs[run_count]
                run[0], run[1], run[4] = start, stop, entry
                run[2], run[3] = np.int64(tiles[tile, 0]) << TILE_LEVEL, np.int64(tiles[tile, 1]) << TILE_LEVEL
                run_count += 1
    return runs[:run_count]


@numba.njit(cache=True, nogil=True)
def select_records(runs: np.ndarray, positions: np.ndarray, box: tuple[int, int, int, int]) -> np.ndarray:
    """Return the index and the lattice x and y of each record of `runs` in the inclusive `box`. Shape (3, n)."""
    capacity = 1
    for run in runs:
        capacity += run[1] - run[0]
    selected, count = np.empty((3, capacity), np.int64), 0
    for run in runs:
        tile_x, tile_y = run[2], run[3]
        for record in range(np.uint64(run[0]), np.uint64(run[1])):
            x, y = tile_x + (positions[record] & POSITION_MASK), tile_y + (positions[record] >> TILE_LEVEL)
            index = np.uint64(count)
            selected[0, index], selected[1, index], selected[2, index] = record, x, y
            count += (box[0] <= x) & (x <= box[2]) & (box[1] <= y) & (y <= box[3])
    return selected[:, :count]


@numba.njit(cache=True, nogil=True)
def concatenate_runs(runs: np.ndarray, values: np.ndarray, first_record: int) -> np.ndarray:
    """Return the `values` of the records of `runs`. `values[0]` belongs to `first_record`."""
    count = 0
    for run in runs:
        count += run[1] - run[0]
    result, count = np.empty(count, values.dtype), 0
    for run in runs:
        source, target = values[run[0] - first_record : run[1] - first_record], result[count:]
        for index in range(len(source)):
            target[index] = source[index]
        count += len(source)
    return result


@numba.njit(inline="always")
def _add_to_bin(sums: np.ndarray, x: Any, y: Any, weight: Any, second: Any, third: Any, fourth: Any) -> None:
    column, row = np.uint64(x), np.uint64(y)  # a negative index becomes too large
    if column < np.uint64(len(sums)) and row < np.uint64(len(sums)):
        sums[row, column, 0] += weight
        sums[row, column, 1] += weight * second
        sums[row, column, 2] += weight * third
        sums[row, column, 3] += weight * fourth


@numba.njit(cache=True, nogil=True)
def accumulate_bins(
    sums: np.ndarray,
    level: int,
    corner: tuple[int, int],
    runs: np.ndarray,
    positions: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
    run_vectors: np.ndarray,
) -> None:
    """Add the records of `runs` to the (size, size, 4) `sums` of the bins of `level` from lattice point `corner`.

    `weights` and `values` have one entry for each record of `runs`, or are empty. A record adds its weight (or 1) times
    a vector: (1, 1, value, 0), or (1, 0, 0, 0) for NaN, or without `values` 1 and its gene's row of `run_vectors`.
    """
    offset, shift = 0, min(level, TILE_LEVEL)
    side_bits = TILE_LEVEL - shift  # a tile has 2 ** side_bits bins along a side
    bin_count = 1 << 2 * side_bits
    is_countable = not len(weights) and not len(values) and bin_count <= MAX_HISTOGRAM_SIZE
    histogram = np.zeros(MAX_HISTOGRAM_SIZE, np.uint32)
    for run in runs:
        run_positions, tile_x, tile_y = positions[run[0] : run[1]], run[2] - corner[0], run[3] - corner[1]
        run_weights, run_values = weights[offset:], values[offset:]
        second, third, fourth = run_vectors[run[4], 0], run_vectors[run[4], 1], run_vectors[run[4], 2]
        offset += len(run_positions)
        if is_countable and len(run_positions) > 2 * bin_count:  # one addition for each record instead of four
            for index in range(len(run_positions)):
                x, y = np.int64(run_positions[index] & POSITION_MASK), np.int64(run_positions[index] >> TILE_LEVEL)
                histogram[np.uint64(y >> shift << side_bits | x >> shift)] += 1
            for index in range(bin_count):
                x, y = tile_x + (index << shift & POSITION_MASK), tile_y + (index >> side_bits << shift)
                _add_to_bin(sums, x >> level, y >> level, np.float64(histogram[index]), second, third, fourth)
                histogram[index] = 0
            continue
        for index in range(len(run_positions)):
            x, y = np.int64(run_positions[index] & POSITION_MASK), np.int64(run_positions[index] >> TILE_LEVEL)
            weight = np.float64(run_weights[index]) if len(weights) else 1.0
            if len(values):
                value = np.float64(run_values[index])
                second, third = np.float64(value == value), value if value > 0 else 0.0
            _add_to_bin(sums, tile_x + x >> level, tile_y + y >> level, weight, second, third, fourth)
