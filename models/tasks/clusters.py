"""Tasks for Leiden clustering of all cells and for sub-clustering of a selection.

`tasks.common` imports this module for the default labels of a dataset, so this module must not import it.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.outputs import Output, table_field
from nichelens.data.core.provides import Provides
from nichelens.data.core.results import CELL_TABLE
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.embedding.clustering import (
    MAX_LANDMARKS,
    N_NEIGHBOURS,
    cluster_graph,
    name_clusters_by_markers,
)
from nichelens.models.framework.options import option
from nichelens.models.framework.task import TaskInput
from nichelens.models.stats.sampling import subsample_groups
from nichelens.models.tasks.cell_graph import get_or_compute_graph
from nichelens.models.tasks.similarity import RarePopulationTask

CLUSTER_COLUMN = "marker_cluster"
# The markers in the cluster names are selected from a sample with about this many stored values.
MAX_MARKER_ENTRIES, MIN_MARKER_CELLS_PER_CLUSTER = 10_000_000, 100


@dataclass(frozen=True, kw_only=True)
class ClustersOutput(Output):
    """The clusters, ordered by decreasing size.

    Attributes
    ----------
    cluster_table
        One row per cluster, with the columns `label` and `n_cells`.
    cell_table
        One row per cell, with its cluster in the task's `column`. Cells that were not clustered have a missing value.
    """

    cluster_table: pd.DataFrame = table_field("clusters", is_main=True)
    cell_table: pd.DataFrame = table_field(CELL_TABLE)


@dataclass(frozen=True, kw_only=True)
class Clusters(RarePopulationTask):
    """Cluster cells with the Leiden algorithm, and name each cluster after its marker genes."""

    name, title = "clusters", "Clustering"
    provides = Provides(is_baseline=True, label_column=CLUSTER_COLUMN)
    column: ClassVar[str] = CLUSTER_COLUMN

    resolution: float = option(1.0, help="Higher values give more clusters.", minimum=0.01, maximum=20)

    @classmethod
    def from_arguments(cls, dataset: Dataset, **arguments: Any) -> Clusters:
        """Return `Subclusters` for a selection, so that its result does not replace the clusters of all cells."""
        return (Subclusters if arguments.get("selection") else cls)(**arguments)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        marker_inputs = [self.get_layer(dataset)] if self.source == "resolvi" else []  # for the cluster names
        return [*super().get_inputs(dataset), *marker_inputs]

    def describe_methods(self, dataset: Dataset) -> str:
        is_sampled = self.count_cells(dataset) > MAX_LANDMARKS
        sample_sentence = (
            f" The graph held a random sample of {MAX_LANDMARKS:,} cells, and every other cell took the most frequent "
            "cluster of its nearest sampled cells."
        )
        return (
            f"{'The selected cells' if self.selection else 'Cells'} were clustered by the Leiden algorithm "
            f"(Traag et al. 2019; resolution {self.resolution:g}) on the "
            f"{N_NEIGHBOURS}-nearest-neighbour graph in {self.representation_description}, and clusters were named by "
            f"their top markers{'' if self.source == 'expression' else ' in corrected counts'}."
            + self.describe_integration(dataset)
            + (sample_sentence if is_sampled else "")
            + self.describe_rare_search(dataset, "each became a cluster")
        )

    def run(self, dataset: Dataset, progress: Progress) -> ClustersOutput:
        graph = get_or_compute_graph(self, dataset, progress)
        progress.start_stage("Finding clusters", 0.7, 0.9)
        cell_indices, rare_codes, codes = graph.cell_indices, graph.rare_codes, np.full(dataset.n_cells, -1)
        codes[cell_indices] = cluster_graph(
            graph.to_landmark_graph(), resolution=self.resolution, seed=self.seed, rare_codes=rare_codes
        )
        progress.start_stage("Naming clusters", 0.9, 1)
        names = self._name_clusters(dataset, cell_indices, codes)
        return ClustersOutput(
            cluster_table=pd.DataFrame({"label": names, "n_cells": np.bincount(codes[cell_indices])}),
            cell_table=pd.DataFrame({self.column: pd.Categorical.from_codes(codes, names)}),
            notes=self.list_notes(dataset) + _list_rare_cluster_notes(names, codes[cell_indices][rare_codes >= 0]),
        )

    def _name_clusters(self, dataset: Dataset, cell_indices: np.ndarray, codes: np.ndarray) -> list[str]:
        matrix = self.get_layer(dataset).by_cell
        max_cells = MAX_MARKER_ENTRIES * dataset.n_cells // matrix.nnz
        rows = subsample_groups(codes[cell_indices], max_cells, self.seed, min_size=MIN_MARKER_CELLS_PER_CLUSTER)
        sampled_indices, gene_mask = cell_indices[rows], dataset.get_measured_genes(cell_indices)
        values = matrix[sampled_indices][:, gene_mask]
        gene_names = list(dataset.genes["name"][gene_mask])
        return name_clusters_by_markers(values, codes[sampled_indices], gene_names, scale=dataset.scale)


@dataclass(frozen=True, kw_only=True)
class Subclusters(Clusters):
    """Cluster only the cells of a selection."""

    name, title, command = "subclusters", "Sub-clustering", None
    column = "subcluster"


def _list_rare_cluster_notes(names: list[str], rare_cell_codes: np.ndarray) -> list[str]:
    if not (rare_names := [names[code] for code in np.unique(rare_cell_codes)]):
        return []
    return [
        f"{format_count(len(rare_names), 'cluster')} came from the search for rare populations, which does not depend "
        f"on the resolution: {', '.join(rare_names)}."
    ]
