"""The base class of comparisons between conditions, which holds the options of the experimental design."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.comparison.confounding import INDIVIDUAL_COLUMN_PATTERN
from nichelens.models.analysis.comparison.design_builder import MAX_UNITS, build_design
from nichelens.models.analysis.comparison.result import Comparison
from nichelens.models.framework.options import option
from nichelens.models.framework.task import TaskInput
from nichelens.models.stats.condition_series import Spacing
from nichelens.models.stats.design import NO_P_VALUES_PREFIX, Design
from nichelens.models.tasks.common.comparison_outputs import ComparisonFields, DesignFields, build_value_table
from nichelens.models.tasks.common.label_task import LabelTask

SUBGROUP_PREFIX = "subgroup_by_"  # the name prefix of the columns that `CompareReplicates.save_subgroups` adds
SCALED_DIFFERENCE = "difference in scaled values"  # the value of the column `scale` for scaled expression values
RANK_TEST_IMPORT_BYTES = 30_000_000  # for scipy.stats
MAX_NAMED_OUTLIERS = 3  # replicates that the note on outliers lists by name
OUTLIER_NOTE_PREFIX = "Outlying replicates:"
SUBGROUP_WARNING = (
    "These subgroups were found in this dataset. Whatever goes with the values that made them will differ too."
)
# `Design.fingerprint` hashes these two reasons, so rewording one changes result keys.
NO_REPLICATES_REASON = (
    "no column says which animal or patient each cell is from. Sections or cells of one individual are not "
    "independent, so each dot is a section and only effects are shown. Choose the replicate column for tests."
)
CIRCULAR_TEST_REASON = (
    "these subgroups were found from the very values that are compared here, so they differ by construction."
)
# Descriptions of the two models for the methods text.
LINEAR_MODEL_DESCRIPTION = "a weighted linear model with moderated variances (Smyth 2004)"
COUNT_MODEL_DESCRIPTION = (
    "a negative binomial model with dispersions estimated as in DESeq2 (Love et al. 2014), pseudocounts of half the "
    "leverage, and likelihood ratio statistics referred to the F distribution"
)


@dataclass(frozen=True, kw_only=True)
class DesignTask(LabelTask):
    """A task that compares the biological replicates of several conditions."""

    # The features of `CompareReplicates` that this task tests. Testing subgroups derived from them is circular.
    tested_features: ClassVar[tuple[str, ...]] = ()
    min_conditions: ClassVar[int] = 2
    effect_scale: ClassVar[str] = "log2 change in abundance"  # the value of the column `scale`

    groups: tuple[str, str] | None = option(
        None,
        help="Two conditions, A and B. Effects are B relative to the reference group A. By default all conditions.",
    )
    order: tuple[str, ...] = option(
        (), help="Instead of two groups, these conditions in this order. The first is the reference group."
    )
    trend: bool = option(False, help="Test for a linear trend along ordered conditions instead of any difference.")
    spacing: Spacing = option(
        "auto",
        help="The axis of a trend over times or doses. By default linear, or log if they span more than 20-fold.",
        advanced=True,
    )
    pair_by: str | None = option(
        None, help="A column whose values pair replicates across conditions, such as litter.", refers_to="column"
    )
    covariates: tuple[str, ...] = option(
        (), help="A column to adjust for, such as sex, age or batch.", refers_to="column"
    )
    condition: str | None = option(
        None, help="The column of conditions. By default the dataset's.", refers_to="column", advanced=True
    )
    replicate: str | None = option(
        None, help="The column of animals or patients. By default the dataset's.", refers_to="column", advanced=True
    )
    ignore_batches: bool = option(
        False, help="Test even if a column such as batch or run is confounded with the condition.", advanced=True
    )
    assume_independent: bool = option(
        False, help="Test even if replicates come from one individual, as separate cultures may.", advanced=True
    )

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        if self.groups and self.order:
            raise NichelensError(
                f"Give either the option 'groups' ({', '.join(self.groups)}) or 'order' ({', '.join(self.order)}), "
                "not both."
            )
        self.get_design(dataset)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        # The columns are listed beside the design so that editing one invalidates the current result.
        column_names = filter(None, (self.get_condition_column(dataset), self.get_replicate_column(dataset)))
        return [dataset.get_labels(self.label), self.get_design(dataset), *map(dataset.get_labels, column_names)]

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        return super().estimate_memory_bytes(dataset) + RANK_TEST_IMPORT_BYTES

    def get_condition_column(self, dataset: Dataset) -> str | None:
        return self.condition or dataset.roles.condition

    def get_replicate_column(self, dataset: Dataset) -> str | None:
        return self.replicate or dataset.roles.replicate

    def get_design(self, dataset: Dataset) -> Design:
        """Return the design that this task's options give on `dataset`. Recent designs are cached."""
        condition, replicate = self.get_condition_column(dataset), self.get_replicate_column(dataset)
        if condition is None and self.min_conditions > 1:
            raise NichelensError(
                f"{dataset.name} has no condition column. Choose one on the Datasets page, or give the option "
                "'condition'."
            )
        if condition and condition in (replicate, self.pair_by, *self.covariates):
            raise NichelensError(
                f"Column {condition!r} holds the conditions, so it cannot also be used for the options 'replicate', "
                "'pair_by' or 'covariates'."
            )
        columns = [
            *(column for column in dataset.columns.values() if not column.source_task),
            *map(dataset.get_column, filter(None, (condition, replicate, self.pair_by, *self.covariates))),
        ]
        circular_prefixes = tuple(SUBGROUP_PREFIX + features for features in self.tested_features)
        request = _DesignRequest(
            task=self.derive_task(DesignTask, condition=condition, replicate=replicate, label=None),
            invalid_reason=CIRCULAR_TEST_REASON if (condition or "").startswith(circular_prefixes) else None,
            min_conditions=self.min_conditions,
            dataset_state=(
                dataset.directory,
                dataset.filter_fingerprint,
                dataset.roles,
                *((column.name, column.fingerprint) for column in columns),
            ),
            dataset=dataset,
        )
        return _build_cached_design(request)

    def describe_test_model(self, dataset: Dataset, model_description: str = LINEAR_MODEL_DESCRIPTION) -> str:
        """Return the sentences of the methods text that state the design and the test."""
        design = self.get_design(dataset)
        conditions = [
            f"{name} (n = {n_units})"
            for name, n_units in zip(design.condition_names, np.bincount(design.condition_codes), strict=True)
        ]
        if design.untestable_reason:
            return f"Effects are given for {', '.join(conditions)}, without tests: {design.untestable_reason}"
        hypothesis = {
            "difference": f"{conditions[-1]} was compared with {conditions[0]}",
            "any": f"{', '.join(conditions)} were tested for any difference (F-test)",
            "trend": f"a linear trend was tested along {', '.join(conditions)}, with {design.trend_spacing} spacing,",
        }[design.hypothesis]
        adjustment = f", adjusting for {design.adjustment_description}" if design.adjusted_for else ""
        return (
            f"With the biological replicate as the unit, {hypothesis} by {model_description}{adjustment}. A feature "
            "with an outlying replicate was tested with and without it, and the larger p-value was kept. P-values "
            "were adjusted by the method of Benjamini and Hochberg."
        )

    def build_design_fields(self, dataset: Dataset) -> DesignFields:
        """Return the constructor arguments of `DesignOutput`."""
        design = self.get_design(dataset)
        return DesignFields(
            condition_names=list(design.condition_names),
            hypothesis=design.hypothesis,
            is_tested=design.untestable_reason is None,
            pair_codes=None if design.pair_codes is None else design.pair_codes.tolist(),
            label_column=self.label or dataset.label_column,
            condition_column=self.get_condition_column(dataset),
        )

    def build_comparison_fields(
        self, dataset: Dataset, comparison: Comparison, task_notes: Sequence[str] = (), *, is_scaled: bool = False
    ) -> ComparisonFields:
        """Return the constructor arguments of `ComparisonOutput`, to which a subclass adds its own.

        Parameters
        ----------
        dataset
            The dataset on which the task ran.
        comparison
            The test results of all features.
        task_notes
            Notes to list after those of the design and of `comparison`.
        is_scaled
            Whether the effects are differences in scaled expression values, instead of being on `effect_scale`.
        """
        design, test_table = self.get_design(dataset), comparison.table
        notes = [*self._list_test_warnings(dataset, test_table), *design.notes, *comparison.notes, *task_notes]
        if "scale" not in test_table:  # the rows of an overview already have a scale and their outlier notes
            test_table = test_table.assign(scale=SCALED_DIFFERENCE if is_scaled else self.effect_scale)
            notes += _describe_outliers(test_table)
        return ComparisonFields(
            **self.build_design_fields(dataset),
            test_table=test_table,
            unit_table=design.unit_table,
            value_table=build_value_table(comparison, design),
            notes=notes,
        )

    def _list_test_warnings(self, dataset: Dataset, test_table: pd.DataFrame) -> list[str]:
        """Return the warnings for a testable design: that no feature was tested, or that conditions are subgroups."""
        design, warnings = self.get_design(dataset), []
        if design.untestable_reason:
            return []
        if test_table["p_value"].isna().all():
            adjustment = f", and more to adjust for {design.adjustment_description}" if design.adjusted_for else ""
            warnings.append(
                f"{NO_P_VALUES_PREFIX}: a test needs two replicates with enough cells in each condition{adjustment}."
            )
        if (self.get_condition_column(dataset) or "").startswith(SUBGROUP_PREFIX):
            warnings.append(SUBGROUP_WARNING)
        return warnings


