"""Finds the images, outlines and transcripts at a path, and attaches them to a new or an existing dataset."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from nichelens.data.core.attachments import PART_GROUPS
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.imported_dataset import ImportedSource
from nichelens.data.editing.attachment_edits import validate_attachment_name
from nichelens.data.editing.attachments import PendingAttachment, plan_attachments, store_attachments
from nichelens.data.imaging.parts import SourcePart
from nichelens.data.imaging.registration import Registration, find_section_cells, require_cells
from nichelens.data.imaging.sources import IMAGE_SUFFIX_PATTERN, ImagingSource
from nichelens.data.library import Library
from nichelens.data.readers.common.files import check_path_permitted
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.detection.path_resolution import ALL_PARTS, find_sources
from nichelens.data.runtime.errors import NichelensError, format_error
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.filesystem import is_directory, path_exists
from nichelens.models.jobs.attach_options import AttachOptions

IMAGE_NAME_PATTERN = re.compile(rf"({IMAGE_SUFFIX_PATTERN}|(\.ome)?\.zarr)$", re.IGNORECASE)

type PermittedDirectories = Sequence[Path] | None


def find_imported_imaging(
    imported_sources: Sequence[ImportedSource], permitted_directories: PermittedDirectories = None
) -> tuple[list[tuple[ImportedSource, ImagingSource]], list[str]]:
    """Return what lies beside each source of an import, and messages on what cannot be read."""
    from nichelens.data.readers.imaging.discovery import find_imaging_sources  # loads the image libraries

    found, problems = [], []
    for imported_source in imported_sources:
        path = Path(imported_source.path)
        try:
            sources = find_imaging_sources(
                path, ImportOptions(positions=imported_source.positions), permitted_directories
            )
        except Exception as error:  # the cells are imported whatever lies beside them
            problems.append(f"Could not look for images beside {path.name}. {format_error(error)}")
            continue
        found += [(imported_source, source) for source in sources]
        problems += [problem for source in sources for problem in source.problems]
    return found, list(dict.fromkeys(problems))


def attach_imported_sources(
    dataset: Dataset,
    imported_sources: Sequence[ImportedSource],
    options: AttachOptions,
    progress: Progress,
    permitted_directories: PermittedDirectories = None,
) -> tuple[Dataset, list[str]]:
    """Attach what lies beside the files of a new dataset. Return the snapshot, and a message per failure."""
    if not dataset.is_spatial or set(options.skip) >= set(PART_GROUPS):
        return dataset, []
    found, failures = find_imported_imaging(imported_sources, permitted_directories)
    pending = []
    if found:
        progress.log_message(f"{dataset.name} can be used already. Its tissue data is attached next.")
    for imported_source, source in found:
        cells = np.arange(imported_source.first_cell, imported_source.first_cell + imported_source.n_cells)
        try:
            pending += _plan_source(dataset, source, cells, options, progress, is_imported_source=True)
        except Exception as error:  # the other sources are independent of this one
            failures.append(format_error(error))
    dataset, storage_failures = _store_permitted(dataset, pending, progress, permitted_directories)
    return dataset, [*failures, *storage_failures]


def attach_path(
    dataset: Dataset,
    path: Path,
    options: AttachOptions,
    progress: Progress,
    permitted_directories: PermittedDirectories = None,
) -> tuple[Dataset, list[str]]:
    """Attach what `plan_path` finds. Return the snapshot, and a message per failed part."""
    pending, failures = plan_path(dataset, path, options, progress, permitted_directories)
    dataset, storage_failures = _store_permitted(dataset, pending, progress, permitted_directories)
    return dataset, [*failures, *storage_failures]


def plan_path(
    dataset: Dataset,
    path: Path,
    options: AttachOptions,
    progress: Progress,
    permitted_directories: PermittedDirectories,
) -> tuple[list[PendingAttachment], list[str]]:
    """Register an instrument's output, or one image file. Return its parts, and a message per damaged one.

    Raises
    ------
    NichelensError
        If `path` has nothing that belongs to the dataset, or the section that it shows is ambiguous.
    """
    path = path.expanduser().absolute()
    for file in path, *options.alignment_paths:
        check_path_permitted(file, permitted_directories)
        if not path_exists(file):
            raise NichelensError(f"There is no file or directory {file}.")
    cells = find_section_cells(dataset, options.sections) if options.sections else None
    pending, failures = list[PendingAttachment](), list[str]()
    if not options.has_alignment:
        pending, failures = _plan_slides(dataset, path, cells, options, progress, permitted_directories)
    if not (pending or failures):
        pending = [_plan_single_image(dataset, path, cells, options, progress, permitted_directories)]
    if options.name is not None:
        pending = _rename_image(pending, validate_attachment_name(options.name))
    return pending, failures


def _plan_slides(
    dataset: Dataset,
    path: Path,
    cells: np.ndarray | None,
    options: AttachOptions,
    progress: Progress,
    permitted_directories: PermittedDirectories,
) -> tuple[list[PendingAttachment], list[str]]:
    """Return the parts of the slides at `path` that belong to the dataset, and their problems. Empty for no slide."""
    errors: list[NichelensError] = []
    for sources in _iter_alternatives(path, permitted_directories):
        pending, problems, error_count = list[PendingAttachment](), list[str](), len(errors)
        for source in sources:
            try:
                pending += _plan_source(dataset, source, cells, options, progress)
                problems += source.problems
            except NichelensError as error:
                errors.append(error)
        if pending or problems:
            for skipped_error in errors[error_count:]:
                progress.log_message(f"A slide was left out. {skipped_error}")
            return pending, problems
        if sources and not errors:
            raise NichelensError(f"Everything in {path.name} is skipped, so there is nothing to attach.")
    if errors:
        raise errors[0]
    return [], []


def _iter_alternatives(path: Path, permitted_directories: PermittedDirectories) -> Iterator[list[ImagingSource]]:
    """Yield the default slides at `path`, and then each of its other datasets, such as the bin sizes of Visium HD."""
    from nichelens.data.readers.imaging.discovery import find_imaging_sources

    yield find_imaging_sources(path, ImportOptions(part=ALL_PARTS), permitted_directories)
    parts = []
    with suppress(NichelensError):
        parts = find_sources(path, ALL_PARTS, permitted_directories)[1]
    for part in () if ALL_PARTS in parts else parts[1:]:
        yield find_imaging_sources(path, ImportOptions(part=part), permitted_directories)


def _plan_source(
    dataset: Dataset,
    source: ImagingSource,
    cells: np.ndarray | None,
    options: AttachOptions,
    progress: Progress,
    *,
    is_imported_source: bool = False,
) -> list[PendingAttachment]:
    is_temporary = source.path is not None and is_temporary_path(Library.from_dataset(dataset), source.path)
    pending = plan_attachments(
        dataset,
        source,
        cells,
        is_linked=options.is_linked and not is_temporary,
        progress=progress.start_stage("Matching the cells", 0, 0),
        skip=options.skip,
        is_imported_source=is_imported_source,
    )
    return [replace(entry, source_path="") for entry in pending] if is_temporary else pending


def _plan_single_image(
    dataset: Dataset,
    path: Path,
    cells: np.ndarray | None,
    options: AttachOptions,
    progress: Progress,
    permitted_directories: PermittedDirectories,
) -> PendingAttachment:
    from nichelens.data.imaging.images.headers import read_image_header
    from nichelens.data.readers.imaging.standalone import build_image_source
    from nichelens.models.ingestion.image_alignment import find_image_transform

    is_zarr_image = not any(is_directory(path / name) for name in ("obs", "tables", "images")) and any(
        path_exists(path / name) for name in (".zattrs", "zarr.json")
    )
    if not (is_zarr_image if is_directory(path) else IMAGE_NAME_PATTERN.search(path.name)):
        raise NichelensError(
            f"An alignment applies to one TIFF, JPEG, PNG or OME-Zarr image, and {path.name} is none."
            if options.has_alignment
            else f"{path.name} has no images, outlines or transcripts in a known format. Name the output of Xenium, "
            "MERSCOPE, CosMx or Visium, a SpatialData store, an .h5ad file, or one TIFF, JPEG, PNG or OME-Zarr image."
        )
    cells, is_temporary = (
        require_cells(dataset, cells, path.name),
        is_temporary_path(Library.from_dataset(dataset), path),
    )
    image = build_image_source(path, IMAGE_NAME_PATTERN.sub("", path.name) or "Image")
    part = SourcePart(image, options.is_linked and not is_temporary)
    check_part_permitted(part, permitted_directories)
    transform = find_image_transform(dataset, cells, read_image_header(path), options, progress)
    if transform is None:
        progress.log_message("Maps show the image once it is aligned, by landmarks on the Images tab of Datasets.")
    registration = Registration(np.eye(3) if transform is None else transform, cells, None)
    source_path = "" if is_temporary else str(path.resolve())
    return PendingAttachment(part, registration, source_path, transform is not None, None, options.alignment_paths)


def _rename_image(pending: list[PendingAttachment], name: str) -> list[PendingAttachment]:
    if len({entry.part.name for entry in pending if entry.part.kind == "image"}) != 1:
        raise NichelensError("A name applies to exactly one image. Attach these files without it, then rename them.")
    return [replace(entry, name=name) if entry.part.kind == "image" else entry for entry in pending]


def _store_permitted(
    dataset: Dataset, pending: list[PendingAttachment], progress: Progress, permitted_directories: PermittedDirectories
) -> tuple[Dataset, list[str]]:
    """Store the parts whose files all lie in `permitted_directories`."""
    permitted_entries, failures = [], []
    for entry in pending:
        try:
            check_part_permitted(entry.part, permitted_directories)
            permitted_entries.append(entry)
        except Exception as error:  # listing an image's files decodes its metadata
            failures.append(f"Could not attach {entry.part.title}. {format_error(error)}")
    dataset, storage_failures = store_attachments(dataset, permitted_entries, progress)
    return dataset, [*failures, *storage_failures]


def check_part_permitted(part: SourcePart, permitted_directories: PermittedDirectories) -> None:
    for path in () if permitted_directories is None else (*part.paths, *part.iter_files()):
        check_path_permitted(path, permitted_directories)


def is_temporary_path(library: Library, path: Path) -> bool:
    """Return whether `path` is an upload or a temporary copy, which is soon removed and so cannot be linked."""
    path = path.resolve()
    is_staged = any(parent.parent == library.directory and parent.name.startswith(".") for parent in path.parents)
    return is_staged or path.is_relative_to(library.paths.uploads.resolve())
