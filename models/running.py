"""Run a task in the current process, through the library's result cache."""

import time
from dataclasses import replace
from importlib.metadata import version
from typing import Any, Literal

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.invalidation import filter_valid_results
from nichelens.data.core.layout_verdicts import list_overall_notes
from nichelens.data.core.results import Provenance, Result
from nichelens.data.library import Library
from nichelens.data.maintenance.housekeeping import link_checkpoints_to_dataset
from nichelens.data.runtime.acting_user import ACTING_USER
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.memory import check_memory
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.atomic_io import remove_directory
from nichelens.models.framework.registry import get_task_class, get_task_classes
from nichelens.models.framework.task import Task
from nichelens.models.framework.validation import validate_output
from nichelens.models.maintenance.dataset_usage import lock_datasets

RECORDED_PACKAGES = ("nichelens", "numpy", "scipy", "scikit-learn", "torch")
DEPENDENCY_PROGRESS_FRACTION = 0.4  # the part of the progress bar that a task's dependencies take together

# When a result becomes the dataset's current one. "replace": always. "fill": if its task has no current result.
# "baseline": if its task has none, and it is a model or a baseline with default options.
CurrentPolicy = Literal["replace", "fill", "baseline"]


def run(task: Task, dataset: Dataset, progress: Progress | None = None, *, replace_current: bool = True) -> Result:
    """Return the result of `task` from the cache, or compute and store it after its missing dependencies.

    Parameters
    ----------
    task
        The analysis or fit, with its parameters.
    dataset
        The dataset to run it on.
    progress
        The receiver of progress updates. By default nothing is reported.
    replace_current
        Whether the result becomes the dataset's current one. If false, as when a page is rendered, the dataset only
        gains a model or a baseline result that it lacks, and a stored result of a valid earlier version suffices.

    Returns
    -------
    The stored result.
    """
    policy: CurrentPolicy = "replace" if replace_current else "baseline"
    progress = progress or Progress()
    result = _run_with_policy(task.resolve_datasets(dataset.library), dataset, progress, policy)
    follow_up_tasks = task.get_follow_up_tasks(dataset) if replace_current else []
    notes: dict[str, None] = {}
    for index, follow_up in enumerate(follow_up_tasks):
        stage = progress.start_stage(follow_up.title, index / len(follow_up_tasks), (index + 1) / len(follow_up_tasks))
        notes |= dict.fromkeys(run(follow_up, dataset.library.dataset(dataset.id), stage).notes)
    for note in notes:
        progress.log_message(note)
    return result


def get_cached_result(task: Task, dataset: Dataset) -> Result | None:
    """Return the stored result of `task` on `dataset`, which may be of a valid earlier version, or None."""
    task = task.resolve_defaults(dataset)
    task.validate_dataset(dataset)
    return None if task.get_dependencies(dataset) else _find_valid_result(task, dataset)


def is_up_to_date(result: Result, dataset: Dataset) -> bool:
    """Return whether `result` is of a valid version of its task, and was computed from what `dataset` has now."""
    try:
        task_class = get_task_class(result.task)
        if result.metadata.task_version not in (task_class.version, *task_class.valid_earlier_versions):
            return False  # its options may have changed too
        task = task_class.from_stored_parameters(result.parameters).resolve_defaults(dataset)
        task.validate_dataset(dataset)
        return not task.get_dependencies(dataset) and result.key in task.list_valid_keys(dataset)
    except NichelensError:
        return False


def with_checkpoints(progress: Progress, task: Task, library: Library, key: str) -> Progress:
    """Return `progress` with a checkpoint path that depends on `key` only, so that any later attempt resumes."""
    return replace(progress, checkpoint=library.paths.checkpoints / key / "task").start_stage(task.title, 0, 1)


def _find_valid_result(task: Task, dataset: Dataset) -> Result | None:
    """Return the stored result that is current in `dataset`, else that of the newest valid version."""
    current_key = dataset.manifest.current_results.get(task.name)
    keys = sorted(task.list_valid_keys(dataset), key=lambda key: key != current_key)
    return next(filter(None, map(dataset.library.get_result, keys)), None)


