"""The typed output of a task: one dataclass describes both what is written and what is read back."""

import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, Self, get_type_hints

import msgspec
import numpy as np
import pandas as pd

from nichelens.data.core.columns import infer_column_kind
from nichelens.data.core.results import CELL_TABLE, RECORD_FILE, Provenance, Result, ResultMetadata
from nichelens.data.store.atomic_io import stage_directory, to_json_value, write_json
from nichelens.data.store.parquet import write_parquet

FieldKind = Literal["table", "array", "array_group", "info"]
FileWriter = Callable[[Path], None]
KEY_PATTERN = re.compile(r"\w[\w.-]*", re.ASCII)  # keys of tables and arrays become file names


@dataclass(frozen=True)
class DeferredArray:
    """The value of an `array_field` that is too large to hold in memory: `write` writes its `.npy` file to a path."""

    write: Callable[[Path], object]


def table_field(key: str, *, default: Any = MISSING, is_main: bool = False) -> Any:
    """Declare a DataFrame that is stored as `<key>.parquet`. A named index becomes a column, and None is not stored.

    The main table, which `nichelens analyze` writes, is the one with `is_main`. The default is the first table.
    """
    return field(default=default, metadata={"kind": "table", "key": key, "is_main": is_main})


def array_field(key: str, *, default: Any = MISSING) -> Any:
    """Declare a NumPy array that is stored as `<key>.npy` and read back memory-mapped. None is not stored."""
    return field(default=default, metadata={"kind": "array", "key": key})


def array_group_field(prefix: str) -> Any:
    """Declare a mapping of arrays, such as network weights. Each is stored under `prefix` followed by its name."""
    return field(metadata={"kind": "array_group", "key": prefix})


def info_field(key: str, *, default: Any = MISSING, default_factory: Any = MISSING) -> Any:
    """Declare a JSON value, such as a number, a list of names or a `msgspec.Struct`, that is stored in `info[key]`."""
    return field(default=default, default_factory=default_factory, metadata={"kind": "info", "key": key})


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Output:
    """The base class of what `Task.run` returns.

    A subclass is a frozen, keyword-only dataclass whose fields are declared with `table_field`, `array_field`,
    `array_group_field` and `info_field`. A field that a stored result lacks reads as its default.

    Attributes
    ----------
    notes
        Caveats to display with the result.
    files
        The function that writes each additional file, by file name. The files are read from `Result.directory`.
    computed_on
        The device that computed the output. It is stored in the provenance.
    """

    notes: list[str] = info_field("notes", default_factory=list)  # noqa: RUF009  (it returns a Field)
    files: Mapping[str, FileWriter] = field(default_factory=dict)
    computed_on: str = "cpu"

    @classmethod
    def from_result(cls, result: Result) -> Self:
        """Return the stored output of `result`. A field is read from disk each time that it is accessed."""
        output_class: type = cls
        output: Self = object.__new__(_build_reader_class(output_class))
        object.__setattr__(output, "_result", result)
        return output


@dataclass(frozen=True)
class OutputParts:
    """The parts of an output, by stored key."""

    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    files: Mapping[str, FileWriter] = field(default_factory=dict)


def write_result(directory: Path, output: Output, provenance: Provenance) -> None:
    """Write `output` and its provenance to the new `directory`, completely or not at all."""
    parts = split_output(output)
    for key in *parts.tables, *parts.arrays, *parts.files:
        if not KEY_PATTERN.fullmatch(key):
            raise ValueError(f"The output key {key!r} of task {provenance.task!r} is not a valid file name.")
    with stage_directory(directory) as staging_directory:
        for key, array in parts.arrays.items():
            if isinstance(array, DeferredArray):
                array.write(staging_directory / f"{key}.npy")
            else:
                np.save(staging_directory / f"{key}.npy", array, allow_pickle=False)
        for key, table in parts.tables.items():
            write_parquet(staging_directory / f"{key}.parquet", table, index=False)
        for file_name, write_file in parts.files.items():
            write_file(staging_directory / file_name)
        cell_table = parts.tables.get(CELL_TABLE, pd.DataFrame())
        metadata = ResultMetadata(
            **msgspec.structs.asdict(provenance),
            finished_at=datetime.now(UTC).isoformat(timespec="seconds"),
            array_keys=list(parts.arrays),
            table_keys=list(parts.tables),
            cell_column_kinds={name: infer_column_kind(values) for name, values in cell_table.items()},
        )
        write_json(staging_directory / RECORD_FILE, msgspec.to_builtins(metadata) | {"info": parts.info})


def _list_stored_fields(output_class: type) -> list[Field]:
    """Return the fields that have a stored key, with the main table first."""
    all_fields = [
        output_field for output_field in fields(output_class) if output_field.name not in ("files", "computed_on")
    ]
    if undeclared_names := [output_field.name for output_field in all_fields if "kind" not in output_field.metadata]:
        raise TypeError(
            f"{output_class.__name__}.{undeclared_names[0]} must be declared with table_field, "
            "array_field or info_field."
        )
    return sorted(all_fields, key=lambda output_field: not output_field.metadata.get("is_main"))


def split_output(output: Output) -> OutputParts:
    """Return the tables, arrays and JSON values of `output` by stored key. Optional ones that are None are omitted."""
    parts = OutputParts(files=output.files)
    for output_field in _list_stored_fields(type(output)):
        key, value = output_field.metadata["key"], getattr(output, output_field.name)
        match output_field.metadata["kind"]:
            case "info":
                parts.info[key] = to_json_value(value)
            case "array_group":
                parts.arrays.update({key + name: array for name, array in value.items()})
            case "array" if value is not None:
                parts.arrays[key] = value
            case "table" if value is not None:
                index_names = [name for name in value.index.names if name is not None and name not in value.columns]
                parts.tables[key] = value.reset_index(index_names) if index_names else value
    return parts


@cache
def _build_reader_class(output_class: type) -> type:
    """Return a subclass of `output_class` in which each stored field is a property that reads from the result."""
    annotations = get_type_hints(output_class)
    properties = {
        output_field.name: property(partial(_read_field, output_field, annotations[output_field.name]))
        for output_field in _list_stored_fields(output_class)
    }
    description = f"{output_class.__name__}({', '.join(properties)})"  # the dataclass's repr would read every field
    return type(output_class.__name__, (output_class,), {**properties, "files": {}, "__repr__": lambda _: description})


def _read_field(output_field: Field, annotation: Any, output: Any) -> Any:
    result: Result = output._result
    kind: FieldKind = output_field.metadata["kind"]
    key, array_keys = output_field.metadata["key"], result.metadata.array_keys
    if kind == "array_group":
        return {name.removeprefix(key): result.array(name) for name in array_keys if name.startswith(key)}
    if kind == "array" and key in array_keys:
        return result.array(key)
    if kind == "table" and key in result.metadata.table_keys:
        return result.table(key)
    if kind == "info" and key in result.info:
        return msgspec.convert(result.info[key], annotation)
    if output_field.default_factory is not MISSING:
        return output_field.default_factory()
    if output_field.default is MISSING:
        raise KeyError(
            f"The result of {result.task!r} has no {kind} {key!r} for {type(output).__name__}.{output_field.name}."
        )
    return output_field.default
