"""Actions that edit and download the journal figures of a story.

Each request names its `story` and `figure`. A form's request also has the texts that it `displayed`, so that only
edited fields are stored, and an edit by another user is never overwritten unnoticed.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import msgspec

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.pin_state import read_pin_url_state
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.pages.present.editing import compare_fields
from nichelens.dashboard.pages.present.figure_export import build_download_response
from nichelens.dashboard.pages.present.panels import list_figure_layouts, render_link, require_panels, resolve_panels
from nichelens.dashboard.printing.figure_files import FILE_FORMATS, encode_figure
from nichelens.data.figure_layouts import MAX_PANELS, FigureFormat, FigureLayout, PanelLayout, Titles
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.stories import Story, StoryStore

type Request = dict[str, Any]

# The labels of the form fields, by attribute of `FigureFormat` and of `Titles`.
FORMAT_LABELS = {
    "width_mm": "Width (mm)",
    "height_mm": "Height (mm)",
    "font_size_pt": "Font size (pt)",
    "column_count": "Columns",
    "letter_case": "Letters",
    "theme": "Background",
    "dpi": "Resolution (dpi)",
}
TITLE_LABELS = {"title": "Title", "x_title": "X axis", "y_title": "Y axis", "legend_title": "Legend"}


def format_settings(figure: FigureLayout) -> dict[str, str]:
    """Return the texts of a figure's form, by attribute."""
    values = {attribute: getattr(figure.format, attribute) for attribute in FORMAT_LABELS}
    texts = {
        name: "" if value is None else value if isinstance(value, str) else f"{value:g}"
        for name, value in values.items()
    }
    return texts | {"name": figure.name}


@register_action("download-story-figure", changes_library=False)
def download_story_figure(context: RequestContext, request: Request) -> ActionResponse:
    story = StoryStore(context.library).get_story(request["story"])
    figures = list_figure_layouts(story)
    figure = next((figure for figure in figures if figure.id == request["figure"]), figures[0])
    if (file_format := request["format"]) not in FILE_FORMATS:
        raise NichelensError(f"A figure's format must be {format_choices(FILE_FORMATS)}, not {file_format!r}.")
    file = encode_figure(require_panels(resolve_panels(context, story, figure)), figure.format, file_format)
    name_parts = [story.title, figure.name, "source data" if file_format in ("csv", "zip") else None]
    return build_download_response(file, name_parts, file_format)


@register_action("edit-figure")
def edit_figure(context: RequestContext, request: Request) -> ActionResponse | None:
    with _edit_figure(context, request) as (_, figure):
        stored = format_settings(figure)
        edits, conflicts = compare_fields(context, figure.id, request["displayed"], stored)
        if response := _confirm_conflicts(context, conflicts, stored):
            return response
        figure.name = edits.pop("name", figure.name)
        changes = {attribute: _parse_setting(attribute, text) for attribute, text in edits.items()}
        figure.format = copy.replace(figure.format, **changes)
    return None


@register_action("set-figure-width")
def set_figure_width(context: RequestContext, request: Request) -> None:
    with _edit_figure(context, request) as (_, figure):
        figure.format = copy.replace(figure.format, width_mm=float(request["width_mm"]))


@register_action("edit-panel")
def edit_panel(context: RequestContext, request: Request) -> ActionResponse | None:
    """Store the edited fields of a panel. A panel that now shows another figure gets that figure's titles."""
    with _edit_figure(context, request) as (story, figure):
        index, displayed = figure.get_panel_index(request["panel"]), request["displayed"]
        panel = figure.panels[index]
        titles = msgspec.structs.asdict(panel.titles)
        stored = {"pin": panel.pin_id, "figure": panel.figure_name or displayed["figure"], "span": str(panel.span)}
        stored |= {attribute: displayed[attribute] if text is None else text for attribute, text in titles.items()}
        edits, conflicts = compare_fields(context, panel.id, displayed, stored)
        if response := _confirm_conflicts(context, conflicts, stored):
            return response
        pin_id, figure_name = panel.pin_id, edits.get("figure", panel.figure_name)
        titles |= {attribute: text for attribute, text in edits.items() if attribute in titles}
        if edits.get("pin", pin_id) != pin_id:
            pin_id, figure_name, titles = story.get_pin(edits["pin"]).id, "", {}
        elif figure_name not in (panel.figure_name, stored["figure"]):
            titles = {}
        span = int(_parse_number("Span", edits.get("span", stored["span"])))
        figure.panels[index] = PanelLayout(pin_id, figure_name, span, Titles(**titles), panel.id)
    return None


