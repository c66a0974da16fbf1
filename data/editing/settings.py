"""Edits of a dataset's name, description, value scale, missing labels and fits.

Each function returns an unsaved snapshot, which `commit_edit` stores.
"""

from collections.abc import Sequence

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.missing_labels import merge_overrides, validate_label_values
from nichelens.data.core.scales import ValueScale, validate_scale
from nichelens.data.editing.columns import list_categorical_columns
from nichelens.data.runtime.errors import NichelensError, format_choices

MAX_DESCRIPTION_LENGTH = 2000  # characters


def change_description(dataset: Dataset, *, name: str | None = None, description: str | None = None) -> Dataset:
    """Set the name and the description. None leaves a value unchanged, and `commit_edit` validates the name."""
    if len(description or "") > MAX_DESCRIPTION_LENGTH:
        raise NichelensError(f"The description is too long. It can have at most {MAX_DESCRIPTION_LENGTH:,} characters.")
    return dataset.with_manifest(
        name=dataset.name if name is None else name.strip(),
        description=dataset.manifest.description if description is None else description.strip(),
    )


def change_scale(dataset: Dataset, scale: ValueScale) -> Dataset:
    """Declare the scale of the raw values. The values themselves stay as they were imported."""
    if scale == dataset.scale:
        return dataset
    validate_scale(dataset.unfiltered.sparse_layer().by_cell, scale, dataset.name)
    return dataset.with_manifest(scale=scale, is_counts=scale == "counts")


def change_missing_labels(dataset: Dataset, missing: Sequence[str], real: Sequence[str]) -> Dataset:
    """Declare that the values `missing` mean "no label", and that the values `real` are labels."""
    if not missing and not real:
        return dataset
    columns = (dataset.get_column(name).series for name in list_categorical_columns(dataset))
    validate_label_values(columns, (*missing, *real))
    return dataset.with_manifest(missing_labels=merge_overrides(dataset.manifest.missing_labels, missing, real))


def discard_current_fit(dataset: Dataset, task: str) -> Dataset:
    """Mark the current fit of `task` as discarded."""
    key = dataset.manifest.current_results.get(task)
    # A corrupt result may no longer say that it is a model, and must still be discardable.
    if key is None or ((result := dataset.library.get_result(key)) and not result.provides.is_model):
        tasks = format_choices(fit.task for fit in dataset.list_current_results(lambda provides: provides.is_model))
        raise NichelensError(f"{dataset.name} has no current fit of {task!r} to discard. Its fits are: {tasks}.")
    return dataset.with_manifest(discarded_keys=(*dataset.manifest.discarded_keys, key))
