"""The report that the Train page shows for a result of label transfer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from nichelens.dashboard.components.job_status import render_when_ready
from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.components.plotted_groups import describe_leading_groups
from nichelens.dashboard.components.reference_agreement import render_agreement_notice
from nichelens.dashboard.figures.genes.dotplot import plot_dotplot
from nichelens.dashboard.figures.reports.annotation import plot_confusion, plot_probability_histogram
from nichelens.dashboard.framework.cards import FigureSpec, MapCard, TableDownload, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Badge, Button, Node, Notes, Notice, Row, Statistic
from nichelens.dashboard.maps.colormap import ColourEncoding, encode_groups, encode_values
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.rarity import rank_groups
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.results import Result
from nichelens.data.runtime.formatting import format_count
from nichelens.models.annotation.adoption import is_adopted
from nichelens.models.annotation.output import LABEL_COLUMN, PROBABILITY_COLUMN, UNASSIGNED_NAME, AnnotateOutput
from nichelens.models.running import is_up_to_date
from nichelens.models.tasks.annotate_report import compute_confusion, find_existing_labels
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.umap import Umap, UmapOutput

ADOPT_ACTION = "adopt-labels"
MAP_HEIGHT_PX, MIN_PLOT_HEIGHT_PX = 360, 300
MAX_PLOTTED_GROUPS = 40  # on either axis of a figure; the tables have all of them
MAX_PLOTTED_GENES = 40
STALE_INPUT_WARNING = (
    "The reference's labels or another input changed after this transfer. To use the change, click Transfer labels."
)
TYPE_HEADERS = {
    "label": "Type",
    "n_cells": "Assigned",
    "mean_proportion": "Mean proportion",
    "n_reference_cells": "In reference",
    "mean_probability": "Mean probability",
    "support": "Held-out match",
    "markers": "Markers here",
    "reference_markers": "Markers in the reference",
}


def render_annotation_report(context: RequestContext, result: Result) -> Node:
    """Render the verdict, the maps, the types with their markers, and the confusion against an existing column."""
    cards = AnnotationCards(context, result)
    context.results.used.append(result)
    output, (verdict, *notes) = cards.output, result.notes
    notices = [render_agreement_notice(output.reference_name, output.agreement, verdict)]
    if not is_up_to_date(result, context.dataset):
        notices.append(Notice(STALE_INPUT_WARNING, variant="warning"))
    if not cards.n_found_types:
        return [*notices, Notes(notes)]
    context.controls.add_heading("Result")
    context.controls.add_element(cards.render_adopt_button())
    return [
        *notices,
        cards.render_statistics(),
        render_when_ready(context, cards.render_maps),
        Notes(notes),
        cards.render_type_table(),
        cards.render_marker_plots(),
        Row([render_when_ready(context, cards.render_confusion), cards.render_histogram()], widths=(3, 2)),
        Notice(result.metadata.methods),
    ]


@dataclass(frozen=True)
class AnnotationCards:
    """Renders the parts of the report on `result`."""

    context: RequestContext
    result: Result

    @cached_property
    def output(self) -> AnnotateOutput:
        return AnnotateOutput.from_result(self.result)

    @cached_property
    def type_table(self) -> pd.DataFrame:
        return self.output.type_table

    @property
    def n_found_types(self) -> int:
        return len(self.result.get_column(LABEL_COLUMN).groups)

    @cached_property
    def plotted_names(self) -> list[str]:
        """The most frequent and the rare labels, in the order of `type_table`."""
        table = self.type_table[self.type_table["n_cells"] > 0]
        indices = rank_groups(table["n_cells"].to_numpy(), MAX_PLOTTED_GROUPS)[:MAX_PLOTTED_GROUPS]
        return list(table["label"].iloc[np.sort(indices)])

    @cached_property
    def assigned_probabilities(self) -> np.ndarray:
        is_assigned = self.result.get_column(LABEL_COLUMN).groups.codes >= 0
        return self.result.get_column(PROBABILITY_COLUMN).numeric_values[is_assigned]

    @property
    def probability_title(self) -> str:
        return "Largest proportion" if self.output.proportion_columns else "Probability"

    def render_statistics(self) -> Row:
        n_assigned, n_cells = len(self.assigned_probabilities), self.context.dataset.n_cells
        n_reference_types = np.count_nonzero(self.type_table["n_reference_cells"])
        statistics = [
            Statistic("Assigned", f"{n_assigned:,}", f"{n_cells - n_assigned:,} unassigned"),
            Statistic("Types found", f"{self.n_found_types:,}", f"of {n_reference_types:,} in the reference"),
            Statistic(self.probability_title, f"{self.assigned_probabilities.mean():.2f}", "mean of those assigned"),
            Statistic("Genes matched", f"{self.output.agreement.n_genes:,}", "used for the transfer"),
        ]
        return Row(statistics)

    def render_adopt_button(self) -> Node:
        if is_adopted(self.context.dataset, self.result):
            return Notice("These labels are the dataset's cell types.", variant="good")
        tooltip = "Copy these labels to an editable column, which all pages then use as the cell types"
        return Button(
            "Use as cell types",
            icon="check2",
            css_class="w-100 mb-2",
            tooltip=tooltip,
            action=ADOPT_ACTION,
            argument=self.result.key,
        )

    def render_maps(self) -> Row:
        """Render the labels beside their probabilities or, for spots, beside the proportion of a chosen type."""
        context, labels = self.context, self.result.get_column(LABEL_COLUMN).groups
        title, column_name = self.probability_title, PROBABILITY_COLUMN
        if proportion_columns := self.output.proportion_columns:
            default = self.type_table["label"][self.type_table["mean_proportion"].idxmax()]
            type_name = context.controls.add_select("type", "Proportion of", list(proportion_columns), str(default))
            title, column_name = f"Proportion of {type_name}", proportion_columns[type_name]
        linked_name, result_keys = context.results.get_column_link(self.result, LABEL_COLUMN)
        colours = get_column_colours(context.dataset, linked_name)
        changes = {"colour": f"column:{linked_name}", "results": result_keys}
        tools = [
            Badge("Model-labelled", "model"),
            Button("Explore", icon="arrow-right", page="explore", changes=changes),
        ]
        label_encoding = encode_groups("Transferred label", labels, colours, missing_label=UNASSIGNED_NAME)
        values = self.result.get_column(column_name).numeric_values
        value_encoding = encode_values("Proportion" if proportion_columns else title, values, limits=(0, 1))
        return Row(
            [
                self._render_map("labels", "Transferred labels", label_encoding, tools),
                self._render_map("probabilities", title, value_encoding, []),
            ]
        )

    def render_type_table(self) -> TableSpec:
        table = self.type_table.sort_values("n_cells", ascending=False, kind="stable")
        headers = {name: title for name, title in TYPE_HEADERS.items() if name in table}
        if self.output.proportion_columns:
            del headers["mean_probability"], headers["support"]
        return TableSpec("types", "Transferred types", table, headers=headers, height=min(40 + 28 * len(table), 400))

    def render_marker_plots(self) -> Row | None:
        """Render the reference's markers in both datasets, with the same rows and columns."""
        table = self.output.marker_table
        table = table[table["label"].isin(self.plotted_names) & table["marker_of"].isin(self.plotted_names)]
        if table.empty:
            return None
        markers = table[["marker_of", "gene"]].drop_duplicates()
        n_markers_per_type = max(MAX_PLOTTED_GENES // len(self.plotted_names), 1)
        gene_names = markers.groupby("marker_of").head(n_markers_per_type)["gene"].unique()
        table = table.drop_duplicates(["label", "gene"])
        height = max(130 + 18 * len(self.plotted_names), MIN_PLOT_HEIGHT_PX)
        size = self.context.screen.get_body_width(0.5), height

        def render_plot(name: str, title: str, prefix: str) -> FigureSpec:
            means, fractions = (
                table.pivot(index="label", columns="gene", values=prefix + value).loc[self.plotted_names, gene_names]
                for value in ("mean", "share")
            )
            plot = partial(plot_dotplot, means, fractions, "", size)
            return FigureSpec(name, title, plot, height=height, caption=self._describe_omitted_labels())

        return Row(
            [
                render_plot("markers", "The reference's markers in the transferred types", ""),
                render_plot("reference-markers", "The same genes in the reference", "reference_"),
            ]
        )

    def render_confusion(self) -> FigureSpec:
        context = self.context
        default = find_existing_labels(context.dataset)
        none_label = "" if default else "Clusters"
        column_name = context.controls.add_column_select("against", "Compare with", default, none_label=none_label)
        if column_name is None:
            context.results.get_or_compute(Clusters())
            column_name = find_existing_labels(context.dataset)
        groups = context.dataset.get_labels(column_name)
        plotted_groups = [groups.names[index] for index in np.argsort(-groups.sizes)[:MAX_PLOTTED_GROUPS]]
        table = compute_confusion(self.result, groups)
        captions = [self._describe_omitted_labels()]
        if len(groups) > len(plotted_groups):
            captions.append(f"The rows are the {len(plotted_groups)} largest of {format_count(len(groups), 'group')}.")
        return FigureSpec(
            "confusion",
            f"Confusion against {column_name}",
            partial(plot_confusion, table[table["group"].isin(plotted_groups)], self.plotted_names),
            height=max(150 + 16 * len(plotted_groups), MIN_PLOT_HEIGHT_PX),
            tools=[TableDownload(TableSpec("confusion-counts", "Confusion", table))],
            caption=" ".join(filter(None, captions)) or None,
        )

    def render_histogram(self) -> FigureSpec:
        y_title = "Assigned spots" if self.output.proportion_columns else "Assigned cells"
        plot = partial(plot_probability_histogram, self.assigned_probabilities, self.probability_title, y_title)
        return FigureSpec("histogram", "Confidence of the labels", plot, height=MIN_PLOT_HEIGHT_PX)

    def _render_map(self, name: str, title: str, encoding: ColourEncoding, tools: Sequence[Node]) -> MapCard:
        """Render the cells in tissue or, if they have no positions, on the UMAP."""
        dataset, layers = self.context.dataset, [CellLayer(encoding)]
        if dataset.layout_kinds:
            spec = MapSpec.from_layout(title, dataset, layers)
        else:
            umap = dataset.get_current_result(Umap.name) or self.context.results.get_or_compute(Umap())
            positions = UmapOutput.from_result(umap).coordinates
            spec = MapSpec.from_embedding(f"{title} (UMAP)", dataset, layers, key=umap.key, positions=positions)
        return render_map(self.context, name, spec, height=MAP_HEIGHT_PX, zoom_group="labels", tools=tools)

    def _describe_omitted_labels(self) -> str | None:
        is_complete = np.count_nonzero(self.type_table["n_cells"]) == len(self.plotted_names)
        indices = np.flatnonzero(self.type_table["label"].isin(self.plotted_names))
        description = describe_leading_groups(self.type_table["n_cells"].to_numpy(), indices)
        return None if is_complete else f"The plot shows {description} labels."
