"""The controls and map layers for regions and distances, which the Regions and Compare pages share."""

import re
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

from nichelens.dashboard.components.spatial_controls import get_selected_labels
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import EmptyState, Node
from nichelens.dashboard.framework.region_versions import OUTLINES_PARAMETER
from nichelens.dashboard.maps.layers import LineLayer
from nichelens.dashboard.maps.outlines import build_outline_layers
from nichelens.data.core.groups import Groups
from nichelens.data.core.regions import read_region
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.regions.outlining import find_most_clustered_group
from nichelens.models.analysis.regions.tissue import Tissue
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.common.target_task import TargetTask

TUMOUR_PATTERN = re.compile(r"tumou?r|cancer|malignant|carcinoma|neoplas", re.IGNORECASE)
ASSOCIATED_PATTERN = re.compile(r"associated|infiltrat|non.?(tumo|malig)", re.IGNORECASE)  # as in "tumour-associated"
# The values of the query parameter `to`. The prefix keeps a region named "cells" distinct.
REGION_PREFIX, CELLS_VALUE = "region:", "cells"


def require_measured_positions(render_tab: Callable[[RequestContext], Node]) -> Callable[[RequestContext], Node]:
    """Decorate a tab so that it explains why it cannot use dissociated cells or their predicted positions."""

    @wraps(render_tab)
    def render_if_measured(context: RequestContext) -> Node:
        if context.dataset.is_spatial:
            return render_tab(context)
        text = (
            "Regions and distances need measured positions, because the error of a predicted position is larger than "
            "a margin. Choose a spatial dataset, or use Niches for mapped cells."
        )
        return EmptyState("No measured positions", text, icon="geo-alt")

    return render_if_measured


def get_cell_types(context: RequestContext) -> Groups:
    """Return the cell types that the URL selects. A dataset without any is clustered first."""
    if (labels := get_selected_labels(context)) is None:
        context.results.get_or_compute(Clusters())
        return context.dataset.get_labels()
    return labels


def suggest_groups(context: RequestContext, groups: Groups) -> list[str]:
    """Return the groups whose names denote tumour cells, else the group that is most clustered in space."""
    names = [name for name, size in zip(groups.names, groups.sizes, strict=True) if size]
    tumour_names = [name for name in names if TUMOUR_PATTERN.search(name) and not ASSOCIATED_PATTERN.search(name)]
    if 0 < len(tumour_names) < len(names):
        return tumour_names
    return [_find_most_clustered_group(Tissue.from_dataset(context.dataset), groups)] if names else []


def add_target_controls(context: RequestContext) -> dict[str, Any]:
    """Add the choice of a region or of cell types, and return the options of a `TargetTask` that name the target."""
    choices = {REGION_PREFIX + name: name for name in context.dataset.manifest.regions}
    choices[CELLS_VALUE] = "The nearest cell of a type"
    value = context.controls.add_select("to", "Distance to", choices, allow_radio=False)
    if value != CELLS_VALUE:
        return {"region": value.removeprefix(REGION_PREFIX), "target": (), "target_column": None}
    labels = get_cell_types(context)
    default = suggest_groups(context, labels)
    target = context.controls.add_multiselect("target", "Target cell types", labels.names, default)
    return {"region": None, "target": target or default, "target_column": None}


def add_edges_control(context: RequestContext, target_options: dict[str, Any]) -> tuple[float, ...]:
    """Add an input for the option `edges`, whose placeholder shows the default, and return the typed edges."""
    unit = context.dataset.manifest.unit or "units"
    text = context.controls.add_text_input(
        "edges",
        f"Band edges ({unit})",
        placeholder=", ".join(f"{edge:g}" for edge in TargetTask(**target_options).get_edges(context.dataset)),
        help="Increasing distances, with commas between them. Distances inside a region are negative.",
    )
    try:
        return tuple(float(item) for item in text.replace("\N{MINUS SIGN}", "-").split(",") if item.strip())
    except ValueError:
        raise NichelensError(f"Band edges takes numbers with commas between them, not {text!r}.") from None


def add_outline_control(context: RequestContext) -> None:
    """Add a choice of the regions that `build_selected_layers` outlines, if the dataset has any."""
    if names := list(context.dataset.manifest.regions):
        context.controls.add_multiselect(OUTLINES_PARAMETER, "Outline regions", names)


def build_selected_layers(context: RequestContext, section: str | None) -> list[LineLayer]:
    names = context.controls.values.get(OUTLINES_PARAMETER, ())
    return [layer for name in names for layer in build_region_layers(context, name, section)]


def build_region_layers(context: RequestContext, name: str | None, section: str | None = None) -> list[LineLayer]:
    """Return the outlines of the region `name` for a map of the measured positions, or none if `name` is None."""
    if name is None:
        return []
    outlines = read_region(context.dataset, name).outlines
    return build_outline_layers(context.dataset, outlines, context.screen.text_colour, section=section)


_find_most_clustered_group = lru_cache(maxsize=16)(find_most_clustered_group)
