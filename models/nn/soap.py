"""The SOAP optimizer (Vyas et al. 2024): Adam in the eigenbasis of each weight matrix's gradient covariance."""

from collections.abc import Sequence
from typing import Any

import torch

from nichelens.models.nn.graphs import GraphedFunction

BETA_1, BETA_2 = 0.9, 0.99  # decay rates of Adam's first and second moments
COVARIANCE_DECAY = 0.95
MAX_PRECONDITIONED_SIZE = 128  # a larger dimension of a matrix costs more to rotate than it gains
COVARIANCE_UPDATE_INTERVAL = 4  # steps
EIGENBASIS_UPDATE_INTERVAL = 32  # steps


class _Preconditioner:
    """The gradient covariance of one weight matrix and its eigenvectors, for rows (dim 0) and columns (dim 1)."""

    def __init__(self, matrix: torch.Tensor) -> None:
        sizes = {dim: size for dim, size in enumerate(matrix.shape) if size <= MAX_PRECONDITIONED_SIZE}
        # The eigenvectors have the column-major order that QR returns, which affects how products are rounded.
        self.eigenvectors = {dim: torch.eye(size, device=matrix.device).T for dim, size in sizes.items()}
        self.covariances = {dim: 1e-12 * identity.T for dim, identity in self.eigenvectors.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"eigenvectors": self.eigenvectors, "covariances": self.covariances}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for dim, covariance in self.covariances.items():
            covariance.copy_(state["covariances"][dim])
            self.eigenvectors[dim].copy_(state["eigenvectors"][dim])

    def update_covariances(self, gradient: torch.Tensor) -> None:
        for dim, covariance in self.covariances.items():
            rows = gradient.T if dim else gradient
            covariance.addmm_(rows, rows.T, beta=COVARIANCE_DECAY)

    def to_eigenbasis(self, matrix: torch.Tensor) -> torch.Tensor:
        matrix = self.eigenvectors[0].T @ matrix if 0 in self.eigenvectors else matrix
        return matrix @ self.eigenvectors[1] if 1 in self.eigenvectors else matrix

    def from_eigenbasis(self, matrix: torch.Tensor) -> torch.Tensor:
        matrix = self.eigenvectors[0] @ matrix if 0 in self.eigenvectors else matrix
        return matrix @ self.eigenvectors[1].T if 1 in self.eigenvectors else matrix

    def update_eigenbasis(self, exp_avg: torch.Tensor, exp_avg_sq: torch.Tensor) -> None:
        """Run one power iteration, and rotate Adam's two moments into the new basis in place."""
        for dim, covariance in self.covariances.items():
            previous_basis = self.eigenvectors[dim].clone()
            product = covariance @ previous_basis
            eigenvalue_order = (product * previous_basis).sum(0).argsort(descending=True, stable=True)
            # A GPU is slower than the CPU at decomposing a matrix of this size.
            self.eigenvectors[dim].copy_(torch.linalg.qr(product[:, eigenvalue_order].cpu())[0])
            rotation = previous_basis.T @ self.eigenvectors[dim]
            exp_avg.copy_(exp_avg @ rotation if dim else rotation.T @ exp_avg)
            exp_avg_sq.copy_(exp_avg_sq @ rotation.square() if dim else rotation.square().T @ exp_avg_sq)


class Soap:
    """SOAP for selected weight matrices, and plain Adam for all other parameters.

    Parameters
    ----------
    parameters
        The tensors to optimize.
    lr_multipliers
        One factor on the learning rate for each of `parameters`.
    preconditioned_matrices
        The matrices to update in their eigenbasis. Any that is not in `parameters` is ignored.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        lr_multipliers: Sequence[float],
        preconditioned_matrices: Sequence[torch.Tensor],
    ) -> None:
        self.parameters, self.n_steps = list(parameters), 0
        # With flat buffers, Adam's update takes a few operations regardless of the number of parameters.
        self.lr_multipliers = torch.cat(
            [
                torch.full_like(parameter, multiplier).ravel()
                for parameter, multiplier in zip(parameters, lr_multipliers, strict=True)
            ]
        )
        self.exp_avg, self.exp_avg_sq, self.update = (torch.zeros_like(self.lr_multipliers) for _ in range(3))
        self.exp_avg_views = self._split_by_parameter(self.exp_avg)
        self.exp_avg_sq_views = self._split_by_parameter(self.exp_avg_sq)
        self.update_views = self._split_by_parameter(self.update)
        matrix_ids = {id(matrix) for matrix in preconditioned_matrices}
        self.preconditioners = {
            index: _Preconditioner(parameter)
            for index, parameter in enumerate(parameters)
            if id(parameter) in matrix_ids
        }
        self._compute_graphed_updates = GraphedFunction(self._compute_updates)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.n_steps,
            "exp_avg": self.exp_avg,
            "exp_avg_sq": self.exp_avg_sq,
            "eigenbases": {
                index: preconditioner.state_dict() for index, preconditioner in self.preconditioners.items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.n_steps = state["step"]
        self.exp_avg.copy_(state["exp_avg"])
        self.exp_avg_sq.copy_(state["exp_avg_sq"])
        for index, preconditioner in self.preconditioners.items():
            preconditioner.load_state_dict(state["eigenbases"][index])

    @torch.no_grad()
    def step(self, gradients: Sequence[torch.Tensor], learning_rate: float) -> None:
        """Take one step, given one gradient for each of `parameters`."""
        self.n_steps += 1
        for index, preconditioner in self.preconditioners.items():
            if self.n_steps % COVARIANCE_UPDATE_INTERVAL == 0:
                preconditioner.update_covariances(gradients[index])
            if self.n_steps % EIGENBASIS_UPDATE_INTERVAL == 0:
                preconditioner.update_eigenbasis(self.exp_avg_views[index], self.exp_avg_sq_views[index])
        updates = self._compute_graphed_updates(*gradients)
        bias_correction = (1 - BETA_2**self.n_steps) ** 0.5 / (1 - BETA_1**self.n_steps)
        torch.foreach.add_(self.parameters, updates, alpha=-learning_rate * bias_correction)

    def _compute_updates(self, *gradients: torch.Tensor) -> list[torch.Tensor]:
        """Update Adam's moments, and return the direction of each parameter's step."""
        rotated_gradients = list(gradients)
        for index, preconditioner in self.preconditioners.items():
            rotated_gradients[index] = preconditioner.to_eigenbasis(gradients[index])
        flat_gradient = torch.cat([gradient.ravel() for gradient in rotated_gradients])
        self.exp_avg.lerp_(flat_gradient, 1 - BETA_1)
        self.exp_avg_sq.lerp_(flat_gradient.square_(), 1 - BETA_2)
        torch.div(self.exp_avg, self.exp_avg_sq.sqrt().add_(1e-8), out=self.update).mul_(self.lr_multipliers)
        updates = list(self.update_views)
        for index, preconditioner in self.preconditioners.items():
            updates[index] = preconditioner.from_eigenbasis(updates[index])
        return updates

    def _split_by_parameter(self, flat_buffer: torch.Tensor) -> list[torch.Tensor]:
        """Return views of `flat_buffer` with the shapes of the parameters."""
        chunks = flat_buffer.split([parameter.numel() for parameter in self.parameters])
        return [chunk.view_as(parameter) for chunk, parameter in zip(chunks, self.parameters, strict=True)]
