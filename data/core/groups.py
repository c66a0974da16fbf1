"""Partitions of cells into named groups, such as sections, cell types, replicates or conditions."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from nichelens.data.runtime.hashing import DIGEST_LENGTH

MISSING_GROUP_NAME = "(missing)"  # names the group of cells without a value, where every cell must be in a group


@dataclass(frozen=True, eq=False)
class Groups:
    """An assignment of each cell to at most one group, like a `pandas.Categorical`.

    Attributes
    ----------
    codes
        Each cell's index into `names`, or -1 for a cell that is in no group. Shape (n_cells,).
    names
        The name of each group.
    """

    codes: np.ndarray
    names: tuple[str, ...]

    @classmethod
    def from_single_group(cls, n_cells: int, name: str = "all") -> Groups:
        """Return a partition in which all cells form one group."""
        return cls(np.zeros(n_cells, np.int32), (name,))

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the codes and names."""
        hasher = hashlib.sha256(np.ascontiguousarray(self.codes, np.int32).data)
        hasher.update(json.dumps(self.names).encode())
        return hasher.hexdigest()[:DIGEST_LENGTH]

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of cells in each group."""
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self))

    def iter_members(self) -> Iterator[np.ndarray]:
        """Yield the ascending cell indices of each group, in the order of `names`."""
        ungrouped_count = len(self.codes) - self.sizes.sum()
        codes = self.codes.astype(np.int16) if len(self) < 2**15 else self.codes  # NumPy radix-sorts 16-bit integers
        cell_indices = np.argsort(codes, kind="stable")[ungrouped_count:]
        return iter(np.split(cell_indices, np.cumsum(self.sizes)[:-1]))

    def to_indicator_matrix(self) -> sparse.csr_array:
        """Return the one-hot membership matrix, shape (n_groups, n_cells)."""
        cell_indices = np.flatnonzero(self.codes >= 0)
        coordinates = self.codes[cell_indices], cell_indices
        return sparse.csr_array((np.ones(len(cell_indices)), coordinates), (len(self), len(self.codes)))


def build_groups_from_codes(codes: np.ndarray, n_groups: int | None = None) -> Groups:
    """Return groups named "0", "1" and so on. By default `n_groups` is the largest code plus one."""
    return Groups(codes, tuple(map(str, range(n_groups or codes.max() + 1))))


def mask_groups(groups: Groups, mask: np.ndarray) -> Groups:
    """Return the same groups, without the cells for which the boolean `mask` is False."""
    return Groups(np.where(mask, groups.codes, -1).astype(np.int32), groups.names)


def select_groups(groups: Groups, names: list[str]) -> Groups:
    """Return only the groups in `names`, in that order. The cells of other groups get the code -1."""
    new_codes = np.full(len(groups) + 1, -1, np.int32)  # the extra last entry maps -1 to itself
    new_codes[[groups.names.index(name) for name in names]] = np.arange(len(names))
    return Groups(new_codes[groups.codes], tuple(names))


def combine_groups(*partitions: Groups | None) -> np.ndarray:
    """Compute the interaction of several partitions of the same cells.

    Parameters
    ----------
    partitions
        The partitions to combine. None is skipped, and the code -1 counts as a group.

    Returns
    -------
    Each cell's code among the combinations of groups that occur, numbered from 0 without gaps. Shape (n_cells,).
    """
    codes = np.zeros(1, np.int64)
    for partition in partitions:
        if partition is not None:
            codes = codes * (len(partition) + 1) + partition.codes + 1
            # Counting is faster than sorting, unless the codes are sparse.
            if codes.max() > 4 * len(codes):
                codes = np.unique(codes, return_inverse=True)[1]
            else:
                codes = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
    return codes


def compute_contingency_table(rows: Groups, columns: Groups) -> np.ndarray:
    """Return the number of cells in each pair of groups, shape (len(rows), len(columns))."""
    width = len(columns) + 1  # row 0 and column 0 collect the cells with the code -1
    flat_indices = (rows.codes + np.int64(1)) * width + columns.codes + 1
    return np.bincount(flat_indices, minlength=(len(rows) + 1) * width).reshape(-1, width)[1:, 1:]
