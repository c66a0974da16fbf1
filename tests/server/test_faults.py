"""Fault injection: after a crash, a full disk or a corrupt file, stored data still opens and the error is clear."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from nichelens.data.export.h5ad import write_h5ad
from nichelens.data.library import FORMAT_VERSION, Library
from nichelens.data.maintenance.housekeeping import remove_orphaned_files
from nichelens.data.maintenance.integrity import find_corrupt_entries
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.runtime.errors import NichelensError, format_error
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.store.atomic_io import STAGING_PREFIX
from nichelens.data.stories import Story, StoryStore
from nichelens.models.ingestion.import_job import submit_import
from nichelens.models.jobs.job import KILLED_MESSAGE
from nichelens.models.jobs.queue import find_task_job, submit_task
from nichelens.models.running import get_cached_result, run
from nichelens.models.tasks.clusters import Clusters
from tests.browser import run_server
from tests.builders import simulate_striped_tissue
from tests.jobs.probes import PROBE_FILE, ProbeTask, list_started_probes, release_probe, wait_until
from tests.server.clients import create_client, create_session, get_page_text, post_action, run_command
from tests.server.crash_injection import run_workload

CONCURRENT_WRITER_SCRIPT = """
import sys
import pandas as pd
from nichelens.data.editing.columns import add_column
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.stories import Pin, StoryStore
from nichelens.models.running import run
from tests.builders import simulate_striped_tissue
from tests.jobs.probes import ProbeTask

library, name = Library(sys.argv[1]), sys.argv[2]
dataset = library.dataset("Tissue")
print(flush=True)
input()  # a barrier, so that both writers start together
try:
    library.add_dataset(simulate_striped_tissue(300), "Contested")
except NichelensError as error:
    print(error)
run(ProbeTask(), dataset)
for index in range(15):
    add_column(dataset, f"{name} {index}", pd.Series(index, range(400)))
    StoryStore(library).update_story("0" * 20, lambda story: story.pins.append(Pin(f"{name} {index}", "explore")))
