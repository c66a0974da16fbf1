"""Arrange panels on one page, with titles, letters and shared legends."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from string import ascii_lowercase
from typing import Protocol

import pandas as pd

from nichelens.dashboard.printing.drawing import POINTS_PER_MM, Drawing, Page, PrintStyle
from nichelens.dashboard.printing.keys import Keys
from nichelens.dashboard.printing.subplot_grid import NoSpaceError
from nichelens.dashboard.printing.text import Text
from nichelens.dashboard.style import escape_text
from nichelens.data.figure_layouts import (
    DOUBLE_COLUMN_MM,
    HEIGHT_RANGE_MM,
    SINGLE_COLUMN_MM,
    FigureFormat,
    Titles,
    validate_panel_count,
)
from nichelens.data.runtime.errors import format_choices

PAGE_PADDING_PT = 1.5
MAX_SINGLE_COLUMN_HEIGHT_MM = 247  # a journal page
PANEL_GAP_EM = 1.6
HEADER_GAP_EM = 0.5
LETTER_SIZE_INCREASE_PT = 1
CROWDED_ADVICE = "A larger figure or a smaller font shows more."


class Chart(Protocol):
    """A plot or a map that can be drawn at any size.

    Attributes
    ----------
    is_stretchable
        Whether it fills any height, and does not have a fixed aspect ratio.
    unsupported_properties
        The plotly properties that are not drawn.
    """

    keys: Keys
    is_stretchable: bool
    unsupported_properties: list[str]

    @property
    def default_titles(self) -> Titles: ...

    def draw(self, style: PrintStyle, titles: Titles, keys: Keys, width: float, height: float | None) -> Drawing:
        """Draw the chart and `keys` within a width and a height, or at the height that they need."""

    def tabulate(self) -> pd.DataFrame:
        """Return the source data."""


@dataclass(frozen=True)
class Panel:
    """A chart with its titles. `titles` has the user's edits, and `span` is a number of grid columns."""

    chart: Chart
    default_titles: Titles
    titles: Titles
    span: int = 1

    @property
    def title(self) -> str:
        return self.titles.with_defaults(self.default_titles).title or ""

    @property
    def keys(self) -> Keys:
        title = self.titles.with_defaults(self.default_titles).legend_title or ""
        keys = self.chart.keys
        return keys if title == self.chart.default_titles.legend_title else keys.with_title(escape_text(title))


@dataclass(frozen=True)
class _Cell:
    """A panel and its position in a row. `keys` lacks a legend that the panel shares with its neighbours."""

    panel: Panel
    letter: str
    left: float
    width: float
    keys: Keys


def list_letters(panel_count: int, figure_format: FigureFormat) -> list[str]:
    """Return the letter of each panel. A single panel has none."""
    letters = ascii_lowercase.upper() if figure_format.letter_case == "upper" else ascii_lowercase
    return list(letters[:panel_count]) if panel_count > 1 else [""]


def compose_page(panels: Sequence[Panel], figure_format: FigureFormat) -> Page:
    """Lay out a figure. A size that `figure_format` states is exact, and any other is cropped to the content."""
    validate_panel_count(len(panels))
    if figure_format.width_mm is not None:
        return _compose_at_width(panels, figure_format, figure_format.width_mm)
    if len(panels) == 1:
        try:
            page = _compose_at_width(panels, figure_format, SINGLE_COLUMN_MM)
            if not page.drawing.notes and page.height <= MAX_SINGLE_COLUMN_HEIGHT_MM * POINTS_PER_MM:
                return page
        except NoSpaceError:
            pass
    return _compose_at_width(panels, figure_format, DOUBLE_COLUMN_MM)


def list_page_notes(page: Page, panels: Sequence[Panel]) -> list[str]:
    """Return what the file does not show in full."""
    notes = list(dict.fromkeys(page.drawing.notes))
    notes += [CROWDED_ADVICE] if notes else []
    notes += describe_missing_characters([page])
    if properties := [name for panel in panels for name in panel.chart.unsupported_properties]:
        notes.append(f"The export ignores the plotly properties {format_choices(dict.fromkeys(properties))}.")
    return notes


def describe_missing_characters(pages: Sequence[Page]) -> list[str]:
    """Return a note if no font has some character on `pages`."""
    text = "".join(run.text for page in pages for run in page.drawing.iter_texts() if run.font.lacks_glyphs)
    characters = format_choices(dict.fromkeys(text))
    return [f"No installed font has {characters}, so PDF and PNG files show boxes instead."] if text else []


