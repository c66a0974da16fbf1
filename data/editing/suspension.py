"""Suspends the results that an edit invalidates, and resumes them when their inputs are restored.

The manifest lists each suspended result with the input tokens and reference signatures that it requires. A result
stays suspended for as long as the edit that invalidated it is in a history.
"""

from collections.abc import Container, Mapping

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.invalidation import filter_valid_results, iter_inputs, select_tokens
from nichelens.data.core.manifest import SuspendedResult
from nichelens.data.editing.references import compute_reference_signature, find_reference_ids

type DatasetsById = Mapping[str, Dataset]


def suspend_results(dataset_id: str, before: DatasetsById, after: DatasetsById, edit_id: str | None) -> Dataset:
    """Suspend the results of one dataset that an edit invalidates.

    Parameters
    ----------
    dataset_id
        The edited dataset, or one that uses it as a reference.
    before, after
        All datasets of the library, before and after the edit.
    edit_id
        The id of the edit's history record.

    Returns
    -------
    An unsaved snapshot of the dataset as it is in `after`, with the invalid results suspended.
    """
    old_dataset, new_dataset = before[dataset_id], after[dataset_id]
    current_keys = old_dataset.manifest.current_results
    signatures = {task: _compute_signatures(old_dataset, key, before) for task, key in current_keys.items()}
    candidate_keys = {task: key for task, key in current_keys.items() if _match_signatures(signatures[task], after)}
    valid_keys = filter_valid_results(old_dataset, new_dataset.with_manifest(current_results=candidate_keys))
    invalid_results = [result for result in old_dataset.list_current_results() if result.task not in valid_keys]
    inputs = list(iter_inputs(old_dataset, old_dataset.columns.values())) if invalid_results else []
    new_records = [
        SuspendedResult(
            task=result.task,
            key=result.key,
            input_tokens=tuple(sorted(select_tokens(old_dataset.library, result, inputs))),
            reference_signatures=signatures[result.task],
            edit_id=edit_id,
        )
        for result in invalid_results
    ]
    invalid_keys = {result.key for result in invalid_results}
    old_records = [record for record in old_dataset.manifest.suspended_results if record.key not in invalid_keys]
    return new_dataset.with_manifest(current_results=valid_keys, suspended_results=(*old_records, *new_records))


def resume_results(dataset: Dataset, datasets: DatasetsById) -> Dataset:
    """Make each suspended result current if all its inputs are restored and its task has no other current result."""
    # A resumed result can be the missing input of another one, hence the loop.
    while records := dataset.manifest.suspended_results:
        tokens = {dataset_input.token for dataset_input in iter_inputs(dataset, dataset.columns.values())}
        valid_records = [
            record
            for record in records
            if tokens.issuperset(record.input_tokens)
            and _match_signatures(record.reference_signatures, datasets)
            and ((result := dataset.library.get_result(record.key)) is None or dataset.matches_filter(result))
        ]
        if not valid_records:
            break
        resumed_keys = {record.task: record.key for record in valid_records if dataset.library.get_result(record.key)}
        current_keys = dataset.manifest.current_results
        dataset = dataset.with_manifest(
            current_results=current_keys
            | {task: key for task, key in resumed_keys.items() if task not in current_keys},
            suspended_results=tuple(record for record in records if record not in valid_records),
        )
    return dataset


def expire_results(dataset: Dataset, edit_ids: Container[str]) -> Dataset:
    """Remove the records of the suspended results whose edit is not in `edit_ids`."""
    records = dataset.manifest.suspended_results
    return dataset.with_manifest(suspended_results=tuple(record for record in records if record.edit_id in edit_ids))


def _compute_signatures(dataset: Dataset, fit_key: str, datasets: DatasetsById) -> dict[str, str]:
    reference_ids = find_reference_ids(dataset, fit_key) & datasets.keys()
    provides = dataset.library.get_provides(fit_key)
    uses_positions = provides.has_layout or provides.layer_prefix is not None  # other models read only expression
    return {
        reference_id: compute_reference_signature(datasets[reference_id], include_layout=uses_positions)
        for reference_id in reference_ids
    }


def _match_signatures(signatures: Mapping[str, str], datasets: DatasetsById) -> bool:
    return all(
        reference_id in datasets
        and any(
            compute_reference_signature(datasets[reference_id], include_layout=include_layout) == signature
            for include_layout in (True, False)
        )
        for reference_id, signature in signatures.items()
    )
