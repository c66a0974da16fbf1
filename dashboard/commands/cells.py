"""The `nichelens inspect` command, which describes one cell."""

import click

from nichelens.dashboard.commands.terminal import pass_library
from nichelens.data.export.csv import format_csv
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.resolvi.inspection import find_cell_index, inspect_cell


@click.command("inspect")
@click.argument("dataset")
@click.argument("cell_id")
@click.option(
    "--table",
    type=click.Choice(["neighbours", "genes"]),
    default="neighbours",
    show_default=True,
    help="The counts from each neighbour, or the raw and corrected counts of each gene.",
)
@pass_library
def print_cell_table(library: Library, dataset: str, cell_id: str, table: str) -> None:
    """Print as CSV which neighbours a cell's contamination came from, as resolVI estimates it."""
    latest = library.dataset(dataset)
    inspection = inspect_cell(latest, find_cell_index(latest, cell_id))
    rows = inspection.genes if table == "genes" else inspection.neighbours
    if rows is None:
        raise NichelensError(f"{inspection.problem} For the counts of its genes, use --table genes.")
    click.echo(format_csv(rows), nl=False)
