"""The commands `nichelens list` and `nichelens export`."""

from pathlib import Path

import click

from nichelens.dashboard.commands.terminal import pass_library
from nichelens.data.core.outdated import get_import_note, list_outdated_warnings
from nichelens.data.export.output_paths import resolve_output_path
from nichelens.data.export.planning import FillValue
from nichelens.data.library import Library
from nichelens.data.runtime.formatting import format_count


@click.command("list")
@pass_library
def list_datasets(library: Library) -> None:
    """List the library's datasets and their current results."""
    click.echo(f"Library: {library.directory}")
    for dataset in library.list_datasets():
        kind = "spatial" if dataset.is_spatial else "dissociated"
        tasks = ", ".join(dataset.manifest.current_results) or "none"
        click.echo(
            f"{dataset.name}: {kind}, {dataset.describe_cell_count()} x {format_count(dataset.n_genes, 'gene')}; "
            f"results: {tasks}"
        )
        for warning in list_outdated_warnings(dataset):
            click.echo(f"  - {warning}")
        if import_note := get_import_note(dataset):
            click.echo(f"  - {import_note}")


@click.command()
@click.argument("dataset")
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--generated/--no-generated",
    default=None,
    help="Include the dense generated layer. [default: up to 250 million cells x genes]",
)
@click.option(
    "--unmeasured",
    type=click.Choice(["nan", "zero"]),
    help="The value for genes that are not on a cell's gene panel. [default: nan, for up to 250 million such values]",
)
@click.option(
    "--imputed-genes",
    metavar="A,B,C",
    default="",
    help='Comma-separated imputed genes to write to obsm["imputed_expression"].',
)
@click.option("--overwrite", is_flag=True, help="Replace OUT if it exists, unless a dataset was imported from it.")
@pass_library
def export(
    library: Library,
    dataset: str,
    out: Path,
    generated: bool | None,
    unmeasured: FillValue | None,
    imputed_genes: str,
    overwrite: bool,
) -> None:
    """Write a dataset and its current results as an .h5ad file."""
    from nichelens.data.export.h5ad import write_h5ad  # anndata is slow to import

    target = resolve_output_path(library, out, [".h5ad"], overwrite=overwrite)
    notes = write_h5ad(
        library.dataset(dataset), target, generated=generated, unmeasured=unmeasured, imputed_genes=imputed_genes
    )
    for note in notes:
        click.echo(note, err=True)
    click.echo(f"Wrote {out}.")
