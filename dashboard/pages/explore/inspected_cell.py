"""The cell that the URL names for the inspector: its choice by a click, and its marks on the maps."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from nichelens.dashboard.framework.cards import MapCard
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Node, Notice, UrlUpdate
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.framework.url_state import QueryValue
from nichelens.dashboard.maps.crops import ARROW_END, CASING_COLOUR, OVERLAY_COLOUR
from nichelens.dashboard.maps.layers import Layer, LineLayer, MarkerLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.shell.actions import PointerPosition, find_cell_at_pointer, get_map_spec
from nichelens.dashboard.style import UP_COLOUR
from nichelens.data.core.dataset import Dataset
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.resolvi.inspection import CellInspection, find_cell_index, inspect_cell

CELL_PARAMETER = "cell-id"
CENTRE_PARAMETER = "centre"  # a flag that zooms the tissue map to the cell, and is then replaced by that zoom
INSPECT_ACTION = "inspect-cell"
MAX_DONORS = 5
MIN_DONATED_COUNTS = 0.5  # a neighbour with less gets no arrow
ARROW_WIDTH_RANGE_PX = 1.0, 3.5
MARKER_SIZE_PX = 11
CENTRED_VIEW_SPACINGS = 10  # the side of the zoomed view, in distances between neighbouring cells


@dataclass(frozen=True, eq=False)
class InspectedCell:
    dataset: Dataset
    index: int

    @property
    def id(self) -> str:
        return self.dataset.cell_ids[self.index]

    @cached_property
    def position(self) -> np.ndarray | None:
        """The measured position, if the cell has one."""
        position = self.dataset.layout("measured").positions[self.index] if self.dataset.is_spatial else None
        return position if position is not None and np.isfinite(position[:2]).all() else None

    @cached_property
    def inspection(self) -> CellInspection | None:
        return inspect_cell(self.dataset, self.index) if self.dataset.has_expression else None

    @cached_property
    def donors(self) -> pd.DataFrame:
        """The first rows of `CellInspection.neighbours`, which get an arrow."""
        if self.inspection is None or (neighbours := self.inspection.neighbours) is None:
            return pd.DataFrame({"distance": [], "counts": []})
        return neighbours[neighbours["counts"] >= MIN_DONATED_COUNTS].head(MAX_DONORS)

    @property
    def arrow_widths_px(self) -> dict[int, float]:
        """The width of each donor's arrow, by its cell index."""
        counts = self.donors["counts"]
        widths = np.interp(counts, [0, max(counts, default=1)], ARROW_WIDTH_RANGE_PX)
        return dict(zip(counts.index.tolist(), widths.round(1).tolist(), strict=True))

    def mark_on_map(self, spec: MapSpec) -> MapSpec:
        """Return `spec` with a marker on the cell and, at measured positions, an arrow from each donor."""
        facets = spec.facets
        position, section_index = facets.positions[self.index, :2], int(facets.sections.codes[self.index])
        if not np.isfinite(position).all() or (facets.split and not spec.is_measured):  # it would be in every facet
            return spec
        layers: list[Layer] = []
        for index, width_px in self.arrow_widths_px.items() if spec.is_measured else ():
            origin = facets.positions[index, :2]
            points = np.array([origin, origin + ARROW_END * (position - origin)])
            layers.append(LineLayer(points, section_index, colour=UP_COLOUR, width_px=width_px, has_arrows=True))
        marker = MarkerLayer(
            position[None], section_index, colour=OVERLAY_COLOUR, size_px=MARKER_SIZE_PX, outline_colour=CASING_COLOUR
        )
        return replace(spec, layers=[*spec.layers, *layers, marker])


def zoom_to_cell(card: MapCard, cell: InspectedCell | None) -> MapCard:
    """Return `card` zoomed to `cell`, with the update that replaces `CENTRE_PARAMETER` in the URL by that zoom."""
    spec, grid, changes = card.spec, card.spec.grid, dict[str, QueryValue]({CENTRE_PARAMETER: None})
    if cell and len(points := np.flatnonzero(grid.cell_indices == cell.index)):
        x, y, radius = float(grid.x[points[0]]), float(grid.y[points[0]]), CENTRED_VIEW_SPACINGS * grid.cell_spacing / 2
        viewport = x - radius, x + radius, y - radius, y + radius
        spec = replace(spec, viewport=viewport)
        changes[card.zoom_parameter] = ",".join(f"{value:.7g}" for value in viewport)
        changes[f"{card.zoom_parameter}-of"] = grid.plane_id
    return replace(card, spec=spec, tools=[*card.tools, UrlUpdate(changes)])


def add_cell_control(context: RequestContext, messages: list[Node]) -> InspectedCell | None:
    """Add an input for a cell's id, and return that cell. An id that names none adds to `messages`."""
    with context.controls.use_advanced_section():
        help_text = "Or click a cell on a map."
        cell_id = context.controls.add_text_input(
            CELL_PARAMETER, "Inspect a cell", help=help_text, placeholder="Cell id"
        )
    if not cell_id.strip():
        return None
    try:
        return InspectedCell(context.dataset, find_cell_index(context.dataset, cell_id))
    except NichelensError as error:
        close_button = Button("Close", variant="link", css_class="py-0", changes={CELL_PARAMETER: None})
        messages.append(Notice([f"{error} ", close_button], variant="warning"))
        return None


@register_action(INSPECT_ACTION, changes_library=False)
def open_clicked_cell(context: RequestContext, pointer: PointerPosition) -> ActionResponse:
    """Open the inspector on the cell under the pointer. A click beside the cells closes it."""
    cell_index = find_cell_at_pointer(get_map_spec(context, pointer["name"]), pointer)
    return ActionResponse(
        changes={CELL_PARAMETER: None if cell_index is None else context.dataset.cell_ids[cell_index]}
    )
