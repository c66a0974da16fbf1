"""The actions behind the export menu of every figure, which assets/export.js calls."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.maps.raster import encode_data_url
from nichelens.dashboard.pages.present.panels import build_panel
from nichelens.dashboard.printing.composition import Panel, compose_page, list_page_notes
from nichelens.dashboard.printing.drawing import POINTS_PER_INCH, POINTS_PER_MM
from nichelens.dashboard.printing.figure_files import ExportedFile, encode_figure
from nichelens.dashboard.printing.files import encode_pages
from nichelens.dashboard.shell.actions import STALE_PAGE_MESSAGE
from nichelens.dashboard.shell.routing import has_dataset, render_tab
from nichelens.data.figure_layouts import FigureFormat, Titles
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_file_name

PREVIEW_SIZE_PX = 1500  # of the longer side

Coordinate = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class Vector(TypedDict):
    x: Coordinate
    y: Coordinate
    z: Coordinate


class ExportRequest(msgspec.Struct):
    """The figure `name` of the page, and the file to make of it. `ranges` and `camera` are those in the browser."""

    name: str = msgspec.field(name="name")
    file_format: Literal["pdf", "svg", "png", "csv", "preview"] = msgspec.field(name="format")
    figure_format: FigureFormat = msgspec.field(name="settings", default=FigureFormat())
    titles: Titles = msgspec.field(name="titles", default=Titles())
    ranges: dict[str, tuple[Coordinate, Coordinate]] = msgspec.field(name="ranges", default_factory=dict)
    camera: dict[Literal["eye", "up", "center"], Vector] = msgspec.field(name="camera", default_factory=dict)


@register_action("export-figure", changes_library=False)
def export_figure(context: RequestContext, argument: dict[str, Any]) -> ActionResponse:
    """Respond with a file or a preview, or with no data while the page waits for a job."""
    try:
        request = msgspec.convert(argument, ExportRequest)
    except msgspec.ValidationError as error:
        raise NichelensError(f"The export settings are not valid: {error}.") from None
    screen = replace(context.screen, is_print=True, theme=request.figure_format.theme)
    output = render_tab(context.derive_context(screen=screen))
    if request.name not in output.figures:
        if output.needs_polling:
            return ActionResponse()
        raise NichelensError(output.empty_state_text or STALE_PAGE_MESSAGE)
    view = {name: limits for name, limits in request.ranges.items() if name[1:5] == "axis"} | {"camera": request.camera}
    panel = build_panel(output.context, output.figures[request.name], request.titles, view=view)
    dataset_name = output.context.dataset.name if has_dataset(output.context) else None
    if request.file_format == "preview":
        link = f"{output.get_pinned_url_state() if dataset_name else output.url_state}#{request.name}"
        details = {"titles": msgspec.to_builtins(panel.default_titles), "link": link}
        return ActionResponse(data=build_preview([panel], request.figure_format) | details)
    file = encode_figure([panel], request.figure_format, request.file_format)
    return build_download_response(file, [dataset_name, panel.title or request.name], request.file_format)


def build_preview(panels: Sequence[Panel], figure_format: FigureFormat) -> dict[str, Any]:
    """Return the data URL of the figure at screen resolution, a text with its size, and its notes."""
    page = compose_page(panels, figure_format)
    png = encode_pages([page], "png", dpi=PREVIEW_SIZE_PX * POINTS_PER_INCH / max(page.width, page.height))
    size = f"{page.width / POINTS_PER_MM:.0f} × {page.height / POINTS_PER_MM:.0f} mm"
    return {"image": encode_data_url(png), "size": size, "notes": list_page_notes(page, panels)}


def build_download_response(file: ExportedFile, name_parts: Sequence[str | None], extension: str) -> ActionResponse:
    """Return the response that `saveExportedFile` in assets/export.js reads."""
    data = {"name": format_file_name(name_parts, extension), "content": base64.b64encode(file.content).decode()}
    return ActionResponse(" ".join(file.notes) or None, data=data)
