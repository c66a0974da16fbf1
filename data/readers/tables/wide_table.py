"""A streaming parser that reads dense count tables in blocks of rows into a sparse matrix."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv as arrow_csv
from scipy import sparse

from nichelens.data.readers.common.files import (
    Container,
    open_arrow_stream,
    open_bytes,
    open_parquet,
    open_text,
    translate_parse_errors,
)
from nichelens.data.readers.common.genes import make_names_unique
from nichelens.data.readers.common.limits import check_size_limits
from nichelens.data.readers.common.matrices import VALUES_PER_BLOCK, stack_blocks
from nichelens.data.readers.common.type_conversion import STRING_DTYPE, infer_numeric_columns
from nichelens.data.readers.tables.table_reader import (
    N_HEAD_ROWS,
    Row,
    detect_delimiter,
    detect_table_container,
    find_header,
    has_content,
    read_table,
    trim_text,
)
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count

BLOCK_BYTES = 4_000_000  # size of the blocks that Arrow parses
MIN_LINES_PER_BLOCK = 64  # each block has an overhead per column, so very wide tables need larger blocks
# Column roles are inferred from a sample of about this many values, in at most this many rows.
N_SAMPLED_VALUES = 200_000
MAX_HEAD_ROWS = 2000
PANDAS_INDEX = "__index_level_0__"  # the Parquet column in which pandas stores an unnamed index
# Takes the header and the first rows, and returns the indices of the columns to read as text.
TextColumnSelector = Callable[[list[str], list[Row]], list[int]]


@dataclass(frozen=True, eq=False)
class WideTable:
    """A parsed count table.

    Attributes
    ----------
    values
        The numeric columns, of shape (n_rows, n_value_columns).
    value_column_names
        The name of each column of `values`.
    text_columns
        The other columns, as strings.
    n_empty_rows
        Number of rows that were dropped because they had an id but no values.
    """

    values: sparse.csr_array
    value_column_names: list[str]
    text_columns: pd.DataFrame
    n_empty_rows: int


@dataclass(frozen=True, eq=False)
class TableHead:
    """The header and first rows of a table.

    Attributes
    ----------
    file_name
        The file name, for error messages.
    header
        The column names.
    rows
        The first rows below the header, as strings.
    delimiter
        The delimiter of a text file, or "" for a binary file.
    open_batches
        A function that streams the whole table. It takes the indices of the text columns and the index in `rows` at
        which to start, where -1 is the header.
    """

    file_name: str
    header: list[str]
    rows: list[Row]
    delimiter: str
    open_batches: Callable[[list[int], int], Iterator[pa.RecordBatch]]


def read_wide_table(path: Path, select_text_columns: TextColumnSelector) -> WideTable:
    """Read a count table. The columns that `select_text_columns` returns are text, and all others are values."""
    head = read_table_head(path)
    return read_table_body(head, select_text_columns(head.header, head.rows[:N_HEAD_ROWS]))


def read_table_head(path: Path) -> TableHead:
    """Read the header and the first rows of a text, xlsx or Parquet table."""
    with translate_parse_errors(path.name, "a table of counts"):
        container = detect_table_container(path, path.name)
        return _read_text_head(path) if container == "text" else _read_binary_head(path, container)


def read_table_body(head: TableHead, text_indices: list[int], first_row: int = 0) -> WideTable:
    """Read all rows of a count table.

    Parameters
    ----------
    head
        The result of `read_table_head`.
    text_indices
        Indices of the columns to read as text. All other named columns are read as float32.
    first_row
        Index in `head.rows` of the first row to read, or -1 to read the header as a row of data.
    """
    file_name, header = head.file_name, head.header
    with translate_parse_errors(file_name, "a table of counts"), _translate_arrow_errors(file_name):
        batches, text_index_set = head.open_batches(text_indices, first_row), set(text_indices)
        value_indices = [index for index, name in enumerate(header) if name and index not in text_index_set]
        if not value_indices:
            raise NichelensError(f"{file_name} has no columns of counts.")
        values, text_table, n_empty_rows = _read_batches(batches, value_indices, text_indices, file_name)

    text_names = pd.Series([header[index] or f"column {index + 1}" for index in text_indices], dtype=object)
    strings_by_name = {
        name: pd.Series(trim_text(column), dtype=STRING_DTYPE)
        for name, column in zip(make_names_unique(text_names), text_table.columns, strict=True)
    }
    text_columns = pd.DataFrame(strings_by_name, index=range(values.shape[0])).replace("", None)
    text_columns.attrs = {"name": file_name, "delimiter": head.delimiter}
    return WideTable(values, [header[index] for index in value_indices], text_columns, n_empty_rows)


def _read_batches(
    batches: Iterator[pa.RecordBatch], value_indices: list[int], text_indices: list[int], file_name: str
) -> tuple[sparse.csr_array, pa.Table, int]:
    """Return the value columns, the text columns, and the number of dropped rows that had text but no values."""
    text_batches: list[pa.RecordBatch] = []
    n_columns = len(value_indices)
    n_empty_rows = n_rows = n_values = 0

    def iter_value_blocks() -> Iterator[np.ndarray]:
        nonlocal n_empty_rows, n_rows, n_values
        for batch in filter(len, batches):
            block = np.asarray(batch.select(value_indices).to_tensor(null_to_nan=True))
            text_batch = batch.select(text_indices)
            if np.isnan(block[:, 0]).any():
                is_empty = np.isnan(block).all(axis=1)
                has_text = text_batch.to_pandas().fillna("").ne("").any(axis=1).to_numpy()
                n_empty_rows += int((is_empty & has_text).sum())
                block, text_batch = block[~is_empty], text_batch.filter(~is_empty)
            n_rows += len(block)
            n_values += int(np.count_nonzero(block != 0))
            # The orientation is unknown here, so the longer axis is checked against the limit for cells.
            check_size_limits(file_name, max(n_rows, n_columns), min(n_rows, n_columns), n_values)
            text_batches.append(text_batch)
            yield block

    values = stack_blocks(iter_value_blocks(), n_columns)
    if not values.shape[0]:
        raise NichelensError(f"{file_name} has no rows below its header.")
    return values, pa.Table.from_batches(text_batches), n_empty_rows


@contextmanager
def _translate_arrow_errors(file_name: str) -> Iterator[None]:
    """Convert Arrow's errors for ragged rows and non-numeric values to `NichelensError`."""
    try:
        yield
    except pa.ArrowInvalid as error:
        if ragged_match := re.search(r"Expected (\d+) columns, got (\d+): (.{,30})", str(error)):
            n_expected, n_actual, row_start = ragged_match.groups()
            raise NichelensError(
                f"{file_name} has a row with {format_count(int(n_actual), 'field')}, but its header has {n_expected}. "
                f"The row starts with {row_start!r}. If it is the last row, the file is truncated: copy or export it "
                "again."
            ) from error
        if not (value_match := re.search(r"(?:invalid value|parse string:) ('.{,40}')", str(error))):
            raise
        row_match = re.search(r"Row #(\d+)", str(error))
        location = f" in row {row_match[1]}" if row_match else ""
        raise NichelensError(
            f"{file_name} has the non-numeric value {value_match[1]}{location}. "
            "Write counts as plain digits, with no thousands separator."
        ) from error


