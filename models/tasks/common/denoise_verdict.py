"""The verdict of the denoising report: a grade for the neighbour benchmark, its evidence, and what to do next."""

from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np
import pandas as pd

from nichelens.data.core.groups import Groups
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.hashing import compute_digest
from nichelens.models.metrics.leakage import MIN_GROUP_CELLS, LeakageScores
from nichelens.models.tasks.clusters import CLUSTER_COLUMN

Grade = Literal["good", "partial", "poor", "clean", "unknown"]

# Each pair of thresholds is the minimum for the grade "good", then for "partial".
REMOVAL_THRESHOLDS = 0.8, 0.5
RETENTION_THRESHOLDS = 0.9, 0.8
TYPE_RETENTION_THRESHOLDS = 0.75, 0.5
COUNT_RETENTION_THRESHOLDS = 0.5, 0.25  # own markers alone would not show the loss of all other genes
GOOD, PARTIAL, POOR = range(3)

MIN_TOTAL_EXCESS = 200  # counts
MIN_EXCESS_TO_CHANCE_RATIO = 2
MIN_NOTED_CHANCE_FRACTION = 0.1
MIN_NOTED_UNLABELLED_FRACTION = 0.1
MIN_NOTED_RESIDUAL_FRACTION = 0.02  # a pair's corrected excess, as a fraction of the raw excess of all pairs
MAX_NAMED_ITEMS = 3


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    """The conclusion of a report, in sentences.

    Attributes
    ----------
    grade
        "good", "partial" or "poor" for a correction that could be scored. "clean" means that the raw counts show no
        leakage, and "unknown" that the benchmark does not apply. A loss of own markers overrides these two.
    has_leakage
        Whether the raw excess is clearly above chance, so that the fraction removed is meaningful.
    headline, findings
        The conclusion, and the measurements behind it.
    caveats, advice
        The reasons why the measurements may be biased, and the next steps.
    """

    grade: Grade = msgspec.field(name="grade")
    has_leakage: bool = msgspec.field(name="has_leakage")
    headline: str = msgspec.field(name="headline")
    findings: list[str] = msgspec.field(name="findings")
    caveats: list[str] = msgspec.field(name="caveats")
    advice: list[str] = msgspec.field(name="advice")

    def to_notes(self) -> list[str]:
        """Return the verdict as paragraphs, for a terminal or a handout."""
        return [" ".join([self.headline, *self.findings]), *self.caveats, *self.advice]


@dataclass(frozen=True, kw_only=True)
class FitDescription:
    """What a verdict needs to know about the fit and the labels that score it. It is an input of the report.

    Attributes
    ----------
    observation_type
        "cells", "spots" or "bins".
    label_column
        The column of the report's cell types.
    label_derivation
        The result of `describe_derivation` for that column, which is None for imported labels.
    is_trained_on_labels
        Whether the fit was trained on labels of these cells.
    is_query
        Whether the cells were mapped onto a reference.
    is_previous_model
        Whether the fit was made by an earlier version of the model, which removes less leakage.
    """

    observation_type: str = "cells"
    label_column: str
    label_derivation: str | None = None
    is_trained_on_labels: bool = False
    is_query: bool = False
    is_previous_model: bool = False

    @property
    def fingerprint(self) -> str:
        return compute_digest(*astuple(self))


