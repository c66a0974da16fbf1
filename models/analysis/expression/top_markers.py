"""A quick ranking of the marker genes of every group, for naming groups interactively. It is no test."""

import numpy as np

from nichelens.data.core.groups import Groups, mask_groups
from nichelens.data.core.layers import SparseLayer
from nichelens.models.analysis.expression.group_sums import compute_group_sums
from nichelens.models.analysis.expression.normalization import NormalizedLayer

SAMPLE_ENTRIES = 3_000_000  # stored values that are read in all, to stay interactive
MIN_SAMPLE_CELLS = 50  # per group
MAX_GROUP_GENE_PAIRS = 5_000_000  # bounds the memory to about 400 MB
VARIANCE_FLOOR = 0.05  # of log expression; keeps a gene with a few counts from ranking first
MIN_EFFECT = 0.1  # in standard deviations


def rank_group_markers(layer: SparseLayer, groups: Groups, n_genes: int) -> list[list[int]]:
    """Return the indices of up to `n_genes` upregulated genes for each group, the best first.

    Genes are ranked by the standardized difference of log expression between a group and the other groups, on a seeded
    sample in which no large group dominates. The score is halved if the mean of another group is higher. The lists are
    empty if there is only one group, or if there are more than `MAX_GROUP_GENE_PAIRS` pairs of a group and a gene.
    """
    if len(groups) < 2 or len(groups) * layer.by_cell.shape[1] > MAX_GROUP_GENE_PAIRS:
        return [[] for _ in groups.names]
    entries_per_cell = max(layer.by_cell.nnz / len(groups.codes), 1)
    sample_size = max(SAMPLE_ENTRIES / entries_per_cell / len(groups), MIN_SAMPLE_CELLS)
    rates = np.append(sample_size / np.maximum(groups.sizes, 1), 0)  # the last entry serves the code -1
    is_sampled = np.random.default_rng(0).random(len(groups.codes), np.float32) < rates[groups.codes]
    sums = compute_group_sums(NormalizedLayer(layer, is_sampled), mask_groups(groups, is_sampled))
    rest = sums.sum_other_groups()
    pooled_variance = (sums.variance_log + rest.variance_log) / 2
    effects = np.nan_to_num((sums.mean_log - rest.mean_log) / np.sqrt(pooled_variance + VARIANCE_FLOOR))
    # The mean of a few cells is noisy, so it must not disqualify the marker of a large group.
    shrunk_means = sums.log_sum / (sums.n_cells + 3)
    is_highest = shrunk_means >= shrunk_means.max(axis=0)
    scores = np.where(effects > MIN_EFFECT, effects * np.where(is_highest, 1, 0.5), 0)
    return [[index for index in np.argsort(-row, kind="stable")[:n_genes].tolist() if row[index]] for row in scores]
