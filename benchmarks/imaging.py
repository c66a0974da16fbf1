"""Time the import of a large Xenium directory, and its tissue map in Chromium without a GPU.

    python benchmarks/imaging_generator.py DIRECTORY
    python -m benchmarks.imaging LIBRARY DIRECTORY [--pixel-ratio 1]

The first run imports the directory. The map shows four channels, the cells and the transcripts of three genes. Every
timed view is new to the server and to the browser, so none of its tiles is cached.
"""

import argparse
import resource
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.explore import RECORD_INPUT_TIMES_SCRIPT, measure_tab_megabytes
from benchmarks.imaging_generator import CHANNEL_NAMES
from nichelens.data.library import Library
from nichelens.data.store.filesystem import get_directory_size
from tests.browser import CHROMIUM_FLAGS, NICHELENS_COMMAND, BrowserSession, launch_chromium, run_server

DATASET_NAME = "large"
N_ROUNDS = 4
N_ZOOM_STEPS = 7  # of one octave each, from the whole section to single cells
N_TOUR_PANS = 100  # before the memory is measured
# The second animation frame after an event begins when the first, which draws the map, has been committed.
RECORD_FRAME_DELAYS_SCRIPT = """window.frameDelays = { pointermove: [], wheel: [] };
for (const eventType in frameDelays) addEventListener(eventType, (event) => {
    if (eventType === "pointermove" && !event.buttons) return;
    const recordDelay = () => frameDelays[eventType].push((performance.now() - event.timeStamp) / 1000);
    requestAnimationFrame(() => requestAnimationFrame(recordDelay));
}, true);
addEventListener("pointerup", () => (window.lastInputTime = performance.now()), true)"""
DESCRIBE_CONTENT = "JSON.stringify([map.scene.tileLayers, map.viewport])"
# Resolves once the map is sharp with new content, with the seconds since the last input event.
WAIT_FOR_MAP_SCRIPT = f"""() => new Promise((resolve) => {{
    const checkMap = () => {{
        const map = document.querySelector(".map-viewer[data-state=sharp]") && nichelens.describeMap("tissue");
        const content = map && {DESCRIBE_CONTENT};
        if (!map || content === window.previousMapContent) return;
        observer.disconnect();
        window.previousMapContent = content;
        requestAnimationFrame(() => resolve((performance.now() - (window.lastInputTime ?? 0)) / 1000));
    }};
    const observer = new MutationObserver(checkMap);
    observer.observe(document.body, {{ subtree: true, attributeFilter: ["data-state"] }});
    checkMap();
}})"""


