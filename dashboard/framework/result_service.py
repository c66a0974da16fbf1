"""Task results for one request: from the cache, computed in the web process, or queued as jobs."""

from collections.abc import Collection
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from nichelens.dashboard.access.accounts import User
from nichelens.dashboard.access.rate_limits import create_connection_check
from nichelens.dashboard.framework.filter_state import apply_linked_filter
from nichelens.dashboard.framework.integration_state import read_integration
from nichelens.dashboard.framework.region_versions import apply_region_versions
from nichelens.dashboard.framework.url_state import DEFAULTS_PARAMETER, UrlState, to_query_strings
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.results import Result
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.framework.registry import get_task_classes
from nichelens.models.framework.task import Task
from nichelens.models.jobs.demand import renew_demand
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.queue import QueueFullError, expand_dependencies, find_task_job, submit_task
from nichelens.models.running import get_cached_result, run
from nichelens.models.tasks.batches import Integration
from nichelens.models.tasks.similarity import IntegratedTask

MAX_REQUEST_BYTES = 400_000_000  # a task that needs more memory runs as a job, never in the web process


class ResultNotReadyError(Exception):
    """A task has no result yet. `render_when_ready` catches this, and shows a placeholder.

    Attributes
    ----------
    job
        The job that is computing the result or has failed to. None if no job has been submitted.
    is_deferred
        Whether the job will be submitted as soon as the user has a free slot in the queue.
    """

    def __init__(self, task: Task, dataset: Dataset, job: Job | None, *, is_deferred: bool = False) -> None:
        self.task, self.dataset, self.job = task, dataset, job
        self.is_deferred = is_deferred


