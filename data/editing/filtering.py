"""Edits of a dataset's cell filter. Rules add up, except that a new threshold replaces the one of the same name."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from numbers import Real
from typing import Literal

import numpy as np

from nichelens.data.core.cell_filters import EXPORTED_FILTER_NOTE, QC_PASS_COLUMN, FilterRule, create_cell_filter
from nichelens.data.core.cell_masks import write_cell_mask
from nichelens.data.core.cell_metrics import MetricName, get_cell_metrics
from nichelens.data.core.columns import Column
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import MISSING_GROUP_NAME
from nichelens.data.core.technical_groups import get_grouping_column
from nichelens.data.editing.transactions import Proposal, ReviewCallback, commit_edit
from nichelens.data.readers.common.headers import find_column
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count

MAX_RULES = 1000  # each has a mask, which every change of the filter reads
MAX_REASON_LENGTH = 200  # characters
MAX_SUMMARY_RULES = 5  # the number of rules that one history entry names


@dataclass(frozen=True)
class Threshold:
    """A kind of threshold. Its `name` is the command's option, the page's query parameter and the rule's name."""

    bound: Literal["min", "max"]
    metric: MetricName
    help: str

    @property
    def name(self) -> str:
        return f"{self.bound}-{self.metric}"


THRESHOLDS = {
    threshold.name: threshold
    for threshold in (
        Threshold("min", "counts", "Exclude cells with fewer counts."),
        Threshold("max", "counts", "Exclude cells with more counts."),
        Threshold("min", "genes", "Exclude cells with fewer detected genes."),
        Threshold("max", "genes", "Exclude cells with more detected genes."),
        Threshold("min", "area", "Exclude cells with a smaller area or volume, in the unit of that column."),
        Threshold("max", "area", "Exclude cells with a larger area or volume, in the unit of that column."),
        Threshold("max", "control-fraction", "Exclude cells with a larger fraction of control counts, from 0 to 1."),
        Threshold("max", "mito-fraction", "Exclude cells with a larger fraction of mitochondrial counts, from 0 to 1."),
    )
}
MISSING_METRIC_CAUSES: dict[MetricName, str] = {
    "counts": "neither raw counts nor a column such as 'total_counts'",
    "genes": "neither unscaled expression values nor a column such as 'n_genes'",
    "area": "no numeric column such as 'cell_area' or 'volume'",
    "control-fraction": "no counts of control probes",
    "mito-fraction": "no counts of mitochondrial genes, whose symbols start with 'MT-'",
}


@dataclass(frozen=True, kw_only=True)
class FilterChange:
    """A requested change of a filter. Rules are removed first, and added afterwards.

    Attributes
    ----------
    thresholds
        The value of each new threshold, by its name in `THRESHOLDS`.
    excluded_values
        Pairs of a column or a role, and the value whose cells are excluded.
    selection
        The fingerprint of a selection to exclude.
    reason
        The explanation of the new rules, for the methods text.
    removed_rules
        The names of the rules to remove.
    is_cleared
        Whether all earlier rules are removed.
    """

    thresholds: Mapping[str, float] = field(default_factory=dict)
    excluded_values: Sequence[tuple[str, str]] = ()
    selection: str | None = None
    reason: str = ""
    removed_rules: Sequence[str] = ()
    is_cleared: bool = False


def change_filter(dataset: Dataset, change: FilterChange, review: ReviewCallback | None = None) -> Dataset:
    """Store a change of the cell filter as an edit, and return the stored snapshot. See `commit_edit`."""
    filtered = commit_edit(dataset, partial(propose_filter, change=change), review)
    if filtered.has_expression:
        filtered.sparse_layer()  # derives the matrices now, so that no page waits for them
    return filtered


def restore_exported_filter(dataset: Dataset) -> Dataset:
    """Exclude the cells of a newly imported export that its filter excluded, and return the stored snapshot."""
    if QC_PASS_COLUMN not in dataset.columns or not any(
        EXPORTED_FILTER_NOTE in note for note in dataset.manifest.notes
    ):
        return dataset
    change = FilterChange(excluded_values=[(QC_PASS_COLUMN, "False")], reason="excluded before the export")
    return change_filter(dataset, change)


def propose_filter(dataset: Dataset, change: FilterChange) -> Proposal:
    """Propose `change`. The masks are stored at once, but have no effect until the proposal is committed."""
    old_rules = dict(dataset.cell_filter.rules) if dataset.cell_filter else {}
    if unknown_names := [name for name in change.removed_rules if name not in old_rules]:
        raise NichelensError(
            f"The filter of {dataset.name} has no rule {unknown_names[0]!r}. It has {format_choices(old_rules)}."
        )
    rules = {name: rule for name, rule in old_rules.items() if not (change.is_cleared or name in change.removed_rules)}
    if len(rules) + len(change.excluded_values) > MAX_RULES:
        raise NichelensError(
            f"A filter can have at most {MAX_RULES:,} rules. Join a column that marks the cells, and exclude by that."
        )
    for name, rule in _iter_new_rules(dataset, change):
        if rule.kind in ("value", "selection"):  # cluster 7 of a later clustering is another rule
            candidates = chain([name], (f"{name} #{number}" for number in count(2)))
            name = next(key for key in candidates if rules.get(key, rule).mask_fingerprint == rule.mask_fingerprint)
        is_repeated = name in rules and rules[name].value == rule.value and not rule.reason
        if not (is_repeated and rules[name].mask_fingerprint == rule.mask_fingerprint):
            rules[name] = rule
    cell_filter = create_cell_filter(dataset.paths, rules, dataset.manifest.n_cells)
    return Proposal(dataset.with_manifest(cell_filter=cell_filter), _summarize_change(dataset, old_rules, rules))


