"""The `nichelens add` command, which imports files in the foreground."""

from pathlib import Path
from typing import Any

import click

from nichelens.dashboard.commands.attachments import add_part_options
from nichelens.dashboard.commands.dataset_options import (
    add_column_kind_options,
    add_label_value_options,
    add_role_options,
    echo_notes,
)
from nichelens.dashboard.commands.terminal import pass_library, show_progress_bar
from nichelens.data.editing.filtering import restore_exported_filter
from nichelens.data.library import Library
from nichelens.data.readers.common.import_options import DECLARED_SCALES, ImportOptions
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX
from nichelens.data.store.permissions import require_writable
from nichelens.models.jobs.attach_options import AttachOptions

FIELD_HELP = "A column or row of a plain table to {}. * is a wildcard. May be repeated."


@click.command("add")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="PATH...")
@click.option("--name", required=True, help="The name of the new dataset.")
@click.option("--description", default="", help="A short description of the dataset.")
@add_role_options
@click.option(
    "--sheet",
    metavar="FILE",
    help="A sample sheet with one row per path or section, and columns such as replicate and condition.",
)
@click.option("--cells", metavar="FILE", help="A metadata table with one row per cell, joined by cell id.")
@click.option("--part", help="Which dataset to import if a path holds several, or 'all'.")
@click.option("--modality", help="The modality of an .h5mu file. [default: the one that is named like RNA]")
@click.option(
    "--matrix",
    help="The matrix to read, such as X, raw or layers/counts, or 'none' to read a table or AnnData file without "
    "expression. [default: the count matrix with the most genes]",
)
@click.option(
    "--values",
    type=click.Choice(DECLARED_SCALES),
    help="The scale of the expression values. 'log' means ln(1 + x), and 'counts' rounds the values.",
)
@click.option(
    "--genes-in", type=click.Choice(["rows", "columns"]), help="Whether a plain table has genes in rows or columns."
)
@click.option("--ids", metavar="COL", help="The column of a plain table that holds the row ids.")
@click.option("--expression", multiple=True, metavar="NAME", help=FIELD_HELP.format("read as expression"))
@click.option("--metadata", multiple=True, metavar="NAME", help=FIELD_HELP.format("read as metadata"))
@click.option("--ignore", multiple=True, metavar="NAME", help=FIELD_HELP.format("ignore"))
@click.option("--symbols", metavar="COL", help="The var column of an AnnData file that holds the gene symbols.")
@click.option("--keep-controls", is_flag=True, help="Treat control probes as genes.")
@click.option(
    "--absent-genes",
    type=click.Choice(["unmeasured", "zero"]),
    help="How to interpret genes that are zero in every cell of some samples and expressed in others. "
    "[default: detected from the data]",
)
@click.option(
    "--measured-gene",
    "measured_genes",
    multiple=True,
    metavar="GENE",
    help="A gene whose zeros are true measurements in every sample, such as a knock-out. May be repeated.",
)
@click.option("--positions", metavar="KEY", help="The obsm key of the positions, or 'none' for dissociated cells.")
@click.option("--xy", nargs=2, metavar="COL COL", help="The two columns that hold the x and y positions.")
@click.option("--um-per-unit", type=float, help="Micrometres per unit of the file's positions, or 0 if unknown.")
@click.option("--y-down/--y-up", default=None, help="The direction of the y axis in plots.")
@click.option("--registered/--not-registered", default=None, help="Whether all sections share one coordinate system.")
@click.option(
    "--split-sections/--no-split-sections",
    default=True,
    help="Split a section whose cores, images or fields of view overlap into separate sections.",
)
@click.option("--keep-off-tissue", is_flag=True, help="Keep Visium spots whose in_tissue is 0.")
@click.option("--bin-size", type=int, help="The side length of a Stereo-seq bin, in spots. [default: 50]")
@add_column_kind_options
@add_label_value_options
@add_part_options
@click.option("--dry-run", is_flag=True, help="Read the files and print the summary, but store nothing.")
@pass_library
def add_dataset(
    library: Library,
    paths: tuple[Path, ...],
    name: str,
    description: str,
    dry_run: bool,
    skip: tuple[str, ...],
    is_linked: bool,
    **option_values: Any,
) -> None:
    """Import files or directories into the library as one dataset.

    The format is detected from the files: .h5ad, .h5mu, Zarr, Xenium, MERSCOPE, CosMx, Visium, Baysor, ProSeg,
    Stereo-seq, 10x, loom, a count table, or a table of coordinates and cell types.
    Several paths become the sections of one dataset. Images, cell outlines and transcripts that lie beside the
    counts are attached afterwards.
    """
    from nichelens.data.readers.pipeline.importer import READ_PROGRESS_FRACTION, read_dataset
    from nichelens.data.readers.pipeline.summary import summarize_import
    from nichelens.models.ingestion.attaching import attach_imported_sources
    from nichelens.models.ingestion.imaging_preview import preview_imaging

    if not dry_run:
        require_writable(library.directory)
    library.validate_name(name)
    options = ImportOptions(**option_values)  # each remaining click option is named after a field
    with show_progress_bar() as progress:
        read_progress = progress.start_stage("Reading", 0, READ_PROGRESS_FRACTION)
        imported = read_dataset(paths, options, read_progress, scratch_directory=library.scratch_directory)
        if not dry_run:
            progress.start_stage("Storing", READ_PROGRESS_FRACTION, 1)
            dataset = restore_exported_filter(library.add_dataset(imported, name, description))
    for title, text in summarize_import(imported).items():
        click.echo(f"{title:<11} {text}")
    echo_notes(imported.notes)
    if dry_run:
        preview = preview_imaging(imported)
        echo_notes([*preview.describe_parts(skip, is_linked=is_linked), *preview.problems])
        click.echo("Nothing was added.")
        return
    click.echo(f"Added {name.strip()}.")
    imported_sources = imported.sources
    del imported  # frees the matrix
    with show_progress_bar() as progress:
        _, failures = attach_imported_sources(
            dataset, imported_sources, AttachOptions(skip=skip, is_linked=is_linked), progress
        )
    echo_notes(WARNING_PREFIX + failure for failure in failures)
