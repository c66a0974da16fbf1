"""Read-only libraries, killed exports, locales, CPU allocations, and files that Windows keeps open."""

import errno
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import anndata
import numpy as np
import pytest

from nichelens.dashboard.access.accounts import READ_ONLY_MESSAGE
from nichelens.data.core.filtered_arrays import open_filtered_arrays
from nichelens.data.library import Library
from nichelens.data.maintenance.overlay import open_overlay
from nichelens.data.runtime import cgroups, parallel
from nichelens.data.runtime.errors import NichelensError, format_error
from nichelens.data.store import atomic_io, temporary_paths
from nichelens.data.store.atomic_io import read_json, write_json
from nichelens.data.store.filesystem import list_directory, make_directory, walk_files
from nichelens.data.store.temporary_paths import create_temporary_path
from nichelens.models.running import run
from nichelens.models.tasks.colocalization import Colocalization
from tests.builders import simulate_striped_tissue
from tests.server.clients import add_accounts, create_client, get_page_text, post_action, run_command, sign_in


def list_file_states(directory):
    return {path: (path.stat().st_mtime_ns, path.stat().st_mode) for path in [directory, *directory.rglob("*")]}


@pytest.fixture
def snapshot(library, monkeypatch):
    """A read-only backup of a filtered dataset. Root ignores modes, so the fixture itself detects any write."""
    imported = simulate_striped_tissue(200)
    library.add_dataset(imported, "Tissue")
    median_count = int(np.median(imported.values.sum(axis=1)))
    assert run_command(library, f"filter Tissue --min-counts {median_count}").exit_code == 0
    add_accounts(library)
    for directory in library.paths.jobs, library.paths.locks, library.dataset("Tissue").paths.subsets:
        atomic_io.remove_directory(directory)
    library.directory.chmod(0o555)
    access = os.access
    monkeypatch.setattr(
        os,
        "access",
        lambda path, mode, **kwargs: (
            not (mode & os.W_OK and Path(path).is_relative_to(library.directory)) and access(path, mode, **kwargs)
        ),
    )
    file_states = list_file_states(library.directory)
    yield Library(library.directory)
    assert list_file_states(library.directory) == file_states


def test_read_only_library_is_listed_checked_and_exported(snapshot, tmp_path):
    assert "Tissue: spatial" in run_command(snapshot, "list").output
    assert run_command(snapshot, "check").output == "The library is intact.\n"
    assert "Would remove 0 results" in run_command(snapshot, "clean --dry-run").output
    assert run_command(snapshot, f"export Tissue {tmp_path}/out.h5ad").exit_code == 0
    dataset = snapshot.dataset("Tissue")
    assert 0 < dataset.n_cells < 200
    expected = simulate_striped_tissue(200).values.toarray()
    for matrix in open_filtered_arrays(dataset.directory, dataset.pass_mask).read_raw_matrices():
        np.testing.assert_array_equal(matrix.toarray(), expected[dataset.pass_mask.indices])
    np.testing.assert_array_equal(anndata.read_h5ad(tmp_path / "out.h5ad").X.toarray(), expected)


def test_writing_to_read_only_library_is_refused(snapshot, tmp_path):
    (tmp_path / "counts.csv").write_text("not read")
    for command in (
        f"add {tmp_path}/counts.csv --name New",
        "filter Tissue --min-counts 5",
        "analyze colocalization Tissue",
        "clean",
        "slurm --off",
        "account remove viewer",
    ):
        assert f"The library at {snapshot.directory} is read-only" in run_command(snapshot, command).output, command
    with pytest.raises(NichelensError, match="is read-only"):
        write_json(snapshot.dataset("Tissue").paths.deletion_time, None)


def test_read_only_library_is_explored_through_an_overlay(snapshot, tmp_path):
    with open_overlay(snapshot, tmp_path / "cache") as overlay:
        client = create_client(overlay, is_read_only=True)
        assert sign_in(client, "editor").status_code == 303
        result = run(Colocalization(), overlay.dataset("Tissue"))
        assert overlay.get_result(result.key)
        assert '"Read-only"' in get_page_text(client, "datasets?tab=storage")
        response = post_action(client, "begin-upload", {"size": 1})
        assert (response.status_code, response.json) == (403, {"error": READ_ONLY_MESSAGE})
        assert run_command(overlay, "check").output == "The library is intact.\n"
    assert list_directory(tmp_path / "cache") == []
    assert snapshot.get_result(result.key) is None


