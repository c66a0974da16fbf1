"""The commands that change a dataset after its import."""

import shlex
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path

import click

from nichelens.dashboard.commands.dataset_options import (
    add_column_kind_options,
    add_label_value_options,
    add_role_options,
    echo_notes,
)
from nichelens.dashboard.commands.terminal import pass_library
from nichelens.dashboard.framework.edit_messages import list_outcome_notes
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.scales import SCALE_TITLES, ValueScale
from nichelens.data.editing import units
from nichelens.data.editing.columns import change_roles, convert_column_kind, drop_column, list_metadata_columns
from nichelens.data.editing.history import list_history
from nichelens.data.editing.joining import plan_join, propose_join, read_join_table
from nichelens.data.editing.settings import change_description, change_missing_labels, change_scale, discard_current_fit
from nichelens.data.editing.transactions import Edit, Proposal, commit_edit
from nichelens.data.editing.trash import list_trash, move_to_trash, restore_from_trash
from nichelens.data.editing.undo import propose_clearing_history, propose_undo
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.models.annotation.adoption import adopt_predicted_labels
from nichelens.models.maintenance.dataset_usage import validate_not_in_use
from nichelens.models.maintenance.retention import purge_dataset


@click.command("join")
@click.argument("dataset")
@click.argument("table", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--on", "key", metavar="COL", help="The table's column of cell ids or sections. [default: detected]")
@click.option("--replace", is_flag=True, help="Replace columns of the same name.")
@add_role_options
@pass_library
def join_table(
    library: Library, dataset: str, table: Path, key: str | None, replace: bool, **roles: str | None
) -> None:
    """Add labels or other metadata from a table with one row per cell or per section."""
    before = library.dataset(dataset)
    role_columns = list(filter(None, roles.values()))
    plan = plan_join(before, read_join_table(table, key), key, categorical_columns=role_columns)
    edit = commit_without_confirmation(
        before, lambda latest: propose_join(latest, plan, table, replace=replace, **roles)
    )
    columns, key_columns = format_choices(plan.columns), format_choices(plan.key_columns)
    click.echo(f"Added {columns} to {format_count(plan.n_matched, 'cell')}, by {key_columns}.")
    echo_notes(plan.notes)
    echo_outcome(edit)


@click.command("edit")
@click.argument("dataset")
@click.option("--name", help="A new name.")
@click.option("--description", help="A new description.")
@click.option("--um-per-unit", type=float, help="Micrometres per unit of the file's coordinates; 0 if unknown.")
@click.option(
    "--position-scale",
    type=float,
    help="Multiply the imported coordinates by this factor. To set a pixel size, use --um-per-unit.",
)
@click.option("--values", type=click.Choice(list(SCALE_TITLES)), help="The value scale; log is ln(1 + x).")
@add_role_options
@add_column_kind_options
@add_label_value_options
@click.option("--delete-column", multiple=True, metavar="COL", help="Delete a column. May be repeated.")
@click.option(
    "--discard-fit",
    multiple=True,
    metavar="TASK",
    help="Discard the current fit of denoise, locate, annotate or impute.",
)
@pass_library
def edit_dataset(
    library: Library,
    dataset: str,
    name: str | None,
    description: str | None,
    um_per_unit: float | None,
    position_scale: float | None,
    values: ValueScale | None,
    missing_label: tuple[str, ...],
    real_label: tuple[str, ...],
    categorical: tuple[str, ...],
    numeric: tuple[str, ...],
    delete_column: tuple[str, ...],
    discard_fit: tuple[str, ...],
    **roles: str | None,
) -> None:
    """Change a dataset's name, unit, value scale, roles or columns in one edit, and print its settings."""
    if um_per_unit is not None and position_scale is not None:
        raise NichelensError("--um-per-unit and --position-scale both set the unit. Pass only one of them.")

    def propose_changes(latest: Dataset) -> Proposal:
        edited = change_roles(change_description(latest, name=name, description=description), **roles)
        if um_per_unit is not None:
            edited = units.change_um_per_unit(edited, um_per_unit)
        if position_scale is not None:
            edited = units.change_position_scale(edited, position_scale)
        edited = change_scale(edited, values or edited.scale)
        for column in (*categorical, *numeric):
            edited = convert_column_kind(edited, column, categorical=column in categorical)
        edited = change_missing_labels(edited, missing_label, real_label)
        for column in delete_column:
            edited = drop_column(edited, column)
        for task in discard_fit:
            edited = discard_current_fit(edited, task)
        return Proposal(edited)

    edit = commit_without_confirmation(library.dataset(dataset), propose_changes)
    _echo_settings(edit.after)
    echo_outcome(edit)


@click.command("adopt-labels")
@click.argument("dataset")
@pass_library
def adopt_labels(library: Library, dataset: str) -> None:
    """Make the labels that `annotate` predicted the dataset's cell types."""
    edits: list[Edit] = []
    adopt_predicted_labels(library.dataset(dataset), review=edits.append)
    if not edits[0].id:
        click.echo("These labels are the cell types already.")
    echo_outcome(edits[0])


@click.command("undo")
@click.argument("dataset")
@click.option("--edit", "edit_id", metavar="ID", help="An edit from `nichelens history`. [default: the latest]")
@pass_library
def undo_edit(library: Library, dataset: str, edit_id: str | None) -> None:
    """Undo an edit of a dataset, and restore the fits and results that it dropped."""
    echo_outcome(commit_without_confirmation(library.dataset(dataset), partial(propose_undo, edit_id=edit_id)))


@click.command("history")
@click.argument("dataset")
@click.option("--clear", is_flag=True, help="Clear the history, so that `clean` can remove dropped results.")
@pass_library
def show_history(library: Library, dataset: str, clear: bool) -> None:
    """List the edits of a dataset, newest first."""
    latest = library.dataset(dataset)
    entries = list_history(commit_edit(latest, propose_clearing_history) if clear else latest)
    for entry in entries:
        time = datetime.fromisoformat(entry.time).astimezone()
        remarks = "".join(f" ({remark})" for remark in (entry.user, entry.is_reverted and "undone") if remark)
        click.echo(f"{entry.id}  {time:%Y-%m-%d %H:%M}  {entry.summary}{remarks}")
    if not entries:
        click.echo(f"The history of {latest.name} is empty.")


@click.command("delete")
@click.argument("dataset")
@click.option("--for-good", is_flag=True, help="Permanently delete a dataset in the trash, and its results.")
@pass_library
def delete_dataset(library: Library, dataset: str, for_good: bool) -> None:
    """Move a dataset to the trash, from which `nichelens restore` can restore it."""
    if for_good:
        purge_dataset(library, dataset)
        click.echo(f"Deleted {dataset} permanently.")
    else:
        validate_not_in_use(latest := library.dataset(dataset))
        move_to_trash(latest)
        click.echo(f"Moved {dataset} to the trash. Use `nichelens restore` to restore it.")


@click.command("restore")
@click.argument("dataset", required=False)
@pass_library
def restore_dataset(library: Library, dataset: str | None) -> None:
    """Restore a deleted dataset with its results. Without DATASET, list the trash."""
    if dataset is None:
        click.echo(f"In the trash: {format_choices(entry.manifest.name for entry in list_trash(library))}.")
    else:
        for restored in restore_from_trash(library, dataset):
            click.echo(f"Restored {restored.name}.")


def commit_without_confirmation(dataset: Dataset, propose: Callable[[Dataset], Proposal]) -> Edit:
    """Store an edit and return its consequences. Commands never ask, so that they work in scripts."""
    edits: list[Edit] = []
    commit_edit(dataset, propose, edits.append)
    return edits[0]


def echo_outcome(edit: Edit) -> None:
    """Print what a stored edit changed, and the command that undoes it."""
    if edit.id:
        echo_notes([edit.summary, *list_outcome_notes(edit)])
        undo_command = ["nichelens", "undo", edit.after.name, "--edit", edit.id]
        context = click.get_current_context()
        if library_option := context.params["library"] or context.find_root().params["library"]:
            undo_command += ["--library", library_option]
        click.echo(f"To undo this: {shlex.join(undo_command)}")


def _echo_settings(dataset: Dataset) -> None:
    settings = {"name": dataset.name, "description": dataset.manifest.description} | dataset.roles.to_dict()
    missing_names = dataset.get_column(dataset.roles.label).missing_names if dataset.roles.label else []
    settings |= {"values": SCALE_TITLES[dataset.scale], "no label": ", ".join(missing_names)}
    settings |= {"unit": units.describe_unit(dataset)} if dataset.is_spatial else {}
    for key, value in (settings | {"columns": ", ".join(list_metadata_columns(dataset))}).items():
        click.echo(f"{key.capitalize():<12} {value or 'none'}")


COMMANDS = [join_table, edit_dataset, adopt_labels, undo_edit, show_history, delete_dataset, restore_dataset]
