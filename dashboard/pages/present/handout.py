"""Export a story as a handout: a self-contained HTML file, or a PDF file with each pin on a new page."""

import base64
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd

from nichelens.dashboard.access.rate_limits import create_connection_check
from nichelens.dashboard.figures.compare.effects import format_p_value
from nichelens.dashboard.framework.cards import FigureCard, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.pin_state import read_pin_url_state
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.framework.table_rows import is_p_value_column
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.present.figure_export import build_download_response
from nichelens.dashboard.pages.present.handout_pages import (
    MISSING_VIEW_TEXT,
    HandoutFigure,
    HandoutSection,
    TableExcerpt,
    paginate_handout,
)
from nichelens.dashboard.pages.present.panels import build_panel, render_link
from nichelens.dashboard.pages.present.rendered_pin import RenderedPin
from nichelens.dashboard.printing.composition import compose_page, describe_missing_characters
from nichelens.dashboard.printing.drawing import POINTS_PER_MM, Page
from nichelens.dashboard.printing.figure_files import ExportedFile
from nichelens.dashboard.printing.files import encode_pages
from nichelens.data.figure_layouts import DOUBLE_COLUMN_MM, FigureFormat
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_number
from nichelens.data.stories import Pin, Story, StoryStore

HANDOUT_FORMATS = ("pdf", "html")
MAX_TABLE_ROWS = 20
RASTER_DPI = 400
MAX_FIGURE_HEIGHT_MM = 225
TEMPLATE = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
    files("nichelens.assets").joinpath("handout.html").read_text(encoding="utf-8")
)


@register_action("story-handout", changes_library=False)
def download_handout(context: RequestContext, request: dict[str, str]) -> ActionResponse:
    """Respond with the story `request["story"]` as a file in `request["format"]`."""
    story, file_format = StoryStore(context.library).get_story(request["story"]), request["format"]
    if file_format not in HANDOUT_FORMATS:
        raise NichelensError(f"A story's format must be {format_choices(HANDOUT_FORMATS)}, not {file_format!r}.")
    return build_download_response(encode_handout(context, story, file_format), [story.title], file_format)


def encode_handout(context: RequestContext, story: Story, file_format: str) -> ExportedFile:
    """Return the handout as "html" or "pdf".

    A pin that no longer shows what was pinned keeps only its title and note. The reason goes into the notes and not
    into the file, because it may name other datasets.
    """
    sections, problems, check_connection = [], [], create_connection_check()
    for pin in story.pins:
        check_connection()
        rendered = render_link(context, read_pin_url_state(context.library, pin), "light")
        if rendered.output.needs_polling:
            raise NichelensError(f"“{pin.title}” is still being computed. Export the story when it is done.")
        if rendered.problem:
            problems.append(f"“{pin.title}” has no figures in the handout. {rendered.problem}")
        sections.append(HandoutSection(pin) if rendered.problem else _build_section(pin, rendered, problems))
    if file_format == "pdf":
        pages = paginate_handout(story.title, sections)
        problems += describe_missing_characters(pages)
        return ExportedFile(encode_pages(pages, "pdf", dpi=RASTER_DPI, title=story.title), problems)
    html = TEMPLATE.render(title=story.title, sections=sections, encode_svg=_encode_svg_url, problem=MISSING_VIEW_TEXT)
    return ExportedFile(html.encode(), problems)


def _encode_svg_url(page: Page) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(encode_pages([page], "svg", dpi=RASTER_DPI)).decode()


def _build_section(pin: Pin, rendered: RenderedPin, problems: list[str]) -> HandoutSection:
    """Append a text to `problems` for each figure that is missing or incomplete."""
    figures = []
    for spec in rendered.output.figures.values():
        try:
            figures.append(figure := _build_figure(rendered, spec))
            problems += [f"“{spec.title}”: {note}" for note in dict.fromkeys(figure.page.drawing.notes)]
        except NichelensError as error:
            problems.append(f"“{spec.title}” is not in the handout. {error}")
    excerpts = [_build_excerpt(table, rendered.context.url_state) for table in rendered.output.tables.values()]
    return HandoutSection(
        pin,
        figures=figures,
        notes=rendered.list_notes(),
        tables=[excerpt for excerpt in excerpts if excerpt.rows],
        methods=rendered.describe_methods(),
    )


def _build_figure(rendered: RenderedPin, spec: FigureCard) -> HandoutFigure:
    panels = [build_panel(rendered.context, spec)]
    page = compose_page(panels, FigureFormat(width_mm=DOUBLE_COLUMN_MM if len(rendered.output.figures) == 1 else None))
    if page.height > MAX_FIGURE_HEIGHT_MM * POINTS_PER_MM:
        page = compose_page(panels, FigureFormat(height_mm=MAX_FIGURE_HEIGHT_MM))
    return HandoutFigure(spec.title, _format_caption(spec), page)


def _format_caption(figure: FigureCard) -> str:
    """Return the badges and the caption. The interaction hint does not apply on paper."""
    return " ".join([*(f"{badge.text}." for badge in figure.badges), figure.caption or ""]).strip()


def _build_excerpt(table: TableSpec, url_state: UrlState) -> TableExcerpt:
    rows, criteria = table.select_rows(url_state), table.describe_selected_rows(url_state)
    records = rows.head(MAX_TABLE_ROWS).to_dict("records")
    return TableExcerpt(
        title=table.title + (f", {criteria}" if criteria else ""),
        headers=list(table.column_titles.values()),
        rows=[[_format_table_value(column, record[column]) for column in table.column_titles] for record in records],
        total_row_count=len(rows),
    )


def _format_table_value(column: str, value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, bool):
        return "yes" if value else ""
    if not isinstance(value, int | float):
        return str(value)
    if is_p_value_column(column):
        return format_p_value(value)
    return format_number(value)
