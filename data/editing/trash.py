"""Deletion of datasets: moving them to the trash, restoring them, and removing them permanently."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.manifest import Manifest, read_manifest
from nichelens.data.core.results import Result
from nichelens.data.editing.references import find_dependent_fits, find_reference_ids
from nichelens.data.library import NAMES_LOCK, Library
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.hashing import is_digest
from nichelens.data.store.atomic_io import read_json, remove_directory, rename_directory, write_json
from nichelens.data.store.filesystem import list_directory, make_directory
from nichelens.data.store.paths import DatasetPaths


@dataclass(frozen=True)
class TrashEntry:
    """A dataset in the trash."""

    manifest: Manifest
    deleted_at: str  # ISO 8601


def move_to_trash(dataset: Dataset) -> None:
    """Move a dataset to the trash. Its results stay, so restoring it loses nothing."""
    library = Library.from_dataset(dataset)
    make_directory(library.paths.trash)
    with library.get_lock(NAMES_LOCK), library.get_lock(dataset.id):
        trash_directory = library.paths.trash / library.dataset(dataset.id).id
        live_datasets = [other for other in library.list_live_and_deleted() if not other.is_deleted]
        _validate_not_a_reference(dataset.manifest, live_datasets)
        write_json(dataset.paths.deletion_time, datetime.now(UTC).isoformat())
        rename_directory(dataset.directory, trash_directory)


def list_trash(library: Library) -> list[TrashEntry]:
    """Return the deleted datasets, most recently deleted first."""
    all_paths = (DatasetPaths(path) for path in list_directory(library.paths.trash) if is_digest(path.name))
    entries = [TrashEntry(read_manifest(paths.manifest), read_json(paths.deletion_time)) for paths in all_paths]
    return sorted(entries, key=lambda entry: entry.deleted_at, reverse=True)


def restore_from_trash(library: Library, name_or_id: str) -> list[Dataset]:
    """Restore a dataset from the trash, and return it, followed by the references that were restored with it."""
    with library.get_lock(NAMES_LOCK):
        deleted_datasets = {dataset.id: dataset for dataset in library.list_live_and_deleted() if dataset.is_deleted}
        dataset_ids = [_find_in_trash(library, name_or_id).id]
        for dataset_id in dataset_ids:
            dataset = deleted_datasets[dataset_id]
            for key in dataset.manifest.current_results.values():
                dataset_ids += (find_reference_ids(dataset, key) & deleted_datasets.keys()) - set(dataset_ids)
        for dataset in map(deleted_datasets.__getitem__, reversed(dataset_ids)):
            library.store_dataset(dataset.with_manifest(name=library.find_unused_name(dataset.name)))
            rename_directory(dataset.directory, library.paths.datasets / dataset.id)
    return [library.dataset(dataset_id) for dataset_id in dataset_ids]


def purge_from_trash(library: Library, name_or_id: str) -> str:
    """Permanently remove a dataset that is in the trash, with its results, and return its id."""
    with library.get_lock(NAMES_LOCK):
        manifest = _find_in_trash(library, name_or_id)
        _validate_not_a_reference(manifest, library.list_live_and_deleted())
        remove_directory(library.paths.trash / manifest.id)
    for result in list(_iter_results(library, manifest.id)):
        remove_directory(result.directory)
    return manifest.id


def _iter_results(library: Library, dataset_id: str) -> Iterator[Result]:
    for directory in library.paths.results.iterdir():
        if (result := library.get_result(directory.name)) and result.metadata.dataset_id == dataset_id:
            yield result


def _validate_not_a_reference(manifest: Manifest, datasets: list[Dataset]) -> None:
    if fits := find_dependent_fits(manifest.id, datasets):
        names = format_choices(dict.fromkeys(dataset.name for dataset, _ in fits))
        advice = (
            "First delete that dataset permanently from the trash."
            if all(dataset.is_deleted for dataset, _ in fits)
            else "First delete that dataset, or discard its fit on Details or with `nichelens edit --discard-fit`."
        )
        raise NichelensError(
            f"{manifest.name} cannot be deleted, because it is the reference of a fit of {names}. {advice}"
        )


def _find_in_trash(library: Library, name_or_id: str) -> Manifest:
    manifests = [entry.manifest for entry in list_trash(library)]
    for manifest in manifests:
        if name_or_id.strip().casefold() in (manifest.id, manifest.name.casefold()):
            return manifest
    names = format_choices(manifest.name for manifest in manifests)
    raise NichelensError(f"The trash has no dataset {name_or_id!r}. It has {names}.")
