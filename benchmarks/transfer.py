"""Measure the alignment of two platforms, and the spatial mapping of real dissociated cells.

    python -m benchmarks.transfer alignment    cell type agreement of neighbours, against z-scoring each dataset
    python -m benchmarks.transfer anatomy      dissociated hypothalamus on six MERFISH sections
    python -m benchmarks.transfer layers       dissociated motor cortex on STARmap and Visium sections

NICHELENS_SHARED must name a directory outside the repository that has the real datasets (data/) and the scripts that
score them (checks/).
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.core.manifest import Roles
from nichelens.data.library import Library
from nichelens.models.alignment.aligned_cells import align_cells
from nichelens.models.alignment.datasets import load_dataset_pair
from nichelens.models.analysis.embedding.knn import find_nearest_neighbours
from nichelens.models.remap.output import LocateOutput
from nichelens.models.running import run
from nichelens.models.stats.dense_pca import fit_pca
from nichelens.models.stats.distances import normalize_rows
from nichelens.models.tasks.locate import Locate

sys.path.insert(0, str(Path(os.environ["NICHELENS_SHARED"]) / "checks"))

import accept
import real_tissue
import trials

N_NEIGHBOURS = 15
CORTEX_CLASSES = {"Astro": "Astrocyte", "Oligo": "OD Mature", "OPC": "OD Immature", "Endo": "Endothelial"}
CORTEX_CLASSES |= {"Macrophage": "Microglia"} | dict.fromkeys(["Pvalb", "Sst", "Lamp5", "Vip"], "Inhibitory")
SEQFISH_CLASSES = {"Excitatory neuron": "Excitatory", "Interneuron": "Inhibitory", "Oligodendrocyte": "OD Mature"}


def build_library(directory: str, reference: ad.AnnData, query: ad.AnnData, *, has_spots: bool = False) -> Library:
    """Add the datasets "reference" and "query", without labels and without the query's positions."""
    library = Library(Path(directory) / "library")
    for name, adata in ("reference", reference), ("query", query):
        imported = ImportedDataset(
            values=sparse.csr_array(adata.X),
            is_counts=True,
            genes=pd.DataFrame({"name": adata.var_names, "symbol": adata.var_names, "id": ""}),
            cell_ids=pd.Index(np.arange(adata.n_obs).astype(str)),
            columns=adata.obs[["sample"]].astype(str).astype("category").reset_index(drop=True),
            roles=Roles(section="sample"),
            positions=adata.obsm.get("spatial") if name == "reference" else None,
            observation_type="spots" if has_spots and name == "reference" else "cells",
        )
        library.add_dataset(imported, name)
    return library


def iter_sections(name: str) -> Iterator[tuple[str, ad.AnnData]]:
    adata = accept.read_dataset(name)
    for section in adata.obs["sample"].unique():
        yield section, adata[adata.obs["sample"] == section].copy()


def map_query(reference: ad.AnnData, query: ad.AnnData, *, has_spots: bool = False) -> dict[str, np.ndarray]:
    """Return the displayed layout and the point estimates of the query."""
    with tempfile.TemporaryDirectory() as directory:
        library = build_library(directory, reference, query, has_spots=has_spots)
        output = LocateOutput.from_result(run(Locate(reference=("reference",)), library.dataset("query")))
        return {"layout": np.array(output.positions), "point estimates": np.array(output.mean_positions)}


def measure_anatomy() -> None:
    query = accept.read_hypothalamus_reference()
    for name, reference in iter_sections("merfish_hypothalamus_6sections"):
        layouts, type_sizes = map_query(reference, query), reference.obs["cell_class"].value_counts()
        types = query.obs["cell_class"].where(query.obs["cell_class"].isin(type_sizes.index[type_sizes > 1]))
        for kind, positions in layouts.items():
            print(name, kind, real_tissue.score_anatomy(reference, types, positions), flush=True)


def measure_layers() -> None:
    query = accept.read_dataset("scrna_mop_cortex")
    for dataset_name, has_spots in ("starmap_mpfc_3samples", False), ("visium_dlpfc_4slices", True):
        for name, reference in iter_sections(dataset_name):
            reference.obs["layer"] = reference.obs["layer"].astype(object).replace(["L2", "L3"], "L2/3")
            positions = map_query(reference, query, has_spots=has_spots)["layout"]
            print(name, real_tissue.score_layers(reference, query.obs["layer"], positions), flush=True)


