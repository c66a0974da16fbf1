"""The Cell-cell communication tab: a table of ligand-receptor pairs, with a map and a chord diagram."""

from functools import partial

import numpy as np
import pandas as pd

from nichelens.dashboard.components.job_status import render_when_ready
from nichelens.dashboard.components.spatial_cards import render_layer_badges, require_positions
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.genes.chord import plot_chord_diagram
from nichelens.dashboard.framework.cards import FigureSpec, TableDownload, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Badge, Container, EmptyState, Node, Row
from nichelens.dashboard.framework.gene_values import get_log_expression
from nichelens.dashboard.maps.colormap import ColourEncoding, encode_blend, encode_values
from nichelens.dashboard.pages.genes import cards
from nichelens.dashboard.pages.genes.resources import render_missing_resource, select_resource
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.results import Result
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.tasks.ligand_receptor import (
    FDR_THRESHOLD,
    SCORE_COLUMN,
    LigandReceptor,
    LigandReceptorOutput,
    LocalLigandReceptor,
    LocalLigandReceptorOutput,
)

MAP_WIDTH_FRACTION = 0.53
BLEND_LEGEND_PX = 26
COMBINED_PAIRS_VALUE = "*"  # the value of the `pair` control that combines the top significant pairs
MAX_COMBINED_PAIRS = 20
MAX_LISTED_PAIRS = 200  # in the `pair` control; any other pair can be selected in the table
MIN_COLOURED_SCORE = 1
TABLE_HEADERS = {
    "ligand": "Ligand",
    "receptor": "Receptor",
    "pathway": "Pathway",
    "moran_r": "Moran's R",
    "z_score": "z",
    "q_value": "q",
    "ligand_share": "Ligand fraction",
    "receptor_share": "Receptor fraction",
}
INTERPRETATION_NOTE = (
    "Spatial co-expression suggests signalling but does not demonstrate it. The Compare page tests these scores "
    "between conditions."
)


@require_positions
def render_communication_tab(context: RequestContext) -> Node:
    if empty_state := render_missing_resource(context, "pairs"):
        return empty_state
    task = add_task_form(context, LigandReceptor, resource=select_resource(context, "pairs"))
    result = context.results.get_or_compute(task)
    pair_table = cards.load_output(LigandReceptorOutput, result).pair_table
    significant_pairs = pair_table["pair"][pair_table["q_value"] < FDR_THRESHOLD].tolist()
    title, pair_names = _add_pair_control(context, pair_table["pair"], significant_pairs[:MAX_COMBINED_PAIRS])
    details_height, table_height = cards.get_row_heights(context, 0.65, reserved_px=6)
    details = render_when_ready(
        context, partial(_render_pair_details, context, task, title, pair_names, details_height)
    )
    has_pathways = any(pair_table["pathway"])
    table = TableSpec(
        "pairs",
        f"{len(significant_pairs):,} of {format_count(len(pair_table), 'pair')} at q < {FDR_THRESHOLD}",
        pair_table,
        headers={column: header for column, header in TABLE_HEADERS.items() if column != "pathway" or has_pathways},
        height=table_height,
        click_parameters={"pair": "pair"},
        subject=["pairs"],
    )
    return [Container(details, id="pair-details"), table, cards.render_footnote(*result.notes, INTERPRETATION_NOTE)]


def _add_pair_control(
    context: RequestContext, ranked_pairs: pd.Series, top_pairs: list[str]
) -> tuple[str, tuple[str, ...]]:
    """Return the title and the pair names of the selection, which is one pair or all of `top_pairs`."""
    is_listed = (np.arange(len(ranked_pairs)) < MAX_LISTED_PAIRS) | (ranked_pairs == context.url_state.get_text("pair"))
    labels = (
        {COMBINED_PAIRS_VALUE: f"Top {format_count(len(top_pairs), 'pair')} combined"} if len(top_pairs) > 1 else {}
    )
    labels |= {name: name for name in ranked_pairs[is_listed]}
    selected = context.controls.add_select("pair", "Pair", labels, help="You can also click a row of the table.")
    return labels[selected], tuple(top_pairs) if selected == COMBINED_PAIRS_VALUE else (selected,)


def _render_pair_details(
    context: RequestContext, task: LigandReceptor, title: str, pair_names: tuple[str, ...], height: int
) -> Row:
    """Render the map and the chord diagram of `pair_names`."""
    map_modes = {"score": "Score", "genes": "Both genes"}
    is_blend = len(pair_names) == 1 and context.controls.add_select("shows", "Colour by", map_modes) == "genes"
    map_renderer = cards.MapRenderer.from_controls(context, task.layout)
    label_column = cards.add_label_column_control(context)
    local_task = LocalLigandReceptor(**task.parameters, pair=pair_names, label=label_column)
    local_result = context.results.get_or_compute(local_task)
    cell_table = cards.load_output(LocalLigandReceptorOutput, local_result).cell_table
    scores = np.maximum(cell_table[SCORE_COLUMN].to_numpy(), 0)
    if is_blend:
        encoding, highlight = _encode_partners(context.dataset, task, pair_names[0]), None
    else:
        legend_title = f"Local Moran's R score, {task.layer}; cells below {MIN_COLOURED_SCORE} are grey"
        highlight = scores >= MIN_COLOURED_SCORE
        encoding = encode_values(legend_title, scores).restrict_to_cells(highlight)
    map_card = map_renderer.render_map(
        title,
        encoding,
        scores,
        highlight=highlight,
        height=height - BLEND_LEGEND_PX * is_blend,
        width_fraction=MAP_WIDTH_FRACTION,
        tools=[
            *render_layer_badges(task.layer),
            cards.render_explore_column_button(context, local_result, SCORE_COLUMN),
        ],
    )
    chord_card = _render_chord_diagram(context, local_result, title, height)
    return Row([map_card, chord_card], widths=[MAP_WIDTH_FRACTION, 1 - MAP_WIDTH_FRACTION])


def _encode_partners(dataset: Dataset, task: LigandReceptor, pair_name: str) -> ColourEncoding:
    """Blend the expression of the pair's ligand and receptor, each averaged over its subunits."""
    expression = NormalizedLayer(dataset.sparse_layer(task.layer), np.ones(dataset.n_cells, bool))
    pair = task.get_measured_pairs(dataset).set_index("pair").loc[pair_name]
    ligand_values, receptor_values = (
        np.mean([get_log_expression(expression, gene_index) for gene_index in pair[column]], axis=0)
        for column in ("ligands", "receptors")
    )
    return encode_blend(pair_name, (pair["ligand"], pair["receptor"]), (ligand_values, receptor_values))


def _render_chord_diagram(context: RequestContext, local_result: Result, title: str, height: int) -> Node:
    output, parameters = cards.load_output(LocalLigandReceptorOutput, local_result), local_result.parameters
    flow_table, layout_kind = output.flow_table, output.layout_kind
    if flow_table.empty:
        return EmptyState("No signal between cell types", "No labelled neighbours express this ligand and receptor.")
    badges = [Badge("Predicted", "model")] if layout_kind == "predicted" else []
    return FigureSpec(
        "chord",
        cards.format_title(context, f"{title}, by cell type", parameters["layer"], f"{layout_kind} positions"),
        partial(plot_chord_diagram, flow_table, get_column_colours(context.dataset, parameters["label"])),
        height=height - cards.CAPTION_PX,
        caption="Each ribbon has the sender's colour and points at the receiver.",
        tools=[*badges, TableDownload(TableSpec("flows", "Flows", flow_table))],
    )
