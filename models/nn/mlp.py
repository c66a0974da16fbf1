"""Multilayer perceptrons (MLPs), and conversion of their weights to and from NumPy arrays."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from nichelens.models.nn.device import get_device, to_array, to_tensor
from nichelens.models.stats.arrays import scale_block_size

Weights = dict[str, np.ndarray]  # a state_dict; an MLP's keys are "<layer index>.weight" and "<layer index>.bias"
PREDICTION_BATCH_SIZE = 4096  # rows; bounds the memory of the activations


class Dropout(nn.Module):
    """Dropout that takes eight mask bytes from each random int64, which is several times faster on a CPU.

    `probability` is rounded to a multiple of 1/256.
    """

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.threshold = round(256 * probability)  # an input is dropped if its random byte is below this

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not self.training or not self.threshold:
            return inputs
        random_integers = torch.empty(-(-inputs.numel() // 8), dtype=torch.int64, device=inputs.device)
        random_integers.random_(-(2**63), None)
        random_bytes = random_integers.view(torch.uint8)[: inputs.numel()].view_as(inputs).to(inputs.dtype)
        mask = random_bytes.sub_(self.threshold - 1).clamp_(0, 1)
        return inputs * mask.mul_(256 / (256 - self.threshold))


def build_mlp(
    layer_sizes: Sequence[int],
    *,
    dropout: float = 0.0,
    input_dropout: float = 0.0,
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Sequential:
    """Build an untrained MLP with a linear output layer, on the current device.

    Parameters
    ----------
    layer_sizes
        The number of units in the input, in each hidden layer and in the output.
    dropout
        The dropout probability after each hidden layer.
    input_dropout
        The dropout probability of the input.
    activation
        The activation function of the hidden layers.
    """
    layers: list[nn.Module] = [Dropout(input_dropout)]
    for n_inputs, n_outputs in pairwise(layer_sizes[:-1]):
        layers += [nn.Linear(n_inputs, n_outputs), activation(), Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(layer_sizes[-2], layer_sizes[-1])).to(get_device())


def get_weights(network: nn.Module) -> Weights:
    """Return the state_dict of `network` as NumPy arrays."""
    return {key: tensor.cpu().numpy() for key, tensor in network.state_dict().items()}


def load_mlp(weights: Weights, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """Rebuild a trained MLP, in evaluation mode, from the output of `get_weights` in its original order."""
    matrix_shapes = [array.shape for array in weights.values() if array.ndim == 2]
    layer_sizes = [matrix_shapes[0][1], *(shape[0] for shape in matrix_shapes)]
    with torch.random.fork_rng(devices=[]):  # initialization must not advance the caller's random state
        network = build_mlp(layer_sizes, activation=activation)
    network.load_state_dict({key: torch.tensor(array) for key, array in weights.items()})
    return network.eval()


def use_mixed_precision() -> torch.autocast:
    """Return a context for a training forward pass. It uses bfloat16 on CPUs with AVX512-BF16, four times as fast."""
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu.get_capabilities().get("avx512_bf16", False))


def forward_mixed_precision(network: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """Return the float32 output of a training forward pass under `use_mixed_precision`."""
    with use_mixed_precision():
        return network(inputs).float()


@torch.no_grad()
def predict_batched(network: nn.Module, inputs: np.ndarray) -> np.ndarray:
    """Apply `network` in evaluation mode to `inputs` of shape (n_rows, n_inputs), in batches.

    The outputs are on the device of `inputs`.
    """
    network.eval()
    batches = np.array_split(inputs, max(1, -(-len(inputs) // scale_block_size(PREDICTION_BATCH_SIZE, inputs))))
    outputs = [to_array(network(to_tensor(batch)), inputs) for batch in batches]
    return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)
