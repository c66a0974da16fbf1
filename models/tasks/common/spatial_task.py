"""Base classes and helpers of the tasks that analyse each cell's neighbours."""

from dataclasses import dataclass
from typing import Literal, TypedDict

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset, LayoutKind
from nichelens.data.core.groups import Groups
from nichelens.data.core.outputs import info_field
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, pluralize
from nichelens.models.analysis.spatial.neighbours import (
    MAX_NEIGHBOURS,
    NeighbourhoodSpec,
    estimate_radius,
    estimate_search_bytes,
)
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, TaskInput
from nichelens.models.tasks.common.label_task import LayoutTask, LayoutTaskOutput

GroupBy = Literal["all", "section", "replicate", "condition"]

MAX_CELL_TYPES = 400
MAX_REQUEST_NEIGHBOURS = 4_000_000  # neighbours, summed over cells, that the web process finds in about a second
MAX_REQUEST_RADIUS_NEIGHBOURS = 300  # per cell; a radius that contains more cells runs as a background job
PREDICTED_LAYOUT_NOTE = "Positions are predicted from expression, so spatial patterns partly reflect that input."


def get_groups_by(dataset: Dataset, by: GroupBy) -> Groups:
    """Return the dataset's sections, replicates or conditions, or one group of all cells."""
    if by == "all":
        return Groups.from_single_group(dataset.n_cells)
    groups = {"section": dataset.sections, "replicate": dataset.replicates, "condition": dataset.conditions}[by]
    if groups is None:
        raise NichelensError(f"{dataset.name} has no {by} column. Choose one on the Datasets page.")
    return groups


def get_sample_partitions(dataset: Dataset) -> list[Groups | None]:
    """Return the partitions that labels are never shuffled across. One section may hold several replicates."""
    return [dataset.sections, dataset.replicates, dataset.conditions]


def get_type_index(labels: Groups, name: str) -> int:
    """Return the code of the cell type `name`, or raise NichelensError."""
    if name not in labels.names:
        raise NichelensError(f"There is no cell type {name!r}. There are {format_choices(labels.names)}.")
    return labels.names.index(name)


def to_categorical(groups: Groups) -> pd.Categorical:
    return pd.Categorical.from_codes(groups.codes, list(groups.names))


def describe_excluded_cells(cell_mask: np.ndarray, n_analysed: int, missing_input: str) -> str | None:
    """Return a note on the cells in `cell_mask` that were not analysed for lack of `missing_input`, if any."""
    if not (n_excluded := int(cell_mask.sum()) - int(n_analysed)):
        return None
    return (
        f"{n_excluded:,} of {format_count(cell_mask.sum(), 'cell')} {pluralize(n_excluded, 'has', 'have')} no "
        f"{missing_input} and {pluralize(n_excluded, 'was', 'were')} excluded."
    )


@dataclass(frozen=True, kw_only=True)
class SpatialOutput(LayoutTaskOutput):
    """The output of a `SpatialTask`.

    Attributes
    ----------
    extent
        A phrase for the neighbourhood, such as "the 15 nearest cells". Its stored key is "reach".
    """

    extent: str = info_field("reach")


class SpatialOutputFields(TypedDict):
    """The keyword arguments of `SpatialOutput` that follow from a task and its dataset."""

    layout_kind: LayoutKind
    unit: str | None
    label_column: str | None
    extent: str


