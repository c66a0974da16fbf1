"""The Maps tab: tissue sections grouped by condition, on one colour scale."""

import numpy as np

from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Node
from nichelens.dashboard.maps.colormap import encode_groups, encode_values
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.pages.compare.cell_encodings import read_gene_expression
from nichelens.dashboard.pages.compare.design_controls import (
    add_role_controls,
    get_cell_type_names,
    get_condition_names,
)
from nichelens.dashboard.pages.compare.detail import group_cells_by_condition
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import Groups, select_groups
from nichelens.models.tasks.common.comparison import DesignTask

MAX_DEFAULT_SECTIONS = 30  # more are illegible, so the default is then one section per replicate


def render_maps_tab(context: RequestContext) -> Node:
    """Return the tissue map, coloured by cell type or by one gene."""
    controls, role_options = context.controls, add_role_controls(context)
    condition_names, type_names = get_condition_names(context, role_options), get_cell_type_names(context, role_options)
    dataset, layout = context.dataset, controls.add_layout_select()
    labels = dataset.get_labels(role_options["label"])
    gene = controls.add_gene_input(
        "gene",
        "Gene",
        help="All sections use one colour scale. Leave this empty to colour by cell type.",
        is_single=True,
    )
    if gene:
        gene_index = dataset.get_gene_index(gene)
        values, unit = read_gene_expression(dataset, gene_index, controls.add_layer_select(("raw", "corrected"), "raw"))
        encoding = encode_values(f"{gene} ({unit})", values)
    else:
        encoding = encode_groups("Cell type", labels, get_column_colours(dataset, role_options["label"]))
    highlight = dataset.get_selection(context.selection).mask
    if highlighted_types := controls.add_multiselect("only", "Highlight", type_names, placeholder="All cell types"):
        highlight = highlight & np.isin(labels.codes, [type_names.index(name) for name in highlighted_types])

    task, sections = DesignTask(**role_options), dataset.layout(layout).facets
    title = f"{gene or 'Cell types'} by condition, on one scale"
    if _add_sections_control(context, task, sections) == "largest":
        design = task.get_design(dataset)
        facets = group_cells_by_condition(design, sections, list(range(len(design))))
        title += ": each replicate's largest section"
    else:
        facets = select_groups(dataset.get_labels(task.get_condition_column(dataset)), list(condition_names))
    layers = [CellLayer(encoding, None if highlight.all() else highlight)]
    spec = MapSpec.from_layout(title, dataset, layers, layout=layout, split=facets)
    return render_map(context, "tissues", spec, width_fraction=1)


def _add_sections_control(context: RequestContext, task: DesignTask, sections: Groups) -> str:
    """Return "all" or "largest". The control is only added if there are more sections than replicates."""
    replicate_column = task.get_replicate_column(context.dataset)
    if replicate_column is None or len(context.dataset.get_labels(replicate_column)) >= len(sections):
        return "all"
    default = "largest" if len(sections) > MAX_DEFAULT_SECTIONS else "all"
    return context.controls.add_select("sections", "Sections", {"all": "All", "largest": "One per replicate"}, default)
