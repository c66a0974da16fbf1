"""The options with which images, outlines and transcripts are attached, as commands, Python and jobs pass them."""

import math
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, field

from nichelens.data.core.attachments import PART_GROUPS
from nichelens.data.core.imported_dataset import ImportedSource
from nichelens.data.runtime.errors import NichelensError, format_choices


class AttachOptions(Struct, frozen=True, kw_only=True):
    """What to attach, and how.

    Attributes
    ----------
    skip
        The `PART_GROUPS` to leave out.
    is_linked
        Whether images stay in their files, instead of being copied into the library.
    sections
        The sections that the files show. By default, their cells identify them.
    name
        The name of a single image.
    matrix, landmarks
        The path of a file that aligns a single image.
    matrix_rows
        The matrix itself, in place of its file.
    pixel_size
        The size of a single image's pixels, or with `matrix` of the unit that it maps to, in the dataset's unit.
    """

    skip: tuple[str, ...] = field(default=(), name="skip")
    is_linked: bool = field(default=False, name="link")
    sections: tuple[str, ...] = field(default=(), name="sections")
    name: str | None = field(default=None, name="name")
    matrix: str | None = field(default=None, name="matrix")
    matrix_rows: list[list[float]] | None = field(default=None, name="matrix_rows")
    landmarks: str | None = field(default=None, name="landmarks")
    pixel_size: float | None = field(default=None, name="pixel_size")

    def __post_init__(self) -> None:
        if unknown_names := [name for name in self.skip if name not in PART_GROUPS]:
            raise NichelensError(f"skip={unknown_names[0]!r} must be one of {format_choices(PART_GROUPS)}.")
        if self.pixel_size is not None and not 0 < self.pixel_size < math.inf:
            raise NichelensError(f"The pixel size must be a positive number, not {self.pixel_size}.")
        if self.landmarks and (self.matrix or self.matrix_rows or self.pixel_size):
            raise NichelensError("Landmarks determine the whole alignment, so give no matrix or pixel size with them.")

    @property
    def has_alignment(self) -> bool:
        return bool(self.matrix or self.matrix_rows or self.landmarks or self.pixel_size)

    @property
    def alignment_paths(self) -> list[Path]:
        return [Path(path).expanduser() for path in (self.matrix, self.landmarks) if path]


class AttachArguments(Struct, frozen=True, kw_only=True):
    """The arguments of a job that attaches either the files at `path`, or those beside `imported_sources`.

    Attributes
    ----------
    permitted_directories
        The job refuses to read or link a file outside these directories.
    retains_uploads
        Whether the uploads that hold the files are still needed afterwards.
    """

    dataset_id: str = field(name="dataset")
    path: str | None = field(default=None, name="path")
    imported_sources: tuple[ImportedSource, ...] = field(default=(), name="sources")
    options: AttachOptions = field(default_factory=AttachOptions, name="options")
    permitted_directories: tuple[str, ...] = field(default=(), name="permitted")
    retains_uploads: bool = field(default=False, name="retain")

    @property
    def paths(self) -> list[str]:
        """The paths that the job starts reading from."""
        paths = self.path, self.options.matrix, self.options.landmarks
        return [*filter(None, paths), *(source.path for source in self.imported_sources)]


def parse_skipped_groups(names: str | Sequence[str]) -> tuple[str, ...]:
    """Return `AttachOptions.skip` for one or several names, of which "all" stands for every group."""
    names = (names,) if isinstance(names, str) else tuple(names)
    return PART_GROUPS if "all" in names else names
