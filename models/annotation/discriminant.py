"""Linear discriminant analysis (LDA) with a shrunken covariance and a calibrated temperature.

A cell type is a mixture of one or more Gaussian components, and all components share one covariance.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.optimize import minimize_scalar

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.models.stats.categorical import MIN_LOGIT, softmax

TEMPERATURE_BOUNDS = 0.5, 50.0
MAX_CALIBRATION_CELLS = 2000
LABEL_NOISE = 0.05  # the fraction of labels that are taken to be random, so that they do not determine the temperature


@dataclass(frozen=True, eq=False)
class LinearDiscriminant:
    """A linear classifier over components, whose probabilities are summed within each type.

    Attributes
    ----------
    weights, biases
        The affine map to the logits. Shapes (n_dimensions, n_components) and (n_components,).
    type_starts
        The index of each type's first component. The components of a type are adjacent. Shape (n_types,).
    """

    weights: np.ndarray
    biases: np.ndarray
    type_starts: np.ndarray

    def predict_probabilities(self, points: np.ndarray) -> np.ndarray:
        """Return the probabilities (n_cells, n_types) of `points` (n_cells, n_dimensions)."""
        return self.convert_scores(self.weights.T @ points.T).T

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the probabilities (n_types, n_cells) of `scores`, the logits without the biases. It is overwritten."""
        scores += self.biases[:, None]
        scores -= scores.max(axis=0)
        np.exp(np.maximum(scores, MIN_LOGIT, out=scores), out=scores)
        if len(self.type_starts) < len(scores):
            scores = self._type_indicator @ scores
        scores /= scores.sum(axis=0)
        return scores

    @cached_property
    def _type_indicator(self) -> sparse.csr_array:
        """The (n_types, n_components) matrix that sums over each type's components."""
        n_components = len(self.biases)
        indptr = np.append(self.type_starts, n_components)
        return sparse.csr_array((np.ones(n_components, np.float32), np.arange(n_components), indptr))


def fit_to_labels(
    points: np.ndarray,
    component_codes: np.ndarray,
    component_types: np.ndarray,
    type_priors: np.ndarray,
    shrinkage: float,
) -> LinearDiscriminant:
    """Fit to labelled cells. The temperature maximizes the likelihood of their labels in leave-one-out prediction.

    Parameters
    ----------
    points
        The cells, in random order. Shape (n_cells, n_dimensions).
    component_codes
        The component of each cell. Shape (n_cells,).
    component_types
        The type of each component, in ascending order. Every component and every type has a cell.
    type_priors
        The prior weight of each type. Shape (n_types,).
    shrinkage
        The weight of the isotropic part of the covariance, from 0 to 1.
    """
    components = build_groups_from_codes(component_codes)
    sizes, type_starts = components.sizes, np.flatnonzero(np.diff(component_types, prepend=-1))
    means = (components.to_indicator_matrix().astype(np.float32) @ points) / sizes[:, None].astype(np.float32)
    residuals = points - means[component_codes]
    covariance = residuals.T @ residuals / max(len(points) - len(sizes), 1)
    precision = _invert_covariance(covariance, shrinkage)
    weights = precision @ means.T
    cell_weights = (type_priors / np.add.reduceat(sizes, type_starts))[component_types]  # by component
    log_priors = np.log(cell_weights * sizes)
    # The sampling error of a mean of n cells adds noise_distance / n to every squared distance from it.
    noise_distance = float((precision * covariance).sum())
    biases = (noise_distance / sizes - (means * weights.T).sum(axis=1)) / 2

    rows = np.flatnonzero(sizes[component_codes] > 1)[:MAX_CALIBRATION_CELLS]
    codes, row_indices = component_codes[rows], np.arange(len(rows))
    logits, own_sizes = points[rows] @ weights + biases, sizes[codes]
    distances = (residuals[rows] @ precision * residuals[rows]).sum(axis=1)
    # Without the cell itself, the mean of its component is further from it by the factor n / (n - 1).
    held_out_distances = distances * (own_sizes / (own_sizes - 1)) ** 2 - noise_distance / (own_sizes - 1)
    logits[row_indices, codes] -= (held_out_distances - (distances - noise_distance / own_sizes)) / 2
    targets = np.zeros((len(rows), len(type_starts)), np.float32)
    targets[row_indices, component_types[codes]] = cell_weights[codes]
    temperature = _fit_temperature(logits, log_priors, type_starts, targets)
    return _build_discriminant(weights / temperature, biases / temperature + log_priors, type_starts)


def fit_to_probabilities(
    points: np.ndarray, memberships: np.ndarray, prior_exponent: float, shrinkage: float
) -> LinearDiscriminant:
    """Fit one component per type to cells with soft labels. The temperature is fitted to reproduce those labels.

    Parameters
    ----------
    points
        The cells, in random order. Shape (n_cells, n_dimensions).
    memberships
        The soft labels, of shape (n_cells, n_types). Each row sums to 1.
    prior_exponent
        A type's prior weight is its size to this power.
    shrinkage
        The weight of the isotropic part of the covariance, from 0 to 1.
    """
    sizes, type_starts = memberships.sum(axis=0) + 1e-6, np.arange(memberships.shape[1])
    means = memberships.T @ points / sizes[:, None]
    covariance = (points.T @ points - (means.T * sizes) @ means) / len(points)
    weights = _invert_covariance(covariance, shrinkage) @ means.T
    biases, log_priors = -(means * weights.T).sum(axis=1) / 2, prior_exponent * np.log(sizes)
    rows = slice(MAX_CALIBRATION_CELLS)
    temperature = _fit_temperature(points[rows] @ weights + biases, log_priors, type_starts, memberships[rows])
    return _build_discriminant(weights / temperature, biases / temperature + log_priors, type_starts)


def _invert_covariance(covariance: np.ndarray, shrinkage: float) -> np.ndarray:
    mean_variance = max(float(np.trace(covariance)) / len(covariance), 1e-6)
    shrunken_covariance = (1 - shrinkage) * covariance + shrinkage * mean_variance * np.eye(len(covariance))
    return np.linalg.inv(shrunken_covariance).astype(np.float32)


def _fit_temperature(logits: np.ndarray, log_priors: np.ndarray, type_starts: np.ndarray, targets: np.ndarray) -> float:
    """Return the divisor of `logits` that minimizes the cross-entropy with `targets` (n_cells, n_types)."""
    logits, log_priors = logits.astype(np.float32), log_priors.astype(np.float32)

    def compute_loss(log_temperature: float) -> float:
        probabilities = _sum_components(softmax(logits / float(np.exp(log_temperature)) + log_priors), type_starts)
        return -float((targets * np.log(probabilities + LABEL_NOISE / len(type_starts))).sum(dtype=np.float64))

    optimum = minimize_scalar(compute_loss, bounds=np.log(TEMPERATURE_BOUNDS), options={"xatol": 0.02})
    return float(np.exp(optimum.x))


def _build_discriminant(weights: np.ndarray, biases: np.ndarray, type_starts: np.ndarray) -> LinearDiscriminant:
    return LinearDiscriminant(weights.astype(np.float32), biases.astype(np.float32), type_starts)


def _sum_components(probabilities: np.ndarray, type_starts: np.ndarray) -> np.ndarray:
    is_one_to_one = len(type_starts) == probabilities.shape[1]
    return probabilities if is_one_to_one else np.add.reduceat(probabilities, type_starts, axis=1)
