"""The task that computes each cell type's fraction among every cell's neighbours, for colouring a map."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.outputs import array_field, table_field
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.spatial.type_fractions import iter_type_fractions
from nichelens.models.tasks.common.spatial_task import NeighbourTask, SpatialOutput


@dataclass(frozen=True, kw_only=True)
class NeighbourFractionsOutput(SpatialOutput):
    """The output of `NeighbourFractions`.

    Attributes
    ----------
    type_table
        The cell types (`label`), in the order of the rows of `fractions`.
    fractions
        A float16 array of shape (n_types, n_cells), stored as "shares". It is NaN for a cell without a labelled
        neighbour.
    """

    type_table: pd.DataFrame = table_field("types")
    fractions: np.ndarray = array_field("shares")


@dataclass(frozen=True, kw_only=True)
class NeighbourFractions(NeighbourTask):
    """Compute the cell type fractions among every cell's neighbours."""

    name, title, command = "neighbour-shares", "Counting neighbours", None

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        return super().estimate_memory_bytes(dataset) + 2 * self.count_types(dataset) * dataset.n_cells

    def describe_methods(self, dataset: Dataset) -> str:
        return f"Each cell type's fraction was computed among {self.describe_neighbourhood(dataset)} of every cell."

    def run(self, dataset: Dataset, progress: Progress) -> NeighbourFractionsOutput:
        layout, labels = dataset.layout(self.layout), dataset.get_labels(self.label)
        fractions_by_type = np.full((len(labels), dataset.n_cells), np.nan, np.float16)
        for cell_indices, fractions in iter_type_fractions(layout, labels, self.neighbourhood_spec, progress=progress):
            fractions_by_type[:, cell_indices] = fractions[:, 0].T
        return NeighbourFractionsOutput(
            type_table=pd.DataFrame({"label": labels.names}),
            fractions=fractions_by_type,
            notes=self.collect_notes(dataset),
            **self.get_output_fields(dataset),
        )
