"""Measure the speed of regions and distances, and the error rates of their comparisons between conditions.

    python -m benchmarks.regions {speed,simulated,diabetes} [--quick]

`speed` times each step on a simulated tissue of a million cells. `simulated` uses simulated studies in which abundance
or attraction changes. `diabetes` shuffles the donors of a real study, and needs NICHELENS_SHARED.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

from nichelens.models.api import Workspace
from nichelens.models.framework.registry import get_task_class
from nichelens.models.running import run
from tests.builders import build_imported_dataset
from tests.forms.helpers import render_url, serialize_figures
from tests.regions.studies import NULL_SCENARIOS, PLANTED_SCENARIOS, collect_p_values, shuffle_diabetes_donors

N_SECTIONS, N_GENES, ENTRIES_PER_CELL = 8, 300, 20
ISLET_TYPES = ["alpha", "beta", "delta", "gamma"]


def measure_speed(workspace: Workspace, n_cells: int) -> None:
    """Print the CPU time of each step, on sections with a cell spacing of 10 µm and one tumour nest per 300 cells."""
    rng, side = np.random.default_rng(0), 10 * (n_cells / N_SECTIONS) ** 0.5
    positions, sections = rng.uniform(0, side, (n_cells, 2)), rng.integers(N_SECTIONS, size=n_cells)
    is_tumour = KDTree(rng.uniform(0, side, (n_cells // N_SECTIONS // 250, 2))).query(positions)[0] < 36
    columns = {
        "sample": sections,
        "group": np.where(sections % 2, "treated", "control"),
        "cell_type": np.where(is_tumour, "Tumour", rng.choice([f"Type {index}" for index in range(12)], n_cells)),
    }
    cells, genes = (
        np.repeat(np.arange(n_cells), ENTRIES_PER_CELL),
        rng.integers(N_GENES, size=n_cells * ENTRIES_PER_CELL),
    )
    counts = sparse.csr_array((np.ones(len(cells), np.float32), (cells, genes)))
    roles = {"section": "sample", "replicate": "sample", "condition": "group", "label": "cell_type"}
    workspace.library.add_dataset(build_imported_dataset(counts, positions, columns, **roles), "study")
    atlas = workspace["study"]
    steps = {
        "Find and save the nests": lambda: atlas.find_region("Tumour"),
        "Measure the objects": lambda: atlas.analyze("regions"),
        "Cell types by distance to the boundary": lambda: atlas.analyze("distances", region="Tumour"),
        "The same with other bands": lambda: atlas.analyze("distances", region="Tumour", edges=[-20, 0, 30]),
        "Genes of one type, given the distances": lambda: atlas.analyze(
            "distance-genes", region="Tumour", cell_type="Type 0"
        ),
        "Compare, given the distances": lambda: atlas.analyze("compare-distances", region="Tumour"),
        "Cell types by distance to the nearest cell": lambda: atlas.analyze("distances", target="Type 0"),
    }
    print(f"| Step, {n_cells:,} cells | CPU seconds | Rows |\n|---|---|---|")
    for title, run_step in steps.items():
        start_time = time.process_time()
        row_count = len(run_step())
        print(f"| {title} | {time.process_time() - start_time:.1f} | {row_count:,} |")
    print("\n| View, with its result cached | CPU seconds |\n|---|---|")
    for tab in "find", "draw", "distances", "genes":
        for section in "0", "*all":  # the first view fills the caches, and the second is timed
            start_time = time.process_time()
            output = render_url(workspace.library, "regions", tab=tab, section=section)
            serialize_figures(output)
        print(f"| {tab} | {time.process_time() - start_time:.2f} |")


def measure_simulated_rates(n_studies: int) -> None:
    print(f"| Fraction with p < 0.05, {n_studies} studies | Followers | Targets | Other types |\n|---|---|---|---|")
    for title, sections in (NULL_SCENARIOS | PLANTED_SCENARIOS).items():
        rates = (collect_p_values(sections, n_studies) < 0.05).mean()
        print(f"| {title} | {rates['Follower']:.0%} | {rates['Target']:.0%} | {rates[list('ABCD')].mean():.1%} |")


def measure_shuffled_rates(workspace: Workspace, n_shuffles: int) -> None:
    atlas, columns = shuffle_diabetes_donors(workspace, Path(os.environ["NICHELENS_SHARED"]) / "data", n_shuffles)
    atlas.find_region(ISLET_TYPES, name="Islets")
    for cell_type in "alpha", "ductal", "endothelial":
        atlas.find_region(cell_type)
    atlas.run("cellular-neighbourhoods")
    tests = {
        "Distance to beta cells": ("compare-distances", {"target": "beta"}),
        "Distance to islets": ("compare-distances", {"region": "Islets"}),
        "Composition of the islets' outer margin": ("compare-within", {"region": "Islets", "band": "Outer margin"}),
        "Fraction in each region": ("compare-regions", {}),
        "Fraction in each domain": (
            "compare-domains",
            {"column": atlas.dataset.get_current_result("cellular-neighbourhoods").columns[0].name},
        ),
    }
    print(f"| Test, {n_shuffles} shuffles | p < 0.05 | Tests | Shuffles with any q < 0.05 |\n|---|---|---|---|")
    for title, (name, options) in tests.items():
        tasks = [get_task_class(name)(**options, condition=column, ignore_batches=True) for column in columns]
        tables = [run(task, atlas.dataset, replace_current=False).table() for task in tasks]
        p_values = pd.concat(tables)["p_value"].dropna()
        any_rate = np.mean([(table["q_value"] < 0.05).any() for table in tables])
        print(f"| {title} | {(p_values < 0.05).mean():.1%} | {len(p_values):,} | {any_rate:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["speed", "simulated", "diabetes"])
    parser.add_argument("--quick", action="store_true", help="Use fewer cells, studies or shuffles.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(directory, quiet=True)
        if arguments.benchmark == "speed":
            measure_speed(workspace, 50_000 if arguments.quick else 1_000_000)
        elif arguments.benchmark == "simulated":
            measure_simulated_rates(30 if arguments.quick else 100)
        else:
            measure_shuffled_rates(workspace, 3 if arguments.quick else 40)


if __name__ == "__main__":
    main()
