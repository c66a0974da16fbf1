"""The size of the networks and the length of their training, as functions of the reference's size."""

from dataclasses import dataclass, replace

import numpy as np

BATCH_SIZE = 256
MAX_EPOCHS, MIN_STEPS = 10, 200
ENSEMBLE_SIZE = 3
MAX_ENSEMBLE_CELLS = 40_000  # a larger reference gets one network, with twice the steps of an ensemble's member
MAX_DROPOUT_CELLS = 100_000  # a larger reference is seen at most three times, so its network hardly overfits
MAX_STEPS = 1200  # for such a reference, with minibatches of twice `BATCH_SIZE`
MAX_TRAINING_CELLS = 310_000  # `MAX_STEPS` minibatches are two epochs of these


def compute_step_count(
    n_cells: int, step_multiplier: float, max_epochs: int = MAX_EPOCHS, min_steps: int = MIN_STEPS
) -> int:
    """Return the number of optimizer steps with minibatches of `BATCH_SIZE`, multiplied by `step_multiplier`.

    Up to 5,000 cells are trained for `max_epochs` epochs, and more cells for fewer epochs.
    """
    n_examples = max_epochs * n_cells * min(1, 5000 / n_cells) ** 0.4
    return max(1, round(step_multiplier * max(min_steps, n_examples / BATCH_SIZE)))


def count_training_cells(n_cells: int, step_multiplier: float) -> int:
    """Return how many of a reference's `n_cells` the network is trained on. More steps can use more cells."""
    return min(n_cells, round(MAX_TRAINING_CELLS * max(step_multiplier, 1)))


def sample_training_rows(n_cells: int, step_multiplier: float, rng: np.random.Generator) -> np.ndarray:
    """Return the sorted rows of the cells that `count_training_cells` counts."""
    n_rows = count_training_cells(n_cells, step_multiplier)
    return np.arange(n_cells) if n_rows == n_cells else np.sort(rng.choice(n_cells, n_rows, replace=False))


@dataclass(frozen=True)
class TrainingSchedule:
    """The number of networks, the number and size of their minibatches, their layers and their regularization."""

    n_networks: int
    n_steps: int
    batch_size: int = BATCH_SIZE
    hidden_sizes: tuple[int, ...] = (256, 256)
    dropout: float = 0.1
    input_dropout: float = 0.1
    weight_decay: float = 0.3

    @classmethod
    def for_reference(cls, n_cells: int) -> TrainingSchedule:
        if n_cells <= MAX_ENSEMBLE_CELLS:
            return cls(ENSEMBLE_SIZE, compute_step_count(n_cells, 1))
        if n_cells <= MAX_DROPOUT_CELLS:
            return cls(1, compute_step_count(n_cells, 2))
        # With little regularization, half of the examples and a narrow last layer reach the same held-out likelihood.
        n_steps = min(compute_step_count(n_cells, 0.5), MAX_STEPS)
        return cls(1, n_steps, 2 * BATCH_SIZE, (256, 96), dropout=0, input_dropout=0.05, weight_decay=0.1)

    def scale_steps(self, factor: float) -> TrainingSchedule:
        return replace(self, n_steps=max(1, round(factor * self.n_steps)))
