"""The task that computes a PCA and a hierarchical clustering of replicates, and saves the clusters as conditions."""

import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset, LayoutKind
from nichelens.data.core.groups import Groups, compute_contingency_table
from nichelens.data.core.outputs import array_field, info_field, table_field
from nichelens.data.core.results import Result
from nichelens.data.editing.transactions import Proposal, ReviewCallback, commit_edit
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.progress import Progress
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, TaskInput
from nichelens.models.tasks.common.comparison import SUBGROUP_PREFIX, DesignTask
from nichelens.models.tasks.common.comparison_outputs import DesignOutput
from nichelens.models.tasks.common.pair_task import PairTask
from nichelens.models.tasks.common.spatial_task import PREDICTED_LAYOUT_NOTE, get_type_index
from nichelens.models.tasks.compare_expression import MAX_REQUEST_ENTRIES, aggregate_pseudobulk, select_cell_type
from nichelens.models.tasks.compare_spatial import CompareNeighbourhood

BYTES_PER_SUM = 56  # the pseudobulk sum and six working copies


@dataclass(frozen=True, kw_only=True)
class ReplicateSimilarityOutput(DesignOutput):
    """The output of `CompareReplicates`.

    Attributes
    ----------
    unit_table
        One row per clustered unit, with the columns of `Design.unit_table` and `pc1`, `pc2` and `subgroup`.
    loading_table
        One row per feature that was used, with the columns `feature`, `pc1` and `pc2`.
    linkage
        Ward's linkage matrix of the rows of `unit_table`, in SciPy's format.
    unit_indices
        The index in the design of each row of `unit_table`.
    explained_variance_ratio
        The fraction of the variance in each of the two principal components.
    """

    unit_table: pd.DataFrame = table_field("replicates", is_main=True)
    loading_table: pd.DataFrame = table_field("loadings")
    linkage: np.ndarray = array_field("linkage")
    unit_indices: np.ndarray = array_field("units")
    explained_variance_ratio: list[float] = info_field("explained")


