"""The edit history of a dataset.

Each record holds the old and new value of everything that its edit changed, so any edit can be reverted without
reverting later ones.
"""

import json
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import UNSET

from nichelens.data.core.attachments import Attachment
from nichelens.data.core.cell_filters import FilterRule, create_cell_filter
from nichelens.data.core.columns import ColumnEntry
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.manifest import EditRecord, Manifest, Roles, ValueChange
from nichelens.data.runtime.acting_user import ACTING_USER
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import generate_id

MAX_HISTORY_LENGTH = 100  # bounds the size of the manifest, and the results that are retained for an undo

# The editable part of a manifest as nested JSON objects. Its keys are stored, in the paths of `ValueChange`.
type EditableState = dict[str, Any]


@dataclass(frozen=True)
class HistoryEntry:
    """An `EditRecord` as it is listed to the user."""

    id: str
    time: str  # ISO 8601
    user: str  # empty if nobody was signed in
    summary: str
    reverted_edit_id: str | None  # set if this edit is an undo
    is_reverted: bool  # whether a later edit that is still in effect undid this one


def get_editable_state(dataset: Dataset) -> EditableState:
    """Return the values of `dataset` that the history tracks."""
    manifest = dataset.manifest
    return {
        "name": dataset.name,
        "description": manifest.description,
        "roles": manifest.roles.to_dict(),
        "unit": {"name": manifest.unit, "position_scale": manifest.position_scale},
        "scale": dataset.scale,
        "gene_symbols": manifest.gene_table,
        "missing_labels": dict(manifest.missing_labels),
        # In the form that is read back from the history, which has lists in place of tuples.
        "columns": {entry.name: msgspec.json.decode(msgspec.json.encode(entry)) for entry in manifest.columns},
        # One key for each column and group, so that the choices for two groups can be undone independently.
        "colours": {
            json.dumps([column, group]): colour
            for column, colours in manifest.colours.items()
            for group, colour in colours.items()
        },
        "regions": dict(manifest.regions),
        "attachments": {entry.id: msgspec.json.decode(msgspec.json.encode(entry)) for entry in manifest.attachments},
        "discarded": dict.fromkeys(manifest.discarded_keys, True),
        "filter": msgspec.to_builtins(manifest.cell_filter.rules) if manifest.cell_filter else {},
    }


def _apply_state(dataset: Dataset, state: EditableState) -> Dataset:
    colours: dict[str, dict[str, str]] = {}
    for key, colour in state["colours"].items():
        column, group = json.loads(key)
        colours.setdefault(column, {})[group] = colour
    rules = msgspec.convert(state["filter"], dict[str, FilterRule])
    return dataset.with_manifest(
        cell_filter=create_cell_filter(dataset.paths, rules, dataset.manifest.n_cells),
        colours=colours,
        name=state["name"],
        description=state["description"],
        roles=msgspec.convert(state["roles"], Roles),
        unit=state["unit"]["name"],
        position_scale=state["unit"]["position_scale"],
        scale=state["scale"],
        gene_table=state["gene_symbols"],
        is_counts=state["scale"] == "counts",
        missing_labels=state["missing_labels"],
        columns=tuple(msgspec.convert(entry, ColumnEntry) for entry in state["columns"].values()),
        regions=state["regions"],
        attachments=tuple(msgspec.convert(entry, Attachment) for entry in state["attachments"].values()),
        discarded_keys=tuple(state["discarded"]),
    )


def list_former_attachments(manifest: Manifest) -> list[Attachment]:
    """Return the attachments that an undo can restore, most recently removed first."""
    return [
        msgspec.convert(value, Attachment)
        for record in reversed(manifest.history)
        for change in record.changes
        for value in (change.before, change.after)
        if change.path[:-1] == ("attachments",) and value is not UNSET
    ]


