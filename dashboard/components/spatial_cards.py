"""Figure and map cards that the Colocalization, Niches and Genes pages share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps

import numpy as np
import pandas as pd

from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.components.spatial_controls import add_section_control
from nichelens.dashboard.figures.pair_colours import get_pair_colours
from nichelens.dashboard.figures.spatial.composition import plot_replicate_values
from nichelens.dashboard.framework.cards import FigureSpec, MapCard
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Badge, Button, EmptyState, Node
from nichelens.dashboard.framework.url_state import QueryValue
from nichelens.dashboard.maps.colormap import ColourEncoding, encode_groups
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import Groups, select_groups
from nichelens.models.tasks.common.label_task import LayoutTaskOutput

MAP_WIDTH_FRACTION = 0.45
COLUMN_WIDTHS = 1 - MAP_WIDTH_FRACTION, MAP_WIDTH_FRACTION  # a figure beside a map
CAPTION_PX = 40
LEGEND_LINE_PX, MAX_LEGEND_PX = 20, 100

type TabRenderer = Callable[[RequestContext], Node]


def require_positions(render_tab: TabRenderer) -> TabRenderer:
    """Decorate a tab so that it links to spatial mapping if the dataset has no layout."""

    @wraps(render_tab)
    def render_if_spatial(context: RequestContext) -> Node:
        if context.dataset.layout_kinds:
            return render_tab(context)
        button = Button("Map them with REMAP", variant="primary", page="train", changes={"tab": "locate"})
        text = "This analysis needs neighbours, but these cells are dissociated."
        return EmptyState("No positions yet", text, button, icon="geo-alt")

    return render_if_spatial


def get_figure_height(context: RequestContext) -> int:
    """Return the height in pixels at which a figure and its caption fill the page body."""
    return context.screen.get_body_height() - CAPTION_PX


def get_map_height(context: RequestContext, encoding: ColourEncoding) -> int:
    """Return the height in pixels at which a map and its wrapped legend fill the page body."""
    legend_width_px = sum(30 + 7 * len(entry.name) for entry in encoding.legend_entries)
    n_lines = int(np.ceil(legend_width_px / (0.85 * context.screen.get_body_width(MAP_WIDTH_FRACTION))))
    return context.screen.get_body_height() - min(LEGEND_LINE_PX * n_lines, MAX_LEGEND_PX)


def render_layer_badges(layer: str) -> list[Badge]:
    """Return a badge for any layer other than the raw one."""
    return [] if layer == "raw" else [Badge("Denoised", "model")]


def get_type_colours(context: RequestContext, output: LayoutTaskOutput) -> dict[str, str]:
    """Return the colour of each cell type that `output` used, in order, without the values that mean "no label"."""
    colours = get_column_colours(context.dataset, output.label_column)
    return {name: colours[name] for name in context.dataset.get_labels(output.label_column).names}


def mark_if_predicted(title: str, output: LayoutTaskOutput) -> str:
    """Return `title`, with a suffix if `output` was computed from predicted positions."""
    return f"{title} (predicted positions)" if output.layout_kind == "predicted" else title


def render_replicate_card(
    context: RequestContext,
    output: LayoutTaskOutput,
    title: str,
    table: pd.DataFrame,
    *,
    name_column: str,
    value_column: str,
    axis_title: str,
    colours: Mapping[str, str],
    click_parameters: Sequence[str],
    highlighted: str | None = None,
    is_fraction: bool = True,
    expected_column: str | None = None,
    compare_query: Mapping[str, QueryValue] | None = None,
    height: int | None = None,
    caption: str = "",
    hint: str | None = None,
) -> FigureSpec:
    """Return a card with `plot_replicate_values`, whose docstring describes the parameters of the plot.

    If the dataset has several conditions, a button opens the Compare page with `compare_query` to test these values.
    """
    conditions = context.dataset.conditions
    condition_colours = get_column_colours(context.dataset, context.dataset.roles.condition) if conditions else {}
    plot = partial(
        plot_replicate_values,
        table,
        name_column,
        value_column,
        axis_title=axis_title,
        colours=colours,
        condition_colours=condition_colours,
        is_fraction=is_fraction,
        expected_column=expected_column,
        highlighted=highlighted,
    )
    tooltip = "Test the difference in Compare"
    test_button = Button("Test", icon="arrow-right", tooltip=tooltip, page="compare", changes=compare_query)
    row_height = max(22, 9 * len(condition_colours) + 6)
    sample_kind = "replicate" if "replicate" in table else "section"
    return FigureSpec(
        "samples",
        mark_if_predicted(title, output),
        plot,
        height=height or max(320, 90 + table[name_column].nunique() * row_height),
        click_parameters=click_parameters,
        tools=[test_button] if compare_query and len(condition_colours) > 1 else [],
        caption=f"Each point is a {sample_kind}, and bars are means. {caption}".strip(),
        hint=hint,
    )


def render_result_map(
    context: RequestContext,
    output: LayoutTaskOutput,
    title: str,
    encoding: ColourEncoding,
    *,
    highlight: np.ndarray | None = None,
    within: Groups | None = None,
    reset_parameters: Sequence[str] = (),
    tools: Sequence[Node] = (),
    width_fraction: float = MAP_WIDTH_FRACTION,
    height: int | None = None,
) -> MapCard:
    """Return a map of the layout that `output` used, and add a control for its sections.

    Parameters
    ----------
    highlight
        The mask of the opaque cells. Cells outside the page's selection are always faded.
    within
        A single group of cells to which the map is limited.
    reset_parameters
        Query parameters that a close button removes. Without any, there is no button.
    """
    dataset, layout_kind = context.dataset, output.layout_kind
    section, split = add_section_control(context, dataset.layout(layout_kind).facets, within, highlight)
    if context.selection:
        selection_mask = dataset.get_selection(context.selection).mask
        highlight = selection_mask if highlight is None else highlight & selection_mask
    if reset_parameters:
        changes = dict.fromkeys(reset_parameters)
        tools = [*tools, Button("", icon="x-lg", tooltip="Back to the overview", changes=changes)]
    layers = [CellLayer(encoding, highlight)]
    spec = MapSpec.from_layout(title, dataset, layers, layout=layout_kind, section=section, split=split)
    height = height or get_map_height(context, encoding)
    return render_map(context, "tissue", spec, width_fraction=width_fraction, height=height, tools=tools)


def render_cell_types_map(
    context: RequestContext,
    output: LayoutTaskOutput,
    type_names: Sequence[str],
    *,
    within: Groups | None = None,
    reset_parameters: Sequence[str] = (),
    width_fraction: float = MAP_WIDTH_FRACTION,
    height: int | None = None,
) -> MapCard:
    """Return a `render_result_map` with `type_names` in their colours and all other cells in grey."""
    types = select_groups(context.dataset.get_labels(output.label_column), list(dict.fromkeys(type_names)))
    colours = get_pair_colours(context.dataset, output.label_column, types.names)
    return render_result_map(
        context,
        output,
        " and ".join(types.names) + (f" in {within.names[0]}" if within else ""),
        encode_groups(output.label_column or "Cell type", types, colours, missing_label="Other cells"),
        highlight=types.codes >= 0,
        within=within,
        reset_parameters=reset_parameters,
        width_fraction=width_fraction,
        height=height,
    )


def render_groups_map(
    context: RequestContext,
    output: LayoutTaskOutput,
    title: str,
    groups: Groups,
    colours: Mapping[str, str],
    *,
    highlighted: str | None = None,
    reset_parameters: Sequence[str] = (),
    tools: Sequence[Node] = (),
) -> MapCard:
    """Return a `render_result_map` with every group in its colour, or with only the `highlighted` group."""
    groups = groups if highlighted is None else select_groups(groups, [highlighted])
    return render_result_map(
        context,
        output,
        highlighted or title,
        encode_groups(title, groups, colours, missing_label="Other cells"),
        highlight=groups.codes >= 0 if groups.codes.min() < 0 else None,
        reset_parameters=reset_parameters,
        tools=tools,
    )
