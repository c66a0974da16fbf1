"""Stored masks of imported cells, and the conversion of per-cell values between the passing cells and all cells."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from nichelens.data.core.columns import Column, infer_column_kind
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.store.atomic_io import read_mapped_array, stage_file, translate_read_errors
from nichelens.data.store.filesystem import make_directory


def write_cell_mask(directory: Path, mask: np.ndarray) -> str:
    """Store a boolean `mask` in `directory`, and return its fingerprint."""
    bits = np.packbits(mask)
    fingerprint = compute_digest(bits)
    make_directory(directory)
    with stage_file(directory / f"{fingerprint}.npy") as temporary_path:
        np.save(temporary_path, bits)
    return fingerprint


def read_cell_mask(directory: Path, fingerprint: str, n_cells: int) -> np.ndarray:
    """Return a stored boolean mask of shape (n_cells,). Raise NichelensError if its file is missing or corrupt."""
    path = directory / f"{fingerprint}.npy"
    bits = read_mapped_array(path)
    with translate_read_errors(path):
        if compute_digest(bits) != fingerprint:
            raise ValueError("its content does not match its name")
    return np.unpackbits(bits, count=n_cells).view(bool)


@dataclass(frozen=True, eq=False)
class PassMask:
    """The imported cells that pass a filter.

    Attributes
    ----------
    fingerprint
        The hash of `is_passing`.
    is_passing
        Boolean, shape (n_imported,).
    """

    fingerprint: str
    is_passing: np.ndarray

    @cached_property
    def indices(self) -> np.ndarray:
        """The ascending indices of the passing cells among the imported ones."""
        return np.flatnonzero(self.is_passing)

    def subset_series(self, values: pd.Series) -> pd.Series:
        """Return the `values` of the passing cells, without the categories that only excluded cells have."""
        subset = values.iloc[self.indices].reset_index(drop=True)
        if isinstance(subset.dtype, pd.CategoricalDtype):
            is_used = np.bincount(subset.cat.codes + np.int32(1), minlength=len(subset.dtype.categories) + 1)[1:] > 0
            return subset if is_used.all() else subset.cat.set_categories(subset.dtype.categories[is_used])
        return subset

    def expand_array(self, values: np.ndarray, fill_value: float | bool = np.nan) -> np.ndarray:
        """Return `values`, which has one row per passing cell, with a row of `fill_value` for each excluded cell."""
        shape = len(self.is_passing), *values.shape[1:]
        expanded = np.full(shape, fill_value, np.result_type(values.dtype, fill_value))
        expanded[self.indices] = values
        return expanded

    def expand_series(self, values: pd.Series, previous: pd.Series | None = None) -> pd.Series:
        """Return one value per imported cell, given the `values` of the passing cells.

        An excluded cell retains its value in `previous`, which has one per imported cell. It gets a missing value if
        `previous` is None or a column of another kind.
        """
        values = values.set_axis(self.indices)
        if previous is None or infer_column_kind(previous) != infer_column_kind(values):
            values = values.astype("boolean") if values.dtype == bool else values
            return values.reindex(pd.RangeIndex(len(self.is_passing)))
        retained = previous[~self.is_passing]
        if isinstance(values.dtype, pd.CategoricalDtype) or isinstance(retained.dtype, pd.CategoricalDtype):
            values, retained = _unify_categories(values.astype("category"), retained.astype("category"))
        return pd.concat([values, retained]).sort_index().reset_index(drop=True)


def _unify_categories(values: pd.Series, retained: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Give both series one dtype. A category that occurs only in `retained` keeps its index, and so its colour."""
    if values.cat.categories.inferred_type != retained.cat.categories.inferred_type:
        values, retained = values.cat.rename_categories(str), retained.cat.rename_categories(str)
    categories, missing_names = (
        values.cat.categories.tolist(),
        set(retained.dropna().unique()) - {*values.cat.categories},
    )
    for index, name in enumerate(retained.cat.categories):
        if name in missing_names:
            categories.insert(index, name)
    is_ordered = values.cat.ordered
    return values.cat.set_categories(categories, is_ordered), retained.cat.set_categories(categories, is_ordered)


@lru_cache(maxsize=32)
def open_pass_mask(directory: Path, fingerprint: str, n_imported: int) -> PassMask:
    """Return a stored mask of passing cells, which all snapshots in this process share."""
    return PassMask(fingerprint, read_cell_mask(directory, fingerprint, n_imported))


def subset_column(column: Column, mask: PassMask) -> Column:
    """Return a column of the imported cells as a column of the passing cells. Its values load on first use."""
    fingerprint = compute_digest(column.fingerprint, mask.fingerprint)
    return replace(column, fingerprint=fingerprint, load_series=lambda: mask.subset_series(column.series))


@lru_cache(maxsize=256)
def expand_column(column: Column, mask: PassMask) -> Column:
    """Return a column of the passing cells as a column of the imported cells, with missing values for the others."""
    fingerprint = compute_digest(column.fingerprint, "expanded")
    return replace(column, fingerprint=fingerprint, load_series=lambda: mask.expand_series(column.series))
