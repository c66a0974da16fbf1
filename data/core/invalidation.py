"""Determines which current results a change to a dataset invalidates.

A result records the fingerprints of its inputs. It stays valid while the dataset still has each of those inputs in
the same version.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from nichelens.data.core.columns import Column
from nichelens.data.core.dataset import Catalog, Dataset
from nichelens.data.core.regions import compute_region_fingerprint
from nichelens.data.core.results import Result

InputKind = Literal["values", "genes", "layout", "sections", "column", "retained", "labels", "role", "result"]
# Training is slow, and a model is not wrong after a change of role, new clusters or an edit of labels.
MODEL_INPUT_KINDS = ("values", "layout", "sections", "column", "retained")


class DatasetInput(NamedTuple):
    """A part of a dataset on which results can depend.

    Attributes
    ----------
    kind
        "values" is the raw layer, "layout" the measured layout and "sections" the partition into sections. "column" is
        an imported or joined column, and "labels" is a computed or editable one, or the choice of missing labels.
        "role" is a column that has a role, and "result" a current result. Every result also depends on its own
        "retained" input, which discarding it removes. "genes" is the names of the genes of a layer.
    fingerprint
        How the input appears in `Result.input_keys`.
    version
        A value that changes whenever the dependent results become invalid.
    """

    kind: InputKind
    fingerprint: str
    version: str

    @property
    def token(self) -> str:
        """The form in which a suspended result stores this input."""
        return f"{self.kind}:{self.version}"


# The input of a result that relies on the dataset having no conditions, so that assigning that role invalidates it.
NO_CONDITIONS = DatasetInput("role", "no_conditions", "no_conditions")


def filter_valid_results(before: Dataset, after: Dataset) -> dict[str, str]:
    """Return the current results of `after` (task name -> key) that the change from `before` leaves valid.

    A result is invalid if one of its inputs was removed or replaced, directly or through another result, or if it
    was computed under another cell filter.
    """
    previous_keys = before.manifest.current_results
    after = after.with_manifest(current_results={}).with_results(after.manifest.current_results)
    while True:
        if not after.manifest.current_results:
            return {}
        current_keys, lost_inputs = after.manifest.current_results, _find_lost_inputs(before, after)
        invalid_tasks = {
            task
            for task, key in current_keys.items()
            if previous_keys.get(task) == key
            and (result := after.get_current_result(task))
            and select_tokens(after.library, result, lost_inputs)
        }
        if not invalid_tasks:
            return current_keys
        valid_keys = {task: key for task, key in current_keys.items() if task not in invalid_tasks}
        after = after.with_manifest(current_results=valid_keys)


def select_tokens(library: Catalog, result: Result, inputs: Iterable[DatasetInput]) -> set[str]:
    """Return the tokens of the `inputs` on which `result` depends."""
    is_model = result.provides.is_model
    input_keys = result.input_keys if is_model else _collect_input_keys(library, result)
    return {
        dataset_input.token
        for dataset_input in inputs
        if (
            dataset_input.fingerprint == result.key
            if dataset_input.kind == "retained"
            else dataset_input.fingerprint in input_keys
        )
        and (not is_model or dataset_input.kind in MODEL_INPUT_KINDS)
        and (dataset_input.kind != "genes" or result.provides.follows_gene_names)
    }


def iter_inputs(dataset: Dataset, columns: Iterable[Column]) -> Iterator[DatasetInput]:
    """Yield the inputs of `dataset`. Of the columns without a role, only `columns` are loaded and included."""
    manifest = dataset.manifest
    yield DatasetInput("values", dataset.id, dataset.scale)  # `input_keys` reduces the raw layer to the dataset's id
    layer_fit_keys = (
        key for key in manifest.current_results.values() if dataset.library.get_provides(key).layer_prefix
    )
    yield from (DatasetInput("genes", key, manifest.gene_table or "imported") for key in (dataset.id, *layer_fit_keys))
    fingerprints: list[tuple[InputKind, str]] = [
        ("sections", dataset.sections.fingerprint),
        ("role", dataset.coordinate_systems.fingerprint),
        *(("result", key) for key in manifest.current_results.values()),
        *(("labels", compute_region_fingerprint(name, version)) for name, version in manifest.regions.items()),
    ]
    if dataset.is_spatial:
        fingerprints.append(("layout", dataset.layout("measured").fingerprint))
    if dataset.roles.condition is None:
        fingerprints.append(("role", NO_CONDITIONS.fingerprint))
    result_keys = {*manifest.current_results.values(), *(record.key for record in manifest.suspended_results)}
    fingerprints += [("retained", key) for key in result_keys - set(manifest.discarded_keys)]
    for name in dataset.roles.to_dict().values():
        if name and (column := dataset.columns.get(name)):
            fingerprints += [
                ("role", column_input.fingerprint) for column_input in _iter_column_inputs(dataset, column)
            ]
    yield from (DatasetInput(kind, fingerprint, fingerprint) for kind, fingerprint in fingerprints)
    for column in columns:
        yield from _iter_column_inputs(dataset, column)


def _collect_input_keys(library: Catalog, result: Result) -> set[str]:
    """Return the input keys of `result` and, recursively, of the dataset's analyses that it used, current or not."""
    input_keys = set(result.input_keys)
    for source in filter(None, map(library.get_result, list(input_keys))):
        if not source.provides.is_model and source.metadata.dataset_id == result.metadata.dataset_id:
            input_keys |= _collect_input_keys(library, source)
    return input_keys


def _iter_column_inputs(dataset: Dataset, column: Column) -> Iterator[DatasetInput]:
    """Yield an input for each form in which a task can read a column: its values, its groups and its labels."""
    kind: InputKind = "labels" if column.source_task or dataset.is_editable(column.name) else "column"
    yield DatasetInput(kind, column.fingerprint, column.fingerprint)
    if column.kind == "category":
        yield DatasetInput(kind, column.groups.fingerprint, column.groups.fingerprint)
        yield DatasetInput(kind, column.labels.fingerprint, column.groups.fingerprint)
        yield DatasetInput("labels", column.labels.fingerprint, column.labels.fingerprint)


def _find_lost_inputs(before: Dataset, after: Dataset) -> list[DatasetInput]:
    tokens = {dataset_input.token for dataset_input in iter_inputs(after, _list_changed_columns(after, before))}
    return [
        dataset_input
        for dataset_input in iter_inputs(before, _list_changed_columns(before, after))
        if dataset_input.token not in tokens
    ]


def _list_changed_columns(dataset: Dataset, other_dataset: Dataset) -> list[Column]:
    other_signatures = {(column.fingerprint, column.missing_labels) for column in other_dataset.columns.values()}
    columns = dataset.columns.values()
    return [column for column in columns if (column.fingerprint, column.missing_labels) not in other_signatures]
