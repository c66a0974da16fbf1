"""Joins a metadata table to a dataset, by cell id or by the values of a categorical column."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.columns import (
    change_roles,
    list_categorical_columns,
    list_metadata_columns,
    split_sections,
)
from nichelens.data.editing.transactions import Proposal
from nichelens.data.readers.common.headers import find_column, get_table_name, require_column
from nichelens.data.readers.common.metadata import (
    ROLE_COLUMN_NAMES,
    coerce_mostly_numeric_columns,
    convert_column_types,
)
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX, build_id_index
from nichelens.data.readers.common.type_conversion import infer_numeric_columns, to_strings
from nichelens.data.readers.formats.proseg_ids import ORIGINAL_ID_COLUMN, ROW_NUMBER_COLUMN, matches_proseg_row_numbers
from nichelens.data.readers.tables.cell_tables import (
    CELL_ID_COLUMN_NAMES,
    ID_COLUMN_NAMES,
    LOCAL_ID_COLUMN,
    describe_unmatched_rows,
    match_cells,
)
from nichelens.data.readers.tables.sample_sheet import find_sheet_rows, unify_spellings
from nichelens.data.readers.tables.table_reader import UNNAMED_FIRST_COLUMN, read_table
from nichelens.data.runtime.errors import NichelensError, format_choices


@dataclass(frozen=True, eq=False)
class JoinPlan:
    """The outcome that joining a table would have.

    Attributes
    ----------
    columns
        The new or changed columns, with one row per imported cell, whether it passes the filter or not.
    key_columns
        The table's columns by which its rows were matched.
    n_matched
        The number of cells that have a row in the table.
    replaced_columns
        The names in `columns` that the dataset has already.
    notes
        Messages for the user, such as the number of unmatched rows.
    """

    columns: pd.DataFrame
    key_columns: list[str]
    n_matched: int
    replaced_columns: list[str]
    notes: list[str]


def read_join_table(path: Path, key: str | None = None) -> pd.DataFrame:
    """Read a table that has the column `key`, or by default a column of cell ids or sections."""
    return read_table(path, expected=[key] if key else (*ID_COLUMN_NAMES, *ROLE_COLUMN_NAMES["section"]))


def plan_join(
    dataset: Dataset, table: pd.DataFrame, key: str | None = None, categorical_columns: Collection[str] = ()
) -> JoinPlan:
    """Match the rows of a table to the cells of a dataset, without changing the dataset.

    Parameters
    ----------
    table
        The table that `read_join_table` returned. It has one row per cell, or one row per value of a categorical
        column of the dataset, such as the section.
    key
        The table's column that identifies each row; by default it is detected.
    categorical_columns
        The table's columns that must become categorical, even if they are numeric.
    """
    dataset = dataset.unfiltered
    table_name, metadata_columns = get_table_name(table), list_metadata_columns(dataset)
    table, row_indices, key_columns, notes = _match_rows(dataset, table, key and require_column(table, key))
    values = table.drop(columns=[*key_columns, UNNAMED_FIRST_COLUMN], errors="ignore")
    values = infer_numeric_columns(values.reindex(row_indices).reset_index(drop=True))
    values = _align_column_names(values, metadata_columns)
    categorical_names = {name for requested in categorical_columns if (name := find_column(values, requested))}
    categorical_names |= set(values.columns) & set(list_categorical_columns(dataset))
    values, conversion_notes = coerce_mostly_numeric_columns(values, exclude=categorical_names)
    is_matched = row_indices >= 0
    values = values[[name for name in values if not _has_equal_column(dataset, name, values[name], is_matched)]]
    if values.columns.empty:
        raise NichelensError(f"{table_name} has no new or changed column for {dataset.name}.")
    if computed_names := [name for name in values if name in dataset.columns and name not in metadata_columns]:
        raise NichelensError(
            f"{format_choices(computed_names)} of {table_name} is the name of a computed column. "
            "Rename it in the table."
        )
    if replaced_names := [name for name in values if name in metadata_columns]:
        notes.append(
            f"{WARNING_PREFIX}the dataset has {format_choices(replaced_names)} already, "
            "and the table's values replace those."
        )
    columns = convert_column_types(values, categorical_names)
    return JoinPlan(columns, key_columns, int(is_matched.sum()), replaced_names, notes + conversion_notes)


def propose_join(
    dataset: Dataset,
    join: JoinPlan,
    path: Path,
    *,
    replace: bool = False,
    section: str | None = None,
    replicate: str | None = None,
    condition: str | None = None,
    label: str | None = None,
) -> Proposal:
    """Propose to add the columns of `join` to the dataset.

    Parameters
    ----------
    dataset
        The latest snapshot. It may be newer than `join`, so the replaced columns are determined again.
    path
        The table's file, which is recorded as a source so that no command overwrites it.
    replace
        Whether existing columns may be replaced.
    section, replicate, condition, label
        Roles to assign in the same edit; see `change_roles`.
    """
    replaced_names = [str(name) for name in join.columns if name in dataset.column_entries]
    if replaced_names and not replace:
        raise NichelensError(
            f"{dataset.name} has {format_choices(replaced_names)} already. "
            "Use --replace, or rename the table's columns."
        )
    columns = {str(name): values for name, values in join.columns.items()}
    dataset = dataset.with_columns(columns)
    dataset = change_roles(dataset, section=section, replicate=replicate, condition=condition, label=label)
    if section is None:
        dataset = split_sections(dataset, list(columns))
    if (source_paths := dataset.manifest.source_paths) is not None:  # version 0.2.0 recorded none
        dataset = dataset.with_manifest(source_paths=tuple(dict.fromkeys([*source_paths, str(path.resolve())])))
    return Proposal(
        dataset, warnings=[f"This replaces the values of {format_choices(replaced_names)}."] if replaced_names else []
    )


class _RowMatch(NamedTuple):
    table: pd.DataFrame
    row_indices: np.ndarray  # each cell's row in `table`, or -1
    key_columns: list[str]
    notes: list[str]


def _match_rows(dataset: Dataset, table: pd.DataFrame, key: str | None) -> _RowMatch:
    table_name = get_table_name(table)
    if group_key := _find_group_key(dataset, table, key):
        dataset_column, table_column = group_key
        row_indices = find_sheet_rows(dataset.get_column(dataset_column).series, table[table_column], table_name)
        table, notes = unify_spellings(table, exclude=[table_column])
        notes += describe_unmatched_rows(row_indices, 0, table_name)
        return _RowMatch(table, row_indices, [table_column], notes)
    row_indices, key_columns = match_cell_ids(dataset, table, key)
    return _RowMatch(table, row_indices, key_columns, describe_unmatched_rows(row_indices, len(table), table_name))


def _find_group_key(dataset: Dataset, table: pd.DataFrame, key: str | None) -> tuple[str, str] | None:
    """Return a categorical column of the dataset and the table's column that lists its values once each, or None."""
    if key is None and find_column(table, *CELL_ID_COLUMN_NAMES):
        return None
    candidates = []
    if section := dataset.roles.section:
        candidates.append((section, key or find_column(table, section, *ROLE_COLUMN_NAMES["section"])))
    candidates += [(name, find_column(table, name)) for name in list_categorical_columns(dataset)]
    for dataset_column, table_column in candidates:
        if not table_column or key not in (None, table_column):
            continue
        keys = table[table_column]
        is_unique = to_strings(keys).dropna().str.lower().is_unique
        if is_unique and (find_sheet_rows(dataset.get_column(dataset_column).series, keys, "") >= 0).any():
            return dataset_column, table_column
    return None


