"""Renaming, merging, splitting and reassigning the groups of a column, and choosing the column of cell types.

Each function stores one edit. `review` is passed to `commit_edit`. Where a function returns a column name, it is that
of the editable column that holds the change; see `find_target_column`.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import MISSING_GROUP_NAME, Groups
from nichelens.data.editing.colours import replace_chosen_colours
from nichelens.data.editing.label_messages import (
    count_cells,
    describe_renames,
    format_labels,
    list_merge_warnings,
    list_overlap_warnings,
)
from nichelens.data.editing.relabelling import (
    Relabelling,
    apply_relabelling,
    find_target_column,
    get_provenance,
    iter_candidate_names,
    record_origin,
)
from nichelens.data.editing.renames import find_current_name
from nichelens.data.editing.transactions import Proposal, ReviewCallback, commit_edit, get_displayed_snapshot
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.hashing import compute_digest

MAX_LABEL_LENGTH = 100  # characters, also for the name of an editable column
RENAME_METHODS = "Labels were then renamed or merged."
ASSIGNMENT_METHODS = "Selected cells were labelled manually."

# From the groups before an edit: the change, its summary without the column and the full stop, and its warnings.
type EditPlanner = Callable[[Groups], tuple[Relabelling, str, list[str]]]


def get_editable_groups(dataset: Dataset, column: str) -> Groups:
    """Return the groups that an edit can name: also those that mean "no label", and the cells without a value."""
    dataset.get_labels(column)  # raises if the column is missing or not categorical
    groups = dataset.get_column(column).groups
    if groups.sizes.sum() == len(groups.codes):
        return groups
    names = tuple(dict.fromkeys([*groups.names, MISSING_GROUP_NAME]))
    return Groups(np.where(groups.codes < 0, np.int32(names.index(MISSING_GROUP_NAME)), groups.codes), names)


def compute_group_fingerprint(groups: Groups, name: str) -> str:
    """Return a hash of the cells of the group `name`."""
    return compute_digest(np.packbits(groups.codes == groups.names.index(name)))


def rename_groups(
    dataset: Dataset,
    column: str,
    new_names: Mapping[str, str],
    *,
    expected_fingerprints: Mapping[str, str] | None = None,
    review: ReviewCallback | None = None,
) -> tuple[Dataset, str]:
    """Rename groups. Those that then have the same name are merged.

    Parameters
    ----------
    new_names
        The new name by the present one.
    expected_fingerprints
        The `compute_group_fingerprint` of each renamed group as the user saw it. The default is computed from
        `dataset`. The edit is rejected if the cells of one have changed since.

    Returns
    -------
    The stored snapshot, and the name of the edited column.
    """
    renames = {old: name for old, new in new_names.items() if (name := validate_name(new, "label")) != old}
    if not renames:
        raise NichelensError("No group has a new name. Type another name.")

    def plan_renames(groups: Groups) -> tuple[Relabelling, str, list[str]]:
        assignments = None
        if MISSING_GROUP_NAME in renames:  # such cells are in no stored group
            is_missing = groups.codes == groups.names.index(MISSING_GROUP_NAME)
            assignments = Groups(is_missing.astype(np.int32) - 1, (renames[MISSING_GROUP_NAME],))
        change = Relabelling(renames=renames, assignments=assignments, methods=(RENAME_METHODS,))
        return change, *describe_renames(groups, renames)

    fingerprints = _resolve_fingerprints(dataset, column, renames, expected_fingerprints)
    return _commit_group_edit(dataset, column, plan_renames, fingerprints, review)


def split_groups(
    dataset: Dataset,
    column: str,
    parts: Groups,
    *,
    origin: str,
    methods: Sequence[str] = (),
    expected_fingerprints: Mapping[str, str] | None = None,
    review: ReviewCallback | None = None,
) -> tuple[Dataset, str]:
    """Give each cell that is in one of `parts` the name of that part, and leave the other cells as they are.

    Parameters
    ----------
    parts
        The new groups. Parts with the same name are merged, also with an existing group.
    origin
        What defined the parts, as a phrase that can follow "by", for the history.
    methods
        Sentences on how the parts were computed.
    expected_fingerprints
        As for `rename_groups`, for each group that has cells in `parts`.

    Returns
    -------
    The stored snapshot, and the name of the edited column.
    """
    parts, mask = Groups(parts.codes, tuple(validate_name(name, "label") for name in parts.names)), parts.codes >= 0
    parents = list_overlapping_groups(get_editable_groups(dataset, column), mask)

    def plan_split(groups: Groups) -> tuple[Relabelling, str, list[str]]:
        new_names = list(dict.fromkeys(parts.names))
        summary = f"Split {format_labels(parents)} by {origin} into {format_labels(new_names)}"
        warnings = list_merge_warnings(groups, new_names, mask, "a new group")
        sentences = (f"The cells of {format_labels(parents)} were split by {origin}.", *methods)
        return Relabelling(assignments=parts, insert_after=parents[-1], methods=sentences), summary, warnings

    fingerprints = _resolve_fingerprints(dataset, column, parents, expected_fingerprints)
    return _commit_group_edit(dataset, column, plan_split, fingerprints, review)


def reassign_cells(
    dataset: Dataset, column: str, label: str, cells: np.ndarray, *, review: ReviewCallback | None = None
) -> tuple[Dataset, str]:
    """Move the cells of the boolean mask `cells` to the new or existing group `label`.

    A `column` that does not exist is created. Return the stored snapshot, and the name of the edited column.
    """
    label = validate_name(label, "label")

    def plan_assignment(groups: Groups) -> tuple[Relabelling, str, list[str]]:
        warnings = list_overlap_warnings(groups, label, cells)
        warnings += list_merge_warnings(groups, [label], cells, "the selection")
        summary = f"Labelled {format_count(int(cells.sum()), 'cell')} as {label!r}"
        assignments = Groups(cells.astype(np.int32) - 1, (label,))
        return Relabelling(assignments=assignments, methods=(ASSIGNMENT_METHODS,)), summary, warnings

    return _commit_group_edit(dataset, column, plan_assignment, {}, review)


def label_cells(
    dataset: Dataset, column: str, label: str, cells: np.ndarray, *, review: ReviewCallback | None = None
) -> Dataset:
    """Call `reassign_cells` for a `column` whose name the user typed, which must be an editable or a new one."""
    column = validate_name(column, "column")
    if column in dataset.columns and not dataset.is_editable(column):
        raise NichelensError(
            f"The column {column!r} was imported or computed, so it cannot be edited. Choose another column name."
        )
    return reassign_cells(dataset, column, label, cells, review=review)[0]


def copy_labels(dataset: Dataset, column: str, name: str, *, review: ReviewCallback | None = None) -> Dataset:
    """Copy the labels and colours of `column` to the new editable column `name`, and return the stored snapshot."""
    name = validate_name(name, "column")

    def propose_copy(latest: Dataset) -> Proposal:
        displayed = get_displayed_snapshot(latest, dataset)
        displayed.get_labels(column)
        if name in latest.columns or name in displayed.columns:
            raise NichelensError(f"{dataset.name} already has a column {name!r}. Choose another name.")
        copied = apply_relabelling(latest, displayed, column, name, Relabelling())
        return Proposal(copied, f"Copied the column {column!r} to {name!r}.")

    return commit_edit(dataset, propose_copy, review)


def use_as_cell_types(dataset: Dataset, column: str, *, review: ReviewCallback | None = None) -> Dataset:
    """Give `column` the label role, and return the stored snapshot.

    A computed column is copied first, so that a later run of its task does not change the cell types.
    """

    def propose_role(latest: Dataset) -> Proposal:
        displayed, name = get_displayed_snapshot(latest, dataset), column
        displayed.get_labels(column)
        if column not in displayed.column_entries:
            name = next(name for name in iter_candidate_names(f"{column}_renamed") if name not in displayed.columns)
            latest = apply_relabelling(latest, displayed, column, name, Relabelling())
        return Proposal(_set_label_role(latest, name), f"The cell types are the column {name!r}.")

    return commit_edit(dataset, propose_role, review)


def adopt_labels(
    dataset: Dataset,
    labels: Groups,
    base_name: str,
    provenance: str,
    *,
    colours: Mapping[str, str] | None = None,
    review: ReviewCallback | None = None,
) -> Dataset:
    """Copy a model's labels to an editable column, give it the label role, and return the stored snapshot.

    The copy outlives the model's result. No column is overwritten, and an unedited earlier copy is reused.

    Parameters
    ----------
    labels
        The label of each cell.
    base_name
        The name of the new column. It gets a numeric suffix if it is in use.
    provenance
        See `ColumnEntry`.
    colours
        The colours that the user chose for the model's labels.
    """

    def is_available(latest: Dataset, name: str) -> bool:
        return name not in latest.columns or (
            get_provenance(latest, name) == provenance
            and latest.get_column(name).groups.fingerprint == labels.fingerprint
        )

    def propose_adoption(latest: Dataset) -> Proposal:
        name = next(name for name in iter_candidate_names(base_name) if is_available(latest, name))
        if name not in latest.columns:
            values = pd.Series(pd.Categorical.from_codes(labels.codes, pd.Index(labels.names)))
            latest = latest.with_editable_column(name, values, colours={}, source_fingerprint=None)
            latest = replace_chosen_colours(record_origin(latest, name, provenance), name, colours or {})
        summary = f"The cell types are the column {name!r}, which is model-labelled: {provenance}."
        return Proposal(_set_label_role(latest, name), summary)

    return commit_edit(dataset, propose_adoption, review)


def list_overlapping_groups(groups: Groups, mask: np.ndarray) -> list[str]:
    """Return the names of the groups that have a cell in the boolean `mask`."""
    return [name for name, size in count_cells(groups, mask).items() if size]


def validate_name(name: str | None, subject: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Return `name` without surrounding whitespace. `subject` says what it names, for the error message."""
    name = " ".join(("" if name is None else str(name)).split())  # pasted text may have no-break spaces
    if not 0 < len(name) <= max_length or not name.isprintable():
        raise NichelensError(f"Type a name for the {subject}, of at most {max_length} printable characters.")
    return name


