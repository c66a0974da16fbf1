"""Cell-cell communication tasks: global and local spatial co-expression of ligand-receptor pairs."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset, LayoutKind
from nichelens.data.core.groups import Groups, mask_groups
from nichelens.data.core.outputs import Output, array_group_field, info_field, table_field
from nichelens.data.core.results import CELL_TABLE, Result
from nichelens.data.resources.store import get_species_notes
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, format_number, pluralize
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.communication import spatial_graph
from nichelens.models.analysis.communication.coexpression import (
    MIN_EXPRESSING_CELLS,
    Coexpression,
    compute_subgraph_sums,
)
from nichelens.models.analysis.communication.local_coexpression import compute_local_coexpression
from nichelens.models.analysis.communication.spatial_graph import CommunicationGraph, InteractionRange
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, Task, TaskInput
from nichelens.models.stats.multiple_testing import compute_q_values
from nichelens.models.tasks.common.label_task import LabelTask
from nichelens.models.tasks.common.ligand_receptor_task import (
    WORK_PER_SECOND,
    LigandReceptorTask,
    build_pairs,
    get_interaction_range,
)
from nichelens.models.tasks.common.spatial_task import PREDICTED_LAYOUT_NOTE

FDR_THRESHOLD = 0.1
SCORE_COLUMN = "ligand_receptor_score"


@dataclass(frozen=True, kw_only=True)
class LigandReceptorOutput(Output):
    """The global statistics of each pair.

    Attributes
    ----------
    pair_table
        One row per pair, with the columns of `Coexpression` and `q_value`. Significant pairs come first, by Moran's R.
    replicate_table
        Moran's R of each pair in each replicate.
    graph_arrays
        The spatial weights, for `CommunicationGraph.from_arrays`.
    range_distance
        The range of the kernel, in the layout's unit.
    """

    pair_table: pd.DataFrame = table_field("pairs", is_main=True)
    replicate_table: pd.DataFrame = table_field("by_replicate")
    graph_arrays: dict[str, np.ndarray] = array_group_field("")
    range_distance: float = info_field("range")
    layout_kind: LayoutKind = info_field("layout")


@dataclass(frozen=True, kw_only=True)
class LocalLigandReceptorOutput(Output):
    """The local statistics of the pairs `pair_names`.

    Attributes
    ----------
    flow_table
        The fraction of the signal (`share`) for each `sender` and `receiver` type, in descending order.
    cell_table
        Each cell's score, in `SCORE_COLUMN`.
    """

    flow_table: pd.DataFrame = table_field("flows", is_main=True)
    cell_table: pd.DataFrame = table_field(CELL_TABLE)
    pair_names: tuple[str, ...] = info_field("pairs")
    layout_kind: LayoutKind = info_field("layout")


@dataclass(frozen=True, kw_only=True)
class LigandReceptor(LigandReceptorTask):
    """Find ligand-receptor pairs that are co-expressed in neighbouring cells, by bivariate Moran's R."""

    name, title = "ligand-receptor", "Ligand-receptor co-expression"
    version = 4

    def run(self, dataset: Dataset, progress: Progress) -> LigandReceptorOutput:
        measured_pairs, interaction_range = self.get_measured_pairs(dataset), get_interaction_range(self, dataset)
        expression = NormalizedLayer(dataset.sparse_layer(self.layer), dataset.get_selection(self.selection).mask)
        layout, pairs = dataset.layout(self.layout), self.index_pairs(dataset)
        graph = spatial_graph.build_communication_graph(
            layout,
            self.assign_subgraphs(dataset, expression, dataset.replicates),
            interaction_range,
            progress.start_stage("Finding neighbours", 0, 0.25),
            is_spots=self.is_spots(dataset),
        )
        stage = progress.start_stage("Scoring pairs", 0.25, 1)
        first_cell_indices, sums = compute_subgraph_sums(
            expression, graph.iter_subgraphs(), layout.metric_positions, pairs, stage
        )
        pair_columns = measured_pairs[["pair", "ligand", "receptor", "pathway", "contact"]]
        table = pair_columns.assign(**Coexpression.from_sums(sums).to_columns())
        # The null hypothesis of independent partners is false by construction if they have a gene in common.
        is_untested = pairs.has_common_gene
        table.loc[is_untested, ["z_score", "p_value"]] = np.nan
        table = table.dropna(subset="moran_r")
        if table.empty:
            raise NichelensError(
                f"No pair has its ligand and receptor in {MIN_EXPRESSING_CELLS} cells each, in sections of at least "
                f"{spatial_graph.MIN_CELLS} neighbouring cells. Select more cells, or use another resource."
            )
        table.insert(8, "q_value", compute_q_values(table["p_value"].to_numpy()))
        # Two broad, unrelated patterns can have a high R, so the significant pairs are sorted first.
        order = np.lexsort([-table["moran_r"], ~(table["q_value"] < FDR_THRESHOLD)])
        notes = self._build_notes(dataset, interaction_range, len(table), int(is_untested[table.index].sum()))
        return LigandReceptorOutput(
            pair_table=table.iloc[order],
            replicate_table=_score_replicates(pair_columns, table.index, sums, first_cell_indices, dataset.replicates),
            graph_arrays=graph.to_arrays(),
            range_distance=interaction_range.distance,
            layout_kind=layout.kind,
            notes=notes + expression.notes,
        )

    def _build_notes(
        self, dataset: Dataset, interaction_range: InteractionRange, n_pairs: int, n_untested: int
    ) -> list[str]:
        resource, layout = self.get_resource(dataset), dataset.layout(self.layout)
        notes = [
            f"{n_pairs:,} of the {format_count(resource.size, 'pair')} of {resource.name} "
            f"{pluralize(n_pairs, 'is', 'are')} measured and expressed here. A cell has a median of "
            f"{interaction_range.median_neighbours} neighbours within {format_number(interaction_range.distance)} "
            f"{layout.unit or 'units'}."
        ]
        if interaction_range.median_neighbours >= spatial_graph.MAX_NEIGHBOURS:
            notes.append(f"Only the {spatial_graph.MAX_NEIGHBOURS} nearest cells are used, which truncates the range.")
        if n_untested:
            notes.append(
                f"Pairs whose ligand and receptor share a gene have no p-value ({n_untested:,} here), because any "
                "spatial pattern of that gene would make them significant."
            )
        if layout.kind == "predicted":
            notes.append(PREDICTED_LAYOUT_NOTE)
        return notes + self.describe_spots(dataset) + get_species_notes(resource, dataset.genes)


