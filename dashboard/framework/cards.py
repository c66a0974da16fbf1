"""Records for titled cards: figures, maps, tables and free content."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Literal

import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.framework.elements import Badge, Button, Element, Node
from nichelens.dashboard.framework.screen import Screen
from nichelens.dashboard.framework.table_filters import TableFilters, describe_filter
from nichelens.dashboard.framework.table_rows import MAX_QUERY_LENGTH, parse_sort_keys, search_rows, sort_rows
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.maps.facets import Viewport
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.style import get_plotly_template

DEFAULT_GRID_ROWS, MAX_GRID_ROWS = 500, 20_000  # sent to the browser at first, and on request

type PlotFunction = Callable[[], go.Figure]
type DragMode = Literal["pan", "lasso", "select", "drawline"]


@dataclass(frozen=True, eq=False)
class CardSpec(Element):
    """Base class of cards.

    Attributes
    ----------
    name
        Unique on the tab. It names component ids, downloads and query parameters, so it must not change.
    title
        The heading.
    tools
        Badges and buttons beside the heading. A handout prints the badges.
    caption
        Text below the content, on screen and in a handout.
    hint
        Instructions for interaction, such as "Click a row to see its cells." Shown after the caption, only on screen.
    """

    name: str
    title: str
    _: KW_ONLY
    tools: Sequence[Node] = ()
    caption: str | None = None
    hint: str | None = None

    @property
    def badges(self) -> list[Badge]:
        return [tool for tool in self.tools if isinstance(tool, Badge)]

    def get_children(self) -> Node:
        return self.tools


@dataclass(frozen=True, eq=False)
class Card(CardSpec):
    """A card with any content."""

    children: Node

    def get_children(self) -> Node:
        return [self.tools, self.children]


@dataclass(frozen=True, eq=False)
class FigureSpec(CardSpec):
    """A plotly figure with an export menu.

    Attributes
    ----------
    plot
        Builds the figure. It is called only when the figure is displayed or exported, not for a hover or a CSV.
    height
        In pixels. Defaults to the figure's own height, else to that of the page body.
    click_parameters
        The query parameters into which a click on a point writes its `customdata`, else its x and y.
    footer
        Content between the figure and the caption, such as a legend.
    plotly_config
        Additions to plotly's `config`.
    """

    plot: PlotFunction
    _: KW_ONLY
    height: int | None = None
    click_parameters: Sequence[str] = ()
    footer: Node = None
    plotly_config: Mapping[str, object] = field(default_factory=dict)

    def get_children(self) -> Node:
        return [self.tools, self.footer]

    def build_figure(self, screen: Screen) -> go.Figure:
        """Call `plot`, apply the theme, and add the `layout.meta` that the browser's scripts read."""
        figure = self.plot()
        height = self.height or figure.layout.height or screen.get_body_height()
        meta = {"name": self.name, "click": list(self.click_parameters), "height": height}
        figure.layout.template = get_plotly_template(screen.theme)
        figure.layout.height = None  # the figure fills its container
        figure.layout.meta = (figure.layout.meta or {}) | meta
        return figure


@dataclass(frozen=True, eq=False, kw_only=True)
class MapCard(CardSpec):
    """A map with zoom, hover, lasso and an export menu. `components.maps.render_map` creates one.

    Attributes
    ----------
    spec
        The map, with the viewport in the URL.
    height
        In pixels, including the colour bar.
    zoom_parameter
        The query parameter that stores the viewport.
    default_viewport
        What the map shows without that parameter.
    drag_mode, click_action, lasso_action
        As in `render_map`.
    footer
        Content between the map and the caption, such as a legend.
    """

    spec: MapSpec
    height: int
    zoom_parameter: str
    default_viewport: Viewport
    drag_mode: DragMode
    click_action: str | None
    lasso_action: str
    footer: Node = None

    def get_children(self) -> Node:
        return [self.tools, self.footer]