def _commit_group_edit(
    dataset: Dataset, column: str, plan: EditPlanner, fingerprints: Mapping[str, str], review: ReviewCallback | None
) -> tuple[Dataset, str]:
    target = column

    def propose_edit(latest: Dataset) -> Proposal:
        nonlocal target
        displayed, groups = get_displayed_snapshot(latest, dataset), Groups(np.full(dataset.n_cells, -1), ())
        if column in displayed.columns or column in dataset.columns or fingerprints:
            displayed.get_labels(column)
            target = find_target_column(displayed, column)
            base = target if target in displayed.columns else column
            groups = get_editable_groups(displayed, base)
            _validate_groups_unchanged(displayed, base, groups, fingerprints)
        change, summary, warnings = plan(groups)
        edited = apply_relabelling(latest, displayed, column, target, change)
        if column == displayed.label_column:
            edited = _set_label_role(edited, target)
        new_names = {*change.renames.values(), *(change.assignments.names if change.assignments else ())}
        warnings += [
            f"{name!r} means 'no label', so analyses of cell types leave these cells out."
            for name in sorted(new_names)
            if name in (edited.get_column(target).missing_labels or ())
        ]
        return Proposal(edited, f"{summary} in the column {target!r}.", warnings)

    return commit_edit(dataset, propose_edit, review), target


