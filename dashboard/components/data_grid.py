"""Dash components for a `TableSpec`: the slot of its AG Grid, which assets/tables.js creates, and its search box."""

import re
from collections.abc import Mapping
from typing import Any

import dash_bootstrap_components as dbc
import pandas as pd
from dash import html

from nichelens.dashboard.components.blocks import build_slot
from nichelens.dashboard.components.column_filters import define_column_filter
from nichelens.dashboard.components.inputs import get_setting_id
from nichelens.dashboard.framework.cards import MAX_GRID_ROWS, TableSpec
from nichelens.dashboard.framework.elements import Button
from nichelens.dashboard.framework.screen import Screen
from nichelens.dashboard.framework.table_rows import MAX_QUERY_LENGTH, is_fraction_column, is_p_value_column
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.data.core.row_filters import get_value_kind
from nichelens.data.runtime.formatting import format_count, pluralize

MIN_WIDTHS_PX = {"text": 90, "number": 68, "boolean": 60}
HEADER_CHROME_PX, HEADER_CHARACTER_PX = 36, 6.6  # the padding and the filter button; the mean width of a character
ROW_LIMIT_FACTOR = 5  # by which each click on "More rows" raises the limit
ROW_SELECTION = {"mode": "singleRow", "checkboxes": False, "enableClickSelection": "enableSelection"}


def build_data_grid(table: TableSpec, rows: pd.DataFrame, url_state: UrlState, screen: Screen) -> html.Div:
    """Return a grid with `rows`, which are already filtered and sorted, up to the table's row limit."""
    click_parameters, sort_keys = dict(table.click_parameters), table.get_sort_keys(url_state)
    filters = table.get_filters(url_state)
    sent_columns = list(dict.fromkeys([*table.column_titles, *click_parameters.values()]))
    options = {
        "rowData": _to_row_data(rows.head(table.get_row_limit(url_state))[sent_columns]),
        "columnDefs": [
            _define_column(column, title, table.rows[column])
            | _get_sort_state(column, sort_keys)
            | define_column_filter(table, column, filters)
            for column, title in table.column_titles.items()
        ],
        "context": {"sortName": table.sort_parameter, "click": click_parameters},
        **({"rowSelection": ROW_SELECTION} if click_parameters else {}),
    }
    height = table.height or screen.get_body_height()
    return build_slot("table", table.name, options, height, is_clickable=bool(click_parameters))


def build_search_box(table: TableSpec, url_state: UrlState) -> html.Div:
    search_input = dbc.Input(
        get_setting_id(table.search_parameter),
        value=table.get_search_text(url_state),
        debounce=True,
        type="search",
        placeholder="Search",
        size="sm",
        maxLength=MAX_QUERY_LENGTH,
    )
    return html.Div(search_input, className="table-search")


def render_more_rows_button(table: TableSpec, match_count: int, url_state: UrlState) -> Button | None:
    if (row_limit := table.get_row_limit(url_state)) >= min(match_count, MAX_GRID_ROWS):
        return None
    return Button("More rows", variant="link", changes={table.row_limit_parameter: ROW_LIMIT_FACTOR * row_limit})


def describe_row_counts(table: TableSpec, match_count: int, url_state: UrlState) -> list[str]:
    """Return sentences that say how the filters, the search and the row limit restrict the displayed rows."""
    sentences = []
    search_text, has_filters = table.get_search_text(url_state), bool(table.get_filters(url_state).applied)
    criteria = [*(["the filters"] if has_filters else []), *([f"“{search_text}”"] if search_text.strip() else [])]
    if criteria:
        verb = pluralize(match_count, "matches", "match")
        sentences.append(f"{match_count:,} of {format_count(len(table.rows), 'row')} {verb} {' and '.join(criteria)}.")
    if match_count > (row_limit := table.get_row_limit(url_state)):
        sentences.append(
            f"Showing the first {row_limit:,} of {format_count(match_count, 'row')}. Filters, search, sort and "
            "CSV cover all."
        )
    return sentences


def _get_sort_state(column: str, sort_keys: Mapping[str, str]) -> dict[str, Any]:
    return {
        "sort": sort_keys.get(column),
        "sortIndex": list(sort_keys).index(column) if column in sort_keys else None,
    }


def _to_row_data(rows: pd.DataFrame) -> list[dict[str, Any]]:
    float_columns = rows.select_dtypes("floating").columns
    rounded_columns = {name: list(map(_round_for_display, rows[name])) for name in float_columns}
    return rows.assign(**rounded_columns).to_dict("records")


def _round_for_display(value: float) -> float:
    """Drop the digits that the grid never shows, to make the response smaller."""
    return float(f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}")


def _define_column(name: str, title: str, values: pd.Series) -> dict[str, Any]:
    kind, longest_word_length = get_value_kind(values), max(map(len, re.split("[ -]", title)))
    header_width = HEADER_CHROME_PX + HEADER_CHARACTER_PX * longest_word_length  # a title wraps between its words
    definition = {"field": name, "headerName": title, "minWidth": round(max(MIN_WIDTHS_PX[kind], header_width))}
    if kind == "boolean":
        return definition | {"cellDataType": "boolean"}
    if kind == "text":
        flex = min(max(values.head(50).astype(str).str.len().fillna(0).mean() / 8, 1), 4) if len(values) else 1
        return definition | {"cellDataType": "text", "flex": round(flex, 1), "tooltipField": name}
    number_type = "p-value" if is_p_value_column(name) else "fraction" if is_fraction_column(values) else "number"
    return definition | {"cellDataType": False, "type": number_type}
