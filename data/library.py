"""The library: the directory that holds all datasets, results and jobs."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain, count
from pathlib import Path

from filelock import FileLock
from platformdirs import user_data_path

from nichelens.data.core.arrays import write_arrays
from nichelens.data.core.cell_filters import write_cell_filter
from nichelens.data.core.columns import ColumnEntry, encode_column, write_encoded_column
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.core.invalidation import filter_valid_results
from nichelens.data.core.manifest import Manifest, read_manifest, validate_roles, write_manifest
from nichelens.data.core.outputs import Output, write_result
from nichelens.data.core.provides import Provides
from nichelens.data.core.results import Provenance, Result
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.hashing import generate_id, is_digest
from nichelens.data.store.atomic_io import (
    find_corrupt_file,
    get_directory_signature,
    read_json,
    remove_directory,
    stage_directory,
    write_json,
)
from nichelens.data.store.filesystem import list_directory, make_directory, path_exists
from nichelens.data.store.paths import DatasetPaths, LibraryPaths
from nichelens.data.store.permissions import find_read_only_library, get_file_mode, require_writable, restrict_library

# A library's format rises with its first cell filter, whose results earlier versions would misread, and with its first
# attachment, which they would drop from the manifest at the next edit.
INITIAL_FORMAT_VERSION, FILTER_FORMAT_VERSION, FORMAT_VERSION = 1, 2, 3
MAX_NAME_LENGTH = 100  # characters, for datasets and resources
NAMES_LOCK = "names"  # serializes everything that adds, renames, edits, deletes or restores a dataset

log = logging.getLogger(__name__)


class Library:
    """Opens a library, and creates it if it does not exist. One that this user cannot write is opened read-only.

    Any number of threads and processes can use one library at the same time.

    Parameters
    ----------
    directory
        The library's directory. The default is the environment variable NICHELENS_LIBRARY, and without that the
        user's data directory.
    """

    def __init__(self, directory: str | Path | None = None) -> None:
        directory = directory or os.environ.get("NICHELENS_LIBRARY") or user_data_path("nichelens") / "library"
        self.directory = Path(directory).expanduser().resolve()
        self.paths = LibraryPaths(self.directory)
        marker = self.paths.marker
        if path_exists(marker) and (version := read_json(marker)["format"]) > FORMAT_VERSION:
            raise NichelensError(
                f"The library at {self.directory} has format {version}, and this Nichelens reads up to "
                f"{FORMAT_VERSION}. Upgrade Nichelens to open it."
            )
        self.is_read_only = find_read_only_library(self.directory) == self.directory
        if self.is_read_only:
            return
        try:
            for subdirectory in self.paths.datasets, self.paths.results, self.paths.jobs, self.paths.locks:
                make_directory(subdirectory)
            if not path_exists(marker):
                write_json(marker, {"format": INITIAL_FORMAT_VERSION})
            restrict_library(self.directory)
        except OSError as error:
            raise NichelensError(f"Cannot open or create a library at {self.directory}: {error.strerror}.") from error

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Library:
        """Return the library that holds `dataset`."""
        return dataset.library if isinstance(dataset.library, Library) else cls(dataset.library.directory)

    def get_lock(self, name: str) -> FileLock:
        """Return a lock that all processes share. A dataset's id names the lock on its manifest."""
        require_writable(self.paths.locks)
        return FileLock(self.paths.get_lock_file(name), mode=get_file_mode(self.directory))

    @property
    def scratch_directory(self) -> Path | None:
        """The directory for the temporary files of an import, or None in a read-only library."""
        return None if self.is_read_only else self.paths.datasets

    # Reading datasets

    def dataset(self, name_or_id: str) -> Dataset:
        """Return the latest snapshot of a dataset, by its id or its case-insensitive name."""
        if is_digest(name_or_id) and path_exists(self.paths.datasets / name_or_id):
            return self._open_dataset(name_or_id)
        datasets = self.list_datasets()
        for dataset in datasets:
            if dataset.name.casefold() == name_or_id.strip().casefold():
                return dataset
        names = format_choices(dataset.name for dataset in datasets)
        raise NichelensError(f"The library has no dataset {name_or_id!r}. It has {names}.")

    def list_datasets(self) -> list[Dataset]:
        """Return the datasets that are not in the trash, oldest first. An unreadable one is logged and skipped."""
        datasets = []
        for dataset_id in filter(is_digest, (path.name for path in list_directory(self.paths.datasets))):
            try:
                datasets.append(self._open_dataset(dataset_id))
            except (NichelensError, OSError) as error:
                log.warning("%s", error)
        return sorted(datasets, key=lambda dataset: dataset.manifest.added_at)

    def list_live_and_deleted(self) -> list[Dataset]:
        """Return all datasets, including those in the trash. A corrupt one is skipped, but an I/O error is raised."""
        datasets = []
        for directory in self.paths.datasets, self.paths.trash:
            for dataset_id in filter(is_digest, (path.name for path in list_directory(directory))):
                with suppress(NichelensError):
                    datasets.append(self._open_dataset(dataset_id, is_deleted=directory == self.paths.trash))
        return datasets

    def reload_dataset(self, dataset: Dataset) -> Dataset:
        """Return the latest snapshot of `dataset`, which may be in the trash."""
        return self._open_dataset(dataset.id, is_deleted=dataset.is_deleted)

    def _open_dataset(self, dataset_id: str, *, is_deleted: bool = False) -> Dataset:
        paths = self.paths.get_dataset_paths(dataset_id, is_deleted=is_deleted)
        return Dataset(self, read_manifest(paths.manifest), is_deleted)

    # Writing datasets

    def validate_name(self, name: str, dataset_id: str | None = None) -> str:
        """Return `name` stripped of whitespace. Raise if it is invalid or used by a dataset other than `dataset_id`."""
        name = name.strip()
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise NichelensError(f"A dataset needs a name of 1 to {MAX_NAME_LENGTH} printable characters.")
        if any(other.name.casefold() == name.casefold() and other.id != dataset_id for other in self.list_datasets()):
            raise NichelensError(f"The library already has a dataset named {name!r}. Choose another name.")
        return name

    def find_unused_name(self, name: str) -> str:
        """Return `name`, followed by a number if a dataset has that name already."""
        used_names = {dataset.name.casefold() for dataset in self.list_datasets()}
        stem = name[: MAX_NAME_LENGTH - len(" (999)")]
        candidates = chain([name[:MAX_NAME_LENGTH]], (f"{stem} ({number})" for number in count(2)))
        return next(candidate for candidate in candidates if candidate.casefold() not in used_names)

    def add_dataset(self, imported: ImportedDataset, name: str, description: str = "") -> Dataset:
        """Store the output of a reader as a new dataset, atomically, and return it. `name` must be unused."""
        name = self.validate_name(name)
        validate_roles(imported.roles, list(imported.columns))
        dataset_id = generate_id()
        names_lock = self.get_lock(NAMES_LOCK)
        try:
            with stage_directory(self.paths.datasets / dataset_id) as staging_directory:
                paths = DatasetPaths(staging_directory)
                write_arrays(staging_directory, imported)
                columns = _write_columns(paths, imported)
                write_manifest(paths.manifest, _build_manifest(imported, dataset_id, name, description, columns))
                # Another import may have taken the name meanwhile. The lock is held until the directory is renamed.
                names_lock.acquire()
                self.validate_name(name)
        finally:
            names_lock.release()
        return self._open_dataset(dataset_id)

    def update_dataset(self, dataset: Dataset, change: Callable[[Dataset], Dataset]) -> Dataset:
        """Apply `change` to the latest snapshot under its lock, then store and return the new snapshot.

        Results that the change invalidates stop being current. There is no history entry and no undo, so a user's edit
        must go through `commit_edit` instead.
        """
        with self.get_lock(dataset.id):
            old_dataset = self._open_dataset(dataset.id)
            new_dataset = change(old_dataset)
            if new_dataset.manifest != old_dataset.manifest:
                new_dataset = new_dataset.with_manifest(current_results=filter_valid_results(old_dataset, new_dataset))
                self.store_dataset(new_dataset)
        return Dataset(self, new_dataset.manifest)

    def store_dataset(self, dataset: Dataset) -> None:
        """Write a snapshot, whose lock the caller must hold. The manifest comes last, which makes the write atomic."""
        assert dataset.filtered_source is None, "storing Dataset.unfiltered would remove the filter"
        for fingerprint, table in dataset.unsaved_columns.items():
            write_encoded_column(dataset.paths.get_column_file(fingerprint), table)
        if dataset.cell_filter and dataset.filter_fingerprint:
            self._raise_format(FILTER_FORMAT_VERSION)
            write_cell_filter(dataset.paths, dataset.cell_filter)
        if dataset.manifest.attachments:
            self._raise_format(FORMAT_VERSION)
        write_manifest(dataset.paths.manifest, dataset.manifest)

    def _raise_format(self, version: int) -> None:
        with self.get_lock("format"):
            if read_json(self.paths.marker)["format"] < version:
                write_json(self.paths.marker, {"format": version})

    # Results

    def get_result(self, key: str) -> Result | None:
        """Return the stored result `key`, or None if it is missing or corrupt, so that it is computed again."""
        directory = self.paths.results / key
        with suppress(NichelensError):
            if is_digest(key) and (signature := get_directory_signature(directory)):
                return _open_result(directory, signature)
        return None

    def get_provides(self, key: str) -> Provides:
        """Return what the result `key` adds to its dataset, without verifying its files. A missing one adds nothing."""
        with suppress(NichelensError):
            if is_digest(key):
                return _read_provides(self.paths.results / key)
        return Provides()

    def store_result(self, key: str, output: Output, provenance: Provenance) -> Result:
        """Store the `output` of a task under `key`, in place of a corrupt result if there is one."""
        directory = self.paths.results / key
        remove_directory(directory)
        write_result(directory, output, provenance)
        return self.get_result(key) or Result(directory)

    def make_current(self, dataset: Dataset, result: Result) -> Dataset:
        """Make `result` the dataset's current result of its task, and return the new snapshot."""

        def set_current(latest: Dataset) -> Dataset:
            discarded_keys = tuple(key for key in latest.manifest.discarded_keys if key != result.key)
            return latest.with_results({result.task: result.key}).with_manifest(discarded_keys=discarded_keys)

        return self.update_dataset(dataset, set_current)


