"""The neighbour graph and the rare populations from which both clusters and UMAPs are computed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.outputs import Output, array_field
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.embedding import clustering
from nichelens.models.framework.task import TaskInput
from nichelens.models.running import run
from nichelens.models.tasks.similarity import IntegratedTask

if TYPE_CHECKING:
    from nichelens.models.analysis.embedding.knn import LandmarkGraph


@dataclass(frozen=True, kw_only=True)
class CellGraphOutput(Output):
    """The output of `CellGraph`. It omits the representation of most cells, which would take four times the space.

    Attributes
    ----------
    cell_indices
        The represented cells. All other indices and per-cell arrays refer to these.
    landmark_indices, neighbours, distances, nearest_landmarks
        The attributes of a `LandmarkGraph`.
    rare_codes
        The rare population of each cell, or -1.
    landmark_points, rare_points
        The representation of the landmarks, and of the cells in rare populations.
    """

    cell_indices: np.ndarray = array_field("cells")
    landmark_indices: np.ndarray = array_field("landmarks")
    neighbours: np.ndarray = array_field("neighbours")
    distances: np.ndarray = array_field("distances")
    nearest_landmarks: np.ndarray = array_field("nearest_landmarks")
    rare_codes: np.ndarray = array_field("rare_codes")
    landmark_points: np.ndarray = array_field("landmark_points")
    rare_points: np.ndarray = array_field("rare_points")

    def to_landmark_graph(self) -> LandmarkGraph:
        from nichelens.models.analysis.embedding.knn import LandmarkGraph

        other_indices = np.delete(np.arange(len(self.cell_indices)), self.landmark_indices)
        return LandmarkGraph(
            self.landmark_indices, self.neighbours, self.distances, other_indices, self.nearest_landmarks
        )


@dataclass(frozen=True, kw_only=True)
class CellGraph(IntegratedTask):
    """Build the nearest-neighbour graph of a sample of cells, and search all cells for rare populations."""

    name, title, command = "cell-graph", "Neighbour graph", None

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        # With the latent space, the rare search reads corrected counts, which may come from a plugin's result.
        return [*super().get_inputs(dataset), self.get_layer(dataset)]

    def describe_methods(self, dataset: Dataset) -> str:
        return ""  # the clusters and the UMAP describe it

    def run(self, dataset: Dataset, progress: Progress) -> CellGraphOutput:
        from nichelens.models.analysis.embedding.knn import build_landmark_graph
        from nichelens.models.analysis.embedding.rare_populations import find_rare_populations

        cell_indices, points = self.compute_representation(dataset)
        progress.start_stage("Searching for rare populations", 0.3, 0.6)
        layer = self.get_layer(dataset)
        rare_codes = find_rare_populations(
            layer.by_cell,
            cell_indices,
            dataset.get_measured_genes(cell_indices),
            points,
            value_scale=layer.scale,
            seed=self.seed,
            batch_codes=self.integration.get_batches(dataset).codes[cell_indices] if self.integrate else None,
        ).codes
        progress.start_stage("Finding neighbours", 0.6, 1)
        graph = build_landmark_graph(
            points, n_neighbours=clustering.N_NEIGHBOURS, max_landmarks=clustering.MAX_LANDMARKS, seed=self.seed
        )
        return CellGraphOutput(
            cell_indices=cell_indices.astype(np.int32),
            landmark_indices=graph.landmark_indices,
            neighbours=graph.neighbours,
            distances=graph.distances,
            nearest_landmarks=graph.nearest_landmarks.astype(np.min_scalar_type(clustering.MAX_LANDMARKS)),
            rare_codes=rare_codes,
            landmark_points=points[graph.landmark_indices],
            rare_points=points[rare_codes >= 0],
        )


def get_or_compute_graph(task: IntegratedTask, dataset: Dataset, progress: Progress) -> CellGraphOutput:
    """Return the graph of the representation of `task`, which other tasks and other resolutions share."""
    stage = progress.start_stage(CellGraph.title, 0, 0.7)
    return CellGraphOutput.from_result(run(task.derive_task(CellGraph), dataset, stage, replace_current=False))
