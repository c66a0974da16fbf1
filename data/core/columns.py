"""Per-cell metadata columns, imported or computed, and their storage as Parquet files."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from msgspec import UNSET, Struct, UnsetType, field

from nichelens.data.core.groups import Groups, select_groups
from nichelens.data.core.missing_labels import MissingLabels
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.store.atomic_io import stage_file, translate_read_errors
from nichelens.data.store.parquet import read_parquet, write_parquet

ColumnKind = Literal["category", "number", "text"]


class ColumnEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The manifest's entry for one metadata column. Some stored keys differ from the attribute names.

    Attributes
    ----------
    fingerprint
        The hash of the column's values, which also names its file.
    is_editable
        Whether the column holds labels that were created in the dashboard, which later edits change in place.
    colours
        The colour of each group of an editable column.
    source_fingerprint
        The fingerprint of the groups of which an editable column is a renamed copy. None and UNSET both mean that
        there are no such groups. They stay distinct because an undo compares entries in their stored form.
    provenance
        How a model produced the labels from which an editable column started, such as "transferred from Atlas".
    methods
        The sentences that say how the labels of an editable column were computed and edited, oldest first.
    """

    name: str = field(name="name")
    kind: ColumnKind = field(name="kind")
    fingerprint: str = field(name="fingerprint")
    is_editable: bool = field(default=False, name="editable")
    colours: dict[str, str] | None = field(default=None, name="colours")
    source_fingerprint: str | UnsetType | None = field(default=UNSET, name="source")
    provenance: str | None = field(default=None, name="provenance")
    methods: tuple[str, ...] = field(default=(), name="methods")


@dataclass(frozen=True, eq=False)
class Column:
    """One value per cell, loaded on first use.

    Attributes
    ----------
    fingerprint
        A hash that changes whenever the values do.
    source_task
        The name of the task that computed the column, or None for a metadata column.
    load_series
        The function that reads the values.
    missing_labels
        The values that mean "no label", or None if every value is a group.
    """

    name: str
    kind: ColumnKind
    fingerprint: str
    source_task: str | None
    load_series: Callable[[], pd.Series]
    missing_labels: MissingLabels | None = None

    @cached_property
    def series(self) -> pd.Series:
        return self.load_series()

    @cached_property
    def numeric_values(self) -> np.ndarray:
        """The values as float32, with NaN for missing ones."""
        return self.series.to_numpy(np.float32, na_value=np.nan)

    @cached_property
    def groups(self) -> Groups:
        """One group for each value that occurs. Cells with a null value are in no group."""
        categorical = self.series.astype("category").cat.remove_unused_categories().cat
        return Groups(categorical.codes.to_numpy(np.int32), tuple(str(name) for name in categorical.categories))

    @cached_property
    def labels(self) -> Groups:
        """The same as `groups`, without the groups in `missing_names`."""
        names = [name for name in self.groups.names if name not in (self.missing_labels or ())]
        return self.groups if len(names) == len(self.groups) else select_groups(self.groups, names)

    @property
    def missing_names(self) -> list[str]:
        """The values in this column that mean "no label"."""
        return [name for name in self.groups.names if name in (self.missing_labels or ())]


def infer_column_kind(values: pd.Series) -> ColumnKind:
    """Return the kind of a column from its dtype. Booleans are categories."""
    if isinstance(values.dtype, pd.CategoricalDtype) or pd.api.types.is_bool_dtype(values):
        return "category"
    return "number" if pd.api.types.is_numeric_dtype(values) else "text"


def encode_column(name: str, values: pd.Series) -> tuple[ColumnEntry, pd.DataFrame]:
    """Return a column's manifest entry, and the table to store as its Parquet file."""
    values = values.reset_index(drop=True)
    table = pd.DataFrame({"value": values})
    dtype_metadata = None
    if isinstance(values.dtype, pd.CategoricalDtype):
        # Parquet preserves only string categories, so the table holds the codes and its metadata the categories.
        categories = values.cat.categories.tolist()
        if not all(isinstance(category, str | int | float) for category in categories):
            categories = [str(category) for category in categories]
        dtype_metadata = {"categories": categories, "ordered": bool(values.cat.ordered)}
        table = pd.DataFrame({"value": values.cat.codes})
        table.attrs = dtype_metadata
    row_hashes = pd.util.hash_pandas_object(table, index=False).to_numpy()
    fingerprint = compute_digest(row_hashes, str(values.dtype), dtype_metadata)
    return ColumnEntry(name=name, kind=infer_column_kind(values), fingerprint=fingerprint), table


def decode_column(table: pd.DataFrame) -> pd.Series:
    """Return the values that `encode_column` encoded as `table`."""
    if "categories" not in table.attrs:
        return table["value"]
    dtype = pd.CategoricalDtype(table.attrs["categories"], table.attrs["ordered"])
    return pd.Series(pd.Categorical.from_codes(table["value"], dtype=dtype))


def write_encoded_column(path: Path, table: pd.DataFrame) -> None:
    with stage_file(path) as temporary_path:
        write_parquet(temporary_path, table)


def read_column(path: Path) -> pd.Series:
    with translate_read_errors(path):
        return decode_column(read_parquet(path))