def parse_exclusion(dataset: Dataset, text: str) -> tuple[str, str]:
    """Split "COLUMN=VALUE", in which both parts may contain further equals signs."""
    pairs = [(text[:index].strip(), text[index + 1 :].strip()) for index, symbol in enumerate(text) if symbol == "="]
    if not pairs:
        raise NichelensError(f"An exclusion has the form COLUMN=VALUE, such as sample=A1, but it is {text!r}.")
    return next((pair for pair in pairs if pair[0] in dataset.columns), pairs[0])


def match_threshold(dataset: Dataset, name: str, value: float) -> tuple[str, np.ndarray]:
    """Return the criterion of the threshold `name`, and the mask of the imported cells that it excludes."""
    if (threshold := THRESHOLDS.get(name)) is None:
        raise NichelensError(f"There is no threshold {name!r}. Choose from {format_choices(THRESHOLDS)}.")
    if (metric := get_cell_metrics(dataset).get(threshold.metric)) is None:
        raise NichelensError(f"{name} cannot be applied: {dataset.name} has {MISSING_METRIC_CAUSES[threshold.metric]}.")
    if not isinstance(value, Real) or not 0 <= value < math.inf:
        raise NichelensError(f"{name} must be a finite number of at least 0, not {value!r}.")
    if metric.is_fraction and value > 1:
        raise NichelensError(f"{name} is a fraction from 0 to 1, not {value:g}. For example, 20% is 0.2.")
    return metric.describe_threshold(threshold.bound, value), metric.find_outside(threshold.bound, float(value))


def _iter_new_rules(dataset: Dataset, change: FilterChange) -> Iterator[tuple[str, FilterRule]]:
    reason = " ".join(change.reason.split()).rstrip(".")
    if len(reason) > MAX_REASON_LENGTH or not reason.isprintable():
        raise NichelensError(f"The reason can have at most {MAX_REASON_LENGTH} printable characters.")
    if reason and not (change.thresholds or change.excluded_values or change.selection):
        raise NichelensError(f"The reason {reason!r} needs a threshold or an exclusion that it explains.")

    def create_rule(mask: np.ndarray, rule_type: partial[FilterRule]) -> FilterRule:
        fingerprint = write_cell_mask(dataset.paths.filters, mask)
        return rule_type(reason=reason, mask_fingerprint=fingerprint, n_cells=int(mask.sum()))

    for name, value in change.thresholds.items():
        criterion, mask = match_threshold(dataset, name, value)
        bound, metric = THRESHOLDS[name].bound, THRESHOLDS[name].metric
        yield (
            name,
            create_rule(mask, partial(FilterRule, kind=bound, subject=metric, value=float(value), criterion=criterion)),
        )
    for column_name, text in change.excluded_values:
        column = _resolve_column(dataset, column_name)
        group, mask = _match_value(column, text)
        criterion = f"without a value in {column.name}" if group is None else f"with {column.name} {group!r}"
        group = MISSING_GROUP_NAME if group is None else group
        rule_type = partial(FilterRule, kind="value", subject=column.name, value=group, criterion=criterion)
        yield f"{column.name}={group}", create_rule(mask, rule_type)
    if change.selection:
        rule_type = partial(
            FilterRule, kind="selection", subject=change.selection, value=None, criterion="in a manual selection"
        )
        yield "selection", create_rule(dataset.unfiltered.get_selection(change.selection).mask, rule_type)


def _resolve_column(dataset: Dataset, name: str) -> Column:
    """Return `get_grouping_column` of a name in which letter case and separators may differ."""
    return get_grouping_column(
        dataset, name if name in dataset.columns else find_column(list(dataset.columns), name) or name
    )


def _match_value(column: Column, text: str) -> tuple[str | None, np.ndarray]:
    """Return the column's spelling of the value `text`, or None for missing values, and the mask of its cells."""
    if text == MISSING_GROUP_NAME and (is_missing := column.series.isna().to_numpy()).any():
        return None, is_missing
    names = column.groups.names
    matches = [text] if text in names else [name for name in names if _is_same_value(name, text)]
    if len(matches) != 1:
        raise NichelensError(f"The column {column.name!r} has no value {text!r}. It has {format_choices(names)}.")
    return matches[0], column.groups.codes == names.index(matches[0])


def _is_same_value(name: str, text: str) -> bool:
    try:
        return math.isclose(float(name), float(text), rel_tol=1e-7)  # the precision of a float32 column
    except ValueError:
        return name.casefold() == text.casefold()


def _summarize_change(dataset: Dataset, old_rules: Mapping[str, FilterRule], rules: Mapping[str, FilterRule]) -> str:
    changed_rules = {
        "Stopped excluding": [rule for name, rule in old_rules.items() if name not in rules],
        "Excluded": [rule for name, rule in rules.items() if rule != old_rules.get(name)],
    }
    sentences = []
    for verb, changed in changed_rules.items():
        phrases = [rule.description for rule in changed[:MAX_SUMMARY_RULES]]
        if omitted_count := len(changed) - len(phrases):
            phrases.append(f"and by {format_count(omitted_count, 'further rule')}")
        if phrases:
            sentences.append(f"{verb} {dataset.manifest.observation_type} {'; '.join(phrases)}.")
    return " ".join(sentences)
