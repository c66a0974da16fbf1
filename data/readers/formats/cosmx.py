"""Reader for CosMx flat files, from the early public releases to AtoMx exports."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from nichelens.data.readers.common.files import open_text, translate_parse_errors
from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.common.positions import COSMX_GLOBAL, COSMX_PIXEL_UM, infer_cosmx_scale
from nichelens.data.readers.common.raw_dataset import PositionScale, RawDataset, build_feature_table, build_id_index
from nichelens.data.readers.common.type_conversion import parse_numeric_column
from nichelens.data.readers.tables.cell_tables import build_fov_cell_ids, join_by_cell_ids
from nichelens.data.readers.tables.table_reader import Row, read_table
from nichelens.data.readers.tables.wide_table import find_text_columns, read_wide_table
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count

# Lower-case names of the columns of the expression matrix that are not genes.
ID_COLUMNS = ("fov", "cell_id", "cell", "slide_id", "")


def read_cosmx(files: dict[str, Path], options: ImportOptions) -> RawDataset:
    """Read the `files` "counts" and "cells". The optional "fields" and "settings" can supply the pixel size."""
    file_name = files["counts"].name
    cell_table = read_table(files["cells"], expected=COSMX_GLOBAL)
    counts = read_wide_table(files["counts"], partial(_select_text_columns, file_name))
    is_protein = "assay_type" in cell_table and cell_table["assay_type"].str.lower().eq("protein").any()
    dataset = RawDataset(
        format_name="CosMx",
        values=counts.values,
        features=build_feature_table(counts.value_column_names),
        cell_ids=build_id_index(build_fov_cell_ids(counts.text_columns)),
        value_kind="intensities" if is_protein else None,
    )
    is_unassigned = (counts.text_columns["cell_ID"] == "0").to_numpy(bool, na_value=False)
    if is_unassigned.any():
        note = "Removed the rows with cell_ID 0, which count transcripts outside any cell."
        dataset = dataset.select_cells(~is_unassigned).with_notes(note)
    if counts.n_empty_rows:
        dataset = dataset.with_notes(f"Removed {format_count(counts.n_empty_rows, 'row')} in which every count is NA.")
    dataset = join_by_cell_ids(dataset, cell_table, build_fov_cell_ids(cell_table))
    return dataset.with_positions(*COSMX_GLOBAL, _infer_pixel_size(dataset.columns, files), y_down=False)


def _select_text_columns(file_name: str, header: list[str], rows: list[Row]) -> list[int]:
    """Validate the layout of the expression matrix, and return the indices of its non-gene columns."""
    text_indices = find_text_columns(rows)
    if any(header[index].lower() in ("target", "gene", "feature") for index in text_indices):
        raise NichelensError(
            f"{file_name} is in long format, with one row per cell and gene. Export it with one column per gene."
        )
    if "cell_ID" not in header:
        raise NichelensError(f"{file_name} has no column 'cell_ID'. Its columns are {format_choices(header)}.")
    return [index for index, name in enumerate(header) if name.lower() in ID_COLUMNS or index in text_indices]


def _infer_pixel_size(columns: pd.DataFrame, files: dict[str, Path]) -> PositionScale:
    """Return the pixel size from the cell areas, the field of view positions or the run settings, or the default."""
    scale = infer_cosmx_scale(columns)
    if scale.um_per_unit != COSMX_PIXEL_UM:
        return scale
    fovs = read_table(files["fields"]) if "fields" in files else pd.DataFrame()
    pixel_column, mm_column = find_column(fovs, "x_global_px"), find_column(fovs, "x_global_mm")
    if pixel_column and mm_column and (span_px := np.ptp(parse_numeric_column(fovs, pixel_column))) > 0:
        span_um = 1000 * np.ptp(parse_numeric_column(fovs, mm_column))
        return PositionScale(float(span_um / span_px), "computed from the field of view positions")
    if "settings" in files:
        with translate_parse_errors(files["settings"].name, "run settings"), open_text(files["settings"]) as file:
            if match := re.search(r"ImPixel_nm\W+(\d+\.?\d*)", file.read()):
                return PositionScale(float(match[1]) / 1000, "according to the run settings")
    return scale
