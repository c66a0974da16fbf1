"""Temporary arrays that map a file if they are large, so that the operating system can page them out.

The file has no name, and is removed when the array is freed or the process is killed. It is never in the system's
temporary directory, which is often small or held in memory.
"""

import errno
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.memory import get_memory_limit_bytes

MAX_IN_MEMORY_BYTES = 500_000_000  # per array of a task, which holds several
MAX_MEMORY_FRACTION = 1 / 8  # of the memory limit, for each of the two arrays of a matrix that is being read

_scratch_directory: ContextVar[Path | None] = ContextVar("scratch_directory", default=None)


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike, directory: Path | None) -> np.ndarray:
    """Return an array of zeros. Above `MAX_IN_MEMORY_BYTES` it maps a file in `directory`, unless that is None."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if directory is None or n_bytes <= MAX_IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    file = _ScratchFile(directory)
    file.reserve_space(n_bytes)
    return file.to_array(dtype, shape)


def estimate_allocated_bytes(n_bytes: int) -> int:
    """Return the memory that `allocate_array` allocates for an array of `n_bytes`, given a directory."""
    return n_bytes if n_bytes <= MAX_IN_MEMORY_BYTES else 0


@contextmanager
def use_scratch_directory(directory: Path | None) -> Iterator[None]:
    """Let a large `ArrayBuffer` use a file in `directory` during the block. None keeps it in memory."""
    token = _scratch_directory.set(directory)
    try:
        yield
    finally:
        _scratch_directory.reset(token)


def is_file_backed(n_bytes: int) -> bool:
    """Return whether an `ArrayBuffer` of `n_bytes` is backed by a file."""
    return _scratch_directory.get() is not None and n_bytes > MAX_MEMORY_FRACTION * get_memory_limit_bytes()


class ArrayBuffer:
    """A one-dimensional array of `dtype` that grows by appending. `expected_length` is its final length, if known."""

    def __init__(self, dtype: DTypeLike, expected_length: int = 0) -> None:
        self._dtype = np.dtype(dtype)
        self._expected_bytes = expected_length * self._dtype.itemsize
        # A bytearray grows in place, whereas concatenating a list of blocks would need twice the memory.
        self._memory = bytearray()
        self._file: _ScratchFile | None = None

    def append(self, block: np.ndarray) -> None:
        data, directory = np.ascontiguousarray(block, self._dtype).data, _scratch_directory.get()
        n_bytes = max(self._expected_bytes, len(self._memory) + data.nbytes)
        if self._file is None and directory and is_file_backed(n_bytes):
            self._file = _ScratchFile(directory)
            self._file.append(self._memory)
            self._memory = bytearray()
        if self._file is None:
            self._memory += data
        else:
            self._file.append(data)

    def to_array(self) -> np.ndarray:
        """Return the writable array, once."""
        return np.frombuffer(self._memory, self._dtype) if self._file is None else self._file.to_array(self._dtype)


class _ScratchFile:
    """A temporary file in `directory`, which is open until `to_array` maps it or a write fails."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        try:
            self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        except OSError as error:
            raise self._convert_error(error) from error

    def append(self, data: bytearray | memoryview) -> None:
        with self._close_on_error():
            self._file.write(data)
            self._file.flush()

    def reserve_space(self, n_bytes: int) -> None:
        """Extend the file to `n_bytes` of zeros. A write to a mapped file on a full disk would kill the process."""
        with self._close_on_error():
            if shutil.disk_usage(self._directory).free < n_bytes:
                raise OSError(errno.ENOSPC, "The disk is full. Free some space, then try again")
            self._file.truncate(n_bytes)
            if hasattr(os, "posix_fallocate"):  # macOS and Windows lack it
                try:
                    os.posix_fallocate(self._file.fileno(), 0, n_bytes)
                except OSError as error:
                    if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # some file systems cannot reserve space
                        raise

    def to_array(self, dtype: DTypeLike, shape: tuple[int, ...] | None = None) -> np.ndarray:
        with self._file:
            return np.asarray(np.memmap(self._file, dtype, "r+", shape=shape))

    @contextmanager
    def _close_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with suppress(OSError):  # closing repeats a failed flush
                self._file.close()
            raise self._convert_error(error) from error

    def _convert_error(self, error: OSError) -> NichelensError:
        """A reader would report the `OSError` as a damaged input file."""
        return NichelensError(f"Cannot write a temporary file in {self._directory}: {error.strerror}.")
