"""The `locate-report` task: the held-out validation of a dataset's current REMAP result, and its verdict by type.

A pairing is a group of query cells and the reference cells that they are mapped to. REMAP trains one model per pairing,
and excludes some reference cells from training: the held-out cells, which form the pairing's validation set. This task
scores their predicted positions and stores one `PairingAssessment` per pairing.
"""

from dataclasses import dataclass

import msgspec
import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import MISSING_GROUP_NAME, Groups, build_groups_from_codes
from nichelens.data.core.layout_verdicts import find_median_level
from nichelens.data.core.outputs import Output, info_field, table_field
from nichelens.data.core.results import Result
from nichelens.data.core.standard_outputs import VERDICT_LEVELS
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.framework.options import seed_option
from nichelens.models.framework.task import QueueName, Task, TaskInput
from nichelens.models.metrics.spatial_mapping import SupportLevel, score_mapping
from nichelens.models.remap.model.validation import StoredValidationSet
from nichelens.models.remap.output import (
    AGREEMENT_COLUMN,
    NOVELTY_COLUMN,
    PRECISION_COLUMN,
    VERDICT_COLUMN,
    LocateOutput,
    PairingSummary,
)
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.locate import Locate

SUPPORT_MESSAGES: dict[SupportLevel, str] = {
    "good": "The reference supports spatial mapping: held-out cells are mapped close to their true positions.",
    "rough": "The reference supports only rough spatial mapping. Rely on aggregate results, such as neighbourhoods, "
    "and on a single cell's position only if it has a low uncertainty.",
    "none": "The reference does not support spatial mapping: held-out cells are mapped little better than at random. "
    "Do not draw conclusions from these positions.",
    "unknown": "The reference has too few cells for held-out validation. Treat these positions as unvalidated.",
}
UPPER_BOUND_NOTE = (
    "These metrics are computed on held-out cells of the reference itself. They are an upper bound for a query from "
    "another platform or specimen."
)
# A pairing gets a warning if at least this fraction of its query cells is novel, that is, unlike any reference cell.
NOVEL_WARNING_FRACTION = 0.1
SCIKIT_LEARN_BYTES = 70_000_000  # the import for the neighbourhood metrics, whose validation sets are small
PAIRING_NAME_COLUMN = "panel"  # stored results use this column name for a pairing; it is unrelated to gene panels


class PairingAssessment(msgspec.Struct, frozen=True, kw_only=True):
    """The assessment of one pairing's model. The stored keys (`name=`) differ from the attribute names.

    Attributes
    ----------
    support_level
        How well the reference supports spatial mapping, as a key of `SUPPORT_MESSAGES`.
    n_held_out_cells
        The number of reference cells in the validation set.
    warnings
        Messages about the query cells, such as a species mismatch with the reference.
    """

    support_level: SupportLevel = msgspec.field(name="support")
    n_held_out_cells: int = msgspec.field(name="held_out")
    warnings: list[str] = msgspec.field(name="cautions")


@dataclass(frozen=True, kw_only=True)
class LocateReportOutput(Output):
    """The output of `LocateReport`. The stored keys, such as "verdicts", differ from the attribute names.

    Each table has the rows of all pairings, and the column `PAIRING_NAME_COLUMN` names the pairing of each row.

    Attributes
    ----------
    metric_table
        The rows of `MappingScores.metric_table`. A pairing whose model predicts 90% credible regions has one more row:
        the fraction of held-out cells that lie inside their region.
    type_table
        The rows of `MappingScores.type_table`.
    held_out_table
        The cell type (`label`) of each held-out cell, in the order of the validation sets.
    query_type_table
        For each cell type of the query (`label`, `n_cells`): its median `verdict`, mean `agreement`, geometric mean
        `precision` and `novel_fraction`. None if the REMAP result has no verdict.
    assessments
        One assessment per pairing, in the order of `LocateOutput.pairings`.
    """

    metric_table: pd.DataFrame = table_field("measures", is_main=True)
    type_table: pd.DataFrame = table_field("types")
    held_out_table: pd.DataFrame = table_field("held_out")
    query_type_table: pd.DataFrame | None = table_field("query_types", default=None)
    assessments: list[PairingAssessment] = info_field("verdicts")


