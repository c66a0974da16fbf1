"""Descriptions of a dataset's attachments for lists, and the checks and the removal of their directories."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nichelens.data.core.attachments import Attachment
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.attachment_edits import list_section_names, propose_removing_attachments
from nichelens.data.editing.history import list_former_attachments, record_changes
from nichelens.data.imaging.parts import DAMAGED_MESSAGE, find_attachment_problem
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import is_digest
from nichelens.data.store.atomic_io import remove_abandoned_staging, remove_directory
from nichelens.data.store.filesystem import get_directory_size, list_directory, path_exists

# Of an attachment above the first size, only the files up to the second size are hashed by default.
MAX_HASHED_BYTES, MAX_HASHED_FILE_BYTES = 10**8, 2**20


@dataclass(frozen=True)
class AttachmentReport:
    """One row of a list of attachments. `size_px` and `channel_names` are empty unless it is an intact image."""

    attachment: Attachment
    section_names: list[str]
    n_bytes: int
    problem: str | None
    size_px: tuple[int, ...] = ()
    channel_names: tuple[str, ...] = ()

    @property
    def storage(self) -> str:
        return "linked" if self.attachment.is_linked else "copied"

    @property
    def size_text(self) -> str:
        return " x ".join(f"{length:,}" for length in self.size_px)


def report_attachment(dataset: Dataset, attachment: Attachment) -> AttachmentReport:
    directory = dataset.paths.attachments / attachment.id
    problem = find_attachment_problem(directory, attachment)
    report = AttachmentReport(
        attachment, list_section_names(dataset, attachment), get_directory_size(directory), problem
    )
    if attachment.kind != "image" or problem:
        return report
    from nichelens.data.imaging.images.store import open_image  # loads the image libraries

    try:
        image = open_image(directory)
    except NichelensError as error:
        return replace(report, problem=str(error))
    channel_names = ("RGB",) if image.is_rgb else tuple(channel.name for channel in image.channels)
    return replace(report, size_px=(image.width, image.height), channel_names=channel_names)


def report_attachments(dataset: Dataset) -> list[AttachmentReport]:
    return [report_attachment(dataset, attachment) for attachment in dataset.manifest.attachments]


def find_corrupt_attachments(
    dataset: Dataset, verify_checksums: bool, verify_large: bool
) -> Iterator[tuple[Path, str, str]]:
    """Yield the directory, a message, and the problem of the linked files if it is theirs, of each unusable one."""
    for attachment in dataset.manifest.attachments:
        directory, subject = dataset.paths.attachments / attachment.id, f"{attachment.title} of {dataset.name!r}"
        is_hashed = verify_checksums and (verify_large or get_directory_size(directory) <= MAX_HASHED_BYTES)
        max_checksum_bytes = None if is_hashed else MAX_HASHED_FILE_BYTES * verify_checksums
        problem = find_attachment_problem(directory, attachment, max_checksum_bytes)
        if not path_exists(dataset.directory):  # another process has moved the dataset
            return
        if problem == DAMAGED_MESSAGE:
            yield directory, f"The files of {subject} are missing or corrupt ({directory}). Attach it again.", ""
        elif problem:
            yield directory, f"A linked file of {subject} is missing or has changed.", problem


def list_removed_directories(dataset: Dataset) -> list[Path]:
    """Return the directories of the attachments that are no longer in the manifest."""
    current_ids = {entry.id for entry in dataset.manifest.attachments}
    directories = list_directory(dataset.paths.attachments)
    return [directory for directory in directories if is_digest(directory.name) and directory.name not in current_ids]


def find_unused_directories(dataset: Dataset) -> list[Path]:
    """Return the attachment directories that neither the manifest nor an undo refers to."""
    former_ids = {entry.id for entry in list_former_attachments(dataset.manifest)}
    return [directory for directory in list_removed_directories(dataset) if directory.name not in former_ids]


def remove_unused_attachments(library: Library) -> list[int]:
    """Remove the unused attachment directories of every dataset, and return their sizes in bytes."""
    sizes = []
    for dataset in library.list_live_and_deleted():
        remove_abandoned_staging(dataset.paths.attachments)
        if find_unused_directories(dataset):
            # A new directory and its record arrive under this lock. The dataset may have moved to or from the trash.
            with library.get_lock(dataset.id), suppress(NichelensError):
                sizes += _remove_directories(find_unused_directories(library.reload_dataset(dataset)))
    return sizes


def purge_removed_attachments(dataset: Dataset, attachment_ids: Collection[str] | None = None) -> int:
    """Delete some or all removed attachments, with the history records that could restore them. Return their bytes."""
    library = Library.from_dataset(dataset)
    with library.get_lock(dataset.id):
        latest = library.reload_dataset(dataset)
        directories = [
            path for path in list_removed_directories(latest) if attachment_ids is None or path.name in attachment_ids
        ]
        paths = {("attachments", directory.name) for directory in directories}
        history = [
            record
            for record in latest.manifest.history
            if not any(change.path[:2] in paths for change in record.changes)
        ]
        library.store_dataset(latest.with_manifest(history=tuple(history)))
        return sum(_remove_directories(directories))


def detach_corrupt_attachment(dataset: Dataset, attachment_id: str) -> None:
    """Remove an attachment from the manifest of a dataset that may be in the trash."""
    library = Library.from_dataset(dataset)
    with library.get_lock(dataset.id):
        latest = library.reload_dataset(dataset)
        proposal = propose_removing_attachments(latest, [attachment_id])
        library.store_dataset(record_changes(latest, proposal.dataset, proposal.summary))


def _remove_directories(directories: list[Path]) -> list[int]:
    sizes = list(map(get_directory_size, directories))
    for directory in directories:
        remove_directory(directory)
    return sizes
