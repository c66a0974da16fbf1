"""`nichelens render`: write a map of a dataset as a PNG file."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from nichelens.dashboard.commands.terminal import pass_library
from nichelens.data.core.dataset import Dataset, LayoutKind
from nichelens.data.core.imputed_genes import IMPUTED_SUFFIX
from nichelens.data.core.layout_verdicts import VERDICT_PREFIX, list_dataset_verdicts
from nichelens.data.core.outdated import get_outdated_note
from nichelens.data.core.standard_outputs import LayoutOutput
from nichelens.data.export.imputed_expression import require_imputed_genes
from nichelens.data.export.output_paths import resolve_output_path
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.store.atomic_io import stage_file

if TYPE_CHECKING:
    from nichelens.dashboard.maps.colormap import ColourEncoding
    from nichelens.dashboard.maps.spec import MapSpec

LAYER_NAMES = ("image", "cells", "outlines", "nuclei", "transcripts")
MIN_WIDTH_PX = 16
MAX_WIDTH_PX = 8000
ENLARGED_NOTE = "Rare cells are enlarged as outlined dots. For their true size, add --no-enlarge-rare."

type Region = tuple[float, float, float, float]  # x0, y0, x1, y1


@click.command("render")
@click.argument("dataset_name", metavar="DATASET")
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--colour",
    metavar="COLUMN_OR_GENE",
    help="The column or gene by which cells are coloured. [default: the cell types, else total counts]",
)
@click.option("--section", help="The only section to draw. [default: all, side by side]")
@click.option(
    "--layout",
    type=click.Choice(["measured", "predicted"]),
    help="The positions to use. [default: measured, else predicted]",
)
@click.option(
    "--layers",
    default="cells",
    show_default=True,
    help=f"Comma-separated layers, from bottom to top. Available: {', '.join(LAYER_NAMES)}.",
)
@click.option("--image", metavar="NAME", help="The image to draw. [default: the first that shows nuclei]")
@click.option(
    "--channels",
    metavar="A,B",
    help="The image's channels to draw. [default: with cells, the nuclear stain in grey; else up to four]",
)
@click.option(
    "--contrast",
    type=(str, float, float),
    multiple=True,
    metavar="CHANNEL LOW HIGH",
    help="The values that a channel shows as black and at full brightness. [default: automatic]",
)
@click.option(
    "--channel-colour",
    type=(str, str),
    multiple=True,
    metavar="CHANNEL COLOUR",
    help="The colour of a channel, such as green or #00ff00.",
)
@click.option("--image-opacity", type=click.FloatRange(0, 1), help="The opacity of the image. [default: 1]")
@click.option(
    "--cell-style",
    type=click.Choice(["filled", "outlined", "rings", "dots"]),
    help="How cells are drawn that are large enough to show a shape. The first two need outlines. "
    "[default: outlined with an image or transcripts, else filled; without outlines, rings over an image, else dots]",
)
@click.option(
    "--cell-opacity",
    type=click.FloatRange(0, 1),
    help="The opacity of the cells. [default: 1, or 0.7 with transcripts]",
)
@click.option(
    "--enlarge-rare/--no-enlarge-rare",
    default=True,
    help="Draw rare cells as outlined dots on a map of 10,000 cells or more, as the dashboard does. [default: on]",
)
@click.option("--genes", metavar="A,B", help="The genes whose transcripts are drawn. [default: all, in one colour]")
@click.option(
    "--transcript-colour",
    type=click.Choice(["gene", "probability"]),
    help="Colour transcripts by gene, or by the probability that they belong to their cell. [default: gene]",
)
@click.option(
    "--region",
    type=(float, float, float, float),
    metavar="X0 Y0 X1 Y1",
    help="The rectangle to draw, in the section's coordinates. Saved flips and rotations are then not applied.",
)
@click.option(
    "--width",
    "width_px",
    type=click.IntRange(MIN_WIDTH_PX, MAX_WIDTH_PX),
    default=1600,
    show_default=True,
    metavar="PIXELS",
    help="The width of the image.",
)
@click.option("--bare", is_flag=True, help="Draw exactly the region, with no margin, title, legend or scale bar.")
@pass_library
def render_map(
    library: Library,
    dataset_name: str,
    out: Path,
    colour: str | None,
    section: str | None,
    layout: LayoutKind | None,
    layers: str,
    region: Region | None,
    width_px: int,
    bare: bool,
    enlarge_rare: bool,
    **layer_options: Any,
) -> None:
    """Draw a dataset's image, cells, outlines or transcripts in tissue, and write the map as a PNG file."""
    # These modules import matplotlib and plotly, which would slow down the start of every command.
    from nichelens.dashboard.commands.render_layers import LayerOptions, add_layers
    from nichelens.dashboard.maps.layers import CellLayer
    from nichelens.dashboard.maps.spec import MapSpec
    from nichelens.dashboard.printing.map_image import render_map_png

    output_path = resolve_output_path(library, out, [".png"], overwrite=True)
    layer_names = _parse_layer_names(layers)
    dataset = library.dataset(dataset_name)
    section_names = dataset.layout(layout).facets.names
    if section is not None and section not in section_names:
        raise NichelensError(f"--section {section!r} is not in {dataset.name}. Choose {format_choices(section_names)}.")

    encoding = _build_encoding(dataset, colour)
    title = dataset.name + (f", {section}" if section else "")
    title += f": {colour or encoding.title}" if "cells" in layer_names else ""
    warnings: list[str] = []
    if colour and colour not in dataset.columns and dataset.find_imputed_gene_index(colour) is not None:
        title = title.removesuffix(IMPUTED_SUFFIX) + IMPUTED_SUFFIX
        warnings += require_imputed_genes(dataset).result.notes
    if dataset.layout(layout).kind == "predicted" and (layout_result := dataset.get_layout_result()):
        warnings += filter(None, [*list_dataset_verdicts(dataset), get_outdated_note(layout_result, dataset)])
        if verdict := LayoutOutput.from_result(layout_result).verdict:
            title += f" · {VERDICT_PREFIX.lower()}: {verdict.level}"
    title += " · simulated data" if dataset.manifest.is_simulated else ""
    spec = MapSpec.from_layout(title, dataset, [CellLayer(encoding)], layout=layout, section=section).with_aspect(1.5)
    spec = add_layers(spec, dataset, layer_names, LayerOptions(**layer_options))
    if region:
        spec = _crop_to_region(spec, region)
    elif bare or (spec.background_colour and len(spec.grid.facets) == 1):
        spec = _crop_to_cells(spec)
    if enlarge_rare and (marked_spec := spec.enlarge_rare_cells()):
        spec = marked_spec
        warnings.append(ENLARGED_NOTE)

    png = render_map_png(spec, width_px=width_px, bare=bare)
    with stage_file(output_path) as temporary_path:
        temporary_path.write_bytes(png)
    for warning in warnings:
        click.echo(warning, err=True)
    click.echo(f"Wrote {out}.")


