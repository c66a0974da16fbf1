"""Global bivariate Moran's R of ligand-receptor pairs, with p-values that account for spatial autocorrelation.

Each subgraph contributes additive sufficient statistics, so R can be computed for any union of subgraphs, such as a
replicate.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from nichelens.data.core.layers import SparseLayer
from nichelens.data.runtime.parallel import parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.communication.partner_expression import LigandReceptorPairs, PartnerExpression
from nichelens.models.analysis.communication.spatial_graph import DEFAULT_NEIGHBOURS, SpatialWeights, Subgraph
from nichelens.models.analysis.communication.spatial_null import (
    LagGrid,
    compute_null_moments,
    compute_p_values,
)
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.analysis.spatial.row_blocks import dot_column_pairs, dot_columns

MAX_DENSE_ENTRIES = 32_000_000  # the limit on n_cells * n_partners of the pairs that are scored together
MIN_EXPRESSING_CELLS = 10

# The sufficient statistics of one pair in one subgraph. x is the ligand's residual, y the receptor's, and Wy its lag.
SUMS_DTYPE = np.dtype(
    [
        ("n_cells", float),
        ("n_ligand_cells", float),
        ("n_receptor_cells", float),
        ("cross_product", float),  # sum(x * Wy)
        ("ligand_squares", float),  # sum(x ** 2)
        ("receptor_squares", float),  # sum(y ** 2)
        ("lag_squares", float),  # sum(Wy ** 2)
        ("null_variance", float),  # of the cross product; NaN if it was not requested
        ("null_third_moment", float),
    ]
)


@dataclass(frozen=True)
class Coexpression:
    """The statistics of each pair, all of the shape (n_pairs,).

    All but `n_cells` are NaN where a partner was not measured, is constant, or is expressed in too few cells.
    `ligand_fraction` and `receptor_fraction` are the fractions of cells that express each partner.
    """

    moran_r: np.ndarray
    z_score: np.ndarray
    p_value: np.ndarray
    n_cells: np.ndarray
    ligand_fraction: np.ndarray
    receptor_fraction: np.ndarray

    @classmethod
    def from_sums(cls, sums: np.ndarray, min_cells: int = MIN_EXPRESSING_CELLS) -> Coexpression:
        """Pool `sums` (n_subgraphs, n_pairs) of `SUMS_DTYPE`. Both partners must be expressed in `min_cells` cells."""
        totals = {name: sums[name].sum(axis=0) for name in SUMS_DTYPE.names or ()}
        is_expressed = np.minimum(totals["n_ligand_cells"], totals["n_receptor_cells"]) >= min_cells
        is_variable = np.minimum(totals["ligand_squares"], totals["receptor_squares"]) > 1e-8 * totals["n_cells"]
        is_testable = is_expressed & is_variable & (totals["lag_squares"] > 0) & (totals["null_variance"] != 0)
        totals = {name: np.where(is_testable, values, np.nan) for name, values in totals.items()}
        cross_product, null_variance = totals["cross_product"], totals["null_variance"]
        squared_norm = totals["ligand_squares"] * totals["lag_squares"]
        skewness = totals["null_third_moment"] / null_variance**1.5
        return cls(
            moran_r=cross_product / np.sqrt(totals["ligand_squares"] * totals["receptor_squares"]),
            z_score=cross_product / np.sqrt(null_variance),
            p_value=compute_p_values(cross_product / np.sqrt(squared_norm), null_variance / squared_norm, skewness),
            n_cells=sums["n_cells"].sum(axis=0).astype(np.int64),
            ligand_fraction=totals["n_ligand_cells"] / totals["n_cells"],
            receptor_fraction=totals["n_receptor_cells"] / totals["n_cells"],
        )

    def to_columns(self) -> dict[str, np.ndarray]:
        """Return the values by their column names in the result table."""
        return {
            "moran_r": self.moran_r,
            "z_score": self.z_score,
            "p_value": self.p_value,
            "n_cells": self.n_cells,
            "ligand_share": self.ligand_fraction,
            "receptor_share": self.receptor_fraction,
        }


def compute_subgraph_sums(
    expression: NormalizedLayer,
    subgraphs: Iterable[Subgraph],
    positions: np.ndarray | None,
    pairs: LigandReceptorPairs,
    progress: Progress,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the sufficient statistics of every pair in every subgraph.

    `positions` (n_cells, n_axes) are used only to estimate each partner's autocovariance, for the p-values. With
    None, the null moments are skipped, which takes half the time.

    Returns
    -------
    first_cell_indices
        The index of one cell of each subgraph, by which a caller can look up its replicate. Shape (n_subgraphs,).
    sums
        Records of `SUMS_DTYPE`. Shape (n_subgraphs, n_pairs).
    """
    count_cells = progress.create_counter(int(expression.cell_mask.sum()))

    def score_subgraph(subgraph: Subgraph) -> tuple[int, np.ndarray]:
        partners = PartnerExpression(expression, subgraph.cell_indices, pairs, is_spots=subgraph.is_spots)
        grid = None if positions is None else LagGrid(positions[subgraph.cell_indices], partners.strata)
        n_cells, sums = len(subgraph.cell_indices), np.zeros(len(pairs), SUMS_DTYPE)
        is_measured = partners.is_measured[pairs.ligand_indices] & partners.is_measured[pairs.receptor_indices]
        for is_contact, has_common_gene in product((False, True), repeat=2):
            weights = subgraph.get_weights(is_contact=is_contact, has_common_gene=has_common_gene)
            uses_weights = is_measured & (pairs.is_contact == is_contact) & (pairs.has_common_gene == has_common_gene)
            for chunk in _split_pairs(pairs, np.flatnonzero(uses_weights), MAX_DENSE_ENTRIES // n_cells):
                sums[chunk] = _compute_sums(partners, pairs, chunk, weights, grid)
                count_cells(n_cells * len(chunk) / is_measured.sum())
        return subgraph.cell_indices[0], sums

    results = parallel_map(score_subgraph, subgraphs)
    first_cell_indices = np.array([cell_index for cell_index, _ in results], np.int64)
    return first_cell_indices, np.array([sums for _, sums in results], SUMS_DTYPE).reshape(-1, len(pairs))


def estimate_scoring_bytes(
    layer: SparseLayer, pairs: LigandReceptorPairs, n_cells: int, *, uses_null_model: bool
) -> int:
    """Return the memory that scoring one subgraph needs: its sparse values and edges, and a chunk's dense arrays."""
    n_entries = np.diff(layer.by_gene.indptr)[np.unique(pairs.subunit_weights.indices)].sum()
    n_dense_entries = min(n_cells * pairs.subunit_weights.shape[0], MAX_DENSE_ENTRIES)
    sparse_bytes = 8 * n_cells * (n_entries / layer.by_cell.shape[0] + DEFAULT_NEIGHBOURS)
    # Half of the partners also have a lag, and an autocovariance has two values for every three cells.
    return int(sparse_bytes + n_dense_entries * (8 if uses_null_model else 6))


def _split_pairs(pairs: LigandReceptorPairs, pair_indices: np.ndarray, max_partners: int) -> Iterator[np.ndarray]:
    """Yield chunks of `pair_indices` with up to `max_partners` ligands and receptors, or with one pair."""
    pair_indices = pair_indices[np.argsort(pairs.receptor_indices[pair_indices], kind="stable")]
    while len(pair_indices):
        first_uses = [
            np.unique(indices[pair_indices], return_index=True)[1]
            for indices in (pairs.ligand_indices, pairs.receptor_indices)
        ]
        partner_counts = np.bincount(np.concatenate(first_uses), minlength=len(pair_indices)).cumsum()
        chunk, pair_indices = np.split(pair_indices, [max(int(partner_counts.searchsorted(max_partners, "right")), 1)])
        yield chunk


def _compute_sums(
    partners: PartnerExpression,
    pairs: LigandReceptorPairs,
    pair_indices: np.ndarray,
    weights: SpatialWeights,
    grid: LagGrid | None,
) -> np.ndarray:
    """Return the records of `pair_indices` in one subgraph."""
    dot_pairs = dot_column_pairs
    if partners.is_compiled:
        from nichelens.models.analysis.communication import kernels

        dot_pairs = kernels.dot_column_pairs
    ligand_indices, ligand_columns = np.unique(pairs.ligand_indices[pair_indices], return_inverse=True)
    receptor_indices, receptor_columns = np.unique(pairs.receptor_indices[pair_indices], return_inverse=True)
    ligands, receptors = partners.compute_residuals(ligand_indices, receptor_indices)
    sums = np.full(len(pair_indices), np.nan, SUMS_DTYPE)
    sums["n_cells"] = len(ligands)
    sums["n_ligand_cells"] = partners.n_expressing_cells[ligand_indices][ligand_columns]
    sums["n_receptor_cells"] = partners.n_expressing_cells[receptor_indices][receptor_columns]
    sums["ligand_squares"] = dot_columns(ligands, ligands)[ligand_columns]
    sums["receptor_squares"] = dot_columns(receptors, receptors)[receptor_columns]
    lags = weights.compute_lag(receptors, is_compiled=partners.is_compiled)
    if grid is not None:  # only the null model needs this, because the ligands are orthogonal to depth already
        partners.regress_out_depth(lags)
    sums["lag_squares"] = dot_columns(lags, lags)[receptor_columns]
    sums["cross_product"] = dot_pairs(ligands, ligand_columns, lags, receptor_columns)
    if grid is not None:
        correlation = dot_pairs(ligands, ligand_columns, receptors, receptor_columns)
        correlation /= np.sqrt(np.maximum(sums["ligand_squares"] * sums["receptor_squares"], 1e-12))
        del receptors
        sums["null_variance"], sums["null_third_moment"] = compute_null_moments(
            grid.compute_moments(ligands),
            ligand_columns,
            grid.compute_moments(lags),
            receptor_columns,
            np.clip(correlation, -1, 1),
        )
    return sums
