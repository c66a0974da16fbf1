"""Bound the expression of each cell type with dissociated cells, which have no transcripts from their neighbours.

Exposure alone cannot reveal the contamination of a type whose cells all lie beside the same source.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from nichelens.models.stats.arrays import sum_rows_by_group
from nichelens.models.stats.sampling import subsample_indices

MAX_CELLS = 20_000
N_MATCHING_ROUNDS = 4
EFFICIENCY_PSEUDOCOUNT = 5.0  # counts
MIN_TYPE_CELLS = 10  # a type with fewer dissociated cells is not bounded
MIN_GENE_COUNTS = 20  # in the type that expresses the gene most; with fewer, its efficiency is unknown
UPPER_QUANTILE = 0.95  # of the posterior of a Poisson rate
TOLERANCE = 2.0  # the factor by which a type's expression may differ between the two platforms


@dataclass(frozen=True, eq=False)
class AnchorCells:
    """A sample of dissociated cells.

    Attributes
    ----------
    counts
        The raw counts of the genes that both datasets have. Shape (n_cells, n_common_genes).
    gene_indices
        The index of each of those genes in the spatial dataset. Shape (n_common_genes,).
    """

    counts: sparse.csr_array
    gene_indices: np.ndarray

    @classmethod
    def from_counts(
        cls, counts: sparse.csr_array, anchor_gene_indices: np.ndarray, gene_indices: np.ndarray, seed: int
    ) -> AnchorCells:
        """Sample the rows of `counts`, whose columns `anchor_gene_indices` are the spatial genes `gene_indices`."""
        sample = counts[subsample_indices(np.arange(counts.shape[0]), MAX_CELLS, seed)][:, anchor_gene_indices]
        return cls(sample[np.diff(sample.indptr) > 0], gene_indices)


def estimate_max_rates(anchor: AnchorCells, profiles: np.ndarray) -> np.ndarray:
    """Return upper bounds of the (n_types, n_genes) `profiles`. A bound is 1 where the anchor has too little data.

    Platforms detect each gene with their own efficiency, so a bound is relative to the type that expresses the gene
    most. A dissociated cell of a type that the tissue lacks can only raise the bounds of its nearest type.
    """
    common_profiles, n_types = profiles[:, anchor.gene_indices], len(profiles)
    types = _match_types(anchor.counts, common_profiles)
    type_counts = sum_rows_by_group(anchor.counts, types, n_types)
    is_matched = np.bincount(types, minlength=n_types) >= MIN_TYPE_CELLS
    # The totals are scaled to all genes of the spatial panel, as the profiles are.
    type_totals = (type_counts.sum(axis=1) + 1) / common_profiles.sum(axis=1)
    top_entries = (common_profiles * is_matched[:, None]).argmax(axis=0), np.arange(len(anchor.gene_indices))
    scales = common_profiles[top_entries] * type_totals[top_entries[0]] / (type_counts[top_entries] + 1)
    bounds = TOLERANCE * scales * special.gammaincinv(type_counts + 1, UPPER_QUANTILE) / type_totals[:, None]
    is_bounded = is_matched[:, None] & (type_counts[top_entries] >= MIN_GENE_COUNTS)
    max_rates = np.ones_like(profiles)
    max_rates[:, anchor.gene_indices] = np.where(is_bounded, bounds, 1)
    return max_rates


def _match_types(counts: sparse.csr_array, profiles: np.ndarray) -> np.ndarray:
    """Return the most likely type of each dissociated cell, alternating with an estimate of the gene efficiencies."""
    efficiencies, library_sizes = np.ones(profiles.shape[1]), counts.sum(axis=1)
    for _ in range(N_MATCHING_ROUNDS):
        rates = profiles * efficiencies
        rates /= rates.sum(axis=1, keepdims=True)
        types = (counts @ np.log(rates).T).argmax(axis=1)
        expected_counts = np.bincount(types, library_sizes, len(profiles)) @ rates
        efficiencies *= (counts.sum(axis=0) + EFFICIENCY_PSEUDOCOUNT) / (expected_counts + EFFICIENCY_PSEUDOCOUNT)
    return types
