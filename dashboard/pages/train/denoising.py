"""The Train page's tabs for resolVI: denoising, and query-to-reference mapping."""

from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Container, EmptyState, Node, Notes, Row, Stack
from nichelens.dashboard.framework.registry import Tab
from nichelens.dashboard.pages.train.denoise_cards import ReportCards
from nichelens.dashboard.pages.train.launching import render_training_tab
from nichelens.dashboard.pages.train.leakage_cards import PAIR_PARAMETER, LeakageCards
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.layers import LayerName
from nichelens.data.core.results import Result
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.framework.registry import get_task_classes
from nichelens.models.resolvi.output import COUNT_SOURCES
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.denoise import Denoise
from nichelens.models.tasks.denoise_report import DenoiseReport, DenoiseReportOutput

MARKER_SECTION_TITLE = "Double positives"
MAX_PAIR_CHOICES = 100
OPTIONS_FIXED_BY_REFERENCE = ("use_labels", "label", "clean_labels", "likelihood")


class _CardRow(NamedTuple):
    """The cards of one row of a report, and their fractions of the page width."""

    cards: list[Node]
    widths: tuple[float, float] | None = None


def render_denoise_tab(context: RequestContext) -> Node:
    return render_training_tab(context, Denoise, "Denoise", render_report, render_form=_add_denoise_form)


def render_query_tab(context: RequestContext) -> Node:
    return render_training_tab(
        context, Denoise, "Map onto the reference", _render_query_report, render_form=_add_query_form
    )


def render_report(context: RequestContext, fit: Result) -> Node:
    """Add the controls of the denoising QC report, and render it for one dataset or for two side by side."""
    controls, later_controls = context.controls, list[Node]()
    controls.add_heading("Denoising QC")
    label_column, other_dataset = _add_label_control(context), _add_comparison_control(context)
    with controls.collect_into(later_controls):  # they are displayed last, but the report depends on them
        source_labels = {source: f"{source.capitalize()} fraction" for source in COUNT_SOURCES}
        source = controls.add_select("share", "The map shows", source_labels)
        controls.add_heading(MARKER_SECTION_TITLE)
        task = _add_marker_controls(context, label_column)
        layer_name = controls.add_select(
            "after", "Denoised layer", {"corrected": "Corrected", "generated": "Generated"}
        )
    try:
        reports = _compute_reports(
            context, task, other_dataset, "generated" if layer_name == "generated" else "corrected"
        )
        leakage_rows = _render_leakage_rows(context, [LeakageCards(cards) for cards in reports])
    finally:  # an invalid list of markers must stay editable
        controls.main_elements.extend(later_controls)
    report = reports[0].report
    return [
        *_arrange_rows(leakage_rows),
        _render_heading("Sources of the counts"),
        *_arrange_rows([[_CardRow(cards.render_source_cards(source))] for cards in reports]),
        _render_heading(f"{MARKER_SECTION_TITLE} and the latent space"),
        *_arrange_rows(_render_marker_rows(context, reports)),
        Notes([*report.notes[len(report.verdict.to_notes()) :], *fit.notes, fit.metadata.methods]),
    ]


def _render_heading(text: str) -> Node:
    return Container(text, tag="H2", css_class="fs-6 fw-semibold mt-3 mb-0")


def _arrange_rows(rows_by_report: list[list[_CardRow]]) -> list[Node]:
    """Return the rows of a single report. Two reports get one column each, and one row per card."""
    if len(rows_by_report) == 1:
        return [Row(row.cards, widths=row.widths) for row in rows_by_report[0]]
    columns = [[card for row in rows for card in row.cards] for rows in rows_by_report]
    return [Row([Stack(card) for card in cards]) for cards in zip(*columns, strict=True)]


