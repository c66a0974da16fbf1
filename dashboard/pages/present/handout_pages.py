"""The content of a handout, and its layout on A4 pages."""

from dataclasses import dataclass, field, replace

import numpy as np

from nichelens.dashboard.printing.colours import parse_colour
from nichelens.dashboard.printing.drawing import POINTS_PER_MM, Drawing, Page, PrintStyle
from nichelens.dashboard.printing.text import Text
from nichelens.dashboard.style import FAINT_COLOUR, MUTED_COLOUR
from nichelens.data.runtime.formatting import format_count
from nichelens.data.stories import Pin

MISSING_VIEW_TEXT = "This view could no longer be drawn as it was pinned."
PAGE_WIDTH_PT, PAGE_HEIGHT_PT = 210 * POINTS_PER_MM, 297 * POINTS_PER_MM
MARGIN_PT = 13.4 * POINTS_PER_MM  # leaves the width of two journal columns
TEXT_WIDTH_PT = PAGE_WIDTH_PT - 2 * MARGIN_PT
GAP_PT = 9
CELL_PADDING_PT = 5
TITLE_STYLE, HEADING_STYLE, BODY_STYLE, SMALL_STYLE = map(PrintStyle, (16, 12, 9, 7))


@dataclass(frozen=True)
class TableExcerpt:
    """The first rows of a table as text, with the columns that are displayed on screen."""

    title: str
    headers: list[str]
    rows: list[list[str]]
    total_row_count: int

    @property
    def caption(self) -> str:
        if self.total_row_count == len(self.rows):
            return self.title
        return f"{self.title}: the first {len(self.rows)} of {format_count(self.total_row_count, 'row')}"


@dataclass(frozen=True)
class HandoutFigure:
    title: str
    caption: str
    page: Page


@dataclass(frozen=True)
class HandoutSection:
    """The content of one pin."""

    pin: Pin
    figures: list[HandoutFigure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tables: list[TableExcerpt] = field(default_factory=list)
    methods: str = ""


def paginate_handout(title: str, sections: list[HandoutSection]) -> list[Page]:
    """Start each section on a new page. Figures keep their size, so that their text has its stated size."""
    flow = _PageFlow()
    flow.add_paragraph(title, TITLE_STYLE, is_bold=True)
    for number, section in enumerate(sections, 1):
        if number > 1:
            flow.start_page()
        flow.add_paragraph(f"{number}. {section.pin.title}", HEADING_STYLE, is_bold=True)
        flow.add_paragraph(section.pin.note, BODY_STYLE)
        if not section.figures:
            flow.add_paragraph(MISSING_VIEW_TEXT, BODY_STYLE, colour=MUTED_COLOUR)
        for row in _draw_figure_rows(section.figures):
            flow.add_block(row, GAP_PT)
        for note in section.notes:
            flow.add_paragraph(note, SMALL_STYLE, colour=MUTED_COLOUR)
        for table in section.tables:
            rows = _draw_table_rows(table)
            flow.reserve_height(sum(row.bounds.height for row in rows) + 4 * GAP_PT)  # with the caption
            flow.add_paragraph(table.caption, BODY_STYLE)
            for index, row in enumerate(rows):
                flow.add_block(row, GAP_PT * (index == len(table.rows)))
        flow.add_paragraph(section.methods and f"Methods. {section.methods}", SMALL_STYLE, colour=MUTED_COLOUR)
    return [Page(drawing, PAGE_WIDTH_PT, PAGE_HEIGHT_PT, BODY_STYLE.background_colour) for drawing in flow.drawings]


class _PageFlow:
    """Stacks blocks from top to bottom, and continues on a new page when one does not fit."""

    def __init__(self) -> None:
        self.drawings: list[Drawing] = []
        self.start_page()

    def start_page(self) -> None:
        self.drawings.append(Drawing())
        self._y = MARGIN_PT

    def reserve_height(self, height: float) -> None:
        """Start a new page unless the current one is empty or has `height` left."""
        if self._y + height > PAGE_HEIGHT_PT - MARGIN_PT and self.drawings[-1].items:
            self.start_page()

    def add_block(self, block: Drawing, gap_after: float) -> None:
        self.reserve_height(block.bounds.height)
        self.drawings[-1].add_drawing(block, MARGIN_PT, self._y - block.bounds.top)
        self._y += block.bounds.height + gap_after

    def add_paragraph(self, text: str, style: PrintStyle, *, is_bold: bool = False, colour: str | None = None) -> None:
        if not text:
            return
        paragraph = Text.from_plain(text, style, is_bold=is_bold, colour=style.parse_text_colour(colour))
        for line in paragraph.wrap(TEXT_WIDTH_PT).lines:
            self.add_block(
                replace(paragraph, lines=(line,)).draw(), 0.15 * style.font_size if line else style.font_size
            )
        self._y += GAP_PT / 2


def _draw_figure_rows(figures: list[HandoutFigure]) -> list[Drawing]:
    """Return rows of one wide or two narrow figures, each above its caption."""
    rows: list[Drawing] = []
    has_free_column = False
    for figure in figures:
        page, is_narrow = figure.page, figure.page.width < TEXT_WIDTH_PT / 2
        if not (is_narrow and has_free_column):
            rows.append(Drawing())
        column_width = TEXT_WIDTH_PT / 2 - GAP_PT / 2 if is_narrow else TEXT_WIDTH_PT
        left = TEXT_WIDTH_PT - column_width if rows[-1].items else 0
        has_free_column = is_narrow and not rows[-1].items
        box = rows[-1].add_aligned(page.drawing, left, 0)
        caption = Text.from_plain(figure.caption, SMALL_STYLE, colour=SMALL_STYLE.parse_text_colour(MUTED_COLOUR))
        rows[-1].add_drawing(caption.wrap(column_width).draw(left, box.bottom + GAP_PT / 3))
    return rows


def _draw_table_rows(table: TableExcerpt) -> list[Drawing]:
    """Return the header and the rows. If the table is too wide, its widest columns wrap their text."""
    cells = [[Text.from_plain(header, SMALL_STYLE, is_bold=True) for header in table.headers]]
    cells += [[Text.from_plain(value, SMALL_STYLE) for value in row] for row in table.rows]
    widths = np.array([[cell.width for cell in row] for row in cells]).max(axis=0) + CELL_PADDING_PT + 1
    sorted_widths = np.sort(widths)
    # The common limit at which the columns fill the page.
    max_width = ((TEXT_WIDTH_PT - (sorted_widths.cumsum() - sorted_widths)) / np.arange(len(widths), 0, -1)).max()
    widths = np.minimum(widths, max_width)
    widths *= TEXT_WIDTH_PT / widths.sum()
    rows = []
    for row_cells in cells:
        rows.append(row := Drawing())
        for cell, left, width in zip(row_cells, widths.cumsum() - widths, widths, strict=True):
            row.add_drawing(cell.wrap(width - CELL_PADDING_PT).draw(left, 2))
        y = row.bounds.bottom + 1.5
        row.add_line([(0, y), (TEXT_WIDTH_PT, y)], parse_colour(FAINT_COLOUR), SMALL_STYLE.axis_line_width)
        row.include_box(row.bounds._replace(top=0))
    return rows
