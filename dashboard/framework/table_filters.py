"""The column filters of a table, as the URL stores them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.row_filters import RowFilter, parse_row_filters
from nichelens.data.runtime.errors import NichelensError

MAX_FILTERS = 40  # of one table; each costs a pass over its rows
MAX_DESCRIBED_VALUES = 4
OPERATOR_LABELS = {"<=": "≤", ">=": "≥", "!=": "≠"}


@dataclass(frozen=True)
class TableFilters:
    """The filters in a URL, evaluated on one table.

    Attributes
    ----------
    applied
        The filters that suit the table.
    errors
        The reason why a filter is not applied, by its text. A link may name a column that this result lacks.
    mask
        The rows that match all applied filters.
    """

    applied: list[RowFilter]
    errors: dict[str, str]
    mask: np.ndarray

    @classmethod
    def from_texts(cls, texts: Sequence[str], rows: pd.DataFrame) -> TableFilters:
        applied, errors, mask = list[RowFilter](), {}, np.ones(len(rows), bool)
        for text in list(dict.fromkeys(texts))[: MAX_FILTERS + 1]:
            try:
                filters = parse_row_filters(text)
                if len(applied) + len(filters) > MAX_FILTERS:
                    raise NichelensError(f"A table can have up to {MAX_FILTERS} filters.")
                mask &= np.logical_and.reduce([row_filter.compute_mask(rows) for row_filter in filters])
                applied += filters
            except NichelensError as error:
                errors[text] = str(error)
        return cls(applied, errors, mask)

    @property
    def texts(self) -> list[str]:
        """The values of the query parameter, with one applied filter in each."""
        return [*map(str, self.applied), *self.errors]


def describe_filter(row_filter: RowFilter, column_titles: Mapping[str, str]) -> str:
    """Return a filter with the title of its column, such as "|log2 FC| > 1"."""
    title = column_titles.get(row_filter.column, row_filter.column)
    texts = [value or "(empty)" for value in row_filter.values]
    omitted_count = len(texts) - MAX_DESCRIBED_VALUES
    values = ", ".join(texts[:MAX_DESCRIBED_VALUES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
    operator = OPERATOR_LABELS.get(row_filter.operator, row_filter.operator)
    return f"{f'|{title}|' if row_filter.is_absolute else title} {operator} {values}"
