"""Compare the time and the accuracy of resolVI and REMAP between devices.

    python -m benchmarks.gpu resolvi                    1.4 million simulated cells x 1,000 genes in 52 sections
    python -m benchmarks.gpu remap TEMPLATE.h5ad        a million cells onto one section of a study of a million
    python -m benchmarks.gpu remap-all TEMPLATE.h5ad    the same cells onto all twelve sections

The template is that of `benchmarks.features`. Each fit runs in a new process. `task_s` is the wall time from the call
of the task until its result is stored, with the start of CUDA and the imports that the task makes, except torch's.
`process_s` includes all imports and the exit. The first fit after an installation also compiles numba kernels, so the
GPU runs twice by default.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.core.manifest import Roles
from nichelens.data.library import Library
from nichelens.models.remap.output import LocateOutput
from tests.resolvi.simulation import score_fit, simulate_tissue

N_SIMULATED_SECTIONS, N_COPIES, N_GENES = 2, 26, 1000  # simulation is slower than fitting, so sections are repeated
N_SCORED_CELLS = 10_000
TIMING_SCRIPT = """
import collections, json, sys, time
import torch
from nichelens.data.library import Library
from nichelens.data.runtime.progress import Progress
from nichelens.models.framework.registry import get_task_class
from nichelens.models.running import run

task, dataset = get_task_class(sys.argv[2])(**json.loads(sys.argv[3])), Library(sys.argv[1]).dataset("target")
events = [(time.perf_counter(), "Starting")]
result = run(task, dataset, Progress(lambda update: events.append((time.perf_counter(), update.stage))))
events.append((time.perf_counter(), ""))
stages = collections.Counter()
for (start, stage), (end, _) in zip(events, events[1:]):
    stages[stage] += end - start
metrics = {"task_s": events[-1][0] - events[0][0], "gpu_gb": torch.cuda.max_memory_reserved() / 1e9}
print(json.dumps([result.metadata.device, metrics, stages]))
"""


@dataclass(frozen=True)
class Case:
    """A task for the dataset "target", and the function that scores that dataset after the task."""

    task_name: str
    options: dict[str, Any]
    score_dataset: Callable[[Dataset], dict[str, float]]


def add_dataset(library: Library, name: str, counts: Any, sections: Any, positions: np.ndarray | None) -> None:
    gene_names = [f"gene{index}" for index in range(counts.shape[1])]
    imported = ImportedDataset(
        values=sparse.csr_array(counts, dtype=np.float32),
        is_counts=True,
        genes=pd.DataFrame({"name": gene_names, "symbol": gene_names, "id": ""}),
        cell_ids=pd.RangeIndex(counts.shape[0]).astype(str),
        columns=pd.DataFrame({"section": pd.Categorical(sections)}),
        roles=Roles(section="section", replicate="section"),
        positions=positions,
    )
    library.add_dataset(imported, name)


def prepare_resolvi(library: Library, n_cells: int) -> Case:
    tissue = simulate_tissue(n_cells // N_COPIES, N_GENES, n_sections=N_SIMULATED_SECTIONS, library_size=135)
    counts = sparse.vstack([sparse.csr_array(tissue.counts, dtype=np.float32)] * N_COPIES)
    sections = np.concatenate([np.char.add(tissue.sections, f"-{index}") for index in range(N_COPIES)])
    add_dataset(library, "target", counts, sections, np.tile(tissue.positions, (N_COPIES, 1)))
    scored_tissue = tissue[:N_SCORED_CELLS]
    return Case("denoise", {}, lambda dataset: score_fit(dataset, scored_tissue, np.arange(len(scored_tissue.counts))))


def prepare_remap(library: Library, n_cells: int, template_path: Path, *, use_all_sections: bool) -> Case:
    from benchmarks.study_generator import TemplateSection, generate_study

    template = TemplateSection(template_path)
    reference, query = (generate_study(template, n_cells, spatial=spatial) for spatial in (True, False))
    add_dataset(library, "reference", reference.X, reference.obs["section"], reference.obsm["spatial"])
    add_dataset(library, "target", query.X, query.obs["section"], None)
    cell_types = query.obs["cell_type"].cat.codes.to_numpy()

    def score_dataset(dataset: Dataset) -> dict[str, float]:
        output = LocateOutput.from_result(dataset.get_current_result("locate"))
        block = next(dataset.layout("predicted").iter_neighbours(10))
        return {
            "held_out_r": output.pairings[0].held_out_correlation,
            "precision": output.pairings[0].verdict.precision,
            "same_type_neighbours": (cell_types[block.indices] == cell_types[block.cells, None]).mean(),
        }

    return Case(
        "locate", {"reference": ["reference"], "section": [] if use_all_sections else ["section 1"]}, score_dataset
    )


def measure_case(library: Library, case: Case, device: str, seed: int = 0) -> str:
    """Run `case` on a copy of `library`, because the device is no part of the cache key. Return a report."""
    with tempfile.TemporaryDirectory(dir=library.directory.parent) as directory:
        copy = shutil.copytree(library.directory, Path(directory) / "library", copy_function=os.link)
        options, start_time = json.dumps(case.options | {"device": device, "seed": seed}), time.perf_counter()
        output = subprocess.check_output(
            [sys.executable, "-c", TIMING_SCRIPT, copy, case.task_name, options], text=True
        )
        process_s, (used_device, metrics, stages) = (
            time.perf_counter() - start_time,
            json.loads(output.splitlines()[-1]),
        )
        scores = case.score_dataset(Library(copy).dataset("target"))
    lines = [
        ", ".join(f"{name} {value:.{n_digits}f}" for name, value in values.items())
        for values, n_digits in ((metrics | {"process_s": process_s}, 1), (stages, 1), (scores, 3))
    ]
    return "\n  ".join([f"{used_device}, seed {seed}", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["resolvi", "remap", "remap-all"])
    parser.add_argument("template", type=Path, nargs="?")
    parser.add_argument("--cells", type=int, help="the number of cells, instead of the above")
    parser.add_argument("--devices", nargs="+", default=["cuda", "cuda", "cpu"])
    arguments = parser.parse_args()
    if arguments.case != "resolvi" and arguments.template is None:
        parser.error(f"{arguments.case} needs a template.")

    def prepare_case(library: Library, n_cells: int | None) -> Case:
        if arguments.case == "resolvi":
            return prepare_resolvi(library, n_cells or 1_400_000)
        use_all_sections = arguments.case == "remap-all"
        return prepare_remap(library, n_cells or 1_000_000, arguments.template, use_all_sections=use_all_sections)

    with tempfile.TemporaryDirectory() as directory:
        library = Library(Path(directory) / "library")
        case = prepare_case(library, arguments.cells)
        for device in arguments.devices:
            print(measure_case(library, case, device), flush=True)


if __name__ == "__main__":
    main()
