"""The records of a cell filter, their storage, and their description for a methods section.

Each rule is evaluated once, when it is applied, and its mask is stored. A later edit of a column therefore never
changes which cells are excluded. The files are retained after a filter is removed, because links and pins name them.
"""

from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np
from msgspec import Struct, field

from nichelens.data.core.cell_masks import read_cell_mask, write_cell_mask
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count, format_number
from nichelens.data.runtime.hashing import is_digest
from nichelens.data.store.filesystem import path_exists
from nichelens.data.store.json_records import read_record, write_record
from nichelens.data.store.paths import DatasetPaths

QC_PASS_COLUMN, QC_REASON_COLUMN = "qc_pass", "qc_reason"  # of an export
EXPORTED_FILTER_NOTE = (
    "The file includes cells that a filter had excluded. They are imported and excluded again, which you can change "
    "under Quality control."
)

RuleKind = Literal["min", "max", "value", "selection"]


class FilterRule(Struct, frozen=True, kw_only=True):
    """One criterion by which cells are excluded.

    Attributes
    ----------
    kind
        "min" and "max" are thresholds on a QC metric, "value" is one group of a column, and "selection" a lasso.
    subject
        The name of the metric or of the column, or the fingerprint of the selection.
    value
        The threshold or the name of the group. None for a selection.
    criterion
        A phrase that can follow "cells", such as "with fewer than 10 counts".
    reason
        The user's explanation, which may be empty.
    mask_fingerprint, n_cells
        The stored mask and the number of the cells that the rule matches. Other rules may match them too.
    """

    kind: RuleKind = field(name="kind")
    subject: str = field(name="subject")
    value: float | str | None = field(name="value")
    criterion: str = field(name="criterion")
    reason: str = field(name="reason")
    mask_fingerprint: str = field(name="mask")
    n_cells: int = field(name="n_cells")

    @property
    def description(self) -> str:
        return f"{self.criterion} ({self.reason})" if self.reason else self.criterion


class CellFilter(Struct, frozen=True, kw_only=True):
    """The rules of a dataset, and the cells that match none of them.

    Attributes
    ----------
    rules
        The rules by their names, such as "min-counts" or "run=3", oldest first.
    fingerprint
        The hash of the mask of the passing cells, or None if the rules exclude no cell.
    n_passing, n_imported
        The number of cells that pass, and of all cells.
    """

    rules: Mapping[str, FilterRule] = field(name="rules")
    fingerprint: str | None = field(name="mask")
    n_passing: int = field(name="n_passing")
    n_imported: int = field(name="n_imported")

    @property
    def n_excluded(self) -> int:
        return self.n_imported - self.n_passing

    def describe_methods(self, noun: str = "cell", dataset_name: str | None = None) -> str:
        """Return the sentences that say what was excluded and why. `dataset_name` identifies a reference."""
        total = format_count(self.n_imported, noun) + (f" of {dataset_name}" if dataset_name else "")
        percentage = format_number(100 * self.n_excluded / self.n_imported)
        clauses = "; ".join(f"{rule.n_cells:,} {rule.description}" for rule in self.rules.values())
        has_overlap = sum(rule.n_cells for rule in self.rules.values()) > self.n_excluded
        return (
            f"Quality control excluded {self.n_excluded:,} of {total} ({percentage}%) and retained "
            f"{self.n_passing:,}: {clauses}." + (f" Some {noun}s met several criteria." if has_overlap else "")
        )


def create_cell_filter(paths: DatasetPaths, rules: Mapping[str, FilterRule], n_imported: int) -> CellFilter | None:
    """Combine `rules` and store the mask of the passing cells. Return None if there are no rules."""
    if not rules:
        return None
    is_passing = np.ones(n_imported, bool)
    for _, is_matched in iter_rule_masks(paths, rules, n_imported):
        is_passing &= ~is_matched
    n_passing = int(is_passing.sum())
    if not n_passing:
        raise NichelensError(
            f"These rules would exclude all {format_count(n_imported, 'cell')}, so nothing was changed."
        )
    fingerprint = write_cell_mask(paths.filters, is_passing) if n_passing < n_imported else None
    return CellFilter(rules=dict(rules), fingerprint=fingerprint, n_passing=n_passing, n_imported=n_imported)


def iter_rule_masks(
    paths: DatasetPaths, rules: Mapping[str, FilterRule], n_imported: int
) -> Iterator[tuple[FilterRule, np.ndarray]]:
    """Yield each rule with the boolean mask of the imported cells that it matches."""
    return ((rule, read_cell_mask(paths.filters, rule.mask_fingerprint, n_imported)) for rule in rules.values())


def write_cell_filter(paths: DatasetPaths, cell_filter: CellFilter) -> None:
    """Store the rules of a filter that excludes cells, so that `find_cell_filter` finds them by its fingerprint."""
    write_record(paths.filters / f"{cell_filter.fingerprint}.json", cell_filter)


def find_cell_filter(paths: DatasetPaths, fingerprint: str) -> CellFilter | None:
    """Return a filter that the dataset has had, or None. `fingerprint` may be any text from a URL."""
    path = paths.filters / f"{fingerprint}.json"
    return read_record(path, CellFilter) if is_digest(fingerprint) and path_exists(path) else None
