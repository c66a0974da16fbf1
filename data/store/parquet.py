"""Read and write Parquet files at any path.

Arrow encodes a `str` path as UTF-8 whatever the locale, so it gets the bytes of the path instead.
"""

import os
from pathlib import Path

import pandas as pd
import pyarrow as pa

from nichelens.data.store.atomic_io import translate_read_errors


def open_arrow_file(path: Path, mode: str = "rb") -> pa.NativeFile:
    return pa.OSFile(os.fsencode(path), mode)


def read_parquet(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    """Read a table of the library. Raise NichelensError if it is missing or corrupt."""
    with translate_read_errors(path), open_arrow_file(path) as file:
        return pd.read_parquet(file, columns=columns)


def write_parquet(path: Path, table: pd.DataFrame, *, index: bool | None = None) -> None:
    """Write `table` to `path`, not atomically. `index` is that of `DataFrame.to_parquet`."""
    # Floats rarely repeat, and building their dictionaries would take most of the time.
    dictionary_columns = [str(name) for name, dtype in table.dtypes.items() if dtype.kind != "f"]
    with open_arrow_file(path, "wb") as file:
        table.to_parquet(file, index=index, use_dictionary=dictionary_columns)
