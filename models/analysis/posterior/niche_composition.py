"""Cell type probabilities from a latent space, and their means over spatial neighbourhoods and over groups of cells."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import sparse, special

from nichelens.data.core.groups import Groups
from nichelens.data.core.layouts import Layout
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.parallel import parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.scratch_arrays import allocate_array
from nichelens.models.analysis.posterior.change_probability import GroupMeans
from nichelens.models.analysis.spatial.neighbours import NeighbourhoodSpec, iter_neighbour_blocks
from nichelens.models.stats.sampling import subsample_indices

MAX_FIT_CELLS = 30_000
EXTRA_CELLS_PER_TYPE = 30  # so that the training sample includes rare cell types
BLOCK_ELEMENTS = 500_000  # n_cells * n_types


def predict_type_probabilities(
    latent: np.ndarray, labels: Groups, seed: int, scratch_directory: Path | None
) -> np.ndarray:
    """Fit a logistic regression of `labels` on the (n_cells, n_latent) `latent` means.

    Return (n_cells, n_types) probabilities, with NaN rows where `latent` is NaN. If they are large, they map a
    temporary file in `scratch_directory`.
    """
    from sklearn.linear_model import LogisticRegression

    has_latent = np.isfinite(latent[:, 0])
    stratified_samples = [
        subsample_indices(indices[has_latent[indices]], EXTRA_CELLS_PER_TYPE, seed) for indices in labels.iter_members()
    ]
    if (n_types := sum(len(indices) > 0 for indices in stratified_samples)) < 2:
        raise NichelensError(
            f"Niches need at least 2 cell types that have cells with counts, but these labels have {n_types}. "
            "Choose other labels."
        )
    random_sample = subsample_indices(np.flatnonzero(has_latent & (labels.codes >= 0)), MAX_FIT_CELLS, seed)
    training_indices = np.union1d(random_sample, np.concatenate(stratified_samples))
    model = LogisticRegression(max_iter=1000, tol=1e-3).fit(latent[training_indices], labels.codes[training_indices])
    weights = np.zeros((len(labels), latent.shape[1]), np.float32)
    intercepts = np.full(len(labels), -np.inf, np.float32)  # a type that is absent from training has probability 0
    if len(model.classes_) == 2:  # scikit-learn then has coefficients for the second class only
        intercepts[model.classes_[0]] = 0
    fitted_classes = model.classes_[-len(model.coef_) :]
    weights[fitted_classes], intercepts[fitted_classes] = model.coef_, model.intercept_
    probabilities = allocate_array((len(latent), len(labels)), np.float32, scratch_directory)

    def predict_block(rows: slice) -> None:
        probabilities[rows] = special.softmax(latent[rows] @ weights.T + intercepts, axis=1)

    parallel_map(predict_block, _iter_row_blocks(*probabilities.shape))
    return probabilities


def _iter_row_blocks(n_rows: int, n_types: int) -> Iterator[slice]:
    block_size = max(BLOCK_ELEMENTS // n_types, 1)
    return (slice(start, start + block_size) for start in range(0, n_rows, block_size))


def iter_neighbour_kernels(
    layout: Layout, n_neighbours: int, query_mask: np.ndarray, progress: Progress | None = None
) -> Iterator[tuple[np.ndarray, sparse.csr_array]]:
    """Yield blocks of the cells in `query_mask`: their indices, and (n_block_cells, n_cells) weights of neighbours.

    The Gaussian kernel falls to exp(-2) at a cell's farthest neighbour, so it does not depend on the unit of length.
    """
    neighbourhood = NeighbourhoodSpec((n_neighbours,))
    for block in iter_neighbour_blocks(layout, neighbourhood, query_mask=query_mask, progress=progress):
        is_neighbour = block.indices >= 0
        distances = np.where(is_neighbour, block.distances, 0)
        relative_distances = distances / np.maximum(distances.max(axis=1, keepdims=True), 1e-30)
        weights = is_neighbour * np.exp(-2 * np.square(relative_distances))
        columns, indptr = np.maximum(block.indices, 0).ravel(), np.arange(0, weights.size + 1, weights.shape[1])
        yield block.cells, sparse.csr_array((weights.ravel(), columns, indptr), (len(weights), len(query_mask)))


def _iter_niche_sums(
    layout: Layout, type_probabilities: np.ndarray, n_neighbours: int, query_mask: np.ndarray, progress: Progress
) -> Iterator[tuple[np.ndarray, sparse.csr_array, np.ndarray]]:
    """Yield blocks of query cells: their indices, their kernel without NaN neighbours, and its weighted sums."""
    has_probabilities = np.isfinite(type_probabilities[:, 0])
    for cell_indices, kernel in iter_neighbour_kernels(layout, n_neighbours, query_mask, progress):
        kernel.data *= has_probabilities[kernel.indices]
        kernel.eliminate_zeros()
        kernel = kernel.astype(type_probabilities.dtype, copy=False)  # or the product would convert all probabilities
        for rows in _iter_row_blocks(len(cell_indices), type_probabilities.shape[1]):
            block = kernel[rows]
            yield cell_indices[rows], block, block @ type_probabilities


def compute_niche_compositions(
    layout: Layout, type_probabilities: np.ndarray, n_neighbours: int, query_mask: np.ndarray, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """Average the cell type probabilities of each cell's neighbours, with the weights of `iter_neighbour_kernels`.

    Parameters
    ----------
    layout
        The cell coordinates.
    type_probabilities
        The probabilities, with shape (n_cells, n_types). Neighbours with NaN rows are ignored.
    n_neighbours
        The number of nearest neighbours in a niche.
    query_mask
        The mask of the cells whose niches are computed, with shape (n_cells,).
    progress
        Receives the fraction of cells that is done.

    Returns
    -------
    cell_indices
        The sorted indices of the query cells that have at least one neighbour with probabilities.
    compositions
        The fractions that sum to 1, with shape (len(cell_indices), n_types).
    """
    query_indices, query_rows = np.flatnonzero(query_mask), np.cumsum(query_mask) - 1
    compositions = np.zeros((len(query_indices), type_probabilities.shape[1]), np.float32)
    for cell_indices, _, sums in _iter_niche_sums(layout, type_probabilities, n_neighbours, query_mask, progress):
        compositions[query_rows[cell_indices]] += sums
    totals = compositions.sum(axis=1)
    if not totals.all():
        query_indices, compositions, totals = query_indices[totals > 0], compositions[totals > 0], totals[totals > 0]
    compositions /= totals[:, None]
    return query_indices, compositions


class NicheSums:
    """Sums over the niches of a group of cells. The arguments are those of `compute_niche_compositions`.

    Attributes
    ----------
    n_niches
        The number of query cells that have at least one neighbour with probabilities.
    sums, square_sums
        The sums of each type's fraction and of its square. Shape (n_types,).
    neighbour_weights
        The total weight of each cell in these niches. Shape (n_cells,).
    """

    def __init__(
        self,
        layout: Layout,
        type_probabilities: np.ndarray,
        n_neighbours: int,
        query_mask: np.ndarray,
        progress: Progress,
    ) -> None:
        self.n_niches, self.neighbour_weights = 0, np.zeros(len(query_mask))
        self.sums, self.square_sums = np.zeros((2, type_probabilities.shape[1]))
        for _, kernel, sums in _iter_niche_sums(layout, type_probabilities, n_neighbours, query_mask, progress):
            weighted_sums = sums.astype(np.float64)
            totals = weighted_sums.sum(axis=1)
            scales = np.divide(1, totals, out=np.zeros_like(totals), where=totals > 0)
            self.n_niches += int(np.count_nonzero(totals))
            self.sums += scales @ weighted_sums
            self.square_sums += scales**2 @ weighted_sums**2
            np.add.at(self.neighbour_weights, kernel.indices, kernel.data * np.repeat(scales, np.diff(kernel.indptr)))


def estimate_niche_means(sums_by_group: list[NicheSums]) -> GroupMeans:
    """Return each type's mean fraction in the niches of the group and of the reference, which must have niches.

    The variance is the larger of two. One treats the niches as independent, and holds if the groups are a random split
    of the cells. The other treats the types of the neighbours as independent, and holds if niches overlap.
    """
    n_niches = np.array([[sums.n_niches] for sums in sums_by_group])
    means = np.array([sums.sums for sums in sums_by_group]) / n_niches
    squared_deviations = np.array([sums.square_sums for sums in sums_by_group]) - n_niches * means**2
    pooled_means = np.maximum(np.average(means, axis=0, weights=n_niches[:, 0]), 1e-12)
    pooled_dispersions = squared_deviations.sum(axis=0) / max(n_niches.sum() - 2, 1) / pooled_means
    dispersions = squared_deviations / np.maximum(n_niches - 1, 1) / np.maximum(means, 1e-12)
    niche_variances = np.maximum(dispersions, pooled_dispersions) / n_niches

    weights = np.array([sums.neighbour_weights for sums in sums_by_group]) / n_niches
    squared_weights = np.square(weights).sum(axis=1, keepdims=True)
    unshared_fraction = np.square(weights[0] - weights[1]).sum() / squared_weights.sum()  # common neighbours cancel
    neighbour_variances = (1 - pooled_means) * squared_weights * unshared_fraction
    return GroupMeans(means, 1 / np.maximum(np.maximum(niche_variances, neighbour_variances), 1e-12))
