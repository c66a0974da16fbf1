"""Cell id handling for ProSeg output, which numbers its cells by row and also records their original ids."""

from collections.abc import Iterable
from dataclasses import replace

import pandas as pd

from nichelens.data.readers.common.raw_dataset import RawDataset, build_id_index
from nichelens.data.readers.common.type_conversion import to_strings
from nichelens.data.runtime.formatting import format_count

ORIGINAL_ID_COLUMN = "original_cell_id"
ROW_NUMBER_COLUMN = "cell"


def assign_proseg_ids(dataset: RawDataset) -> RawDataset:
    """Replace ProSeg's row numbers in `dataset.cell_ids` with the ids of the original segmentation.

    A cell whose `original_cell_id` is missing or duplicated is named `proseg_<row number>`. A bare number could equal
    the original id of another cell, and a join would then label the wrong cell.
    """
    if ORIGINAL_ID_COLUMN not in dataset.columns or not dataset.cell_ids.str.fullmatch(r"\d+").all():
        return dataset
    original_ids = to_strings(dataset.columns[ORIGINAL_ID_COLUMN]).replace("", pd.NA).reset_index(drop=True)
    has_unique_id = original_ids.notna() & ~original_ids.duplicated(keep=False)
    cell_ids = original_ids.where(has_unique_id, "proseg_" + to_strings(dataset.cell_ids))
    note = f"Cell ids are read from {ORIGINAL_ID_COLUMN!r}, so tables of the original segmentation can be joined."
    if not has_unique_id.all():
        note += (
            f" {format_count((~has_unique_id).sum(), 'cell')} without a unique original id got the name proseg_<row "
            "number>."
        )
    return replace(dataset, cell_ids=build_id_index(cell_ids)).with_notes(note)


def matches_proseg_row_numbers(table_ids: Iterable[object], row_numbers: pd.Series, cell_ids: pd.Index) -> bool:
    """Return whether a table is keyed by ProSeg's row numbers and not by the original cell ids.

    If the original ids are also integers, joining such a table by id would label the wrong cells.

    Parameters
    ----------
    table_ids
        The table's id column.
    row_numbers
        The dataset's `ROW_NUMBER_COLUMN`.
    cell_ids
        The dataset's cell ids.
    """
    table_keys, row_keys = set(build_id_index(table_ids)), build_id_index(row_numbers)
    return row_keys.is_unique and table_keys == set(row_keys) and table_keys != set(cell_ids)
