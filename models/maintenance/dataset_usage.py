"""Track which datasets active jobs and running commands read, so that none is deleted while it is in use."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from nichelens.data.core.dataset import Dataset
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.filesystem import is_locked, list_directory
from nichelens.models.framework.registry import get_task_classes
from nichelens.models.framework.task import Task
from nichelens.models.jobs.queue import list_jobs


@contextmanager
def lock_datasets(task: Task, dataset: Dataset) -> Iterator[None]:
    """Mark `dataset` and the references of `task` as in use for the block.

    A command or a Python call runs without a job, so the job queue alone does not show that it uses them.
    """
    library = Library.from_dataset(dataset)
    with ExitStack() as stack:
        for dataset_id in {dataset.id, *_find_referenced_ids(library, type(task), task.parameters)}:
            lock_name = f"use-{dataset_id}-{uuid.uuid4().hex}"
            stack.callback(library.paths.get_lock_file(lock_name).unlink, missing_ok=True)
            stack.enter_context(library.get_lock(lock_name))
        yield


def validate_not_in_use(dataset: Dataset) -> None:
    """Raise NichelensError if an active job or a running command reads `dataset`. Call this before deleting it."""
    library = Library.from_dataset(dataset)
    for job, status in list_jobs(library):
        if status.is_active:
            dataset_ids = {job.request.dataset_id}
            if arguments := job.request.task_arguments:
                task_class = get_task_classes().get(arguments.task_name, Task)
                dataset_ids |= _find_referenced_ids(library, task_class, arguments.parameters)
            if dataset.id in dataset_ids:
                raise NichelensError(
                    f"{dataset.name} cannot be deleted while a job needs it ({job.request.title}). "
                    "Cancel the job on the Train page, or wait until it ends."
                )
    if any(map(is_locked, list_directory(library.paths.locks, f"use-{dataset.id}-*.lock"))):
        raise NichelensError(
            f"{dataset.name} cannot be deleted while a command or an analysis is reading it. Wait until that ends."
        )


def _find_referenced_ids(library: Library, task_class: type[Task], parameters: Mapping[str, Any]) -> set[str]:
    """Return the ids of the existing datasets that the task's `parameters` name."""
    dataset_ids = set()
    for names in task_class.get_dataset_references(parameters).values():
        for name in names:
            with suppress(NichelensError):  # the task itself reports a missing dataset
                dataset_ids.add(library.dataset(name).id)
    return dataset_ids