def _render_leakage_rows(context: RequestContext, reports: list[LeakageCards]) -> list[list[_CardRow]]:
    """Add the choice of a pair of cell types, and return the verdict and the benchmark of each report."""
    rows_by_report = [[_CardRow([cards.render_verdict()]), _CardRow([cards.render_statistics()])] for cards in reports]
    pair_tables = [cards.pairs for cards in reports if cards.pairs is not None]
    if not pair_tables:
        return [
            [*rows, _CardRow([cards.render_retention()])] for rows, cards in zip(rows_by_report, reports, strict=True)
        ]
    pairs = pd.concat(pair_tables)
    pair_name = _add_pair_control(context, list(pairs["pair"].unique()))
    max_rate = pairs[["raw_rate", "corrected_rate"]].to_numpy().max()
    for rows, cards in zip(rows_by_report, reports, strict=True):
        rows.append(_CardRow([cards.render_heatmaps(pair_name, max_rate), cards.render_retention()], (0.68, 0.32)))
        rows.append(_CardRow([cards.render_exposure(pair_name), cards.render_pair_table()], (0.56, 0.44)))
    return rows_by_report


def _add_pair_control(context: RequestContext, pair_names: list[str]) -> str:
    """Offer the largest pairs, and the one that a click on the heatmap or the table selected."""
    selected_name = context.controls.resolve_name(context.url_state.get_text(PAIR_PARAMETER), pair_names)
    choices = list(dict.fromkeys(filter(None, [*pair_names[:MAX_PAIR_CHOICES], selected_name])))
    help_text = "The pair whose markers are plotted against exposure, by decreasing leakage."
    return context.controls.add_select(PAIR_PARAMETER, "Source → target", choices, help=help_text, allow_radio=False)


def _render_marker_rows(context: RequestContext, reports: list[ReportCards]) -> list[list[_CardRow]]:
    """Add the choice of two genes, and return the cards on double positives and the latent space of each report."""
    pair_table, default_genes = reports[0].pair_table, context.dataset.genes["name"][:2]
    has_markers = all(cards.pair_table is not None for cards in reports)
    if has_markers and pair_table is not None:
        default_genes = pair_table[["gene_a", "gene_b"]].iloc[0]  # the exclusive pair with the most double positives
    gene_names = [
        context.controls.add_gene_input(axis, f"Gene on {axis}", gene, is_single=True)
        for axis, gene in zip("xy", default_genes, strict=True)
    ]

    def render_rows(cards: ReportCards) -> list[_CardRow]:
        summary_row, gene_pair = _CardRow([cards.render_summary()]), cards.render_gene_pair(gene_names)
        if not has_markers:
            return [summary_row, _CardRow([gene_pair, cards.render_loss_curve()], (0.6, 0.4))]
        return [
            summary_row,
            _CardRow([gene_pair, cards.render_pair_table()], (0.54, 0.46)),
            _CardRow([cards.render_retention(), cards.render_binned_rates()], (0.36, 0.64)),
            _CardRow([cards.render_similarity(), cards.render_loss_curve()], (0.56, 0.44)),
        ]

    return [render_rows(cards) for cards in reports]


def _compute_reports(
    context: RequestContext, task: DenoiseReport, other_dataset: Dataset | None, layer: LayerName
) -> list[ReportCards]:
    """Return the report of the page's dataset, followed by that of the comparison dataset if one is selected."""
    report = DenoiseReportOutput.from_result(context.results.get_or_compute(task))
    if other_dataset is None:
        return [ReportCards(context, context.dataset, report, layer)]
    other_task = replace(task, types=task.types if task.types in other_dataset.columns else None)
    if not task.markers and not task.markers_from:  # both datasets must be evaluated with the same markers
        other_task = replace(other_task, markers_from=context.dataset.id, marker_types=report.label_column)
    other_report = DenoiseReportOutput.from_result(context.results.get_or_compute(other_task, other_dataset))
    return [
        ReportCards(context, context.dataset, report, layer, name_suffix="-a"),
        ReportCards(context, other_dataset, other_report, layer, name_suffix="-b"),
    ]


def _add_label_control(context: RequestContext) -> str | None:
    """Add the choice of the report's cell types. It always offers clusters, which the report computes if necessary."""
    columns = context.dataset.columns
    column_names = [*(name for name, column in columns.items() if column.kind == "category"), Clusters.column]
    choices = {"": "Automatic"} | {name: name for name in column_names}
    name = context.controls.add_select("types", "Cell types of the report", choices, allow_radio=False)
    if name in columns and (source_task := columns[name].source_task):
        context.results.pinned_tasks.add(source_task)
    return name or None


