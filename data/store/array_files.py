"""Block-wise writing of `.npy` files, for arrays that need not fit in memory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedWriter
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike


class ArrayFileWriter:
    """Writes the elements of a C-ordered array to an open `.npy` file, in any order."""

    def __init__(self, file: BufferedWriter, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
        self._file, self._dtype = file, np.dtype(dtype)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": tuple(map(int, shape))}
        np.lib.format.write_array_header_1_0(file, header)
        self._header_bytes = file.tell()
        self.n_written = 0

    def write_at(self, index: int, block: np.ndarray) -> None:
        """Write `block` from the flat `index` on."""
        self._file.seek(self._header_bytes + index * self._dtype.itemsize)
        self._file.write(np.ascontiguousarray(block, self._dtype).reshape(-1).data)
        self.n_written += block.size

    def append(self, block: np.ndarray) -> None:
        """Write `block` after those that were appended before."""
        self.write_at(self.n_written, block)


@contextmanager
def create_array_file(path: Path, dtype: DTypeLike, shape: tuple[int, ...]) -> Iterator[ArrayFileWriter]:
    """Yield a writer for the new file `path`. Raise ValueError if the block does not write as many elements as fit."""
    with path.open("wb") as file:
        writer = ArrayFileWriter(file, dtype, shape)
        yield writer
    if writer.n_written != prod(shape):
        raise ValueError(f"{writer.n_written} elements were written to {path.name}, whose shape is {shape}.")


def write_blocks(path: Path, blocks: Iterable[np.ndarray], dtype: DTypeLike, shape: tuple[int, ...]) -> None:
    """Write the concatenation of `blocks`, which has `shape`, to the `.npy` file `path`."""
    with create_array_file(path, dtype, shape) as writer:
        for block in blocks:
            writer.append(block)