@dataclass(frozen=True, kw_only=True)
class LocateReport(Task):
    """Validate the current REMAP result on held-out reference cells, and judge each cell type of the query."""

    name, title = "locate-report", "REMAP held-out validation"
    version = 2

    seed: int = seed_option()

    def get_locate_result(self, dataset: Dataset) -> Result:
        dataset.require_expression()
        if (result := dataset.get_current_result(Locate.name)) is None:
            raise NichelensError(f"{dataset.name} has not been mapped. Map it to a spatial reference with REMAP first.")
        return result

    def get_references(self, dataset: Dataset) -> dict[str, Dataset]:
        """Return the reference datasets by id, with the cells that the fit used. A deleted reference is omitted."""
        fit = self.get_locate_result(dataset)
        reference_ids = LocateOutput.from_result(fit).reference_ids
        references = (other for other in dataset.library.list_datasets() if other.id in reference_ids)
        return {reference.id: reference.with_filter_of(fit) for reference in references}

    def validate_dataset(self, dataset: Dataset) -> None:
        self.get_locate_result(dataset)

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        return super().estimate_memory_bytes(dataset) + SCIKIT_LEARN_BYTES

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        n_pairings = len(LocateOutput.from_result(self.get_locate_result(dataset)).pairings)
        return "request" if n_pairings == 1 else "analysis"

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        return [(Clusters(), source) for source in self._list_label_sources(dataset) if not source.label_column]

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [self.get_locate_result(dataset), *(source.get_labels() for source in self._list_label_sources(dataset))]

    def _list_label_sources(self, dataset: Dataset) -> list[Dataset]:
        references = [reference for _, reference in sorted(self.get_references(dataset).items())]
        has_verdict = LocateOutput.from_result(self.get_locate_result(dataset)).verdict is not None
        return [*references, dataset] if has_verdict else references

    def describe_methods(self, dataset: Dataset) -> str:
        return (
            "The spatial mapping was validated on reference cells held out from training, by the correlation of true "
            "and predicted pair distances, the normalised mutual information of cellular-neighbourhood clusters, the "
            "error of distances between their centroids and the agreement of colocalization, each compared with "
            "shuffled positions."
        )

    def run(self, dataset: Dataset, progress: Progress) -> LocateReportOutput:
        locate_result, references = self.get_locate_result(dataset), self.get_references(dataset)
        output = LocateOutput.from_result(locate_result)
        pairings = output.pairings
        metric_tables, type_tables, held_out_tables, assessments = [], [], [], []
        for pairing_index, pairing in enumerate(pairings):
            stored_set = StoredValidationSet.load(locate_result.directory, pairing_index)
            validation_set, name_column = stored_set.validation, {PAIRING_NAME_COLUMN: pairing.name}
            cell_types = _get_cell_types(
                stored_set, [references.get(dataset_id) for dataset_id in pairing.reference_ids]
            )
            scores = score_mapping(
                validation_set.true_positions,
                validation_set.predicted_positions,
                validation_set.position_samples,
                build_groups_from_codes(validation_set.coordinate_system_indices),
                cell_types,
                self.seed,
            )
            metric_tables.append(pd.DataFrame({**name_column, **scores.metric_table}))
            if validation_set.in_credible_region is not None:
                coverage_row = {
                    "measure": "coverage_of_90_percent_regions",
                    "value": validation_set.in_credible_region.mean(),
                }
                metric_tables.append(pd.DataFrame([name_column | coverage_row]))
            type_tables.append(pd.DataFrame({**name_column, **scores.type_table}))
            labels = np.array([*cell_types.names, MISSING_GROUP_NAME])[cell_types.codes]
            held_out_tables.append(pd.DataFrame({**name_column, "label": labels}))
            assessments.append(
                PairingAssessment(
                    support_level=scores.support_level,
                    n_held_out_cells=len(validation_set.rows),
                    warnings=_list_warnings(pairing),
                )
            )
            progress.report_fraction((pairing_index + 1) / len(pairings))
        return LocateReportOutput(
            metric_table=pd.concat(metric_tables, ignore_index=True),
            type_table=pd.concat(type_tables, ignore_index=True),
            held_out_table=pd.concat(held_out_tables, ignore_index=True),
            query_type_table=_summarize_query_types(output, dataset.get_labels()) if output.verdict else None,
            assessments=assessments,
            notes=[*_summarize_assessments(pairings, assessments), UPPER_BOUND_NOTE],
        )


def _summarize_query_types(output: LocateOutput, labels: Groups) -> pd.DataFrame:
    """Return one row for each pairing and cell type that has mapped cells."""
    cells = output.cell_table.assign(
        pairing=pd.Categorical.from_codes(output.facet_codes, pd.Index(output.facet_names)),
        label=pd.Categorical.from_codes(labels.codes, pd.Index(labels.names)),
    )
    cells["log_precision"], cells["level"] = np.log(cells[PRECISION_COLUMN]), cells[VERDICT_COLUMN].cat.codes
    table = cells.groupby(["pairing", "label"], observed=True).agg(
        n_cells=("level", "size"),
        verdict=("level", lambda codes: find_median_level(np.bincount(codes, minlength=len(VERDICT_LEVELS)))),
        agreement=(AGREEMENT_COLUMN, "mean"),
        precision=("log_precision", "mean"),
        novel_fraction=(NOVELTY_COLUMN, "mean"),
    )
    table["precision"] = np.exp(table["precision"])
    return table.rename_axis([PAIRING_NAME_COLUMN, "label"]).reset_index()


def _get_cell_types(stored_set: StoredValidationSet, references: list[Dataset | None]) -> Groups:
    """Return the cell type of each held-out cell.

    An entry of `references` is None if that dataset was deleted. Its cells get the code -1.
    """
    labels = np.full(len(stored_set.cell_indices), None, object)
    for reference_index, reference in enumerate(references):
        if reference is not None:
            cell_types, mask = reference.get_labels(), stored_set.reference_indices == reference_index
            labels[mask] = np.array([*cell_types.names, None], object)[cell_types.codes[stored_set.cell_indices[mask]]]
    codes, unique_names = pd.factorize(labels, sort=True)
    return Groups(codes, tuple(unique_names))


def _list_warnings(pairing: PairingSummary) -> list[str]:
    """Return the warnings about a species mismatch and about novel query cells, where they apply."""
    warnings = [pairing.species_warning] if pairing.species_warning else []
    if pairing.novel_fraction >= NOVEL_WARNING_FRACTION:
        warnings.append(
            f"{pairing.novel_fraction:.0%} of the cells are unlike the reference, and their positions are unreliable."
        )
    return warnings


def _summarize_assessments(pairings: list[PairingSummary], assessments: list[PairingAssessment]) -> list[str]:
    """Return the message of each support level that occurs, followed by the distinct warnings."""
    notes = []
    for support_level, message in SUPPORT_MESSAGES.items():
        pairing_names = [
            pairing.name
            for pairing, assessment in zip(pairings, assessments, strict=True)
            if assessment.support_level == support_level
        ]
        if pairing_names:
            notes.append(message if len(pairing_names) == len(pairings) else f"{', '.join(pairing_names)}: {message}")
    return [*notes, *dict.fromkeys(warning for assessment in assessments for warning in assessment.warnings)]