@lru_cache(maxsize=128)
def _open_result(directory: Path, signature: object) -> Result | None:
    """Open and verify a result. `signature` is only part of the cache key, so that changed files are verified again."""
    if corrupt_file := find_corrupt_file(directory):
        log.warning(
            "%s is damaged, so its result is not used. Run it again, or restore it from a backup.", corrupt_file
        )
        return None
    return Result(directory)


@lru_cache(maxsize=4096)
def _read_provides(directory: Path) -> Provides:
    return Result(directory).provides


def _write_columns(paths: DatasetPaths, imported: ImportedDataset) -> tuple[ColumnEntry, ...]:
    """Write the metadata columns, as categories if they have a role, and return their manifest entries."""
    make_directory(paths.columns)
    role_columns = set(imported.roles.to_dict().values())
    entries = []
    for name, values in imported.columns.items():
        entry, table = encode_column(str(name), values.astype("category") if name in role_columns else values)
        write_encoded_column(paths.get_column_file(entry.fingerprint), table)
        entries.append(entry)
    return tuple(entries)


def _build_manifest(
    imported: ImportedDataset, dataset_id: str, name: str, description: str, columns: tuple[ColumnEntry, ...]
) -> Manifest:
    return Manifest(
        id=dataset_id,
        name=name,
        description=description,
        added_at=datetime.now(UTC).isoformat(),
        source_format=imported.source,
        source_paths=tuple(imported.source_paths),
        notes=tuple(imported.notes),
        is_simulated=imported.is_simulated,
        n_cells=imported.values.shape[0],
        n_genes=imported.values.shape[1],
        observation_type=imported.observation_type,
        is_counts=imported.is_counts,
        scale=imported.scale,
        embedding_names=tuple(imported.embeddings),
        is_spatial=imported.positions is not None,
        unit=imported.unit,
        um_per_file_unit=imported.um_per_file_unit,
        y_down=imported.y_down,
        is_registered=imported.is_registered,
        orientations=imported.orientation,
        columns=columns,
        roles=imported.roles,
        missing_labels=imported.missing_labels,
        colours=imported.colours,
    )
