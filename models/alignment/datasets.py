"""Select and load the genes and cells on which two datasets of the library are aligned."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Literal

import numpy as np
from scipy import sparse

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_insufficient_count, pluralize
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.alignment.features import select_variable_genes
from nichelens.models.alignment.populations import find_marker_columns
from nichelens.models.alignment.shared_genes import MAX_GENES, MIN_REFERENCE_CELLS, find_shared_genes

GENE_SELECTION_CELLS = 3000  # sampled from all references together
MAX_RARE_FRACTION = 0.005  # a smaller type has fewer than 15 cells in that sample
MAX_MARKER_GENES = 200  # of rare groups, in addition to `MAX_GENES`


def load_dataset_pair(
    reference: Dataset,
    query: Dataset,
    rng: np.random.Generator,
    *,
    reference_cells: np.ndarray | None = None,
    reference_labels: Groups | None = None,
    reference_layer: Literal["raw", "corrected"] = "raw",
    query_layer: Literal["raw", "corrected"] = "raw",
    find_populations: bool = True,
) -> tuple[ObservedCells, ObservedCells]:
    """Return the cells of `reference` and of `query` that express a shared gene, ready for `align_cells`.

    Parameters
    ----------
    reference_cells
        The indices of the reference cells to use. The default is all.
    reference_labels
        The types of all cells of `reference`. If given, its rare types replace its rare populations.
    find_populations
        Whether to search for rare populations. Their markers are then among the shared genes that are selected.
    """
    reference_cells = np.arange(reference.n_cells) if reference_cells is None else reference_cells
    query_cells = np.arange(query.n_cells)
    query_genes, (reference_genes,) = find_shared_genes(query, query_cells, [(reference, reference_cells)])
    expression = ExpressionMatrix.from_dataset(reference, reference_cells, reference_genes, reference_layer)
    expression = expression.drop_empty_cells()
    require_reference_cells(len(expression))
    observed_reference = observe_cells(reference, expression, rng)
    observed_query = observe_cells(query, load_query(query, query_cells, query_genes, layer=query_layer), rng)
    if find_populations:
        observed_query = observed_query.with_rare_populations()
        if reference_labels is None:
            observed_reference = observed_reference.with_rare_populations()
    if len(query_genes) <= MAX_GENES:
        return observed_reference, observed_query
    columns = select_gene_columns([observed_reference], observed_query, rng, reference_labels)
    observed_reference, observed_query = observed_reference.select_genes(columns), observed_query.select_genes(columns)
    require_reference_cells(len(observed_reference))
    require_query_cells(query, len(observed_query))
    return observed_reference, observed_query


def select_gene_columns(
    references: Sequence[ObservedCells],
    query: ObservedCells,
    rng: np.random.Generator,
    reference_labels: Groups | None = None,
) -> np.ndarray:
    """Return the most variable shared genes, and the markers of the groups that are too rare to make them vary.

    `reference_labels` are the types of all cells in the dataset of the first of `references`.
    """
    expression, sample_size = references[0].expression, GENE_SELECTION_CELLS // len(references)
    sample = np.vstack([cells.expression.sample_rows(rng, sample_size) for cells in references])
    is_selected = np.zeros(expression.n_genes, bool)
    is_selected[select_variable_genes(sample, MAX_GENES)] = True
    marker_lists = [markers for cells in (*references, query) for markers in cells.list_marker_columns()]
    if reference_labels is not None:
        types = Groups(reference_labels.codes[expression.cell_indices], reference_labels.names)
        rare_types = (rows for rows in types.iter_members() if 1 < len(rows) < MAX_RARE_FRACTION * len(expression))
        marker_lists += find_marker_columns(expression, rare_types, ~is_selected, sample)
    # Every group's best marker comes before any group's second best.
    markers = (column for columns in zip_longest(*marker_lists) for column in columns if column is not None)
    is_selected[[column for column in dict.fromkeys(markers) if not is_selected[column]][:MAX_MARKER_GENES]] = True
    return np.flatnonzero(is_selected)


def load_query(
    query: Dataset,
    cell_indices: np.ndarray,
    gene_indices: np.ndarray,
    message_suffix: str = "",
    *,
    layer: Literal["raw", "corrected"] = "raw",
    values: sparse.csr_array | None = None,
) -> ExpressionMatrix:
    """Return the expression of those `cell_indices` that express at least one of `gene_indices`.

    Raises NichelensError if there are none. `message_suffix` identifies the group of cells in that error.
    `values` is a copy of the layer's matrix on a GPU, to be read instead of the stored one.
    """
    expression = ExpressionMatrix.from_dataset(query, cell_indices, gene_indices, layer)
    expression = (expression if values is None else replace(expression, values=values)).drop_empty_cells()
    require_query_cells(query, len(expression), message_suffix)
    return expression


def observe_cells(dataset: Dataset, expression: ExpressionMatrix, rng: np.random.Generator) -> ObservedCells:
    """Describe the cells of `expression`, which is a view of `dataset`, with its sections as batches."""
    batches = Groups(dataset.sections.codes[expression.cell_indices], dataset.sections.names)
    return ObservedCells.from_expression(expression, rng, batches)


def require_reference_cells(n_cells: int) -> None:
    if n_cells < MIN_REFERENCE_CELLS:
        raise NichelensError(
            f"{format_insufficient_count(n_cells, 'reference cell')} {pluralize(n_cells, 'expresses', 'express')} any "
            f"shared gene, and at least {MIN_REFERENCE_CELLS} are required. Choose another reference."
        )


def require_query_cells(query: Dataset, n_cells: int, message_suffix: str = "") -> None:
    if not n_cells:
        raise NichelensError(
            f"No cell of {query.name}{message_suffix} expresses a gene of the reference. Choose another reference."
        )
