"""Time the tab Quality control and a change of the filter, and list what is suggested and flagged in real data.

python -m benchmarks.quality [--cells N] [FILE ...]
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.dashboard.access.accounts import User
from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.shell.handlers import handle_render_request
from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.core.manifest import Roles
from nichelens.data.editing.filtering import FilterChange, change_filter
from nichelens.data.library import Library
from nichelens.models.analysis.quality.thresholds import suggest_thresholds
from nichelens.models.api import Workspace
from nichelens.models.tasks.qc import QualityReport

N_GENES, MEAN_GENES_PER_CELL, N_SECTIONS, N_FIELDS = 500, 50, 24, 40
SCREEN = {"width": 1366, "height": 768, "pixelRatio": 1, "theme": "light"}
VIEWS = {
    "First view": "",
    "Another threshold": "&min-counts=25",
    "Another metric on the map": "&metric=area",
    "Grouped by field of view": "&by=field_of_view",
    "Grouped by cell type": "&by=cell_type",
    "One section highlighted": "&group=3",
}


def simulate_dataset(n_cells: int) -> ImportedDataset:
    """Return sections with fields of view and all five metrics. Only the size of the data matters here."""
    rng = np.random.default_rng(0)
    row_lengths = rng.gamma(4, MEAN_GENES_PER_CELL / 4, n_cells).clip(0, N_GENES).astype(np.int32)
    indptr = np.cumulative_sum(row_lengths, dtype=np.int32, include_initial=True)
    indices = np.arange(indptr[-1], dtype=np.int32) - np.repeat(indptr[:-1], row_lengths)
    values = sparse.csr_array((np.full(len(indices), 2, np.float32), indices, indptr), (n_cells, N_GENES))
    sections = np.sort(rng.integers(N_SECTIONS, size=n_cells))
    groups = {"section": sections, "animal": sections // 2, "run": sections % 4, "condition": sections // 12}
    groups |= {"fov": rng.integers(N_FIELDS, size=n_cells), "cell_type": rng.integers(20, size=n_cells)}
    columns = pd.DataFrame(groups).astype("category")
    columns = columns.assign(cell_area=rng.lognormal(4, 0.5, n_cells), control_counts=rng.poisson(0.05, n_cells))
    names = [f"MT-{index}" if index % 50 == 49 else f"Gene{index}" for index in range(N_GENES)]
    return ImportedDataset(
        values=values,
        is_counts=True,
        genes=pd.DataFrame({"name": names, "symbol": names, "id": ""}),
        cell_ids=pd.RangeIndex(n_cells),
        columns=columns,
        roles=Roles(section="section", replicate="animal", condition="condition", label="cell_type"),
        positions=rng.uniform(0, 3000, (n_cells, 2)),
        unit="µm",
    )


@contextmanager
def report_cpu_time(title: str) -> Iterator[None]:
    start_time = time.process_time()
    yield
    print(f"| {title} | {time.process_time() - start_time:.2f} s |")


def time_views(library: Library, n_cells: int) -> None:
    def render_view(query: str) -> None:
        request = {"url": f"datasets?tab=qc{query}", "screen": SCREEN, "digests": {}, "serial": 1}
        handle_render_request(ServerSettings(library), User(), request)

    library.add_dataset(simulate_dataset(1000), "Warm-up")
    render_view("")
    dataset = library.add_dataset(simulate_dataset(n_cells), "Study")
    for title, query in VIEWS.items():
        with report_cpu_time(title):
            render_view(f"&dataset=Study{query}")
    with report_cpu_time("Applying a filter"):
        change_filter(dataset, FilterChange(thresholds={"min-counts": 30}, excluded_values=[("section", "3")]))
    with report_cpu_time("The view after that"):
        render_view("&dataset=Study")


def describe_file(workspace: Workspace, path: Path) -> None:
    report = QualityReport(workspace.add(path, path.stem).dataset)
    thresholds = suggest_thresholds(report.metrics)
    rules = ", ".join(f"{name} {value:g}" for name, value in thresholds.items()) or "none"
    flags = ", ".join(f"{item.column.name} {item.name}" for item in report.outliers if not item.is_explained)
    print(f"| {path.stem} | {rules} | {report.preview_thresholds(thresholds)[1].mean():.1%} | {flags or 'none'} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="Datasets to describe, instead of timing the tab.")
    parser.add_argument("--cells", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(directory, quiet=True)
        for path in arguments.files:
            describe_file(workspace, path)
        if not arguments.files:
            time_views(workspace.library, arguments.cells)


if __name__ == "__main__":
    main()
