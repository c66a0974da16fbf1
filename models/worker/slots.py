"""Limit the number of local jobs that run at once, and start them in the order of submission.

A slot is a file lock in the library, so the operating system releases it when its holder dies.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import Timeout

from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.jobs.demand import ABANDON_TIMEOUT_S, drop_abandoned_jobs
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.launchers.slurm import SlurmProcess
from nichelens.models.jobs.queue import list_jobs
from nichelens.models.jobs.records import JobQueueName

SLOT_COUNTS: dict[JobQueueName, int] = {"fit": 1, "analysis": 2, "attachment": 2}  # one fit already uses every core
POLL_INTERVAL_S = 0.25


@contextmanager
def acquire_slot(library: Library, job: Job) -> Iterator[None]:
    """Wait until the earlier jobs in the queue of `job` have started, then hold a free slot for the block."""
    queue_name = job.request.queue_name
    queue_jobs = [
        other_job
        for other_job, status in list_jobs(library)
        if status.is_active and other_job.request.queue_name == queue_name
    ]

    def wait_one_interval() -> None:
        # An abandoned job may finish and fill the cache, but only while it neither waits nor makes another job wait.
        for candidates in [job], queue_jobs:
            drop_abandoned_jobs(library, candidates, ABANDON_TIMEOUT_S)
        time.sleep(POLL_INTERVAL_S)

    for other_job in queue_jobs:
        while other_job.request.submitted_at < job.request.submitted_at and _is_waiting_locally(other_job):
            wait_one_interval()
    while True:
        for slot_index in range(SLOT_COUNTS[queue_name]):
            try:
                slot_lock = library.get_lock(f"slot-{queue_name}-{slot_index}").acquire(timeout=0)
            except Timeout:
                continue
            with slot_lock:
                yield
            return
        wait_one_interval()


def _is_waiting_locally(job: Job) -> bool:
    """Return whether `job` still waits for a local slot. A resubmitted job has moved to the end of the queue."""
    with suppress(NichelensError, OSError):
        is_resubmitted = Job(job.directory).request.submitted_at != job.request.submitted_at
        if not is_resubmitted and not isinstance(job.process, SlurmProcess):
            return job.get_status().state in ("starting", "queued")
    return False
