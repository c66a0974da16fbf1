"""The base classes of the tasks that compare cells in their principal components or in resolVI's latent space."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.core.invalidation import NO_CONDITIONS
from nichelens.data.core.layers import SparseLayer
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_insufficient_count, pluralize
from nichelens.models.analysis.embedding.pca import (
    MAX_COMPONENTS,
    MAX_INPUT_COMPONENTS,
    compute_pca,
    estimate_pca_bytes,
)
from nichelens.models.analysis.embedding.strata import has_replicate_batches
from nichelens.models.framework.options import option, seed_option, selection_option
from nichelens.models.framework.task import Task, TaskInput
from nichelens.models.resolvi.output import DENOISE_TASK_NAME, read_fit
from nichelens.models.tasks.batches import BATCH_HELP, KEEP_CONDITIONS_HELP, Integration, combine_conditions

MIN_CELLS = 5

BASE_BYTES = 200_000_000  # the interpreter with numba, and the blocks in the threads
BYTES_PER_DATASET_CELL = 32  # represented or not: the codes of four columns, and two arrays of cell indices
GRAPH_BYTES_PER_CELL = 280  # 30 scores, and either the highest z-scores or the nearest landmarks
INTEGRATION_BYTES_PER_CELL, BYTES_PER_BATCH = 620, 300_000  # two copies of 60 scores, and 30 corrected ones

Source = Literal["expression", "corrected", "resolvi"]
SOURCE_HELP = "The representation of the cells: PCA of raw or of corrected expression, or resolVI's latent space."


@dataclass(frozen=True, kw_only=True)
class SimilarityTask(Task):
    """A task on the principal components or the resolVI latent space of the selected cells."""

    source: Source = option("expression", denoised_default="corrected", help=SOURCE_HELP)
    selection: str | None = selection_option()
    seed: int = seed_option()

    @property
    def representation_description(self) -> str:
        """The representation, as a phrase for the methods text."""
        if self.source == "resolvi":
            return "resolVI's latent space"
        values = "resolVI-corrected expression" if self.source == "corrected" else "raw expression"
        return f"up to {MAX_COMPONENTS} principal components of {values}"

    @property
    def source_notes(self) -> list[str]:
        """A note for the user if the representation is a denoised one."""
        if self.source == "expression":
            return []
        return [f"This uses {self.representation_description}. For raw counts, choose the source 'expression'."]

    def validate_dataset(self, dataset: Dataset) -> None:
        if self.source != "expression":
            dataset.get_layer("corrected")  # raises an error if the dataset has not been denoised
        if (n_cells := dataset.get_selection(self.selection).mask.sum()) < MIN_CELLS:
            raise NichelensError(f"{self.title} needs at least {MIN_CELLS} cells, and there are {n_cells}.")

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        source = dataset.get_current_result(DENOISE_TASK_NAME) if self.source == "resolvi" else self.get_layer(dataset)
        return [source, dataset.get_selection(self.selection)]

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        graph_bytes = GRAPH_BYTES_PER_CELL * self.count_cells(dataset)
        peak_bytes = max(self.estimate_representation_bytes(dataset), graph_bytes)
        return BASE_BYTES + BYTES_PER_DATASET_CELL * dataset.n_cells + peak_bytes

    def estimate_representation_bytes(self, dataset: Dataset) -> int:
        """Return the peak memory of `compute_representation`."""
        return 0 if self.source == "resolvi" else estimate_pca_bytes(self.count_cells(dataset), dataset.n_genes)

    def count_cells(self, dataset: Dataset) -> int:
        """Return the number of cells to represent."""
        return int(self.get_cell_mask(dataset).sum())

    def get_layer(self, dataset: Dataset) -> SparseLayer:
        """Return the expression values that go with `source`. For the latent space, these are the corrected counts."""
        return dataset.sparse_layer("raw" if self.source == "expression" else "corrected")

    def get_cell_mask(self, dataset: Dataset) -> np.ndarray:
        """Return the (n_cells,) mask of the cells to represent."""
        return dataset.get_selection(self.selection).mask

    def compute_representation(
        self, dataset: Dataset, max_components: int = MAX_COMPONENTS
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute the coordinates of the selected cells in the space that `source` names.

        Returns
        -------
        cell_indices
            The selected cells that express at least one gene.
        points
            Their coordinates, of shape (len(cell_indices), n_dimensions).
        """
        selection_mask = self.get_cell_mask(dataset)
        if self.source == "resolvi":
            latent = read_fit(dataset).latent_mean
            cell_indices = np.flatnonzero(selection_mask & np.isfinite(latent[:, 0]))
            points = latent[cell_indices]
        else:
            layer = self.get_layer(dataset)
            cell_indices = np.flatnonzero(selection_mask & (np.diff(layer.by_cell.indptr) > 0))
            gene_mask = dataset.get_measured_genes(cell_indices)
            points = compute_pca(
                layer.by_cell,
                cell_indices,
                gene_mask,
                value_scale=layer.scale,
                seed=self.seed,
                max_components=max_components,
            )
        if len(cell_indices) < MIN_CELLS:
            raise NichelensError(
                f"{format_insufficient_count(len(cell_indices), 'cell')} "
                f"{pluralize(len(cell_indices), 'has', 'have')} any expression, and {self.title} needs {MIN_CELLS}. "
                "Select more cells."
            )
        return cell_indices, points


