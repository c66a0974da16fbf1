"""Actions that select cells by group or by value, save a selection as a label, and rename a group."""

import numpy as np

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_actions import edit_action
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.pages.explore.variables import COLUMN_PREFIX, VariableControls
from nichelens.dashboard.shell.actions import update_selection
from nichelens.dashboard.shell.routing import render_tab
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.labelling import label_cells, rename_groups
from nichelens.data.editing.transactions import ReviewCallback
from nichelens.data.runtime.errors import NichelensError


@register_action("select-group", changes_library=False)
def select_group(context: RequestContext, group: tuple[str, str]) -> ActionResponse:
    """Select the cells of a (column name, group name) pair, or clear the selection if it already is those cells."""
    column_name, group_name = group
    groups = _get_displayed_dataset(context).get_column(column_name).groups
    mask = groups.codes == (groups.names.index(group_name) if group_name in groups.names else -1)
    if context.selection and np.array_equal(context.dataset.get_selection(context.selection).mask, mask):
        return ActionResponse(changes={"selection": None})
    return update_selection(context, mask)


@register_action("select-range", changes_library=False)
def select_range(context: RequestContext, _: None) -> ActionResponse:
    """Select the cells whose value on the first map is between the fields `from` and `to`."""
    low, high = _parse_limit(context, "from", -np.inf), _parse_limit(context, "to", np.inf)
    variable_controls = VariableControls(context, "", context.controls.add_layout_select())
    values = variable_controls.select_variable(context.controls.add_layer_select()).values
    return ActionResponse() if values is None else update_selection(context, (values >= low) & (values <= high))


@edit_action("save-selection")
def save_selection(context: RequestContext, _: None, review: ReviewCallback) -> ActionResponse:
    """Give the selected cells the label in the field `label-name`, in the column in the field `label-column`."""
    if not context.selection:
        raise NichelensError("Select some cells first.")
    column_name = (context.fields.get("label-column") or "").strip()
    label = context.fields.get("label-name") or ""
    mask = context.dataset.get_selection(context.selection).mask
    label_cells(context.dataset, column_name, label, mask, review=review)
    return ActionResponse(changes={"colour": COLUMN_PREFIX + column_name, "selection": None})


@edit_action("rename-label")
def rename_group(context: RequestContext, request: dict[str, str], review: ReviewCallback) -> ActionResponse:
    """Rename the group `request["old"]` of `request["column"]` to the text in the field `group-name`."""
    old_name, fingerprint = request["old"], request.get("fingerprint")
    _, column_name = rename_groups(
        _get_displayed_dataset(context),
        request["column"],
        {old_name: context.fields.get("group-name") or ""},
        expected_fingerprints={old_name: fingerprint} if fingerprint else None,
        review=review,
    )
    changes = {"colour": COLUMN_PREFIX + column_name, "selection": None}
    return ActionResponse(changes=changes, cleared_fields=["group-name"])


def _get_displayed_dataset(context: RequestContext) -> Dataset:
    """Return the dataset with its column of sub-clusters, which is unsaved and only added by rendering the tab."""
    if context.url_state.get_text("focus"):
        render_tab(context)
    return context.dataset


def _parse_limit(context: RequestContext, field_name: str, default: float) -> float:
    text = context.fields.get(field_name)
    try:
        return float(text) if text else default
    except ValueError:
        raise NichelensError(
            f"The limit {text!r} is not a number. Type numbers such as 1.5, or leave a box empty for no limit."
        ) from None
