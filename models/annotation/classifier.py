"""Classify the cells of a query into the cell types of the reference to which it is aligned.

An ensemble of discriminants is trained on the reference, each on a random half of the shared genes. Where the platforms
disagree, so do the members, which makes the mean less confident than held-out reference cells would suggest. A second
discriminant is then self-trained on the query's own principal components, which have no platform effect and include the
genes that the reference lacks.
"""

from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.alignment.aligned_cells import AlignedCells
from nichelens.models.alignment.expression import MAX_SAMPLE_CELLS
from nichelens.models.alignment.matching import pad_and_normalize
from nichelens.models.annotation.discriminant import LinearDiscriminant, fit_to_labels, fit_to_probabilities
from nichelens.models.stats.blocks import split_into_blocks
from nichelens.models.stats.kmeans import fit_kmeans

BLOCK_SIZE = 512  # cells whose features fit in the processor's cache
# A type's prior is its frequency to this power, because the query's mix of types can differ from the reference's.
PRIOR_EXPONENT = 0.4
STATE_WEIGHTS = 0.4, 0.7  # see `AlignedCells.compute_features`; half of the members use each
MAX_COMPONENTS_PER_TYPE, MIN_COMPONENT_CELLS, MAX_COMPONENTS = 4, 40, 200
TYPE_SHRINKAGE, COMPONENT_SHRINKAGE, QUERY_SHRINKAGE = 0.4, 0.7, 0.2
MAX_SELF_TRAINING_CELLS = 30_000
N_SELF_TRAINING_ROUNDS = 2
SHARPENING_EXPONENT = 2  # turns probabilities into soft labels
# The weight of self-training if the ensemble is certain of every cell. It falls with the ensemble's mean probability,
# because training on unreliable labels reinforces their errors.
MAX_SELF_TRAINING_WEIGHT = 0.7


@dataclass(frozen=True, eq=False)
class EnsembleMember:
    """A discriminant on the shared genes `columns`."""

    columns: np.ndarray
    discriminant: LinearDiscriminant

    def predict_columns(self, features: np.ndarray, padding: float) -> np.ndarray:
        """Return the probabilities (n_types, n_cells) of `features` (n_genes, n_cells).

        The logits are those of the points of `normalize_features`, but the normalization follows the product.
        """
        selected_features, weights = features[self.columns], self.discriminant.weights
        padding = float(padding * np.sqrt(len(self.columns) / len(features)))
        logits = weights[:-1].T @ selected_features
        logits += padding * weights[-1:].T
        logits /= np.sqrt(np.einsum("gn,gn->n", selected_features, selected_features) + padding**2)
        return self.discriminant.convert_scores(logits)


@dataclass(frozen=True, eq=False)
class ReferenceEnsemble:
    """The members that were trained on the reference, by the state weight of their features."""

    members: dict[float, list[EnsembleMember]]

    @classmethod
    def fit(
        cls, reference: AlignedCells, labels: Groups, type_sizes: np.ndarray, rng: np.random.Generator
    ) -> ReferenceEnsemble:
        """Fit to `reference`. The arguments are those of `LabelClassifier.fit`."""
        order, priors = rng.permutation(len(reference)), compute_priors(type_sizes)
        component_codes, component_types = _split_types(reference.map_blocks(reference.compute_points), labels, rng)
        variants = [
            (labels.codes[order], np.arange(len(labels)), TYPE_SHRINKAGE),
            (component_codes[order], component_types, COMPONENT_SHRINKAGE),
        ]

        def fit_member(features: np.ndarray, columns: np.ndarray, variant: tuple) -> EnsembleMember:
            codes, types, shrinkage = variant
            points = normalize_features(features, columns, reference)
            return EnsembleMember(columns, fit_to_labels(points, codes, types, priors, shrinkage))

        members = {}
        for state_weight in STATE_WEIGHTS:
            features = np.vstack(
                parallel_map(
                    partial(reference.compute_features, state_weight=state_weight), split_into_blocks(order, BLOCK_SIZE)
                )
            )
            halves = [np.array_split(rng.permutation(features.shape[1]), 2) for _ in variants]
            members[state_weight] = parallel_map(
                partial(fit_member, features), chain(*halves), [variant for variant in variants for _ in range(2)]
            )
        return cls(members)

    def predict_probabilities(self, cells: AlignedCells, rows: np.ndarray | slice) -> np.ndarray:
        """Return the mean of the members' probabilities (n_rows, n_types)."""
        blocks = split_into_blocks(
            np.arange(*rows.indices(len(cells))) if isinstance(rows, slice) else rows, BLOCK_SIZE
        )
        return np.vstack([self._predict_block(cells, block).T for block in blocks])

    def _predict_block(self, cells: AlignedCells, rows: np.ndarray) -> np.ndarray:
        """Return probabilities of shape (n_types, n_rows). With cells as columns, all reductions are vectorized."""
        own_features = np.ascontiguousarray(cells.translate_rows(rows).T)
        state_offsets = cells.state_features.T @ cells.clustering.compute_memberships(rows).T
        state_offsets -= own_features
        predictions = []
        for state_weight, members in self.members.items():
            features = np.float32(state_weight) * state_offsets
            features += own_features
            predictions += [member.predict_columns(features, cells.alignment.padding) for member in members]
        return np.mean(predictions, axis=0)


