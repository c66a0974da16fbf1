"""The commands that export a dataset for R: `nichelens export-mtx` and `nichelens export-pseudobulk`."""

from pathlib import Path
from typing import Any

import click

from nichelens.dashboard.commands.tasks import build_click_option
from nichelens.dashboard.commands.terminal import pass_library, show_progress_bar
from nichelens.data.library import Library
from nichelens.models.tasks.common.export_task import ExportTask
from nichelens.models.tasks.export import ExportMatrixMarket
from nichelens.models.tasks.export_pseudobulk import ExportPseudobulk

OVERWRITE_HELP = "Replace OUT if it is a .zip file, or a directory that holds only an earlier export."


def build_export_command(task_class: type[ExportTask]) -> click.Command:
    """Return the command that writes the export of `task_class` to a path, without storing it in the library."""

    @click.command(task_class.name, help=f"{task_class.__doc__}\n\nOUT is a new directory, or a .zip file.")
    @click.argument("dataset")
    @click.argument("out", type=click.Path(path_type=Path))
    @click.option("--overwrite", is_flag=True, help=OVERWRITE_HELP)
    @pass_library
    def export_bundle(library: Library, dataset: str, out: Path, overwrite: bool, **arguments: Any) -> None:
        with show_progress_bar() as progress:
            notes = task_class(**arguments).write_bundle(library.dataset(dataset), out, progress, overwrite=overwrite)
        for note in notes:
            click.echo(note, err=True)
        click.echo(f"Wrote {out}.")

    export_bundle.params[2:2] = map(build_click_option, task_class.list_options())
    return export_bundle


COMMANDS = [build_export_command(task_class) for task_class in (ExportMatrixMarket, ExportPseudobulk)]
