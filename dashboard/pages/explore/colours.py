"""Encode the selected variable as colours, with controls for the colormap and its limits."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nichelens.dashboard.maps.colormap import (
    ColourEncoding,
    encode_blend,
    encode_groups,
    encode_values,
)
from nichelens.dashboard.pages.explore.variables import CellVariable, VariableControls
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import Groups
from nichelens.data.core.layers import LayerName
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_number

COLORMAPS = {
    "": "Automatic",
    "Viridis": "Viridis",
    "Magma": "Magma",
    "Cividis": "Cividis",
    "Reds": "Reds",
    "RdBu_r": "Blue to red",
}


@dataclass(frozen=True, eq=False)
class EncodedVariable:
    """A variable of a dataset's cells, and its colours."""

    dataset: Dataset
    variable: CellVariable
    encoding: ColourEncoding

    @classmethod
    def from_no_variable(cls, dataset: Dataset) -> EncodedVariable:
        """Return grey cells without a legend."""
        no_groups = Groups(np.full(dataset.n_cells, -1, np.int32), ())
        return cls(dataset, CellVariable("cells"), replace(encode_groups("Group", no_groups), legend_entries=()))


def encode_variable(
    variable_controls: VariableControls, layer: LayerName, reference: EncodedVariable | None = None
) -> EncodedVariable:
    """Add the colour controls of one map, and encode the variable that they select.

    With `reference`, the default limits are those of that other map, so that the two are comparable.
    """
    variable = variable_controls.select_variable(layer)
    dataset = variable_controls.dataset  # includes any clusters that the variable needed
    if variable.groups is not None:
        colours = get_column_colours(dataset, variable.column_name) if variable.column_name in dataset.columns else None
        encoding = encode_groups(variable.title, variable.groups, colours)
    elif variable.value_pair is not None:
        reference_values = reference.variable.value_pair if reference else None
        encoding = encode_blend(variable.title, variable.pair_names, variable.value_pair, reference_values)
    else:
        encoding = _encode_continuous(variable_controls, variable, reference.encoding.limits if reference else None)
    return EncodedVariable(dataset, variable, encoding)


def _encode_continuous(
    variable_controls: VariableControls, variable: CellVariable, default_limits: tuple[float, float] | None
) -> ColourEncoding:
    assert variable.values is not None
    controls, prefix = variable_controls.context.controls, variable_controls.prefix
    encode = partial(encode_values, variable.title, variable.values, diverging=variable.diverging)
    default_encoding = encode(limits=default_limits)  # cached for a gene, and with it the quantiles
    assert default_encoding.limits is not None
    default_low, default_high = default_encoding.limits
    with controls.use_advanced_section():
        colormap = controls.add_select(f"{prefix}scale", "Colour scale", COLORMAPS) or None
        low = controls.add_number_input(f"{prefix}low", "Scale from", None, placeholder=format_number(default_low))
        high = controls.add_number_input(f"{prefix}high", "Scale to", None, placeholder=format_number(default_high))
    low, high = default_low if low is None else low, default_high if high is None else high
    if low >= high:
        raise NichelensError(f"“Scale from” ({low:g}) must be less than “Scale to” ({high:g}).")
    is_default = colormap is None and (low, high) == default_encoding.limits
    return default_encoding if is_default else encode(limits=(low, high), colormap=colormap)
