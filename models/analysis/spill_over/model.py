"""Estimate how spill-over from each cell type has changed the mean expression of groups of cells."""

from dataclasses import dataclass

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.data.core.layers import SparseLayer
from nichelens.data.core.layouts import Layout
from nichelens.data.runtime.parallel import parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.expression.row_sums import MIN_COMPILED_ENTRIES
from nichelens.models.analysis.spill_over.exposure import (
    MAX_SOURCES,
    N_NEIGHBOURS,
    ExposureGraph,
    build_exposure_graph,
    compute_library_sizes,
)
from nichelens.models.analysis.spill_over.rates import (
    TypeRates,
    count_effective_counts,
    estimate_type_rates,
    fit_spill_over,
)
from nichelens.models.stats.sampling import compute_group_size_limit, subsample_indices

# The groups together are represented by a sample of at most this many stored values, within the limits on cells.
MAX_SAMPLE_ENTRIES = 20_000_000
MIN_SAMPLE_CELLS, MAX_SAMPLE_CELLS = 20_000, 150_000
MIN_CELLS_PER_SAMPLE = 200  # of one group or type, however many there are
MAX_RATE_CELLS = 8000  # of one type
COMPILER_BYTES = 70_000_000  # numba and LLVM, once they are loaded


@dataclass(frozen=True)
class GroupSpillOver:
    """The mean profile of a group of cells, and how spill-over has changed it.

    Attributes
    ----------
    measured_fraction
        The fraction of the cells that measured each gene, shape (n_genes,). The means are over those cells.
    profile, variance
        Each gene's mean fraction of a cell's counts, and the variance of that mean. Shape (n_genes,).
    received
        The part of `profile` that came from neighbours.
    foreign
        The part of `received` that came from types in which the gene is much higher than in the receiving type.
    source_codes
        The codes of the source types, shape (n_sources,).
    changes
        The change of `profile` due to each source type, shape (n_sources, n_genes). It is negative for the group's
        own genes, whose fractions the additional counts dilute.
    """

    measured_fraction: np.ndarray
    profile: np.ndarray
    variance: np.ndarray
    received: np.ndarray
    foreign: np.ndarray
    source_codes: np.ndarray
    changes: np.ndarray


