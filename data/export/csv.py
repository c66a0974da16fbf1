"""CSV output that is safe to open in a spreadsheet."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from nichelens.data.runtime.parallel import prefetch_map

FORMULA_START_PATTERN = r"^(?=\s*[=+\-@]|[\t\r])"
FIELDS_PER_BLOCK = 1_000_000
MIN_EXPONENT_VALUE = 1e10  # Arrow writes floats of at least this magnitude with an exponent


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV, with an apostrophe before any text that a spreadsheet would evaluate as a formula."""
    return "".join(iter_csv_blocks(table))


def iter_csv_blocks(table: pd.DataFrame) -> Iterator[str]:
    """Yield the text of `format_csv` in blocks of whole lines.

    Arrow formats and joins the fields, because `DataFrame.to_csv` takes several times as long. Arrow's own CSV writer
    would quote all text.
    """
    names = _format_texts(pd.Series(table.columns))
    yield _join_fields([names.slice(index, 1) for index in range(len(names))])
    block_size = max(FIELDS_PER_BLOCK // max(table.shape[1], 1), 1000)
    blocks = ((table.iloc[start : start + block_size],) for start in range(0, len(table), block_size))
    yield from prefetch_map(_format_rows, blocks)


def _format_rows(table: pd.DataFrame) -> str:
    return _join_fields([_format_column(values) for _, values in table.items()])


def _join_fields(columns: list[pa.Array]) -> str:
    """Return the lines of the formatted `columns`, in which null is an empty field."""
    if not columns:
        return "\n"
    lines = pc.binary_join_element_wise(*columns, ",", null_handling="replace")
    return "".join(f"{line or '""'}\n" for line in lines.to_pylist())  # readers skip an empty line


def _format_column(values: pd.Series) -> pa.Array:
    if pd.api.types.is_integer_dtype(values):
        return pa.array(values).cast(pa.string())
    if not pd.api.types.is_float_dtype(values):
        return _format_texts(values)
    numbers = values.to_numpy(np.float32 if values.dtype.itemsize <= 4 else np.float64, na_value=np.nan)
    # Without a decimal point, a column of whole numbers would be read as integers.
    is_whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < MIN_EXPONENT_VALUE)
    texts = pa.array(numbers, from_pandas=True).cast(pa.string())
    return pc.binary_join_element_wise(texts, pc.if_else(is_whole, ".0", ""), "")


def _format_texts(values: pd.Series) -> pa.Array:
    codes, unique_values = pd.factorize(values.astype("string[python]"))  # a label column has few unique values
    texts = pd.Series(unique_values)
    is_number = pd.to_numeric(texts, errors="coerce").notna()
    texts = texts.where(is_number, texts.str.replace(FORMULA_START_PATTERN, "'", regex=True))
    texts = texts.mask(texts.str.contains('[,"\r\n]'), '"' + texts.str.replace('"', '""') + '"')
    return pa.array(texts, pa.string()).take(pa.array(codes, mask=codes < 0))
