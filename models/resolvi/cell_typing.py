"""Assign cells to coarse types before any correction, from their labels or by graph clustering.

The types must not split cells by their contamination. They are therefore few, and are found on standardized genes, on
which a few abundant transcripts from a neighbour weigh less than the many rare markers of the cell itself.
"""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, sparse, special
from scipy.cluster.vq import kmeans2

from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.analysis.embedding.clustering import cluster_leiden
from nichelens.models.analysis.embedding.pca import log_normalize
from nichelens.models.analysis.expression.normalization import compute_median_library_size
from nichelens.models.resolvi.training_data import TrainingData
from nichelens.models.stats.arrays import build_one_hot, scale_block_size, to_host_csr
from nichelens.models.stats.sampling import subsample_indices

MAX_SAMPLED_CELLS = 20_000
EXTRA_CELLS_PER_LABEL = 50  # so that the sample contains every rare label
N_COMPONENTS = 30
MAX_Z_SCORE = 10.0
CLUSTER_RESOLUTION = 0.5
MIN_RELATIVE_LABELLED_FRACTION = 0.2  # of the overall fraction; a cluster with fewer labels is a type that lacks one
WEIGHT_DECAY = 0.08  # precision of the Gaussian prior on the classifier's weights, for features of unit length
CLASS_BALANCE = 0.3  # exponent of the inverse class size in the weights of the training cells
MAX_CLASSIFIER_ITERATIONS = 40
ASSUMED_LABEL_NOISE = 0.05  # in training, so that wrong labels do not flatten the probabilities
MIN_LABEL_NOISE, MAX_CONTRADICTED_PROBABILITY = 0.002, 0.02
N_CANDIDATE_TYPES = 3
N_CANDIDATES = N_CANDIDATE_TYPES + 1  # the last is the most probable type again, with its second nearest metacell
SECOND_METACELL_PROBABILITY = 0.3  # that a cell belongs to the second nearest metacell of its type
MIN_CANDIDATE_PROBABILITY = 1e-3
METACELL_SIZE_SCALE = 14  # a type with n sampled cells has sqrt(n / METACELL_SIZE_SCALE) metacells
MAX_CHUNK_ELEMENTS = 4_000_000  # n_cells * n_metacells
ELEMENTS_PER_ENTRY = 4  # the temporary values per non-zero count of a chunk that is embedded


@dataclass(frozen=True, eq=False)
class TypeCandidates:
    """The most probable types of each cell, and its nearest metacell within each of them.

    Attributes
    ----------
    types, metacells
        The candidates, of which the first is the most probable. Shape (n_cells, N_CANDIDATES).
    probabilities
        The probability of each candidate. It is 0 for padding. Shape (n_cells, N_CANDIDATES).
    """

    types: np.ndarray
    metacells: np.ndarray
    probabilities: np.ndarray


