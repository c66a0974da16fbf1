"""Cluster cells by neighbourhood composition, and measure the spatial arrangement of those clusters."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist, pdist

from nichelens.data.core.groups import Groups, build_groups_from_codes, combine_groups, mask_groups
from nichelens.data.core.layouts import Layout
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.spatial.clustering import assign_centres, fit_centres, rank_by_size
from nichelens.models.analysis.spatial.neighbours import NeighbourhoodSpec
from nichelens.models.analysis.spatial.niches import MAX_FIT_CELLS, compute_group_means, name_compositions
from nichelens.models.analysis.spatial.type_fractions import compute_type_fractions, sample_and_iter_type_fractions
from nichelens.models.stats.arrays import sum_rows_by_group
from nichelens.models.stats.sampling import subsample_indices

PROXIMITY_SAMPLE_SIZE = 4000  # cells in total; each has thousands of neighbours, so all cells would be too slow
MIN_STRATUM_SAMPLE_SIZE = 20  # cells per cluster and sample
DISTANCE_SAMPLE_SIZE = 500  # cells per cluster, whose pairwise distances are computed
MIN_CELLS_PER_NODE = 5
LINKED_PAIR_FRACTION = 0.25


@dataclass(frozen=True)
class NeighbourhoodClusters:
    """Clusters of cells with a similar neighbourhood composition.

    Attributes
    ----------
    clusters
        Each cell's cluster, numbered by decreasing size.
    composition
        The mean type fractions around each cluster's cells. Shape (n_clusters, n_types).
    """

    clusters: Groups
    composition: np.ndarray


def cluster_neighbourhoods(
    layout: Layout,
    labels: Groups,
    neighbourhood: NeighbourhoodSpec,
    *,
    n_clusters: int,
    query_mask: np.ndarray | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> NeighbourhoodClusters:
    """Cluster cells by k-means on the cell type fractions among their neighbours.

    Parameters
    ----------
    layout
        The cells' positions, from `Dataset.layout`.
    labels
        The cell types.
    neighbourhood
        Which cells are neighbours, for example `NeighbourhoodSpec((100,))`. Only the first ring is used.
    n_clusters
        Number of clusters.
    query_mask
        A mask of the cells to cluster. The default is all cells. Any cell can be a neighbour.
    seed
        Seed for the sample of cells and for the initialization.

    Returns
    -------
    The clusters and their compositions. Cells without a labelled neighbour are in no cluster.
    """
    sample, blocks = sample_and_iter_type_fractions(
        layout, labels, neighbourhood, query_mask=query_mask, max_cells=MAX_FIT_CELLS, seed=seed, progress=progress
    )
    centres = fit_centres(sample[:, 0], n_clusters, seed)
    codes, sums = np.full(len(labels.codes), -1, np.int32), np.zeros(centres.shape)
    for cell_indices, fractions in blocks:
        codes[cell_indices] = assign_centres(fractions[:, 0], centres)
        sums += sum_rows_by_group(fractions[:, 0], codes[cell_indices], len(centres))
    sizes = np.bincount(codes + 1, minlength=len(centres) + 1)[1:]
    new_codes = rank_by_size(sizes)
    codes, sums = np.append(new_codes, np.int32(-1))[codes], sums[np.argsort(new_codes)[: np.count_nonzero(sizes)]]
    composition = (sums / sums.sum(axis=1, keepdims=True)).astype(np.float32)
    return NeighbourhoodClusters(Groups(codes, name_compositions(composition, labels.names)), composition)


@dataclass(frozen=True)
class Proximity:
    """The cluster composition around a weighted sample of cells.

    Attributes
    ----------
    cells
        Indices of the sampled cells.
    weights
        The number of cells that each sampled cell represents.
    fractions
        Each cluster's fraction among a sampled cell's neighbours, with shape (len(cells), n_clusters).
    clusters
        The cluster of every cell in the dataset.
    """

    cells: np.ndarray
    weights: np.ndarray
    fractions: np.ndarray
    clusters: Groups

    def compute_matrix(self, cell_mask: np.ndarray) -> np.ndarray:
        """Return a matrix whose entry [a, b] is the mean fraction of cluster b around a's cells in `cell_mask`."""
        rows = np.flatnonzero(cell_mask[self.cells])
        centres = Groups(self.clusters.codes[self.cells[rows]], self.clusters.names)
        weighted_means = compute_group_means(self.fractions[rows] * self.weights[rows, None], centres)[0]
        return weighted_means / weighted_means.sum(axis=1, keepdims=True)


