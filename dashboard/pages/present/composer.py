"""The tab Journal figure: the settings of a composed figure, its panels, and a preview."""

from typing import Any

import msgspec
from dash import html

from nichelens.dashboard.framework.cards import Card
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import (
    AutoRefresh,
    Badge,
    Button,
    Container,
    EmptyState,
    FormGroup,
    Inline,
    Node,
    Notice,
    Row,
    SelectField,
    Stack,
    TextField,
    UrlUpdate,
)
from nichelens.dashboard.pages.present.composer_editing import FORMAT_LABELS, TITLE_LABELS, Request, format_settings
from nichelens.dashboard.pages.present.figure_export import build_preview
from nichelens.dashboard.pages.present.panels import (
    ResolvedPanel,
    list_figure_layouts,
    require_panels,
    resolve_panels,
)
from nichelens.dashboard.pages.present.sidebar import NO_STORIES_STATE, add_story_select
from nichelens.data.figure_layouts import DOUBLE_COLUMN_MM, MAX_COLUMNS, SINGLE_COLUMN_MM, FigureLayout
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.stories import Story

COLUMN_WIDTHS = 1, 2
COLUMN_CHOICES = [str(number) for number in range(1, MAX_COLUMNS + 1)]
SETTING_CHOICES: dict[str, Any] = {
    "column_count": COLUMN_CHOICES,
    "letter_case": {"lower": "a, b, c", "upper": "A, B, C"},
    "theme": {"light": "Light", "dark": "Dark"},
}
WIDTH_PRESETS = {SINGLE_COLUMN_MM: "One journal column", DOUBLE_COLUMN_MM: "Two journal columns"}
DOWNLOAD_LABELS = {"pdf": "PDF", "svg": "SVG", "png": "PNG", "zip": "Source data"}


def render_figure_tab(context: RequestContext) -> Node:
    if (story := add_story_select(context)) is None:
        return NO_STORIES_STATE
    figures = {figure.id: figure for figure in list_figure_layouts(story)}
    names = {figure.id: figure.name for figure in figures.values()}
    figure = figures[context.controls.add_select("figure", "Figure", names, allow_radio=False)]
    request = {"story": story.id, "figure": figure.id}
    _add_figure_controls(context, figure, request, is_saved=bool(story.figures))
    resolved = resolve_panels(context, story, figure)
    cards = [_render_panel_card(context, story, figure, entry, request) for entry in resolved]
    editor = Stack([*cards, _render_add_form(story, figure, request)])
    return [UrlUpdate(request), Row([editor, _render_preview(figure, resolved, request)], widths=COLUMN_WIDTHS)]


def _add_figure_controls(context: RequestContext, figure: FigureLayout, request: Request, *, is_saved: bool) -> None:
    texts = format_settings(figure)
    fields: list[Node] = [
        SelectField(f"{name}-{figure.id}", label, texts[name], choices=SETTING_CHOICES[name])
        if name in SETTING_CHOICES
        else TextField(f"{name}-{figure.id}", label, texts[name], placeholder="Automatic")
        for name, label in FORMAT_LABELS.items()
    ]
    presets = [
        Button(f"{width} mm", tooltip=tooltip, action="set-figure-width", argument=request | {"width_mm": width})
        for width, tooltip in WIDTH_PRESETS.items()
    ]
    name_field = TextField(f"name-{figure.id}", "Name", figure.name)
    form = _render_form(context, [*fields, name_field], "edit-figure", request | {"displayed": texts}, figure.id)
    delete_button = Button("Delete", variant="danger", action="delete-figure", argument=request) if is_saved else None
    controls = context.controls
    controls.add_element(Inline([Button("New figure", action="create-figure", argument=request), delete_button]))
    controls.add_heading("Size and style")
    controls.add_element(Container([Inline(presets), form], id="figure-settings", css_class="figure-settings"))


def _render_form(context: RequestContext, fields: list[Node], action: str, request: Request, key: str) -> FormGroup:
    """Return a form that is saved as it is edited. Its hidden button holds the request."""
    button = Button("Save", action=action, argument=request, css_class="d-none")
    return FormGroup([*fields, button], autosave_key=key if context.user.can_edit else None)


