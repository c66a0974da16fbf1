"""Convert the network's outputs to tile probabilities that are calibrated on held-out reference cells."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from nichelens.models.nn.device import to_tensor, view_as_tensor
from nichelens.models.remap.model.tile_probabilities import compute_tile_probabilities
from nichelens.models.stats.categorical import compute_credible_level

MAX_REFINEMENT_ROUNDS = 3
CREDIBLE_LEVEL = 0.9
# Bounds on `log_efficiency_std`. Below the lower bound the query is treated as the same specimen as the reference,
# and above the upper bound as another specimen.
SPECIMEN_STD_RANGE = (0.015, 0.04)
OTHER_SPECIMEN_EXPONENT = 0.85  # the inverse temperature for a query from another specimen


@dataclass(frozen=True, eq=False)
class Calibration:
    """Temperature scaling of the tile logits, followed by optional refinement rounds.

    A round adds the similarity between the cell's covariance and each tile's to the logits. The first round uses the
    covariance that the network predicted, and later rounds use its expectation under the current probabilities.

    Attributes
    ----------
    tile_covariance
        The mean reduced covariance of the cells in each tile. Shape (n_tiles, n_components).
    weights
        The inverse temperature of the logits, then the weight of each round. Shape (1 + n_refinement_rounds,).
    """

    tile_covariance: np.ndarray
    weights: np.ndarray

    @classmethod
    def fit(cls, outputs: np.ndarray, true_tiles: np.ndarray, tile_covariance: np.ndarray) -> Calibration:
        """Fit by maximum likelihood, adding rounds while each improves it by more than two standard errors.

        Parameters
        ----------
        outputs
            The network's outputs for held-out cells. Shape (n_cells, n_tiles + n_components).
        true_tiles
            The tile that contains each of those cells. Shape (n_cells,).
        """
        n_tiles = len(tile_covariance)
        logit_terms = [outputs[:, :n_tiles]]
        best_calibration = cls(tile_covariance, _fit_weights(logit_terms, true_tiles))
        for round_index in range(MAX_REFINEMENT_ROUNDS):
            probabilities = best_calibration.compute_probabilities(outputs)
            covariance = probabilities @ tile_covariance if round_index else outputs[:, n_tiles:]
            logit_terms.append(best_calibration._add_similarity(np.zeros_like(probabilities), covariance))
            refined_calibration = replace(best_calibration, weights=_fit_weights(logit_terms, true_tiles))
            log_ratios = np.log(refined_calibration.compute_probabilities(outputs) / probabilities)
            improvements = log_ratios[np.arange(len(true_tiles)), true_tiles]
            if improvements.mean() <= 2 * improvements.std() / np.sqrt(len(improvements)):
                break
            best_calibration = refined_calibration
        return best_calibration

    @property
    def n_refinement_rounds(self) -> int:
        return len(self.weights) - 1

    def compute_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Return tile probabilities (n_cells, n_tiles) from network `outputs` (n_cells, n_tiles + n_components)."""
        return self.refine_logits(self.compute_initial_logits(outputs))

    def compute_initial_logits(self, outputs: np.ndarray) -> np.ndarray:
        """Return the logits (n_cells, n_tiles) after the first round, which are an affine function of `outputs`."""
        n_tiles = len(self.tile_covariance)
        logits = self.weights[0] * outputs[:, :n_tiles]
        if self.n_refinement_rounds:
            self._add_similarity(logits, outputs[:, n_tiles:], self.weights[1])
        return logits

    def refine_logits(self, logits: np.ndarray, exponent: float = 1.0) -> np.ndarray:
        """Apply the other rounds to the initial `logits` in place, and return probabilities tempered by `exponent`."""
        for weight in self.weights[2:]:
            self._add_similarity(logits, compute_tile_probabilities(logits) @ self.tile_covariance, weight)
        return compute_tile_probabilities(logits, exponent)

    def _add_similarity(self, logits: np.ndarray, covariance: np.ndarray, weight: float = 1.0) -> np.ndarray:
        """Subtract `weight` times the mean squared difference from each tile's covariance from `logits`, in place.

        The term that is equal for all tiles is omitted, because it cancels in a softmax. Returns `logits`.
        """
        factors = np.vstack([2 * self.tile_covariance.T, -(self.tile_covariance**2).sum(axis=1)])
        terms = np.hstack([covariance, np.ones((len(covariance), 1), np.float32)])
        tensor = view_as_tensor(logits)
        operands = (to_tensor(array, logits.dtype, tensor.device) for array in (terms, factors))
        tensor.addmm_(*operands, alpha=float(weight) / covariance.shape[1])
        return logits


def _fit_weights(logit_terms: list[np.ndarray], true_tiles: np.ndarray) -> np.ndarray:
    """Return the weights of `logit_terms`, each (n_cells, n_tiles), whose sum minimizes the cross-entropy."""
    stacked_terms, rows = np.stack(logit_terms), np.arange(len(true_tiles))
    true_tile_means = stacked_terms[:, rows, true_tiles].mean(axis=1)

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        probabilities = compute_tile_probabilities(np.tensordot(weights.astype(np.float32), stacked_terms, 1))
        gradient = stacked_terms.reshape(len(logit_terms), -1) @ probabilities.ravel() / len(rows) - true_tile_means
        return -np.log(probabilities[rows, true_tiles]).mean(dtype=np.float64), gradient.astype(np.float64)

    n_rounds = len(logit_terms) - 1
    initial_weights = [1.0] + [0.0] * n_rounds
    bounds = [(0.05, 3.0)] + [(0.0, 20.0)] * n_rounds
    solution = minimize(compute_loss_and_gradient, initial_weights, jac=True, bounds=bounds, options={"ftol": 1e-5})
    return solution.x.astype(np.float32)


def choose_tempering_exponent(log_efficiency_std: float) -> float:
    """Return an exponent below 1, which flattens probabilities, if the query is another specimen than the reference.

    Held-out cells have the reference's anatomy and artefacts, so a calibration on them is overconfident for another
    specimen. Such a query is recognized by gene efficiencies that vary beyond sampling noise (`log_efficiency_std`).
    """
    return float(np.interp(log_efficiency_std, SPECIMEN_STD_RANGE, (1, OTHER_SPECIMEN_EXPONENT)))


def is_in_credible_region(probabilities: np.ndarray, true_tiles: np.ndarray) -> np.ndarray:
    """Return whether each cell's true tile is in the smallest set of tiles with 90% of its probability."""
    return compute_credible_level(probabilities, true_tiles) < CREDIBLE_LEVEL
