"""Dash components for controls, whose values are stored in the URL, and for form fields, whose values are not."""

from collections.abc import Mapping
from typing import Any

import dash_bootstrap_components as dbc
from dash import dcc, html

from nichelens.dashboard.framework.control_records import (
    ColourControl,
    Control,
    GeneControl,
    MultiselectControl,
    NumberControl,
    SelectControl,
    SliderControl,
    SwitchControl,
)
from nichelens.dashboard.framework.elements import Choices, Field, SelectField, TextField

MAX_RADIO_CHOICES = 3
MAX_RADIO_CHARACTERS = 22  # of all labels together; more do not fit into the sidebar
NO_CHOICE = " "  # `dbc.Select` reserves "" for its placeholder; assets/navigation.js converts this value to ""
GENE_SUGGESTIONS_ID = "gene-suggestions"


def get_setting_id(name: str) -> dict[str, str]:
    """Return the id by which assets/forms.js recognizes the control of a query parameter."""
    return {"type": "setting", "name": name}


def to_options(choices: Choices) -> list[Any]:
    """Convert choices to the `options` of a Dash input."""
    labels = choices if isinstance(choices, Mapping) else dict(zip(choices, choices, strict=True))
    return [{"value": value, "label": label} for value, label in labels.items()]


def build_control(control: Control[Any]) -> html.Div | html.Label:
    """Return the input of a control, with its label and help tooltip."""
    if isinstance(control, SwitchControl):
        switch = dbc.Switch(get_setting_id(control.name), value=control.value, label=control.label)
        return html.Div(switch, title=control.help, className="control")
    help_icon = html.I(className="bi bi-info-circle") if control.help else None
    widget = _build_widget(control)
    children = [html.Span([control.label, help_icon], title=control.help or None), widget]
    # A <label> may contain only one input.
    if isinstance(widget, dbc.RadioItems | dcc.Dropdown | dcc.Slider | dcc.RangeSlider):
        attributes: dict[str, Any] = {"aria-label": control.label}
        return html.Div(children, className="control", role="group", **attributes)
    return html.Label(children, className="control")


def _build_widget(control: Control[Any]) -> Any:
    setting_id = get_setting_id(control.name)
    props: dict[str, Any] = {}
    match control:
        case SelectControl():
            return _build_select(control)
        case MultiselectControl():
            options = to_options(control.choices)
            return dcc.Dropdown(options, control.value, id=setting_id, multi=True, placeholder=control.placeholder)
        case SliderControl():
            props = {"id": setting_id, "value": control.value, "step": control.step, "marks": None}
            return (dcc.RangeSlider if isinstance(control.value, list) else dcc.Slider)(*control.bounds, **props)
        case ColourControl():
            props = {"type": "color"}
        case NumberControl():
            props = {"type": "number", "step": 1 if control.is_integer else "any"}
        case GeneControl():
            props = {"type": "search", "autocomplete": "off", "list": GENE_SUGGESTIONS_ID, "name": control.scope}
    return dbc.Input(
        setting_id, value=control.value, placeholder=control.placeholder, debounce=True, size="sm", **props
    )


def _build_select(control: SelectControl) -> dbc.RadioItems | dbc.Select:
    options, setting_id = to_options(control.choices), get_setting_id(control.name)
    label_length = sum(len(option["label"]) for option in options)
    if control.allow_radio and 1 < len(options) <= MAX_RADIO_CHOICES and label_length <= MAX_RADIO_CHARACTERS:
        return dbc.RadioItems(
            options,
            control.value,
            id=setting_id,
            className="segments",
            inputClassName="btn-check",
            labelClassName="segment",
        )
    options = [option | {"value": option["value"] or NO_CHOICE} for option in options]
    return dbc.Select(options, control.value or NO_CHOICE, id=setting_id, size="sm")


def build_field(field: Field) -> html.Label:
    """Return the input of a form field, with its label."""
    props: dict[str, Any] = {"id": {"type": "field", "name": field.name}, "value": field.value, "size": "sm"}
    match field:
        case SelectField():
            children = [html.Span(field.label, title=field.tooltip), dbc.Select(to_options(field.choices), **props)]
        case TextField(line_count=1):
            children = [html.Span(field.label), dbc.Input(placeholder=field.placeholder, **props)]
        case TextField():
            text_area = dbc.Textarea(placeholder=field.placeholder, rows=field.line_count, **props)
            children = [html.Span(field.label), text_area]
        case _:
            raise TypeError(f"No component is defined for {type(field).__name__}.")
    return html.Label(children, className="control")
