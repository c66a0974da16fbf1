"""Apply the library's retention rules: expiry, per-user quotas, and the permanent deletion of a dataset."""

import math
import os
import time
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.selections import StoredSelection, evict_selections, find_indexes_over_limit, list_selections
from nichelens.data.editing.trash import purge_from_trash
from nichelens.data.library import Library
from nichelens.data.maintenance.housekeeping import remove_dataset_remnants, remove_orphaned_files
from nichelens.data.maintenance.stored_results import (
    DAY_S,
    StoredResult,
    find_digests,
    find_protected_keys,
    list_dataset_paths,
    list_stored_results,
    remove_results,
)
from nichelens.data.maintenance.uploads import MAX_UPLOAD_AGE_DAYS, Upload, find_uploads, list_uploads
from nichelens.data.runtime.acting_user import ACTING_USER
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.atomic_io import remove_directory
from nichelens.data.stories import STORIES_LOCK
from nichelens.models.jobs.attach_options import AttachArguments
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.queue import list_jobs

MAX_EXPORT_AGE_DAYS = 1  # an export is a large file that is only needed until it is downloaded
MAX_EXPORTS_PER_USER = 3
MIN_SELECTION_AGE_DAYS = 1  # an open tab may display a newer selection, and a selection cannot be recomputed
MAX_RESULTS_PER_USER = 2000
QUOTA_VARIABLE = "NICHELENS_USER_CACHE_GB"
DEFAULT_QUOTA_GB = 10
EVICTION_GRACE_S = 300  # a page may still be waiting for a newer result, and would only queue it again
TABLE_OPTION_KEYS = ("sheet", "cells")  # the stored import options that hold a file path


@dataclass(frozen=True)
class StorageInventory:
    """A lazily read snapshot of what a library stores, and of what protects each item from removal.

    Its members raise NichelensError if a story or manifest is corrupt, so nothing that it might protect is removed.
    """

    library: Library

    @cached_property
    def active_jobs(self) -> list[Job]:
        return [job for job, status in list_jobs(self.library) if status.is_active]

    @cached_property
    def keys_in_use(self) -> set[str]:
        """The result keys and selection fingerprints that active jobs read."""
        return find_digests([job.request.arguments for job in self.active_jobs])

    @cached_property
    def results(self) -> list[StoredResult]:
        """All results, newest first."""
        return list_stored_results(self.library, self.keys_in_use)

    @cached_property
    def uploads_in_use(self) -> set[Upload]:
        return _find_job_uploads(self.library, self.active_jobs)

    @cached_property
    def protected_selections(self) -> set[str]:
        """A superset of the fingerprints of the selections that must not be removed."""
        input_keys = {key for result in self.results if result.protection_reason for key in result.input_keys}
        return input_keys | self.keys_in_use | find_protected_keys(self.library).keys()

    @cached_property
    def selections(self) -> list[StoredSelection]:
        directories = (paths.selections for paths in list_dataset_paths(self.library))
        return [selection for directory in directories for selection in list_selections(directory)]

    def find_old_results(self, min_age_days: float) -> list[StoredResult]:
        """Return the unprotected results that are at least `min_age_days` old, without exports."""
        return [
            result for result in self.results if not result.provides.is_download and result.is_removable(min_age_days)
        ]

    def find_old_exports(self, min_age_days: float = MAX_EXPORT_AGE_DAYS) -> list[StoredResult]:
        """Return the unprotected exports that have expired or are at least `min_age_days` old."""
        min_age_days = min(min_age_days, MAX_EXPORT_AGE_DAYS)
        return [result for result in self.results if result.provides.is_download and result.is_removable(min_age_days)]

    def find_old_selections(self, min_age_days: float) -> list[StoredSelection]:
        """Return the unprotected selections that nobody has opened for `min_age_days`, and for at least a day."""
        cutoff = time.time() - max(min_age_days, MIN_SELECTION_AGE_DAYS) * DAY_S
        return [
            selection
            for selection in self.selections
            if selection.last_used <= cutoff and selection.fingerprint not in self.protected_selections
        ]

    def find_old_uploads(self, min_age_days: float = MAX_UPLOAD_AGE_DAYS) -> list[Upload]:
        """Return the unused uploads that have expired or are at least `min_age_days` old."""
        cutoff = time.time() - min(min_age_days, MAX_UPLOAD_AGE_DAYS) * DAY_S
        return [
            upload
            for upload in list_uploads(self.library)
            if upload.modified_at <= cutoff and not upload.is_in_progress and upload not in self.uploads_in_use
        ]

    def remove_results(self, keys: Iterable[str]) -> list[StoredResult]:
        """Remove the results in `keys` that are unprotected at the time of the call, and return them."""
        return remove_results(self.library, set(keys), StorageInventory(self.library).keys_in_use)


def remove_old_selections(library: Library, min_age_days: float) -> list[StoredSelection]:
    """Remove the selections that `StorageInventory.find_old_selections` finds, and return them."""
    with library.get_lock(STORIES_LOCK):  # prevents a new pin from referring to one of them
        selections = StorageInventory(library).find_old_selections(min_age_days)
        for selection in selections:
            selection.path.unlink(missing_ok=True)
    return selections


