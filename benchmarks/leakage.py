"""Measure how much leakage `nichelens denoise` removes from unmodified real tissue, and what it retains.

    python -m benchmarks.leakage tissues        without labels, and with half of them
    python -m benchmarks.leakage peer PYTHON    compared with scvi-tools, which the interpreter PYTHON must have
    python -m benchmarks.leakage anchor         with and without dissociated cells as the anchor
    python -m benchmarks.leakage null           dissociated cells at random positions, which have no leakage

NICHELENS_SHARED must name the directory that benchmarks/resolvi.py describes.
"""

import sys
import tempfile
from collections.abc import Callable

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.resolvi import (
    MIN_COUNTS,
    SHARED_DIRECTORY,
    BenchmarkLibrary,
    print_metrics,
    run_scvi_tools,
    to_imported_dataset,
)
from nichelens.data.core.groups import build_groups_from_codes
from nichelens.models.analysis.embedding.clustering import cluster_leiden
from nichelens.models.analysis.embedding.pca import compute_pca
from nichelens.models.api import Workspace
from nichelens.models.metrics.leakage import find_neighbour_indices, score_leakage

# Each file, with its column of cell types. The brain has none, and is scored on clusters of its raw counts.
LABEL_COLUMNS = {
    "xenium_pancreas_crop": "cell_type",
    "xenium_pancreas": "cell_type",
    "merfish_hypothalamus": "cell_class",
    "merfish_hypothalamus_6sections": "cell_class",
    "xenium_mouse_brain": None,
    "seqfish_embryo_2planes": "cell_type",
    "starmap_mpfc_3samples": "cell_type",
}
MIXED_LABELS = ["Unassigned", "Ambiguous", "Acinar-mixed", "Low quality"]  # these cells are fitted, but not scored
ANCHORS = {"merfish_hypothalamus": "scrna_hypothalamus", "xenium_mouse_brain": "scrna_mop_cortex"}
PEER_TISSUES = "xenium_pancreas_crop", "merfish_hypothalamus"
REPORTED_SCORES = (
    "leakage_removed",
    "median_pair_leakage_removed",
    "own_markers_retained",
    "worst_type_markers_retained",
    "counts_retained",
)


def read_cells(name: str, min_counts: int = 1) -> ad.AnnData:
    adata = ad.read_h5ad(SHARED_DIRECTORY / "data" / f"{name}.h5ad")
    return adata[np.asarray(adata.X.sum(1)).ravel() >= min_counts].copy()


def label_tissue(adata: ad.AnnData, label_column: str | None) -> ad.AnnData:
    """Set the column `cell_type` to the labels that score a fit."""
    if label_column is None:
        cell_indices, gene_mask = np.arange(adata.n_obs), np.ones(adata.n_vars, bool)
        scores = compute_pca(sparse.csr_array(adata.X), cell_indices, gene_mask, value_scale="counts", seed=0)
        labels = pd.Series(cluster_leiden(scores, resolution=0.3, seed=0), adata.obs_names).astype(str)
    else:
        labels = adata.obs[label_column].astype(str)
    adata.obs["cell_type"] = pd.Categorical(labels.where(~labels.isin(MIXED_LABELS)))
    return adata


def read_tissue(name: str, min_counts: int = 1) -> ad.AnnData:
    return label_tissue(read_cells(name, min_counts), LABEL_COLUMNS[name])


def read_imaging_crop() -> ad.AnnData:
    """Read a small Xenium output directory of the same pancreas, and score it on clusters of its raw counts."""
    with tempfile.TemporaryDirectory() as directory:
        atlas = Workspace(directory).add(SHARED_DIRECTORY / "data" / "imaging" / "xenium_pancreas", name="crop")
        adata = atlas.to_anndata().copy()
    adata.obs["sample"] = "crop"
    return label_tissue(adata[np.asarray(adata.X.sum(1)).ravel() > 0].copy(), None)


def score_correction(adata: ad.AnnData, corrected: sparse.csr_array) -> dict[str, float]:
    sections = build_groups_from_codes(pd.factorize(adata.obs["sample"])[0])
    neighbour_indices = find_neighbour_indices(np.asarray(adata.obsm["spatial"]), sections)
    scores = score_leakage(adata.X, corrected, neighbour_indices, adata.obs["cell_type"].cat.codes.to_numpy())
    return {"cells": adata.n_obs} | {name: getattr(scores, name) for name in REPORTED_SCORES}


def evaluate_fit(adata: ad.AnnData, *, use_labels: bool = False, anchor: ad.AnnData | None = None) -> dict[str, float]:
    """Denoise `adata` and score it. With `use_labels`, the fit reads the labels of a random half of the cells."""
    visible = adata.copy()
    visible.obs["cell_type"] = adata.obs["cell_type"].where(np.random.default_rng(0).random(adata.n_obs) < 0.5)
    library = BenchmarkLibrary(visible)
    options = ["--use-labels", "--label", "cell_type"] if use_labels else []
    if anchor is not None:
        library.library.add_dataset(to_imported_dataset(anchor), "anchor")
        options += ["--anchor", "anchor"]
    cpu_s = library.time_command("denoise", "tissue", *options)["cpu_s"]
    return score_correction(adata, library.library.dataset("tissue").sparse_layer("corrected").by_cell) | {
        "cpu_s": cpu_s
    }


def benchmark_tissues() -> None:
    for name in "imaging crop", *LABEL_COLUMNS:
        adata = read_tissue(name) if name in LABEL_COLUMNS else read_imaging_crop()
        print_metrics(name, evaluate_fit(adata))
        print_metrics(f"{name}, half of the labels", evaluate_fit(adata, use_labels=True))


def benchmark_scvi_tools(python: str) -> None:
    for name in PEER_TISSUES:
        adata = read_tissue(name, MIN_COUNTS)
        stage_seconds, estimates = run_scvi_tools(python, adata, n_epochs=50)
        scores = score_correction(adata, sparse.csr_array(estimates.layers["corrected"]))
        print_metrics(f"{name}, scvi-tools", scores | {"cpu_s": sum(stage_seconds.values())})
        print_metrics(f"{name}, nichelens", evaluate_fit(adata))


def benchmark_anchor() -> None:
    for name, anchor_name in ANCHORS.items():
        adata = read_tissue(name)
        print_metrics(name, evaluate_fit(adata))
        print_metrics(f"{name}, anchored", evaluate_fit(adata, anchor=read_cells(anchor_name)))


def benchmark_null() -> None:
    adata = read_cells("scrna_mop_cortex")
    adata.obs["sample"], adata.obsm["spatial"] = "one", np.random.default_rng(0).random((adata.n_obs, 2))
    library = BenchmarkLibrary(adata)
    library.time_denoise()
    corrected = library.library.dataset("tissue").sparse_layer("corrected").by_cell
    print_metrics("random positions", {"counts_retained": corrected.sum() / adata.X.sum()})


BENCHMARKS: dict[str, Callable[..., None]] = {
    "tissues": benchmark_tissues,
    "peer": benchmark_scvi_tools,
    "anchor": benchmark_anchor,
    "null": benchmark_null,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in BENCHMARKS:
        sys.exit(__doc__)
    BENCHMARKS[sys.argv[1]](*sys.argv[2:])
