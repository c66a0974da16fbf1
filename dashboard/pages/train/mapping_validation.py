"""The Train page's report on a REMAP result: the verdict on the query, and the held-out validation."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.components.plotted_groups import add_plotted_groups_control
from nichelens.dashboard.figures.reports.spatial_mapping import (
    plot_pair_distances,
    plot_self_colocalization,
    plot_uncertainty_calibration,
)
from nichelens.dashboard.framework.cards import FigureSpec, MapCard, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Node, Notes, Notice, Row, Statistic
from nichelens.dashboard.maps.colormap import ColourEncoding, encode_groups, encode_values
from nichelens.dashboard.maps.facet_arrangement import FacetSpec
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.data.core.group_colours import get_chosen_colours, get_column_colours
from nichelens.data.core.groups import Groups
from nichelens.data.core.palette import assign_colours
from nichelens.data.core.results import Result
from nichelens.data.runtime.formatting import format_count
from nichelens.models.metrics.spatial_mapping import SupportLevel, compute_pair_distances, sample_cell_pairs
from nichelens.models.remap.model.validation import StoredValidationSet, ValidationSet
from nichelens.models.remap.output import NOVELTY_COLUMN, UNCERTAINTY_COLUMN, LocateOutput, PairingSummary
from nichelens.models.tasks.locate_report import (
    PAIRING_NAME_COLUMN,
    SUPPORT_MESSAGES,
    UPPER_BOUND_NOTE,
    LocateReport,
    LocateReportOutput,
)

CARD_HEIGHT_PX, QUERY_HEIGHT_PX = 290, 380
DISTANCE_LAYOUT_CAPTION = "This layout visualizes predicted pair distances. It does not show tissue coordinates."
SIDE_BY_SIDE_CAPTION = "Each cell is drawn in one section. Neighbours come from predicted pair distances."
QUERY_TYPE_HEADERS = {
    "label": "Cell type",
    "n_cells": "Cells",
    "verdict": "Verdict",
    "agreement": "Agreement",
    "precision": "Precision",
    "novel_fraction": "Share unlike",
}
SUPPORT_LABELS: dict[SupportLevel, str] = {"good": "Good", "rough": "Rough", "none": "None", "unknown": "Untested"}
SUPPORT_VARIANTS: dict[SupportLevel, Literal["good", "warning", "bad"]] = {
    "good": "good",
    "rough": "warning",
    "none": "bad",
    "unknown": "warning",
}
# The title and the format specification of each metric.
METRIC_FORMATS = {
    "distance_r": ("Pair-distance r", ".2f"),
    "neighbourhood_nmi": ("Neighbourhood NMI", ".2f"),
    "centroid_error": ("Centroid error", ".0%"),
    "colocalization_r": ("Colocalization r", ".2f"),
}


def render_validation_report(context: RequestContext, locate_result: Result) -> Node:
    """Render the report on one pairing of `locate_result`, and a table of all pairings if there are several."""
    output = LocateOutput.from_result(locate_result)
    pairing_index, has_several_pairings = 0, len(output.facet_names) > 1
    if has_several_pairings:
        context.controls.add_heading("Report")
        pairing_index = output.facet_names.index(context.controls.add_select("panel", "Report on", output.facet_names))
    report = LocateReportOutput.from_result(context.results.get_or_compute(LocateReport()))
    cards = PairingCards(context, locate_result, report, pairing_index)
    # The notice at the top covers only the selected pairing, so the notes on the others are listed too.
    redundant_notes = UPPER_BOUND_NOTE, *SUPPORT_MESSAGES.values()
    report_notes = [note for note in report.notes if note not in redundant_notes] if has_several_pairings else []
    return [
        cards.render_query_evidence(),
        Row([cards.render_query_map(), cards.render_query_types()]),
        cards.render_support_notice(),
        cards.render_metrics(),
        cards.render_held_out_maps(),
        cards.render_self_colocalization(),
        Row([cards.render_pair_distances(), cards.render_uncertainty_calibration()]),
        _render_pairing_table(output.pairings, report) if has_several_pairings else None,
        Notes([*report_notes, *output.notes, locate_result.metadata.methods]),
    ]


@dataclass(frozen=True)
class PairingCards:
    """Renders the parts of `report` that concern the pairing `pairing_index` of `locate_result`."""

    context: RequestContext
    locate_result: Result
    report: LocateReportOutput
    pairing_index: int

    @cached_property
    def output(self) -> LocateOutput:
        return LocateOutput.from_result(self.locate_result)

    @cached_property
    def pairing(self) -> PairingSummary:
        return self.output.pairings[self.pairing_index]

    @cached_property
    def validation(self) -> ValidationSet:
        return StoredValidationSet.load(self.locate_result.directory, self.pairing_index).validation

    @cached_property
    def type_table(self) -> pd.DataFrame:
        return self._select_pairing_rows(self.report.type_table)

    def render_query_evidence(self) -> Node:
        """Render the reasons for the pairing's verdict. A result of an earlier version has none."""
        if (verdict := self.pairing.verdict) is None:
            return None
        agreement, precision = verdict.agreement, verdict.precision
        statistics = [
            Statistic("Verdict", verdict.level.capitalize(), f"on {format_count(self.pairing.n_cells, 'query cell')}"),
            Statistic("Agreement", f"{agreement.score:z.2f}", f"0 ± {agreement.null_std:.2f} by chance"),
            Statistic("Precision", "–" if precision is None else f"{precision:.1f}×", "1× at random"),
            Statistic("Unlike the reference", f"{self.pairing.novel_fraction:.0%}", "of the query cells"),
        ]
        return [Row(statistics), Notice(" ".join(verdict.reasons))]

    def render_query_types(self) -> TableSpec | None:
        if (table := self.report.query_type_table) is None:
            return None
        rows = self._select_pairing_rows(table).round(2).sort_values("agreement")
        return TableSpec(
            "query-types", "Verdict by cell type", rows, headers=QUERY_TYPE_HEADERS, height=QUERY_HEIGHT_PX
        )

    def render_support_notice(self) -> Notice:
        assessment = self.report.assessments[self.pairing_index]
        prefix = f"{self.pairing.name}: " if len(self.output.facet_names) > 1 else ""
        text = " ".join([prefix + SUPPORT_MESSAGES[assessment.support_level], *assessment.warnings, UPPER_BOUND_NOTE])
        variant, verdict = SUPPORT_VARIANTS[assessment.support_level], self.pairing.verdict
        # A good reference is no reassurance if the query does not fit it.
        return Notice(text, variant="info" if variant == "good" and verdict and verdict.level != "good" else variant)

    def render_metrics(self) -> Row:
        pairing, metrics = self.pairing, self._select_pairing_rows(self.report.metric_table).set_index("measure")
        statistics = [
            Statistic("Genes matched", f"{pairing.n_shared_genes:,}", f"reference has {pairing.n_reference_genes:,}")
        ]
        for name, (title, format_spec) in METRIC_FORMATS.items():
            value, shuffled = (_format_metric(metrics[column][name], format_spec) for column in ("value", "shuffled"))
            statistics.append(Statistic(title, value, f"{shuffled} if shuffled"))
        if self.validation.in_credible_region is not None and not pairing.is_distance_based:
            coverage = self.validation.in_credible_region.mean()
            statistics.append(Statistic("90% region coverage", f"{coverage:.0%}", "of held-out cells"))
        return Row(statistics)

    def render_held_out_maps(self) -> Row | None:
        """Render true and predicted positions side by side, if they are in the same coordinate system."""
        if self.pairing.is_distance_based:
            return None
        key, n_cells = f"{self.locate_result.key}-{self.pairing_index}", len(self.validation.rows)
        true_facets = FacetSpec(
            key=f"{key}-true",
            positions=self.validation.true_positions,
            sections=Groups.from_single_group(n_cells),
            section_index=None,
            split=None,
            y_down=self.output.y_down,
            orientation={},
        )
        predicted_facets = replace(true_facets, key=f"{key}-predicted", positions=self.validation.predicted_positions)
        layers, unit = [CellLayer(self._encode_held_out_types(), point_size=0.75)], self.output.unit
        true_map = MapSpec(
            f"True positions of {format_count(n_cells, 'held-out reference cell')}", true_facets, layers, unit=unit
        )
        predicted_map = MapSpec(
            "Point estimates of the same cells", predicted_facets, layers, unit=unit, align_to=true_map
        )
        render_card = partial(render_map, self.context, height=CARD_HEIGHT_PX, zoom_group="held-out")
        return Row(
            [render_card("held-true", true_map), render_card("held-predicted", predicted_map, show_legend=False)]
        )

    def render_query_map(self) -> MapCard:
        """Render the query's cells, coloured by uncertainty or, if the model has none, by the novelty flag."""
        if self.validation.uncertainty is None:
            title, is_novel = "Unlike the reference", self.output.cell_table[NOVELTY_COLUMN].to_numpy(np.int32)
            encoding = encode_groups("Flag", Groups(is_novel, ("Like the reference", "Unlike the reference")))
        else:
            title, uncertainty = "Uncertainty", self.locate_result.get_column(UNCERTAINTY_COLUMN).numeric_values
            encoding = encode_values(
                f"Expected error of the point estimate ({self.output.unit or 'reference units'})", uncertainty
            )
        pairing_cells = Groups(np.where(self.output.facet_codes == self.pairing_index, 0, -1), ("",))
        section, split = (None, pairing_cells) if self.output.section_column else (self.pairing.name, None)
        spec = MapSpec.from_layout(
            title, self.context.dataset, [CellLayer(encoding)], layout="predicted", section=section, split=split
        )
        distance_caption = SIDE_BY_SIDE_CAPTION if self.output.section_column else DISTANCE_LAYOUT_CAPTION
        return render_map(
            self.context,
            "placed",
            spec,
            width_fraction=0.5 if self.pairing.verdict else 1,
            height=QUERY_HEIGHT_PX,
            caption=distance_caption if self.pairing.is_distance_based else None,
            tools=[Button("Explore", icon="arrow-right", page="explore", changes={"layout": "predicted"})],
        )

    def render_self_colocalization(self) -> FigureSpec | None:
        if self.type_table.empty:
            return None
        plotted = add_plotted_groups_control(self.context, self.type_table["n_cells"].to_numpy())
        caption = "A predicted value above the true one means that the mapping exaggerates the type's clustering."
        return FigureSpec(
            "self",
            "Self-colocalization of held-out cells",
            partial(plot_self_colocalization, self.type_table.iloc[plotted.indices]),
            height=max(90 + 14 * len(plotted.indices), CARD_HEIGHT_PX),
            caption=f"{caption} {plotted.note}".strip(),
        )

    def render_pair_distances(self) -> FigureSpec:
        def plot_distances() -> go.Figure:
            pairs = sample_cell_pairs(self.validation.coordinate_system_indices, np.random.default_rng(0))
            true_distances = compute_pair_distances(self.validation.true_positions, pairs)
            predicted_distances = compute_pair_distances(self.validation.predicted_positions, pairs)
            return plot_pair_distances(true_distances, predicted_distances, self.output.unit)

        return FigureSpec("distances", "Distances between held-out cells", plot_distances, height=CARD_HEIGHT_PX)

    def render_uncertainty_calibration(self) -> FigureSpec | None:
        if (uncertainty := self.validation.uncertainty) is None:
            return None
        errors = np.linalg.norm(self.validation.predicted_positions - self.validation.true_positions, axis=1)
        plot = partial(plot_uncertainty_calibration, uncertainty, errors, self.output.unit)
        return FigureSpec("errors", "Uncertainty calibration", plot, height=CARD_HEIGHT_PX)

    def _select_pairing_rows(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[table[PAIRING_NAME_COLUMN] == self.pairing.name]

    def _encode_held_out_types(self) -> ColourEncoding:
        """Colour the held-out cells by type, with the colours of the reference's pages."""
        codes, names = pd.factorize(self._select_pairing_rows(self.report.held_out_table)["label"], sort=True)
        references = list(LocateReport().get_references(self.context.dataset).values())
        reference_types = [name for reference in references for name in reference.get_labels().names]
        colours = assign_colours(list(dict.fromkeys([*reference_types, *names])))
        if len(references) == 1:
            colours |= get_column_colours(references[0])
        for reference in reversed(references):  # the automatic colours of two references would coincide
            colours |= get_chosen_colours(reference, reference.label_column or "")
        return encode_groups("Cell type", Groups(codes, tuple(names)), colours)


def _format_metric(value: float, format_spec: str) -> str:
    return format(value, "z" + format_spec) if np.isfinite(value) else "–"


def _render_pairing_table(pairings: list[PairingSummary], report: LocateReportOutput) -> TableSpec:
    metrics = report.metric_table.pivot(index=PAIRING_NAME_COLUMN, columns="measure", values="value")
    rows = pd.DataFrame(
        {
            "name": [pairing.name for pairing in pairings],
            "verdict": [pairing.verdict.level.capitalize() if pairing.verdict else None for pairing in pairings],
            "support": [SUPPORT_LABELS[assessment.support_level] for assessment in report.assessments],
            "cells": [pairing.n_cells for pairing in pairings],
            "unlike_share": [pairing.novel_fraction for pairing in pairings],
        }
    ).join(metrics[list(METRIC_FORMATS)].round(2), on="name")
    headers = {"name": "Reference"} | ({"verdict": "Verdict"} if pairings[0].verdict else {})
    headers |= {"support": "Support", "cells": "Mapped cells", "unlike_share": "Unlike reference"}
    headers |= {name: title for name, (title, _) in METRIC_FORMATS.items()}
    height_px = min(40 + 28 * len(rows), 400)
    return TableSpec(
        "panels", "All references", rows, headers=headers, height=height_px, click_parameters={"panel": "name"}
    )
