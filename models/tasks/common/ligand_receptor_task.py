"""The base class of the tasks that score ligand-receptor pairs."""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset, LayoutKind
from nichelens.data.core.groups import Groups, build_groups_from_codes, combine_groups, mask_groups
from nichelens.data.library import Library
from nichelens.data.resources.store import Resource, ResourceStore, match_pairs
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count, format_number
from nichelens.data.runtime.parallel import N_THREADS
from nichelens.models.analysis.communication import spatial_graph
from nichelens.models.analysis.communication.coexpression import (
    estimate_scoring_bytes,
)
from nichelens.models.analysis.communication.partner_expression import LigandReceptorPairs
from nichelens.models.analysis.communication.spatial_graph import InteractionRange
from nichelens.models.analysis.expression.normalization import NormalizedLayer, require_unscaled_values
from nichelens.models.analysis.spatial.neighbours import estimate_search_bytes
from nichelens.models.framework.options import option, selection_option
from nichelens.models.framework.task import QueueName, Task, TaskInput
from nichelens.models.tasks.common.options import layer_option

# The unit of work is one pair scored in one cell.
WORK_PER_SECOND = 4_000_000
NEIGHBOUR_SEARCH_WORK = 30  # per cell
SPOTS_NOTE = (
    "The observations were treated as spots of several cells, so co-expression within a spot was included, except "
    "for pairs whose ligand and receptor share a gene."
)


