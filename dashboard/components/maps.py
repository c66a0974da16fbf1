"""Cards for interactive maps, and their legends."""

from collections.abc import Sequence
from dataclasses import replace

from nichelens.dashboard.components.legends import render_legend
from nichelens.dashboard.components.tissue_controls import add_tissue_layers
from nichelens.dashboard.components.tissue_legend import render_tissue_legend
from nichelens.dashboard.components.zoom import ZOOM_PREFIX, read_viewport
from nichelens.dashboard.framework.cards import DragMode, MapCard
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Badge, Button, Node
from nichelens.dashboard.maps.spec import MapSpec

LEGEND_HEIGHT_PX = 48
FULL_WIDTH_ASPECT = 2.1  # of a map that fills the page body of a typical window
ENLARGE_PARAMETER = "enlarge-rare"


def render_map(
    context: RequestContext,
    name: str,
    spec: MapSpec,
    *,
    width_fraction: float = 0.5,
    height: int | None = None,
    aspect: float | None = None,
    zoom_group: str | None = None,
    drag_mode: DragMode = "pan",
    click_action: str | None = None,
    lasso_action: str = "lasso",
    show_legend: bool = True,
    tools: Sequence[Node] = (),
    caption: str | None = None,
    hint: str | None = None,
) -> MapCard:
    """Return the card of a map, zoomed as the URL says and marked if its positions are predicted.

    Parameters
    ----------
    context
        The request.
    name
        The name of the card, unique on the tab.
    spec
        What the map shows.
    width_fraction
        The card's fraction of the width of the page body.
    height
        In pixels. Defaults to that of the page body, less the legend.
    aspect
        The ratio of width to height for which the facets are arranged. The default follows from `width_fraction`.
        It must not depend on the window, so that the zoom in a link means the same on any screen.
    zoom_group
        Maps with the same group and the same plane are zoomed together. Defaults to `name`.
    drag_mode
        "select" is a box selection. "drawline" writes x0,y0,x1,y1 in plane coordinates into the parameter `line`, and
        the id of the plane into `line-of`.
    click_action
        An action that receives the name of the map and the position of a click.
    lasso_action
        The action that receives the name of the map and the polygon of a lasso or a box.
    show_legend
        Whether a legend of categories is displayed below the map.
    tools, caption, hint
        As in `CardSpec`.
    """
    screen = context.screen
    has_cells, spec = spec.encoding is not None, add_tissue_layers(context, spec)
    legend = render_legend(spec.encoding) if show_legend and spec.encoding else None
    tissue_legend, tissue_legend_height = render_tissue_legend(spec, screen.get_body_width(width_fraction))
    height = height or screen.get_body_height() - (LEGEND_HEIGHT_PX if legend else 0)
    height -= tissue_legend_height

    spec = spec.with_aspect(aspect or compute_default_aspect(width_fraction))
    plane_spec = spec.align_to or spec
    if plane_spec.grid.plane_id != spec.grid.plane_id:  # the facets do not correspond, so the map is zoomed alone
        plane_spec, zoom_group = spec, name
    zoom_parameter = ZOOM_PREFIX + (zoom_group or name)
    default_viewport = spec.visible_viewport
    spec = replace(spec, viewport=read_viewport(context.url_state, zoom_parameter, plane_spec) or spec.viewport)

    badges: list[Node] = [Badge("Predicted positions", "model")] if spec.is_predicted else []
    if has_cells and spec.encoding is None:  # the choice may have been made on another page
        tooltip = "The cells are hidden, under “Image, outlines, transcripts”"
        badges.append(Button("Show cells", variant="link", tooltip=tooltip, changes={"cell-style": None}))
    if marked_spec := spec.enlarge_rare_cells():
        is_enlarged = context.url_state.get_flag(ENLARGE_PARAMETER, default=True)
        spec = marked_spec if is_enlarged else spec
        badges.append(_render_enlarge_button(is_enlarged))
    reset_button = Button(
        "", icon="arrows-fullscreen", tooltip="Show all (or double-click)", changes={zoom_parameter: None}
    )
    return MapCard(
        name,
        spec.title + (" (predicted positions)" if spec.is_predicted and screen.is_print else ""),
        spec=spec,
        height=height,
        zoom_parameter=zoom_parameter,
        default_viewport=default_viewport,
        drag_mode=drag_mode,
        click_action=click_action,
        lasso_action=lasso_action,
        tools=[*badges, *tools, reset_button],
        footer=[tissue_legend, legend] if tissue_legend else legend,
        caption=caption,
        hint=hint,
    )


def _render_enlarge_button(is_enlarged: bool) -> Button:
    if not is_enlarged:
        return Button("Enlarge rare cells", variant="link", changes={ENLARGE_PARAMETER: None})
    tooltip = "The outlined dots are too few to be seen at their true size. Click to show that size."
    return Button("Rare cells enlarged", variant="link", tooltip=tooltip, changes={ENLARGE_PARAMETER: False})


def compute_default_aspect(width_fraction: float) -> float:
    """Return the aspect for which `render_map` arranges the facets of a card with this fraction of the page's width."""
    return round(FULL_WIDTH_ASPECT * width_fraction, 2)
