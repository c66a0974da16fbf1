"""A training loop with a learning rate schedule and checkpoints."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.nn.checkpoints import Checkpointer
from nichelens.models.nn.graphs import GraphedFunction
from nichelens.models.nn.minibatches import MinibatchSampler
from nichelens.models.nn.optimizers import AdamW, Optimizer, copy_tensors

WARM_UP_FRACTION = 0.05  # fraction of all steps during which the learning rate increases
MAX_LOSS_REPORTS = 100  # points on the loss curve; a checkpoint can be written at each of them


type RandomState = np.random.Generator | MinibatchSampler | list[MinibatchSampler]


class _TrainingState:
    """The state of `minimize_loss` that a checkpoint stores."""

    def __init__(self, optimizers: Sequence[Optimizer], random_state: RandomState) -> None:
        self.optimizers = optimizers
        self.parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
        sources = random_state if isinstance(random_state, list) else [random_state]
        self.generators = [source for source in sources if isinstance(source, np.random.Generator)]
        self.samplers = [source for source in sources if isinstance(source, MinibatchSampler)]

    def state_dict(self) -> dict[str, Any]:
        return {
            "parameters": self.parameters,
            "optimizer": [optimizer.state_dict() for optimizer in self.optimizers],
            "rngs": [generator.bit_generator.state for generator in self.generators],
            "samplers": [sampler.state_dict() for sampler in self.samplers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        copy_tensors(self.parameters, state["parameters"])
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizer"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        for generator, generator_state in zip(self.generators, state["rngs"], strict=True):
            generator.bit_generator.state = generator_state
        for sampler, sampler_state in zip(self.samplers, state["samplers"], strict=True):
            sampler.load_state_dict(sampler_state)


def train_adamw(
    parameters: Iterable[torch.nn.Parameter],
    compute_loss: Callable[[int], torch.Tensor],
    *,
    n_steps: int,
    learning_rate: float,
    weight_decay: float = 0.0,
    random_state: RandomState,
    progress: Progress,
) -> list[float]:
    """Call `minimize_loss` with one AdamW optimizer for all `parameters`."""
    return minimize_loss(
        [AdamW(parameters, weight_decay)],
        compute_loss,
        n_steps=n_steps,
        learning_rate=learning_rate,
        random_state=random_state,
        progress=progress,
    )


def compute_cosine_decay(completed_fraction: float) -> float:
    return (1 + math.cos(math.pi * completed_fraction)) / 2


def compute_linear_decay(completed_fraction: float) -> float:
    return 1 - completed_fraction


def minimize_loss(
    optimizers: Sequence[Optimizer],
    compute_loss: Callable[..., torch.Tensor],
    *,
    iter_minibatches: Callable[[int], Iterable[Sequence[torch.Tensor]]] | None = None,
    n_steps: int,
    learning_rate: float,
    compute_decay: Callable[[float], float] = compute_cosine_decay,
    random_state: RandomState,
    progress: Progress,
) -> list[float]:
    """Minimize a loss, with a linear warm-up and then a decay of the learning rate.

    Parameters
    ----------
    optimizers
        Each updates its own parameters in place.
    compute_loss
        Returns the scalar loss for a step index, or for the tensors of a minibatch if `iter_minibatches` is given.
    iter_minibatches
        Yields the given number of minibatches. With it, `compute_loss` must meet the conditions of `GraphedFunction`.
    n_steps
        The number of gradient steps.
    learning_rate
        The peak learning rate.
    compute_decay
        Returns the factor on the learning rate, given the fraction of the steps that is completed.
    random_state
        Every source of randomness of the minibatches other than torch's, so that checkpoints can store it.
    progress
        Receives the losses, and locates the checkpoint.

    Returns
    -------
    The mean loss in each of up to `MAX_LOSS_REPORTS` consecutive intervals of steps.
    """
    state = _TrainingState(optimizers, random_state)
    checkpointer = Checkpointer(progress, state, [np.array(n_steps), *state.parameters])

    def compute_gradients(*arguments: Any) -> tuple[torch.Tensor, ...]:
        loss = compute_loss(*arguments)
        return loss.detach(), *torch.autograd.grad(loss, state.parameters, materialize_grads=True)

    compute_step = GraphedFunction(compute_gradients) if iter_minibatches else compute_gradients

    def train_interval(start: int, stop: int) -> float:
        steps, losses = range(start, stop), []
        minibatches: Iterable[Any] = iter_minibatches(len(steps)) if iter_minibatches else zip(steps)
        for step, arguments in zip(steps, minibatches, strict=True):
            warm_up_factor = min(1.0, (step + 1) / (WARM_UP_FRACTION * n_steps))
            step_learning_rate = learning_rate * warm_up_factor * compute_decay(step / n_steps)
            gradients = iter(compute_step(*arguments))
            losses.append(next(gradients).clone())
            for optimizer in optimizers:
                optimizer.step(list(islice(gradients, len(optimizer.parameters))), step_learning_rate)
        return torch.stack(losses).mean().item()

    loss_curve: list[float] = []
    for start, stop in pairwise([*range(0, n_steps, -(-n_steps // MAX_LOSS_REPORTS)), n_steps]):
        mean_loss = checkpointer.run_step(train_interval, start, stop)
        if not math.isfinite(mean_loss):
            raise NichelensError(
                f"Training diverged at step {stop} of {n_steps}: the loss is {mean_loss}. Try another seed."
            )
        loss_curve.append(mean_loss)
        progress.report_fraction(stop / n_steps, loss=mean_loss)
    checkpointer.save()
    return loss_curve
