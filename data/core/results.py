"""Read the stored, immutable result of a model fit or an analysis."""

from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from nichelens.data.core.columns import Column, ColumnKind
from nichelens.data.core.migrations import migrate_result_record
from nichelens.data.core.provides import Provides
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.store.atomic_io import read_json, read_mapped_array, translate_read_errors
from nichelens.data.store.parquet import read_parquet

RECORD_FILE = "result.json"
CELL_TABLE = "cells"  # one row per cell; its columns join the dataset's while the result is current


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    """The record of how a result was computed. Several stored keys differ from the attribute names."""

    task: str = msgspec.field(name="task")
    task_version: int = msgspec.field(default=1, name="task_version")
    dataset_id: str = msgspec.field(name="dataset")
    user: str = msgspec.field(default="", name="user")
    parameters: dict[str, Any] = msgspec.field(default_factory=dict, name="parameters")
    input_fingerprints: list[str] = msgspec.field(default_factory=list, name="reads")
    methods: str = msgspec.field(default="", name="methods")
    package_versions: dict[str, str] = msgspec.field(default_factory=dict, name="versions")
    duration_s: float = msgspec.field(default=0.0, name="seconds")
    device: str = msgspec.field(default="", name="device")  # "cpu", "mps" or "cuda (model)"; empty in earlier versions
    provides: Provides = msgspec.field(default_factory=Provides, name="provides")
    filter_methods: str = msgspec.field(default="", name="filter_methods")  # the start of `methods`, on excluded cells
    # The cell filter of the dataset and of each reference, by dataset id. An unfiltered dataset has no entry.
    filter_fingerprints: dict[str, str] = msgspec.field(default_factory=dict, name="filters")


class ResultMetadata(Provenance, frozen=True, kw_only=True):
    """The provenance of a stored result and the names of its parts. The first table is the main one."""

    finished_at: str = msgspec.field(name="finished")  # ISO 8601, in UTC
    array_keys: list[str] = msgspec.field(name="arrays")
    table_keys: list[str] = msgspec.field(name="tables")
    cell_column_kinds: dict[str, ColumnKind] = msgspec.field(name="cell_columns")


class Result:
    """The stored output of one task on one dataset.

    `table`, `array` and `info` give its parts by their stored keys. Code that knows the task reads them as typed
    attributes instead, through `from_result` of the task's output class.

    Attributes
    ----------
    record
        The content of `result.json`, with keys such as `parameters`, `methods`, `versions`, `tables` and `arrays`.
    metadata
        The same values as typed attributes.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        path = directory / RECORD_FILE
        with translate_read_errors(path):
            self.record: dict[str, Any] = migrate_result_record(read_json(path))
            self.metadata = msgspec.convert(self.record, ResultMetadata)
        self._arrays: dict[str, np.ndarray] = {}

    def __repr__(self) -> str:
        return f"Result of {self.task}: tables {self.metadata.table_keys}, arrays {self.metadata.array_keys}"

    @property
    def key(self) -> str:
        """The hash of the task, its parameters and its inputs."""
        return self.directory.name

    @property
    def fingerprint(self) -> str:
        return self.key

    @property
    def task(self) -> str:
        return self.metadata.task

    @property
    def parameters(self) -> dict[str, Any]:
        return self.metadata.parameters

    @property
    def provides(self) -> Provides:
        return self.metadata.provides

    @property
    def info(self) -> dict[str, Any]:
        """The scalars and short lists of the output, by stored key."""
        return self.record["info"]

    @property
    def notes(self) -> list[str]:
        """Caveats to display with the result."""
        return self.info.get("notes", [])

    @property
    def input_keys(self) -> set[str]:
        """The input fingerprints. A layer's fingerprint is reduced to its fit's key, or to the dataset's id if raw."""
        return {fingerprint.rpartition("-")[2] for fingerprint in self.metadata.input_fingerprints}

    @property
    def filter_fingerprint(self) -> str | None:
        """The fingerprint of the cell filter under which the result was computed, or None if it has all cells."""
        return self.metadata.filter_fingerprints.get(self.metadata.dataset_id)

    @property
    def task_methods(self) -> str:
        """The methods text without the dataset's cell filter, for a longer text that describes the filter itself."""
        return self.metadata.methods.removeprefix(self.metadata.filter_methods).lstrip()

    @property
    def depends_on_cells(self) -> bool:
        """Whether the result has any input or content. One that only records a choice is valid under every filter."""
        metadata = self.metadata
        return bool(
            metadata.input_fingerprints or metadata.table_keys or metadata.array_keys or any(self.info.values())
        )

    def has_item(self, name: str) -> bool:
        """Return whether the result has a table or an array with the stored key `name`."""
        return name in self.metadata.array_keys or name in self.metadata.table_keys

    def array(self, name: str) -> np.ndarray:
        """Return the array with the stored key `name`, read-only and memory-mapped."""
        if name not in self._arrays:
            self._validate_key("array", name, self.metadata.array_keys)
            self._arrays[name] = read_mapped_array(self.directory / f"{name}.npy")
        return self._arrays[name]

    def table(self, name: str | None = None, columns: list[str] | None = None) -> pd.DataFrame:
        """Read a table.

        Parameters
        ----------
        name
            The stored key of the table. The default is the main table.
        columns
            The columns to read. The default is all of them.

        Returns
        -------
        A new DataFrame.
        """
        name = name or next(iter(self.metadata.table_keys), None)
        self._validate_key("table", name, self.metadata.table_keys)
        path = self.directory / f"{name}.parquet"
        return read_parquet(path, columns=columns)

    @cached_property
    def columns(self) -> list[Column]:
        """The columns of the cell table. Each loads its values on first use."""
        return [self._open_column(name, kind) for name, kind in self.metadata.cell_column_kinds.items()]

    def get_column(self, name: str) -> Column:
        """Return the column `name` of the cell table."""
        return next(column for column in self.columns if column.name == name)

    def _open_column(self, name: str, kind: ColumnKind) -> Column:
        fingerprint = compute_digest(self.key, name)
        return Column(name, kind, fingerprint, self.task, lambda: self.table(CELL_TABLE, [name])[name])

    def _validate_key(self, kind: str, key: str | None, stored_keys: list[str]) -> None:
        if not stored_keys:
            raise NichelensError(f"The result of {self.task} has no {kind}s.")
        if key not in stored_keys:
            raise NichelensError(
                f"The result of {self.task} has no {kind} {key!r}. It has {format_choices(stored_keys)}."
            )
