"""The `nichelens` command."""

import atexit
import gc

import click

from nichelens.dashboard.commands import (
    accounts,
    add,
    attachments,
    cells,
    edit,
    exporting,
    figures,
    filtering,
    labels,
    library,
    maintenance,
    regions,
    render,
    resources,
    serve,
)
from nichelens.dashboard.commands.tasks import TaskCommandGroup
from nichelens.data.runtime.parallel import limit_native_threads


@click.group(
    cls=TaskCommandGroup,
    task_group="main",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="nichelens")
@click.option("--library", metavar="DIR", help="The library directory. It is also accepted after any command.")
def main(library: str | None) -> None:
    """Explore spatial and single-cell atlases."""
    limit_native_threads()
    atexit.register(gc.freeze)  # skips the garbage collections at shutdown, which take 0.7 s once torch is imported


@main.group(cls=TaskCommandGroup, task_group="analyze")
def analyze() -> None:
    """Run an analysis and write its table as CSV."""


DATA_COMMANDS = (
    add.add_dataset,
    attachments.attach_files,
    attachments.attachments,
    *edit.COMMANDS,
    *labels.COMMANDS,
    filtering.filter_cells,
    regions.regions,
    *resources.COMMANDS,
    library.list_datasets,
    cells.print_cell_table,
    library.export,
    *exporting.COMMANDS,
    render.render_map,
    figures.write_figure,
    figures.write_story,
)
SERVER_COMMANDS = (
    serve.serve_dashboard,
    serve.serve_demo,
    accounts.account_commands,
    maintenance.configure_slurm,
    maintenance.check_library,
    maintenance.clean_library,
)
for command in *DATA_COMMANDS, *SERVER_COMMANDS:
    main.add_command(command)
