"""The layout of the Explore page: status messages, one or two maps with their legends, and the cell inspector."""

from functools import partial

import numpy as np
from dash import html

from nichelens.dashboard.components.double_positives import render_double_positive_button
from nichelens.dashboard.components.export_controls import add_export_controls
from nichelens.dashboard.components.job_status import render_when_ready
from nichelens.dashboard.components.legends import render_legend
from nichelens.dashboard.components.reference_agreement import render_agreement_notice
from nichelens.dashboard.components.region_controls import add_outline_control
from nichelens.dashboard.components.tissue_legend import LEGEND_LINE_HEIGHT_PX, count_legend_lines
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, Node, Notice, Row, Stack
from nichelens.dashboard.framework.registry import Page, Tab
from nichelens.dashboard.framework.screen import MIN_FIGURE_WIDTH_PX
from nichelens.dashboard.maps.colormap import ColourEncoding
from nichelens.dashboard.pages.explore import selection_actions  # noqa: F401  (registers its actions)
from nichelens.dashboard.pages.explore.colours import EncodedVariable, encode_variable
from nichelens.dashboard.pages.explore.gallery import GALLERY_TAB
from nichelens.dashboard.pages.explore.inspected_cell import add_cell_control
from nichelens.dashboard.pages.explore.inspector import PANEL_WIDTH_PX, render_inspector
from nichelens.dashboard.pages.explore.maps import MapPair, find_reference, list_second_maps
from nichelens.dashboard.pages.explore.sections import add_section_controls, add_split_control
from nichelens.dashboard.pages.explore.selection import add_selection_controls
from nichelens.dashboard.pages.explore.sources import (
    add_focus_source_control,
    add_umap_source_control,
    clear_cluster_source,
)
from nichelens.dashboard.pages.explore.variables import VariableControls
from nichelens.data.core.layers import LayerName
from nichelens.models.imputation.output import ImputeOutput
from nichelens.models.tasks.umap import Umap

MIN_POINT_SIZE = 0.2
MAX_POINT_SIZE = 4
TRUE_COUNTS_COLUMN = "resolvi_true_counts"

# Estimates of the space that the parts of the page take, so that the maps fill the rest of the window.
CAPTION_HEIGHT_PX = 26  # which these maps gain, because they have no caption
MESSAGE_HEIGHT_PX = 54
LEGEND_PADDING_PX = 22
MAX_LEGEND_LINES = 5  # a longer legend scrolls


def render_explore_tab(context: RequestContext) -> Node:
    controls, messages = context.controls, list[Node]()
    layout_kind, layer = controls.add_layout_select(), controls.add_layer_select()
    url_update = add_focus_source_control(context)
    first_controls = VariableControls(context, "", layout_kind)
    first = _encode_when_ready(first_controls, layer, messages)
    if first.variable.value_pair is not None:
        gene_names = [controls.values[name].strip() for name in ("gene", "gene2")]
        button = render_double_positive_button(context.dataset, gene_names, "detected")
        controls.add_element(button and Container(button, css_class="control"))
    section, split = add_section_controls(context, layout_kind), add_split_control(context)
    add_outline_control(context)

    controls.add_heading("Second map")
    second_labels = list_second_maps(context, layout_kind)
    second_kind = controls.add_select("beside", "Show", second_labels)
    umap_task = add_umap_source_control(context) if second_kind == "umap" else Umap(source="resolvi")
    second = _encode_second_map(second_kind, first_controls, first, layer, messages)

    messages += _render_imputation_warnings(first, second)

    drag_mode, selection_mask = add_selection_controls(context, first.variable)
    point_size = _add_point_size_control(context, messages)
    highlight = _add_min_counts_control(context, selection_mask)
    cell = add_cell_control(context, messages)
    if context.url_state.get_text("export"):
        messages.append(render_when_ready(context, partial(_render_export_link, context)))

    legends, legend_height = _render_legends(context, first, second, PANEL_WIDTH_PX if cell else 0)
    pair = MapPair(
        context=context,
        second_kind=second_kind,
        umap_task=umap_task,
        layout_kind=layout_kind,
        section=section,
        split=split,
        highlight=highlight,
        point_size=point_size,
        drag_mode=drag_mode,
        cell=cell,
        height=context.screen.get_body_height() + CAPTION_HEIGHT_PX - legend_height - MESSAGE_HEIGHT_PX * len(messages),
    )
    first_map = render_when_ready(context, partial(pair.render_first_map, first))
    columns = [Container(first_map, id="first-map", css_class="fill")]
    if second_kind != "none":
        second_map = render_when_ready(context, partial(pair.render_second_map, second_labels[second_kind], second))
        columns.append(Container(second_map, id="second-map", css_class="fill"))
    message_box = Container(Stack(messages), id="messages", css_class="compact", hidden=not messages)
    inspector = render_inspector(context, cell, first.encoding)
    body = Container([Stack([message_box, Row(columns), legends]), inspector], css_class="with-inspector")
    return [url_update, clear_cluster_source(context), body]