def remove_expired_files(library: Library) -> None:
    """Remove expired uploads and exports, and the orphaned files of killed processes."""
    inventory = StorageInventory(library)
    remove_orphaned_files(library)
    for upload in inventory.find_old_uploads():
        upload.remove()
    inventory.remove_results(export.key for export in inventory.find_old_exports())


def evict_exports(library: Library) -> None:
    """Remove all expired exports, and the acting user's oldest ones until fewer than `MAX_EXPORTS_PER_USER` remain."""
    inventory = StorageInventory(library)
    with suppress(NichelensError):  # a corrupt story or dataset must not block exports; the Storage tab reports it
        user_exports = [export for export in inventory.find_old_exports(0) if export.user == ACTING_USER.get()]
        evicted_exports = user_exports[MAX_EXPORTS_PER_USER - 1 :] + inventory.find_old_exports()
        inventory.remove_results(export.key for export in evicted_exports)


def get_user_quota_bytes() -> float:
    """Return the disk quota for each account's cached analyses, which NICHELENS_USER_CACHE_GB sets."""
    quota_text = os.environ.get(QUOTA_VARIABLE) or str(DEFAULT_QUOTA_GB)
    try:
        quota_gb = float(quota_text)
    except ValueError:
        quota_gb = math.nan
    if not quota_gb > 0:
        raise NichelensError(f"{QUOTA_VARIABLE}={quota_text!r} is not a positive number of gigabytes.")
    return quota_gb * 1e9


def enforce_result_quotas(library: Library) -> None:
    """Evict each account's oldest unprotected analyses beyond its quota. Fits are exempt, as they are slow to redo."""
    inventory = StorageInventory(library)
    quota_bytes = get_user_quota_bytes()
    bytes_by_user, count_by_user = Counter[str](), Counter[str]()
    excess_results = []
    for result in inventory.find_old_results(0):
        if result.user and not result.provides.is_model:
            bytes_by_user[result.user] += result.n_bytes
            count_by_user[result.user] += 1
            if bytes_by_user[result.user] > quota_bytes or count_by_user[result.user] > MAX_RESULTS_PER_USER:
                excess_results.append(result)
    # An active job may still read the dependencies that it has computed.
    submit_times = [job.request.submitted_at for job in inventory.active_jobs if job.request.queue_name == "analysis"]
    cutoff = min([time.time(), *submit_times]) - EVICTION_GRACE_S
    inventory.remove_results(result.key for result in excess_results if result.finished_at <= cutoff)


def enforce_selection_quotas(library: Library) -> None:
    """Evict each account's least recently used unprotected selections beyond its quota."""
    directories = (paths.selections for paths in list_dataset_paths(library))
    index_paths = [path for directory in directories for path in find_indexes_over_limit(directory)]
    if index_paths:
        with library.get_lock(STORIES_LOCK):  # prevents a new pin from referring to an evicted selection
            protected_selections = StorageInventory(library).protected_selections
            for index_path in index_paths:
                evict_selections(index_path, protected_selections)


def release_uploads(
    dataset: Dataset, paths: Collection[str | Path], *, retain: bool = False, reader: AttachArguments | None = None
) -> None:
    """Remove the uploads that contain `paths`, after those were imported as `dataset`, or joined or attached to it.

    If `retain` is true or another job reads an upload, it stays until it expires or `dataset` is purged. `reader`
    identifies the calling job, if that attaches files.
    """
    library = Library.from_dataset(dataset)
    with suppress(OSError):  # the dataset is already stored, and the upload will expire
        for upload in find_uploads(library, paths):
            other_jobs = [
                job
                for job in StorageInventory(library).active_jobs
                if ((arguments := job.request.import_arguments) and arguments.dataset_name != dataset.name)
                or job.request.attach_arguments not in (None, reader)
            ]
            if retain or upload in _find_job_uploads(library, other_jobs):
                upload.link_to_dataset(dataset.id)
            else:
                upload.remove()


def purge_dataset(library: Library, name_or_id: str) -> None:
    """Permanently delete a dataset in the trash, with its results, exports, jobs, checkpoints and uploads."""
    dataset_id = purge_from_trash(library, name_or_id)
    jobs = [job for job, status in list_jobs(library) if dataset_id in (job.request.dataset_id, status.output_key)]
    linked_uploads = {upload for upload in list_uploads(library) if upload.is_linked_to_dataset(dataset_id)}
    for upload in (linked_uploads | _find_job_uploads(library, jobs)) - StorageInventory(library).uploads_in_use:
        upload.remove()
    for job in jobs:
        with job.get_lock(library):
            job.cancel()
            remove_directory(job.directory)
    remove_dataset_remnants(library, dataset_id, {job.key for job in jobs})


def _find_job_uploads(library: Library, jobs: Iterable[Job]) -> set[Upload]:
    """Return the uploads that `jobs` import or attach."""
    paths: list[str] = []
    for job in jobs:
        if arguments := job.request.import_arguments:
            paths += arguments.paths
            paths += filter(None, map(arguments.options.get, TABLE_OPTION_KEYS))
        elif attach_arguments := job.request.attach_arguments:
            paths += attach_arguments.paths
    return find_uploads(library, paths)
