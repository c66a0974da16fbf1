"""The commands `nichelens attach` and `nichelens attachments`, for images, outlines and transcripts."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from nichelens.dashboard.commands.edit import commit_without_confirmation, echo_outcome
from nichelens.dashboard.commands.terminal import pass_library, show_progress_bar
from nichelens.data.core.attachments import PART_GROUPS
from nichelens.data.editing.attachment_edits import (
    find_attachments,
    propose_removing_attachments,
    propose_renaming_images,
)
from nichelens.data.library import Library
from nichelens.data.maintenance.attachment_reports import purge_removed_attachments, report_attachments
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.memory import format_bytes
from nichelens.models.jobs.attach_options import AttachOptions, parse_skipped_groups

SECTION_HELP = "Only the attachment of this section. [default: those of all sections]"


def add_part_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --skip and --link to a click command."""
    link_help = "Leave images in their files instead of copying them. The files must then stay where they are."
    command = click.option("--link", "is_linked", is_flag=True, help=link_help)(command)
    return click.option(
        "--skip",
        multiple=True,
        type=click.Choice([*PART_GROUPS, "all"]),
        callback=lambda context, parameter, names: parse_skipped_groups(names),
        help="Do not attach this part of the tissue data. May be repeated.",
    )(command)


@click.command("attach")
@click.argument("dataset")
@click.argument("path", type=click.Path(path_type=Path))
@click.option(
    "--section",
    "sections",
    multiple=True,
    help="The section that PATH shows. May be repeated. [default: the one whose cells PATH has]",
)
@click.option(
    "--matrix",
    metavar="FILE",
    help="A 3 x 3 matrix from the image's pixels to the imported file's positions, or Xenium Explorer's alignment.",
)
@click.option(
    "--landmarks",
    metavar="FILE",
    help="A table of three or more points, with the columns image_x, image_y, tissue_x and tissue_y.",
)
@click.option(
    "--pixel-size",
    type=float,
    help="The pixel size in µm of an image whose top left corner is at position (0, 0). With --matrix, the size of "
    "the unit that the matrix maps to.",
)
@click.option("--name", help="The name of the image. [default: from the file]")
@add_part_options
@pass_library
def attach_files(library: Library, dataset: str, path: Path, **option_values: Any) -> None:
    """Attach images, cell outlines and transcripts to a dataset.

    PATH is the output of Xenium, MERSCOPE, CosMx or Visium, a SpatialData store or an .h5ad file, which is registered
    by its cells. Or it is one TIFF, JPEG, PNG or OME-Zarr image, which an option or the dashboard aligns.
    """
    from nichelens.models.ingestion.attaching import attach_path

    with show_progress_bar() as progress:
        _, failures = attach_path(library.dataset(dataset), path, AttachOptions(**option_values), progress)
    if failures:
        raise NichelensError("\n".join(failures))


@click.group("attachments")
def attachments() -> None:
    """List, rename and remove the attached images, outlines and transcripts."""


@attachments.command("list")
@click.argument("dataset")
@pass_library
def list_attachments(library: Library, dataset: str) -> None:
    """List the attachments, with their sections, sizes and problems."""
    latest = library.dataset(dataset)
    for report in report_attachments(latest):
        details = [
            f"section {format_choices(report.section_names)}" if latest.roles.section else "",
            f"{report.size_text} pixels" if report.size_px else "",
            f"channels {format_choices(report.channel_names)}" if report.size_px else "",
            f"{report.storage}, {format_bytes(report.n_bytes)}",
            "" if report.attachment.is_aligned else "not aligned",
        ]
        click.echo(f"{report.attachment.name}: {'; '.join(filter(None, details))}")
        if report.problem:
            click.echo(f"  - {report.problem}")
    if not latest.manifest.attachments:
        click.echo(f"{latest.name} has no attachments.")


@attachments.command("rename")
@click.argument("dataset")
@click.argument("name")
@click.argument("new_name")
@click.option("--section", help=SECTION_HELP)
@pass_library
def rename_images(library: Library, dataset: str, name: str, new_name: str, section: str | None) -> None:
    """Rename an image."""
    latest = library.dataset(dataset)
    attachment_ids = [entry.id for entry in find_attachments(latest, name, section)]
    propose = partial(propose_renaming_images, attachment_ids=attachment_ids, new_name=new_name)
    echo_outcome(commit_without_confirmation(latest, propose))


@attachments.command("remove")
@click.argument("dataset")
@click.argument("name")
@click.option("--section", help=SECTION_HELP)
@click.option("--permanently", is_flag=True, help="Free its disk space at once. This cannot be undone.")
@pass_library
def remove_attachments(library: Library, dataset: str, name: str, section: str | None, permanently: bool) -> None:
    """Remove an attachment. `nichelens undo` restores it."""
    latest = library.dataset(dataset)
    attachment_ids = [entry.id for entry in find_attachments(latest, name, section)]
    edit = commit_without_confirmation(latest, partial(propose_removing_attachments, attachment_ids=attachment_ids))
    if permanently:
        click.echo(f"{edit.summary} This freed {format_bytes(purge_removed_attachments(latest, attachment_ids))}.")
    else:
        echo_outcome(edit)
