"""The results on regions follow the outlines of their pin, and the sections."""

import copy

import pandas as pd
import pytest
import shapely

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.framework.foreground import ForegroundContext
from nichelens.dashboard.framework.region_versions import VERSIONS_PARAMETER, add_region_versions
from nichelens.dashboard.framework.result_service import ResultNotReadyError
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.data.editing.columns import add_column, set_roles
from nichelens.data.editing.regions import MAX_REGIONS
from nichelens.models.jobs.queue import load_requested_task
from nichelens.models.tasks.distances import Distances
from nichelens.models.tasks.regions import Regions
from tests.forms.helpers import create_context
from tests.regions.studies import simulate_nests

TASK = Distances(region="Lesion")


@pytest.fixture
def outdated_pin(tissue, monkeypatch):
    """The URL of a pin whose region was extended since, and the key of its result, which needs a job."""
    monkeypatch.setattr("nichelens.models.tasks.common.target_task.MAX_REQUEST_CELLS", 0)
    tissue.import_regions(shapely.box(0, 0, 300, 300), name="Lesion", section="s0")
    url_state, key = add_region_versions(UrlState("regions", {}), tissue.dataset), TASK.compute_key(tissue.dataset)
    tissue.import_regions(shapely.box(0, 0, 100, 100), name="Lesion", section="s1")
    return url_state, key


def test_job_of_a_pin_reads_the_outlines_of_that_pin(library, outdated_pin, monkeypatch):
    monkeypatch.setattr("nichelens.models.jobs.launchers.local.LocalProcess.launch", lambda *arguments: {})
    url_state, key = outdated_pin
    with pytest.raises(ResultNotReadyError) as error:
        create_context(library, "regions", **url_state.query).results.get_or_compute(TASK)
    task, dataset = load_requested_task(library, error.value.job)
    assert task.compute_key(dataset) == key


def test_figure_export_reads_the_outlines_of_its_pin(library, outdated_pin):
    url_state, key = outdated_pin
    assert ForegroundContext(ServerSettings(library), url_state).results.get_or_compute(TASK).key == key


def test_link_with_very_many_regions_does_not_occupy_the_web_process(study):
    version = study.dataset.manifest.regions["Nests"]
    query = {VERSIONS_PARAMETER: [f"{version}:{number}" for number in range(5000)]}
    dataset = create_context(study.library, "regions", **query).dataset
    assert len(dataset.manifest.regions) == MAX_REGIONS
    large_dataset = dataset.with_manifest(n_cells=100_000)
    assert Regions().resolve_defaults(large_dataset).get_queue_name(large_dataset) == "analysis"
    assert Regions(region=("0",)).get_queue_name(large_dataset) == "request"


def test_key_follows_the_sections_of_a_registered_dataset(library):
    dataset = library.add_dataset(copy.replace(simulate_nests(2, 300), is_registered=True), "registered")
    task, dataset = (
        Distances(target=("Tumour",)),
        add_column(dataset, "half", pd.Series(["a", "b"] * 300, dtype="category")),
    )
    key = task.compute_key(dataset)
    assert task.compute_key(set_roles(dataset, copy.replace(dataset.roles, section="half"))) != key
