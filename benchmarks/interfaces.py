"""Timing of one feature through each of the three user interfaces: Python, the command line and the dashboard.

Every interface has `add_dataset` and `run_feature`. They return measurements by column of the table that
`benchmarks.features` prints.
"""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

from benchmarks.feature_list import Feature
from benchmarks.study_generator import ROLES
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.data.core.manifest import Roles
from nichelens.data.editing.columns import set_roles
from nichelens.data.library import Library
from nichelens.models.framework.registry import get_task_class
from nichelens.models.jobs.queue import expand_dependencies
from tests.browser import CHROMIUM_FLAGS, NICHELENS_COMMAND, BrowserSession, launch_chromium, run_server

POLL_INTERVAL_S = 0.01
RENDER_TIMEOUT_MS = 3_600_000  # long enough for a model fit
NEUTRAL_URL = "train?tab=jobs"  # a page without figures, from which each timed navigation starts
# True if no request or job is pending and every figure and table in the window is drawn
IS_RENDERED_SCRIPT = """() => !document.body.matches("[data-busy], [data-waiting]")
    && nichelens.areCardsDrawn() && nichelens.areMapsSettled()"""
NEXT_FRAME_SCRIPT = "new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))"

Measurements = dict[str, float]


def measure_seconds(function: Callable[[], object]) -> float:
    """Call `function` and return its wall time."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


class PythonInterface:
    """Calls the Python API in this process, as a notebook does after its imports."""

    def __init__(self, library: Library) -> None:
        from nichelens.models.api import Workspace

        self.workspace = Workspace(library.directory, quiet=True)

    def add_dataset(self, path: Path) -> Measurements:
        return {"python": measure_seconds(partial(self.workspace.add, path, path.stem, **ROLES))}

    def run_feature(self, feature: Feature) -> Measurements:
        atlas = self.workspace[feature.dataset_name]
        if feature.call:
            with tempfile.TemporaryDirectory() as directory:
                return {"python": measure_seconds(partial(feature.call, atlas, Path(directory) / "out.zip"))}
        method = atlas.analyze if get_task_class(feature.task_name).command == "analyze" else atlas.run
        return {"python": measure_seconds(partial(method, feature.task_name, **feature.options))}


class CommandInterface:
    """Runs each command in a new process, so start-up time is included."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def add_dataset(self, path: Path) -> Measurements:
        return self.measure_command("add", path, "--name", path.stem, *_format_flags(ROLES))

    def run_feature(self, feature: Feature) -> Measurements:
        task_class, dataset = get_task_class(feature.task_name), self.library.dataset(feature.dataset_name)
        task = task_class.from_arguments(dataset, **feature.options).resolve_datasets(self.library)
        steps = expand_dependencies(task, dataset)
        estimate = {"estimated_gb": max(step.estimate_memory_bytes(target) for step, target in steps) / 1e9}
        arguments = [*(feature.command or feature.task_name).split(), dataset.name, *_format_flags(feature.options)]
        with tempfile.TemporaryDirectory() as directory:
            if feature.output_name:
                arguments.append(Path(directory) / feature.output_name)
            elif task_class.command == "analyze":
                arguments = ["analyze", *arguments, "--out", Path(directory) / "out.csv"]
            return self.measure_command(*arguments) | estimate

    def measure_command(self, *arguments: object) -> Measurements:
        """Run `nichelens` with `arguments`, and return its wall time, its CPU time and its peak memory."""
        command = [*NICHELENS_COMMAND, *map(str, arguments), "--library", str(self.library.directory)]
        peak_bytes, start_time = {"VmHWM": 0, "RssAnon": 0}, time.perf_counter()
        with tempfile.TemporaryFile("w+") as error_file:
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=error_file)
            # Linux records no peak of RssAnon, and `ru_maxrss` starts at the parent's peak, so both are polled.
            while not (exit_record := os.wait4(process.pid, os.WNOHANG))[0]:
                status = Path(f"/proc/{process.pid}/status").read_text()
                for name, kibibytes in re.findall(r"(VmHWM|RssAnon):\s+(\d+)", status):
                    peak_bytes[name] = max(peak_bytes[name], int(kibibytes) * 1024)
                time.sleep(POLL_INTERVAL_S)
            _, process.returncode, usage = exit_record
            if process.returncode:
                error_file.seek(0)
                raise RuntimeError(f"{command} failed with status {process.returncode}: {error_file.read()}")
        return {
            "command": time.perf_counter() - start_time,
            "cpu_s": usage.ru_utime + usage.ru_stime,
            "resident_gb": peak_bytes["VmHWM"] / 1e9,
            "allocated_gb": peak_bytes["RssAnon"] / 1e9,
        }


