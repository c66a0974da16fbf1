"""The Spatial domains tab: their map, marker genes, cell types and share of each section, and how many there are."""

from dataclasses import asdict, dataclass
from functools import partial

import numpy as np

from nichelens.dashboard.components.spatial_cards import (
    COLUMN_WIDTHS,
    get_figure_height,
    mark_if_predicted,
    render_groups_map,
    render_layer_badges,
    render_replicate_card,
    require_positions,
)
from nichelens.dashboard.components.spatial_controls import get_clicked_name
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.spatial.composition import plot_composition_bars
from nichelens.dashboard.figures.spatial.domains import (
    plot_domain_evidence,
    plot_domain_markers,
    plot_section_fractions,
)
from nichelens.dashboard.framework.cards import FigureSpec, TableDownload, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, EmptyState, Node, Notes, Row, Stack, UrlUpdate
from nichelens.data.core.group_colours import get_column_colours, get_result_colours
from nichelens.data.core.groups import Groups, compute_contingency_table
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.tasks.batches import BATCH_HELP, KEEP_CONDITIONS_HELP, Integration
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.common.spatial_task import MAX_CELL_TYPES
from nichelens.models.tasks.common.summaries import compute_sample_means
from nichelens.models.tasks.domains import DOMAIN_COLUMN, Domains, DomainsOutput

FIGURE_TITLES = {
    "markers": "Marker genes",
    "composition": "Cell types",
    "sections": "Share by section",
    "number": "Number of domains",
}
SOURCE_TITLES = {
    "expression": "Expression",
    "corrected": "Corrected expression",
    "resolvi": "resolVI latent space",
    "labels": "Cell types",
}
HEADERS = {"domain": "Domain", "n_cells": "Cells", "fraction": "Fraction", "markers": "Top markers"}
OPTION_HELP = {option.name: option.help for option in Domains.list_options()}
BATCH_PARAMETER, CONDITIONS_PARAMETER = "domain_batch", "domain_conditions"
NO_BATCH = "*none"
CLICK_HINT = "Click a domain to see it."
BAR_PX, DOT_PX = 34, 13
MAX_PLOTTED_SECTIONS = 200


@require_positions
def render_tab(context: RequestContext) -> Node:
    controls, dataset = context.controls, context.dataset
    is_available = {
        "markers": dataset.has_expression and dataset.scale != "scaled",
        "sections": len(dataset.sections) > 1,
    }
    titles = {name: title for name, title in FIGURE_TITLES.items() if is_available.get(name, True)}
    figure_name = controls.add_select("figure", "Figure", titles)
    count = controls.add_number_input(
        "domains", "Domains", None, help=OPTION_HELP["domains"], is_integer=True, placeholder="Suggested"
    )
    suggestion_slot: list[Node] = []  # below the number, and filled once the result is there
    controls.add_element(suggestion_slot)
    task = _add_domain_form(context, count)
    result = context.results.get_or_compute(task)
    output, domains = DomainsOutput.from_result(result), result.get_column(DOMAIN_COLUMN).groups
    colours = get_result_colours(context.dataset, result)
    highlighted = get_clicked_name(context, "domain", domains.names)
    suggestion_slot.append(_render_suggestion(output, task))
    renderer = _FigureRenderer(context, task, output, domains, colours, highlighted)
    figure_card = {
        "markers": renderer.render_markers,
        "composition": renderer.render_composition,
        "sections": renderer.render_sections,
        "number": renderer.render_evidence,
    }[figure_name]()
    tissue_map = render_groups_map(
        context,
        output,
        "Spatial domains",
        domains,
        colours,
        highlighted=highlighted,
        reset_parameters=["domain"] if highlighted else [],
    )
    column, result_keys = context.results.get_column_link(result, DOMAIN_COLUMN)
    replicate_card = render_replicate_card(
        context,
        output,
        "Domain abundance",
        compute_sample_means(dataset, domains, domains.names, name_column="domain", value_column="fraction"),
        name_column="domain",
        value_column="fraction",
        axis_title="Fraction of cells",
        colours=colours,
        highlighted=highlighted,
        click_parameters=["domain"],
        compare_query={"tab": "composition", "label": column, "results": result_keys},
    )
    headers = {name: title for name, title in HEADERS.items() if name != "markers" or len(output.marker_table)}
    table_card = TableSpec(
        "domains", "Domains", output.domain_table, headers=headers, click_parameters={"domain": "domain"}, height=340
    )
    # These defaults follow the dataset's choice of integration, which must not change a pin afterwards.
    pinned_names = {BATCH_PARAMETER, CONDITIONS_PARAMETER} & controls.values.keys() - controls.unmatched_values.keys()
    return Stack(
        [
            UrlUpdate({name: controls.values[name] for name in sorted(pinned_names)}),
            Row([figure_card, tissue_map], widths=COLUMN_WIDTHS),
            Row([replicate_card, table_card], widths=COLUMN_WIDTHS),
            Notes(output.notes),
        ]
    )


def _add_domain_form(context: RequestContext, count: float | None) -> Domains:
    """Add the task's other controls."""
    controls, dataset, source = context.controls, context.dataset, "labels"
    if dataset.has_expression:
        names = SOURCE_TITLES if dataset.get_layers_result() else ("expression", "labels")
        choices = {name: SOURCE_TITLES[name] for name in names}
        source = controls.add_select("source", "Domains from", choices, help=OPTION_HELP["source"])
    integration = Integration() if source == "labels" else _add_integration_controls(context)
    return add_task_form(context, Domains, domains=count, source=source, **asdict(integration))


