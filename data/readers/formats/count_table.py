"""Reader for generic tables of counts or intensities, with cells in either the rows or the columns."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.readers.common.field_roles import (
    FieldRole,
    FieldRoleName,
    RoleAssignment,
    describe_field_roles,
    find_user_roles,
)
from nichelens.data.readers.common.genes import ENSEMBL_ID_PATTERN, make_names_unique
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.common.matrices import VALUES_PER_BLOCK, select_columns_in_place
from nichelens.data.readers.common.positions import add_box_centres
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX, RawDataset, build_feature_table, build_id_index
from nichelens.data.readers.common.type_conversion import infer_numeric_columns, to_strings
from nichelens.data.readers.formats.cell_type_table import plan_cell_type_table, read_cell_type_table
from nichelens.data.readers.inference.column_plan import ORIENTATIONS, ColumnPlan, plan_columns
from nichelens.data.readers.inference.field_names import (
    find_gene_annotations_by_name,
    find_metadata_by_name,
    is_cell_header,
    is_gene_header,
)
from nichelens.data.readers.inference.field_patterns import find_coordinate_fields, has_thousands_separators
from nichelens.data.readers.inference.field_values import FieldClassifier
from nichelens.data.readers.inference.table_sample import TableSample
from nichelens.data.readers.tables.cell_tables import ID_COLUMN_NAMES, join_cell_table
from nichelens.data.readers.tables.table_reader import Row, read_table
from nichelens.data.readers.tables.wide_table import TableHead, WideTable, read_table_body, read_table_head
from nichelens.data.runtime.errors import NichelensError, format_choices

FORMAT_NAME = "Counts table"
# Columns with these roles are read as text.
TEXT_ROLES: tuple[FieldRoleName, ...] = ("id", "gene symbol", "metadata", "ignored")
N_REPORTED_EDGE_ROWS = 10  # rows at the top and at the bottom whose roles are always reported
N_REPORTED_EDGE_GENES = 6  # gene names at the start and at the end that the import notes list


def read_count_table(files: dict[str, Path], options: ImportOptions) -> RawDataset:
    """Read the table `files["counts"]`, inferring the role of each column and row, and join any `files["cells"]`."""
    cell_table = read_table(files["cells"], expected=ID_COLUMN_NAMES) if "cells" in files else None
    head = read_table_head(files["counts"])
    if cell_type_plan := plan_cell_type_table(head, options):
        dataset = read_cell_type_table(files["counts"], head, cell_type_plan)
        return dataset if cell_table is None else join_cell_table(dataset, cell_table)
    head, first_row = _find_first_value_row(head, options)
    sample = TableSample(head.header, head.rows[max(0, first_row) :])
    _check_is_matrix(sample, head.file_name)
    plan = plan_columns(sample, head.file_name, options, cell_table)
    _check_has_expression(head, len(head.header) - len(plan.get_columns(*TEXT_ROLES)))
    dataset = _read_planned_table(head, first_row, plan, options)
    if options.values is None:
        _check_thousands_separators(dataset.values.data, head.file_name)
    dataset = dataset.with_alternatives("genes_in", plan.genes_in, ORIENTATIONS)
    dataset = dataset.with_notes(*_iter_notes(dataset, head, plan, first_row))
    if cell_table is None:
        return dataset
    dataset = join_cell_table(dataset, cell_table)
    return replace(dataset, format_name="Baysor") if "n_transcripts" in cell_table else dataset


def _read_planned_table(head: TableHead, first_row: int, plan: ColumnPlan, options: ImportOptions) -> RawDataset:
    """Read the columns according to `plan`, assign the roles of the rows, and return one matrix row per cell."""
    text_indices = plan.get_columns(*TEXT_ROLES)
    table = read_table_body(head, text_indices, first_row)
    id_table, symbol_table = (_select_text_columns(table, plan, role) for role in ("id", "gene symbol"))
    row_ids = to_strings(np.arange(1, len(id_table) + 1)) if id_table.empty else id_table.iloc[:, 0].fillna("")
    row_names = row_ids if symbol_table.empty else symbol_table.iloc[:, 0].fillna(row_ids)
    row_roles = _assign_row_roles(table, row_names, row_ids, options, are_genes=plan.genes_in == "rows")
    is_expression = np.ones(len(row_ids), bool)
    is_expression[[index for index, (role, _) in row_roles.items() if role != "expression"]] = False
    if not is_expression.any():
        raise NichelensError(
            f"{head.file_name} has no rows of expression values. Its rows are {format_choices(row_names[:20])}."
        )

    text_rows = head.rows[: max(0, first_row)]
    if plan.genes_in == "rows":
        features = build_feature_table(row_names[is_expression], None if symbol_table.empty else row_ids[is_expression])
        text_metadata = _build_text_row_metadata(text_rows, len(head.header), text_indices)
        columns = pd.concat([text_metadata, _build_numeric_row_metadata(table, row_names, row_roles)], axis=1)
        values = table.values.T.tocsr()
        values = values if is_expression.all() else select_columns_in_place(values, is_expression)
        dataset = RawDataset(FORMAT_NAME, values, features, build_id_index(table.value_column_names), columns)
    else:
        features, columns = build_feature_table(table.value_column_names), _select_text_columns(table, plan, "metadata")
        dataset = RawDataset(FORMAT_NAME, table.values, features, build_id_index(row_ids), columns)
        dataset = dataset.select_cells(is_expression)
        dataset = replace(dataset, columns=add_box_centres(infer_numeric_columns(dataset.columns)))
    field_roles = (
        *_iter_column_roles(head.header, plan),
        *(FieldRole(row[0].strip(), "row", "metadata", "text") for row in text_rows),
        *_iter_row_roles(row_names, row_ids, row_roles, options),
    )
    return replace(dataset, field_roles=field_roles)


def _select_text_columns(table: WideTable, plan: ColumnPlan, role: FieldRoleName) -> pd.DataFrame:
    """Return the columns of `table.text_columns` that have `role`."""
    name_by_index = dict(zip(plan.get_columns(*TEXT_ROLES), table.text_columns, strict=True))
    return table.text_columns[[name_by_index[index] for index in plan.get_columns(role)]]


def _find_first_value_row(head: TableHead, options: ImportOptions) -> tuple[TableHead, int]:
    """Return `head` and the index of its first row of values.

    If the table has no header, the index is -1 and the returned head has numbers as column names.
    """
    first_name, column_names = head.header[0], head.header[1:]
    if first_name == "N_unmapped" and len(column_names) == 3:
        raise NichelensError(
            f"{head.file_name} is STAR's output for one sample, and its three columns are strands, not cells. "
            "Join one column from each sample into a table with a header."
        )
    if head.delimiter and _is_data_row(first_name, column_names):
        if re.fullmatch(r"[\d.]+", first_name):
            raise NichelensError(f"{head.file_name} has only numbers. Add the names of its genes and cells.")
        return replace(head, header=["", *map(str, range(1, len(head.header)))]), -1
    if options.genes_in == "columns" or len(column_names) <= 2:
        return head, 0

    # If the cells are in columns, rows of labels such as cell types may follow the header.
    n_text_rows = 0
    for row in head.rows[:-1]:
        is_metadata = find_metadata_by_name([row[0]], in_rows=True) or row[0] in options.metadata
        if not is_metadata or is_cell_header(row[0]) or TableSample(head.header, [row]).is_text.mean() < 0.5:
            break
        n_text_rows += 1
    return head, n_text_rows


def _is_data_row(first_field: str, other_fields: list[str]) -> bool:
    """Return whether the first row of a table holds counts, as opposed to a header with numeric cell ids."""
    if not other_fields or not all(re.fullmatch(r"\d+(\.\d+)?", field) for field in other_fields):
        return False
    if re.fullmatch(rf"{ENSEMBL_ID_PATTERN}|N_unmapped", first_field):
        return True
    has_duplicates = len(set(other_fields)) < len(other_fields)
    return bool(first_field) and not is_gene_header(first_field) and has_duplicates


def _check_is_matrix(sample: TableSample, file_name: str) -> None:
    if sample.is_long_format:
        raise NichelensError(
            f"{file_name} lists single molecules or pairs of a cell and a gene: its columns are "
            f"{format_choices(sample.header)}. Segment the molecules into cells if necessary, and provide a table "
            "with one row or column per gene."
        )


def _check_has_expression(head: TableHead, n_expression_columns: int) -> None:
    if n_expression_columns < 2:
        raise NichelensError(
            f"{head.file_name} is not a table of counts: fewer than two of its columns ({format_choices(head.header)}) "
            "hold expression values. To import cell types alone, name the coordinates x and y. Pass a table of cell "
            "metadata with --cells, and a sample sheet with --sheet. "
            "If markers were misclassified as metadata, name them with --expression."
        )


def _assign_row_roles(
    table: WideTable, names: pd.Series, ids: pd.Series, options: ImportOptions, *, are_genes: bool
) -> dict[int, RoleAssignment]:
    """Return the role, by index, of each row that the user assigned or that is not expression.

    `are_genes` says whether the expression rows are genes, as opposed to cells.
    """
    user_roles = find_user_roles(names, options) | find_user_roles(ids, options)
    if not are_genes:  # a row on the cell axis cannot become cell metadata
        user_roles |= {index: ("ignored", reason) for index, (role, reason) in user_roles.items() if role == "metadata"}
    assignments: dict[int, RoleAssignment] = {}

    def assign_roles(reasons: dict[int, str]) -> None:
        for index, reason in reasons.items():
            assignments.setdefault(index, ("metadata" if are_genes else "ignored", reason))

    gene_names: Sequence[str] = names.tolist() if are_genes else ()
    if are_genes:
        assign_roles(find_metadata_by_name(gene_names, in_rows=True))
        assign_roles(_find_coordinate_rows(table.values, gene_names, options))
    else:
        assign_roles(find_gene_annotations_by_name(names))
    is_candidate = np.ones(len(names), bool)
    is_candidate[list(assignments)] = False
    assign_roles(FieldClassifier(table.values, gene_names, is_candidate).find_metadata(are_genes=are_genes))
    return assignments | user_roles


def _find_coordinate_rows(values: sparse.csr_array, names: Sequence[str], options: ImportOptions) -> dict[int, str]:
    requested_indices = [index for index, name in enumerate(names) if name in options.xy]
    detected_indices = find_coordinate_fields(names, lambda pair: values[pair].toarray().T)
    return dict.fromkeys([*requested_indices, *detected_indices], "coordinates")


def _build_numeric_row_metadata(table: WideTable, names: pd.Series, roles: dict[int, RoleAssignment]) -> pd.DataFrame:
    """Transpose the numeric rows with the role "metadata" into cell metadata columns."""
    indices = sorted(index for index, (role, _) in roles.items() if role == "metadata")
    unique_names = make_names_unique(names[indices].astype(object))
    return pd.DataFrame(table.values[indices].toarray().T, columns=unique_names.tolist())


def _build_text_row_metadata(rows: list[Row], n_columns: int, text_indices: list[int]) -> pd.DataFrame:
    """Transpose the `rows` of labels below the header into cell metadata columns."""
    cell_column_indices = sorted(set(range(n_columns)) - set(text_indices))
    columns = {
        row[0].strip(): to_strings([row[index].strip() or None for index in cell_column_indices]) for row in rows
    }
    return pd.DataFrame(columns)


def _iter_column_roles(header: list[str], plan: ColumnPlan) -> Iterator[FieldRole]:
    for index, name in enumerate(header):
        yield FieldRole(name or f"column {index + 1}", "column", *plan.assignments.get(index, ("expression", "")))


def _iter_row_roles(
    names: pd.Series, ids: pd.Series, roles: dict[int, RoleAssignment], options: ImportOptions
) -> Iterator[FieldRole]:
    """Yield the rows in `roles` and the first and last rows. A row that the user selected by id is named by id."""
    roles_matched_by_id = find_user_roles(ids, options)
    indices = range(len(names))
    for index in sorted({*indices[:N_REPORTED_EDGE_ROWS], *indices[-N_REPORTED_EDGE_ROWS:], *roles}):
        yield FieldRole(
            (ids if index in roles_matched_by_id else names)[index], "row", *roles.get(index, ("expression", ""))
        )


def _iter_notes(dataset: RawDataset, head: TableHead, plan: ColumnPlan, first_row: int) -> Iterator[str]:
    """Yield the import notes on the orientation and on the roles of the fields."""
    symbols = dataset.features["symbol"].tolist()
    symbol_groups = [symbols]
    if len(symbols) > 2 * N_REPORTED_EDGE_GENES:
        symbol_groups = [symbols[:N_REPORTED_EDGE_GENES], symbols[-N_REPORTED_EDGE_GENES:]]
    yield f"Genes are in the table's {plan.genes_in}: {' ... '.join(map(format_choices, symbol_groups))}."
    if first_row < 0:
        yield f"{WARNING_PREFIX}{head.file_name} has no header, so its columns are numbered from 1."
    if plan.dominant_column is not None:
        yield (
            f"{WARNING_PREFIX}the column {head.header[plan.dominant_column]!r} is read as a gene, but accounts for "
            "more than half of the table's total. If it is a measurement or a total, read it as metadata."
        )
    yield from describe_field_roles(dataset.field_roles)


def _check_thousands_separators(values: np.ndarray, file_name: str) -> None:
    """Raise if `values` are mostly integers, and the others look like counts with a thousands separator."""
    sampled_values = values[:VALUES_PER_BLOCK]
    non_integers = sampled_values[np.floor(sampled_values) < sampled_values]
    if len(non_integers) < len(sampled_values) / 2 and has_thousands_separators(non_integers):
        raise NichelensError(
            f"{file_name} has integers and a few values such as {non_integers[0]:.3f}, which may mean "
            f"{non_integers[0] * 1000:.0f}. Save it with no thousands separator, exclude a column that is not a gene "
            "with --metadata, or set the value scale with --values."
        )
