"""Attaches the images, outlines and transcripts of a source to a dataset.

Each part is written outside the dataset's directory, and is then moved into it under the dataset's lock. So a
failure, a kill or a concurrent deletion leaves only a staging directory, which `remove_abandoned_staging` finds.
"""

import copy
import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from nichelens.data.core.attachments import Attachment
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.attachment_replacement import with_attachment
from nichelens.data.editing.history import list_former_attachments
from nichelens.data.imaging.affine import encode_affine
from nichelens.data.imaging.parts import SourcePart, find_attachment_problem, list_parts
from nichelens.data.imaging.placement import COVERED_CELLS_FILE, list_overlapping_attachments
from nichelens.data.imaging.registration import Registration, find_section_cells, register_source
from nichelens.data.imaging.sources import ImagingSource
from nichelens.data.library import Library
from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.tables.cell_tables import CELL_ID_COLUMN_NAMES, LOCAL_ID_COLUMN
from nichelens.data.runtime.errors import NichelensError, format_error
from nichelens.data.runtime.hashing import compute_digest, generate_id
from nichelens.data.runtime.memory import format_bytes
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.atomic_io import (
    create_scratch_directory,
    remove_abandoned_staging,
    remove_directory,
    rename_directory,
    stage_directory,
)
from nichelens.data.store.filesystem import make_directory, path_exists

FREE_SPACE_MARGIN_BYTES = 10**8  # left for edits and results
MAX_LISTED_FILES = 32  # of one directory
# Outlines assign the transcripts. Images retain the reader's order, because maps show the first one by default.
STORAGE_ORDER = "outlines", "images", "transcripts"


@dataclass(frozen=True, eq=False)
class PendingAttachment:
    """A registered part that is ready to be stored. `name` overrides the part's. See `Attachment`."""

    part: SourcePart
    registration: Registration
    source_path: str = ""
    is_aligned: bool = True
    name: str | None = None
    related_paths: Sequence[Path] = ()


def attach_source(
    dataset: Dataset,
    source: ImagingSource,
    *,
    section: str | None = None,
    is_linked: bool = False,
    progress: Progress | None = None,
) -> Dataset:
    """Store every part of `source`, and return the latest snapshot.

    Parameters
    ----------
    section
        The section that the source shows. It is needed only if the source's cells do not identify it.
    is_linked
        Whether images stay in their files, instead of being copied into the library.

    Raises
    ------
    NichelensError
        If the source is from another sample, or a part cannot be stored. The other parts are then attached.
    """
    progress = progress or Progress()
    cells = None if section is None else find_section_cells(dataset, [section])
    pending = plan_attachments(dataset, source, cells, is_linked=is_linked, progress=progress)
    dataset, failures = store_attachments(dataset, pending, progress)
    if failures:
        raise NichelensError(" ".join(failures))
    return dataset


def plan_attachments(
    dataset: Dataset,
    source: ImagingSource,
    cells: np.ndarray | None,
    *,
    is_linked: bool,
    progress: Progress,
    skip: Collection[str] = (),
    is_imported_source: bool = False,
) -> list[PendingAttachment]:
    """Register `source`, and return its parts. See `register_source` and `list_parts` for the parameters."""
    parts = list_parts(source, skip=[*skip, *([] if dataset.has_expression else ["transcripts"])], is_linked=is_linked)
    if not parts:
        return []
    id_columns = filter(None, (find_column(dataset.columns, name) for name in (LOCAL_ID_COLUMN, *CELL_ID_COLUMN_NAMES)))
    registration = register_source(
        dataset, source, cells, id_columns=list(dict.fromkeys(id_columns)), is_imported_source=is_imported_source
    )
    if registration.find_cells is None and any(part.group != "images" for part in parts):
        progress.log_message(
            f"{dataset.name} is another segmentation of this slide, so the outlines and the cells of the transcripts "
            "are left out."
        )
        parts = [part for part in parts if part.group != "outlines"]
    source_path = str(source.path.resolve()) if source.path else ""
    return [PendingAttachment(part, registration, source_path, related_paths=source.paths) for part in parts]


def store_attachments(
    dataset: Dataset, pending: Sequence[PendingAttachment], progress: Progress
) -> tuple[Dataset, list[str]]:
    """Store and commit each part separately. Return the latest snapshot and a message per failure."""
    failures, sized_entries = [], []
    for entry in sorted(pending, key=lambda entry: STORAGE_ORDER.index(entry.part.group)):
        try:
            sized_entries.append((max(1, entry.part.count_source_bytes()), entry))
        except Exception as error:  # a decoder may raise anything on a damaged file
            failures.append(_describe_failure(entry, error))
    total_bytes, stored_bytes = sum(n_bytes for n_bytes, _ in sized_entries), 0
    for n_bytes, entry in sized_entries:
        dataset = _reload_dataset(dataset)
        fractions = stored_bytes / total_bytes, (stored_bytes := stored_bytes + n_bytes) / total_bytes
        try:
            _store_attachment(dataset, entry, progress.start_stage(f"Storing {entry.part.title}", *fractions))
        except Exception as error:
            failures.append(_describe_failure(entry, error))
    return _reload_dataset(dataset), failures