@dataclass(frozen=True, eq=False)
class LabelClassifier:
    """Predicts the types of the cells of `query`, by a weighted mean of `ensemble` and `query_discriminant`."""

    query: AlignedCells
    ensemble: ReferenceEnsemble
    query_discriminant: LinearDiscriminant
    query_weight: float

    @classmethod
    def fit(
        cls,
        reference: AlignedCells,
        labels: Groups,
        type_sizes: np.ndarray,
        query: AlignedCells,
        rng: np.random.Generator,
    ) -> LabelClassifier:
        """Train on the reference, and self-train on a sample of the query.

        Parameters
        ----------
        reference, query
            The two sides of one alignment.
        labels
            The type of each cell of `reference`. Every cell has a type, and every type has a cell.
        type_sizes
            The number of cells of each type in the dataset from which `reference` was sampled. Shape (n_types,).
        rng
            The source of the gene subsets and of the sample.
        """
        ensemble = ReferenceEnsemble.fit(reference, labels, type_sizes, rng)
        rows = rng.permutation(len(query))[:MAX_SELF_TRAINING_CELLS]
        scores = query.cells.scores[rows]
        blocks = split_into_blocks(rows, BLOCK_SIZE)
        probabilities = transferred = np.vstack(parallel_map(partial(ensemble.predict_probabilities, query), blocks))
        weight = MAX_SELF_TRAINING_WEIGHT * float(probabilities.max(axis=1).mean())
        for _ in range(N_SELF_TRAINING_ROUNDS):
            soft_labels = probabilities**SHARPENING_EXPONENT + np.float32(1e-12)
            soft_labels /= soft_labels.sum(axis=1, keepdims=True)
            discriminant = fit_to_probabilities(scores, soft_labels, PRIOR_EXPONENT, QUERY_SHRINKAGE)
            probabilities = (1 - weight) * transferred + weight * discriminant.predict_probabilities(scores)
        return cls(query, ensemble, discriminant, weight)

    def predict_probabilities(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the probabilities (n_rows, n_types) of the query's cells `rows`."""
        transferred = self.ensemble.predict_probabilities(self.query, rows)
        self_trained = self.query_discriminant.predict_probabilities(self.query.cells.scores[rows])
        return (1 - self.query_weight) * transferred + self.query_weight * self_trained

    def summarize_sample(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return each state's most probable type, and the fraction of cells with each label, in a sample."""
        rows = rng.permutation(len(self.query))[:MAX_SAMPLE_CELLS]
        probabilities = np.vstack(parallel_map(self.predict_probabilities, split_into_blocks(rows, BLOCK_SIZE)))
        state_types = (self.query.clustering.compute_memberships(rows).T @ probabilities).argmax(axis=1)
        return state_types, np.bincount(probabilities.argmax(axis=1), minlength=probabilities.shape[1]) / len(rows)


def compute_priors(type_sizes: np.ndarray) -> np.ndarray:
    """Return the prior probability of each type, given its number of reference cells."""
    weights = type_sizes**PRIOR_EXPONENT
    return weights / weights.sum()


def _split_types(points: np.ndarray, labels: Groups, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Cluster each large type into components, since a coarse label such as "neuron" covers distinct populations.

    Returns the component of each cell and the type of each component.
    """
    max_components = int(np.clip(MAX_COMPONENTS // len(labels), 1, MAX_COMPONENTS_PER_TYPE))
    codes = labels.codes.astype(np.int64) * max_components
    for rows in labels.iter_members():
        if (n_components := min(len(rows) // MIN_COMPONENT_CELLS, max_components)) > 1:
            codes[rows] += fit_kmeans(points[rows], n_components, rng)[1]
    unique_codes, component_codes = np.unique(codes, return_inverse=True)
    return component_codes, unique_codes // max_components


def normalize_features(features: np.ndarray, columns: np.ndarray, cells: AlignedCells) -> np.ndarray:
    """Return the `columns` of `features`, padded and scaled to unit length like the points of the alignment."""
    padding = cells.alignment.padding * np.sqrt(len(columns) / features.shape[1])
    return pad_and_normalize(features.take(columns, axis=1), padding)
