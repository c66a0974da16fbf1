"""The `annotate` task: label transfer from a labelled reference."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.provides import Provides
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.shared_genes import MAX_GENES, MIN_REFERENCE_CELLS, find_shared_genes
from nichelens.models.annotation.output import (
    ANNOTATE_TASK_NAME,
    MAX_REFERENCE_CELLS,
    MAX_TYPES,
    MIN_QUERY_CELLS,
    MIN_TYPE_CELLS,
    AnnotateOutput,
)
from nichelens.models.framework.options import option, seed_option
from nichelens.models.framework.task import Task, TaskInput

# Terms of the memory estimate.
BASE_BYTES, BYTES_PER_CELL, BYTES_PER_TRAINING_ENTRY, BYTES_PER_TYPE_AND_GENE = 170_000_000, 550, 16, 100
BYTES_PER_PROPORTION = 12
LAYER_TITLES = {"raw": "raw", "corrected": "resolVI-corrected"}


@dataclass(frozen=True, kw_only=True)
class Annotate(Task):
    """Transfer cell types from a labelled reference, with a probability for each cell, or proportions for spots."""

    name, title, command = ANNOTATE_TASK_NAME, "Label transfer", "main"
    provides = Provides(is_model=True)
    version, valid_earlier_versions = 2, (1,)

    reference: str = option(help="A labelled dataset of the same tissue, dissociated or spatial.", refers_to="dataset")
    reference_label: str | None = option(
        None, label="Reference labels", help="The reference's column to transfer. By default its cell types."
    )
    min_probability: float = option(
        0.0,
        label="Minimum probability",
        help="Also leave a cell unassigned if its most probable type has a lower probability.",
        minimum=0,
        maximum=1,
    )
    assign_all: bool = option(
        False,
        help="Give cells their most probable type even if they, or the whole dataset, do not match the reference.",
        advanced=True,
    )
    mode: Literal["labels", "proportions"] | None = option(
        None,
        help="Whether to classify cells, or to deconvolve spots into proportions of the types. By default, a dataset "
        "of spots or bins is deconvolved if the reference has cells.",
    )
    layer: Literal["raw", "corrected"] = option(
        "raw", help="Use the dataset's raw counts or its resolVI-corrected counts.", advanced=True
    )
    reference_layer: Literal["raw", "corrected"] = option(
        "raw", help="Use the reference's raw counts or its resolVI-corrected counts.", advanced=True
    )
    seed: int = seed_option()

    def get_reference(self, dataset: Dataset) -> Dataset:
        return dataset.library.dataset(self.reference)

    def get_reference_column(self, dataset: Dataset) -> str:
        """Return the name of the reference's column that is transferred."""
        reference = self.get_reference(dataset)
        if (column_name := self.reference_label or reference.label_column) is None:
            names = [name for name, column in reference.columns.items() if column.kind == "category"]
            advice = f"Set reference_label to one of {format_choices(names)}, or choose" if names else "Choose"
            raise NichelensError(f"The reference {reference.name} has no cell types. {advice} another reference.")
        return column_name

    def should_deconvolve(self, dataset: Dataset) -> bool:
        if self.mode:
            return self.mode == "proportions"
        reference_type = self.get_reference(dataset).manifest.observation_type
        return dataset.manifest.observation_type != "cells" and reference_type == "cells"

    def validate_dataset(self, dataset: Dataset) -> None:
        reference = self.get_reference(dataset)
        if reference.id == dataset.id:
            raise NichelensError(f"reference is {dataset.name} itself. Choose another dataset that has labels.")
        if dataset.n_cells < MIN_QUERY_CELLS:
            raise NichelensError(
                f"{dataset.name} has {format_count(dataset.n_cells, 'cell')}, and label transfer needs at least "
                f"{MIN_QUERY_CELLS}."
            )
        column_name = self.get_reference_column(dataset)
        labels, subject = reference.get_labels(column_name), f"The column {column_name!r} of {reference.name}"
        is_transferable = labels.sizes >= MIN_TYPE_CELLS
        if not 2 <= (n_types := int(is_transferable.sum())) <= MAX_TYPES:
            raise NichelensError(
                f"{subject} has {n_types:,} {'type' if n_types == 1 else 'types'} of at least {MIN_TYPE_CELLS} cells, "
                f"and label transfer needs from 2 to {MAX_TYPES:,}. Set reference_label to another column."
            )
        cell_indices = np.flatnonzero(np.append(is_transferable, False)[labels.codes])
        if len(cell_indices) < MIN_REFERENCE_CELLS:
            raise NichelensError(
                f"{subject} labels {format_count(len(cell_indices), 'cell')}, and label transfer needs at least "
                f"{MIN_REFERENCE_CELLS}."
            )
        dataset.get_layer(self.layer)
        reference.get_layer(self.reference_layer)
        find_shared_genes(dataset, np.arange(dataset.n_cells), [(reference, cell_indices)])

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        reference = self.get_reference(dataset)
        n_types = len(reference.get_labels(self.get_reference_column(dataset)))
        n_training_cells = min(max(reference.n_cells, dataset.n_cells), MAX_REFERENCE_CELLS)
        training_bytes = BYTES_PER_TRAINING_ENTRY * n_training_cells * min(dataset.n_genes, MAX_GENES)
        marker_bytes = BYTES_PER_TYPE_AND_GENE * n_types * max(dataset.n_genes, reference.n_genes)
        bytes_per_cell = BYTES_PER_CELL + BYTES_PER_PROPORTION * n_types * self.should_deconvolve(dataset)
        return BASE_BYTES + max(training_bytes, marker_bytes) + bytes_per_cell * dataset.n_cells

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        reference = self.get_reference(dataset)
        labels = reference.get_labels(self.get_reference_column(dataset))
        reference_inputs: list[TaskInput] = [reference.get_layer(self.reference_layer), reference.sections, labels]
        return [dataset.get_layer(self.layer), dataset.sections, *reference_inputs]

    def describe_methods(self, dataset: Dataset) -> str:
        sentences = [
            f"The labels {self.get_reference_column(dataset)!r} of {self.get_reference(dataset).name} "
            f"({LAYER_TITLES[self.reference_layer]} values) were transferred to {dataset.name} "
            f"({LAYER_TITLES[self.layer]} values) with Nichelens (seed {self.seed})."
        ]
        if self.should_deconvolve(dataset):
            sentences.append(
                "Each spot was deconvolved into the types' mean profiles by gene-weighted Poisson regression, "
                "corrected for each gene's detection efficiency, and labelled with the type of the largest proportion."
            )
        else:
            sentences.append(
                "After the datasets were aligned on their shared genes, cells were classified by an ensemble of "
                "temperature-scaled linear discriminants on random halves of those genes, refined by self-training."
            )
            sentences.append(
                "Rare populations were sought among all cells, and the probabilities of rare types were corrected "
                "by a negative binomial likelihood ratio and by their estimated frequencies."
            )
            if not self.assign_all:
                sentences.append("Cells of populations that fitted no reference type were left unassigned.")
        if self.get_reference(dataset).n_cells > MAX_REFERENCE_CELLS:
            sentences.append(f"At most {MAX_REFERENCE_CELLS:,} reference cells were used, sampled by type.")
        if self.min_probability:
            sentences.append(f"Labels with a probability below {self.min_probability:g} were discarded.")
        return " ".join(sentences)

    def run(self, dataset: Dataset, progress: Progress) -> AnnotateOutput:
        from nichelens.models.annotation.pipeline import DatasetLayer, annotate_dataset

        return annotate_dataset(
            DatasetLayer(dataset, self.layer),
            DatasetLayer(self.get_reference(dataset), self.reference_layer),
            self.get_reference_column(dataset),
            deconvolve=self.should_deconvolve(dataset),
            min_probability=self.min_probability,
            assign_all=self.assign_all,
            seed=self.seed,
            progress=progress,
        )
