"""The cards of the denoising QC report on the sources of counts, double positives and the latent space."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from nichelens.dashboard.components.double_positives import render_double_positive_button
from nichelens.dashboard.components.job_status import render_when_ready
from nichelens.dashboard.components.legends import render_legend
from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.figures.reports import denoise_report as figures
from nichelens.dashboard.framework.cards import FigureSpec, PlotFunction, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Container, Node, Row, Statistic
from nichelens.dashboard.maps.colormap import encode_groups, encode_values
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import MISSING_GROUP_NAME
from nichelens.data.core.layers import LayerName
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.resolvi.output import FRACTION_COLUMNS, read_fit
from nichelens.models.tasks.common.denoise_report_sample import get_normalized_expression, sample_qc_cells
from nichelens.models.tasks.denoise_report import DenoiseReportOutput

CARD_HEIGHT_PX = 300
MAX_SCATTER_CELLS = 2500
MAX_LEGEND_ENTRIES, MAX_COLOURED_TYPES = 16, 60  # in the scatter plot of two genes
TYPE_ROW_PX = 13
MAX_SOURCE_TYPES, MAX_SIMILARITY_TYPES = 60, 25  # with more, their names would overlap on the axes
HIGHER_IS_BETTER, LOWER_IS_BETTER = "Higher is better", "Lower is better"
# The title, baseline and goal of each measure of the summary table that has a value before and after denoising.
MEASURE_LABELS = {
    "exclusive_pairs": ("Double positives", "in raw counts", LOWER_IS_BETTER),
    "coexpressed_pairs": ("Co-expressed pairs", "in raw counts", "Should not fall"),
    "label_agreement": ("Label agreement", "with PCA", HIGHER_IS_BETTER),
    "batch_mixing": ("Batch mixing", "with PCA", HIGHER_IS_BETTER),
}
PAIR_HEADERS = {"gene_a": "Gene", "gene_b": "With", "kind": "Kind", "raw": "Raw"}


@dataclass(frozen=True)
class ReportCards:
    """Render the cards of one dataset's report.

    Attributes
    ----------
    layer
        The denoised layer that is compared with raw counts.
    name_suffix
        Makes the card names unique when two reports are shown. If it is set, titles also name the dataset.
    """

    context: RequestContext
    dataset: Dataset
    report: DenoiseReportOutput
    layer: LayerName
    name_suffix: str = ""

    @cached_property
    def pair_table(self) -> pd.DataFrame | None:
        return self.report.pair_table

    def render_summary(self) -> Node:
        summary = self.report.summary_table.set_index("measure")
        if self.pair_table is not None:  # the stored summary is for the corrected layer
            for pair_kind, rate in self.pair_table.groupby("kind")[self.layer].mean().items():
                summary.loc[f"{pair_kind.replace('-', '')}_pairs", "after"] = rate
        values, statistics = summary["after"], []
        if "markers_in_own_type" in values:
            removal_text = f"{1 - values['markers_in_other_types']:.0%} removed from other types"
            statistics.append(
                Statistic(
                    "Mean marker retention", f"{values['markers_in_own_type']:.0%}", removal_text, HIGHER_IS_BETTER
                )
            )
        for measure, (title, baseline, goal) in MEASURE_LABELS.items():
            if measure == "label_agreement" and (reason := self.report.circularity_reason):
                statistics.append(Statistic(title, "Left out", f"Circular: {reason}"))
            elif np.isfinite(values.get(measure, np.nan)):
                before, after = (f"{value:.{2 if value < 0.01 else 1}%}" for value in summary.loc[measure])
                statistics.append(Statistic(title, after, f"{before} {baseline}", goal))
        rows = [Row(statistics[:3]), Row(statistics[3:])] if self.name_suffix else Row(statistics)
        return Container(rows, css_class="stack")

    def render_source_cards(self, source: str) -> list[Node]:
        """Return a map of each cell's fraction of counts from `source`, and the fractions of each cell type."""
        type_table, title = self.report.type_table, f"{source.capitalize()} fraction"
        caption = None
        if len(type_table) > MAX_SOURCE_TYPES:
            caption = f"The {MAX_SOURCE_TYPES} largest of {format_count(len(type_table), 'type')} are shown."
            type_table = type_table.nlargest(MAX_SOURCE_TYPES, "n_cells")
        height = max(380, 80 + TYPE_ROW_PX * len(type_table))
        encoding = encode_values(title, self.dataset.get_column(FRACTION_COLUMNS[source]).numeric_values)
        map_title = self.format_title(f"{title} of each cell")
        spec = MapSpec.from_layout(map_title, self.dataset, [CellLayer(encoding)], layout="measured")
        plot = partial(figures.plot_source_fractions, type_table)
        return [
            render_map(self.context, f"shares{self.name_suffix}", spec, height=height),
            self._build_figure("types", "Sources of each cell type's counts", plot, height=height, caption=caption),
        ]

    def render_retention(self) -> FigureSpec:
        plot = partial(figures.plot_marker_retention, self.report.retention_table)
        caption = (
            f"One point per marker from {self.report.marker_origin}. The top right is best, and random removal would "
            "lie on the dotted line."
        )
        return self._build_figure("kept", "Marker retention and removal", plot, caption=caption)

    def render_binned_rates(self) -> FigureSpec:
        plot = partial(figures.plot_rates_by_true_fraction, self.report.bin_table, self.layer)
        caption = (
            "Denoising should reduce exclusive pairs, but retain co-expressed pairs and markers in their cell type."
        )
        return self._build_figure("bins", "From the most to the least contaminated cells", plot, caption=caption)

    def render_similarity(self) -> FigureSpec:
        table = self.report.similarity_table
        assert table is not None  # the card is rendered only if there are markers
        caption = f"Cosine similarity of summed markers: raw above the diagonal, {self.layer} below. {LOWER_IS_BETTER}."
        peak_similarities = table[table["a"] != table["b"]].groupby("a")["raw"].max()
        if len(peak_similarities) > MAX_SIMILARITY_TYPES:
            names = peak_similarities.fillna(0).nlargest(MAX_SIMILARITY_TYPES).index
            table = table[table["a"].isin(names) & table["b"].isin(names)]
            caption += f" The {MAX_SIMILARITY_TYPES} most similar of {format_count(len(peak_similarities), 'type')}."
        plot = partial(figures.plot_marker_similarity, table, self.layer)
        height = max(CARD_HEIGHT_PX, 130 + TYPE_ROW_PX * table["a"].nunique())
        return self._build_figure(
            "cosines", "Marker similarity between cell types", plot, height=height, caption=caption
        )

    def render_gene_pair(self, gene_names: list[str]) -> Node:
        """Return a scatter plot of two genes. An invalid gene shows an error in this card only."""
        return render_when_ready(self.context, partial(self._build_gene_pair_figure, gene_names))

    def render_pair_table(self) -> TableSpec:
        return TableSpec(
            f"pairs{self.name_suffix}",
            self.format_title("Double positives"),
            self.pair_table,
            headers=PAIR_HEADERS | {self.layer: self.layer.capitalize()},
            height=CARD_HEIGHT_PX,
            click_parameters={"x": "gene_a", "y": "gene_b"},
        )

    def render_loss_curve(self) -> FigureSpec:
        fit = read_fit(self.dataset)
        plot = partial(figures.plot_loss_curve, fit.loss_table["loss"], fit.n_steps)
        return self._build_figure("loss", "Training loss", plot, caption="The loss should fall and then level off.")

    def _build_gene_pair_figure(self, gene_names: list[str]) -> FigureSpec:
        dataset, cell_indices = self.dataset, sample_qc_cells(self.dataset, MAX_SCATTER_CELLS, seed=0)
        labels = dataset.get_labels(self.report.label_column)
        palette = get_column_colours(dataset, self.report.label_column)
        encoding, sample_note = encode_groups("Cell type", labels, palette), ""
        if encoding.rare_mask is not None:
            cell_indices = np.union1d(cell_indices, np.flatnonzero(encoding.rare_mask))
            sample_note = " The sample includes all cells of the rarest types."
        gene_indices = np.array([dataset.get_gene_index(name) for name in gene_names])
        gene_panels = dataset.sparse_layer().gene_panels
        panel_has_both = gene_panels.is_measured[:, gene_indices].all(axis=1)
        cell_indices = cell_indices[panel_has_both[gene_panels.cell_panel_indices[cell_indices]]]
        if not len(cell_indices):
            raise NichelensError(f"No section of {dataset.name} measured both {gene_names[0]} and {gene_names[1]}.")
        layers: tuple[LayerName, ...] = ("raw", self.layer)
        values = {str(layer): get_normalized_expression(dataset, layer, cell_indices, gene_indices) for layer in layers}
        # The code -1 of an unlabelled cell selects the last element.
        cell_labels = np.array([*labels.names, MISSING_GROUP_NAME])[labels.codes[cell_indices]]
        colours = {entry.name: entry.colour for entry in encoding.select_legend_entries(MAX_COLOURED_TYPES)}
        if len(encoding.legend_entries) > MAX_COLOURED_TYPES:
            sample_note += f" Of {format_count(len(labels), 'type')}, the largest and the rare ones are coloured."
        has_legend = len(labels) <= MAX_LEGEND_ENTRIES
        return self._build_figure(
            "two-genes",
            "Two genes before and after denoising",
            partial(figures.plot_gene_pair, values, list(dataset.genes["name"][gene_indices]), cell_labels, colours),
            caption=f"Counts of {format_count(len(cell_indices), 'cell')}, normalised to the median library size."
            + sample_note,
            footer=render_legend(encoding) if has_legend else None,
            tools=[render_double_positive_button(dataset, gene_names, "mixture")],
        )

    def _build_figure(
        self,
        name: str,
        title: str,
        plot: PlotFunction,
        *,
        height: int = CARD_HEIGHT_PX,
        caption: str | None = None,
        footer: Node = None,
        tools: Sequence[Node] = (),
    ) -> FigureSpec:
        title = self.format_title(title)
        return FigureSpec(
            name + self.name_suffix, title, plot, height=height, caption=caption, footer=footer, tools=tools
        )

    def format_title(self, title: str) -> str:
        """Return `title`, after the dataset's name if two reports are shown."""
        return f"{self.dataset.name}: {title[0].lower()}{title[1:]}" if self.name_suffix else title
