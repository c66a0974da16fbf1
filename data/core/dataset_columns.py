"""The metadata columns of a `Dataset`, and the experimental design that their roles define."""

import copy
from collections.abc import Container, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Self

import numpy as np
import pandas as pd

from nichelens.data.core.cell_masks import expand_column, subset_column
from nichelens.data.core.columns import Column, ColumnEntry, ColumnKind, decode_column, encode_column, read_column
from nichelens.data.core.dataset_cells import DatasetCells
from nichelens.data.core.groups import MISSING_GROUP_NAME, Groups
from nichelens.data.core.manifest import Roles
from nichelens.data.core.missing_labels import MissingLabels
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.store.paths import DatasetPaths

# A metadata column of this name holds exported clusters. It is the last fallback for `Dataset.label_column`.
EXPORTED_CLUSTER_COLUMN = "marker_cluster"


class DatasetColumns(DatasetCells):
    """The methods of a `Dataset` that read or replace columns."""

    filtered_source: DatasetColumns | None

    # Metadata

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The metadata columns, followed by the columns of the current results.

        If two have the same name, the metadata column gets the suffix `_imported`. If it has a role, the computed
        column gets the suffix `_computed` instead, so that a result never changes which values a role refers to.
        """
        computed_columns = {column.name: column for column in self._list_computed_columns()}
        role_names = set(self.roles.to_dict().values())
        stored_names = {entry.name for entry in self.manifest.columns}
        columns: dict[str, Column] = {}
        for entry in self.manifest.columns:
            name = entry.name
            # A role that was assigned under the suffixed name must stay valid after the computed column is gone.
            if name not in role_names and (name in computed_columns or f"{name}_imported" in role_names - stored_names):
                name = _make_unique(name, "_imported", stored_names | {*computed_columns, *columns})
            columns[name] = self._open_column(name, entry)
        for name, column in computed_columns.items():
            unique_name = _make_unique(name, "_computed", columns)
            columns[unique_name] = column if unique_name == name else replace(column, name=unique_name)
        return columns

    @cached_property
    def column_entries(self) -> dict[str, ColumnEntry]:
        """The manifest entries of the metadata columns, by their names in `columns`."""
        return dict(zip(self.columns, self.manifest.columns, strict=False))

    def get_column(self, name: str) -> Column:
        """Return a metadata or computed column, or raise NichelensError."""
        if name not in self.columns:
            raise NichelensError(f"{self.name} has no column {name!r}. It has {format_choices(self.columns)}.")
        return self.columns[name]

    def is_editable(self, name: str) -> bool:
        """Return whether a column holds labels that were created in the dashboard, which edits change in place."""
        return name in self.column_entries and self.column_entries[name].is_editable

    def _list_computed_columns(self) -> list[Column]:
        if (source := self.filtered_source) and source.pass_mask:
            return [expand_column(column, source.pass_mask) for column in source._list_computed_columns()]
        return [column for result in self.list_current_results() for column in result.columns]

    def _open_column(self, name: str, entry: ColumnEntry) -> Column:
        missing_labels = self._get_missing_labels(name)
        if entry.fingerprint in self.unsaved_columns:
            load_series = partial(decode_column, self.unsaved_columns[entry.fingerprint])
            column = Column(name, entry.kind, entry.fingerprint, None, load_series, missing_labels)
            return subset_column(column, self.pass_mask) if self.pass_mask else column
        column = _open_stored_column(self.paths, name, entry.kind, entry.fingerprint, missing_labels)
        return _subset_stored_column(column, self.pass_mask) if self.pass_mask else column

    def _get_missing_labels(self, column: str) -> MissingLabels | None:
        roles = self.roles
        if column != roles.label and column in (roles.section, roles.replicate, roles.condition):
            return None
        return MissingLabels(tuple(self.manifest.missing_labels.items()), is_cell_type=column == roles.label)

    # Experimental design

    @property
    def roles(self) -> Roles:
        return self.manifest.roles

    @cached_property
    def sections(self) -> Groups:
        """The section of every cell. Cells without a value in the section column form one additional section."""
        if self.roles.section is None:
            return Groups.from_single_group(self.n_cells)
        groups = self.get_column(self.roles.section).groups
        if groups.codes.min() >= 0:
            return groups
        return Groups(np.where(groups.codes < 0, len(groups), groups.codes), (*groups.names, MISSING_GROUP_NAME))

    @property
    def replicates(self) -> Groups | None:
        return self.get_column(self.roles.replicate).groups if self.roles.replicate else None

    @property
    def conditions(self) -> Groups | None:
        return self.get_column(self.roles.condition).groups if self.roles.condition else None

    @property
    def label_column(self) -> str | None:
        """The name of the cell type column. The label role takes precedence over a column that a result provides."""
        if self.roles.label:
            return self.roles.label
        if self.filtered_source:
            return self.filtered_source.label_column
        provided_names = [self.library.get_provides(key).label_column for key in self.manifest.current_results.values()]
        return next((name for name in (*provided_names, EXPORTED_CLUSTER_COLUMN) if name in self.columns), None)

    def get_labels(self, column: str | None = None) -> Groups:
        """Return the groups of a categorical column, by default `label_column`, without those that mean "no label"."""
        name = column or self.label_column
        if name is None:
            raise NichelensError(f"{self.name} has no cell labels or clusters yet. Open it in Explore to cluster it.")
        if (kind := self.get_column(name).kind) != "category":
            raise NichelensError(f"Column {name!r} holds {kind}s, not categories. Choose a categorical column.")
        return self.get_column(name).labels

    # Unsaved snapshots

    def with_column(self, name: str, values: pd.Series) -> Self:
        """Return an unsaved snapshot in which one metadata column is added or replaced."""
        return self.with_columns({name: values})

    def with_columns(self, columns: Mapping[str, pd.Series]) -> Self:
        """Return an unsaved snapshot in which metadata columns are added or replaced.

        A column has one value per passing cell or one per imported cell. In the first case, the excluded cells retain
        their values in a replaced column, and have missing values in a new one.
        """
        entries, tables = dict(self.column_entries), dict(self.unsaved_columns)
        for name, values in columns.items():
            if self.pass_mask and len(values) == self.n_cells:
                previous = self.unfiltered.get_column(name).series if name in self.column_entries else None
                values = self.pass_mask.expand_series(values, previous)
            entry, table = encode_column(self._get_stored_name(name), values)
            entries[name], tables[entry.fingerprint] = entry, table
        stored_entries = {entry.name: entry for entry in entries.values()}
        return replace(self.with_manifest(columns=tuple(stored_entries.values())), unsaved_columns=tables)

    def with_editable_column(
        self, name: str, values: pd.Series, *, colours: dict[str, str], source_fingerprint: str | None
    ) -> Self:
        """Return an unsaved snapshot with a label column that later edits change in place. See `ColumnEntry`."""
        dataset = self.with_column(name, values)
        entries = tuple(
            copy.replace(entry, is_editable=True, colours=colours, source_fingerprint=source_fingerprint)
            if entry.name == self._get_stored_name(name)
            else entry
            for entry in dataset.manifest.columns
        )
        return dataset.with_manifest(columns=entries)

    def _get_stored_name(self, name: str) -> str:
        """Return the manifest's name of a column, which lacks the suffix that `columns` may have added."""
        return self.column_entries[name].name if name in self.column_entries else name


def _make_unique(name: str, suffix: str, used_names: Container[str]) -> str:
    while name in used_names:
        name += suffix
    return name


# Every request creates new snapshots. These caches let them share what is expensive to load or derive.


@lru_cache(maxsize=256)
def _open_stored_column(
    paths: DatasetPaths, name: str, kind: ColumnKind, fingerprint: str, missing_labels: MissingLabels | None
) -> Column:
    load_series = partial(read_column, paths.get_column_file(fingerprint))
    return Column(name, kind, fingerprint, None, load_series, missing_labels)


_subset_stored_column = lru_cache(maxsize=256)(subset_column)
