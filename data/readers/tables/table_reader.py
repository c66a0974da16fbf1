"""A tolerant parser for CSV, TSV, xlsx and Parquet tables that detects the delimiter and the header row.

Text and xlsx tables are read as strings, so that ids stay exact. `common.type_conversion` converts columns to numbers.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from nichelens.data.readers.common.files import (
    Container,
    detect_container,
    normalize_file_name,
    open_bytes,
    open_parquet,
    open_text,
    translate_parse_errors,
)
from nichelens.data.readers.common.headers import normalize_header
from nichelens.data.readers.common.type_conversion import to_strings
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count

TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".txt", ".tab", ".xlsx", ".xls")
UNNAMED_FIRST_COLUMN = "column 1"  # the name given to a first column with an empty header
N_HEAD_ROWS = 60  # rows from which the delimiter and the header are detected
ROWS_PER_BLOCK = 500  # rows that are held as Python strings before conversion to Arrow
Row = Sequence[str]


def read_table(source: Path | bytes, name: str = "", *, expected: Collection[str] = ()) -> pd.DataFrame:
    """Read a table of any supported file type.

    Parameters
    ----------
    source
        The file's path or content.
    name
        The file name for error messages. It defaults to the name of the path.
    expected
        Column names that the table probably has, which help to find the header row and the worksheet.

    Returns
    -------
    The table, with trimmed strings and with missing values for empty fields. Numeric Parquet columns keep their dtype.
    `attrs` holds the `name` and the `delimiter`.
    """
    name = name or (source.name if isinstance(source, Path) else "The table")
    delimiter = ""
    with translate_parse_errors(name, "a table"):
        if (container := detect_table_container(source, name)) == "parquet":
            table = _read_parquet_table(source)
        elif container == "xlsx":
            table = _build_table(_iter_worksheet_rows(source, expected), name, expected)
        else:
            with open_text(source) as file:
                head = list(islice(file, N_HEAD_ROWS))
                delimiter = detect_delimiter(head)
                table = _build_table(_iter_text_rows(chain(head, file), delimiter, name), name, expected, delimiter)
    if table.empty:
        raise NichelensError(f"{name} has no rows below its header.")
    table.attrs = {"name": name, "delimiter": delimiter}
    return table


def detect_table_container(source: Path | bytes, name: str) -> Container:
    """Return a table's file type from its content, since text is often named `.xls` and workbooks `.csv`."""
    container = detect_container(source)
    if container == "xls" or normalize_file_name(name).endswith((".ods", ".numbers")):
        raise NichelensError(f"{name} is in an unsupported spreadsheet format. Save it as .xlsx or CSV.")
    if container == "hdf5":
        raise NichelensError(f"{name} is an HDF5 file, not a table. Use a CSV, TSV, .xlsx or Parquet file.")
    return container


def detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter that splits the most `lines` into the same number of fields.

    Tabs and semicolons win a tie against commas, which also occur within numbers and names.
    """
    lines = [line for line in lines if not line.startswith("#")] or lines

    def score_delimiter(delimiter: str) -> int:
        try:
            widths = Counter(len(row) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            return 0
        row_counts = [count for width, count in widths.items() if width > 1]
        return sum(row_counts) + max(row_counts, default=0)

    best_delimiter = max("\t;,|", key=score_delimiter)
    is_split = score_delimiter(best_delimiter) > sum(bool(line.strip()) for line in lines) / 2
    if _is_space_delimited([line.strip() for line in lines if line.strip()], has_other_delimiter=is_split):
        return " "
    return best_delimiter if is_split else "\t"


def _is_space_delimited(lines: list[str], *, has_other_delimiter: bool) -> bool:
    """Return whether spaces delimit `lines`. Values can contain spaces, so this needs quotes or 3 or more fields."""
    body = lines[len(lines) // 2 :]
    is_quoted = all(re.match(r'"[^"]*" +[^\s,;|]', line) for line in body)
    if len(lines) < 2 or (has_other_delimiter and not is_quoted):
        return False
    widths = {len(re.findall(r'"[^"]*"|\S+', line)) for line in body}
    return len(widths) == 1 and (is_quoted or (min(widths) > 2 and len(lines) > 2))


def find_header(rows: list[Row], expected: Collection[str] = (), delimiter: str = "") -> tuple[int, list[str]]:
    """Find the header among the first rows of a table, skipping any title or comments above it.

    Parameters
    ----------
    rows
        The first rows of the table.
    expected
        Column names that the header probably has.
    delimiter
        The delimiter of a text file, or "" for a workbook.

    Returns
    -------
    The index of the header in `rows`, and the column names.
    """
    filled_columns = [{index for index, field in enumerate(row) if field.strip()} for row in rows]
    nonempty_rows = [index for index, columns in enumerate(filled_columns) if columns]
    body = [filled_columns[index] for index in nonempty_rows[len(nonempty_rows) // 2 :]]
    body_columns = sorted(column for column, count in Counter(chain(*body)).items() if count > len(body) / 2)
    # The first column is not required, because pandas and R leave the header of the row names empty.
    full_rows = [index for index in nonempty_rows if filled_columns[index] >= set(body_columns[1:])]
    if delimiter == " ":  # spaces split a comment into any number of fields
        full_rows = [index for index in full_rows if not rows[index][0].startswith("#")]
    if (r_header_index := _find_r_header(rows, full_rows, body_columns, delimiter)) is not None:
        return r_header_index, ["", *(field.strip() for field in rows[r_header_index])]

    matching_rows = [
        index
        for index, row in enumerate(rows)
        if (len(filled_columns[index]) > 1 or len(body_columns) < 2) and _has_expected_name(row, expected)
    ]
    # Two full rows are considered, because a row of group names may precede the header.
    matching_full_rows = [index for index in full_rows[:2] if index in matching_rows]
    header_index = (matching_full_rows or matching_rows or full_rows or nonempty_rows)[0]
    return header_index, [" ".join(field.split()) for field in rows[header_index]]


def _find_r_header(rows: list[Row], full_rows: list[int], body_columns: list[int], delimiter: str) -> int | None:
    """Return the index of a header from R's `write.table`, which has no field above the row names, or None."""
    if not (delimiter and body_columns and full_rows):
        return None
    if _has_number(rows[full_rows[-1]]) and not _has_number(rows[full_rows[0]]):
        return None  # the first full row is an ordinary header
    min_width = 2 if delimiter in ("\t", " ") else 3  # a title with one comma also has two fields
    for index in reversed(range(full_rows[0])):
        n_filled = sum(bool(field.strip()) for field in rows[index])
        if min_width <= len(rows[index]) == n_filled == len(body_columns) - 1 == body_columns[-1]:
            return index
    return None


def _has_number(row: Row) -> bool:
    return any(re.fullmatch(r"[-+\d.,eE]*\d|NA", field.strip()) for field in row)


def _has_expected_name(row: Row, expected: Collection[str]) -> bool:
    expected_keys = {normalize_header(name) for name in expected} - {""}
    return bool(expected_keys) and not expected_keys.isdisjoint(map(normalize_header, row))


def has_content(row: Row) -> bool:
    """Return whether any field of `row` is more than whitespace."""
    return any(map(str.strip, row))


def _iter_text_rows(lines: Iterable[str], delimiter: str, name: str) -> Iterator[Row]:
    """Parse `lines` into rows. After the last row, raise `NichelensError` if the file is truncated."""
    last_line, previous_width = "", 0
    row: Row = []

    def track_last_line() -> Iterator[str]:
        nonlocal last_line
        for line in lines:
            last_line = line
            yield line

    for next_row in csv.reader(track_last_line(), delimiter=delimiter, skipinitialspace=True):
        previous_width, row = len(row), next_row
        yield row
    if row and row[-1].endswith("\n"):
        raise NichelensError(f"{name} has a quotation mark that is never closed, before {row[-1][:30]!r}.")
    if 1 < len(row) < previous_width and not last_line.endswith(("\n", "\r")):
        raise NichelensError(f"{name} ends in the middle of a row ({last_line[-40:]!r}). Copy or export it again.")


