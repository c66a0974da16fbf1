"""Lookup of the files of one imaging source, with a record of every file and of every problem."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nichelens.data.imaging.sources import ImageSource, ImagingSource, OutlineSource, SourceCells, TranscriptSource
from nichelens.data.readers.common.files import check_path_permitted, is_path_permitted
from nichelens.data.readers.detection.format_specs import Affixes, FilePattern
from nichelens.data.readers.detection.sources import list_entries
from nichelens.data.readers.imaging.table_streams import Columns
from nichelens.data.runtime.errors import NichelensError, format_error
from nichelens.data.store.filesystem import is_directory, walk_files

NO_AFFIXES = ("", "")


@dataclass(eq=False)
class SourceFiles:
    """The directory of one source.

    Attributes
    ----------
    affixes
        The prefix and suffix of the source's file names.
    known_files
        The files that format detection found, as in `DataSource.files`.
    accepts_plain_names
        Whether files without affixes belong to this source, as the images do after a second segmentation.
    permitted_directories
        If given, a file outside these directories is a problem, and is not opened.
    """

    directory: Path
    affixes: Affixes = NO_AFFIXES
    known_files: dict[str, Path] = field(default_factory=dict)
    accepts_plain_names: bool = True
    permitted_directories: Sequence[Path] | None = None
    paths: list[Path] = field(default_factory=list, init=False)
    problems: list[str] = field(default_factory=list, init=False)

    def is_permitted(self, path: Path) -> bool:
        return self.permitted_directories is None or is_path_permitted(path, self.permitted_directories)

    def register_path(self, path: Path) -> Path:
        """Check that `path` may be read, add it to `paths`, and return it."""
        check_path_permitted(path, self.permitted_directories)
        self.paths.append(path)
        return path

    def register_store(self, path: Path) -> Path:
        """Register a file or a Zarr group, and the symbolic links within it."""
        self.register_path(path)
        for file in filter(Path.is_symlink, walk_files(path)):
            self.register_path(file)
            if self.permitted_directories is not None and is_directory(file):  # it could hide further links
                raise NichelensError(f"{path.name} has a link to a directory, {file.name}. Copy its content.")
        return path

    def find_file(self, pattern: FilePattern, *directories: Path, is_per_segmentation: bool = False) -> Path | None:
        """Return the first match of `pattern` in `directories` (by default `directory`), preferring equal affixes.

        A file that `is_per_segmentation` has cell ids, so it must have the affixes of the source.
        """
        is_plain_accepted = self.accepts_plain_names and not is_per_segmentation
        listings = [list_entries(directory) for directory in directories or [self.directory]]
        for affixes in dict.fromkeys([self.affixes, NO_AFFIXES] if is_plain_accepted else [self.affixes]):
            for entries in listings:
                for name, path in entries.items():
                    if pattern.match_affixes(name) == affixes:
                        return self.register_path(path)
        return None

    def find_cell_table(self, pattern: FilePattern, key: str = "cells") -> Path | None:
        """Return the file that the dataset reader reads as `key`, or else the match of `pattern`."""
        if key in self.known_files:
            return self.register_path(self.known_files[key])
        return self.find_file(pattern, is_per_segmentation=True)

    def select_transcript_columns(self, path: Path, pattern: FilePattern, columns: Columns) -> Columns:
        """Return `columns`, without the cell ids if `path` is the file of another segmentation."""
        is_own_file = path.parent == self.directory and pattern.match_affixes(path.name) == self.affixes
        return {key: column for key, column in columns.items() if is_own_file or key != "cell"}

    def read_part[T](self, description: str, read: Callable[[], T]) -> T | None:
        """Return the result of `read`. If the part is unreadable, record a problem and return None."""
        try:
            return read()
        except (NichelensError, PermissionError) as error:
            self.problems.append(f"Skipped {description}. {format_error(error)}")
            return None

    def build_source(
        self,
        format_name: str,
        read_cells: Callable[[], SourceCells] | None,
        images: Iterable[ImageSource | None] = (),
        outlines: Iterable[OutlineSource | None] = (),
        transcripts: TranscriptSource | None = None,
        slide_name: str = "",
    ) -> ImagingSource:
        """Assemble the source from the parts that are not None."""
        return ImagingSource(
            format_name,
            self.directory,
            read_cells,
            tuple(filter(None, images)),
            tuple(filter(None, outlines)),
            transcripts,
            slide_name,
            tuple(dict.fromkeys(self.problems)),
            tuple(dict.fromkeys(self.paths)),
        )
