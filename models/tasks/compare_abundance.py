"""Tasks that compare the abundance of cell types (composition) and of cell states (Milo) between conditions."""

from dataclasses import dataclass

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.outputs import array_field
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.spatial.neighbours import build_mask
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, TaskInput
from nichelens.models.stats.sampling import subsample_indices
from nichelens.models.tasks.common.comparison import COUNT_MODEL_DESCRIPTION, DesignTask
from nichelens.models.tasks.common.comparison_outputs import ComparisonOutput
from nichelens.models.tasks.similarity import SOURCE_HELP, SimilarityTask, Source

MAX_MILO_CELLS = 100_000  # larger datasets are subsampled
# Within these limits, Milo is fast enough to run in a web request.
MAX_REQUEST_CELLS = 15_000
MAX_REQUEST_GENES = 1000
MAX_REQUEST_NEIGHBOURS = 200


@dataclass(frozen=True, kw_only=True)
class CompareComposition(DesignTask):
    """Test which cell types change in abundance between conditions, with replicates as the unit."""

    name, title = "compare-composition", "Composition between conditions"
    version = 2
    tested_features = ("composition",)

    relative_to: str | None = option(
        None, help="A reference cell type that is assumed not to change. By default the median cell type."
    )

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return "analysis" if self.get_dependencies(dataset) else "request"

    def describe_methods(self, dataset: Dataset) -> str:
        transformation = (
            f"log2 ratios to {self.relative_to}"
            if self.relative_to
            else "centred log2 ratios, and the median effect over cell types was subtracted (Zhou et al. 2022)"
        )
        return (
            f"Each replicate's cell type counts were transformed to {transformation}. "
            f"{self.describe_test_model(dataset)}"
        )

    def run(self, dataset: Dataset, progress: Progress) -> ComparisonOutput:
        from nichelens.models.analysis.comparison.composition import compare_composition

        comparison = compare_composition(dataset.get_labels(self.label), self.get_design(dataset), self.relative_to)
        return ComparisonOutput(**self.build_comparison_fields(dataset, comparison))


@dataclass(frozen=True, kw_only=True)
class MiloOutput(ComparisonOutput):
    """The output of `CompareMilo`.

    Attributes
    ----------
    members
        The cell indices of each neighbourhood, one row each, with the index cell first. The column `neighbourhood` of
        `test_table` is a row index into this array.
    """

    members: np.ndarray = array_field("members")


@dataclass(frozen=True, kw_only=True)
class CompareMilo(DesignTask, SimilarityTask):
    """Test for differential abundance of cell states between conditions, in neighbourhoods of similar cells (Milo)."""

    name, title = "compare-milo", "Differential abundance (Milo)"
    version, valid_earlier_versions = 4, (3,)
    tested_features = ("composition", "expression")

    source: Source = option("expression", help=SOURCE_HELP)  # a test between conditions defaults to raw counts
    neighbours: int = option(
        100, help="The number of nearest neighbours in expression space per neighbourhood.", minimum=10, maximum=1000
    )

    def validate_dataset(self, dataset: Dataset) -> None:
        DesignTask.validate_dataset(self, dataset)
        SimilarityTask.validate_dataset(self, dataset)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*DesignTask.get_inputs(self, dataset), *SimilarityTask.get_inputs(self, dataset)]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        is_fast = (
            dataset.n_cells <= MAX_REQUEST_CELLS
            and dataset.n_genes <= MAX_REQUEST_GENES
            and self.neighbours <= MAX_REQUEST_NEIGHBOURS
        )
        return "request" if is_fast and not self.get_dependencies(dataset) else "analysis"

    def get_cell_mask(self, dataset: Dataset) -> np.ndarray:
        """Return the selected cells, or a sample of the compared cells if these exceed `MAX_MILO_CELLS`."""
        if not self._is_sampled(dataset):
            return super().get_cell_mask(dataset)
        compared_indices = np.flatnonzero(self.get_design(dataset).units.codes >= 0)
        return build_mask(subsample_indices(compared_indices, MAX_MILO_CELLS, self.seed), dataset.n_cells)

    def describe_methods(self, dataset: Dataset) -> str:
        sample_text = f", in a random sample of {MAX_MILO_CELLS:,} cells" if self._is_sampled(dataset) else ""
        return (
            "Following Milo (Dann et al. 2022), each replicate's cells were counted in neighbourhoods of "
            f"{self.neighbours} cells in {self.representation_description}{sample_text}. "
            f"{self.describe_test_model(dataset, COUNT_MODEL_DESCRIPTION)} Effects are relative to the effect shared "
            "by most cells of every condition, if there was one, and each test was weighted by the inverse of its "
            "neighbourhood's radius."
        )

    def run(self, dataset: Dataset, progress: Progress) -> MiloOutput:
        from nichelens.models.analysis.comparison.milo import run_milo

        design = self.get_design(dataset)
        progress.start_stage("Embedding cells", 0, 0.4)
        cell_indices, embedding = self.compute_representation(dataset)
        is_compared = design.units.codes[cell_indices] >= 0
        milo = run_milo(
            embedding[is_compared],
            cell_indices[is_compared],
            dataset.get_labels(self.label),
            design,
            n_neighbours=self.neighbours,
            seed=self.seed,
            progress=progress.start_stage("Comparing neighbourhoods", 0.4, 1),
        )
        notes = []
        if self._is_sampled(dataset):
            notes.append(f"Neighbourhoods were made from a sample of {MAX_MILO_CELLS:,} cells.")
        return MiloOutput(
            **self.build_comparison_fields(dataset, milo.comparison, notes), members=milo.members.astype(np.int32)
        )

    def _is_sampled(self, dataset: Dataset) -> bool:
        return self.get_design(dataset).units.sizes.sum() > MAX_MILO_CELLS
