"""The sidebar section "Selection": the drag tool, a summary of the selected cells, and what can be done with them."""

from functools import lru_cache
from typing import cast

import numpy as np
from dash import html

from nichelens.dashboard.framework.cards import DragMode
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, FormGroup, Inline, TextField
from nichelens.dashboard.framework.url_state import QueryValue
from nichelens.dashboard.pages.explore.variables import CellVariable, get_count_layer
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import Groups
from nichelens.data.core.imputed_genes import IMPUTED_SELECTION_NOTE
from nichelens.data.core.layers import LayerName, SparseLayer
from nichelens.data.editing.labelling import compute_group_fingerprint
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.expression.differential import find_top_markers
from nichelens.models.tasks.common.spill_over_task import can_flag_spill_over

DRAG_MODES = {"lasso": "Lasso", "select": "Box", "pan": "Pan"}
DRAG_HELP = (
    "Scroll to zoom. To pan, drag with the right button or the space bar. A click on the legend selects a group."
)
COMBINE_MODES = {"": "Replaces it", "add": "Adds to it", "subtract": "Is taken from it", "intersect": "Intersects it"}
MAX_LISTED_TYPES = 5
MIN_LISTED_FRACTION = 0.005  # a smaller one would be displayed as 0%
MAX_LISTED_MARKERS = 8
SPILL_OVER_NOTE = "Not checked for spill-over. For flags, choose 'All markers'."


def add_selection_controls(context: RequestContext, variable: CellVariable) -> tuple[DragMode, np.ndarray | None]:
    """Return the drag mode, and the mask of the selected cells if there are any. `variable` colours the first map."""
    controls, dataset = context.controls, context.dataset
    controls.add_heading("Selection")
    drag_mode = cast(DragMode, controls.add_select("drag", "Drag to", DRAG_MODES, help=DRAG_HELP))
    mask = dataset.get_selection(context.selection).mask if context.selection else None
    group_name = None if mask is None else _find_equal_group(variable, mask)
    if mask is not None:
        controls.add_select("combine", "A new selection", COMBINE_MODES)
        is_one_type = group_name is not None and variable.column_name == dataset.label_column
        summary = [
            None if is_one_type else _render_composition(dataset, mask),
            html.P(IMPUTED_SELECTION_NOTE, className="muted small") if variable.is_imputed else None,
            _render_markers(context, mask) if dataset.has_expression else None,
            None if group_name is None else _render_rename_form(variable, group_name, f"Rename {group_name} to"),
            _render_selection_buttons(context),
        ]
        controls.add_element(Container(summary, id="selection-summary"))
    with controls.use_advanced_section():
        if variable.groups is not None and variable.column_name and group_name is None:
            renamed_group = controls.add_select("rename", "Rename a group", variable.groups.names)
            controls.add_element(_render_rename_form(variable, renamed_group, "New name"))
        elif variable.values is not None:
            controls.add_element(_render_range_form())
    return drag_mode, mask


def _find_equal_group(variable: CellVariable, mask: np.ndarray) -> str | None:
    """Return the group that consists of exactly the selected cells, as after a click on the legend."""
    groups = variable.groups
    if groups is None or not variable.column_name or (code := groups.codes[mask.argmax()]) < 0:
        return None
    return groups.names[code] if np.array_equal(groups.codes == code, mask) else None


def _render_rename_form(variable: CellVariable, group_name: str, label: str) -> FormGroup:
    assert variable.groups is not None
    fingerprint = compute_group_fingerprint(variable.groups, group_name)
    request = {"column": variable.column_name, "old": group_name, "fingerprint": fingerprint}
    return FormGroup([TextField("group-name", label), Button("Rename", action="rename-label", argument=request)])


def _render_range_form() -> FormGroup:
    return FormGroup(
        [
            TextField("from", "Select values from", placeholder="lowest"),
            TextField("to", "to", placeholder="highest"),
            Button("Select", action="select-range"),
        ]
    )


