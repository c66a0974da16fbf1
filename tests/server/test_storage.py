"""Removal of old results and orphaned files, from the Storage tab and the command line."""

import os
from datetime import datetime
from unittest.mock import patch

from nichelens.data.editing.trash import move_to_trash
from nichelens.data.maintenance.housekeeping import remove_orphaned_files
from nichelens.data.maintenance.stored_results import list_stored_results, remove_results
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.store.filesystem import get_directory_size
from nichelens.data.store.temporary_paths import UNFINISHED_PREFIX
from nichelens.data.stories import Pin, Story, StoryStore
from nichelens.models.jobs.queue import submit_task
from nichelens.models.running import run
from nichelens.models.tasks.cell_graph import CellGraph
from nichelens.models.tasks.clusters import Clusters
from tests.builders import simulate_striped_tissue
from tests.jobs.probes import ProbeOutput, ProbeTask, release_probe
from tests.server.clients import create_client, get_page_text, post_action, run_command


def run_clean(library, arguments):
    return run_command(library, f"clean {arguments}").output


def test_storage_tab_removes_only_unprotected_results(library, tissue):
    pinned_input = run(Clusters(seed=1), tissue)
    pinned_result = run(ProbeTask(needs_clusters=True), library.dataset("Tissue"))
    StoryStore(library).save_story(Story("Findings", [Pin("Totals", "explore", result_keys=[pinned_result.key])]))
    job_input = run(Clusters(seed=2), tissue)
    job = submit_task(ProbeTask(tag="job", needs_clusters=True, block_at="running"), library.dataset("Tissue"))
    old_result = run(ProbeTask(tag="old", padding_mb=3), tissue)
    current_results = run(ProbeTask(tag="new"), tissue), run(Clusters(seed=3), tissue)
    deleted_dataset = library.add_dataset(simulate_striped_tissue(50), "Deleted")
    deleted_dataset_result = run(ProbeTask(), deleted_dataset)
    move_to_trash(deleted_dataset)
    protected_keys = {
        result.key for result in (pinned_input, pinned_result, job_input, *current_results, deleted_dataset_result)
    }
    graph_keys = {result.key for result in list_stored_results(library) if result.task_name == CellGraph.name}
    assert len(remove_results(library, graph_keys, set())) == 3  # clusters do not protect their graph
    client = create_client(library)

    page_text = get_page_text(client, "datasets?tab=storage")
    assert "Remove 1 old result" in page_text
    assert "3.0 MB" in page_text
    assert "Remove 0 old results" in get_page_text(client, "datasets?tab=storage&age=1")
    response_body = post_action(client, "remove-results", [old_result.key, *protected_keys, "../datasets"]).json
    assert response_body["message"].startswith("Removed 1 of 8, 3.0 MB.")
    assert {result.key for result in list_stored_results(library)} == protected_keys
    assert library.get_result(old_result.key) is None
    release_probe("job")
    assert job.wait().state == "done"
    recomputed_result = run(ProbeTask(tag="old", padding_mb=3), tissue)
    assert len(ProbeOutput.from_result(recomputed_result).padding) == 3 * 10**6


def test_clean_removes_results_by_age(library, tissue):
    with patch("nichelens.data.core.outputs.datetime", now=lambda zone: datetime(2020, 1, 1, tzinfo=zone)):
        old_result = run(ProbeTask(tag="a", padding_mb=1), tissue)
    recent_result, _ = (run(ProbeTask(tag=tag, padding_mb=1), tissue) for tag in "bc")
    assert get_directory_size(library.directory) == sum(
        path.stat().st_size for path in library.directory.rglob("*") if path.is_file()
    )
    assert run_clean(library, "--dry-run").startswith("Would remove 1 result (1.0 MB). The library takes 3.")
    assert old_result.directory.exists()
    assert run_clean(library, "").startswith("Removed 1 result ")
    assert (old_result.directory.exists(), recent_result.directory.exists()) == (False, True)


def test_orphaned_files_are_removed_but_active_and_recent_ones_remain(library, tissue):
    abandoned_file, recent_file = (tissue.paths.columns / f"{UNFINISHED_PREFIX}{name}.parquet" for name in "ab")
    expired_checkpoint, resumable_checkpoint, active_checkpoint = (
        library.paths.checkpoints / compute_digest(index) for index in range(3)
    )
    for path in expired_checkpoint, resumable_checkpoint, active_checkpoint:
        path.mkdir(parents=True)
    abandoned_file.touch()
    recent_file.touch()
    for path in abandoned_file, expired_checkpoint, active_checkpoint:
        os.utime(path, (0, 0))
    with library.get_lock(active_checkpoint.name):
        remove_orphaned_files(library)
    assert [path.exists() for path in (abandoned_file, expired_checkpoint)] == [False, False]
    assert [path.exists() for path in (recent_file, resumable_checkpoint, active_checkpoint)] == [True, True, True]
