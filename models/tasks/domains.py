"""The task that divides tissue into spatial domains, jointly over its sections."""

from dataclasses import asdict, dataclass, replace
from typing import Literal, Self

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, build_groups_from_codes, compute_contingency_table
from nichelens.data.core.outputs import info_field, table_field
from nichelens.data.core.results import CELL_TABLE
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.domains.features import MAX_FACTORS, N_STATES, CellFeatures
from nichelens.models.analysis.domains.graph import build_averaging_graph
from nichelens.models.analysis.domains.markers import MAX_CELLS_PER_DOMAIN, find_domain_markers, name_domains_by_markers
from nichelens.models.analysis.domains.segmentation import MAX_SAMPLE_CELLS, MIN_CELLS_PER_DOMAIN, find_domains
from nichelens.models.analysis.domains.suggestion import MAX_SUGGESTED_DOMAINS, Suggestion
from nichelens.models.analysis.spatial.neighbours import NeighbourhoodSpec, build_mask
from nichelens.models.analysis.spatial.niches import name_compositions
from nichelens.models.framework.options import option, seed_option
from nichelens.models.framework.task import QueueName, Task, TaskInput
from nichelens.models.tasks.batches import BATCH_HELP, KEEP_CONDITIONS_HELP, Integration
from nichelens.models.tasks.common.spatial_task import (
    SpatialOutput,
    SpatialTask,
    describe_excluded_cells,
    to_categorical,
)
from nichelens.models.tasks.similarity import IntegratedTask, Source

DOMAIN_COLUMN = "spatial_domain"
MAX_DOMAINS = 40
N_LISTED_MARKERS = 8
BYTES_PER_EDGE = 10  # an index and a weight, and a quarter more for the reverse edges
MARKER_COLUMNS = ("domain", "gene", "rank", "log2_fold_change", "score", "mean", "fraction_detected")


@dataclass(frozen=True, kw_only=True)
class DomainsOutput(SpatialOutput):
    """The output of `Domains`.

    Attributes
    ----------
    domain_table
        One row per `domain`, with its `n_cells`, its `fraction` of all cells and its top `markers`.
    section_table
        One row per `section` and `domain`, with `n_cells` and the `fraction` of the section's cells.
    marker_table
        The table of `find_domain_markers`, with named domains. It is empty without unscaled expression values.
    evidence_table
        The evidence for each number of `domains`, as in `Suggestion`.
    cell_table
        Each cell's domain.
    """

    domain_table: pd.DataFrame = table_field("domains", is_main=True)
    section_table: pd.DataFrame = table_field("sections")
    marker_table: pd.DataFrame = table_field("markers")
    evidence_table: pd.DataFrame = table_field("evidence")
    cell_table: pd.DataFrame = table_field(CELL_TABLE)
    suggested_count: int = info_field("suggested_domains")
    n_smoothing_steps: int = info_field("smoothing_steps")


