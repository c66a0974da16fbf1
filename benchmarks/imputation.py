"""Measure the accuracy, the calibration and the speed of `nichelens impute`.

    python -m benchmarks.imputation accuracy     held-out genes of real tissues, against nearest neighbours
    python -m benchmarks.imputation corrected    raw against resolVI-corrected counts as the input
    python -m benchmarks.imputation scale        1,000,000 cells, with a reference of 100,000 cells x 20,000 genes

NICHELENS_SHARED must name the directory that benchmarks/resolvi.py describes.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from benchmarks.resolvi import accept, trials
from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.core.manifest import Roles
from nichelens.data.library import Library
from nichelens.models.api import Atlas, Impute, Workspace

PAIRS = {
    "Xenium brain": ("xenium_mouse_brain", "scrna_mop_cortex"),
    "MERFISH hypothalamus": ("merfish_hypothalamus", "scrna_hypothalamus"),
    "STARmap cortex": ("starmap_mpfc_3samples", "scrna_mop_cortex"),
    "seqFISH+ cortex": ("seqfishplus_cortex_10kgenes", "scrna_mop_cortex"),
}
GENE_OFFSETS = (0, 2)  # every fifth shared gene is held out, starting with these
N_PCS, N_NEIGHBOURS = 25, 30
N_TYPES, N_PANEL_GENES, N_REFERENCE_GENES, BLOCK_CELLS = 50, 300, 20_000, 10_000
TIMING_SCRIPT = """
import json, re, sys, threading, time
from nichelens.dashboard.cli import main
def read_gb(key):
    return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1e6
def sample_memory():
    while True:
        allocated_gb.append(read_gb("RssAnon"))
        time.sleep(0.1)
allocated_gb, start_time = [], time.perf_counter()
threading.Thread(target=sample_memory, daemon=True).start()
main(sys.argv[1:], standalone_mode=False)
times = {"cpu_s": time.process_time(), "wall_s": time.perf_counter() - start_time}
print(json.dumps(times | {"peak_gb": read_gb("VmHWM"), "without_mapped_files_gb": max(allocated_gb)}))
"""


def read_pair(name: str) -> tuple[ad.AnnData, ad.AnnData]:
    tissue_name, reference_name = PAIRS[name]
    tissue = accept.read_dataset(tissue_name, 20 if tissue_name == "xenium_mouse_brain" else 1)
    # Sections are moved apart, because the scoring script takes all positions to be in one coordinate system.
    tissue.obsm["spatial"] = tissue.obsm["spatial"] + 1e6 * pd.factorize(tissue.obs["sample"])[0][:, None]
    is_hypothalamus = reference_name == "scrna_hypothalamus"
    return tissue, accept.read_hypothalamus_reference() if is_hypothalamus else accept.read_dataset(reference_name)


def list_held_out_genes(tissue: ad.AnnData, reference: ad.AnnData, offset: int) -> list[str]:
    return sorted(set(tissue.var_names) & set(reference.var_names))[offset::5]


@contextmanager
def open_pair(tissue: ad.AnnData, reference: ad.AnnData, genes: list[str]) -> Iterator[Atlas]:
    """Yield `tissue` without `genes`, in a temporary library that also has the dataset "reference"."""
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(directory, quiet=True)
        workspace.add(trials.blind(reference, positions=False), "reference", section="sample")
        yield workspace.add(trials.blind(tissue[:, ~tissue.var_names.isin(genes)]), "tissue", section="sample")


def log_normalize(adata: ad.AnnData, genes: list[str]) -> np.ndarray:
    library_sizes = np.maximum(np.asarray(adata.X.sum(axis=1)).reshape(-1, 1), 1)
    return np.log1p(sparse.csr_array(adata[:, genes].X).toarray() / library_sizes * np.median(library_sizes))


def impute_by_neighbours(tissue: ad.AnnData, reference: ad.AnnData, genes: list[str]) -> pd.DataFrame:
    """Average over the nearest reference cells in joint principal components of each dataset's z-scores."""
    shared_genes = sorted(set(tissue.var_names) & set(reference.var_names) - set(genes))
    blocks = [log_normalize(adata[:, shared_genes], shared_genes) for adata in (reference, tissue)]
    z_scores = np.vstack([(block - block.mean(axis=0)) / (block.std(axis=0) + 1e-9) for block in blocks])
    scores = PCA(N_PCS, random_state=0).fit_transform(z_scores)
    scores /= np.linalg.norm(scores, axis=1, keepdims=True)
    search = NearestNeighbors(n_neighbors=N_NEIGHBOURS).fit(scores[: reference.n_obs])
    values = search.kneighbors_graph(scores[reference.n_obs :]) @ log_normalize(reference, genes)
    return pd.DataFrame(values / N_NEIGHBOURS, columns=genes)


