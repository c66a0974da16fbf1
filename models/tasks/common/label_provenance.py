"""Determine whether a column of labels is independent of the embeddings that it would be used to evaluate.

The returned descriptions are part of the cache key of the denoising report, so rewording them invalidates reports.
"""

from functools import lru_cache

import numpy as np

from nichelens.data.core.columns import Column
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.models.annotation.output import ADOPTED_COLUMN, ANNOTATE_TASK_NAME, LABEL_COLUMN, PROBABILITY_COLUMN
from nichelens.models.resolvi.output import DENOISE_TASK_NAME, PREDICTED_LABEL_COLUMN
from nichelens.models.tasks.clusters import Clusters, Subclusters

CLUSTER_TASK_NAMES = (Clusters.name, Subclusters.name)
# After an export and a new import these are ordinary columns, possibly with a suffix.
DERIVED_COLUMN_PREFIXES = (PREDICTED_LABEL_COLUMN, Clusters.column, Subclusters.column)
CLUSTER_SOURCE_DESCRIPTIONS = {
    "expression": "the principal components",
    "corrected": "resolVI's own corrected counts",
    "resolvi": "resolVI's latent space",
}


def describe_derivation(dataset: Dataset, column_name: str) -> str | None:
    """Describe how Nichelens derived a column from the data, as the predicate of a sentence about "the labels".

    Return None for imported labels and for renamed or merged copies of them. Only these are independent of resolVI's
    latent space and of the principal components, because an embedding always agrees with its own clusters.
    """
    column = dataset.get_column(column_name)
    if is_transferred(dataset, column_name):
        return "were transferred from a reference by a model of these counts"
    if column.source_task:
        return f"are {_describe_source(dataset, column)}"
    candidates = [candidate for candidate in dataset.columns.values() if candidate.kind == "category"]
    for candidate in candidates:
        if _is_from_resolvi(dataset, candidate) and _is_coarsening(column.labels, candidate.groups):
            return f"are a copy of {_describe_source(dataset, candidate)}"
    if _is_imported(dataset, column) or any(
        _is_imported(dataset, candidate) and _is_coarsening(column.labels, candidate.groups) for candidate in candidates
    ):
        return None
    return "were made in Nichelens from these data"


def is_transferred(dataset: Dataset, column_name: str) -> bool:
    """Return whether a column holds the predictions of label transfer, or a copy of them that may have been edited."""
    column = dataset.get_column(column_name)
    if column.source_task:
        return column.source_task == ANNOTATE_TASK_NAME
    if entry := dataset.column_entries.get(column_name):
        result = dataset.get_current_result(ANNOTATE_TASK_NAME)
        if entry.provenance or (
            result and entry.source_fingerprint == result.get_column(LABEL_COLUMN).groups.fingerprint
        ):
            return True
    # After an export and a new import, only the names remain. Other tools write `LABEL_COLUMN` too.
    is_exported_prediction = column_name.startswith(LABEL_COLUMN) and PROBABILITY_COLUMN in dataset.columns
    return is_exported_prediction or column_name.startswith(ADOPTED_COLUMN)


def _is_imported(dataset: Dataset, column: Column) -> bool:
    is_derived = column.source_task or dataset.is_editable(column.name) or is_transferred(dataset, column.name)
    return not (is_derived or column.name.startswith(DERIVED_COLUMN_PREFIXES))


def _is_from_resolvi(dataset: Dataset, column: Column) -> bool:
    return column.source_task == DENOISE_TASK_NAME or _get_cluster_source(dataset, column) == "resolvi"


def _get_cluster_source(dataset: Dataset, column: Column) -> str | None:
    """Return the option `source` of the clustering that computed `column`, or None if it holds no clusters."""
    if column.source_task in CLUSTER_TASK_NAMES and (result := dataset.get_current_result(column.source_task)):
        return result.parameters["source"]
    return None


def _describe_source(dataset: Dataset, column: Column) -> str:
    if source := _get_cluster_source(dataset, column):
        return f"clusters of {CLUSTER_SOURCE_DESCRIPTIONS[source]}"
    return "resolVI's own predictions" if column.source_task == DENOISE_TASK_NAME else "computed from these data"


@lru_cache(maxsize=32)  # a page calls this on every render
def _is_coarsening(labels: Groups, partition: Groups) -> bool:
    """Return whether the group in `partition` determines the label of every labelled cell."""
    is_labelled = labels.codes >= 0
    label_codes, group_codes = labels.codes[is_labelled], partition.codes[is_labelled]
    if not len(label_codes) or group_codes.min() < 0:
        return False
    label_by_group = np.zeros(len(partition), label_codes.dtype)
    label_by_group[group_codes] = label_codes
    return bool((label_by_group[group_codes] == label_codes).all())
