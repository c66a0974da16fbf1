"""The Gallery tab: a page of crops of the selected cells, at one scale."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from nichelens.dashboard.components.crops import render_crops
from nichelens.dashboard.components.legends import render_legend
from nichelens.dashboard.components.tissue_controls import add_tissue_controls
from nichelens.dashboard.figures.crops import CropGrid, CropTarget
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, EmptyState, Node
from nichelens.dashboard.framework.registry import Tab
from nichelens.dashboard.framework.unknown_genes import check_gene_text
from nichelens.dashboard.maps.colormap import ColourEncoding, encode_groups
from nichelens.dashboard.maps.crops import CropSheet, crop_cell
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.tissue_layers import TissueStyle
from nichelens.dashboard.pages.explore.colours import EncodedVariable
from nichelens.dashboard.pages.explore.crop_maps import build_crop_map, compute_default_crop_size, format_type_name
from nichelens.dashboard.pages.explore.gallery_order import add_order_controls
from nichelens.dashboard.pages.explore.inspected_cell import CELL_PARAMETER, CENTRE_PARAMETER
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.imaging.placement import list_attachments
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count, format_number
from nichelens.models.resolvi.inspection import get_type_names

PAGE_SIZES = ("12", "24", "48")
DEFAULT_PAGE_SIZE = "24"
MAX_CAPTION_GENES = 4
CROP_SIZE_RANGE_SPACINGS = 0.2, 100  # in distances between neighbouring cells
FOOTER_HEIGHT_PX = 56
# A click opens the cell on the map of measured positions, zoomed to it, with all sections.
CLICK_VALUES = {"tab": "maps", CENTRE_PARAMETER: "true", "section": "", "layout": "measured"}


def render_gallery_tab(context: RequestContext) -> Node:
    dataset, controls = context.dataset, context.controls
    if not dataset.is_spatial:
        text = f"The gallery shows cells in their tissue, and {dataset.name} has no measured positions."
        return EmptyState("No tissue to show", text, icon="grid-3x3-gap")
    style = add_tissue_controls(context, dataset)
    gene_indices = _add_gene_control(context, style)
    x, y = dataset.layout("measured").positions.T[:2]
    mask = dataset.get_selection(context.selection).mask & np.isfinite(x + y)
    order = add_order_controls(context, gene_indices)
    page_size = int(controls.add_select("per-page", "Cells per page", PAGE_SIZES, DEFAULT_PAGE_SIZE))
    if not (n_cells := np.count_nonzero(mask)):
        raise NichelensError("None of these cells has a position.")
    page_count = math.ceil(n_cells / page_size)
    page = min(
        max(int(controls.add_number_input("gallery-page", f"Page, of {page_count:,}", 1, is_integer=True)), 1),
        page_count,
    )
    start = (page - 1) * page_size
    cell_indices = order.list_first_cells(mask, start + page_size)[start:]

    spec, outlines = build_crop_map(dataset, _encode_cell_types(context), style)
    size = _add_size_control(context, spec)
    table = _tabulate_cells(dataset, cell_indices, gene_indices).assign(**order.tabulate_values(cell_indices))
    captions = _build_captions(dataset, table, gene_indices)
    crops = [
        replace(crop_cell(spec, cell_index, size, outlines), caption=caption)
        for cell_index, caption in zip(cell_indices.tolist(), captions, strict=True)
    ]
    sheet = CropSheet(spec, [crops[0].with_scale_bar(spec.unit), *crops[1:]], table)
    area_px = context.screen.get_body_width(), context.screen.get_body_height() - FOOTER_HEIGHT_PX
    total = format_count(n_cells, "selected cell" if context.selection else "cell")
    title = f"{start + 1:,}–{start + len(crops):,} of {total}, {order.description}"
    if gene_indices and (fit := dataset.get_layers_result()):
        context.results.used.append(fit)
        title += " (counts: raw → corrected)"
    return render_crops(
        context,
        "gallery",
        title,
        sheet,
        CropGrid.fit_area(len(crops), sheet.caption_line_count, *area_px),
        targets=[
            CropTarget(index, (0.5, 0.5), 1, "\n".join(caption), [cell_id, *CLICK_VALUES.values()])
            for index, (cell_id, caption) in enumerate(zip(table["cell"], captions, strict=True))
        ],
        click_parameters=[CELL_PARAMETER, *CLICK_VALUES],
        tools=_render_page_buttons(page, page_count),
        footer=render_legend(spec.encoding) if spec.encoding else None,
        caption=_describe_crops(dataset, size, gene_indices),
        hint="Click a cell to open it on the map."
        + ("" if context.selection else " Select cells there to see only them."),
    )


def _add_gene_control(context: RequestContext, style: TissueStyle) -> list[int]:
    """Return the genes of the captions: those whose transcripts are shown, or else those of a control."""
    dataset, names = context.dataset, list(style.gene_names)
    if dataset.has_expression and not list_attachments(dataset, "transcripts"):
        text = context.controls.add_gene_input("genes", "Genes, with commas between")
        names = check_gene_text(dataset, "genes", text, is_single=False).known if text else []
    return list(dict.fromkeys(map(dataset.get_gene_index, names)))


def _add_size_control(context: RequestContext, spec: MapSpec) -> float:
    label = f"Crop size ({spec.unit})" if spec.unit else "Crop size"
    size = context.controls.add_number_input("crop-size", label, compute_default_crop_size(spec))
    min_size, max_size = np.multiply(CROP_SIZE_RANGE_SPACINGS, spec.grid.cell_spacing)
    if not min_size <= size <= max_size:
        raise NichelensError(
            f"“Crop size” must be from {format_number(min_size)} to {format_number(max_size)}, not {size:g}."
        )
    return size


def _encode_cell_types(context: RequestContext) -> ColourEncoding:
    dataset = context.dataset
    if dataset.label_column is None:
        return EncodedVariable.from_no_variable(dataset).encoding
    return encode_groups(dataset.label_column, dataset.get_labels(), get_column_colours(dataset))


def _tabulate_cells(dataset: Dataset, cell_indices: np.ndarray, gene_indices: list[int]) -> pd.DataFrame:
    """Return the source data. A gene has a column for each layer, with NaN where it was not measured."""
    sections, (x, y) = dataset.sections, dataset.layout("measured").positions[cell_indices].T[:2]
    columns = {
        "cell": [dataset.cell_ids[index] for index in cell_indices],
        "cell_type": get_type_names(dataset, cell_indices),
        "section": [sections.names[code] for code in sections.codes[cell_indices]],
        "x": x,
        "y": y,
    }
    for gene_index in gene_indices:
        for layer_name in [name for name in dataset.layer_names if name != "generated"]:
            values = dataset.get_layer(layer_name).get_gene_values(gene_index)[cell_indices]
            columns[f"{dataset.genes['name'].iloc[gene_index]} {layer_name}"] = values
    return pd.DataFrame(columns)


def _build_captions(dataset: Dataset, table: pd.DataFrame, gene_indices: list[int]) -> list[list[str]]:
    captions, has_sections = [], len(dataset.sections) > 1
    genes = [(dataset.genes["name"].iloc[i], dataset.gene_display_names[i]) for i in gene_indices[:MAX_CAPTION_GENES]]
    for row in table.to_dict("records"):
        lines = [row["cell"], format_type_name(dataset, row["cell_type"]), row["section"] if has_sections else ""]
        for name, display_name in genes:
            raw, corrected = row[f"{name} raw"], row.get(f"{name} corrected")
            text = format_number(raw) + ("" if corrected is None else f" → {corrected:.1f}")
            lines.append(f"{display_name} {'not measured' if np.isnan(raw) else text}")
        captions.append(list(filter(None, lines)))
    return captions


def _describe_crops(dataset: Dataset, size: float, gene_indices: list[int]) -> str:
    sentences = [f"Each crop is {format_number(size)} {dataset.manifest.unit or 'units'} wide."]
    if len(gene_indices) > MAX_CAPTION_GENES:
        sentences.append(f"Captions list the first {MAX_CAPTION_GENES} genes, and the source data has all.")
    return " ".join(sentences)


def _render_page_buttons(page: int, page_count: int) -> list[Button]:
    return [
        Button(
            "",
            icon=icon,
            tooltip=f"{name} page",
            disabled=not 1 <= target <= page_count,
            disabled_reason=f"This is the {end} page.",
            changes={"gallery-page": target},
        )
        for name, icon, target, end in (
            ("Previous", "chevron-left", page - 1, "first"),
            ("Next", "chevron-right", page + 1, "last"),
        )
    ]


GALLERY_TAB = Tab("gallery", "Gallery", render_gallery_tab)