def _describe_outliers(test_table: pd.DataFrame) -> list[str]:
    """Return a note that names the replicates which are outliers most often, or no note if there are none."""
    if (counts := test_table["outlier"].value_counts()).empty:
        return []
    summary = ", ".join(f"{name!r} in {count:,}" for name, count in counts.head(MAX_NAMED_OUTLIERS).items())
    if remaining_count := counts.iloc[MAX_NAMED_OUTLIERS:].sum():
        summary += f", others in {remaining_count:,}"
    return [
        f"{OUTLIER_NOTE_PREFIX} {summary} of {format_count(test_table['p_value'].count(), 'test')}. Each of those was "
        "run with and without its outlier, and the less significant result is shown."
    ]


@dataclass(frozen=True)
class _DesignRequest:
    """The cache key of a design. A page requests its design many times, and building one reads every column."""

    task: DesignTask
    invalid_reason: str | None
    min_conditions: int
    dataset_state: tuple[Any, ...]  # all parts of `dataset` that the design depends on
    dataset: Dataset = field(compare=False)


@lru_cache(maxsize=16)
def _build_cached_design(request: _DesignRequest) -> Design:
    task, dataset = request.task, request.dataset
    condition, replicate = task.condition, task.replicate
    return build_design(
        dataset.get_labels(replicate) if replicate else dataset.sections,
        dataset.get_labels(condition) if condition else Groups.from_single_group(dataset.n_cells),
        task.groups or task.order,
        cell_mask=dataset.get_selection(task.selection).mask,
        trend=task.trend,
        spacing=task.spacing,
        pairs=(task.pair_by, dataset.get_labels(task.pair_by)) if task.pair_by and task.pair_by != replicate else None,
        covariates={name: _read_covariate(dataset, name) for name in task.covariates},
        metadata=_read_potential_confounders(dataset, condition, replicate),
        individuals=_read_individual_columns(dataset, replicate),
        ignore_batches=task.ignore_batches,
        assume_independent=task.assume_independent,
        invalid_reason=request.invalid_reason if replicate else NO_REPLICATES_REASON,
        min_conditions=request.min_conditions,
    )