@dataclass(frozen=True, kw_only=True)
class IntegratedTask(SimilarityTask):
    """A task on a representation without batch effects. A statistical test must not derive from this class."""

    implied_parameters: ClassVar[Mapping[str, Any]] = asdict(Integration())

    integrate: bool | None = option(
        None,
        help="Remove the differences between batches. By default as `nichelens integrate` chose, else on for "
        "dissociated cells with batches.",
    )
    batch: str | None = option(None, help=BATCH_HELP, refers_to="column")
    keep_conditions: bool | None = option(None, help=f"{KEEP_CONDITIONS_HELP} By default on.")

    @property
    def integration(self) -> Integration:
        """The settings of a task whose defaults are resolved."""
        return Integration(bool(self.integrate), self.batch, bool(self.keep_conditions))

    def resolve_defaults(self, dataset: Dataset) -> Self:
        """Fill in the dataset's choice of integration, and turn it off if these cells have no batches to compare."""
        task = super().resolve_defaults(dataset)
        if self.integrate is not False:
            settings = Integration.from_dataset(dataset, batch=self.batch, keep_conditions=self.keep_conditions)
            if self.integrate or self.batch or self.keep_conditions is False:  # an explicit request is never ignored
                settings = replace(settings, integrate=True)
                settings.validate_dataset(dataset)
            task = replace(task, **asdict(settings.to_effective(dataset)))
        return task if task.integrate and task._has_replicates(dataset) else replace(task, **self.implied_parameters)

    def list_protected_columns(self, dataset: Dataset) -> list[str]:
        """Return the columns between whose groups integration keeps the differences."""
        return [dataset.roles.condition] if self.keep_conditions and dataset.roles.condition else []

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        inputs = super().get_inputs(dataset)
        if self.integrate:
            inputs += [self.integration.get_batches(dataset), *self._list_protected_groups(dataset)]
            if self.keep_conditions and dataset.conditions is None:
                inputs.append(NO_CONDITIONS)
        return inputs

    def estimate_representation_bytes(self, dataset: Dataset) -> int:
        pca_bytes = super().estimate_representation_bytes(dataset)
        if not self.integrate:
            return pca_bytes
        n_batches = len(self.integration.get_batches(dataset))
        return max(pca_bytes, INTEGRATION_BYTES_PER_CELL * self.count_cells(dataset) + BYTES_PER_BATCH * n_batches)

    def describe_integration(self, dataset: Dataset) -> str:
        """Return a space and the sentence on integration for the methods text, or "" without integration."""
        if not self.integrate:
            return ""
        columns = " and ".join(self.list_protected_columns(dataset))
        protection = f", keeping differences by {columns} that exceed those between batches" if columns else ""
        return (
            f" Beforehand, batches ({self.batch}) were integrated in that space by a variant of Harmony (Korsunsky et "
            f"al. 2019) with a robust mixed model and no diversity penalty{protection}."
        )

    def list_notes(self, dataset: Dataset) -> list[str]:
        """Return the notes on the representation."""
        return self.source_notes + (self.integration.list_caveats(dataset) if self.integrate else [])

    def compute_representation(
        self, dataset: Dataset, max_components: int = MAX_COMPONENTS
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self.integrate:
            return super().compute_representation(dataset, max_components)
        cell_indices, points = super().compute_representation(dataset, MAX_INPUT_COMPONENTS)
        return cell_indices, self.integrate_points(dataset, cell_indices, points)[:, :max_components]

    def integrate_points(
        self, dataset: Dataset, cell_indices: np.ndarray, points: np.ndarray, output_rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the `points` of the cells at `cell_indices`, or their `output_rows`, without batch effects."""
        from nichelens.models.analysis.embedding.integration import integrate_batches

        design_codes = self._get_design_codes(dataset, cell_indices)
        return integrate_batches(points, *design_codes, seed=self.seed, output_rows=output_rows)

    def _list_protected_groups(self, dataset: Dataset) -> list[Groups]:
        return [dataset.get_column(name).groups for name in self.list_protected_columns(dataset)]

    def _get_design_codes(self, dataset: Dataset, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        condition_codes = combine_conditions(self._list_protected_groups(dataset), dataset.n_cells)
        return self.integration.get_batches(dataset).codes[cells], condition_codes[cells]

    def _has_replicates(self, dataset: Dataset) -> bool:
        cell_mask = self.get_cell_mask(dataset)
        if cell_mask.all() and set(self.list_protected_columns(dataset)) <= {dataset.roles.condition}:
            return True  # `Integration.find_obstacle` has checked this design
        return bool(cell_mask.any()) and has_replicate_batches(*self._get_design_codes(dataset, cell_mask))


@dataclass(frozen=True, kw_only=True)
class RarePopulationTask(IntegratedTask):
    """A task on the result of `CellGraph`: a graph of sampled cells, and the rare populations among all cells."""

    version, valid_earlier_versions = 2, (1,)  # a new version of `CellGraph` needs one here too

    def describe_rare_search(self, dataset: Dataset, outcome_clause: str) -> str:
        """Return a space and a sentence that ends in `outcome_clause`, or "" if there are too few cells to search."""
        from nichelens.models.analysis.embedding.rare_populations import MAX_FRACTION, MIN_SEARCH_CELLS, MIN_SIZE

        cell_indices = np.flatnonzero(self.get_cell_mask(dataset))
        if len(cell_indices) < MIN_SEARCH_CELLS:
            return ""
        genes = "all genes" if dataset.get_measured_genes(cell_indices).all() else "the genes common to their panels"
        return (
            f" All cells and {genes} were searched, in {self.get_layer(dataset).name} expression, for rare populations "
            f"({MIN_SIZE} cells to {MAX_FRACTION:.0%} of cells) with marker genes and a gap to the most similar cells, "
            f"and {outcome_clause}."
        )