def _run_with_policy(task: Task, dataset: Dataset, progress: Progress, policy: CurrentPolicy) -> Result:
    library, task = Library.from_dataset(dataset), task.resolve_defaults(dataset)
    task.validate_dataset(dataset)
    if dependencies := task.get_dependencies(dataset):
        dataset = _run_dependencies(dependencies, dataset, progress, "baseline" if policy == "baseline" else "fill")
        if (
            policy != "baseline"
            and (latest := library.dataset(dataset.id)).filter_fingerprint != dataset.filter_fingerprint
        ):
            return _run_with_policy(task, latest, progress, policy)
        progress = progress.start_stage(task.title, DEPENDENCY_PROGRESS_FRACTION, 1)
        task.validate_dataset(dataset)
    valid_result = _find_valid_result(task, dataset) if policy == "baseline" else None
    key = valid_result.key if valid_result else task.compute_key(dataset)
    result = cached_result = library.get_result(key)
    if result is None:
        with library.get_lock(key):  # a concurrent request for the same key waits here and then reads the result
            result = library.get_result(key) or _compute_result(task, dataset, key, progress)
    latest = library.dataset(dataset.id)
    if policy == "baseline" and not latest.matches_filter(result):
        return result  # a link shows the cells of an earlier filter
    if _should_become_current(task, key, latest, policy):
        if _is_valid_for_latest(task, key, dataset, latest):
            library.make_current(dataset, result)
            if task.provides.layer_prefix:
                _restore_training_labels(latest, result)
                # The web process can make a cached fit current, and must not do slow work for it.
                if cached_result is None:
                    _update_baselines(latest, progress)
        elif task.provides.is_model:  # a fit that is reported as finished must exist
            progress.log_message(f"The input of {task.title} was edited during the fit, so it is fitted again.")
            return _run_with_policy(task, latest, progress, policy)
    return result


def _run_dependencies(
    dependencies: list[tuple[Task, Dataset]], dataset: Dataset, progress: Progress, policy: CurrentPolicy
) -> Dataset:
    """Run each dependency, and return `dataset` with the results of those that belong to it."""
    fraction = DEPENDENCY_PROGRESS_FRACTION / len(dependencies)
    for index, (dependency, target) in enumerate(dependencies):
        is_same_dataset = target.id == dataset.id
        stage = progress.start_stage(dependency.title, index * fraction, (index + 1) * fraction)
        result = _run_with_policy(dependency, dataset if is_same_dataset else target, stage, policy)
        if is_same_dataset:
            # Add what the dependency's own dependencies stored, and keep the results that the request began with.
            stored_keys = dataset.library.dataset(dataset.id).manifest.current_results
            dataset = dataset.with_results(stored_keys | dataset.manifest.current_results | {result.task: result.key})
    return dataset


def _restore_training_labels(before: Dataset, fit: Result) -> None:
    """Keep current the clusters of the snapshot `before` on which `fit` was trained, although it replaced their input.

    Other clusters would change the key of the same request, so every repetition would train a new fit.
    """
    library = Library.from_dataset(before)
    for result in filter(None, map(before.get_current_result, before.manifest.current_results)):
        if result.provides.is_baseline and _is_trained_on(fit, result):
            library.make_current(before, result)


def _is_trained_on(fit: Result, result: Result) -> bool:
    """Return whether a categorical column of `result` is an input of `fit`."""
    columns = [column for column in result.columns if column.kind == "category"]
    return any(groups.fingerprint in fit.input_keys for column in columns for groups in (column.groups, column.labels))


def _update_baselines(before: Dataset, progress: Progress) -> None:
    """Recompute on a new fit the clusters and the UMAP that the snapshot `before` had with default options.

    A baseline that the user has built on is kept, because replacing it would invalidate that work.
    """
    for task_class in get_task_classes().values():
        result = before.get_current_result(task_class.name) if task_class.provides.is_baseline else None
        if result is None or not _has_default_options(task_class, result.parameters, before):
            continue
        dataset = before.library.dataset(before.id)
        if not _has_dependents(result, dataset):
            try:
                run(task_class(), dataset, progress.start_stage(task_class.title, 1, 1))
            except NichelensError as error:  # the fit is stored, so this must not fail its job
                progress.log_message(f"{task_class.title} was not computed on the new fit. {error}")


def _has_default_options(task_class: type[Task], parameters: dict[str, Any], dataset: Dataset) -> bool:
    return {**task_class.implied_parameters, **parameters} == task_class().resolve_defaults(dataset).parameters


def _has_dependents(result: Result, dataset: Dataset) -> bool:
    """Return whether another current result of `dataset`, or an edited copy of a column, derives from `result`."""
    copied_fingerprints = {entry.source_fingerprint for entry in dataset.manifest.columns}
    if any(column.kind == "category" and column.groups.fingerprint in copied_fingerprints for column in result.columns):
        return True
    if (fit := dataset.get_layers_result()) and _is_trained_on(fit, result):
        return True
    other_keys = {task: key for task, key in dataset.manifest.current_results.items() if key != result.key}
    return filter_valid_results(dataset, dataset.with_manifest(current_results=other_keys)) != other_keys


