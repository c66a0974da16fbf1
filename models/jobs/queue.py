"""Submit, find and list jobs. A job runs in a detached process, so it outlives the browser tab and the server."""

import shutil
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from nichelens.data.core.dataset import Dataset
from nichelens.data.library import Library
from nichelens.data.runtime.acting_user import ACTING_USER
from nichelens.data.runtime.errors import NichelensError, format_error
from nichelens.data.runtime.hashing import compute_digest, is_digest
from nichelens.data.runtime.memory import check_memory
from nichelens.data.store.atomic_io import remove_directory, to_json_value
from nichelens.data.store.filesystem import list_directory, make_directory
from nichelens.data.store.json_records import write_record
from nichelens.models.framework.registry import get_task_class, get_task_classes
from nichelens.models.framework.task import Task
from nichelens.models.jobs.demand import SUPERSEDE_TIMEOUT_S, drop_abandoned_jobs
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.launchers.local import LocalProcess
from nichelens.models.jobs.launchers.slurm import SlurmSettings, get_submitit_directory
from nichelens.models.jobs.records import JobQueueName, JobRequest, JobStatus, TaskArguments

MAX_FINISHED_JOBS = 100  # older ones are removed, because pages read every job's directory
PRUNE_THRESHOLD_FACTOR = 1.2  # pruning waits for this multiple of MAX_FINISHED_JOBS, so it runs rarely
RESERVE_BYTES = 2**17  # the size of `Job.reserve_path`
MAX_ON_DEMAND_JOBS = 2  # active analyses that one user's pages started in order to render
MAX_REQUESTED_JOBS = 16  # active fits and imports of one user


class QueueFullError(NichelensError):
    """The user already has the maximum number of active jobs."""


def submit_task(task: Task, dataset: Dataset, *, replace_current: bool = True, is_on_demand: bool = False) -> Job:
    """Queue a task as a job.

    Parameters
    ----------
    task, dataset
        The task, and the dataset to run it on. The job also runs the task's missing dependencies.
    replace_current
        Whether the result replaces the dataset's current result of that task.
    is_on_demand
        Whether to drop the job when no page polls it and its slot is needed. A fit is never dropped.

    Returns
    -------
    The new job, or the active job that already computes the same result.
    """
    task = task.resolve_defaults(dataset)
    task.validate_dataset(dataset)
    if (job := find_task_job(task, dataset)) and job.get_status().is_active:
        return job
    library = Library.from_dataset(dataset)
    arguments = TaskArguments(
        task_name=task.name,
        parameters=task.resolve_datasets(library).parameters,
        dataset_id=dataset.id,
        current_results=dataset.manifest.current_results,
        replace_current=replace_current,
        filter_fingerprint=dataset.filter_fingerprint,
        regions=dict(dataset.manifest.regions),
    )
    validate_resources(task, dataset)
    title, queue_name = f"{task.title}: {dataset.name}", _get_queue_name(task, dataset)
    request = JobRequest("task", title, queue_name, to_json_value(arguments), user=ACTING_USER.get())
    key = _compute_provisional_key(task, dataset) if task.get_dependencies(dataset) else task.compute_key(dataset)
    return submit_job(library, key, request, is_on_demand=is_on_demand and queue_name == "analysis")


def submit_job(library: Library, key: str, request: JobRequest, *, is_on_demand: bool = False) -> Job:
    """Queue `request` under `key`, or return the active job that has that key.

    Raises QueueFullError if the request's user is at the limit for active jobs.
    """
    job = Job(library.paths.jobs / key)
    with library.get_lock(f"queue-{compute_digest(request.user)}"):
        if not _is_job_active(library, key):
            _require_free_slot(library, request.user, is_on_demand)
        with job.get_lock(library):
            if not _is_job_active(library, key):
                make_directory(job.directory)
                with FileLock(job.submit_lock_path):
                    if is_on_demand:
                        job.demand_path.touch()
                    _launch_job(job, request, _get_slurm_settings(library, request.queue_name))
            if not is_on_demand:
                job.demand_path.unlink(missing_ok=True)
    _prune_finished_jobs(library)
    return job