@register_action("add-panel")
def add_panel(context: RequestContext, request: Request) -> None:
    """Append the first figure of the pin in the field `panel-pin` that is not yet a panel."""
    pin = StoryStore(context.library).get_story(request["story"]).get_pin(context.fields.get("panel-pin", ""))
    names = list(render_link(context, read_pin_url_state(context.library, pin), "light").output.figures) or [""]
    with _edit_figure(context, request) as (_, figure):
        used_names = {panel.figure_name or names[0] for panel in figure.panels if panel.pin_id == pin.id}
        _insert_panel(figure, len(figure.panels), PanelLayout(pin.id, min(names, key=used_names.__contains__)))


@register_action("move-panel")
def move_panel(context: RequestContext, request: Request) -> None:
    with _edit_figure(context, request) as (_, figure):
        index = figure.get_panel_index(request["panel"])
        figure.panels.insert(max(index + request["by"], 0), figure.panels.pop(index))


@register_action("remove-panel")
def remove_panel(context: RequestContext, request: Request) -> ActionResponse:
    with _edit_figure(context, request) as (_, figure):
        index = figure.get_panel_index(request["panel"])
        record = msgspec.to_builtins(figure.panels.pop(index))
    return ActionResponse("Removed the panel.", undo=("restore-panel", request | {"index": index, "record": record}))


@register_action("restore-panel")
def restore_panel(context: RequestContext, request: Request) -> None:
    panel = msgspec.convert(request["record"], PanelLayout)
    with _edit_figure(context, request) as (_, figure):
        if all(other.id != panel.id for other in figure.panels):
            _insert_panel(figure, request["index"], panel)


@register_action("create-figure")
def create_figure(context: RequestContext, request: Request) -> ActionResponse:
    """Add an empty figure with the format of the displayed one."""
    with _edit_figure(context, request) as (story, displayed_figure):
        used_names = {figure.name for figure in story.figures}
        name = next(name for number in count(1) if (name := f"Figure {number}") not in used_names)
        story.figures.append(figure := FigureLayout(name, format=displayed_figure.format))
    return ActionResponse(changes={"figure": figure.id})


@register_action("delete-figure")
def delete_figure(context: RequestContext, request: Request) -> ActionResponse:
    with _edit_figure(context, request) as (story, figure):
        undo_request = request | {"index": story.figures.index(figure), "record": msgspec.to_builtins(figure)}
        story.figures.remove(figure)
    return ActionResponse(f"Deleted “{figure.name}”.", {"figure": None}, undo=("restore-figure", undo_request))


@register_action("restore-figure")
def restore_figure(context: RequestContext, request: Request) -> ActionResponse:
    figure = msgspec.convert(request["record"], FigureLayout)
    with StoryStore(context.library).edit_story(request["story"]) as story:
        if any(other.id == figure.id for other in story.figures):
            raise NichelensError(f"“{figure.name}” has been edited or restored since it was deleted.")
        story.figures.insert(request["index"], figure)
    is_on_page = context.url_state.page == "present"
    return ActionResponse(f"Restored “{figure.name}”.", {"story": story.id, "figure": figure.id} if is_on_page else {})


@contextmanager
def _edit_figure(context: RequestContext, request: Request) -> Iterator[tuple[Story, FigureLayout]]:
    """Yield the latest version of the requested figure, and store the block's changes. This saves a default figure."""
    with StoryStore(context.library).edit_story(request["story"]) as story:
        story.figures = list_figure_layouts(story)
        if (figure := next((figure for figure in story.figures if figure.id == request["figure"]), None)) is None:
            raise NichelensError("That figure is no longer in the story. Someone may have deleted it.")
        yield story, figure


def _insert_panel(figure: FigureLayout, index: int, panel: PanelLayout) -> None:
    if len(figure.panels) >= MAX_PANELS:
        raise NichelensError(f"The number of panels is limited to {MAX_PANELS}. Start a new figure.")
    figure.panels.insert(index, panel)


def _confirm_conflicts(
    context: RequestContext, conflicts: list[str], stored: Mapping[str, str]
) -> ActionResponse | None:
    """Return a question about the attributes that another user has changed, unless it has been accepted."""
    labels = FORMAT_LABELS | TITLE_LABELS
    changes = [
        "the pin" if name == "pin" else f"{labels.get(name, name.capitalize())} to “{stored[name]}”"
        for name in conflicts
    ]
    question = f"Someone changed {' and '.join(changes)}. Replace that with your edit?"
    return ActionResponse(confirm=question) if conflicts and context.fields.get("confirmed") != question else None


def _parse_setting(attribute: str, text: str) -> Any:
    """An empty field stands for the default."""
    if not text:
        return getattr(FigureFormat(), attribute)
    if attribute in ("letter_case", "theme"):
        return text
    number = _parse_number(FORMAT_LABELS[attribute], text)
    return round(number) if attribute in ("column_count", "dpi") else number


def _parse_number(label: str, text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}([.,][0-9]{1,2})?", text):  # with a decimal point or comma
        raise NichelensError(f"{label} must be a number with at most two decimals, not {text!r}.")
    return float(text.replace(",", "."))
