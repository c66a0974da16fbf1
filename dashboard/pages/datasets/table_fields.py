"""Display and override how the columns and rows of a plain table are imported."""

from collections.abc import Sequence

import pandas as pd

from nichelens.dashboard.framework.cards import TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.data.readers.common.field_roles import ROLE_OPTIONS, FieldRole
from nichelens.data.readers.common.import_options import NO_MATRIX

AUTO_LABEL = "Auto-detect"  # the choice that leaves an import option unset
OPTION_LABELS = {"expression": "Read as expression", "metadata": "Read as metadata", "ignore": "Ignore"}


def add_field_controls(context: RequestContext, fields: Sequence[FieldRole]) -> None:
    """Add a select for the id column, and a multi-select for each role that offers the fields with another role."""
    if not fields:
        return
    controls, url_state = context.controls, context.url_state
    controls.add_heading("Columns and rows")
    help_text = "With None, every column is metadata, and only analyses of cell types and positions are available."
    controls.add_select("matrix", "Expression", {"": AUTO_LABEL, NO_MATRIX: "None"}, help=help_text)
    column_choices = {field.name: field.name for field in fields if field.axis == "column"}
    controls.add_select("ids", "Id column", {"": AUTO_LABEL} | column_choices, allow_radio=False)
    overridden_names = {name for option in OPTION_LABELS for name in url_state.get_texts(option)}
    for option, label in OPTION_LABELS.items():
        candidate_names = [
            field.name
            for field in fields
            if field.role != ROLE_OPTIONS[option] and field.name not in overridden_names
            if option != "expression" or (field.reason != "text" and field.role != "gene symbol")
        ]
        choices = list(dict.fromkeys([*url_state.get_texts(option), *candidate_names]))
        controls.add_multiselect(option, label, choices, placeholder=AUTO_LABEL)


def render_field_table(fields: Sequence[FieldRole]) -> TableSpec:
    """List the role of each column, and of each row that is not expression. Expression columns come last."""
    listed_fields = [field for field in fields if field.axis == "column" or field.reason]
    rows = pd.DataFrame(sorted(listed_fields, key=lambda field: not field.reason))
    headers = {"name": "Name", "axis": "Column or row", "role": "Read as", "reason": "Evidence"}
    caption = 'Columns and rows that are not listed are read as expression. Change a role under "Columns and rows".'
    return TableSpec("fields", "Columns and rows", rows, headers=headers, height=260, caption=caption)
