"""Build one command for each registered task from the task's options."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from nichelens.dashboard.commands.terminal import pass_library, show_progress_bar
from nichelens.data.core.outdated import list_result_messages
from nichelens.data.core.row_filters import filter_rows, parse_row_filters
from nichelens.data.export.csv import iter_csv_blocks
from nichelens.data.export.output_paths import resolve_output_path
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.store.atomic_io import stage_file
from nichelens.models.framework.options import Option
from nichelens.models.framework.registry import get_task_classes
from nichelens.models.framework.task import CommandGroup, Task
from nichelens.models.running import run

CSV_SUFFIXES = (".csv", ".txt", "")
WHERE_HELP = "Write only the rows that match, as in 'q_value < 0.05'. May be repeated."


class TaskCommandGroup(click.Group):
    """A group that has, besides its own commands, one for each task whose `command` is `task_group`.

    Tasks are loaded on first use, so that an invalid plug-in gives an error message and no traceback.
    """

    def __init__(self, *, task_group: CommandGroup, **group_options: Any) -> None:
        super().__init__(**group_options)
        self.task_group = task_group

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self.commands, *self._task_classes])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        task_class = self._task_classes.get(cmd_name)
        return build_task_command(task_class) if task_class else self.commands.get(cmd_name)

    @cached_property
    def _task_classes(self) -> dict[str, type[Task]]:
        try:
            task_classes = {name: task for name, task in get_task_classes().items() if task.command == self.task_group}
        except NichelensError as error:
            raise click.ClickException(str(error)) from error
        if duplicate_names := sorted(task_classes.keys() & self.commands.keys()):
            module_name = task_classes[duplicate_names[0]].__module__
            raise click.ClickException(
                f"The task {duplicate_names[0]!r} of {module_name} has the name of a built-in command. "
                "Rename it, or uninstall its package."
            )
        return task_classes


def build_task_command(task_class: type[Task]) -> click.Command:
    """Return the command that runs `task_class` on a dataset. An analysis also writes one of its tables as CSV."""

    def run_task(
        library: Library,
        dataset_name: str,
        out: Path | None = None,
        table: str | None = None,
        filter_texts: tuple[str, ...] = (),
        **arguments: Any,
    ) -> None:
        filters = [row_filter for text in filter_texts for row_filter in parse_row_filters(text)]
        output_path = None if out is None else resolve_output_path(library, out, CSV_SUFFIXES, overwrite=True)
        with show_progress_bar() as progress:
            dataset = library.dataset(dataset_name)
            result = run(task_class.from_arguments(dataset, **arguments), dataset, progress)
        for note in list_result_messages(result, library.dataset(dataset.id)):
            click.echo(note, err=True)
        if task_class.command == "main":
            click.echo(f"{task_class.title}: stored as result {result.key}.")
            return
        rows = filter_rows(all_rows := result.table(table), filters)
        if filters:
            click.echo(f"--where retains {len(rows):,} of {format_count(len(all_rows), 'row')}.", err=True)
        _write_csv(iter_csv_blocks(rows), output_path)

    command = click.command(task_class.name, help=task_class.__doc__)(pass_library(run_task))
    dataset_argument = click.Argument(["dataset_name"], metavar="DATASET")
    command.params[:0] = [dataset_argument, *map(build_click_option, task_class.list_options())]
    if task_class.command == "analyze":
        path_type = click.Path(dir_okay=False, path_type=Path)
        command.params += [
            click.Option(["--out"], type=path_type, help="The CSV file to write. [default: standard output]"),
            click.Option(["--table"], help="The result's table to write. [default: the main table]"),
        ]
        if all(option.name != "where" for option in task_class.list_options()):  # a plug-in may define its own
            where_option = click.Option(["--where", "filter_texts"], multiple=True, metavar="FILTER", help=WHERE_HELP)
            command.params.append(where_option)
    return command


def _write_csv(blocks: Iterable[str], output_path: Path | None) -> None:
    if output_path is None:
        for block in blocks:
            click.echo(block, nl=False)
        return
    with stage_file(output_path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(blocks)


def build_click_option(option: Option) -> click.Option:
    flag = option.name.replace("_", "-")
    if option.type is bool:
        return click.Option([f"--{flag}/--no-{flag}"], default=option.default, help=option.help, show_default=True)
    default = {} if option.required else {"default": option.default}
    return click.Option(
        [f"--{flag}"],
        type=click.Choice(option.choices) if option.choices else option.type,
        required=option.required,
        multiple=option.length is None,
        nargs=option.length or 1,
        metavar=option.refers_to.upper() if option.refers_to else None,
        help=option.full_help + (" May be repeated." if option.length is None else ""),
        show_default=option.default not in (None, ()),
        **default,
    )