def find_changes(
    before: Mapping[str, Any], after: Mapping[str, Any], path: tuple[str, ...] = ()
) -> Iterator[ValueChange]:
    """Yield the innermost values that differ between two states."""
    for key in dict.fromkeys([*before, *after]):
        old_value, new_value = before.get(key, UNSET), after.get(key, UNSET)
        if isinstance(old_value, dict) and isinstance(new_value, dict):
            yield from find_changes(old_value, new_value, (*path, key))
        elif old_value != new_value:
            index = None if key in after else list(before).index(key)
            yield ValueChange(path=(*path, key), before=old_value, after=new_value, index=index)


def append_entry(dataset: Dataset, summary: str, changes: list[ValueChange], reverted_edit_id: str | None) -> Dataset:
    """Return an unsaved snapshot with a new history record. The oldest record is dropped if the history is full."""
    record = EditRecord(
        id=generate_id(),
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        user=ACTING_USER.get(),
        summary=summary,
        changes=tuple(changes),
        reverted_edit_id=reverted_edit_id,
    )
    return dataset.with_manifest(history=(*dataset.manifest.history, record)[-MAX_HISTORY_LENGTH:])


def record_changes(before: Dataset, after: Dataset, summary: str) -> Dataset:
    """Return `after` with a history record of its differences from `before`, for changes that affect no result."""
    changes = list(find_changes(get_editable_state(before), get_editable_state(after)))
    return append_entry(after, summary, changes, None) if changes else after


def list_history(dataset: Dataset) -> list[HistoryEntry]:
    """Return the history entries of `dataset`, newest first."""
    entries, reverted_ids = [], set()
    for record in reversed(dataset.manifest.history):
        is_reverted = record.id in reverted_ids
        if not is_reverted:
            reverted_ids.add(record.reverted_edit_id)
        entries.append(
            HistoryEntry(record.id, record.time, record.user, record.summary, record.reverted_edit_id, is_reverted)
        )
    return entries


def find_revertible_entry(dataset: Dataset, edit_id: str | None) -> HistoryEntry:
    """Return the entry `edit_id`, or for None the latest edit that is in effect and is not itself an undo."""
    for entry in list_history(dataset):
        if entry.id == edit_id and entry.is_reverted:
            raise NichelensError(f"The edit {edit_id!r} of {dataset.name} has been undone already.")
        if entry.id == edit_id or (edit_id is None and not entry.is_reverted and entry.reverted_edit_id is None):
            return entry
    if edit_id is None:
        raise NichelensError(f"{dataset.name} has no edit to undo.")
    raise NichelensError(f"The history of {dataset.name} has no edit {edit_id!r}.")


def revert_entry(dataset: Dataset, edit_id: str) -> Dataset:
    """Return an unsaved snapshot with the edit `edit_id` reverted. Raise if a later edit changed the same value."""
    record = next(record for record in dataset.manifest.history if record.id == edit_id)
    state = deepcopy(get_editable_state(dataset))
    for change in record.changes:
        *parent_keys, key = change.path
        parent: Any = state
        for parent_key in parent_keys:
            parent = parent and parent.get(parent_key)
        expected_values = [None if value is UNSET else value for value in (change.after, change.before)]
        if parent is None or parent.get(key) not in expected_values:
            subject = _describe_path(change.path)
            raise NichelensError(
                f"This edit cannot be undone, because a later edit changed the {subject} again. Undo that one first."
            )
        _restore_value(parent, key, change)
    return _apply_state(dataset, state)


def _describe_path(path: tuple[str, ...]) -> str:
    match path:
        case ["columns", name, *_]:
            return f"column {name!r}"
        case ["regions", name]:
            return f"region {name!r}"
        case ["attachments", *_]:
            return "attachment"
        case ["roles", role]:
            return role
        case ["colours", key]:
            return f"colour of {json.loads(key)[1]!r}"
    return path[0].replace("_", " ")


def _restore_value(parent: dict[str, Any], key: str, change: ValueChange) -> None:
    if change.before is UNSET:
        parent.pop(key, None)
    elif key in parent:
        parent[key] = deepcopy(change.before)
    else:
        key_value_pairs = list(parent.items())
        key_value_pairs.insert(
            len(key_value_pairs) if change.index is None else change.index, (key, deepcopy(change.before))
        )
        parent.clear()
        parent.update(key_value_pairs)
