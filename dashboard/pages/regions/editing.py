"""The actions that save, draw, erase, import, export, rename and delete regions."""

import json
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import shapely
from dash import Dash

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_actions import edit_action
from nichelens.dashboard.framework.file_uploads import decode_upload, register_upload_action
from nichelens.dashboard.framework.region_versions import VERSIONS_PARAMETER
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.pages.regions.cards import OBJECT_PARAMETER
from nichelens.dashboard.shell.actions import STALE_PAGE_MESSAGE, parse_lasso_polygon
from nichelens.dashboard.shell.routing import render_tab
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.regions import Outlines, get_plane_name, merge_polygons
from nichelens.data.editing import regions
from nichelens.data.editing.transactions import Proposal, ReviewCallback, commit_edit
from nichelens.data.export.geojson import build_feature_collection
from nichelens.data.readers.geojson import parse_geojson, read_outlines
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_file_name
from nichelens.models.tasks.regions import FindRegions, propose_found_region

UPLOAD_ID = "region-upload"
NAME_FIELD, SCALE_FIELD = "region-name", "region-scale"
ERASE_TOOL = "erase"


def find_unused_name(dataset: Dataset) -> str:
    """Return the default name of a new region."""
    return next(name for number in count(1) if (name := f"Region {number}") not in dataset.manifest.regions)


@edit_action("save-region")
def save_found_region(context: RequestContext, result_key: str, review: ReviewCallback) -> ActionResponse:
    """Save the outlines in a result of `FindRegions`, and open the cell types by their distance to them."""
    if (result := context.library.get_result(result_key)) is None or result.task != FindRegions.name:
        raise NichelensError(STALE_PAGE_MESSAGE)
    name = _read_name(context) or FindRegions.from_stored_parameters(result.parameters).default_region_name
    commit_edit(context.dataset, partial(propose_found_region, name=name, result=result), review)
    url_state = context.url_state.with_page("regions").with_changes({"tab": "distances", "to": f"region:{name}"})
    return ActionResponse(redirect=url_state)


@edit_action("draw-region")
def draw_region(context: RequestContext, lasso: dict[str, Any], review: ReviewCallback) -> ActionResponse:
    """Add the area within a lasso to the selected region or to a new one, or erase it from the selected region."""
    output = render_tab(context)
    if (card := output.maps.get(lasso["name"])) is None:
        raise NichelensError(STALE_PAGE_MESSAGE)
    selected_name, is_erasing = output.control_values.get("region"), output.control_values.get("tool") == ERASE_TOOL
    if is_erasing and not selected_name:
        raise NichelensError("Choose the region to erase from.")
    polygon = parse_lasso_polygon(card.spec, lasso)
    outlines = _convert_lasso(context.dataset, card.spec, polygon, needs_cells=not is_erasing)
    names: list[str] = []

    def propose_drawing(latest: Dataset) -> Proposal:
        names.append(name := selected_name or _read_name(context) or find_unused_name(latest))
        if is_erasing:
            return regions.propose_erasing_outlines(latest, name, outlines)
        return regions.propose_adding_outlines(latest, {name: outlines}, regions.DRAWN_SOURCE)

    commit_edit(context.dataset, propose_drawing, review)
    return _show_region(names[0])


@edit_action("import-regions")
def import_regions(context: RequestContext, upload: dict[str, str], review: ReviewCallback) -> ActionResponse:
    """Add the outlines in an uploaded file, whose `contents` is a base64 data URL."""
    dataset, section = context.dataset, context.url_state.get_text("section")
    document = parse_geojson(decode_upload(upload), upload["name"])
    is_new_region = not dataset.manifest.regions or context.url_state.query.get("region") == [""]
    imported = read_outlines(
        dataset,
        document,
        upload["name"],
        name=_read_name(context) if is_new_region else None,
        section=section if section in dataset.sections.names else None,
        scale=_read_scale(context),
    )
    propose = partial(
        regions.propose_adding_outlines, outlines_by_name=imported.outlines_by_name, source=imported.source
    )
    commit_edit(dataset, propose, review)
    response = _show_region(next(iter(imported.outlines_by_name)))
    return replace(response, message=" ".join([f"Imported {upload['name']}.", *imported.notes]))


@register_action("export-regions", changes_library=False)
def export_regions(context: RequestContext, section: str | None) -> ActionResponse:
    collection = build_feature_collection(context.dataset, section=section, scale=_read_scale(context) or 1)
    file_name = format_file_name([context.dataset.name, section, "regions"], "geojson")
    return ActionResponse(download=(file_name, json.dumps(collection)))


@edit_action("rename-region")
def rename_region(context: RequestContext, name: str, review: ReviewCallback) -> ActionResponse:
    new_name = _read_name(context) or ""
    commit_edit(context.dataset, partial(regions.propose_renaming_region, name=name, new_name=new_name), review)
    return _show_region(new_name)


@edit_action("delete-region")
def delete_region(context: RequestContext, name: str, review: ReviewCallback) -> ActionResponse:
    commit_edit(context.dataset, partial(regions.propose_deleting_region, name=name), review)
    return _show_region(None)


def register_callbacks(app: Dash, settings: ServerSettings) -> None:
    register_upload_action(app, UPLOAD_ID, "import-regions")


def _show_region(name: str | None) -> ActionResponse:
    changes = {"region": name, OBJECT_PARAMETER: None, VERSIONS_PARAMETER: None}
    return ActionResponse(changes=changes, cleared_fields=[NAME_FIELD])


def _read_name(context: RequestContext) -> str | None:
    return " ".join((context.fields.get(NAME_FIELD) or "").split()) or None


def _read_scale(context: RequestContext) -> float | None:
    text = (context.fields.get(SCALE_FIELD) or "").strip()
    try:
        return float(text) if text else None
    except ValueError:
        raise NichelensError(f"The pixel size {text!r} is not a number. Type a number such as 0.2125.") from None


def _convert_lasso(dataset: Dataset, spec: MapSpec, polygon: np.ndarray, *, needs_cells: bool) -> Outlines:
    """Return a lasso in the coordinates of each section of which it contains cells, or else of the nearest one."""
    grid = spec.grid
    cell_indices = grid.find_cells_in_polygon(polygon) if len(polygon) > 2 else np.empty(0, int)
    if len(polygon) < 3 or (needs_cells and not len(cell_indices)):
        raise NichelensError("The outline contains no cell. Drag around some cells.")
    facet_indices = np.unique(grid.facet_indices[np.isin(grid.cell_indices, cell_indices)])
    if not len(facet_indices):
        facet_indices = grid.facet_indices[[np.hypot(grid.x - polygon[0, 0], grid.y - polygon[0, 1]).argmin()]]
    polygons_by_plane: dict[str, list[shapely.Polygon]] = {}
    for facet in (grid.facets[index] for index in facet_indices):
        plane_name = get_plane_name(dataset, spec.facets.sections.names[facet.section_index])
        polygons_by_plane.setdefault(plane_name, []).append(shapely.Polygon(facet.to_section(polygon)))
    return {plane_name: merge_polygons(np.array(polygons)) for plane_name, polygons in polygons_by_plane.items()}
