"""The layout of the Present page: a story's pins, and the editor, preview and methods of the selected pin."""

import plotly.graph_objects as go
from dash import html

from nichelens.dashboard.components.graphs import build_plot, build_static_map
from nichelens.dashboard.components.legends import render_legend
from nichelens.dashboard.components.tissue_legend import render_tissue_legend
from nichelens.dashboard.framework.cards import Card, FigureSpec, MapCard
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import (
    AutoRefresh,
    Button,
    Container,
    EmptyState,
    FormGroup,
    Node,
    Notes,
    TextField,
    UrlUpdate,
)
from nichelens.dashboard.framework.pin_state import read_pin_url_state
from nichelens.dashboard.framework.registry import Page, Tab
from nichelens.dashboard.maps.tissue_keys import build_tissue_keys
from nichelens.dashboard.pages.present import editing, figure_export, handout  # noqa: F401  (registers their actions)
from nichelens.dashboard.pages.present.composer import render_figure_tab
from nichelens.dashboard.pages.present.panels import format_default_title
from nichelens.dashboard.pages.present.rendered_pin import RenderedPin
from nichelens.dashboard.pages.present.sidebar import (
    NO_STORIES_STATE,
    add_restore_buttons,
    add_story_controls,
    add_story_select,
)
from nichelens.dashboard.style import escape_text
from nichelens.data.stories import Pin, Story

MAX_PREVIEW_FIGURES = 2
TITLE_MARGIN_PX = 36
LEGEND_MARGIN_PX = 24


def render_present_tab(context: RequestContext) -> Node:
    if (story := add_story_select(context)) is None:
        add_restore_buttons(context, None)
        return NO_STORIES_STATE
    pin_id = context.url_state.get_text("pin")
    pin = next((pin for pin in story.pins if pin.id == pin_id), next(iter(story.pins), None))
    add_story_controls(context, story, pin)
    # The default story and the default pin depend on orders that an edit changes, so the URL must name both.
    url_update = UrlUpdate({"story": story.id, "pin": pin.id if pin else None})
    if pin is None:
        text = "On any page, click Pin to add the view."
        return [url_update, EmptyState("This story has no pins", text, icon="pin-angle")]

    rendered = RenderedPin.from_url_state(context, read_pin_url_state(context.library, pin))
    methods = html.P(rendered.describe_methods(), className="padded muted mb-0", id="methods-text")
    return [
        url_update,
        AutoRefresh() if rendered.output.needs_polling else None,
        _render_pin_editor(context, story, pin),
        Notes([rendered.problem] if rendered.problem else rendered.list_recomputation_warnings(pin.result_keys)),
        _render_preview(rendered),
        Card("methods", "Methods", methods),
    ]


def _render_pin_editor(context: RequestContext, story: Story, pin: Pin) -> Card:
    tools = [
        Button("Open", icon="box-arrow-up-right", url=str(read_pin_url_state(context.library, pin))),
        _render_move_button(story, pin, -1, "arrow-up", "Move earlier"),
        _render_move_button(story, pin, 1, "arrow-down", "Move later"),
        Button(
            "",
            icon="trash",
            tooltip="Remove the pin",
            action="remove-pin",
            argument=[story.id, pin.id],
            confirm=f"Remove “{pin.title}”?",
        ),
    ]
    displayed = {"story": story.id, "pin": pin.id, "title": pin.title, "note": pin.note}
    form = FormGroup(
        [
            TextField(f"title-{pin.id}", "Title", pin.title),
            TextField(f"note-{pin.id}", "Note", pin.note, line_count=2),
            Button("Save", action="edit-pin", argument=displayed),
        ],
        autosave_key=pin.id if context.user.can_edit else None,
    )
    title = f"Pin {story.get_pin_index(pin.id) + 1} of {len(story.pins)}"
    return Card("pin", title, Container(form, id="pin-text", css_class="padded pin-editor"), tools=tools)


def _render_move_button(story: Story, pin: Pin, offset: int, icon: str, tooltip: str) -> Button:
    is_in_range = 0 <= story.get_pin_index(pin.id) + offset < len(story.pins)
    other_ids = [other.id for other in story.pins if other is not pin]
    request = {"story": story.id, "pin": pin.id, "by": offset, "others": other_ids}
    return Button(
        "",
        icon=icon,
        tooltip=tooltip,
        disabled=not is_in_range,
        disabled_reason=f"This is the {'first' if offset < 0 else 'last'} pin.",
        action="move-pin",
        argument=request,
    )


def _render_preview(rendered: RenderedPin) -> Container:
    """Return static copies of the first figures. Legends of maps can be long, so they go below at full width."""
    specs = list(rendered.output.figures.values())[:MAX_PREVIEW_FIGURES]
    if not specs:
        return Container(None, id="preview")
    context = rendered.context
    maps = {spec.name: spec for spec in specs if isinstance(spec, MapCard)}
    figures = {spec.name: _build_titled_figure(context, spec) for spec in specs if isinstance(spec, FigureSpec)}
    encodings = filter(None, (card.spec.encoding for card in maps.values()))
    tissue_legends = {
        build_tissue_keys(card.spec).entries: render_tissue_legend(card.spec)[0] for card in maps.values()
    }
    legends = {encoding.legend_key: render_legend(encoding) for encoding in encodings}
    heights = [card.height for card in maps.values()] + [figure.layout.meta["height"] for figure in figures.values()]
    graphs = [
        html.Div(
            [html.H3(format_default_title(context, spec)), build_static_map(f"preview-{spec.name}", spec)],
            className="map-preview",
            style={"height": f"{max(heights)}px"},
        )
        if isinstance(spec, MapCard)
        else build_plot(f"preview-{spec.name}", figures[spec.name], max(heights), {"staticPlot": True})
        for spec in specs
    ]
    content = [html.Div(graphs, className="preview"), *tissue_legends.values(), *legends.values()]
    return Container(content, id="preview", css_class="panel")


def _build_titled_figure(context: RequestContext, spec: FigureSpec) -> go.Figure:
    figure, text = spec.build_figure(context.screen), escape_text(format_default_title(context, spec))
    title = {"text": text, "font": {"size": 14}, "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 10}}
    has_legend_above = figure.layout.legend.yanchor == "bottom"
    top_margin = (figure.layout.margin.t or 0) + TITLE_MARGIN_PX + (LEGEND_MARGIN_PX if has_legend_above else 0)
    return figure.update_layout(title=title, margin_t=top_margin)


TABS = [
    Tab("story", "Story", render_present_tab, shared_parameters=["story"]),
    Tab("figure", "Journal figure", render_figure_tab, shared_parameters=["story"]),
]
PAGE = Page("present", "Present", icon="easel", order=80, tabs=TABS, uses_dataset=False)