def test_next_export_removes_only_abandoned_temporary_files(tmp_path, monkeypatch):
    with subprocess.Popen(["true"]) as dead_process:
        pass
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: dead_process.pid)
        killed_file, killed_directory = (create_temporary_path(tmp_path / name) for name in ("a.h5ad", "r"))
        patch.setattr(temporary_paths, "HOST_TAG", "0" * 8)
        remote_file, old_remote_file = (create_temporary_path(tmp_path / "b.csv") for _ in range(2))
    active_file, user_file = create_temporary_path(tmp_path / "c.csv"), tmp_path / ".unfinished-thesis.docx"
    make_directory(killed_directory)
    for path in killed_file, killed_directory / "cells.csv", remote_file, old_remote_file, active_file, user_file:
        path.touch()
    for path in old_remote_file, user_file:
        os.utime(path, (0, time.time() - 2 * 24 * 3600))
    write_json(tmp_path / "next.json", 1)
    assert set(walk_files(tmp_path)) == {remote_file, active_file, user_file, tmp_path / "next.json"}


def test_check_passes_with_ascii_locale_and_non_ascii_path(tmp_path):
    library = Library(tmp_path / "Bibliothèque")
    library.add_dataset(simulate_striped_tissue(50), "Tissue")
    script = """
import sys
from pathlib import Path
from nichelens.data.library import Library
from nichelens.data.maintenance.integrity import find_corrupt_entries
from nichelens.data.store.filesystem import path_exists

library = Library(sys.argv[1])
dataset = library.dataset("Tissue")
print(sys.getfilesystemencoding(), list(find_corrupt_entries(library, verify_checksums=True)), len(dataset.cell_ids))
path_exists(Path("linked-\\xe9.tif"))
"""
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", script, library.directory]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert process.stdout == "ascii [] 50\n"
    assert "PYTHONUTF8=1" in process.stderr  # a stored path that cannot be encoded is not reported as missing


def test_library_path_need_not_be_valid_utf8(tmp_path):
    library = Library(tmp_path / os.fsdecode(b"latin-\xe9"))
    imported = simulate_striped_tissue(50)
    dataset = library.add_dataset(imported, "Tissue")
    assert list(dataset.cell_ids) == list(imported.cell_ids)
    assert all(len(column.series) == 50 for column in dataset.columns.values())


@pytest.mark.parametrize(
    ("files", "slurm_cpus", "expected"),
    [
        ({}, "", 16),
        ({}, "3", 3),
        ({"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, "", 3),
        ({"cpu,cpuacct/job/cpu.cfs_quota_us": "50000", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"}, "4", 1),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, "64", 16),
    ],
)
def test_cpu_count_follows_allocation(tmp_path, monkeypatch, files, slurm_cpus, expected):
    for name, text in {**files, "membership": "3:cpu,cpuacct:/job\n0::/job/step"}.items():
        make_directory((tmp_path / name).parent)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm_cpus)
    assert parallel.count_allocated_cpus() == expected


def test_overlapping_parallel_maps_restore_the_blas_thread_count(monkeypatch):
    thread_count, first_started, second_started = 4, threading.Event(), threading.Event()

    @contextmanager
    def limit_threads(limit, _):
        """Simulate a process-wide limit, because the tests' BLAS always has one thread."""
        nonlocal thread_count
        previous_count, thread_count = thread_count, limit
        yield
        thread_count = previous_count

    def run_first(_):
        first_started.set()
        assert second_started.wait(10)

    def run_second(_):
        second_started.set()
        first_map.result(10)
        return thread_count

    monkeypatch.setattr(parallel, "threadpool_limits", limit_threads)
    with ThreadPoolExecutor(1) as pool:
        first_map = pool.submit(parallel.parallel_map, run_first, range(2))
        assert first_started.wait(10)
        assert parallel.parallel_map(run_second, range(2)) == [1, 1]
    assert thread_count == 4


def test_write_and_read_wait_for_file_that_is_briefly_in_use(tmp_path, monkeypatch):
    """Windows refuses to replace a file that is open, and to open one that is being replaced."""

    def fail_twice(function):
        errors = [PermissionError(errno.EACCES, "Access is denied") for _ in range(2)]

        def raise_or_call(*args):
            if errors:
                raise errors.pop()
            return function(*args)

        return raise_or_call

    monkeypatch.setattr(atomic_io, "IN_USE_TIMEOUT_S", 5)
    for name in "replace", "read_bytes":
        monkeypatch.setattr(Path, name, fail_twice(getattr(Path, name)))
    write_json(tmp_path / "status.json", "running")
    assert read_json(tmp_path / "status.json") == "running"

    error = PermissionError(errno.EACCES, "Access is denied", "datasets/a")
    error.winerror = 5
    assert "stop the server" in format_error(error)
