"""Discovery of the images, outlines and transcripts at a path. It reads headers and small files only."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nichelens.data.imaging.sources import ImagingSource
from nichelens.data.readers.common.files import check_path_permitted, is_path_permitted
from nichelens.data.readers.common.import_options import ChoiceRequiredError, ImportOptions
from nichelens.data.readers.detection.format_specs import DERIVED_SUFFIX, Affixes, FilePattern
from nichelens.data.readers.detection.path_resolution import find_sources
from nichelens.data.readers.detection.sources import DataSource, is_zarr_group, list_entries, list_sources
from nichelens.data.readers.imaging import cosmx, merscope, visium, xenium
from nichelens.data.readers.imaging.source_files import NO_AFFIXES, SourceFiles
from nichelens.data.readers.imaging.table_streams import Columns, has_columns
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.filesystem import is_directory, path_exists

SEGMENTATION_TOOL_PATTERN = re.compile(r"cellpose|watershed|baysor|proseg|stardist|reseg", re.IGNORECASE)
IMAGING_DIRECTORY_PATTERN = re.compile(r"images|spatial|morphology_focus|cell_boundaries|CellComposite|Morphology2D")


@dataclass(frozen=True)
class _Vendor:
    """A reader, and the files that identify its directories, each with the columns that it must have."""

    read: Callable[[SourceFiles], list[ImagingSource]]
    markers: Sequence[tuple[FilePattern, Columns | None]] = ()


# By `FileFormat.reader`.
VENDORS = {
    "xenium": _Vendor(xenium.read_xenium_imaging, xenium.MARKERS),
    "merscope": _Vendor(merscope.read_merscope_imaging, merscope.MARKERS),
    "cosmx": _Vendor(cosmx.read_cosmx_imaging, cosmx.MARKERS),
    "visium": _Vendor(visium.read_visium_imaging, visium.MARKERS),
}


def find_imaging_sources(
    path: Path, options: ImportOptions, permitted_directories: Sequence[Path] | None = None
) -> list[ImagingSource]:
    """Return the sources at `path` that have an image, outlines, transcripts or a problem.

    Parameters
    ----------
    path
        What `nichelens add` accepts, or a directory that has only imaging files, or one of these files.
    options
        Supplies `part`.
    permitted_directories
        If given, a file outside these directories is not opened, and becomes a problem of its source.
    """
    check_path_permitted(path, permitted_directories)
    if not path_exists(path):
        raise NichelensError(f"There is no file or directory {path}.")
    try:
        data_sources, _ = find_sources(path, options.part, permitted_directories)
    except ChoiceRequiredError:
        raise
    except NichelensError:  # the cell table or the counts are missing, which the imaging files do not need
        data_sources = []
    sources = [source for entry in data_sources for source in _read_data_source(entry, options, permitted_directories)]
    if not any(entry.format.reader in VENDORS for entry in data_sources) and not any(map(_has_content, sources)):
        sources = _read_imaging_files(path, options, permitted_directories)
    return list(filter(_has_content, sources))


def _has_content(source: ImagingSource) -> bool:
    return bool(source.images or source.outlines or source.transcripts or source.problems)


def _read_data_source(
    source: DataSource, options: ImportOptions, permitted_directories: Sequence[Path] | None
) -> list[ImagingSource]:
    """Read what belongs to a dataset. The readers of AnnData are imported here, because they load anndata."""
    if vendor := VENDORS.get(source.format.reader.removesuffix(DERIVED_SUFFIX)):
        return _read_vendor_files(vendor, _describe_files(source, permitted_directories))
    if source.format.reader != "h5ad":
        return []
    is_table = source.path.parent.name in ("tables", "table") and is_zarr_group(store := source.path.parent.parent)
    if is_table and any(map(_has_content, sources := _read_store(store, source.path, options, permitted_directories))):
        return sources
    from nichelens.data.readers.imaging.anndata_images import read_anndata_imaging

    return read_anndata_imaging(
        SourceFiles(source.path, known_files=source.files, permitted_directories=permitted_directories)
    )


def _read_store(
    store: Path, table_path: Path | None, options: ImportOptions, permitted_directories: Sequence[Path] | None
) -> list[ImagingSource]:
    from nichelens.data.readers.imaging.spatialdata import read_spatialdata_imaging

    return read_spatialdata_imaging(
        SourceFiles(store, permitted_directories=permitted_directories), table_path, options
    )


def _read_vendor_files(vendor: _Vendor, files: SourceFiles) -> list[ImagingSource]:
    return [replace(source, slide_name="_".join(filter(None, files.affixes))) for source in vendor.read(files)]


def _read_imaging_files(
    path: Path, options: ImportOptions, permitted_directories: Sequence[Path] | None
) -> list[ImagingSource]:
    """Read a directory without a dataset, or the source of which `path` is a table or a standard subdirectory."""
    if is_zarr_group(path):
        has_tables = any(map(is_zarr_group, list_entries(path / "tables").values()))
        return [] if has_tables else _read_store(path, None, options, permitted_directories)
    is_subdirectory = IMAGING_DIRECTORY_PATTERN.fullmatch(path.name) and is_directory(path)
    if is_subdirectory and (permitted_directories is None or is_path_permitted(path.parent, permitted_directories)):
        return find_imaging_sources(path.parent, options, permitted_directories)
    directory = path if is_directory(path) else path.parent
    found = list(_iter_marked_sources(directory, path, permitted_directories))
    if not found and path == directory:
        found = list(_iter_marked_sources(path / "outs", path / "outs", permitted_directories))
    return [source for vendor, files in found for source in _read_vendor_files(vendor, files)]


def _describe_files(source: DataSource, permitted_directories: Sequence[Path] | None) -> SourceFiles:
    directory = source.path.parent
    all_affixes = [other.affixes for other in list_sources(directory) if other.format.reader == source.format.reader]
    accepts_plain_names = _accepts_plain_names(source.affixes, all_affixes)
    return SourceFiles(directory, source.affixes, source.files, accepts_plain_names, permitted_directories)


def _accepts_plain_names(affixes: Affixes, all_affixes: Sequence[Affixes]) -> bool:
    """Return whether files without affixes belong to a source: if it is alone, or another segmentation of one run."""
    return (
        len(set(all_affixes)) < 2 or affixes == NO_AFFIXES or bool(SEGMENTATION_TOOL_PATTERN.search(" ".join(affixes)))
    )


def _iter_marked_sources(
    directory: Path, path: Path, permitted_directories: Sequence[Path] | None
) -> Iterator[tuple[_Vendor, SourceFiles]]:
    """Yield the sources that the marker files in `directory` identify. A `path` other than it must be such a file."""
    entries = list_entries(directory / "images") | list_entries(directory / "spatial") | list_entries(directory)
    for vendor in VENDORS.values():
        affixes_by_path = {
            file: affixes
            for pattern, columns in reversed(vendor.markers)
            for name, file in entries.items()
            if (affixes := pattern.match_affixes(name)) is not None
            if columns is None
            or (
                (permitted_directories is None or is_path_permitted(file, permitted_directories))
                and has_columns(file, columns)
            )
        }
        all_affixes = list(dict.fromkeys(affixes_by_path.values()))
        for affixes in all_affixes:
            if path == directory or affixes_by_path.get(path) == affixes:
                accepts_plain_names = _accepts_plain_names(affixes, all_affixes)
                yield vendor, SourceFiles(directory, affixes, {}, accepts_plain_names, permitted_directories)
