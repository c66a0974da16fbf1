"""Load test: many users explore one large dataset while a model trains.

    python -m benchmarks.load LIBRARY [--users 20] [--minutes 5] [--every 5]

An empty library is filled as by `benchmarks.explore`. Each user signs in and sends the requests that the browser would
send for a random step: another gene, a zoom, a lasso, another column or one section. A step is timed from its first
request to its last response, which includes the tiles of both maps but no rendering in the browser. resolVI trains on
the same dataset throughout, and is restarted with a new seed whenever it finishes.
"""

import argparse
import json
import math
import os
import random
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import requests

from benchmarks.explore import prepare_dataset
from nichelens.dashboard.access.accounts import AccountStore
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.maps.raster import compute_units_per_px
from nichelens.data.core.dataset import Dataset
from nichelens.data.library import Library
from nichelens.models.jobs.queue import submit_task
from nichelens.models.tasks.denoise import Denoise
from tests.browser import run_server
from tests.server.clients import PASSWORD, SCREEN, post_action, post_callback, sign_in

STEP_WEIGHTS = {"gene": 4, "zoom": 3, "lasso": 1, "column": 1, "section": 1}  # the relative frequency of each step
N_GENES = 500
REQUEST_TIMEOUT_S = 60
MAP_SIZE_PX = 537, 560  # of each of the two maps in a window of 1366 x 768
TARGET_STEP_S = 1.5  # 95% of the steps should take at most this long
ERROR_TEXTS = "could not be rendered", "Nothing to show"  # a page that contains one of these has failed
UNCOPIED_NAMES = "accounts", "cache", "jobs", "locks", "checkpoints", "slurm.json"


