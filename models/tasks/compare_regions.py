"""Tasks that compare domains, regions and distances between conditions."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, mask_groups
from nichelens.data.core.outputs import array_field
from nichelens.data.core.regions import Region, get_region_planes, read_region
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, format_number
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.regions.distances import count_nearby_targets, name_bands
from nichelens.models.analysis.regions.tissue import Tissue
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, Task, TaskInput
from nichelens.models.stats.design import Design
from nichelens.models.tasks.common.comparison import DesignTask
from nichelens.models.tasks.common.comparison_outputs import ComparisonOutput
from nichelens.models.tasks.common.label_task import get_value_mask
from nichelens.models.tasks.common.region_helpers import get_region_mask
from nichelens.models.tasks.common.spatial_task import MAX_CELL_TYPES
from nichelens.models.tasks.common.target_task import TargetTask
from nichelens.models.tasks.compare_abundance import CompareComposition
from nichelens.models.tasks.domains import DOMAIN_COLUMN
from nichelens.models.tasks.regions import RegionListTask

DOMAIN_COLUMN_HELP = "The column of domains. Any categorical column can be used."


@dataclass(frozen=True, kw_only=True)
class MaskedComparisonOutput(ComparisonOutput):
    """The output of a comparison that uses only the cells of `cell_mask`: those in an area, or with a distance."""

    cell_mask: np.ndarray = array_field("cell_mask")


def _validate_domain_column(dataset: Dataset, column: str) -> None:
    if column == DOMAIN_COLUMN and column not in dataset.columns:
        raise NichelensError(f"{dataset.name} has no spatial domains yet. Find them first, or choose another column.")
    if (domain_count := len(dataset.get_labels(column))) > MAX_CELL_TYPES:
        raise NichelensError(f"Column {column!r} has {domain_count:,} values, and the limit is {MAX_CELL_TYPES}.")


def _validate_coverage(design: Design, cell_mask: np.ndarray, subject: str, advice: str = "") -> list[str]:
    """Raise NichelensError if a condition has no cell in `cell_mask`. Return a note on the replicates without any."""
    has_cells = mask_groups(design.units, cell_mask).sizes > 0
    for code, name in enumerate(design.condition_names):
        if not has_cells[design.condition_codes == code].any():
            raise NichelensError(f"The condition {name!r} has no {subject}, so it cannot be compared. {advice}".strip())
    missing_names = np.array(design.units.names)[~has_cells].tolist()
    return [f"Left out, with no {subject}: {format_choices(missing_names)}."] if missing_names else []


@dataclass(frozen=True, kw_only=True)
class UntypedComparison(DesignTask):
    """A comparison that needs no cell types."""

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        return []

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        column_names = filter(None, (self.get_condition_column(dataset), self.get_replicate_column(dataset)))
        return [self.get_design(dataset), *map(dataset.get_labels, column_names)]


@dataclass(frozen=True, kw_only=True)
class CompareDomains(UntypedComparison):
    """Test which spatial domains change in their fraction of cells between conditions, across replicates."""

    name, title = "compare-domains", "Domains between conditions"
    tested_features = ("composition", "neighbourhood")

    column: str = option(DOMAIN_COLUMN, help=DOMAIN_COLUMN_HELP, refers_to="column")

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        _validate_domain_column(dataset, self.column)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*super().get_inputs(dataset), dataset.get_labels(self.column)]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return "request"

    def describe_methods(self, dataset: Dataset) -> str:
        return (
            f"Each replicate's cell counts by {self.column} were transformed to centred log2 ratios, and the median "
            f"effect over domains was subtracted (Zhou et al. 2022). {self.describe_test_model(dataset)}"
        )

    def run(self, dataset: Dataset, progress: Progress) -> ComparisonOutput:
        from nichelens.models.analysis.comparison.composition import compare_composition

        comparison = compare_composition(dataset.get_labels(self.column), self.get_design(dataset))
        notes = tuple(note.replace("cell types", "domains") for note in comparison.notes)
        comparison = replace(comparison, table=comparison.table.rename(columns={"label": "domain"}), notes=notes)
        return ComparisonOutput(**self.build_comparison_fields(dataset, comparison))


@dataclass(frozen=True, kw_only=True)
class CompareRegions(RegionListTask, UntypedComparison):
    """Test which named regions change in their fraction of cells between conditions, across replicates."""

    name, title = "compare-regions", "Regions between conditions"
    effect_scale = "log2 odds ratio of lying inside"
    tested_features = ("composition", "neighbourhood")

    assume_absent: bool = option(
        False,
        label="No outline means absent",
        help="Count a section in which a region was not drawn or imported as lacking it. By default it is left out.",
    )

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        self.list_regions(dataset)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        spatial_inputs: list[TaskInput] = [dataset.layout("measured"), get_region_planes(dataset)]
        return [*super().get_inputs(dataset), *spatial_inputs, *self.list_regions(dataset)]

    def describe_methods(self, dataset: Dataset) -> str:
        treatment = "counted as outside" if self.assume_absent else "were left out"
        return (
            f"{self.describe_regions(dataset)} The fraction of each replicate's cells inside a region was transformed "
            f"to log2 odds. Sections that were not annotated {treatment}. {self.describe_test_model(dataset)}"
        )

    def run(self, dataset: Dataset, progress: Progress) -> ComparisonOutput:
        from nichelens.models.analysis.comparison.proximity import compare_region_fractions

        design, tissue, regions = self.get_design(dataset), Tissue.from_dataset(dataset), self.list_regions(dataset)
        inside_counts = [mask_groups(design.units, get_region_mask(dataset, name)).sizes for name in self.region]
        masks = [self._get_annotated_mask(tissue.planes, region) for region in regions]
        advice = "Outline it there too, or declare that no outline means absent (the option 'assume_absent')."
        _validate_coverage(
            design, np.any(masks, axis=0), f"section with an outline of {format_choices(self.region)}", advice
        )
        total_counts = [mask_groups(design.units, mask).sizes for mask in masks]
        notes = [
            f"Left out for {region.name!r}, as not annotated: {format_count(count, 'section')}."
            for region in regions
            if not self.assume_absent and (count := np.count_nonzero(tissue.planes.sizes) - len(region.outlines)) > 0
        ]
        comparison = compare_region_fractions(self.region, np.array(inside_counts), np.array(total_counts), design)
        return ComparisonOutput(**self.build_comparison_fields(dataset, comparison, notes))

    def _get_annotated_mask(self, planes: Groups, region: Region) -> np.ndarray:
        is_annotated = [self.assume_absent or name in region.outlines for name in planes.names]
        return np.array([*is_annotated, False])[planes.codes]


@dataclass(frozen=True, kw_only=True)
class CompareWithin(TargetTask, CompareComposition):
    """Test which cell types change in abundance within a region, a band or a domain, across replicates."""

    name, title = "compare-within", "Composition within a region"
    version = 1

    band: str | None = option(
        None, help="A band of the region or the target, such as 'Outer margin'. By default the region's inside."
    )
    domain: str | None = option(None, help="Instead of a region or a target, this domain.")
    column: str = option(DOMAIN_COLUMN, help=DOMAIN_COLUMN_HELP, refers_to="column")

    @property
    def area_description(self) -> str:
        if self.domain is not None:
            return f"{self.column} {self.domain}"
        return f"{self.target_name} ({self.band})" if self.band else self.target_name

    def validate_target(self, dataset: Dataset) -> None:
        if self.domain is not None:
            if self.region or self.target or self.band:
                raise NichelensError("The option 'domain' cannot be combined with 'region', 'target' or 'band'.")
            _validate_domain_column(dataset, self.column)
            get_value_mask(dataset, self.column, (self.domain,))
            return
        super().validate_target(dataset)
        band_names = name_bands(self.get_edges(dataset), dataset.manifest.unit)
        if (self.band or self.target) and self.band not in band_names:
            raise NichelensError(f"The option 'band' must be one of {format_choices(band_names)}, not {self.band!r}.")

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        area_inputs = self.get_target_inputs(dataset) if self.domain is None else [dataset.get_labels(self.column)]
        return [*super().get_inputs(dataset), *area_inputs]

    def get_area_mask(self, dataset: Dataset) -> np.ndarray:
        """Return the mask of the cells in the region, the band or the domain."""
        if self.domain is not None:
            return get_value_mask(dataset, self.column, (self.domain,))
        if self.region and not self.band:
            return get_region_mask(dataset, self.region)
        bands = self.get_bands(dataset)
        return bands.codes == bands.names.index(self.band)

    def describe_methods(self, dataset: Dataset) -> str:
        definition = read_region(dataset, self.region).source if self.region else ""
        if self.band:
            edges = ", ".join(map(format_number, self.get_edges(dataset)))
            definition = (
                f"{self.describe_distances(dataset)} Bands had edges at {edges} {dataset.manifest.unit or 'units'}."
            )
        methods = (
            f"{definition} Only cells in {self.area_description} were counted. {super().describe_methods(dataset)}"
        )
        return methods.strip()

    def run(self, dataset: Dataset, progress: Progress) -> ComparisonOutput:
        from nichelens.models.analysis.comparison.composition import compare_composition

        design, mask = self.get_design(dataset), self.get_area_mask(dataset)
        notes = _validate_coverage(design, mask, f"cell in {self.area_description}")
        comparison = compare_composition(mask_groups(dataset.get_labels(self.label), mask), design, self.relative_to)
        return MaskedComparisonOutput(**self.build_comparison_fields(dataset, comparison, notes), cell_mask=mask)


@dataclass(frozen=True, kw_only=True)
class CompareDistances(TargetTask, DesignTask):
    """Test which cell types lie nearer to or farther from a region or a cell type, across replicates."""

    name, title = "compare-distances", "Distances between conditions"
    effect_scale = "change in proximity percentile"
    tested_features = ("neighbourhood",)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*super().get_inputs(dataset), *self.get_target_inputs(dataset)]

    def describe_methods(self, dataset: Dataset) -> str:
        return (
            f"{self.describe_distances(dataset)} A cell's proximity was the percentage of the cells of its section "
            "that were farther away, with cell types weighted equally in all replicates, and without the types whose "
            f"proximity changed. It was averaged by type and replicate. {self.describe_test_model(dataset)} If the "
            "target's abundance differed between conditions, each p-value was raised to those of the type's "
            "enrichment near the target and of its depletion far from it."
        )

    def run(self, dataset: Dataset, progress: Progress) -> ComparisonOutput:
        from nichelens.models.analysis.comparison.proximity import compare_proximity

        design, distances = self.get_design(dataset), self.get_distances(dataset)
        notes = _validate_coverage(design, np.isfinite(distances), f"distance to {self.target_name}")
        is_target = distances <= 0 if self.region else self.get_target_mask(dataset)
        positive_edges = [edge for edge in self.get_edges(dataset) if edge > 0] or [np.inf]
        comparison = compare_proximity(
            distances,
            dataset.get_labels(self.label),
            get_region_planes(dataset),
            design,
            is_target=is_target,
            max_radius=float(np.median(positive_edges)),
            count_targets=None if self.region else partial(count_nearby_targets, dataset.layout("measured"), is_target),
        )
        notes += self.list_distance_notes(dataset)
        fields = self.build_comparison_fields(dataset, comparison, notes)
        return MaskedComparisonOutput(**fields, cell_mask=np.isfinite(distances))
