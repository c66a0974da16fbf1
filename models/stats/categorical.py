"""Operations on categorical distributions, which are the rows of a matrix."""

import numpy as np

MIN_LOGIT = -40  # relative to the largest logit; arithmetic on subnormal probabilities is very slow


def softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    """Compute the softmax along `axis`. Logits are clipped at `MIN_LOGIT`, so no probability is zero."""
    probabilities = logits - logits.max(axis=axis, keepdims=True)
    np.exp(np.maximum(probabilities, MIN_LOGIT, out=probabilities), out=probabilities)
    probabilities /= probabilities.sum(axis=axis, keepdims=True)
    return probabilities


def sample_categorical(weights: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
    """Sample column indices (n_samples, n_rows) in proportion to the unnormalized `weights` (n_rows, n_columns)."""
    cumulative_weights = np.cumsum(weights, axis=1)
    thresholds = (1 - rng.random((n_samples, len(weights), 1), np.float32)) * cumulative_weights[:, -1:]
    return np.stack([(cumulative_weights >= threshold).argmax(axis=1) for threshold in thresholds])


def find_top_k(values: np.ndarray, k: int) -> np.ndarray:
    """Return the column indices (n_rows, k) of the `k` largest values of each row, in descending order."""
    columns = np.argpartition(values, -k, axis=1)[:, -k:]
    return np.take_along_axis(columns, np.argsort(-np.take_along_axis(values, columns, axis=1), axis=1), axis=1)


def compute_credible_level(probabilities: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return, for each row i, the total probability of the classes that are more probable than `classes[i]`.

    This is the lowest level at which the highest-density credible region includes that class.
    """
    class_probabilities = probabilities[np.arange(len(classes)), classes, None]
    return (probabilities * (probabilities > class_probabilities)).sum(axis=1)