def format_scores(tissue: ad.AnnData, imputed: pd.DataFrame) -> str:
    return "{cell_r:.2f} / {map_r:.2f}".format(**accept.real.score_imputation(tissue, imputed))


def measure_accuracy() -> None:
    print("| Tissue | First gene | Genes | Neighbours | Nichelens | Bias of expected r | Mean error | Correlation |")
    for name in PAIRS:
        tissue, reference = read_pair(name)
        for offset in GENE_OFFSETS:
            genes = list_held_out_genes(tissue, reference, offset)
            with open_pair(tissue, reference, genes) as atlas:
                expected_r = atlas.impute("reference").table().set_index("name")["expected_r"][genes]
                imputed = atlas.get_imputed_expression(genes).reset_index(drop=True)
            observed_r = imputed.corrwith(pd.DataFrame(log_normalize(tissue, genes), columns=genes)).fillna(0)
            baseline = format_scores(tissue, impute_by_neighbours(tissue, reference, genes))
            print(
                f"| {name} | {offset + 1} | {len(genes)} | {baseline} | {format_scores(tissue, imputed)} "
                f"| {(expected_r - observed_r).mean():+.2f} | {(expected_r - observed_r).abs().mean():.2f} "
                f"| {expected_r.corr(observed_r):.2f} |",
                flush=True,
            )


def compare_layers() -> None:
    for name in ("MERFISH hypothalamus", "STARmap cortex", "Xenium brain"):
        tissue, reference = read_pair(name)
        genes = list_held_out_genes(tissue, reference, 0)
        with open_pair(tissue, reference, genes) as atlas:
            atlas.denoise()
            for layer in ("raw", "corrected"):
                atlas.impute("reference", layer=layer)
                print(name, layer, format_scores(tissue, atlas.get_imputed_expression(genes)), flush=True)


def simulate_dataset(
    profiles: np.ndarray, n_cells: int, library_size: int, rng: np.random.Generator, *, is_spatial: bool
) -> ImportedDataset:
    """Sample cells of the types `profiles` (n_types, n_genes). One block of counts is repeated in random order."""
    rates = library_size * profiles / profiles.sum(axis=1, keepdims=True)
    cells_per_type = BLOCK_CELLS // len(rates)
    block = sparse.vstack([sparse.csr_array(rng.poisson(rate, (cells_per_type, len(rate)))) for rate in rates])
    gene_names = [f"Gene{index}" for index in range(profiles.shape[1])]
    return ImportedDataset(
        values=block.astype(np.float32)[rng.integers(BLOCK_CELLS, size=n_cells)],
        is_counts=True,
        genes=pd.DataFrame({"name": gene_names, "symbol": gene_names, "id": ""}),
        cell_ids=pd.RangeIndex(n_cells).astype(str),
        columns=pd.DataFrame(index=range(n_cells)),
        roles=Roles(),
        positions=rng.uniform(0, 10_000, (n_cells, 2)) if is_spatial else None,
        unit="µm" if is_spatial else None,
    )


def measure_scale() -> None:
    rng = np.random.default_rng(0)
    profiles = rng.lognormal(0, 1.5, N_REFERENCE_GENES) * rng.lognormal(0, 1, (N_TYPES, N_REFERENCE_GENES))
    with tempfile.TemporaryDirectory() as directory:
        library = Library(directory)
        library.add_dataset(simulate_dataset(profiles, 100_000, 3000, rng, is_spatial=False), "reference")
        panel = profiles[:, :N_PANEL_GENES]
        tissue = library.add_dataset(simulate_dataset(panel, 1_000_000, 200, rng, is_spatial=True), "tissue")
        arguments = ["--library", directory, "impute", "tissue", "--reference", "reference"]
        output = subprocess.check_output([sys.executable, "-c", TIMING_SCRIPT, *arguments], text=True)
        estimate_gb = Impute(reference="reference").estimate_memory_bytes(tissue) / 1e9
        print(json.loads(output.splitlines()[-1]) | {"estimate_gb": estimate_gb})
        imputed_genes = library.dataset("tissue").get_imputed_genes()
        for gene_index in range(3):
            start_time = time.process_time()
            imputed_genes.get_map_values(gene_index)
            print(f"One gene: {time.process_time() - start_time:.2f} CPU s")


if __name__ == "__main__":
    {"accuracy": measure_accuracy, "corrected": compare_layers, "scale": measure_scale}[sys.argv[1]]()
