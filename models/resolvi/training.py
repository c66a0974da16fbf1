"""The training loop, which alternates between the mixing prior, the mixture weights and the VAE."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.nn.checkpoints import Checkpointer
from nichelens.models.nn.graphs import GraphedFunction
from nichelens.models.nn.minibatches import MinibatchSampler
from nichelens.models.nn.mlp import Dropout
from nichelens.models.nn.soap import Soap
from nichelens.models.resolvi.attribution import SourceProfiles
from nichelens.models.resolvi.mixing_prior import MixingPrior
from nichelens.models.resolvi.objective import Objective, estimate_kl_divergence
from nichelens.models.resolvi.subgraph import CellSubgraph
from nichelens.models.resolvi.training_data import TrainingData
from nichelens.models.resolvi.training_tensors import (
    TrainingTensors,
    build_training_tensors,
    rescale_contamination,
    update_sources,
)
from nichelens.models.resolvi.vae import ResolVAE, to_state_dict
from nichelens.models.stats.arrays import is_on_device

MINIBATCH_SIZE = 256  # cells
LEARNING_RATE = 1e-2
PRIOR_LR_MULTIPLIER = 4.0  # for the latent prior and the classifier
BASE_STEPS_PER_ROUND = 100  # for 4,000 to 10,000 cells
N_WARM_UP_ROUNDS = 3
WARM_UP_CONTAMINATION = 0.25  # the median contaminating fraction during the warm-up
MAX_CONSTANT_LR_ROUNDS = 12
N_DECAY_ROUNDS = 2
CONVERGENCE_TOLERANCE = 0.002  # nats per count per round
MIN_EVALUATION_CELLS, MIN_EVALUATION_ENTRIES = 2500, 160_000  # size of the sample on which the mixing prior is fitted
MAX_POSTERIOR_STD_FACTOR = 0.8
EPOCHS_PER_SUBGRAPH = 3  # for data that does not fit into one subgraph
LOG_INTERVAL = 10  # steps


class Trainer:
    """Train a VAE and a mixing prior in rounds. Call `warm_up` and then `train_until_converged`.

    A round estimates the contamination of each cell with the current model and holds it fixed. The VAE then takes
    `steps_per_round` gradient steps on the expected true counts. After the warm-up, the coefficients of the mixing
    prior are refitted between rounds.

    Parameters
    ----------
    vae
        The model, which is trained in place. Parameters that do not require gradients stay frozen.
    mixing_prior
        The initial mixing prior. The attribute of this name holds the current one.
    data
        The training data, with the same genes or gene pools as `vae`.
    rng
        The generator for patches and minibatches.
    progress
        Receives the losses, and locates the checkpoint.
    precondition
        Whether weight matrices are optimized with SOAP instead of Adam.
    input_dropout
        The dropout probability of the encoder's input.

    Attributes
    ----------
    label_codes
        The labels with -1 for unlabelled cells. Training is semi-supervised once this is set. Shape (n_cells,).
    losses
        The negative ELBO in nats per count, at every `LOG_INTERVAL`-th step.
    """

    def __init__(
        self,
        vae: ResolVAE,
        mixing_prior: MixingPrior,
        data: TrainingData,
        rng: np.random.Generator,
        progress: Progress,
        *,
        precondition: bool = True,
        input_dropout: float = 0.0,
    ) -> None:
        self.vae, self.mixing_prior, self.data, self.rng, self.progress = vae, mixing_prior, data, rng, progress
        self.label_codes: np.ndarray | None = None
        self.losses: list[float] = []
        self._progress_fraction = 0.0

        # The number of steps grows sublinearly with the number of cells, within bounds.
        n_cells = len(data.nonempty_cells)
        step_scale = np.clip((n_cells / 4000) ** 0.5, 0.3, 1) * np.clip((n_cells / 10_000) ** 0.4, 1, 5)
        self.steps_per_round = int(BASE_STEPS_PER_ROUND * step_scale)
        # Expression decoded at the posterior mean is too sparse, and the mixing prior compensates with background. On
        # small datasets that offsets the encoder's overfitting. On large ones it is averaged over the posterior.
        self._posterior_std_factor = float(np.clip(np.log2(step_scale), 0, MAX_POSTERIOR_STD_FACTOR))

        n_evaluation_cells = max(
            MIN_EVALUATION_CELLS * max(step_scale, 1), MIN_EVALUATION_ENTRIES * n_cells / data.counts.nnz
        )
        evaluation_cells = data.sample_patches(min(int(n_evaluation_cells), data.max_subgraph_cells), rng, n_hops=1)
        self._evaluation_sources = SourceProfiles(CellSubgraph(data, evaluation_cells))
        fits_one_subgraph = n_cells <= data.max_subgraph_cells
        self._full_sources = SourceProfiles(CellSubgraph(data, data.nonempty_cells)) if fits_one_subgraph else None
        self.optimizer = _build_optimizer(vae, precondition)
        objective = Objective(vae, self.optimizer.parameters, Dropout(input_dropout), n_cells)
        # Everything in `state_dict` may change only inside `checkpointer.run_step`.
        self.checkpointer = Checkpointer(progress, self, [vae.input_layer.weight, data.n_measured_genes])
        self._compute_graphed_gradients = GraphedFunction(objective.compute_gradients)

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.vae.to_stored_weights(),
            "optimizer": self.optimizer.state_dict(),
            "rng": self.rng.bit_generator.state,
            "prior_coefficients": self.mixing_prior.coefficients,
            "prior_section_offsets": self.mixing_prior.section_offsets,
            "losses": self.losses,
            "progress": self._progress_fraction,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.vae.load_state_dict(to_state_dict(state["network"]))
        self.optimizer.load_state_dict(state["optimizer"])
        self.rng.bit_generator.state = state["rng"]
        self.mixing_prior = MixingPrior(state["prior_coefficients"], state["prior_section_offsets"])
        self.losses, self._progress_fraction = state["losses"], state["progress"]

    # Schedule

    def warm_up(self) -> None:
        """Increase the learning rate and the KL weight, with contamination fixed at a high level.

        A decoder that has learnt a cell type's usual contamination as true expression never unlearns it. A decoder
        that lacks a true gene soon learns it from cells whose neighbours do not express that gene.
        """
        n_rounds = N_WARM_UP_ROUNDS
        schedule = np.linspace(0, 1, n_rounds * self.steps_per_round + 1)[1:].reshape(n_rounds, -1)
        for index, elapsed_fractions in enumerate(schedule):
            self.checkpointer.run_step(
                self._train_round,
                lr_factors=np.minimum(10 * elapsed_fractions, 1),
                kl_weights=0.1 + 0.9 * elapsed_fractions,
                n_later_steps=schedule[index + 1 :].size + (N_DECAY_ROUNDS + 2) * self.steps_per_round,
                fixed_contamination=WARM_UP_CONTAMINATION,
            )

    def train_until_converged(self) -> bool:
        """Train at a constant learning rate until the score plateaus, then decay the learning rate to zero.

        Return False if the score was still improving after `MAX_CONSTANT_LR_ROUNDS` rounds.
        """
        run_step, ones = self.checkpointer.run_step, np.ones(self.steps_per_round)
        scores, has_converged = [run_step(self._refit_prior_and_evaluate)], False
        while not has_converged and len(scores) <= MAX_CONSTANT_LR_ROUNDS:
            run_step(self._train_round, ones, ones, (N_DECAY_ROUNDS + 1) * self.steps_per_round)
            scores.append(run_step(self._refit_prior_and_evaluate))
            has_converged = len(scores) > 2 and scores[-1] - scores[-3] < 2 * CONVERGENCE_TOLERANCE
        schedule = np.linspace(1, 0, N_DECAY_ROUNDS * self.steps_per_round, endpoint=False).reshape(N_DECAY_ROUNDS, -1)
        for index, lr_factors in enumerate(schedule):
            run_step(self._train_round, lr_factors, ones, schedule[index + 1 :].size)
            run_step(self._refit_prior_and_evaluate)
        return has_converged

    def _train_round(
        self,
        lr_factors: np.ndarray,
        kl_weights: np.ndarray,
        n_later_steps: int,
        *,
        fixed_contamination: float | None = None,
    ) -> None:
        """Take one gradient step per element of `lr_factors`. `n_later_steps` only scales the progress bar."""
        progress_per_step = (1 - self._progress_fraction) / (len(lr_factors) + n_later_steps)
        minibatches = self._iter_minibatches(len(lr_factors), fixed_contamination)
        for lr_factor, kl_weight, minibatch in zip(lr_factors, kl_weights, minibatches, strict=False):
            should_log_loss = self.optimizer.n_steps % LOG_INTERVAL == 0
            gradients, negative_elbo = self._compute_graphed_gradients(float(kl_weight), should_log_loss, *minibatch)
            self.optimizer.step(gradients, LEARNING_RATE * lr_factor)
            self._progress_fraction += progress_per_step
            if negative_elbo is not None:
                self.losses.append(negative_elbo.item())
                if not math.isfinite(self.losses[-1]):
                    raise NichelensError(
                        f"Training diverged at step {self.optimizer.n_steps}: the loss is {self.losses[-1]}. "
                        "Try another seed."
                    )
                self.progress.report_fraction(min(self._progress_fraction, 1), loss=float(np.mean(self.losses[-4:])))

    @torch.no_grad()
    def _refit_prior_and_evaluate(self) -> float:
        """Refit the mixing prior on the evaluation cells, and return their approximate ELBO in nats per count."""
        sources, subgraph = self._evaluation_sources, self._evaluation_sources.subgraph
        encoded_cells = update_sources(self.vae, sources, self._posterior_std_factor)
        self.mixing_prior = self.mixing_prior.fit_coefficients(subgraph, sources.features, sources.fit_mixtures)
        prior_weights = self.mixing_prior.predict_weights(sources.features)
        entry_rates = sources.fit_mixtures(prior_weights).total_rates
        log_likelihood = (subgraph.entry_counts * np.log(entry_rates)).sum(dtype=float)
        kl_divergence = (
            estimate_kl_divergence(self.vae, encoded_cells.qz_mean, encoded_cells.qz_log_std, None).sum().item()
        )
        return (log_likelihood - kl_divergence) / subgraph.library_sizes.sum()

    # Training data

    def _iter_minibatches(self, n_steps: int, fixed_contamination: float | None) -> Iterator[TrainingTensors]:
        """Yield the minibatches of one round.

        Data that fits into one subgraph is attributed once per round. Larger data is sampled in new random patches
        after every `EPOCHS_PER_SUBGRAPH` epochs. A second thread attributes the next sample with a copy of the VAE,
        while the VAE is trained on the current one.
        """
        n_subgraphs = 1
        if self._full_sources is None:
            n_subgraphs = math.ceil(n_steps * MINIBATCH_SIZE / EPOCHS_PER_SUBGRAPH / self.data.max_subgraph_cells)
        step_counts = np.diff(np.linspace(0, n_steps, min(n_subgraphs, n_steps) + 1).round().astype(int))

        def attribute_sample(vae: ResolVAE, cell_indices: np.ndarray) -> TrainingTensors:
            sources = SourceProfiles(CellSubgraph(self.data, cell_indices))
            return self._build_training_tensors(vae, sources, fixed_contamination)

        def sample_cells(step_count: int) -> np.ndarray:
            return self.data.sample_with_rare_states(step_count * MINIBATCH_SIZE // EPOCHS_PER_SUBGRAPH, self.rng)

        if self._full_sources:
            tensors = self._build_training_tensors(self.vae, self._full_sources, fixed_contamination)
        else:
            tensors = attribute_sample(self.vae, sample_cells(step_counts[0]))
        with ThreadPoolExecutor(1) as pool:
            for step_count, next_step_count in zip_longest(step_counts, step_counts[1:]):
                if next_step_count:
                    next_tensors = pool.submit(attribute_sample, deepcopy(self.vae), sample_cells(next_step_count))
                    if is_on_device(self.data.counts):  # a CUDA graph must not be captured during other work
                        next_tensors.result()
                for rows in islice(MinibatchSampler(len(tensors.counts), MINIBATCH_SIZE, self.rng), step_count):
                    yield tensors.select_rows(rows)
                if next_step_count:
                    tensors = next_tensors.result()

    def _build_training_tensors(
        self, vae: ResolVAE, sources: SourceProfiles, fixed_contamination: float | None
    ) -> TrainingTensors:
        """Estimate the contamination of the target cells. After the warm-up, this also updates the section offsets."""
        subgraph, encoded_cells = sources.subgraph, update_sources(vae, sources, self._posterior_std_factor)
        if fixed_contamination is None and self.data.n_sections > 1:
            self.mixing_prior = self.mixing_prior.fit_section_offsets(subgraph, sources.features, sources.fit_mixtures)
        prior_weights = self.mixing_prior.predict_weights(sources.features)
        if fixed_contamination is not None:
            rescale_contamination(prior_weights, fixed_contamination)
        return build_training_tensors(vae, sources, encoded_cells, prior_weights, self.label_codes)


def _build_optimizer(vae: ResolVAE, precondition: bool) -> Soap:
    parameters = [parameter for parameter in vae.parameters() if parameter.requires_grad and parameter.numel()]
    prior_ids = {id(parameter) for parameter in (*vae.prior.parameters(), vae.classifier_weights)}
    lr_multipliers = [PRIOR_LR_MULTIPLIER if id(parameter) in prior_ids else 1.0 for parameter in parameters]
    matrices = [module.weight for module in vae.modules() if isinstance(module, torch.nn.Linear)]
    return Soap(parameters, lr_multipliers, matrices if precondition else [])
