"""A spatial index that sorts points by square bins in row-major order, so that a box is one range in each row."""

import math

import numpy as np
from msgspec import Struct, field

POINTS_PER_BIN = 16
MAX_SAMPLE_SIZE = 20_000
OUTLIER_FRACTION = 0.001  # on each side; outliers join the outermost bins, so they do not enlarge all bins


class BinLayout(Struct, frozen=True):
    """The bins of an index. The outermost ones extend to infinity."""

    min_x: float = field(name="min_x")
    min_y: float = field(name="min_y")
    bin_size: float = field(name="bin_size")
    n_columns: int = field(name="columns")
    n_rows: int = field(name="rows")

    def find_columns(self, x: np.ndarray) -> np.ndarray:
        return self._find_axis_bins(x, self.min_x, self.n_columns)

    def find_rows(self, y: np.ndarray) -> np.ndarray:
        return self._find_axis_bins(y, self.min_y, self.n_rows)

    def find_ranges(self, bin_offsets: np.ndarray, box: tuple[float, float, float, float]) -> np.ndarray:
        """Return n x 2 starts and stops in the sorted order that include all points in `box`, and some near it.

        `box` has the minimum x and y, and the maximum x and y. `bin_offsets` is a result of `sort_into_bins`.
        """
        first_column, last_column = self.find_columns(np.array(box[::2], float)).tolist()
        first_row, last_row = self.find_rows(np.array(box[1::2], float)).tolist()
        row_starts = np.arange(first_row, last_row + 1)[:, None] * self.n_columns
        return bin_offsets[row_starts + np.array([first_column, max(first_column, last_column + 1)])]

    def _find_axis_bins(self, coordinates: np.ndarray, minimum: float, n_bins: int) -> np.ndarray:
        bins = np.subtract(coordinates, minimum, dtype=float)
        bins /= self.bin_size
        return np.fmin(np.fmax(bins, 0, out=bins), n_bins - 1, out=bins).astype(np.int32)


def sort_into_bins(x: np.ndarray, y: np.ndarray) -> tuple[BinLayout, np.ndarray, np.ndarray]:
    """Index points with finite coordinates.

    Returns
    -------
    The bins, the start of each bin in the sorted order followed by the number of points, and the int32 indices that
    sort the points.
    """
    layout = _choose_layout(x, y)
    bins = layout.find_rows(y) * np.int32(layout.n_columns) + layout.find_columns(x)
    bin_offsets = np.concatenate([[0], np.cumsum(np.bincount(bins, minlength=layout.n_columns * layout.n_rows))])
    # Sorting a bin and an index as one integer is several times faster than argsort.
    keys = np.left_shift(bins, 32, dtype=np.int64)
    keys |= np.arange(len(keys), dtype=np.int32)
    keys.sort()
    return layout, bin_offsets, keys.astype(np.int32)


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, stop)` for all pairs."""
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)


def _choose_layout(x: np.ndarray, y: np.ndarray) -> BinLayout:
    if not len(x):
        return BinLayout(0.0, 0.0, 1.0, 1, 1)
    step = len(x) // MAX_SAMPLE_SIZE + 1
    sample = np.array([x[::step], y[::step]], float)
    (min_x, min_y), (max_x, max_y) = np.quantile(sample, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION], axis=1).tolist()
    width, height, n_bins = max_x - min_x, max_y - min_y, len(x) / POINTS_PER_BIN
    bin_size = max(math.sqrt(width * height / n_bins), max(width, height) / n_bins) or 1.0
    return BinLayout(min_x, min_y, bin_size, int(width / bin_size) + 1, int(height / bin_size) + 1)
