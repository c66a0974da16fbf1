"""Atomic writes of files and directories, and reads that detect corrupt files.

Data is written under a temporary name, flushed and then renamed, so a reader never sees a partial file. A directory
also gets an inventory with the size and CRC-32 of each file.
"""

import errno
import json
import os
import shutil
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.filesystem import (
    NOT_FOUND_ERRNOS,
    is_directory,
    is_locked,
    is_regular_file,
    list_directory,
    make_directory,
    path_exists,
)
from nichelens.data.store.permissions import apply_library_mode, find_library_directory, require_writable
from nichelens.data.store.temporary_paths import create_temporary_path, remove_abandoned_paths

STAGING_PREFIX = ".staging-"  # starts the name of a temporary directory
INVENTORY_FILE = "inventory.json"
DEFAULT_MAX_CHECKSUM_BYTES = 8 * 2**20  # larger files take too long to read whenever a result is opened
CHECKSUM_BLOCK_BYTES = 2**20
MIN_FREE_BYTES = 2**20  # a write that fails with less free space is reported as a full disk
# Windows refuses to rename what any process has open, such as a polling page or a virus scanner.
IN_USE_TIMEOUT_S = 5 if sys.platform == "win32" else 0
IN_USE_RETRY_DELAY_S = 0.02


class FileChecksum(msgspec.Struct, frozen=True):
    """The entry of one file in a directory's inventory."""

    n_bytes: int = msgspec.field(name="bytes")
    crc32: int = msgspec.field(name="crc32")


@contextmanager
def stage_file(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which atomically replaces `target` if the block succeeds."""
    require_writable(target.parent)
    if not find_library_directory(target.parent):  # a library has its own housekeeping
        remove_abandoned_paths(target.parent)
    temporary_path = create_temporary_path(target)
    try:
        with _detect_full_disk(target.parent):
            yield temporary_path
            _flush_file(temporary_path)
            apply_library_mode(temporary_path)
            _retry_while_in_use(lambda: temporary_path.replace(target))
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def stage_directory(target: Path) -> Iterator[Path]:
    """Yield an empty directory, which gets an inventory and is renamed to `target` if the block succeeds."""
    with create_scratch_directory(target.parent) as staging_directory:
        yield staging_directory
        files = [path for path in staging_directory.iterdir() if is_regular_file(path)]
        with ThreadPoolExecutor(1) as pool:  # computes the checksums while fsync blocks
            flushes = pool.map(_flush_file, files)
            inventory = {path.name: FileChecksum(path.stat().st_size, _compute_checksum(path)) for path in files}
            list(flushes)
        write_json(staging_directory / INVENTORY_FILE, to_json_value(inventory))
        apply_library_mode(staging_directory)
        rename_directory(staging_directory, target)


@contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty temporary directory in `parent`.

    It is removed after the block or, if the process is killed, by a later `remove_abandoned_staging`.
    """
    require_writable(parent)
    remove_abandoned_staging(parent)
    directory = parent / (STAGING_PREFIX + uuid.uuid4().hex)
    lock_path = directory.with_name(directory.name + ".lock")
    try:
        with _detect_full_disk(parent), FileLock(lock_path):
            apply_library_mode(lock_path)
            make_directory(directory)
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        lock_path.unlink(missing_ok=True)


def remove_abandoned_staging(parent: Path) -> None:
    """Remove the temporary directories in `parent` whose process has died."""
    for directory in list_directory(parent, STAGING_PREFIX + "*"):
        lock_path = directory.with_name(directory.name + ".lock")
        if is_directory(directory) and not is_locked(lock_path):
            shutil.rmtree(directory, ignore_errors=True)
            lock_path.unlink(missing_ok=True)


def remove_directory(directory: Path) -> None:
    """Remove `directory` atomically, if it exists.

    It is first renamed to a temporary name, so `remove_abandoned_staging` finishes the removal after a crash.
    """
    temporary_directory = directory.with_name(STAGING_PREFIX + uuid.uuid4().hex)
    with suppress(FileNotFoundError):
        rename_directory(directory, temporary_directory)
        shutil.rmtree(temporary_directory, ignore_errors=True)


def rename_directory(directory: Path, target: Path) -> None:
    """Rename `directory` to `target`. On Windows, wait until no process has one of its files open."""
    _retry_while_in_use(lambda: directory.rename(target))


def get_directory_signature(directory: Path) -> tuple[tuple[str, int, int], ...]:
    """Return the name, size and modification time of each entry, as a cache key. Empty if `directory` is missing."""
    try:
        with os.scandir(directory) as entries:
            return tuple((entry.name, entry.stat().st_size, entry.stat().st_mtime_ns) for entry in entries)
    except FileNotFoundError, NotADirectoryError:
        return ()


def find_corrupt_file(
    directory: Path, *, max_checksum_bytes: int | None = DEFAULT_MAX_CHECKSUM_BYTES, mutable_files: Container[str] = ()
) -> Path | None:
    """Verify a directory against the inventory that `stage_directory` wrote.

    Parameters
    ----------
    directory
        The directory to verify. One without an inventory passes.
    max_checksum_bytes
        Larger files are verified by their size only. None verifies the checksum of every file.
    mutable_files
        The names of files that may have changed, which are skipped.

    Returns
    -------
    The first file that is missing or differs, or None.
    """
    path = directory / INVENTORY_FILE
    if not path_exists(path):
        return None
    try:
        for name, expected in msgspec.json.decode(path.read_bytes(), type=dict[str, FileChecksum]).items():
            path = directory / name
            if name not in mutable_files and not _matches_checksum(path, expected, max_checksum_bytes):
                return path
    except FileNotFoundError, ValueError:
        return path if path_exists(directory) else None  # another process may have just removed the directory
    return None


def to_json_value(value: Any) -> Any:
    """Convert records and NumPy values to the built-in types that JSON can hold."""
    return msgspec.to_builtins(value, enc_hook=_convert_numpy_value)


def write_json(path: Path, value: Any) -> None:
    """Write a JSON value, which may contain NumPy values, to `path` atomically."""
    with stage_file(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=1, default=_convert_numpy_value), encoding="utf-8")


