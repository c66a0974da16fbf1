"""A dataset cannot be deleted while a fit or a job depends on it."""

import pytest

from nichelens.models.jobs.job import Job
from nichelens.models.jobs.records import JobRequest, JobStatus
from nichelens.models.maintenance.dataset_usage import lock_datasets
from nichelens.models.tasks.locate import Locate
from tests.editing.helpers import perform_action, simulate_study


def test_reference_of_fit_cannot_be_deleted_after_rename(library, client, run_command, tissue):
    run_command("edit", "Tissue", "--name", "Cortex")
    assert "reference of a fit of 'Cells'" in run_command("delete", "Cortex", expect_failure=True)
    assert "reference of a fit of 'Cells'" in perform_action(client, "delete-dataset", tissue.id, tissue)["error"]
    assert len(library.list_datasets()) == 2


def test_references_of_release_fits_cannot_be_deleted(release_library, run_command):
    assert "'Query'" in run_command("delete", "Labelled", expect_failure=True)
    assert "'Paper distances'" in run_command("delete", "Tissue", expect_failure=True)
    run_command("delete", "Wide panel")


def test_discarding_fit_releases_reference_and_can_be_undone(library, run_command, tissue):
    run_command("edit", "Cells", "--discard-fit", "locate")
    run_command("edit", "Cells", "--description", "Unrelated")
    run_command("delete", "Tissue")
    run_command("restore", "Tissue")
    for _ in range(2):
        assert library.dataset("Cells").get_current_result("locate") is None
        run_command("undo", "Cells")
    assert library.dataset("Cells").get_current_result("locate")


def test_reference_is_purged_only_after_its_dependent_dataset(run_command, tissue):
    for name in "Cells", "Tissue":
        run_command("delete", name)
    assert "First delete that dataset permanently from the trash" in run_command(
        "delete", "Tissue", "--for-good", expect_failure=True
    )
    for name in "Cells", "Tissue":
        run_command("delete", name, "--for-good")


def test_dataset_is_restored_with_its_reference(library, run_command, tissue):
    for name in "Cells", "Tissue":
        run_command("delete", name)
    assert run_command("restore", "Cells").splitlines() == ["Restored Cells.", "Restored Tissue."]


def test_fit_in_trash_is_invalidated_by_unit_change_of_reference(library, run_command, tissue):
    run_command("delete", "Cells")
    run_command("edit", "Tissue", "--um-per-unit", 2)
    run_command("restore", "Cells")
    assert library.dataset("Cells").get_current_result("locate") is None


@pytest.mark.parametrize("name", ["Query", "Reference"])
def test_datasets_of_active_job_cannot_be_deleted(library, run_command, monkeypatch, name):
    query, reference = (library.add_dataset(simulate_study(), added_name) for added_name in ("Query", "Reference"))
    arguments = {"task": "locate", "dataset": query.id, "parameters": Locate(reference=(reference.id,)).parameters}
    job, status = Job(library.paths.jobs / ("0" * 20)), JobStatus("queued")
    vars(job)["request"] = JobRequest("task", "REMAP: Query", "fit", arguments)
    monkeypatch.setattr("nichelens.models.maintenance.dataset_usage.list_jobs", lambda _: [(job, status)])
    assert "while a job needs it (REMAP: Query)" in run_command("delete", name, expect_failure=True)
    status.state = "cancelled"
    run_command("delete", name)


def test_reference_of_running_command_cannot_be_deleted(library, run_command):
    query, _ = (library.add_dataset(simulate_study(), name) for name in ("Query", "Reference"))
    with lock_datasets(Locate(reference=("reference",)), query):
        assert "is reading it" in run_command("delete", "Reference", expect_failure=True)
    run_command("delete", "Reference")
