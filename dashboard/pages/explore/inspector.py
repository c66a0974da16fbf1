"""The panel beside the maps that describes one cell. The query parameter `cell-id` holds its id."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from nichelens.dashboard.components.crops import CropCard, render_crops
from nichelens.dashboard.components.tissue_controls import add_tissue_controls
from nichelens.dashboard.figures.crops import GAP_PX, LINE_HEIGHT_PX, CropGrid, CropTarget
from nichelens.dashboard.figures.reports.cell_counts import plot_cell_counts
from nichelens.dashboard.figures.reports.denoise_report import SOURCE_COLOURS
from nichelens.dashboard.framework.cards import Card, FigureSpec, TableDownload, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Badge, Button, Container, Node, get_link_attributes
from nichelens.dashboard.maps.colormap import ColourEncoding
from nichelens.dashboard.maps.crops import CropSheet, crop_cell
from nichelens.dashboard.pages.explore.crop_maps import build_crop_map, compute_default_crop_size, format_type_name
from nichelens.dashboard.pages.explore.inspected_cell import CELL_PARAMETER, CENTRE_PARAMETER, InspectedCell
from nichelens.dashboard.style import ACCENT_COLOUR
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.palette import MISSING_COLOUR
from nichelens.data.imaging.placement import list_attachments
from nichelens.data.runtime.formatting import format_count, format_number
from nichelens.models.resolvi.inspection import CellInspection, get_type_names

PANEL_WIDTH_PX = 350  # as assets/explore.css sets it
CROP_PX = 316
MAX_PLOTTED_GENES = 20
TABLE_HEIGHT_PX = 260
NEIGHBOUR_TARGET_SIZE = 0.16  # of the side of the crop
SOURCE_NAMES = {"true": "Own", "diffusion": "Neighbours", "background": "Background"}
SOURCE_COLUMNS = {"true": "corrected", "diffusion": "from_neighbours", "background": "from_background"}
GENE_HEADERS = {"gene": "Gene", "raw": "Raw", "corrected": "Corrected", "top_donor": "Top donor"}
ESTIMATE_CAPTION = (
    "An estimate of resolVI from distances and expression. Neighbours of one type are hard to tell apart, and "
    "exchange between similar cells mostly counts as own."
)


def render_inspector(context: RequestContext, cell: InspectedCell | None, encoding: ColourEncoding) -> Container:
    """Return the panel, which is hidden without a `cell`. `encoding` colours the cells in its crop."""
    cards = _Inspector(context, cell).render_cards(encoding) if cell else []
    return Container(cards, tag="Aside", id="inspector", css_class="stack", hidden=not cards)


@dataclass(frozen=True)
class _Inspector:
    context: RequestContext
    cell: InspectedCell

    def render_cards(self, encoding: ColourEncoding) -> list[Node]:
        (type_name,) = get_type_names(self.cell.dataset, np.array([self.cell.index]))
        title = " · ".join(filter(None, [self.cell.id, format_type_name(self.cell.dataset, type_name)]))
        close_button = Button("", icon="x-lg", tooltip="Close the cell", changes={CELL_PARAMETER: None})
        if self.cell.position is None:
            text = Container("This cell has no measured position.", css_class="padded muted")
            cards: list[Node] = [Card("cell", title, text, tools=[close_button])]
        else:
            cards = [self._render_crop(title, encoding, close_button)]
        if fit := self.cell.dataset.get_layers_result():
            self.context.results.used.append(fit)
        if inspection := self.cell.inspection:
            cards += [self._render_sources(inspection), *self._render_genes(inspection)]
        return cards

    def _render_crop(self, title: str, encoding: ColourEncoding, close_button: Button) -> CropCard:
        cell, dataset, donors = self.cell, self.cell.dataset, self.cell.donors
        style = add_tissue_controls(self.context, dataset)
        if list_attachments(dataset, "transcripts"):
            style = replace(
                style, shows_all_transcripts=not style.gene_names, shows_probability=bool(dataset.get_layers_result())
            )
            style = replace(style, cell_style="outlined") if style.cell_style == "filled" else style
        spec, outlines = build_crop_map(dataset, encoding, style)
        size = max(compute_default_crop_size(spec), 2.2 * max(donors["distance"], default=0))
        crop, targets, caption = crop_cell(spec, cell.index, size, outlines), [], []
        for rank, (index, width_px) in enumerate(cell.arrow_widths_px.items(), 1):
            position, donor = spec.facets.positions[index, :2], donors.loc[index]
            crop = crop.with_arrow(position, width_px, str(rank))
            x, y = crop.to_crop(position[None])[0]
            tooltip = f"{donor['cell']}\n{format_type_name(dataset, donor['cell_type'])}".strip()
            targets.append(CropTarget(0, (x, y), NEIGHBOUR_TARGET_SIZE, tooltip, [donor["cell"]]))
            caption.append(f"{rank}: {' · '.join(tooltip.splitlines())}, estimated counts {donor['counts']:.1f}")
        if self.context.screen.is_print:  # a page lists the donors in the next card
            crop = replace(crop, caption=caption)
        x, y = spec.facets.positions[cell.index, :2]
        cell_row = pd.DataFrame({"cell": [cell.id], "x": [x], "y": [y]})
        neighbours = cell.inspection.neighbours if cell.inspection else None
        zoom_button = Button(
            "",
            icon="crosshair",
            tooltip="Zoom the map to this cell",
            changes={CENTRE_PARAMETER: True, "layout": None} | self._get_section_change(),
        )
        return render_crops(
            self.context,
            "cell",
            title,
            CropSheet(spec, [crop.with_scale_bar(spec.unit)], cell_row if neighbours is None else neighbours),
            CropGrid(
                1,
                1,
                min(CROP_PX, self.context.screen.get_body_height(0.56)) - GAP_PX,
                LINE_HEIGHT_PX * len(crop.caption),
            ),
            targets=targets,
            click_parameters=[CELL_PARAMETER],
            tools=[zoom_button, close_button],
        )

    def _get_section_change(self) -> dict[str, str]:
        """Return the change of the parameter `section` after which the map has the cell."""
        sections = self.cell.dataset.sections
        is_restricted = self.context.url_state.get_text("section")
        return {"section": sections.names[sections.codes[self.cell.index]]} if is_restricted else {}

    def _render_sources(self, inspection: CellInspection) -> Card | None:
        dataset, title = self.cell.dataset, f"Sources of {format_count(inspection.genes['raw'].sum(), 'count')}"
        if not (dataset.is_spatial and dataset.is_counts):
            return None
        if inspection.fractions is None or inspection.neighbours is None:
            if dataset.get_layers_result():
                return Card("cell-sources", title, Container(inspection.problem, css_class="padded muted"))
            button = Button("Denoise", variant="primary", page="train", changes={"tab": "denoise"})
            text = Container(
                "resolVI can estimate which counts came from neighbouring cells.", tag="P", css_class="mb-2"
            )
            return Card("cell-sources", title, Container([text, button], css_class="padded"))
        content = [_render_fraction_bar(inspection.fractions), *self._render_donors(inspection.neighbours)]
        table = TableSpec("cell-neighbours", "Neighbours", inspection.neighbours, subject=[self.cell.id, "neighbours"])
        tools = [Badge("Estimate", "model"), TableDownload(table)]
        return Card(
            "cell-sources", title, Container(content, css_class="padded"), tools=tools, caption=ESTIMATE_CAPTION
        )

    def _render_donors(self, neighbours: pd.DataFrame) -> list[Node]:
        """Return a button for each neighbour. Those without an arrow are in a collapsed list."""
        buttons: list[Node] = [self._render_donor(rank, row) for rank, (_, row) in enumerate(neighbours.iterrows(), 1)]
        n_donors = len(self.cell.donors)
        if n_donors == len(buttons):
            return buttons
        others = format_count(len(buttons) - n_donors, "other neighbour" if n_donors else "neighbour")
        summary = f"{others}: {neighbours['counts'].iloc[n_donors:].sum():.1f} in all"
        details = Container([Container(summary, tag="Summary"), *buttons[n_donors:]], tag="Details", css_class="fold")
        return [*buttons[:n_donors], details]

    @cached_property
    def _type_colours(self) -> dict[str, str]:
        return dict(get_column_colours(self.cell.dataset)) if self.cell.dataset.label_column else {}

    def _render_donor(self, rank: int, donor: pd.Series) -> Container:
        colour, unit = self._type_colours.get(donor["cell_type"], MISSING_COLOUR), self.cell.dataset.manifest.unit
        swatch = Container(None, tag="I", attributes={"style": {"background": colour}})
        distance = " ".join(filter(None, [format_number(donor["distance"], 2), unit]))
        parts: list[Node] = [
            str(rank),
            [
                swatch,
                " · ".join(filter(None, [format_type_name(self.cell.dataset, donor["cell_type"]), donor["cell"]])),
            ],
            f"{donor['counts']:.1f}",
            " · ".join(filter(None, [distance, donor["top_genes"]])),
        ]
        return Container(
            [Container(part, tag="Span") for part in parts],
            tag="Button",
            css_class="donor",
            tooltip=f"{donor['cell']} gave an estimated {donor['counts']:.1f} of these counts. Click to inspect it.",
            attributes=get_link_attributes(changes={CELL_PARAMETER: donor["cell"]}),
        )

    def _render_genes(self, inspection: CellInspection) -> list[Node]:
        dataset, genes = self.cell.dataset, inspection.genes
        if genes.empty:
            return []
        parts, plotted = {"raw": ("Raw", ACCENT_COLOUR)}, genes
        if inspection.neighbours is not None:
            parts = {SOURCE_COLUMNS[source]: (name, SOURCE_COLOURS[source]) for source, name in SOURCE_NAMES.items()}
        elif "corrected" in genes:
            parts = {"corrected": ("Own", SOURCE_COLOURS["true"]), "removed": ("Removed", SOURCE_COLOURS["diffusion"])}
            plotted = genes.assign(removed=genes["raw"] - genes["corrected"])
        noun = "counts" if dataset.is_counts else "values"
        plot = partial(plot_cell_counts, plotted.head(MAX_PLOTTED_GENES), parts, f"Raw {noun}")
        caption = "“Own” is the corrected count." if "corrected" in genes else None
        has_transcripts = bool(list_attachments(dataset, "transcripts"))
        return [
            FigureSpec("cell-counts", f"Top genes of {self.cell.id}", plot, caption=caption),
            TableSpec(
                "cell-genes",
                "All genes",
                genes.round(3),
                headers={column: header for column, header in GENE_HEADERS.items() if column in genes},
                height=TABLE_HEIGHT_PX,
                click_parameters={"transcripts": "gene"} if has_transcripts else {},
                subject=[self.cell.id, "genes"],
                hint="Click a gene to see only its transcripts." if has_transcripts else None,
            ),
        ]


def _render_fraction_bar(fractions: dict[str, float]) -> Node:
    segments, entries = [], []
    for source, name in SOURCE_NAMES.items():
        style = {"background": SOURCE_COLOURS[source]}
        segments.append(Container(None, tag="I", attributes={"style": style | {"width": f"{fractions[source]:.2%}"}}))
        swatch = Container(None, tag="I", attributes={"style": style})
        entries.append(Container([swatch, f"{name} {fractions[source]:.0%}"], tag="Span"))
    return [Container(segments, css_class="source-bar"), Container(entries, css_class="map-legend px-0")]