def estimate_spill_over(
    layer: SparseLayer, layout: Layout, sections: Groups, cell_types: Groups, groups: Groups, progress: Progress
) -> dict[int, GroupSpillOver]:
    """Estimate the spill-over into each group of cells.

    Parameters
    ----------
    layer
        The raw expression values.
    layout
        The measured positions.
    sections
        The section of every cell.
    cell_types
        The type of every cell. A cell without one is ignored, and neighbours of a cell's own type are no source.
    groups
        The compared groups, which need not be cell types.
    progress
        Advanced once per group.

    Returns
    -------
    The estimate for each group that has a cell with expression and a type, by its code.
    """
    library_sizes = compute_library_sizes(layer, groups.codes >= 0)
    is_usable = (library_sizes > 0) & (cell_types.codes >= 0)
    n_sample_cells = count_sample_cells(layer)
    indices_by_group = _sample_groups(groups, is_usable, n_sample_cells, n_sample_cells)
    if not indices_by_group:
        return {}
    group_indices = np.concatenate(list(indices_by_group.values()))
    # Rates come from all cells of the compared types, because a small group would determine them poorly.
    gene_panels = layer.gene_panels
    gene_mask = gene_panels.is_measured[np.unique(gene_panels.cell_panel_indices[group_indices])].all(axis=0)
    has_genes = gene_panels.is_measured[:, gene_mask].all(axis=1)[gene_panels.cell_panel_indices]
    is_target = is_usable & has_genes & np.isin(cell_types.codes, np.unique(cell_types.codes[group_indices]))
    indices_by_type = _sample_groups(cell_types, is_target, n_sample_cells // 2, MAX_RATE_CELLS)
    is_sampled = np.zeros(len(library_sizes), bool)
    is_sampled[np.concatenate([group_indices, *indices_by_type.values()])] = True
    graph = build_exposure_graph(layer, layout, cell_types, library_sizes, is_sampled)
    type_rates = estimate_type_rates(graph, indices_by_type, sections, gene_mask)
    count_finished = progress.start_stage(progress.stage, 0.4, 1).create_counter(len(indices_by_group))

    def estimate_group(indices: np.ndarray) -> GroupSpillOver:
        estimate = _estimate_group(graph, type_rates, indices)
        count_finished(1)
        return estimate

    return dict(zip(indices_by_group, parallel_map(estimate_group, indices_by_group.values()), strict=True))


def estimate_model_bytes(layer: SparseLayer, n_types: int, n_groups: int, n_grouped_cells: int) -> int:
    """Return the peak memory of `estimate_spill_over`, for `n_groups` that hold `n_grouped_cells` of `n_types`."""
    n_cells, n_genes = layer.by_cell.shape
    # The groups have one sample, and their types another of half the size.
    n_graph_cells = min(n_cells, 1.5 * min(count_sample_cells(layer), max(n_grouped_cells, MAX_RATE_CELLS)))
    n_sources = min(n_types, MAX_SOURCES)
    type_bytes = 10 * n_sources  # per gene: a float32 field, an anchor flag, and 24 bytes for every fifth, an anchor
    group_bytes = 4 * n_sources + 40  # per gene: a float32 change by each source, and five float64 means
    graph_bytes = 20 * N_NEIGHBOURS * n_graph_cells  # indices, distances, exposures and two temporary arrays
    compiler_bytes = COMPILER_BYTES if layer.by_cell.nnz >= MIN_COMPILED_ENTRIES else 0
    return int(compiler_bytes + graph_bytes + n_genes * (type_bytes * n_types + group_bytes * n_groups))


def count_sample_cells(layer: SparseLayer) -> int:
    """Return the number of cells that represent the groups, if they have as many."""
    n_cells = MAX_SAMPLE_ENTRIES * layer.by_cell.shape[0] // max(layer.by_cell.nnz, 1)
    return min(max(n_cells, MIN_SAMPLE_CELLS), MAX_SAMPLE_CELLS)


def _sample_groups(groups: Groups, mask: np.ndarray, n_total: int, max_per_group: int) -> dict[int, np.ndarray]:
    """Return about `n_total` cells of `mask` by group code. Small groups are complete, and large ones equally large."""
    members = {code: indices[mask[indices]] for code, indices in enumerate(groups.iter_members())}
    limit = compute_group_size_limit(np.array([len(indices) for indices in members.values()]), n_total)
    limit = min(max(limit, MIN_CELLS_PER_SAMPLE), max_per_group)
    return {code: subsample_indices(indices, limit, seed=0) for code, indices in members.items() if len(indices)}


def _estimate_group(graph: ExposureGraph, type_rates: dict[int, TypeRates], cell_indices: np.ndarray) -> GroupSpillOver:
    """Fit the cells of each type separately, and return the mean over all `cell_indices`."""
    type_codes, n_genes = graph.cell_types.codes[cell_indices], graph.layer.by_cell.shape[1]
    profile_sum, received_sum, foreign_sum = np.zeros((3, n_genes))
    change_sums: dict[int, np.ndarray] = {}
    for code in np.unique(type_codes).tolist():
        indices = cell_indices[type_codes == code]
        profile = graph.compute_mean_profile(indices)
        n_counts = count_effective_counts(graph.library_sizes[indices])
        source_codes, spill_over = fit_spill_over(
            type_rates[code], graph.compute_surroundings(indices), profile, n_counts
        )
        own_profile = np.maximum(profile - spill_over.sum(axis=0), 0) / (1 - spill_over.sum())
        changes = len(indices) * (spill_over - spill_over.sum(axis=1, keepdims=True) * own_profile)
        profile_sum += len(indices) * profile
        received_sum += len(indices) * spill_over.sum(axis=0)
        foreign_sum += len(indices) * spill_over.sum(axis=0, where=type_rates[code].get_specific_genes(source_codes))
        for source_code, change in zip(source_codes.tolist(), changes, strict=True):
            change_sums[source_code] = change_sums.get(source_code, 0) + change
    main_codes = sorted(change_sums, key=lambda code: -np.abs(change_sums[code]).sum())[: 2 * MAX_SOURCES]
    gene_panels = graph.layer.gene_panels
    panel_sizes = np.bincount(gene_panels.cell_panel_indices[cell_indices], minlength=len(gene_panels.is_measured))
    measured_fraction = panel_sizes @ gene_panels.is_measured / len(cell_indices)
    n_measured = np.maximum(measured_fraction * len(cell_indices), 1)
    mean_profile = profile_sum / n_measured
    mean_square = graph.compute_mean_profile(cell_indices, is_squared=True) * len(cell_indices) / n_measured
    return GroupSpillOver(
        measured_fraction=measured_fraction,
        profile=mean_profile,
        variance=np.maximum(mean_square - mean_profile**2, 0) / n_measured,
        received=received_sum / n_measured,
        foreign=foreign_sum / n_measured,
        source_codes=np.array(main_codes, np.intp),
        changes=(np.reshape([change_sums[code] for code in main_codes], (-1, n_genes)) / n_measured).astype(np.float32),
    )