class PageInterface:
    """Drives an open browser tab. Times run from the click until the page is rendered, and include queued jobs."""

    def __init__(self, library: Library, session: BrowserSession) -> None:
        self.library, self.session = library, session

    def add_dataset(self, path: Path) -> Measurements:
        self._time_navigation("datasets?tab=add")
        button_labels = path.name, "Add to the library"
        duration_s = sum(self._time_until_rendered(partial(self._click_button, label)) for label in button_labels)
        set_roles(self.library.dataset(path.stem), Roles(**ROLES))  # the page does not guess the replicate column
        return {"page": duration_s}

    def run_feature(self, feature: Feature) -> Measurements:
        dataset_id = self.library.dataset(feature.dataset_name).id
        url = str(UrlState.from_url(feature.url).with_changes({"dataset": dataset_id}))
        self._time_navigation(NEUTRAL_URL)
        duration_s = self._time_navigation(url)
        if feature.button_label:
            duration_s = self._time_until_rendered(partial(self._start_fit, feature.button_label))
        if self.session.page.locator(".empty-state").count() or self.session.errors:
            raise RuntimeError(f"{url} shows no result: {self.session.get_text()} {self.session.errors}")
        self._time_navigation(NEUTRAL_URL)
        return {"page": duration_s, "cached": self._time_navigation(url)}

    def _time_navigation(self, url: str) -> float:
        script = "(redirect) => nichelens.handleActionResponse({ redirect })"
        return self._time_until_rendered(partial(self.session.page.evaluate, script, url))

    def _click_button(self, label: str) -> None:
        self.session.page.get_by_role("button", name=label, exact=True).first.evaluate("(button) => button.click()")

    def _start_fit(self, button_label: str) -> None:
        self._click_button(button_label)
        self.session.page.wait_for_selector("#fit-jobs .panel")

    def _time_until_rendered(self, action: Callable[[], object]) -> float:
        page, start_time = self.session.page, time.perf_counter()
        action()
        for _ in range(2):  # figures are mounted one animation frame after the page
            page.wait_for_function(IS_RENDERED_SCRIPT, timeout=RENDER_TIMEOUT_MS, polling=20)
            page.evaluate(NEXT_FRAME_SCRIPT)
        return time.perf_counter() - start_time


type Interface = PythonInterface | CommandInterface | PageInterface


@contextmanager
def open_interface(name: str, library: Library, input_directory: Path) -> Iterator[Interface]:
    """Yield the interface "python", "command" or "page". The last starts a server that may read `input_directory`."""
    if name != "page":
        yield {"python": PythonInterface, "command": CommandInterface}[name](library)
        return
    with run_server(library, "--allow", input_directory) as url, sync_playwright() as playwright:
        # A user's browser has its optimizing compilers on.
        browser = launch_chromium(playwright, [flag for flag in CHROMIUM_FLAGS if not flag.startswith("--js-flags")])
        session = BrowserSession(browser, url)
        session.ignore_requests()
        yield PageInterface(library, session.open_page("datasets"))


def _format_flags(options: dict[str, Any]) -> list[str]:
    flags = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]
