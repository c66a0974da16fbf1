"""The entry points of resolVI: fit a new model, or map a query onto a stored one."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.data.runtime.progress import Progress
from nichelens.models.nn.device import fixed_seed, get_device, single_thread, to_device
from nichelens.models.resolvi.admixture_removal import remove_admixture
from nichelens.models.resolvi.anchor import AnchorCells
from nichelens.models.resolvi.decoder import GeneDecoder
from nichelens.models.resolvi.gene_pooling import assign_gene_pools, is_pooled, separate_rare_markers, sum_gene_pools
from nichelens.models.resolvi.gene_unpooling import unpool_decoder
from nichelens.models.resolvi.inference import CorrectedCounts, LatentPosterior, correct_counts, infer_latent_posterior
from nichelens.models.resolvi.labels import calibrate_classifier, find_noisy_labels, select_calibration_cells
from nichelens.models.resolvi.mixing_prior import MixingPrior
from nichelens.models.resolvi.output import DenoiseOutput
from nichelens.models.resolvi.query import assign_query_pools, build_query_vae
from nichelens.models.resolvi.training import Trainer
from nichelens.models.resolvi.training_data import TrainingData
from nichelens.models.resolvi.vae import ResolVAE, to_state_dict

DISPERSION = 0.3  # 1 / theta for all genes; a learnt value tends to zero at small library sizes
MAX_POOL_DROPOUT = 0.2  # input dropout, without which the encoder memorises cells from their pooled counts
MAX_DROPOUT_LIBRARY_SIZE = 200  # counts; below this median library size, the dropout is reduced in proportion
# The progress fractions at which the stages end.
ADMIXTURE_END, TRAINING_END, ENCODING_END, UNPOOLING_END = 0.15, 0.75, 0.78, 0.86


@dataclass(frozen=True, eq=False)
class ResolviFit:
    """A trained model and its estimates.

    Attributes
    ----------
    vae, mixing_prior
        The trained model. The VAE has one input and one output per gene pool.
    gene_pools
        The pool index of each gene. Shape (n_genes,).
    decoder
        The output layer, with one row per gene.
    posterior, corrected
        The estimates for all cells.
    n_cell_types, n_anchored_types
        The number of types in the admixture model and of those that the anchor bounds, or 0 if it was not used.
    n_rare_populations
        The number of populations that the search of all cells found.
    losses, n_steps, converged
        The training curve, the number of gradient steps, and whether training converged before its limit.
    noisy_label_mask
        The mask of the labels that were excluded from training, or None if labels were not cleaned. Shape (n_cells,).
    """

    vae: ResolVAE
    mixing_prior: MixingPrior
    gene_pools: np.ndarray
    decoder: GeneDecoder
    posterior: LatentPosterior
    corrected: CorrectedCounts
    n_cell_types: int
    n_anchored_types: int
    n_rare_populations: int
    losses: list[float]
    n_steps: int
    converged: bool
    noisy_label_mask: np.ndarray | None


class _TrainedModel(NamedTuple):
    """The fields of `ResolviFit` that need the trainer and its pooled counts."""

    vae: ResolVAE
    mixing_prior: MixingPrior
    posterior: LatentPosterior
    losses: list[float]
    n_steps: int
    converged: bool


def fit_resolvi(
    data: TrainingData,
    *,
    labels: Groups | None = None,
    anchor: AnchorCells | None = None,
    clean_labels: bool = True,
    poisson: bool = False,
    seed: int = 0,
    progress: Progress,
) -> ResolviFit:
    """Train resolVI on `data` and correct its counts.

    Parameters
    ----------
    data
        The counts, the neighbour graph and the covariates.
    labels
        Cell type labels for semi-supervised training, which may be partly missing. The VAE's warm-up does not use them.
    anchor
        Dissociated cells of the same tissue, which bound the profiles of the admixture model.
    clean_labels
        Whether to exclude the labels that disagree with the unsupervised latent space after the warm-up.
    poisson
        Whether to use the Poisson instead of the negative binomial likelihood.
    seed
        The seed of all random sampling.
    progress
        Receives the stages and losses, and locates the checkpoint.
    """
    rng, noisy_label_mask = np.random.default_rng(seed), None
    with ThreadPoolExecutor(1) as pool:  # a GPU starts while the CPU pools the genes, so all devices get the same pools
        counts = pool.submit(to_device, data.counts)
        gene_pools = assign_gene_pools(data, np.arange(data.n_genes), seed)
    stage = progress.start_stage("Separating cell types", 0, ADMIXTURE_END)
    host_counts, data = data.counts, replace(data, counts=counts.result())
    label_codes = labels.codes if labels else None
    data = remove_admixture(data, gene_pools, label_codes, anchor, seed, stage, host_counts=host_counts)
    gene_pools = separate_rare_markers(data, gene_pools)
    with fixed_seed(seed), single_thread():
        pooled_data = sum_gene_pools(data, gene_pools)
        vae = ResolVAE.from_data(pooled_data, len(labels) if labels else 0, rng).to(get_device())
        vae.dispersion.fill_(0 if poisson else DISPERSION)
        pool_dropout = MAX_POOL_DROPOUT * min(vae.target_library_size.item() / MAX_DROPOUT_LIBRARY_SIZE, 1)
        trainer = Trainer(
            vae,
            MixingPrior.from_coefficients(data.n_sections),
            pooled_data,
            rng,
            progress.start_stage("Training", ADMIXTURE_END, TRAINING_END),
            input_dropout=pool_dropout if is_pooled(gene_pools) else 0,
        )
        trainer.warm_up()
        if labels:
            has_converged, noisy_label_mask = _train_semi_supervised(trainer, labels.codes, clean_labels, seed)
        else:
            has_converged = trainer.train_until_converged()
        trained = _encode_cells(trainer, has_converged, progress)
    del pooled_data, trainer
    return _apply_model(trained, data, gene_pools, seed, progress, noisy_label_mask=noisy_label_mask)


def map_query(
    data: TrainingData,
    reference: DenoiseOutput,
    reference_indices: np.ndarray,
    *,
    anchor: AnchorCells | None = None,
    seed: int = 0,
    progress: Progress,
) -> ResolviFit:
    """Map `data` into the latent space of a stored fit, as in scArches, and correct its counts.

    Parameters
    ----------
    data
        The query.
    reference
        The stored fit, which is not modified.
    reference_indices
        The index of each query gene among the reference's genes, or -1 for a new gene. Shape (n_genes,).
    anchor
        As in `fit_resolvi`.
    seed
        The seed of all random sampling.
    progress
        Receives the stages and losses, and locates the checkpoint.
    """
    rng, is_in_reference = np.random.default_rng(seed), reference_indices >= 0
    reference_pools = np.arange(len(reference.gene_weights)) if reference.gene_pools is None else reference.gene_pools
    matched_pools = np.where(is_in_reference, reference_pools[reference_indices], -1)
    gene_pools, reference_pool_indices = assign_query_pools(data, matched_pools, seed)
    stage = progress.start_stage("Separating cell types", 0, ADMIXTURE_END)
    host_counts, data = data.counts, replace(data, counts=to_device(data.counts))
    data = remove_admixture(data, gene_pools, None, anchor, seed, stage, host_counts=host_counts)
    with fixed_seed(seed), single_thread():
        pooled_data = sum_gene_pools(data, gene_pools)
        vae = build_query_vae(load_vae(reference), reference_pool_indices, pooled_data, rng)
        trainer = Trainer(
            vae,
            MixingPrior.from_coefficients(data.n_sections, np.array(reference.mixing_coefficients)),
            pooled_data,
            rng,
            progress.start_stage("Training", ADMIXTURE_END, TRAINING_END),
            precondition=False,  # rotated updates would change the frozen rows of the output layer
        )
        if vae.output_layer.weight.requires_grad:  # only new genes need the warm-up
            trainer.warm_up()
        has_converged = trainer.train_until_converged()
        trained = _encode_cells(trainer, has_converged, progress)
    del pooled_data, trainer
    frozen_weights = np.where(is_in_reference[:, None], reference.gene_weights[reference_indices], np.float32("nan"))
    return _apply_model(trained, data, gene_pools, seed, progress, frozen_weights=frozen_weights)


def load_vae(fit: DenoiseOutput) -> ResolVAE:
    """Rebuild the VAE of a stored fit, on the CPU."""
    return ResolVAE.from_state_dict(to_state_dict(fit.vae_weights))


def _train_semi_supervised(
    trainer: Trainer, label_codes: np.ndarray, clean_labels: bool, seed: int
) -> tuple[bool, np.ndarray | None]:
    """Continue training with labels after the warm-up. Return whether it converged, and the mask of noisy labels."""
    vae, data, noisy_label_mask = trainer.vae, trainer.data, None
    trainer.label_codes = label_codes.copy()
    if clean_labels:
        noisy_label_mask = trainer.checkpointer.run_step(
            lambda: find_noisy_labels(infer_latent_posterior(vae, data, Progress()).mean, label_codes, seed)
        )
        trainer.label_codes[noisy_label_mask] = -1
    calibration_indices = select_calibration_cells(label_codes, data.nonempty_cells, seed)
    trainer.label_codes[calibration_indices] = -1
    has_converged = trainer.train_until_converged()
    if len(calibration_indices):
        calibrate_classifier(vae, data, calibration_indices, label_codes)
    return has_converged, noisy_label_mask


def _encode_cells(trainer: Trainer, has_converged: bool, progress: Progress) -> _TrainedModel:
    stage = progress.start_stage("Encoding cells", TRAINING_END, ENCODING_END)
    posterior = infer_latent_posterior(trainer.vae, trainer.data, stage)
    return _TrainedModel(
        trainer.vae, trainer.mixing_prior, posterior, trainer.losses, trainer.optimizer.n_steps, has_converged
    )


def _apply_model(
    trained: _TrainedModel,
    data: TrainingData,
    gene_pools: np.ndarray,
    seed: int,
    progress: Progress,
    *,
    frozen_weights: np.ndarray | None = None,
    noisy_label_mask: np.ndarray | None = None,
) -> ResolviFit:
    """Unpool the decoder if necessary, and correct the unpooled `data`."""
    vae, mixing_prior, posterior = trained.vae, trained.mixing_prior, trained.posterior
    decoder, hidden = GeneDecoder.from_vae(vae), posterior.decoder_hidden
    with single_thread():
        if is_pooled(gene_pools):
            gc.collect()  # frees the pooled counts, which the trainer holds in a reference cycle with its checkpointer
            stage = progress.start_stage("Fitting per-gene weights", ENCODING_END, UNPOOLING_END)
            decoder = unpool_decoder(decoder, gene_pools, mixing_prior, data, hidden, frozen_weights, seed, stage)
        stage = progress.start_stage("Correcting counts", UNPOOLING_END, 1)
        is_overdispersed = bool(vae.dispersion.any())
        corrected = correct_counts(decoder, mixing_prior, data, hidden, stage, is_overdispersed=is_overdispersed)
    return ResolviFit(
        vae=vae,
        mixing_prior=mixing_prior,
        gene_pools=gene_pools,
        decoder=decoder,
        posterior=posterior,
        corrected=corrected,
        n_cell_types=data.admixture.n_types if data.admixture else 0,
        n_anchored_types=data.admixture.n_anchored_types if data.admixture else 0,
        n_rare_populations=len(data.admixture.rare_marker_indices) if data.admixture else 0,
        losses=trained.losses,
        n_steps=trained.n_steps,
        converged=trained.converged,
        noisy_label_mask=noisy_label_mask,
    )
