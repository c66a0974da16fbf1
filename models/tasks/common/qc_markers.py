"""The marker genes for denoising QC, parsed from the user's list or selected from labelled cells."""

from typing import Literal

import numpy as np
from scipy import sparse

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.gene_matching import match_genes
from nichelens.data.core.groups import Groups
from nichelens.data.core.marker_lists import parse_marker_list
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.expression.normalization import compute_median_library_size
from nichelens.models.metrics.marker_specificity import (
    MarkerSet,
    call_positive_cells,
    select_enriched_markers,
    select_specific_markers,
)
from nichelens.models.stats.sampling import subsample_indices

MIN_CELLS_PER_TYPE, MAX_CELLS_PER_TYPE = 10, 500
MAX_SAMPLED_CELLS = 40_000  # in all types
# The minimum on-target and maximum off-target fractions of positive cells. Nuclei have more ambient RNA.
POSITIVE_FRACTION_THRESHOLDS = {"cells": (0.05, 0.01), "nuclei": (0.2, 0.1)}
GENE_CHUNK_SIZE = 500  # bounds the memory of the dense (cells, genes) array


def get_common_gene_mask(dataset: Dataset) -> np.ndarray:
    """Return the (n_genes,) mask of the genes that were measured in every cell."""
    return dataset.get_measured_genes_by_group(Groups.from_single_group(dataset.n_cells))[0]


def parse_markers(dataset: Dataset, marker_texts: tuple[str, ...]) -> MarkerSet:
    """Parse and validate marker lists such as "T cell: Cd3e Cd2, B cell: Cd19"."""
    marker_list = parse_marker_list(", ".join(marker_texts), dataset.gene_lookup)
    if message := marker_list.describe_unknown_names(dataset.gene_lookup):
        raise NichelensError(message)
    gene_indices_by_type: dict[str, list[int]] = {}
    for type_name, gene_index in marker_list.markers:
        if not type_name:
            raise NichelensError(
                f"The marker {dataset.genes['name'][gene_index]} has no cell type. "
                "Write markers as a type, a colon and genes, like 'T cell: Cd3e Cd2'."
            )
        gene_indices_by_type.setdefault(type_name, []).append(gene_index)
    gene_indices, is_common = [marker.gene_index for marker in marker_list.markers], get_common_gene_mask(dataset)
    for gene_index in gene_indices:
        if gene_indices.count(gene_index) > 1 or not is_common[gene_index]:
            problem = "is listed twice" if is_common[gene_index] else "was not measured in every section"
            raise NichelensError(f"The marker {dataset.genes['name'][gene_index]} {problem}. Remove it from the list.")
    if len(gene_indices_by_type) < 2:
        raise NichelensError(
            f"The list has markers of {format_count(len(gene_indices_by_type), 'cell type')}. "
            "Give at least two cell types."
        )
    return MarkerSet.from_genes_by_type(
        {name: np.array(type_gene_indices) for name, type_gene_indices in gene_indices_by_type.items()}
    )


def select_markers(
    dataset: Dataset, source: Dataset, source_labels: Groups, assay: Literal["cells", "nuclei"], seed: int
) -> MarkerSet:
    """Select markers from the raw expression of labelled cells.

    Parameters
    ----------
    dataset
        The denoised dataset, to whose genes the returned indices refer.
    source, source_labels
        The dataset from which markers are selected, which may be `dataset` itself, and its cell types.
    assay
        What was sequenced, if `source` holds dissociated counts.
    seed
        The seed of the sample of cells.
    """
    gene_indices, source_gene_indices = _match_common_genes(dataset, source)
    layer = source.sparse_layer()
    cell_indices_by_type = {}
    max_cells = min(MAX_CELLS_PER_TYPE, MAX_SAMPLED_CELLS // max(len(source_labels), 1))
    max_cells = max(max_cells, MIN_CELLS_PER_TYPE)
    for name, cell_indices in zip(source_labels.names, source_labels.iter_members(), strict=True):
        sampled_indices = subsample_indices(cell_indices[layer.cell_totals[cell_indices] > 0], max_cells, seed)
        if len(sampled_indices) >= MIN_CELLS_PER_TYPE:
            cell_indices_by_type[name] = sampled_indices
    if len(cell_indices_by_type) < 2:
        return MarkerSet.from_genes_by_type({})

    cell_indices = np.concatenate(list(cell_indices_by_type.values()))
    type_sizes = np.array([len(indices) for indices in cell_indices_by_type.values()])
    sampled_types = Groups(np.repeat(np.arange(len(type_sizes)), type_sizes), tuple(cell_indices_by_type))
    averaging_matrix = sampled_types.to_indicator_matrix() / type_sizes[:, None]
    scales = (compute_median_library_size(layer.cell_totals) / layer.cell_totals[cell_indices]).astype(np.float32)
    values = (sparse.diags_array(scales) @ layer.by_cell[cell_indices][:, source_gene_indices]).tocsc()

    mean_expression = None
    if source.is_spatial or not source.is_counts:
        mean_expression = np.zeros((len(type_sizes), dataset.n_genes))
        mean_expression[:, gene_indices] = (averaging_matrix @ values).toarray()
        detected_fractions = (averaging_matrix @ (values > 0)).toarray()
        marker_columns = select_enriched_markers(mean_expression[:, gene_indices], detected_fractions)
    else:
        starts = range(0, len(gene_indices), GENE_CHUNK_SIZE)
        chunks = (values[:, start : start + GENE_CHUNK_SIZE].toarray() for start in starts)
        positive_fractions = np.hstack([averaging_matrix @ call_positive_cells(chunk) for chunk in chunks])
        marker_columns = select_specific_markers(positive_fractions, *POSITIVE_FRACTION_THRESHOLDS[assay])
    genes_by_type = {
        name: gene_indices[columns] for name, columns in zip(cell_indices_by_type, marker_columns, strict=True)
    }
    return MarkerSet.from_genes_by_type(genes_by_type, mean_expression)


def _match_common_genes(dataset: Dataset, source: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices, in `dataset` and in `source`, of the genes that every cell of both measured."""
    gene_indices = source_gene_indices = np.arange(dataset.n_genes)
    if source.id != dataset.id:
        match = match_genes(dataset.genes, source.genes)
        gene_indices, source_gene_indices = match.first_indices, match.second_indices
    is_common = get_common_gene_mask(dataset)[gene_indices] & get_common_gene_mask(source)[source_gene_indices]
    if not is_common.any():
        raise NichelensError(
            f"{dataset.name} and {source.name} have no gene that all their cells measured. Choose other markers."
        )
    return gene_indices[is_common], source_gene_indices[is_common]
