"""Convert the figures of tabs and pins to panels for export."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from nichelens.dashboard.access.rate_limits import create_connection_check
from nichelens.dashboard.components.crops import CropCard
from nichelens.dashboard.framework.cards import FigureCard, MapCard
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.pin_state import read_pin_url_state
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.present.rendered_pin import RenderedPin
from nichelens.dashboard.printing.composition import Chart, Panel, list_letters
from nichelens.dashboard.printing.crops import CropChart
from nichelens.dashboard.printing.maps import MapChart
from nichelens.dashboard.printing.plots import PlotChart
from nichelens.dashboard.shell.routing import has_dataset, is_simulated
from nichelens.dashboard.style import Theme, use_print_mode
from nichelens.data.figure_layouts import FigureLayout, PanelLayout, Titles
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.stories import Story

DEFAULT_PANEL_COUNT = 4
DEFAULT_TITLES = Titles()


def render_link(context: RequestContext, url_state: UrlState, theme: Theme) -> RenderedPin:
    """Render a tab for print in `theme`, whatever the theme of the user's page is."""
    return RenderedPin.from_url_state(context.derive_context(screen=replace(context.screen, theme=theme)), url_state)


def get_figure_spec(rendered: RenderedPin, name: str) -> FigureCard:
    """Return the figure `name`, or the first one for "". Raise `NichelensError` if the view has a problem."""
    if rendered.problem:
        raise NichelensError(rendered.problem)
    figures = rendered.output.figures
    if name and name not in figures:
        raise NichelensError(f"This view has no figure {name!r}. Its figures are {format_choices(figures)}.")
    spec = figures[name or next(iter(figures))]
    encoding = spec.spec.encoding if isinstance(spec, MapCard) else None
    if encoding and not (encoding.legend_entries or encoding.limits) and rendered.output.empty_state_text:
        raise NichelensError(rendered.output.empty_state_text)  # the page shows grey cells below this message
    return spec


def format_default_title(context: RequestContext, spec: FigureCard) -> str:
    """Return the title of the card, with column names as words and a mark for simulated data."""
    return _spell_column_names(context, spec.title) + (" · simulated data" if is_simulated(context) else "")


def build_panel(
    context: RequestContext,
    spec: FigureCard,
    titles: Titles = DEFAULT_TITLES,
    span: int = 1,
    view: Mapping[str, Any] | None = None,
) -> Panel:
    """Build a figure of a tab that was rendered in `context` for print. `view` is that of `PlotChart`."""
    with use_print_mode():
        chart: Chart
        match spec:
            case MapCard():
                chart = MapChart(spec.spec)
            case CropCard():
                chart = CropChart(spec.sheet)
            case _:
                chart = PlotChart(spec.plot(), spec.height, view)
    legend_title = _spell_column_names(context, chart.default_titles.legend_title or "")
    defaults = Titles(format_default_title(context, spec), legend_title=legend_title)
    return Panel(chart, defaults.with_defaults(chart.default_titles), titles, span)


def list_figure_layouts(story: Story) -> list[FigureLayout]:
    """Return the story's figures. Without any, it has an unsaved one, with the first figure of its first pins."""
    panels = [PanelLayout(pin.id, id=compute_digest("panel", pin.id)) for pin in story.pins[:DEFAULT_PANEL_COUNT]]
    return story.figures or [FigureLayout("Figure 1", panels, id=compute_digest("figure", story.id))]


@dataclass(frozen=True)
class ResolvedPanel:
    """A panel of a story's figure. It has either its content or, in `problem`, the reason why it cannot be drawn."""

    layout: PanelLayout
    letter: str
    rendered: RenderedPin | None
    figure_name: str = ""
    panel: Panel | None = None
    problem: str | None = None


def resolve_panels(context: RequestContext, story: Story, figure: FigureLayout) -> list[ResolvedPanel]:
    """Render each pin of `figure` once, and build its panels."""
    pins, check_connection = {pin.id: pin for pin in story.pins}, create_connection_check()
    rendered_pins: dict[str, RenderedPin] = {}
    resolved = []
    for layout, letter in zip(figure.panels, list_letters(len(figure.panels), figure.format), strict=False):
        check_connection()
        try:
            if layout.pin_id not in pins:
                raise NichelensError("Its pin was removed. Restore the pin, or choose another.")
            if layout.pin_id not in rendered_pins:
                url_state = read_pin_url_state(context.library, pins[layout.pin_id])
                rendered_pins[layout.pin_id] = render_link(context, url_state, figure.format.theme)
            rendered = rendered_pins[layout.pin_id]
            spec = get_figure_spec(rendered, layout.figure_name)
            panel = build_panel(rendered.context, spec, layout.titles, layout.span)
            resolved.append(ResolvedPanel(layout, letter, rendered, spec.name, panel))
        except NichelensError as error:
            problem = f"{f'Panel {letter}' if letter else 'The panel'} cannot be drawn. {error}"
            resolved.append(ResolvedPanel(layout, letter, rendered_pins.get(layout.pin_id), problem=problem))
    return resolved


def require_panels(resolved: list[ResolvedPanel]) -> list[Panel]:
    """Return all panels, or raise `NichelensError` with the first problem, so that no file lacks a panel."""
    if problem := next(filter(None, (entry.problem for entry in resolved)), None):
        raise NichelensError(problem)
    return [entry.panel for entry in resolved if entry.panel]


def _spell_column_names(context: RequestContext, text: str) -> str:
    """Replace the underscores in the dataset's column names, such as "cell_type", with spaces."""
    column_names = context.dataset.columns if has_dataset(context) else ()
    return re.sub(r"\w+", lambda word: word[0].replace("_", " ") if word[0] in column_names else word[0], text)
