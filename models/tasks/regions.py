"""The tasks that outline regions from cell types, and that measure a dataset's named regions."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import shapely

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.core.outputs import info_field, table_field
from nichelens.data.core.regions import Outlines, Region, get_region_planes, read_region
from nichelens.data.core.results import CELL_TABLE, Result
from nichelens.data.editing.regions import MAX_NAME_LENGTH, propose_replacing_region
from nichelens.data.editing.transactions import Proposal
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, format_number
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.regions.objects import measure_objects
from nichelens.models.analysis.regions.outlining import OutlineSettings, find_outlines, resolve_settings
from nichelens.models.analysis.regions.tissue import Tissue
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, Task, TaskInput
from nichelens.models.tasks.common.label_task import LayoutTaskOutput, get_value_mask
from nichelens.models.tasks.common.region_helpers import MAX_REQUEST_CELLS, get_layout_fields, list_projection_notes
from nichelens.models.tasks.common.spatial_task import MAX_CELL_TYPES

REGION_COLUMN, OBJECT_COLUMN, OUTSIDE_NAME = "named_region", "region_object", "Outside"
MAX_REQUEST_REGIONS = 10  # for `MAX_REQUEST_CELLS` cells; fewer cells allow proportionally more


@dataclass(frozen=True, kw_only=True)
class ObjectTask(Task):
    """A task that tabulates the objects of regions. It needs no cell types."""

    label: str | None = option(
        None,
        label="Composition by",
        help="The column of cell types for the composition of each object. By default the dataset's.",
        refers_to="column",
        advanced=True,
    )

    def get_labels(self, dataset: Dataset) -> Groups | None:
        return dataset.get_labels(self.label) if self.label or dataset.label_column else None

    def validate_dataset(self, dataset: Dataset) -> None:
        get_region_planes(dataset)
        if (labels := self.get_labels(dataset)) and len(labels) > MAX_CELL_TYPES:
            raise NichelensError(
                f"A composition can have {MAX_CELL_TYPES} cell types, but the label column has {len(labels):,}. "
                "Choose another column."
            )

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        layout, planes = dataset.layout("measured"), get_region_planes(dataset)
        return [layout, planes, self.get_labels(dataset), dataset.replicates, dataset.conditions]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return "request" if dataset.n_cells <= MAX_REQUEST_CELLS else "analysis"


@dataclass(frozen=True, kw_only=True)
class FindRegionsOutput(LayoutTaskOutput):
    """The output of `FindRegions`.

    Attributes
    ----------
    object_table
        One row per object, by decreasing area. See `measure_objects`.
    outline_table
        The `section`, the `object` number and the `geometry` (WKB) of each object.
    plane_names
        The planes that were searched.
    smoothing, min_fraction
        The values that were used.
    """

    object_table: pd.DataFrame = table_field("objects")
    outline_table: pd.DataFrame = table_field("outlines")
    plane_names: list[str] = info_field("planes")
    smoothing: float = info_field("smoothing")
    min_fraction: float = info_field("min_fraction")


def read_found_outlines(result: Result) -> Outlines:
    """Return the outlines in a result of `FindRegions`."""
    output = FindRegionsOutput.from_result(result)
    geometries = {name: rows.to_numpy() for name, rows in output.outline_table.groupby("section")["geometry"]}
    return {name: shapely.from_wkb(geometries.get(name, np.empty(0, object))) for name in output.plane_names}


def propose_found_region(dataset: Dataset, name: str, result: Result) -> Proposal:
    """Propose to save the outlines in a result of `FindRegions` as the region `name`."""
    if not {dataset.layout("measured").fingerprint, get_region_planes(dataset).fingerprint} <= result.input_keys:
        raise NichelensError("The cells or their unit changed after these outlines were found. Find them again.")
    return propose_replacing_region(dataset, name, read_found_outlines(result), result.task_methods)


@dataclass(frozen=True, kw_only=True)
class FindRegions(ObjectTask):
    """Outline the areas in which some cell types, or the cells of a domain, are concentrated."""

    name, title = "find-regions", "Find regions"
    command = None

    values: tuple[str, ...] = option(help="A cell type or a domain that the region consists of.")
    column: str | None = option(
        None, help="The column of cell types or domains. By default the cell types.", refers_to="column"
    )
    smoothing: float | None = option(
        None,
        help="The radius over which cells are averaged. A larger one gives fewer, rounder objects. By default it "
        "follows the cell spacing.",
        minimum=0,
    )
    min_fraction: float | None = option(
        None,
        label="Minimum fraction",
        help="The local fraction of these cells at the outline. By default 0.5, or less for thin or mixed structures.",
        minimum=0.01,
        maximum=0.99,
    )
    min_cells: int = option(10, label="Minimum cells", help="Objects with fewer of these cells are ignored.", minimum=1)

    @property
    def default_region_name(self) -> str:
        return " + ".join(self.values)[:MAX_NAME_LENGTH]

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        get_value_mask(dataset, self.column, self.values)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*super().get_inputs(dataset), dataset.get_labels(self.column)]

    def describe_methods(self, dataset: Dataset) -> str:
        settings = self._resolve_settings(dataset)
        return (
            f"Outlines were derived from the cells with {self.column or dataset.label_column} = "
            f"{format_choices(self.values)}, as the contour at which their local fraction (Gaussian kernel, σ = "
            f"{format_number(settings.smoothing)} {dataset.manifest.unit or 'units'}) was {settings.min_fraction:g}. "
            f"Objects with fewer than {self.min_cells} such cells were dropped, and holes with fewer than "
            f"{format_count(self.min_cells, 'cell')} were filled."
        )

    def run(self, dataset: Dataset, progress: Progress) -> FindRegionsOutput:
        settings, (is_member, is_labelled) = self._resolve_settings(dataset), self._get_masks(dataset)
        outlines = find_outlines(Tissue.from_dataset(dataset), is_member, is_labelled, settings, progress)
        table, object_indices = measure_objects(dataset, outlines, self.get_labels(dataset))
        if table.empty:
            raise NichelensError(
                f"No {self.min_cells} cells of {format_choices(self.values)} lie together at a local fraction of "
                f"{settings.min_fraction:g}. Lower the minimum fraction or the minimum cells, or measure the distance "
                "to these cells instead."
            )
        geometry = shapely.to_wkb(np.concatenate(list(outlines.values())))
        note = (
            f"The outlines contain {(object_indices[is_member] >= 0).mean():.0%} of the "
            f"{format_count(is_member.sum(), 'cell')} of {format_choices(self.values)}, which are "
            f"{is_member[is_labelled & (object_indices >= 0)].mean():.0%} of the labelled cells inside."
        )
        return FindRegionsOutput(
            object_table=table.sort_values("object", ignore_index=True),
            outline_table=table[["section", "object"]].assign(geometry=geometry),
            plane_names=list(outlines),
            smoothing=settings.smoothing,
            min_fraction=settings.min_fraction,
            notes=[note, *list_projection_notes(dataset)],
            **get_layout_fields(dataset, self.label),
        )

    def _get_masks(self, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
        return get_value_mask(dataset, self.column, self.values), dataset.get_labels(self.column).codes >= 0

    def _resolve_settings(self, dataset: Dataset) -> OutlineSettings:
        return resolve_settings(
            Tissue.from_dataset(dataset),
            *self._get_masks(dataset),
            smoothing=self.smoothing,
            min_fraction=self.min_fraction,
            min_cells=self.min_cells,
        )


@dataclass(frozen=True, kw_only=True)
class RegionListTask(Task):
    """A task on several named regions."""

    region: tuple[str, ...] = option((), help="A named region. By default all of them.")

    def resolve_defaults(self, dataset: Dataset) -> Self:
        names = self.region or tuple(dataset.manifest.regions)
        return replace(super().resolve_defaults(dataset), region=tuple(dict.fromkeys(names)))

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        is_quick = (
            dataset.n_cells * max(len(self.region), MAX_REQUEST_REGIONS) <= MAX_REQUEST_CELLS * MAX_REQUEST_REGIONS
        )
        return "request" if is_quick else "analysis"

    def list_regions(self, dataset: Dataset) -> list[Region]:
        """Return the `Region` of each name, or raise NichelensError if there is none."""
        get_region_planes(dataset)
        if not (names := self.region or dataset.manifest.regions):
            raise NichelensError(f"{dataset.name} has no regions yet. Find, draw or import one first.")
        return [read_region(dataset, name) for name in names]

    def describe_regions(self, dataset: Dataset) -> str:
        return " ".join(f"Region {region.name!r}: {region.source}" for region in self.list_regions(dataset))


@dataclass(frozen=True, kw_only=True)
class RegionsOutput(LayoutTaskOutput):
    """The output of `Regions`.

    Attributes
    ----------
    object_table
        One row per object, with its `region` and the columns of `measure_objects`.
    summary_table
        One row per region, with its `n_objects`, `n_sections`, `area` and `n_cells`.
    cell_table
        Each cell's region and object. Where regions overlap, it is the smallest object. The region is missing in a
        section that no region has annotated.
    """

    object_table: pd.DataFrame = table_field("objects")
    summary_table: pd.DataFrame = table_field("summary")
    cell_table: pd.DataFrame = table_field(CELL_TABLE)


@dataclass(frozen=True, kw_only=True)
class Regions(RegionListTask, ObjectTask):
    """Measure the area, cells and composition of each object of the named regions, and give each cell its region."""

    name, title = "regions", "Regions"

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        self.list_regions(dataset)
        if self.label and dataset.get_column(self.label).source_task == self.name:
            raise NichelensError(f"This analysis would replace {self.label!r}, which it reads. Choose another column.")

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*super().get_inputs(dataset), *self.list_regions(dataset)]

    def describe_methods(self, dataset: Dataset) -> str:
        return f"A cell was assigned to a region if its centre lay within an outline. {self.describe_regions(dataset)}"

    def run(self, dataset: Dataset, progress: Progress) -> RegionsOutput:
        regions, labels, planes = self.list_regions(dataset), self.get_labels(dataset), get_region_planes(dataset)
        tables: list[pd.DataFrame] = []
        cell_rows, cell_areas = np.full(dataset.n_cells, -1), np.full(dataset.n_cells, np.inf)
        for region in regions:
            table, object_indices = measure_objects(dataset, region.outlines, labels)
            row_count = sum(len(previous_table) for previous_table in tables)
            areas = np.append(table["area"], np.inf)[object_indices]
            cell_rows = np.where(areas < cell_areas, object_indices + row_count, cell_rows)
            cell_areas = np.minimum(areas, cell_areas)
            tables.append(table)
        names = [region.name for region in regions]
        objects = pd.concat(tables, keys=names, names=["region", None]).reset_index("region").reset_index(drop=True)
        region_codes = pd.Index(names).get_indexer(objects["region"])
        outside_name = f"{OUTSIDE_NAME} all regions" if OUTSIDE_NAME in names else OUTSIDE_NAME
        is_annotated = np.array([any(name in region.outlines for region in regions) for name in planes.names])
        is_known = is_annotated[planes.codes] & (Tissue.from_dataset(dataset).planes.codes >= 0)
        cell_codes = np.where(is_known, np.append(region_codes, len(names))[cell_rows], -1)
        object_names = [f"{name} #{number}" for name, number in zip(objects["region"], objects["object"], strict=True)]
        cell_table = {
            REGION_COLUMN: pd.Categorical.from_codes(cell_codes, [*names, outside_name]),
            OBJECT_COLUMN: pd.Categorical.from_codes(cell_rows, object_names),
        }
        summary = objects.groupby("region").agg(
            n_objects=("object", "size"),
            n_sections=("section", "nunique"),
            area=("area", "sum"),
            n_cells=("n_cells", "sum"),
        )
        return RegionsOutput(
            object_table=objects.iloc[np.lexsort((objects["object"], region_codes))].reset_index(drop=True),
            summary_table=summary.reindex(pd.Index(names, name="region"), fill_value=0).reset_index(),
            cell_table=pd.DataFrame(cell_table),
            notes=list_projection_notes(dataset),
            **get_layout_fields(dataset, self.label),
        )