"""


def compute_content_digests(library):
    """Return a digest of each dataset, column, current probe result and story, by name."""
    digests = {}
    for dataset in library.list_datasets():
        digests[dataset.name] = compute_digest(dataset.sparse_layer().by_gene.toarray(), dataset.layout().positions)
        for name, column in dataset.columns.items():
            digests[f"{dataset.name}/{name}"] = compute_digest(column.series.astype(str).tolist())
        if result := dataset.get_current_result("probe"):
            digests[result.key] = compute_digest(result.table().to_numpy(), (result.directory / PROBE_FILE).read_text())
    return digests | {story.title: story.pins[0].result_keys[0] for story in StoryStore(library).list_stories()}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kill_at_every_write_leaves_library_consistent(library, tissue, tmp_path):
    run(ProbeTask(tag="old"), tissue)
    initial_digests = compute_content_digests(library)
    subprocess.run([sys.executable, "-m", "tests.server.crash_injection", library.directory], check=True)
    *crashed_libraries, finished_library = map(Library, sorted(tmp_path.glob("crash-*")))
    final_digests, observed_states = compute_content_digests(finished_library), set()
    assert len(crashed_libraries) > 40
    for crashed_library in crashed_libraries:
        digests = compute_content_digests(crashed_library)
        observed_states.add(tuple(digests))
        assert initial_digests.keys() & final_digests.keys() <= digests.keys()
        assert digests.items() <= (initial_digests | final_digests).items()
        assert get_cached_result(ProbeTask(tag="old"), crashed_library.dataset("Tissue"))
        assert not list(find_corrupt_entries(crashed_library, verify_checksums=True))
        run_workload(crashed_library)
        assert compute_content_digests(crashed_library) == final_digests
        assert not [path for path in crashed_library.directory.rglob(STAGING_PREFIX + "*") if path.is_dir()]
    assert len(observed_states) == 4  # the kills happened in every step of the workload


def test_killed_import_job_is_atomic(library, tissue, tmp_path):
    write_h5ad(tissue, tmp_path / "tissue.h5ad")
    rng = random.Random(0)
    for stage in "Reading", "Storing", None:
        job = submit_import(library, [str(tmp_path / "tissue.h5ad")], ImportOptions(), f"At {stage}", "", [tmp_path])
        if stage:
            process = psutil.Process(job.process.pid)
            wait_until(lambda: stage in job.read_log(), poll_interval_s=0.002)  # noqa: B023
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
        status, digests = job.wait(), compute_content_digests(library)
        assert status.state == "done" or (stage and status.error == KILLED_MESSAGE)
        assert digests.get(f"At {stage}") in (
            [digests["Tissue"]] if status.state == "done" else [digests["Tissue"], None]
        )
    assert not list(find_corrupt_entries(library, verify_checksums=True))


def test_jobs_survive_killed_server_and_appear_after_restart(library, tissue):
    tasks = [ProbeTask(tag=stage, block_at=stage) for stage in ("running", "writing")]
    with run_server(library) as url:  # the server gets SIGKILL at the end of the block
        for task in tasks:
            request = {"task": "probe", "parameters": task.parameters, "dataset": tissue.id}
            post_action(create_session(url), "run-task", request, root=url)
        wait_until(lambda: list_started_probes() and find_task_job(tasks[1], tissue).get_status().state == "queued")
    release_probe("running")
    wait_until(lambda: "writing" in list_started_probes("writing"))
    with run_server(library) as url:  # its start-up cleanup must not remove the unfinished write
        page_text = get_page_text(create_session(url), "train?tab=jobs", url)
        assert '"Done"' in page_text
        assert '"Running"' in page_text
    release_probe("writing")
    for task in tasks:
        assert find_task_job(task, tissue).wait().output_key == get_cached_result(task, tissue).key


@pytest.fixture
def small_disk(tmp_path):
    (mount_point := tmp_path / "disk").mkdir()
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", mount_point]
    if not shutil.which("mount") or subprocess.run(mount_command, capture_output=True, check=False).returncode:
        pytest.skip("mounting a tmpfs needs root on Linux")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def fill_disk(path):
    with path.open("wb", buffering=0) as file, pytest.raises(OSError, match="No space"):  # noqa: PT012
        while True:
            file.write(bytes(4096))


def test_full_disk_gives_clear_errors_and_preserves_library(tissue, small_disk, tmp_path):
    library = Library(shutil.copytree(tissue.library.directory, small_disk / "library"))
    tissue = library.dataset("Tissue")
    run(ProbeTask(), tissue)
    run(Clusters(), tissue)
    expected_digests = compute_content_digests(library)
    write_h5ad(tissue, tmp_path / "tissue.h5ad")
    assert "The disk is full" in submit_task(ProbeTask(padding_mb=20), tissue).wait().error

    with run_server(library) as url:
        job = submit_task(ProbeTask(tag="late", block_at="running"), tissue)
        wait_until(lambda: "late" in list_started_probes())
        fill_disk(small_disk / "filler")
        assert "Type 0" in get_page_text(create_session(url), "explore?view=tissue", url)
        assert "nearly full" in get_page_text(create_session(url), "datasets?tab=storage", url)
        for arguments in f"add {tmp_path}/tissue.h5ad --name Other", f"export Tissue {small_disk}/out.h5ad":
            command_result = run_command(library, arguments)
            assert (command_result.exit_code, "The disk is full" in command_result.output) == (1, True), (
                command_result.output
            )
        release_probe("late")
        assert "The disk is full" in job.wait().error
    assert compute_content_digests(library) == expected_digests
    assert not list(find_corrupt_entries(library, verify_checksums=True))
    fill_disk(small_disk / "more")
    assert "Tissue" in get_page_text(create_client(library), "datasets")  # a new server still starts
    (small_disk / "filler").unlink()
    assert submit_task(ProbeTask(tag="late", block_at="running"), tissue).wait().state == "done"


def test_quota_error_at_fsync_leaves_library_unchanged(library, tissue, monkeypatch):
    """Network file systems and quotas may report the error only when the data is flushed."""

    def raise_quota_error(descriptor):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    expected_state = sorted(library.directory.glob("[dr]*/**/*")), compute_content_digests(library)
    monkeypatch.setattr(os, "fsync", raise_quota_error)
    for write in lambda: library.add_dataset(simulate_striped_tissue(50), "Other"), lambda: run(ProbeTask(), tissue):
        with pytest.raises(OSError, match="quota") as exception_info:
            write()
        assert "The disk is full" in format_error(exception_info.value)
    assert (sorted(library.directory.glob("[dr]*/**/*")), compute_content_digests(library)) == expected_state


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-20])


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-10] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("corrupt_file", [truncate_file, flip_bit, Path.unlink])
@pytest.mark.parametrize("name", ["result.json", "cells.parquet"])
def test_corrupt_result_is_reported_ignored_and_recomputed(library, tissue, corrupt_file, name):
    clusters = run(Clusters(), tissue)
    table, client = clusters.table("cells"), create_client(library)
    assert "damaged" not in get_page_text(client, "train")
    corrupt_file(clusters.directory / name)

    assert set(library.dataset("Tissue").columns) == {"sample", "cell_type"}
    assert "A result is damaged" in get_page_text(client, "train")
    assert f"{name}). Restore it from a backup, or run it again" in get_page_text(client, "datasets?tab=storage")
    assert run_command(library, "check").exit_code == 1
    assert run(Clusters(), tissue).table("cells").equals(table)
    assert run_command(library, "check").output == "The library is intact.\n"


@pytest.mark.parametrize(("name", "corrupt_file"), [("dataset.json", truncate_file), ("by_gene_values.npy", flip_bit)])
def test_corrupt_dataset_is_reported_and_others_still_open(library, tissue, name, corrupt_file):
    corrupt_dataset = library.add_dataset(simulate_striped_tissue(50), "Corrupt")
    corrupt_file(corrupt_dataset.directory / name)
    assert "Tissue" in get_page_text(create_client(library), "datasets")
    assert run(ProbeTask(), library.dataset("Tissue"))
    command_result = run_command(library, "check")
    assert command_result.exit_code == 1
    assert corrupt_dataset.id in command_result.output
    assert "Restore it from a backup" in command_result.output

    assert run_command(library, "check --repair").exit_code == 0
    assert [dataset.name for dataset in library.list_datasets()] == ["Tissue"]
    assert next(library.paths.quarantine.glob("*/positions.npy")).exists()


def test_corrupt_cache_does_not_prevent_server_start(library, tissue, caplog):
    library.paths.cache.mkdir()
    (library.paths.cache / "cache.db").write_text("not a database" * 100)
    assert "Tissue" in get_page_text(create_client(library), "datasets")
    assert "It is safe to delete" in caplog.text


def test_truncated_matrix_error_names_the_file(library, tissue):
    truncate_file(tissue.directory / "by_cell_values.npy")
    with pytest.raises(NichelensError, match=r"by_cell_values\.npy is missing or damaged.*Restore it from a backup"):
        run(ProbeTask(), tissue)


def test_concurrent_processes_do_not_overwrite_each_other(library, tissue):
    StoryStore(library).save_story(Story("Shared", id="0" * 20))
    pipe_options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = [
        subprocess.Popen([sys.executable, "-c", CONCURRENT_WRITER_SCRIPT, library.directory, name], **pipe_options)
        for name in "AB"
    ]
    for process in writers:
        process.stdout.readline()
    for process in writers:
        print(file=process.stdin, flush=True)
    while any(process.poll() is None for process in writers):
        remove_orphaned_files(library)  # simulates a server that starts concurrently
        time.sleep(0.01)
    outputs = sorted(process.communicate()[0] for process in writers)

    assert [process.returncode for process in writers] == [0, 0]
    assert outputs == ["", "The library already has a dataset named 'Contested'. Choose another name.\n"]
    expected_names, dataset = {f"{name} {index}" for name in "AB" for index in range(15)}, library.dataset("Tissue")
    assert expected_names <= set(dataset.columns)
    assert np.all(dataset.get_column("B 7").numeric_values == 7)
    assert {pin.title for pin in StoryStore(library).get_story("0" * 20).pins} == expected_names
    assert (list_started_probes(), len(library.list_datasets())) == (["a"], 2)


def test_newer_library_format_is_rejected_and_not_modified(library, tissue):
    library.paths.marker.write_text(json.dumps({"format": FORMAT_VERSION + 1}))
    expected_mtimes_ns = {path: path.stat().st_mtime_ns for path in library.directory.rglob("*")}
    for arguments in "list", "serve --port 0 --no-browser", "clean --older-than 0", "check --repair":
        command_result = run_command(library, arguments)
        assert (command_result.exit_code, "Upgrade Nichelens to open it." in command_result.output) == (1, True)
    assert {path: path.stat().st_mtime_ns for path in library.directory.rglob("*")} == expected_mtimes_ns
