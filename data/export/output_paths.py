"""Validation of the paths that commands write to."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from nichelens.data.editing.history import list_former_attachments
from nichelens.data.editing.trash import list_trash
from nichelens.data.export.bundle import FILE_LIST_KEY, ZIP_SUFFIX
from nichelens.data.library import Library
from nichelens.data.readers.common.raw_dataset import build_id_index
from nichelens.data.readers.tables.bundle_tables import DESCRIPTION_FILE
from nichelens.data.readers.tables.cell_tables import LOCAL_ID_COLUMN
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.filesystem import is_directory, is_regular_file, list_directory, path_exists

# A path with one of these suffixes is meant as a file. Any other path of an export for R is a directory.
FILE_SUFFIXES = (ZIP_SUFFIX, ".h5ad", ".csv", ".tsv", ".txt", ".xlsx", ".mtx", ".gz", ".tar", ".rds")


def resolve_output_path(library: Library, path: Path, suffixes: Sequence[str], *, overwrite: bool) -> Path:
    """Validate the path of an output file, and return it with symbolic links resolved.

    Parameters
    ----------
    path
        The requested path. It must not be inside the library, nor a file that a dataset was imported from.
    suffixes
        The valid suffixes of the output format, the usual one first.
    overwrite
        Whether any other existing file may be replaced.
    """
    target = Path(os.path.realpath(path))
    for candidate in path, target:
        if candidate.suffix.lower() not in suffixes:
            suggested_name = candidate.stem.removesuffix(suffixes[0]) + suffixes[0]
            raise NichelensError(
                f"Cannot write {path}: the output is a {suffixes[0]} file, and {candidate.name!r} has another suffix. "
                f"Use {suggested_name!r}."
            )
    _validate_location(library, path, target)
    if path_exists(target) and not is_regular_file(target):
        raise NichelensError(f"Cannot write {path}: it is not a regular file.")
    if path_exists(target) and not overwrite:
        raise NichelensError(f"{path} already exists. Choose another path, or replace the file with --overwrite.")
    if path_exists(target) and target.suffix.lower() == ".h5ad":
        _validate_not_unrecorded_source(library, target)
    return target


def resolve_bundle_path(library: Library, path: Path, *, overwrite: bool) -> Path:
    """Validate the .zip file or directory of an export for R, as `resolve_output_path` does for a file.

    With `overwrite`, a directory is replaced only if an earlier export wrote every file in it.
    """
    if path.suffix.lower() in FILE_SUFFIXES:
        return resolve_output_path(library, path, [ZIP_SUFFIX], overwrite=overwrite)
    target = Path(os.path.realpath(path))
    _validate_location(library, path, target)
    if path_exists(target) and not is_directory(target):
        raise NichelensError(f"Cannot write the directory {path}: it is a file. Choose another path.")
    if _is_within(Path.cwd(), target):
        raise NichelensError(f"Cannot replace {path}, which holds the working directory. Name a new directory in it.")
    if not (is_directory(target) and list_directory(target)):
        return target
    if not overwrite:
        raise NichelensError(f"{path} already exists. Choose another path, or replace an export with --overwrite.")
    for dataset_name, source in _iter_sources(library):
        if _is_within(source, target):
            raise NichelensError(f"Cannot write {path}: {dataset_name} was imported from it. Choose another path.")
    if foreign_name := _find_foreign_file(target):
        raise NichelensError(f"Cannot replace {path}: no export wrote its {foreign_name!r}. Choose another path.")
    return target


def _find_foreign_file(directory: Path) -> str | None:
    """Return the first entry below `directory` that its description does not list, or None."""
    try:
        file_names = set(json.loads((directory / DESCRIPTION_FILE).read_bytes())[FILE_LIST_KEY])
    except FileNotFoundError, ValueError, KeyError, TypeError:
        file_names = set()
    known_names = file_names | {name.partition("/")[0] for name in file_names}
    names = (
        (parent / name).relative_to(directory).as_posix()
        for parent, directory_names, other_names in directory.walk()
        for name in (*other_names, *directory_names)
    )
    return next((name for name in names if name not in known_names), None)


def _validate_location(library: Library, path: Path, target: Path) -> None:
    """Raise NichelensError if `target`, which `path` resolves to, has no parent or is in the library or a source."""
    if not is_directory(target.parent):
        raise NichelensError(f"Cannot write {path}: there is no directory {path.parent}.")
    # The entries of a library may be symbolic links to other disks.
    if any(_is_within(target, entry) for entry in (library.directory, *list_directory(library.directory))):
        raise NichelensError(
            f"Cannot write {path}: it lies inside the library {library.directory}. Choose another path."
        )
    for dataset_name, source in _iter_sources(library):
        if _is_within(target, source):
            raise NichelensError(f"Cannot write {path}: {dataset_name} was imported from it. Choose another path.")


def _validate_not_unrecorded_source(library: Library, target: Path) -> None:
    """Raise NichelensError if the cell ids of `target` suggest that a dataset was imported from it.

    This covers sources without a valid recorded path: moved files, AnnData objects and imports by version 0.2.0.
    """
    from nichelens.data.readers.formats.anndata_elements import open_anndata, read_annotations

    try:
        with open_anndata(target) as root:
            if "uns/nichelens" in root:
                return
            cell_ids = build_id_index(read_annotations(root, "obs")[0].index)
    except NichelensError:  # not AnnData, so no dataset came from it
        return
    for dataset in (listed.unfiltered for listed in library.list_datasets()):
        source_statuses = [_stat_source(Path(source)) for source in dataset.manifest.source_paths or ()]
        source_ids = (
            dataset.get_column(LOCAL_ID_COLUMN).series if LOCAL_ID_COLUMN in dataset.columns else dataset.cell_ids
        )
        if not (source_statuses and all(source_statuses)) and cell_ids.isin(source_ids).all():
            raise NichelensError(
                f"Cannot write {target}: it holds cells of {dataset.name} and is not an export, so it may be the "
                "imported file. Choose another path."
            )


def _iter_sources(library: Library) -> Iterator[tuple[str, Path]]:
    """Yield the dataset name and path of each imported or attached file or Zarr store, also of deleted datasets."""
    live_manifests = [dataset.manifest for dataset in library.list_datasets()]
    for manifest in live_manifests + [entry.manifest for entry in list_trash(library)]:
        yield from ((manifest.name, Path(source)) for source in manifest.source_paths or ())
        for attachment in *manifest.attachments, *list_former_attachments(manifest):
            yield from ((manifest.name, Path(source)) for source in attachment.files + attachment.related_files)


def _stat_source(path: Path) -> os.stat_result | None:
    """Return the status of `path`, or None if it is missing or inaccessible. Other I/O errors are raised."""
    try:
        return path.stat()
    except FileNotFoundError, NotADirectoryError, PermissionError, UnicodeEncodeError:
        return None


def _is_within(target: Path, container: Path) -> bool:
    """Return whether `target` is `container` or lies below it.

    Inodes are compared, which also covers hard links, bind mounts and case-insensitive file systems.
    """
    if (container_status := _stat_source(container)) is None:
        return False
    candidates = filter(path_exists, (target, *target.parents))
    return any(os.path.samestat(candidate.stat(), container_status) for candidate in candidates)
