"""Inference of a count table's orientation and of the role of each of its columns."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.readers.common.field_roles import REASON_USER_OPTION, FieldRoleName, RoleAssignment, find_user_roles
from nichelens.data.readers.common.genes import ENSEMBL_ID_PATTERN
from nichelens.data.readers.common.headers import find_column, normalize_header
from nichelens.data.readers.common.import_options import ImportOptions, resolve_choice
from nichelens.data.readers.common.type_conversion import to_strings
from nichelens.data.readers.inference.field_names import (
    REASON_BY_NAME,
    find_gene_annotations_by_name,
    find_metadata_by_name,
    is_cell_header,
    is_gene_header,
    is_intensity_name,
)
from nichelens.data.readers.inference.field_values import FieldClassifier
from nichelens.data.readers.inference.id_columns import find_gene_name_columns, find_id_columns, get_edge_indices
from nichelens.data.readers.inference.table_sample import TableSample
from nichelens.data.runtime.errors import NichelensError, format_choices

ORIENTATIONS = ["columns", "rows"]  # the values of `ImportOptions.genes_in`
# Cell ids: barcodes, "cell_1", plain numbers, and Xenium's "aaaaficg-1".
CELL_ID_PATTERN = r"(.*[ACGT]{12}.*|cell[\W_]*\d+|[\d_-]+|[a-p]{8}-\d+)"
# Normalized headers of genomic annotations, which imply that the genes are in rows.
GENOMIC_HEADERS = {"chr", "chrom", "chromosome", "strand", "seqnames", "genelength"}
N_SAMPLED_NAMES = 1000  # column names that are inspected to infer the orientation
# The minimum difference between the fractions of row names and of column names that look like cell ids.
MIN_SCORE_DIFFERENCE = 0.2


@dataclass(frozen=True, eq=False)
class ColumnPlan:
    """How to read the columns of a count table.

    Attributes
    ----------
    genes_in
        "columns" or "rows".
    assignments
        Roles with their reasons, by column index. All other columns are expression.
    dominant_column
        Index of a column that is read as a gene but accounts for most of the table's total, if any.
    """

    genes_in: str
    assignments: dict[int, RoleAssignment]
    dominant_column: int | None = None

    def get_columns(self, *roles: FieldRoleName) -> list[int]:
        """Return the sorted indices of the columns that were assigned one of `roles`."""
        return sorted(index for index, (role, _) in self.assignments.items() if role in roles)


def plan_columns(
    sample: TableSample, file_name: str, options: ImportOptions, cell_table: pd.DataFrame | None
) -> ColumnPlan:
    """Infer the orientation of a count table and assign a role to each column.

    Parameters
    ----------
    sample
        The first rows of the table.
    file_name
        The file name, for error messages.
    options
        Import options. The roles that they assign override the inferred ones.
    cell_table
        The accompanying cell metadata, if any. Its ids can reveal the orientation.

    Raises
    ------
    ChoiceRequiredError
        If the orientation is ambiguous and `options.genes_in` is not set.
    """
    header = sample.header
    user_roles = _collect_user_roles(header, options)
    # Apart from the id column, inference ignores the user's roles, so that overriding one column changes no other.
    assignments = find_id_columns(sample, user_roles)
    assignments |= {index: (role, reason) for index, (role, reason) in user_roles.items() if role == "id"}
    id_column = next((index for index, (role, _) in assignments.items() if role == "id"), None)
    value_columns = [int(index) for index in np.flatnonzero(~sample.is_text) if header[index] and index != id_column]
    if len(value_columns) < 2:
        return ColumnPlan("columns", dict.fromkeys(range(len(header)), ("metadata", REASON_BY_NAME)))

    if id_column is None:
        _check_header_names_genes([header[index] for index in value_columns], options.genes_in, file_name)
    problem = f"Cannot infer whether the genes of {file_name} are in its rows or its columns."
    default = options.genes_in or _infer_orientation(sample, id_column, value_columns, cell_table)
    genes_in = resolve_choice("genes_in", ORIENTATIONS, options.genes_in, problem, default)
    if genes_in == "rows" and id_column is not None:
        assignments |= find_gene_name_columns(sample, id_column, assignments)
    plan = _assign_remaining_roles(sample, genes_in, assignments)

    expression_columns = [index for index, (role, _) in user_roles.items() if role == "expression"]
    if text_names := [header[index] for index in expression_columns if sample.is_text[index]]:
        raise NichelensError(
            f"--expression matches {format_choices(text_names)} in {file_name}, which contains text, not numbers."
        )
    dominant_column = None if plan.dominant_column in user_roles else plan.dominant_column
    return ColumnPlan(genes_in, plan.assignments | user_roles, dominant_column)


def _collect_user_roles(header: list[str], options: ImportOptions) -> dict[int, RoleAssignment]:
    """Return the roles that `options` assign, including the coordinate and id columns, by column index."""
    user_roles = find_user_roles(header, options)
    for name in options.xy:
        if column := find_column(header, name):
            user_roles[header.index(column)] = "metadata", REASON_USER_OPTION
    if options.ids is not None and (column := find_column(header, options.ids)):
        user_roles[header.index(column)] = "id", REASON_USER_OPTION
    return user_roles


def _check_header_names_genes(column_names: list[str], genes_in: str | None, file_name: str) -> None:
    """Raise if the columns of a table without an id column are cells, since its genes would then have no names."""
    names = to_strings(column_names[:N_SAMPLED_NAMES])
    has_cell_names = names.str.fullmatch(CELL_ID_PATTERN, case=False).mean() > 0.5
    if genes_in == "rows" or (has_cell_names and not genes_in):
        raise NichelensError(
            f"{file_name} has no column of gene names, and its header names cells: {format_choices(names[:3])}. "
            "Add the gene names as the first column."
        )


def _assign_remaining_roles(sample: TableSample, genes_in: str, id_roles: dict[int, RoleAssignment]) -> ColumnPlan:
    """Find the columns outside `id_roles` that are not expression: by type, then by name, then by value."""
    header, assignments = sample.header, dict(id_roles)
    are_genes = genes_in == "columns"
    role: FieldRoleName = "metadata" if are_genes else "ignored"

    def assign_roles(reasons: dict[int, str]) -> None:
        for index, reason in reasons.items():
            assignments.setdefault(index, (role, reason))

    assign_roles(dict.fromkeys(np.flatnonzero(sample.is_text).tolist(), "text"))
    for index, name in enumerate(header):
        if not name:
            assignments.setdefault(index, ("ignored", "no header"))
    if are_genes:
        assign_roles(dict.fromkeys(sample.coordinate_columns, "coordinates"))
        edge_columns = get_edge_indices(range(len(header)))
        assign_roles({index: REASON_BY_NAME for index in edge_columns if is_cell_header(header[index])})
        unassigned_columns = [index for index in range(len(header)) if index not in assignments]
        reasons = find_metadata_by_name([header[index] for index in unassigned_columns], in_rows=False)
        assign_roles({unassigned_columns[index]: reason for index, reason in reasons.items()})
    else:
        assign_roles(find_gene_annotations_by_name(header))
    is_candidate = np.ones(len(header), bool)
    is_candidate[list(assignments)] = False
    classifier = FieldClassifier(sparse.csr_array(sample.numbers.T), header, is_candidate)
    assign_roles(classifier.find_metadata(are_genes=are_genes))
    return ColumnPlan(genes_in, assignments, classifier.find_dominant_field() if are_genes else None)


def _infer_orientation(
    sample: TableSample, id_column: int | None, value_columns: list[int], cell_table: pd.DataFrame | None
) -> str | None:
    """Return whether the genes are in the "rows" or the "columns", or None if the evidence is inconclusive."""
    if id_column is None or is_cell_header(sample.header[id_column]):
        return "columns"
    if is_gene_header(sample.header[id_column]):
        return "rows"
    column_names = [sample.header[index] for index in value_columns[:N_SAMPLED_NAMES]]
    row_names, header_names = sample.get_text(id_column), to_strings(column_names)

    def score_cell_table_match(names: pd.Series) -> float:
        if cell_table is None:
            return 0.0
        return max(names.isin(to_strings(values)).mean() for _, values in cell_table.items())

    def score_cell_id_pattern(names: pd.Series) -> float:
        return names.str.fullmatch(CELL_ID_PATTERN, case=False).mean() - names.str.fullmatch(ENSEMBL_ID_PATTERN).mean()

    for compute_score in score_cell_table_match, score_cell_id_pattern:
        if (
            len(row_names)
            and abs(difference := compute_score(header_names) - compute_score(row_names)) > MIN_SCORE_DIFFERENCE
        ):
            return "rows" if difference > 0 else "columns"
    if not GENOMIC_HEADERS.isdisjoint(map(normalize_header, sample.header[:N_SAMPLED_NAMES])):
        return "rows"
    has_intensities = 2 * sum(map(is_intensity_name, column_names)) > len(column_names)
    has_id_header = normalize_header(sample.header[id_column]) == "id"
    return "columns" if sample.coordinate_columns or has_intensities or has_id_header else None
