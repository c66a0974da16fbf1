"""Local bivariate Moran's R of ligand-receptor pairs for each cell, and the signal between cell types."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.analysis.communication.partner_expression import LigandReceptorPairs, PartnerExpression
from nichelens.models.analysis.communication.spatial_graph import CommunicationGraph, SpatialWeights, Subgraph
from nichelens.models.analysis.expression.normalization import NormalizedLayer


@dataclass(frozen=True)
class LocalCoexpression:
    """The local statistics, averaged over the pairs with equal weights.

    Attributes
    ----------
    scores
        Local Moran's R divided by its standard deviation for spatially random genes. It is zero where neither partner
        is above its mean in the cell, and NaN where no pair was measured. Shape (n_cells,).
    flows
        The fraction of the signal from each sender type (rows) to each receiver type (columns). The signal is the sum
        of weight * ligand * receptor over the edges on which both are above their means. Shape (n_types, n_types).
    """

    scores: np.ndarray
    flows: np.ndarray


def compute_local_coexpression(
    expression: NormalizedLayer, graph: CommunicationGraph, pairs: LigandReceptorPairs, cell_types: Groups
) -> LocalCoexpression:
    """Score every cell of the dataset for `pairs`, and sum the signal between `cell_types`."""
    subgraphs = list(graph.iter_subgraphs())
    partners_by_subgraph = parallel_map(
        lambda subgraph: PartnerExpression(expression, subgraph.cell_indices, pairs, is_spots=subgraph.is_spots),
        subgraphs,
    )
    score_sums, pair_counts = np.zeros((2, len(cell_types.codes)), np.float32)
    n_codes = len(cell_types) + 1  # code 0 collects the unlabelled cells
    flows = np.zeros((len(pairs), n_codes, n_codes))

    def score_subgraph(subgraph: Subgraph, residuals: np.ndarray, *, pair_index: int, std: np.ndarray) -> np.ndarray:
        """Add one pair to the scores of the subgraph's cells, and return its flows."""
        weights = subgraph.get_weights(
            is_contact=pairs.is_contact[pair_index], has_common_gene=pairs.has_common_gene[pair_index]
        )
        z_scores = (residuals / np.maximum(std, 1e-9)).astype(np.float32)
        scores = _compute_local_scores(weights, z_scores)
        if pairs.has_common_gene[pair_index]:
            # Local R has a sending and a receiving term. A common gene correlates them, which raises its null variance.
            squares = np.square(residuals).sum(axis=0, dtype=np.float64)
            scores /= np.sqrt(1 + residuals.prod(axis=1).sum(dtype=np.float64) ** 2 / max(squares.prod(), 1e-12))
        score_sums[subgraph.cell_indices] += scores
        pair_counts[subgraph.cell_indices] += 1
        type_codes = cell_types.codes[subgraph.cell_indices].astype(np.int32) + 1
        is_compiled = partners_by_subgraph[0].is_compiled
        return _sum_flows(weights, np.maximum(z_scores, 0), type_codes, n_codes, is_compiled=is_compiled)

    for pair_index, partner_indices in enumerate(np.column_stack([pairs.ligand_indices, pairs.receptor_indices])):
        measured_subgraph_indices = [
            index for index, partners in enumerate(partners_by_subgraph) if partners.is_measured[partner_indices].all()
        ]
        residuals = parallel_map(
            lambda partners, indices: partners.compute_residuals(indices)[0],
            [partners_by_subgraph[index] for index in measured_subgraph_indices],
            [partner_indices] * len(measured_subgraph_indices),
        )
        sum_of_squares = sum(np.einsum("ij,ij->j", block, block, dtype=np.float64) for block in residuals)
        std = np.sqrt(sum_of_squares / max(sum(map(len, residuals)), 1))
        score_pair = partial(score_subgraph, pair_index=pair_index, std=std)
        flows[pair_index] = sum(
            parallel_map(score_pair, [subgraphs[index] for index in measured_subgraph_indices], residuals)
        )
    flows = flows[:, 1:, 1:]
    fractions = (flows / np.maximum(flows.sum(axis=(1, 2), keepdims=True), 1e-12)).sum(axis=0)
    scores = score_sums / np.where(pair_counts > 0, pair_counts, np.nan)
    return LocalCoexpression(scores, fractions / max(fractions.sum(), 1e-12))


def _compute_local_scores(weights: SpatialWeights, z_scores: np.ndarray) -> np.ndarray:
    """Return the standardized local Moran's R, given the ligand's and the receptor's `z_scores` (n_cells, 2)."""
    ligands, receptors = np.ascontiguousarray(z_scores.T)  # SciPy is faster on two vectors than on two columns
    local_r = ligands * weights.compute_lag(receptors) + receptors * weights.compute_lag(ligands)
    # The product within a spot occurs in both terms of `local_r`, so its variance counts four times.
    variance = 2 * (1 - weights.diagonal) ** 2 * weights.squared_weight_sums + 4 * weights.diagonal**2
    # The joint absence of both partners gives a positive R but is not a signal.
    return np.where((ligands > 0) | (receptors > 0), local_r / np.sqrt(np.maximum(variance, 1e-12)), 0)


def _sum_flows(
    weights: SpatialWeights, excess: np.ndarray, type_codes: np.ndarray, n_types: int, *, is_compiled: bool
) -> np.ndarray:
    """Return the signal (n_types, n_types), given `excess` (n_cells, 2), the positive part of the z-scores."""
    sender_indices = np.flatnonzero(excess[:, 0])
    if is_compiled:
        from nichelens.models.analysis.communication.kernels import sum_edge_signals

        edges = weights.neighbours
        between_cell_flows = sum_edge_signals((edges.data, edges.indices, edges.indptr), excess, type_codes, n_types)
    else:
        edges = weights.neighbours[sender_indices]
        edge_sender_indices = np.repeat(sender_indices, np.diff(edges.indptr))
        edge_signals = edges.data * excess[edge_sender_indices, 0] * excess[edges.indices, 1]
        edge_codes = type_codes[edge_sender_indices] * n_types + type_codes[edges.indices]
        between_cell_flows = np.bincount(edge_codes, edge_signals, n_types**2).reshape(n_types, -1)
    within_spot_flows = np.bincount(type_codes[sender_indices], excess[sender_indices].prod(axis=1), n_types)
    return (1 - weights.diagonal) * between_cell_flows + weights.diagonal * np.diag(within_spot_flows)
