"""Reader for MERSCOPE output from the instrument, its post-processing tool or the public data releases."""

from pathlib import Path

from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.common.positions import MERSCOPE_SCALE
from nichelens.data.readers.common.raw_dataset import RawDataset, build_feature_table, build_id_index
from nichelens.data.readers.tables.cell_tables import join_by_cell_ids
from nichelens.data.readers.tables.table_reader import read_table
from nichelens.data.readers.tables.wide_table import read_wide_table


def read_merscope(files: dict[str, Path], options: ImportOptions) -> RawDataset:
    """Read the `files` "counts" (cell_by_gene.csv) and "cells" (cell_metadata.csv)."""
    cell_table = read_table(files["cells"], expected=["center_x"])
    cell_ids = cell_table.pop(find_column(cell_table, "EntityID") or cell_table.columns[0])
    dataset = join_by_cell_ids(read_merscope_counts(files, options), cell_table.dropna(axis=1, how="all"), cell_ids)
    return dataset.with_positions("center_x", "center_y", MERSCOPE_SCALE, y_down=True)


def read_merscope_counts(files: dict[str, Path], options: ImportOptions) -> RawDataset:
    """Read `files["counts"]` alone."""
    counts = read_wide_table(files["counts"], select_text_columns=lambda header, rows: [0])
    return RawDataset(
        format_name="MERSCOPE",
        values=counts.values,
        features=build_feature_table(counts.value_column_names),
        cell_ids=build_id_index(counts.text_columns.iloc[:, 0]),
    )
