"""The task that compares cell-cell communication, as spatial ligand-receptor co-expression, between conditions."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.communication.coexpression import (
    MIN_EXPRESSING_CELLS,
    Coexpression,
    compute_subgraph_sums,
)
from nichelens.models.analysis.communication.spatial_graph import estimate_interaction_range, iter_subgraphs_in_batches
from nichelens.models.analysis.expression.normalization import CORRECTED_NOTE, NormalizedLayer
from nichelens.models.framework.task import QueueName, TaskInput
from nichelens.models.tasks.common.comparison import DesignTask
from nichelens.models.tasks.common.comparison_outputs import ComparisonOutput
from nichelens.models.tasks.common.ligand_receptor_task import LigandReceptorTask
from nichelens.models.tasks.common.options import layer_option
from nichelens.models.tasks.common.spatial_task import PREDICTED_LAYOUT_NOTE


@dataclass(frozen=True, kw_only=True)
class CompareLigandReceptor(LigandReceptorTask, DesignTask):
    """Test which ligand-receptor pairs change in spatial co-expression (Moran's R per replicate) between conditions."""

    name, title = "compare-ligand-receptor", "Cell-cell communication between conditions"
    version = 4
    effect_scale = "change in Moran's R"
    uses_null_model = False

    layer: Literal["raw", "corrected"] = layer_option(prefer_corrected=False)

    def validate_dataset(self, dataset: Dataset) -> None:
        DesignTask.validate_dataset(self, dataset)
        LigandReceptorTask.validate_dataset(self, dataset)

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return "analysis" if self.get_dependencies(dataset) else super().get_queue_name(dataset)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*LigandReceptorTask.get_inputs(self, dataset), *DesignTask.get_inputs(self, dataset)]

    def describe_methods(self, dataset: Dataset) -> str:
        layout = dataset.layout(self.layout)
        range_text = "" if self.range_um is None else f", with a range of {self.range_um:g} {layout.unit or 'units'}"
        measure_text = (
            "In each replicate, the spatial co-expression of the ligand-receptor pairs of "
            f"{self.get_resource(dataset).name} was scored on {self.layer} expression and {layout.kind} positions by "
            f"bivariate Moran's R (Li et al. 2023){range_text}."
        )
        return " ".join([measure_text, *self.describe_spots(dataset), self.describe_test_model(dataset)])

    def run(self, dataset: Dataset, progress: Progress) -> ComparisonOutput:
        from nichelens.models.analysis.comparison.spatial import compare_coexpression

        moran_r, n_cells = self._score_units(dataset, progress)
        if not (pair_mask := np.isfinite(moran_r).any(axis=1)).any():
            raise NichelensError(
                f"No pair has its ligand and its receptor in at least {MIN_EXPRESSING_CELLS} cells of one replicate. "
                "Choose more cells, or another table with the option 'resource'."
            )
        pairs = self.get_measured_pairs(dataset).loc[pair_mask, ["pair", "ligand", "receptor", "pathway"]]
        comparison = compare_coexpression(pairs, moran_r[pair_mask], n_cells[pair_mask], self.get_design(dataset))
        notes = self.describe_spots(dataset)
        if dataset.layout(self.layout).kind == "predicted":
            notes.append(PREDICTED_LAYOUT_NOTE)
        if self.layer == "corrected":
            notes.append(CORRECTED_NOTE)
        return ComparisonOutput(**self.build_comparison_fields(dataset, comparison, notes))

    def _score_units(self, dataset: Dataset, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
        """Return Moran's R and the number of cells that it is computed from, each of shape (n_pairs, n_units)."""
        units = self.get_design(dataset).units
        cell_mask = units.codes >= 0
        expression = NormalizedLayer(dataset.sparse_layer(self.layer), cell_mask)
        layout = dataset.layout(self.layout)
        subgraphs = iter_subgraphs_in_batches(
            layout,
            self.assign_subgraphs(dataset, expression, units),
            estimate_interaction_range(layout, cell_mask, self.range_um),
            is_spots=self.is_spots(dataset),
        )
        stage = progress.start_stage("Scoring pairs", 0, 1)
        first_cell_indices, subgraph_sums = compute_subgraph_sums(
            expression, subgraphs, None, self.index_pairs(dataset), stage
        )
        scores = [
            Coexpression.from_sums(subgraph_sums[units.codes[first_cell_indices] == code]) for code in range(len(units))
        ]
        return (
            np.column_stack([score.moran_r for score in scores]),
            np.column_stack([score.n_cells for score in scores]),
        )
