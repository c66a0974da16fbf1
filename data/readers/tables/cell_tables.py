"""Joining of cell metadata tables to a dataset by cell id."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from nichelens.data.readers.common.headers import find_column, get_table_name, require_column
from nichelens.data.readers.common.metadata import ROLE_COLUMN_NAMES
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX, RawDataset
from nichelens.data.readers.common.type_conversion import infer_numeric_columns, to_strings
from nichelens.data.readers.tables.table_reader import UNNAMED_FIRST_COLUMN
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, pluralize

# Conventional names of the cell id column, in order of preference.
CELL_ID_COLUMN_NAMES = (
    *("original_cell_id", "cell_id", "cell", "cells", "barcode", "barcodes", "cell_barcode"),
    *("EntityID", "obs_names", "cell_name"),
)
ID_COLUMN_NAMES = (*CELL_ID_COLUMN_NAMES, "id")  # "id" may also identify samples
LOCAL_ID_COLUMN = "cell_id_in_section"  # holds the original ids if the import had to make them unique
N_SAMPLED_ROWS = 2000  # rows that are compared to find the id column


def join_cell_table(dataset: RawDataset, table: pd.DataFrame, section: str | None = None) -> RawDataset:
    """Add the columns of `table` to `dataset`, detecting which of them holds the cell ids.

    `section` names the dataset's section column, which is needed if cell ids repeat between sections.
    """
    sections = dataset.columns[section] if section else None
    row_indices, key_columns = match_cells(dataset.cell_ids, dataset.columns.get(LOCAL_ID_COLUMN), sections, table)
    return _join_rows(dataset, table.drop(columns=[*key_columns, UNNAMED_FIRST_COLUMN], errors="ignore"), row_indices)


def match_cells(
    cell_ids: pd.Index,
    local_ids: pd.Series | None,
    sections: pd.Series | None,
    table: pd.DataFrame,
    key: str | None = None,
) -> tuple[np.ndarray, list[str]]:
    """Match a dataset's cells to the rows of a metadata table.

    Parameters
    ----------
    cell_ids
        The dataset's unique cell ids.
    local_ids
        The cells' original ids, if those repeat between sections.
    sections
        Each cell's section, which disambiguates `local_ids`.
    table
        The table to match.
    key
        The table's column of cell ids. By default it is detected.

    Returns
    -------
    Each cell's row in `table` (-1 if it has none), and the names of the table's columns that were used as the key.
    """
    table_name = get_table_name(table)
    unique_ids = to_strings(cell_ids)
    original_ids = unique_ids if local_ids is None else to_strings(local_ids)
    if key is None and "cell_ID" in table and (fov_column := find_column(table, "fov")):
        fov_cell_ids = build_fov_cell_ids(table)
        if fov_cell_ids[:N_SAMPLED_ROWS].isin(original_ids).any():
            row_indices, keys = match_cells(
                cell_ids, local_ids, sections, table.assign(cell_ID=fov_cell_ids), "cell_ID"
            )
            return row_indices, [fov_column, *keys]

    candidates = [key] if key else list(_iter_id_columns(table))
    for column in candidates:
        table_ids = to_strings(table[column])
        unique_fraction = _compute_match_fraction(table_ids, unique_ids)
        original_fraction = unique_fraction if local_ids is None else _compute_match_fraction(table_ids, original_ids)
        if unique_fraction and unique_fraction >= original_fraction and table_ids.dropna().is_unique:
            return _find_rows(cell_ids, table_ids, table_name), [column]
        if unique_fraction or original_fraction:
            return _match_within_sections(original_ids, sections, table, column)
    if not candidates:
        raise NichelensError(f"{table_name} has no column of cell ids. Its columns are {format_choices(table)}.")
    return _find_rows(cell_ids, table[candidates[0]], table_name), candidates[:1]


def _match_within_sections(
    original_ids: pd.Series, sections: pd.Series | None, table: pd.DataFrame, id_column: str
) -> tuple[np.ndarray, list[str]]:
    """Match by section and original id. If `table` has no section column, the ids alone must be unambiguous."""
    table_name, table_ids = get_table_name(table), to_strings(table[id_column])
    if sections is not None and (column := find_column(table, str(sections.name), *ROLE_COLUMN_NAMES["section"])):
        cell_keys = to_strings(sections).reset_index(drop=True).str.lower() + ":" + original_ids.reset_index(drop=True)
        table_keys = to_strings(table[column]).str.lower() + ":" + table_ids
        return _find_rows(pd.Index(cell_keys), table_keys, table_name), [id_column, column]
    if original_ids[original_ids.isin(table_ids)].duplicated().any():
        raise NichelensError(f"Cell ids repeat between sections, so {table_name} needs a column 'section' as well.")
    return _find_rows(pd.Index(original_ids), table_ids, table_name), [id_column]


def build_fov_cell_ids(table: pd.DataFrame) -> pd.Series:
    """Return `<fov>_<cell_ID>` for each row of a CosMx table, whose `cell_ID` restarts in every field of view."""
    return to_strings(table[require_column(table, "fov")]) + "_" + to_strings(table[require_column(table, "cell_ID")])


def _iter_id_columns(table: pd.DataFrame) -> Iterator[str]:
    """Yield the columns that may hold cell ids, starting with those that have a conventional name."""
    named_columns = [column for name in ID_COLUMN_NAMES if (column := find_column(table, name))]
    yield from dict.fromkeys(named_columns)
    for index, column in enumerate(table):
        # Numeric columns are skipped, because small numbers would match integer ids by coincidence.
        is_text = not to_strings(table[column][:N_SAMPLED_ROWS]).str.fullmatch(r"[\d.,]{1,12}").all()
        if column not in named_columns and (is_text or (index == 0 and not named_columns)):
            yield column


def _compute_match_fraction(ids: pd.Series, cell_ids: pd.Series) -> float:
    """Return the fraction of a sample of `ids` that occurs in `cell_ids`, ignoring case."""
    sample = ids.dropna()[:: max(1, len(ids) // N_SAMPLED_ROWS)].str.lower()
    lowercase_ids = cell_ids.str.lower()
    # The inner `isin` avoids building a hash table of all cell ids.
    return float(sample.isin(lowercase_ids[lowercase_ids.isin(sample)]).mean()) if len(sample) else 0.0


def _find_rows(cell_ids: pd.Index, table_ids: pd.Series, table_name: str) -> np.ndarray:
    """Return each cell's index in `table_ids`, or -1. Raise if `table_ids` has duplicates or nothing matches."""
    rows_with_id = np.flatnonzero(table_ids.notna())
    ids = pd.Index(to_strings(table_ids).iloc[rows_with_id].to_numpy(object), dtype=object)
    if not ids.is_unique:
        raise NichelensError(
            f"{table_name} lists some cells more than once: {format_choices(ids[ids.duplicated()].unique()[:3])}. "
            "Keep one row per cell. If ids repeat between sections, add a column that names the section."
        )
    row_indices = np.append(rows_with_id, -1)[ids.get_indexer(pd.Index(cell_ids.to_numpy(object), dtype=object))]
    if len(cell_ids) and row_indices.max() < 0 and (lowercase_ids := ids.str.lower()).is_unique:
        row_indices = np.append(rows_with_id, -1)[lowercase_ids.get_indexer(cell_ids.str.lower().astype(object))]
    if len(cell_ids) and row_indices.max() < 0:
        raise NichelensError(
            f"No cell id in {table_name} ({format_choices(ids[:2])}) matches the ids of the count matrix "
            f"({format_choices(cell_ids[:2])}). Check that both come from one run and one segmentation, and that no "
            "spreadsheet program has rounded long ids."
        )
    return row_indices