@dataclass(frozen=True, kw_only=True)
class LigandReceptorTask(Task):
    """The options and the scoring that all ligand-receptor tasks have in common."""

    uses_null_model: ClassVar[bool] = True  # whether pairs are tested against the spatial null model

    resource: str | None = option(
        None, help="A ligand-receptor table in the library. By default, the one that matches the most genes."
    )
    range_um: float | None = option(
        None,
        label="Range (µm)",
        help="The maximum signalling distance, in the layout's unit. By default, the median distance to a cell's "
        "30th neighbour.",
        minimum=0,
    )
    observations: Literal["cells", "spots"] | None = option(
        None,
        help="With spots (or bins), co-expression within a spot is included. The default is spots if the dataset was "
        "imported as spots or bins, or if its positions form a regular grid.",
        advanced=True,
    )
    whole_complexes: bool = option(True, help="Test a complex only if every subunit was measured.", advanced=True)
    layer: Literal["raw", "corrected"] = layer_option()
    layout: LayoutKind | None = option(None, help="Which positions to use. By default measured, else predicted.")
    selection: str | None = selection_option()

    def get_resource(self, dataset: Dataset) -> Resource:
        return ResourceStore(Library.from_dataset(dataset)).resolve_resource("pairs", dataset, self.resource)

    def get_measured_pairs(self, dataset: Dataset) -> pd.DataFrame:
        """Return the table of `match_pairs` for the resource. Raise NichelensError if it is empty."""
        resource = self.get_resource(dataset)
        measured_pairs = match_pairs(resource, dataset, self.whole_complexes)
        if measured_pairs.empty:
            raise NichelensError(
                f"None of the {format_count(resource.size, 'pair')} of {resource.name} has both its ligand and its "
                f"receptor among the {format_count(dataset.n_genes, 'gene')} of {dataset.name}. Use a resource for "
                "this species with the same gene names, or map a dataset with more genes into space with REMAP."
            )
        return measured_pairs

    def is_spots(self, dataset: Dataset) -> bool:
        """Return whether each observation contains several cells, which can signal to each other."""
        return _detect_spots(dataset) if self.observations is None else self.observations == "spots"

    def describe_spots(self, dataset: Dataset) -> list[str]:
        """Return the sentences on spots for the methods text and the notes. The list is empty for single cells."""
        return [SPOTS_NOTE] if self.is_spots(dataset) else []

    def validate_dataset(self, dataset: Dataset) -> None:
        dataset.layout(self.layout)
        dataset.get_selection(self.selection)
        require_unscaled_values(dataset.sparse_layer(self.layer))
        self.get_measured_pairs(dataset)

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        search_work = NEIGHBOUR_SEARCH_WORK * dataset.layout(self.layout).n_position_samples
        total_work = dataset.n_cells * (len(self.get_measured_pairs(dataset)) + search_work)
        return "request" if total_work < 1.5 * WORK_PER_SECOND else "analysis"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        """Count the graph at the default range, and the subgraphs that are scored in parallel."""
        layout, layer, pairs = dataset.layout(self.layout), dataset.sparse_layer(self.layer), self.index_pairs(dataset)
        cell_mask = dataset.get_selection(self.selection).mask
        sizes = mask_groups(layout.coordinate_systems, cell_mask).sizes
        graph_bytes = spatial_graph.estimate_graph_bytes(layout, sizes, in_batches=not self.uses_null_model)
        if dataset.replicates is not None and len(dataset.replicates) > len(sizes):
            sizes = mask_groups(dataset.replicates, cell_mask).sizes
        scoring_bytes = sum(
            estimate_scoring_bytes(layer, pairs, size, uses_null_model=self.uses_null_model)
            for size in np.sort(sizes)[-N_THREADS:]
        )
        # Stacking the blocks of the graph copies it.
        peak_bytes = graph_bytes + max(graph_bytes, scoring_bytes)
        return super().estimate_memory_bytes(dataset) + estimate_search_bytes(layout) + peak_bytes

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [
            dataset.sparse_layer(self.layer),
            self.get_resource(dataset),
            dataset.layout(self.layout),
            dataset.get_selection(self.selection),
            dataset.replicates,
        ]

    def describe_methods(self, dataset: Dataset) -> str:
        layout, distance = dataset.layout(self.layout), get_interaction_range(self, dataset).distance
        methods = (
            f"Spatial co-expression of the ligand-receptor pairs of {self.get_resource(dataset).name} was scored on "
            f"{layout.kind} positions by bivariate Moran's R, as in SpatialDM (Li et al. 2023), with Gaussian weights "
            f"that fall to {spatial_graph.WEIGHT_AT_RANGE} at {format_number(distance)} {layout.unit or 'units'} (the "
            f"{spatial_graph.CONTACT_NEIGHBOURS} nearest cells for contact pairs). Log-normalised {self.layer} "
            "expression was averaged over subunits, and centred and adjusted for sequencing depth within each "
            "coordinate system and replicate. One-sided p-values account for each gene's spatial autocorrelation "
            "(Clifford et al. 1989), with Benjamini-Hochberg correction. Pairs whose ligand and receptor share a gene "
            "were not tested."
        )
        return " ".join([methods, *self.describe_spots(dataset)])

    def index_pairs(self, dataset: Dataset) -> LigandReceptorPairs:
        return build_pairs(self.get_measured_pairs(dataset), dataset)

    def assign_subgraphs(self, dataset: Dataset, expression: NormalizedLayer, replicates: Groups | None) -> np.ndarray:
        """Return a code for each coordinate system, replicate and gene panel, or -1 for a cell outside `expression`."""
        gene_panels = build_groups_from_codes(expression.layer.gene_panels.cell_panel_indices)
        codes = combine_groups(dataset.layout(self.layout).coordinate_systems, replicates, gene_panels)
        return np.where(expression.cell_mask, codes, -1).astype(np.int32)


@lru_cache(maxsize=1)  # `describe_methods` and `run` both call it, and it searches every section
def get_interaction_range(task: LigandReceptorTask, dataset: Dataset) -> InteractionRange:
    cell_mask = dataset.get_selection(task.selection).mask
    return spatial_graph.estimate_interaction_range(dataset.layout(task.layout), cell_mask, task.range_um)


@lru_cache(maxsize=1)
def _detect_spots(dataset: Dataset) -> bool:
    """Return whether `dataset` was imported as spots or bins or, as files often omit that, lies on a regular grid."""
    if dataset.manifest.observation_type != "cells":
        return True
    layout = dataset.layout()
    return layout.kind == "measured" and spatial_graph.is_lattice(layout)


def build_pairs(measured_pairs: pd.DataFrame, dataset: Dataset) -> LigandReceptorPairs:
    ligands, receptors = list(measured_pairs["ligands"]), list(measured_pairs["receptors"])
    return LigandReceptorPairs.from_subunits(ligands, receptors, measured_pairs["contact"].to_numpy(), dataset.n_genes)
