"""Make the labels of a dataset's label transfer its cell types."""

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import find_result_column, get_chosen_colours
from nichelens.data.core.results import Result
from nichelens.data.editing.labelling import adopt_labels
from nichelens.data.editing.relabelling import get_provenance
from nichelens.data.editing.transactions import ReviewCallback
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.annotation.output import ADOPTED_COLUMN, ANNOTATE_TASK_NAME, LABEL_COLUMN, AnnotateOutput


def require_annotation(dataset: Dataset) -> Result:
    """Return the dataset's current result of label transfer, or raise NichelensError."""
    dataset.require_expression()
    if (result := dataset.get_current_result(ANNOTATE_TASK_NAME)) is None:
        raise NichelensError(f"{dataset.name} has no transferred labels. Run annotate with a labelled reference first.")
    return result


def adopt_predicted_labels(dataset: Dataset, *, review: ReviewCallback | None = None) -> Dataset:
    """Store a copy of the predicted labels as the cell types, and return the stored snapshot. See `adopt_labels`."""
    result = require_annotation(dataset)
    output, labels = AnnotateOutput.from_result(result), result.get_column(LABEL_COLUMN).groups
    if not len(labels):
        raise NichelensError(f"Every cell of {dataset.name} is unassigned, so there are no labels to adopt.")
    provenance = f"transferred from the column {output.reference_column!r} of {output.reference_name}"
    colours = get_chosen_colours(dataset, find_result_column(dataset, result.get_column(LABEL_COLUMN)))
    return adopt_labels(dataset, labels, ADOPTED_COLUMN, provenance, colours=colours, review=review)


def is_adopted(dataset: Dataset, result: Result) -> bool:
    """Return whether the cell types of `dataset` are an unedited copy of the labels of `result`."""
    if not (name := dataset.roles.label) or not get_provenance(dataset, name):
        return False
    return dataset.get_column(name).groups.fingerprint == result.get_column(LABEL_COLUMN).groups.fingerprint
