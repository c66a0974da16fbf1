"""Actions that work on every page: the lasso and gene suggestions.

An action on a map renders the tab's element records, and builds no table or figure.
"""

from itertools import repeat
from typing import Any, NotRequired, TypedDict

import numpy as np
import pandas as pd

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.control_records import GeneScope
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.maps.rasterization import find_cell_at
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.shell.routing import render_tab
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.imputed_genes import IMPUTED_SUFFIX
from nichelens.data.runtime.errors import NichelensError

MAX_GENE_SUGGESTIONS = 12
STALE_PAGE_MESSAGE = "The page has changed since it was drawn. Try again."


class GeneQuery(TypedDict):
    """The text of a gene input after its last comma, and the genes that the input accepts."""

    text: str
    scope: GeneScope


class PointerPosition(TypedDict):
    """The name of a map, and a position and a search distance in the coordinates of the plane that it shows."""

    name: str
    plane: NotRequired[str]
    x: float
    y: float
    max_distance: float


def get_map_spec(context: RequestContext, name: str) -> MapSpec:
    """Return what the tab's map `name` shows."""
    card = render_tab(context).maps.get(name)
    if card is None:
        raise NichelensError(STALE_PAGE_MESSAGE)
    return card.spec


def is_same_plane(spec: MapSpec, plane_id: str | None) -> bool:
    """Return False if the map has been flipped, rotated or filtered since it had `plane_id`, as in another tab."""
    return plane_id in (None, spec.grid.plane_id)


def require_same_plane(spec: MapSpec, plane_id: str | None) -> None:
    """Raise NichelensError unless `is_same_plane`, because coordinates on another plane would select other cells."""
    if not is_same_plane(spec, plane_id):
        raise NichelensError(STALE_PAGE_MESSAGE)


def find_cell_at_pointer(spec: MapSpec, pointer: PointerPosition) -> int | None:
    require_same_plane(spec, pointer.get("plane"))
    return find_cell_at(spec, pointer["x"], pointer["y"], pointer["max_distance"])


@register_action("lasso", changes_library=False)
def select_polygon(context: RequestContext, lasso: dict[str, Any]) -> ActionResponse:
    """Select the cells within `lasso["polygon"]`, a list of [x, y] plane coordinates on the map `lasso["name"]`."""
    spec = get_map_spec(context, lasso["name"])
    if spec.dataset is None or spec.dataset.id != context.dataset.id:
        raise NichelensError(f"The map {lasso['name']!r} does not show cells of {context.dataset.name}.")
    polygon, mask = parse_lasso_polygon(spec, lasso), np.zeros(spec.dataset.n_cells, bool)
    if len(polygon) >= 3:
        mask[spec.grid.find_cells_in_polygon(polygon)] = True
    return update_selection(context, mask)


def parse_lasso_polygon(spec: MapSpec, lasso: dict[str, Any]) -> np.ndarray:
    """Return the n x 2 coordinates in `lasso["polygon"]`, which are on the plane of `spec`."""
    require_same_plane(spec, lasso.get("plane"))
    try:
        return np.array(lasso["polygon"], float).reshape(len(lasso["polygon"]), 2)
    except TypeError, ValueError:
        raise NichelensError("A lasso's polygon must be a list of [x, y] pairs of numbers.") from None


def update_selection(context: RequestContext, mask: np.ndarray) -> ActionResponse:
    """Replace the selection with the cells in `mask`, or combine the two as the parameter `combine` says."""
    if context.selection:
        previous_mask = context.dataset.get_selection(context.selection).mask
        match context.url_state.get_text("combine"):
            case "add":
                mask = previous_mask | mask
            case "subtract":
                mask = previous_mask & ~mask
            case "intersect":
                mask = previous_mask & mask
    if not mask.any():
        return ActionResponse("No cell is selected.", changes={"selection": None})
    return ActionResponse(changes={"selection": context.dataset.create_selection(mask).fingerprint})


@register_action("suggest-genes", changes_library=False)
def suggest_genes(context: RequestContext, request: GeneQuery) -> ActionResponse:
    """Respond with the name and label of genes that contain the text. Names that begin with it come first."""
    dataset, scope, query = context.dataset, request["scope"], request["text"].strip().casefold()
    matches: list[tuple[str, str, bool]] = []  # name, label, and whether the gene is imputed
    if scope != "imputed":
        genes = _filter_genes(_name_by_symbol(dataset), query)
        matches += zip(genes["name"].tolist(), genes["id"].tolist(), repeat(False))
    if scope != "measured" and (imputed_genes := dataset.get_imputed_genes()):
        measured_names = {name.casefold() for name, _, _ in matches}
        genes = _filter_genes(imputed_genes.genes, query)
        for name, gene_id, expected_r in zip(
            *(genes[key].tolist() for key in ("name", "id", "expected_r")), strict=True
        ):
            suffix = IMPUTED_SUFFIX if name.casefold() in measured_names else ""
            matches.append((name + suffix, f"imputed, expected r {expected_r:.2f} {gene_id}".strip(), True))
    matches.sort(
        key=lambda match: (
            not match[0].casefold().startswith(query),
            match[0].casefold() != query,
            match[2],
            len(match[0]),
            match,
        )
    )
    return ActionResponse(data=[(name, label) for name, label, _ in matches[:MAX_GENE_SUGGESTIONS]])


def _name_by_symbol(dataset: Dataset) -> pd.DataFrame:
    """Return the gene table, in which a gene that has only an id is named by its symbol and retains the id."""
    genes, names = dataset.genes, dataset.gene_display_names
    return genes.assign(name=names, id=genes["id"].where(genes["name"] == names, genes["name"]))


def _filter_genes(genes: pd.DataFrame, query: str) -> pd.DataFrame:
    identifiers = zip(genes["name"].tolist(), genes["id"].tolist(), strict=True)
    return genes[np.array([query in f"{name} {gene_id}".casefold() for name, gene_id in identifiers], bool)]