def read_json(path: Path) -> Any:
    with translate_read_errors(path):
        return json.loads(_retry_while_in_use(path.read_bytes))


def read_mapped_array(path: Path) -> np.ndarray:
    """Return a read-only memory map of a `.npy` file, whose pages all processes share."""
    with translate_read_errors(path):
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Raise a NichelensError that names `path` if the block finds that file missing or corrupt.

    Other I/O errors, such as a network failure, say nothing about the file and are raised as OSError.
    """
    try:
        yield
    except (OSError, ValueError, EOFError) as error:
        # Arrow reports corrupt data as an OSError without an errno.
        if isinstance(error, OSError) and error.errno not in (None, *NOT_FOUND_ERRNOS):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise NichelensError(
            f"The library file {path} is missing or damaged ({error}). Restore it from a backup, "
            "or run `nichelens check --repair` and add or compute it again."
        ) from error


@contextmanager
def _detect_full_disk(directory: Path) -> Iterator[None]:
    """Raise ENOSPC if the block fails on a full disk, which NumPy, Arrow and HDF5 each report differently.

    This must run before the temporary files are removed, because that frees space again.
    """
    try:
        yield
    except (OSError, RuntimeError) as error:
        is_preallocation_error = "Not enough free space" in str(error)  # NumPy preallocates large arrays
        if is_preallocation_error or (is_directory(directory) and shutil.disk_usage(directory).free < MIN_FREE_BYTES):
            raise OSError(errno.ENOSPC, "The disk is full. Free some space, then try again", str(directory)) from error
        raise


def _retry_while_in_use[T](operation: Callable[[], T]) -> T:
    deadline = time.monotonic() + IN_USE_TIMEOUT_S
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return operation()
        time.sleep(IN_USE_RETRY_DELAY_S)
    return operation()


def _matches_checksum(path: Path, expected: FileChecksum, max_checksum_bytes: int | None) -> bool:
    if path.stat().st_size != expected.n_bytes:
        return False
    is_too_large = max_checksum_bytes is not None and expected.n_bytes > max_checksum_bytes
    return is_too_large or _compute_checksum(path) == expected.crc32


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(CHECKSUM_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _flush_file(path: Path) -> None:
    # Without fsync, a power failure can leave a renamed but empty file.
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _convert_numpy_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"A value of type {type(value).__name__} cannot be stored as JSON.")
