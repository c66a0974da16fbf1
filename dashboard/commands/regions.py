"""The `nichelens regions` commands, which manage a dataset's named regions."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import click

from nichelens.dashboard.commands.dataset_options import echo_notes
from nichelens.dashboard.commands.edit import commit_without_confirmation, echo_outcome
from nichelens.dashboard.commands.tasks import build_click_option
from nichelens.dashboard.commands.terminal import pass_library, show_progress_bar
from nichelens.data.core.regions import read_region
from nichelens.data.editing.regions import propose_adding_outlines, propose_deleting_region, propose_renaming_region
from nichelens.data.export.geojson import build_feature_collection
from nichelens.data.export.output_paths import resolve_output_path
from nichelens.data.library import Library
from nichelens.data.readers.geojson import read_geojson_file, read_outlines
from nichelens.data.runtime.formatting import format_count
from nichelens.data.store.atomic_io import stage_file
from nichelens.models.running import run
from nichelens.models.tasks.regions import FindRegions, propose_found_region

SCALE_HELP = "The size of one unit of the file, such as a pixel, in µm or else in the unit of the positions."


@click.group("regions")
def regions() -> None:
    """Find, import, export, rename and delete named regions of the tissue."""


@regions.command("list")
@click.argument("dataset")
@pass_library
def list_regions(library: Library, dataset: str) -> None:
    """List the regions. `nichelens analyze regions` measures their objects."""
    latest = library.dataset(dataset)
    for name in latest.manifest.regions:
        region = read_region(latest, name)
        click.echo(f"{name}: {format_count(sum(map(len, region.outlines.values())), 'object')}. {region.source}")
    if not latest.manifest.regions:
        click.echo(f"{latest.name} has no regions.")


@regions.command(
    "find", params=[build_click_option(option) for option in FindRegions.list_options() if option.name != "label"]
)
@click.argument("dataset")
@click.option("--name", help="The name of the region, which replaces one of that name. [default: the values]")
@pass_library
def find_region(library: Library, dataset: str, name: str | None, **options: Any) -> None:
    """Outline the areas in which some cell types, or the cells of a domain, are concentrated."""
    latest, task = library.dataset(dataset), FindRegions(**options)
    with show_progress_bar() as progress:
        result = run(task, latest, progress, replace_current=False)
    echo_notes(result.notes)
    echo_outcome(
        commit_without_confirmation(
            latest, partial(propose_found_region, name=name or task.default_region_name, result=result)
        )
    )


@regions.command("import")
@click.argument("dataset")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--name", help="One region name for all outlines. [default: each outline's class, else its name]")
@click.option("--section", help="The section of the outlines. [default: the one that the file names]")
@click.option("--scale", type=float, help=f"{SCALE_HELP} [default: 1; required for QuPath's pixels]")
@pass_library
def import_regions(library: Library, dataset: str, file: Path, **options: Any) -> None:
    """Add the outlines in a GeoJSON file, from QuPath, Xenium Explorer or shapely."""
    latest = library.dataset(dataset)
    imported = read_outlines(latest, read_geojson_file(file), file.name, **options)
    echo_notes(imported.notes)
    propose = partial(propose_adding_outlines, outlines_by_name=imported.outlines_by_name, source=imported.source)
    echo_outcome(commit_without_confirmation(latest, propose))


@regions.command("export")
@click.argument("dataset")
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--region", "names", multiple=True, help="A region to export. May be repeated. [default: all]")
@click.option("--section", help="The only section to export, as QuPath needs. [default: all]")
@click.option("--scale", type=float, default=1, show_default=True, help=SCALE_HELP)
@click.option("--overwrite", is_flag=True, help="Replace an existing file.")
@pass_library
def export_regions(library: Library, dataset: str, out: Path, overwrite: bool, **options: Any) -> None:
    """Write the outlines of regions as GeoJSON."""
    output_path = resolve_output_path(library, out, (".geojson", ".json"), overwrite=overwrite)
    collection = build_feature_collection(library.dataset(dataset), **options)
    with stage_file(output_path) as temporary_path:
        temporary_path.write_text(json.dumps(collection), encoding="utf-8")
    click.echo(f"Wrote {format_count(len(collection['features']), 'outline')} to {out}.")


@regions.command("rename")
@click.argument("dataset")
@click.argument("name")
@click.argument("new_name")
@pass_library
def rename_region(library: Library, dataset: str, name: str, new_name: str) -> None:
    """Rename a region."""
    echo_outcome(
        commit_without_confirmation(
            library.dataset(dataset), partial(propose_renaming_region, name=name, new_name=new_name)
        )
    )


@regions.command("delete")
@click.argument("dataset")
@click.argument("name")
@pass_library
def delete_region(library: Library, dataset: str, name: str) -> None:
    """Delete a region. `nichelens undo` restores it."""
    echo_outcome(commit_without_confirmation(library.dataset(dataset), partial(propose_deleting_region, name=name)))
