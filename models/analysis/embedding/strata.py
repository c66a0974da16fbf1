"""Which batches can be compared with each other without removing a difference between conditions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.groups import build_groups_from_codes, compute_contingency_table

MAX_CONDITIONS_PER_BLOCK = 20  # bounds the size of a block's linear system; the smallest others are pooled
MIN_STRATUM_CELLS = 10  # fewer cells count towards the most frequent condition of their batch


@dataclass(frozen=True, eq=False)
class Strata:
    """The combinations of a batch and a condition in an experiment.

    Batches that share a condition, directly or through other batches, form a *block*. If the batches are nested in the
    conditions, each condition is a block. If they are crossed, there is one block.

    Attributes
    ----------
    stratum_codes
        The stratum of each cell. Shape (n_cells,).
    stratum_batches, stratum_conditions
        The batch and the condition of each stratum, numbered from 0 without gaps. Shape (n_strata,).
    batch_blocks
        The block of each batch. Shape (n_batches,).
    """

    stratum_codes: np.ndarray
    stratum_batches: np.ndarray
    stratum_conditions: np.ndarray
    batch_blocks: np.ndarray

    @classmethod
    def from_codes(cls, batch_codes: np.ndarray, condition_codes: np.ndarray) -> Strata:
        """Build the strata from two arrays of shape (n_cells,), in which -1 is a missing value."""
        from scipy.sparse.csgraph import connected_components

        cell_batches = _renumber_codes(batch_codes)
        sizes = _count_cells(cell_batches, condition_codes)
        batches, original_conditions = np.nonzero(sizes)
        conditions = _renumber_codes(_assign_conditions(sizes))

        links = sparse.coo_array((sizes[batches, original_conditions], (batches, conditions)))
        blocks = connected_components(sparse.block_array([[None, links], [links.T, None]]), directed=False)[1]
        batch_blocks, condition_blocks = np.split(blocks, [len(sizes)])
        ranks = pd.Series(links.sum(axis=0)).groupby(condition_blocks).rank(method="first", ascending=False)
        pooled_ranks = np.minimum(ranks.to_numpy(int), MAX_CONDITIONS_PER_BLOCK) - 1
        conditions = _renumber_codes(condition_blocks * MAX_CONDITIONS_PER_BLOCK + pooled_ranks)[conditions]

        pairs, pair_codes = np.unique([batches, conditions], axis=1, return_inverse=True)
        code_table = np.zeros(sizes.shape, np.int32)
        code_table[batches, original_conditions] = pair_codes
        return cls(code_table[cell_batches, condition_codes + 1], pairs[0], pairs[1], batch_blocks)

    @cached_property
    def block_sizes(self) -> np.ndarray:
        """The number of batches in each block."""
        return np.bincount(self.batch_blocks)

    @property
    def batch_codes(self) -> np.ndarray:
        """The batch of each cell, numbered from 0 without gaps."""
        return self.stratum_batches[self.stratum_codes]


def has_replicate_batches(batch_codes: np.ndarray, condition_codes: np.ndarray) -> bool:
    """Return whether any two batches share a condition, without which no batch effect can be estimated."""
    sizes = _count_cells(_renumber_codes(batch_codes), condition_codes)
    conditions = np.unique([np.nonzero(sizes)[0], _assign_conditions(sizes)], axis=1)[1]
    return len(np.unique(conditions)) < len(conditions)


def _count_cells(batch_codes: np.ndarray, condition_codes: np.ndarray) -> np.ndarray:
    """Return the table (n_batches, 1 + n_conditions) of cell counts, whose first column is the missing condition."""
    return compute_contingency_table(build_groups_from_codes(batch_codes), build_groups_from_codes(condition_codes + 1))


def _assign_conditions(sizes: np.ndarray) -> np.ndarray:
    """Return the column towards which each non-zero entry of a table of `_count_cells` counts.

    Cells without a condition take the most frequent one of their batch. As a condition of their own, they would link
    the batches of all conditions.
    """
    known_sizes = sizes * (np.arange(sizes.shape[1]) > 0)
    batches, conditions = np.nonzero(sizes)
    is_large = known_sizes[batches, conditions] >= MIN_STRATUM_CELLS
    return np.where(is_large, conditions, known_sizes.argmax(axis=1)[batches])


def _renumber_codes(codes: np.ndarray) -> np.ndarray:
    """Number the values of `codes`, which are at least -1, from 0 without gaps."""
    return (np.cumsum(np.bincount(codes + 1) > 0) - 1)[codes + 1]