@dataclass(frozen=True, kw_only=True)
class LocalLigandReceptor(LigandReceptorTask, LabelTask):
    """Score each cell for selected ligand-receptor pairs by local Moran's R, and sum the signal between cell types."""

    name, title = "ligand-receptor-local", "Local ligand-receptor co-expression"
    version = 4

    pair: tuple[str, ...] = option(
        (), help="A value of the `pair` column of `ligand-receptor`. By default, the top-ranked pair."
    )

    @property
    def global_task(self) -> LigandReceptor:
        """The task whose result supplies the graph and the ranking of the pairs."""
        return self.derive_task(LigandReceptor)

    def get_global_result(self, dataset: Dataset) -> Result | None:
        return dataset.library.get_result(self.global_task.compute_key(dataset))

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        dependencies = super().get_dependencies(dataset)
        return dependencies if self.get_global_result(dataset) else [*dependencies, (self.global_task, dataset)]

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        LabelTask.validate_dataset(self, dataset)
        pair_names = self.get_measured_pairs(dataset)["pair"]
        if unknown_names := sorted(set(self.pair) - set(pair_names)):
            raise NichelensError(
                f"There is no measured pair {format_choices(unknown_names)}. There are {format_choices(pair_names)}."
            )

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        is_fast = dataset.n_cells * (len(self.pair) + 2) < WORK_PER_SECOND
        return "request" if is_fast and not self.get_dependencies(dataset) else "analysis"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        """Count a normalized copy of the stored graph, which itself is memory-mapped."""
        layout = dataset.layout(self.layout)
        sizes = mask_groups(layout.coordinate_systems, dataset.get_selection(self.selection).mask).sizes
        return LabelTask.estimate_memory_bytes(self, dataset) + spatial_graph.estimate_graph_bytes(layout, sizes)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*super().get_inputs(dataset), dataset.get_labels(self.label)]

    def describe_methods(self, dataset: Dataset) -> str:
        global_result = self.get_global_result(dataset)
        global_methods = global_result.task_methods if global_result else super().describe_methods(dataset)
        return (
            f"{global_methods} Cells were scored by local Moran's R, and signalling between cell types was "
            "summed over neighbours with the ligand and the receptor above their means."
        )

    def run(self, dataset: Dataset, progress: Progress) -> LocalLigandReceptorOutput:
        global_result, cell_types = self.get_global_result(dataset), dataset.get_labels(self.label)
        assert global_result is not None  # it is a dependency
        global_output, measured_pairs = (
            LigandReceptorOutput.from_result(global_result),
            self.get_measured_pairs(dataset),
        )
        pair_names = self.pair or (global_output.pair_table["pair"].iloc[0],)
        expression = NormalizedLayer(dataset.sparse_layer(self.layer), dataset.get_selection(self.selection).mask)
        pairs = build_pairs(measured_pairs[measured_pairs["pair"].isin(pair_names)], dataset)
        graph = CommunicationGraph.from_arrays(global_output.graph_arrays)
        coexpression = compute_local_coexpression(expression, graph, pairs, cell_types)
        sender_codes, receiver_codes = np.nonzero(coexpression.flows)
        type_names, fractions = np.array(cell_types.names, object), coexpression.flows[sender_codes, receiver_codes]
        flow_table = pd.DataFrame(
            {"sender": type_names[sender_codes], "receiver": type_names[receiver_codes], "share": fractions}
        )
        return LocalLigandReceptorOutput(
            flow_table=flow_table.sort_values("share", ascending=False),
            cell_table=pd.DataFrame({SCORE_COLUMN: coexpression.scores}),
            pair_names=pair_names,
            layout_kind=global_output.layout_kind,
            notes=expression.notes,
        )


def _score_replicates(
    pair_columns: pd.DataFrame,
    scored_rows: pd.Index,
    sums: np.ndarray,
    first_cell_indices: np.ndarray,
    replicates: Groups | None,
) -> pd.DataFrame:
    """Return Moran's R of `scored_rows` in each replicate. It is NaN where a replicate does not express a partner."""
    tables = [pair_columns[:0].assign(replicate="", moran_r=0.0, n_cells=0)]  # fixes the dtypes of an empty table
    if replicates is not None:
        for code, name in enumerate(replicates.names):
            scores = Coexpression.from_sums(sums[replicates.codes[first_cell_indices] == code], min_cells=1)
            table = pair_columns.assign(replicate=name, moran_r=scores.moran_r, n_cells=scores.n_cells)
            tables.append(table.loc[scored_rows])
    return pd.concat(tables, ignore_index=True)[["replicate", "pair", "ligand", "receptor", "moran_r", "n_cells"]]