FigureCard = FigureSpec | MapCard  # a card that can be pinned and exported


@dataclass(frozen=True, eq=False)
class TableSpec(CardSpec):
    """A table with column filters, search and sorting, which are all stored in the URL, and a CSV download.

    Attributes
    ----------
    rows
        All rows and columns. The download has every column.
    headers
        Title by column name, for the columns to display. Defaults to all columns.
    height
        In pixels. Defaults to that of the page body.
    click_parameters
        Query parameter -> the column whose value a click on a row writes into it.
    max_rows
        The number of matching rows that are sent to the browser, unless the URL asks for more. Filters, search, sort
        and CSV cover all rows.
    subject
        What the rows are about, such as a cell type and a contrast. In the name of the download, these parts follow
        the dataset and the tab. Defaults to the title.
    """

    rows: pd.DataFrame
    _: KW_ONLY
    headers: Mapping[str, str] | None = None
    height: int | None = None
    click_parameters: Mapping[str, str] = field(default_factory=dict)
    max_rows: int = DEFAULT_GRID_ROWS
    subject: Sequence[str] = ()

    @property
    def column_titles(self) -> Mapping[str, str]:
        return self.headers or {column: column.replace("_", " ").capitalize() for column in self.rows.columns}

    @property
    def search_parameter(self) -> str:
        return f"search-{self.name}"

    @property
    def sort_parameter(self) -> str:
        return f"sort-{self.name}"

    @property
    def filter_parameter(self) -> str:
        return f"filter-{self.name}"

    @property
    def row_limit_parameter(self) -> str:
        return f"rows-{self.name}"

    @property
    def download_button(self) -> Button:
        return Button(
            "CSV", icon="download", tooltip="Download these rows", action="download-table", argument=self.name
        )

    def get_children(self) -> Node:
        return [self.tools, self.download_button]

    def get_search_text(self, url_state: UrlState) -> str:
        return (url_state.get_text(self.search_parameter) or "")[:MAX_QUERY_LENGTH]

    def get_row_limit(self, url_state: UrlState) -> int:
        return int(min(max(url_state.get_number(self.row_limit_parameter) or 0, self.max_rows), MAX_GRID_ROWS))

    def get_sort_keys(self, url_state: UrlState) -> dict[str, str]:
        return parse_sort_keys(url_state.get_texts(self.sort_parameter), self.column_titles)

    def get_filters(self, url_state: UrlState) -> TableFilters:
        texts = tuple(url_state.get_texts(self.filter_parameter))
        if texts not in self._filters_by_texts:
            self._filters_by_texts[texts] = TableFilters.from_texts(texts, self.rows)
        return self._filters_by_texts[texts]

    @cached_property
    def _filters_by_texts(self) -> dict[tuple[str, ...], TableFilters]:
        """The grid, the chips and the caption all need the filters, and each evaluation reads every row."""
        return {}

    def describe_selected_rows(self, url_state: UrlState) -> str:
        """Return the filters and the search text as a clause, such as "FDR < 0.05; matching “Cd”", or ""."""
        clauses = [describe_filter(applied, self.column_titles) for applied in self.get_filters(url_state).applied]
        search_text = self.get_search_text(url_state).strip()
        return "; ".join([*clauses, *([f"matching “{search_text}”"] if search_text else [])])

    def select_rows(self, url_state: UrlState) -> pd.DataFrame:
        """Return the rows that match the URL's filters and search text, in the URL's sort order."""
        filters = self.get_filters(url_state)
        filtered_rows = self.rows[filters.mask] if filters.applied else self.rows
        matching_rows = search_rows(filtered_rows, self.column_titles, self.get_search_text(url_state))
        return sort_rows(matching_rows, self.get_sort_keys(url_state))


@dataclass(frozen=True)
class TableDownload(Element):
    """Only the CSV button of a table that is not displayed."""

    table: TableSpec

    def get_children(self) -> Node:
        return self.table.download_button