class SimulatedUser:
    """An HTTP client that uses the Explore page as the account `user<user_index>`."""

    def __init__(self, server_url: str, dataset: Dataset, user_index: int) -> None:
        self.server_url, self.dataset, self.rng = server_url, dataset, random.Random(user_index)
        self.session = requests.Session()
        self.url_state = UrlState("explore", {"dataset": [dataset.id]})
        self.component_hashes: dict[str, Any] = {}  # the hash of each component of the current page
        self.maps: dict[str, dict[str, Any]] = {}  # map name -> the JSON of its attributes, such as "data-scene"
        self.cached_tile_paths: set[str] = set()
        sign_in(self.session, f"user{user_index}", root=server_url)

    def run_steps(self, duration_s: float, interval_s: float) -> list[dict[str, Any]]:
        """Open the page and then take a random step every `interval_s`. Return each step's name, time and error."""
        step_functions = {
            "open": lambda: self.request_page({}),
            "gene": self.select_gene,
            "zoom": self.change_zoom,
            "lasso": self.select_region,
            "column": self.select_column,
            "section": self.toggle_section,
        }
        start_time, records = time.monotonic(), list[dict[str, Any]]()
        for offset_s in np.arange(self.rng.uniform(0, interval_s), duration_s, interval_s):
            time.sleep(max(0, start_time + offset_s - time.monotonic()))
            step_name = self.rng.choices(list(STEP_WEIGHTS), list(STEP_WEIGHTS.values()))[0] if records else "open"
            step_start_time, error_message = time.monotonic(), None
            try:
                step_functions[step_name]()
            except (requests.RequestException, RuntimeError) as error:
                error_message = str(error)
            records.append({"step": step_name, "seconds": time.monotonic() - step_start_time, "error": error_message})
        return records

    def request_page(self, changes: dict[str, Any]) -> None:
        """Apply `changes` to the URL's query and request the components that differ."""
        url = str(self.url_state.with_changes(changes))
        payload = {"url": url, "screen": SCREEN, "digests": self.component_hashes, "serial": 1}
        response = post_callback(
            self.session, "response", "request", payload, self.server_url, timeout=REQUEST_TIMEOUT_S
        )
        response.raise_for_status()
        if any(text in response.text for text in ERROR_TEXTS):
            raise RuntimeError(f"The page at {url} shows an error.")
        response_payload = response.json()["response"]["response"]["data"]
        self.component_hashes, self.url_state = response_payload["digests"], UrlState.from_url(response_payload["url"])
        for component_id, props in _iter_component_props(response_payload["updates"]):
            if isinstance(component_id, dict) and component_id["type"] == "map":
                attributes = {name: json.loads(value) for name, value in props.items() if name.startswith("data-")}
                self.maps.setdefault(component_id["name"], {}).update(attributes)
        self.request_tiles()

    def request_tiles(self) -> None:
        """Request the visible tiles that the browser would not have in its cache."""
        for attributes in self.maps.values():
            for path in _list_tile_paths(attributes["data-scene"], attributes["data-view"]["viewport"]):
                if path not in self.cached_tile_paths:
                    self.session.get(f"{self.server_url}_tiles/{path}", timeout=REQUEST_TIMEOUT_S).raise_for_status()
                    self.cached_tile_paths.add(path)

    def select_gene(self) -> None:
        self.request_page({"colour": "gene", "gene": self.rng.choice(self.dataset.genes["name"].tolist())})

    def select_column(self) -> None:
        self.request_page({"colour": self.rng.choice([None, "column:condition", "column:sample"])})

    def toggle_section(self) -> None:
        section = None if "section" in self.url_state else self.rng.choice(self.dataset.sections.names)
        self.request_page({"section": section})

    def change_zoom(self) -> None:
        """Zoom in or show all. Either changes the URL and requests tiles, but no page."""
        tissue_map = self._get_tissue_map()
        view, plane_id = tissue_map["data-view"], tissue_map["data-scene"]["plane"]
        zoom_parameter = view["zoomParameter"]
        resets_zoom = zoom_parameter in self.url_state and self.rng.random() < 0.5
        view["viewport"] = view["defaultViewport"] if resets_zoom else self._sample_bounds()
        text = None if resets_zoom else ",".join(map(str, view["viewport"]))
        self.url_state = self.url_state.with_changes({zoom_parameter: text, f"{zoom_parameter}-of": plane_id})
        # The next render then sends the view, whatever the server sent before.
        self.component_hashes[json.dumps({"name": "tissue", "type": "map"})]["data-view"] = "changed"
        self.request_tiles()

    def select_region(self) -> None:
        left, right, bottom, top = self._sample_bounds()
        lasso = {"name": "tissue", "polygon": [[left, bottom], [right, bottom], [right, top], [left, top]]}
        response = post_action(
            self.session, "lasso", lasso, str(self.url_state), self.server_url, timeout=REQUEST_TIMEOUT_S
        ).json()
        if "error" in response:
            raise RuntimeError(response["error"])
        self.request_page({name: values or None for name, values in response["changes"].items()})

    def _get_tissue_map(self) -> dict[str, Any]:
        """Raise `RuntimeError`, which `run_steps` records as a failed step, if no map has been rendered yet."""
        if "tissue" not in self.maps:
            raise RuntimeError("Cannot zoom or lasso, because no request has rendered the tissue map yet.")
        return self.maps["tissue"]

    def _sample_bounds(self) -> list[float]:
        """Return left, right, bottom and top of a random rectangle that is half as wide and high as the viewport."""
        bounds, viewport = [], self._get_tissue_map()["data-view"]["viewport"]
        for limits in viewport[:2], viewport[2:]:
            start_fraction = self.rng.uniform(0, 0.5)
            bounds += np.interp([start_fraction, start_fraction + 0.5], [0, 1], limits).tolist()
        return bounds


