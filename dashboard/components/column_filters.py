"""The filter popups of a table's columns, which assets/column_filters.js displays, and the chips of active filters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nichelens.dashboard.framework.cards import TableSpec
from nichelens.dashboard.framework.elements import Button
from nichelens.dashboard.framework.table_filters import TableFilters, describe_filter
from nichelens.dashboard.framework.table_rows import is_fraction_column, is_p_value_column
from nichelens.data.core.row_filters import RowFilter, factorize_as_text, get_value_kind, quote_column_name

MAX_CHOICES = 100  # a text column with more values, such as genes, gets a text input instead of checkboxes
MAX_CHIP_CHARACTERS = 40  # of a filter that is not applied


def define_column_filter(table: TableSpec, column: str, filters: TableFilters) -> dict[str, Any]:
    """Return the properties that give a column of the grid its filter button."""
    values = table.rows[column]
    own_filters = [row_filter for row_filter in filters.applied if row_filter.column == column]
    own_texts = set(map(str, own_filters))
    context = {
        "parameter": table.filter_parameter,
        "operand": quote_column_name(column),
        "otherFilters": [text for text in filters.texts if text not in own_texts],
    }
    is_number = get_value_kind(values) == "number"
    return {
        "context": context | (_describe_number_form if is_number else _describe_text_form)(values, own_filters),
        "headerClass": ["is-numeric"] * is_number + ["is-filtered"] * bool(own_filters),
    }


def render_filter_chips(table: TableSpec, filters: TableFilters) -> list[Button]:
    """Return a button for each filter in the URL, which removes that filter."""

    def render_chip(text: str, label: str, tooltip: str, css_class: str) -> Button:
        changes = {table.filter_parameter: [other for other in filters.texts if other != text] or None}
        return Button(label, icon="x", variant="plain", css_class=css_class, tooltip=tooltip, changes=changes)

    chips = [
        render_chip(str(applied), describe_filter(applied, table.column_titles), f"Remove the filter {applied}", "tag")
        for applied in filters.applied
    ]
    return chips + [
        render_chip(text, f"Not applied: {text[:MAX_CHIP_CHARACTERS]}", error, "tag tag-warning")
        for text, error in filters.errors.items()
    ]


def _describe_number_form(values: pd.Series, filters: Sequence[RowFilter]) -> dict[str, Any]:
    is_p_value, is_percentage = is_p_value_column(str(values.name)), is_fraction_column(values)
    scale = 100 if is_percentage else 1
    return {
        "kind": "number",
        "isPercentage": is_percentage,
        "isSigned": bool((values < 0).any()),
        "defaultOperator": "<" if is_p_value else ">",
        "example": "0.05" if is_p_value else "",
        "filters": [
            _encode_filter(row_filter, [f"{scale * number:.15g}" for number in row_filter.parse_numbers()])
            for row_filter in filters
        ],
    }


def _describe_text_form(values: pd.Series, filters: Sequence[RowFilter]) -> dict[str, Any]:
    # The first rows usually suffice to show that a long column has too many values.
    has_many_values = values.head(20 * MAX_CHOICES).nunique() > MAX_CHOICES
    if has_many_values or (distinct_values := values.drop_duplicates()).count() > MAX_CHOICES:
        return {"kind": "text", "filters": [_encode_filter(row_filter, row_filter.values) for row_filter in filters]}
    codes, texts = factorize_as_text(distinct_values)
    is_match = np.ones(len(codes), bool)
    for row_filter in filters:
        is_match &= row_filter.compute_mask(distinct_values.to_frame())
    choices, checked_choices = ({texts[code] for code in subset} for subset in (codes, codes[is_match]))
    return {"kind": "category", "choices": sorted(choices), "checkedChoices": sorted(checked_choices)}


def _encode_filter(row_filter: RowFilter, texts: Sequence[str]) -> dict[str, Any]:
    return {"operator": row_filter.operator, "values": list(texts), "isAbsolute": row_filter.is_absolute}