def _add_integration_controls(context: RequestContext) -> Integration:
    """Add the choice of batches, which starts as the task's default for the dataset."""
    controls, dataset = context.controls, context.dataset
    default = Domains().resolve_defaults(dataset)
    names = [name for name, column in dataset.columns.items() if column.kind == "category" and not column.source_task]
    choices = {NO_BATCH: "No integration"} | {name: name for name in [*names, default.batch] if name}
    with controls.use_advanced_section():
        batch = controls.add_select(
            BATCH_PARAMETER, "Integrate by", choices, default.batch or NO_BATCH, help=BATCH_HELP, allow_radio=False
        )
        if batch == NO_BATCH:
            return Integration()
        keep_conditions = dataset.conditions is None or controls.add_switch(
            CONDITIONS_PARAMETER, "Keep conditions", bool(default.keep_conditions), help=KEEP_CONDITIONS_HELP
        )
    return Integration(True, batch, keep_conditions)


def _render_suggestion(output: DomainsOutput, task: Domains) -> Node:
    if not output.evidence_table["is_supported"].any():
        return Button("No distinct domains. Why?", variant="link", changes={"figure": "number"})
    if task.domains in (None, output.suggested_count):
        return Button(f"{output.suggested_count} are suggested. Why?", variant="link", changes={"figure": "number"})
    return Button(f"Use the suggested {output.suggested_count}", variant="link", changes={"domains": None})


@dataclass(frozen=True)
class _FigureRenderer:
    """Renders any of the tab's four figures."""

    context: RequestContext
    task: Domains
    output: DomainsOutput
    domains: Groups
    colours: dict[str, str]
    highlighted: str | None

    def render_markers(self) -> Node:
        table = self.output.marker_table
        markers = table.dropna(subset="rank")
        own_markers = markers[markers["domain"] == self.highlighted]
        if markers.empty:
            return EmptyState("No marker genes", "No gene is higher in one domain than in the others.")
        width = self.context.screen.get_body_width(COLUMN_WIDTHS[0])
        max_genes = (width - 230) // DOT_PX
        top_markers = markers[markers["rank"] <= max(max_genes // len(self.domains), 1)]
        genes = (own_markers if len(own_markers) else top_markers)["gene"].drop_duplicates().tolist()
        height = max(get_figure_height(self.context), DOT_PX * len(self.domains) + 70)
        title = f"Markers of {self.highlighted}" if len(own_markers) else "Markers of each domain"
        return FigureSpec(
            "markers",
            mark_if_predicted(title, self.output),
            partial(plot_domain_markers, table, genes, self.colours, (width, height)),
            height=height,
            click_parameters=["domain"],
            tools=[
                *render_layer_badges(self.task.marker_layer_name),
                TableDownload(TableSpec("domain-markers", "Markers", markers)),
            ],
            hint="Click a dot to see its domain, with more markers.",
        )

    def render_composition(self) -> FigureSpec:
        context = self.context
        column = context.controls.values.get("label") or context.dataset.label_column
        if not column:
            context.results.get_or_compute(Clusters())
        labels = context.dataset.get_labels(column)
        if not 0 < len(labels) <= MAX_CELL_TYPES:
            raise NichelensError(
                f"Column {column!r} has {len(labels):,} values, and 1 to {MAX_CELL_TYPES} can be shown. "
                "Choose another label column."
            )
        counts, type_colours = (
            compute_contingency_table(self.domains, labels),
            get_column_colours(context.dataset, column),
        )
        plot = partial(
            plot_composition_bars,
            (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[:, None],
            self.domains.names,
            colours=self.colours,
            type_colours={name: type_colours[name] for name in labels.names},
            highlighted=self.highlighted,
            show_legend=context.screen.is_print,
        )
        return FigureSpec(
            "composition",
            mark_if_predicted("Cell types of each domain", self.output),
            lambda: plot().update_xaxes(title="Fraction of labelled cells"),
            height=max(get_figure_height(context), BAR_PX * len(self.domains) + 50),
            click_parameters=["domain"],
            hint=CLICK_HINT,
        )

    def render_sections(self) -> FigureSpec:
        table, n_sections = self.output.section_table, len(self.output.section_table) // len(self.domains)
        n_plotted = min(n_sections, MAX_PLOTTED_SECTIONS)
        return FigureSpec(
            "sections",
            mark_if_predicted("Domains of each section", self.output),
            partial(plot_section_fractions, table.head(n_plotted * len(self.domains)), self.colours, self.highlighted),
            height=max(get_figure_height(self.context), DOT_PX * n_plotted + 70),
            click_parameters=["domain"],
            tools=[TableDownload(TableSpec("domain-sections", "Share by section", table))],
            caption=f"The first {n_plotted} of {format_count(n_sections, 'section')}."
            if n_plotted < n_sections
            else None,
            hint=CLICK_HINT,
        )

    def render_evidence(self) -> FigureSpec:
        output = self.output
        return FigureSpec(
            "number",
            mark_if_predicted("Evidence for the number of domains", output),
            partial(plot_domain_evidence, output.evidence_table, output.suggested_count, len(self.domains)),
            height=get_figure_height(self.context) - 20,
            click_parameters=["domains"],
            caption="The suggestion is the largest number above both lines: every domain differs from the others and "
            "from their blends, and the last one improves the fit.",
            hint="Click a number to use it.",
        )
