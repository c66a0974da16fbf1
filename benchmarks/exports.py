"""Measure the CPU time and memory of the exports for R.

    python -m benchmarks.exports [--cells N] [--genes N]

The dataset has 100 non-zero counts per cell, 30 cell types and 12 replicates. Memory is the peak of Python's, NumPy's
and Arrow's allocations, without the library's memory-mapped files.
"""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from benchmarks.readers import iter_count_blocks
from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.core.manifest import Roles
from nichelens.models.api import Workspace

ENTRIES_PER_CELL = 100


def build_dataset(n_cells: int, n_genes: int) -> ImportedDataset:
    rng, names = np.random.default_rng(0), [f"Gene{index}" for index in range(n_genes)]
    block = sparse.csr_array(next(iter_count_blocks(n_cells, n_genes, ENTRIES_PER_CELL / n_genes)))
    animals = rng.integers(12, size=n_cells)
    columns = pd.DataFrame({"animal": animals, "condition": animals % 2, "cell_type": rng.integers(30, size=n_cells)})
    return ImportedDataset(
        values=block[np.arange(n_cells) % block.shape[0]],
        is_counts=True,
        genes=pd.DataFrame({"name": names, "symbol": names, "id": ""}),
        cell_ids=pd.Index([f"cell{index}" for index in range(n_cells)]),
        columns=columns.astype("category").assign(area=rng.gamma(5, 20, n_cells)),
        roles=Roles(section="animal", replicate="animal", condition="condition", label="cell_type"),
        positions=rng.uniform(0, 5000, (n_cells, 2)),
        embeddings={"X_umap": rng.normal(size=(n_cells, 2))},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--genes", type=int, default=500)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory, "library"), quiet=True)
        workspace.library.add_dataset(build_dataset(arguments.cells, arguments.genes), "study")
        for export in workspace["study"].export_pseudobulk, workspace["study"].export_mtx:
            path, start_time = Path(directory, f"{export.__name__}.zip"), time.process_time()
            tracemalloc.start()
            export(path)
            peak_bytes = tracemalloc.get_traced_memory()[1] + (pa.default_memory_pool().max_memory() or 0)
            tracemalloc.stop()
            print(
                f"{export.__name__}: {time.process_time() - start_time:.1f} CPU s, {peak_bytes / 1e9:.2f} GB of "
                f"memory, {path.stat().st_size / 1e6:,.1f} MB written"
            )


if __name__ == "__main__":
    main()