class ResultService:
    """Provides results to one request. It fills the cache, but replaces no current result of a dataset.

    Attributes
    ----------
    used
        The results that the page shows, in the order of their use.
    pinned_tasks
        The tasks whose result keys are written into the URL, so that later runs do not change what it shows.
    """

    def __init__(self, library: Library, url_state: UrlState, user: User) -> None:
        self.used: list[Result] = []
        self.pinned_tasks = list_always_pinned_tasks()
        self._library, self._url_state, self._user = library, url_state, user
        self._dataset: Dataset | None = None
        self._unsaved_keys: dict[str, str] = {}  # task name -> key of a result in the URL that is not current

    @property
    def dataset(self) -> Dataset:
        """A snapshot of the URL's dataset, else of the first, in which the URL's and the used results are current."""
        return self._dataset or self._opened_dataset

    @cached_property
    def integration(self) -> Integration:
        """The batch integration that the URL names, else the dataset's. It may be infeasible."""
        return read_integration(self._url_state, self._opened_dataset)

    def apply_integration[T: Task](self, task: T) -> T:
        """Return `task` with the page's integration, if it can integrate batches and does not say whether to."""
        if isinstance(task, IntegratedTask) and task.integrate is None:
            return replace(task, **asdict(self.integration.to_effective(self.dataset)))
        return task

    @property
    def prefers_denoised(self) -> bool:
        """Whether controls default to the corrected counts or the latent space instead of the raw values.

        They do on a denoised dataset, unless the URL asks for raw defaults. A URL that names the fit but lacks
        `DEFAULTS_PARAMETER` has raw defaults too, because every link of versions up to 0.4.0 has that form.
        """
        if (fit := self.dataset.get_layers_result()) is None:
            return False
        if requested := self._url_state.get_text(DEFAULTS_PARAMETER):
            return requested != "raw"
        return fit.key not in self._url_state.get_texts("results")

    def get_default_value(self, task_class: type[Task], name: str) -> Any:
        """Return the value with which the control for the option `name` of a task starts."""
        option = next(option for option in task_class.list_options() if option.name == name)
        if (defaults := option.dataset_defaults) is None:
            return option.default
        return defaults.denoised if self.prefers_denoised else defaults.raw

    def get_or_compute(
        self, task: Task, dataset: Dataset | None = None, *, require_confirmation: bool = False
    ) -> Result:
        """Return the result of a task, and add it to `used`.

        Parameters
        ----------
        task
            The task.
        dataset
            Its input. Defaults to the dataset of the request.
        require_confirmation
            Whether a job is submitted only after a click on Run.

        Raises
        ------
        ResultNotReadyError
            If the result is not cached and needs a job.
        """
        dataset = dataset or self.dataset
        task = (self.apply_integration(task) if dataset.id == self.dataset.id else task).resolve_defaults(dataset)
        dataset = self._add_cached_labels(task, dataset)
        if get_cached_result(task, dataset) or _can_run_in_request(task, dataset):
            return self._run_task(task, dataset)
        job = (job := find_task_job(task, dataset)) and renew_demand(self._library, job)
        if job is None or job.get_status().state == "done":
            # The job may have ended since the cache lookup. If not, it ran on other input.
            if job is not None and get_cached_result(task, reloaded := self._reload_dataset(dataset)):
                return self._run_task(task, reloaded)
            try:
                job = None if require_confirmation else self.submit_job(task, dataset)
            except QueueFullError:
                raise ResultNotReadyError(task, dataset, None, is_deferred=True) from None
        raise ResultNotReadyError(task, dataset, job)

    def submit_job(self, task: Task, dataset: Dataset) -> Job:
        """Queue a task for the user. A viewer may queue an analysis, but not one that needs a model to be fitted."""
        task = task.resolve_defaults(dataset)
        task.validate_dataset(dataset)
        if not self._user.can_edit:
            for step, step_dataset in expand_dependencies(task, dataset):
                if step.provides.is_model or step.get_queue_name(step_dataset) == "fit":
                    raise NichelensError(f"This needs {step.title} to be run first. {self._user.denial_message}")
        return submit_task(task, dataset, replace_current=False, is_on_demand=True)

    def list_pinned_keys(self) -> list[str]:
        """Return the result keys of `pinned_tasks`."""
        return _list_result_keys(self.dataset, self.pinned_tasks)

    def list_unpinned_keys(self) -> list[str]:
        """Return the keys of the URL's unsaved results whose columns the controls offer but do not use."""
        return [key for task_name, key in self._unsaved_keys.items() if task_name not in self.pinned_tasks]

    def get_column_link(self, result: Result, column_name: str) -> tuple[str, list[str]]:
        """Return what a link to another page needs in order to show a column of `result`.

        Returns
        -------
        The name of the column in the dataset, and the value of the link's `results` parameter. Without the latter,
        that page would show the dataset's current result, which may be another user's.
        """
        dataset = self.dataset.with_results({result.task: result.key})
        fingerprint = result.get_column(column_name).fingerprint
        linked_name = next(name for name, column in dataset.columns.items() if column.fingerprint == fingerprint)
        return linked_name, _list_result_keys(dataset, {*self.pinned_tasks, result.task})

    @cached_property
    def _opened_dataset(self) -> Dataset:
        name = self._url_state.get_text("dataset")
        dataset = self._library.dataset(name) if name else next(iter(self._library.list_datasets()), None)
        if dataset is None:
            raise NichelensError("The library has no dataset yet. Add one on the Datasets page.")
        url_results = filter(None, map(self._library.get_result, self._url_state.get_texts("results")))
        own_results = [result for result in url_results if result.metadata.dataset_id == dataset.id]
        saved_keys = dataset.manifest.current_results
        dataset = apply_linked_filter(self._url_state, dataset, own_results)
        url_keys = {result.task: result.key for result in own_results if dataset.matches_filter(result)}
        self._unsaved_keys = {name: key for name, key in url_keys.items() if saved_keys.get(name) != key}
        return apply_region_versions(dataset.with_results(url_keys), self._url_state)

    def _add_cached_labels(self, task: Task, dataset: Dataset) -> Dataset:
        """Add the cached clusters that `task` needs. Clusters of a fit that is not the latest never become current."""
        if dataset.label_column or dataset.id != self.dataset.id:
            return dataset
        task.validate_dataset(dataset)
        for dependency, target in task.get_dependencies(dataset):
            is_label_source = dependency.provides.label_column and target.id == dataset.id
            if is_label_source and get_cached_result(dependency, dataset):
                result = run(dependency, dataset, replace_current=False)
                self._dataset = self.dataset.with_results({result.task: result.key})
                return dataset.with_results({result.task: result.key})
        return dataset

    def _reload_dataset(self, dataset: Dataset) -> Dataset:
        """Add the results that jobs have saved since `dataset` was opened, without replacing any that it has."""
        latest = self._library.dataset(dataset.id).with_filter(dataset.filter_fingerprint)
        reloaded = latest.with_manifest(regions=dataset.manifest.regions).with_results(dataset.manifest.current_results)
        if dataset.id == self.dataset.id:
            self._dataset = reloaded
        return reloaded

    def _run_task(self, task: Task, dataset: Dataset) -> Result:
        result = run(task, dataset, Progress(create_connection_check()), replace_current=False)
        if dataset.id == self.dataset.id:
            updated = self.dataset.with_results({result.task: result.key})
            if not _shadows_input_column(task, self.dataset, updated):
                self._dataset = updated
        self.used.append(result)
        return result


def list_always_pinned_tasks() -> set[str]:
    """Return the tasks whose results every URL names, because any page may depend on them: models and cell types."""
    task_classes = get_task_classes()
    return {name for name, task in task_classes.items() if task.provides.is_model or task.provides.label_column}


def _list_result_keys(dataset: Dataset, task_names: Collection[str]) -> list[str]:
    current_keys = dataset.manifest.current_results
    return [current_keys[name] for name in sorted(task_names) if name in current_keys]


def _shadows_input_column(task: Task, before: Dataset, after: Dataset) -> bool:
    """Return whether a column name among the options of `task` refers to other values in `after` than in `before`."""
    values = (getattr(task, option.name) for option in task.list_options() if option.refers_to == "column")
    column_names = {name for value in values for name in to_query_strings(value)} & before.columns.keys()
    return any(
        name not in after.columns or after.get_column(name).fingerprint != before.get_column(name).fingerprint
        for name in column_names
    )


def _can_run_in_request(task: Task, dataset: Dataset) -> bool:
    return (
        task.get_queue_name(dataset) == "request"
        and not task.get_dependencies(dataset)
        and task.estimate_memory_bytes(dataset) <= MAX_REQUEST_BYTES
    )
