"""Diffusion pseudotime (DPT) from a root population, and gene expression trends along it."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import Groups, build_groups_from_codes
from nichelens.data.core.layers import SparseLayer
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.expression.group_sums import compute_group_sums
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.stats.sampling import subsample_indices

MAX_LANDMARKS = 10_000  # cells on which the diffusion map is computed
N_NEIGHBOURS = 30
N_DIFFUSION_COMPONENTS = 10
MIN_CELLS = 50
ROOT_CANDIDATE_FRACTION = 0.15  # of the root population; see `_select_root_cell`
MAX_BINS = 40
MIN_CELLS_PER_BIN = 15
MAX_SAMPLED_CELLS = 500  # per group in `find_most_perturbed_type`, which runs while a page renders


@dataclass(frozen=True)
class DiffusionPseudotime:
    """Pseudotime from 0 to 1, which is NaN for cells that are not connected to the root cell at `root_index`."""

    pseudotime: np.ndarray
    root_index: int


def compute_diffusion_pseudotime(
    points: np.ndarray, root_mask: np.ndarray, *, seed: int, progress: Progress
) -> DiffusionPseudotime:
    """Run scanpy's DPT on a sample of landmarks, and give every other cell the mean of its nearest landmarks.

    Parameters
    ----------
    points
        The representation of the cells, with shape (n_cells, n_dimensions).
    root_mask
        The mask of the population from which the root cell is selected, with shape (n_cells,).
    seed
        The seed of the landmark sample and of the eigensolver.
    progress
        Receives the current stage.
    """
    import scanpy as sc
    from scipy.sparse.csgraph import connected_components

    from nichelens.models.analysis.embedding.knn import build_landmark_graph

    graph = build_landmark_graph(points, n_neighbours=N_NEIGHBOURS, max_landmarks=MAX_LANDMARKS, seed=seed)
    n_landmarks = len(graph.landmark_indices)
    cell_landmarks = np.empty(len(points), np.int64)  # the nearest landmark of each cell
    cell_landmarks[graph.landmark_indices] = np.arange(n_landmarks)
    cell_landmarks[graph.other_indices] = graph.nearest_landmarks[:, 0]

    progress.start_stage("Computing the diffusion map", 0.6, 1)
    n_neighbours = min(N_NEIGHBOURS, n_landmarks // 5) - 1  # scanpy counts a cell as its own neighbour
    connectivities = build_gaussian_connectivities(
        graph.neighbours[:, :n_neighbours], graph.distances[:, :n_neighbours]
    )
    component_codes = connected_components(connectivities, directed=False)[1]
    root_component_mask = component_codes == np.bincount(component_codes[cell_landmarks[root_mask]]).argmax()
    if root_component_mask.sum() < MIN_CELLS // 2:
        raise NichelensError(
            f"The neighbour graph connects the root to only {format_count(root_component_mask.sum(), 'cell')}, and "
            f"pseudotime needs at least {MIN_CELLS // 2}. Choose another root."
        )
    connected_indices = graph.landmark_indices[root_component_mask]
    adata = sc.AnnData(points[connected_indices])
    adata.obsp["connectivities"] = connectivities[root_component_mask][:, root_component_mask]
    adata.uns["neighbors"] = {
        "connectivities_key": "connectivities",
        "distances_key": "",
        "params": {"n_neighbors": n_neighbours},
    }
    sc.tl.diffmap(adata, n_comps=N_DIFFUSION_COMPONENTS + 1, random_state=seed)
    is_connected, adata_rows = root_component_mask[cell_landmarks], (np.cumsum(root_component_mask) - 1)[cell_landmarks]
    root_rows, other_rows = adata_rows[root_mask & is_connected], adata_rows[~root_mask & is_connected]
    adata.uns["iroot"] = _select_root_cell(adata.X, adata.obsm["X_diffmap"], root_rows, other_rows)
    sc.tl.dpt(adata, n_dcs=N_DIFFUSION_COMPONENTS)

    landmark_times = np.full(n_landmarks, np.nan)
    landmark_times[root_component_mask] = adata.obs["dpt_pseudotime"]
    nearest_times = landmark_times[graph.nearest_landmarks]
    pseudotime = np.empty(len(points), np.float32)
    pseudotime[graph.landmark_indices] = landmark_times
    n_finite = np.isfinite(nearest_times).sum(axis=1)
    pseudotime[graph.other_indices] = np.nansum(nearest_times, axis=1) / np.maximum(n_finite, 1)
    return DiffusionPseudotime(np.where(is_connected, pseudotime, np.nan), int(connected_indices[adata.uns["iroot"]]))


def build_gaussian_connectivities(neighbours: np.ndarray, distances: np.ndarray) -> sparse.csr_matrix:
    """Compute the connectivities of scanpy's `method="gauss"` from (n_cells, n_neighbours) indices and distances.

    scanpy's version loops over edges in Python and fails on identical cells, such as cells with a single count. A
    cell's bandwidth is its median neighbour distance. Where that is zero, the median bandwidth is used.
    """
    squared_distances = distances.astype(np.float64) ** 2
    variances = np.median(squared_distances, axis=1)
    default_variance = max(np.median(variances), 1e-3 * variances.mean(), 1e-12)
    variances = np.where(variances > 1e-4 * default_variance, variances, default_variance)
    variance_products = variances[:, None] * variances[neighbours]
    variance_sums = variances[:, None] + variances[neighbours]
    weights = np.sqrt(2 * np.sqrt(variance_products) / variance_sums) * np.exp(-squared_distances / variance_sums)
    n_cells, n_neighbours = neighbours.shape
    indptr = np.arange(n_cells + 1) * n_neighbours
    directed_graph = sparse.csr_matrix((weights.ravel(), neighbours.ravel(), indptr), (n_cells, n_cells))
    return directed_graph.maximum(directed_graph.T)


def _select_root_cell(
    points: np.ndarray, diffusion_map: np.ndarray, root_rows: np.ndarray, other_rows: np.ndarray
) -> int:
    """Return the row of the most central cell in the part of the root population farthest from the other cells.

    The single farthest cell is often an outlier, such as a cell with many misassigned transcripts.
    """
    direction = np.eye(points.shape[1])[0]
    if len(other_rows):
        direction = points[root_rows].mean(axis=0) - points[other_rows].mean(axis=0)
    projections = points[root_rows] @ direction
    candidate_rows = root_rows[projections >= np.quantile(projections, 1 - ROOT_CANDIDATE_FRACTION)]
    deviations = np.abs(diffusion_map[candidate_rows] - np.median(diffusion_map[candidate_rows], axis=0))
    return int(candidate_rows[deviations.sum(axis=1).argmin()])


@dataclass(frozen=True)
class GeneTrends:
    """Log expression in pseudotime bins with equal numbers of cells.

    There are no p-values, because the pseudotime was inferred from the same genes.

    Attributes
    ----------
    bin_times
        The mean pseudotime, with shape (n_bins,).
    bin_means
        The mean log expression, with shape (n_bins, n_genes).
    variance_explained
        The adjusted R² of a one-way ANOVA on the bins, clipped at zero, with shape (n_genes,).
    correlation
        The Pearson correlation with the bin index, with shape (n_genes,).
    """

    bin_times: np.ndarray
    bin_means: np.ndarray
    variance_explained: np.ndarray
    correlation: np.ndarray


def compute_gene_trends(expression: NormalizedLayer, pseudotime: np.ndarray) -> GeneTrends:
    """Summarize every gene along the (n_cells,) `pseudotime`. Cells where it is NaN are excluded."""
    ordered_indices = np.argsort(pseudotime, kind="stable")[: np.isfinite(pseudotime).sum()]
    n_bins = int(np.clip(len(ordered_indices) // MIN_CELLS_PER_BIN, 2, MAX_BINS))
    bin_codes = np.full(len(pseudotime), -1, np.int32)
    bin_codes[ordered_indices] = np.arange(len(ordered_indices)) * n_bins // len(ordered_indices)
    bins = build_groups_from_codes(bin_codes, n_bins)
    sums = compute_group_sums(expression, bins)
    with np.errstate(divide="ignore", invalid="ignore"):
        n_cells, n_nonempty_bins = sums.n_cells.sum(axis=0), (sums.n_cells > 0).sum(axis=0)
        total_squares = sums.log_square_sum.sum(axis=0) - sums.log_sum.sum(axis=0) ** 2 / n_cells
        total_squares = np.where(total_squares > 1e-9, total_squares, np.nan)
        residual_squares = np.nansum(sums.variance_log * (sums.n_cells - 1), axis=0)
        adjusted_r2 = 1 - (residual_squares / (n_cells - n_nonempty_bins)) / (total_squares / (n_cells - 1))
        bin_indices = np.arange(n_bins)[:, None]
        centred_indices = bin_indices - (bin_indices * sums.n_cells).sum(axis=0) / n_cells
        index_squares = (centred_indices**2 * sums.n_cells).sum(axis=0)
        correlation = (centred_indices * sums.log_sum).sum(axis=0) / np.sqrt(total_squares * index_squares)
    bin_times = np.bincount(bin_codes[ordered_indices], pseudotime[ordered_indices]) / bins.sizes
    return GeneTrends(bin_times, sums.mean_log, np.maximum(adjusted_r2, 0), correlation)


def find_most_perturbed_type(layer: SparseLayer, labels: Groups, root_mask: np.ndarray) -> str:
    """Return the cell type whose mean log expression differs most between its cells inside and outside `root_mask`.

    The squared distance is corrected for sampling noise. If no type has enough cells on both sides, return the largest.
    """
    # Group 2t holds the cells of type t outside the root, and group 2t + 1 those inside it.
    groups = build_groups_from_codes(np.where(labels.codes >= 0, 2 * labels.codes + root_mask, -1), 2 * len(labels))
    sampled_codes = np.full(len(root_mask), -1)
    for code, cell_indices in enumerate(groups.iter_members()):
        sampled_codes[subsample_indices(cell_indices, MAX_SAMPLED_CELLS, seed=0)] = code
    sums = compute_group_sums(NormalizedLayer(layer, sampled_codes >= 0), Groups(sampled_codes, groups.names))
    squared_errors = sums.compute_means(sums.variance_log)
    squared_differences = (sums.mean_log[::2] - sums.mean_log[1::2]) ** 2
    distances = np.nansum(squared_differences - squared_errors[::2] - squared_errors[1::2], axis=1)
    has_enough_cells = groups.sizes.reshape(-1, 2).min(axis=1) >= MIN_CELLS // 2
    scores = np.where(has_enough_cells, distances, -np.inf) if has_enough_cells.any() else labels.sizes
    return labels.names[np.argmax(scores)]
