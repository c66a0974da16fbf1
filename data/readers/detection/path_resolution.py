"""Resolution of a user's path to data sources, with an explanation if it contains none."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nichelens.data.readers.common.files import is_path_permitted, normalize_file_name
from nichelens.data.readers.common.import_options import resolve_choice
from nichelens.data.readers.detection.by_content import detect_format, detect_table_kind, has_columns, has_coordinates
from nichelens.data.readers.detection.format_specs import (
    COUNT_TABLE,
    FORMATS,
    TENX_H5,
    TRANSCRIPT_FORMATS,
    FileFormat,
    FilePattern,
    FormatRank,
)
from nichelens.data.readers.detection.sources import (
    DataSource,
    find_enclosing_source,
    list_entries,
    list_sources,
    match_source,
    search_directory,
)
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.data.store.filesystem import is_directory, is_regular_file, path_exists

ALL_PARTS = "all"  # the value of `ImportOptions.part` that selects every dataset in a directory
MAX_OPENED_FILES = 200  # files whose content is inspected in a directory without standard file names
TRANSCRIPT_TABLE = FilePattern("(detected_)?transcripts|tx_file|transcript-metadata|segmentation")
OUTLINE_TABLE = FilePattern("(cell|nucleus)_boundaries|polygons")
CELL_TYPE_TABLE_KINDS = ("cell types", "labelled vendor metadata")
ADVICE_BY_SUFFIX = {
    r"\.(zip|tar|tgz|7z|rar)": "is an archive. Extract it, then add the directory.",
    r"\.(rds|rdata|rda|qs|h5seurat)": "is an R object. Save it as .h5ad, for example with anndataR or zellkonverter.",
}
SUPPORTED_FORMATS = (
    "Xenium, MERSCOPE, CosMx, Visium, Baysor, ProSeg, Stereo-seq, 10x, .h5ad, .h5mu, Zarr, loom, and tables of "
    "counts or cell types"
)


def find_sources(
    path: Path, part: str | None = None, permitted_directories: Sequence[Path] | None = None
) -> tuple[list[DataSource], list[str]]:
    """Find the data sources that `path` refers to, first by file name and then by content.

    Parameters
    ----------
    path
        A directory, or any one file of a dataset.
    part
        Which of several datasets to select: a path relative to `path`, or "all".
    permitted_directories
        If given, only files within these directories are opened.

    Returns
    -------
    The selected sources, and the valid values of `part` with the selected one first (empty if there is no choice).

    Raises
    ------
    ChoiceRequiredError
        If `path` contains several equally ranked datasets and `part` is None.
    """
    if not path_exists(path):
        raise NichelensError(f"There is no file or directory {path}.")

    def can_open(file: Path) -> bool:
        if not is_regular_file(file):
            return False
        return permitted_directories is None or is_path_permitted(file, permitted_directories)

    candidates = find_enclosing_source(path) or (search_directory(path) if is_directory(path) else [])
    candidates = [_confirm_format(source) if can_open(source.path) else source for source in candidates]
    if not candidates and is_directory(path):
        files = [file for name, file in list_entries(path).items() if _match_suffix(name) and can_open(file)]
        files = [file for file in files if not OUTLINE_TABLE.match_affixes(file.name)]
        candidates = [
            source for file in files[:MAX_OPENED_FILES] if (source := _identify_file(file, is_explicit=False))
        ]
        candidates = candidates or _find_transcript_sources(path, can_open)
        candidates = candidates or _find_cell_type_tables(files[:MAX_OPENED_FILES])
    elif not candidates and can_open(path):
        candidates = _find_transcript_sources(path, can_open)
        candidates = candidates or list(filter(None, [_identify_file(path, is_explicit=True)]))
    if not candidates:
        raise NichelensError(_explain_unrecognized_path(path))
    sources, parts = _select_part(path, candidates, part) if len(candidates) > 1 else (candidates, [])
    for source in sources:
        if source.error:
            raise NichelensError(source.error)
    return sources, parts


def _find_transcript_sources(path: Path, can_open: Callable[[Path], bool]) -> list[DataSource]:
    """Return the tables of assigned transcripts that `path` contains or is, unless a count matrix is beside them."""
    directory = path if is_directory(path) else path.parent
    entries, sources = list_entries(directory), dict[tuple[str, str], DataSource]()
    for file_format, column_names in TRANSCRIPT_FORMATS:
        for name, file in entries.items():
            source = match_source(file_format, name, entries) if path in (directory, file) else None
            if source and source.affixes not in sources and can_open(file) and has_columns(file, column_names):
                sources[source.affixes] = source
    matrix_affixes = {source.affixes for source in list_sources(directory)} if sources else set()
    return [source for affixes, source in sources.items() if affixes not in matrix_affixes]


def _confirm_format(source: DataSource) -> DataSource:
    """Correct the format of `source` from its content, if the match was based only on a generic file name."""
    if source.error and _match_suffix(source.path.name) is COUNT_TABLE and has_coordinates(source.path):
        return DataSource(COUNT_TABLE, source.path, source.affixes, {"counts": source.path})
    is_generic = source.format.rank != FormatRank.INSTRUMENT_OUTPUT and len(source.files) == 1
    # Inspecting a gzipped HDF5 file would mean decompressing all of it.
    is_compressed_hdf5 = source.path.suffix.lower() == ".gz" and source.format.reader != COUNT_TABLE.reader
    detected_format = detect_format(source.path) if is_generic and not is_compressed_hdf5 else None
    return (
        replace(source, format=detected_format)
        if detected_format and detected_format.reader != source.format.reader
        else source
    )


def _identify_file(path: Path, *, is_explicit: bool) -> DataSource | None:
    """Identify a file with a non-standard name by its content. `is_explicit` says that the user named this file."""
    file_format, suffix_format = detect_format(path), _match_suffix(path.name)
    if file_format is None and suffix_format is TENX_H5:
        file_format = TENX_H5 if is_explicit else None
    elif file_format is None:
        has_misleading_name = TRANSCRIPT_TABLE.match_affixes(path.name) or _find_orphan_companion([path.name])
        if is_explicit and suffix_format and not has_misleading_name:
            file_format = COUNT_TABLE  # the reader gives a specific error if it is not a count table
        elif (kind := detect_table_kind(path)) == "counts" or (is_explicit and kind in CELL_TYPE_TABLE_KINDS):
            file_format = COUNT_TABLE
        elif kind == "metadata" and is_explicit and suffix_format:
            file_format = COUNT_TABLE  # the reader explains what the table lacks
    return _build_file_source(file_format, path) if file_format else None


def _find_cell_type_tables(files: list[Path]) -> list[DataSource]:
    """Return the tables of cells without expression, unless `files` are instrument output that lacks its matrix."""
    kinds = {file: detect_table_kind(file) for file in files}
    if {"molecules", "vendor metadata", "labelled vendor metadata"} & set(kinds.values()):
        return []
    return [_build_file_source(COUNT_TABLE, file) for file, kind in kinds.items() if kind == "cell types"]


def _build_file_source(file_format: FileFormat, path: Path) -> DataSource:
    stem = re.sub(r"(\.\w+)?(\.gz)?$", "", path.name, count=1, flags=re.IGNORECASE)
    return DataSource(file_format, path, (stem.strip("_.- "), ""), {"counts": path})


def _match_suffix(name: str) -> FileFormat | None:
    """Return the generic format that the suffix of `name` suggests, if any."""
    return next((candidate for candidate in (TENX_H5, COUNT_TABLE) if candidate.counts.match_affixes(name)), None)


def _select_part(directory: Path, candidates: list[DataSource], part: str | None) -> tuple[list[DataSource], list[str]]:
    """Apply `part` to the `candidates`. It has a default only if one candidate ranks above all others."""
    sources = {source.path.relative_to(directory).as_posix(): source for source in candidates}
    best_names = [
        name for name, source in sources.items() if _rank_source(source) == min(map(_rank_source, candidates))
    ]
    if len(best_names) == 1:
        alternatives = list(sources)
        selected_part = resolve_choice("part", alternatives, None if part == ALL_PARTS else part, default=best_names[0])
    else:
        alternatives = [*sources, ALL_PARTS]
        problem = (
            f"{directory.name} contains {format_count(len(best_names), 'dataset')} ('{ALL_PARTS}' adds them as "
            "sections of one study)."
        )
        selected_part = resolve_choice("part", alternatives, part, problem)
    names = best_names if selected_part == ALL_PARTS else [selected_part]
    return [sources[name] for name in names], [
        selected_part,
        *(option for option in alternatives if option != selected_part),
    ]


def _rank_source(source: DataSource) -> tuple[int, bool]:
    """Return a sort key that is lowest for the default source. Among Visium HD bin sizes, that is 8 µm."""
    return source.format.rank, source.path.parent.name != "square_008um"


def _find_orphan_companion(names: list[str]) -> tuple[str, FileFormat] | None:
    """Return the first of `names` that is a companion file of an instrument's format, with that format."""
    for file_format in FORMATS:
        if file_format.rank != FormatRank.INSTRUMENT_OUTPUT or file_format.requires_all_files:
            continue
        for name in names:
            if any(pattern.match_affixes(name) for pattern in file_format.required.values()):
                return name, file_format
    return None


def _explain_unrecognized_path(path: Path) -> str:
    """Return the most specific error message for a path that contains no dataset."""
    names = list(list_entries(path)) if is_directory(path) else [path.name]
    if orphan := _find_orphan_companion(names):
        name, file_format = orphan
        return (
            f"{name} looks like {file_format.title} output, but the count matrix "
            f"({file_format.counts.display_name}) is missing. Put it in the same directory."
        )
    for name in names:
        if TRANSCRIPT_TABLE.match_affixes(name):
            return (
                f"{name} lists single molecules, and there is no count matrix of cells. Segment the run first (with "
                "the vendor's software, Baysor or ProSeg), then add the output of the segmentation."
            )
    for name in names:
        for suffix, advice in ADVICE_BY_SUFFIX.items():
            if re.search(f"{suffix}$", normalize_file_name(name)):
                return f"{name} {advice}"
    if is_directory(path):
        listing = f"It contains {format_choices(names)}" if names else "It is empty"
        return f"The directory {path.name} has no dataset. {listing}. The supported formats are {SUPPORTED_FORMATS}."
    return f"{path.name} is not in a supported format. The supported formats are {SUPPORTED_FORMATS}."
