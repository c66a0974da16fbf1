"""The form for a dataset's name, roles, value scale and unit.

The Save button carries the values that the form rendered. Saving applies only the fields that differ from those, so a
stale form never reverts a change that was made in another tab.
"""

from collections.abc import Mapping
from typing import Any, cast

from dash import html

from nichelens.dashboard.components.inputs import NO_CHOICE
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_actions import edit_action
from nichelens.dashboard.framework.elements import Button, Container, FormGroup, Node, SelectField, TextField
from nichelens.dashboard.framework.registry import ActionResponse
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.scales import SCALE_TITLES, ValueScale
from nichelens.data.editing import units
from nichelens.data.editing.columns import change_roles, list_categorical_columns
from nichelens.data.editing.settings import change_description, change_missing_labels, change_scale
from nichelens.data.editing.transactions import Proposal, ReviewCallback, commit_edit
from nichelens.data.readers.common.metadata import ROLE_HELP
from nichelens.data.runtime.errors import NichelensError

FIELD_TITLES = {
    "name": "Name",
    "description": "Description",
    **{role: role.capitalize() for role in ROLE_HELP},
    "missing-labels": "Values that mean no label",
    "values": "Value scale",
    "um-per-unit": "Micrometres per unit",
    "position-scale": "Scale factor for the coordinates",
}


def get_form_values(dataset: Dataset) -> dict[str, str]:
    """Return the text of each field that the form has for this dataset."""
    missing_names = dataset.get_column(dataset.roles.label).missing_names if dataset.roles.label else []
    values = {"name": dataset.name, "description": dataset.manifest.description}
    values |= {role: column or "" for role, column in dataset.roles.to_dict().items()}
    values |= {"missing-labels": "\n".join(missing_names), "values": dataset.scale}
    if dataset.is_spatial and units.get_import_factor(dataset):
        um_per_unit = units.get_um_per_unit(dataset)
        values["um-per-unit"] = f"{um_per_unit:.6g}" if um_per_unit else ""
    elif dataset.is_spatial:
        values["position-scale"] = f"{dataset.position_scale:.6g}" if dataset.manifest.unit else ""
    return values


def render_settings_form(dataset: Dataset) -> Node:
    values = get_form_values(dataset)

    def render_text_field(key: str, *, placeholder: str = "", line_count: int = 1) -> Node:
        return TextField(
            f"{key}-{dataset.id}", FIELD_TITLES[key], values[key], placeholder=placeholder, line_count=line_count
        )

    def render_select_field(key: str, choices: Mapping[Any, str], tooltip: str) -> Node:
        return SelectField(
            f"{key}-{dataset.id}", FIELD_TITLES[key], values[key] or NO_CHOICE, choices=choices, tooltip=tooltip
        )

    column_choices = {NO_CHOICE: "None"} | {name: name for name in list_categorical_columns(dataset)}
    unit_fields = [
        render_text_field(key, placeholder="Unknown") for key in ("um-per-unit", "position-scale") if key in values
    ]
    scale_field = render_select_field("values", SCALE_TITLES, "Fold changes depend on the scale of the values.")
    request = {"dataset": dataset.id, "shown": values}
    return FormGroup(
        [
            render_text_field("name"),
            render_text_field("description", line_count=3),
            *(render_select_field(role, column_choices, tooltip) for role, tooltip in ROLE_HELP.items()),
            render_text_field("missing-labels", line_count=2, placeholder="One per line"),
            scale_field if dataset.has_expression else None,
            *unit_fields,
            html.P(_describe_import_unit(dataset), className="muted small") if dataset.is_spatial else None,
            Container(
                Button("Save changes", variant="primary", action="save-dataset", argument=request),
                css_class="wide-buttons",
            ),
        ],
    )


def _describe_import_unit(dataset: Dataset) -> str:
    """Return the help text for the form's unit field."""
    import_factor = units.get_import_factor(dataset)
    if import_factor is None:
        return "Each section was converted to µm with a separate scale. This factor multiplies them all."
    text = f"This is the scale of the coordinates in the file. The import used {import_factor:.6g}."
    if units.is_compounded(dataset):
        return f"{text} A correction multiplied that by {dataset.position_scale:.6g}, so check the value above."
    return text


@edit_action("save-dataset")
def save_dataset(context: RequestContext, request: dict[str, Any], review: ReviewCallback) -> ActionResponse:
    dataset, rendered_values = context.library.dataset(request["dataset"]), request["shown"]
    submitted_values = {key: context.fields.get(f"{key}-{dataset.id}", value) for key, value in rendered_values.items()}
    submitted_values = {
        key: "" if value in (None, NO_CHOICE) else str(value) for key, value in submitted_values.items()
    }
    changed_values = {key: value for key, value in submitted_values.items() if value != rendered_values[key]}

    def propose_edit(latest: Dataset) -> Proposal:
        _validate_no_conflicts(get_form_values(latest), rendered_values, changed_values)
        return Proposal(_apply_fields(latest, rendered_values, changed_values))

    commit_edit(dataset, propose_edit, review)
    return ActionResponse(changes={"dataset": dataset.id})  # the URL may still have the old name


def _validate_no_conflicts(
    stored_values: Mapping[str, str], rendered_values: Mapping[str, str], changed_values: Mapping[str, str]
) -> None:
    """Raise NichelensError if a changed field was also set to another value after the form was rendered."""
    for key, value in changed_values.items():
        if stored_values.get(key) not in (rendered_values[key], value):
            raise NichelensError(
                f"Nothing was saved: {FIELD_TITLES.get(key, key)} was changed to {stored_values.get(key) or 'none'!r} "
                "in another tab or by someone else. Reload the page, then make your changes again."
            )


def _apply_fields(dataset: Dataset, rendered_values: Mapping[str, str], changed_values: Mapping[str, str]) -> Dataset:
    dataset = change_description(
        dataset, name=changed_values.get("name"), description=changed_values.get("description")
    )
    dataset = change_roles(dataset, **{role: changed_values.get(role) for role in ROLE_HELP})
    dataset = change_scale(dataset, cast(ValueScale, changed_values.get("values") or dataset.scale))
    if "missing-labels" in changed_values:
        old_names, new_names = (
            set(filter(None, texts["missing-labels"].splitlines())) for texts in (rendered_values, changed_values)
        )
        dataset = change_missing_labels(dataset, sorted(new_names - old_names), sorted(old_names - new_names))
    for key, change_unit in ("um-per-unit", units.change_um_per_unit), ("position-scale", units.change_position_scale):
        if key in changed_values:
            dataset = change_unit(dataset, _parse_factor(changed_values[key], FIELD_TITLES[key]))
    return dataset


def _parse_factor(text: str, title: str) -> float:
    try:
        return float(text.strip().replace(",", ".") or 0)
    except ValueError:
        raise NichelensError(f"Nothing was saved: {title} must be a number, not {text!r}.") from None
