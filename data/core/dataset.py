"""The immutable snapshot of a dataset: its expression layers, metadata columns, layouts and current results."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from filelock import FileLock

from nichelens.data.core.arrays import DatasetArrays
from nichelens.data.core.dataset_cells import ResultStore
from nichelens.data.core.dataset_expression import DatasetExpression
from nichelens.data.core.groups import Groups
from nichelens.data.core.layouts import Layout, read_predicted_layout
from nichelens.data.core.results import Result
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import compute_digest

LayoutKind = Literal["measured", "predicted"]


class Catalog(ResultStore, Protocol):
    """The look-ups that a dataset needs from its library. `Library.from_dataset` returns the full interface."""

    @property
    def directory(self) -> Path: ...

    def get_lock(self, name: str) -> FileLock: ...

    def list_datasets(self) -> list[Dataset]: ...

    def dataset(self, name_or_id: str) -> Dataset: ...


@dataclass(frozen=True, eq=False)
class Dataset(DatasetExpression):
    """An immutable snapshot of a dataset.

    A snapshot is cheap to create: arrays are memory-mapped on first use and shared by the whole process. The `with_`
    methods return a changed snapshot without storing it; `commit_edit` and `Library.update_dataset` store one.

    If the dataset has a cell filter, the snapshot holds only the cells that pass it. `unfiltered` holds all of them.

    The base classes define the other fields and the methods for cells and results (`DatasetCells`), columns
    (`DatasetColumns`) and genes (`DatasetExpression`). This class adds the spatial layouts.
    """

    library: Catalog

    @property
    def is_spatial(self) -> bool:
        """Whether the cells have measured positions."""
        return self.manifest.is_spatial

    @property
    def coordinate_systems(self) -> Groups:
        """The coordinate system of every cell: one per section, or a single one if the sections are registered."""
        return Groups.from_single_group(self.n_cells) if self.manifest.is_registered else self.sections

    @property
    def position_scale(self) -> float:
        """The factor on the imported positions, which is 1 unless their unit was corrected afterwards."""
        return self.manifest.position_scale

    @property
    def layout_kinds(self) -> list[LayoutKind]:
        kinds: list[LayoutKind] = ["measured"] if self.is_spatial else []
        return [*kinds, "predicted"] if self.get_layout_result() else kinds

    def get_layout_result(self) -> Result | None:
        """Return the current result that supplies the predicted layout, or None."""
        return next(iter(self.list_current_results(lambda provides: provides.has_layout)), None)

    def layout(self, kind: LayoutKind | None = None) -> Layout:
        """Return the layout of `kind`. The default is "measured" for a spatial dataset and "predicted" otherwise."""
        if (kind or ("measured" if self.is_spatial else "predicted")) == "measured":
            return self._build_measured_layout()
        if (result := self.get_layout_result()) is None:
            raise NichelensError(f"{self.name} has no predicted positions. Map it onto a spatial reference first.")
        return read_predicted_layout(result)

    def _build_measured_layout(self) -> Layout:
        if not self.is_spatial:
            raise NichelensError(f"{self.name} holds dissociated cells, so it has no measured positions.")
        coordinate_systems, unit = self.coordinate_systems, self.manifest.unit
        hashed_scale = [] if self.position_scale == 1 else [self.position_scale]  # stored keys omit a factor of 1
        hashed_filter = filter(None, [self.filter_fingerprint])
        return Layout(
            kind="measured",
            positions=_read_scaled_positions(self._arrays, self.position_scale),
            coordinate_systems=coordinate_systems,
            facets=self.sections,
            unit=unit,
            y_down=self.manifest.y_down,
            fingerprint=compute_digest(self.id, coordinate_systems.fingerprint, unit, *hashed_scale, *hashed_filter),
        )


@lru_cache(maxsize=8)  # shared by the snapshots of all requests
def _read_scaled_positions(arrays: DatasetArrays, scale: float) -> np.ndarray:
    positions = arrays.positions
    return positions if scale == 1 else positions * scale
