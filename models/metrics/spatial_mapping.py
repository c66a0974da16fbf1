"""Metrics that compare predicted with true cell positions, each with a baseline from shuffled predictions."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist

from nichelens.data.core.groups import Groups, build_groups_from_codes, combine_groups
from nichelens.data.core.layouts import Layout
from nichelens.models.analysis.spatial.agreement import compute_matrix_agreement
from nichelens.models.analysis.spatial.cellular_neighbourhoods import cluster_neighbourhoods
from nichelens.models.analysis.spatial.colocalization import colocalize
from nichelens.models.analysis.spatial.neighbours import NeighbourhoodSpec

N_PAIRS = 50_000  # random pairs of cells on which distances are compared
N_SHUFFLES = 3
MAX_COLOCALIZATION_NEIGHBOURS, MAX_CLUSTERING_NEIGHBOURS = 15, 100
N_NEIGHBOURHOOD_CLUSTERS = 10
MIN_CELLS_PER_TYPE, MIN_CELLS_PER_CENTROID = 10, 3
MIN_VALIDATION_CELLS = 50  # with fewer cells, the support level is "unknown"
MIN_GOOD_CORRELATION = 0.65
MIN_ROUGH_CORRELATION, MIN_ROUGH_NMI = 0.2, 0.1  # minimum differences from the shuffled baseline
METRIC_NAMES = ("distance_r", "neighbourhood_nmi", "centroid_error", "colocalization_r")

SupportLevel = Literal["good", "rough", "none", "unknown"]


@dataclass(frozen=True)
class MappingScores:
    """The scores of one set of predictions.

    Attributes
    ----------
    metric_table
        One row for each of `METRIC_NAMES`, with the columns `measure`, `value` and `shuffled`.
    type_table
        For each cell type (`label`, `n_cells`), the fraction of its neighbours that have the same type, in the columns
        `true_share`, `predicted_share` and `shuffled_share`. These stored keys say "share" for a fraction.
    support_level
        How well the metrics support the predictions overall.
    """

    metric_table: pd.DataFrame
    type_table: pd.DataFrame
    support_level: SupportLevel


def score_mapping(
    true_positions: np.ndarray,
    predicted_positions: np.ndarray,
    position_samples: np.ndarray | None,
    coordinate_systems: Groups,
    cell_types: Groups,
    seed: int,
) -> MappingScores:
    """Score predictions against the true positions, and against shuffles within each coordinate system.

    Parameters
    ----------
    true_positions
        Shape (n_cells, n_axes).
    predicted_positions
        Point estimates, or an embedding of predicted distances. Shape (n_cells, n_dimensions).
    position_samples
        Posterior samples (n_samples, n_cells, n_dimensions). Neighbourhood metrics average over them, as analyses do.
    cell_types
        With fewer than two types, the neighbourhood metrics are NaN.
    """
    rng, n_cells = np.random.default_rng(seed), len(true_positions)
    has_types = np.count_nonzero(cell_types.sizes) > 1 and n_cells >= MIN_VALIDATION_CELLS
    scorer = _NeighbourhoodScorer(true_positions, coordinate_systems, cell_types, seed) if has_types else None

    def score_permutation(order: np.ndarray) -> tuple[dict[str, float], np.ndarray]:
        positions = predicted_positions[order]
        correlation = compute_distance_correlation(true_positions, positions, coordinate_systems.codes, rng)
        metrics = dict.fromkeys(METRIC_NAMES, np.nan) | {"distance_r": correlation}
        if scorer is None:
            return metrics, np.full(len(cell_types), np.nan)
        samples = None if position_samples is None else position_samples[:, order]
        neighbourhood_metrics, same_type_fractions = scorer.score_layout(positions, samples)
        return metrics | neighbourhood_metrics, same_type_fractions

    metrics, same_type_fractions = score_permutation(np.arange(n_cells))
    shuffles = [score_permutation(_permute_within_groups(coordinate_systems, rng)) for _ in range(N_SHUFFLES)]
    shuffled_metrics, shuffled_fractions = zip(*shuffles, strict=True)
    metric_table = pd.DataFrame({"value": metrics, "shuffled": pd.DataFrame(list(shuffled_metrics)).mean()})
    type_table = pd.DataFrame(
        {
            "label": cell_types.names,
            "n_cells": cell_types.sizes,
            "true_share": np.diagonal(scorer.true_colocalization.fractions[0]) if scorer else np.nan,
            "predicted_share": same_type_fractions,
            "shuffled_share": np.mean(shuffled_fractions, axis=0),
        }
    )
    type_table = type_table[type_table["n_cells"] >= MIN_CELLS_PER_TYPE].dropna()
    return MappingScores(
        metric_table.reset_index(names="measure"), type_table, _classify_support_level(metric_table, n_cells)
    )


def sample_cell_pairs(coordinate_system_indices: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the two index arrays of up to `N_PAIRS` random pairs of distinct cells from one coordinate system."""
    order, sizes = np.argsort(coordinate_system_indices, kind="stable"), np.bincount(coordinate_system_indices)
    offsets = np.cumsum(sizes) - sizes
    first_indices = rng.integers(len(coordinate_system_indices), size=N_PAIRS)
    second_indices = order[
        offsets[coordinate_system_indices[first_indices]]
        + rng.integers(sizes[coordinate_system_indices[first_indices]])
    ]
    return first_indices[first_indices != second_indices], second_indices[first_indices != second_indices]


