"""The `impute` task: predict the genes that a dataset's panel lacks."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.provides import Provides
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.shared_genes import MAX_GENES, find_shared_genes
from nichelens.models.framework.options import option, seed_option
from nichelens.models.framework.task import Task, TaskInput
from nichelens.models.imputation.output import MAX_FACTORS, MAX_TRAINING_CELLS, MIN_QUERY_CELLS, N_FOLDS, ImputeOutput
from nichelens.models.imputation.target_genes import find_target_genes

# Terms of the memory estimate.
BASE_BYTES, BYTES_PER_CELL, BYTES_PER_FACTOR, BYTES_PER_REFERENCE_GENE = 200_000_000, 700, 4, 12_000
BYTES_PER_TRAINING_ENTRY = 12  # for each shared gene of each reference cell that is fitted


@dataclass(frozen=True, kw_only=True)
class Impute(Task):
    """Predict the genes that a dataset's panel lacks from a reference that measured them, such as scRNA-seq."""

    name, title, command = "impute", "Gene imputation", "main"
    provides = Provides(is_model=True, has_imputed_genes=True)
    version = 2

    reference: str = option(help="A dataset of the same tissue that has more genes.", refers_to="dataset")
    layer: Literal["raw", "corrected"] = option("raw", help="The dataset's counts from which genes are predicted.")
    seed: int = seed_option()

    def get_reference(self, dataset: Dataset) -> Dataset:
        return dataset.library.dataset(self.reference)

    def validate_dataset(self, dataset: Dataset) -> None:
        reference = self.get_reference(dataset)
        if reference.id == dataset.id:
            raise NichelensError(f"reference is {dataset.name} itself. Choose another dataset that has more genes.")
        if dataset.n_cells < MIN_QUERY_CELLS:
            raise NichelensError(
                f"{dataset.name} has {format_count(dataset.n_cells, 'cell')}, and imputation needs at least "
                f"{MIN_QUERY_CELLS}."
            )
        if reference.scale == "scaled":
            raise NichelensError(
                f"The reference {reference.name} holds scaled values, from which expression levels cannot be "
                "recovered. Add it again from its counts."
            )
        dataset.get_layer(self.layer)
        find_shared_genes(dataset, np.arange(dataset.n_cells), [(reference, np.arange(reference.n_cells))])
        find_target_genes(dataset, reference)

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        reference = self.get_reference(dataset)
        n_training_entries = min(reference.n_cells, MAX_TRAINING_CELLS) * min(dataset.n_genes, MAX_GENES)
        return (
            BASE_BYTES
            + (BYTES_PER_CELL + BYTES_PER_FACTOR * min(reference.n_genes, MAX_FACTORS)) * dataset.n_cells
            + BYTES_PER_REFERENCE_GENE * reference.n_genes
            + BYTES_PER_TRAINING_ENTRY * n_training_entries
        )

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        reference, layout = self.get_reference(dataset), dataset.layout("measured") if dataset.is_spatial else None
        return [dataset.get_layer(self.layer), dataset.sections, layout, reference.get_layer(), reference.sections]

    def describe_methods(self, dataset: Dataset) -> str:
        layer_name = "resolVI-corrected" if self.layer == "corrected" else "raw"
        spatial_clause = " and shared between similar neighbouring cells" if dataset.is_spatial else ""
        return (
            f"Genes that {dataset.name} did not measure were imputed from {self.get_reference(dataset).name}. After "
            f"the two datasets were aligned on their shared genes ({layer_name} values of {dataset.name}), each gene's "
            "log-normalised expression was predicted by kernel ridge and non-negative regressions, which were "
            f"blended{spatial_clause} with weights from a {N_FOLDS}-fold cross-validation over panel genes. The same "
            f"held-out genes calibrated each gene's expected correlation with a measurement (seed {self.seed}). "
            f"The regressions used at most {MAX_TRAINING_CELLS:,} random reference cells, and rare populations, sought "
            "among all cells, were matched separately. Imputed values are predictions, and entered no statistical test."
        )

    def run(self, dataset: Dataset, progress: Progress) -> ImputeOutput:
        from nichelens.models.imputation.pipeline import impute_genes

        return impute_genes(dataset, self.get_reference(dataset), layer=self.layer, seed=self.seed, progress=progress)
