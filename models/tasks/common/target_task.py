"""The base class of the tasks on each cell's distance to a target, which is a named region or some cell types."""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.core.regions import get_region_planes, read_region
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.regions.distances import (
    assign_bands,
    compute_boundary_distances,
    compute_nearest_distances,
    get_default_margin,
)
from nichelens.models.analysis.regions.tissue import Tissue
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, TaskInput
from nichelens.models.tasks.common.label_task import LabelTask, get_value_mask
from nichelens.models.tasks.common.region_helpers import MAX_REQUEST_CELLS, list_projection_notes
from nichelens.models.tasks.common.spatial_task import MAX_CELL_TYPES

MAX_BAND_EDGES = 20


@dataclass(frozen=True, kw_only=True)
class TargetTask(LabelTask):
    """A task on the distances of cells to a target. A selection limits the analysed cells, but not the target."""

    region: str | None = option(None, help="Measure the signed distance to the boundary of this named region.")
    target: tuple[str, ...] = option((), help="Instead, measure the distance to the nearest other cell of this type.")
    target_column: str | None = option(
        None, help="The column that holds the target. By default the cell types.", refers_to="column", advanced=True
    )
    edges: tuple[float, ...] = option(
        (),
        label="Band edges",
        help="An edge between bands, negative inside a region. By default -50, 0 and 50 µm for a region, and 25, 50 "
        "and 100 µm for cells. For spots and unknown units the defaults follow the spacing.",
        max_length=MAX_BAND_EDGES,
    )

    @property
    def target_name(self) -> str:
        return self.region or " or ".join(self.target)

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        self.validate_target(dataset)
        if self.label or dataset.label_column:
            self._validate_columns(dataset)

    def validate_target(self, dataset: Dataset) -> None:
        get_region_planes(dataset)
        if bool(self.region) == bool(self.target):
            raise NichelensError(
                f"Give either the option 'region', one of {format_choices(dataset.manifest.regions)}, or the option "
                "'target', a cell type."
            )
        if any(low >= high for low, high in pairwise(self.edges)):
            raise NichelensError(f"The band edges must increase, but they are {format_choices(self.edges)}.")
        if self.region:
            read_region(dataset, self.region)
        elif self.target_column or self.label or dataset.label_column:
            self.get_target_mask(dataset)

    def get_target_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        """Return what the distances depend on."""
        target: TaskInput = (
            read_region(dataset, self.region) if self.region else dataset.get_labels(self.target_column or self.label)
        )
        return [dataset.layout("measured"), get_region_planes(dataset), target]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return "request" if dataset.n_cells <= MAX_REQUEST_CELLS and not self.get_dependencies(dataset) else "analysis"

    def get_target_mask(self, dataset: Dataset) -> np.ndarray:
        """Return the mask of the cells of the types in `target`."""
        return get_value_mask(dataset, self.target_column or self.label, self.target)

    def get_distances(self, dataset: Dataset) -> np.ndarray:
        """Return each cell's distance, or NaN. The array is shared, because recent ones are cached."""
        fingerprints = tuple(task_input.fingerprint for task_input in filter(None, self.get_target_inputs(dataset)))
        distances = _compute_distances(_DistanceRequest(fingerprints, self.target, self, dataset))
        if np.isnan(distances[dataset.get_selection(self.selection).mask]).all():
            raise NichelensError(
                f"No cell has a distance to {self.target_name}, because no section has both that target and "
                f"{'selected' if self.selection else 'other'} cells."
            )
        return distances

    def get_edges(self, dataset: Dataset) -> tuple[float, ...]:
        """Return the edges between the bands, with the default resolved."""
        if self.edges:
            return self.edges
        margin = get_default_margin(Tissue.from_dataset(dataset), dataset.manifest.unit)
        return (-margin, 0.0, margin) if self.region else (margin / 2, margin, 2 * margin)

    def get_bands(self, dataset: Dataset) -> Groups:
        return assign_bands(self.get_distances(dataset), self.get_edges(dataset), dataset.manifest.unit)

    def describe_distances(self, dataset: Dataset) -> str:
        """Return the sentences of the methods text that define the distances."""
        if not self.region:
            return f"Each cell's distance to the nearest other {self.target_name} cell of its section was measured."
        return (
            f"Each cell's distance to the boundary of the region {self.region!r} was measured within its section, "
            "negative inside. For cells inside, parts of the boundary without tissue beyond them were ignored. "
            f"{read_region(dataset, self.region).source}"
        )

    def list_distance_notes(self, dataset: Dataset) -> list[str]:
        """Return notes on the cells without a distance, and on 3D positions."""
        notes = list_projection_notes(dataset) if self.region else []
        if missing_count := int(np.isnan(self.get_distances(dataset)).sum()):
            subject = f"no boundary of {self.region} within the tissue" if self.region else "no other target cell"
            notes.append(
                f"Without a distance: {format_count(missing_count, 'cell')} of {dataset.n_cells:,}, whose section has "
                f"{subject}, or which have no position."
            )
        return notes

    def _validate_columns(self, dataset: Dataset) -> None:
        if (type_count := len(dataset.get_labels(self.label))) > MAX_CELL_TYPES:
            raise NichelensError(
                f"{self.title} takes up to {MAX_CELL_TYPES} cell types, but the label column has {type_count:,}. "
                "Choose another column."
            )
        for column in filter(None, (self.label, self.target_column)):
            if dataset.get_column(column).source_task == self.name:
                raise NichelensError(f"This analysis would replace {column!r}, which it reads. Choose another column.")


@dataclass(frozen=True)
class _DistanceRequest:
    """The cache key of distances, which several tasks and every change of bands need again."""

    fingerprints: tuple[str, ...]
    target: tuple[str, ...]
    task: TargetTask = field(compare=False)
    dataset: Dataset = field(compare=False)


@lru_cache(maxsize=4)
def _compute_distances(request: _DistanceRequest) -> np.ndarray:
    task, dataset = request.task, request.dataset
    if task.region:
        return compute_boundary_distances(Tissue.from_dataset(dataset), read_region(dataset, task.region).outlines)
    return compute_nearest_distances(dataset.layout("measured"), task.get_target_mask(dataset))
