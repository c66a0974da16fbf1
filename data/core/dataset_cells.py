"""The base class of `Dataset`: its identity, its cells under the filter, and its current results."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol, Self, Unpack

import numpy as np
import pandas as pd

from nichelens.data.core.arrays import DatasetArrays
from nichelens.data.core.cell_filters import CellFilter, find_cell_filter
from nichelens.data.core.cell_masks import PassMask, open_pass_mask
from nichelens.data.core.filtered_arrays import open_filtered_arrays
from nichelens.data.core.manifest import Manifest, ManifestChanges
from nichelens.data.core.provides import Provides
from nichelens.data.core.results import Result
from nichelens.data.core.selections import Selection, read_selection, write_selection
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.store.paths import DatasetPaths, LibraryPaths


class ResultStore(Protocol):
    """The look-ups of files and results that a dataset needs from its library."""

    @property
    def paths(self) -> LibraryPaths: ...

    def get_result(self, key: str) -> Result | None: ...

    def get_provides(self, key: str) -> Provides: ...


@dataclass(frozen=True, eq=False)
class DatasetCells:
    """The fields of a `Dataset`, and the methods that read neither a column nor a gene.

    Attributes
    ----------
    library
        The library that holds the dataset and its results.
    manifest
        The dataset's description and all of its mutable state.
    is_deleted
        Whether the dataset is in the trash.
    unsaved_columns
        The encoded columns that `with_columns` added and that have no file yet, by fingerprint. A new gene table
        is stored in the same way.
    filtered_source
        The filtered snapshot whose `unfiltered` this one is, if any.
    """

    library: ResultStore
    manifest: Manifest
    is_deleted: bool = False
    unsaved_columns: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    filtered_source: DatasetCells | None = None

    @property
    def id(self) -> str:
        return self.manifest.id

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def paths(self) -> DatasetPaths:
        return self.library.paths.get_dataset_paths(self.id, is_deleted=self.is_deleted)

    @property
    def directory(self) -> Path:
        return self.paths.root

    @property
    def _arrays(self) -> DatasetArrays:
        return open_filtered_arrays(self.directory, self.pass_mask)

    # Cell filter

    @property
    def cell_filter(self) -> CellFilter | None:
        return self.manifest.cell_filter

    @property
    def filter_fingerprint(self) -> str | None:
        """The hash of the mask of the passing cells, or None if no cell is excluded."""
        return self.cell_filter.fingerprint if self.cell_filter else None

    @cached_property
    def pass_mask(self) -> PassMask | None:
        """The passing cells among the imported ones, or None if no cell is excluded."""
        fingerprint = self.filter_fingerprint
        return open_pass_mask(self.paths.filters, fingerprint, self.manifest.n_cells) if fingerprint else None

    @cached_property
    def unfiltered(self) -> Self:
        """A snapshot of all imported cells, for reading only.

        It has the same `columns`, in which an excluded cell has no computed value. It has no other part of a result.
        """
        return replace(self.with_filter(None), filtered_source=self) if self.filter_fingerprint else self

    def with_filter(self, fingerprint: str | None) -> Self:
        """Return an unsaved snapshot with a filter that the dataset has had, or with all cells for None.

        Results of other cells are not current in it. Raise NichelensError if the dataset never had that filter.
        """
        if fingerprint == self.filter_fingerprint:
            return self
        cell_filter = find_cell_filter(self.paths, fingerprint) if fingerprint else None
        if fingerprint and cell_filter is None:
            raise NichelensError(f"The library no longer has the cell filter under which {self.name} was analysed.")
        dataset = replace(self.with_manifest(cell_filter=cell_filter, current_results={}), filtered_source=None)
        return dataset.with_results(self.manifest.current_results)

    def with_filter_of(self, result: Result) -> Self:
        """Return a snapshot of the cells that `result` read from this dataset, as its own or as a reference."""
        return self.with_filter(result.metadata.filter_fingerprints.get(self.id))

    def matches_filter(self, result: Result) -> bool:
        """Return whether a result of this dataset was computed from the cells of this snapshot."""
        return result.filter_fingerprint == self.filter_fingerprint or not result.depends_on_cells

    def describe_cell_count(self) -> str:
        """Return the number of cells, as in "9,000 of 10,000 cells" if the filter excludes any."""
        total = format_count(self.manifest.n_cells, self.manifest.observation_type.removesuffix("s"))
        return f"{self.n_cells:,} of {total}" if self.filter_fingerprint else total

    def describe_filter(self, *, include_name: bool = False) -> str:
        """Return the methods text on the excluded cells, or "" if the dataset has no filter."""
        noun, name = self.manifest.observation_type.removesuffix("s"), self.name if include_name else None
        return self.cell_filter.describe_methods(noun, name) if self.cell_filter else ""

    # Cells

    @property
    def n_cells(self) -> int:
        return self.cell_filter.n_passing if self.cell_filter else self.manifest.n_cells

    @property
    def cell_ids(self) -> pd.Index:
        return self._arrays.cell_ids

    def get_embedding(self, name: str) -> np.ndarray:
        """Return one of the imported embeddings in `manifest.embedding_names`, shape (n_cells, n_dimensions)."""
        return self._arrays.read_embedding(self.manifest.embedding_names.index(name))

    def create_selection(self, mask: np.ndarray) -> Selection:
        """Store a boolean `mask` of the passing or of all imported cells, so that `get_selection` finds it."""
        if self.pass_mask is None:
            return write_selection(self.paths.selections, mask)
        imported_mask = self.pass_mask.expand_array(mask, False) if len(mask) == self.n_cells else mask
        return replace(
            write_selection(self.paths.selections, imported_mask), mask=imported_mask[self.pass_mask.indices]
        )

    def get_selection(self, fingerprint: str | None) -> Selection:
        """Return a stored selection, or all cells if `fingerprint` is None."""
        if fingerprint is None:
            return Selection("all", np.ones(self.n_cells, bool))
        selection = read_selection(self.paths.selections, fingerprint, self.manifest.n_cells)
        if self.pass_mask is None:
            return selection
        if not (mask := selection.mask[self.pass_mask.is_passing]).any():
            raise NichelensError("The filter excludes every selected cell. Clear the selection, or select other cells.")
        return replace(selection, mask=mask)

    # Results

    def get_current_result(self, task: str) -> Result | None:
        """Return the current result of the task with this name, or None if there is none or it is corrupt."""
        key = self.manifest.current_results.get(task)
        result = self.library.get_result(key) if key else None
        return result if result and self.matches_filter(result) else None

    def list_current_results(self, predicate: Callable[[Provides], object] | None = None) -> list[Result]:
        """Return the current results whose `Provides` satisfies `predicate`; by default all except downloads."""
        is_listed = predicate or (lambda provides: not provides.is_download)
        keys = (key for key in self.manifest.current_results.values() if is_listed(self.library.get_provides(key)))
        return [result for result in map(self.library.get_result, keys) if result and self.matches_filter(result)]

    # Unsaved snapshots

    def with_manifest(self, **changes: Unpack[ManifestChanges]) -> Self:
        """Return an unsaved snapshot with new values for some fields of the manifest."""
        return replace(self, manifest=copy.replace(self.manifest, **changes))

    def with_results(self, results: dict[str, str]) -> Self:
        """Return an unsaved snapshot in which `results` (task name -> result key) are current.

        A result that was computed under another cell filter is ignored, because its rows are other cells.
        """
        matching_keys = {
            task: key
            for task, key in results.items()
            if (result := self.library.get_result(key)) is None or self.matches_filter(result)
        }
        return self.with_manifest(current_results=self.manifest.current_results | matching_keys)
