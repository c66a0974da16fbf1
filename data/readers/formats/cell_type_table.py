"""Reader for tables of cells that have coordinates and cell types, but no expression values."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.readers.common.field_roles import (
    REASON_USER_OPTION,
    FieldRole,
    RoleAssignment,
    describe_field_roles,
)
from nichelens.data.readers.common.headers import find_column, normalize_header
from nichelens.data.readers.common.import_options import NO_MATRIX, ImportOptions
from nichelens.data.readers.common.limits import check_size_limits
from nichelens.data.readers.common.positions import add_box_centres
from nichelens.data.readers.common.raw_dataset import RawDataset, build_feature_table, build_id_index
from nichelens.data.readers.common.type_conversion import infer_numeric_columns, to_strings
from nichelens.data.readers.inference.column_hints import get_column_hint
from nichelens.data.readers.inference.column_plan import ColumnPlan, plan_columns
from nichelens.data.readers.inference.expression_presence import (
    has_position_columns,
    has_vendor_columns,
    lacks_expression,
)
from nichelens.data.readers.inference.phenotypes import list_label_names
from nichelens.data.readers.inference.table_sample import TableSample
from nichelens.data.readers.tables.sample_sheet import unify_spellings
from nichelens.data.readers.tables.table_reader import read_table
from nichelens.data.readers.tables.wide_table import TableHead
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count

FORMAT_NAME = "Table of cells"
REASON_NO_EXPRESSION = "the table has no expression"
SUMMARY_ROW_NAMES = ("total", "totals", "grandtotal", "sum", "mean", "average")
MAX_TYPED_VALUES = 1000  # a column with more distinct values holds ids, whose spellings are never unified
QUPATH_REGION_TYPES = ("Annotation", "TMA core", "Root", "Tile")  # values of "Object type" that are not cells


def plan_cell_type_table(head: TableHead, options: ImportOptions) -> ColumnPlan | None:
    """Return the role of every column if the table is to be read without expression, and otherwise None."""
    sample, is_requested = TableSample(head.header, head.rows), options.matrix == NO_MATRIX
    if sample.is_long_format or options.genes_in == "rows":
        return None
    if not (is_requested or has_position_columns(sample, options)):
        return None
    plan = plan_columns(sample, head.file_name, copy.replace(options, genes_in="columns"), None)
    if not (is_requested or lacks_expression(sample, plan)):
        return None
    has_labels = options.label or options.cells or list_label_names(head.header)
    if has_vendor_columns(head.header) and not (is_requested or has_labels):
        raise NichelensError(
            f"{head.file_name} is an instrument's table of cells, but its count matrix is missing, and it has no "
            "column of cell types. Add the instrument's whole output directory."
        )
    default_role: RoleAssignment = "metadata", REASON_USER_OPTION if is_requested else REASON_NO_EXPRESSION
    roles = {index: role for index, role in plan.assignments.items() if role[0] != "expression"}
    return ColumnPlan("columns", dict.fromkeys(range(len(head.header)), default_role) | roles)


def read_cell_type_table(path: Path, head: TableHead, plan: ColumnPlan) -> RawDataset:
    """Read the table at `path` as cells with metadata and no genes. `plan` is from `plan_cell_type_table`."""
    table = read_table(path)
    check_size_limits(head.file_name, len(table), 0)
    # `read_table` names the columns that have no header, and omits them if they are empty.
    names = [name or f"column {index + 1}" for index, name in enumerate(head.header)]
    names[0] = names[0] if names[0] in table or head.delimiter else str(table.columns[0])
    id_names, metadata_names = (
        [names[index] for index in plan.get_columns(role) if names[index] in table] for role in ("id", "metadata")
    )
    cell_ids = build_id_index(table[id_names[0]] if id_names else np.arange(1, len(table) + 1))
    _check_one_row_per_cell(cell_ids, head.file_name)
    field_roles = tuple(FieldRole(name, "column", *plan.assignments[index]) for index, name in enumerate(names))
    columns = infer_numeric_columns(table[metadata_names].dropna(axis=1, how="all"))
    columns, spelling_notes = unify_spellings(columns, exclude=_list_identifier_columns(columns))
    dataset = RawDataset(
        FORMAT_NAME,
        sparse.csr_array((len(table), 0), dtype=np.float32),
        build_feature_table([]),
        cell_ids,
        add_box_centres(columns),
        notes=(*describe_field_roles(field_roles), *spelling_notes),
        field_roles=field_roles,
    )
    is_other = _find_region_rows(columns) | _find_remark_rows(table.iloc[:, 0], columns)
    if is_other.all() or not is_other.any():
        return dataset
    note = f"Left out {format_count(int(is_other.sum()), 'row')} of annotations, totals or remarks."
    return dataset.select_cells(~is_other).with_notes(note)


def _list_identifier_columns(columns: pd.DataFrame) -> list[str]:
    """Return the columns in which "A1" and "a1" may be different things, such as images and donors."""
    return [
        name
        for name in columns
        if get_column_hint(name) in ("sample", "location") or columns[name].nunique() > MAX_TYPED_VALUES
    ]


def _check_one_row_per_cell(cell_ids: pd.Index, file_name: str) -> None:
    """Raise if most ids equal the previous one, as in a table of outlines or molecules."""
    is_repeated = np.asarray((cell_ids[1:] == cell_ids[:-1]) & (cell_ids[1:] != ""), bool)
    if is_repeated.sum() > len(cell_ids) / 2:
        raise NichelensError(
            f"{file_name} has several rows for each of the cells {format_choices(cell_ids.unique()[:3])}, like a table "
            "of outlines or molecules. Add a table with one row per cell, or choose another id column."
        )


def _find_region_rows(columns: pd.DataFrame) -> np.ndarray:
    """Return a mask of the annotations and cores that QuPath lists among the cells if all objects are exported."""
    if (column := find_column(columns, "Object type")) is None:
        return np.zeros(len(columns), bool)
    return to_strings(columns[column]).isin(QUPATH_REGION_TYPES).to_numpy(bool)


def _find_remark_rows(first_column: pd.Series, columns: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows that have a value only in the table's `first_column`, and of a last row of totals."""
    other_columns = columns.drop(columns=[first_column.name], errors="ignore")
    is_remark = other_columns.isna().all(axis=1).to_numpy(copy=True)
    has_text = other_columns[-1:].select_dtypes(exclude="number").notna().any(axis=None)
    is_remark[-1] |= not has_text and normalize_header(first_column.iloc[-1]) in SUMMARY_ROW_NAMES
    return is_remark
