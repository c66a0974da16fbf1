"""Label handling for semi-supervised training: detection of noisy labels, and calibration of the classifier."""

import numpy as np
import pandas as pd
import torch

from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.nn.device import to_device, view_as_tensor
from nichelens.models.resolvi.training_data import TrainingData
from nichelens.models.resolvi.vae import ResolVAE, compute_sigma_points
from nichelens.models.stats.arrays import scale_block_size
from nichelens.models.stats.sampling import subsample_indices

N_VOTING_NEIGHBOURS = 20
MAX_LANDMARKS = 10_000  # cells among which the neighbours are searched
EXTRA_LANDMARKS_PER_LABEL = 50  # so that rare labels are represented
MIN_RELATIVE_AGREEMENT = 0.4  # fraction of the label's median neighbour agreement, below which a label is noisy
CHUNK_SIZE = 1024  # cells per distance matrix
CALIBRATION_FRACTION = 0.15  # fraction of the labelled cells that is held out for calibration
MIN_CALIBRATION_CELLS, MAX_CALIBRATION_CELLS = 30, 3000
MIN_LABEL_SIZE_TO_HOLD_OUT = 20  # cells; a rarer label is used entirely for training
# The search grid of `calibrate_classifier`.
INVERSE_TEMPERATURES = np.geomspace(0.2, 1.5, 20)
LABEL_NOISE_RATES = np.geomspace(0.001, 0.3, 12)


def find_noisy_labels(latent: np.ndarray, label_codes: np.ndarray, seed: int) -> np.ndarray:
    """Find the cells whose label disagrees with their nearest neighbours in the latent space.

    Agreement is compared with the median of the same label, so rare and poorly separated cell types are not flagged.

    Parameters
    ----------
    latent
        The posterior means from unsupervised training. NaN rows are skipped. Shape (n_cells, N_LATENT).
    label_codes
        The labels, with -1 for unlabelled cells. Shape (n_cells,).
    seed
        The seed of the landmark sample.

    Returns
    -------
    A boolean mask of shape (n_cells,).
    """
    cell_indices = np.flatnonzero((label_codes >= 0) & np.isfinite(latent[:, 0]))
    is_noisy = np.zeros(len(label_codes), bool)
    if len(cell_indices) < 2:
        return is_noisy
    stratified_samples = [
        subsample_indices(cell_indices[label_codes[cell_indices] == code], EXTRA_LANDMARKS_PER_LABEL, seed)
        for code in np.unique(label_codes[cell_indices])
    ]
    landmark_indices = np.union1d(
        subsample_indices(cell_indices, MAX_LANDMARKS, seed), np.concatenate(stratified_samples)
    )
    latent = to_device(latent)
    landmark_latent = view_as_tensor(latent[landmark_indices])
    squared_norms, n_neighbours = landmark_latent.square().sum(1), min(N_VOTING_NEIGHBOURS + 1, len(landmark_indices))

    def compute_agreement(chunk_indices: np.ndarray) -> np.ndarray:
        # Squared distances without the query's squared norm, which does not affect the ranking.
        distances = torch.addmm(squared_norms, view_as_tensor(latent[chunk_indices]), landmark_latent.T, alpha=-2)
        neighbour_indices = landmark_indices[distances.topk(n_neighbours, largest=False).indices.cpu().numpy()]
        is_other_cell = neighbour_indices != chunk_indices[:, None]
        has_same_label = is_other_cell & (label_codes[neighbour_indices] == label_codes[chunk_indices, None])
        return has_same_label.sum(axis=1) / is_other_cell.sum(axis=1)

    chunks = np.array_split(cell_indices, -(-len(cell_indices) // scale_block_size(CHUNK_SIZE, latent)))
    agreement = pd.Series(np.concatenate(parallel_map(compute_agreement, chunks)))
    is_noisy[cell_indices] = agreement < MIN_RELATIVE_AGREEMENT * agreement.groupby(
        label_codes[cell_indices]
    ).transform("median")
    return is_noisy


def select_calibration_cells(label_codes: np.ndarray, cell_indices: np.ndarray, seed: int) -> np.ndarray:
    """Return the subset of `cell_indices` whose labels are held out of training. It is empty if there are too few."""
    labelled_indices = cell_indices[label_codes[cell_indices] >= 0]
    label_sizes = np.bincount(label_codes[labelled_indices])
    candidate_indices = labelled_indices[label_sizes[label_codes[labelled_indices]] >= MIN_LABEL_SIZE_TO_HOLD_OUT]
    n_cells = min(int(CALIBRATION_FRACTION * len(candidate_indices)), MAX_CALIBRATION_CELLS)
    return (
        subsample_indices(candidate_indices, n_cells, seed)
        if n_cells >= MIN_CALIBRATION_CELLS
        else candidate_indices[:0]
    )


@torch.no_grad()
def calibrate_classifier(vae: ResolVAE, data: TrainingData, cell_indices: np.ndarray, label_codes: np.ndarray) -> None:
    """Apply temperature scaling to the classifier in place, using the held-out cells at `cell_indices`.

    The likelihood allows an unknown fraction of the (n_cells,) `label_codes` to be wrong.
    """
    encoder_inputs = vae.preprocess_counts(data.cleaned_counts[cell_indices], data.design.batch_indices[cell_indices])
    z_samples = compute_sigma_points(*vae.encode(*encoder_inputs))
    logits = torch.stack([vae.compute_label_logits(z) for z in z_samples])  # (n_samples, n_held_out, n_labels)

    def compute_log_likelihood(inverse_temperature: float) -> float:
        probabilities = (inverse_temperature * logits).softmax(2).mean(0).cpu().numpy()
        label_probabilities = probabilities[np.arange(len(cell_indices)), label_codes[cell_indices]]
        return max(
            np.log((1 - noise_rate) * label_probabilities + noise_rate / vae.n_labels).sum()
            for noise_rate in LABEL_NOISE_RATES
        )

    vae.classifier_weights.mul_(max(INVERSE_TEMPERATURES, key=compute_log_likelihood))
