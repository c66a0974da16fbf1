"""Trace the counts that a stored fit removed from one cell to its neighbours and to background, without torch."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.layers import GeneratedLayer
from nichelens.models.resolvi.attribution import N_INFERENCE_EM_ITERATIONS, SourceProfiles
from nichelens.models.resolvi.mixing_prior import DIFFUSION, MixingPrior
from nichelens.models.resolvi.neighbourhood import build_neighbourhood
from nichelens.models.resolvi.output import FRACTION_COLUMNS, DenoiseOutput, require_fit
from nichelens.models.resolvi.subgraph import CellSubgraph

MIN_RATE = 1e-30
MAX_LOG_ODDS = 200.0  # exceeds the log ratio of any two rates by enough to saturate the logistic function


@dataclass(frozen=True, eq=False)
class TracedCounts:
    """The sources of the removed counts of a cell. Its entries are its non-zero counts, in the order of the genes.

    Attributes
    ----------
    neighbour_indices
        The cells that the model allows as sources, nearest first. Shape (n_neighbours,).
    neighbour_counts
        The expected counts from each of them. Shape (n_neighbours, n_entries).
    background_counts
        The expected counts from background. Shape (n_entries,).
    """

    neighbour_indices: np.ndarray
    neighbour_counts: np.ndarray
    background_counts: np.ndarray


def trace_removed_counts(dataset: Dataset, cell_index: int) -> TracedCounts:
    """Divide each removed count of a cell that has counts among the sources, in proportion to their rates.

    A source's rate is its mixture weight times its expression of the gene. The parts of each gene sum to its raw minus
    its corrected count, and the totals of the neighbours and of background are those that the fit stored.
    """
    fit, raw_layer = require_fit(dataset), dataset.sparse_layer()
    coefficients = np.array(DenoiseOutput.from_result(fit).mixing_coefficients)
    entries = slice(*raw_layer.by_cell.indptr[cell_index : cell_index + 2])
    raw_counts = raw_layer.by_cell.data[entries].astype(float)
    removed_counts = np.maximum(raw_counts - dataset.sparse_layer("corrected").by_cell.data[entries], 0)
    if not np.isfinite(dataset.layout("measured").positions[cell_index]).all():
        return TracedCounts(np.empty(0, np.intp), np.empty((0, len(raw_counts))), removed_counts)

    data = build_neighbourhood(dataset, cell_index)
    subgraph = CellSubgraph(data, np.array([0]))
    sources, node_indices = SourceProfiles(subgraph), data.cell_indices[subgraph.node_cells]
    sources.set_expression([GeneratedLayer(fit, raw_layer.gene_panels).decode_block(node_indices, slice(None))])
    prior_weights = MixingPrior.from_coefficients(data.n_sections, coefficients).predict_weights(sources.features)
    mixture = sources.fit_mixtures(prior_weights, N_INFERENCE_EM_ITERATIONS)

    is_neighbour = subgraph.neighbour_mask[0]
    nodes = subgraph.neighbour_nodes[0, is_neighbour]
    if not len(nodes):
        return TracedCounts(node_indices[nodes], np.empty((0, len(raw_counts))), removed_counts)
    weights = mixture.weights[0, DIFFUSION][is_neighbour, None].astype(float)
    rates = weights * sources.node_expression[nodes[:, None], subgraph.entry_genes] + MIN_RATE
    background_total = fit.get_column(FRACTION_COLUMNS["background"]).numeric_values[cell_index] * raw_counts.sum()
    log_odds = np.log((mixture.background_rates + MIN_RATE) / rates.sum(axis=0))
    background_counts = _allocate_total(background_total, removed_counts, log_odds)
    neighbour_counts = (removed_counts - background_counts) * rates / rates.sum(axis=0)
    return TracedCounts(node_indices[nodes], neighbour_counts, background_counts)


def _allocate_total(total: float, counts: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """Return `counts * expit(log_odds + offset)` for the offset at which that sums to `total`.

    A fit stores the background of each cell, but not that of each gene in it.
    """

    def allocate_counts(offset: float) -> np.ndarray:
        return counts * special.expit(log_odds + offset)

    lowest, highest = allocate_counts(-MAX_LOG_ODDS), allocate_counts(MAX_LOG_ODDS)
    if not lowest.sum() < total < highest.sum():
        return highest if total >= highest.sum() else np.zeros_like(counts)
    return allocate_counts(
        optimize.brentq(lambda offset: allocate_counts(offset).sum() - total, -MAX_LOG_ODDS, MAX_LOG_ODDS)
    )
