"""The task that clusters cells into cellular neighbourhoods and measures their spatial network and proximity."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, mask_groups
from nichelens.data.core.outputs import info_field, table_field
from nichelens.data.core.results import CELL_TABLE
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.spatial.cellular_neighbourhoods import (
    Proximity,
    build_spatial_network,
    cluster_neighbourhoods,
    measure_proximity,
)
from nichelens.models.analysis.spatial.clustering import KMEANS_CODE_BYTES
from nichelens.models.analysis.spatial.colocalization import compute_leaf_order
from nichelens.models.analysis.spatial.neighbours import MAX_NEIGHBOURS, build_mask
from nichelens.models.analysis.spatial.niches import MAX_FIT_CELLS
from nichelens.models.analysis.spatial.type_fractions import estimate_fraction_bytes
from nichelens.models.framework.options import option, seed_option
from nichelens.models.framework.task import QueueName, TaskInput
from nichelens.models.tasks.common.spatial_task import (
    NeighbourTask,
    SpatialOutput,
    describe_excluded_cells,
    get_sample_partitions,
    to_categorical,
)
from nichelens.models.tasks.common.summaries import compute_sample_means

NEIGHBOURHOOD_COLUMN = "cellular_neighbourhood"
DEFAULT_PROXIMITY_NEIGHBOURS = 2000
MAX_REQUEST_CELLS = 5000  # larger datasets run as a background job


@dataclass(frozen=True, kw_only=True)
class CellularNeighbourhoodsOutput(SpatialOutput):
    """The output of `CellularNeighbourhoods`.

    Attributes
    ----------
    composition_table
        One row per `neighbourhood` and cell type (`label`), with the type's mean fraction (`share`).
    sample_table
        One row per sample and `neighbourhood`, with the neighbourhood's fraction of the cells (`share`).
    node_table, pair_table
        The network's nodes, and the proximity and distance of each pair. `by` and `group` name the subset of cells:
        all, one condition or one section.
    cell_table
        Each cell's neighbourhood.
    neighbourhood_order
        The indices of the neighbourhoods in dendrogram order.
    y_down
        Whether the y coordinate of the nodes increases downwards.
    proximity_neighbours
        The number of neighbours among which proximity was measured.
    """

    composition_table: pd.DataFrame = table_field("composition")
    sample_table: pd.DataFrame = table_field("shares")
    node_table: pd.DataFrame = table_field("nodes")
    pair_table: pd.DataFrame = table_field("pairs")
    cell_table: pd.DataFrame = table_field(CELL_TABLE)
    neighbourhood_names: tuple[str, ...] = info_field("neighbourhoods")
    neighbourhood_order: list[int] = info_field("order")
    type_names: tuple[str, ...] = info_field("types")
    y_down: bool = info_field("y_down")
    proximity_neighbours: int = info_field("proximity_neighbours")

    @property
    def composition(self) -> np.ndarray:
        """The fractions in `composition_table`, with shape (n_neighbourhoods, n_types)."""
        return self.composition_table["share"].to_numpy().reshape(len(self.neighbourhood_names), -1)


@dataclass(frozen=True, kw_only=True)
class CellularNeighbourhoods(NeighbourTask):
    """Cluster cells by the cell types around them, and measure the spatial arrangement of those clusters."""

    name, title = "cellular-neighbourhoods", "Cellular neighbourhoods"

    clusters: int = option(8, help="The number of cellular neighbourhoods.", minimum=2, maximum=40)
    neighbours: int = option(100, help="The number of nearest cells to use.", minimum=1, maximum=MAX_NEIGHBOURS)
    proximity_neighbours: int | None = option(
        None,
        help="The number of nearest cells for proximity. By default 2,000, or a fifth of a smaller section.",
        minimum=1,
        maximum=MAX_NEIGHBOURS,
        advanced=True,
    )
    seed: int = seed_option()

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*super().get_inputs(dataset), *get_sample_partitions(dataset)]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return super().get_queue_name(dataset) if dataset.n_cells <= MAX_REQUEST_CELLS else "analysis"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        n_cells = int(dataset.get_selection(self.selection).mask.sum())
        layout, n_types = dataset.layout(self.layout), self.count_types(dataset)
        fraction_bytes = estimate_fraction_bytes(layout, n_cells, n_types, MAX_FIT_CELLS)
        return super().estimate_memory_bytes(dataset) + KMEANS_CODE_BYTES + fraction_bytes

    def get_proximity_neighbours(self, dataset: Dataset) -> int:
        """Return the option `proximity_neighbours`, or a default of at most about a fifth of a typical section."""
        layout = dataset.layout(self.layout)
        coordinate_systems = layout.coordinate_systems
        median_size = int(
            np.median(coordinate_systems.sizes[coordinate_systems.codes[coordinate_systems.codes >= 0]])
        )  # weighted by cell count
        default_count = min(DEFAULT_PROXIMITY_NEIGHBOURS, median_size // 5 + 1, layout.max_neighbours or MAX_NEIGHBOURS)
        return self.proximity_neighbours or default_count

    def describe_methods(self, dataset: Dataset) -> str:
        return (
            f"Cellular neighbourhoods were found by k-means (k = {self.clusters}) on the cell type fractions among "
            f"{self.describe_neighbourhood(dataset)}, with centres fitted to up to {MAX_FIT_CELLS:,} cells. Their "
            "network links the closest quarter of pairs of centroids, and proximity is their mean fraction among the "
            f"{self.get_proximity_neighbours(dataset):,} nearest cells of a sample of cells, stratified by "
            "neighbourhood and section."
        )

    def run(self, dataset: Dataset, progress: Progress) -> CellularNeighbourhoodsOutput:
        layout, labels = dataset.layout(self.layout), dataset.get_labels(self.label)
        cell_mask, n_neighbours = dataset.get_selection(self.selection).mask, self.get_proximity_neighbours(dataset)
        clustering = cluster_neighbourhoods(
            layout,
            labels,
            self.neighbourhood_spec,
            n_clusters=self.clusters,
            query_mask=cell_mask,
            seed=self.seed,
            progress=progress.start_stage("Clustering neighbourhoods", 0, 0.7),
        )
        clusters, cluster_names = clustering.clusters, clustering.clusters.names
        stage = progress.start_stage("Measuring proximity", 0.7, 0.95)
        proximity = measure_proximity(
            layout, clusters, n_neighbours, samples=get_sample_partitions(dataset), seed=self.seed, progress=stage
        )
        node_table, pair_table = self._build_network_tables(dataset, proximity, cell_mask)
        index = pd.MultiIndex.from_product([cluster_names, labels.names], names=["neighbourhood", "label"])
        composition_columns = {
            "share": clustering.composition.ravel(),
            "n_cells": np.repeat(clusters.sizes, len(labels)),
        }
        notes = self.collect_notes(
            dataset,
            describe_excluded_cells(cell_mask, clusters.sizes.sum(), "position or labelled neighbour"),
            f"Proximity is measured among the {n_neighbours:,} nearest cells of "
            f"{format_count(len(proximity.cells), 'sampled cell')}.",
            f"These cells have only {format_count(len(cluster_names), 'distinct neighbourhood')}."
            if len(cluster_names) < self.clusters
            else None,
        )
        return CellularNeighbourhoodsOutput(
            composition_table=pd.DataFrame(composition_columns, index).reset_index(),
            sample_table=compute_sample_means(
                dataset, clusters, cluster_names, name_column="neighbourhood", value_column="share"
            ),
            node_table=node_table,
            pair_table=pair_table,
            cell_table=pd.DataFrame({NEIGHBOURHOOD_COLUMN: to_categorical(clusters)}),
            neighbourhood_names=cluster_names,
            neighbourhood_order=compute_leaf_order(proximity.compute_matrix(cell_mask)).tolist(),
            type_names=labels.names,
            y_down=layout.y_down,
            proximity_neighbours=n_neighbours,
            notes=notes,
            **self.get_output_fields(dataset),
        )

    def _build_network_tables(
        self, dataset: Dataset, proximity: Proximity, cell_mask: np.ndarray
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the node and pair tables for all cells, for each condition and for each section."""
        layout, names = dataset.layout(self.layout), proximity.clusters.names
        pair_index = pd.MultiIndex.from_product([names, names], names=["a", "b"])
        node_tables, pair_tables, overall_network = [], [], None
        for by, group, cell_indices in _iter_subsets(dataset, cell_mask):
            network = build_spatial_network(
                layout, proximity.clusters, cell_indices=cell_indices, seed=self.seed, align_to=overall_network
            )
            overall_network = overall_network or network
            node_columns = {
                "neighbourhood": names,
                "n_cells": Groups(proximity.clusters.codes[cell_indices], names).sizes,
                "x": network.coordinates[:, 0],
                "y": network.coordinates[:, 1],
                "spread": network.distance_std,
                "is_map": network.has_true_centroids,
            }
            pair_columns = {
                "proximity": proximity.compute_matrix(build_mask(cell_indices, dataset.n_cells)).ravel(),
                "distance": network.distances.ravel(),
                "linked": network.linked.ravel(),
            }
            node_tables.append(pd.DataFrame({"by": by, "group": group} | node_columns))
            pair_tables.append(pd.DataFrame({"by": by, "group": group} | pair_columns, pair_index))
        return pd.concat(node_tables), pd.concat(pair_tables).reset_index()


def _iter_subsets(dataset: Dataset, cell_mask: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield the kind, name and cell indices of each non-empty subset: all cells first, then conditions and sections."""
    yield "all", "all", np.flatnonzero(cell_mask)
    for by, groups in ("condition", dataset.conditions), ("section", dataset.sections):
        if groups is not None and len(groups) > 1:
            members = zip(groups.names, mask_groups(groups, cell_mask).iter_members(), strict=True)
            yield from ((by, name, cell_indices) for name, cell_indices in members if len(cell_indices))
