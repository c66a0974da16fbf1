"""The published REMAP model for several coordinate systems: a Siamese network that predicts pair distances.

An encoder embeds each cell, and a head maps the absolute difference of two embeddings to the logit of their distance.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from nichelens.data.core.groups import Groups
from nichelens.data.core.neighbours.search import NeighbourTable, find_nearest_neighbours
from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.expression import MAX_SAMPLE_CELLS, ExpressionMatrix
from nichelens.models.alignment.states import ExpressionStates
from nichelens.models.nn.device import to_tensor
from nichelens.models.nn.mlp import (
    Weights,
    build_mlp,
    forward_mixed_precision,
    get_weights,
    load_mlp,
    predict_batched,
)
from nichelens.models.nn.training import train_adamw
from nichelens.models.remap.inputs.query import MappingQuery
from nichelens.models.remap.inputs.reference import SpatialReference
from nichelens.models.remap.model.distance_embedding import EMBEDDING_DIMENSIONS
from nichelens.models.remap.model.mds import embed_with_mds
from nichelens.models.remap.model.prediction import TABLE_NEIGHBOURS, Prediction, create_empty_table
from nichelens.models.remap.paper.features import DROPOUT, HIDDEN_SIZES, FeatureExtractor
from nichelens.models.stats.blocks import split_into_blocks
from nichelens.models.stats.dense_pca import fit_pca
from nichelens.models.stats.distances import compute_squared_distances

GRID_SIZE = 50  # bins per axis; training uses one cell from each bin
# The maximum numbers of cells on which the section weights are estimated.
MAX_WEIGHT_CELLS_PER_SECTION, MAX_WEIGHT_REFERENCE_CELLS, MAX_WEIGHT_QUERY_CELLS = 1000, 20_000, 2000
HEAD_HIDDEN_SIZES = (64, 32)
INPUT_DROPOUT = 0.5  # high, because the encoder would overfit the few cells that the grid retains
N_STEPS, BATCH_SIZE, LEARNING_RATE = 2000, 256, 4e-3
PAIRS_PER_CELL = 8  # within a minibatch
CANDIDATE_FRACTION, MAX_CANDIDATES = 0.1, 500  # cells of a specimen that are scored as a cell's neighbours
BLOCK_SIZE = 64  # cells whose pairs are scored at a time


@dataclass(frozen=True, eq=False)
class PairDistanceModel:
    """A `MappingModel` that predicts the distance between two cells.

    Attributes
    ----------
    states
        The reference's expression states, to which a query is aligned.
    max_distance
        The distance, in the reference's unit, that corresponds to a sigmoid output of 1.
    n_axes
        The number of axes of the reference's positions.
    """

    states: ExpressionStates
    feature_extractor: FeatureExtractor
    encoder: Weights
    head: Weights
    max_distance: float
    n_axes: int

    @cached_property
    def _encoder_network(self) -> nn.Module:
        return load_mlp(self.encoder)

    @cached_property
    def _head_network(self) -> nn.Module:
        return load_mlp(self.head)

    def encode_cells(self, expression: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """Return the embedding (n_cells, HIDDEN_SIZES[-1]) of the features of `feature_extractor`."""
        return predict_batched(self._encoder_network, np.hstack([expression, covariance]))

    def predict_distances(
        self, embedding: np.ndarray, cell_indices: np.ndarray, partner_indices: np.ndarray
    ) -> np.ndarray:
        """Return the distances (n_cells, k) from `cell_indices` (n_cells,) to `partner_indices` (n_cells, k) or (k,).

        Both index the rows of `embedding`, so a cell is encoded once for all of its pairs.
        """
        partner_indices = np.broadcast_to(partner_indices, (len(cell_indices), partner_indices.shape[-1]))
        logit_blocks = []
        for rows in split_into_blocks(np.arange(len(cell_indices)), BLOCK_SIZE):
            differences = np.abs(embedding[partner_indices[rows]] - embedding[cell_indices[rows], None])
            logits = predict_batched(self._head_network, differences.reshape(-1, embedding.shape[1]))
            logit_blocks.append(logits.reshape(len(rows), -1))
        return self.max_distance * torch.sigmoid(torch.from_numpy(np.vstack(logit_blocks))).numpy()

    def predict_positions(self, expression: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """Return an MDS embedding (n_cells, EMBEDDING_DIMENSIONS) of the predicted distances, for validation."""
        embedding = self.encode_cells(expression, covariance)
        return self._run_mds(embedding, EMBEDDING_DIMENSIONS, np.random.default_rng(0))

    def predict(
        self,
        query: MappingQuery,
        *,
        n_samples: int,
        rng: np.random.Generator,
        progress: Progress,
    ) -> Prediction:
        blocks = self.feature_extractor.iter_query_features(query.expression, rng)
        embedding = np.vstack([self.encode_cells(expression, covariance) for _, expression, covariance in blocks])
        progress.report_fraction(0.3)
        positions = self._run_mds(embedding, self.n_axes, rng)
        neighbour_table = self._build_neighbour_table(embedding, query.specimens, rng)
        return Prediction(positions, is_distance_based=True, neighbour_table=neighbour_table)

    def _run_mds(self, embedding: np.ndarray, n_axes: int, rng: np.random.Generator) -> np.ndarray:
        return embed_with_mds(partial(self.predict_distances, embedding), len(embedding), n_axes, rng)

    def _build_neighbour_table(
        self, embedding: np.ndarray, specimens: Groups, rng: np.random.Generator
    ) -> NeighbourTable:
        """Rank each cell's nearest cells in `embedding` by predicted distance. The cost is linear in the cell count."""
        n_candidates = int(np.clip(CANDIDATE_FRACTION * specimens.sizes.max(), 2 * TABLE_NEIGHBOURS, MAX_CANDIDATES))
        sample = embedding[:: math.ceil(len(embedding) / MAX_SAMPLE_CELLS)]
        scores = embedding @ fit_pca(sample, EMBEDDING_DIMENSIONS, rng)[0]
        table = create_empty_table(1, len(embedding))
        for block in find_nearest_neighbours(scores, specimens, n_candidates):
            distances = self.predict_distances(embedding, block.cells, block.indices)
            distances = np.where(block.indices < 0, np.inf, distances)
            nearest_indices = np.argsort(distances, axis=1)[:, :TABLE_NEIGHBOURS]
            table.indices[0, block.cells] = np.take_along_axis(block.indices, nearest_indices, axis=1)
            table.distances[0, block.cells] = np.take_along_axis(distances, nearest_indices, axis=1)
        return table


