"""Sidebar controls that the Colocalization, Niches and Genes pages share."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from nichelens.dashboard.figures.spatial.colocalization import MAX_HEATMAP_ENTRIES
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.style import escape_text
from nichelens.data.core.groups import Groups, compute_contingency_table, mask_groups
from nichelens.models.analysis.spatial.neighbours import estimate_radius
from nichelens.models.tasks.common.spatial_task import GroupBy

MIN_SUBPLOTS, MAX_SUBPLOTS = 3, 12  # bounds of the number of matrices that may be shown side by side
MAX_DEFAULT_SECTIONS = 6  # more are too small to read, so a map starts with one per condition
ONE_SECTION_PER_CONDITION, ALL_SECTIONS = "*examples", "*all"  # values of the query parameter `section`


def add_group_by_control(
    context: RequestContext, allowed: Sequence[GroupBy] = ("section", "replicate", "condition")
) -> GroupBy:
    """Add a choice among the `allowed` partitions that have more than one group in the dataset."""
    dataset = context.dataset
    partitions = {"section": dataset.sections, "replicate": dataset.replicates, "condition": dataset.conditions}
    choices = {by: f"By {by}" for by, groups in partitions.items() if by in allowed and groups and len(groups) > 1}
    if not choices:
        return "all"
    return cast(GroupBy, context.controls.add_select("by", "Split", {"all": "All cells together"} | choices))


def add_visible_groups_control(context: RequestContext, names: Sequence[str], n_rows: int) -> list[str]:
    """Add a choice of the groups to plot side by side. The more rows their matrices have, the fewer are allowed."""
    if len(names) < MIN_SUBPLOTS:
        return list(names)
    max_groups = int(np.clip(MAX_HEATMAP_ENTRIES // n_rows**2, MIN_SUBPLOTS, MAX_SUBPLOTS))
    placeholder = "All" if len(names) <= max_groups else f"The first {max_groups}"
    selected_names = context.controls.add_multiselect("only", "Show", names, placeholder=placeholder)
    return (selected_names or list(names))[:max_groups]


def add_neighbourhood_controls(context: RequestContext, k: int) -> dict[str, Any]:
    """Add controls for the options `layout`, `neighbours` and `radius` of a `NeighbourTask`, and return their values.

    The default is `k` neighbours, or a radius that holds about `k` cells.
    """
    layout_kind = context.controls.add_layout_select()
    if not add_radius_mode_control(context):
        neighbours = context.controls.add_number_input("neighbours", "Nearest cells", k, is_integer=True)
        return {"layout": layout_kind, "neighbours": neighbours, "radius": None}
    layout = context.dataset.layout(layout_kind)
    label = f"Radius ({layout.unit or 'units of the positions'})"
    radius = context.controls.add_number_input("radius", label, estimate_radius(layout, k))
    return {"layout": layout_kind, "neighbours": k, "radius": radius}


def add_radius_mode_control(context: RequestContext) -> bool:
    """Add a choice between neighbours by rank and by radius, and return whether radius is selected."""
    return context.controls.add_select("reach", "Neighbours by", {"rank": "Rank", "radius": "Radius"}) == "radius"


def get_selected_labels(context: RequestContext) -> Groups | None:
    """Return the cell types of the URL's `label` column, else the dataset's, or None if it has none yet."""
    dataset, column = context.dataset, context.url_state.get_text("label")
    if column not in dataset.columns or dataset.get_column(column).kind != "category":
        column = dataset.label_column
    return dataset.get_labels(column) if column else None


def add_cell_type_control(
    context: RequestContext, name: str, label: str, default: str = "", *, help: str = ""
) -> str | None:
    """Add a choice of one cell type, and return it, or None for all cells."""
    labels = get_selected_labels(context)
    choices = {"": "All cells"} | {type_name: type_name for type_name in (labels.names if labels else ())}
    return context.controls.add_select(name, label, choices, default, help=help) or None


def add_within_control(context: RequestContext, group_column: str | None) -> str | None:
    """Add a choice of the `cell_type` of a `TwoGroupTask`, unless `group_column` is the column of cell types itself."""
    label_column = context.dataset.label_column
    if label_column is None or group_column in (None, label_column):
        return None
    choices = {"": "All cells"} | {name: name for name in context.dataset.get_labels().names}
    help_text = "Restrict both groups to one cell type. Otherwise the result also reflects their composition."
    return context.controls.add_select("cell_type", "Within", choices, help=help_text, allow_radio=False) or None


def suggest_cell_type(context: RequestContext, labels: Groups) -> str:
    """Return the type whose fraction of the selected cells differs most between conditions, else the most abundant."""
    dataset = context.dataset
    labels = mask_groups(labels, dataset.get_selection(context.selection).mask)
    fraction_ranges = np.zeros(len(labels))
    if dataset.conditions and (counts := compute_contingency_table(dataset.conditions, labels)).any():
        counts = counts[counts.any(axis=1)]
        fraction_ranges = np.ptp(counts / counts.sum(axis=1, keepdims=True), axis=0)
    return labels.names[np.lexsort((labels.sizes, fraction_ranges))[-1]] if len(labels) else ""


def get_clicked_name(context: RequestContext, parameter: str, names: Sequence[str]) -> str | None:
    """Return the name that a click wrote into the query `parameter`, or None if it is not among `names`."""
    value = context.url_state.get_text(parameter)
    if value not in names:  # a click on a category axis reports the HTML-escaped name
        value = next((name for name in names if escape_text(name) == value), value)
    return context.controls.resolve_name(value, names)


def add_reference_control(context: RequestContext, labels: Groups, choices: Sequence[str]) -> list[str]:
    """Add a choice of the values that form the reference group. An empty choice means all other labelled cells."""
    is_fully_labelled = labels.codes.min() >= 0
    if context.selection:
        placeholder = "Other selected cells" if is_fully_labelled else "Other selected, labelled cells"
    else:
        placeholder = "All other cells" if is_fully_labelled else "Other labelled cells"
    return context.controls.add_multiselect("reference", "Reference", choices, placeholder=placeholder)


def add_section_control(
    context: RequestContext, sections: Groups, within: Groups | None = None, highlight: np.ndarray | None = None
) -> tuple[str | None, Groups | None]:
    """Add a choice of the sections on a map, and return the arguments `section` and `split` of `MapSpec.from_layout`.

    `within` is a single group of cells. The map is then limited to that group, and the choice to its sections. A
    condition's first section is replaced if it has no cell of the mask `highlight`, by the one with the most.
    """
    if within is not None:
        return _add_group_section_control(context, sections, within), within
    conditions = context.dataset.conditions
    choices, default = {ALL_SECTIONS: "All sections"} | {name: name for name in sections.names}, ALL_SECTIONS
    if conditions and len(sections) > len(conditions):
        choices = {ONE_SECTION_PER_CONDITION: "One of each condition"} | choices
        if len(sections) > MAX_DEFAULT_SECTIONS and not context.selection:
            default = ONE_SECTION_PER_CONDITION
    value = context.controls.add_select("section", "On the map", choices, default) if len(sections) > 1 else default
    if value == ONE_SECTION_PER_CONDITION and conditions:
        first_sections = (compute_contingency_table(conditions, sections) > 0).argmax(axis=1)
        if highlight is not None:
            counts = compute_contingency_table(mask_groups(conditions, highlight), sections)
            is_replaced = counts.any(axis=1) & (counts[np.arange(len(counts)), first_sections] == 0)
            first_sections = np.where(is_replaced, counts.argmax(axis=1), first_sections)
        return None, mask_groups(conditions, first_sections[conditions.codes] == sections.codes)
    if value == ALL_SECTIONS:
        return None, conditions if conditions and conditions.codes.min() >= 0 else None
    return value, None


def _add_group_section_control(context: RequestContext, sections: Groups, group: Groups) -> str | None:
    counts = compute_contingency_table(group, sections)[0]
    names = [name for name, count in zip(sections.names, counts, strict=True) if count]
    choices = {ALL_SECTIONS: f"All of {group.names[0]}"} | {name: name for name in names if len(names) > 1}
    value = context.controls.add_select("section", "On the map", choices, allow_radio=False)
    # A section of another group is not an error: it applies again once the group is cleared.
    context.controls.unmatched_values.pop("section", None)
    return None if value == ALL_SECTIONS else value
