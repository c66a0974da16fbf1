"""Score the search for rare populations on the real tissues of $NICHELENS_SHARED.

    python -m benchmarks.rare_tissues unchanged
    python -m benchmarks.rare_tissues resampled [--cells N] [--seeds N]

`unchanged` clusters each tissue without and with the search, and lists the populations that it adds. `resampled` puts
30 real cells of some types, and planted programmes, among many cells that are resampled from the other types.
"""

import argparse
import os
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

from benchmarks.rare_populations import (
    LABEL_COLUMN,
    create_programmes,
    plant_populations,
    score_recovery,
    select_thinned_cells,
)
from nichelens.models.analysis.embedding.clustering import cluster_leiden
from nichelens.models.analysis.embedding.knn import find_nearest_neighbours
from nichelens.models.analysis.embedding.pca import compute_pca
from nichelens.models.analysis.embedding.rare_populations import RarePopulations, find_rare_populations
from nichelens.models.stats.blocks import split_into_blocks

THINNED_TYPES = {
    "xenium_pancreas": ["Endocrine", "Mast"],
    "xenium_mouse_brain": [],
    "merfish_hypothalamus_6sections": ["Ependymal", "Microglia"],
    "scrna_mop_cortex": ["Macrophage", "Endo", "Vip", "OPC"],
    "seqfish_embryo_2planes": ["Erythroid", "Neural crest"],
}
STRENGTHS = 1.0, 0.5, 0.25, 0.12, 0.06
N_DONORS = 16  # the similar cells from which a resampled cell takes its counts


def read_tissue(name: str) -> ad.AnnData:
    """Return the cells that have counts. A tissue without cell types gets a single one."""
    adata = ad.read_h5ad(Path(os.environ["NICHELENS_SHARED"]) / "data" / f"{name}.h5ad")
    labels = adata.obs[LABEL_COLUMN].astype(str) if LABEL_COLUMN in adata.obs else "cell"
    obs = pd.DataFrame({LABEL_COLUMN: labels}, adata.obs_names)
    adata = ad.AnnData(sparse.csr_matrix(adata.X, dtype=np.float32), obs, adata.var[[]])
    return adata[np.diff(adata.X.indptr) > 0].copy()


def compute_points(adata: ad.AnnData) -> np.ndarray:
    counts, gene_mask = sparse.csr_array(adata.X), np.ones(adata.n_vars, bool)
    return compute_pca(counts, np.arange(adata.n_obs), gene_mask, value_scale="counts", seed=0)


def search_tissue(adata: ad.AnnData, points: np.ndarray) -> RarePopulations:
    counts, gene_mask = sparse.csr_array(adata.X), np.ones(adata.n_vars, bool)
    return find_rare_populations(counts, np.arange(adata.n_obs), gene_mask, points, value_scale="counts", seed=0)


def resample_cells(adata: ad.AnnData, donors: np.ndarray, n_cells: int, rng: np.random.Generator) -> ad.AnnData:
    """Draw each gene's count from another of a random cell's `donors`. Whole copies would be rare populations."""
    counts, templates = adata.X.toarray(), rng.integers(adata.n_obs, size=n_cells)
    blocks = []
    for rows in split_into_blocks(templates, 5000):
        choices = rng.integers(N_DONORS, size=(len(rows), adata.n_vars), dtype=np.uint8)
        blocks.append(sparse.csr_matrix(counts[np.take_along_axis(donors[rows], choices, 1), np.arange(adata.n_vars)]))
    obs = adata.obs.iloc[templates].set_axis(np.arange(n_cells).astype(str))
    return ad.AnnData(sparse.vstack(blocks), obs, adata.var)


def report_unchanged_tissue(name: str) -> None:
    adata = read_tissue(name)
    points = compute_points(adata)
    populations = search_tissue(adata, points)
    print(f"{name}, {adata.n_obs:,} cells")
    for title, rare_codes in ("without the search", None), ("with the search", populations.codes):
        codes = cluster_leiden(points, resolution=1, seed=0, rare_codes=rare_codes)
        print(f"  {title}: {codes.max() + 1} clusters, ARI {adjusted_rand_score(adata.obs[LABEL_COLUMN], codes):.3f}")
    for code, markers in enumerate(populations.marker_indices):
        print(f"  {(populations.codes == code).sum()} cells:", *adata.var_names[markers[:5]])


def report_resampled_tissue(name: str, n_cells: int, n_seeds: int) -> None:
    adata, type_names = read_tissue(name), THINNED_TYPES[name]
    labels = adata.obs[LABEL_COLUMN].to_numpy()
    background = adata[~np.isin(labels, [*type_names, "Ambiguous"])].copy()[:40_000]
    donors = find_nearest_neighbours(*[compute_points(background)] * 2, N_DONORS)
    for seed in range(n_seeds):
        rare_cells = adata[select_thinned_cells(labels, type_names, seed=seed) & np.isin(labels, type_names)]
        resampled_cells = resample_cells(background, donors, n_cells, np.random.default_rng(seed))
        study = ad.concat([resampled_cells, rare_cells], index_unique="-")
        programmes = create_programmes(study.n_vars, STRENGTHS, seed=seed)
        plant_populations(study, programmes, seed=seed)
        populations = search_tissue(study, compute_points(study))
        titles = {programme.name: f"strength {programme.strength}" for programme in programmes}
        scores = {
            titles.get(label, label): score_recovery(populations.codes, (study.obs[LABEL_COLUMN] == label).to_numpy())
            for label in [*titles, *type_names]
        }
        summary = ", ".join(f"{title} {score:.2f}" for title, score in scores.items())
        print(f"{name}, seed {seed}: {len(populations.marker_indices)} populations; F1: {summary}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["unchanged", "resampled"])
    parser.add_argument("--cells", type=int, default=300_000)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for name in THINNED_TYPES:
        if arguments.mode == "unchanged":
            report_unchanged_tissue(name)
        else:
            report_resampled_tissue(name, arguments.cells, arguments.seeds)


if __name__ == "__main__":
    main()