class CellTypeClassifier:
    """Define types on a sample of cells, and divide each type into metacells by k-means.

    Parameters
    ----------
    data
        The unpooled data.
    gene_pools
        The pool index of each gene. The types are found on the pools. Shape (n_genes,).
    cell_indices
        The sorted indices of non-empty cells with the same gene panel. Other cells get no candidates.
    label_codes
        The labels, with -1 for unlabelled cells. Shape (n_cells,).
    seed
        The seed of the sample and of the clustering.

    Attributes
    ----------
    sampled_indices
        The sorted indices of the cells on which the types are defined.
    n_types
        The number of labels, plus the number of clusters that lack one.
    metacell_types
        The type of each metacell. Shape (n_metacells,).
    features
        The embedding of the cells, on the device of the counts. Shape (len(cell_indices), n_components).
    """

    def __init__(
        self,
        data: TrainingData,
        gene_pools: np.ndarray,
        cell_indices: np.ndarray,
        label_codes: np.ndarray,
        seed: int,
    ) -> None:
        counts, self.cell_indices = data.counts, cell_indices
        self.sampled_indices = sampled_indices = _sample_cells(cell_indices, label_codes, seed)
        sampled_counts = to_host_csr(counts[sampled_indices])  # so that every device finds the same types
        embedding = _Embedding(sampled_counts, gene_pools)
        features = embedding.transform(sampled_counts)
        clusters = cluster_leiden(features, resolution=CLUSTER_RESOLUTION, seed=seed, refine=False)
        training_codes = _add_unlabelled_types(label_codes[sampled_indices], clusters)
        is_training_cell = training_codes >= 0
        # Types are numbered by first appearance, so that the fit does not depend on the names of the labels.
        training_types, type_labels = pd.factorize(training_codes[is_training_cell])
        self.n_types = len(type_labels)
        self._label_types = np.where(label_codes >= 0, pd.Index(type_labels).get_indexer(pd.Index(label_codes)), -1)
        noise_rates = ASSUMED_LABEL_NOISE * (label_codes[sampled_indices[is_training_cell]] >= 0)
        self._regression = _LogisticRegression(features[is_training_cell], training_types, noise_rates)
        self._label_odds = _estimate_label_odds(self._regression.predict(features), self._label_types[sampled_indices])
        sampled_types = self._predict_types(features, sampled_indices, use_labels=True).argmax(axis=1)
        self._centroids, self.metacell_types = _find_metacells(features, sampled_types, self.n_types, seed)

        self.features = data.allocate_array((len(cell_indices), features.shape[1]))

        def embed_chunk(rows: slice) -> None:
            self.features[rows] = embedding.transform(counts[cell_indices[rows]])

        parallel_map(embed_chunk, self._split_rows(counts.nnz / counts.shape[0] * ELEMENTS_PER_ENTRY))

    def list_candidates(self, *, use_labels: bool) -> TypeCandidates:
        """Classify all cells. With `use_labels`, a cell's own label is strong but not conclusive evidence."""
        shape = len(self._label_types), N_CANDIDATES
        types, metacells = np.zeros((2, *shape), np.int32)
        probabilities = np.zeros(shape, np.float32)

        def classify_chunk(chunk: slice) -> None:
            indices, features = self.cell_indices[chunk], self.features[chunk]
            rows = np.arange(len(indices))
            type_probabilities = self._predict_types(features, indices, use_labels=use_labels)
            distances = np.square(self._centroids).sum(axis=1) - 2 * features @ self._centroids.T

            def find_nearest_metacells(cell_types: np.ndarray) -> np.ndarray:
                is_of_type = self.metacell_types == np.asarray(cell_types, like=distances)[:, None]
                return np.where(is_of_type, distances, np.inf).argmin(axis=1)

            for rank in range(N_CANDIDATE_TYPES):
                types[indices, rank] = best_types = type_probabilities.argmax(axis=1)
                probabilities[indices, rank] = type_probabilities[rows, best_types]
                metacells[indices, rank] = find_nearest_metacells(best_types)
                type_probabilities[rows, best_types] = 0
            distances[rows, metacells[indices, 0]] += 100  # exceeds any distance between unit vectors
            metacells[indices, -1] = find_nearest_metacells(types[indices, 0])

        parallel_map(classify_chunk, self._split_rows(len(self._centroids)))
        probabilities[:, 1:][probabilities[:, 1:] < MIN_CANDIDATE_PROBABILITY] = 0
        types[:, -1], probabilities[:, -1] = types[:, 0], SECOND_METACELL_PROBABILITY * probabilities[:, 0]
        probabilities[:, 0] *= 1 - SECOND_METACELL_PROBABILITY
        return TypeCandidates(types, metacells, probabilities)

    def _split_rows(self, elements_per_cell: float) -> list[slice]:
        """Split the rows of `features` into chunks of at most about `MAX_CHUNK_ELEMENTS`."""
        chunk_size = math.ceil(scale_block_size(MAX_CHUNK_ELEMENTS, self.features) / elements_per_cell)
        return [slice(start, start + chunk_size) for start in range(0, len(self.cell_indices), chunk_size)]

    def _predict_types(self, features: np.ndarray, indices: np.ndarray, *, use_labels: bool) -> np.ndarray:
        odds = self._regression.predict(features)
        if use_labels:
            labelled_rows = np.flatnonzero(self._label_types[indices] >= 0)
            odds[labelled_rows, self._label_types[indices[labelled_rows]]] *= self._label_odds
        return odds / odds.sum(axis=1, keepdims=True)


class _Embedding:
    """A PCA of standardized, log-normalized counts. The scores of each cell are scaled to unit length."""

    def __init__(self, counts: sparse.csr_array, gene_pools: np.ndarray) -> None:
        self.pool_matrix = build_one_hot(gene_pools, gene_pools.max() + 1)
        self.target_sum = compute_median_library_size(counts.sum(axis=1))
        log_values = log_normalize(counts @ self.pool_matrix, "counts", self.target_sum).toarray()
        mean, std = log_values.mean(axis=0), log_values.std(axis=0) + 1e-3
        self.max_values = mean + MAX_Z_SCORE * std
        z_scores = np.minimum((log_values - mean) / std, MAX_Z_SCORE)
        eigenvectors = np.linalg.eigh((z_scores.T @ z_scores).astype(np.float64))[1]
        self.loadings = (eigenvectors[:, ::-1][:, :N_COMPONENTS] / std[:, None]).astype(np.float32)
        self.offsets = mean @ self.loadings

    def transform(self, counts: sparse.csr_array) -> np.ndarray:
        log_values = log_normalize(counts @ self.pool_matrix, "counts", self.target_sum)
        max_values = np.asarray(self.max_values, like=log_values.data)[log_values.indices]
        np.minimum(log_values.data, max_values, out=log_values.data)
        scores = log_values @ self.loadings - self.offsets
        return scores / (np.linalg.norm(scores, axis=1, keepdims=True) + np.float32(1e-6))


