"""The controls that select, split, flip and rotate the sections on the maps."""

from typing import Any

import numpy as np

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Inline
from nichelens.dashboard.framework.registry import register_action
from nichelens.data.core.dataset import Dataset, LayoutKind
from nichelens.data.core.groups import Groups
from nichelens.data.editing.orientation import orient_sections
from nichelens.data.runtime.errors import NichelensError

MAX_SPLIT_GROUPS = 200  # more facets would be too small to read
ESTIMATES_PARAMETER = "estimates"
ESTIMATES_HELP = (
    "Show each cell at its position of least expected error. Uncertain cells then gather between the regions where "
    "they may be, so the map is not a plausible tissue. Analyses are not affected."
)


def add_section_controls(context: RequestContext, layout_kind: LayoutKind | None) -> str | None:
    """Add the controls for the section, the point estimates and the orientation. Return the section, or None."""
    if not context.dataset.layout_kinds:
        return None
    controls, layout = context.controls, context.dataset.layout(layout_kind)
    names, section = layout.facets.names, add_section_select(context, layout_kind)
    if layout.point_estimates is not None:
        controls.add_switch(ESTIMATES_PARAMETER, "Point estimates", help=ESTIMATES_HELP)
    target = {"layout": layout.kind, "sections": [section] if section else list(names)}
    buttons = [
        Button("Flip", icon="symmetry-vertical", action="orient", argument=target | {"flip": True}),
        Button("90°", icon="arrow-clockwise", action="orient", argument=target | {"turn": 90}),
        Button("15°", icon="arrow-clockwise", action="orient", argument=target | {"turn": 15}),
    ]
    with controls.use_advanced_section():
        controls.add_element(Inline(buttons))
    return section


def add_section_select(context: RequestContext, layout_kind: LayoutKind | None) -> str | None:
    """Add a choice of the section if the layout has several. Return the section, or None for all."""
    names = context.dataset.layout(layout_kind).facets.names if context.dataset.layout_kinds else ()
    choices = {"": f"All {len(names)}"} | {name: name for name in names}
    return (context.controls.add_select("section", "Section", choices) or None) if len(names) > 1 else None


def fade_other_sections(
    dataset: Dataset, layout_kind: LayoutKind | None, section: str | None, highlight: np.ndarray | None
) -> tuple[np.ndarray | None, str]:
    """Return the opaque cells of an embedding of which `section` is chosen, and the suffix that says so in a title."""
    if section is None:
        return highlight, ""
    sections = dataset.layout(layout_kind).facets
    in_section = sections.codes == sections.names.index(section)
    return in_section if highlight is None else in_section & highlight, f" of {section}, other sections faded"


def add_split_control(context: RequestContext) -> Groups | None:
    """Add the control "Split by", and return the groups of its column."""
    with context.controls.use_advanced_section(not context.dataset.roles.condition):
        column = context.controls.add_column_select("split", "Split by", none_label="Nothing")
    split = context.dataset.get_labels(column) if column else None
    if split and len(split) > MAX_SPLIT_GROUPS:
        raise NichelensError(
            f"The column {column!r} has {len(split):,} groups, and a map can be split into {MAX_SPLIT_GROUPS} at most."
        )
    return split


@register_action("orient")
def change_orientation(context: RequestContext, request: dict[str, Any]) -> None:
    """Flip the `sections` of a `layout`, or rotate them clockwise by `turn` degrees."""
    flip, degrees = bool(request.get("flip")), int(request.get("turn", 0))
    orient_sections(context.dataset, request["layout"], request["sections"], flip=flip, degrees=degrees)
