"""Show the most probable positions of a clicked cell on a map of predicted positions."""

import numpy as np

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.maps.layers import MarkerLayer
from nichelens.dashboard.shell.actions import PointerPosition, find_cell_at_pointer, get_map_spec
from nichelens.dashboard.style import UP_COLOUR
from nichelens.models.remap.output import LocateOutput

PICK_CELL_ACTION = "pick-cell"
MAX_DISC_SIZE_PX = 44  # the diameter at a probability of 1
CROSS_SIZE_PX = 11


@register_action(PICK_CELL_ACTION, changes_library=False)
def pick_cell(context: RequestContext, pointer: PointerPosition) -> ActionResponse:
    return ActionResponse(changes={"cell": find_cell_at_pointer(get_map_spec(context, pointer["name"]), pointer)})


def build_probability_layers(context: RequestContext, positions: np.ndarray) -> list[MarkerLayer]:
    """Return a cross at the picked cell's row of `positions`, and discs on its tiles with areas by probability."""
    dataset, number = context.dataset, context.url_state.get_number("cell")
    fit = dataset.get_current_result("locate")
    if fit is None or number is None or not 0 <= number < dataset.n_cells:
        return []
    output = LocateOutput.from_result(fit)
    all_centres, top_indices, top_probabilities = (
        output.tile_centres,
        output.top_tile_indices,
        output.top_tile_probabilities,
    )
    if all_centres is None or top_indices is None or top_probabilities is None:  # the model predicts no tiles
        return []
    cell_index, layout = int(number), dataset.layout("predicted")
    section_index = layout.facets.codes[cell_index]
    probabilities = top_probabilities[cell_index].astype(float)
    tile_centres = all_centres[top_indices[cell_index][probabilities > 0], :2]
    disc_sizes = MAX_DISC_SIZE_PX * np.sqrt(probabilities[probabilities > 0])
    position = positions[[cell_index], :2]
    return [
        MarkerLayer(tile_centres, section_index, colour=UP_COLOUR, size_px=disc_sizes, outline_colour="white"),
        MarkerLayer(position, section_index, colour=context.screen.text_colour, size_px=CROSS_SIZE_PX, symbol="x"),
    ]
