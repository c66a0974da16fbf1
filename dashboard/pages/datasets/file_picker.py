"""Let an editor select files, either in the server's permitted directories or by upload."""

import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from dash import html

from nichelens.dashboard.components.blocks import build_icon
from nichelens.dashboard.framework.cards import Card
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import (
    Badge,
    Button,
    Container,
    Inline,
    Node,
    Notice,
    Row,
    get_link_attributes,
)
from nichelens.dashboard.framework.url_state import QueryValue
from nichelens.data.imaging.sources import IMAGE_SUFFIXES
from nichelens.data.readers.common.files import is_path_permitted, normalize_file_name
from nichelens.data.readers.detection.sources import list_sources
from nichelens.data.readers.tables.table_reader import TABLE_SUFFIXES
from nichelens.data.runtime.memory import format_bytes
from nichelens.data.store.filesystem import is_directory, path_exists

# The query parameters for the data to import, and for the files to attach. Every other target takes one file.
DATA_TARGET, ATTACH_TARGET = "path", "attach"
MATRIX_TARGET = "attach-matrix"
MAX_LISTED_ENTRIES = 300
MAX_INSPECTED_ENTRIES = 2000  # format detection is skipped for larger directories, so that the listing stays fast
DATA_SUFFIXES = (*TABLE_SUFFIXES, ".h5ad", ".h5mu", ".h5", ".loom", ".mtx", ".gef", ".gem")
SUFFIXES_BY_TARGET = {
    DATA_TARGET: DATA_SUFFIXES,
    ATTACH_TARGET: (*IMAGE_SUFFIXES, ".h5ad"),
    MATRIX_TARGET: (".csv", ".tsv", ".txt", ".zip"),
}
ATTACH_FORMAT_NAMES = "Xenium, MERSCOPE, CosMx, Visium (HD), SpatialData, .h5ad, or one OME-TIFF, TIFF, JPEG or PNG"
FORMAT_NAMES = "Xenium, MERSCOPE, CosMx, Visium (HD), Baysor, ProSeg, Stereo-seq, 10x, .h5ad, .h5mu, Zarr, loom, tables"


def render_file_picker(context: RequestContext, target: str) -> Node:
    """Render the file browser and the upload zone. They write the selected paths to the query parameter `target`."""
    context.require_editor()
    browser = _render_file_browser(context, target) if context.settings.permitted_directories else None
    return Row([browser, _render_drop_zone(target)], widths=(3, 2) if browser else None)


def render_table_picker(context: RequestContext, target: str, title: str, description: str) -> Node:
    """Render a file picker for one table or attachment, below a heading with a Back button."""
    back_button = Button("Back", icon="arrow-left", changes={"picking": None})
    heading = Inline([back_button, html.Strong(title), html.Span(description, className="muted")])
    return [heading, render_file_picker(context, target)]


def render_selected_file(label: str, remove_tooltip: str, remove_changes: Mapping[str, QueryValue]) -> Node:
    """Render a line of the side bar, with a button that removes it."""
    remove_button = Button("", icon="x-lg", variant="link", tooltip=remove_tooltip, changes=remove_changes)
    return Container([html.Span(label, title=label), remove_button], css_class="selected-file")


def get_selection_changes(target: str, paths: list[str]) -> Mapping[str, QueryValue]:
    """Return the URL changes that set `target` to `paths` and close the picker."""
    return {target: paths, "picking": None, "ticked": None}


def _render_drop_zone(target: str) -> Node:
    """Render the upload zone. assets/upload.js reads its `data-upload` and `data-pick` attributes."""

    def build_upload_button(label: str, input_kind: str, variant: str) -> html.Button:
        attributes: dict[str, Any] = {"data-pick": input_kind}
        return html.Button(label, className=f"btn btn-sm btn-{variant}", **attributes)

    if target in (DATA_TARGET, ATTACH_TARGET):
        title, text = (
            "Drop files or a folder here",
            f"{FORMAT_NAMES if target == DATA_TARGET else ATTACH_FORMAT_NAMES}.",
        )
        buttons = [
            build_upload_button("Upload files", "files", "primary"),
            build_upload_button("Upload a folder", "directory", "quiet"),
        ]
    else:
        title, text = "Drop a table here", "CSV, TSV, xlsx or Parquet."
        buttons = [build_upload_button("Upload a table", "table", "primary")]
    children: list[Node] = [build_icon("cloud-arrow-up"), html.H2(title), html.P(text), Inline(buttons)]
    return Container(children, css_class="empty-state drop-zone", attributes={"data-upload": target})


def _render_file_browser(context: RequestContext, target: str) -> Card:
    roots = [root.resolve() for root in context.settings.permitted_directories]
    requested_path = context.url_state.get_text("folder")
    directory = _resolve_directory(requested_path, roots) if requested_path else None
    warning = None
    if requested_path and directory is None:
        warning = Notice("That path is not a directory that this server may read.", variant="warning")
    if directory is None and len(roots) == 1:
        directory = roots[0]
    checked_paths = context.url_state.get_texts("ticked") if target == DATA_TARGET else []
    tools: list[Any] = []
    with context.controls.collect_into(tools):
        context.controls.add_text_input("folder", "Go to a path", placeholder="Paste a path")
    if target in (DATA_TARGET, ATTACH_TARGET) and (checked_paths or directory):
        label = f"Use the {len(checked_paths)} selected" if checked_paths else "Use this folder"
        is_importable = checked_paths or (directory and _detect_format(directory))
        changes = get_selection_changes(target, checked_paths or [str(directory)])
        tools.append(Button(label, variant="primary" if is_importable else "quiet", changes=changes))
    content = [
        Container([_build_breadcrumbs(directory, roots), warning], css_class="padded stack", id="server-files-path"),
        _render_listing(directory, roots, target, checked_paths),
    ]
    caption = "Select several files or folders to import them as the sections of one dataset."
    return Card(
        "server-files", "On this server", content, tools=tools, caption=caption if target == DATA_TARGET else None
    )


