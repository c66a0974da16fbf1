"""The cards that open the denoising QC report: the verdict and the neighbour benchmark."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from nichelens.dashboard.figures.reports import leakage as figures
from nichelens.dashboard.framework.cards import FigureSpec, TableDownload, TableSpec
from nichelens.dashboard.framework.elements import Container, EmptyState, Node, Notice, NoticeVariant, Row, Statistic
from nichelens.dashboard.framework.page_wording import reword_for_page
from nichelens.dashboard.pages.train.denoise_cards import HIGHER_IS_BETTER, ReportCards
from nichelens.data.core.group_colours import get_column_colours
from nichelens.models.metrics.leakage import N_OWN_MARKERS
from nichelens.models.metrics.leakage_tables import EXPOSURE_BIN_NAMES
from nichelens.models.tasks.common.denoise_verdict import Grade, select_reliable_types

PAIR_PARAMETER = "pair"
MAX_DISPLAYED_TYPES = 30
EXPOSURE_HEIGHT_PX = 340
GRADE_VARIANTS: dict[Grade, NoticeVariant] = {
    "good": "good",
    "clean": "info",
    "partial": "warning",
    "poor": "bad",
    "unknown": "info",
}
LEAKAGE_HEADERS = {"source": "Source", "target": "Target", "raw_excess": "Excess counts", "removed_share": "Removed"}


@dataclass(frozen=True)
class LeakageCards:
    """Render the verdict and the benchmark of the report in `cards`, which also supplies names and titles."""

    cards: ReportCards

    @cached_property
    def pairs(self) -> pd.DataFrame | None:
        """The leakage table, with the name of each pair in the column `pair`."""
        table = self.cards.report.leakage_table
        if table is None:
            return None
        return table.assign(pair=list(map(figures.format_pair_name, table["source"], table["target"], strict=True)))

    @cached_property
    def own_marker_table(self) -> pd.DataFrame:
        return self.cards.report.own_marker_table

    @property
    def height(self) -> int:
        """The height in pixels of the figures that have a row per cell type."""
        return max(360, 200 + 12 * min(len(self.own_marker_table), MAX_DISPLAYED_TYPES))

    def render_verdict(self) -> Node:
        verdict = self.cards.report.verdict
        headline = f"{self.cards.dataset.name}: {verdict.headline}" if self.cards.name_suffix else verdict.headline
        paragraphs = [
            Container(headline, tag="H2", css_class="fs-6 fw-semibold mb-1"),
            Container(" ".join(verdict.findings), tag="P", css_class="mb-1"),
            Container(" ".join(verdict.caveats), tag="P", css_class="mb-1") if verdict.caveats else None,
            Container("What to do next", tag="Strong"),
            Container(
                [Container(reword_for_page(text, {}), tag="Li") for text in verdict.advice],
                tag="Ul",
                css_class="mb-0 ps-3",
            ),
        ]
        notice = Notice(paragraphs, variant=GRADE_VARIANTS[verdict.grade])
        return Container(notice, id=f"verdict{self.cards.name_suffix}", css_class="d-grid")

    def render_statistics(self) -> Node:
        report = self.cards.report
        values = report.summary_table.set_index("measure")["after"]
        if self.pairs is not None and report.verdict.has_leakage:
            detail = f"median pair {self.pairs['removed_share'].median():.0%}"
            statistics = [Statistic("Leakage removed", f"{values['leakage_removed']:.0%}", detail, HIGHER_IS_BETTER)]
        else:
            statistics = [Statistic("Leakage removed", "Not scored", "see the verdict")]
        if np.isfinite(retention := values["own_markers_retained"]):
            worst_types = select_reliable_types(self.own_marker_table).head(1).itertuples()
            detail = "".join(f"lowest {row.kept_share:.0%}, in {row.label}" for row in worst_types)
            statistics.append(Statistic("Own markers retained", f"{retention:.0%}", detail, HIGHER_IS_BETTER))
        detail = (
            f"removed: {values['diffusion_share']:.0%} from neighbours, {values['background_share']:.0%} background"
        )
        goal = "Not a score: it falls as more leakage is found"
        return Row([*statistics, Statistic("Counts retained", f"{values['true_share']:.0%}", detail, goal)])

    def render_heatmaps(self, pair_name: str, max_rate: float) -> Node:
        if self.pairs is None:
            return EmptyState(self.cards.format_title("No pair leaks significantly"), None)
        type_names = self.own_marker_table["label"].to_numpy()
        sources, targets = (self._select_types(role, pair_name) for role in ("source", "target"))
        is_tested = pd.DataFrame(self.cards.report.is_pair_tested, type_names, type_names).loc[sources, targets]
        caption = (
            "The source's markers in target cells that have a source neighbour, in excess of those that have none. "
            "One square-root colour scale; lower is better."
        )
        if len(self.own_marker_table) > MAX_DISPLAYED_TYPES:
            caption += f" The {len(sources)} sources and {len(targets)} targets with the most leakage are shown."
        screen = self.cards.context.screen
        outlined_pair = "" if screen.is_print else pair_name
        return FigureSpec(
            f"leakage{self.cards.name_suffix}",
            self.cards.format_title("Leakage between cell types"),
            partial(
                figures.plot_leakage_heatmaps,
                self.pairs,
                is_tested,
                max_rate,
                outlined_pair,
                screen.theme,
            ),
            height=self.height,
            click_parameters=[PAIR_PARAMETER],
            caption=caption,
            hint="Click a pair to see its markers.",
        )

    def render_retention(self) -> Node:
        table = self.own_marker_table.dropna(subset="kept_share")
        if table.empty:
            return EmptyState(self.cards.format_title("No cell type has markers"), None)
        caption = f"Up to {N_OWN_MARKERS} most specific genes of each type, in its own cells."
        if n_omitted := len(self.own_marker_table) - len(table):
            caption += f" Types without markers: {n_omitted}."
        if len(table) > MAX_DISPLAYED_TYPES:
            table = table.nsmallest(MAX_DISPLAYED_TYPES, "kept_share")
            caption += f" The {MAX_DISPLAYED_TYPES} lowest types are shown."
        if not table["is_reliable"].all():
            caption += " Faded: too few cells or marker counts to grade."
        colours = get_column_colours(self.cards.dataset, self.cards.report.label_column)
        download = TableSpec(f"retention{self.cards.name_suffix}", "Own markers", self.own_marker_table)
        return FigureSpec(
            f"own-markers{self.cards.name_suffix}",
            self.cards.format_title("Own markers retained"),
            partial(figures.plot_own_marker_retention, table, colours),
            height=self.height,
            tools=[TableDownload(download)],
            caption=caption,
        )

    def render_exposure(self, pair_name: str) -> Node:
        exposure_table = self.cards.report.exposure_table
        if self.pairs is None or exposure_table is None or not (is_pair := self.pairs["pair"] == pair_name).any():
            return EmptyState(
                self.cards.format_title("No curves for this pair"),
                f"{pair_name} is not among the pairs with significant leakage.",
            )
        pair = self.pairs[is_pair].iloc[0]
        source, target = pair["source"], pair["target"]
        rows = exposure_table[(exposure_table["source"] == source) & (exposure_table["target"] == target)]
        cell_counts = ", ".join(f"{n_cells:,}" for n_cells in rows["n_cells"].head(len(EXPOSURE_BIN_NAMES)))
        download = TableSpec(
            f"exposure-rows{self.cards.name_suffix}",
            "Markers by exposure",
            rows,
            subject=["exposure", source, f"in {target}"],
        )
        title = f"{source} markers in {target}"
        return FigureSpec(
            f"exposure{self.cards.name_suffix}",
            f"{self.cards.dataset.name}: {title}" if self.cards.name_suffix else title,
            partial(figures.plot_exposure_curves, rows, source),
            height=EXPOSURE_HEIGHT_PX,
            tools=[TableDownload(download)],
            caption=(
                f"Leakage rises with exposure, so a complete correction is flat; {pair['removed_share']:.0%} of the "
                f"excess was removed. Cells per point: {cell_counts}."
            ),
        )

    def render_pair_table(self) -> Node:
        if self.pairs is None:
            return None
        return TableSpec(
            f"leaking-pairs{self.cards.name_suffix}",
            self.cards.format_title("Pairs with leakage"),
            self.pairs,
            headers=LEAKAGE_HEADERS,
            height=EXPOSURE_HEIGHT_PX + 30,
            click_parameters={PAIR_PARAMETER: "pair"},
        )

    def _select_types(self, role: str, pair_name: str) -> list[str]:
        """Return the types to display as "source" or "target": all, or those of the largest pairs and `pair_name`."""
        type_names = self.own_marker_table["label"]
        if self.pairs is None or len(self.own_marker_table) <= MAX_DISPLAYED_TYPES:
            return list(type_names)
        excess = self.pairs["raw_excess"].mask(self.pairs["pair"] == pair_name, np.inf)
        largest_types = excess.groupby(self.pairs[role]).sum().nlargest(MAX_DISPLAYED_TYPES).index
        return list(type_names[type_names.isin(largest_types)])