def _iter_component_props(updates: list[Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the id and the properties of each component in the `updates` of a render response, at any depth."""
    for component_id, props in updates:
        yield component_id, props
        children = props.get("children")
        for child in children if isinstance(children, list) else [children]:
            if isinstance(child, dict):
                yield from _iter_component_props([(child["props"].get("id"), child["props"])])


def _list_tile_paths(scene: dict[str, Any], viewport: list[float]) -> list[str]:
    """Return the tiles that cover a map of `MAP_SIZE_PX`, at the first level that is at least as fine as its pixels."""
    left, right, bottom, top = viewport
    units_per_px = compute_units_per_px((left, right, bottom, top), MAP_SIZE_PX)
    level = math.ceil(-scene["levelsPerOctave"] * math.log2(units_per_px))
    side = scene["tileSizePx"] * 2 ** (-level / scene["levelsPerOctave"])
    centre, half_size = np.array([left + right, -bottom - top]) / 2, np.array(MAP_SIZE_PX) * units_per_px / 2
    first_indices, last_indices = (((centre + sign * half_size) // side).astype(int) for sign in (-1, 1))
    columns, rows = map(range, first_indices, last_indices + 1, strict=True)
    return [f"{layer['key']}/1/{level}/{x}/{y}" for layer, x, y in product(scene["tileLayers"], columns, rows)]


def monitor_server(server: psutil.Process, dataset: Dataset, stop_event: threading.Event) -> pd.DataFrame:
    """Keep a resolVI fit running and sample the server's memory every second, until `stop_event` is set."""
    start_time, samples, seed = time.monotonic(), [], 1
    job = submit_task(Denoise(seed=seed), dataset, replace_current=False)
    while not stop_event.wait(1):
        status, memory = job.get_status(), server.memory_info()
        if status.state == "failed":
            raise RuntimeError(status.error)
        if not status.is_active:
            seed += 1
            job = submit_task(Denoise(seed=seed), dataset, replace_current=False)
        samples.append(
            {
                "minute": int((time.monotonic() - start_time) // 60) + 1,
                "resident_mb": memory.rss / 1e6,
                # Without memory-mapped files, which the operating system can evict
                "private_mb": (memory.rss - getattr(memory, "shared", 0)) / 1e6,
                "is_training": status.state == "running",
            }
        )
    job.cancel()
    job.wait()
    return pd.DataFrame(samples)


def run_load_test(library: Library, dataset: Dataset, n_users: int, duration_s: float, interval_s: float) -> None:
    """Start a server with `n_users` accounts, simulate these users, and print the results."""
    for user_index in range(n_users):
        AccountStore(library).add_account(f"user{user_index}", "editor" if user_index % 2 else "viewer", PASSWORD)
    stop_event = threading.Event()
    with run_server(library) as url, ThreadPoolExecutor(n_users + 1) as pool:
        (server,) = (child for child in psutil.Process().children() if "serve" in child.cmdline())
        users = [SimulatedUser(url, dataset, user_index) for user_index in range(n_users)]
        start_cpu_s, monitor = sum(server.cpu_times()[:2]), pool.submit(monitor_server, server, dataset, stop_event)
        try:
            records_by_user = list(pool.map(lambda user: user.run_steps(duration_s, interval_s), users))
        finally:
            stop_event.set()
        cpu_s, samples = sum(server.cpu_times()[:2]) - start_cpu_s, monitor.result()
    print_report(pd.DataFrame([record for records in records_by_user for record in records]), samples, cpu_s)


def print_report(steps: pd.DataFrame, samples: pd.DataFrame, cpu_s: float) -> None:
    """Print the response times of `steps`, the memory in `samples`, and the server's CPU time per step."""
    durations_s = steps["seconds"]
    print(steps.groupby("step")["seconds"].describe(percentiles=[0.5, 0.95]).round(2))
    print(samples.groupby("minute")[["resident_mb", "private_mb"]].max().round())
    print(
        f"{len(steps):,} steps, {steps['error'].count()} errors {set(steps['error'].dropna()) or ''}\n"
        f"median {durations_s.median():.2f} s, 95% within {durations_s.quantile(0.95):.2f} s, "
        f"{(durations_s <= TARGET_STEP_S).mean():.1%} within {TARGET_STEP_S} s\n"
        f"server: {cpu_s / len(steps):.3f} CPU s per step, at most {samples['resident_mb'].max():.0f} MB; "
        f"a fit ran {samples['is_training'].mean():.0%} of the time; load average {psutil.getloadavg()[1]:.1f}"
    )


@contextmanager
def open_linked_copy(source_library: Library) -> Iterator[Library]:
    """Yield a temporary, hard-linked copy, so that `source_library` gets no accounts and no cached fits."""
    with tempfile.TemporaryDirectory(dir=source_library.directory.parent) as directory:
        copy_directory, ignore = Path(directory) / "copy", shutil.ignore_patterns(*UNCOPIED_NAMES)
        shutil.copytree(source_library.directory, copy_directory, ignore=ignore, copy_function=os.link)
        yield Library(copy_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library")
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--users", type=int, default=20)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--every", type=float, default=5, help="Seconds between one user's steps.")
    arguments = parser.parse_args()
    source_library = Library(arguments.library)
    dataset_id = prepare_dataset(source_library, arguments.cells, N_GENES, denoise=False).id
    with open_linked_copy(source_library) as library:
        run_load_test(library, library.dataset(dataset_id), arguments.users, arguments.minutes * 60, arguments.every)


if __name__ == "__main__":
    main()
