"""Tasks that find niches by NMF of neighbourhood composition, and split cells into subpopulations by niche."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, build_groups_from_codes
from nichelens.data.core.outputs import array_field, info_field, table_field
from nichelens.data.core.provides import Provides
from nichelens.data.core.results import CELL_TABLE
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.spatial.clustering import cluster_kmeans
from nichelens.models.analysis.spatial.neighbours import MAX_NEIGHBOURS, NeighbourhoodSpec
from nichelens.models.analysis.spatial.niches import (
    MAX_FIT_CELLS,
    assign_top_factor,
    compute_group_means,
    find_niches,
    name_compositions,
)
from nichelens.models.analysis.spatial.type_fractions import estimate_fraction_bytes
from nichelens.models.framework.options import option, seed_option
from nichelens.models.framework.task import QueueName, Task, TaskInput
from nichelens.models.tasks.common.spatial_task import (
    SpatialOutput,
    SpatialTask,
    describe_excluded_cells,
    get_sample_partitions,
    get_type_index,
    to_categorical,
)
from nichelens.models.tasks.common.summaries import compute_sample_means

NICHE_COLUMN = "niche"
SUBPOPULATION_COLUMN = "niche_subpopulation"
MAX_RINGS = 20
# Limits of what the web process computes in about a second. Larger inputs run as a background job.
MAX_REQUEST_NMF_SIZE = 10_000_000  # n_cells * n_features * n_factors
MAX_REQUEST_NMF_CELLS = 15_000
MAX_REQUEST_KMEANS_CELLS = 500_000


def format_loading_column(factor_number: int) -> str:
    """Return the name of the column of cell loadings on a factor, numbered from 1."""
    return f"niche_{factor_number}_loading"


@dataclass(frozen=True, kw_only=True)
class NicheTask(SpatialTask):
    """A task that fits niche factors or builds on them. It holds the options of the fit."""

    factors: int = option(6, help="The number of niches to fit.", minimum=1, maximum=40)
    anchor: str | None = option(None, help="Analyse only the neighbourhoods of this cell type.", label="Around")
    ranks: tuple[int, ...] = option(
        (15, 50, 100),
        help="The rank of the last neighbour in each ring.",
        minimum=1,
        maximum=MAX_NEIGHBOURS,
        max_length=MAX_RINGS,
        advanced=True,
    )
    radii: tuple[float, ...] = option(
        (),
        help="Define the rings by their outer radii instead, such as 40, 80 and 120 µm.",
        minimum=0,
        max_length=MAX_RINGS,
        advanced=True,
    )
    seed: int = seed_option()

    @property
    def neighbourhood_spec(self) -> NeighbourhoodSpec:
        return NeighbourhoodSpec(self.radii, "radius") if self.radii else NeighbourhoodSpec(self.ranks)

    def validate_labels(self, labels: Groups) -> None:
        super().validate_labels(labels)
        if self.anchor is not None:
            get_type_index(labels, self.anchor)
        n_rings = len(self.neighbourhood_spec.ring_edges)
        if self.factors > (max_factors := len(labels) * n_rings):
            raise NichelensError(
                f"{len(labels)} cell types in {n_rings} rings allow at most {max_factors} factors, not {self.factors}."
            )

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*super().get_inputs(dataset), *get_sample_partitions(dataset)]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        nmf_size = dataset.n_cells * self._count_features(dataset) * self.factors
        is_small = dataset.n_cells <= MAX_REQUEST_NMF_CELLS and nmf_size <= MAX_REQUEST_NMF_SIZE
        return super().get_queue_name(dataset) if is_small else "analysis"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        n_centres = int(self.get_centre_mask(dataset).sum()) if self.count_types(dataset) else 0
        feature_bytes = estimate_fraction_bytes(
            dataset.layout(self.layout), n_centres, self._count_features(dataset), MAX_FIT_CELLS
        )
        return super().estimate_memory_bytes(dataset) + feature_bytes + 12 * self.factors * dataset.n_cells

    def get_centre_mask(self, dataset: Dataset) -> np.ndarray:
        """Return the mask of the cells whose neighbourhoods are analysed."""
        cell_mask, labels = dataset.get_selection(self.selection).mask, dataset.get_labels(self.label)
        return cell_mask if self.anchor is None else cell_mask & (labels.codes == get_type_index(labels, self.anchor))

    def describe_methods(self, dataset: Dataset) -> str:
        layout = dataset.layout(self.layout)
        rings = ", ".join(self.neighbourhood_spec.format_ring_names(layout.unit))
        return (
            f"Around each {self.anchor + ' ' if self.anchor else ''}cell, the cell type fractions were computed in "
            f"rings ({rings}; {layout.kind} positions). One non-negative matrix factorisation with {self.factors} "
            f"factors (NNDSVD initialisation) was fitted to up to {MAX_FIT_CELLS:,} cells of all sections, and each "
            "cell's loadings were scaled to sum to one."
        )

    def _count_features(self, dataset: Dataset) -> int:
        return len(self.neighbourhood_spec.ring_edges) * self.count_types(dataset)


@dataclass(frozen=True, kw_only=True)
class NichesOutput(SpatialOutput):
    """The output of `Niches`.

    Attributes
    ----------
    weight_table
        `weights` with one row per factor, ring and cell type.
    sample_loadings
        One row per sample and `factor`, with the mean `loading`.
    cell_table
        Each cell's top factor and its loading on each factor.
    weights, loadings, explained_variance
        The attributes of `NicheFactors` with the same names.
    factor_sizes
        For each factor, the number of cells whose top factor it is.
    """

    weight_table: pd.DataFrame = table_field("factors")
    sample_loadings: pd.DataFrame = table_field("loadings")
    cell_table: pd.DataFrame = table_field(CELL_TABLE)
    weights: np.ndarray = array_field("weights")
    loadings: np.ndarray = array_field("loadings")
    factor_names: tuple[str, ...] = info_field("factors")
    type_names: tuple[str, ...] = info_field("types")
    ring_names: list[str] = info_field("rings")
    explained_variance: float = info_field("explained")
    factor_sizes: list[int] = info_field("n_cells")


@dataclass(frozen=True, kw_only=True)
class Niches(NicheTask):
    """Find recurring neighbourhoods by NMF of the cell type fractions in rings around each cell."""

    name, title = "niches", "Niches"
    provides = Provides(embeddings={"niches_loadings": "loadings"})

    def run(self, dataset: Dataset, progress: Progress) -> NichesOutput:
        layout, centre_mask = dataset.layout(self.layout), self.get_centre_mask(dataset)
        fit = find_niches(
            layout,
            dataset.get_labels(self.label),
            self.neighbourhood_spec,
            n_factors=self.factors,
            query_mask=centre_mask,
            seed=self.seed,
            progress=progress,
        )
        top_factor, n_factors = fit.top_factor, len(fit.names)
        loading_columns = {format_loading_column(index + 1): fit.loadings[:, index] for index in range(n_factors)}
        subsampling_note = f"Factors were fitted to a sample of {MAX_FIT_CELLS:,} cells; all cells are scored."
        notes = self.collect_notes(
            dataset,
            describe_excluded_cells(centre_mask, top_factor.sizes.sum(), "position or labelled neighbour"),
            subsampling_note if top_factor.sizes.sum() > MAX_FIT_CELLS else None,
            f"These neighbourhoods have only {format_count(n_factors, 'distinct factor')}."
            if n_factors < self.factors
            else None,
        )
        return NichesOutput(
            weight_table=fit.to_table(),
            sample_loadings=compute_sample_means(
                dataset, fit.loadings, fit.names, name_column="factor", value_column="loading"
            ),
            cell_table=pd.DataFrame({NICHE_COLUMN: to_categorical(top_factor)} | loading_columns),
            weights=fit.weights,
            loadings=fit.loadings,
            factor_names=fit.names,
            type_names=fit.type_names,
            ring_names=self.neighbourhood_spec.format_ring_names(layout.unit),
            explained_variance=fit.explained_variance,
            factor_sizes=top_factor.sizes.tolist(),
            notes=notes,
            **self.get_output_fields(dataset),
        )


@dataclass(frozen=True, kw_only=True)
class SubpopulationsOutput(SpatialOutput):
    """The output of `Subpopulations`.

    Attributes
    ----------
    loading_table
        One row per non-empty `subpopulation` and `factor`, with the mean `loading`.
    sample_table
        One row per sample and `subpopulation`, with the subpopulation's fraction of the cells (`share`).
    cell_table
        Each cell's subpopulation.
    composition
        The cell type fractions that the factors predict around each non-empty subpopulation, with
        shape (n_subpopulations, n_types).
    niches_key
        The key of the `Niches` result that was clustered.
    """

    loading_table: pd.DataFrame = table_field("subpopulations")
    sample_table: pd.DataFrame = table_field("shares")
    cell_table: pd.DataFrame = table_field(CELL_TABLE)
    composition: np.ndarray = array_field("surroundings")
    factor_names: tuple[str, ...] = info_field("factors")
    niches_key: str = info_field("niches")


@dataclass(frozen=True, kw_only=True)
class Subpopulations(NicheTask):
    """Split cells into subpopulations by their loadings on the niche factors."""

    name, title = "subpopulations", "Subpopulations"

    method: Literal["k-means", "top-factor"] = option("k-means", help="Cluster the loadings, or take the largest.")
    clusters: int = option(4, help="The number of k-means clusters.", minimum=2, maximum=40)

    @property
    def niches_task(self) -> Niches:
        return self.derive_task(Niches)

    @property
    def replaced_tasks(self) -> tuple[str, ...]:
        return self.name, Niches.name

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        has_labels = not super().get_dependencies(dataset)
        is_fitted = has_labels and dataset.library.get_result(self.niches_task.compute_key(dataset))
        return [] if is_fitted else [(self.niches_task, dataset)]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return "analysis" if self.get_dependencies(dataset) or dataset.n_cells > MAX_REQUEST_KMEANS_CELLS else "request"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        return SpatialTask.estimate_memory_bytes(self, dataset) + 12 * self.factors * dataset.n_cells

    def describe_methods(self, dataset: Dataset) -> str:
        rule = "their largest loading"
        if self.method == "k-means":
            rule = f"k-means (k = {self.clusters}) on the loadings, fitted to up to {MAX_FIT_CELLS:,} cells"
        return f"{super().describe_methods(dataset)} Cells were split into subpopulations by {rule}."

    def run(self, dataset: Dataset, progress: Progress) -> SubpopulationsOutput:
        niches_result = dataset.library.get_result(self.niches_task.compute_key(dataset))
        assert niches_result is not None  # it is a dependency
        niches = NichesOutput.from_result(niches_result)
        loadings, factor_names = niches.loadings, niches.factor_names
        groups = assign_top_factor(loadings, factor_names)
        if self.method == "k-means":
            codes, has_loadings = groups.codes.copy(), groups.codes >= 0
            codes[has_loadings] = cluster_kmeans(loadings[has_loadings], self.clusters, self.seed)
            groups = build_groups_from_codes(codes)
        mean_loadings, sizes = compute_group_means(loadings, groups)
        composition = np.nan_to_num(mean_loadings) @ niches.weights.mean(axis=1)
        groups = Groups(groups.codes, self._name_subpopulations(composition, sizes, niches.type_names))
        index = pd.MultiIndex.from_product([groups.names, factor_names], names=["subpopulation", "factor"])
        table = pd.DataFrame({"loading": mean_loadings.ravel(), "n_cells": np.repeat(sizes, len(factor_names))}, index)
        return SubpopulationsOutput(
            loading_table=table.reset_index().query("n_cells > 0"),
            sample_table=compute_sample_means(
                dataset, groups, groups.names, name_column="subpopulation", value_column="share"
            ),
            cell_table=pd.DataFrame({SUBPOPULATION_COLUMN: to_categorical(groups)}),
            composition=composition[sizes > 0],
            factor_names=factor_names,
            niches_key=niches_result.key,
            notes=self.collect_notes(dataset),
            **self.get_output_fields(dataset),
        )

    def _name_subpopulations(
        self, composition: np.ndarray, sizes: np.ndarray, type_names: tuple[str, ...]
    ) -> tuple[str, ...]:
        """Return names such as "2: Microglia near Astrocyte".

        The most frequent neighbours are similar for all subpopulations, so the names use the excess over the mean.
        """
        excess = (composition - np.average(composition, axis=0, weights=sizes)).clip(1e-9)
        names = name_compositions(excess / excess.sum(axis=1, keepdims=True), type_names)
        return tuple(name.replace(": ", f": {self.anchor or 'Cells'} near ", 1) for name in names)
