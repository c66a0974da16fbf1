"""The controls that determine which groups the page shows: those of a column, or the parts of a proposed split."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from nichelens.dashboard.components.integration import add_integration_control
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Inline
from nichelens.dashboard.framework.url_state import QueryValue
from nichelens.dashboard.pages.explore.sources import (
    RESOLUTION_HELP,
    SOURCE_HELP,
    SOURCE_LABELS,
    add_cluster_source_control,
)
from nichelens.dashboard.pages.explore.variables import COLUMN_PREFIX, get_count_layer
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import MISSING_GROUP_NAME, Groups
from nichelens.data.core.layers import SparseLayer
from nichelens.data.core.palette import MISSING_COLOUR
from nichelens.data.editing import splitting
from nichelens.data.editing.labelling import get_editable_groups, list_overlapping_groups
from nichelens.data.editing.relabelling import find_target_column, iter_new_colours
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.hashing import compute_digest
from nichelens.models.analysis.expression.top_markers import rank_group_markers
from nichelens.models.framework.task import Task
from nichelens.models.tasks.clusters import Clusters, Subclusters
from nichelens.models.tasks.umap import SelectionUmap, Umap

CLUSTERS_CHOICE = "clusters"  # the value of the query parameter `labels` that is no column
MAX_GROUPS = 10_000  # a column with more values holds ids
N_RANKED_MARKERS = 6
SPLIT_LABELS = {"subclusters": "Sub-clusters", "gene": "A gene threshold", "column": "Another column"}
# The query parameters that end a proposed split.
END_SPLIT: dict[str, QueryValue] = dict.fromkeys(("focus", "split-by", "split-gene", "threshold", "find"))


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupView:
    """The groups that the table, the maps and the dot plot show.

    Attributes
    ----------
    column, column_groups
        The column that is annotated, and its `get_editable_groups`.
    split
        The proposed split, if there is one. Its parts are then shown instead of `column_groups`.
    colours
        The colour of each displayed group.
    layer
        The counts for markers and thresholds, or None if the dataset has no expression.
    umap_task
        The embedding of the displayed cells.
    """

    column: str
    column_groups: Groups
    split: splitting.Split | None
    colours: dict[str, str]
    layer: SparseLayer | None
    umap_task: Task

    @property
    def groups(self) -> Groups:
        return self.split.parts if self.split else self.column_groups

    @cached_property
    def title(self) -> str:
        if self.split is None:
            return self.column
        parents = list_overlapping_groups(self.column_groups, self.split.parts.codes >= 0)
        return f"{' and '.join(parents) if len(parents) <= 2 else format_count(len(parents), 'group')}, split"

    def rank_markers(self) -> list[list[int]]:
        """Return the indices of the top marker genes of each displayed group."""
        if self.layer is None or self.layer.scale == "scaled":
            return [[] for _ in self.groups.names]
        # The key lacks the names, so that a rename needs no new ranking.
        return _rank_markers(self.layer, GroupsKey(compute_digest(self.groups.codes), self.groups))


@dataclass(frozen=True)
class GroupsKey:
    """Makes groups hashable by their content, because every hover and click renders the page again."""

    fingerprint: str
    groups: Groups = field(compare=False)


@lru_cache(maxsize=16)
def _rank_markers(layer: SparseLayer, key: GroupsKey) -> list[list[int]]:
    return rank_group_markers(layer, key.groups, N_RANKED_MARKERS)


def add_view_controls(context: RequestContext) -> GroupView:
    """Add the controls for the column, its clustering and any proposed split, and return what they select."""
    column, umap_task = _add_column_controls(context)
    dataset, layer = context.dataset, None
    if dataset.has_expression:
        layer = get_count_layer(dataset, context.controls.add_layer_select(("raw", "corrected")))
    groups, split = get_editable_groups(dataset, column), None
    if len(groups) > MAX_GROUPS:
        raise NichelensError(
            f"The column {column!r} has {len(groups):,} groups, and this page lists up to {MAX_GROUPS:,}."
        )
    if focus := context.url_state.get_text("focus"):
        split, selection_umap = _add_split_controls(context, column, groups, focus, layer)
        target = find_target_column(dataset, column)
        new_colours = iter_new_colours(dataset, target if target in dataset.columns else column)
        colours, umap_task = dict(zip(split.parts.names, new_colours, strict=False)), selection_umap or umap_task
    else:
        colours = {MISSING_GROUP_NAME: MISSING_COLOUR} | get_column_colours(dataset, column)
    return GroupView(
        column=column, column_groups=groups, split=split, colours=colours, layer=layer, umap_task=umap_task
    )


def _add_column_controls(context: RequestContext) -> tuple[str, Task]:
    """Return the name of the selected column, and the UMAP that goes with it. Clusters are computed if necessary."""
    dataset, controls = context.dataset, context.controls
    choices = {CLUSTERS_CHOICE: "Clusters"} if dataset.has_expression else {}
    choices |= {
        COLUMN_PREFIX + name: f"{name} (cell types)" if name == dataset.roles.label else name
        for name, column in dataset.columns.items()
        if column.kind == "category" and column.source_task != Clusters.name
    }
    if not choices:
        raise NichelensError(f"{dataset.name} has neither expression to cluster nor a categorical column.")
    default = COLUMN_PREFIX + (dataset.label_column or "")
    choice = controls.add_select("labels", "Groups", choices, default, allow_radio=False)
    if choice != CLUSTERS_CHOICE:
        name = choice.removeprefix(COLUMN_PREFIX)
        if task_name := dataset.get_column(name).source_task:
            context.results.pinned_tasks.add(task_name)
            context.results.used += filter(None, [dataset.get_current_result(task_name)])
        return name, Umap(source=context.results.get_default_value(Umap, "source"))
    result = add_cluster_source_control(context, has_resolution=True)
    add_integration_control(context)
    context.results.used.append(result)
    return context.results.get_column_link(result, Clusters.column)[0], Umap(source=result.parameters["source"])


def _add_split_controls(
    context: RequestContext, column: str, groups: Groups, focus: str, layer: SparseLayer | None
) -> tuple[splitting.Split, SelectionUmap | None]:
    """Return the split of the selection `focus`, and for sub-clusters the UMAP of those cells."""
    dataset, controls = context.dataset, context.controls
    controls.add_heading("Split")
    controls.add_element(Inline([Button("Cancel the split", icon="x-lg", changes=END_SPLIT, css_class="mb-2")]))
    mask = dataset.get_selection(focus).mask
    method = controls.add_select("split-by", "Split by", SPLIT_LABELS if layer else {"column": SPLIT_LABELS["column"]})
    if method == "column" or layer is None:
        choices = [name for name, other in dataset.columns.items() if other.kind == "category" and name != column]
        if not choices:
            raise NichelensError(f"{dataset.name} has no other categorical column to split by.")
        other_name = controls.add_select("split-column", "Column", choices, allow_radio=False)
        if task_name := dataset.get_column(other_name).source_task:
            context.results.pinned_tasks.add(task_name)
        return splitting.split_by_column(groups, mask, dataset, other_name), None
    if method == "gene":
        return _add_gene_split_controls(context, groups, mask, layer), None
    resolution = controls.add_number_input(
        "focus-resolution", "Resolution", splitting.DEFAULT_SUBCLUSTER_RESOLUTION, help=RESOLUTION_HELP
    )
    source: Any = context.results.get_default_value(Subclusters, "source")
    if dataset.get_layers_result():
        source = controls.add_select("focus-source", "Sub-cluster on", SOURCE_LABELS, source, help=SOURCE_HELP)
    add_integration_control(context)
    result = context.results.get_or_compute(Subclusters(selection=focus, source=source, resolution=resolution))
    split = splitting.split_by_subclusters(context.dataset, groups, result)
    return split, SelectionUmap(selection=focus, source=source)


def _add_gene_split_controls(
    context: RequestContext, groups: Groups, mask: np.ndarray, layer: SparseLayer
) -> splitting.Split:
    gene = context.controls.add_gene_input("split-gene", "Gene", is_single=True)
    label = "Positive above (counts)" if layer.is_counts else "Positive above"
    threshold = context.controls.add_number_input("threshold", label, splitting.get_default_threshold(layer))
    if not gene:
        raise NichelensError("Type the gene to split by.")
    return splitting.split_by_gene(groups, mask, context.dataset, layer, gene, threshold)