def join_by_cell_ids(
    dataset: RawDataset, table: pd.DataFrame, ids: pd.Series, *, allow_extra_rows: bool = False
) -> RawDataset:
    """Left-join `table` to the metadata of `dataset`. Cells without a row get missing values.

    Parameters
    ----------
    dataset
        The dataset to extend.
    table
        The columns to add.
    ids
        The cell id of each row of `table`.
    allow_extra_rows
        Whether rows that match no cell are expected, so that they need no note.
    """
    row_indices = _find_rows(dataset.cell_ids, ids, get_table_name(table))
    return _join_rows(dataset, table, row_indices, allow_extra_rows=allow_extra_rows)


def _join_rows(
    dataset: RawDataset, table: pd.DataFrame, row_indices: np.ndarray, *, allow_extra_rows: bool = False
) -> RawDataset:
    notes = describe_unmatched_rows(row_indices, 0 if allow_extra_rows else len(table), get_table_name(table))
    return dataset.with_columns(infer_numeric_columns(table.reindex(row_indices).reset_index(drop=True))).with_notes(
        *notes
    )


def describe_unmatched_rows(rows: np.ndarray, n_rows: int, table_name: str) -> list[str]:
    """Return notes on unmatched cells and unused rows, given each cell's row (or -1) in a table of `n_rows`."""
    n_matched, notes = int((rows >= 0).sum()), []
    if n_matched < len(rows):
        notes.append(
            f"{WARNING_PREFIX}{len(rows) - n_matched:,} of {format_count(len(rows), 'cell')} "
            f"{pluralize(len(rows) - n_matched, 'has', 'have')} no row in {table_name}."
        )
    if n_matched < n_rows:
        notes.append(
            f"{n_rows - n_matched:,} of the {format_count(n_rows, 'row')} of {table_name} "
            f"{pluralize(n_rows - n_matched, 'matches', 'match')} no cell and "
            f"{pluralize(n_rows - n_matched, 'is', 'are')} ignored."
        )
    return notes
