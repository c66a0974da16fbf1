"""The base class of the tasks that profile cells along the distance to a region or to a cell type."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, build_groups_from_codes
from nichelens.data.core.outputs import info_field, table_field
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.regions.distances import get_default_margin
from nichelens.models.analysis.regions.profiles import (
    Intervals,
    assign_bins,
    assign_tiles,
    build_bin_edges,
    drop_empty_groups,
)
from nichelens.models.analysis.regions.tissue import Tissue
from nichelens.models.framework.options import option
from nichelens.models.framework.task import TaskInput
from nichelens.models.tasks.common.label_task import LayoutTaskOutput
from nichelens.models.tasks.common.target_task import TargetTask

MIN_INTERVAL_REPLICATES = 3  # with fewer, the variance comes from tiles
MIN_PROFILE_CELLS = 50
PROFILE_MARGINS, MIN_COVERED_FRACTION = 4, 0.25  # the default profile covers this many margins and of the cells


@dataclass(frozen=True, kw_only=True)
class ProfileOutput(LayoutTaskOutput):
    """What the outputs of both profiles have.

    Attributes
    ----------
    profile_table
        One row per feature and bin, with the bin's central `distance`, a value, `ci_low`, `ci_high` and `n_cells`.
    band_edges
        The edges between the bands.
    block_description
        What the intervals measure the variation between, such as "8 replicates".
    """

    profile_table: pd.DataFrame = table_field("profile")
    band_edges: list[float] = info_field("edges")
    block_description: str = info_field("blocks")


@dataclass(frozen=True, kw_only=True)
class ProfileTask(TargetTask):
    """A task on bins of distance."""

    max_distance: float | None = option(
        None,
        label="Maximum distance",
        help="The end of the profile. By default 200 µm, or more for wide bands or a rare target.",
        minimum=0,
        advanced=True,
    )

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        if self.max_distance is not None and self.max_distance < 1e-9:
            raise NichelensError(f"The maximum distance must be positive, not {self.max_distance:g}.")

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        selection, labels = dataset.get_selection(self.selection), dataset.get_labels(self.label)
        return [*self.get_target_inputs(dataset), labels, selection, dataset.sections, dataset.replicates]

    def build_bins(self, dataset: Dataset, cell_mask: np.ndarray) -> tuple[Groups, np.ndarray]:
        """Return the bins of the cells in `cell_mask`, and the central distance of each bin."""
        distances = np.where(cell_mask, self.get_distances(dataset), np.nan)
        if (cell_count := int(np.isfinite(distances).sum())) < MIN_PROFILE_CELLS:
            raise NichelensError(
                f"A profile needs {MIN_PROFILE_CELLS} cells with a distance to {self.target_name}, but these cells "
                f"have {cell_count}. Choose more cells."
            )
        default_distance = max(
            PROFILE_MARGINS * get_default_margin(Tissue.from_dataset(dataset), dataset.manifest.unit),
            2 * float(np.abs(self.get_edges(dataset)).max()),
            float(np.nanquantile(np.abs(distances), MIN_COVERED_FRACTION)),
        )
        edges = build_bin_edges(distances, self.max_distance or default_distance)
        if not (bins := assign_bins(distances, edges)).sizes.any():
            raise NichelensError(f"No cell is within the maximum distance of {self.target_name}. Increase it.")
        return bins, (edges[:-1] + edges[1:]) / 2

    def build_tiles(self, dataset: Dataset, cell_mask: np.ndarray) -> Groups:
        distances = self.get_distances(dataset)
        is_in_range = (distances >= distances[cell_mask].min()) & (distances <= distances[cell_mask].max())
        area_cell_count = int((is_in_range & dataset.get_selection(self.selection).mask).sum())
        return assign_tiles(
            Tissue.from_dataset(dataset), cell_mask, area_cell_count, dataset.sections, dataset.replicates
        )


def group_tiles(dataset: Dataset, tiles: Groups, min_replicates: int) -> tuple[Groups, str]:
    """Return the block of each tile, which is its replicate or the tile itself, and a phrase for those blocks."""
    if (replicates := dataset.replicates) is not None:
        codes = np.zeros(len(tiles) + 1, np.int32)
        codes[tiles.codes] = replicates.codes + 1  # the cells without a replicate form one block
        if len(blocks := drop_empty_groups(build_groups_from_codes(codes[:-1]))) >= min_replicates:
            return blocks, format_count(len(blocks), "replicate")
    return build_groups_from_codes(np.arange(len(tiles))), f"{format_count(len(tiles), 'tile')} of tissue"


def build_profile_table(
    features: pd.Index, axis: pd.Index, value_name: str, intervals: Intervals, cell_counts: np.ndarray
) -> pd.DataFrame:
    """Return one row per feature and position on `axis`, from arrays of shape (len(axis), len(features))."""
    arrays = {value_name: intervals.values, "ci_low": intervals.low, "ci_high": intervals.high, "n_cells": cell_counts}
    index = pd.MultiIndex.from_product([features, axis])
    return pd.DataFrame({name: values.T.ravel() for name, values in arrays.items()}, index).reset_index()