def _compute_result(task: Task, dataset: Dataset, key: str, progress: Progress) -> Result:
    check_memory(f"{task.title} on {dataset.name}", task.estimate_memory_bytes(dataset))
    library, start_time = Library.from_dataset(dataset), time.perf_counter()
    input_fingerprints, other_datasets = task.list_input_fingerprints(dataset), task.list_other_datasets(dataset)
    methods = _describe_methods(task, dataset, other_datasets)
    if task.get_queue_name(dataset) == "fit":
        link_checkpoints_to_dataset(library, key, dataset.id)
    with lock_datasets(task, dataset):
        output = task.run(dataset, with_checkpoints(progress, task, library, key))
    validate_output(task, output, dataset.n_cells)
    if not task.provides.has_layout:  # a layout has its own verdict, and not that of the model which it reuses
        input_results = filter(None, map(library.get_result, input_fingerprints))
        if verdict_notes := list_overall_notes(input_results, dataset):
            output = replace(output, notes=[*output.notes, *verdict_notes])
    provenance = Provenance(
        task=task.name,
        task_version=task.version,
        dataset_id=dataset.id,
        user=ACTING_USER.get(),
        parameters=task.result_parameters,
        input_fingerprints=input_fingerprints,
        methods=methods,
        filter_methods=dataset.describe_filter(),
        package_versions={package: version(package) for package in RECORDED_PACKAGES},
        duration_s=time.perf_counter() - start_time,
        device=output.computed_on,
        provides=task.provides,
        filter_fingerprints=_collect_filter_fingerprints(dataset, other_datasets, input_fingerprints),
    )
    result = library.store_result(key, output, provenance)
    remove_directory(library.paths.checkpoints / key)
    return result


def _describe_methods(task: Task, dataset: Dataset, other_datasets: list[Dataset]) -> str:
    """Return the task's methods text, preceded by what quality control excluded from each of its datasets."""
    if not (methods := task.describe_methods(dataset)):
        return ""
    sources = {source.id: source for source in (dataset, *other_datasets) if source.filter_fingerprint}
    filter_texts = (source.describe_filter(include_name=source.id != dataset.id) for source in sources.values())
    return " ".join([*filter_texts, methods])


def _collect_filter_fingerprints(
    dataset: Dataset, other_datasets: list[Dataset], input_fingerprints: list[str]
) -> dict[str, str]:
    """Return the filter of each filtered dataset that a task reads, directly or through another result, by id."""
    fingerprints: dict[str, str | None] = {other.id: other.filter_fingerprint for other in other_datasets}
    for result in filter(None, map(dataset.library.get_result, input_fingerprints)):
        fingerprints |= result.metadata.filter_fingerprints
    fingerprints[dataset.id] = dataset.filter_fingerprint
    return {dataset_id: fingerprint for dataset_id, fingerprint in fingerprints.items() if fingerprint}


def _should_become_current(task: Task, key: str, dataset: Dataset, policy: CurrentPolicy) -> bool:
    if policy == "replace":
        return dataset.manifest.current_results.get(task.name) != key
    is_baseline = task.provides.is_model or (
        task.provides.is_baseline and _has_default_options(type(task), task.parameters, dataset)
    )
    return (policy == "fill" or is_baseline) and not dataset.get_current_result(task.name)


def _is_valid_for_latest(task: Task, key: str, dataset: Dataset, latest: Dataset) -> bool:
    """Return whether the result `key`, computed from the snapshot `dataset`, also applies to the snapshot `latest`.

    It does not if an input changed during the run, or if an input was an earlier result that a link or a pin names.
    """
    try:
        if task.provides.is_model:
            is_reference_unchanged = key in task.list_valid_keys(dataset)
            return is_reference_unchanged and _is_valid_after_edits(task, key, dataset, latest)
        if latest.manifest == dataset.manifest:
            return True
        return not task.get_dependencies(latest) and key in task.list_valid_keys(latest)
    except NichelensError:  # an input was deleted
        return False


def _is_valid_after_edits(task: Task, key: str, before: Dataset, after: Dataset) -> bool:
    """Return whether the fit would still be current if it had finished before the edits from `before` to `after`."""
    before = before.with_results({task.name: key})
    return task.name in filter_valid_results(before, after.with_results(before.manifest.current_results))