def _set_label_role(dataset: Dataset, column: str) -> Dataset:
    return dataset.with_manifest(roles=copy.replace(dataset.roles, label=column))


def _resolve_fingerprints(
    dataset: Dataset, column: str, names: Collection[str], expected: Mapping[str, str] | None
) -> dict[str, str]:
    """Return the expected fingerprint of each group in `names`, or "" for one that the user cannot have seen."""
    if expected is None:
        groups = get_editable_groups(dataset, column)
        expected = {name: compute_group_fingerprint(groups, name) for name in names if name in groups.names}
    return {name: expected.get(name, "") for name in names}


def _validate_groups_unchanged(dataset: Dataset, column: str, groups: Groups, fingerprints: Mapping[str, str]) -> None:
    for name, fingerprint in fingerprints.items():
        if name not in groups.names:
            current_name = find_current_name(dataset, name, groups.names)
            reason = f"has been renamed to {current_name!r}" if current_name else f"has {format_choices(groups.names)}"
            raise NichelensError(f"The column {column!r} has no group {name!r}. It {reason}. Nothing was changed.")
        if compute_group_fingerprint(groups, name) != fingerprint:
            raise NichelensError(
                f"In the column {column!r}, the group {name!r} has other cells than those shown. Nothing was changed. "
                "Open that column to see its current groups."
            )