def _render_listing(directory: Path | None, roots: list[Path], target: str, checked_paths: list[str]) -> Node:
    """Render the entries of `directory`, or the permitted `roots` if it is None."""
    suffixes = SUFFIXES_BY_TARGET.get(target, TABLE_SUFFIXES)
    paths = roots if directory is None else _list_entries(directory, roots, suffixes)
    rows = [
        _render_entry(path, path.name if directory else str(path), target, checked_paths)
        for path in paths[:MAX_LISTED_ENTRIES]
    ]
    if not paths:
        rows.append(html.Li("This directory has no files in a supported format.", className="muted"))
    elif len(paths) > MAX_LISTED_ENTRIES:
        rows.append(html.Li(f"{len(paths) - MAX_LISTED_ENTRIES:,} more are not listed.", className="muted"))
    return Container(rows, tag="Ul", css_class="file-list", id="server-files-list")


def _render_entry(path: Path, name: str, target: str, checked_paths: list[str]) -> Node:
    is_subdirectory = is_directory(path)
    select_changes = get_selection_changes(target, [str(path)])
    link = html.Button(
        [build_icon("folder2" if is_subdirectory else "file-earmark"), html.Span(name)],
        className="file-name",
        **get_link_attributes(changes={"folder": str(path)} if is_subdirectory else select_changes),
    )
    size = html.Small("" if is_subdirectory else format_bytes(path.stat().st_size), className="muted")
    choose_button = Button("Choose", tooltip=f"Choose {name}", changes=select_changes)
    if (
        target == ATTACH_TARGET
        and is_subdirectory
        and ((format_title := _detect_format(path)) or path.suffix == ".zarr")
    ):
        return Container([link, Badge(format_title or "Zarr", "good"), choose_button], tag="Li")
    if target != DATA_TARGET:
        return Container([link, size], tag="Li")
    is_checked = str(path) in checked_paths
    toggled_paths = (
        [other for other in checked_paths if other != str(path)] if is_checked else [*checked_paths, str(path)]
    )
    checkbox = Button(
        "",
        icon="check-square-fill" if is_checked else "square",
        variant="link",
        tooltip=f"Select {name}",
        changes={"ticked": toggled_paths or None},
    )
    if is_subdirectory and (format_title := _detect_format(path)):
        return Container([checkbox, link, Badge(format_title, "good"), choose_button], tag="Li")
    return Container([checkbox, link, size], tag="Li")


def _build_breadcrumbs(directory: Path | None, roots: list[Path]) -> html.Nav:
    labelled_paths: list[tuple[str, str | None]] = [("All folders", None)] if len(roots) > 1 else []
    if directory is not None:
        ancestors = [path for path in (*reversed(directory.parents), directory) if is_path_permitted(path, roots)]
        labelled_paths += [(path.name or str(path), str(path)) for path in ancestors]
    links = [
        html.Button(label, title=path, **get_link_attributes(changes={"folder": path}))
        for label, path in labelled_paths
    ]
    return html.Nav(links, className="breadcrumbs")


def _resolve_directory(requested_path: str, roots: list[Path]) -> Path | None:
    """Return the directory at `requested_path`, or a file's parent. Return None if it is missing or outside `roots`."""
    path = Path(os.path.expanduser(requested_path))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
    if "\0" in requested_path or not is_path_permitted(path, roots) or not path_exists(path):
        return None
    return path.resolve() if is_directory(path) else path.resolve().parent


def _list_entries(directory: Path, roots: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """Return the subdirectories and then the files with one of `suffixes`, without links that leave `roots`."""
    try:
        with os.scandir(directory) as entries:
            sortable_paths = [
                (not entry.is_dir(), entry.name.casefold(), Path(entry.path))
                for entry in entries
                if not entry.name.startswith((".", "~$"))  # hidden files, and Excel's lock files
                and (entry.is_dir() or (entry.is_file() and normalize_file_name(entry.name).endswith(suffixes)))
                and (not entry.is_symlink() or is_path_permitted(Path(entry.path), roots))
            ]
    except FileNotFoundError, PermissionError:
        return []
    return [path for *_, path in sorted(sortable_paths)]


def _detect_format(directory: Path) -> str | None:
    """Return the title of the format of `directory`, or None unless it holds exactly one best source."""
    try:
        return _detect_format_cached(directory, directory.stat().st_mtime_ns)
    except OSError:
        return None


@lru_cache(maxsize=4096)
def _detect_format_cached(directory: Path, mtime_ns: int) -> str | None:
    """Detect the format. `mtime_ns` is only part of the cache key."""
    if sum(1 for _ in directory.iterdir()) > MAX_INSPECTED_ENTRIES:
        return None
    sources = [source for source in list_sources(directory) if not source.error]
    best_rank = min((source.format.rank for source in sources), default=None)
    best_sources = [source for source in sources if source.format.rank == best_rank]
    return best_sources[0].format.title if len(best_sources) == 1 else None
