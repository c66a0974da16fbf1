"""Commits an edit of a dataset as one transaction.

An edit is a function from the latest snapshot to a `Proposal`. It runs under the library's locks. Its consequences for
the results are computed in memory and passed to a review callback, and only then is anything written.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import UNSET

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.manifest import ValueChange, validate_roles
from nichelens.data.core.scales import SCALE_TITLES
from nichelens.data.editing.history import append_entry, find_changes, get_editable_state
from nichelens.data.editing.references import find_dependent_fits
from nichelens.data.editing.suspension import DatasetsById, expire_results, resume_results, suspend_results
from nichelens.data.editing.units import describe_unit
from nichelens.data.library import NAMES_LOCK, Library
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import pluralize

KIND_TITLES = {"category": "categories", "number": "numbers", "text": "text"}


@dataclass(frozen=True)
class Proposal:
    """A requested edit.

    Attributes
    ----------
    dataset
        The unsaved snapshot after the edit.
    summary
        The text for the history. By default it is generated from the changed values.
    warnings
        Sentences about what the edit merges, overwrites or deletes, which a page asks the user to confirm.
    reverted_edit_id
        The id of the edit that this one undoes, if any.
    """

    dataset: Dataset
    summary: str = ""
    warnings: Sequence[str] = ()
    reverted_edit_id: str | None = None


class AffectedResult(NamedTuple):
    """A result that an edit drops or restores: the current result of `task` in the snapshot `dataset`."""

    dataset: Dataset
    task: str


@dataclass(frozen=True)
class Edit:
    """A proposal together with its consequences.

    Attributes
    ----------
    id
        The id of the new history record, or None if no value changes.
    before, after
        The snapshots of the edited dataset.
    summary, warnings
        See `Proposal`.
    dropped, restored
        The results that stop or start being current, including those of datasets that use this one as a reference.
    """

    id: str | None
    before: Dataset
    after: Dataset
    summary: str
    warnings: Sequence[str]
    dropped: list[AffectedResult]
    restored: list[AffectedResult]


type ReviewCallback = Callable[[Edit], object]


def commit_edit(
    dataset: Dataset, propose: Callable[[Dataset], Proposal], review: ReviewCallback | None = None
) -> Dataset:
    """Store an edit with a history record, and suspend or resume the results that it affects.

    Parameters
    ----------
    dataset
        Any snapshot of the dataset to edit. The edit is refused if its cell filter is no longer the dataset's, because
        per-cell values that were computed from it would be assigned to other cells.
    propose
        A function from the latest snapshot, which includes concurrent edits, to a `Proposal`. It can raise to abort.
    review
        A callback that receives the `Edit` before anything is written. It can raise to abort.

    Returns
    -------
    The stored snapshot.
    """
    library = Library.from_dataset(dataset)
    with library.get_lock(NAMES_LOCK), ExitStack() as locks:
        before = {other.id: other for other in library.list_live_and_deleted()}
        affected_ids = [dataset.id, *_find_dependent_ids(dataset.id, before)]
        if dataset.id not in before or before[dataset.id].is_deleted:
            raise NichelensError(f"{dataset.name} has been deleted meanwhile, so nothing was changed.")
        for dataset_id in affected_ids:
            locks.enter_context(library.get_lock(dataset_id))
            before[dataset_id] = library.reload_dataset(before[dataset_id])
        if dataset.filter_fingerprint != before[dataset.id].filter_fingerprint:
            raise NichelensError(
                f"Nothing was changed, because the cell filter of {dataset.name} is no longer the one of this view. "
                "Show the current filter, then repeat the edit."
            )
        edit, snapshots = _plan_edit(propose(before[dataset.id]), before, affected_ids)
        if review:
            review(edit)
        # This order is safe in a crash: dependent datasets lose their fits before the reference changes, and regain
        # them after it.
        invalidated_ids = {result.dataset.id for result in edit.dropped} - {dataset.id}
        for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.id not in invalidated_ids):
            if snapshot.manifest != before[snapshot.id].manifest:
                library.store_dataset(snapshot)
    return Dataset(library, edit.after.manifest)


def get_displayed_snapshot(latest: Dataset, dataset: Dataset) -> Dataset:
    """Return `latest` with the results of `dataset`, because a page may show clusters that are not the current ones."""
    return latest.with_results(dataset.manifest.current_results)


def _find_dependent_ids(reference_id: str, datasets: DatasetsById) -> list[str]:
    """Return the ids of the datasets that have a current or suspended fit with the reference `reference_id`."""
    dependent_ids = {dataset.id for dataset, _ in find_dependent_fits(reference_id, datasets.values())}
    for dataset in datasets.values():
        if any(reference_id in record.reference_signatures for record in dataset.manifest.suspended_results):
            dependent_ids.add(dataset.id)
    return sorted(dependent_ids)


def _plan_edit(proposal: Proposal, before: DatasetsById, affected_ids: list[str]) -> tuple[Edit, list[Dataset]]:
    """Return the edit and the new snapshot of each of `affected_ids`, of which the first is the edited dataset."""
    old, new, edit_id = before[affected_ids[0]], proposal.dataset, None
    if new.name != old.name:
        Library.from_dataset(new).validate_name(new.name, new.id)
    validate_roles(new.roles, [name for name, column in new.columns.items() if column.kind == "category"])
    changes = list(find_changes(get_editable_state(old), get_editable_state(new)))
    summary = proposal.summary or " ".join(dict.fromkeys(_describe_changes(changes, old, new)))
    if changes or proposal.reverted_edit_id:
        new = append_entry(new, summary, changes, proposal.reverted_edit_id)
        edit_id = new.manifest.history[-1].id
    after = {**before, new.id: new}
    edit_ids = {entry.id for dataset in after.values() for entry in dataset.manifest.history}
    snapshots = [
        expire_results(resume_results(suspend_results(dataset_id, before, after, edit_id), after), edit_ids)
        for dataset_id in affected_ids
    ]
    dropped = [result for snapshot in snapshots for result in _subtract_results(before[snapshot.id], snapshot)]
    restored = [result for snapshot in snapshots for result in _subtract_results(snapshot, before[snapshot.id])]
    return Edit(edit_id, old, snapshots[0], summary, proposal.warnings, dropped, restored), snapshots


def _subtract_results(dataset: Dataset, other: Dataset) -> Iterator[AffectedResult]:
    """Yield the results, except downloads, that are current in `dataset` but not in `other`."""
    for task, key in dataset.manifest.current_results.items():
        if other.manifest.current_results.get(task) != key and not dataset.library.get_provides(key).is_download:
            yield AffectedResult(dataset, task)


def _describe_changes(changes: list[ValueChange], old: Dataset, new: Dataset) -> Iterator[str]:
    """Yield a sentence for each change."""
    added_names = [change.path[1] for change in changes if change.path[:-1] == ("columns",) and change.before is UNSET]
    old_kinds = {entry.name: entry.kind for entry in old.manifest.columns}
    new_kinds = {entry.name: entry.kind for entry in new.manifest.columns}
    if added_names:
        yield f"Added the {pluralize(len(added_names), 'column')} {format_choices(added_names)}."
    for change in changes:
        match change.path:
            case ["name"]:
                yield f"Renamed {old.name} to {new.name}."
            case ["description"]:
                yield "Changed the description."
            case ["roles", role]:
                old_name, new_name = [repr(name) if name else "none" for name in (change.before, change.after)]
                yield f"Changed the {role} from {old_name} to {new_name}."
            case ["unit", _]:
                yield f"Changed the unit from {describe_unit(old)} to {describe_unit(new)}."
            case ["scale"]:
                yield f"Changed the value scale from {SCALE_TITLES[old.scale]} to {SCALE_TITLES[new.scale]}."
            case ["missing_labels", value]:
                yield f"Declared that {value!r} {'means no label' if change.after else 'is a label'}."
            case ["discarded", _]:
                yield "Discarded a fit."
            case ["columns", name] if change.after is UNSET:
                yield f"Deleted the column {name!r}."
            case ["columns", name, "kind"]:
                yield f"Changed the column {name!r} to {KIND_TITLES[change.after]}."
            case ["columns", name, "fingerprint"] if new_kinds[name] == old_kinds[name]:
                yield f"Replaced the column {name!r}."
