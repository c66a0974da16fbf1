"""Assign a cell type to the cells without a label, because they are sources of spill-over too."""

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import Groups, build_groups_from_codes, compute_contingency_table
from nichelens.data.core.layers import SparseLayer
from nichelens.data.core.scales import to_linear
from nichelens.models.analysis.embedding.clustering import name_clusters_by_markers
from nichelens.models.analysis.embedding.pca import compute_pca
from nichelens.models.analysis.expression.row_sums import iter_row_blocks
from nichelens.models.stats.sampling import subsample_indices

MAX_SAMPLE_CELLS = 10_000  # labelled cells, and again unlabelled cells
MAX_CLUSTERS = 20
MIN_CELLS_PER_CLUSTER = 30  # on average
# A cluster is a type without labels if its fraction of labelled cells is below this multiple of the overall fraction.
MAX_LABELLED_RATIO = 0.2
CLUSTER_PREFIX = "Cluster "


def complete_labels(layer: SparseLayer, labels: Groups, gene_names: np.ndarray) -> Groups:
    """Assign each unlabelled cell that has any expression to the type with the most likely profile.

    Parameters
    ----------
    layer
        The raw expression values.
    labels
        The known cell types, which may cover any number of cells.
    gene_names
        The name of each gene.

    Returns
    -------
    The groups of `labels`, followed by one for each k-means cluster with hardly any labelled cell. These are named
    after their markers, such as "Cluster Gfap/Aqp4".
    """
    row_lengths = np.diff(layer.by_cell.indptr)
    unlabelled_indices = np.flatnonzero((labels.codes < 0) & (row_lengths > 0))
    gene_mask = layer.gene_panels.is_measured.all(axis=0)
    if not len(unlabelled_indices) or gene_mask.sum() < 2:
        return labels
    labelled_indices = np.flatnonzero((labels.codes >= 0) & (row_lengths > 0))
    sample_indices = np.concatenate(
        [subsample_indices(indices, MAX_SAMPLE_CELLS, seed=0) for indices in (labelled_indices, unlabelled_indices)]
    )
    sample = _add_unlabelled_clusters(layer, labels, sample_indices, gene_mask, gene_names)
    if not len(present_codes := np.flatnonzero(sample.sizes)):
        return labels
    sums = (sample.to_indicator_matrix()[present_codes] @ _read_linear_values(layer, sample_indices)).toarray()
    sums = sums[:, gene_mask] + 1e-3 * sums.mean(axis=1, keepdims=True) + 1e-12
    log_profiles = np.zeros((len(gene_mask), len(present_codes)), np.float32)
    log_profiles[gene_mask] = np.log(sums / sums.sum(axis=1, keepdims=True)).T
    codes = labels.codes.astype(np.int32)
    for rows, block in iter_row_blocks(layer.by_cell, unlabelled_indices):
        block.data = to_linear(block.data, layer.scale)
        log_likelihoods = block @ log_profiles
        codes[unlabelled_indices[rows]] = present_codes[log_likelihoods.argmax(axis=1)]
    return Groups(codes, sample.names)


def _add_unlabelled_clusters(
    layer: SparseLayer, labels: Groups, sample_indices: np.ndarray, gene_mask: np.ndarray, gene_names: np.ndarray
) -> Groups:
    """Return the labels of `sample_indices`, with a new group for each cluster that has hardly any labelled cell."""
    from sklearn.cluster import KMeans

    codes = labels.codes[sample_indices].astype(np.int32)
    is_labelled = codes >= 0
    n_clusters = min(len(codes) // MIN_CELLS_PER_CLUSTER, MAX_CLUSTERS)
    if n_clusters < 2 or (~is_labelled).sum() < MIN_CELLS_PER_CLUSTER:
        return Groups(codes, labels.names)
    points = compute_pca(layer.by_cell, sample_indices, gene_mask, value_scale=layer.scale, seed=0)
    n_clusters = min(n_clusters, len(np.unique(points[:, 0])))
    clusters = build_groups_from_codes(KMeans(n_clusters, n_init=1, random_state=0).fit_predict(points))
    n_labelled = compute_contingency_table(clusters, Groups(codes, labels.names)).sum(axis=1)
    is_new = n_labelled <= MAX_LABELLED_RATIO * is_labelled.mean() * clusters.sizes
    values = layer.by_cell[sample_indices][:, gene_mask]
    names = name_clusters_by_markers(values, clusters.codes, list(gene_names[gene_mask]), scale=layer.scale)
    is_assigned = ~is_labelled & is_new[clusters.codes]
    codes[is_assigned] = len(labels) + (np.cumsum(is_new) - 1)[clusters.codes[is_assigned]]
    return Groups(codes, (*labels.names, *(CLUSTER_PREFIX + names[index] for index in np.flatnonzero(is_new))))


def _read_linear_values(layer: SparseLayer, cell_indices: np.ndarray) -> sparse.csr_array:
    values = layer.by_cell[cell_indices]
    values.data = to_linear(values.data, layer.scale)
    return values
