"""Tasks for the UMAP of all cells and for the UMAP of a selection."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.outputs import Output, array_field
from nichelens.data.core.provides import Provides
from nichelens.data.runtime.progress import Progress
from nichelens.models.framework.task import CommandGroup
from nichelens.models.tasks.cell_graph import get_or_compute_graph
from nichelens.models.tasks.similarity import RarePopulationTask


@dataclass(frozen=True, kw_only=True)
class UmapOutput(Output):
    """An embedding: `coordinates` has the shape (n_cells, 2), with NaN for cells that were not embedded."""

    coordinates: np.ndarray = array_field("xy")


@dataclass(frozen=True, kw_only=True)
class Umap(RarePopulationTask):
    """Compute the UMAP that the Explore page shows and that exports contain."""

    name, title = "umap", "UMAP"
    provides = Provides(is_baseline=True, embeddings={"X_umap": "xy"})
    command: ClassVar[CommandGroup] = "main"

    @classmethod
    def from_arguments(cls, dataset: Dataset, **arguments: Any) -> Umap:
        """Return `SelectionUmap` for a selection, so that its result does not replace the UMAP of all cells."""
        return (SelectionUmap if arguments.get("selection") else cls)(**arguments)

    def describe_methods(self, dataset: Dataset) -> str:
        return (
            "UMAP (McInnes et al. 2018; 15 neighbours, minimum distance 0.3) was computed in "
            f"{self.representation_description} on a random sample of up to 40,000 cells, and any other cells were "
            f"positioned at the mean of their nearest embedded cells.{self.describe_integration(dataset)}"
        ) + self.describe_rare_search(
            dataset, "each that formed no island was embedded separately and positioned in the nearest free space"
        )

    def run(self, dataset: Dataset, progress: Progress) -> UmapOutput:
        from nichelens.models.analysis.embedding.umap import embed_graph, separate_rare_populations

        graph = get_or_compute_graph(self, dataset, progress)
        stage = progress.start_stage("Optimising the embedding", 0.7, 1)
        embedding = embed_graph(graph.to_landmark_graph(), graph.landmark_points, seed=self.seed, progress=stage)
        separate_rare_populations(embedding, graph.rare_codes, graph.rare_points, seed=self.seed)
        coordinates = np.full((dataset.n_cells, 2), np.nan, np.float32)
        coordinates[graph.cell_indices] = embedding
        return UmapOutput(coordinates=coordinates, notes=self.list_notes(dataset))


@dataclass(frozen=True, kw_only=True)
class SelectionUmap(Umap):
    """Compute a UMAP of only the cells of a selection."""

    name, title, command = "selection-umap", "UMAP of the selection", None
    provides = Provides(embeddings={"selection_umap_xy": "xy"})
