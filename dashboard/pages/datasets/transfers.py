"""The routes and actions for chunked uploads, which assets/upload.js calls, and for downloads of exports."""

from functools import partial
from pathlib import Path
from typing import TypedDict

import flask
from dash import Dash

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.page_wording import reword_for_page
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.pages.datasets.file_picker import ATTACH_TARGET, MATRIX_TARGET, get_selection_changes
from nichelens.data.library import Library
from nichelens.data.maintenance.uploads import create_upload, get_unfinished_upload
from nichelens.data.runtime.errors import NichelensError, format_error
from nichelens.data.runtime.formatting import format_file_name
from nichelens.models.framework.registry import get_task_classes
from nichelens.models.tasks.common.export_task import ExportTask

JOIN_TARGET = "metadata"  # the query parameter for a table that is joined to an existing dataset


class BeginUploadRequest(TypedDict):
    size: int  # the total bytes of all files


class EndUploadRequest(TypedDict):
    upload_id: str
    target: str  # the query parameter that receives the uploaded path


def register_routes(app: Dash, settings: ServerSettings) -> None:
    library, prefix = settings.library, settings.prefix
    app.server.add_url_rule(f"{prefix}_upload", "upload", partial(_receive_chunk, library), methods=["POST"])
    app.server.add_url_rule(f"{prefix}_download/<key>", "download", partial(_send_export, library))


def list_readable_directories(settings: ServerSettings) -> list[Path]:
    """Return the directories from which a request may import or join files."""
    return [*settings.permitted_directories, settings.library.paths.uploads]


@register_action("begin-upload")
def begin_upload(context: RequestContext, request: BeginUploadRequest) -> ActionResponse:
    return ActionResponse(data=create_upload(context.library, int(request["size"])).id)


@register_action("end-upload")
def end_upload(context: RequestContext, request: EndUploadRequest) -> ActionResponse:
    upload = get_unfinished_upload(context.library, request["upload_id"])
    if request["target"] in (JOIN_TARGET, ATTACH_TARGET, MATRIX_TARGET):
        upload.link_to_dataset(context.dataset.id)
    return ActionResponse(changes=get_selection_changes(request["target"], [str(upload.finish())]))


@register_action("abort-upload")
def abort_upload(context: RequestContext, upload_id: str) -> None:
    get_unfinished_upload(context.library, upload_id).remove()


def _receive_chunk(library: Library) -> dict[str, str]:
    request = flask.request
    try:
        upload = get_unfinished_upload(library, request.args["upload_id"])
        upload.write_chunk(request.args["name"], request.args.get("offset", 0, int), request.get_data())
    except (NichelensError, OSError) as error:
        return {"error": reword_for_page(format_error(error), {})}
    return {}


def _send_export(library: Library, key: str) -> flask.Response:
    result = library.get_result(key)
    task_class = get_task_classes().get(result.task) if result else None
    if result is None or task_class is None or not issubclass(task_class, ExportTask):
        flask.abort(404, "This export has expired or was removed. Export the dataset again.")
    try:
        name = library.dataset(result.metadata.dataset_id).name
    except NichelensError:
        flask.abort(404, "The dataset of this export was deleted.")
    task = task_class.from_stored_parameters(result.parameters)
    download_name = format_file_name([name, *task.list_name_parts()], task.file_name.rpartition(".")[2])
    return flask.send_file(result.directory / task.file_name, as_attachment=True, download_name=download_name)
