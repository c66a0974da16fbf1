"""Proposals that revert an edit or clear the edit history."""

from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.attachment_replacement import validate_restored_attachments
from nichelens.data.editing.history import find_revertible_entry, revert_entry
from nichelens.data.editing.transactions import Proposal
from nichelens.data.runtime.errors import NichelensError

UNDO_PREFIX = "Undid: "  # starts the summary of an undo, and is stored in the history


def propose_undo(dataset: Dataset, edit_id: str | None = None) -> Proposal:
    """Propose to revert the edit `edit_id`; by default the latest one that is in effect."""
    entry = find_revertible_entry(dataset, edit_id)
    reverted_dataset = revert_entry(dataset, entry.id)
    for role, name in reverted_dataset.roles.to_dict().items():
        if name and (name not in reverted_dataset.columns or reverted_dataset.get_column(name).kind != "category"):
            raise NichelensError(
                f"This edit cannot be undone, because the {role} needs the column {name!r}. Undo the later edits first."
            )
    validate_restored_attachments(dataset, reverted_dataset)
    is_redo = entry.summary.startswith(UNDO_PREFIX)
    summary = entry.summary.removeprefix(UNDO_PREFIX) if is_redo else UNDO_PREFIX + entry.summary
    return Proposal(reverted_dataset, summary, reverted_edit_id=entry.id)


def propose_clearing_history(dataset: Dataset) -> Proposal:
    """Propose to remove every history entry, which frees the results that only an undo needs."""
    return Proposal(dataset.with_manifest(history=()))
