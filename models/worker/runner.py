"""The main program of a job: `python -m nichelens.models.worker.runner JOB_DIRECTORY`."""

import io
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import psutil
from filelock import FileLock

from nichelens.data.library import Library
from nichelens.data.runtime.acting_user import ACTING_USER
from nichelens.data.runtime.errors import NichelensError, format_error
from nichelens.data.runtime.parallel import limit_native_threads
from nichelens.data.runtime.progress import RESUMING_MESSAGE, Progress, ProgressUpdate
from nichelens.data.store.filesystem import path_exists
from nichelens.data.store.permissions import get_umask
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.launchers.slurm import is_running_on_slurm
from nichelens.models.jobs.queue import load_requested_task
from nichelens.models.jobs.records import JobQueueName, JobState, JobStatus
from nichelens.models.running import run
from nichelens.models.worker.slots import acquire_slot
from nichelens.models.worker.slurm_helpers import distribute_parts

NICENESS: dict[JobQueueName, int] = {"fit": 10, "analysis": 5, "attachment": 5}  # keeps pages responsive
OOM_SCORE_ADJUSTMENT = 500  # when memory runs out, Linux should kill a job rather than the server
STATUS_WRITE_INTERVAL_S = 0.25
CANCEL_POLL_INTERVAL_S = 0.25


class JobRunner:
    """Execute one job in the calling process, keep its status file up to date, and exit the process at the end."""

    def __init__(self, library: Library, job: Job) -> None:
        self._library = library
        self._job = job
        self._is_on_slurm = is_running_on_slurm(job.directory)
        self._status = JobStatus(state="queued")
        self._status_lock = threading.Lock()
        self._status_written_at = 0.0
        self._is_resuming = False

    def run(self) -> None:
        with FileLock(self._job.alive_lock_path):
            if not self._job.read_status().is_active:
                return  # another process has already finished this job
            threading.Thread(target=self._watch_for_cancel, daemon=True).start()
            try:
                self._record_progress(ProgressUpdate(self._status.stage, 0.0))
                with nullcontext() if self._is_on_slurm else acquire_slot(self._library, self._job):
                    self._status.state, self._status.started_at = "running", time.time()
                    self._record_progress(ProgressUpdate("Starting", 0.0))
                    self._status.output_key = self._execute_request()
                    self._exit_with_state("done")
            except Exception as error:
                self._job.reserve_path.unlink(missing_ok=True)
                if not isinstance(error, NichelensError):
                    _write_log(traceback.format_exc())
                self._exit_with_state("failed", format_error(error))

    def _execute_request(self) -> str:
        """Return the id of the dataset that was imported or attached to, or the key of the task's result."""
        request = self._job.request
        ACTING_USER.set(request.user)
        progress = Progress(self._record_progress)
        if import_arguments := request.import_arguments:
            from nichelens.models.ingestion.import_job import run_import  # the readers are slow to import

            return run_import(self._library, import_arguments, progress).id
        if attach_arguments := request.attach_arguments:
            from nichelens.models.ingestion.attach_job import run_attachment

            return run_attachment(self._library, attach_arguments, progress).id
        if self._is_on_slurm:
            partition_work = partial(distribute_parts, self._library, self._job)
            progress = Progress(self._record_progress, partition_work=partition_work)
        task, dataset = load_requested_task(self._library, self._job)
        assert request.task_arguments is not None
        return run(task, dataset, progress, replace_current=request.task_arguments.replace_current).key

    def _record_progress(self, update: ProgressUpdate) -> None:
        with self._status_lock:
            status = self._status
            is_new_stage = update.stage != status.stage
            if update.note or is_new_stage:
                _write_log(update.note or update.stage)
            status.stage, status.fraction = update.stage, max(status.fraction, update.fraction)
            if self._is_resuming:  # the first update after the message gives the checkpoint's progress
                status.resumed_fraction = status.fraction
            self._is_resuming = update.note == RESUMING_MESSAGE
            if update.loss is not None:
                status.losses.setdefault(update.stage, []).append(round(update.loss, 5))
            if is_new_stage or time.monotonic() - self._status_written_at > STATUS_WRITE_INTERVAL_S:
                self._status_written_at = time.monotonic()
                self._job.write_status(status)

    def _watch_for_cancel(self) -> None:
        while True:
            with suppress(OSError):  # a transient error of a network file system must not stop the job
                if not self._job.is_stored:  # the job or the library was removed
                    os._exit(1)
                if path_exists(self._job.cancel_path):
                    self._exit_with_state("cancelled", self._job.get_cancel_message())
            time.sleep(CANCEL_POLL_INTERVAL_S)

    def _exit_with_state(self, state: JobState, error: str | None = None) -> None:
        """Write the final status, kill the child processes and exit. Any thread may call this."""
        with self._status_lock:
            try:
                self._job.reserve_path.unlink(missing_ok=True)
                self._status.state, self._status.error, self._status.ended_at = state, error, time.time()
                _write_log(error or state.capitalize())
                self._job.write_status(self._status)
                for child in psutil.Process().children(recursive=True):
                    child.kill()
            finally:
                os._exit(0)


def _write_log(message: str) -> None:
    with suppress(OSError):  # the disk may be full
        print(time.strftime("%H:%M:%S"), message, flush=True)


def _lower_priority(niceness: int) -> None:
    os.nice(niceness)
    # With autogrouping, Linux divides CPU time between sessions first, and this process leads a separate session.
    for setting, value in ("autogroup", niceness), ("oom_score_adj", OOM_SCORE_ADJUSTMENT):
        with suppress(OSError):
            Path("/proc/self", setting).write_text(str(value))


def _redirect_output(log_path: Path) -> None:
    with log_path.open("ab") as log_file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log_file.fileno(), stream.fileno())


def main(job_directory: Path) -> None:
    job = Job(job_directory)
    os.umask(get_umask(job.library_directory))
    limit_native_threads()
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # the log is read as UTF-8, whatever the locale
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if is_running_on_slurm(job_directory):
        _redirect_output(job.log_path)
        # submitit ignores SIGTERM, with which Slurm stops a job. Exiting is safe, because the checkpoint is on disk.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    elif hasattr(os, "nice"):
        _lower_priority(NICENESS[job.request.queue_name])
    JobRunner(Library(job.library_directory), job).run()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