def _iter_worksheet_rows(source: Path | bytes, expected: Collection[str]) -> Iterator[Row]:
    """Return the rows of the visible worksheet that looks most like a table, skipping sheets of notes."""
    from openpyxl import load_workbook

    def iter_rows(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # some programs write wrong dimensions
        for row in sheet.iter_rows(values_only=True):
            yield ["" if value is None else str(value).removesuffix(" 00:00:00") for value in row]

    def score_sheet(sheet: Any) -> tuple[bool, bool, bool]:
        head = list(filter(has_content, islice(iter_rows(sheet), N_HEAD_ROWS)))
        multi_column_rows = [row for row in head if sum(map(bool, row)) > 1]
        return (
            len(head) > 1,
            len(multi_column_rows) > 1,
            any(_has_expected_name(row, expected) for row in multi_column_rows),
        )

    with open_bytes(source) as file:
        workbook = load_workbook(io.BytesIO(file.read()), read_only=True, data_only=True)
    return iter_rows(max((sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"), key=score_sheet))


def _read_parquet_table(source: Path | bytes) -> pd.DataFrame:
    table = open_parquet(source).read().to_pandas()
    table = table.reset_index(drop=isinstance(table.index, pd.RangeIndex)).rename(columns=str)
    string_columns = [name for name in table if pd.api.types.is_string_dtype(table[name].dtype)]
    return table.assign(**{name: to_strings(table[name]) for name in string_columns})


def _build_table(rows: Iterator[Row], file_name: str, expected: Collection[str], delimiter: str = "") -> pd.DataFrame:
    """Build a data frame of strings from `rows`, without empty rows or empty unnamed columns."""
    head = list(islice(filter(has_content, rows), N_HEAD_ROWS))
    if not head:
        raise NichelensError(f"{file_name} is empty.")
    header_index, header = find_header(head, expected, delimiter)
    chunks_by_column = _split_into_columns(chain(head[header_index + 1 :], rows), len(header), file_name)

    columns: dict[str, pd.Series] = {}
    for index, (name, chunks) in enumerate(zip(header, chunks_by_column, strict=True)):
        text = trim_text(pa.chunked_array(chunks, pa.large_string()).combine_chunks())
        chunks.clear()
        pa.default_memory_pool().release_unused()
        values = pd.Series(pd.arrays.ArrowStringArray(pc.if_else(pc.equal(text, ""), None, text)))
        if name in columns:
            raise NichelensError(f"{file_name} has two columns named {name!r}. Rename one.")
        if name or values.notna().any():
            columns[name or f"column {index + 1}"] = values
    table = pd.DataFrame(columns)
    # Concatenated files repeat the header.
    is_header = pd.DataFrame({name: table[name] == name for name in header if name}).fillna(False).all(axis=1)
    is_data_row = table.notna().any(axis=1) & ~is_header
    return table if is_data_row.all() else table[is_data_row].reset_index(drop=True)


def _split_into_columns(rows: Iterator[Row], n_columns: int, file_name: str) -> list[list[pa.Array]]:
    """Transpose `rows` into a list of Arrow chunks per column. Short rows are padded with empty strings."""

    def pad_row(row: Row) -> Row:
        if has_content(row[n_columns:]):
            raise NichelensError(
                f"{file_name} has a row with {format_count(len(row), 'field')}, but its header has {n_columns}: "
                f"{format_choices(row[: n_columns + 1])}. Name every column, and quote values that contain the "
                "delimiter."
            )
        return [*row[:n_columns], *[""] * (n_columns - len(row))]

    chunks_by_column: list[list[pa.Array]] = [[] for _ in range(n_columns)]
    while block := [row if len(row) == n_columns else pad_row(row) for row in islice(rows, ROWS_PER_BLOCK)]:
        for chunks, fields in zip(chunks_by_column, zip(*block, strict=True), strict=True):
            chunks.append(pa.array(fields, pa.large_string()))
    return chunks_by_column


def trim_text(text: pa.Array) -> pa.Array:
    """Strip whitespace, and replace no-break spaces and NUL with spaces, so that they create no new labels."""
    if not pc.all(pc.ascii_is_printable(text)).as_py():
        text = pc.replace_substring_regex(text, r"[\x00\p{Zs}]", " ")
    return pc.utf8_trim_whitespace(text)
