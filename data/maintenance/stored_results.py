"""List the stored results of a library with the reasons that protect them, and remove unprotected ones."""

import json
import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from nichelens.data.core.manifest import Manifest, read_manifest
from nichelens.data.core.provides import Provides
from nichelens.data.core.results import Result
from nichelens.data.library import NAMES_LOCK, Library
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import is_digest
from nichelens.data.store.atomic_io import (
    find_corrupt_file,
    read_json,
    remove_directory,
)
from nichelens.data.store.filesystem import (
    get_directory_size,
    list_directory,
    path_exists,
)
from nichelens.data.store.paths import DatasetPaths
from nichelens.data.stories import STORIES_LOCK, StoryStore

ProtectionReason = Literal["current", "pinned", "dependency", "undoable"]

DAY_S = 24 * 3600
MAX_CHECKED_RECORD_BYTES = 2**13  # listing results verifies the checksums of files up to this size
DIGEST_PATTERN = re.compile(r"(?<![0-9a-f])[0-9a-f]{20}(?![0-9a-f])")


@dataclass(frozen=True, kw_only=True)
class StoredResult:
    """The properties of a result that decide whether it may be removed.

    Attributes
    ----------
    finished_at
        The POSIX time at which the result was stored.
    protection_reason
        Why the result must not be removed, or None if it may be.
    user
        The account that requested the result. It is empty on a server without accounts.
    input_keys
        The result keys and fingerprints of its inputs, including those in its parameters.
    """

    key: str
    task_name: str
    provides: Provides
    dataset_id: str
    parameters: dict[str, object]
    finished_at: float
    n_bytes: int
    protection_reason: ProtectionReason | None
    user: str
    input_keys: frozenset[str]

    def is_removable(self, min_age_days: float) -> bool:
        return self.protection_reason is None and self.finished_at <= time.time() - min_age_days * DAY_S


def list_stored_results(library: Library, keys_in_use: Collection[str] = ()) -> list[StoredResult]:
    """Return the library's intact results, newest first.

    The results in `keys_in_use`, which active jobs read, are protected. So are the inputs of every protected result.
    """
    results = {}
    for directory in list_entries(library.paths.results):
        with suppress(NichelensError):
            if not find_corrupt_file(directory, max_checksum_bytes=MAX_CHECKED_RECORD_BYTES):
                results[directory.name] = Result(directory)
    reasons: dict[str, ProtectionReason] = dict.fromkeys(keys_in_use, "dependency")
    reasons |= find_protected_keys(library)
    unvisited_keys = [key for key in reasons if key in results]
    while unvisited_keys:
        for key in (results[unvisited_keys.pop()].input_keys & results.keys()) - reasons.keys():
            reasons[key] = "dependency"
            unvisited_keys.append(key)
    stored_results = [_describe_result(result, reasons.get(key)) for key, result in results.items()]
    return sorted(stored_results, key=lambda result: result.finished_at, reverse=True)


def find_protected_keys(library: Library) -> dict[str, ProtectionReason]:
    """Return the result keys and selection fingerprints that stories and datasets refer to, each with the reason."""
    stories = [read_json(path) for path in StoryStore(library).list_files()]
    reasons: dict[str, ProtectionReason] = dict.fromkeys(find_digests(stories), "pinned")
    for paths in list_dataset_paths(library):
        manifest = read_manifest(paths.manifest)
        for suspended_result in manifest.suspended_results:
            reasons.setdefault(suspended_result.key, "undoable")
        for key in _get_current_keys(library, manifest):
            reasons[key] = "current"
    return reasons


def remove_results(library: Library, keys: Collection[str], keys_in_use: Collection[str] = ()) -> list[StoredResult]:
    """Remove the unprotected results among `keys`, and return them. Active jobs read `keys_in_use`."""
    removed_results = []
    # These locks prevent a concurrent pin, deletion or restoration, and the dataset's lock a new current result.
    with library.get_lock(STORIES_LOCK), library.get_lock(NAMES_LOCK):
        for result in list_stored_results(library, keys_in_use) if keys else ():
            if result.key in keys and result.protection_reason is None:
                with library.get_lock(result.dataset_id):
                    if not _is_current(library, result):
                        remove_directory(library.paths.results / result.key)
                        removed_results.append(result)
    return removed_results


def find_digests(value: object) -> set[str]:
    """Return every key, id and fingerprint in the JSON `value`, including those inside URLs."""
    return set(DIGEST_PATTERN.findall(unquote(json.dumps(value))))


def _describe_result(result: Result, protection_reason: ProtectionReason | None) -> StoredResult:
    return StoredResult(
        key=result.key,
        task_name=result.task,
        provides=result.provides,
        dataset_id=result.metadata.dataset_id,
        parameters=result.parameters,
        finished_at=datetime.fromisoformat(result.metadata.finished_at).timestamp(),
        n_bytes=get_directory_size(result.directory),
        protection_reason=protection_reason,
        user=result.metadata.user,
        input_keys=frozenset(result.input_keys | find_digests(result.parameters)),
    )


def _get_current_keys(library: Library, manifest: Manifest) -> set[str]:
    """Return the keys of the dataset's current results, except downloads, on which nothing depends."""
    return {key for key in manifest.current_results.values() if not library.get_provides(key).is_download}


def _is_current(library: Library, result: StoredResult) -> bool:
    paths = library.paths.get_dataset_paths(result.dataset_id)
    return path_exists(paths.root) and result.key in _get_current_keys(library, read_manifest(paths.manifest))


def list_entries(*parents: Path) -> list[Path]:
    """Return the entries of the `parents` directories that are named by a key or id, without temporary ones."""
    return [path for parent in parents for path in list_directory(parent) if is_digest(path.name)]


def list_dataset_paths(library: Library) -> list[DatasetPaths]:
    """Return the paths of all datasets, including those in the trash, which keep their results until purged."""
    return [DatasetPaths(directory) for directory in list_entries(library.paths.datasets, library.paths.trash)]
