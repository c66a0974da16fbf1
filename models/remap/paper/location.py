"""The published REMAP model for one coordinate system: alternating location and covariance networks.

A location network maps expression and covariance to `unit_positions` in [0, 1]. A covariance network maps expression
and those positions to a new estimate of the covariance, which the next location network reads.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from torch.nn import functional

from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.states import ExpressionStates
from nichelens.models.nn.device import to_tensor
from nichelens.models.nn.minibatches import MinibatchSampler
from nichelens.models.nn.mlp import (
    Weights,
    build_mlp,
    forward_mixed_precision,
    get_weights,
    load_mlp,
    predict_batched,
)
from nichelens.models.nn.training import train_adamw
from nichelens.models.remap.inputs.query import MappingQuery
from nichelens.models.remap.inputs.reference import SpatialReference
from nichelens.models.remap.model.prediction import Prediction
from nichelens.models.remap.model.schedule import BATCH_SIZE, compute_step_count
from nichelens.models.remap.paper.features import DROPOUT, HIDDEN_SIZES, FeatureExtractor

N_ROUNDS, LEARNING_RATE = 3, 2e-3
MAX_EPOCHS, MIN_STEPS = 40, 250  # AdamW needs more steps than the default method's Shampoo
EXTENT_MARGIN = 1.1  # enlarges the bounding box, since a sigmoid cannot reach 0 or 1


@dataclass(frozen=True, eq=False)
class LocationModel:
    """A `MappingModel` that regresses one position per cell.

    Attributes
    ----------
    states
        The reference's expression states, to which a query is aligned.
    location_networks, covariance_networks
        The networks of each round. The last round has no covariance network.
    centre, extent
        The centre (n_axes,) and the side length of the cube that the unit positions span. One length for all axes
        preserves the proportions of distances.
    """

    states: ExpressionStates
    feature_extractor: FeatureExtractor
    location_networks: list[Weights]
    covariance_networks: list[Weights]
    centre: np.ndarray
    extent: float

    def predict_positions(self, expression: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """Return positions (n_cells, n_axes) in the reference's unit, given the features of `feature_extractor`."""
        unit_positions = _predict_unit_positions(self.location_networks[0], expression, covariance)
        later_rounds = zip(self.covariance_networks, self.location_networks[1:], strict=True)
        for covariance_network, location_network in later_rounds:
            covariance = _predict_covariance(covariance_network, expression, unit_positions)
            unit_positions = _predict_unit_positions(location_network, expression, covariance)
        return self.centre + self.extent * (unit_positions - 0.5)

    def predict(
        self,
        query: MappingQuery,
        *,
        n_samples: int,
        rng: np.random.Generator,
        progress: Progress,
    ) -> Prediction:
        positions = np.empty((len(query), len(self.centre)))
        for rows, expression, covariance in self.feature_extractor.iter_query_features(query.expression, rng):
            positions[rows] = self.predict_positions(expression, covariance)
            progress.report_fraction(min(1.0, rows.stop / len(query)))
        return Prediction(positions)


def fit_location_model(
    reference: SpatialReference,
    states: ExpressionStates,
    feature_extractor: FeatureExtractor,
    measured_covariance: np.ndarray,
    *,
    step_multiplier: float,
    rng: np.random.Generator,
    progress: Progress,
) -> LocationModel:
    """Train `N_ROUNDS` rounds, starting from the reference's `measured_covariance` (n_cells, n_components)."""
    blocks = reference.expression.iter_blocks()
    expression = np.vstack([feature_extractor.standardize_expression(counts) for _, counts in blocks])
    lower_corner, upper_corner = reference.positions.min(axis=0), reference.positions.max(axis=0)
    centre, extent = (lower_corner + upper_corner) / 2, EXTENT_MARGIN * float((upper_corner - lower_corner).max())
    true_unit_positions = (reference.positions - centre) / extent + 0.5
    model = LocationModel(states, feature_extractor, [], [], centre, extent)

    def start_stage(name: str, network_index: int) -> Progress:
        n_networks = 2 * N_ROUNDS - 1
        return progress.start_stage(name, network_index / n_networks, (network_index + 1) / n_networks)

    covariance = measured_covariance
    for round_index in range(N_ROUNDS):
        stage = start_stage(f"Location network {round_index + 1}", 2 * round_index)
        inputs = np.hstack([expression, covariance])
        weights = train_regressor(
            inputs, true_unit_positions, torch.sigmoid, step_multiplier=step_multiplier, rng=rng, progress=stage
        )
        model.location_networks.append(weights)
        if round_index == N_ROUNDS - 1:
            break
        stage = start_stage(f"Covariance network {round_index + 1}", 2 * round_index + 1)
        unit_positions = _predict_unit_positions(weights, expression, covariance)
        inputs = np.hstack([expression, _standardize_positions(unit_positions)])
        weights = train_regressor(
            inputs, measured_covariance, torch.nn.Identity(), step_multiplier=step_multiplier, rng=rng, progress=stage
        )
        model.covariance_networks.append(weights)
        covariance = _predict_covariance(weights, expression, unit_positions)
    return model


def train_regressor(
    inputs: np.ndarray,
    targets: np.ndarray,
    output_activation: Callable[[torch.Tensor], torch.Tensor],
    *,
    step_multiplier: float,
    rng: np.random.Generator,
    progress: Progress,
) -> Weights:
    """Train an MLP from `inputs` (n_cells, n_inputs) to `targets` (n_cells, n_targets) on the mean squared error.

    The returned weights do not include `output_activation`.
    """
    network = build_mlp([inputs.shape[1], *HIDDEN_SIZES, targets.shape[1]], dropout=DROPOUT)
    sampler = MinibatchSampler(len(inputs), BATCH_SIZE, rng)

    def compute_loss(step: int) -> torch.Tensor:
        rows = next(sampler)
        outputs = output_activation(forward_mixed_precision(network, to_tensor(inputs[rows])))
        return functional.mse_loss(outputs, to_tensor(targets[rows]))

    train_adamw(
        network.parameters(),
        compute_loss,
        n_steps=compute_step_count(len(inputs), step_multiplier, MAX_EPOCHS, MIN_STEPS),
        learning_rate=LEARNING_RATE,
        random_state=sampler,
        progress=progress,
    )
    return get_weights(network)


def _predict_unit_positions(weights: Weights, expression: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    return expit(predict_batched(load_mlp(weights), np.hstack([expression, covariance])))


def _predict_covariance(weights: Weights, expression: np.ndarray, unit_positions: np.ndarray) -> np.ndarray:
    return predict_batched(load_mlp(weights), np.hstack([expression, _standardize_positions(unit_positions)]))


def _standardize_positions(unit_positions: np.ndarray) -> np.ndarray:
    """Standardize by the moments of U(0, 1). Empirical moments would distort a query that covers part of the tissue."""
    return (unit_positions - 0.5) * np.float32(np.sqrt(12))
