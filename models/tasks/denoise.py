"""The task that fits resolVI to a spatial dataset, or maps the dataset onto the fit of a reference."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.core.provides import Provides
from nichelens.data.core.results import Result
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.parallel import BLAS_LIMIT
from nichelens.data.runtime.progress import Progress
from nichelens.models.framework.options import DeviceName, device_option, option, seed_option
from nichelens.models.framework.task import QueueName, Task, TaskInput
from nichelens.models.resolvi.memory import estimate_fit_bytes
from nichelens.models.resolvi.output import (
    DENOISE_TASK_NAME,
    DenoiseOutput,
)
from nichelens.models.tasks.common.denoise_inputs import (
    MIN_GENES,
    get_categorical_covariates,
    get_continuous_covariates,
    get_preserved_conditions,
    get_training_labels,
    match_anchor_genes,
    match_reference_genes,
    read_anchor_cells,
)
from nichelens.models.tasks.common.denoise_output import build_denoise_output

if TYPE_CHECKING:
    from nichelens.models.resolvi.geometry import NeighbourGeometry
    from nichelens.models.resolvi.training_data import TrainingData

MIN_CELLS = 20


@dataclass(frozen=True, kw_only=True)
class Denoise(Task):
    """Remove misassigned transcripts and background from each cell's counts with resolVI."""

    name, title, command = DENOISE_TASK_NAME, "resolVI", "main"
    provides = Provides(is_model=True, layer_prefix="resolvi", embeddings={"X_resolvi": "latent"})
    version = 4

    use_labels: bool = option(
        False, help="Train semi-supervised on the cell type labels, which may be partly missing, and predict them."
    )
    reference: str | None = option(
        None,
        help="Map onto this dataset's resolVI model (scArches), and transfer its labels if it was trained with any.",
        refers_to="dataset",
    )
    anchor: str | None = option(
        None,
        help="A dissociated dataset of the same tissue, whose cells bound each cell type's true expression.",
        refers_to="dataset",
        advanced=True,
    )
    label: str | None = option(
        None, help="The column of labels. By default the dataset's cell types.", refers_to="column", advanced=True
    )
    clean_labels: bool = option(
        True, help="Exclude labels that disagree with the cell's neighbours in the latent space.", advanced=True
    )
    batch: str | None = option(
        None, help="The column of technical batches. By default the section.", refers_to="column", advanced=True
    )
    covariates: tuple[str, ...] = option(
        (),
        help="Further categorical or continuous covariates to keep out of the latent space.",
        refers_to="column",
        advanced=True,
    )
    likelihood: Literal["negative-binomial", "poisson"] = option(
        "negative-binomial", help="The distribution of the true counts.", advanced=True
    )
    min_counts: int = option(20, help="Flag cells with fewer counts as low-count cells.", minimum=0, advanced=True)
    seed: int = seed_option()
    device: DeviceName = device_option()

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return "fit"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        n_labels = len(self._get_training_labels(dataset) or ())
        return estimate_fit_bytes(dataset.sparse_layer().by_cell, len(dataset.sections), n_labels)

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        if self.reference is None:
            return []
        reference = dataset.library.dataset(self.reference)
        reference_fit = reference.get_current_result(self.name)
        if reference_fit is None:
            return [
                (Denoise(use_labels=self.use_labels, label=self.label, seed=self.seed, device=self.device), reference)
            ]
        if self.use_labels and not DenoiseOutput.from_result(reference_fit).label_names:
            raise NichelensError(f"{reference.name} was denoised without labels. Denoise it with them first.")
        return []

    def validate_dataset(self, dataset: Dataset) -> None:
        if not dataset.is_spatial:
            raise NichelensError(f"resolVI needs measured positions, and {dataset.name} holds dissociated cells.")
        if not dataset.is_counts:
            raise NichelensError(
                f"resolVI needs raw counts, and {dataset.name} holds {dataset.scale} values. Import its counts."
            )
        n_cells = np.count_nonzero(np.diff(dataset.sparse_layer().by_cell.indptr))
        if n_cells < (1 if self.reference else MIN_CELLS) or dataset.n_genes < MIN_GENES:
            raise NichelensError(
                f"resolVI needs at least {MIN_CELLS} cells with counts and {MIN_GENES} genes, and {dataset.name} has "
                f"{format_count(n_cells, 'such cell')} and {format_count(dataset.n_genes, 'gene')}."
            )
        if self.label and not self.use_labels:
            raise NichelensError(
                f"The option 'Label' is {self.label!r}, but it has no effect without 'Use labels'. Set that too."
            )
        # These getters are called only to validate the options that they read.
        get_categorical_covariates(dataset, self.covariates, self.batch)
        self._get_training_labels(dataset)
        if self.reference:
            match_reference_genes(dataset, dataset.library.dataset(self.reference))
        if self.anchor:
            match_anchor_genes(dataset, dataset.library.dataset(self.anchor))

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [
            dataset.get_layer(),
            dataset.layout("measured"),
            self._get_reference_fit(dataset),
            dataset.library.dataset(self.anchor).get_layer() if self.anchor else None,
            dataset.sections,
            self._get_preserved_conditions(dataset),
            self._get_training_labels(dataset),
            *get_categorical_covariates(dataset, self.covariates, self.batch),
            *get_continuous_covariates(dataset, self.covariates),
        ]

    def describe_methods(self, dataset: Dataset) -> str:
        supervision = "semi-supervised" if self.use_labels else "unsupervised"
        likelihood = "Poisson" if self.likelihood == "poisson" else "negative binomial"
        training = f"{supervision}; {likelihood} likelihood"
        if self.reference:
            reference_name = dataset.library.dataset(self.reference).name
            training = f"mapped onto the model of {reference_name} with its decoder frozen"
        covariates = ", ".join([self.batch or "section", *self.covariates])
        admixture = ""
        if dataset.manifest.observation_type == "cells":
            bound = (
                f", bounded by the dissociated cells of {dataset.library.dataset(self.anchor).name}"
                if self.anchor
                else ""
            )
            admixture = (
                f", extended by a Poisson mixture of cell type profiles{bound}. Rare populations were sought among all "
                "cells, and were oversampled wherever training used a sample"
            )
        return (
            "Misassigned transcripts were estimated with Nichelens's implementation of resolVI (Ergen and Yosef 2025; "
            f"{training}; technical covariates: {covariates}; seed {self.seed}){admixture}."
        )

    def run(self, dataset: Dataset, progress: Progress) -> DenoiseOutput:
        from nichelens.models.nn.device import run_on_device
        from nichelens.models.resolvi.geometry import compute_geometry

        # Stages overlap in threads. Without a constant BLAS limit, rounding would depend on their timing.
        with BLAS_LIMIT, ThreadPoolExecutor(1) as pool:
            geometry = pool.submit(compute_geometry, dataset.layout("measured"))
            training_data = self._build_training_data(dataset, geometry.result)
            return run_on_device(self.device, lambda: self._fit_model(dataset, training_data, progress), progress)

    def _fit_model(self, dataset: Dataset, training_data: TrainingData, progress: Progress) -> DenoiseOutput:
        from nichelens.models.resolvi.model import fit_resolvi, map_query

        anchor = read_anchor_cells(dataset, dataset.library.dataset(self.anchor), self.seed) if self.anchor else None
        fit_progress = progress.start_stage("Fitting", 0, 0.99)
        if reference_fit := self._get_reference_fit(dataset):
            reference = DenoiseOutput.from_result(reference_fit)
            reference_indices = match_reference_genes(dataset, dataset.library.dataset(self.reference or ""))
            fit = map_query(
                training_data, reference, reference_indices, anchor=anchor, seed=self.seed, progress=fit_progress
            )
            label_names = reference.label_names
        else:
            labels = self._get_training_labels(dataset)
            fit = fit_resolvi(
                training_data,
                labels=labels,
                anchor=anchor,
                clean_labels=self.clean_labels,
                poisson=self.likelihood == "poisson",
                seed=self.seed,
                progress=fit_progress,
            )
            label_names = list(labels.names) if labels else []
        if self.anchor and not fit.n_anchored_types:
            raise NichelensError(
                f"The anchor {dataset.library.dataset(self.anchor).name} bounds no cell type of {dataset.name}, "
                "because one of them has too few cells or counts. Choose another anchor, or none."
            )
        progress.start_stage("Storing", 0.99, 1)
        removes_condition_effects = (
            len(dataset.conditions or ()) > 1 and not self.reference and self._get_preserved_conditions(dataset) is None
        )
        return build_denoise_output(
            dataset,
            training_data,
            fit,
            label_names=label_names,
            continuous_covariate_names=[column.name for column in get_continuous_covariates(dataset, self.covariates)],
            min_counts=self.min_counts,
            removes_condition_effects=removes_condition_effects,
        )

    def _get_preserved_conditions(self, dataset: Dataset) -> Groups | None:
        return None if self.reference else get_preserved_conditions(dataset, self.covariates, self.batch)

    def _get_training_labels(self, dataset: Dataset) -> Groups | None:
        return get_training_labels(dataset, self.label) if self.use_labels and not self.reference else None

    def _get_reference_fit(self, dataset: Dataset) -> Result | None:
        return dataset.library.dataset(self.reference).get_current_result(self.name) if self.reference else None

    def _build_training_data(self, dataset: Dataset, get_geometry: Callable[[], NeighbourGeometry]) -> TrainingData:
        from nichelens.models.resolvi.batch_design import BatchDesign
        from nichelens.models.resolvi.training_data import TrainingData

        covariates = {
            column.name: column.numeric_values for column in get_continuous_covariates(dataset, self.covariates)
        }
        if reference_fit := self._get_reference_fit(dataset):
            # The frozen decoder takes the reference's continuous covariates, in the reference's order.
            reference_names = DenoiseOutput.from_result(reference_fit).continuous_covariate_names
            if unknown_names := [name for name in covariates if name not in reference_names]:
                raise NichelensError(
                    f"The reference's model has no covariate {unknown_names[0]!r}. Remove it from the covariates."
                )
            missing_values = np.full(dataset.n_cells, np.nan)
            covariates = {name: covariates.get(name, missing_values) for name in reference_names}
        design = BatchDesign.from_covariates(
            dataset.sections,
            get_categorical_covariates(dataset, self.covariates, self.batch),
            list(covariates.values()),
            self._get_preserved_conditions(dataset),
        )
        return TrainingData(
            counts=dataset.sparse_layer().by_cell,
            get_geometry=get_geometry,
            design=design,
            n_measured_genes=dataset.get_measured_genes_by_group(dataset.sections),
            has_single_cells=dataset.manifest.observation_type == "cells",
            scratch_directory=dataset.library.paths.root,
        )
