"""Search and sort the rows of a table, and classify its columns. The grid, the CSV and the handout all use this."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

MAX_QUERY_LENGTH = 100  # characters; each search term costs one pass over the distinct values
P_VALUE_COLUMN_PATTERN = re.compile(r"[pq]_value")


def is_p_value_column(name: str) -> bool:
    return bool(P_VALUE_COLUMN_PATTERN.search(name))


def is_fraction_column(values: pd.Series) -> bool:
    """Return whether a numeric column is displayed in percent."""
    return "share" in str(values.name) and not ((values < 0) | (values > 1)).any()


def parse_sort_keys(texts: Sequence[str], columns: Collection[str]) -> dict[str, str]:
    """Return column -> "asc" or "desc" from texts such as "score:desc". Names outside `columns` are ignored."""
    pairs = (text.rpartition(":")[::2] for text in texts)
    return {column: direction for column, direction in pairs if column in columns and direction in ("asc", "desc")}


def search_rows(rows: pd.DataFrame, columns: Collection[str], query: str) -> pd.DataFrame:
    """Return the rows in which each term of `query` occurs in one of the text or integer `columns`, ignoring case."""
    terms = list(dict.fromkeys(query.casefold().split()))
    if not terms:
        return rows
    is_match = np.zeros((len(terms), len(rows)), bool)
    for column in columns:
        if pd.api.types.is_float_dtype(rows[column]) or pd.api.types.is_bool_dtype(rows[column]):
            continue
        codes, distinct_values = pd.factorize(rows[column])
        texts = [str(value).casefold() for value in distinct_values.tolist()]
        for index, term in enumerate(terms):
            # The last entry serves the code -1 of missing values.
            is_match[index] |= np.array([*(term in text for text in texts), False])[codes]
    return rows[is_match.all(axis=0)]


def sort_rows(rows: pd.DataFrame, sort_keys: Mapping[str, str]) -> pd.DataFrame:
    """Sort stably, ignoring the case of text. Missing values come last in either direction."""
    if not sort_keys:
        return rows
    ascending = [direction == "asc" for direction in sort_keys.values()]
    return rows.sort_values(list(sort_keys), ascending=ascending, kind="stable", key=_get_sort_values)


def _get_sort_values(values: pd.Series) -> pd.Series:
    return values if pd.api.types.is_numeric_dtype(values) else values.astype("string").str.lower()
