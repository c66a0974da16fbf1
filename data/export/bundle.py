"""Atomic output of an export for R: several files in a directory or a ZIP archive, with a script that loads them."""

import json
import os
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv as arrow_csv

from nichelens.data.export.parallel_gzip import write_gzip
from nichelens.data.readers.tables.bundle_tables import DESCRIPTION_FILE, SCHEMA_FILE, ColumnType, escape_formulas
from nichelens.data.runtime.parallel import prefetch_map
from nichelens.data.store.atomic_io import rename_directory, stage_file
from nichelens.data.store.filesystem import make_directory, path_exists
from nichelens.data.store.temporary_paths import create_temporary_path, remove_abandoned_paths

ZIP_SUFFIX = ".zip"
METHODS_FILE = "methods.txt"
SCRIPT_FILE = "load.R"
FILE_LIST_KEY = "files"  # the entry of the description that lists the export's files
VALUES_PER_BLOCK = 500_000  # table entries that are converted at a time
MAX_EXACT_INTEGER = 2**53  # R reads numbers as doubles

type FileOpener = Callable[[str], AbstractContextManager[IO[bytes]]]


class BundleWriter:
    """Writes the files of one export, one at a time. File names are relative, and never contain a user's text."""

    def __init__(self, open_file: FileOpener) -> None:
        self._open_file = open_file
        self._file_names: list[str] = []
        self._schema_rows: list[tuple[str, str, ColumnType, str | None, str | None]] = []

    def write_text(self, name: str, text: str) -> None:
        self.write_blocks(name, text.encode, [()])

    def write_blocks(self, name: str, format_block: Callable[..., bytes], argument_tuples: Iterable[tuple]) -> None:
        """Write `format_block(*arguments)` for each tuple. Threads format the blocks, and compress a ".gz" file."""
        self._file_names.append(name)
        with self._open_file(name) as file:
            if name.endswith(".gz"):
                write_gzip(file, format_block, argument_tuples)
            else:
                file.writelines(prefetch_map(format_block, argument_tuples))

    def write_table(
        self, name: str, table: pd.DataFrame, colours: Mapping[str, Mapping[str, str]] | None = None
    ) -> None:
        """Write `table` as CSV, and record its column types, categories and `colours` (by column and category)."""
        types = {str(column): _get_column_type(values) for column, values in table.items()}
        for (column, column_type), (_, values) in zip(types.items(), table.items(), strict=True):
            levels = [str(level) for level in values.cat.categories] if column_type == "category" else []
            level_colours = (colours or {}).get(column, {})
            self._schema_rows += [(name, column, column_type, level, level_colours.get(level)) for level in levels] or [
                (name, column, column_type, None, None)
            ]
        self._write_csv(name, table, types)

    def finish_bundle(self, script_name: str, methods: str, description: Mapping[str, Any]) -> None:
        """Write the schema, the methods text, the description, and the R script `script_name` of this package."""
        schema = pd.DataFrame(self._schema_rows, columns=["file", "column", "type", "level", "colour"])
        self._write_csv(SCHEMA_FILE, schema, dict.fromkeys(schema, "text"))
        scripts = files("nichelens.data.export") / "r"
        self.write_text(
            SCRIPT_FILE, "\n".join((scripts / name).read_text("utf-8") for name in (script_name, "tables.R"))
        )
        self.write_text(METHODS_FILE, methods + "\n")
        file_names = [*self._file_names, DESCRIPTION_FILE]
        self.write_text(DESCRIPTION_FILE, json.dumps({**description, FILE_LIST_KEY: file_names}, indent=1) + "\n")

    def _write_csv(self, name: str, table: pd.DataFrame, types: Mapping[str, ColumnType]) -> None:
        """Write all text in quotes, and missing values as empty fields."""
        header = escape_formulas(pa.array(list(types), pa.string())).to_pylist()
        block_size = max(1000, VALUES_PER_BLOCK // len(header))

        def format_block(start: int) -> bytes:
            block = table.iloc[start : start + block_size]
            arrays = [_to_arrow(values, types[str(column)]) for column, values in block.items()]
            buffer = pa.BufferOutputStream()
            arrow_csv.write_csv(pa.table(arrays, header), buffer, arrow_csv.WriteOptions(include_header=not start))
            return buffer.getvalue().to_pybytes()

        self.write_blocks(name, format_block, zip(range(0, max(1, len(table)), block_size)))


def _get_column_type(values: pd.Series) -> ColumnType:
    if isinstance(values.dtype, pd.CategoricalDtype):
        return "category"
    if pd.api.types.is_bool_dtype(values):
        return "logical"
    if pd.api.types.is_integer_dtype(values):
        is_exact = np.abs(values.to_numpy(np.float64, na_value=0)).max(initial=0) < MAX_EXACT_INTEGER
        return "integer" if is_exact else "text"
    return "number" if pd.api.types.is_float_dtype(values) else "text"


def _to_arrow(values: pd.Series, column_type: ColumnType) -> pa.Array:
    if column_type == "category":
        levels = escape_formulas(pa.array([str(level) for level in values.cat.categories], pa.string()))
        codes = values.cat.codes.to_numpy()
        return levels.take(pa.array(codes, mask=codes < 0))
    if column_type == "text":
        return escape_formulas(pa.array(values.astype("string"), from_pandas=True))
    return pa.array(values, from_pandas=True)


@contextmanager
def stage_bundle(target: Path) -> Iterator[BundleWriter]:
    """Yield a writer whose files replace `target` if the block succeeds. Any name but `*.zip` is a directory."""
    if target.suffix.lower() == ZIP_SUFFIX:
        with stage_file(target) as path, zipfile.ZipFile(path, "w") as archive:
            yield BundleWriter(partial(_open_archive_member, archive))
        return
    # `stage_directory` is not used, because it would remove any `.staging-*` in the user's directory.
    remove_abandoned_paths(target.parent)
    new_directory, old_directory = create_temporary_path(target), create_temporary_path(target)
    try:
        make_directory(new_directory)
        yield BundleWriter(partial(_open_directory_member, new_directory))
        if path_exists(target):
            rename_directory(target, old_directory)
        rename_directory(new_directory, target)
    finally:
        if path_exists(old_directory) and not path_exists(target):
            rename_directory(old_directory, target)
        for directory in new_directory, old_directory:
            shutil.rmtree(directory, ignore_errors=True)


def _open_archive_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    member = zipfile.ZipInfo(name, datetime.now().timetuple()[:6])
    member.compress_type = zipfile.ZIP_STORED if name.endswith(".gz") else zipfile.ZIP_DEFLATED
    member.external_attr = 0o644 << 16
    return archive.open(member, "w", force_zip64=True)  # the size is not known in advance


@contextmanager
def _open_directory_member(directory: Path, name: str) -> Iterator[IO[bytes]]:
    make_directory((directory / name).parent)
    with (directory / name).open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