@dataclass(frozen=True, kw_only=True)
class SpatialTask(LayoutTask):
    """A task on the neighbours of cells. A subclass defines `neighbourhood_spec`."""

    version = 2

    @property
    def neighbourhood_spec(self) -> NeighbourhoodSpec:
        raise NotImplementedError

    @property
    def replaced_tasks(self) -> tuple[str, ...]:
        """The names of the tasks whose columns a run replaces."""
        return (self.name,)

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        _ = self.neighbourhood_spec  # its constructor validates the ring edges
        if not dataset.get_selection(self.selection).mask.any():
            raise NichelensError("The selection holds no cells. Clear it, or select other cells in Explore.")
        if column := self.label or dataset.label_column:
            if dataset.get_column(column).source_task in self.replaced_tasks:
                raise NichelensError(
                    f"This analysis would replace {column!r}, which it reads. Choose another label column."
                )
            self.validate_labels(dataset.get_labels(column))

    def validate_labels(self, labels: Groups) -> None:
        """Raise NichelensError if the task cannot run on these cell types."""
        if not 2 <= len(labels) <= MAX_CELL_TYPES:
            raise NichelensError(
                f"{self.title} needs 2 to {MAX_CELL_TYPES} cell types, but the label column has {len(labels):,}. "
                "Choose another column."
            )

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [dataset.layout(self.layout), dataset.get_labels(self.label), dataset.get_selection(self.selection)]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        layout, spec = dataset.layout(self.layout), self.neighbourhood_spec
        n_queries, outer_edge = dataset.n_cells * layout.n_position_samples, spec.ring_edges[-1]
        neighbour_count = outer_edge if spec.mode == "rank" else MAX_REQUEST_RADIUS_NEIGHBOURS
        is_fast = n_queries * neighbour_count <= MAX_REQUEST_NEIGHBOURS
        if is_fast and spec.mode == "radius" and n_queries * dataset.n_cells > MAX_REQUEST_NEIGHBOURS:
            n_neighbours = min(MAX_REQUEST_RADIUS_NEIGHBOURS, layout.max_neighbours or MAX_NEIGHBOURS)
            is_fast = outer_edge <= estimate_radius(layout, n_neighbours)
        return "request" if is_fast and not self.get_dependencies(dataset) else "analysis"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        return super().estimate_memory_bytes(dataset) + estimate_search_bytes(dataset.layout(self.layout))

    def count_types(self, dataset: Dataset) -> int:
        """Return the number of cell types, or 0 before a dataset without labels is clustered."""
        return len(dataset.get_labels(self.label)) if self.label or dataset.label_column else 0

    def describe_neighbourhood(self, dataset: Dataset) -> str:
        """Return a phrase for the methods text, such as "the 15 nearest cells (measured positions)"."""
        layout = dataset.layout(self.layout)
        n_samples = layout.n_position_samples
        averaging = f", averaged over {format_count(n_samples, 'posterior sample')}" if n_samples > 1 else ""
        return f"{self.neighbourhood_spec.describe_extent(layout.unit)} ({layout.kind} positions{averaging})"

    def get_output_fields(self, dataset: Dataset) -> SpatialOutputFields:
        """Return the fields that every `SpatialOutput` has."""
        layout = dataset.layout(self.layout)
        return SpatialOutputFields(
            layout_kind=layout.kind,
            unit=layout.unit,
            label_column=self.label or dataset.label_column,
            extent=self.neighbourhood_spec.describe_extent(layout.unit),
        )

    def collect_notes(self, dataset: Dataset, *notes: str | None) -> list[str]:
        """Return the `notes` that are not None, followed by a caveat if the positions are predicted."""
        is_predicted = dataset.layout(self.layout).kind == "predicted"
        return list(filter(None, [*notes, PREDICTED_LAYOUT_NOTE if is_predicted else None]))


@dataclass(frozen=True, kw_only=True)
class NeighbourTask(SpatialTask):
    """A task on a single ring of neighbours around each cell."""

    neighbours: int = option(15, help="The number of nearest cells to use.", minimum=1, maximum=MAX_NEIGHBOURS)
    radius: float | None = option(
        None, help="Use all cells within this distance instead, in µm where the unit is known.", minimum=0
    )

    @property
    def neighbourhood_spec(self) -> NeighbourhoodSpec:
        if self.radius is None:
            return NeighbourhoodSpec((self.neighbours,))
        return NeighbourhoodSpec((self.radius,), "radius")