def _render_panel_card(
    context: RequestContext, story: Story, figure: FigureLayout, entry: ResolvedPanel, request: Request
) -> Card:
    layout, index = entry.layout, figure.get_panel_index(entry.layout.id)
    request = request | {"panel": layout.id}
    titles = layout.titles.with_defaults(entry.panel.default_titles) if entry.panel else layout.titles
    texts = {name: (text or "").strip() for name, text in msgspec.structs.asdict(titles).items()}
    texts |= {"pin": layout.pin_id, "figure": entry.figure_name or layout.figure_name, "span": str(layout.span)}
    pin_titles = {pin.id: pin.title for pin in story.pins}
    figure_titles = {name: spec.title for name, spec in entry.rendered.output.figures.items()} if entry.rendered else {}
    choices: dict[str, Any] = {"pin": pin_titles, "figure": figure_titles, "span": COLUMN_CHOICES}
    selects = [
        SelectField(f"{name}-{layout.id}", name.capitalize(), texts[name], choices=options)
        for name, options in choices.items()
    ]
    title_field, *other_fields = (
        TextField(f"{name}-{layout.id}", label, texts[name]) for name, label in TITLE_LABELS.items()
    )
    details = Container(
        [Container("Axis and legend titles", tag="Summary"), *other_fields], tag="Details", css_class="fold"
    )
    fields: list[Node] = [*selects, title_field, details]
    form = _render_form(context, fields, "edit-panel", request | {"displayed": texts}, layout.id)
    tools = [
        Button(
            "",
            icon=icon,
            tooltip=tooltip,
            disabled=not 0 <= index + offset < len(figure.panels),
            disabled_reason=f"It is already the {'first' if offset < 0 else 'last'} panel.",
            action="move-panel",
            argument=request | {"by": offset},
        )
        for offset, icon, tooltip in ((-1, "arrow-up", "Move earlier"), (1, "arrow-down", "Move later"))
    ]
    tools.append(Button("", icon="trash", tooltip="Remove the panel", action="remove-panel", argument=request))
    content = Container(form, id=f"panel-form-{layout.id}", css_class="padded panel-form")
    return Card(f"layout-{layout.id}", f"Panel {entry.letter}".strip(), content, tools=tools)


def _render_add_form(story: Story, figure: FigureLayout, request: Request) -> Node:
    if not story.pins:
        return Notice("This story has no pins. On any page, click Pin to add the view.")
    used_pin_ids = {panel.pin_id for panel in figure.panels}
    default_pin = min(story.pins, key=lambda pin: pin.id in used_pin_ids)
    select = SelectField("panel-pin", "From the pin", default_pin.id, choices={pin.id: pin.title for pin in story.pins})
    form = FormGroup([select, Button("Add a panel", icon="plus-lg", action="add-panel", argument=request)])
    return Container(form, id="add-panel", css_class="add-panel")


def _render_preview(figure: FigureLayout, resolved: list[ResolvedPanel], request: Request) -> Container:
    tools: list[Node] = []
    content: Node
    if not resolved:
        content = EmptyState("This figure has no panels", "Choose a pin, and click Add a panel.", icon="grid")
    elif any(entry.rendered and entry.rendered.output.needs_polling for entry in resolved):
        content = [AutoRefresh(), EmptyState("Computing the panels", "The preview follows.", icon="hourglass-split")]
    else:
        try:
            preview = build_preview(require_panels(resolved), figure.format)
            notice = Notice(" ".join(preview["notes"]), variant="warning") if preview["notes"] else None
            content = [notice, html.Img(src=preview["image"], alt=f"Preview of {figure.name}")]
            tools = [Badge(preview["size"]), *_render_download_buttons(request)]
        except NichelensError as error:
            content = EmptyState("The figure cannot be drawn", str(error), icon="exclamation-circle")
    card = Card("figure-preview", figure.name, Container(content, css_class="padded stack"), tools=tools)
    return Container(card, id="figure-preview", css_class="figure-preview")


def _render_download_buttons(request: Request) -> list[Node]:
    """Return the buttons whose data attributes assets/stories.js handles."""
    attributes: dict[str, Any] = {"data-story": request["story"], "data-figure": request["figure"]}
    return [
        html.Button(
            label, value=name, className=f"btn btn-sm btn-{'primary' if name == 'pdf' else 'quiet'}", **attributes
        )
        for name, label in DOWNLOAD_LABELS.items()
    ]