def list_jobs(library: Library) -> list[tuple[Job, JobStatus]]:
    """Return every job with its status, oldest first."""
    jobs = []
    for directory in list_directory(library.paths.jobs):
        with suppress(NichelensError):  # the job is corrupt, or is being created or removed
            if is_digest(directory.name) and (job := Job(directory)).request:
                jobs.append((job, job.get_status()))
    return sorted(jobs, key=lambda entry: entry[0].request.submitted_at)


def list_pending_attachments(dataset: Dataset) -> list[Job]:
    """Return the active jobs that attach images, outlines or transcripts to `dataset`, oldest first."""
    jobs = []
    for directory in list_directory(dataset.library.paths.jobs):
        with suppress(NichelensError):  # the job is corrupt, or is being created or removed
            if is_digest(directory.name) and _read_attached_dataset_id(directory) == dataset.id:
                jobs += [job] if (job := Job(directory)).request and job.get_status().is_active else []
    return sorted(jobs, key=lambda job: job.request.submitted_at)


@lru_cache(maxsize=10_000)  # every page asks, and a job's key determines its kind and its dataset
def _read_attached_dataset_id(directory: Path) -> str | None:
    request = Job(directory).request
    return request.dataset_id if request.kind == "attach" else None


def find_job(library: Library, key: str) -> Job | None:
    """Return the job with `key`, or None. A corrupt job counts as missing, so its request can be submitted again."""
    job = Job(library.paths.jobs / str(key))
    with suppress(NichelensError):
        if is_digest(key) and job.is_stored and job.request and job.read_status():
            return job
    return None


def find_task_job(task: Task, dataset: Dataset) -> Job | None:
    """Return the latest job, active or finished, that runs `task` on the same inputs, or None.

    A job that was submitted with missing dependencies has a provisional key. It is still found once they are computed.
    """
    library, task = Library.from_dataset(dataset), task.resolve_defaults(dataset)
    provisional_job = find_job(library, _compute_provisional_key(task, dataset))
    if task.get_dependencies(dataset):
        return provisional_job
    key = task.compute_key(dataset)
    job = find_job(library, key)
    if provisional_job and (job is None or provisional_job.request.submitted_at > job.request.submitted_at):
        with suppress(NichelensError):  # its inputs may have been removed
            _, job_dataset = load_requested_task(library, provisional_job)
            if not task.get_dependencies(job_dataset) and task.compute_key(job_dataset) == key:
                return provisional_job
    return job


def load_requested_task(library: Library, job: Job) -> tuple[Task, Dataset]:
    """Return the task of `job` and its dataset, with the results that were current at submission.

    For a task that had no current result at submission, the dataset has the latest one. A job for a page has the cell
    filter and the regions that the page showed, and one whose result will be current has the latest ones.
    """
    arguments = job.request.task_arguments
    if arguments is None:
        raise NichelensError(f"The job {job.key} runs no task.")
    dataset = library.dataset(arguments.dataset_id)
    if not arguments.replace_current:
        dataset = dataset.with_filter(arguments.filter_fingerprint).with_manifest(regions=arguments.regions)
    result_keys = {name: key for name, key in arguments.current_results.items() if library.get_result(key)}
    return get_task_class(arguments.task_name)(**arguments.parameters), dataset.with_results(result_keys)


def expand_dependencies(task: Task, dataset: Dataset) -> list[tuple[Task, Dataset]]:
    """Return the missing dependencies of `task` and then `task` itself, in execution order, each with its dataset."""
    task = task.resolve_defaults(dataset)
    steps = [step for dependency in task.get_dependencies(dataset) for step in expand_dependencies(*dependency)]
    return [*steps, (task, dataset)]