def _describe_failure(entry: PendingAttachment, error: Exception) -> str:
    origin = f" of {Path(entry.source_path).name}" if entry.source_path else ""
    return f"Could not attach {entry.part.title}{origin}. {format_error(error)}"


def _reload_dataset(dataset: Dataset) -> Dataset:
    if not path_exists(dataset.paths.manifest):
        raise NichelensError(f"{dataset.name} has been deleted meanwhile, so nothing more was attached.")
    return Library.from_dataset(dataset).reload_dataset(dataset)


def _store_attachment(dataset: Dataset, entry: PendingAttachment, progress: Progress) -> None:
    library, part, cells = Library.from_dataset(dataset), entry.part, entry.registration.covered_cells.astype(np.int32)
    attachment = _build_attachment(dataset, entry, cells)
    add_attachment = partial(with_attachment, cells=cells, is_named=entry.name is not None)
    add_attachment(dataset, attachment)  # a refusal must come before the slow write
    if stored_copy := _find_stored_copy(dataset, attachment, part):
        with library.get_lock(dataset.id):  # `clean` cannot remove the copy meanwhile
            if path_exists(dataset.paths.attachments / stored_copy.id):
                dataset = _reload_dataset(dataset)
                updated_dataset = add_attachment(dataset, copy.replace(attachment, id=stored_copy.id))
                library.store_dataset(updated_dataset)
                is_unchanged = updated_dataset.manifest == dataset.manifest
                progress.log_message(f"{'Already attached:' if is_unchanged else 'Attached'} {stored_copy.title}.")
                return
    _require_free_space(library, part.estimate_bytes() + part.estimate_temporary_bytes())
    with create_scratch_directory(library.paths.datasets) as scratch_directory:
        with stage_directory(scratch_directory / attachment.id) as directory:
            np.save(directory / COVERED_CELLS_FILE, cells)
            notes = part.write(directory, dataset, entry.registration, progress)
            attachment = copy.replace(attachment, is_linked=part.has_linked_files(directory))
        with library.get_lock(dataset.id):
            dataset, target = _reload_dataset(dataset), dataset.paths.attachments / attachment.id
            make_directory(dataset.paths.attachments)
            rename_directory(scratch_directory / attachment.id, target)
            try:
                library.store_dataset(add_attachment(dataset, attachment))
            except OSError:
                remove_directory(target)
                raise
    for message in f"Attached {attachment.title}.", *notes:
        progress.log_message(message)


def _require_free_space(library: Library, n_bytes: int) -> None:
    remove_abandoned_staging(library.paths.datasets)
    if n_bytes + FREE_SPACE_MARGIN_BYTES > (free_bytes := shutil.disk_usage(library.paths.datasets).free):
        raise NichelensError(
            f"It takes about {format_bytes(n_bytes)}, and the library's disk has only {format_bytes(free_bytes)} "
            "free. Free some space, or link images instead of copying them."
        )


def _build_attachment(dataset: Dataset, entry: PendingAttachment, cells: np.ndarray) -> Attachment:
    part, content_fingerprint = entry.part, entry.part.compute_fingerprint()
    # Transcripts without cell ids are stored differently once there are outlines.
    has_outlines = part.kind == "transcripts" and bool(list_overlapping_attachments(dataset, cells, "cell outlines"))
    files, related_files = (
        _condense_paths(paths) if entry.source_path else () for paths in (part.paths, entry.related_paths)
    )
    return Attachment(
        id=generate_id(),
        kind=part.kind,
        name=entry.name or part.name,
        transform=encode_affine(entry.registration.transform @ part.transform),
        source_path=entry.source_path,
        files=files,
        related_files=tuple(path for path in related_files if path not in files),
        fingerprint=content_fingerprint and compute_digest(content_fingerprint, cells, has_outlines),
        is_linked=part.is_linked,
        is_aligned=entry.is_aligned,
    )


def _condense_paths(paths: Sequence[Path]) -> tuple[str, ...]:
    """Resolve `paths`, and replace many files of one directory by it, because every request reads the manifest."""
    resolved_paths = [path.resolve() for path in paths]
    file_counts = Counter(path.parent for path in resolved_paths)
    condensed_paths = (path.parent if file_counts[path.parent] > MAX_LISTED_FILES else path for path in resolved_paths)
    return tuple(dict.fromkeys(map(str, condensed_paths)))


def _find_stored_copy(dataset: Dataset, attachment: Attachment, part: SourcePart) -> Attachment | None:
    """Return an intact attachment with the same content and cells, which may have been removed since."""
    for other in *dataset.manifest.attachments, *list_former_attachments(dataset.manifest):
        if not other.fingerprint == attachment.fingerprint != "" or other.is_linked != attachment.is_linked:
            continue
        directory, has_same_files = dataset.paths.attachments / other.id, other.files == attachment.files
        if (other.is_linked and not has_same_files) or find_attachment_problem(directory, other, None):
            continue
        if not (has_same_files and other.files and part.is_modified_since(directory.stat().st_mtime_ns)):
            return other
    return None
