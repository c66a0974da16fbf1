"""A sampler of minibatches whose state a checkpoint can store."""

from collections.abc import Iterator
from typing import Any

import numpy as np


class MinibatchSampler(Iterator[np.ndarray]):
    """An endless iterator over minibatches of row indices, reshuffled in every epoch.

    The minibatches of an epoch differ in size by at most one row, and none is larger than `batch_size`.
    """

    def __init__(self, n_rows: int, batch_size: int, rng: np.random.Generator) -> None:
        self.n_rows, self.batch_size, self.rng = n_rows, batch_size, rng
        self.remaining_indices = np.empty(0, int)  # the rows that the current epoch has not yet yielded
        self.n_remaining_batches = 0

    def __next__(self) -> np.ndarray:
        if not self.n_remaining_batches:
            self.remaining_indices = self.rng.permutation(self.n_rows)
            self.n_remaining_batches = -(-self.n_rows // self.batch_size)
        size = -(-len(self.remaining_indices) // self.n_remaining_batches)
        batch, self.remaining_indices = np.split(self.remaining_indices, [size])
        self.n_remaining_batches -= 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {
            "rng": self.rng.bit_generator.state,
            "remaining_indices": self.remaining_indices,
            "n_remaining_batches": self.n_remaining_batches,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        self.remaining_indices, self.n_remaining_batches = state["remaining_indices"], state["n_remaining_batches"]
