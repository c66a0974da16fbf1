"""Train the MLP that predicts a cell's tile and its neighbourhood covariance from its expression.

The input has the shape (batch, n_genes + 1). The output has the shape (batch, n_tiles + n_components): the tile logits
followed by the covariance.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import batched, chain, islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.features import FeatureScaler
from nichelens.models.nn.device import CPU, get_device, to_device, to_tensor
from nichelens.models.nn.minibatches import MinibatchSampler
from nichelens.models.nn.mlp import Weights, build_mlp, get_weights, load_mlp, use_mixed_precision
from nichelens.models.nn.optimizers import AdamW, Optimizer, Shampoo
from nichelens.models.nn.training import compute_linear_decay, minimize_loss
from nichelens.models.remap.concurrency import prefetch_items
from nichelens.models.remap.model.schedule import TrainingSchedule
from nichelens.models.remap.model.tile_kernels import MIN_PROBABILITY
from nichelens.models.remap.model.tile_probabilities import compute_tile_probabilities
from nichelens.models.remap.model.training_data import TrainingData
from nichelens.models.stats.arrays import is_on_device

LEARNING_RATE = 1e-2
INITIAL_WEIGHT_SCALE = 0.5  # relative to torch's default initialization
COVARIANCE_LOSS_WEIGHT = 3.0  # weight of the mean squared error, relative to the cross-entropy
MAX_GROUP_CELLS = 25_600  # prepared together on a GPU, where one minibatch would not fill it


def train_networks(
    training_data: TrainingData,
    folds: list[np.ndarray],
    scaler: FeatureScaler,
    n_tiles: int,
    schedule: TrainingSchedule,
    *,
    rng: np.random.Generator,
    progress: Progress,
) -> list[Weights]:
    """Train one network per fold, on all cells outside that fold, in a single optimizer loop.

    Parameters
    ----------
    folds
        The row indices that each network holds out.
    scaler
        Converts counts to the network's input.

    Returns
    -------
    The weights of each network, for `load_network`.
    """
    covariance, donor_indices = training_data.neighbourhoods.covariance, training_data.neighbourhoods.donor_indices
    n_cells, n_components = covariance.shape
    layer_sizes = [len(scaler.mean), *schedule.hidden_sizes, n_tiles + n_components]
    networks = [_build_network(layer_sizes, schedule) for _ in folds]
    training_masks = [~np.isin(np.arange(n_cells), fold) for fold in folds]
    training_rows = [np.flatnonzero(mask) for mask in training_masks]
    samplers = [MinibatchSampler(len(rows), schedule.batch_size, rng) for rows in training_rows]

    group_size = MAX_GROUP_CELLS // schedule.batch_size if is_on_device(training_data.expression.values) else 1
    label_tiles, label_weights, covariance = map(
        to_device, (training_data.label_tiles, training_data.label_weights, covariance)
    )

    def read_minibatches(fold_index: int, n_minibatches: int) -> Iterator[tuple[torch.Tensor, ...]]:
        """Return the tensors of `_compute_fold_loss` for each of the next minibatches of a fold."""
        minibatches = list(islice(samplers[fold_index], n_minibatches))
        rows = training_rows[fold_index][np.concatenate(minibatches)]
        donor_rows = donor_indices[rows, rng.integers(donor_indices.shape[1], size=len(rows))]
        donor_rows = np.where(training_masks[fold_index][donor_rows], donor_rows, rows)  # no held-out donors
        features = to_tensor(scaler.transform(training_data.read_augmented_counts(rows, donor_rows, rng)))
        targets = to_tensor(label_tiles[rows], np.int64), to_tensor(label_weights[rows]), to_tensor(covariance[rows])
        return zip(*(tensor.split(list(map(len, minibatches))) for tensor in (features, *targets)), strict=True)

    def iter_minibatches(n_minibatches: int) -> Iterator[list[torch.Tensor]]:
        for group in batched(range(n_minibatches), group_size, strict=False):
            by_fold = [read_minibatches(fold_index, len(group)) for fold_index in range(len(folds))]
            yield from (list(chain(*minibatches)) for minibatches in zip(*by_fold, strict=True))

    def compute_loss(*tensors: torch.Tensor) -> torch.Tensor:
        by_fold = zip(networks, batched(tensors, 4, strict=True), strict=True)
        return torch.stack([_compute_fold_loss(network, *minibatch) for network, minibatch in by_fold]).mean()

    minimize_loss(
        _build_optimizers(networks, schedule.weight_decay),
        compute_loss,
        iter_minibatches=lambda n_minibatches: prefetch_items(iter_minibatches(n_minibatches)),
        n_steps=schedule.n_steps,
        learning_rate=LEARNING_RATE,
        compute_decay=compute_linear_decay,
        random_state=samplers,
        progress=progress,
    )
    return [get_weights(network) for network in networks]


def _compute_fold_loss(
    network: nn.Sequential,
    features: torch.Tensor,
    label_tiles: torch.Tensor,
    label_weights: torch.Tensor,
    covariance: torch.Tensor,
) -> torch.Tensor:
    # Splitting the weights instead of the outputs saves two copies of the logits.
    *hidden_layers, output_layer = network
    assert isinstance(output_layer, nn.Linear)
    sizes = [output_layer.out_features - covariance.shape[1], covariance.shape[1]]
    with use_mixed_precision():
        hidden = reduce(lambda inputs, layer: layer(inputs), hidden_layers, features)
        heads = zip(output_layer.weight.split(sizes), output_layer.bias.split(sizes), strict=True)
        logits, predicted_covariance = [functional.linear(hidden, *head).float() for head in heads]
    cross_entropy = SoftCrossEntropy.apply(logits, label_tiles, label_weights)
    return cross_entropy + COVARIANCE_LOSS_WEIGHT * functional.mse_loss(predicted_covariance, covariance)


class SoftCrossEntropy(torch.autograd.Function):
    """The mean cross-entropy of `logits` against labels whose `weights` on a few `classes` sum to 1 in each row.

    Autograd would exponentiate all logits twice, and make the labels dense.
    """

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, classes: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        is_host = get_device() == CPU
        probabilities = to_tensor(compute_tile_probabilities(logits.detach().numpy())) if is_host else logits.softmax(1)
        loss = -(probabilities.gather(1, classes).clamp_(min=MIN_PROBABILITY).log_() * weights).sum(1).mean()
        context.save_for_backward(probabilities.scatter_add_(1, classes, -weights))
        return loss

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (residuals,) = context.saved_tensors
        return residuals.mul_(gradients[0] / len(residuals)), None, None


def _build_network(layer_sizes: list[int], schedule: TrainingSchedule) -> nn.Sequential:
    network = build_mlp(layer_sizes, dropout=schedule.dropout, input_dropout=schedule.input_dropout, activation=nn.GELU)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.mul_(INITIAL_WEIGHT_SCALE)
    return network


def _build_optimizers(networks: list[nn.Sequential], weight_decay: float) -> list[Optimizer]:
    """Return Shampoo for the weights of the hidden layers, and AdamW for the output layers and all biases.

    Shampoo needs a third of AdamW's steps. On an output layer it gains nothing and its cost is quadratic in the tiles.
    """
    hidden_parameters = [parameter for network in networks for parameter in network[:-1].parameters()]
    output_parameters = [parameter for network in networks for parameter in network[-1].parameters()]
    matrices = [parameter for parameter in hidden_parameters if parameter.ndim == 2]
    biases = [parameter for parameter in hidden_parameters if parameter.ndim == 1]
    return [Shampoo(matrices, weight_decay), AdamW(biases + output_parameters, weight_decay)]


def load_network(weights: Weights) -> nn.Module:
    """Return a network of `train_networks`, in evaluation mode."""
    return load_mlp(weights, nn.GELU)
