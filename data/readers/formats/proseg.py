"""Reader for ProSeg's table and Matrix Market output. Its Zarr output is read as AnnData."""

from pathlib import Path

from nichelens.data.readers.common.headers import require_column
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.common.positions import PROSEG_SCALE
from nichelens.data.readers.common.raw_dataset import RawDataset, build_feature_table, build_id_index
from nichelens.data.readers.common.type_conversion import infer_numeric_columns
from nichelens.data.readers.formats.proseg_ids import assign_proseg_ids
from nichelens.data.readers.formats.tenx import read_matrix_market
from nichelens.data.readers.tables.table_reader import read_table
from nichelens.data.readers.tables.wide_table import read_wide_table
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count


def read_proseg(files: dict[str, Path], options: ImportOptions) -> RawDataset:
    """Read the `files` "counts" and "cells". If there is a file "genes", the counts are in Matrix Market format."""
    cell_table = read_table(files["cells"], expected=["centroid_x"])
    if "genes" in files:
        gene_table = read_table(files["genes"], expected=["gene"])
        values, gene_names = (
            read_matrix_market(files["counts"]).tocsr(),
            list(gene_table[require_column(gene_table, "gene")]),
        )
    else:
        counts = read_wide_table(files["counts"], select_text_columns=lambda header, rows: [])
        values, gene_names = counts.values, counts.value_column_names
    if values.shape[0] != len(cell_table):
        raise NichelensError(
            f"{files['counts'].name} has {format_count(values.shape[0], 'cell')} and {files['cells'].name} has "
            f"{len(cell_table):,}. ProSeg's tables correspond row by row, so both must come unchanged from one run."
        )
    dataset = RawDataset(
        format_name="ProSeg",
        values=values,
        features=build_feature_table(gene_names),
        cell_ids=build_id_index(cell_table[require_column(cell_table, "cell")]),
        columns=infer_numeric_columns(cell_table),
        value_kind="expected counts",
    )
    return assign_proseg_ids(dataset).with_positions("centroid_x", "centroid_y", PROSEG_SCALE, y_down=True)
