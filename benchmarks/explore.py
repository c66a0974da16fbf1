"""Time the Explore page in Chromium, from an input event until both maps are sharp.

    python -m benchmarks.explore LIBRARY [--cells 1000000] [--genes 500]

The first run adds simulated tissue in 12 sections to the library, and computes its UMAP. As a baseline, the benchmark
also times a plain Scattergl figure of 100,000 cells.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import psutil
from playwright.sync_api import Browser, Page, sync_playwright
from scipy import sparse

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.library import Library
from nichelens.data.simulation.atlas import ROLES, simulate_atlas
from nichelens.models.running import run
from nichelens.models.tasks.denoise import Denoise
from nichelens.models.tasks.umap import Umap
from tests.browser import BrowserSession, launch_chromium, run_server

N_REPEATS = 10
N_SECTIONS = 12  # the number of sections in the simulated atlas
MAX_SIMULATED_CELLS_PER_SECTION = 21_000  # larger sections are tiled
N_SCATTERGL_CELLS = 100_000
# Resolves once both maps are sharp with new content, with the seconds since the last input event or the navigation.
WAIT_FOR_MAPS_SCRIPT = """() => new Promise((resolve) => {
    const pollMaps = () => {
        const isSharp = document.querySelectorAll(".map-viewer[data-state=sharp]").length === 2;
        const map = isSharp && nichelens.describeMap("tissue");
        const content = JSON.stringify([map.scene?.tileLayers, map.viewport]);
        if (!isSharp || content === window.previousMapContent || document.body.matches("[data-busy]"))
            return requestAnimationFrame(pollMaps);
        window.previousMapContent = content;
        requestAnimationFrame(() => resolve((performance.now() - (window.lastInputTime ?? 0)) / 1000));
    };
    pollMaps();
})"""
RECORD_INPUT_TIMES_SCRIPT = """for (const eventType of ["change", "keydown", "mouseup", "wheel"])
    addEventListener(eventType, () => (window.lastInputTime = performance.now()), true)"""
CLEAR_TRANSFERS_SCRIPT = "performance.clearResourceTimings()"
SUM_TRANSFERS_SCRIPT = "performance.getEntriesByType('resource').reduce((sum, entry) => sum + entry.transferSize, 0)"
WAIT_TWO_FRAMES_SCRIPT = "new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))"
RECOLOUR_SCRIPT = "async (colours) => { await Plotly.restyle('plot', {'marker.color': [JSON.parse(colours)]}) }"


def simulate_tiled_tissue(n_cells: int, n_genes: int) -> ImportedDataset:
    """Tile the demo's tissue to `n_cells`, and pad it to `n_genes` with random counts."""
    tile = simulate_atlas(min(n_cells // N_SECTIONS, MAX_SIMULATED_CELLS_PER_SECTION), 10).tissue
    n_tiles, rng = -(-n_cells // len(tile.cell_ids)), np.random.default_rng(0)
    noise_counts = sparse.random_array(
        (len(tile.cell_ids), n_genes - len(tile.genes)),
        density=0.08,
        rng=rng,
        data_sampler=lambda size: rng.geometric(0.7, size),
    )
    tile_counts = sparse.hstack([tile.values, noise_counts], format="csr", dtype=np.float32)
    assert tile.positions is not None
    grid_indices = np.array(np.divmod(np.arange(n_tiles), int(np.ceil(np.sqrt(n_tiles))))).T
    tile_offsets = grid_indices * np.ptp(tile.positions, axis=0)
    gene_names = [*tile.genes["name"], *(f"Noise{index}" for index in range(noise_counts.shape[1]))]
    return ImportedDataset(
        values=sparse.vstack([tile_counts] * n_tiles, format="csr")[:n_cells],
        is_counts=True,
        genes=pd.DataFrame({"name": gene_names, "symbol": gene_names, "id": ""}),
        cell_ids=pd.RangeIndex(n_cells).astype(str),
        columns=pd.concat([tile.columns] * n_tiles, ignore_index=True)[:n_cells],
        roles=ROLES,
        positions=(tile.positions + tile_offsets[:, None]).reshape(-1, 2)[:n_cells],
        unit="µm",
        is_simulated=True,
    )


def prepare_dataset(library: Library, n_cells: int, n_genes: int, *, denoise: bool) -> Dataset:
    """Return the benchmark dataset with its UMAP and optionally its resolVI fit, computing whatever is missing."""
    name = f"{n_cells} cells"
    if name not in [dataset.name for dataset in library.list_datasets()]:
        library.add_dataset(simulate_tiled_tissue(n_cells, n_genes), name)
    for task in [Umap(), Denoise()] if denoise else [Umap()]:
        print(f"{task.title}: {run(task, library.dataset(name)).metadata.duration_s:.0f} s", flush=True)
    return library.dataset(name)


def time_interaction(page: Page, interaction: Callable[[int], None]) -> str:
    """Call `interaction` with each repeat's index, and summarize the rendering times and the transferred bytes."""
    durations_s, transferred_bytes = [], []
    for repeat in range(N_REPEATS):
        page.evaluate(CLEAR_TRANSFERS_SCRIPT)
        interaction(repeat)
        durations_s.append(page.evaluate(WAIT_FOR_MAPS_SCRIPT))
        transferred_bytes.append(page.evaluate(SUM_TRANSFERS_SCRIPT))
        page.wait_for_timeout(200)
    return (
        f"{statistics.median(durations_s):.2f} s (max {max(durations_s):.2f}), "
        f"{statistics.median(transferred_bytes) / 1e6:.2f} MB"
    )


def measure_tab_megabytes() -> float:
    """Return the resident memory of the largest Chromium renderer process that this process started."""
    children = psutil.Process().children(recursive=True)
    return max(child.memory_info().rss for child in children if "--type=renderer" in " ".join(child.cmdline())) / 1e6


def time_first_view(browser: Browser, url: str, dataset: Dataset) -> None:
    """Print the time to open the page in a new browser profile, which has nothing cached."""
    durations_s = []
    for _ in range(N_REPEATS):
        page = BrowserSession(browser, url).page
        page.goto(f"{url}explore?dataset={dataset.id}", wait_until="commit")
        page.wait_for_selector("#root", state="attached")
        durations_s.append(page.evaluate(WAIT_FOR_MAPS_SCRIPT))
        page.context.close()
    print(f"first view: {statistics.median(durations_s):.2f} s (after starting the server: {durations_s[0]:.2f})")


def time_interactions(browser: Browser, url: str, dataset: Dataset) -> None:
    """Print the times to recolour, lasso, switch the layer and zoom."""
    query = {"dataset": dataset.id, "colour": "gene", "gene": "Gfap", "layer": "raw"}  # the first switch must change it
    session = BrowserSession(browser, url).open_page("explore", **query)
    page, gene_names = session.page, dataset.genes["name"].tolist()
    page.evaluate(RECORD_INPUT_TIMES_SCRIPT)
    page.evaluate(WAIT_FOR_MAPS_SCRIPT)

    def select_gene(repeat: int) -> None:
        session.get_control("gene").fill(gene_names[7 * repeat])
        session.get_control("gene").press("Enter")

    def drag_lasso(repeat: int) -> None:
        page.mouse.move(330 + 5 * repeat, 250)
        page.mouse.down()
        for corner in (700, 260), (680, 560), (340, 540):
            page.mouse.move(*corner, steps=3)
        page.mouse.up()

    def switch_layer(repeat: int) -> None:
        select_gene(N_REPEATS + repeat)  # a new gene, so that no tile comes from the server's cache
        page.evaluate(WAIT_FOR_MAPS_SCRIPT)
        page.evaluate(CLEAR_TRANSFERS_SCRIPT)
        session.get_control("layer").get_by_text(("Corrected", "Generated", "Raw")[repeat % 3]).click()

    def zoom_in(repeat: int) -> None:
        page.mouse.move(520, 400)
        page.mouse.wheel(0, -100)  # one level, so that the repeats stay within the zoom limit

    interactions = {"recolour": select_gene, "lasso": drag_lasso, "layer": switch_layer, "zoom": zoom_in}
    if not dataset.get_current_result("denoise"):
        del interactions["layer"]
    for name, interaction in interactions.items():
        print(f"{name}: {time_interaction(page, interaction)}", flush=True)
    print(f"browser tab: {measure_tab_megabytes():.0f} MB; errors: {session.errors}")
    page.context.close()


def time_scattergl(browser: Browser, dataset: Dataset) -> None:
    """Print the times to render and recolour two Scattergl subplots, without any server or network time."""
    n_cells = min(N_SCATTERGL_CELLS, dataset.n_cells)
    cell_indices = np.random.default_rng(0).choice(dataset.n_cells, n_cells, replace=False)
    x, y = dataset.layout().positions[cell_indices].T
    traces = [
        go.Scattergl(x=x, y=y, mode="markers", marker={"size": 2, "color": x}, xaxis=axis) for axis in ("x", "x2")
    ]
    figure = go.Figure(traces, {"xaxis": {"domain": [0, 0.5]}, "xaxis2": {"domain": [0.5, 1]}})
    page = browser.new_page(viewport={"width": 1366, "height": 768})
    start_time = time.perf_counter()
    page.set_content(figure.to_html(div_id="plot"), timeout=0)
    page.evaluate(WAIT_TWO_FRAMES_SCRIPT)
    first_view_s, durations_s = time.perf_counter() - start_time, []
    for gene_index in range(N_REPEATS):
        colours = json.dumps(dataset.get_layer().get_gene_values(gene_index)[cell_indices].tolist())
        start_time = time.perf_counter()
        page.evaluate(RECOLOUR_SCRIPT, colours)
        page.evaluate(WAIT_TWO_FRAMES_SCRIPT)
        durations_s.append(time.perf_counter() - start_time)
    print(
        f"Scattergl, {n_cells:,} cells: first view {first_view_s:.2f} s, "
        f"recolour {statistics.median(durations_s):.2f} s, tab {measure_tab_megabytes():.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library")
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--genes", type=int, default=500)
    parser.add_argument("--denoise", action="store_true", help="Also fit resolVI, and time switching the layer.")
    parser.add_argument("--prepare-only", action="store_true", help="Fill the library without timing anything.")
    arguments = parser.parse_args()
    library = Library(arguments.library)
    dataset = prepare_dataset(library, arguments.cells, arguments.genes, denoise=arguments.denoise)
    if not arguments.prepare_only:
        with run_server(library) as url, sync_playwright() as playwright:
            browser = launch_chromium(playwright)
            time_first_view(browser, url, dataset)
            time_interactions(browser, url, dataset)
            time_scattergl(browser, dataset)


if __name__ == "__main__":
    main()