@dataclass(frozen=True, kw_only=True)
class Domains(SpatialTask):
    """Divide tissue into spatial domains by expression and neighbourhood, jointly over all sections."""

    name, title, version = "domains", "Spatial domains", 1

    label: str | None = option(
        None, help="The column of cell types. The domains use it only with the source 'labels'.", refers_to="column"
    )
    domains: int | None = option(
        None, help="The number of domains. By default the suggested number.", minimum=2, maximum=MAX_DOMAINS
    )
    # Spill-over stays within a neighbourhood, so removing it does not help, and raw counts are always the default.
    source: Literal[Source, "labels"] = option(
        "expression",
        help="What describes a cell: raw or corrected expression, resolVI's latent space, or its type. A dataset "
        "without genes uses the types.",
    )
    neighbours: int = option(
        12, help="The number of nearest cells. More give coarser domains.", minimum=4, maximum=100, advanced=True
    )
    integrate: bool = option(True, help="Remove the differences between batches, where there are any.", advanced=True)
    batch: str | None = option(None, help=BATCH_HELP, refers_to="column", advanced=True)
    keep_conditions: bool | None = option(
        None, help=f"{KEEP_CONDITIONS_HELP} By default on, if any batches share a condition.", advanced=True
    )
    seed: int = seed_option()

    @property
    def neighbourhood_spec(self) -> NeighbourhoodSpec:
        return NeighbourhoodSpec((self.neighbours,))

    @property
    def uses_labels(self) -> bool:
        return self.source == "labels"

    @property
    def representation_task(self) -> IntegratedTask:
        """The task that supplies the principal components. It is undefined for the source "labels"."""
        return self.derive_task(IntegratedTask)

    def resolve_defaults(self, dataset: Dataset) -> Self:
        """Also choose the cell types for a dataset without genes, and integrate only batches that can be compared."""
        task = super().resolve_defaults(dataset)
        if task.uses_labels or not dataset.has_expression:
            return replace(task, source="labels", integrate=False, batch=None, keep_conditions=True)
        resolved = task.representation_task
        if task.integrate and task.batch is None and task.keep_conditions is None:
            settings = Integration.from_dataset(dataset)
            # With one section per condition, keeping their differences would give each section domains of its own.
            settings = replace(settings, keep_conditions=False) if settings.find_obstacle(dataset) else settings
            resolved = replace(resolved, **asdict(replace(settings, integrate=True).to_effective(dataset)))
        resolved = resolved.resolve_defaults(dataset)
        return replace(
            task,
            label=None,
            integrate=bool(resolved.integrate),
            batch=resolved.batch,
            keep_conditions=resolved.keep_conditions,
        )

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        return super().get_dependencies(dataset) if self.uses_labels else []

    def validate_dataset(self, dataset: Dataset) -> None:
        dataset.layout(self.layout)
        self._validate_cell_count(int(dataset.get_selection(self.selection).mask.sum()))
        if self.uses_labels:
            super().validate_dataset(dataset)
        else:
            self.representation_task.validate_dataset(dataset)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        # Unless they are the source, the cell types are no input, so that editing them leaves the domains current.
        inputs = super().get_inputs(dataset) if self.uses_labels else self.representation_task.get_inputs(dataset)
        marker_layer = dataset.sparse_layer(self.marker_layer_name) if dataset.has_expression else None
        return [*inputs, dataset.layout(self.layout), dataset.sections, marker_layer]

    @property
    def marker_layer_name(self) -> Literal["raw", "corrected"]:
        return "corrected" if self.source in ("corrected", "resolvi") else "raw"

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return "analysis"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        """Count the graph, and the largest of its construction, the representation and the segmentation."""
        n_cells = int(dataset.get_selection(self.selection).mask.sum())
        graph_bytes = BYTES_PER_EDGE * self.neighbours * dataset.layout(self.layout).n_position_samples * n_cells
        # The refinement holds the factors, the states, and three arrays with one column per domain.
        n_columns = MAX_FACTORS + N_STATES * (not self.uses_labels) + 3 * (self.domains or MAX_SUGGESTED_DOMAINS // 2)
        stage_bytes = max(2 * graph_bytes, 4 * n_columns * n_cells)
        if not self.uses_labels:
            stage_bytes = max(stage_bytes, self.representation_task.estimate_representation_bytes(dataset))
        return super().estimate_memory_bytes(dataset) + graph_bytes + stage_bytes

    def describe_methods(self, dataset: Dataset) -> str:
        if self.uses_labels:
            source, integration = f"the cell types ({self.label or dataset.label_column})", ""
        else:
            task = self.representation_task
            source, integration = task.representation_description, task.describe_integration(dataset)
        marker_text = f" Markers were ranked in up to {MAX_CELLS_PER_DOMAIN:,} cells per domain."
        count = self.domains or "the suggested number of"
        return (
            f"Spatial domains were found jointly over all sections from {source}.{integration} Up to {MAX_FACTORS} "
            f"maximum autocorrelation factors were smoothed over {self.describe_neighbourhood(dataset)} and divided "
            f"into {count} domains by a Gaussian mixture with a shared covariance, fitted to up to "
            f"{MAX_SAMPLE_CELLS:,} cells. The boundaries were refined on all cells in a hidden Markov random field "
            f"with a Potts prior.{marker_text if dataset.has_expression else ''}"
        )

    def run(self, dataset: Dataset, progress: Progress) -> DomainsOutput:
        cell_mask = dataset.get_selection(self.selection).mask
        stage = progress.start_stage("Finding neighbours", 0, 0.1)
        cell_indices, graph = build_averaging_graph(dataset.layout(self.layout), cell_mask, self.neighbours, stage)
        self._validate_cell_count(len(cell_indices))
        progress.start_stage("Describing cells", 0.1, 0.4)
        features = self._compute_features(dataset, cell_indices, graph)
        stage = progress.start_stage("Fitting domains", 0.4, 0.95)
        segmentation = find_domains(features, graph, self.domains, seed=self.seed, progress=stage)
        del features, graph
        progress.start_stage("Naming domains", 0.95, 1)
        codes = np.full(dataset.n_cells, -1, np.int32)
        codes[cell_indices] = segmentation.codes
        domains, marker_table = self._name_domains(dataset, build_groups_from_codes(codes))
        expected_count = self.domains or segmentation.suggestion.count
        notes = self.collect_notes(
            dataset,
            _describe_suggestion(segmentation.suggestion, len(domains)),
            f"These cells form only {format_count(len(domains), 'domain')}." if len(domains) < expected_count else None,
            describe_excluded_cells(
                cell_mask, domains.sizes.sum(), "position, or no neighbour with expression or a label,"
            ),
            *([] if self.uses_labels else self.representation_task.list_notes(dataset)),
        )
        fields = self.get_output_fields(dataset)
        fields["label_column"] = fields["label_column"] if self.uses_labels else None
        return DomainsOutput(
            domain_table=_build_domain_table(domains, marker_table),
            section_table=_build_section_table(dataset.sections, domains),
            marker_table=marker_table,
            evidence_table=segmentation.suggestion.evidence,
            cell_table=pd.DataFrame({DOMAIN_COLUMN: to_categorical(domains)}),
            suggested_count=segmentation.suggestion.count,
            n_smoothing_steps=segmentation.n_smoothing_steps,
            notes=notes,
            **fields,
        )

    def _validate_cell_count(self, n_cells: int) -> None:
        n_domains = self.domains or 2
        if n_cells < MIN_CELLS_PER_DOMAIN * n_domains:
            raise NichelensError(
                f"{format_count(n_domains, 'domain')} need at least "
                f"{format_count(MIN_CELLS_PER_DOMAIN * n_domains, 'cell')} with neighbours, but there are "
                f"{n_cells:,}. Choose more cells or fewer domains."
            )

    def _compute_features(self, dataset: Dataset, cell_indices: np.ndarray, graph: sparse.csr_array) -> CellFeatures:
        if self.uses_labels:
            labels = dataset.get_labels(self.label)
            return CellFeatures.from_labels(Groups(labels.codes[cell_indices], labels.names), graph)
        scored_indices, scores = self.representation_task.compute_representation(dataset)
        is_linked = build_mask(cell_indices, dataset.n_cells)[scored_indices]
        rows = np.flatnonzero(build_mask(scored_indices, dataset.n_cells)[cell_indices])
        self._validate_cell_count(len(rows))
        return CellFeatures.from_scores(scores if is_linked.all() else scores[is_linked], rows, graph, self.seed)

    def _name_domains(self, dataset: Dataset, domains: Groups) -> tuple[Groups, pd.DataFrame]:
        """Return the domains with names after their markers or cell types, and the table of markers."""
        marker_table = pd.DataFrame(columns=list(MARKER_COLUMNS))
        if dataset.has_expression and (layer := dataset.sparse_layer(self.marker_layer_name)).scale != "scaled":
            marker_table = find_domain_markers(layer, domains, dataset.gene_display_names, self.seed)
        if self.uses_labels:
            labels = dataset.get_labels(self.label)
            counts = compute_contingency_table(domains, labels)
            names = name_compositions(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), labels.names)
        else:
            names = name_domains_by_markers(marker_table, len(domains))
        marker_table["domain"] = np.array(names)[marker_table["domain"].to_numpy(int)]
        return Groups(domains.codes, names), marker_table


