"""Find the corrupt entries of a library, and move them to its quarantine."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nichelens.data.core.cell_masks import read_cell_mask
from nichelens.data.core.columns import read_column
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.filtered_arrays import list_cached_subsets
from nichelens.data.core.gene_lookup import read_gene_lookup
from nichelens.data.core.manifest import read_manifest
from nichelens.data.library import Library
from nichelens.data.maintenance.attachment_reports import (
    detach_corrupt_attachment,
    find_corrupt_attachments,
)
from nichelens.data.maintenance.stored_results import list_dataset_paths, list_entries
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.atomic_io import (
    find_corrupt_file,
    read_json,
)
from nichelens.data.store.filesystem import (
    make_directory,
    path_exists,
)
from nichelens.data.stories import StoryStore


@dataclass(frozen=True)
class CorruptEntry:
    """A dataset, attachment, result or story that cannot be used, with a message for the user.

    Attributes
    ----------
    dataset
        The dataset of an attachment, else None.
    link_problem
        What is wrong with the linked files of an image, if its directory is intact. It may name paths on the server.
    """

    path: Path
    message: str
    dataset: Dataset | None = None
    link_problem: str = ""


def find_corrupt_entries(
    library: Library, *, verify_checksums: bool = False, verify_attachments: bool = False
) -> Iterator[CorruptEntry]:
    """Yield the library's corrupt datasets, attachments, results and stories.

    `verify_checksums` reads every byte, except of large attachments, which need `verify_attachments` too. Without it,
    only file sizes and the JSON records are checked.
    """
    yield from _find_corrupt_datasets(library, verify_checksums)
    for dataset in library.list_live_and_deleted():
        for directory, message, link_problem in find_corrupt_attachments(dataset, verify_checksums, verify_attachments):
            yield CorruptEntry(directory, message, dataset, link_problem)
    yield from _find_corrupt_results(library, verify_checksums)
    for path in StoryStore(library).list_files():
        try:
            read_json(path)
        except NichelensError:
            yield CorruptEntry(path, f"A story is corrupt ({path}). Restore it from a backup.")


def quarantine_entry(library: Library, entry: CorruptEntry) -> Path | None:
    """Move `entry` to the quarantine directory and return its new path. Parts of it may still be recoverable.

    An attachment is also removed from its dataset. The result is None if it has no corrupt files to move.
    """
    name = entry.path.name
    if entry.dataset:
        if not path_exists(entry.dataset.directory):  # the dataset itself is in quarantine
            return None
        detach_corrupt_attachment(entry.dataset, name)
        if entry.link_problem or not path_exists(entry.path):
            return None
        name += f"-{entry.dataset.id}"  # purging the dataset finds it by this suffix
    make_directory(library.paths.quarantine)
    return entry.path.rename(library.paths.quarantine / f"{time.time_ns()}-{name}")


def _find_corrupt_datasets(library: Library, verify_checksums: bool) -> Iterator[CorruptEntry]:
    for paths in list_dataset_paths(library):
        name = paths.root.name
        try:
            manifest = read_manifest(paths.manifest)
            name = manifest.name
            for column in manifest.columns if verify_checksums else ():
                read_column(paths.get_column_file(column.fingerprint))
            if manifest.gene_table and verify_checksums:
                read_gene_lookup.__wrapped__(paths.get_column_file(manifest.gene_table))  # bypasses the cache
            if cell_filter := manifest.cell_filter:
                fingerprints = [
                    cell_filter.fingerprint,
                    *(rule.mask_fingerprint for rule in cell_filter.rules.values()),
                ]
                for fingerprint in filter(None, fingerprints):
                    read_cell_mask(paths.filters, fingerprint, manifest.n_cells)
            corrupt_path = find_corrupt_file(
                paths.root, max_checksum_bytes=None if verify_checksums else 0, mutable_files=[paths.manifest.name]
            )
        except NichelensError:
            corrupt_path = paths.root
        if corrupt_path and path_exists(paths.root):  # another process may have moved the dataset
            message = f"The dataset {name!r} is corrupt ({corrupt_path}). Restore it from a backup, or import it again."
            yield CorruptEntry(paths.root, message)
            continue
        for directory in list_cached_subsets(paths.subsets):
            if corrupt_path := find_corrupt_file(directory, max_checksum_bytes=None if verify_checksums else 0):
                message = (
                    f"A cache of the filtered cells of {name!r} is corrupt ({corrupt_path}). Repair it to rebuild it."
                )
                yield CorruptEntry(directory, message)


def _find_corrupt_results(library: Library, verify_checksums: bool) -> Iterator[CorruptEntry]:
    current_keys = {key for dataset in library.list_datasets() for key in dataset.manifest.current_results.values()}
    for directory in list_entries(library.paths.results):
        fails_to_open = directory.name in current_keys and library.get_result(directory.name) is None
        max_checksum_bytes = None if verify_checksums or fails_to_open else 0
        if corrupt_path := find_corrupt_file(directory, max_checksum_bytes=max_checksum_bytes):
            message = f"A result is corrupt ({corrupt_path}). Restore it from a backup, or run it again."
            yield CorruptEntry(directory, message)
