"""Measure the accuracy and the speed of spatial domains. Every mode needs NICHELENS_SHARED.

    python benchmarks/domains.py {real,planted,scale} [--seeds N]

`real` scores the layers of two cortex datasets, whole and in parts. `planted` fills domains of known shapes with real
cells. `scale` measures time and memory on large studies.
"""

import argparse
import os
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree
from sklearn.metrics import adjusted_rand_score

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.study_generator import TemplateSection, generate_study
from nichelens.data.core.dataset import Dataset
from nichelens.data.library import Library
from nichelens.data.runtime.progress import Progress
from nichelens.models.tasks.domains import DOMAIN_COLUMN, Domains, DomainsOutput
from tests.builders import build_imported_dataset

N_PLANTED_SECTIONS, N_PLANTED_CELLS = 3, 2500  # cells per section
MIN_TYPE_CELLS = 200
MIN_COMPOSITION_DIFFERENCE = 0.4  # the total variation distance between any two planted domains
BATCH_LOG_STD = 0.3

type ShapeFunction = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]


def read_shared(name: str) -> anndata.AnnData:
    return anndata.read_h5ad(get_shared_path(name))


def get_shared_path(name: str) -> Path:
    return Path(os.environ["NICHELENS_SHARED"]) / "data" / f"{name}.h5ad"


def add_tissue(library: Library, adata: anndata.AnnData, section: str = "sample") -> Dataset:
    """Add only the counts, the positions and the sections."""
    columns = {"section": pd.Categorical(adata.obs[section].to_numpy(str))}
    imported = build_imported_dataset(adata.X, np.asarray(adata.obsm["spatial"]), columns, section="section")
    return library.add_dataset(imported, library.find_unused_name("tissue"))


def compute_domains(dataset: Dataset, n_domains: int | None, seed: int = 0) -> DomainsOutput:
    return Domains(domains=n_domains, seed=seed).resolve_defaults(dataset).run(dataset, Progress())


def report_accuracy(library: Library, name: str, adata: anndata.AnnData, n_seeds: int) -> None:
    """Print the mean adjusted Rand index over sections with `obs["layer"]`, and the suggested number, for each seed."""
    dataset, n_domains = add_tissue(library, adata), adata.obs["layer"].nunique()
    scores, suggested_counts = [], []
    for seed in range(n_seeds):
        output = compute_domains(dataset, n_domains, seed)
        table = adata.obs.assign(domain=output.cell_table[DOMAIN_COLUMN].cat.codes.to_numpy()).dropna(subset="layer")
        sections = table.groupby("sample", observed=True)
        scores.append(np.mean([adjusted_rand_score(rows["layer"], rows["domain"]) for _, rows in sections]))
        suggested_counts.append(output.suggested_count)
    print(f"{name}: {n_domains} domains, ARI {np.round(scores, 3)}, suggested {suggested_counts}", flush=True)


def measure_real(library: Library, n_seeds: int) -> None:
    for name in ("visium_dlpfc_4slices", "starmap_mpfc_3samples"):
        adata = read_shared(name)
        report_accuracy(library, name, adata, n_seeds)
        sections = sorted(adata.obs["sample"].unique())
        for subset in [sections[:2], sections[-2:], *([section] for section in sections)]:
            report_accuracy(library, "  " + " + ".join(subset), adata[adata.obs["sample"].isin(subset)].copy(), 1)


def assign_layers(positions: np.ndarray, section_index: int, rng: np.random.Generator) -> np.ndarray:
    """Five wavy layers, which hold 10% to 33% of the cells."""
    return np.searchsorted(
        [0.12, 0.45, 0.55, 0.8], positions[:, 0] + 0.06 * np.sin(6 * positions[:, 1] + section_index)
    )


def assign_nests(positions: np.ndarray, section_index: int, rng: np.random.Generator) -> np.ndarray:
    """A background with large nests, small nests, and lesions that only the first section has."""
    codes = np.zeros(len(positions), int)
    for code, radius, count in [(1, 0.16, 3), (2, 0.07, 5), (3, 0.14, 2 * (section_index == 0))]:
        for centre in rng.random((count, 2)):
            codes[np.hypot(*(positions - centre).T) < radius] = code
    return codes


def assign_patches(positions: np.ndarray, section_index: int, rng: np.random.Generator) -> np.ndarray:
    """Twelve Voronoi patches of eight domains."""
    return KDTree(rng.random((12, 2))).query(positions)[1] % 8


