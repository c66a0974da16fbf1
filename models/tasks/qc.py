"""The task that tabulates QC metrics by group, and the report that it shares with the tab Quality control."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from nichelens.data.core.cell_filters import iter_rule_masks
from nichelens.data.core.cell_metrics import CellMetric, get_cell_metrics
from nichelens.data.core.columns import Column
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.core.outputs import Output, table_field
from nichelens.data.core.technical_groups import MAX_GROUPS, get_grouping_column, list_technical_columns
from nichelens.data.editing.filtering import match_threshold
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.quality.outliers import (
    MIN_ENCLOSED_FRACTION,
    OutlyingGroup,
    compute_enclosed_fractions,
    find_outlying_groups,
    summarize_by_group,
)
from nichelens.models.analysis.quality.thresholds import suggest_thresholds
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, Task, TaskInput

MAX_OUTLIER_NOTES = 10


@dataclass(frozen=True, eq=False)
class QualityReport:
    """The QC metrics of all imported cells of `dataset`, and what its filter or other thresholds exclude."""

    dataset: Dataset

    @cached_property
    def metrics(self) -> dict[str, CellMetric]:
        return get_cell_metrics(self.dataset)

    @cached_property
    def technical_columns(self) -> list[Column]:
        return list_technical_columns(self.dataset)

    @cached_property
    def outliers(self) -> list[OutlyingGroup]:
        return find_outlying_groups(tuple(self.metrics.values()), tuple(self.technical_columns))

    @cached_property
    def is_excluded(self) -> np.ndarray:
        """The mask of the imported cells that the filter excludes."""
        mask = self.dataset.pass_mask
        return ~mask.is_passing if mask else np.zeros(self.dataset.n_cells, bool)

    @property
    def applied_thresholds(self) -> dict[str, float]:
        rules = self.dataset.cell_filter.rules if self.dataset.cell_filter else {}
        return {name: float(rule.value or 0) for name, rule in rules.items() if rule.kind in ("min", "max")}

    def get_grouping(self, name: str) -> Column:
        """Return a column by which the metrics can be summarized. See `get_grouping_column`."""
        column = get_grouping_column(self.dataset, name)
        if len(column.groups) > MAX_GROUPS:
            raise NichelensError(
                f"The column {name!r} has {len(column.groups):,} values, and at most {MAX_GROUPS:,} can be compared."
            )
        return column

    def count_passing(self, groups: Groups) -> np.ndarray:
        """Return the number of passing cells in each group of the imported cells."""
        return groups.sizes - Groups(groups.codes[self.is_excluded], groups.names).sizes

    def build_group_table(self, column: Column | None) -> pd.DataFrame:
        """Return the metrics of each group of `column`, or of all cells for None. See `QcOutput.group_table`."""
        groups = column.groups if column else Groups.from_single_group(len(self.is_excluded))
        table = pd.DataFrame({"column": column.name if column else "", "group": groups.names, "n_cells": groups.sizes})
        table["n_passing"] = self.count_passing(groups)
        for metric in self.metrics.values():
            summary, key = summarize_by_group(metric, groups), get_metric_key(metric)
            table[key] = summary.centres
            table[f"{key}_q1"], table[f"{key}_q3"] = summary.lower_quartiles, summary.upper_quartiles
        flags = self._describe_enclosing_outliers(groups) | {
            outlier.code: "; ".join(deviation.describe() for deviation in outlier.deviations)
            for outlier in self.outliers
            if outlier.column is column
        }
        return table.assign(flag=[flags.get(code, "") for code in range(len(groups))])

    def _describe_enclosing_outliers(self, groups: Groups) -> dict[int, str]:
        """Return a flag, by code, for each of `groups` that lies within outlying groups of a coarser column."""
        flags: dict[int, str] = {}
        for column in self.technical_columns:
            codes = [outlier.code for outlier in self.outliers if outlier.column is column]
            if codes and len(column.groups) < len(groups):
                fractions = compute_enclosed_fractions(groups, np.isin(column.groups.codes, codes, kind="table"))
                enclosed_codes = np.flatnonzero(fractions >= MIN_ENCLOSED_FRACTION).tolist()
                flags = dict.fromkeys(enclosed_codes, f"within an outlying group of {column.name}") | flags
        return flags

    def preview_thresholds(self, thresholds: Mapping[str, float]) -> tuple[pd.DataFrame, np.ndarray]:
        """Return a row for each threshold, and the mask of all excluded cells if these replace the applied ones."""
        dataset, rows, is_excluded = self.dataset, [], np.zeros_like(self.is_excluded)
        rules = dataset.cell_filter.rules if dataset.cell_filter else {}
        other_rules = {name: rule for name, rule in rules.items() if rule.kind not in ("min", "max")}
        for _, mask in iter_rule_masks(dataset.paths, other_rules, len(is_excluded)):
            is_excluded |= mask
        for name, value in thresholds.items():
            criterion, mask = match_threshold(dataset, name, value)
            rows.append((name, value, criterion, np.count_nonzero(mask)))
            is_excluded |= mask
        return pd.DataFrame(rows, columns=["rule", "threshold", "criterion", "n_cells"]), is_excluded

    def build_loss_table(self, is_excluded: np.ndarray) -> pd.DataFrame:
        """Return how many cells of `is_excluded` each cell type, section, replicate and condition has."""
        dataset, tables = self.dataset.unfiltered, []
        partitions = {
            "cell type": dataset.get_labels() if dataset.label_column else None,
            "section": dataset.sections,
            "replicate": dataset.replicates,
            "condition": dataset.conditions,
        }
        for kind, groups in partitions.items():
            if groups is not None and (len(groups) > 1 or kind == "section"):
                n_excluded = Groups(groups.codes[is_excluded], groups.names).sizes
                columns = {"kind": kind, "group": groups.names, "n_cells": groups.sizes, "n_excluded": n_excluded}
                percentages, n_passing = 100 * n_excluded / groups.sizes, self.count_passing(groups)
                table = pd.DataFrame(columns).assign(percent_excluded=percentages, n_passing=n_passing)
                tables.append(table.sort_values("percent_excluded", ascending=False, kind="stable"))
        return pd.concat(tables, ignore_index=True)


def get_metric_key(metric: CellMetric) -> str:
    """Return the name of a metric's column in `QcOutput.group_table`."""
    return metric.name.replace("-", "_")


