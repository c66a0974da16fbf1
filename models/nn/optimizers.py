"""AdamW, and Shampoo on one side of each weight matrix.

Neither derives from `torch.optim.Optimizer`, whose constructor imports `torch._dynamo`, which takes two seconds.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch.optim.adamw import adamw

from nichelens.models.nn.checkpoints import Stateful
from nichelens.models.nn.device import CPU, get_device
from nichelens.models.nn.graphs import GraphedFunction

MOMENTUM = 0.9
ADAM_BETA_2 = 0.999
COVARIANCE_DECAY = 0.8  # per update of the covariance
COVARIANCE_UPDATE_INTERVAL = 4  # steps
PRECONDITIONER_UPDATE_INTERVAL = 32  # steps; the intervals double from `COVARIANCE_UPDATE_INTERVAL` up to this
DAMPING = 0.1  # added to the covariance's eigenvalues, relative to their mean
N_NEWTON_SCHULZ_STEPS = 14  # reach float32 precision at the condition number 256 / DAMPING
UPDATE_RMS = 0.2  # the typical root mean square of Adam's update, so that one learning rate suits both optimizers


class Optimizer(Stateful, Protocol):
    """Updates its `parameters` in place. Its state_dict does not include them."""

    parameters: list[torch.Tensor]

    def step(self, gradients: Sequence[torch.Tensor], learning_rate: float) -> None:
        """Take one step, given one gradient for each of `parameters`."""


class AdamW:
    """Adam with decoupled `weight_decay`, computed by torch's fused kernel."""

    def __init__(self, parameters: Iterable[torch.Tensor], weight_decay: float = 0.0) -> None:
        self.parameters, self.weight_decay = list(parameters), weight_decay
        self.exp_avgs = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.exp_avg_sqs = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.step_counts = [parameter.new_zeros(()) for parameter in self.parameters]

    def state_dict(self) -> dict[str, Any]:
        return {"exp_avgs": self.exp_avgs, "exp_avg_sqs": self.exp_avg_sqs, "steps": self.step_counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, tensors in self.state_dict().items():
            copy_tensors(tensors, state[key])

    @torch.no_grad()
    def step(self, gradients: Sequence[torch.Tensor], learning_rate: float) -> None:
        adamw(
            self.parameters,
            [gradient.contiguous() for gradient in gradients],  # the fused kernel ignores strides
            self.exp_avgs,
            self.exp_avg_sqs,
            [],
            self.step_counts,
            fused=True,
            amsgrad=False,
            beta1=MOMENTUM,
            beta2=ADAM_BETA_2,
            lr=learning_rate,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )


class Shampoo:
    """Nesterov momentum, whitened across the rows of each weight matrix: one-sided Shampoo with decoupled weight decay.

    The rows are a layer's output units, so whitening makes the units learn different features. `parameters` must be
    matrices, and the cost of a step is quadratic in their number of rows.
    """

    def __init__(self, parameters: Iterable[torch.Tensor], weight_decay: float = 0.0) -> None:
        self.parameters, self.weight_decay, self.n_steps = list(parameters), weight_decay, 0
        self.momenta = [torch.zeros_like(matrix) for matrix in self.parameters]
        self.covariances = [matrix.new_zeros(len(matrix), len(matrix)) for matrix in self.parameters]
        self.preconditioners = [torch.eye(len(matrix), device=matrix.device) for matrix in self.parameters]
        self._update_graphed_matrices = GraphedFunction(self._update_matrices)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.n_steps,
            "momenta": self.momenta,
            "covariances": self.covariances,
            "preconditioners": self.preconditioners,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.n_steps = state["step"]
        copy_tensors(self.momenta, state["momenta"])
        copy_tensors(self.covariances, state["covariances"])
        copy_tensors(self.preconditioners, state["preconditioners"])

    @torch.no_grad()
    def step(self, gradients: Sequence[torch.Tensor], learning_rate: float) -> None:
        self.n_steps += 1
        has_new_covariance = self.n_steps % COVARIANCE_UPDATE_INTERVAL == 0
        is_preconditioner_due = 0 in (
            self.n_steps % PRECONDITIONER_UPDATE_INTERVAL,
            PRECONDITIONER_UPDATE_INTERVAL % self.n_steps,
        )
        self._update_graphed_matrices(float(learning_rate), has_new_covariance, is_preconditioner_due, *gradients)

    def _update_matrices(
        self, learning_rate: float, has_new_covariance: bool, is_preconditioner_due: bool, *gradients: torch.Tensor
    ) -> None:
        for matrix, gradient, momentum, covariance, preconditioner in zip(
            self.parameters, gradients, self.momenta, self.covariances, self.preconditioners, strict=True
        ):
            direction = gradient.lerp(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
            if has_new_covariance:
                covariance.addmm_(direction, direction.T, beta=COVARIANCE_DECAY)
                if is_preconditioner_due:
                    preconditioner.copy_(_compute_inverse_square_root(covariance))
            update = preconditioner @ direction
            step_size = -learning_rate * UPDATE_RMS * matrix.numel() ** 0.5 / (update.norm() + 1e-20)
            matrix.mul_(1 - learning_rate * self.weight_decay).addcmul_(update, step_size)


def _compute_inverse_square_root(covariance: torch.Tensor) -> torch.Tensor:
    """Return the inverse square root of the damped `covariance`, up to a constant factor."""
    # A diverged fit must reach the check of its loss, and `eigh` raises an error on NaN.
    normalized_covariance = (covariance / covariance.diagonal().mean()).nan_to_num_(0, 0, 0)
    if get_device() == CPU:
        eigenvalues, eigenvectors = torch.linalg.eigh(normalized_covariance)
        return (eigenvectors * (eigenvalues + DAMPING).rsqrt()) @ eigenvectors.T
    # On a GPU `eigh` is slow and cannot be part of a graph. The Newton-Schulz iteration needs only matrix products.
    inverse_root = identity = torch.eye(len(covariance), device=covariance.device)
    root = normalized_covariance + DAMPING * identity
    root = root / root.norm()
    for _ in range(N_NEWTON_SCHULZ_STEPS):
        correction = torch.addmm(identity, inverse_root, root, beta=1.5, alpha=-0.5)
        root, inverse_root = root @ correction, correction @ inverse_root
    return inverse_root


def copy_tensors(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy each of `sources` into its target, which keeps its device."""
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