def match_cell_ids(dataset: Dataset, table: pd.DataFrame, key: str | None) -> tuple[np.ndarray, list[str]]:
    """Return each cell's row in a table of cells, or -1, and the table's columns that identify the cells."""
    if {ORIGINAL_ID_COLUMN, ROW_NUMBER_COLUMN} <= set(dataset.columns) and ORIGINAL_ID_COLUMN not in table:
        row_numbers = dataset.get_column(ROW_NUMBER_COLUMN).series
        table_column = key or find_column(table, ROW_NUMBER_COLUMN, UNNAMED_FIRST_COLUMN)
        if table_column and matches_proseg_row_numbers(table[table_column], row_numbers, dataset.cell_ids):
            return match_cells(build_id_index(row_numbers), None, None, table, table_column)
    section = dataset.roles.section
    sections = dataset.get_column(section).series.rename(section) if section else None
    local_ids = dataset.get_column(LOCAL_ID_COLUMN).series if LOCAL_ID_COLUMN in dataset.columns else None
    return match_cells(dataset.cell_ids, local_ids, sections, table, key)


def _align_column_names(table: pd.DataFrame, dataset_columns: list[str]) -> pd.DataFrame:
    """Rename columns to the dataset's spelling, such as `Cell Type` to `cell_type`."""
    for name in list(table):
        if (dataset_column := find_column(dataset_columns, name)) and dataset_column not in table:
            table = table.rename(columns={name: dataset_column})
    return table


def _has_equal_column(dataset: Dataset, name: str, values: pd.Series, mask: np.ndarray) -> bool:
    """Return whether the dataset has a column `name` that equals `values` in the cells of `mask`."""
    if name not in dataset.columns:
        return False
    old_values, new_values = dataset.get_column(name).series[mask], values[mask]
    if pd.api.types.is_float_dtype(old_values) and pd.api.types.is_numeric_dtype(new_values):
        return bool(np.allclose(old_values, new_values, rtol=1e-6, atol=0, equal_nan=True))
    return to_strings(old_values).equals(to_strings(new_values))