class _LogisticRegression:
    """A multinomial logistic regression in which each of `codes` is random with its probability in `noise_rates`."""

    def __init__(self, features: np.ndarray, codes: np.ndarray, noise_rates: np.ndarray) -> None:
        n_cells, n_classes = len(codes), codes.max() + 1
        cell_weights = np.bincount(codes)[codes] ** -CLASS_BALANCE
        cell_weights /= cell_weights.mean()
        design = np.vstack([features.T, np.full(n_cells, 0.5, np.float32)])

        def compute_loss_and_gradient(flat_weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits = flat_weights.reshape(n_classes, -1).astype(np.float32) @ design
            residuals = special.softmax(logits, axis=0)
            true_entries = codes, np.arange(n_cells)
            correct_probabilities = (1 - noise_rates) * residuals[true_entries] + 1e-30
            likelihoods = correct_probabilities + noise_rates / n_classes
            residuals[true_entries] -= 1
            residuals *= cell_weights * correct_probabilities / likelihoods
            loss, gradient = -cell_weights @ np.log(likelihoods), (residuals @ design.T).ravel()
            return loss + WEIGHT_DECAY * flat_weights @ flat_weights / 2, gradient + WEIGHT_DECAY * flat_weights

        solution = optimize.minimize(
            compute_loss_and_gradient,
            np.zeros(n_classes * len(design)),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": MAX_CLASSIFIER_ITERATIONS},
        )
        self.weights = solution.x.reshape(n_classes, -1).astype(np.float32)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return the (n_cells, n_classes) probabilities."""
        return special.softmax(np.asarray(features @ self.weights[:, :-1].T) + 0.5 * self.weights[:, -1], axis=1)


def _sample_cells(cell_indices: np.ndarray, label_codes: np.ndarray, seed: int) -> np.ndarray:
    samples = [subsample_indices(cell_indices, MAX_SAMPLED_CELLS, seed)]
    labelled_indices = pd.Series(cell_indices[label_codes[cell_indices] >= 0])
    for _, indices in labelled_indices.groupby(label_codes[labelled_indices]):
        samples.append(subsample_indices(indices.to_numpy(), EXTRA_CELLS_PER_LABEL, seed))
    return np.unique(np.concatenate(samples))


def _add_unlabelled_types(label_codes: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return `label_codes`, with a new code in place of -1 in each cluster that has almost no labels."""
    is_labelled = label_codes >= 0
    labelled_fractions = np.bincount(clusters, is_labelled) / np.bincount(clusters)
    lacks_label = labelled_fractions <= MIN_RELATIVE_LABELLED_FRACTION * is_labelled.mean()
    return np.where(~is_labelled & lacks_label[clusters], label_codes.max() + 1 + clusters, label_codes)


def _estimate_label_odds(probabilities: np.ndarray, label_types: np.ndarray) -> float:
    """Return the likelihood ratio of a label, from the fraction of labels that the classifier contradicts."""
    rows = np.flatnonzero(label_types >= 0)
    n_contradicted = np.count_nonzero(probabilities[rows, label_types[rows]] < MAX_CONTRADICTED_PROBABILITY)
    noise_rate = np.clip(n_contradicted / max(len(rows), 1), MIN_LABEL_NOISE, 0.5)
    return float((1 - noise_rate) / noise_rate * probabilities.shape[1])


def _find_metacells(features: np.ndarray, types: np.ndarray, n_types: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n_metacells, n_components) centroids and their types. Every type has at least one."""
    rng, centroids = np.random.default_rng(seed), []
    for type_code in range(n_types):
        points = features[types == type_code]
        n_metacells = int(np.sqrt(len(np.unique(points[:, 0])) / METACELL_SIZE_SCALE))
        if n_metacells < 2:
            centroids.append(points.sum(axis=0, keepdims=True) / max(len(points), 1))
            continue
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty cluster is harmless
            centroids.append(kmeans2(points, n_metacells, minit="++", rng=rng)[0])
    return np.concatenate(centroids).astype(np.float32), np.repeat(np.arange(n_types), [len(c) for c in centroids])
