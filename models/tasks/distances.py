"""The task that profiles cell types along the distance to a region or to a cell type."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.core.outputs import table_field
from nichelens.data.core.results import CELL_TABLE
from nichelens.data.runtime.formatting import format_number
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.regions.profiles import (
    MIN_BIN_CELLS,
    TARGET_BIN_COUNT,
    TARGET_TILE_COUNT,
    estimate_fractions,
)
from nichelens.models.tasks.common.profile_task import (
    MIN_INTERVAL_REPLICATES,
    ProfileOutput,
    ProfileTask,
    build_profile_table,
    group_tiles,
)
from nichelens.models.tasks.common.region_helpers import get_layout_fields
from nichelens.models.tasks.common.spatial_task import to_categorical


@dataclass(frozen=True, kw_only=True)
class DistancesOutput(ProfileOutput):
    """The output of `Distances`.

    Attributes
    ----------
    band_table
        One row per cell type (`label`) and `band`, with its `fraction` of the band, the limits and `n_cells`.
    cell_table
        Each cell's distance and band, in columns that are named after the target.
    """

    band_table: pd.DataFrame = table_field("bands", is_main=True)
    cell_table: pd.DataFrame = table_field(CELL_TABLE)


@dataclass(frozen=True, kw_only=True)
class Distances(ProfileTask):
    """Measure each cell's distance to a region or a cell type, and the cell type fractions by band and distance."""

    name, title = "distances", "Cell types by distance"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        """Count the cell counts by block, bin and type, and the temporary arrays of their intervals."""
        n_types = len(dataset.get_labels(self.label)) if self.label or dataset.label_column else 0
        n_blocks = len(dataset.replicates or ())
        if n_blocks < MIN_INTERVAL_REPLICATES:
            n_blocks = max(TARGET_TILE_COUNT, len(dataset.sections))
        return super().estimate_memory_bytes(dataset) + 28 * n_blocks * TARGET_BIN_COUNT * n_types

    def describe_methods(self, dataset: Dataset) -> str:
        edges = ", ".join(map(format_number, self.get_edges(dataset)))
        return (
            f"{self.describe_distances(dataset)} Cell type fractions were computed in bins of distance, and in bands "
            f"with edges at {edges} {dataset.manifest.unit or 'units'}. Their 95% Wilson intervals used the variance "
            f"between replicates, or between tiles of tissue if there were fewer than {MIN_INTERVAL_REPLICATES}."
        )

    def run(self, dataset: Dataset, progress: Progress) -> DistancesOutput:
        labels, distances, bands = dataset.get_labels(self.label), self.get_distances(dataset), self.get_bands(dataset)
        cell_mask = dataset.get_selection(self.selection).mask & np.isfinite(distances)
        bins, centres = self.build_bins(dataset, cell_mask)
        tiles = self.build_tiles(dataset, cell_mask)
        tile_blocks, block_description = group_tiles(dataset, tiles, MIN_INTERVAL_REPLICATES)
        blocks = Groups(np.append(tile_blocks.codes, -1)[tiles.codes], tile_blocks.names)
        tables = []
        for groups, axis in (bands, pd.Index(bands.names, name="band")), (bins, pd.Index(centres, name="distance")):
            intervals, counts = estimate_fractions(groups, labels, blocks)
            table = build_profile_table(pd.Index(labels.names, name="label"), axis, "fraction", intervals, counts)
            min_cell_count = 1 if groups is bands else MIN_BIN_CELLS
            tables.append(table[np.outer(counts.any(axis=0), counts.sum(axis=1) >= min_cell_count).ravel()])
        suffix = re.sub(r"[^\w+]+", "_", self.target_name).strip("_")
        return DistancesOutput(
            band_table=tables[0],
            profile_table=tables[1],
            cell_table=pd.DataFrame({f"distance_to_{suffix}": distances, f"band_of_{suffix}": to_categorical(bands)}),
            band_edges=list(self.get_edges(dataset)),
            block_description=block_description,
            notes=self.list_distance_notes(dataset),
            **get_layout_fields(dataset, self.label),
        )
