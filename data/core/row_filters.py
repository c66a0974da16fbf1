"""Filters on the rows of a table, such as "q_value < 0.05". URLs and `nichelens analyze --where` share this syntax."""

import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pandas as pd

from nichelens.data.runtime.errors import NichelensError, format_choices

type ValueKind = Literal["number", "boolean", "text"]

MAX_FILTER_LENGTH = 20_000  # characters; a list of 1,000 genes has about half of that
MAX_SUBSTRINGS = 50  # of one filter; each costs a pass over the column's distinct values
COMPARISONS: dict[str, Callable[[Any, float], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
SUBSTRING_OPERATORS = ("contains", "does not contain", "starts with")
NEGATED_OPERATORS = ("!=", "does not contain")
OPERATOR_ALIASES = {"==": "=", "≠": "!=", "≤": "<=", "≥": ">="}
REVERSED_COMPARISONS = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
BOOLEAN_TEXTS = {"yes": "yes", "true": "yes", "no": "no", "false": "no", "": ""}
SYNTAX_EXAMPLES = (
    "'q_value < 0.05', 'abs(log2_fold_change) > 1', '0.2 <= share <= 0.8', 'label = T cells, B cells' or "
    "'gene contains Cd3'"
)

_QUOTED = r""""(?:[^"]|"")*+"|'(?:[^']|'')*+'"""
_COLUMN = rf"{_QUOTED}|[\w.]++"
_COMPARISON = "<=|>=|[<>≤≥]"
_HEAD_PATTERN = re.compile(
    rf"\s*+(?:(?P<bound>[-+]?[\d.]++(?:e[-+]?\d++)?%?)\s*+(?P<bound_operator>{_COMPARISON})\s*+)?"
    rf"(?:abs\(\s*+(?P<in_abs>{_COLUMN})\s*+\)|\|(?P<in_bars>{_COLUMN})\||(?P<column>{_COLUMN}))"
    rf"\s*+(?P<operator>{_COMPARISON}|==|!=|[=≠]|(?:{'|'.join(SUBSTRING_OPERATORS)})\b)",
    re.IGNORECASE,
)
# An unquoted value ends before a comma, before an operator, or before an "and" that another condition follows.
_VALUE_PATTERN = re.compile(rf"""\s*+({_QUOTED}|[^\s,<>=≤≥≠"'][^,<>=≤≥≠]*+)\s*+""")
_CONJUNCTION_PATTERN = re.compile(r"(?<=[\s\"'])(?:and\s|&&?)", re.IGNORECASE)


@dataclass(frozen=True)
class RowFilter:
    """One condition on one column. `str()` gives the text that `parse_row_filters` reads.

    Attributes
    ----------
    operator
        "=", "!=", or one of `COMPARISONS` or `SUBSTRING_OPERATORS`.
    values
        The operands as they were written. A row must match one of them, or none for a negated operator. The empty
        string stands for a missing value.
    is_absolute
        Whether the condition applies to the column's absolute values.
    """

    column: str
    operator: str
    values: tuple[str, ...]
    is_absolute: bool = False

    def __str__(self) -> str:
        column = quote_column_name(self.column)
        values = ", ".join(_quote_unless(r"[\w.+%-]+", value) for value in self.values)
        return f"{f'abs({column})' if self.is_absolute else column} {self.operator} {values}"

    def compute_mask(self, rows: pd.DataFrame) -> np.ndarray:
        """Return the mask of the matching rows. Raise NichelensError if the condition does not suit its column."""
        if self.column not in rows:
            names = ", ".join(map(str, rows.columns))
            raise NichelensError(f"The filter “{self}” names no column of the table. The columns are {names}.")
        values = rows[self.column]
        kind = get_value_kind(values)
        if kind == "number" and self.operator not in SUBSTRING_OPERATORS:
            mask = self._match_numbers(values)
        elif kind == "number" or self.is_absolute or self.operator in COMPARISONS:
            content = {"number": "numbers", "boolean": "yes or no", "text": "text"}[kind]
            raise NichelensError(f"The filter “{self}” does not apply, because {self.column!r} holds {content}.")
        else:
            mask = self._match_texts(values, kind)
        return ~mask if self.operator in NEGATED_OPERATORS else mask

    def parse_numbers(self) -> list[float]:
        """Return the non-empty `values` as numbers. "25%" is 0.25."""
        return [self._parse_number(text) for text in self.values if text]

    def _match_numbers(self, values: pd.Series) -> np.ndarray:
        values = values.abs() if self.is_absolute else values
        if self.operator in COMPARISONS:
            return COMPARISONS[self.operator](values, self._parse_number(self.values[0])).to_numpy(bool, na_value=False)
        numbers = pd.Series(self.parse_numbers(), dtype=float)
        if pd.api.types.is_float_dtype(values):
            numbers = numbers.astype(values.dtype)  # 0.1 has another value in 32 bits
        return values.isin(numbers).to_numpy(bool) | (values.isna().to_numpy() & ("" in self.values))

    def _match_texts(self, values: pd.Series, kind: ValueKind) -> np.ndarray:
        codes, texts = factorize_as_text(values)
        if self.operator in SUBSTRING_OPERATORS:
            terms = tuple(value.casefold() for value in self.values)
            if self.operator == "starts with":
                return np.array([text.casefold().startswith(terms) for text in texts])[codes]
            return np.array([any(term in text for term in terms) for text in map(str.casefold, texts)])[codes]
        expected_texts = set(self.values)
        if kind == "boolean":
            if not {text.lower() for text in expected_texts} <= BOOLEAN_TEXTS.keys():
                raise NichelensError(f"The filter “{self}” needs yes or no, not {format_choices(self.values)}.")
            expected_texts = {BOOLEAN_TEXTS[text.lower()] for text in expected_texts}
        return np.array([text in expected_texts for text in texts])[codes]

    def _parse_number(self, text: str) -> float:
        try:
            decimal = Decimal(text.removesuffix("%").replace("\N{MINUS SIGN}", "-"))
            number = float(decimal / 100 if text.endswith("%") else decimal)  # in floats, 0.7 / 100 is not 0.007
        except ArithmeticError, ValueError:
            number = math.nan
        if math.isnan(number):
            raise NichelensError(f"The filter “{self}” needs a number, not {text!r}.")
        return number


def parse_row_filters(text: str) -> list[RowFilter]:
    """Parse one condition, or several that are joined by "and". A range such as "0 < x < 1" gives two filters."""
    if len(text) > MAX_FILTER_LENGTH:
        raise NichelensError(f"A filter can have {MAX_FILTER_LENGTH:,} characters, but this one has {len(text):,}.")
    filters, position = [], 0
    while head := _HEAD_PATTERN.match(text, position):
        column = _unquote(head["in_abs"] or head["in_bars"] or head["column"])
        operator_name, is_absolute = _normalize_operator(head["operator"]), not head["column"]
        values, position = _parse_values(text, head.end())
        if not values:
            break
        if operator_name in COMPARISONS and len(values) > 1:
            raise NichelensError(f"The filter {text!r} must compare with one number. Write it as in 0.05 or 1000.")
        if operator_name in SUBSTRING_OPERATORS and len(values) > MAX_SUBSTRINGS:
            raise NichelensError(f"“{operator_name}” takes up to {MAX_SUBSTRINGS} texts, not {len(values):,}.")
        if head["bound"]:
            bound_operator = REVERSED_COMPARISONS[_normalize_operator(head["bound_operator"])]
            filters.append(RowFilter(column, bound_operator, (head["bound"],), is_absolute))
        filters.append(RowFilter(column, operator_name, values, is_absolute))
        if position == len(text):
            return filters
        if not (conjunction := _CONJUNCTION_PATTERN.match(text, position)):
            break
        position = conjunction.end()
    raise NichelensError(f"The filter {text!r} cannot be read. Write it as in {SYNTAX_EXAMPLES}.")


def filter_rows(rows: pd.DataFrame, filters: Iterable[RowFilter]) -> pd.DataFrame:
    """Return the rows that match all `filters`."""
    masks = [row_filter.compute_mask(rows) for row_filter in filters]
    return rows[np.logical_and.reduce(masks)] if masks else rows


def quote_column_name(name: str) -> str:
    return _quote_unless(r"[^\W\d]\w*", name)


def get_value_kind(values: pd.Series) -> ValueKind:
    if pd.api.types.infer_dtype(values) == "boolean":  # also Booleans with missing values, whose dtype is object
        return "boolean"
    return "number" if pd.api.types.is_numeric_dtype(values) else "text"


def factorize_as_text(values: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return a code per row and the text of each code. The last text, for the code -1 of missing values, is empty."""
    codes, distinct_values = pd.factorize(values)
    texts = [
        ("yes" if value else "no") if isinstance(value, bool) else str(value) for value in distinct_values.tolist()
    ]
    return codes, [*texts, ""]


def _parse_values(text: str, position: int) -> tuple[tuple[str, ...], int]:
    """Return the comma-separated values from `position` on, or none if one is malformed, and the end position."""
    values = []
    while match := _VALUE_PATTERN.match(text, position):
        value, position = match[1], match.end()
        if value[0] not in "\"'":
            conjunctions = _CONJUNCTION_PATTERN.finditer(text, match.start(1) + 1, position)
            if conjunction := next((found for found in conjunctions if _HEAD_PATTERN.match(text, found.end())), None):
                value, position = text[match.start(1) : conjunction.start()], conjunction.start()
        values.append(_unquote(value.strip()))
        if not text.startswith(",", position):
            return tuple(values), position
        position += 1
    return (), position


def _normalize_operator(text: str) -> str:
    return OPERATOR_ALIASES.get(text, text.lower())


def _unquote(text: str) -> str:
    quote = text[0]
    return text[1:-1].replace(2 * quote, quote) if quote in "\"'" else text


def _quote_unless(pattern: str, text: str) -> str:
    return text if re.fullmatch(pattern, text) else '"' + text.replace('"', '""') + '"'
