"""Run a job on a Slurm cluster through submitit. The library must be on a file system that the nodes share."""

import errno
import os
import pkgutil
import re
import shutil
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from msgspec import Struct, field

from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.parallel import THREAD_COUNT_VARIABLES
from nichelens.data.store.filesystem import path_exists
from nichelens.data.store.json_records import read_record, write_record
from nichelens.models.jobs.launchers.sbatch_options import parse_sbatch_options

JOB_NAME = "nichelens"
RUNNER_ENTRY_POINT = "nichelens.models.worker.runner:main"
HELPER_ENTRY_POINT = "nichelens.models.worker.slurm_helpers:run_helper"
GPU_RESOURCE_PATTERN = re.compile(r"\b(gpu|mps|shard)\b")  # Slurm's names for a GPU and for parts of one
SQUEUE_INTERVAL_S = 3.0  # the minimum time between queries of the controller, however many pages poll
SQUEUE_BACKOFF_FACTOR = 10  # multiplies that interval after a failed query
COMMAND_TIMEOUT_S = 20
MAX_TIMEOUTS = 10  # the number of times that a fit is requeued after reaching its time limit
# Slurm announces a pre-emption with SIGTERM, which ends the runner, and it requeues the job only in some PreemptModes.
# The batch script outlives the runner and requeues the job in every mode.
REQUEUE_COMMANDS = [
    "exit_code=$?",
    """if [ "$exit_code" -ne 0 ] && scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; then""",
    '    scontrol requeue "$SLURM_JOB_ID"',
    "fi",
    'exit "$exit_code"',
]


class SlurmSettings(Struct, frozen=True, kw_only=True):
    """The resources that each Slurm job requests. They are stored in the library, so all submitters share them.

    Several stored keys differ from the attribute names.

    Attributes
    ----------
    partition, account, qos, constraint
        Passed to sbatch. None selects the cluster's default.
    n_gpus, n_cpus, memory_gb, time_limit_hours
        The resources of one Slurm job.
    max_parallel_jobs
        The maximum number of Slurm jobs that train the sections of one fit.
    all_jobs
        Whether imports and analyses run on the cluster too. Otherwise only fits do.
    sbatch_options
        Further options of sbatch, each as NAME or NAME=VALUE without the leading dashes.
    """

    partition: str | None = field(name="partition", default=None)
    account: str | None = field(name="account", default=None)
    n_gpus: int = field(name="gpus", default=0)
    n_cpus: int = field(name="cpus", default=4)
    memory_gb: float = field(name="memory_gb", default=32)
    time_limit_hours: float = field(name="hours", default=4)
    max_parallel_jobs: int = field(name="side_by_side", default=4)
    all_jobs: bool = field(name="all_jobs", default=False)
    qos: str | None = field(name="qos", default=None)
    constraint: str | None = field(name="constraint", default=None)
    sbatch_options: tuple[str, ...] = field(name="sbatch_options", default=())

    @classmethod
    def from_library(cls, library: Library) -> SlurmSettings | None:
        """Return the library's settings, or None if its jobs run locally."""
        path = library.paths.slurm_settings
        return read_record(path, cls) if path_exists(path) else None

    @property
    def requests_gpu(self) -> bool:
        """Whether a job asks for a GPU. An sbatch option for GPUs or generic resources replaces `n_gpus`."""
        options = parse_sbatch_options(self.sbatch_options)
        if any(name.startswith("gpus") for name in options):
            return True
        resources = [str(options[name]) for name in ("gres", "tres-per-task") if name in options]
        return any(map(GPU_RESOURCE_PATTERN.search, resources)) or (self.n_gpus > 0 and "gres" not in options)

    def save(self, library: Library) -> None:
        """Store the settings, so that the library's later jobs run on Slurm."""
        _require_slurm_commands()
        self._build_additional_parameters()
        _require_flock(library)
        write_record(library.paths.slurm_settings, self)

    def launch(self, job_directory: Path, *, is_helper: bool = False) -> SlurmProcess:
        """Submit the runner of the job in `job_directory`, or with `is_helper` one of its helper jobs."""
        _require_slurm_commands()
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        additional_parameters = self._build_additional_parameters()
        has_gpus_option = any(name.startswith("gpus") for name in additional_parameters)
        memory_option = next((name for name in ("mem-per-cpu", "mem-per-gpu") if name in additional_parameters), None)
        # A job that another Slurm job submits would inherit that job's memory request, which conflicts with its own.
        memory_variables = [
            f"SLURM_MEM_PER_{unit.upper()}"
            for unit in ("node", "cpu", "gpu")
            if f"mem-per-{unit}" != (memory_option or "mem-per-node")
        ]
        executor = submitit.SlurmExecutor(get_submitit_directory(job_directory), max_num_timeout=MAX_TIMEOUTS)
        executor.update_parameters(
            job_name=JOB_NAME,
            partition=self.partition,
            account=self.account,
            qos=self.qos,
            constraint=self.constraint,
            wckey=None,  # some clusters reject submitit's default
            gres=f"gpu:{self.n_gpus}" if self.n_gpus and not has_gpus_option else None,
            cpus_per_task=self.n_cpus,
            mem=None if memory_option else f"{round(self.memory_gb * 1000)}M",
            time=max(1, round(self.time_limit_hours * 60)),
            signal_delay_s=min(90, round(self.time_limit_hours * 900)),  # at most a quarter of the time limit
            stderr_to_stdout=True,
            srun_args=[f"--cpus-per-task={self.n_cpus}", "--cpu-bind=none"],
            setup=[
                "trap : TERM",  # lets REQUEUE_COMMANDS run
                "export PYTHONSAFEPATH=1",
                *(f"export {variable}={self.n_cpus}" for variable in THREAD_COUNT_VARIABLES),
                f"unset {' '.join(memory_variables)}",
            ],
            teardown=REQUEUE_COMMANDS,
            additional_parameters={**additional_parameters, "requeue": True, "chdir": str(job_directory)},
        )
        entry_point = HELPER_ENTRY_POINT if is_helper else RUNNER_ENTRY_POINT
        try:
            slurm_id = executor.submit(_SubmittedCall(entry_point, str(job_directory))).job_id
        except FailedSubmissionError as error:  # sbatch exited with status 0, but printed no job id
            detail = str(error).partition("\nJob instance")[0]
            raise NichelensError(f"Slurm did not confirm the job. {detail}") from error
        except FailedJobError as error:
            raise NichelensError(
                f"Slurm refused the job: {str(error).strip()} Check the settings with `nichelens slurm`."
            ) from error
        return SlurmProcess(slurm_id, time.time(), entry_point)

    def _build_additional_parameters(self) -> dict[str, str | bool]:
        """Return the parsed `sbatch_options`. Raise NichelensError if any setting is invalid in a batch script."""
        for value in self.partition, self.account, self.qos, self.constraint, *self.sbatch_options:
            if value and not value.isprintable():
                raise NichelensError(f"The Slurm setting {value!r} contains a line break or a control character.")
        return parse_sbatch_options(self.sbatch_options)