def _compose_at_width(panels: Sequence[Panel], figure_format: FigureFormat, width_mm: float) -> Page:
    style = PrintStyle(figure_format.font_size_pt, figure_format.theme)
    gap, width = PANEL_GAP_EM * style.font_size, width_mm * POINTS_PER_MM
    cell_rows = _assign_cells(panels, figure_format, width - 2 * PAGE_PADDING_PT, gap)
    rows = [_draw_row(cells, style, None) for cells in cell_rows]
    spacing = gap * (len(rows) - 1) + 2 * PAGE_PADDING_PT
    content_height = sum(row.bounds.height for row in rows)
    max_height = (figure_format.height_mm or HEIGHT_RANGE_MM[1]) * POINTS_PER_MM
    if figure_format.height_mm or content_height + spacing > max_height:
        factor = (max_height - spacing) / content_height
        rows = [_draw_row(cells, style, factor * row.bounds.height) for cells, row in zip(cell_rows, rows, strict=True)]
    content = Drawing()
    for row in rows:
        content.add_drawing(row, 0, (content.bounds.bottom + gap if content.items else 0) - row.bounds.top)
    bounds = content.bounds
    if bounds.width > width or bounds.height > max_height:
        raise NoSpaceError(_describe_lack_of_space("The content"))
    if figure_format.width_mm is None and bounds.width < 0.95 * width:
        width = bounds.width + 2 * PAGE_PADDING_PT
    height = max_height if figure_format.height_mm else min(bounds.height + 2 * PAGE_PADDING_PT, max_height)
    drawing = Drawing()
    left = (width - bounds.width) / 2 if len(panels) == 1 else min(PAGE_PADDING_PT, width - bounds.width)
    drawing.add_aligned(content, left, height / 2, "left", "middle")
    return Page(drawing, width, height, style.background_colour)


def _assign_cells(panels: Sequence[Panel], figure_format: FigureFormat, width: float, gap: float) -> list[list[_Cell]]:
    """Fill the grid row by row. A panel that does not fit into a row starts the next."""
    column_count = min(figure_format.column_count, sum(panel.span for panel in panels))
    stride = (width + gap) / column_count
    rows: list[list[_Cell]] = []
    column = column_count
    for panel, letter in zip(panels, list_letters(len(panels), figure_format), strict=True):
        span = min(panel.span, column_count)
        if column + span > column_count:
            rows.append([])
            column = 0
        rows[-1].append(_Cell(panel, letter, column * stride, span * stride - gap, panel.keys))
        column += span
    return rows


def _draw_row(cells: list[_Cell], style: PrintStyle, height: float | None) -> Drawing:
    """Draw the panels of a row below headers of one height. Adjacent panels with equal legends share one."""
    row, gap = Drawing(), HEADER_GAP_EM * style.font_size
    for cell in cells:
        row.add_drawing(_draw_header(cell, style), cell.left)
    top = row.bounds.bottom + gap if row.items else 0
    groups: list[tuple[list[_Cell], Drawing]] = []
    for legend, members in groupby(cells, lambda cell: cell.keys.legend):
        group, shared_legend = list(members), Drawing()
        if legend and len(group) > 1 and not any(cell.keys.colour_bars for cell in group):
            shared_legend = legend.draw(style, group[-1].left + group[-1].width - group[0].left)
            group = [replace(cell, keys=Keys()) for cell in group]
        groups.append((group, shared_legend))

    def draw_group(group: list[_Cell], legend: Drawing, group_height: float | None, *, is_limit: bool) -> Drawing:
        """Unless `is_limit`, a chart with a fixed aspect ratio ignores `group_height`."""
        drawing = Drawing()
        chart_height = group_height and group_height - (legend.bounds.height + gap if legend.items else 0)
        for cell in group:
            chart = _draw_chart(cell, style, chart_height if is_limit or cell.panel.chart.is_stretchable else None)
            drawing.add_aligned(chart, cell.left, top)
        centre = (group[0].left + group[-1].left + group[-1].width) / 2
        drawing.add_aligned(legend, centre, drawing.bounds.bottom + gap, "center")
        return drawing

    drawings = [draw_group(group, legend, height and height - top, is_limit=True) for group, legend in groups]
    row_height = max(drawing.bounds.height for drawing in drawings)
    for (group, legend), drawing in zip(groups, drawings, strict=True):
        is_stretchable = any(cell.panel.chart.is_stretchable for cell in group)
        if height is None and is_stretchable and (len(group) > 1 or drawing.bounds.height < row_height - 1):
            drawing = draw_group(group, legend, row_height, is_limit=False)
        row.add_drawing(drawing)
    return row


def _draw_header(cell: _Cell, style: PrintStyle) -> Drawing:
    letter = replace(Text.from_plain(cell.letter, style, is_bold=True), size=style.font_size + LETTER_SIZE_INCREASE_PT)
    drawing, indent = letter.draw(), 1.6 * style.font_size * bool(cell.letter)
    title = Text.from_plain(cell.panel.title, style).wrap(cell.width - indent)
    drawing.add_drawing(title.draw(indent, 0.92 * LETTER_SIZE_INCREASE_PT * bool(cell.letter)))  # on one baseline
    return drawing


def _draw_chart(cell: _Cell, style: PrintStyle, height: float | None) -> Drawing:
    panel = cell.panel
    try:
        drawing = panel.chart.draw(style, panel.titles, cell.keys, cell.width, height)
    except NoSpaceError:
        raise NoSpaceError(_describe_lack_of_space(f"Panel {cell.letter}" if cell.letter else "The plot")) from None
    drawing.notes = [f"Panel {cell.letter}: {note}" if cell.letter else note for note in drawing.notes]
    return drawing


def _describe_lack_of_space(subject: str) -> str:
    return f"{subject} does not fit with its labels and legend. Increase the width or height, or reduce the font size."
