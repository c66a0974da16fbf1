"""Detection of the columns of a count table that hold row numbers, cell or gene ids, and gene symbols."""

import re
from collections.abc import Sequence

import numpy as np

from nichelens.data.readers.common.field_roles import RoleAssignment
from nichelens.data.readers.common.genes import ENSEMBL_ID_PATTERN
from nichelens.data.readers.common.headers import normalize_header, split_tokens
from nichelens.data.readers.inference.field_names import (
    GENERIC_ID_HEADER_PATTERN,
    ID_TOKENS,
    REASON_BY_NAME,
    UNNAMED_HEADER_PATTERN,
    find_gene_annotations_by_name,
    find_metadata_by_name,
    is_cell_header,
    is_gene_header,
    is_symbol_like,
)
from nichelens.data.readers.inference.field_patterns import MIN_DISTRIBUTION_COUNT, is_serial
from nichelens.data.readers.inference.field_table import EDGE_FIELD_COUNT
from nichelens.data.readers.inference.table_sample import TableSample

R_UNNAMED_HEADER_PATTERN = re.compile(r"X(\.\d)?|\.\.\.\d")  # what read.csv and readr call an unnamed column
ACCESSION_PATTERN = rf"{ENSEMBL_ID_PATTERN}|FBgn\d+|WBGene\d+|\d+"  # Ensembl, FlyBase, WormBase and Entrez


def get_edge_indices(indices: Sequence[int]) -> list[int]:
    """Return the first and last `EDGE_FIELD_COUNT` of `indices`. A wide table has its ids near one end."""
    return sorted({*indices[:EDGE_FIELD_COUNT], *indices[-EDGE_FIELD_COUNT:]})


def find_id_columns(sample: TableSample, user_roles: dict[int, RoleAssignment]) -> dict[int, RoleAssignment]:
    """Find the column that names the rows, and any row numbers that pandas or R wrote before it.

    Parameters
    ----------
    sample
        The first rows of the table.
    user_roles
        The roles that the user assigned, by column index. These columns are not considered.

    Returns
    -------
    The role "id" or "ignored", with a reason, by column index.
    """
    unassigned_columns = [index for index in range(len(sample.header)) if index not in user_roles]
    row_number_columns = []
    for index in unassigned_columns:
        if not _is_row_number_column(sample, index):
            break
        row_number_columns.append(index)
    assignments: dict[int, RoleAssignment] = dict.fromkeys(row_number_columns, ("ignored", "row numbers"))
    if any(role == "id" for role, _ in user_roles.values()):
        return assignments
    candidates = unassigned_columns[len(row_number_columns) :]
    if selection := _select_id_column(sample, candidates, follows_row_numbers=bool(row_number_columns)):
        id_column, reason = selection
        assignments[id_column] = "id", reason
    elif row_number_columns:
        assignments[row_number_columns[-1]] = "id", "the first column"
    return assignments


def _is_row_number_column(sample: TableSample, index: int) -> bool:
    name = sample.header[index]
    is_unnamed = UNNAMED_HEADER_PATTERN.fullmatch(normalize_header(name)) or R_UNNAMED_HEADER_PATTERN.fullmatch(name)
    if not is_unnamed or index in sample.coordinate_columns:
        return False
    if name.startswith("X"):  # X is also a gene, so its values must be serial
        return is_serial(sample.numbers[:, index])
    return bool(sample.get_text(index).str.fullmatch(r"\d+").all())


