"""Detection of tables that list cells with their coordinates and types, but have no expression values."""

import numpy as np
import pandas as pd

from nichelens.data.readers.common.field_roles import REASON_USER_OPTION
from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.common.positions import find_box_columns
from nichelens.data.readers.inference.column_plan import ColumnPlan
from nichelens.data.readers.inference.field_patterns import MIN_DISTRIBUTION_COUNT
from nichelens.data.readers.inference.table_sample import TableSample

MIN_EXPRESSION_COLUMNS = 2
MAX_TESTED_COLUMNS = 100  # a table with more unexplained numeric columns is a matrix, even if it is binary
MIN_ROWS_PER_GROUP = 10  # in a column whose groups can explain the values of another
# Combinations of columns that identify the cell tables of Xenium, MERSCOPE, CosMx, ProSeg and Visium.
VENDOR_COLUMNS = (
    {"x_centroid", "transcript_counts"},
    {"x_centroid", "control_probe_counts"},
    {"center_x", "volume"},
    {"CenterX_global_px", "fov"},
    {"centroid_x", "volume"},
    {"pxl_row_in_fullres", "in_tissue"},
)


def has_vendor_columns(header: list[str]) -> bool:
    """Return whether `header` is that of an instrument's cell table, which belongs to a count matrix."""
    return any(columns <= set(header) for columns in VENDOR_COLUMNS)


def has_position_columns(sample: TableSample, options: ImportOptions) -> bool:
    """Return whether the table has numbers in the columns `options.xy`, in detected coordinates or in a box."""
    names = [find_column(sample.header, name) for name in options.xy] or find_box_columns(sample.header)
    indices = [sample.header.index(name) for name in names if name] or sample.coordinate_columns
    return bool(sample.numbers[:, indices].any())


def lacks_expression(sample: TableSample, plan: ColumnPlan) -> bool:
    """Return whether the columns that `plan` would read as genes are too few, or are only flags and covariates."""
    if (("expression", REASON_USER_OPTION)) in plan.assignments.values():
        return False
    candidates = [index for index in range(len(sample.header)) if index not in plan.assignments]
    if len(sample.rows) >= MIN_DISTRIBUTION_COUNT and len(candidates) <= MAX_TESTED_COLUMNS:
        groupings = _list_groupings(sample, plan)
        candidates = [index for index in candidates if not _is_flag_or_covariate(sample.numbers[:, index], groupings)]
    return len(candidates) < MIN_EXPRESSION_COLUMNS


def _list_groupings(sample: TableSample, plan: ColumnPlan) -> list[np.ndarray]:
    """Return the codes of all rows as one group, and of each metadata column with few values, such as the image."""
    groupings = [pd.factorize(sample.get_text(index))[0] for index in plan.get_columns("metadata")]
    max_code = len(sample.rows) // MIN_ROWS_PER_GROUP
    return [np.zeros(len(sample.rows), int), *(codes for codes in groupings if codes.max() < max_code)]


def _is_flag_or_covariate(values: np.ndarray, groupings: list[np.ndarray]) -> bool:
    """Return whether `values` are all 0 or 1, like HALO's phenotypes, or constant within groups, like a donor's age."""
    if np.isin(values, (0, 1)).all():
        return True
    return any((values == values[np.unique(codes, return_index=True)[1]][codes]).all() for codes in groupings)
