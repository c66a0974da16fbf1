"""File system queries that do not hide I/O errors.

`Path.exists`, `is_dir`, `is_file` and `glob` treat any OSError as "not found", so a failing network disk would look
like an empty library. These replacements raise every error except those in `NOT_FOUND_ERRNOS`.
"""

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock, Timeout

from nichelens.data.store.permissions import apply_library_mode, find_read_only_library, require_writable

NOT_FOUND_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
LOCK_RETRY_DELAY_S = 0.002


def path_exists(path: Path) -> bool:
    return _get_file_type(path) is not None


def is_directory(path: Path) -> bool:
    return _get_file_type(path) == stat.S_IFDIR


def is_regular_file(path: Path) -> bool:
    return _get_file_type(path) == stat.S_IFREG


def list_directory(directory: Path, pattern: str = "*") -> list[Path]:
    """Return the sorted entries whose names match the glob `pattern`. Empty if `directory` does not exist."""
    try:
        return sorted(path for path in directory.iterdir() if fnmatchcase(path.name, pattern))
    except OSError as error:
        if error.errno in NOT_FOUND_ERRNOS:
            return []
        raise


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield every file below `directory`, recursively. Symbolic links are yielded, not followed."""

    def raise_unless_not_found(error: OSError) -> None:
        if error.errno not in NOT_FOUND_ERRNOS:
            raise error

    for parent, _, names in directory.walk(on_error=raise_unless_not_found):
        yield from (parent / name for name in names)


def get_directory_size(directory: Path) -> int:
    """Return the total size in bytes of the files below `directory` that this user may list."""
    total_bytes = 0
    with suppress(FileNotFoundError, PermissionError), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_dir(follow_symlinks=False):
                    total_bytes += get_directory_size(Path(entry))
                else:
                    total_bytes += entry.stat().st_size  # for a symbolic link, the size of its target
    return total_bytes


def _get_file_type(path: Path) -> int | None:
    try:
        return stat.S_IFMT(path.stat().st_mode)
    except UnicodeEncodeError as error:
        if (encoding := sys.getfilesystemencoding()) == "utf-8":  # a lone surrogate, which no file name contains
            return None
        message = f"The locale's encoding ({encoding}) cannot represent this path without PYTHONUTF8=1"
        raise OSError(errno.EILSEQ, message, str(path)) from error
    except ValueError:  # a null byte, which no file name contains
        return None
    except OSError as error:
        if error.errno in NOT_FOUND_ERRNOS:
            return None
        raise


def make_directory(directory: Path) -> None:
    """Create `directory` and its missing parents with the library's mode, whatever the umask."""
    if not is_directory(directory):
        make_directory(directory.parent)
        require_writable(directory.parent)
        directory.mkdir(exist_ok=True)
        apply_library_mode(directory)


def is_locked(path: Path) -> bool:
    """Return whether a running process holds the lock file `path`. A lock is released when its process dies.

    In a read-only library no lock can be tested, and none counts as held.
    """
    if not path_exists(path) or find_read_only_library(path.parent):
        return False
    try:
        # Retry once, because the holder may be another process that is running this same check.
        with FileLock(path).acquire(timeout=LOCK_RETRY_DELAY_S, poll_interval=LOCK_RETRY_DELAY_S):
            return False
    except Timeout:
        return True
