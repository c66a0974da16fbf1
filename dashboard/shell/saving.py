"""The button and actions that make a page's results current in their dataset. Rendering only fills the cache."""

from collections.abc import Iterable
from typing import Any

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.invalidation import filter_valid_results
from nichelens.data.core.results import Result
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import pluralize
from nichelens.models.framework.registry import get_task_classes
from nichelens.models.running import is_up_to_date

# A fit is saved when it ends. A Save button above its report would suggest otherwise.
FIT_REPORT_TASKS = ("denoise-report", "locate-report", "integration-report")


def render_save_button(context: RequestContext) -> Button | None:
    """Return the button that saves the results that the page has used, or None if there is nothing to save."""
    dataset = context.library.dataset(context.dataset.id)
    results_by_task = {
        result.task: result for result in context.results.used if result.metadata.dataset_id == dataset.id
    }
    results = [result for result in results_by_task.values() if _can_save_result(result, dataset)]
    if not results:
        return None
    tooltip = "Save this result to the dataset, for its exports" + _describe_columns(results, "and as")
    result_keys = [result.key for result in results]
    return Button("Save to dataset", icon="save", tooltip=tooltip, action="save-results", argument=result_keys)


@register_action("save-results")
def save_results(context: RequestContext, result_keys: list[str]) -> ActionResponse:
    """Make results current, after a confirmation if they replace or invalidate others."""
    library = context.library
    with library.get_lock(context.dataset.id):
        dataset = library.dataset(context.dataset.id)
        results = [
            result for result in map(library.get_result, result_keys) if result and _can_save_result(result, dataset)
        ]
        if len(results) < len(result_keys):
            raise NichelensError("The dataset has changed since this page was rendered, so nothing was saved.")
        old_keys = dataset.manifest.current_results
        new_keys = filter_valid_results(dataset, dataset.with_results({result.task: result.key for result in results}))
        changed_tasks = [name for name in old_keys | new_keys if old_keys.get(name) != new_keys.get(name)]
        question = _build_replacement_question(dataset, changed_tasks)
        if question and context.fields.get("confirmed") != question:
            return ActionResponse(confirm=question)
        library.store_dataset(dataset.with_manifest(current_results=new_keys))
    undo_request = {
        "dataset": dataset.id,
        "before": {name: old_keys.get(name) for name in changed_tasks},
        "after": {name: new_keys.get(name) for name in changed_tasks},
    }
    message = f"Saved to {dataset.name}{_describe_columns(results, 'with')}."
    return ActionResponse(message, undo=("restore-results", undo_request))


@register_action("restore-results")
def restore_results(context: RequestContext, request: dict[str, Any]) -> ActionResponse:
    """Undo `save_results`. `request` has the result key, or None, of each changed task `before` and `after` it."""
    library = context.library
    with library.get_lock(library.dataset(request["dataset"]).id):
        dataset = library.dataset(request["dataset"])
        current_keys = dict(dataset.manifest.current_results)
        restored_keys = {name: key for name, key in (current_keys | request["before"]).items() if key}
        restored = dataset.with_manifest(current_results=restored_keys)
        results = [restored.get_current_result(name) for name, key in request["before"].items() if key]
        is_unchanged = all(current_keys.get(name) == key for name, key in request["after"].items())
        if not is_unchanged or not all(result and result.metadata.dataset_id == dataset.id for result in results):
            raise NichelensError("These results have changed again since they were saved, so nothing was undone.")
        library.store_dataset(restored.with_manifest(current_results=filter_valid_results(dataset, restored)))
    return ActionResponse("The earlier results are back.")


def _can_save_result(result: Result, dataset: Dataset) -> bool:
    """Return whether `result` is an analysis with columns or a command, is not yet current, and is still valid."""
    return (
        not result.provides.is_model
        and result.task not in FIT_REPORT_TASKS
        and bool(result.columns or get_task_classes()[result.task].command)
        and dataset.manifest.current_results.get(result.task) != result.key
        and is_up_to_date(result, dataset)
    )


def _build_replacement_question(dataset: Dataset, task_names: list[str]) -> str | None:
    results = [result for name in task_names if (result := dataset.get_current_result(name))]
    if not results:
        return None
    titles = ", ".join(get_task_classes()[result.task].title for result in results)
    return f"This replaces what is saved for {titles}{_describe_columns(results, 'with')}. Continue?"


def _describe_columns(results: Iterable[Result], preposition: str) -> str:
    """Return a clause such as ", with the column 'niche'", or "" if the results have no columns."""
    names = [column.name for result in results for column in result.columns]
    return f", {preposition} the {pluralize(len(names), 'column')} {format_choices(names)}" if names else ""
