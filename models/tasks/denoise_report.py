"""The denoising QC task, which measures what a resolVI fit removed and what it retained."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.core.outputs import Output, array_field, info_field, table_field
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.framework.options import option, seed_option
from nichelens.models.framework.task import Task, TaskInput
from nichelens.models.metrics.leakage import N_NEIGHBOURS, estimate_chance_excess, find_neighbour_indices, score_leakage
from nichelens.models.metrics.leakage_tables import build_exposure_table, build_leakage_table, build_own_marker_table
from nichelens.models.metrics.marker_specificity import MAX_MARKERS, MAX_MARKERS_PER_TYPE, MarkerSet
from nichelens.models.resolvi.output import (
    FRACTION_COLUMNS,
    PREDICTED_LABEL_COLUMN,
    require_fit,
)
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.common.denoise_circularity import find_circularity, is_trained_on_labels
from nichelens.models.tasks.common.denoise_report_sample import evaluate_markers, sample_qc_cells
from nichelens.models.tasks.common.denoise_report_tables import (
    build_embedding_table,
    build_summary_table,
    build_type_table,
)
from nichelens.models.tasks.common.denoise_verdict import (
    BenchmarkEvidence,
    FitDescription,
    Verdict,
)
from nichelens.models.tasks.common.label_provenance import describe_derivation
from nichelens.models.tasks.common.qc_markers import get_common_gene_mask, parse_markers, select_markers
from nichelens.models.tasks.common.spatial_task import MAX_CELL_TYPES

MAX_MARKER_CELLS = 30_000  # the sample size for the marker metrics
IMPORT_BYTES = 150_000_000  # numba and scikit-learn
BYTES_PER_MARKER_VALUE = 32  # three normalized layers, two count layers, masks and temporaries
MIN_CURRENT_MODEL_VERSION = 3  # fits of earlier versions of the task `denoise` leave more leakage


@dataclass(frozen=True, kw_only=True)
class DenoiseReportOutput(Output):
    """The verdict and the QC tables of a fit.

    The stored keys, such as "cosines" for `similarity_table`, differ from the attribute names. Results of task versions
    1 and 2 have neither a verdict nor the tables of the neighbour benchmark.

    Attributes
    ----------
    summary_table
        One row per `measure`, with its value `before` (raw counts or PCA) and `after` denoising.
    verdict
        The conclusion from the neighbour benchmark. `notes` starts with its sentences.
    leakage_table, exposure_table, own_marker_table
        The neighbour benchmark; see `models.metrics.leakage_tables`. The first two are None if no pair is significant.
    is_pair_tested
        Whether each [source, target] pair could be tested, with the types in the order of `own_marker_table`.
    type_table
        One row per cell type, with the fraction of its counts from each source.
    pair_table, retention_table, bin_table, similarity_table
        The marker tables; see the methods of `MarkerEvaluation`. They are None without mutually exclusive markers.
    embedding_table
        The `IntegrationScores` of the PCA and of the latent space.
    n_cells
        The number of cells in the marker tables.
    marker_origin
        Where the markers came from, as a phrase for captions.
    label_column
        The column of cell types.
    circularity_reason
        The reason why label agreement was not computed, or None if it was computed.
    """

    summary_table: pd.DataFrame = table_field("summary", is_main=True)
    verdict: Verdict = info_field("verdict")
    leakage_table: pd.DataFrame | None = table_field("leakage", default=None)
    exposure_table: pd.DataFrame | None = table_field("exposure", default=None)
    own_marker_table: pd.DataFrame = table_field("retention")
    is_pair_tested: np.ndarray = array_field("tested")
    type_table: pd.DataFrame = table_field("types")
    pair_table: pd.DataFrame | None = table_field("pairs", default=None)
    retention_table: pd.DataFrame | None = table_field("markers", default=None)
    bin_table: pd.DataFrame | None = table_field("bins", default=None)
    similarity_table: pd.DataFrame | None = table_field("cosines", default=None)
    embedding_table: pd.DataFrame = table_field("embeddings")
    n_cells: int = info_field("n_cells")
    marker_origin: str = info_field("markers")
    label_column: str | None = info_field("types")
    circularity_reason: str | None = info_field("circularity", default=None)


@dataclass(frozen=True, kw_only=True)
class DenoiseReport(Task):
    """Give a verdict on the current resolVI fit, from the leakage that it removed and the markers that it retained."""

    name, title = "denoise-report", "Denoising QC"
    version, valid_earlier_versions = 4, (3,)

    types: str | None = option(
        None, help="The column of cell types. By default the dataset's, or clusters if it has none.", refers_to="column"
    )
    markers_from: str | None = option(
        None, help="Select markers from this dataset's cell types. Dissociated cells work best.", refers_to="dataset"
    )
    marker_types: str | None = option(
        None, help="The column of cell types in that dataset. By default its label column.", advanced=True
    )
    dissociated: Literal["cells", "nuclei"] = option(
        "cells", help="What that dataset sequenced. Nuclei have more ambient RNA and other thresholds.", advanced=True
    )
    markers: tuple[str, ...] = option(
        (), help="A list of markers to use instead, like 'T cell: Cd3e Cd2, B cell: Cd19'."
    )
    seed: int = seed_option()

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        source = self._get_marker_source(dataset)
        unlabelled_datasets = [dataset] if self._needs_clusters(dataset) else []
        if source.id != dataset.id and not (self.marker_types or source.label_column):
            unlabelled_datasets.append(source)
        return [(Clusters(), unlabelled_dataset) for unlabelled_dataset in unlabelled_datasets]

    def validate_dataset(self, dataset: Dataset) -> None:
        require_fit(dataset)
        self._get_marker_source(dataset)
        if self.markers:
            parse_markers(dataset, self.markers)
        if self._needs_clusters(dataset):
            return
        column = self._get_label_column(dataset)
        if not (n_types := len(dataset.get_labels(column))):
            raise NichelensError(f"Column {column!r} labels no cell. Choose other cell types for the report.")
        if n_types > MAX_CELL_TYPES:
            raise NichelensError(
                f"Column {column!r} has {n_types:,} values, too many for cell types. "
                f"Choose a column with at most {MAX_CELL_TYPES}."
            )

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        labels = dataset.get_labels(self._get_label_column(dataset))
        return [require_fit(dataset), labels, self._get_source_labels(dataset), self._describe_fit(dataset)]

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        n_types = 20 if self._needs_clusters(dataset) else len(dataset.get_labels(self._get_label_column(dataset)))
        n_markers = min(MAX_MARKERS_PER_TYPE * n_types, MAX_MARKERS, dataset.n_genes)
        marker_bytes = BYTES_PER_MARKER_VALUE * n_markers * min(dataset.n_cells, MAX_MARKER_CELLS)
        # The neighbour indices have two permuted copies, and the profiles of the types have three.
        benchmark_bytes = 3 * 4 * N_NEIGHBOURS * dataset.n_cells + 4 * 8 * n_types * dataset.n_genes
        return super().estimate_memory_bytes(dataset) + IMPORT_BYTES + max(marker_bytes, benchmark_bytes)

    def describe_methods(self, dataset: Dataset) -> str:
        return (
            "Leakage was measured by the neighbour benchmark of cellAdmix, as the excess of a source type's markers in "
            f"target cells with source cells among their {N_NEIGHBOURS} nearest neighbours over target cells without. "
            f"Double positives were counted in up to {MAX_MARKER_CELLS:,} cells, with markers from "
            f"{self._describe_marker_origin(dataset)}. Cells were called positive for a gene by a two-component "
            "Poisson mixture of counts normalised by library size. The double-positive rate of two genes is the "
            "number of cells positive for both divided by the number positive for either."
        )

    def run(self, dataset: Dataset, progress: Progress) -> DenoiseReportOutput:
        label_column, marker_origin = self._get_label_column(dataset), self._describe_marker_origin(dataset)
        labels, cell_indices = dataset.get_labels(label_column), sample_qc_cells(dataset, MAX_MARKER_CELLS, self.seed)
        progress.start_stage("Measuring leakage", 0, 0.4)
        evidence = self._run_benchmark(dataset, labels)
        verdict = evidence.build_verdict()

        progress.start_stage("Selecting markers", 0.4, 0.5)
        markers, notes = self._get_markers(dataset), verdict.to_notes()

        progress.start_stage("Counting double positives", 0.5, 0.75)
        pair_table = retention_table = bin_table = similarity_table = None
        if markers.is_exclusive.any():
            evaluation = evaluate_markers(dataset, markers, cell_indices, labels)
            pair_table = evaluation.build_pair_table()
            pair_table = pair_table.sort_values(["kind", "raw"], ascending=False, kind="stable", ignore_index=True)
            retention_table, similarity_table = evaluation.build_retention_table(), evaluation.build_similarity_table()
            true_fractions = dataset.get_column(FRACTION_COLUMNS["true"]).numeric_values
            bin_table = evaluation.build_bin_table(true_fractions[cell_indices])
        else:
            notes.append(
                f"No two markers from {marker_origin} are mutually exclusive, so double positives are not counted. "
                "Choose coarser cell types, a dissociated dataset, or a list of markers."
            )

        progress.start_stage("Comparing the latent space with PCA", 0.75, 1)
        circularity = find_circularity(dataset, label_column)
        strata = Groups.from_single_group(dataset.n_cells) if circularity and circularity.is_derived else labels
        embedding_table = build_embedding_table(dataset, strata, cell_indices, self.seed)
        if circularity:
            embedding_table["label_agreement"] = np.nan
            notes.append(circularity.note)
        return DenoiseReportOutput(
            summary_table=build_summary_table(dataset, pair_table, retention_table, embedding_table, evidence),
            verdict=verdict,
            leakage_table=evidence.leakage_table,
            exposure_table=build_exposure_table(evidence.scores, labels, dataset.genes["name"].to_numpy()),
            own_marker_table=evidence.own_marker_table,
            is_pair_tested=evidence.scores.is_tested,
            type_table=build_type_table(dataset, labels),
            pair_table=pair_table,
            retention_table=retention_table,
            bin_table=bin_table,
            similarity_table=similarity_table,
            embedding_table=embedding_table,
            n_cells=len(cell_indices),
            marker_origin=marker_origin,
            label_column=label_column,
            circularity_reason=circularity.reason if circularity else None,
            notes=notes,
        )

    def _run_benchmark(self, dataset: Dataset, labels: Groups) -> BenchmarkEvidence:
        layout, gene_mask = dataset.layout("measured"), get_common_gene_mask(dataset)
        neighbour_indices = find_neighbour_indices(layout.positions, layout.coordinate_systems)
        raw, corrected = dataset.sparse_layer("raw").by_cell, dataset.sparse_layer("corrected").by_cell
        scores = score_leakage(raw, corrected, neighbour_indices, labels.codes, gene_mask=gene_mask)
        gene_names = dataset.genes["name"].to_numpy()
        return BenchmarkEvidence(
            scores=scores,
            chance_excess=estimate_chance_excess(
                raw, neighbour_indices, labels.codes, dataset.sections, gene_mask=gene_mask, seed=self.seed
            ),
            leakage_table=build_leakage_table(scores, labels, gene_names),
            own_marker_table=build_own_marker_table(scores, labels, gene_names),
            labels=labels,
            fit=self._describe_fit(dataset),
        )

    def _describe_fit(self, dataset: Dataset) -> FitDescription:
        fit, label_column = require_fit(dataset), self._get_label_column(dataset)
        return FitDescription(
            observation_type=dataset.manifest.observation_type,
            label_column=label_column,
            label_derivation=describe_derivation(dataset, label_column),
            is_trained_on_labels=is_trained_on_labels(dataset),
            is_query=bool(fit.parameters["reference"]),
            is_previous_model=fit.metadata.task_version < MIN_CURRENT_MODEL_VERSION,
        )

    def _needs_clusters(self, dataset: Dataset) -> bool:
        return self._get_label_column(dataset) == Clusters.column and Clusters.column not in dataset.columns

    def _get_label_column(self, dataset: Dataset) -> str:
        """Return the column of cell types. A dataset with fewer than two uses transferred labels, or else clusters."""
        if self.types:
            return self.types
        if dataset.roles.label and len(dataset.get_labels()) > 1:
            return dataset.roles.label
        if PREDICTED_LABEL_COLUMN in dataset.columns:
            return PREDICTED_LABEL_COLUMN
        return Clusters.column if dataset.roles.label else dataset.label_column or Clusters.column

    def _get_marker_source(self, dataset: Dataset) -> Dataset:
        return dataset.library.dataset(self.markers_from) if self.markers_from and not self.markers else dataset

    def _get_source_labels(self, dataset: Dataset) -> Groups:
        source = self._get_marker_source(dataset)
        if source.id == dataset.id:
            return dataset.get_labels(self._get_label_column(dataset))
        return source.get_labels(self.marker_types)

    def _get_markers(self, dataset: Dataset) -> MarkerSet:
        if self.markers:
            return parse_markers(dataset, self.markers)
        source, source_labels = self._get_marker_source(dataset), self._get_source_labels(dataset)
        return select_markers(dataset, source, source_labels, self.dissociated, self.seed)

    def _describe_marker_origin(self, dataset: Dataset) -> str:
        return "the list given" if self.markers else f"the cell types of {self._get_marker_source(dataset).name}"
