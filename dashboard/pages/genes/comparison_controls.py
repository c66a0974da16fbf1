"""The controls for two groups of cells and a test, which the differential expression and enrichment tabs share."""

import re
from typing import Any

from dash import html

from nichelens.dashboard.components import spill_over
from nichelens.dashboard.components.spatial_controls import add_reference_control, add_within_control
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Notice
from nichelens.dashboard.pages.genes import cards
from nichelens.data.core.groups import mask_groups
from nichelens.data.core.imputed_genes import IMPUTED_SELECTION_NOTE
from nichelens.data.runtime.formatting import format_count
from nichelens.models.tasks.common.two_group_task import TwoGroupTask
from nichelens.models.tasks.denoise import Denoise
from nichelens.models.tasks.differential import Differential
from nichelens.models.tasks.lvm_de import LvmDe

# Values that name no real cell type, and so are not the default group.
PLACEHOLDER_LABEL_PATTERN = re.compile(r"un(label|known|assigned|classified|annotated)|other|n/?a$|nan$", re.IGNORECASE)
METHOD_HELP = (
    "The t-test and the Wilcoxon test compare normalised counts. "
    "lvm-DE gives the probability that resolVI's corrected expression changes by more than a minimum fold change, "
    "and needs a denoised dataset."
)
# The query parameters that define a comparison.
COMPARISON_PARAMETERS = sorted(
    {"between", "column", *(option.name for task in (Differential, LvmDe) for option in task.list_options())}
)


def add_comparison_controls(context: RequestContext) -> Differential | LvmDe:
    """Add the controls for the two groups and the test, and return the task with their values."""
    is_by_selection = _add_group_source_control(context) == "selections"
    group_options = _add_selection_summary(context) if is_by_selection else _add_value_controls(context)
    is_denoised = context.dataset.get_current_result(Denoise.name) is not None
    methods = cards.METHOD_LABELS | ({LvmDe.name: "lvm-DE"} if is_denoised else {})
    method = context.controls.add_select("method", "Test", methods, help=METHOD_HELP)
    spill_over_options = spill_over.add_source_control(context)
    if method == LvmDe.name:
        return add_task_form(context, LvmDe, **group_options, **spill_over_options)
    return add_task_form(context, Differential, method=method, **group_options, **spill_over_options)


def render_confounding_warnings(context: RequestContext, task: TwoGroupTask) -> list[Notice]:
    """Return a notice with a link to Compare if the groups come from different conditions or replicates."""
    button = Button("Open Compare", variant="link", page="compare")
    return [Notice([text, " ", button], variant="warning") for text in task.list_confounding_warnings(context.dataset)]


def _add_group_source_control(context: RequestContext) -> str:
    """Return whether the groups are "selections" or "values" of a column. There is a control only with a selection.

    By default the page's selection is the group. If the URL names a group, the selection restricts both groups instead.
    """
    has_group_selection = bool(context.url_state.get_text("group_selection"))
    if not has_group_selection and not context.selection:
        return "values"
    has_group_values = bool({"group", "column"} & set(context.url_state.query))
    default = "values" if has_group_values and not has_group_selection else "selections"
    choices = {"selections": "Selection", "values": "Labels"}
    return context.controls.add_select("between", "Groups from", choices, default)


def _add_selection_summary(context: RequestContext) -> dict[str, Any]:
    """Add the sizes of the selections in the URL to the sidebar, and return the task options that compare them."""
    group = context.url_state.get_text("group_selection") or context.selection
    reference = context.url_state.get_text("reference_selection")
    group_size, reference_size = (context.dataset.get_selection(key).mask.sum() for key in (group, reference))
    reference_text = format_count(reference_size, "reference cell") if reference else "all others"
    context.controls.add_element(
        html.P(f"{format_count(group_size, 'selected cell')} against {reference_text}.", className="muted")
    )
    if context.dataset.get_imputed_genes():  # a selection does not record how it was made
        context.controls.add_element(html.P(IMPUTED_SELECTION_NOTE, className="muted small"))
    return {
        "label": None,
        "group": (),
        "reference": (),
        "group_selection": group,
        "reference_selection": reference,
        "cell_type": None,
        "selection": None if context.selection in (group, reference) else context.selection,
    }


def _add_value_controls(context: RequestContext) -> dict[str, Any]:
    """Add choices of a column and of its values in each group, and return them as task options."""
    column = cards.add_label_column_control(context, "Column")
    labels = context.dataset.get_labels(column)
    sizes = mask_groups(labels, context.dataset.get_selection(context.selection).mask).sizes
    size_by_name = {name: size for name, size in zip(labels.names, sizes, strict=True) if size}
    names = list(size_by_name)
    ranked_names = sorted(names, key=lambda name: (bool(PLACEHOLDER_LABEL_PATTERN.match(name)), -size_by_name[name]))
    group = context.controls.add_multiselect("group", "Group", names, ranked_names[:1], placeholder="Choose")
    return {
        "label": column,
        "group": group,
        "reference": add_reference_control(context, labels, [name for name in names if name not in group]),
        "group_selection": None,
        "reference_selection": None,
        "cell_type": add_within_control(context, column),
    }
