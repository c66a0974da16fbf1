"""The controls that choose which tissue data is attached, and the card that lists it, on the Add and Images tabs."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from dash import html

from nichelens.dashboard.framework.cards import Card
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Container, Node, Notice
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.datasets.summary import render_plain_table
from nichelens.data.core.attachments import PART_GROUPS
from nichelens.data.runtime.errors import format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.memory import format_bytes
from nichelens.models.ingestion.attaching import is_temporary_path
from nichelens.models.ingestion.imaging_preview import ImagingPreview
from nichelens.models.jobs.attach_options import AttachOptions

PART_PARAMETERS = {group: f"attach-{group}" for group in PART_GROUPS}  # each is "copy", "link" or "skip"
LINK_HELP = (
    "Copy: the library holds all it needs. Link: only small overviews are stored, and the files must stay where they "
    "are. Skip: they can be attached later."
)


def parse_part_options(url_state: UrlState) -> AttachOptions:
    """Return the choice between copying, linking and skipping that the URL holds."""
    skip = tuple(group for group, name in PART_PARAMETERS.items() if url_state.get_text(name) == "skip")
    return AttachOptions(skip=skip, is_linked=url_state.get_text(PART_PARAMETERS["images"]) == "link")


def render_parts_card(context: RequestContext, preview: ImagingPreview, paths: Sequence[Path], caption: str) -> Node:
    """List the parts at `paths` with their disk space, below the controls that copy, link or skip them."""
    if not (preview.parts or preview.problems):
        return None
    with context.controls.collect_into([]) as controls:
        can_link = _add_part_controls(context, preview, paths)
    options = parse_part_options(context.url_state)
    is_linked, free_bytes = options.is_linked and can_link, shutil.disk_usage(context.library.directory).free
    sizes = {part: part.get_bytes(is_linked=is_linked) for part in preview.parts if part.group not in options.skip}
    notices = [Notice(problem, variant="warning") for problem in preview.problems]
    if sum(sizes.values()) > free_bytes:
        notices.append(Notice("This does not fit on the library's disk. Link images, or skip a part.", variant="bad"))
    rows: list[list[Node]] = [
        [
            part.name,
            format_choices(part.section_names) if part.section_names else format_count(part.slide_count, "slide"),
            format_bytes(sizes[part]) if part in sizes else "Skipped",
        ]
        for part in preview.parts
    ]
    content = [
        Container(
            [*notices, Container(controls, css_class="part-controls")], css_class="padded stack", id="part-options"
        ),
        Container(render_plain_table(["Found", "For", "Disk space"], rows) if rows else None, id="part-list"),
    ]
    total_text = f"Takes about {format_bytes(sum(sizes.values()))} of the {format_bytes(free_bytes)} that are free"
    tools = [html.Small(total_text, className="muted", id="part-total")]
    return Card("tissue-data", "Images, outlines and transcripts", content, tools=tools, caption=caption)


def _add_part_controls(context: RequestContext, preview: ImagingPreview, paths: Sequence[Path]) -> bool:
    """Add a control for each group of parts. Return whether linking saves space, which an upload cannot do."""
    is_upload = any(is_temporary_path(context.library, path) for path in paths)
    can_link = not is_upload and any(part.linked_bytes < part.copied_bytes for part in preview.parts)
    for group in PART_GROUPS:
        if any(part.group == group for part in preview.parts):
            has_link = can_link and group == "images"
            choices = {"copy": "Copy"} | ({"link": "Link"} if has_link else {}) | {"skip": "Skip"}
            context.controls.add_select(PART_PARAMETERS[group], group.capitalize(), choices, help=LINK_HELP * has_link)
    return can_link