def select_reliable_types(own_marker_table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the types whose retention can be graded, by increasing retention."""
    return own_marker_table[own_marker_table["is_reliable"]].sort_values("kept_share", kind="stable")


@dataclass(frozen=True, kw_only=True, eq=False)
class BenchmarkEvidence:
    """The benchmark's results for one fit. The tables are those of `models.metrics.leakage_tables`."""

    scores: LeakageScores
    chance_excess: float
    leakage_table: pd.DataFrame | None
    own_marker_table: pd.DataFrame
    labels: Groups
    fit: FitDescription

    def build_verdict(self) -> Verdict:
        grade, headline = self._select_grade()
        return Verdict(
            grade=grade,
            has_leakage=self._has_leakage,
            headline=headline,
            findings=[self._describe_leakage(), *self._describe_retention()],
            caveats=self._list_caveats(),
            advice=self._list_advice(grade),
        )

    @cached_property
    def _raw_excess(self) -> float:
        return sum(pair.raw_excess for pair in self.scores.pairs)

    @property
    def _is_cells(self) -> bool:
        return self.fit.observation_type == "cells"

    @property
    def _is_testable(self) -> bool:
        return self._is_cells and bool(self.scores.is_tested.any())

    @property
    def _has_leakage(self) -> bool:
        min_excess = max(MIN_TOTAL_EXCESS, MIN_EXCESS_TO_CHANCE_RATIO * self.chance_excess)
        return self._is_testable and self._raw_excess >= min_excess

    @cached_property
    def _reliable_types(self) -> pd.DataFrame:
        return select_reliable_types(self.own_marker_table)

    @property
    def _removal_level(self) -> int:
        return _get_level(self.scores.leakage_removed, REMOVAL_THRESHOLDS) if self._has_leakage else GOOD

    @property
    def _retention_level(self) -> int:
        return max(
            _get_level(self.scores.own_markers_retained, RETENTION_THRESHOLDS),
            _get_level(self._reliable_types["kept_share"].min(), TYPE_RETENTION_THRESHOLDS),
            _get_level(self.scores.counts_retained, COUNT_RETENTION_THRESHOLDS),
        )

    def _select_grade(self) -> tuple[Grade, str]:
        """Return the grade and its headline."""
        removal_level, retention_level = self._removal_level, self._retention_level
        if retention_level == POOR:
            return "poor", "The correction removed too much of the cells' own expression."
        if removal_level == POOR:
            loss = ", and removed some of the cells' own expression" if retention_level == PARTIAL else ""
            return "poor", f"The correction left most of the leakage between cell types{loss}."
        if not self._is_testable:
            return "unknown", "The benchmark cannot tell whether this correction worked."
        if retention_level == PARTIAL and not self._has_leakage:
            return (
                "partial",
                "No clear leakage was found, yet the correction removed some of the cells' own expression.",
            )
        if not self._has_leakage:
            return "clean", "No clear leakage between cell types was found in the raw counts."
        amount = "most" if removal_level == GOOD else "part"
        removal = f"The correction removed {amount} of the leakage between cell types"
        if retention_level == PARTIAL:
            return "partial", f"{removal}, but also some of the cells' own expression."
        return "good" if removal_level == GOOD else "partial", f"{removal}, and retained the cells' own markers."

    def _describe_leakage(self) -> str:
        scores, tested_pairs = self.scores, format_count(int(self.scores.is_tested.sum()), "pair")
        if not self._is_cells:
            return (
                f"These are {self.fit.observation_type}, which hold several cells, so a marker of the neighbouring "
                "type may be a real mixture and not leakage."
            )
        if not self._is_testable:
            return (
                f"No pair of cell types in {self.fit.label_column!r} could be tested. That takes a specific marker of "
                f"one type, and {MIN_GROUP_CELLS} cells of the other both with and without such a neighbour."
            )
        if not self._has_leakage:
            return (
                f"{scores.is_tested.sum():,} of {format_count(len(self.labels) * (len(self.labels) - 1), 'pair')} of "
                "cell types could be tested. Their markers rise too little beside the source type to be told from "
                "chance."
            )
        outcome = f"{scores.leakage_removed:.0%} of that leakage was removed"
        if scores.leakage_removed < 0:
            outcome = f"that leakage grew by {-scores.leakage_removed:.0%}"
        return f"Markers leak in {scores.pair_count:,} of {tested_pairs} of cell types tested, and {outcome}."

    def _describe_retention(self) -> list[str]:
        scores, sentences = self.scores, []
        if np.isfinite(scores.own_markers_retained):
            sentences.append(
                f"Cells retained {scores.own_markers_retained:.0%} of their own markers and "
                f"{scores.counts_retained:.0%} of all counts."
            )
        types = self._reliable_types
        affected_types = types[[_get_level(value, TYPE_RETENTION_THRESHOLDS) > GOOD for value in types["kept_share"]]]
        if len(affected_types):
            items = [f"{row.label} ({row.kept_share:.0%})" for row in affected_types.itertuples()]
            sentences.append(f"Own markers were retained least in {_join_items(items)}.")
        if self._has_leakage and self.leakage_table is not None:
            pairs = self.leakage_table.sort_values("corrected_excess", ascending=False, kind="stable")
            is_large = pairs["corrected_excess"] >= MIN_NOTED_RESIDUAL_FRACTION * self._raw_excess
            pairs = pairs[is_large & (pairs["removed_share"].round(2) < REMOVAL_THRESHOLDS[GOOD])]
            items = [f"from {row.source} into {row.target}" for row in pairs.head(MAX_NAMED_ITEMS).itertuples()]
            sentences += [f"The most leakage remains {_join_items(items)}."] if items else []
        return sentences

    def _list_caveats(self) -> list[str]:
        if not self._is_testable:
            return []
        fit, caveats = self.fit, []
        if fit.is_trained_on_labels:
            caveats.append(
                "The fit was trained on labels of these cells, so the benchmark sees what trained it and its figures "
                "are optimistic. A fit without labels gives an independent score."
            )
        if fit.label_derivation:
            caveats.append(
                f"The labels in {fit.label_column!r} {fit.label_derivation}. Such labels tend to follow "
                "the contamination, which hides part of it, so the figures are optimistic. Cell types from another "
                "source give a stricter score."
            )
        if (unlabelled_fraction := np.mean(self.labels.codes < 0)) >= MIN_NOTED_UNLABELLED_FRACTION:
            caveats.append(
                f"{unlabelled_fraction:.0%} of the cells have no label in {fit.label_column!r}. Leakage into them and "
                "from them is not measured."
            )
        if self._has_leakage and (fraction := self.chance_excess / self._raw_excess) >= MIN_NOTED_CHANCE_FRACTION:
            caveats.append(
                f"Shuffled neighbours give up to {fraction:.0%} as much apparent leakage, so the figures are imprecise "
                "and weak pairs may be chance."
            )
        return caveats

    def _list_advice(self, grade: Grade) -> list[str]:
        if not self._is_cells:
            return [f"Use raw counts for {self.fit.observation_type}, unless each is about the size of one cell."]
        if grade == "clean":
            return ["The benchmark favours neither raw nor corrected counts. Compare a few known markers in both."]
        if grade == "good":
            return ["Use the corrected counts for clustering, markers and differential expression between cell groups."]
        advice = [] if grade == "unknown" else self._list_refit_advice()
        if not self._is_testable:
            advice.append(self._advise_other_labels())
        if self._retention_level == POOR:
            advice.append("Use raw counts until a fit retains the cells' own expression.")
        elif self._retention_level == PARTIAL:
            advice.append("Before you report that a gene is low or absent in a cell type, check it in the raw counts.")
        if self._removal_level > GOOD:
            advice.append(
                "Do not take a neighbouring type's markers for a cell state: check the spill-over flags in marker and "
                "differential expression tables."
            )
        return advice

    def _list_refit_advice(self) -> list[str]:
        fit = self.fit
        if fit.is_previous_model:
            step = "Map these cells onto the reference again" if fit.is_query else "Denoise again"
            return [f"{step}. This fit is from an earlier version of the model, and the current one corrects better."]
        if fit.is_trained_on_labels:
            return []
        step = "again without a reference and" if fit.is_query else "again"
        if fit.label_derivation:
            return [f"If you have cell types from another source, add them and denoise {step} with 'Use labels'."]
        return [f"Denoise {step} with 'Use labels' (--use-labels) and the label column {fit.label_column!r}."]

    def _advise_other_labels(self) -> str:
        is_mostly_labelled = len(self.labels) > 1 and self.labels.sizes.sum() >= len(self.labels.codes) / 2
        if not is_mostly_labelled and self.fit.label_column != CLUSTER_COLUMN:
            return f"To score clusters of all cells, choose {CLUSTER_COLUMN!r} as the report's cell types (--types)."
        return "Compare a few known markers in raw and corrected counts, or choose coarser cell types (--types)."


def _get_level(value: float, thresholds: tuple[float, float]) -> int:
    """Return GOOD, PARTIAL or POOR for `value` as it is displayed, in whole percent. NaN is GOOD."""
    return sum(round(value, 2) < threshold for threshold in thresholds)


def _join_items(items: list[str]) -> str:
    if len(items) > MAX_NAMED_ITEMS:
        items = [*items[:MAX_NAMED_ITEMS], f"{len(items) - MAX_NAMED_ITEMS} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
