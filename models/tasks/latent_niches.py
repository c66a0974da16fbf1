"""Tasks on the niches that a resolVI fit defines: differential niche abundance and the niche embedding."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.outputs import table_field
from nichelens.data.core.provides import Provides
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_insufficient_count, pluralize
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.scratch_arrays import estimate_allocated_bytes
from nichelens.models.analysis.embedding.clustering import MAX_LANDMARKS
from nichelens.models.analysis.posterior.change_probability import compute_change_probabilities
from nichelens.models.analysis.posterior.matching import MAX_CELLS_PER_GROUP
from nichelens.models.analysis.spatial.neighbours import MAX_NEIGHBOURS
from nichelens.models.framework.options import option, seed_option
from nichelens.models.framework.task import Task, TaskInput
from nichelens.models.resolvi.output import read_fit, require_fit
from nichelens.models.stats.sampling import subsample_indices
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.common.posterior_test import PosteriorTestOutput, PosteriorTestTask
from nichelens.models.tasks.common.spatial_task import MAX_CELL_TYPES
from nichelens.models.tasks.similarity import MIN_CELLS
from nichelens.models.tasks.umap import UmapOutput

FRACTION_PSEUDOCOUNT = 0.01  # added to each cell type's mean fraction, because a classifier predicts no exact zeros
IMPORT_BYTES = 120_000_000  # numba and scikit-learn
GRAPH_BYTES_PER_LANDMARK = 1000  # about 25 edges, with their indices, weights and temporary copies
TYPICAL_CLUSTER_COUNT = 20
CELL_LEVEL_NOTE = "This test treats cells as replicates. It ranks cell types, and gives no evidence about conditions."


@dataclass(frozen=True, kw_only=True)
class LatentNicheTask(Task):
    """A task on niches. A cell's niche is the weighted mean of its neighbours' cell type probabilities."""

    types: str | None = option(
        None,
        help="The column of cell types. The default is resolVI's training labels, or the dataset's.",
        refers_to="column",
    )
    neighbours: int = option(30, help="The number of nearest neighbours in a niche.", minimum=1, maximum=MAX_NEIGHBOURS)
    seed: int = seed_option()

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        has_types = self._uses_fit_classifier(dataset) or self.types or dataset.label_column
        return [] if has_types else [(Clusters(), dataset)]

    def validate_dataset(self, dataset: Dataset) -> None:
        require_fit(dataset)
        if not self._uses_fit_classifier(dataset) and not LatentNicheTask.get_dependencies(self, dataset):
            n_types = len(dataset.get_labels(self.types))
            if not 2 <= n_types <= MAX_CELL_TYPES:
                raise NichelensError(
                    f"Niches need 2 to {MAX_CELL_TYPES} cell types, and column {self.types or dataset.label_column!r} "
                    f"has {n_types:,}. Choose another column."
                )

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [require_fit(dataset), None if self._uses_fit_classifier(dataset) else dataset.get_labels(self.types)]

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        probability_bytes = estimate_allocated_bytes(4 * self._count_types(dataset) * dataset.n_cells)
        is_stored = self._uses_fit_classifier(dataset)
        return super().estimate_memory_bytes(dataset) + IMPORT_BYTES + (0 if is_stored else probability_bytes)

    def describe_niches(self, dataset: Dataset) -> str:
        """Return the methods sentence that defines a niche."""
        classifier_description = "logistic regression on resolVI's latent space"
        if self._uses_fit_classifier(dataset):
            classifier_description = "resolVI's classifier"
        return (
            f"A cell's niche is the distance-weighted mean, over its {self.neighbours} nearest cells, of the cell type "
            f"probabilities given by {classifier_description}."
        )

    def predict_types(self, dataset: Dataset) -> tuple[list[str], np.ndarray]:
        """Return the names of the cell types, and (n_cells, n_types) probabilities that are NaN for empty cells."""
        from nichelens.models.analysis.posterior.niche_composition import predict_type_probabilities

        fit = read_fit(dataset)
        if self._uses_fit_classifier(dataset):
            return fit.label_names, fit.label_probabilities
        labels = dataset.get_labels(self.types)
        return list(labels.names), predict_type_probabilities(
            fit.latent_mean, labels, self.seed, dataset.library.paths.root
        )

    def _count_types(self, dataset: Dataset) -> int:
        if LatentNicheTask.get_dependencies(self, dataset):
            return TYPICAL_CLUSTER_COUNT
        return len(
            read_fit(dataset).label_names if self._uses_fit_classifier(dataset) else dataset.get_labels(self.types)
        )

    def _uses_fit_classifier(self, dataset: Dataset) -> bool:
        """Return whether the cell type probabilities come from resolVI's classifier instead of from a column."""
        return not self.types and bool(read_fit(dataset).label_names)


@dataclass(frozen=True, kw_only=True)
class NicheAbundanceOutput(PosteriorTestOutput):
    """The result of the differential niche abundance test.

    Attributes
    ----------
    type_table
        One row per cell type, sorted by decreasing `probability`. The stored columns `share` and `share_reference` hold
        the cell type's mean fraction in the niches of the group and of the reference group.
    """

    type_table: pd.DataFrame = table_field("types", is_main=True)


