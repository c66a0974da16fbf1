"""Remove the orphaned files of a library: unfinished writes, and unused checkpoints, caches and locks."""

import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from filelock import Timeout
from msgspec import Struct, field

from nichelens.data.core.filtered_arrays import list_cached_subsets
from nichelens.data.core.manifest import read_manifest
from nichelens.data.core.results import RECORD_FILE
from nichelens.data.library import Library
from nichelens.data.maintenance.attachment_reports import (
    remove_unused_attachments,
)
from nichelens.data.maintenance.stored_results import DAY_S, list_dataset_paths, list_entries
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import is_digest
from nichelens.data.store.atomic_io import (
    remove_abandoned_staging,
    remove_directory,
)
from nichelens.data.store.filesystem import (
    is_directory,
    is_locked,
    list_directory,
    make_directory,
    walk_files,
)
from nichelens.data.store.json_records import read_record, write_record
from nichelens.data.store.paths import DatasetPaths
from nichelens.data.store.temporary_paths import UNFINISHED_PREFIX

TEMPORARY_PREFIXES = (UNFINISHED_PREFIX, "launch-")  # atomic writes, and the Train page's launch requests
OWNER_FILE = "owner.json"


class _OwnerRecord(Struct, frozen=True, kw_only=True):
    """The content of a checkpoint directory's owner file. A result's record has the same key."""

    dataset_id: str = field(name="dataset")


def remove_orphaned_files(library: Library, *, max_checkpoint_age_days: float = 30) -> None:
    """Remove the unfinished writes of killed processes, and unused checkpoints, attachments, caches and locks."""
    paths = library.paths
    remove_abandoned_staging(paths.root)
    for directory in filter(is_directory, paths.list_entries()):
        remove_abandoned_staging(directory)
        if directory not in (paths.uploads, paths.quarantine):  # their files may have any name
            for path in walk_files(directory):
                if path.name.startswith(TEMPORARY_PREFIXES) and _is_older_than(path, days=1):
                    path.unlink(missing_ok=True)
    for directory in list_entries(paths.checkpoints):
        # A running fit holds the lock of its result's key.
        with suppress(Timeout), library.get_lock(directory.name).acquire(timeout=0):
            if _is_older_than(directory, max_checkpoint_age_days):
                remove_directory(directory)
    for dataset_paths in list_dataset_paths(library):
        _remove_unused_subsets(dataset_paths)
    remove_unused_attachments(library)
    _remove_unused_locks(library)


def _remove_unused_subsets(paths: DatasetPaths) -> None:
    """Remove the cached matrices of a dataset's earlier filters after a day. A link that needs them rebuilds them."""
    remove_abandoned_staging(paths.subsets)
    with suppress(NichelensError):  # `find_corrupt_entries` reports a corrupt manifest
        for directory in list_cached_subsets(paths.subsets):
            cell_filter = read_manifest(paths.manifest).cell_filter
            if directory.name != (cell_filter and cell_filter.fingerprint) and _is_older_than(directory, days=1):
                remove_directory(directory)


def link_checkpoints_to_dataset(library: Library, key: str, dataset_id: str) -> None:
    """Record the dataset that the checkpoints of the result `key` belong to, for `remove_dataset_remnants`."""
    directory = library.paths.checkpoints / key
    with suppress(OSError):  # as with the checkpoints themselves, a failed write must not stop the fit
        make_directory(directory)
        write_record(directory / OWNER_FILE, _OwnerRecord(dataset_id=dataset_id))


def remove_dataset_remnants(library: Library, dataset_id: str, job_keys: Collection[str]) -> None:
    """Remove a purged dataset's checkpoints, corrupt results and quarantined entries. `job_keys` are its jobs."""
    for directory in list_entries(library.paths.checkpoints):
        if directory.name in job_keys or _belongs_to_dataset(directory / OWNER_FILE, dataset_id):
            remove_directory(directory)
    for directory in list_entries(library.paths.results) + list_directory(library.paths.quarantine):
        key = directory.name.rpartition("-")[2]  # a quarantined entry has a time prefix
        if key == dataset_id or key in job_keys or _belongs_to_dataset(directory / RECORD_FILE, dataset_id):
            remove_directory(directory)
    remove_abandoned_staging(library.paths.results)


def _remove_unused_locks(library: Library) -> None:
    """Remove the empty lock files of datasets, results and jobs that no longer exist."""
    paths = library.paths
    entries = list_entries(paths.datasets, paths.trash, paths.results, paths.jobs, paths.checkpoints)
    stored_keys = {entry.name for entry in entries}
    for path in list_directory(paths.locks, "*.lock"):
        key = path.stem.removeprefix("job-")
        if is_digest(key) and key not in stored_keys and _is_older_than(path, days=1) and not is_locked(path):
            path.unlink(missing_ok=True)


def _is_older_than(path: Path, days: float) -> bool:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime <= time.time() - days * DAY_S
    return False


def _belongs_to_dataset(record_path: Path, dataset_id: str) -> bool:
    with suppress(NichelensError):
        return read_record(record_path, _OwnerRecord).dataset_id == dataset_id
    return False