def measure_proximity(
    layout: Layout,
    clusters: Groups,
    k: int,
    *,
    samples: list[Groups | None],
    seed: int = 0,
    progress: Progress | None = None,
) -> Proximity:
    """Compute the cluster fractions among the `k` nearest neighbours of a sample of cells.

    The sample is stratified by cluster and by the partitions in `samples`, so that it covers rare clusters too.
    """
    strata = build_groups_from_codes(combine_groups(clusters, *samples))
    indices_by_stratum = list(mask_groups(strata, clusters.codes >= 0).iter_members())
    sample_size = max(MIN_STRATUM_SAMPLE_SIZE, PROXIMITY_SAMPLE_SIZE // len(indices_by_stratum))
    weights = np.zeros(len(strata.codes))
    for cell_indices in indices_by_stratum:
        weights[subsample_indices(cell_indices, sample_size, seed)] = max(len(cell_indices) / sample_size, 1)
    cell_indices, fractions = compute_type_fractions(
        layout, clusters, NeighbourhoodSpec((k,)), query_mask=weights > 0, progress=progress
    )
    return Proximity(cell_indices, weights[cell_indices], fractions[:, 0], clusters)


@dataclass(frozen=True)
class SpatialNetwork:
    """A network with one node per cluster. All values of a cluster with too few cells are NaN.

    Attributes
    ----------
    coordinates
        The node positions. Shape (n_clusters, 2).
    has_true_centroids
        Whether `coordinates` are centroids. For several coordinate systems they only approximate `distances`.
    distance_std
        The standard deviation of the pairwise distances between each cluster's cells.
    distances
        Centroid distances, averaged over the coordinate systems that contain both clusters.
        Shape (n_clusters, n_clusters).
    """

    coordinates: np.ndarray
    has_true_centroids: bool
    distance_std: np.ndarray
    distances: np.ndarray

    @property
    def linked(self) -> np.ndarray:
        """The upper-triangular mask of the closest `LINKED_PAIR_FRACTION` of pairs."""
        is_pair = np.triu(np.isfinite(self.distances), 1)
        if not is_pair.any():
            return is_pair
        return is_pair & (self.distances <= np.quantile(self.distances[is_pair], LINKED_PAIR_FRACTION))


def build_spatial_network(
    layout: Layout,
    clusters: Groups,
    *,
    cell_indices: np.ndarray | None = None,
    seed: int = 0,
    align_to: SpatialNetwork | None = None,
) -> SpatialNetwork:
    """Build the network of cluster centroids, measuring each coordinate system separately.

    Only the ascending `cell_indices` are used, by default all cells. For several coordinate systems, nodes are
    positioned by multidimensional scaling and rotated to match `align_to`.
    """
    positions, systems = layout.metric_positions, layout.coordinate_systems
    cell_indices = np.arange(len(positions)) if cell_indices is None else cell_indices
    is_used = np.minimum(clusters.codes[cell_indices], systems.codes[cell_indices]) >= 0
    cell_indices = cell_indices[is_used & np.isfinite(positions[cell_indices, 0])]
    cell_indices = cell_indices[np.argsort(systems.codes[cell_indices], kind="stable")]
    indices_by_system = np.split(cell_indices, np.flatnonzero(np.diff(systems.codes[cell_indices], prepend=-1)))[1:]
    centroids = np.full((len(indices_by_system), len(clusters), positions.shape[1]), np.nan)
    distance_stds = np.full(centroids.shape[:2], np.nan)
    for system_index, members in enumerate(indices_by_system):
        for cluster_index, rows in enumerate(Groups(clusters.codes[members], clusters.names).iter_members()):
            if len(rows) >= MIN_CELLS_PER_NODE:
                centroids[system_index, cluster_index] = positions[members[rows]].mean(axis=0, dtype=np.float64)
                sampled_indices = subsample_indices(members[rows], DISTANCE_SAMPLE_SIZE, seed)
                distance_stds[system_index, cluster_index] = pdist(positions[sampled_indices]).std()
    distances_by_system = [cdist(points, points) for points in centroids]
    distances = _average_finite(np.reshape(distances_by_system, (-1, len(clusters), len(clusters))))
    if has_true_centroids := len(indices_by_system) == 1:
        coordinates = centroids[0, :, :2]
    else:
        coordinates = _embed_distances(distances, None if align_to is None else align_to.coordinates)
    return SpatialNetwork(coordinates, has_true_centroids, _average_finite(distance_stds), distances)


def _average_finite(values: np.ndarray) -> np.ndarray:
    """Return `np.nanmean` over axis 0, without its warning for all-NaN slices."""
    counts = np.isfinite(values).sum(axis=0)
    return np.nansum(values, axis=0) / np.where(counts, counts, np.nan)


def _embed_distances(distances: np.ndarray, target: np.ndarray | None) -> np.ndarray:
    """Embed in 2D by classical multidimensional scaling, aligned to `target`. NaN counts as the largest distance."""
    coordinates, is_present = np.full((len(distances), 2), np.nan), np.isfinite(np.diag(distances))
    coordinates[is_present] = 0
    if is_present.sum() < 2:
        return coordinates
    squared_distances = np.nan_to_num(distances, nan=np.nanmax(distances))[np.ix_(is_present, is_present)] ** 2
    squared_distances -= squared_distances.mean(axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh(
        -0.5 * (squared_distances - squared_distances.mean(axis=1, keepdims=True))
    )
    coordinates[is_present] = eigenvectors[:, :-3:-1] * np.sqrt(eigenvalues[:-3:-1].clip(0))
    if target is not None:  # orthogonal Procrustes
        left_vectors, _, right_vectors = np.linalg.svd(coordinates[is_present].T @ np.nan_to_num(target[is_present]))
        coordinates = coordinates @ left_vectors @ right_vectors
    return coordinates
