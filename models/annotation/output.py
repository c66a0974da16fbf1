"""The stored output of label transfer, and the limits that a request must meet."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.groups import Groups
from nichelens.data.core.outputs import Output, info_field, table_field
from nichelens.data.core.results import CELL_TABLE
from nichelens.data.spot_tables import PROPORTION_COLUMNS_KEY
from nichelens.models.alignment.agreement import Agreement

ANNOTATE_TASK_NAME = "annotate"
LABEL_COLUMN = "predicted_label"
PROBABILITY_COLUMN = "predicted_label_probability"
ADOPTED_COLUMN = "transferred_label"  # the copy of `LABEL_COLUMN` that serves as the cell types
PROPORTION_PREFIX = "proportion_"
UNASSIGNED_NAME = "(unassigned)"  # names the cells without a label in the tables of the report

MIN_TYPE_CELLS = 3  # a type with fewer reference cells is not transferred
MAX_TYPES = 1000
MIN_QUERY_CELLS = 20
MAX_REFERENCE_CELLS = 20_000  # a larger reference is subsampled, in its most frequent types


@dataclass(frozen=True, kw_only=True)
class AnnotateOutput(Output):
    """The output of `Annotate`.

    Attributes
    ----------
    type_table
        One row per reference type (`label`), and one for the unassigned cells if there are any. The columns are
        `n_cells`, `share`, `mean_probability`, `n_reference_cells`, `agreement` and `support` (the held-out score of
        those cells and its level), and `markers` and `reference_markers` as comma-separated gene names.
    marker_table
        One row per `label` and marker `gene` of the reference type `marker_of`. It has the normalized `mean` and the
        `share` of expressing cells in the query, and `reference_mean` and `reference_share`.
    cell_table
        `LABEL_COLUMN`, `PROBABILITY_COLUMN` and any `proportion_columns`.
    agreement
        The agreement of the whole query with the reference.
    reference_name, reference_column
        The reference's name at the time of the run, and the column that supplied the labels.
    proportion_columns
        The column of `cell_table` that holds the proportion of each type. It is empty unless spots were deconvolved.
    """

    type_table: pd.DataFrame = table_field("types")
    marker_table: pd.DataFrame = table_field("markers")
    cell_table: pd.DataFrame = table_field(CELL_TABLE)
    agreement: Agreement = info_field("agreement")
    reference_name: str = info_field("reference")
    reference_column: str = info_field("reference_label")
    proportion_columns: dict[str, str] = info_field(PROPORTION_COLUMNS_KEY)


def append_unassigned_group(labels: Groups) -> Groups:
    """Return `labels` with a last group, `UNASSIGNED_NAME`, of the cells that have no label."""
    return Groups(np.where(labels.codes < 0, len(labels), labels.codes), (*labels.names, UNASSIGNED_NAME))
