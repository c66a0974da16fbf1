"""Reading of selected columns of large Parquet and CSV tables, in batches of bounded size."""

import csv
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from nichelens.data.readers.common.files import (
    detect_container,
    is_gzipped,
    open_arrow_stream,
    open_bytes,
    open_text,
    translate_parse_errors,
)
from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.type_conversion import parse_numeric_column, to_strings
from nichelens.data.readers.tables.table_reader import (
    N_HEAD_ROWS,
    detect_delimiter,
    find_header,
    has_content,
    read_table,
)
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.store.parquet import open_arrow_file

ROWS_PER_BATCH = 1 << 20
CSV_BLOCK_BYTES = 4 << 20  # Arrow reads up to 32 blocks ahead
PARQUET_BUFFER_BYTES = 1 << 20
SAMPLE_BYTES = 1 << 18  # from which the row count of a text file is extrapolated
GZIPPED_PARQUET_BYTES_PER_ROW = 16  # a rough figure, because the exact count is at the end of the file
FIRST_COLUMN = ""
TEXT_TYPE = pa.dictionary(pa.int32(), pa.string())


@dataclass(frozen=True)
class Column:
    """A column to read. `names` are in order of preference, and the last may be `FIRST_COLUMN`.

    A column of the `kind` "text" is read as a dictionary of strings, whatever its type in the file.
    """

    names: tuple[str, ...]
    kind: Literal["number", "text", "binary"] = "number"
    is_required: bool = True


type Columns = Mapping[str, Column]
type Batch = dict[str, pa.Array]


@dataclass(frozen=True)
class _TextLayout:
    header: list[str]
    delimiter: str
    decimal_mark: str
    skipped_line_count: int


def inspect_table(path: Path, columns: Columns) -> int:
    """Check that the table has the required `columns`, and return its estimated row count. No body is read."""
    with translate_parse_errors(path.name, "a table"):
        if detect_container(path) != "parquet":
            _resolve_columns(path, _read_text_layout(path, columns).header, columns)
            return _estimate_line_count(path)
        if is_gzipped(path):
            return path.stat().st_size // GZIPPED_PARQUET_BYTES_PER_ROW
        with open_arrow_file(path) as source, pq.ParquetFile(source) as file:
            _resolve_columns(path, _list_parquet_columns(file.schema_arrow), columns)
            return int(file.metadata.num_rows)


def has_columns(path: Path, columns: Columns) -> bool:
    """Return whether `path` is a readable table with the required `columns`."""
    try:
        inspect_table(path, columns)
    except NichelensError:
        return False
    return True


def iter_table_batches(path: Path, columns: Columns, rows_per_batch: int = ROWS_PER_BATCH) -> Iterator[Batch]:
    """Yield the `columns` by key. Optional columns that the table lacks are left out."""
    with translate_parse_errors(path.name, "a table"):
        is_parquet = detect_container(path) == "parquet"
        for batch in _iter_parquet(path, columns, rows_per_batch) if is_parquet else _iter_text(path, columns):
            yield {key: _convert_column(values, columns[key]) for key, values in batch.items()}


def read_table_columns(path: Path, columns: Columns) -> Batch:
    """Read all rows of the `columns`. Text columns are returned as plain strings."""
    batches = list(iter_table_batches(path, columns))
    if not batches:
        raise NichelensError(f"{path.name} has no rows below its header.")
    return {key: pa.concat_arrays([decode_text(batch[key]) for batch in batches]) for key in batches[0]}


def read_irregular_table(path: Path, columns: Columns) -> Batch:
    """Read the `columns` like `read_table_columns`, but with the tolerant parser of `tables.table_reader`."""
    table = read_table(path, expected=[name for column in columns.values() for name in column.names])
    return {
        key: pa.array(
            parse_numeric_column(table, name)
            if columns[key].kind == "number"
            else to_strings(table[name]).to_numpy(object, na_value=None)
        )
        for key, name in _resolve_columns(path, list(table.columns), columns).items()
    }


def filter_batch(batch: Batch, mask: np.ndarray) -> Batch:
    """Return the rows of `batch` where the boolean `mask` is set."""
    if mask.all():
        return batch
    selection = pa.array(mask)
    return {key: values.filter(selection) for key, values in batch.items()}


def to_numbers(values: pa.Array) -> np.ndarray:
    """Convert a numeric column to NumPy, with NaN for nulls."""
    return values.to_numpy(zero_copy_only=False)


def to_points(batch: Batch, x_key: str = "x", y_key: str = "y") -> np.ndarray:
    """Return two numeric columns as an n x 2 float64 array."""
    return np.stack([to_numbers(batch[x_key]), to_numbers(batch[y_key])], axis=1, dtype=np.float64)


