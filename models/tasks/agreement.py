"""The task that correlates a colocalization matrix with that of a reference: another layout or deconvolved spots."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset, LayoutKind
from nichelens.data.core.groups import Groups, combine_groups, mask_groups, select_groups
from nichelens.data.core.layouts import Layout
from nichelens.data.core.outputs import info_field, table_field
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.progress import Progress
from nichelens.data.spot_tables import list_deconvolved_spots, read_spot_table, store_spot_table
from nichelens.data.store.filesystem import is_regular_file
from nichelens.models.analysis.spatial.agreement import (
    MIN_SHARED_TYPES,
    compute_matrix_agreement,
    compute_spot_correlation,
    match_names,
    shuffle_labels,
)
from nichelens.models.analysis.spatial.colocalization import (
    ColocalizationStats,
    colocalize,
    colocalize_labellings,
    compute_leaf_order,
)
from nichelens.models.framework.options import option, seed_option
from nichelens.models.framework.task import QueueName, TaskInput
from nichelens.models.tasks.common.spatial_task import (
    GroupBy,
    NeighbourTask,
    SpatialOutput,
    get_groups_by,
    get_sample_partitions,
)

N_SHUFFLES = 5
BYTES_PER_PAIR, BYTES_PER_LABEL = 40, 8  # of each labelling: five matrices of float64, and the cells' codes
MAX_REQUEST_CELLS = 300_000  # summed over labellings and position samples; larger inputs run as a background job


@dataclass(frozen=True, kw_only=True)
class AgreementOutput(SpatialOutput):
    """The output of `Agreement`.

    Attributes
    ----------
    score_table
        One row per `group` and `measure`, with the columns of `MatrixAgreement.to_row`.
    pair_table
        One row per `group` and pair of types. Each measure has a column, and `other_<measure>` holds its value in the
        reference.
    reference_name
        A phrase that names the reference.
    type_names
        The shared cell types, in dendrogram order.
    """

    score_table: pd.DataFrame = table_field("agreement")
    pair_table: pd.DataFrame = table_field("pairs")
    reference_name: str = info_field("other")
    type_names: list[str] = info_field("types")


@dataclass(frozen=True, kw_only=True)
class Agreement(NeighbourTask):
    """Correlate the colocalization matrix with that of another layout or of deconvolved spots."""

    name, title = "agreement", "Agreement of colocalization"

    other: str | None = option(None, help="The dataset to compare with. By default this one.", refers_to="dataset")
    other_layout: LayoutKind | None = option(
        None, help="The layout to compare with. Within one dataset, by default its other layout."
    )
    other_label: str | None = option(None, help="The other dataset's column of cell types.", advanced=True)
    spots: str | None = option(
        None,
        help="Compare with a table (CSV or .xlsx) instead, with a row per spot and a column per cell type, or with the "
        "dataset of this name whose spots label transfer has deconvolved.",
    )
    by: GroupBy = option("all", help="Compare all cells at once, or match sections, replicates or conditions by name.")
    seed: int = seed_option()

    @classmethod
    def from_arguments(cls, dataset: Dataset, **arguments: Any) -> Self:
        """Store the file that `spots` names. The field holds only a fingerprint, because a browser can set it."""
        if arguments.get("spots"):
            arguments["spots"] = _resolve_spots(dataset, arguments["spots"])
        return cls(**arguments)

    def get_reference(self, dataset: Dataset) -> tuple[Dataset, Layout, Groups]:
        """Return the dataset, layout and cell types to compare with, if `spots` is not set."""
        reference = dataset.library.dataset(self.other) if self.other else dataset
        if reference.id != dataset.id:
            return reference, reference.layout(self.other_layout), reference.get_labels(self.other_label)
        query_kind = dataset.layout(self.layout).kind
        reference_kind = self.other_layout or next((kind for kind in dataset.layout_kinds if kind != query_kind), None)
        if reference_kind in (None, query_kind):
            raise NichelensError(
                f"The {query_kind} layout of {dataset.name} cannot be compared with itself. "
                "Choose another dataset (other), another layout (other_layout) or a spot table (spots)."
            )
        labels = dataset.get_labels(self.other_label or self.label)
        return dataset, dataset.layout(reference_kind), mask_groups(labels, dataset.get_selection(self.selection).mask)

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        if self.spots and (self.other or self.other_layout):
            raise NichelensError("Give either a spot table (spots) or another layout (other, other_layout), not both.")
        if not self.get_dependencies(dataset):
            self._match_types_and_groups(dataset)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        query_inputs = [*super().get_inputs(dataset), *get_sample_partitions(dataset)]
        if self.spots:
            return [*query_inputs, *read_spot_table(dataset, self.spots).inputs]
        reference, layout, labels = self.get_reference(dataset)
        return [*query_inputs, layout, labels, *get_sample_partitions(reference)]

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        n_pairs = len(get_groups_by(dataset, self.by)) * self.count_types(dataset) ** 2
        labelling_bytes = BYTES_PER_PAIR * n_pairs + BYTES_PER_LABEL * dataset.n_cells
        return super().estimate_memory_bytes(dataset) + (N_SHUFFLES + 2) * labelling_bytes

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        if self.get_dependencies(dataset):
            return "analysis"
        n_reference_cells = 0 if self.spots else self.get_reference(dataset)[0].n_cells
        n_query_cells = dataset.n_cells * dataset.layout(self.layout).n_position_samples * (N_SHUFFLES + 1)
        return super().get_queue_name(dataset) if n_query_cells + n_reference_cells < MAX_REQUEST_CELLS else "analysis"

    def describe_reference(self, dataset: Dataset) -> str:
        if self.spots:
            return f"spots of {read_spot_table(dataset, self.spots).name}"
        reference, layout, _ = self.get_reference(dataset)
        if reference.id == dataset.id:
            return f"the {layout.kind} positions"
        return reference.name + (", predicted" if layout.kind == "predicted" else "")

    def describe_methods(self, dataset: Dataset) -> str:
        return (
            f"The colocalization matrix among {self.describe_neighbourhood(dataset)} was compared with that of "
            f"{self.describe_reference(dataset)} by Pearson's correlation of their off-diagonal entries, over the "
            f"shared cell types. The baseline is the mean of {N_SHUFFLES} shuffles of the labels within each section."
        )

    def run(self, dataset: Dataset, progress: Progress) -> AgreementOutput:
        type_matches, group_matches = self._match_types_and_groups(dataset)
        stage = progress.start_stage("Counting pairs in the reference", 0, 0.3)
        reference_matrices = self._compute_reference_matrices(
            dataset, list(type_matches.values()), list(group_matches.values()), stage
        )
        stage = progress.start_stage("Counting pairs", 0.3, 1)
        stats, *shuffled_stats = self._count_query_pairs(dataset, list(type_matches), list(group_matches), stage)
        score_rows, pair_columns = [], dict[str, np.ndarray]()
        for measure, reference_matrix_stack in reference_matrices.items():
            query_matrices, *shuffled_matrices = (
                labelling_stats.get_matrices()[measure] for labelling_stats in (stats, *shuffled_stats)
            )
            pair_columns |= {measure: query_matrices.ravel(), f"other_{measure}": reference_matrix_stack.ravel()}
            for code, name in enumerate(stats.group_names):
                scores = compute_matrix_agreement(
                    query_matrices[code], reference_matrix_stack[code], [matrix[code] for matrix in shuffled_matrices]
                )
                score_rows.append({"group": name, "measure": measure} | scores.to_row())
        levels = [stats.group_names, stats.type_names, stats.type_names]
        pair_index = pd.MultiIndex.from_product(levels, names=["group", "a", "b"])
        type_order = compute_leaf_order(stats.pool_groups().log2_enrichment[0])
        unmatched_type_names = [name for name in dataset.get_labels(self.label).names if name not in type_matches]
        note = (
            f"Excluded because the reference lacks them: {format_choices(unmatched_type_names)}."
            if unmatched_type_names
            else None
        )
        return AgreementOutput(
            score_table=pd.DataFrame(score_rows),
            pair_table=pd.DataFrame(pair_columns, pair_index).reset_index(),
            reference_name=self.describe_reference(dataset),
            type_names=[stats.type_names[index] for index in type_order],
            notes=self.collect_notes(dataset, note),
            **self.get_output_fields(dataset),
        )

    def _match_types_and_groups(self, dataset: Dataset) -> tuple[dict[str, str], dict[str, str]]:
        """Map the dataset's cell type names, and its group names, to those of the reference."""
        labels, groups = dataset.get_labels(self.label), get_groups_by(dataset, self.by)
        if self.spots:
            table = read_spot_table(dataset, self.spots).table
            reference_types, reference_groups = tuple(table.select_dtypes("number")), self._group_spots(table, groups)
        else:
            reference, _, reference_labels = self.get_reference(dataset)
            reference_types, reference_groups = reference_labels.names, get_groups_by(reference, self.by)
        type_matches = match_names(labels.names, reference_types)
        if len(type_matches) < MIN_SHARED_TYPES:
            raise NichelensError(
                f"The dataset and the reference need at least {MIN_SHARED_TYPES} cell types of the same name, but they "
                f"share {len(type_matches)}. The dataset has {format_choices(labels.names)}. "
                f"The reference has {format_choices(reference_types)}."
            )
        if not (group_matches := match_names(groups.names, reference_groups.names)):
            raise NichelensError(
                f"The reference has no {self.by} with a name like {format_choices(groups.names)}. "
                "Compare all cells at once (by='all')."
            )
        return type_matches, group_matches

    def _group_spots(self, table: pd.DataFrame, query_groups: Groups) -> Groups:
        """Group the spots by the column in which the names of `query_groups` occur most often."""
        if self.by == "all":
            return Groups.from_single_group(len(table))
        columns = (values.astype(str) for _, values in table.items())
        codes, names = pd.factorize(max(columns, key=lambda values: values.isin(query_groups.names).sum()))
        return Groups(codes, tuple(names))

    def _count_query_pairs(
        self, dataset: Dataset, type_names: list[str], group_names: list[str], progress: Progress
    ) -> list[ColocalizationStats]:
        """Return the statistics for the true labels, followed by those for each shuffle."""
        layout, partitions = dataset.layout(self.layout), get_sample_partitions(dataset)
        labels = select_groups(dataset.get_labels(self.label), type_names)
        labels = mask_groups(labels, dataset.get_selection(self.selection).mask)
        groups = select_groups(get_groups_by(dataset, self.by), group_names)
        rng, stratum_codes = np.random.default_rng(self.seed), combine_groups(layout.coordinate_systems, *partitions)
        labellings = [labels, *(shuffle_labels(labels, stratum_codes, rng) for _ in range(N_SHUFFLES))]
        return colocalize_labellings(
            layout, labellings, self.neighbourhood_spec, groups=groups, strata=partitions, progress=progress
        )

    def _compute_reference_matrices(
        self, dataset: Dataset, type_names: list[str], group_names: list[str], progress: Progress
    ) -> dict[str, np.ndarray]:
        """Return an array of shape (n_groups, n_types, n_types) for each measure.

        `type_names` and `group_names` are the names that the reference uses.
        """
        if self.spots:
            table = read_spot_table(dataset, self.spots).table
            abundances = table[type_names].to_numpy(float)
            if (abundances < 0).any():
                raise NichelensError("The spot table has negative values. Give proportions or abundances.")
            groups = select_groups(self._group_spots(table, get_groups_by(dataset, self.by)), group_names)
            matrices = [compute_spot_correlation(abundances[rows]) for rows in groups.iter_members()]
            return {"correlation": np.stack(matrices)}
        reference, layout, labels = self.get_reference(dataset)
        if self.radius and layout.unit != dataset.layout(self.layout).unit:
            raise NichelensError("The two layouts have different units, so count neighbours by rank, not by radius.")
        stats = colocalize(
            layout,
            select_groups(labels, type_names),
            self.neighbourhood_spec,
            groups=select_groups(get_groups_by(reference, self.by), group_names),
            strata=get_sample_partitions(reference),
            progress=progress,
        )
        return {"correlation": stats.correlation, "log2_enrichment": stats.log2_enrichment}


def _resolve_spots(dataset: Dataset, path_or_name: str) -> str:
    """Return the fingerprint of the table at a path, which is stored, or of the proportions of a named dataset."""
    path = Path(path_or_name)
    named_datasets = [other for other in dataset.library.list_datasets() if other.name == path_or_name]
    if is_regular_file(path) or not named_datasets:
        return store_spot_table(dataset, path.read_bytes(), path.name).fingerprint
    if not (deconvolved := list_deconvolved_spots(named_datasets)):
        raise NichelensError(
            f"spots names the dataset {path_or_name}, which has no proportions. Run annotate on it with the mode "
            "'proportions' first."
        )
    return deconvolved[0].fingerprint