def find_text_columns(rows: list[Row]) -> list[int]:
    """Return the indices of the columns that have text and no numbers in `rows`."""

    def is_text(fields: tuple[str, ...]) -> bool:
        non_missing_fields = [field for field in map(str.strip, fields) if field not in ("", "NA", "NaN", "nan")]
        return bool(non_missing_fields) and not any(map(_is_number, non_missing_fields))

    width = max(map(len, rows), default=0)
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    return [index for index, fields in enumerate(columns) if is_text(fields)]


def _is_number(text: str) -> bool:
    try:
        float(text.replace(",", "."))
    except ValueError:
        return False
    return True


def _count_head_rows(column_count: int) -> int:
    return min(MAX_HEAD_ROWS, max(N_HEAD_ROWS, N_SAMPLED_VALUES // max(1, column_count)))


def _read_text_head(path: Path) -> TableHead:
    with open_text(path) as file:
        lines = list(islice(file, N_HEAD_ROWS))
        delimiter = detect_delimiter(lines)
        lines += islice(file, _count_head_rows(max((line.count(delimiter) for line in lines), default=0)) - N_HEAD_ROWS)
    is_padded = delimiter == " " and any(re.search(r"^ |  | $", line.rstrip("\r\n")) for line in lines[1:])
    stripped_lines = [line.strip() for line in lines] if is_padded else lines
    rows: list[Row] = list(csv.reader(stripped_lines, delimiter=delimiter, skipinitialspace=True))
    if not any(map(has_content, rows[:N_HEAD_ROWS])):
        raise NichelensError(f"{path.name} is empty.")
    header_index, header = find_header(rows[:N_HEAD_ROWS], delimiter=delimiter)
    row_indices = [index for index in range(header_index + 1, len(rows)) if has_content(rows[index])]
    if not row_indices:
        raise NichelensError(f"{path.name} has no rows below its header.")
    body = [rows[index] for index in row_indices]
    if not has_content(body[0][len(header) :]):  # rows may have a trailing delimiter that the header lacks
        header += [""] * (len(body[0]) - len(header))

    def open_batches(text_indices: list[int], first_row: int) -> Iterator[pa.RecordBatch]:
        column_keys = [str(index) for index in range(len(header))]  # the header may have duplicates
        value_indices = set(range(len(header))) - set(text_indices)
        has_decimal_commas = delimiter != "," and any(
            "," in row[index] for row in body if "," in "".join(row) for index in value_indices if index < len(row)
        )
        return arrow_csv.open_csv(
            io.BufferedReader(_UnpaddedText(path)) if is_padded else open_arrow_stream(path),
            arrow_csv.ReadOptions(
                skip_rows=[header_index - 1, header_index, *row_indices][first_row + 1] + 1,
                column_names=column_keys,
                block_size=max(BLOCK_BYTES, MIN_LINES_PER_BLOCK * max(map(len, lines))),
            ),
            arrow_csv.ParseOptions(
                delimiter=delimiter,
                invalid_row_handler=lambda row: "error" if row.text.strip(f"{delimiter} \t") else "skip",
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(column_keys, pa.float32())
                | {column_keys[index]: pa.string() for index in text_indices},
                decimal_point="," if has_decimal_commas else ".",
            ),
        )

    return TableHead(path.name, header, body, delimiter, open_batches)


class _UnpaddedText(io.RawIOBase):
    """A stream over a space-aligned table that collapses each run of spaces into one delimiter."""

    def __init__(self, path: Path) -> None:
        self._file, self._pending = open_bytes(path), b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._pending:
            self._pending = b"".join(b" ".join(line.split()) + b"\n" for line in self._file.readlines(len(buffer)))
        chunk, self._pending = self._pending[: len(buffer)], self._pending[len(buffer) :]
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def close(self) -> None:
        self._file.close()
        super().close()


def _read_binary_head(path: Path, container: Container) -> TableHead:
    """Read the head of an xlsx or Parquet table."""
    if container == "xlsx":
        table = pa.Table.from_pandas(infer_numeric_columns(read_table(path)), preserve_index=False)
        names, batches = table.column_names, iter(table.to_batches())
    else:
        parquet_file = open_parquet(path)
        names = parquet_file.schema_arrow.names
        batches = parquet_file.iter_batches(max(MIN_LINES_PER_BLOCK, VALUES_PER_BLOCK // len(names)))
    if (first_batch := next(batches, None)) is None:
        raise NichelensError(f"{path.name} has no rows below its header.")
    # pandas stores the index as the last column, so it is moved to the front.
    column_order = sorted(range(len(names)), key=lambda index: names[index] != PANDAS_INDEX)
    header = ["" if names[index] == PANDAS_INDEX else names[index] for index in column_order]
    sample = first_batch.slice(0, _count_head_rows(len(header))).select(column_order).to_pandas(ignore_metadata=True)
    rows = sample.astype(object).fillna("").to_numpy().astype(str).tolist()

    def open_batches(text_indices: list[int], first_row: int) -> Iterator[pa.RecordBatch]:
        types = dict.fromkeys(range(len(header)), pa.float32()) | dict.fromkeys(text_indices, pa.string())
        schema = pa.schema((names[stored_index], types[index]) for index, stored_index in enumerate(column_order))
        remaining_batches = chain([first_batch.slice(max(0, first_row))], batches)
        return (batch.select(column_order).cast(schema, safe=False) for batch in remaining_batches)

    return TableHead(path.name, header, rows, "", open_batches)
