"""The training data of the tile classifier: targets, augmentation, and thinning to the query's platform."""

from dataclasses import dataclass

import numpy as np
import torch

from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.alignment.features import ExpressionPca
from nichelens.models.alignment.platform_effect import PlatformEffect
from nichelens.models.nn.device import get_device, to_array, to_tensor
from nichelens.models.remap.inputs.covariance import compute_reduced_covariance, find_neighbour_indices
from nichelens.models.remap.inputs.reference import SpatialReference
from nichelens.models.stats.arrays import is_on_device, scale_block_size
from nichelens.models.stats.blocks import split_into_blocks

N_COVARIANCE_COMPONENTS = 32
MAX_NEIGHBOURS = 100  # spatial neighbours over which the covariance is computed
N_DONOR_CANDIDATES = 40  # the nearest cells in space
N_DONORS = 4  # the candidates that are nearest in expression
MAX_SWAP_FRACTION = 0.8  # maximum fraction of a cell's genes that augmentation takes from a donor
MAX_THINNING_RATE = 0.8  # if every gene's rate is above this, counts are scaled instead of thinned binomially


@dataclass(frozen=True, eq=False)
class NeighbourhoodFeatures:
    """The training features that are derived from each reference cell's spatial neighbourhood.

    Attributes
    ----------
    covariance
        The reduced, standardized neighbourhood covariance: the auxiliary target. Shape (n_cells, n_components).
    donor_indices
        The nearby cells with the most similar expression, for augmentation. Shape (n_cells, N_DONORS).
    """

    covariance: np.ndarray
    donor_indices: np.ndarray

    @classmethod
    def from_reference(
        cls, reference: SpatialReference, held_out_rows: np.ndarray, rng: np.random.Generator
    ) -> NeighbourhoodFeatures:
        """Compute the features of all cells. The expression of `held_out_rows` does not enter any covariance."""
        expression = reference.expression
        pca = ExpressionPca.fit(expression.sample_rows(rng), rng)
        scores = np.vstack(
            parallel_map(lambda rows: pca.transform(expression.read_block(rows)), expression.list_block_rows())
        )
        k = int(np.clip(len(reference) // 40, 10, MAX_NEIGHBOURS))
        neighbour_indices = find_neighbour_indices(reference.positions, reference.coordinate_systems, k)
        neighbour_indices = expression.to_device(neighbour_indices)
        donor_indices = np.asarray(_find_donors(scores, neighbour_indices[:, :N_DONOR_CANDIDATES]))
        # With a constant column, the second moments include the neighbourhood's means.
        variables = np.hstack([pca.whiten_partially(scores), np.full((len(scores), 1), 3, np.float32)])
        del scores
        variables[held_out_rows, :-1] = 0  # prevents leakage into the targets of their neighbours
        covariance, _ = compute_reduced_covariance(
            variables, neighbour_indices, max_components=N_COVARIANCE_COMPONENTS, rng=rng
        )
        del variables, neighbour_indices
        covariance -= covariance.mean(axis=0)
        covariance /= np.sqrt(covariance.std(axis=0) + 1e-9)
        covariance /= covariance.std() + 1e-9
        return cls(np.asarray(covariance), donor_indices)


def _find_donors(scores: np.ndarray, candidate_indices: np.ndarray) -> np.ndarray:
    """Return the `N_DONORS` entries of each row of `candidate_indices` that are nearest in PC `scores`."""
    half_squared_norms = (scores**2).sum(axis=1) / 2

    def find_block_donors(rows: np.ndarray) -> np.ndarray:
        candidates = candidate_indices[rows]
        candidate_scores = scores.take(candidates.ravel(), axis=0).reshape(*candidates.shape, -1)
        # This is half the squared distance, less a constant of each row.
        distances = half_squared_norms[candidates] - (candidate_scores @ scores[rows][:, :, None])[:, :, 0]
        return np.take_along_axis(candidates, distances.argsort(axis=1)[:, :N_DONORS], axis=1)

    block_size = scale_block_size(10_000, scores) if is_on_device(scores) else 1000
    return np.vstack(parallel_map(find_block_donors, split_into_blocks(np.arange(len(scores)), block_size)))


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The reference cells with their targets, read as the query's platform would measure them.

    Attributes
    ----------
    label_tiles, label_weights
        The soft label of each cell, from `Tiles.compute_soft_labels`. Shape (n_cells, SOFT_LABEL_TILES).
    """

    expression: ExpressionMatrix
    label_tiles: np.ndarray
    label_weights: np.ndarray
    neighbourhoods: NeighbourhoodFeatures
    platform_effect: PlatformEffect

    @property
    def dropped_fraction(self) -> float:
        """The fraction of the average gene's counts that binomial thinning drops. It is 0 if counts are only scaled."""
        rates = self.platform_effect.thinning_rates
        is_scaled = self.expression.scale != "counts" or rates.min() > MAX_THINNING_RATE
        return 0.0 if is_scaled else float(1 - rates.mean())

    def read_counts(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the thinned counts (n_rows, n_genes) of `rows`, in host memory."""
        return self._thin_counts(self.expression.read_rows(rows), rng)

    def read_augmented_counts(self, rows: np.ndarray, donor_rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the thinned counts (n_rows, n_genes) of `rows`, with a random subset of genes from `donor_rows`.

        The donor's counts are rescaled to the cell's library size. The result is on the device of `expression`.
        """
        counts, donor_counts = self.expression.read_block(rows), self.expression.read_block(donor_rows)
        size_ratios = (counts.sum(axis=1, keepdims=True) / donor_counts.sum(axis=1, keepdims=True)).clip(0.25, 4)
        thresholds = rng.integers(round(256 * MAX_SWAP_FRACTION), size=(len(rows), 1), dtype=np.uint8)
        # One random byte per gene is several times faster than one random float.
        random_bytes = rng.bit_generator.random_raw(-(-counts.size // 8)).view(np.uint8)[: counts.size]
        is_swapped = (np.asarray(random_bytes.reshape(counts.shape), like=counts) < thresholds).astype(np.float32)
        mixed_counts = counts + is_swapped * (donor_counts - counts)
        return self._thin_counts(mixed_counts, rng) * (1 + is_swapped * (size_ratios - 1))

    def _thin_counts(self, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Downsample each gene to the query's detection efficiency."""
        rates = self.platform_effect.thinning_rates
        if not self.dropped_fraction:
            return counts * rates
        if is_on_device(counts) and get_device().type != "mps":  # MPS has no binomial sampler
            return to_array(torch.binomial(to_tensor(counts).floor(), to_tensor(rates).expand(counts.shape)), counts)
        thinned_counts, nonzero_indices = np.zeros(counts.size, np.float32), np.flatnonzero(counts > 0)
        thinned_counts[nonzero_indices] = rng.binomial(
            counts.ravel()[nonzero_indices].astype(np.int64), rates[nonzero_indices % len(rates)]
        )
        return thinned_counts.reshape(counts.shape)