def plant_domains(source: anndata.AnnData, label: str, assign: ShapeFunction, seed: int) -> anndata.AnnData:
    """Fill each domain with its own mix of real cell types, and thin genes at rates that vary by section."""
    rng = np.random.default_rng(seed)
    positions = rng.random((N_PLANTED_SECTIONS, N_PLANTED_CELLS, 2))
    codes = np.concatenate([assign(points, index, rng) for index, points in enumerate(positions)])
    members = source.obs.groupby(label, observed=True).indices.values()
    members = [indices for indices in members if len(indices) >= MIN_TYPE_CELLS]
    compositions: list[np.ndarray] = []
    while len(compositions) <= codes.max():
        candidate = rng.dirichlet(np.full(len(members), 0.4))
        if all(abs(candidate - other).sum() / 2 >= MIN_COMPOSITION_DIFFERENCE for other in compositions):
            compositions.append(candidate)
    cell_indices = [rng.choice(members[rng.choice(len(members), p=compositions[code])]) for code in codes]
    section_codes = np.repeat(np.arange(N_PLANTED_SECTIONS), N_PLANTED_CELLS)
    rates = (0.7 * rng.lognormal(0, BATCH_LOG_STD, (N_PLANTED_SECTIONS, source.n_vars))).clip(max=1)
    counts = rng.binomial(np.rint(source.X[cell_indices].toarray()).astype(int), rates[section_codes])
    obs = pd.DataFrame({"sample": section_codes, "layer": codes}, index=np.arange(len(codes)).astype(str))
    return anndata.AnnData(sparse.csr_array(counts), obs=obs, obsm={"spatial": positions.reshape(-1, 2)})


def measure_planted(library: Library, n_seeds: int) -> None:
    for name, label in [("merfish_hypothalamus_6sections", "cell_class"), ("xenium_pancreas", "cell_type")]:
        source = read_shared(name)
        for index, assign in enumerate([assign_layers, assign_nests, assign_patches]):
            tissue = plant_domains(source, label, assign, seed=100 + index)
            report_accuracy(library, f"{name}, {assign.__name__.removeprefix('assign_')}", tissue, n_seeds)


def iter_large_studies() -> Iterator[tuple[str, anndata.AnnData, int | None]]:
    """Yield a description, a study and a number of domains."""
    study = generate_study(TemplateSection(get_shared_path("seqfish_embryo_2planes")), 1_000_000, spatial=True)
    yield "1,000,000 cells, 351 genes, 12 sections", study, None
    study = generate_study(TemplateSection(get_shared_path("merfish_hypothalamus")), 200_000, spatial=True)
    strips = study.obs.assign(x=study.obsm["spatial"][:, 0]).groupby("section", observed=True)["x"].rank(pct=True)
    study.obs["section"] = study.obs["section"].astype(str) + "-" + np.ceil(25 * strips).astype(str)
    yield "200,000 cells, 135 genes, 300 sections", study, 40
    wide = read_shared("seqfishplus_cortex_10kgenes")
    rng, n_copies = np.random.default_rng(0), 55
    counts = sparse.vstack([sparse.csr_array(wide.X)] * n_copies, format="csr")
    counts.data = rng.binomial(np.rint(counts.data).astype(np.int32), 0.3).astype(np.float32)
    counts.eliminate_zeros()
    obs = pd.DataFrame({"section": np.tile(wide.obs["sample"], n_copies)}).rename(index=str)
    positions = np.vstack([wide.obsm["spatial"] + 1e5 * index for index in range(n_copies)])
    yield "50,215 cells, 10,000 genes, 7 sections", anndata.AnnData(counts, obs=obs, obsm={"spatial": positions}), None


def measure_scale(library: Library, n_seeds: int) -> None:
    for description, study, n_domains in iter_large_studies():
        dataset = add_tissue(library, study, "section")
        tracemalloc.start()
        start = time.process_time()
        output = compute_domains(dataset, n_domains)
        seconds, peak_bytes = time.process_time() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{description}: {len(output.domain_table)} domains, {seconds:.0f} CPU s, {peak_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    modes = {"real": measure_real, "planted": measure_planted, "scale": measure_scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        modes[arguments.mode](Library(directory), arguments.seeds)