def _render_composition(dataset: Dataset, mask: np.ndarray) -> html.Div | None:
    """Return a bar for each of the most frequent cell types in the selection."""
    if not dataset.label_column:
        return None
    labels, colours = dataset.get_labels(), get_column_colours(dataset)
    fractions = Groups(labels.codes.compress(mask), labels.names).sizes / np.count_nonzero(mask)
    bars = [
        html.Div(
            [
                html.Span(name, title=name),
                html.Span(f"{fraction:.0%}"),
                html.I(style={"width": f"{fraction:.1%}", "background": colours[name]}),
            ],
            className="fraction-bar",
        )
        for fraction, name in sorted(zip(fractions, labels.names, strict=True), reverse=True)[:MAX_LISTED_TYPES]
        if fraction >= MIN_LISTED_FRACTION
    ]
    return html.Div([html.Span("Composition"), *bars], className="control")


@lru_cache(maxsize=32)
def _find_marker_indices(layer: SparseLayer, packed_mask: bytes) -> list[int]:
    """Return the gene indices of the top markers. The mask is passed as packed bits, which are hashable."""
    mask = np.unpackbits(np.frombuffer(packed_mask, np.uint8), count=layer.by_cell.shape[0]).view(bool)
    try:
        return find_top_markers(layer, mask, MAX_LISTED_MARKERS)["gene"].tolist()
    except NichelensError:
        return []  # one side has too few cells, or the values have no fold changes


def _render_markers(context: RequestContext, mask: np.ndarray) -> Container | None:
    layer_name: LayerName = "raw" if context.controls.values.get("layer", "raw") == "raw" else "corrected"
    layer = get_count_layer(context.dataset, layer_name)
    gene_names = context.dataset.genes["name"].iloc[_find_marker_indices(layer, np.packbits(mask).tobytes())]
    links = [Button(name, variant="link", changes={"colour": "gene", "gene": name}) for name in gene_names]
    if not links:
        return None
    title = f"Top markers ({layer_name})" if context.dataset.get_layers_result() else "Top markers"
    note = html.P(SPILL_OVER_NOTE, className="muted small mb-0") if can_flag_spill_over(context.dataset) else None
    return Container([html.Span(title), Container(links, css_class="gene-links"), note], css_class="control")


def _render_selection_buttons(context: RequestContext) -> Container:
    selection, reference = context.selection, context.url_state.get_text("kept")
    test_changes: dict[str, QueryValue] = {"tab": "de", "selection": None, "group_selection": selection}
    if reference and reference != selection:
        changes = test_changes | {"reference_selection": reference}
        reference_button = Button("Compare with reference", variant="primary", page="genes", changes=changes)
    else:
        reference_button = Button(
            "Set as reference",
            tooltip="Make these cells the reference group, then select others to compare with them",
            changes={"kept": selection, "selection": None},
        )
    expression_buttons = [
        Button("All markers", tooltip="Compare with all other cells", page="genes", changes=test_changes),
        reference_button,
        Button(
            "Sub-cluster",
            tooltip="Cluster and embed these cells on their own",
            changes={"focus": selection, "colour": "subclusters", "beside": "focus", "selection": None},
        ),
    ]
    export_button = Button("Export", tooltip="Download these cells as .h5ad", changes={"export": selection})
    buttons = [*expression_buttons, export_button] if context.dataset.has_expression else [export_button]
    if context.dataset.is_spatial:
        gallery_changes: dict[str, QueryValue] = {"tab": "gallery", "gallery-page": None}
        buttons.append(Button("Gallery", tooltip="See each of these cells in its tissue", changes=gallery_changes))
    exclude_tooltip = "Open Quality control, to exclude these cells from all analyses"
    buttons.append(Button("Exclude…", tooltip=exclude_tooltip, page="datasets", changes={"tab": "qc"}))
    buttons.append(Button("Annotate", tooltip="Split these cells, or move them to another group", page="annotate"))
    label_form = FormGroup(
        [
            TextField("label-column", "Column", "my_labels"),
            TextField("label-name", "Name of these cells"),
            Button("Save", action="save-selection"),
        ]
    )
    details = Container([html.Summary("Save as a label"), label_form], tag="Details", css_class="fold")
    return Container([Inline(buttons), details])