def decode_text(values: pa.Array) -> pa.Array:
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def encode_text(values: pa.Array) -> pa.DictionaryArray:
    """Convert integer, binary or text values to a dictionary of strings. Each distinct value is converted once."""
    encoded = values if pa.types.is_dictionary(values.type) else values.dictionary_encode()
    dictionary = encoded.dictionary
    if pa.types.is_floating(dictionary.type):  # R and pandas store integers with missing values as floats
        dictionary = pc.if_else(pc.is_nan(dictionary), -1, dictionary).cast(pa.int64())
    return pa.DictionaryArray.from_arrays(encoded.indices.cast(pa.int32()), dictionary.cast(pa.string()), safe=False)


def _convert_column(values: pa.Array, column: Column) -> pa.Array:
    if column.kind == "text":
        return encode_text(values)
    return values.cast(pa.float64()) if column.kind == "number" and not pa.types.is_floating(values.type) else values


def _resolve_columns(path: Path, header: Sequence[str], columns: Columns) -> dict[str, str]:
    """Return the name in `header` of each of the `columns` that it has."""
    names = {}
    for key, column in columns.items():
        name = find_column(header, *filter(None, column.names))
        if name is None and FIRST_COLUMN in column.names:
            name = header[0]
        if name is not None:
            names[key] = name
        elif column.is_required:
            raise NichelensError(
                f"{path.name} has no column {column.names[0]!r}. Its columns are {format_choices(header)}."
            )
    return names


def _list_parquet_columns(schema: pa.Schema) -> list[str]:
    """Return the column names with a pandas index first, as in `read_table`."""
    index_names = (schema.pandas_metadata or {}).get("index_columns", [])
    return sorted(schema.names, key=lambda name: name not in index_names)


def _iter_parquet(path: Path, columns: Columns, rows_per_batch: int) -> Iterator[Batch]:
    with ExitStack() as stack:
        if is_gzipped(path):  # Parquet needs random access
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stack.enter_context(open_bytes(path)), file)
        source = file if is_gzipped(path) else stack.enter_context(open_arrow_file(path))
        names = _resolve_columns(path, _list_parquet_columns(pq.read_schema(source)), columns)
        text_names = [name for key, name in names.items() if columns[key].kind == "text"]
        reader = stack.enter_context(
            pq.ParquetFile(source, read_dictionary=text_names, pre_buffer=False, buffer_size=PARQUET_BUFFER_BYTES)
        )
        for batch in reader.iter_batches(rows_per_batch, columns=list(dict.fromkeys(names.values()))):
            yield {key: batch[name] for key, name in names.items()}


def _iter_text(path: Path, columns: Columns) -> Iterator[Batch]:
    layout = _read_text_layout(path, columns)
    # Columns are addressed by index, because names may be empty or repeated.
    indices = {
        key: str(layout.header.index(name)) for key, name in _resolve_columns(path, layout.header, columns).items()
    }
    types = {index: TEXT_TYPE if columns[key].kind == "text" else pa.float64() for key, index in indices.items()}
    with open_arrow_stream(path) as stream:
        reader = arrow_csv.open_csv(
            stream,
            arrow_csv.ReadOptions(
                block_size=CSV_BLOCK_BYTES,
                skip_rows=layout.skipped_line_count,
                column_names=[str(index) for index in range(len(layout.header))],
            ),
            arrow_csv.ParseOptions(delimiter=layout.delimiter),
            arrow_csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                decimal_point=layout.decimal_mark,
                null_values=["", "NA", "NaN", "nan"],
                strings_can_be_null=True,
            ),
        )
        for batch in reader:
            yield {key: _trim_text(batch[index]) for key, index in indices.items()}


def _trim_text(values: pa.Array) -> pa.Array:
    if not pa.types.is_dictionary(values.type):
        return values
    return pa.DictionaryArray.from_arrays(values.indices, pc.utf8_trim_whitespace(values.dictionary), safe=False)


def _read_text_layout(path: Path, columns: Columns) -> _TextLayout:
    with open_text(path) as file:
        lines = list(islice(iter(lambda: file.readline(SAMPLE_BYTES), ""), N_HEAD_ROWS))
    delimiter = detect_delimiter(lines)
    all_rows = enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    rows = {line_index: row for line_index, row in all_rows if has_content(row)}
    if not rows:
        raise NichelensError(f"{path.name} is empty.")
    expected_names = [name for column in columns.values() for name in column.names]
    header_index, header = find_header(list(rows.values()), expected_names, delimiter)
    line_count = list(rows)[header_index] + 1
    has_decimal_comma = delimiter != "," and re.search(r"\d,\d", "".join(lines[line_count:]))
    return _TextLayout(header, delimiter, "," if has_decimal_comma else ".", line_count)


def _estimate_line_count(path: Path) -> int:
    with path.open("rb") as file:
        sample = file.read(SAMPLE_BYTES)
    text = zlib.decompressobj(wbits=31).decompress(sample, 1000 * SAMPLE_BYTES) if is_gzipped(path) else sample
    return text.count(b"\n") * path.stat().st_size // len(sample)
