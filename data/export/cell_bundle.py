"""Exports a dataset as a 10x Matrix Market directory with CSV tables, for Seurat, Bioconductor and scanpy."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from nichelens.data.core.cell_filters import QC_PASS_COLUMN
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.layout_verdicts import list_dataset_verdicts
from nichelens.data.core.outdated import list_outdated_warnings
from nichelens.data.export.annotations import (
    POSITIONS_KEY,
    CellAnnotations,
    build_gene_table,
    collect_annotations,
    read_result_tables,
)
from nichelens.data.export.bundle import BundleWriter, stage_bundle
from nichelens.data.export.imported_cells import get_row_range, read_corrected_rows
from nichelens.data.export.matrix_market import PARTLY_MEASURED_TYPE, write_matrix, write_name_lists
from nichelens.data.readers.tables.bundle_tables import (
    CELL_PANEL_FILE,
    COORDINATES_FILE,
    EMBEDDINGS_FILE,
    GENE_FILE,
    METADATA_FILE,
    PANEL_FILE,
)
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.progress import Progress

ID_COLUMN = "barcode"  # the first column of every table that has one row per cell
MAX_R_ENTRIES = 2**31 - 1  # of a dgCMatrix
TABLE_PROGRESS_FRACTION = 0.2


def write_cell_bundle(dataset: Dataset, target: Path, methods: str, progress: Progress) -> list[str]:
    """Write every imported cell and the current results to the directory or .zip file `target`, atomically.

    The matrices are streamed from the library's files, so memory does not grow with their size.

    Returns
    -------
    Notes for the user, which follow `methods` in methods.txt.
    """
    annotations, notes = collect_annotations(dataset, reserved_keys=[ID_COLUMN]), _list_notes(dataset)
    with stage_bundle(target) as bundle:
        progress.start_stage("Writing the tables", 0, TABLE_PROGRESS_FRACTION)
        _write_annotations(bundle, dataset, annotations)
        for result in dataset.list_current_results():
            for key, table in read_result_tables(result).items():
                if len(table.columns):
                    bundle.write_table(f"results/{result.task}_{key}.csv", table)
        if dataset.has_expression:
            _write_expression(bundle, dataset, progress.start_stage("Writing the counts", TABLE_PROGRESS_FRACTION, 1))
        bundle.finish_bundle("cells.R", "\n\n".join([methods, *notes]), annotations.description)
    return notes


def _write_annotations(bundle: BundleWriter, dataset: Dataset, annotations: CellAnnotations) -> None:
    ids = {ID_COLUMN: pd.Series(dataset.unfiltered.cell_ids)}
    colours = {
        key: get_column_colours(dataset, name)
        for name, key in annotations.column_keys.items()
        if dataset.columns[name].kind == "category"
    }
    bundle.write_table(METADATA_FILE, pd.DataFrame(ids | annotations.columns, copy=False), colours)
    embeddings = dict(annotations.arrays)
    if dataset.is_spatial:
        axes = dict(zip("xyz", embeddings.pop(POSITIONS_KEY).T, strict=False))
        bundle.write_table(COORDINATES_FILE, pd.DataFrame(ids | axes, copy=False))
    if embeddings:
        axes = {
            f"{key}_{number}": axis
            for key, array in embeddings.items()
            for number, axis in enumerate(array.reshape(len(array), -1).T, 1)
        }
        bundle.write_table(EMBEDDINGS_FILE, pd.DataFrame(ids | axes, copy=False))


def _write_expression(bundle: BundleWriter, dataset: Dataset, progress: Progress) -> None:
    """Write the gene tables, the raw layer at the top level, and any corrected layer in a subdirectory."""
    raw_layer, cell_ids = dataset.unfiltered.sparse_layer(), dataset.unfiltered.cell_ids
    panels, is_complete = raw_layer.gene_panels, _find_complete_genes(dataset)
    genes = build_gene_table(dataset).assign(
        measured_in_all_cells=_find_complete_genes(dataset.unfiltered), measured_in_passing_cells=is_complete
    )
    bundle.write_table(GENE_FILE, genes)
    if not panels.is_measured.all():
        masks = {f"panel_{number}": mask for number, mask in enumerate(panels.is_measured, 1)}
        bundle.write_table(PANEL_FILE, pd.DataFrame({"gene": genes["gene"]} | masks))
        bundle.write_table(CELL_PANEL_FILE, pd.DataFrame({ID_COLUMN: cell_ids, "panel": panels.cell_panel_indices + 1}))
    layers = [("", partial(get_row_range, raw_layer.by_cell), dataset.is_counts)]
    if dataset.get_layers_result():
        layers.append(("corrected/", partial(read_corrected_rows, dataset), False))
    for index, (prefix, read_rows, is_integer) in enumerate(layers):
        write_name_lists(bundle, prefix, genes, is_complete, cell_ids)
        stage = progress.start_stage("Writing the counts", index / len(layers), (index + 1) / len(layers))
        write_matrix(
            bundle, prefix, read_rows, raw_layer.by_cell.indptr, len(genes), is_integer=is_integer, progress=stage
        )


def _find_complete_genes(dataset: Dataset) -> np.ndarray:
    return dataset.get_measured_genes(np.arange(dataset.n_cells))


def _list_notes(dataset: Dataset) -> list[str]:
    notes = [*list_dataset_verdicts(dataset), *list_outdated_warnings(dataset)]
    if dataset.filter_fingerprint:
        notes.append(
            f"The files include the cells that the filter excludes, whose {QC_PASS_COLUMN} is false. load.R drops "
            "them. After Read10X, drop them yourself."
        )
    if dataset.is_spatial:
        unit, direction = dataset.manifest.unit or "an unknown unit", "down" if dataset.manifest.y_down else "up"
        notes.append(f"Coordinates are in {unit}, and y points {direction}.")
    if not dataset.has_expression:
        return notes
    if not dataset.is_counts:
        notes.append(f"The matrix holds {dataset.scale} values, not counts.")
    if incomplete_count := int((~_find_complete_genes(dataset)).sum()):
        notes.append(
            f"Some cells' panels lack {format_count(incomplete_count, 'gene')}. The matrix has 0 there, so their "
            f"feature type is {PARTLY_MEASURED_TYPE!r}, which Read10X, scanpy and load.R set aside."
        )
    if dataset.unfiltered.sparse_layer().by_cell.nnz > MAX_R_ENTRIES:
        notes.append("The matrix has more entries than a sparse matrix in R can hold. Read it with BPCells.")
    return notes