def time_import(library: Library, directory: Path) -> None:
    arguments = ["add", str(directory), "--name", DATASET_NAME, "--library", str(library.directory)]
    start_time = time.perf_counter()
    with subprocess.Popen(
        [*NICHELENS_COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout
        for line in process.stdout:
            print(f"{time.perf_counter() - start_time:5.0f} s  {line.decode().rstrip()}", flush=True)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    stored_gigabytes = get_directory_size(library.dataset(DATASET_NAME).directory) / 1e9
    duration_s = time.perf_counter() - start_time
    print(f"import: {duration_s:.0f} s, peak {peak_gigabytes:.2f} GB, {stored_gigabytes:.1f} GB stored")


class MapTimer:
    """Moves and recolours the map of one tab, and collects the seconds until it is sharp."""

    def __init__(self, session: BrowserSession) -> None:
        self.session, self.page = session, session.page
        self.durations_s: dict[str, list[float]] = {}
        self.rng = np.random.default_rng(0)
        self.page.evaluate(RECORD_INPUT_TIMES_SCRIPT)
        self.page.evaluate(RECORD_FRAME_DELAYS_SCRIPT)
        self.page.evaluate(WAIT_FOR_MAP_SCRIPT)
        box = session.get_map("tissue").bounding_box()
        self.size = np.array([box["width"], box["height"]])
        self.centre = np.array([box["x"], box["y"]]) + self.size / 2

    def time_step(self, name: str, interaction: Callable[[], object]) -> None:
        interaction()
        self.durations_s.setdefault(name, []).append(self.page.evaluate(WAIT_FOR_MAP_SCRIPT))
        self.page.wait_for_timeout(300)

    def scroll_map(self, notch_count: int, offset: np.ndarray) -> None:
        self.page.mouse.move(*(self.centre + offset * self.size))
        for _ in range(abs(notch_count)):
            self.page.mouse.wheel(0, -100 * np.sign(notch_count).item())

    def drag_map(self, offset: np.ndarray) -> None:
        self.page.mouse.move(*(self.centre - offset * self.size / 2))
        self.page.mouse.down()
        self.page.mouse.move(*(self.centre + offset * self.size / 2), steps=12)
        self.page.mouse.up()

    def enter_text(self, name: str, text: str) -> None:
        self.session.get_control(name).fill(text)
        self.session.get_control(name).press("Enter")

    def time_descent(self, gene_names: list[str]) -> None:
        """Zoom from the whole section to single cells. At each zoom, drag the map and change two layers."""
        for step in range(N_ZOOM_STEPS):
            offset, direction = self.rng.uniform(-0.2, 0.2, 2), np.array([0.5, 0.3]) * (-1) ** step
            genes = [gene_names.pop() for _ in range(4)]
            self.time_step("scroll", partial(self.scroll_map, 2, offset))
            self.time_step("drag", partial(self.drag_map, direction))
            self.time_step("recolour", partial(self.enter_text, "gene", genes[0]))
            self.time_step("other transcripts", partial(self.enter_text, "transcripts", ", ".join(genes[1:])))
        self.time_step("scroll", partial(self.scroll_map, -2 * N_ZOOM_STEPS, np.zeros(2)))
        self.session.click_button("Show all (or double-click)")
        self.page.evaluate(
            f"(map => {{ window.previousMapContent = {DESCRIBE_CONTENT} }})(nichelens.describeMap('tissue'))"
        )

    def measure_peak_megabytes(self) -> float:
        self.scroll_map(10, np.zeros(2))
        peak_megabytes = 0.0
        for index in range(N_TOUR_PANS):
            self.drag_map(np.array([0.9 * (-1) ** ((index + 7) // 14), 0.1]))
            self.session.wait_for_maps()
            peak_megabytes = max(peak_megabytes, measure_tab_megabytes())
        return peak_megabytes


def print_durations(name: str, durations_s: list[float]) -> None:
    median, high, maximum = 1000 * np.quantile(durations_s, [0.5, 0.95, 1])
    print(f"{name}: median {median:.0f} ms, 95% {high:.0f} ms, maximum {maximum:.0f} ms (n = {len(durations_s)})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", type=Library)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--pixel-ratio", type=float, default=1)
    arguments = parser.parse_args()
    library = arguments.library
    if DATASET_NAME not in [dataset.name for dataset in library.list_datasets()]:
        time_import(library, arguments.directory)
    gene_names = library.dataset(DATASET_NAME).genes["name"].tolist()
    query = {"beside": "none", "drag": "pan", "colour": "gene", "gene": gene_names[0], "channels": CHANNEL_NAMES}
    flags = [flag for flag in CHROMIUM_FLAGS if not flag.startswith("--js-flags")]
    with run_server(library) as url, sync_playwright() as playwright:
        browser = launch_chromium(playwright, flags)
        session = BrowserSession(
            browser, url, reduced_motion="no-preference", device_scale_factor=arguments.pixel_ratio
        )
        session.ignore_requests()
        start_time = time.perf_counter()
        session.open_page("explore", dataset=DATASET_NAME, transcripts=", ".join(gene_names[:3]), **query)
        print(f"first view after starting the server: {time.perf_counter() - start_time:.1f} s")
        session.page.click("#tissue-section summary")
        timer = MapTimer(session)
        for _ in range(N_ROUNDS):
            timer.time_descent(gene_names)
        for event_type, delays_s in session.page.evaluate("frameDelays").items():
            print_durations(f"picture follows {event_type}", delays_s)
        for name, durations_s in timer.durations_s.items():
            print_durations(f"sharp after {name}", durations_s)
        scroll_ms = 1000 * np.median(np.reshape(timer.durations_s["scroll"], (N_ROUNDS, -1)), axis=0)
        print(
            f"sharp after scroll, by octave and then back out: {scroll_ms.round().astype(int).tolist()} ms", flush=True
        )
        print(f"tab: at most {timer.measure_peak_megabytes():.0f} MB; errors: {session.errors}")


if __name__ == "__main__":
    main()
