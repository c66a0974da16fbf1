"""The directory of a job, which holds its records, log and locks.

Any process can read a job's state from that directory, so a job outlives the process that submitted it.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from nichelens.data.library import Library
from nichelens.data.runtime.acting_user import ACTING_USER
from nichelens.data.store.atomic_io import read_json, remove_abandoned_staging
from nichelens.data.store.filesystem import is_locked, path_exists
from nichelens.data.store.json_records import read_record, write_record
from nichelens.data.store.paths import LibraryPaths
from nichelens.models.jobs.launchers.local import LocalProcess
from nichelens.models.jobs.launchers.slurm import SlurmProcess
from nichelens.models.jobs.launchers.slurm_logs import find_kill_cause, find_last_error, remove_submitit_lines
from nichelens.models.jobs.records import JobRequest, JobStatus, PendingSlurmStatus

LOG_TAIL_BYTES = 20_000  # the end of the log that a page displays
EXIT_TIMEOUT_S = 2  # how long a cancellation waits for the process, in order to remove its partial output
KILLED_MESSAGE = (
    "The job's process was killed before it finished. The usual causes are a memory limit, a time limit or a restart "
    "of the machine. No partial output was stored. Start the job again; a fit resumes from its last checkpoint."
)
NO_SLURM_LOG_MESSAGE = (
    "The Slurm job ended before Nichelens started, and it left no log. Either it was cancelled while it was pending, "
    "or the compute node cannot write to the library's directory."
)
OLDER_VERSION_MESSAGE = (
    "The job was submitted to Slurm by an earlier version of Nichelens, and it did not finish. Such a job cannot "
    "start after an upgrade. No partial output was stored. Start the job again."
)


@dataclass(frozen=True)
class Job:
    """A handle to the job that is stored in `directory`."""

    directory: Path

    @property
    def key(self) -> str:
        return self.directory.name

    @property
    def library_directory(self) -> Path:
        return self.directory.parents[1]

    @property
    def request_path(self) -> Path:
        return self.directory / "request.json"

    @property
    def status_path(self) -> Path:
        return self.directory / "status.json"

    @property
    def process_path(self) -> Path:
        return self.directory / "process.json"

    @property
    def log_path(self) -> Path:
        return self.directory / "log.txt"

    @property
    def alive_lock_path(self) -> Path:
        """The lock that the job's process holds while it runs."""
        return self.directory / "alive.lock"

    @property
    def submit_lock_path(self) -> Path:
        """The lock that the submitter holds until `process_path` is written."""
        return self.directory / "submitting.lock"

    @property
    def cancel_path(self) -> Path:
        """The file whose existence cancels the job. It contains the name of the user who cancelled."""
        return self.directory / "cancel"

    @property
    def reserve_path(self) -> Path:
        """A padding file. On a full disk, deleting it frees enough space to write the error status."""
        return self.directory / "reserve"

    @property
    def demand_path(self) -> Path:
        """The file that a waiting page touches at each poll. Only an on-demand job has one."""
        return self.directory / "demand"

    @property
    def demand_age_s(self) -> float | None:
        """The time since a page last polled the job, or None if it is not an on-demand job."""
        with suppress(FileNotFoundError):
            return time.time() - self.demand_path.stat().st_mtime
        return None

    @property
    def is_stored(self) -> bool:
        return path_exists(self.directory)

    @cached_property
    def request(self) -> JobRequest:
        return read_record(self.request_path, JobRequest)

    @property
    def process(self) -> LocalProcess | SlurmProcess | None:
        """The job's process, or None before it is launched."""
        if not path_exists(self.process_path):
            return None
        if "slurm_id" in read_json(self.process_path):
            return read_record(self.process_path, SlurmProcess)
        return read_record(self.process_path, LocalProcess)

    def get_lock(self, library: Library) -> FileLock:
        """Return the lock to hold while the job is submitted or removed."""
        return library.get_lock(f"job-{self.key}")

    def get_status(self) -> JobStatus:
        """Return the stored status, corrected for a process that died without updating it."""
        status = self.read_status()
        if not status.is_active or is_locked(self.submit_lock_path) or is_locked(self.alive_lock_path):
            return status
        process = self.process
        if process and not path_exists(self.cancel_path) and process.is_alive():
            if isinstance(process, SlurmProcess):
                status.state = "queued"
                return PendingSlurmStatus(**msgspec.structs.asdict(status), reason=process.get_pending_reason())
            return status
        # The job may have finished or been resubmitted since the first read.
        status = self.read_status()
        if status.is_active and not is_locked(self.submit_lock_path) and self.process == process:
            if path_exists(self.cancel_path):
                status.state, status.error = "cancelled", self.get_cancel_message()
            else:
                status.state, status.error = "failed", self._describe_death(process, status.state != "starting")
        return status

    def _describe_death(self, process: LocalProcess | SlurmProcess | None, has_started: bool) -> str:
        """Return the error of a job whose process ended without a final status."""
        if isinstance(process, SlurmProcess) and process.entry_point is None:
            return OLDER_VERSION_MESSAGE
        if cause := find_kill_cause(self._read_slurm_log()):
            return f"Slurm stopped the job ({cause}). Start it again; a fit resumes from its last checkpoint."
        if has_started:
            return KILLED_MESSAGE
        if last_error := find_last_error(self.read_log()):
            return f"The job's process failed at start-up: {last_error}"
        has_no_log = isinstance(process, SlurmProcess) and not path_exists(process.get_log_path(self.directory))
        return NO_SLURM_LOG_MESSAGE if has_no_log else KILLED_MESSAGE

    def get_cancel_message(self) -> str | None:
        """Return a sentence that says who cancelled the job, or None if that is unknown."""
        user = ""
        with suppress(FileNotFoundError):  # the job is being resubmitted
            user = self.cancel_path.read_text(encoding="utf-8")
        return f"Cancelled by {user}." if user else None

    def read_status(self) -> JobStatus:
        """Return the status as it is stored. Use `get_status` to detect a dead process too."""
        return read_record(self.status_path, JobStatus)

    def write_status(self, status: JobStatus) -> None:
        write_record(self.status_path, status)

    def read_log(self) -> str:
        """Return the end of the job's log, followed by the end of Slurm's."""
        return _read_tail(self.log_path) + remove_submitit_lines(self._read_slurm_log())

    def _read_slurm_log(self) -> str:
        process = self.process
        return _read_tail(process.get_log_path(self.directory)) if isinstance(process, SlurmProcess) else ""

    def cancel(self) -> None:
        """Stop the job if it is active. This is safe at any time, because results are written atomically."""
        if self.get_status().is_active:
            self.reserve_path.unlink(missing_ok=True)
            self.cancel_path.write_text(ACTING_USER.get(), encoding="utf-8")
            if process := self.process:
                process.stop()
            if self.request.kind != "task":  # these jobs stage gigabytes
                with suppress(Timeout, OSError), FileLock(self.alive_lock_path, timeout=EXIT_TIMEOUT_S):
                    time.sleep(0.05)  # the process releases its other locks meanwhile
                    remove_abandoned_staging(LibraryPaths(self.library_directory).datasets)

    def wait(self, poll_interval_s: float = 0.1) -> JobStatus:
        """Block until the job is no longer active, and return its final status."""
        while (status := self.get_status()).is_active:
            time.sleep(poll_interval_s)
        return status


def _read_tail(path: Path) -> str:
    """Return the last `LOG_TAIL_BYTES` of a log, which may not exist."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - LOG_TAIL_BYTES))
        return file.read().decode(errors="replace")
    return ""
