"""Set the file modes in a library, and detect a read-only one.

A library is private to its owner unless its directory is shared with a group.
"""

import logging
import os
import stat
from contextlib import suppress
from pathlib import Path

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.paths import LibraryPaths

READ_WRITE_BITS = 0o666
GROUP_AND_OTHER_BITS = stat.S_IRWXG | stat.S_IRWXO

log = logging.getLogger(__name__)


def get_directory_mode(library_directory: Path) -> int:
    """Return the mode for the library's directories.

    A library is shared if its directory has the setgid bit and grants nothing to others, as mode 2770 does.
    """
    mode = library_directory.stat().st_mode
    is_shared = mode & stat.S_ISGID and mode & stat.S_IRWXG and not mode & stat.S_IRWXO
    return stat.S_IRWXU | (mode & (stat.S_ISGID | stat.S_IRWXG) if is_shared else 0)


def get_file_mode(library_directory: Path) -> int:
    return get_directory_mode(library_directory) & READ_WRITE_BITS


def get_umask(library_directory: Path) -> int:
    """Return the umask for a process that writes only inside the library."""
    return ~get_directory_mode(library_directory) & 0o777


def apply_library_mode(path: Path) -> None:
    """Give a new file or directory tree the mode of its library. Outside a library, do nothing."""
    if library_directory := find_library_directory(path.absolute().parent):
        with suppress(OSError):  # the file system has no modes, which `restrict_library` reports
            _set_tree_mode(path, get_directory_mode(library_directory))


def find_library_directory(directory: Path) -> Path | None:
    """Return the directory of the library that is or contains `directory`, or None."""
    for candidate in directory.absolute(), *directory.absolute().parents:
        with suppress(FileNotFoundError):
            LibraryPaths(candidate).marker.stat()
            return candidate
    return None


def find_read_only_library(directory: Path) -> Path | None:
    """Return the directory of the library that is or contains `directory` if this user cannot write to it, or None."""
    if os.access(directory, os.W_OK) or not (library_directory := find_library_directory(directory)):
        return None
    paths = LibraryPaths(library_directory)
    return None if any(os.access(path, os.W_OK) for path in (paths.root, paths.datasets)) else library_directory


def require_writable(directory: Path) -> None:
    """Raise NichelensError if `directory` belongs to a read-only library."""
    if library_directory := find_read_only_library(directory):
        raise NichelensError(
            f"The library at {library_directory} is read-only, so nothing can be changed or stored in it. "
            "Copy it to a writable directory, and use the copy."
        )


def restrict_library(library_directory: Path) -> None:
    """Remove all permission bits beyond the library's mode, which a permissive umask may have left.

    The directory may also hold the user's unrelated files. Those are never changed, and then neither is the directory.
    """
    if os.name != "posix":
        return
    mode = get_directory_mode(library_directory)
    excess_bits = GROUP_AND_OTHER_BITS & ~mode
    entry_names = {path.name for path in LibraryPaths(library_directory).list_entries()}
    names = {path.name for path in library_directory.iterdir()}
    paths = [library_directory / name for name in sorted(names & entry_names)]
    if all(name in entry_names or name.startswith(".") for name in names):
        paths.insert(0, library_directory)
    for path in paths:
        try:
            status = path.stat()
            if not status.st_mode & excess_bits or status.st_uid != os.geteuid():
                continue
            _set_mode(path, mode)
            if path.stat().st_mode & excess_bits:
                raise OSError("its file system ignores modes")
            if path != library_directory:
                _set_tree_mode(path, mode)
        except FileNotFoundError:  # removed by another process
            continue
        except OSError as error:
            log.warning("Cannot restrict %s to mode %o (%s). Other users may be able to read it.", path, mode, error)
            return


def _set_tree_mode(path: Path, directory_mode: int) -> None:
    if _set_mode(path, directory_mode):
        for child in path.iterdir():
            # Another process may remove a file or be its owner. A symbolic link may point out of the library.
            with suppress(FileNotFoundError, PermissionError):
                if not stat.S_ISLNK(child.lstat().st_mode):
                    _set_tree_mode(child, directory_mode)


def _set_mode(path: Path, directory_mode: int) -> bool:
    """Set the mode of `path`, without execute bits for a file. Return whether it is a directory."""
    is_directory = stat.S_ISDIR(path.stat().st_mode)
    path.chmod(directory_mode if is_directory else directory_mode & READ_WRITE_BITS)
    return is_directory
