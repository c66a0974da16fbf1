"""The commands of the Annotate page: editing the groups of a column, and adding gene symbols."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click
import numpy as np

from nichelens.dashboard.commands.edit import echo_outcome
from nichelens.dashboard.commands.terminal import pass_library
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.gene_symbols import add_gene_symbols
from nichelens.data.editing.joining import match_cell_ids, read_join_table
from nichelens.data.editing.transactions import Edit
from nichelens.data.export.csv import format_csv
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.tasks.similarity import SOURCE_HELP, Source

if TYPE_CHECKING:
    from nichelens.models.api.labels import Labels

FILE_TYPE = click.Path(exists=True, dir_okay=False, path_type=Path)
add_layer_option = click.option(
    "--layer", type=click.Choice(["raw", "corrected"]), help="The counts to use. [default: corrected if denoised]"
)


@click.group("labels")
def label_commands() -> None:
    """Name, merge, split, reassign and colour the cell types or the groups of another column.

    Imported and computed columns are not modified: their first edit creates the copy COLUMN_renamed.
    """


def pass_labels(function: Callable[..., None]) -> Callable[..., None]:
    """Add DATASET and --column to a command, which receives their `Labels` as its first argument."""

    @functools.wraps(function)
    def run_command(library: Library, dataset: str, column: str | None, **options: Any) -> None:
        from nichelens.models.api.labels import Labels

        function(Labels(library, library.dataset(dataset).id, column, report_edit=echo_outcome), **options)

    add_column = click.option("--column", metavar="COL", help="The column. [default: the cell types, else clusters]")
    return click.argument("dataset")(add_column(pass_library(run_command)))


@label_commands.command("show")
@pass_labels
@add_layer_option
def show_groups(labels: Labels, **options: Any) -> None:
    """Print the groups with their sizes, colours and top markers as CSV."""
    click.echo(format_csv(labels.summarize(**options)), nl=False)


@label_commands.command("rename")
@pass_labels
@click.argument("names", nargs=-1, required=True, metavar="OLD NEW [OLD NEW]...")
def rename_groups(labels: Labels, names: tuple[str, ...]) -> None:
    """Rename groups in one edit. Groups that get the same name are merged."""
    labels.rename(_to_pairs(names, "OLD NEW"))


@label_commands.command("merge")
@pass_labels
@click.argument("groups", nargs=-1, required=True)
@click.option("--into", required=True, metavar="NAME", help="The new or existing group.")
def merge_groups(labels: Labels, groups: tuple[str, ...], into: str) -> None:
    """Merge groups into one."""
    labels.merge(groups, into)


@label_commands.command("split")
@pass_labels
@click.argument("groups", nargs=-1, required=True)
@click.option("--resolution", type=float, help="Higher values give more sub-clusters. [default: 0.5]")
@click.option("--source", type=click.Choice(get_args(Source)), help=SOURCE_HELP)
@click.option("--by-column", metavar="COL", help="Split by the values of this column instead.")
@click.option("--by-gene", metavar="GENE", help="Split by the counts of this gene instead.")
@click.option("--threshold", type=float, help="Positive cells exceed this count. [default: 0, or 0.5 if corrected]")
@add_layer_option
@click.option("--name", "names", nargs=2, multiple=True, metavar="PART NAME", help="Name a part. May be repeated.")
@click.option("--dry-run", is_flag=True, help="Only print the parts, so that a second run can name them.")
def split_groups(labels: Labels, names: tuple[tuple[str, str], ...], **options: Any) -> None:
    """Split groups, by default into sub-clusters, store the parts as labels, and print their markers as CSV."""
    click.echo(format_csv(labels.split(names=dict(names), **options)), nl=False)


@label_commands.command("reassign")
@pass_labels
@click.argument("label")
@click.option("--cells", type=FILE_TYPE, help="A table with a header and a column of cell ids.")
@click.option("--selection", metavar="ID", help="A selection, as in the address of a page after a lasso.")
def reassign_cells(labels: Labels, label: str, cells: Path | None, selection: str | None) -> None:
    """Move cells to the new or existing group LABEL."""
    if selection and not cells:
        labels.reassign(selection, label)
    elif cells and not selection:
        labels.reassign(_read_cell_mask(labels.library.dataset(labels.dataset_id), cells), label)
    else:
        raise NichelensError("Name the cells with either --cells or --selection.")


@label_commands.command("colour")
@pass_labels
@click.argument("colours", nargs=-1, metavar="[GROUP COLOUR]...")
@click.option("--reset", is_flag=True, help="Restore the automatic colours of all groups.")
def choose_colours(labels: Labels, colours: tuple[str, ...], reset: bool) -> None:
    """Choose the colours of groups, as hex codes or CSS names, for every figure and export."""
    if reset == bool(colours):
        raise NichelensError("Pass either pairs of GROUP COLOUR, or --reset.")
    if reset:
        labels.reset_colours()
    else:
        labels.set_colours(_to_pairs(colours, "GROUP COLOUR"))


@label_commands.command("use")
@pass_labels
def use_as_cell_types(labels: Labels) -> None:
    """Make a column the dataset's cell types. A computed column is copied first."""
    labels.use_as_cell_types()


@label_commands.command("copy")
@pass_labels
@click.argument("name")
def copy_column(labels: Labels, name: str) -> None:
    """Copy a column's labels and colours to the new editable column NAME."""
    labels.copy_to(name)


@click.command("add-symbols")
@click.argument("dataset")
@click.argument("table", type=FILE_TYPE, required=False)
@pass_library
def add_symbols(library: Library, dataset: str, table: Path | None) -> None:
    """Name the genes of a dataset that has only ids by their symbols.

    TABLE has a column of ids and one of symbols. Without it, the bundled table for human, mouse, rat, zebrafish and
    fly is used.
    """
    edits: list[Edit] = []
    add_gene_symbols(library.dataset(dataset), table, review=edits.append)
    echo_outcome(edits[0])


def _to_pairs(values: tuple[str, ...], form: str) -> dict[str, str]:
    if len(values) % 2:
        raise NichelensError(f"Pass pairs of {form}, but {values[-1]!r} has no partner. Quote names with spaces.")
    return dict(zip(values[::2], values[1::2], strict=True))


def _read_cell_mask(dataset: Dataset, path: Path) -> np.ndarray:
    table = read_join_table(path)
    row_indices, _ = match_cell_ids(dataset.unfiltered, table, None)
    if (unmatched_count := len(table) - len(np.unique(row_indices[row_indices >= 0]))) > 0:
        click.echo(f"No cell matches {unmatched_count:,} of the rows of {path.name}.", err=True)
    return row_indices >= 0


COMMANDS = [label_commands, add_symbols]