@dataclass(frozen=True, kw_only=True)
class CompareReplicates(DesignTask):
    """Compute a PCA and a dendrogram of the replicates, to find outliers, batch effects and subgroups."""

    name, title = "compare-replicates", "Replicate similarity"
    version = 2
    min_conditions = 1

    features: Literal["composition", "expression", "neighbourhood"] = option(
        "composition", help="The features by which replicates are compared.", label="By"
    )
    cell_type: str | None = option(None, help="The cell type whose expression or neighbourhood is compared.")
    subgroups: int = option(2, help="The number of subgroups into which the dendrogram is cut.", minimum=2, maximum=12)
    layout: LayoutKind | None = option(
        None, help="Which positions define the neighbourhood. By default measured, else predicted."
    )

    @property
    def neighbourhood_task(self) -> CompareNeighbourhood:
        """The task that counts neighbours if `features` is "neighbourhood"."""
        if self.cell_type is None:
            raise NichelensError("Choose the cell type whose neighbourhood is compared, with the option 'cell_type'.")
        return self.derive_task(CompareNeighbourhood)

    def validate_dataset(self, dataset: Dataset) -> None:
        if self.features == "expression":
            dataset.require_expression()
        super().validate_dataset(dataset)
        if self.features == "neighbourhood":
            dataset.layout(self.neighbourhood_task.layout)
        if self.cell_type is not None and (self.label or dataset.label_column):
            get_type_index(dataset.get_labels(self.label), self.cell_type)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        pair_inputs = PairTask.get_inputs(self.neighbourhood_task, dataset) if self.features == "neighbourhood" else []
        return [*super().get_inputs(dataset), dataset.get_layer() if dataset.has_expression else None, *pair_inputs]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        if self.features == "neighbourhood":
            return self.neighbourhood_task.get_queue_name(dataset)
        is_slow = self.features == "expression" and dataset.sparse_layer().by_cell.nnz > MAX_REQUEST_ENTRIES
        return "analysis" if is_slow or self.get_dependencies(dataset) else "request"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        if self.features != "neighbourhood":
            n_sums = len(self.get_design(dataset)) * dataset.n_genes if self.features == "expression" else 0
            return super().estimate_memory_bytes(dataset) + BYTES_PER_SUM * n_sums
        pair_bytes = self.neighbourhood_task.estimate_pair_bytes(dataset, self.get_design(dataset).units)
        return PairTask.estimate_memory_bytes(self.neighbourhood_task, dataset) + pair_bytes

    def describe_methods(self, dataset: Dataset) -> str:
        cells_text = f"{self.cell_type or 'all'} cells"
        profile_text = {
            "composition": "the square roots of its cell type fractions",
            "expression": f"the log2 pseudobulk expression of the most variable genes in {cells_text}",
            "neighbourhood": f"the square roots of the cell type fractions among the 15 neighbours of {cells_text}",
        }[self.features]
        return (
            f"Each replicate was described by {profile_text}. Replicates were projected on principal components, "
            f"clustered by Ward's method and cut into {self.subgroups} subgroups."
        )

    def run(self, dataset: Dataset, progress: Progress) -> ReplicateSimilarityOutput:
        from nichelens.models.analysis.comparison.replicate_similarity import compute_replicate_similarity

        design = self.get_design(dataset)
        profiles, feature_names = self._compute_profiles(dataset, progress)
        similarity = compute_replicate_similarity(profiles, self.subgroups)
        splits_one_condition = len(design.condition_names) == 1 and self.get_condition_column(dataset)
        prefix = design.condition_names[0] if splits_one_condition else "Subgroup"
        unit_table = design.unit_table.iloc[similarity.unit_indices].assign(
            pc1=similarity.scores[:, 0],
            pc2=similarity.scores[:, 1],
            subgroup=[f"{prefix} {number}" for number in similarity.subgroups],
        )
        loadings = similarity.loadings
        loading_table = pd.DataFrame({"feature": feature_names, "pc1": loadings[:, 0], "pc2": loadings[:, 1]})
        notes = []
        if excluded_unit_names := [
            name for index, name in enumerate(design.units.names) if index not in similarity.unit_indices
        ]:
            notes.append(f"Left out for having too few such cells: {format_choices(excluded_unit_names)}.")
        if self.features == "neighbourhood" and dataset.layout(self.layout).kind == "predicted":
            notes.append(PREDICTED_LAYOUT_NOTE)
        return ReplicateSimilarityOutput(
            **self.build_design_fields(dataset),
            unit_table=unit_table,
            loading_table=loading_table[loadings.any(axis=1)],
            linkage=similarity.linkage,
            unit_indices=similarity.unit_indices,
            explained_variance_ratio=similarity.explained_variance_ratio.tolist(),
            notes=notes,
        )

    def save_subgroups(self, dataset: Dataset, result: Result, review: ReviewCallback | None = None) -> str:
        """Add a column in which the clustered replicates have their subgroup, and other conditions keep their name.

        Parameters
        ----------
        dataset
            The dataset to edit.
        result
            The result of this task on `dataset`.
        review
            Passed to `commit_edit`.

        Returns
        -------
        The name of the new column, or of an existing column with the same values.
        """
        subgroups = self._assign_cells_to_subgroups(dataset, ReplicateSimilarityOutput.from_result(result).unit_table)
        column_name, suffixes = SUBGROUP_PREFIX + self.features, itertools.count(2)

        def propose_column(latest_dataset: Dataset) -> Proposal:
            nonlocal column_name
            # Pins and results refer to a column by name, so an existing column is never replaced.
            while column := latest_dataset.columns.get(column_name):
                if column.groups.names == subgroups.names and np.array_equal(column.groups.codes, subgroups.codes):
                    return Proposal(latest_dataset)
                column_name = f"{SUBGROUP_PREFIX}{self.features}_{next(suffixes)}"
            values = pd.Categorical.from_codes(subgroups.codes, pd.Index(subgroups.names))
            return Proposal(latest_dataset.with_column(column_name, pd.Series(values)))

        commit_edit(dataset, propose_column, review)
        return column_name

    def _assign_cells_to_subgroups(self, dataset: Dataset, unit_table: pd.DataFrame) -> Groups:
        """Group cells by their unit's subgroup, or by their condition if it was not part of the clustering."""
        design, column_name = self.get_design(dataset), self.get_condition_column(dataset)
        conditions = dataset.get_labels(column_name) if column_name else Groups.from_single_group(dataset.n_cells)
        other_conditions = [name for name in conditions.names if name not in design.condition_names]
        subgroup_names = sorted(set(unit_table["subgroup"]), key=lambda name: (len(name), name))
        categories = pd.Index(dict.fromkeys([*other_conditions, *subgroup_names]))
        # All cells of a replicate get its subgroup, even if the clustering used only a selection of them.
        all_cells_task = self.derive_task(CompareReplicates, selection=None, groups=None, order=design.condition_names)
        full_design = all_cells_task.get_design(dataset)
        units = full_design.unit_table.merge(unit_table, how="left", on=["replicate", "condition"])
        code_by_unit = np.append(categories.get_indexer(units["subgroup"]), -1)
        code_by_condition = np.append(pd.Index(other_conditions).get_indexer(list(conditions.names)), -1)
        codes = np.maximum(code_by_unit[full_design.units.codes], code_by_condition[conditions.codes])
        return Groups(codes, tuple(categories))

    def _compute_profiles(self, dataset: Dataset, progress: Progress) -> tuple[np.ndarray, list[str]]:
        """Return the profiles, of shape (n_features, n_units), and the names of the features."""
        from nichelens.models.analysis.comparison.composition import MIN_CELLS_PER_UNIT
        from nichelens.models.analysis.comparison.replicate_similarity import (
            compute_expression_profiles,
            compute_fraction_profiles,
        )

        labels, units = dataset.get_labels(self.label), self.get_design(dataset).units
        if self.features == "composition":
            return compute_fraction_profiles(compute_contingency_table(labels, units)), list(labels.names)
        if self.features == "expression":
            subset = Groups.from_single_group(dataset.n_cells)
            if self.cell_type is not None:
                subset = select_cell_type(labels, self.cell_type)
            return compute_expression_profiles(aggregate_pseudobulk(dataset, subset, units)), list(
                dataset.genes["name"]
            )
        pair_stats = self.neighbourhood_task.count_pairs(dataset, units, progress)
        anchor_index = get_type_index(labels, self.neighbourhood_task.cell_type)
        has_enough_cells = pair_stats.n_cells[:, anchor_index] >= MIN_CELLS_PER_UNIT
        return compute_fraction_profiles(pair_stats.observed[:, anchor_index].T * has_enough_cells), list(labels.names)
