"""Per-user limits on jobs, requests and input size, and the removal of abandoned jobs."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from werkzeug.exceptions import TooManyRequests

from nichelens.dashboard.access.accounts import User
from nichelens.dashboard.access.rate_limits import ClientDisconnectedError, RequestLimiter, RequestLimits
from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.result_service import ResultNotReadyError
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.maps.facet_arrangement import FacetSpec, build_facet_grid
from nichelens.data.core.groups import Groups
from nichelens.data.runtime.acting_user import ACTING_USER
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.jobs import queue
from nichelens.models.jobs.queue import QueueFullError, list_jobs, submit_task
from nichelens.models.running import run
from nichelens.models.tasks.colocalization import Colocalization
from nichelens.models.tasks.niches import Niches
from tests.builders import simulate_striped_tissue
from tests.jobs.probes import ProbeTask, list_started_probes, release_probe, wait_until


def request_analysis(dataset, tag, user="first"):
    """Request a blocking analysis as a page does, and return the resulting ResultNotReadyError."""
    context = RequestContext(ServerSettings(dataset.library), UrlState("explore", {}), user=User(user, "viewer"))
    with ACTING_USER.set(user), pytest.raises(ResultNotReadyError) as exception_info:
        context.results.get_or_compute(ProbeTask(tag=tag, block_at="running", queue_name="analysis"), dataset)
    return exception_info.value


def set_demand_age(job, age_s):
    """Set the time since the last poll. With a negative `age_s`, the job never counts as abandoned."""
    os.utime(job.demand_path, (time.time() - age_s,) * 2)


def request_polled_analysis(dataset, tag, user="first"):
    job = request_analysis(dataset, tag, user).job
    set_demand_age(job, -3600)
    return job


def list_active_tags(library):
    return [job.request.task_arguments.parameters["tag"] for job, status in list_jobs(library) if status.is_active]


def test_changing_a_setting_repeatedly_keeps_two_jobs_and_runs_the_last_value(library, tissue):
    earlier_jobs = [request_polled_analysis(tissue, str(step)) for step in range(2)]
    assert all(request_analysis(tissue, str(step)).is_deferred for step in range(2, 20))
    assert list_active_tags(library) == ["0", "1"]
    for job in earlier_jobs:
        set_demand_age(job, 60)
    last_job = request_polled_analysis(tissue, "19")
    assert [job.key for job, _ in list_jobs(library)] == [last_job.key]
    release_probe("19")
    assert last_job.wait().state == "done"


def test_other_user_evicts_abandoned_job_but_not_polled_job(library, tissue):
    abandoned_job, _ = (request_polled_analysis(tissue, tag) for tag in ("abandoned", "polled"))
    wait_until(lambda: len(list_started_probes()) == 2)
    process = abandoned_job.process
    set_demand_age(abandoned_job, 60)
    request_polled_analysis(tissue, "other", user="second")
    wait_until(lambda: "other" in list_started_probes())
    assert list_active_tags(library) == ["polled", "other"]
    assert not process.is_alive()


def test_abandoned_job_is_dropped_from_the_queue(library, tissue):
    for tag in "ab":
        request_polled_analysis(tissue, tag)
    set_demand_age(waiting_job := request_analysis(tissue, "abandoned", user="second").job, 60)
    wait_until(lambda: not waiting_job.is_stored)
    assert list_active_tags(library) == ["a", "b"]


def test_fits_are_limited_per_user_and_never_on_demand(tissue, monkeypatch):
    monkeypatch.setattr(queue, "MAX_REQUESTED_JOBS", 1)
    job = submit_task(ProbeTask(block_at="running"), tissue, is_on_demand=True)
    assert job.demand_age_s is None
    with pytest.raises(QueueFullError, match="limit for one user"):
        submit_task(ProbeTask(tag="b"), tissue)


def test_request_limit_applies_per_user():
    limits = RequestLimits(max_running=8, max_running_per_user=4, max_open=20, max_open_per_user=5)
    limiter, waiting_event, disconnect_event = RequestLimiter(limits), threading.Event(), threading.Event()

    def check_connection():
        waiting_event.set()
        if disconnect_event.is_set():
            raise ClientDisconnectedError

    with ExitStack() as open_requests, ThreadPoolExecutor(1) as pool:
        for _ in range(limits.max_running_per_user):
            open_requests.enter_context(limiter.acquire_slot("first", lambda: None))
        waiting_request = pool.submit(open_requests.enter_context, limiter.acquire_slot("first", check_connection))
        waiting_event.wait()
        with limiter.acquire_slot("second", lambda: None), pytest.raises(TooManyRequests):
            open_requests.enter_context(limiter.acquire_slot("first", lambda: None))
        disconnect_event.set()
        assert isinstance(waiting_request.exception(), ClientDisconnectedError)


@pytest.fixture
def facet_grid():
    return build_facet_grid(
        FacetSpec("uniform", np.random.default_rng(0).uniform(-1, 1, (5000, 2)), Groups.from_single_group(5000))
    )


def test_detailed_lasso_selects_exactly_the_enclosed_cells(facet_grid):
    angles = np.linspace(0, 2 * np.pi, 9000)
    expected = facet_grid.cell_indices[np.hypot(facet_grid.x, facet_grid.y) < 0.5]
    assert set(facet_grid.find_cells_in_polygon(0.5 * np.c_[np.cos(angles), np.sin(angles)])) == set(expected)


@pytest.mark.parametrize(("vertex_count", "message"), [(100_000, "the limit is 10,000"), (5000, "simpler")])
def test_overly_complex_lasso_is_rejected(facet_grid, vertex_count, message):
    with pytest.raises(NichelensError, match=message):
        facet_grid.find_cells_in_polygon(np.random.default_rng(0).uniform(-1, 1, (vertex_count, 2)))


def test_large_analyses_run_as_jobs(library):
    dataset = library.add_dataset(simulate_striped_tissue(5000, n_types=100, n_sections=1), "tissue")
    assert Colocalization(radius=30).get_queue_name(dataset) == "request"
    assert Colocalization(radius=3000).get_queue_name(dataset) == "analysis"
    assert Niches(ranks=tuple(range(1, 21))).get_queue_name(dataset) == "analysis"
    with pytest.raises(NichelensError, match="at most 20 values, not 300"):
        Niches(ranks=tuple(range(1, 301)))


@pytest.mark.parametrize("radius", [1e300, 10**400, float("inf"), float("nan"), 1e-300, 1e12])
def test_extreme_radius_raises_user_error(library, radius):
    with pytest.raises(NichelensError):
        run(Colocalization(radius=radius), library.add_dataset(simulate_striped_tissue(5000, n_sections=1), "tissue"))
