"""The base class of two-group tests that estimate the posterior probability of a change from a resolVI fit."""

from dataclasses import dataclass

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.outputs import info_field
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.posterior.change_probability import DEFAULT_MIN_LOG2_FOLD_CHANGE
from nichelens.models.framework.options import option, seed_option
from nichelens.models.framework.task import TaskInput
from nichelens.models.resolvi.output import require_fit
from nichelens.models.tasks.common.two_group_task import TwoGroupOutput, TwoGroupTask


@dataclass(frozen=True, kw_only=True)
class PosteriorTestOutput(TwoGroupOutput):
    """The output of a `PosteriorTestTask`. `group_sizes` holds the cell counts of the group and the reference."""

    group_sizes: list[int] = info_field("n_cells")


@dataclass(frozen=True, kw_only=True)
class PosteriorTestTask(TwoGroupTask):
    """A test that estimates the posterior probability of a change between the means of two groups of cells."""

    least_change: float = option(
        DEFAULT_MIN_LOG2_FOLD_CHANGE,
        help="The minimum absolute log2 fold change that counts as a change.",
        minimum=0,
        advanced=True,
    )
    seed: int = seed_option()

    def validate_dataset(self, dataset: Dataset) -> None:
        require_fit(dataset)
        super().validate_dataset(dataset)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [require_fit(dataset), self.get_compared_groups(dataset), dataset.conditions, dataset.replicates]

    def describe_comparison(self, dataset: Dataset) -> str:
        """Return the end of a methods sentence that starts with "The probability of a change was estimated"."""
        group_name, reference_name = self.get_compared_groups(dataset).names
        return (
            f"between {group_name} and {reference_name}{self.scope_suffix}, as the posterior probability that the log2 "
            f"ratio of the group means exceeds {self.least_change:g} in the observed direction, under an empirical "
            "Bayes mixture prior; q-values are posterior expected false discovery rates."
        )

    def require_testable_cells(self, dataset: Dataset, cell_counts: list[int], requirement: str) -> None:
        """Raise NichelensError if one of the `cell_counts` of the group and the reference is zero.

        The message says that no cell "has" the `requirement`.
        """
        for name, n_cells in zip(self.get_compared_groups(dataset).names, cell_counts, strict=True):
            if not n_cells:
                raise NichelensError(f"No cell of {name} has {requirement}. Choose another group.")