@dataclass(frozen=True, kw_only=True)
class QcOutput(Output):
    """The output of `Qc`.

    Attributes
    ----------
    group_table
        One row per group: `column`, `group`, `n_cells`, `n_passing`, each metric's median (the mean of a fraction)
        with its quartiles (`_q1`, `_q3`), and `flag`, which says why a group is an outlier.
    threshold_table
        One row per suggested threshold: `rule`, `threshold`, `criterion` and the `n_cells` that it excludes.
    loss_table
        One row per cell type, section, replicate and condition: `kind`, `group`, `n_cells`, `n_excluded`,
        `percent_excluded`, and the `n_passing` cells now. The losses are those by the filter, or by the suggested
        thresholds if the dataset has no filter.
    """

    group_table: pd.DataFrame = table_field("groups", is_main=True)
    threshold_table: pd.DataFrame = table_field("thresholds")
    loss_table: pd.DataFrame = table_field("losses")


@dataclass(frozen=True, kw_only=True)
class Qc(Task):
    """Tabulate the QC metrics of all imported cells by group, flag outlying groups, and suggest thresholds.

    The tables are "groups", "thresholds" and "losses". To exclude cells, use `nichelens filter`.
    """

    name, title = "qc", "Quality control"

    by: str | None = option(
        None,
        help="The column to group by. By default each of the sections, replicates, fields of view and batches.",
        refers_to="column",
    )

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return "request"

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        report, imported = QualityReport(dataset), dataset.unfiltered
        labels = imported.get_labels() if imported.label_column else None
        inputs: list[TaskInput | None] = [labels, imported.sections, imported.replicates, imported.conditions]
        inputs += [*report.metrics.values(), *report.technical_columns, *self._list_columns(report)]
        return inputs

    def describe_methods(self, dataset: Dataset) -> str:
        return (
            "Sections, replicates, fields of view and batches were flagged if a QC metric was at least 1.5-fold worse "
            "than in the others, and a robust outlier among them (at least 2.5 scaled median absolute deviations)."
        )

    def run(self, dataset: Dataset, progress: Progress) -> QcOutput:
        report = QualityReport(dataset)
        threshold_table, is_excluded = report.preview_thresholds(suggest_thresholds(report.metrics))
        notes = [
            f"{outlier.column.name} {outlier.name!r} is an outlier: {outlier.deviations[0].describe()}."
            for outlier in report.outliers
            if not outlier.is_explained
        ]
        if (omitted_count := len(notes) - MAX_OUTLIER_NOTES) > 0:
            notes[MAX_OUTLIER_NOTES:] = [f"The table flags {format_count(omitted_count, 'further group')}."]
        return QcOutput(
            group_table=pd.concat(map(report.build_group_table, self._list_columns(report)), ignore_index=True),
            threshold_table=threshold_table,
            loss_table=report.build_loss_table(report.is_excluded if dataset.filter_fingerprint else is_excluded),
            notes=notes,
        )

    def _list_columns(self, report: QualityReport) -> list[Column | None]:
        return [report.get_grouping(self.by)] if self.by else [*report.technical_columns] or [None]
