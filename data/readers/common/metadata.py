"""Inference of the type (categorical, numeric or text) and the role of cell metadata columns."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.limits import MAX_CATEGORIES
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX
from nichelens.data.readers.common.type_conversion import (
    STRING_DTYPE,
    infer_numeric_columns,
    is_mostly_numeric,
    list_non_numeric_values,
    parse_numeric_column,
    to_strings,
)
from nichelens.data.runtime.errors import NichelensError, format_choices

# An integer column with more distinct values is numeric, unless it is named like a clustering.
MAX_INFERRED_CATEGORIES = 60
# Help text of each role, for the command line and the import form.
ROLE_HELP = {
    "section": "The column that names each cell's slice or specimen.",
    "replicate": "The column that names the animal or patient.",
    "condition": "The column that names the group to compare.",
    "label": "The column of cell types.",
}
# Column names that imply a role, in order of preference. Replicate and condition are never inferred.
ROLE_COLUMN_NAMES = {
    "section": (
        *("section", "section_id", "brain_section_label", "slice", "slice_id", "library_id", "sample", "sample_id"),
        *("sample_name", "slide", "slide_id", "orig.ident", "batch"),
        *("image", "image_id", "image_name", "image_number", "image_location"),
    ),
    "label": (
        *("cell_type", "cell_types", "cell_type_label", "annotation", "cell_annotation", "cell_class", "subclass"),
        *("label", "labels", "cluster", "clusters", "leiden", "louvain", "seurat_clusters"),
    ),
}
# Names of integer columns that are categorical, however many values they have.
CLUSTER_NAME_PATTERN = re.compile(r"cluster(s|_?id)?$|leiden|louvain|snn_res|^fov$", re.IGNORECASE)
# Names of integer columns that are numeric, however few values they have.
MEASUREMENT_NAME_PATTERN = re.compile(
    r"counts?($|[^a-z])|total|area|volume|width|height|frac|^n_|^nfeature|^n(umi|gene)|^(min|max|mean)[._]|_px$"
    r"|^(array|pxl)[_ ]|^[xyz]$|^cell_?id$",
    re.IGNORECASE,
)


def to_categorical(values: pd.Series) -> pd.Series:
    """Convert a column to a categorical with naturally sorted categories (1, 2, 10).

    A categorical column retains its order, unless it is unordered and has integers that are sorted as text (1, 10, 2).
    """
    if (n_values := values.nunique()) > MAX_CATEGORIES:
        raise NichelensError(
            f"Column {values.name!r} has {n_values:,} distinct values, and the limit for a categorical column is "
            f"{MAX_CATEGORIES:,}. Choose another column."
        )
    if isinstance(values.dtype, pd.CategoricalDtype):
        names = list(map(str, values.cat.categories))
        if not values.cat.ordered and names == sorted(names) and all(map(str.isdecimal, names)):
            return values.cat.reorder_categories(sorted(values.cat.categories, key=_get_natural_sort_key))
        return values
    codes, categories = pd.factorize(values, sort=pd.api.types.is_numeric_dtype(values))
    if pd.api.types.is_float_dtype(categories) and (np.abs(categories) < 2**53).all() and (categories % 1 == 0).all():
        categories = categories.astype(np.int64)
    categorical = pd.Categorical.from_codes(codes, categories.tolist())
    if not pd.api.types.is_numeric_dtype(values):
        categorical = categorical.reorder_categories(sorted(categorical.categories, key=_get_natural_sort_key))
    return pd.Series(categorical, values.index, name=values.name)


def to_numeric(values: pd.Series) -> pd.Series:
    """Convert a column to floats. Raise `NichelensError` if it contains a non-numeric value."""
    table = to_strings(values).to_frame(values.name)
    return pd.Series(parse_numeric_column(table, str(values.name)), values.index, name=values.name)


def convert_column_types(
    columns: pd.DataFrame, categorical: Collection[str] = (), numeric: Collection[str] = (), *, infer: bool = True
) -> pd.DataFrame:
    """Convert every metadata column to a categorical, numeric or string dtype.

    Parameters
    ----------
    columns
        Cell metadata, one row per cell.
    categorical, numeric
        Names of the columns that must get that type.
    infer
        Whether to infer the types of the other columns. If False, they keep their types.
    """

    def convert_column(name: str, values: pd.Series) -> pd.Series:
        values = _normalize_dtype(values)
        if name in categorical:
            return to_categorical(values)
        if name in numeric:
            return to_numeric(values)
        if not infer:
            return values
        if _is_categorical(name, values):
            return to_categorical(values)
        return values if pd.api.types.is_numeric_dtype(values) else to_strings(values)

    return pd.DataFrame({name: convert_column(str(name), values) for name, values in columns.items()}, columns.index)


def coerce_mostly_numeric_columns(columns: pd.DataFrame, exclude: Collection[str]) -> tuple[pd.DataFrame, list[str]]:
    """Convert measurements with a few non-numeric values, such as "<0.1", to numbers with those values missing.

    Parameters
    ----------
    columns
        Cell metadata, one row per cell.
    exclude
        Names of columns to leave unchanged.

    Returns
    -------
    The metadata, with the original text of each converted column in `<name>_as_written`, and a warning for each.
    """
    notes = []
    for name, values in columns.items():
        if values.dtype != STRING_DTYPE or name in exclude or CLUSTER_NAME_PATTERN.search(name):
            continue
        if not is_mostly_numeric(values):
            continue
        non_numeric_values = list_non_numeric_values(values)
        if "none" in map(str.casefold, non_numeric_values) and values.nunique() <= MAX_INFERRED_CATEGORIES:
            continue  # doses, where "none" is a group
        numeric_values = infer_numeric_columns(values.mask(values.isin(non_numeric_values)).to_frame(name))[name]
        if non_numeric_values and numeric_values.dtype != STRING_DTYPE and not _is_categorical(name, numeric_values):
            columns = columns.assign(**{name: numeric_values, f"{name}_as_written": values})
            notes.append(
                f"{WARNING_PREFIX}the column {name!r} is read as numbers, with {format_choices(non_numeric_values)} as "
                f"missing. The original text is stored in '{name}_as_written'."
            )
    return columns, notes


def infer_role_column(columns: pd.DataFrame, role: str) -> str | None:
    """Return the column whose name implies `role`, or None. Only a section column may have a single value."""
    candidates = [column for name in ROLE_COLUMN_NAMES.get(role, ()) if (column := find_column(columns, name))]
    group_counts = {column: columns[column].nunique() for column in candidates}
    max_groups = min(MAX_CATEGORIES, max(1, len(columns) / 2))
    valid_columns = [column for column, n_groups in group_counts.items() if 0 < n_groups <= max_groups]
    varying_columns = [column for column in valid_columns if group_counts[column] > 1]
    return next(iter(varying_columns or (valid_columns if role == "section" else [])), None)


def _get_natural_sort_key(name: object) -> list[tuple[int, str]]:
    """Return a key that sorts digit runs numerically. It avoids `int`, which limits the number of digits."""
    tokens = re.split(r"([0-9]+)", str(name).casefold())
    return [
        (len(token.lstrip("0")), token.lstrip("0")) if index % 2 else (0, token) for index, token in enumerate(tokens)
    ]


def _normalize_dtype(values: pd.Series) -> pd.Series:
    """Decode bytes, widen float16 to float32, and convert object columns to strings."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        if pd.api.types.infer_dtype(values.cat.categories) == "bytes":
            return values.cat.rename_categories(to_strings(values.cat.categories).tolist())
        return values
    if values.dtype == np.float16:
        return values.astype(np.float32)
    return values if pd.api.types.is_numeric_dtype(values) else to_strings(values)


def _is_categorical(name: str, values: pd.Series) -> bool:
    """Return whether a column should be stored as a categorical, from its name and its distinct values."""
    if pd.api.types.is_bool_dtype(values):
        return False  # booleans can group cells without conversion
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.nunique() <= MAX_CATEGORIES
    if not pd.api.types.is_numeric_dtype(values):
        return 0 < values.nunique() <= min(MAX_CATEGORIES, max(MAX_INFERRED_CATEGORIES, len(values) / 2))
    non_missing_values = values.dropna().to_numpy(np.float64)
    if not len(non_missing_values) or MEASUREMENT_NAME_PATTERN.search(name):
        return False
    if not (np.isfinite(non_missing_values) & (non_missing_values == np.rint(non_missing_values))).all():
        return False
    if CLUSTER_NAME_PATTERN.search(name):
        return values.nunique() <= MAX_CATEGORIES
    return values.nunique() <= min(MAX_INFERRED_CATEGORIES, len(non_missing_values) / 2)