def _read_covariate(dataset: Dataset, column_name: str) -> Groups | np.ndarray:
    column = dataset.get_column(column_name)
    return column.series.to_numpy(np.float64, na_value=np.nan) if column.kind == "number" else column.groups


def _read_potential_confounders(dataset: Dataset, condition: str | None, replicate: str | None) -> dict[str, Groups]:
    """Return the user's categorical columns, except those of conditions, replicates, cell types and subgroups."""
    role_columns = {condition, replicate, dataset.roles.label, dataset.roles.condition}
    return {
        name: column.groups
        for name, column in dataset.columns.items()
        if not (column.source_task or name in role_columns or name.startswith(SUBGROUP_PREFIX))
        and column.kind == "category"
        and len(column.groups) <= MAX_UNITS
    }


def _read_individual_columns(dataset: Dataset, replicate: str | None) -> dict[str, Groups]:
    """Return the columns that identify animals or patients, or none if the column `replicate` is one of them."""
    if INDIVIDUAL_COLUMN_PATTERN.fullmatch(replicate or ""):
        return {}
    names = filter(None, (dataset.roles.replicate, *filter(INDIVIDUAL_COLUMN_PATTERN.fullmatch, dataset.columns)))
    return {
        name: groups
        for name in names
        if name != replicate and len(groups := dataset.get_column(name).groups) <= MAX_UNITS
    }
