"""Selection of the highest values of a long array."""

import numpy as np

SAMPLE_STRIDE = 32


def find_highest(values: np.ndarray, count: int, lower_bound: float = -np.inf) -> np.ndarray:
    """Return the unordered indices of the `count` highest `values` above `lower_bound`, or of all if they are fewer.

    A strided sample predicts a threshold, so that only about twice `count` values are partitioned.
    """
    sample, rank = values[::SAMPLE_STRIDE], 2 * count // SAMPLE_STRIDE + 1
    sample = sample[sample > lower_bound]
    threshold = np.partition(sample, -rank)[-rank] if rank <= len(sample) else lower_bound
    if len(indices := np.flatnonzero(values > threshold)) < count and threshold > lower_bound:
        indices = np.flatnonzero(values > lower_bound)
    return indices if len(indices) <= count else indices[np.argpartition(-values[indices], count)[:count]]
