"""Transfer labels between two datasets of the library."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, select_groups
from nichelens.data.runtime.errors import format_choices
from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.datasets import load_dataset_pair
from nichelens.models.alignment.shared_genes import describe_species_mismatch
from nichelens.models.annotation.labelled_cells import sample_by_type
from nichelens.models.annotation.markers import MARKER_COLUMNS, TypeExpression, build_marker_table
from nichelens.models.annotation.output import (
    MAX_REFERENCE_CELLS,
    MIN_TYPE_CELLS,
    PROPORTION_PREFIX,
    AnnotateOutput,
)
from nichelens.models.annotation.output_assembly import build_cell_table, group_cells, list_notes, summarize_types
from nichelens.models.annotation.transfer import transfer_labels


@dataclass(frozen=True)
class DatasetLayer:
    """A dataset, and the name of the layer that is read from it."""

    dataset: Dataset
    layer_name: Literal["raw", "corrected"]

    def compare_types(self, labels: Groups, cells: ObservedCells, rng: np.random.Generator) -> TypeExpression:
        """Test the shared genes of `cells` in each group of `labels`, which covers all cells of the dataset."""
        layer = self.dataset.sparse_layer(self.layer_name)
        return TypeExpression.from_layer(layer, labels, _get_gene_indices(cells), rng)


def annotate_dataset(
    query: DatasetLayer,
    reference: DatasetLayer,
    column_name: str,
    *,
    deconvolve: bool,
    min_probability: float,
    assign_all: bool,
    seed: int,
    progress: Progress,
) -> AnnotateOutput:
    """Transfer the reference's column `column_name` to `query`. The keyword arguments are the options of `Annotate`."""
    rng, all_labels = np.random.default_rng(seed), reference.dataset.get_labels(column_name)
    type_sizes = pd.Series(all_labels.sizes, all_labels.names)
    labels = select_groups(all_labels, list(type_sizes.index[type_sizes >= MIN_TYPE_CELLS]))
    progress.start_stage("Reading the shared genes", 0, 0.3)
    # Unlabelled reference cells are left out, so that a query cell that resembles only those is unassigned.
    reference_cells, query_cells = load_dataset_pair(
        reference.dataset,
        query.dataset,
        rng,
        reference_cells=sample_by_type(labels, MAX_REFERENCE_CELLS, rng),
        reference_labels=labels,
        reference_layer=reference.layer_name,
        query_layer=query.layer_name,
        find_populations=not deconvolve,
    )
    stage = progress.start_stage("Transferring labels", 0.3, 0.9)
    prediction = transfer_labels(reference_cells, labels, query_cells, rng, stage, deconvolve=deconvolve)

    progress.start_stage("Finding markers", 0.9, 1)
    cell_indices, type_names = query_cells.expression.cell_indices, prediction.labels.names
    cell_table = build_cell_table(
        prediction, cell_indices, query.dataset.n_cells, min_probability=min_probability, assign_all=assign_all
    )
    type_table, groups = summarize_types(prediction, cell_indices, cell_table), group_cells(cell_table)
    notes = list_notes(prediction, type_table, assign_all=assign_all)
    type_table["n_reference_cells"] = [*type_sizes[list(type_names)], 0]
    if "scaled" in (query.dataset.scale, reference.dataset.scale):
        type_table[["markers", "reference_markers"]] = ""
        marker_table = pd.DataFrame(columns=MARKER_COLUMNS)
        notes.append("Markers are not listed, because fold changes are undefined for scaled values.")
    else:
        gene_names = query.dataset.gene_display_names[_get_gene_indices(query_cells)]
        reference_groups = Groups(select_groups(labels, list(type_names)).codes, groups.names)
        query_types = query.compare_types(groups, query_cells, rng)
        reference_types = reference.compare_types(reference_groups, reference_cells, rng)
        type_table["markers"] = query_types.format_markers(gene_names)
        type_table["reference_markers"] = reference_types.format_markers(gene_names)
        marker_table = build_marker_table(query_types, reference_types, groups.names, gene_names)
    if omitted_names := [name for name in all_labels.names if name not in type_names]:
        notes.append(
            f"{format_choices(omitted_names)} could not be transferred. A type needs {MIN_TYPE_CELLS} reference cells "
            "and must express a shared gene."
        )
    if species_note := describe_species_mismatch(query.dataset.genes, reference.dataset.genes):
        notes.append(species_note)
    return AnnotateOutput(
        type_table=type_table if groups.sizes[-1] else type_table[:-1],
        marker_table=marker_table,
        cell_table=cell_table,
        agreement=prediction.agreement,
        reference_name=reference.dataset.name,
        reference_column=column_name,
        proportion_columns={name: column for name in type_names if (column := PROPORTION_PREFIX + name) in cell_table},
        notes=notes,
    )


def _get_gene_indices(cells: ObservedCells) -> np.ndarray:
    """Return the indices of the shared genes in the dataset of `cells`."""
    expression = cells.expression
    return np.arange(expression.n_genes) if expression.gene_indices is None else expression.gene_indices
