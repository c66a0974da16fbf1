"""The file names and typed CSV tables of an export for R. `export.bundle` writes them, and tables.R reads them too.

CSV has no types, so `SCHEMA_FILE` lists the type of every column of every table, and the categories in their order.
"""

from pathlib import Path
from typing import Literal

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from nichelens.data.readers.common.files import open_arrow_stream, translate_parse_errors
from nichelens.data.readers.common.genes import make_names_unique
from nichelens.data.readers.common.type_conversion import STRING_DTYPE
from nichelens.data.runtime.errors import NichelensError

DESCRIPTION_FILE = "nichelens.json"
SCHEMA_FILE = "columns.csv"
METADATA_FILE = "metadata.csv.gz"
COORDINATES_FILE = "coordinates.csv.gz"
EMBEDDINGS_FILE = "embeddings.csv.gz"
GENE_FILE = "gene_info.csv"
PANEL_FILE = "gene_panels.csv"
CELL_PANEL_FILE = "cell_panels.csv.gz"

ColumnType = Literal["text", "category", "integer", "number", "logical"]
ARROW_TYPES = {"integer": pa.int64(), "number": pa.float64(), "logical": pa.bool_()}
# Text that a spreadsheet would evaluate gets an apostrophe. So does text that looks escaped, so this is reversible.
FORMULA_PATTERN = r"'*(?:[ \t\r\n]*[=+@-]|[\t\r])"
# barcodes.tsv has no quoting, and its readers take these characters as delimiters, quotes or comments.
UNSAFE_BARCODE_PATTERN = r"""[\x00-\x1f,"'#]"""


def to_barcodes(cell_ids: pd.Index) -> pd.Series:
    """Return the lines of barcodes.tsv. The tables have the exact ids, in the same order."""
    return sanitize_names(pd.Series(cell_ids), UNSAFE_BARCODE_PATTERN)


def sanitize_names(names: pd.Series, pattern: str) -> pd.Series:
    """Replace the characters in `pattern` with "_", and make the names unique again."""
    safe_names = names.astype(STRING_DTYPE).str.replace(pattern, "_", regex=True).replace("", "_")
    return make_names_unique(safe_names, separator="-")


def escape_formulas(text: pa.Array) -> pa.Array:
    is_number = pc.match_substring_regex(text, r"^-\d+(\.\d+)?$")
    return pc.if_else(is_number, text, pc.replace_substring_regex(text, f"^({FORMULA_PATTERN})", r"'\1"))


def read_schema(path: Path) -> pd.DataFrame:
    """Read `SCHEMA_FILE`, which has one row per column, or one per category of a categorical column."""
    return _read_csv(path, dict.fromkeys(("file", "column", "type", "level", "colour"), "text"))


def read_typed_table(path: Path, file_name: str, schema: pd.DataFrame) -> pd.DataFrame:
    """Read the table that `schema` describes under `file_name`. Columns that were added since then are text."""
    rows = schema[schema["file"] == file_name]
    table = _read_csv(path, dict(zip(rows["column"], rows["type"], strict=True)))
    for name, levels in rows[rows["type"] == "category"].groupby("column")["level"]:
        if name in table:
            categories = dict.fromkeys([*levels.dropna(), *table[name].dropna().unique()])
            table[name] = pd.Categorical(table[name], list(categories))
    return table


def _read_csv(path: Path, types: dict[str, str]) -> pd.DataFrame:
    names = escape_formulas(pa.array(list(types), pa.string())).to_pylist()
    column_types = {name: ARROW_TYPES.get(kind, pa.string()) for name, kind in zip(names, types.values(), strict=True)}
    with translate_parse_errors(path.name, "a table of a Nichelens export"):
        table = arrow_csv.read_csv(
            open_arrow_stream(path),
            parse_options=arrow_csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
            convert_options=arrow_csv.ConvertOptions(
                column_types=column_types, null_values=[""], strings_can_be_null=True
            ),
        )
    column_names = _unescape_formulas(pa.array(table.column_names, pa.string())).to_pylist()
    if column_names[:1] != list(types)[:1]:
        raise NichelensError(f"{path.name} no longer has the columns that {SCHEMA_FILE} lists. Export it again.")
    columns = [_unescape_formulas(column) if pa.types.is_string(column.type) else column for column in table.columns]
    dtypes = {pa.string(): STRING_DTYPE, pa.bool_(): pd.BooleanDtype()}
    return pa.table(columns, column_names).to_pandas(types_mapper=dtypes.get)


def _unescape_formulas(text: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return pc.replace_substring_regex(text, f"^'({FORMULA_PATTERN})", r"\1")
