"""The tile classifier: a calibrated ensemble that maps a cell's counts to a distribution over the reference's tiles."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from torch import nn

from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.expression import MAX_SAMPLE_CELLS
from nichelens.models.alignment.features import FeatureScaler
from nichelens.models.alignment.platform_effect import PlatformEffect
from nichelens.models.nn.mlp import Weights, predict_batched
from nichelens.models.remap.inputs.reference import SpatialReference
from nichelens.models.remap.model.calibration import Calibration
from nichelens.models.remap.model.network import load_network, train_networks
from nichelens.models.remap.model.schedule import TrainingSchedule
from nichelens.models.remap.model.tile_probabilities import compute_tile_probabilities
from nichelens.models.remap.model.tiles import Tiles
from nichelens.models.remap.model.training_data import NeighbourhoodFeatures, TrainingData
from nichelens.models.remap.model.validation import MAX_HELD_OUT_CELLS
from nichelens.models.stats.blocks import build_sparse_weights

HELD_OUT_FRACTION = 0.08  # fraction of the reference cells that each network holds out


@dataclass(frozen=True, eq=False)
class TileClassifier:
    """An ensemble of trained networks with their preprocessing and calibration."""

    tiles: Tiles
    scaler: FeatureScaler
    network_weights: list[Weights]
    calibration: Calibration

    @cached_property
    def _networks(self) -> list[nn.Module]:
        """The networks with the calibration's initial logits as their output, which saves several passes over it."""
        networks = []
        for weights in self.network_weights:
            *_, matrix_key, bias_key = weights
            matrix, bias = weights[matrix_key], weights[bias_key]
            logits = self.calibration.compute_initial_logits(np.vstack([matrix.T + bias, bias]))
            networks.append(load_network(weights | {matrix_key: (logits[:-1] - logits[-1]).T, bias_key: logits[-1]}))
        return networks

    def predict_probabilities(self, counts: np.ndarray, exponent: float = 1.0) -> np.ndarray:
        """Return the ensemble's mean tile probabilities (n_cells, n_tiles) for `counts` (n_cells, n_genes).

        The mean is tempered with `exponent`.
        """
        features = self.scaler.transform(counts)
        logits = (predict_batched(network, features) for network in self._networks)
        if len(self._networks) == 1:
            return self.calibration.refine_logits(next(logits), exponent)
        probabilities = reduce(np.add, map(self.calibration.refine_logits, logits)) / len(self._networks)
        return probabilities if exponent == 1 else compute_tile_probabilities(np.log(probabilities), exponent)


@dataclass(frozen=True, eq=False)
class HeldOutCells:
    """Out-of-fold predictions: each cell was predicted by the network that was not trained on it.

    Attributes
    ----------
    rows
        The cells' row indices in the reference, in random order within each fold. Shape (n_cells,).
    true_tiles
        The tile that contains each cell. Shape (n_cells,).
    counts
        The counts after thinning to the query's platform. Shape (n_cells, n_genes).
    probabilities
        The calibrated predictions. Shape (n_cells, n_tiles).
    """

    rows: np.ndarray
    true_tiles: np.ndarray
    counts: np.ndarray
    probabilities: np.ndarray


def train_tile_classifier(
    reference: SpatialReference,
    tiles: Tiles,
    platform_effect: PlatformEffect,
    *,
    step_multiplier: float,
    rng: np.random.Generator,
    progress: Progress,
) -> tuple[TileClassifier, HeldOutCells]:
    """Train and calibrate a classifier of the `tiles` of `reference`, for a query with `platform_effect`.

    The networks hold out disjoint folds, so an ensemble is trained on every cell.
    `step_multiplier` multiplies the number of optimizer steps.
    """
    n_cells = len(reference)
    schedule = TrainingSchedule.for_reference(n_cells)
    n_networks = schedule.n_networks
    fold_fraction = min(HELD_OUT_FRACTION, MAX_HELD_OUT_CELLS / n_networks / n_cells)
    folds = reference.sample_validation_folds(n_networks, fold_fraction, rng)
    held_out_rows = np.concatenate(folds)

    label_tiles, label_weights = tiles.compute_soft_labels(reference.positions, reference.coordinate_systems)
    neighbourhoods = NeighbourhoodFeatures.from_reference(reference, held_out_rows, rng)
    training_data = TrainingData(reference.expression, label_tiles, label_weights, neighbourhoods, platform_effect)
    scaler = FeatureScaler.fit(training_data.read_counts(rng.permutation(n_cells)[:MAX_SAMPLE_CELLS], rng))
    held_out_counts = training_data.read_counts(held_out_rows, rng)
    # Thinning adds noise to the gradients, which takes more steps to average out.
    schedule = schedule.scale_steps(step_multiplier * (1 + training_data.dropped_fraction))
    network_weights = train_networks(training_data, folds, scaler, len(tiles), schedule, rng=rng, progress=progress)

    fold_features = np.split(scaler.transform(held_out_counts), np.cumsum([len(fold) for fold in folds])[:-1])
    outputs = np.vstack(
        [
            predict_batched(load_network(weights), features)
            for weights, features in zip(network_weights, fold_features, strict=True)
        ]
    )
    soft_labels = build_sparse_weights(label_tiles, label_weights, len(tiles))
    tile_covariance = soft_labels.T @ neighbourhoods.covariance / (soft_labels.sum(axis=0)[:, None] + 1e-6)
    true_tiles = label_tiles[held_out_rows, 0]
    calibration = Calibration.fit(outputs, true_tiles, tile_covariance.astype(np.float32))
    held_out = HeldOutCells(held_out_rows, true_tiles, held_out_counts, calibration.compute_probabilities(outputs))
    return TileClassifier(tiles, scaler, network_weights, calibration), held_out