def _describe_suggestion(suggestion: Suggestion, n_domains: int) -> str:
    if not suggestion.is_supported:
        return "No number of domains is supported: the differences between neighbourhoods may be noise."
    limit = ", which is the most that is tried" if suggestion.count == suggestion.evidence["domains"].max() else ""
    caveat = " With more, a domain may be divided arbitrarily." if n_domains > suggestion.count and not limit else ""
    return f"The suggested number of domains is {suggestion.count}{limit}.{caveat}"


def _build_domain_table(domains: Groups, marker_table: pd.DataFrame) -> pd.DataFrame:
    markers = marker_table[marker_table["rank"] <= N_LISTED_MARKERS].groupby("domain")["gene"].agg(", ".join)
    return pd.DataFrame(
        {
            "domain": domains.names,
            "n_cells": domains.sizes,
            "fraction": domains.sizes / domains.sizes.sum(),
            "markers": [markers.get(name, "") for name in domains.names],
        }
    )


def _build_section_table(sections: Groups, domains: Groups) -> pd.DataFrame:
    counts = compute_contingency_table(sections, domains)
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    index = pd.MultiIndex.from_product([sections.names, domains.names], names=["section", "domain"])
    table = pd.DataFrame({"n_cells": counts.ravel(), "fraction": fractions.ravel()}, index)
    return table[np.repeat(counts.any(axis=1), len(domains))].reset_index()
