"""Discovery of datasets in directories, by matching file names against the supported formats."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nichelens.data.readers.detection.format_specs import (
    CELL_BUNDLE,
    DIRECTORY_SUFFIX,
    FORMATS,
    MATRIX_MARKET,
    ZARR,
    Affixes,
    FileFormat,
    FilePattern,
    FormatRank,
)
from nichelens.data.runtime.errors import format_choices
from nichelens.data.store.filesystem import is_directory, list_directory, path_exists, walk_files

# Limits on the recursive search of a directory.
MAX_SEARCH_DEPTH = 4
MAX_DIRECTORIES_PER_LEVEL = 500
# Standard subdirectories of pipeline output, whose names do not identify a sample.
GENERIC_DIRECTORY_PATTERN = re.compile(
    r"outs|(binned|segmented)_outputs|square_\d+um|tables?|.*_(bc|feature|cell)_matri\w+"
)


@dataclass(frozen=True, eq=False)
class DataSource:
    """The files of one dataset.

    Attributes
    ----------
    format
        The detected format.
    path
        The file or directory that holds the expression matrix.
    affixes
        The prefix and suffix that the file names share.
    files
        The files by key: "counts", and the keys of the format's companion files.
    error
        The error message to raise if this source is selected, or "" if it is complete.
    """

    format: FileFormat
    path: Path
    affixes: Affixes
    files: dict[str, Path]
    error: str = ""

    @property
    def name(self) -> str:
        """The default section name, from the file name's affixes or else from the directory."""
        if self.format is not ZARR and (affix_name := "_".join(filter(None, self.affixes))) not in ("", "segmentation"):
            return affix_name
        directory = self.path if self.format is ZARR else self.path.parent
        while GENERIC_DIRECTORY_PATTERN.fullmatch(directory.name):
            directory = directory.parent
        name = directory.name.removesuffix(".zarr")
        return f"{directory.parent.name}_{name}" if re.fullmatch(r"region_R?\d+", name) else name

    def iter_files(self) -> Iterator[Path]:
        """Yield every file that the reader may open, including those within a Zarr store."""
        yield from self.files.values()
        if self.format is ZARR:
            yield from walk_files(self.path)
            if self.path.parent.name in ("tables", "table"):  # a SpatialData store
                # Without gene names, the counts come from the store's transcripts.
                for kind in ["shapes"] if is_directory(self.path / "var") else ["shapes", "labels", "points"]:
                    yield from walk_files(self.path.parent.parent / kind)


def list_sources(directory: Path) -> list[DataSource]:
    """Return the data sources directly within `directory`, without searching its subdirectories."""
    entries, matched_paths = list_entries(directory), set[Path]()
    if entries and _is_anndata_store(directory):
        return [DataSource(ZARR, directory, ("", ""), {"counts": directory})]
    sources: dict[tuple[str, int, Affixes], DataSource] = {}
    for file_format in FORMATS:
        for name, path in entries.items():
            if path not in matched_paths and (source := match_source(file_format, name, entries)):
                matched_paths.update(source.files.values() if file_format is CELL_BUNDLE else [path])
                # 10x pipelines write each matrix twice, as HDF5 and as a directory. The first is used.
                sources.setdefault((file_format.title, file_format.rank, source.affixes), source)
    return list(sources.values())


def list_entries(directory: Path) -> dict[str, Path]:
    """Return the visible entries of `directory` by name, with "/" appended to the names of directories.

    They are ordered by preference: Parquet files, other files, then directories.
    """
    try:
        paths = [path for path in list_directory(directory) if not path.name.startswith((".", "~$"))]
    except PermissionError:
        return {}
    entries = {}
    for path in paths:
        with suppress(PermissionError):  # a symbolic link into an unreadable directory
            entries[_get_entry_name(path)] = path
    sorted_names = sorted(entries, key=lambda name: (name.endswith(DIRECTORY_SUFFIX), ".parquet" not in name, name))
    return {name: entries[name] for name in sorted_names}


def _get_entry_name(path: Path) -> str:
    return path.name + DIRECTORY_SUFFIX if is_directory(path) else path.name