def compute_pair_distances(points: np.ndarray, pairs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    return np.linalg.norm(points[pairs[0]] - points[pairs[1]], axis=1)


def compute_distance_correlation(
    true_positions: np.ndarray,
    predicted_positions: np.ndarray,
    coordinate_system_indices: np.ndarray,
    rng: np.random.Generator,
) -> float:
    """Return the Pearson correlation of true and predicted distances in random pairs, or NaN if it is undefined.

    Distances are centred within each coordinate system, so that differences in section size do not contribute.
    """
    pairs = sample_cell_pairs(coordinate_system_indices, rng)
    distances = pd.DataFrame(
        {
            "true": compute_pair_distances(true_positions, pairs),
            "predicted": compute_pair_distances(predicted_positions, pairs),
        }
    )
    true_distances, predicted_distances = (
        (distances - distances.groupby(coordinate_system_indices[pairs[0]]).transform("mean")).to_numpy(float).T
    )
    return (
        float(np.corrcoef(true_distances, predicted_distances)[0, 1])
        if len(true_distances) > 2 and true_distances.std() and predicted_distances.std()
        else np.nan
    )


def compute_centroid_error(
    true_positions: np.ndarray, predicted_positions: np.ndarray, coordinate_systems: Groups, clusters: Groups
) -> float:
    """Return the mean absolute error of the distances between cluster centroids, relative to the mean true distance.

    Centroids are computed and compared within each coordinate system.
    """
    groups = build_groups_from_codes(np.where(clusters.codes >= 0, combine_groups(coordinate_systems, clusters), -1))
    averaging = groups.to_indicator_matrix() / np.maximum(groups.sizes, 1)[:, None]
    group_systems = np.where(groups.sizes >= MIN_CELLS_PER_CENTROID, np.rint(averaging @ coordinate_systems.codes), -1)

    def compute_centroid_distances(positions: np.ndarray) -> np.ndarray:
        centroids = averaging @ positions
        return np.concatenate([pdist(centroids[group_systems == system]) for system in range(len(coordinate_systems))])

    true_distances, predicted_distances = (
        compute_centroid_distances(true_positions),
        compute_centroid_distances(predicted_positions),
    )
    return (
        float(np.abs(predicted_distances - true_distances).sum() / true_distances.sum())
        if true_distances.sum()
        else np.nan
    )


class _NeighbourhoodScorer:
    """Compares the cell type neighbourhoods of a predicted layout with those of the true positions."""

    def __init__(self, true_positions: np.ndarray, coordinate_systems: Groups, cell_types: Groups, seed: int) -> None:
        self.true_positions, self.coordinate_systems = true_positions, coordinate_systems
        self.cell_types, self.seed = cell_types, seed
        # Held-out cells are a sparse sample, in which the usual number of neighbours would cover too large an area.
        median_system_size = np.median(coordinate_systems.sizes[coordinate_systems.codes])
        k = int(np.clip(median_system_size // 25, 5, MAX_CLUSTERING_NEIGHBOURS))
        self.clustering_spec = NeighbourhoodSpec((k,))
        self.colocalization_spec = NeighbourhoodSpec((min(MAX_COLOCALIZATION_NEIGHBOURS, k),))
        true_layout = self._build_layout(true_positions, None)
        self.true_clusters = self._cluster_neighbourhoods(true_layout, seed)
        self.true_colocalization = colocalize(true_layout, cell_types, self.colocalization_spec)

    def score_layout(self, positions: np.ndarray, samples: np.ndarray | None) -> tuple[dict[str, float], np.ndarray]:
        """Return the neighbourhood metrics, and each cell type's fraction of same-type neighbours."""
        from sklearn.metrics import normalized_mutual_info_score

        layout = self._build_layout(positions, samples)
        colocalization = colocalize(layout, self.cell_types, self.colocalization_spec)
        # With the same seed, both k-means runs would start from the same cells, which would inflate the NMI.
        clusters = self._cluster_neighbourhoods(layout, (self.seed + 1) % 2**31)
        agreement = compute_matrix_agreement(colocalization.correlation[0], self.true_colocalization.correlation[0], [])
        metrics = {
            "neighbourhood_nmi": normalized_mutual_info_score(self.true_clusters.codes, clusters.codes),
            "centroid_error": compute_centroid_error(
                self.true_positions, positions, self.coordinate_systems, self.true_clusters
            ),
            "colocalization_r": agreement.off_diagonal,
        }
        return metrics, np.diagonal(colocalization.fractions[0])

    def _build_layout(self, positions: np.ndarray, samples: np.ndarray | None) -> Layout:
        return Layout(
            kind="predicted",
            positions=positions,
            coordinate_systems=self.coordinate_systems,
            facets=self.coordinate_systems,
            unit=None,
            y_down=False,
            fingerprint="",
            position_samples=samples,
        )

    def _cluster_neighbourhoods(self, layout: Layout, seed: int) -> Groups:
        return cluster_neighbourhoods(
            layout, self.cell_types, self.clustering_spec, n_clusters=N_NEIGHBOURHOOD_CLUSTERS, seed=seed
        ).clusters


def _permute_within_groups(groups: Groups, rng: np.random.Generator) -> np.ndarray:
    order = np.arange(len(groups.codes))
    for cell_indices in groups.iter_members():
        order[cell_indices] = rng.permutation(cell_indices)
    return order


def classify_correlation(correlation: float, n_cells: int) -> SupportLevel:
    """Return the support level that the pair-distance r of `n_cells` held-out cells shows on its own."""
    if n_cells < MIN_VALIDATION_CELLS:
        return "unknown"
    if correlation >= MIN_GOOD_CORRELATION:
        return "good"
    return "rough" if correlation >= MIN_ROUGH_CORRELATION else "none"


def _classify_support_level(metric_table: pd.DataFrame, n_cells: int) -> SupportLevel:
    if (level := classify_correlation(metric_table["value"]["distance_r"], n_cells)) in ("unknown", "good"):
        return level
    excess = metric_table["value"] - metric_table["shuffled"]
    is_rough = excess["distance_r"] >= MIN_ROUGH_CORRELATION or excess["neighbourhood_nmi"] >= MIN_ROUGH_NMI
    return "rough" if is_rough else "none"
