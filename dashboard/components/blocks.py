"""Dash components for the basic elements. They need no callbacks: the browser's scripts read their data attributes."""

from collections.abc import Sequence
from typing import Any, Literal

import dash_bootstrap_components as dbc
from dash import html
from plotly.io.json import to_json_plotly

from nichelens.dashboard.framework.elements import Button, Container, EmptyState, NoticeVariant, ProgressBar, Statistic

BUTTON_CLASSES = {
    "primary": "btn btn-sm btn-primary",
    "quiet": "btn btn-sm btn-quiet",
    "danger": "btn btn-sm btn-outline-danger",
    "link": "btn btn-sm btn-link",
    "plain": None,
}
NOTICE_ICONS = {
    "info": "info-circle",
    "good": "check-circle",
    "warning": "exclamation-triangle",
    "bad": "exclamation-triangle",
}
VIEWER_TOOLTIP = "A viewer can look but not change anything."
MIN_PROGRESS_PERCENT = 2  # so that the bar is visible from the start


def build_icon(name: str) -> html.I:
    """Return a decorative Bootstrap icon."""
    attributes: dict[str, Any] = {"aria-hidden": "true"}
    return html.I(className=f"bi bi-{name}", **attributes)


def build_container(container: Container, children: Any) -> Any:
    props = {
        "id": container.id,
        "className": container.css_class,
        "title": container.tooltip,
        "hidden": container.hidden,
    }
    return getattr(html, container.tag)(children, **_drop_unset(props), **container.attributes)


def build_row(columns: list[Any], widths: Sequence[float] | None) -> html.Div:
    template = " ".join(f"minmax(0, {width}fr)" for width in widths or [1] * len(columns))
    return html.Div(columns, className="side-by-side", style={"gridTemplateColumns": template})


def build_form_group(children: Any, autosave_key: str | None) -> html.Div:
    return html.Div(children, className="form-group", **_drop_unset({"data-autosave": autosave_key}))


def build_button(button: Button, *, is_permitted: bool) -> html.Button:
    """Return the component for `button`. Unless `is_permitted`, it is disabled with an explanation."""
    children: Any = button.label
    if button.icon:  # the styles hide the span of some buttons in a narrow window
        children = [build_icon(button.icon), *([html.Span(button.label)] if button.label else [])]
    props = {
        "id": button.id,
        "className": " ".join(filter(None, (BUTTON_CLASSES[button.variant], button.css_class))) or None,
        "title": button.current_tooltip if is_permitted else VIEWER_TOOLTIP,
        "disabled": button.disabled or not is_permitted,
        "style": {"--swatch": button.swatch_colour} if button.swatch_colour else None,
        "aria-label": button.accessible_name,
        "data-click": button.encode_click(),
        "data-key": button.shortcut_key,
    }
    return html.Button(children, type="button", **_drop_unset(props))


def build_card(name: str, title: str, content: list[Any], tools: list[Any], caption: str) -> html.Section:
    """Return a titled card. Its parts have ids, so that each can be updated alone."""
    heading = html.H2(title, id=f"{name}-title", title=title)  # a narrow card cuts a long title
    header = html.Header([heading, html.Div(tools, className="tools", id=f"{name}-tools")])
    footer = html.Div(caption or None, className="caption", id=f"{name}-caption")
    return html.Section([header, *content, footer], className="panel", id=f"{name}-panel")


def build_slot(
    kind: Literal["graph", "table"], name: str, content: Any, height: int, *, is_clickable: bool
) -> html.Div:
    """Return the element in which assets/card_slots.js draws `content`. It is `height` pixels tall from the start."""
    attributes: dict[str, Any] = {"data-content": to_json_plotly(content), "style": {"height": f"{height}px"}}
    return html.Div(id={"type": kind, "name": name}, className="card-slot" + " clickable" * is_clickable, **attributes)


def build_notice(children: Any, variant: NoticeVariant = "info") -> html.Div:
    return html.Div([build_icon(NOTICE_ICONS[variant]), html.Div(children)], className=f"notice notice-{variant}")


def build_empty_state(empty_state: EmptyState, buttons: list[Any]) -> html.Div:
    heading = [build_icon(empty_state.icon), html.H2(empty_state.title)]
    return html.Div(
        [*heading, html.P(empty_state.text), html.Div(buttons, className="inline")], className="empty-state"
    )


def build_statistic(statistic: Statistic) -> html.Div:
    children = [html.Span(statistic.label), html.Strong(statistic.value), html.Small(statistic.detail)]
    goal = [html.Small(statistic.goal, className="fst-italic")] if statistic.goal else []
    return html.Div([*children, *goal], className="statistic")


def build_progress_bar(progress: ProgressBar, id_prefix: str) -> html.Div:
    percent = max(MIN_PROGRESS_PERCENT, round(100 * progress.fraction))
    bar = dbc.Progress(value=percent, striped=progress.is_pending, animated=progress.is_pending, id=f"{id_prefix}-bar")
    return html.Div([bar, html.Small(progress.text, id=f"{id_prefix}-stage")], className="job-progress")


def _drop_unset(props: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in props.items() if value is not None}
