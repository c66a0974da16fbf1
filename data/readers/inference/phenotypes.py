"""The cell types in the exports of image analysis software, for datasets that have no expression to cluster."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from nichelens.data.readers.common.headers import find_column, normalize_header
from nichelens.data.readers.common.metadata import MAX_INFERRED_CATEGORIES, ROLE_COLUMN_NAMES, infer_role_column
from nichelens.data.readers.common.positions import find_box_columns
from nichelens.data.readers.common.raw_dataset import RawDataset
from nichelens.data.readers.common.type_conversion import to_strings
from nichelens.data.runtime.errors import format_choices

PHENOTYPE_COLUMN = "phenotype"
NEGATIVE_PHENOTYPE = "Negative"  # the type of a cell that has none of the phenotypes
# Normalized column names in order of preference. Beside expression, "phenotype" or "class" may describe the donor.
PHENOTYPE_NAME_PATTERNS = (
    *("(cell)?phenotypes?", "classification", "class(name)?", r"(meta|phenograph|flowsom)clusters?|phenograph\d*"),
    *("(cell)?(population|lineage)", ".*celltypes?.*", "type"),
)
INFORM_SCHEME_PATTERN = re.compile(r"phenotype[ ._-]+.+", re.IGNORECASE)  # one column per scheme: "Phenotype-CD8"
NEGATIVE_VALUE_PATTERN = r"|others?|neg(ative)?|#?n/?a|.*-"
HALO_MARKER_PATTERN = re.compile(r"(.+?)[ ._]Positive([ ._]Classification)?")
HALO_COMPARTMENT_PATTERN = re.compile("positive|classification", re.IGNORECASE)


def list_label_names(names: Collection[str]) -> list[str]:
    """Return those of the column `names` that are named like cell types, in order of preference."""
    standard_names = filter(None, (find_column(names, name) for name in ROLE_COLUMN_NAMES["label"]))
    other_names = (
        name for pattern in PHENOTYPE_NAME_PATTERNS for name in names if re.fullmatch(pattern, normalize_header(name))
    )
    return [*standard_names, *other_names]


def find_phenotype_column(columns: pd.DataFrame) -> str | None:
    """Return the first column of `list_label_names` that divides the cells into groups, or None."""
    return next((name for name in list_label_names(columns) if 1 < columns[name].nunique() <= len(columns) / 2), None)


def add_phenotype_column(dataset: RawDataset) -> RawDataset:
    """Combine inForm's phenotyping schemes, or HALO's columns of 0 and 1, into one column of cell types."""
    columns = dataset.columns
    if find_column(columns, PHENOTYPE_COLUMN) or infer_role_column(columns, "label"):
        return dataset
    positive_names = _read_inform_schemes(columns) or _read_halo_flags(columns)
    if not positive_names:
        return dataset
    table = pd.DataFrame(positive_names)
    codes = table.groupby(list(table), sort=False).ngroup().to_numpy()
    combinations = table.drop_duplicates().to_numpy()  # in the order of `codes`
    if not 1 < len(combinations) <= MAX_INFERRED_CATEGORIES:
        return dataset
    type_names = np.array([" & ".join(filter(None, names)) or NEGATIVE_PHENOTYPE for names in combinations])
    note = (
        f"The column {PHENOTYPE_COLUMN!r} combines {format_choices(table)}. A cell that has none of these phenotypes "
        f"is {NEGATIVE_PHENOTYPE!r}."
    )
    return dataset.with_columns(to_strings(type_names[codes]).to_frame(PHENOTYPE_COLUMN)).with_notes(note)


def _read_inform_schemes(columns: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the text columns that are named like phenotyping schemes, with "" for the negative cells."""
    schemes = {
        name: to_strings(columns[name]).fillna("")
        for name in filter(INFORM_SCHEME_PATTERN.fullmatch, columns)
        if not pd.api.types.is_numeric_dtype(columns[name])
    }
    return {
        name: values.mask(values.str.fullmatch(NEGATIVE_VALUE_PATTERN, case=False), "")
        for name, values in schemes.items()
    }


def _read_halo_flags(columns: pd.DataFrame) -> dict[str, pd.Series]:
    """Return, for each phenotype or else each marker of a HALO table, its name where it is 1, and "" elsewhere."""
    if not find_box_columns(columns):
        return {}
    flags = [
        name for name, values in columns.select_dtypes("number").items() if set(values.dropna().unique()) == {0, 1}
    ]
    phenotypes = {name: name for name in map(str, flags) if not HALO_COMPARTMENT_PATTERN.search(name)}
    markers = {name: f"{match[1]}+" for name in map(str, flags) if (match := HALO_MARKER_PATTERN.fullmatch(name))}
    return {name: to_strings(np.where(columns[name] == 1, text, "")) for name, text in (phenotypes or markers).items()}
