"""Submitting, running, cancelling and pruning local jobs."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pytest
from msgspec import to_builtins

from nichelens.data.editing.columns import add_column
from nichelens.data.maintenance.housekeeping import remove_orphaned_files
from nichelens.data.runtime import cgroups, memory
from nichelens.data.runtime.acting_user import ACTING_USER
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.store.atomic_io import write_json
from nichelens.data.store.json_records import write_record
from nichelens.models.jobs import queue
from nichelens.models.jobs.job import KILLED_MESSAGE, Job
from nichelens.models.jobs.launchers.local import LocalProcess
from nichelens.models.jobs.queue import find_task_job, list_jobs, submit_task
from nichelens.models.jobs.records import JobRequest, JobStatus
from nichelens.models.running import get_cached_result, run
from nichelens.models.tasks.clusters import Clusters
from tests.jobs.probes import PROBE_FILE, ProbeTask, list_started_probes, release_probe, wait_until

SUBMITTER_SCRIPT = """
import sys, time
from nichelens.data.library import Library
from nichelens.models.jobs.queue import submit_task
from tests.jobs.probes import ProbeTask
print(submit_task(ProbeTask(block_at="running"), Library(sys.argv[1]).dataset("Tissue")).key, flush=True)
time.sleep(600)
"""


def list_result_keys(library):
    return sorted(path.name for path in library.paths.results.iterdir())


def test_job_reports_progress_and_survives_its_submitter(library, tissue):
    command = [sys.executable, "-c", SUBMITTER_SCRIPT, library.directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as submitter:
        key = submitter.stdout.readline().strip()
        for process in *psutil.Process(submitter.pid).children(recursive=True), submitter:
            process.kill()
    wait_until(list_started_probes)
    job = find_task_job(ProbeTask(block_at="running"), tissue)
    status = job.get_status()
    assert (job.key, status.state, status.stage, status.fraction) == (key, "running", "Halfway", 0.5)
    assert status.losses == {"Probe": [2.0]}
    assert status.remaining_s > 0
    assert "A note for the log." in job.read_log()

    release_probe()
    output_key = job.wait().output_key
    result = library.dataset("Tissue").get_current_result("probe")
    assert result.key == output_key == get_cached_result(ProbeTask(block_at="running"), tissue).key
    assert np.array_equal(result.table()["total"], tissue.sparse_layer().by_cell.toarray().sum(axis=1))


def test_concurrent_identical_requests_share_one_job(library, tissue):
    with ThreadPoolExecutor(5) as pool:
        jobs = list(pool.map(lambda _: submit_task(ProbeTask(block_at="running"), tissue), range(5)))
    assert len({job.process for job in jobs}) == len(list_jobs(library)) == 1
    release_probe()
    assert jobs[0].wait().state == "done"
    run(ProbeTask(block_at="running"), tissue)
    assert list_started_probes() == ["a"]


def test_same_parameters_on_changed_input_give_another_job(library, tissue):
    task = ProbeTask(column="score", block_at="running")
    original_dataset = add_column(tissue, "score", pd.Series(np.zeros(400)))
    job = submit_task(task, original_dataset)
    edited_dataset = add_column(tissue, "score", pd.Series(np.ones(400)), replace=True)
    assert find_task_job(task, edited_dataset) is None
    assert find_task_job(task, original_dataset).key == job.key


def test_job_is_found_after_its_dependencies_are_computed(library, tissue):
    task = ProbeTask(needs_clusters=True, block_at="running")
    job = submit_task(task, tissue)
    assert find_task_job(task, tissue).key == job.key
    wait_until(list_started_probes)
    clustered_dataset = library.dataset("Tissue")
    assert not task.get_dependencies(clustered_dataset)
    assert find_task_job(task, clustered_dataset).key == submit_task(task, clustered_dataset).key == job.key

    other_clusters = run(Clusters(seed=1), clustered_dataset, replace_current=False)
    assert find_task_job(task, clustered_dataset.with_results({"clusters": other_clusters.key})) is None


def test_fits_run_one_at_a_time_in_order_and_do_not_block_analyses(tissue):
    jobs = {tag: submit_task(ProbeTask(tag=tag, block_at="running"), tissue) for tag in "abcd"}
    wait_until(lambda: list_started_probes() and all(jobs[tag].get_status().state == "queued" for tag in "bcd"))
    assert submit_task(ProbeTask(tag="quick", queue_name="analysis"), tissue).wait().state == "done"
    assert list_started_probes() == ["a", "quick"]

    psutil.Process(jobs["b"].process.pid).kill()  # a dead job must not block later ones
    for tag in "dca":
        release_probe(tag)
    assert [job.wait().state for job in jobs.values()] == ["done", "failed", "done", "done"]
    assert list_started_probes() == ["a", "quick", "c", "d"]


@pytest.mark.parametrize("stop_method", ["cancel", "cancel from another machine", "kill"])
def test_job_stopped_during_write_leaves_no_output_and_can_rerun(library, tissue, stop_method):
    task = ProbeTask(block_at="writing")
    job = submit_task(task, tissue)
    wait_until(lambda: list_started_probes("writing"))
    if stop_method == "kill":
        psutil.Process(job.process.pid).kill()
    else:
        if stop_method != "cancel":
            write_json(job.process_path, to_builtins(job.process) | {"host": "another machine"})
        with ACTING_USER.set("editor"):
            job.cancel()
    status = job.wait()
    assert (status.state, status.error) == (
        ("failed", KILLED_MESSAGE) if stop_method == "kill" else ("cancelled", "Cancelled by editor.")
    )
    assert get_cached_result(task, tissue) is None
    assert library.dataset("Tissue").manifest.current_results == {}
    wait_until(lambda: remove_orphaned_files(library) or list_result_keys(library) == [])

    release_probe()
    rerun_status = submit_task(task, tissue).wait()
    assert (library.get_result(rerun_status.output_key).directory / PROBE_FILE).read_text() == "complete"


def test_job_stopped_before_start_reports_final_state(tissue):
    killed_job, cancelled_job = submit_task(ProbeTask(tag="a"), tissue), submit_task(ProbeTask(tag="b"), tissue)
    psutil.Process(killed_job.process.pid).kill()
    cancelled_job.cancel()
    assert (killed_job.wait().error, cancelled_job.wait().state) == (KILLED_MESSAGE, "cancelled")


def test_stop_ignores_process_with_reused_pid():
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE, text=True) as other_process:
        stale_process = LocalProcess(socket.gethostname(), other_process.pid, time.time() - 3600)
        assert not stale_process.is_alive()
        stale_process.stop()
        other_process.communicate("\n")
    assert other_process.returncode == 0


@pytest.mark.parametrize(
    ("failure", "error"), [("user error", "Use other input."), ("bug", "Unexpected error: ZeroDivisionError: a bug")]
)
def test_failed_job_reports_its_error(library, tissue, failure, error):
    job = submit_task(ProbeTask(failure=failure), tissue)
    assert (job.wait().state, job.get_status().error) == ("failed", error)
    assert ("Traceback" in job.read_log()) == (failure == "bug")
    assert list_result_keys(library) == []


def test_invalid_input_is_rejected_before_submission(library, tissue):
    with pytest.raises(NichelensError, match="no column 'absent'"):
        submit_task(ProbeTask(column="absent"), tissue)
    assert list_jobs(library) == []


@pytest.mark.parametrize("start_task", [submit_task, run])
def test_task_over_memory_limit_is_rejected_with_estimate(library, tissue, monkeypatch, start_task):
    monkeypatch.setenv("NICHELENS_MEMORY_GB", "8")
    with pytest.raises(
        NichelensError, match=r"Probe on Tissue needs about 12\.5 GB of memory, but the limit is 8\.0 GB"
    ):
        start_task(ProbeTask(memory_gb=12.5), tissue)
    assert list_jobs(library) == list_started_probes() == []


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups exist only on Linux")
def test_memory_limit_uses_lower_cgroup_limit(tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    monkeypatch.setattr(cgroups, "CGROUP_ROOT", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.get_memory_limit_bytes() == psutil.virtual_memory().total
    for name in "memory.max", "memory/memory.limit_in_bytes":
        (tmp_path / name).write_text("123456789\n")
    assert memory.get_memory_limit_bytes() == 123456789


def test_finished_jobs_are_pruned_and_corrupt_job_can_be_resubmitted(library, tissue, monkeypatch):
    monkeypatch.setattr(queue, "MAX_FINISHED_JOBS", 3)
    for age_s in range(6):
        old_job = Job(library.paths.jobs / compute_digest(age_s))
        old_job.directory.mkdir()
        write_record(old_job.request_path, JobRequest("task", f"Old {age_s}", "fit", {}, submitted_at=100 - age_s))
        old_job.write_status(JobStatus("done"))
    corrupt_directory = library.paths.jobs / ProbeTask().compute_key(tissue)
    corrupt_directory.mkdir()
    (corrupt_directory / "request.json").write_text("{")
    assert submit_task(ProbeTask(), tissue).wait().state == "done"
    assert [job.request.title for job, _ in list_jobs(library)] == ["Old 2", "Old 1", "Old 0", "Probe: Tissue"]