@dataclass(frozen=True, kw_only=True)
class NicheAbundance(LatentNicheTask, PosteriorTestTask):
    """Rank the cell types that are more or less abundant around one group of cells than around another."""

    name, title = "niche-abundance", "Differential niche abundance"
    version = 2

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        return LatentNicheTask.get_dependencies(self, dataset) or PosteriorTestTask.get_dependencies(self, dataset)

    def validate_dataset(self, dataset: Dataset) -> None:
        LatentNicheTask.validate_dataset(self, dataset)
        PosteriorTestTask.validate_dataset(self, dataset)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*LatentNicheTask.get_inputs(self, dataset), *PosteriorTestTask.get_inputs(self, dataset)]

    def describe_methods(self, dataset: Dataset) -> str:
        return (
            f"{self.describe_niches(dataset)} The probability of a change in each cell type's fraction was estimated "
            f"{self.describe_comparison(dataset)}"
        )

    def run(self, dataset: Dataset, progress: Progress) -> NicheAbundanceOutput:
        from nichelens.models.analysis.posterior.niche_composition import NicheSums, estimate_niche_means

        groups, layout = self.get_compared_groups(dataset), dataset.layout("measured")
        type_names, probabilities = self.predict_types(dataset)
        sums_by_group = []
        for group, cell_indices in enumerate(groups.iter_members()):
            query_mask = np.zeros(dataset.n_cells, bool)
            query_mask[subsample_indices(cell_indices, MAX_CELLS_PER_GROUP, self.seed)] = True
            stage = progress.start_stage("Computing niches", group / 2, (group + 1) / 2)
            sums_by_group.append(NicheSums(layout, probabilities, self.neighbours, query_mask, stage))
        self.require_testable_cells(dataset, [sums.n_niches for sums in sums_by_group], "a neighbour with a cell type")
        niche_means = estimate_niche_means(sums_by_group)
        fold_changes = niche_means.estimate_fold_changes(FRACTION_PSEUDOCOUNT)
        type_table = compute_change_probabilities(niche_means.means, [fold_changes], self.least_change)
        type_table.insert(0, "label", np.array(type_names)[type_table.index])
        type_table = type_table.rename(columns={"mean": "share", "mean_reference": "share_reference"})
        return NicheAbundanceOutput(
            type_table=type_table.reset_index(drop=True),
            group_names=groups.names,
            group_sizes=groups.sizes.tolist(),
            notes=[CELL_LEVEL_NOTE, *self.list_confounding_warnings(dataset)],
        )


@dataclass(frozen=True, kw_only=True)
class NicheEmbeddingOutput(UmapOutput):
    """A UMAP of the niches. `niche_table` has one row per embedded cell, with its coordinates and type fractions."""

    niche_table: pd.DataFrame = table_field("niches", is_main=True)


@dataclass(frozen=True, kw_only=True)
class NicheEmbedding(LatentNicheTask):
    """Compute a UMAP of the cell type composition of each cell's neighbourhood."""

    name, title = "niche-embedding", "Niche embedding"
    provides = Provides(embeddings={"niche_embedding_xy": "xy"})

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        # The compositions and their copy in the stored table, the cell ids, and the nearest landmarks of each cell.
        n_types = self._count_types(dataset)
        cell_bytes = (8 * n_types + 150) * dataset.n_cells
        # The landmarks have three copies during their search, and a graph.
        landmark_bytes = (12 * n_types + GRAPH_BYTES_PER_LANDMARK) * min(dataset.n_cells, MAX_LANDMARKS)
        return super().estimate_memory_bytes(dataset) + cell_bytes + landmark_bytes

    def describe_methods(self, dataset: Dataset) -> str:
        return f"{self.describe_niches(dataset)} Niches were embedded by UMAP (McInnes et al. 2018)."

    def run(self, dataset: Dataset, progress: Progress) -> NicheEmbeddingOutput:
        from nichelens.models.analysis.embedding.umap import compute_umap
        from nichelens.models.analysis.posterior.niche_composition import compute_niche_compositions

        niche_progress = progress.start_stage("Computing niches", 0, 0.3)
        type_names, probabilities = self.predict_types(dataset)
        cell_indices, compositions = compute_niche_compositions(
            dataset.layout("measured"), probabilities, self.neighbours, np.ones(dataset.n_cells, bool), niche_progress
        )
        del probabilities
        if len(cell_indices) < MIN_CELLS:
            raise NichelensError(
                f"{format_insufficient_count(len(cell_indices), 'cell')} "
                f"{pluralize(len(cell_indices), 'has', 'have')} a neighbour with a cell type, and UMAP needs "
                f"{MIN_CELLS}."
            )
        umap_progress = progress.start_stage("Optimising the embedding", 0.3, 1)
        embedding = compute_umap(compositions, seed=self.seed, progress=umap_progress)
        coordinates = np.full((dataset.n_cells, 2), np.nan, np.float32)
        coordinates[cell_indices] = embedding
        niche_table = pd.DataFrame({"cell": dataset.cell_ids[cell_indices], "x": embedding[:, 0], "y": embedding[:, 1]})
        fraction_table = pd.DataFrame(compositions, columns=type_names, copy=False).add_prefix("share of ")
        return NicheEmbeddingOutput(niche_table=niche_table.join(fraction_table), coordinates=coordinates)