def _parse_layer_names(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if unknown_names := [name for name in names if name not in LAYER_NAMES]:
        raise NichelensError(
            f"--layers has no layer {format_choices(unknown_names)}. Choose from {format_choices(LAYER_NAMES)}."
        )
    return names


def _build_encoding(dataset: Dataset, colour: str | None) -> ColourEncoding:
    """Encode the column called `colour`, else the measured or imputed gene with that name."""
    from nichelens.dashboard.maps.colormap import encode_groups, encode_values
    from nichelens.data.core.group_colours import get_column_colours
    from nichelens.models.analysis.expression.normalization import NormalizedLayer

    name = colour or dataset.label_column
    if name is None:
        return encode_values(
            "Total counts" if dataset.is_counts else "Sum of values", dataset.sparse_layer().cell_totals
        )
    if name in dataset.columns:
        column = dataset.get_column(name)
        if column.kind == "text":
            raise NichelensError(f"--colour {name!r} is a text column. Choose a categorical or numeric one, or a gene.")
        if column.kind == "number":
            return encode_values(name, column.numeric_values)
        return encode_groups(name, column.groups, get_column_colours(dataset, name))
    imputed_genes, imputed_index = dataset.get_imputed_genes(), dataset.find_imputed_gene_index(name)
    if imputed_genes and imputed_index is not None:
        title = f"{imputed_genes.describe_gene(imputed_index)}: {imputed_genes.describe_scale()}"
        return encode_values(title, imputed_genes.get_map_values(imputed_index))
    try:
        gene_index = dataset.get_gene_index(name)
    except NichelensError as error:
        raise NichelensError(f"--colour {name!r} is neither a column nor a gene. {error}") from None
    expression = NormalizedLayer(dataset.sparse_layer(), np.ones(dataset.n_cells, bool))
    return encode_values(
        f"{dataset.genes['name'].iloc[gene_index]}: {expression.unit}", expression.get_gene_values(gene_index)
    )


def _crop_to_region(spec: MapSpec, region: Region) -> MapSpec:
    x0, y0, x1, y1 = region
    if not (all(map(math.isfinite, region)) and x0 < x1 and y0 < y1):
        raise NichelensError(f"--region needs finite X0 < X1 and Y0 < Y1, but is {x0:g} {y0:g} {x1:g} {y1:g}.")
    # A rotated section would have no axis-aligned viewport that equals the region.
    spec = replace(spec, facets=replace(spec.facets, orientation={}))
    if len(spec.grid.facets) > 1:
        raise NichelensError(
            f"--region is in the coordinates of one section. Add --section with one of "
            f"{format_choices(spec.facets.sections.names)}."
        )
    x, y = spec.grid.facets[0].to_plane(np.array([[x0, y0], [x1, y1]])).T
    return replace(spec, viewport=(x.min(), x.max(), y.min(), y.max()))


def _crop_to_cells(spec: MapSpec) -> MapSpec:
    """Limit the viewport to the bounding box of the cells, unless they lie on one horizontal or vertical line."""
    x, y = spec.grid.x.astype(float), spec.grid.y.astype(float)
    return replace(spec, viewport=(x.min(), x.max(), y.min(), y.max())) if np.ptp(x) and np.ptp(y) else spec