def validate_resources(task: Task, dataset: Dataset) -> None:
    """Raise NichelensError if the job of `task` would lack the memory that it needs or the GPU that it asks for."""
    slurm_settings = _get_slurm_settings(Library.from_dataset(dataset), _get_queue_name(task, dataset))
    if slurm_settings and task.parameters.get("device") == "cuda" and not slurm_settings.requests_gpu:
        raise NichelensError(
            "The device is 'cuda', but Slurm jobs request no GPU. Choose the device 'auto', or "
            "run `nichelens slurm --gpus 1`."
        )
    limit_bytes = slurm_settings.memory_gb * 1e9 if slurm_settings else None
    for step, step_dataset in expand_dependencies(task, dataset):
        check_memory(f"{step.title} on {step_dataset.name}", step.estimate_memory_bytes(step_dataset), limit_bytes)


def _get_queue_name(task: Task, dataset: Dataset) -> JobQueueName:
    queue_names = (step.get_queue_name(step_dataset) for step, step_dataset in expand_dependencies(task, dataset))
    return "fit" if "fit" in queue_names else "analysis"


def _compute_provisional_key(task: Task, dataset: Dataset) -> str:
    """Return a job key for a task whose result key is unknown until its dependencies are computed."""
    manifest = dataset.manifest
    model_names = sorted(name for name, task_class in get_task_classes().items() if task_class.provides.is_model)
    fit_keys = [manifest.current_results.get(name) for name in model_names]
    return compute_digest(task.get_identity(dataset), manifest.roles, manifest.columns, fit_keys)


def _get_slurm_settings(library: Library, queue_name: JobQueueName) -> SlurmSettings | None:
    """Return the Slurm settings for a job in `queue_name`, or None if it runs locally."""
    settings = SlurmSettings.from_library(library)
    return settings if settings and (settings.all_jobs or queue_name == "fit") else None


def _is_job_active(library: Library, key: str) -> bool:
    return (job := find_job(library, key)) is not None and job.get_status().is_active


def _require_free_slot(library: Library, user: str, is_on_demand: bool) -> None:
    """Raise QueueFullError if `user` is at the limit. Each queued job is a process, and it delays other users."""
    active_jobs = (job for job, status in list_jobs(library) if status.is_active and job.request.user == user)
    jobs = [job for job in active_jobs if (job.demand_age_s is not None) == is_on_demand]
    max_jobs = MAX_ON_DEMAND_JOBS if is_on_demand else MAX_REQUESTED_JOBS
    if len(jobs) >= max_jobs:
        drop_abandoned_jobs(library, jobs, SUPERSEDE_TIMEOUT_S)
    if sum(job.is_stored for job in jobs) >= max_jobs:
        raise QueueFullError(
            f"You have {max_jobs} jobs running or queued, which is the limit for one user. "
            "Wait for one to finish, or cancel one on the Train page."
        )


def _launch_job(job: Job, request: JobRequest, slurm_settings: SlurmSettings | None) -> None:
    """Reset the job's files and start its process. An earlier attempt's directory is reused, since pages poll it."""
    job.reserve_path.write_bytes(bytes(RESERVE_BYTES))
    write_record(job.request_path, request)
    job.write_status(JobStatus())
    for path in job.cancel_path, job.process_path, job.log_path:
        path.unlink(missing_ok=True)
    shutil.rmtree(get_submitit_directory(job.directory), ignore_errors=True)
    try:
        process = (
            slurm_settings.launch(job.directory) if slurm_settings else LocalProcess.launch(job.directory, job.log_path)
        )
    except (NichelensError, OSError) as error:
        job.reserve_path.unlink()
        job.write_status(JobStatus("failed", error=format_error(error)))
        raise
    write_record(job.process_path, process)


def _prune_finished_jobs(library: Library) -> None:
    """Remove all but the latest `MAX_FINISHED_JOBS` finished jobs. Their results are not affected."""
    if len(list(library.paths.jobs.iterdir())) > PRUNE_THRESHOLD_FACTOR * MAX_FINISHED_JOBS:
        finished_jobs = [job for job, status in list_jobs(library) if not status.is_active]
        for job in finished_jobs[:-MAX_FINISHED_JOBS]:
            with job.get_lock(library), suppress(NichelensError):
                if not job.get_status().is_active:
                    remove_directory(job.directory)