class SlurmProcess(Struct, frozen=True):
    """The stored identity of a Slurm job."""

    slurm_id: str = field(name="slurm_id")
    launched_at: float = field(name="launched")
    entry_point: str | None = field(name="entry_point", default=None)  # None if version 0.2.0 or older submitted it

    def is_alive(self) -> bool:
        """Return whether squeue lists the job. If the controller does not respond, the job counts as alive."""
        # submitit's own state comes from sacct, which fails on a cluster without an accounting database.
        reasons = _SQUEUE_CACHE.get_reasons(not_before=self.launched_at)
        return reasons is None or self.slurm_id in reasons

    def get_pending_reason(self) -> str | None:
        """Return Slurm's reason why the job is not running, such as "Priority" or "JobHeldAdmin", or None."""
        reason = (_SQUEUE_CACHE.get_reasons(not_before=self.launched_at) or {}).get(self.slurm_id)
        return None if reason == "None" else reason

    def get_log_path(self, job_directory: Path) -> Path:
        """Return the file with the output of Slurm and submitit, and of the runner until it opens the job's log."""
        return get_submitit_directory(job_directory) / f"{self.slurm_id}_0_log.out"

    def stop(self) -> None:
        _run_command("scancel", f"--name={JOB_NAME}", self.slurm_id)


def get_submitit_directory(job_directory: Path) -> Path:
    """Return the directory that holds submitit's scripts, pickles and logs for one job."""
    return job_directory / "slurm"


def is_running_on_slurm(job_directory: Path) -> bool:
    """Return whether submitit started this process for the job in `job_directory`."""
    return os.environ.get("SUBMITIT_FOLDER") == str(get_submitit_directory(job_directory))


@dataclass(frozen=True)
class _SubmittedCall:
    """The callable that submitit pickles at submission and runs on the compute node."""

    entry_point: str  # "module:function"; the function takes the job's directory
    job_directory: str

    def __call__(self) -> None:
        pkgutil.resolve_name(self.entry_point)(Path(self.job_directory))

    def checkpoint(self) -> Any:
        """Tell submitit to requeue the job. It calls this before a pre-emption or the time limit."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


class _SqueueCache:
    """The latest output of squeue, shared by all threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queried_at = 0.0
        self._reasons: dict[str, str] | None = None

    def get_reasons(self, not_before: float) -> dict[str, str] | None:
        """Return the reason of each unfinished job by id, from a query after `not_before`, or None if that failed."""
        with self._lock:
            max_age_s = SQUEUE_INTERVAL_S * (SQUEUE_BACKOFF_FACTOR if self._reasons is None else 1)
            if self._queried_at < max(not_before, time.time() - max_age_s):
                self._queried_at = time.time()
                output = _run_command("squeue", "--noheader", "--all", f"--name={JOB_NAME}", "--format=%i %r")
                rows = (line.strip().partition(" ") for line in (output or "").splitlines())
                self._reasons = None if output is None else {job_id: reason for job_id, _, reason in rows}
            return self._reasons


_SQUEUE_CACHE = _SqueueCache()


def _run_command(*command: str) -> str | None:
    """Return the command's standard output, or None if it fails or times out."""
    try:
        process = subprocess.run(command, capture_output=True, timeout=COMMAND_TIMEOUT_S, check=True)
        return process.stdout.decode(errors="replace")
    except OSError, subprocess.SubprocessError:
        return None


def _require_flock(library: Library) -> None:
    """Refuse a file system without flock, where a lock is not released when its holder on another host dies."""
    try:
        with FileLock(library.get_lock("flock-probe").lock_file, fallback_to_soft=False):
            pass
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        raise NichelensError(
            f"The file system of {library.directory} does not support flock, which jobs on other machines need. "
            "Move the library, or mount Lustre with the option flock."
        ) from error


def _require_slurm_commands() -> None:
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise NichelensError(
            "This machine has no sbatch or srun command on its PATH. Use a machine that can submit to the cluster, "
            "or run `nichelens slurm --off`."
        )