def add_batch_effects(adata: ad.AnnData, n_batches: int) -> ad.AnnData:
    """Split the cells into libraries, each with its own depth and its own log-normal gene efficiencies."""
    rng, counts = np.random.default_rng(0), sparse.coo_array(adata.X)
    batches = rng.integers(n_batches, size=adata.n_obs)
    rates = np.minimum(rng.lognormal(0, 0.7, (n_batches, adata.n_vars)) * rng.uniform(0.25, 0.6, (n_batches, 1)), 1)
    counts.data = rng.binomial(counts.data.astype(int), rates[batches[counts.row], counts.col])
    return ad.AnnData(counts.tocsr(), obs=adata.obs.assign(sample=batches), var=adata.var)


def iter_labelled_pairs() -> Iterator[tuple[str, ad.AnnData, ad.AnnData]]:
    """Yield a name, a reference and a query, which both have comparable labels in `cell_class`."""
    dissociated, merfish = accept.read_hypothalamus_reference(), accept.read_dataset("merfish_hypothalamus")
    yield "hypothalamus: scRNA-seq to MERFISH", dissociated, merfish
    yield "hypothalamus: MERFISH to scRNA-seq", merfish, dissociated
    yield "only neurons", dissociated, merfish[merfish.obs["cell_class"].isin(["Excitatory", "Inhibitory"])]
    yield "only glia", dissociated, merfish[merfish.obs["cell_class"].isin(["Astrocyte", "OD Mature", "OD Immature"])]
    yield "20 libraries", dissociated, add_batch_effects(merfish, 20)
    yield "30 random shared genes", dissociated[:, np.random.default_rng(0).permutation(134)[:30]], merfish
    cortex, seqfish = accept.read_dataset("scrna_mop_cortex"), accept.read_dataset("seqfishplus_cortex_10kgenes")
    cortex.obs["cell_class"] = [CORTEX_CLASSES.get(name, "Excitatory") for name in cortex.obs["cell_type"]]
    seqfish.obs["cell_class"] = [SEQFISH_CLASSES.get(name, name) for name in seqfish.obs["cell_type"]]
    yield "cortex: scRNA-seq to seqFISH+, which has more types", cortex, seqfish
    yield "cortex scRNA-seq to hypothalamus MERFISH", cortex, merfish
    yield "5,000 shared genes, simulated platform", *trials.other_platform(trials.halves(seqfish[:, :5000].copy()))


def embed_z_scores(reference_counts: np.ndarray, query_counts: np.ndarray) -> list[np.ndarray]:
    """The baseline: z-score each side's log-normalized shared genes, and take 25 joint principal components."""
    sides = []
    for counts in reference_counts, query_counts:
        library_sizes = counts.sum(axis=1, keepdims=True)
        values = np.log1p(counts / library_sizes * np.median(library_sizes))
        sides.append((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-6))
    axes, _ = fit_pca(np.vstack(sides), 25, np.random.default_rng(0))
    return [normalize_rows(values @ axes) for values in sides]


def measure_alignment() -> None:
    for name, reference, query in iter_labelled_pairs():
        with tempfile.TemporaryDirectory() as directory:
            library, rng = build_library(directory, reference, query), np.random.default_rng(0)
            cells = load_dataset_pair(library.dataset("reference"), library.dataset("query"), rng)
            embeddings = {
                "aligned": [side.compute_points(slice(None)) for side in align_cells(*cells, rng)],
                "z-scores": embed_z_scores(*(side.expression.read_rows() for side in cells)),
            }
        reference_labels, query_labels = (
            adata.obs["cell_class"].to_numpy(str)[side.expression.cell_indices]
            for adata, side in zip((reference, query), cells, strict=True)
        )
        names, codes = np.unique(reference_labels, return_inverse=True)
        expected = pd.Series(query_labels).where(np.isin(query_labels, names) & (query_labels != "Ambiguous"))
        for method, points in embeddings.items():
            votes = np.eye(len(names))[codes[find_nearest_neighbours(*points, N_NEIGHBOURS)]].sum(axis=1)
            scores = real_tissue.score_labels(expected, pd.Series(names[votes.argmax(axis=1)]))
            print(f"{name}, {method}: accuracy {scores['accuracy']:.2f}", flush=True)


BENCHMARKS = {"alignment": measure_alignment, "anatomy": measure_anatomy, "layers": measure_layers}

if __name__ == "__main__":
    BENCHMARKS[sys.argv[1]]()