def compute_section_weights(section_samples: list[np.ndarray], query_sample: np.ndarray) -> np.ndarray:
    """Return each section's fraction of the query cells' nearest neighbours in expression space.

    All samples have the shape (n_cells, n_genes). Every section contributes equally many cells.
    """
    sample_size = min(map(len, section_samples))
    k, pooled_sample = max(1, sample_size // 10), np.vstack([sample[:sample_size] for sample in section_samples])
    nearest_indices = np.argpartition(compute_squared_distances(query_sample, pooled_sample), k - 1, axis=1)[:, :k]
    return np.bincount(nearest_indices.ravel() // sample_size, minlength=len(section_samples)) / nearest_indices.size


def subsample_on_grid(positions: np.ndarray, library_sizes: np.ndarray) -> np.ndarray:
    """Return the index of the cell with the largest library size in each occupied bin of a regular grid."""
    grid_coordinates = GRID_SIZE * (positions - positions.min(axis=0)) / (np.ptp(positions, axis=0) + 1e-30)
    bins = np.minimum(grid_coordinates, GRID_SIZE - 1).astype(int)
    order = np.argsort(-library_sizes, kind="stable")
    return order[np.unique(bins[order], axis=0, return_index=True)[1]]


def fit_pair_distance_model(
    reference: SpatialReference,
    query: ExpressionMatrix,
    states: ExpressionStates,
    feature_extractor: FeatureExtractor,
    *,
    step_multiplier: float,
    rng: np.random.Generator,
    progress: Progress,
) -> PairDistanceModel:
    """Train on pairs of cells within the sections of `reference`, weighting sections by similarity to `query`."""
    section_rows = [rows for rows in reference.coordinate_systems.iter_members() if len(rows)]
    section_weights = _estimate_section_weights(reference.expression, section_rows, query, feature_extractor, rng)
    library_sizes = reference.expression.compute_library_sizes()
    training_rows = [rows[subsample_on_grid(reference.positions[rows], library_sizes[rows])] for rows in section_rows]
    # Training reads ENVI's estimate, as prediction does: this model has no later round that would correct it.
    section_features = [
        np.hstack([feature_extractor.standardize_expression(counts), feature_extractor.estimate_covariance(counts)])
        for counts in map(reference.expression.read_rows, training_rows)
    ]
    extent = max(float(np.ptp(reference.positions[rows], axis=0).max()) for rows in section_rows)
    n_axes = reference.positions.shape[1]
    max_distance = extent * np.sqrt(n_axes)
    # Sampling a section in proportion to its weight times its pair count gives the published loss in expectation.
    sampling_weights = (section_weights + 1e-9) * np.array([len(rows) for rows in training_rows]) ** 2
    encoder = build_mlp([section_features[0].shape[1], *HIDDEN_SIZES], input_dropout=INPUT_DROPOUT)
    head = _build_monotonic_head()

    def compute_loss(step: int) -> torch.Tensor:
        section_index = rng.choice(len(section_rows), p=sampling_weights / sampling_weights.sum())
        batch_rows = rng.permutation(len(training_rows[section_index]))[:BATCH_SIZE]
        embedding = forward_mixed_precision(encoder, to_tensor(section_features[section_index][batch_rows]))
        positions = reference.positions[training_rows[section_index][batch_rows]]
        shifts = range(1, PAIRS_PER_CELL + 1)
        differences = torch.vstack([(embedding - embedding.roll(shift, 0)).abs() for shift in shifts])
        distances = [np.linalg.norm(positions - np.roll(positions, shift, 0), axis=1) for shift in shifts]
        predicted_distances = forward_mixed_precision(head, differences)[:, 0].sigmoid()
        return functional.mse_loss(predicted_distances, to_tensor(np.concatenate(distances) / max_distance))

    train_adamw(
        nn.ModuleList([encoder, head]).parameters(),
        compute_loss,
        n_steps=max(1, round(step_multiplier * N_STEPS)),
        learning_rate=LEARNING_RATE,
        random_state=rng,
        progress=progress,
    )
    encoder_weights, head_weights = get_weights(encoder), get_weights(head)
    return PairDistanceModel(states, feature_extractor, encoder_weights, head_weights, float(max_distance), n_axes)


def _estimate_section_weights(
    reference_expression: ExpressionMatrix,
    section_rows: list[np.ndarray],
    query: ExpressionMatrix,
    feature_extractor: FeatureExtractor,
    rng: np.random.Generator,
) -> np.ndarray:
    """Apply `compute_section_weights` to random samples of the sections and of the Harmony-corrected query."""
    sample_size = min(MAX_WEIGHT_CELLS_PER_SECTION, MAX_WEIGHT_REFERENCE_CELLS // len(section_rows))
    section_samples = [
        feature_extractor.standardize_expression(reference_expression.select_rows(rows).sample_rows(rng, sample_size))
        for rows in section_rows
    ]
    query_subset = query.select_rows(rng.permutation(len(query))[:MAX_WEIGHT_QUERY_CELLS])
    _, query_sample, _ = next(feature_extractor.iter_query_features(query_subset, rng))
    return compute_section_weights(section_samples, query_sample)


@torch.no_grad()
def _build_monotonic_head() -> nn.Module:
    """Initialize the head so that its output increases with every input.

    Random pairs are rarely close, so training alone would not teach it that small differences mean short distances.
    """
    head = build_mlp([HIDDEN_SIZES[-1], *HEAD_HIDDEN_SIZES, 1], dropout=DROPOUT)
    layers = [layer for layer in head if isinstance(layer, nn.Linear)]
    for layer in layers:
        layer.weight.abs_().mul_(0.5)
        layer.bias.fill_(-3 if layer is layers[-1] else 0)
    return head
