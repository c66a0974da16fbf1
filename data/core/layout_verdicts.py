"""Describe how far a predicted layout can be trusted, for every page, command and export that uses it.

A result stores its overall verdict and a level for each cell. The verdict by cell type is derived from those levels,
so it follows the dataset's labels as they are edited.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from nichelens.data.core.dataset import Catalog, Dataset
from nichelens.data.core.groups import Groups, compute_contingency_table
from nichelens.data.core.results import Result
from nichelens.data.core.standard_outputs import VERDICT_LEVELS, LayoutOutput, LayoutVerdict, VerdictLevel
from nichelens.data.runtime.errors import format_choices

VERDICT_PREFIX = "Mapping verdict"  # begins every note of this module
ADVICE: dict[VerdictLevel, str] = {
    "rejected": "Do not draw conclusions from these positions.",
    "unverified": "Treat these positions as a hypothesis.",
    "rough": "Rely on aggregate patterns, not on single positions.",
    "good": "The query fits the reference, and its positions are precise.",
}


def find_judged_layouts(results: Iterable[Result], library: Catalog) -> dict[Result, LayoutVerdict]:
    """Return the layout results with a verdict that are among `results`, or from which those were computed."""
    verdicts: dict[Result, LayoutVerdict] = {}
    for result in results:
        if not result.provides.has_layout:
            verdicts |= find_judged_layouts(filter(None, map(library.get_result, sorted(result.input_keys))), library)
        elif verdict := LayoutOutput.from_result(result).verdict:
            verdicts[result] = verdict
    return verdicts


def format_headline(verdict: LayoutVerdict, dataset_name: str | None = None) -> str:
    """Return the level and its advice. `dataset_name` identifies the layout of another dataset."""
    subject = f"{VERDICT_PREFIX} of {dataset_name}" if dataset_name else VERDICT_PREFIX
    return f"{subject}: {verdict.level}. {ADVICE[verdict.level]}"


def format_verdict(verdict: LayoutVerdict, dataset_name: str | None = None) -> str:
    return " ".join([format_headline(verdict, dataset_name), *verdict.reasons])


def get_foreign_name(layout_result: Result, dataset: Dataset) -> str | None:
    """Return the name of the dataset that `layout_result` belongs to, or None if that is `dataset`."""
    if (dataset_id := layout_result.metadata.dataset_id) == dataset.id:
        return None
    return next((other.name for other in dataset.library.list_datasets() if other.id == dataset_id), "another dataset")


def list_overall_notes(results: Iterable[Result], dataset: Dataset) -> list[str]:
    """Return the overall verdict of each predicted layout that `results` of `dataset` are or use."""
    verdicts = find_judged_layouts(results, dataset.library)
    return [format_verdict(verdict, get_foreign_name(result, dataset)) for result, verdict in verdicts.items()]


def list_verdict_notes(results: Iterable[Result], dataset: Dataset) -> list[str]:
    """Return the notes of `list_overall_notes`, followed by the verdict by cell type."""
    layout_results = find_judged_layouts(results, dataset.library)
    type_texts = filter(None, (describe_type_levels(result, dataset) for result in layout_results))
    return [*list_overall_notes(layout_results, dataset), *(f"{VERDICT_PREFIX} by type: {text}" for text in type_texts)]


def omit_verdict_notes(notes: Iterable[str]) -> list[str]:
    """Return the notes that a page lists. It shows verdicts in a banner instead."""
    return [note for note in notes if not note.startswith(VERDICT_PREFIX)]


def list_dataset_verdicts(dataset: Dataset) -> list[str]:
    """Return the notes of `list_verdict_notes` on the dataset's own predicted layout, if it has one."""
    return list_verdict_notes(filter(None, [dataset.get_layout_result()]), dataset)


def describe_type_levels(layout_result: Result, dataset: Dataset) -> str | None:
    """Name the cell types whose level differs from the overall one. Return None if `dataset` has no cell types."""
    verdict = LayoutOutput.from_result(layout_result).verdict
    if verdict is None or layout_result.metadata.dataset_id != dataset.id or not dataset.label_column:
        return None
    if not dataset.matches_filter(layout_result):
        return None
    type_levels = judge_groups(layout_result, dataset.get_labels())
    clauses = [
        f"{level} for {format_choices(names)}"
        for level in VERDICT_LEVELS
        if level != verdict.level and (names := [name for name, value in type_levels.items() if value == level])
    ]
    if len(clauses) < len(set(type_levels.values())):
        clauses.append(f"{verdict.level} for {'the other types' if clauses else 'every type'}")
    return "; ".join(clauses) + "." if clauses else None


@lru_cache(maxsize=32)  # every rendering of a page calls this, and a column retains its `Groups`
def judge_groups(layout_result: Result, groups: Groups) -> dict[str, VerdictLevel]:
    """Return the median level of each group that has mapped cells. The result must have a verdict."""
    verdict = LayoutOutput.from_result(layout_result).verdict
    assert verdict is not None
    level_codes = layout_result.get_column(verdict.column).series.cat.codes.to_numpy()
    counts = compute_contingency_table(groups, Groups(level_codes, VERDICT_LEVELS))
    return {name: find_median_level(row) for name, row in zip(groups.names, counts, strict=True) if row.any()}


def find_median_level(cell_counts: np.ndarray) -> VerdictLevel:
    """Return the lower median, given the number of cells at each of `VERDICT_LEVELS`."""
    return VERDICT_LEVELS[int(np.searchsorted(np.cumsum(cell_counts), cell_counts.sum() / 2))]
