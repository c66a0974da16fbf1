"""The list of the images, outlines and transcripts that an import would attach, with the disk space that they take."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from nichelens.data.core.attachments import PartGroup
from nichelens.data.core.imported_dataset import ImportedDataset, ImportedSource
from nichelens.data.imaging.parts import SourcePart, list_parts
from nichelens.data.library import Library
from nichelens.data.runtime.errors import format_error
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.memory import format_bytes
from nichelens.data.runtime.progress import Progress, ProgressUpdate
from nichelens.data.store.atomic_io import get_directory_signature
from nichelens.models.ingestion.attaching import (
    PermittedDirectories,
    check_part_permitted,
    find_imported_imaging,
    plan_path,
)
from nichelens.models.jobs.attach_options import AttachArguments

MAX_ESTIMATED_IMAGES = 3  # of each name


@dataclass(frozen=True)
class PartPreview:
    """The parts of one name on `slide_count` slides, and their estimated total size if copied and if linked."""

    name: str
    group: PartGroup
    slide_count: int
    copied_bytes: int
    linked_bytes: int
    section_names: tuple[str, ...] = ()

    def get_bytes(self, *, is_linked: bool) -> int:
        return self.linked_bytes if is_linked else self.copied_bytes


@dataclass(frozen=True)
class ImagingPreview:
    """The parts, and messages on those that are missing or damaged. With `error_message`, there are none."""

    parts: tuple[PartPreview, ...] = ()
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    error_message: str = ""

    def describe_parts(self, skip: Collection[str], *, is_linked: bool) -> list[str]:
        """Return a sentence on each part that is in none of the groups in `skip`."""
        return [
            f"{part.name} of {format_count(part.slide_count, 'slide')}: about "
            f"{format_bytes(part.get_bytes(is_linked=is_linked))} in the library."
            for part in self.parts
            if part.group not in skip
        ]


def preview_imaging(imported: ImportedDataset, permitted_directories: PermittedDirectories = None) -> ImagingPreview:
    """Look beside the files of `imported`. Only headers and a sample of the pixels are read."""
    if imported.positions is None:
        return ImagingPreview()
    signatures = tuple(get_directory_signature(Path(source.path).parent) for source in imported.sources)
    directories = None if permitted_directories is None else tuple(permitted_directories)
    return _preview_sources(imported.sources, len(imported.genes) > 0, directories, signatures)


def preview_attachment(library_directory: Path, arguments: AttachArguments) -> ImagingPreview:
    """Register the files as the job would, and return the preview. An error is returned in the preview, not raised."""
    updates: list[ProgressUpdate] = []
    directories = [Path(directory) for directory in arguments.permitted_directories]
    try:
        dataset = Library(library_directory).dataset(arguments.dataset_id)
        pending, problems = plan_path(
            dataset, Path(arguments.path or ""), arguments.options, Progress(updates.append), directories
        )
    except Exception as error:
        return ImagingPreview(error_message=format_error(error))
    sections = dataset.unfiltered.sections
    slide_parts = [
        (entry.part, [sections.names[code] for code in np.unique(sections.codes[entry.registration.covered_cells])])
        for entry in pending
    ]
    preview = _summarize_parts(
        [(part, names * (len(sections) > 1)) for part, names in slide_parts], problems, directories
    )
    return replace(preview, notes=tuple(dict.fromkeys(update.note for update in updates if update.note)))


@lru_cache(maxsize=1)
def _preview_sources(
    sources: tuple[ImportedSource, ...], has_genes: bool, directories: tuple[Path, ...] | None, signatures: object
) -> ImagingPreview:
    """The cache serves the previews of other import options. `signatures` is only part of its key."""
    found, problems = find_imported_imaging(sources, directories)
    skip = [] if has_genes else ["transcripts"]
    return _summarize_parts(
        [(part, []) for _, source in found for part in list_parts(source, skip=skip)], problems, directories
    )


def _summarize_parts(
    slide_parts: list[tuple[SourcePart, list[str]]], problems: list[str], permitted_directories: PermittedDirectories
) -> ImagingPreview:
    """Total the parts by name. Each comes with the names of its sections, where these are known."""
    previews, problems = dict[tuple[str, PartGroup], PartPreview](), list(problems)
    samples = defaultdict[str, list[tuple[int, int, int]]](list)
    for part, section_names in slide_parts:
        try:
            check_part_permitted(part, permitted_directories)
            copied_bytes, linked_bytes = _estimate_sizes(part, samples[part.name])
        except Exception as error:  # a decoder may raise anything on a damaged file
            problems.append(f"Cannot attach {part.title}. {format_error(error)}")
            continue
        total = previews.get((part.name, part.group), PartPreview(part.name, part.group, 0, 0, 0))
        previews[part.name, part.group] = replace(
            total,
            slide_count=total.slide_count + 1,
            copied_bytes=total.copied_bytes + copied_bytes,
            linked_bytes=total.linked_bytes + linked_bytes,
            section_names=(*total.section_names, *section_names),
        )
    return ImagingPreview(tuple(previews.values()), tuple(problems))


def _estimate_sizes(part: SourcePart, samples: list[tuple[int, int, int]]) -> tuple[int, int]:
    """Return the size of `part` if copied and if linked.

    `samples` collects the source, copied and linked bytes of the first images of its name. Estimating one decodes
    pixels for about a second, so the others are extrapolated from these.
    """
    if part.kind != "image":
        return part.estimate_bytes(), part.estimate_bytes()
    source_bytes = part.count_source_bytes()
    if len(samples) >= MAX_ESTIMATED_IMAGES:
        total_source_bytes, copied_bytes, linked_bytes = map(sum, zip(*samples, strict=True))
        return copied_bytes * source_bytes // total_source_bytes, linked_bytes * source_bytes // total_source_bytes
    copied_bytes = part.estimate_bytes()
    linked_bytes = replace(part, is_linked=True).estimate_bytes() if part.paths else copied_bytes
    samples.append((source_bytes, copied_bytes, linked_bytes))
    return copied_bytes, linked_bytes
