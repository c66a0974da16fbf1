"""The stored records of a job: its request and its status."""

import time
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from nichelens.models.jobs.attach_options import AttachArguments, AttachOptions

JobState = Literal["starting", "queued", "running", "done", "failed", "cancelled"]
JobQueueName = Literal["analysis", "fit", "attachment"]

ACTIVE_STATES: tuple[JobState, ...] = ("starting", "queued", "running")
MIN_FRACTION_FOR_ESTIMATE = 0.05  # below this progress, an estimate of the remaining time is too noisy


class TaskArguments(Struct, frozen=True, kw_only=True):
    """The arguments of a job that runs a task.

    Attributes
    ----------
    task_name, parameters
        The task's registered name and its option values. Other datasets are named by id.
    dataset_id
        The dataset to run the task on.
    current_results
        The key of each of the dataset's current results at submission, by task name.
    replace_current
        Passed to `models.running.run`.
    filter_fingerprint, regions
        The dataset's cell filter and `Manifest.regions` at submission.
    """

    task_name: str = field(name="task")
    parameters: dict[str, Any] = field(name="parameters")
    dataset_id: str = field(name="dataset")
    current_results: dict[str, str] = field(name="results", default_factory=dict)
    replace_current: bool = field(name="replace_current", default=True)
    filter_fingerprint: str | None = field(name="filter", default=None)
    regions: dict[str, str] = field(name="regions", default_factory=dict)


class ImportArguments(Struct, frozen=True, kw_only=True):
    """The arguments of a job that imports files. Several stored keys differ from the attribute names.

    Attributes
    ----------
    paths
        The files or directories to read.
    options
        The `ImportOptions`, in the form that `to_dict` returns.
    dataset_name, description
        The name and description of the new dataset.
    permitted_directories
        The job refuses to read a file outside these directories.
    attach_options
        The options for the images, outlines and transcripts, which a second job attaches.
    """

    paths: list[str] = field(name="paths")
    options: dict[str, Any] = field(name="corrections", default_factory=dict)
    dataset_name: str = field(name="name")
    description: str = field(name="description", default="")
    permitted_directories: list[str] = field(name="permitted", default_factory=list)
    attach_options: AttachOptions = field(name="attach", default_factory=AttachOptions)


class JobRequest(Struct, frozen=True):
    """The specification of a job, written once at submission. The stored key of `queue_name` is "lane"."""

    kind: Literal["task", "import", "attach"] = field(name="kind")
    title: str = field(name="title")
    queue_name: JobQueueName = field(name="lane")
    arguments: dict[str, Any] = field(name="arguments")  # the JSON form of the typed arguments below
    submitted_at: float = field(name="submitted", default_factory=time.time)
    user: str = field(name="user", default="")  # empty on a server without accounts

    @property
    def task_arguments(self) -> TaskArguments | None:
        """The typed arguments, or None unless the job runs a task."""
        return msgspec.convert(self.arguments, TaskArguments) if self.kind == "task" else None

    @property
    def import_arguments(self) -> ImportArguments | None:
        """The typed arguments, or None unless the job is an import."""
        return msgspec.convert(self.arguments, ImportArguments) if self.kind == "import" else None

    @property
    def attach_arguments(self) -> AttachArguments | None:
        """The typed arguments, or None unless the job attaches files."""
        return msgspec.convert(self.arguments, AttachArguments) if self.kind == "attach" else None

    @property
    def dataset_id(self) -> str | None:
        """The id of the dataset that the job works on, or None if the job is an import."""
        return arguments.dataset_id if (arguments := self.task_arguments or self.attach_arguments) else None


class JobStatus(Struct):
    """The state and progress of a job. Its process rewrites this record as it runs.

    Several stored keys differ from the attribute names.
    """

    state: JobState = field(name="state", default="starting")
    stage: str = field(name="stage", default="Waiting")
    fraction: float = field(name="fraction", default=0.0)
    started_at: float | None = field(name="started", default=None)
    ended_at: float | None = field(name="ended", default=None)
    losses: dict[str, list[float]] = field(name="losses", default_factory=dict)  # the loss curve of each stage
    error: str | None = field(name="error", default=None)
    output_key: str | None = field(name="outcome", default=None)  # the result's key, or the imported dataset's id
    resumed_fraction: float = field(name="resumed_at", default=0.0)  # the progress restored from a checkpoint

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def remaining_s(self) -> float | None:
        """The estimated time to completion, or None if there is no estimate."""
        completed_fraction = self.fraction - self.resumed_fraction
        if self.state != "running" or self.started_at is None or completed_fraction < MIN_FRACTION_FOR_ESTIMATE:
            return None
        return (time.time() - self.started_at) * (1 - self.fraction) / completed_fraction


class PendingSlurmStatus(JobStatus):
    """The status of a job that waits for a node, possibly after a pre-emption. It is never stored."""

    reason: str | None = None  # as squeue reports it
