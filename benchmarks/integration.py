"""Measure batch integration against no integration and against Harmony as published.

    python benchmarks/integration.py {simulated,real,scale}

`simulated` uses libraries with planted truth. `real` uses public data with and without planted effects, and needs
NICHELENS_SHARED. `scale` measures time and memory on large datasets.
"""

import argparse
import os
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import anndata
import numpy as np
from scipy import sparse

sys.path.insert(0, str(Path(__file__).parents[1]))

from nichelens.data.library import Library
from nichelens.data.runtime.progress import Progress
from nichelens.models.tasks.clusters import Clusters
from tests.integration.scoring import (
    compute_scores,
    compute_shift_ratio,
    embed_integrated,
    embed_with_harmony,
    score_neighbours,
)
from tests.integration.simulation import COMPOSITIONS, N_RESPONSE_GENES, Libraries, simulate_libraries

SEEDS = (10, 11, 12)
SCENARIOS: dict[str, dict[str, Any]] = {
    "3 + 3 libraries, one type responds": {},
    "2 + 2 libraries": {"sizes": (750,) * 4},
    "Weak response (1.8-fold)": {"fold_change": 1.8},
    "Strong batch effect (0.8)": {"efficiency_std": 0.8},
    "No batch effect": {"efficiency_std": 0},
    "Crossed with conditions": {"design": "crossed"},
    "200 libraries of 20 cells": {"sizes": (20,) * 200},
    "All types respond": {"responding": "all"},
    "All types respond weakly (1.8-fold)": {"responding": "all", "fold_change": 1.8},
    "One library's type responds, no conditions": {"responding": "library", "design": "single", "efficiency_std": 0.25},
    **{
        f"Composition: {name}": {
            "sizes": (3000 // len(composition),) * len(composition),
            "composition": composition,
            "design": "single",
            "efficiency_std": 0.25,
        }
        for name, composition in COMPOSITIONS.items()
    },
}
# The file, its column of batches and its column of types.
REAL_DATASETS = {
    "Motor cortex": ("scrna_mop_cortex", "sample", "cluster"),
    "Hypothalamus": ("scrna_hypothalamus", "sample", "cell_type"),
    "Spinal cord": ("merfish_spinal_cord_sex_10mice", "animal", "cell_type"),
}
REAL_EFFICIENCY_STD = 0.7
# The number of cells, of libraries and of genes.
SCALES = [(1_000_000, 20, 300), (100_000, 1000, 300), (20_000, 10, 5000)]


def score_methods(libraries: Libraries) -> np.ndarray:
    """Return the type agreement, mixing and shift ratio (rows) of the four embeddings (columns) of a table."""
    embeddings = [
        compute_scores(libraries.clean_counts),
        compute_scores(libraries.counts),
        embed_with_harmony(libraries),
        embed_integrated(libraries),
    ]
    has_shift = libraries.is_responding.any()
    return np.transpose(
        [
            (*score_neighbours(points, libraries), compute_shift_ratio(points, libraries) if has_shift else np.nan)
            for points in embeddings
        ]
    )


def print_table(rows: Iterator[tuple[str, np.ndarray]]) -> None:
    print("| Case | Type agreement | Mixing | Shift |")
    print("| --- | --- | --- | --- |")
    for name, (agreement, mixing, shift) in rows:
        cells = (
            " / ".join(f"{v:.2f}" for v in values if np.isfinite(v)) for values in (agreement, mixing[1:], shift[1:])
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def iter_simulated_rows() -> Iterator[tuple[str, np.ndarray]]:
    for name, arguments in SCENARIOS.items():
        yield name, np.mean([score_methods(simulate_libraries(**arguments, seed=seed)) for seed in SEEDS], axis=0)


def read_libraries(file_name: str, batch_column: str, type_column: str) -> Libraries:
    """Read the labelled cells of a public dataset. Type 0 is the most frequent type."""
    adata = anndata.read_h5ad(Path(os.environ["NICHELENS_SHARED"]) / "data" / f"{file_name}.h5ad")
    adata = adata[adata.obs[type_column].notna() & (adata.obs[type_column] != "Unlabelled")]
    obs, counts = adata.obs, sparse.csr_array(adata.X, dtype=np.float32)
    types = obs[type_column].value_counts().index.astype(str).get_indexer(obs[type_column].astype(str))
    batches = obs[batch_column].factorize(sort=True)[0]
    conditions = obs["condition"].factorize()[0] if "condition" in obs else 0 * batches
    return Libraries(counts, counts, types, batches, conditions, np.zeros(len(types), bool))


def scale_counts(counts: sparse.csr_array, factors: np.ndarray, group_codes: np.ndarray) -> sparse.csr_array:
    """Multiply each cell's counts by its group's row of `factors` (n_groups, n_genes), and round at random."""
    values = counts.data * factors[np.repeat(group_codes, np.diff(counts.indptr)), counts.indices]
    values = np.floor(values + np.random.default_rng(0).random(len(values))).astype(np.float32)
    return sparse.csr_array((values, counts.indices, counts.indptr), counts.shape)


def iter_real_cases() -> Iterator[tuple[str, Libraries]]:
    for name, source in REAL_DATASETS.items():
        libraries, rng = read_libraries(*source), np.random.default_rng(0)
        counts, batches = libraries.counts, libraries.batches
        efficiencies = rng.lognormal(0, REAL_EFFICIENCY_STD, (batches.max() + 1, counts.shape[1]))
        yield name, libraries
        yield f"{name}, planted efficiencies", replace(libraries, counts=scale_counts(counts, efficiencies, batches))
        is_responding, response = (batches % 2 == 1) & (libraries.types == 0), np.ones((2, counts.shape[1]))
        expressed_genes = np.argsort(-counts[libraries.types == 0].sum(axis=0))[: 2 * N_RESPONSE_GENES]
        response[1, expressed_genes[::2]] = 4
        clean_counts = scale_counts(counts, response, is_responding.astype(int))
        counts = scale_counts(clean_counts, np.sqrt(efficiencies), batches)
        yield (
            f"{name}, planted response",
            Libraries(counts, clean_counts, libraries.types, batches, batches % 2, is_responding),
        )


def print_scale_table() -> None:
    print("| Cells | Libraries | Genes | Integration | CPU seconds | Peak MB | Estimated MB |")
    print("| ---: | ---: | ---: | --- | ---: | ---: | ---: |")
    for n_cells, n_libraries, n_genes in SCALES:
        sample = simulate_libraries((20_000 // n_libraries,) * n_libraries, n_genes=n_genes, depth=n_genes / 3)
        rows = np.arange(n_cells) % 20_000
        libraries = Libraries(*(values[rows] for values in vars(replace(sample, clean_counts=sample.types)).values()))
        with tempfile.TemporaryDirectory() as directory:
            dataset = Library(directory).add_dataset(libraries.to_imported_dataset(), "cells")
            for integrate in False, True:
                task = Clusters(integrate=integrate).resolve_defaults(dataset)
                tracemalloc.start()
                start_time = time.process_time()
                task.run(dataset, Progress())
                cpu_s, peak_bytes = time.process_time() - start_time, tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                print(
                    f"| {n_cells:,} | {n_libraries:,} | {n_genes:,} | {'on' if integrate else 'off'} | {cpu_s:.0f} | "
                    f"{peak_bytes / 1e6:,.0f} | {task.estimate_memory_bytes(dataset) / 1e6:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["simulated", "real", "scale"])
    match parser.parse_args().part:
        case "simulated":
            print_table(iter_simulated_rows())
        case "real":
            print_table((name, score_methods(libraries)) for name, libraries in iter_real_cases())
        case "scale":
            print_scale_table()