def _select_id_column(
    sample: TableSample, candidates: list[int], *, follows_row_numbers: bool
) -> tuple[int, str] | None:
    """Return the index of the id column among `candidates` and the reason for choosing it, or None."""
    if not candidates:
        return None
    first_column, edge_columns = candidates[0], get_edge_indices(candidates)
    first_name = sample.header[first_column]
    id_named_columns = _find_id_named_columns(sample, edge_columns)
    is_metadata = bool(find_metadata_by_name([first_name], in_rows=False))
    if UNNAMED_HEADER_PATTERN.fullmatch(normalize_header(first_name)):
        return first_column, "the first column"
    is_unrecognized_text = sample.is_text[first_column] and first_column not in id_named_columns and not is_metadata
    if is_unrecognized_text and sample.get_distinct_fraction(first_column) > 0.5:
        return first_column, "the first column"
    if id_named_columns:
        return max(id_named_columns, key=lambda index: sample.get_distinct_fraction(index) > 0.5), REASON_BY_NAME
    if follows_row_numbers:
        return None
    for index in edge_columns:
        is_testable = sample.is_text[index] and len(sample.rows) >= MIN_DISTRIBUTION_COUNT
        if is_testable and sample.get_distinct_fraction(index) == 1:
            return index, "unique text values"
    if first_column in sample.coordinate_columns:
        return None
    return (first_column, "unique integers") if _has_numeric_ids(sample, first_column, is_metadata) else None


def _find_id_named_columns(sample: TableSample, indices: list[int]) -> list[int]:
    """Return the columns that are named like cell or gene ids, followed by unique columns with a generic id name."""
    specific_columns, generic_columns = [], []
    for index in indices:
        name = sample.header[index]
        key = normalize_header(name)
        is_total = not sample.is_text[index] and key in ("genes", "cells")
        if (is_cell_header(name) or is_gene_header(name)) and not is_total:
            specific_columns.append(index)
        if (GENERIC_ID_HEADER_PATTERN.fullmatch(key) or key == "label") and sample.get_distinct_fraction(index) == 1:
            generic_columns.append(index)
    return specific_columns + generic_columns


def _has_numeric_ids(sample: TableSample, index: int, is_metadata: bool) -> bool:
    """Return whether column `index` holds integer ids.

    A highly expressed gene can also have unique values, so ids that are not serial need a name unlike a gene symbol.
    """
    values = sample.numbers[:, index]
    if sample.is_text[index] or (values % 1).any() or sample.get_distinct_fraction(index) < 1:
        return False
    name = sample.header[index]
    is_unknown_name = not is_metadata and not is_symbol_like(name)
    is_id_name = not ID_TOKENS.isdisjoint(split_tokens(name))
    return is_serial(values) or ((is_unknown_name or is_id_name) and len(values) >= MIN_DISTRIBUTION_COUNT)


def find_gene_name_columns(
    sample: TableSample, id_column: int, assignments: dict[int, RoleAssignment]
) -> dict[int, RoleAssignment]:
    """Pair accessions with gene symbols in a table with genes in rows.

    Parameters
    ----------
    sample
        The first rows of the table.
    id_column
        Index of the detected id column, which may hold either accessions or symbols.
    assignments
        The roles assigned so far, by column index.

    Returns
    -------
    The "id" and "gene symbol" roles to add or replace, by column index. It is empty if there is no second column.
    """

    def has_accessions(index: int) -> bool:
        return bool(sample.get_text(index).str.fullmatch(ACCESSION_PATTERN).mean() > 0.5)

    def has_symbols(index: int) -> bool:
        if has_accessions(index) or sample.get_distinct_fraction(index) <= 0.3:
            return False
        return bool(sample.get_text(index).str.contains("[ ;]").mean() < 0.5)  # descriptions have spaces

    header = sample.header
    text_columns = [index for index in np.flatnonzero(sample.is_text).tolist() if index not in assignments]
    if not has_accessions(id_column):
        if (accession_column := next(filter(has_accessions, text_columns), None)) is None:
            return {}
        return {accession_column: ("id", "accessions"), id_column: ("gene symbol", "text")}
    candidates = [
        index for index in text_columns if re.search(r"symbol|name|^genes?$", normalize_header(header[index]))
    ]
    candidates += [index for index in text_columns if not find_gene_annotations_by_name([header[index]])]
    symbol_column = next(filter(has_symbols, candidates), None)
    return {} if symbol_column is None else {symbol_column: ("gene symbol", "text")}