def match_source(file_format: FileFormat, name: str, entries: dict[str, Path]) -> DataSource | None:
    """Match the entry `name` as the matrix of `file_format`, and collect its companion files from `entries`."""
    if (affixes := file_format.counts.match_affixes(name)) is None:
        return None
    path = entries[name]
    files, error = {"counts": path}, ""
    if is_directory(path):
        matrix_sources = [source for source in list_sources(path) if source.format is MATRIX_MARKET]
        if not matrix_sources:
            return None
        files, error = dict(matrix_sources[0].files), matrix_sources[0].error

    searched_entries = entries | (list_entries(entries["spatial/"]) if "spatial/" in entries else {})
    for key, pattern in (file_format.required | file_format.optional).items():
        candidates = {
            entry: match for entry in searched_entries if entry != name and (match := pattern.match_affixes(entry))
        }
        # Files in `spatial/` need no affixes, because downloads often add a prefix to the matrix alone.
        companions = [
            entry
            for entry, entry_affixes in candidates.items()
            if entry_affixes == affixes or (entry not in entries and entry_affixes == ("", ""))
        ]
        if companions:
            files[key] = searched_entries[companions[0]]
        elif key in file_format.required:
            if file_format.requires_all_files:
                return None
            if file_format.fallback and (source := match_source(file_format.fallback, name, entries)):
                return source
            error = _describe_missing_companion(name, file_format, pattern, list(candidates))
    return DataSource(file_format, path, affixes, files, error)


def _describe_missing_companion(name: str, file_format: FileFormat, pattern: FilePattern, mismatches: list[str]) -> str:
    """Return an error message. `mismatches` are files that match `pattern` but have other affixes than `name`."""
    problem = f"{name} is {file_format.title} output, but its {pattern.display_name} is missing."
    if not mismatches:
        return f"{problem} Put both files in one directory."
    return (
        f"{problem} Files of another run or segmentation ({format_choices(mismatches)}) cannot be used. "
        "The file names must have the same prefix and suffix."
    )


def find_enclosing_source(path: Path) -> list[DataSource]:
    """Return the data source of which `path` is one file or subdirectory, as a list of at most one."""
    name = _get_entry_name(path)
    entries = list_entries(path.parent) | {name: path}
    bundles = (match_source(CELL_BUNDLE, entry, entries) for entry in entries)
    if source := next((source for source in bundles if source and path in source.files.values()), None):
        return [source]  # its matrix would otherwise be read as plain 10x output
    matches = (source for file_format in FORMATS if (source := match_source(file_format, name, entries)))
    if source := next(matches, None):
        return [source]
    if is_directory(path):
        return []
    return [source for source in list_sources(path.parent) if path in source.files.values()][:1]


def search_directory(directory: Path) -> list[DataSource]:
    """Search `directory` breadth-first. The search continues below a dataset only if that has the fallback rank."""
    all_sources: list[DataSource] = []
    level = [directory]
    for _ in range(MAX_SEARCH_DEPTH):
        sources_by_directory = {parent: list_sources(parent) for parent in level[:MAX_DIRECTORIES_PER_LEVEL]}
        all_sources += [source for sources in sources_by_directory.values() for source in sources]
        matched_paths = {source.path for source in all_sources}
        level = [
            path
            for parent, sources in sources_by_directory.items()
            if all(source.format.rank == FormatRank.FALLBACK for source in sources)
            for name, path in list_entries(parent).items()
            if name.endswith(DIRECTORY_SUFFIX) and path not in matched_paths
            if not _should_skip_directory(parent, path, sources)
        ]
    return all_sources


def _should_skip_directory(directory: Path, subdirectory: Path, sources: list[DataSource]) -> bool:
    """Return whether `subdirectory` is a non-table element of a SpatialData store, or a copy of `sources`."""
    if is_directory(directory / "tables") and directory.suffix == ".zarr":
        return subdirectory.name != "tables"
    return (
        bool(sources)
        and bool(GENERIC_DIRECTORY_PATTERN.fullmatch(subdirectory.name))
        and not subdirectory.name.endswith(("outs", "puts"))
    )


def is_zarr_group(directory: Path) -> bool:
    return path_exists(directory / ".zgroup") or path_exists(directory / "zarr.json")


def _is_anndata_store(directory: Path) -> bool:
    has_genes = is_directory(directory / "var") or directory.parent.name == "tables"  # see `add_spatialdata_counts`
    return is_zarr_group(directory) and is_directory(directory / "obs") and has_genes