def _add_marker_controls(context: RequestContext, label_column: str | None) -> DenoiseReport:
    controls, datasets = context.controls, context.library.list_datasets()
    dataset_names = {dataset.id: dataset.name for dataset in datasets if dataset.id != context.dataset.id}
    marker_source = controls.add_select(
        "markers_from",
        "Markers from",
        {"": "The cell types", **dataset_names, "list": "My list"},
        help="Dissociated cells of the same tissue give the most specific markers.",
    )
    marker_text = ""
    if marker_source == "list":
        marker_text = controls.add_text_input("markers", "Markers", placeholder="T cell: Cd3e Cd2, B cell: Cd19")
    with controls.use_advanced_section():
        is_nuclei = marker_source in dataset_names and controls.add_switch("nuclei", "Markers come from nuclei")
    return DenoiseReport(
        types=label_column,
        markers_from=marker_source if marker_source in dataset_names else None,
        dissociated="nuclei" if is_nuclei else "cells",
        markers=(marker_text,) if marker_text.strip() else (),
    )


def _add_comparison_control(context: RequestContext) -> Dataset | None:
    candidates = _get_other_denoised_datasets(context)
    if not candidates:
        return None
    labels = {"": "Nothing"} | {dataset.id: dataset.name for dataset in candidates.values()}
    help_text = "Another denoised dataset, such as a second segmentation of this tissue."
    return candidates.get(context.controls.add_select("beside", "Compare with", labels, help=help_text))


def _get_other_denoised_datasets(context: RequestContext) -> dict[str, Dataset]:
    return {
        dataset.id: dataset
        for dataset in context.library.list_datasets()
        if dataset.id != context.dataset.id and dataset.get_current_result(Denoise.name)
    }


def _add_denoise_form(context: RequestContext) -> Denoise:
    task = add_task_form(context, Denoise, hidden=["anchor"], reference=None)
    _add_withdrawal_note(context)
    return replace(task, anchor=_add_anchor_control(context))


def _add_withdrawal_note(context: RequestContext) -> None:
    """Name the saved results that have the current fit as a direct input, which a new fit invalidates."""
    dataset, task_classes = context.dataset, get_task_classes()
    if (fit := dataset.get_layers_result()) is None:
        return
    titles = [
        task_classes[result.task].title
        for result in filter(None, map(dataset.get_current_result, dataset.manifest.current_results))
        if fit.key in result.input_keys and result.task in task_classes
    ]
    if titles:
        text = (
            f"A new fit withdraws the saved results that use this one ({', '.join(titles)}). "
            "Pins and renamed labels remain."
        )
        context.controls.add_element(Container(text, tag="P", css_class="muted"))


def _add_anchor_control(context: RequestContext) -> str | None:
    """Add a choice among the datasets of dissociated cells, and return the id of the selected one."""
    option = next(option for option in Denoise.list_options() if option.name == "anchor")
    names = {dataset.id: dataset.name for dataset in context.library.list_datasets() if not dataset.is_spatial}
    choices = {"": "None" if names else "None (no dissociated dataset)"} | names
    with context.controls.use_advanced_section():
        anchor = context.controls.add_select(option.name, option.label, choices, help=option.help, allow_radio=False)
    return anchor or None


def _add_query_form(context: RequestContext) -> Denoise:
    reference_names = {dataset.id: dataset.name for dataset in _get_other_denoised_datasets(context).values()}
    if not reference_names:
        raise NichelensError("No other dataset has a resolVI model to map onto. Denoise the reference first.")
    help_text = "Its latent space does not change. If it was trained with labels, they are transferred to these cells."
    reference = context.controls.add_select("reference", "Reference", reference_names, help=help_text)
    task = add_task_form(context, Denoise, hidden=[*OPTIONS_FIXED_BY_REFERENCE, "anchor"], reference=reference)
    _add_withdrawal_note(context)
    return replace(task, anchor=_add_anchor_control(context))


def _render_query_report(context: RequestContext, fit: Result) -> Node:
    if fit.parameters["reference"]:
        return render_report(context, fit)
    return EmptyState(
        f"{context.dataset.name} was denoised without a reference",
        "Mapping embeds these cells in the reference's latent space, and replaces the current fit.",
        icon="cpu",
    )


TABS = [
    Tab("denoise", "Denoise (resolVI)", render_denoise_tab),
    Tab("map", "Reuse resolVI", render_query_tab),
]
