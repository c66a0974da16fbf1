"""The base class of the tasks whose gene tables flag spill-over from neighbouring cells."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, combine_groups
from nichelens.data.runtime.errors import format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.spill_over.columns import SOURCE_COLUMN, drop_spill_over, is_spill_over
from nichelens.models.analysis.spill_over.exposure import N_NEIGHBOURS
from nichelens.models.analysis.spill_over.flags import MAX_GENE_RATE_RATIO, MIN_DIFFERENCE_Z_SCORE, SpillOverFlagger
from nichelens.models.analysis.spill_over.model import count_sample_cells, estimate_model_bytes, estimate_spill_over
from nichelens.models.analysis.spill_over.sources import MAX_CLUSTERS, complete_labels
from nichelens.models.framework.options import option
from nichelens.models.framework.task import TaskInput
from nichelens.models.tasks.common.label_task import LabelTask

MAX_NAMED_SOURCES = 3
# Approximate costs, which decide whether a task runs in the web process.
SECONDS_PER_DATASET_CELL = 6e-7
SECONDS_PER_SAMPLE_CELL = 4e-6
SECONDS_PER_SAMPLE_ENTRY = 1e-7
SECONDS_PER_FIT = 3e-3  # for the cells of one type in one group, on a small gene panel
CLUSTERING_SECONDS_PER_GENE = 1e-3


def source_label_option() -> Any:
    """Declare the `source_label` field of a task that flags spill-over."""
    return option(
        None,
        label="Spill-over sources",
        help="The column of cell types between which spill-over is estimated. By default the dataset's.",
        refers_to="column",
        advanced=True,
    )


def can_flag_spill_over(dataset: Dataset) -> bool:
    """Return whether the rows are segmented cells with measured positions, and the values are amounts."""
    return dataset.is_spatial and dataset.manifest.observation_type == "cells" and dataset.scale != "scaled"


@dataclass(frozen=True, kw_only=True)
class SpillOverTask(LabelTask):
    """A test of genes between groups of cells, which flags the differences that neighbouring cells explain."""

    source_label: str | None = source_label_option()
    hide_spill_over: bool = option(
        False, label="Hide spill-over", help="Omit the genes that are flagged as spill-over from neighbouring cells."
    )

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        if self.source_label:
            dataset.get_labels(self.source_label)

    def get_source_labels(self, dataset: Dataset) -> Groups:
        """Return the known cell types. They are independent of `label`, which may hold niches or sub-clusters."""
        if self.source_label or dataset.label_column:
            return dataset.get_labels(self.source_label)
        return Groups(np.full(dataset.n_cells, -1, np.int32), ())

    def get_spill_over_inputs(self, dataset: Dataset) -> list[TaskInput]:
        """Return what the flags depend on, besides the compared groups."""
        if not can_flag_spill_over(dataset):
            return []
        return [dataset.sparse_layer(), dataset.layout("measured"), dataset.sections, self.get_source_labels(dataset)]

    def estimate_spill_over_seconds(self, dataset: Dataset, groups: Groups) -> float:
        """Return the approximate CPU time of `build_flagger`."""
        if not can_flag_spill_over(dataset):
            return 0
        layer, labels = dataset.sparse_layer(), self.get_source_labels(dataset)
        n_sample_cells = min(dataset.n_cells, 2 * groups.sizes.sum(), count_sample_cells(layer))
        cell_seconds = SECONDS_PER_SAMPLE_CELL + SECONDS_PER_SAMPLE_ENTRY * layer.by_cell.nnz / dataset.n_cells
        n_fits = combine_groups(groups, labels).max() if len(labels) else len(groups) * MAX_CLUSTERS
        return (
            SECONDS_PER_DATASET_CELL * dataset.n_cells
            + cell_seconds * n_sample_cells
            + SECONDS_PER_FIT * n_fits * (1 + dataset.n_genes / 1000)
            + CLUSTERING_SECONDS_PER_GENE * dataset.n_genes * (labels.codes.min() < 0)
        )

    def estimate_spill_over_bytes(self, dataset: Dataset, n_groups: int, n_grouped_cells: int) -> int:
        """Return the peak memory of `build_flagger`, for `n_groups` that hold `n_grouped_cells` in all."""
        if not can_flag_spill_over(dataset):
            return 0
        n_types = len(self.get_source_labels(dataset)) or MAX_CLUSTERS
        return estimate_model_bytes(dataset.sparse_layer(), n_types, n_groups, n_grouped_cells)

    def describe_spill_over(self, dataset: Dataset) -> str:
        """Return the sentences on the flags for the methods text, with a leading space, or "" if there are no flags."""
        if not can_flag_spill_over(dataset):
            return ""
        column, n_sample_cells = self.source_label or dataset.label_column, count_sample_cells(dataset.sparse_layer())
        sample_text = (
            " For this model, large groups were represented by random samples, of up to about "
            f"{format_count(n_sample_cells, 'cell')} in all."
        )
        return (
            f" Genes were flagged as spill-over{' and omitted' if self.hide_spill_over else ''} if transcripts from "
            f"the {N_NEIGHBOURS} nearest cells of other {f'types ({column})' if column else 'k-means clusters'} "
            "explained at least half of the difference in raw expression, or, for a gene that is much higher in "
            f"those cells, if {MAX_GENE_RATE_RATIO:g} times these transcripts left no significant difference. "
            "Spill-over was modelled as proportional to the neighbours' expression "
            "profiles, at rates estimated from the increase of each type's markers with exposure to it."
        ) + (sample_text if dataset.n_cells > n_sample_cells else "")

    def build_flagger(self, dataset: Dataset, groups: Groups, progress: Progress) -> SpillOverFlagger:
        """Estimate the spill-over into each of `groups`. Unless `can_flag_spill_over`, the result flags nothing."""
        if not can_flag_spill_over(dataset):
            return SpillOverFlagger({}, groups.sizes, ())
        layer = dataset.sparse_layer()
        cell_types = complete_labels(layer, self.get_source_labels(dataset), dataset.genes["name"].to_numpy())
        estimates = estimate_spill_over(
            layer, dataset.layout("measured"), dataset.sections, cell_types, groups, progress
        )
        return SpillOverFlagger(estimates, groups.sizes, cell_types.names)

    def flag_spill_over(
        self, dataset: Dataset, table: pd.DataFrame, groups: Groups, progress: Progress, *, is_corrected: bool = False
    ) -> tuple[pd.DataFrame, list[str]]:
        """Append the spill-over columns to a table of tests, and drop the flagged rows if `hide_spill_over` is set.

        Parameters
        ----------
        dataset
            The tested dataset.
        table
            One row per test, with `gene`, `log2_fold_change`, and `p_value` or `q_value`. A row compares the group
            that its `label` names, by default the first, with all other groups.
        groups
            The compared groups.
        progress
            The receiver of progress updates.
        is_corrected
            Whether the table has a `score` on corrected counts; see `_discard_reversed_changes`.

        Returns
        -------
        The table, and notes for the user. The table is unchanged if `dataset` cannot have flags.
        """
        if not can_flag_spill_over(dataset):
            return table, _list_unflagged_notes(dataset)
        table = table.reset_index(drop=True)
        flagger = self.build_flagger(dataset, groups, progress.start_stage("Estimating spill-over", 0, 1))
        tests = table[["log2_fold_change"]].assign(
            gene_index=pd.Index(dataset.genes["name"]).get_indexer(table["gene"]),
            p_value=table.get("p_value", table["q_value"]),
        )
        codes = pd.Index(groups.names).get_indexer(table["label"]) if "label" in table else np.zeros(len(table), int)
        rows_by_code = list(enumerate(Groups(codes, groups.names).iter_members()))
        table = table.join(pd.concat(flagger.flag_genes(tests.iloc[rows], code) for code, rows in rows_by_code))
        if is_corrected:
            gene_indices, raw_z_scores = tests["gene_index"].to_numpy(), np.zeros(len(table))
            for code, rows in rows_by_code:
                raw_z_scores[rows] = flagger.compute_raw_z_scores(gene_indices[rows], code)
            table = _discard_reversed_changes(table, raw_z_scores, codes)
        notes = self.list_flag_notes(table)
        return (drop_spill_over(table).reset_index(drop=True) if self.hide_spill_over else table), notes

    def list_flag_notes(self, table: pd.DataFrame) -> list[str]:
        """Return a note on the number of flags in `table` and the sources of the most significant, if any."""
        if not (n_flagged := is_spill_over(table).sum()):
            return []
        sources = table.sort_values("q_value", kind="stable")[SOURCE_COLUMN].dropna().unique()[:MAX_NAMED_SOURCES]
        source_text = f", mainly from {format_choices(sources)}" if len(sources) else ""
        return [
            f"Flagged as spill-over{' and omitted' if self.hide_spill_over else ''}: {n_flagged:,} of {len(table):,} "
            f"{'tests' if 'label' in table else 'genes'}{source_text}."
        ]


def _discard_reversed_changes(table: pd.DataFrame, raw_z_scores: np.ndarray, codes: np.ndarray) -> pd.DataFrame:
    """Reset the test of each gene whose raw difference the correction reversed, and sort each group by score.

    The correction removes a foreign gene more completely from cells beside its source than from other cells. That is
    no evidence of a lower expression there.
    """
    has_raw_difference = is_spill_over(table) | (np.abs(raw_z_scores) > MIN_DIFFERENCE_Z_SCORE)
    is_reversed = has_raw_difference & (table["score"] * raw_z_scores < 0)
    table.loc[is_reversed, ["score", "p_value", "q_value"]] = 0.0, 1.0, 1.0
    return table.iloc[np.lexsort([-table["score"], codes])].reset_index(drop=True)


def _list_unflagged_notes(dataset: Dataset) -> list[str]:
    """Return why a dataset of spots or bins has no flags. Dissociated cells need no note."""
    if dataset.is_spatial and (observation_type := dataset.manifest.observation_type) != "cells":
        return [f"Spill-over is not flagged, because {observation_type} contain several cells."]
    return []