def _encode_when_ready(
    variable_controls: VariableControls,
    layer: LayerName,
    messages: list[Node],
    reference: EncodedVariable | None = None,
) -> EncodedVariable:
    """Encode the selected variable. If it is invalid or needs a job, add to `messages` and return grey cells."""
    encoded = render_when_ready(
        variable_controls.context, partial(encode_variable, variable_controls, layer, reference)
    )
    if isinstance(encoded, EncodedVariable):
        return encoded
    messages.append(encoded)
    return EncodedVariable.from_no_variable(variable_controls.dataset)


def _encode_second_map(
    kind: str, first_controls: VariableControls, first: EncodedVariable, layer: LayerName, messages: list[Node]
) -> EncodedVariable:
    context = first_controls.context
    if kind == "raw":  # the first map's variable and limits; that map has already reported any problem
        with context.controls.suppress_elements():
            second = _encode_when_ready(first_controls, "corrected" if layer == "raw" else "raw", [], reference=first)
        if first.variable.layer == second.variable.layer and not messages:
            button = Button("Colour by a gene", variant="link", css_class="py-0", changes={"colour": "gene"})
            messages.append(
                Notice(["Both maps are equal, because this colouring does not depend on the layer. ", button])
            )
        return second
    if kind == "reference" and (reference := find_reference(context.dataset)):
        return _encode_when_ready(VariableControls(context, "second-", None, reference), "raw", messages)
    if kind != "none" and context.controls.add_switch("apart", "Colour it separately", kind == "tissue"):
        second_controls = VariableControls(context, "second-", first_controls.layout)
        return _encode_when_ready(second_controls, layer, messages)
    return first


def _render_imputation_warnings(*variables: EncodedVariable) -> list[Notice]:
    """Return a notice if a map shows an imputed gene whose reference does not clearly match the dataset."""
    sources = filter(
        None, (encoded.dataset.get_imputed_genes() for encoded in variables if encoded.variable.is_imputed)
    )
    outputs = [ImputeOutput.from_result(source.result) for source in dict.fromkeys(sources)]
    return [
        render_agreement_notice(output.reference_name, output.agreement)
        for output in outputs
        if output.agreement.level != "strong"
    ]


def _add_point_size_control(context: RequestContext, messages: list[Node]) -> float:
    with context.controls.use_advanced_section():
        requested_size = context.controls.add_number_input("dots", "Dot size", 1)
    point_size = min(max(requested_size, MIN_POINT_SIZE), MAX_POINT_SIZE)
    if point_size != requested_size:
        problem = f"Dot size must be from {MIN_POINT_SIZE} to {MAX_POINT_SIZE}, not {requested_size}."
        messages.append(Notice(f"{problem} The maps use {point_size}.", variant="bad"))
    return point_size


def _add_min_counts_control(context: RequestContext, highlight: np.ndarray | None) -> np.ndarray | None:
    """Return `highlight` without the cells that have fewer true counts than the control's value."""
    if TRUE_COUNTS_COLUMN not in context.dataset.columns:
        return highlight
    with context.controls.use_advanced_section():
        label = "Fade cells with fewer true counts than"
        min_counts = context.controls.add_number_input("least", label, None, placeholder="No limit")
    if min_counts is None:
        return highlight
    has_min_counts = context.dataset.get_column(TRUE_COUNTS_COLUMN).numeric_values >= min_counts
    return has_min_counts if highlight is None else has_min_counts & highlight


def _render_export_link(context: RequestContext) -> Notice:
    task = add_export_controls(context, context.dataset, context.url_state.get_text("export"))
    result = context.results.get_or_compute(task)
    link = html.A("Download the selected cells (.h5ad)", href=f"_download/{result.key}", download="")
    return Notice([link, " ", Button("Close", variant="link", changes={"export": None})], variant="good")


def _render_legends(
    context: RequestContext, first: EncodedVariable, second: EncodedVariable, inspector_width_px: int
) -> tuple[Container, int]:
    """Return one legend for each map, or one for both if they are equal, and their height in pixels."""
    distinct = [first] if first.encoding.legend_key == second.encoding.legend_key else [first, second]
    width = max(context.screen.get_body_width() - inspector_width_px, MIN_FIGURE_WIDTH_PX) // len(distinct)
    height = max(_estimate_legend_height(encoded.encoding, width) for encoded in distinct)
    legends = []
    for encoded in distinct:
        column_name = encoded.variable.column_name if encoded.dataset.id == context.dataset.id else None
        legends.append(
            Container(render_legend(encoded.encoding, selectable_column=column_name), css_class="legend-bar")
        )
    return Container(Row(legends), id="legends", hidden=not height), height


def _estimate_legend_height(encoding: ColourEncoding, width: int) -> int:
    if not encoding.legend_entries:
        return 0
    line_count = count_legend_lines((len(entry.name) for entry in encoding.legend_entries), width)
    return min(MAX_LEGEND_LINES, line_count) * LEGEND_LINE_HEIGHT_PX + LEGEND_PADDING_PX


PAGE = Page("explore", "Explore", icon="compass", order=30, tabs=[Tab("maps", "Maps", render_explore_tab), GALLERY_TAB])
