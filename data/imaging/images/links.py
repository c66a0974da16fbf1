"""The record of the original files of a linked image."""

from pathlib import Path

import numpy as np
from msgspec import Struct, field

from nichelens.data.imaging.images.source_image import SourceImage
from nichelens.data.imaging.sources import ImagePart
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.filesystem import NOT_FOUND_ERRNOS


class LinkedPart(Struct, frozen=True):
    """An `ImagePart` with an absolute path."""

    path: str = field(name="path")
    channel_names: tuple[str, ...] | None = field(name="channels")
    offset_px: tuple[int, int] = field(name="offset")


class FileState(Struct, frozen=True):
    path: str = field(name="path")
    n_bytes: int = field(name="bytes")
    modified_ns: int = field(name="modified")


class ImageLink(Struct, frozen=True):
    """The source of the first `n_levels` levels, and the state of its files when it was attached."""

    n_levels: int = field(name="levels")
    parts: tuple[LinkedPart, ...] = field(name="parts")
    files: tuple[FileState, ...] = field(name="files")

    @classmethod
    def from_image(cls, image: SourceImage, n_levels: int) -> ImageLink:
        parts = tuple(
            LinkedPart(
                str(part.pixels.absolute()), part.channel_names, (int(part.offset_px[0]), int(part.offset_px[1]))
            )
            for part in image.parts
            if not isinstance(part.pixels, np.ndarray)
        )
        paths = dict.fromkeys(path.absolute() for file in image.files for path in file.paths)
        return cls(n_levels, parts, tuple(map(_read_file_state, paths)))

    def open_source(self) -> SourceImage:
        parts = [ImagePart(Path(part.path), part.channel_names, part.offset_px) for part in self.parts]
        return SourceImage(self.parts[0].path, parts)

    def read_file_states(self) -> tuple[FileState, ...]:
        """Return the present state of `files`. Raise NichelensError if one is missing or inaccessible."""
        try:
            return tuple(_read_file_state(Path(file.path)) for file in self.files)
        except OSError as error:
            raise self.create_access_error(error) from error

    def create_access_error(self, error: OSError) -> NichelensError:
        is_missing = error.errno in NOT_FOUND_ERRNOS
        cause = "has been moved or deleted" if is_missing else f"cannot be read ({error.strerror})"
        return _create_link_error(error.filename or self.parts[0].path, cause)

    def create_change_error(self) -> NichelensError:
        """Return the error for pixels that differ from those that were attached. It names the first modified file."""
        states = zip(self.files, self.read_file_states(), strict=True)
        path = next((old.path for old, new in states if old != new), self.parts[0].path)
        return _create_link_error(path, "has changed since it was attached")


def _create_link_error(path: str, cause: str) -> NichelensError:
    """The message omits the directory, because maps show it to every user."""
    return NichelensError(
        f"The linked image file {Path(path).name} {cause}, so the image is available at low resolution only. Restore "
        "the file, or attach the image again."
    )


def _read_file_state(path: Path) -> FileState:
    status = path.stat()
    return FileState(str(path), status.st_size, status.st_mtime_ns)
