"""Dependencies between datasets: the references that a model was trained on or mapped onto."""

from collections.abc import Iterable

from nichelens.data.core.dataset import Dataset
from nichelens.data.runtime.hashing import compute_digest


def find_reference_ids(dataset: Dataset, fit_key: str) -> set[str]:
    """Return the ids of the other datasets whose values a model used, directly or through other models.

    The set is empty if `fit_key` is not the key of a model.
    """
    library, dataset_ids, keys = dataset.library, set(), [fit_key]
    for key in keys:
        if library.get_provides(key).is_model and (result := library.get_result(key)):
            raw_fingerprints = (
                fingerprint for fingerprint in result.metadata.input_fingerprints if fingerprint.startswith("raw-")
            )
            dataset_ids |= {
                result.metadata.dataset_id,
                *(raw_fingerprint.rpartition("-")[2] for raw_fingerprint in raw_fingerprints),
            }
            keys += result.input_keys - set(keys)
    return dataset_ids - {dataset.id}


def compute_reference_signature(dataset: Dataset, *, include_layout: bool) -> str:
    """Return a hash of the editable properties that a model takes from its reference: scale, layout and filter."""
    has_layout = include_layout and dataset.is_spatial
    layout_fingerprint = dataset.layout("measured").fingerprint if has_layout else None
    return compute_digest(dataset.scale, layout_fingerprint, *filter(None, [dataset.filter_fingerprint]))


def find_dependent_fits(reference_id: str, datasets: Iterable[Dataset]) -> list[tuple[Dataset, str]]:
    """Return the dataset and the task name of each current model that has the reference `reference_id`."""
    return [
        (dataset, task)
        for dataset in datasets
        for task, key in dataset.manifest.current_results.items()
        if reference_id in find_reference_ids(dataset, key)
    ]
