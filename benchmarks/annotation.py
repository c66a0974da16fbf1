"""Measure the accuracy, calibration and speed of `nichelens annotate`.

    python -m benchmarks.annotation accuracy    against the authors' labels, on pairs of real datasets
    python -m benchmarks.annotation missing     with types left out of the reference
    python -m benchmarks.annotation rare        with types that are thinned to 30 cells
    python -m benchmarks.annotation corrected   with raw and with resolVI-corrected counts
    python -m benchmarks.annotation spots       proportions in spots that are sums of neighbouring real cells
    python -m benchmarks.annotation scale       a million cells and a reference of 100,000

NICHELENS_SHARED must name a directory whose subdirectory `data` holds the public datasets.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.rare_populations import select_thinned_cells
from benchmarks.rare_transfer import compute_f1_score
from nichelens.data.core.groups import build_groups_from_codes
from nichelens.models.api import Annotate, Atlas, Workspace
from nichelens.models.stats.kmeans import fit_kmeans

type Pair = tuple[ad.AnnData, ad.AnnData]  # the reference and the query, each with the column `truth`

CLASSES = ["Astrocyte", "Endothelial", "Ependymal", "Excitatory", "Inhibitory", "Microglia", "OD Immature", "OD Mature"]
GLIA = {"Astro": "Astrocyte", "Oligo": "OD Mature", "OPC": "OD Immature", "Endo": "Endothelial"}
PYRAMIDAL_TYPES = ["L2/3 IT", "L5 IT", "L5 ET", "L5 NP", "L6 CT", "L6 IT", "L6 NP"]
INTERNEURONS = dict.fromkeys(["Pvalb", "Sst", "Lamp5", "Vip", "Lhx6", "SST", "NPY", "Reln", "VIP"], "Inhibitory")
# These map each study's labels to names that both studies of a pair share. Other cells are unlabelled.
TO_CLASSES = (
    {name: name for name in [*CLASSES, "Pericytes"]}
    | {"Astrocytes": "Astrocyte", "Mural": "Pericytes", "Macrophage": "Microglia", "Oligodendrocyte": "OD Mature"}
    | {"Immature oligodendrocyte": "OD Immature", "Mature oligodendrocyte": "OD Mature", "Interneuron": "Inhibitory"}
    | dict.fromkeys([*PYRAMIDAL_TYPES, "Excitatory neuron"], "Excitatory")
    | GLIA
    | INTERNEURONS
)
TO_LAYERS = (
    {name: name.split()[0] for name in PYRAMIDAL_TYPES}
    | {"eL2/3": "L2/3", "eL5-2": "L5", "eL5-3": "L5", "eL6-1": "L6", "eL6-2": "L6", "Macrophage": "Microglia"}
    | GLIA
    | {"OPC": "OD Mature", "Smc": "Endothelial"}
    | INTERNEURONS
)
N_SEEDS, N_CALIBRATION_BINS, CELLS_PER_SPOT = 3, 10, 8
# Peak memory is read from /proc, because getrusage reports the parent's peak if that is larger.
TIMING_SCRIPT = """
import re, sys, time
start = time.perf_counter()
from nichelens.dashboard.cli import main
main(sys.argv[1:], standalone_mode=False)
peak_gb = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1e6
print(f"wall {time.perf_counter() - start:.0f} s, CPU {time.process_time():.0f} s, peak {peak_gb:.2f} GB")
"""


@cache
def read_cells(name: str, min_counts: int = 1) -> ad.AnnData:
    adata = ad.read_h5ad(Path(os.environ["NICHELENS_SHARED"]) / "data" / f"{name}.h5ad")
    return adata[np.asarray(adata.X.sum(1)).ravel() >= min_counts].copy()


def read_labelled(name: str, names: dict[str, str] | None = None, min_counts: int = 1) -> ad.AnnData:
    """Return a dataset whose column `truth` holds the authors' labels, renamed by `names`."""
    adata = read_cells(name, min_counts).copy()
    labels = adata.obs["cell_class" if "cell_class" in adata.obs else "cell_type"].astype(str)
    if name.startswith("seqfishplus"):
        labels = labels.mask(adata.obs["cluster"] == "OPC", "OPC")
    labels = labels.map(names) if names else labels.mask(labels.isin(["Low quality", "Unassigned", "Unlabelled"]))
    adata.obs = adata.obs[["sample"]].assign(truth=pd.Categorical(labels))
    return adata


def select_types(adata: ad.AnnData, names: list[str]) -> ad.AnnData:
    return adata[adata.obs["truth"].isin(names)].copy()


def split_cells(adata: ad.AnnData) -> Pair:
    reference_rows, query_rows = np.array_split(np.random.default_rng(0).permutation(adata.n_obs), 2)
    return adata[reference_rows].copy(), adata[query_rows].copy()


def thin_types(adata: ad.AnnData, names: list[str]) -> ad.AnnData:
    return adata[select_thinned_cells(adata.obs["truth"].to_numpy(str), names)].copy()


def split_platforms(adata: ad.AnnData, gene_step: int = 1) -> Pair:
    """Split the cells in half. The query retains a log-normal fraction of each gene's counts, 30% at the median."""
    rng = np.random.default_rng(0)
    reference_rows, query_rows = np.array_split(rng.permutation(adata.n_obs), 2)
    query = adata[query_rows, ::gene_step].copy()
    query.X = sparse.csr_matrix(query.X)
    efficiency = np.minimum(0.3 * rng.lognormal(0, 0.7, query.n_vars), 1)
    query.X.data = rng.binomial(query.X.data.astype(int), efficiency[query.X.indices]).astype(np.float32)
    query.X.eliminate_zeros()
    return adata[reference_rows].copy(), query


@cache
def build_pairs() -> dict[str, Pair]:
    hypothalamus = read_labelled("scrna_hypothalamus", TO_CLASSES, 5)
    hypothalamus = hypothalamus[hypothalamus.obs["truth"].notna()].copy()
    merfish, starmap = (
        read_labelled("merfish_hypothalamus", TO_CLASSES),
        read_labelled("starmap_mpfc_3samples", TO_LAYERS),
    )
    cortex, cortex_layers = (read_labelled("scrna_mop_cortex", names) for names in (TO_CLASSES, TO_LAYERS))
    seqfish, sections = (
        read_labelled(name, TO_CLASSES) for name in ("seqfishplus_cortex_10kgenes", "merfish_hypothalamus_6sections")
    )
    embryo, embryo_query = split_platforms(read_labelled("seqfish_embryo_2planes"))
    return {
        "hypothalamus > MERFISH": (hypothalamus, merfish),
        "hypothalamus > MERFISH, 6 sections": (hypothalamus, sections),
        "hypothalamus > MERFISH neurons": (hypothalamus, select_types(merfish, ["Excitatory", "Inhibitory"])),
        "hypothalamus > MERFISH glia": (hypothalamus, select_types(merfish, ["Astrocyte", "OD Mature", "OD Immature"])),
        "MERFISH > hypothalamus": (merfish, hypothalamus),
        "cortex > STARmap": (cortex_layers, starmap),
        "STARmap > cortex": (starmap, cortex_layers),
        "cortex > seqFISH+": (cortex, seqfish),
        "hypothalamus > seqFISH+": (hypothalamus, seqfish),
        "cortex > MERFISH": (cortex, merfish),
        "embryo, thinned": (embryo, embryo_query),
        "embryo, thinned, two types": (embryo, select_types(embryo_query, ["Gut tube", "Cardiomyocytes"])),
        "cortex, thinned": split_platforms(read_labelled("scrna_mop_cortex"), 4),
        "pancreas, thinned": split_platforms(read_labelled("xenium_pancreas_crop")),
    }


def add_pair(workspace: Workspace, pair: Pair) -> tuple[Atlas, Atlas]:
    number = len(workspace.library.list_datasets())
    reference = workspace.add(pair[0], f"reference {number}", section="sample", label="truth")
    return reference, workspace.add(pair[1], f"query {number}", section="sample")


def score_labels(reference: Atlas, query: Atlas) -> dict[str, float]:
    """Score the cells of types that the reference has. An unassigned cell is wrong, except in the calibration."""
    cells = query.cells()
    cells = cells[cells["truth"].isin(reference.dataset.get_labels().names)]
    is_correct = cells["predicted_label"].astype(object) == cells["truth"].astype(object)
    is_assigned = cells["predicted_label"].notna()
    probabilities = cells["predicted_label_probability"][is_assigned]
    bins = np.minimum(probabilities * N_CALIBRATION_BINS, N_CALIBRATION_BINS - 1).astype(int)
    errors = probabilities - is_correct[is_assigned]
    return {
        "accuracy": is_correct.mean(),
        "balanced": is_correct.groupby(cells["truth"], observed=True).mean().mean(),
        "unassigned": 1 - is_assigned.mean(),
        "ece": errors.groupby(bins).sum().abs().sum() / max(len(errors), 1),
        "overconfidence": errors.mean(),
    }


def measure_accuracy(workspace: Workspace) -> Iterator[dict[str, object]]:
    for name, pair in build_pairs().items():
        (reference, query), scores = add_pair(workspace, pair), []
        for seed in range(N_SEEDS):
            agreement = query.annotate(reference, seed=seed).info["agreement"]
            scores.append(score_labels(reference, query))
        table = pd.DataFrame(scores)
        yield {"pair": name, "genes": agreement["n_genes"], **table.mean(), "min_balanced": table["balanced"].min()}


def measure_missing_types(workspace: Workspace) -> Iterator[dict[str, object]]:
    neurons, vessels = ["Excitatory", "Inhibitory"], ["Endothelial", "Pericytes"]
    cases = {
        "hypothalamus > MERFISH": [["Ependymal"], ["Microglia"], ["OD Mature"], ["Astrocyte"], vessels, neurons],
        "MERFISH > hypothalamus": [["Microglia"], ["Astrocyte"], vessels],
        "cortex > STARmap": [["OD Mature"], ["Inhibitory"]],
        "embryo, thinned": [["Cardiomyocytes"], ["Endothelium"], ["Gut tube"]],
        "cortex, thinned": [["Astro"], ["Pvalb"]],
    }
    for name, type_lists in cases.items():
        full_reference, query_cells = build_pairs()[name]
        for type_names in type_lists:
            reference_cells = full_reference[~full_reference.obs["truth"].isin(type_names)].copy()
            reference, query = add_pair(workspace, (reference_cells, query_cells))
            query.annotate(reference)
            cells = query.cells().dropna(subset="truth")
            is_missing, is_unassigned = cells["truth"].isin(type_names), cells["predicted_label"].isna()
            yield {
                "pair": name,
                "missing": ", ".join(type_names),
                "unassigned": is_unassigned[is_missing].mean(),
                "others_unassigned": is_unassigned[~is_missing].mean(),
                "probability": cells["predicted_label_probability"][is_missing].mean(),
                "others_probability": cells["predicted_label_probability"][~is_missing].mean(),
            }


def measure_rare_types(workspace: Workspace) -> Iterator[dict[str, object]]:
    """Thin types to 30 cells in the query, and in two cases in the reference too. Unlabelled cells are not scored."""
    pairs, glia = build_pairs(), ["Microglia", "Ependymal", "OD Immature"]
    platform_pair = pairs["hypothalamus > MERFISH, 6 sections"]
    cases = {
        "hypothalamus > MERFISH, 6 sections": (platform_pair, glia, False),
        "embryo, thinned": (pairs["embryo, thinned"], ["Cardiomyocytes", "Neural crest", "Erythroid"], False),
        "pancreas, halves": (split_cells(read_labelled("xenium_pancreas")), ["Endocrine", "Mast", "B/Plasma"], False),
        "MERFISH, halves": (split_cells(platform_pair[1]), glia, True),
        "cortex, halves": (split_cells(read_labelled("scrna_mop_cortex")), ["Vip", "Astro", "L5 NP", "OPC"], True),
    }
    for name, ((reference_cells, query_cells), type_names, is_reference_thinned) in cases.items():
        reference_cells = thin_types(reference_cells, type_names if is_reference_thinned else [])
        reference, query = add_pair(workspace, (reference_cells, thin_types(query_cells, type_names)))
        query.annotate(reference)
        cells = query.cells().dropna(subset="truth")
        for type_name in type_names:
            is_predicted, is_member = (cells[key].to_numpy(object) == type_name for key in ("predicted_label", "truth"))
            yield {
                "pair": name,
                "cells": query.dataset.n_cells,
                "type": type_name,
                "found": (is_predicted & is_member).sum(),
                "false_positives": (is_predicted & ~is_member).sum(),
                "f1": compute_f1_score(is_predicted, is_member),
            }


def measure_corrected_counts(workspace: Workspace) -> Iterator[dict[str, object]]:
    for name in "hypothalamus > MERFISH", "cortex > STARmap":
        dissociated_cells, tissue_cells = build_pairs()[name]
        dissociated = workspace.add(dissociated_cells, f"{name} cells", section="sample", label="truth")
        tissue = workspace.add(tissue_cells, f"{name} tissue", section="sample", label="truth")
        tissue.denoise()
        directions = {"layer": (dissociated, tissue), "reference_layer": (tissue, dissociated)}
        for (option, (reference, query)), layer in itertools.product(directions.items(), ("raw", "corrected")):
            scores = []
            for seed in range(N_SEEDS):
                query.run("annotate", reference=reference, seed=seed, **{option: layer})
                scores.append(score_labels(reference, query))
            yield {"pair": name, "option": option, "value": layer, **pd.DataFrame(scores).mean()}


def measure_spots(workspace: Workspace) -> Iterator[dict[str, object]]:
    names = "hypothalamus > MERFISH", "hypothalamus > MERFISH glia", "cortex > STARmap", "embryo, thinned"
    for name in names:
        reference_cells, cells = build_pairs()[name]
        cells = select_types(cells, list(reference_cells.obs["truth"].cat.categories))
        positions = cells.obsm["spatial"][:, :2].astype(float)
        positions += 2 * np.ptp(positions) * cells.obs["sample"].cat.codes.to_numpy()[:, None]
        codes = fit_kmeans(positions, cells.n_obs // CELLS_PER_SPOT, np.random.default_rng(0))[1]
        codes = np.unique(codes, return_inverse=True)[1]
        counts = sparse.csr_matrix(build_groups_from_codes(codes).to_indicator_matrix() @ cells.X, dtype=np.float32)
        spots = ad.AnnData(counts, pd.DataFrame({"sample": "spots"}, np.arange(codes.max() + 1).astype(str)), cells.var)
        reference, query = add_pair(workspace, (reference_cells, spots))
        query.annotate(reference, mode="proportions")
        estimated = query.cells().filter(regex="^proportion_").rename(columns=lambda name: name.partition("_")[2])
        expected = pd.crosstab(codes, cells.obs["truth"].astype(str).to_numpy(), normalize="index")
        expected = expected.reindex(columns=estimated.columns, fill_value=0).set_axis(estimated.index)
        yield {
            "pair": name,
            "median_r": estimated.corrwith(expected.loc[:, expected.std() > 0]).median(),
            "total_variation": (estimated - expected).abs().sum(axis=1).mean() / 2,
            "constant_total_variation": (expected.mean() - expected).abs().sum(axis=1).mean() / 2,
        }


def simulate_cells(profiles: np.ndarray, n_cells: int, depth: int, rng: np.random.Generator) -> ad.AnnData:
    """Draw about `depth` transcripts per cell from `profiles` (n_types, n_genes), with a random mix of types."""
    type_sizes = rng.multinomial(n_cells, rng.dirichlet(np.ones(len(profiles))))
    blocks = []
    for profile, size in zip(profiles, type_sizes, strict=True):
        rows = np.repeat(np.arange(size, dtype=np.int32), rng.poisson(depth * rng.lognormal(0, 0.4, size)))
        columns = np.repeat(
            np.arange(len(profile), dtype=np.int32), rng.multinomial(len(rows), profile / profile.sum())
        )
        entries = np.ones(len(rows), np.float32), (rows, rng.permutation(columns))
        blocks.append(sparse.csr_matrix(entries, (size, len(profile))))
    truth = pd.Categorical(np.repeat([f"Type {code}" for code in range(len(profiles))], type_sizes))
    obs = pd.DataFrame({"sample": pd.Categorical(["all"] * n_cells), "truth": truth}, np.arange(n_cells).astype(str))
    var = pd.DataFrame(index=[f"Gene{index}" for index in range(profiles.shape[1])])
    return ad.AnnData(sparse.vstack(blocks, format="csr"), obs, var)


def measure_scale(workspace: Workspace) -> Iterator[dict[str, object]]:
    """Transfer 60 types in 12 families from 2,000 genes to a panel of 400 with other detection efficiencies."""
    rng, n_genes, n_panel_genes = np.random.default_rng(0), 2000, 400
    family_effects = np.repeat(rng.normal(0, 1.5, (12, n_genes)) * (rng.random((12, n_genes)) < 0.3), 5, axis=0)
    profiles = np.exp(rng.normal(0, 1, n_genes) + family_effects + 2 * (rng.random(family_effects.shape) < 0.03))
    panel_profiles = profiles[:, :n_panel_genes] * rng.lognormal(0, 0.7, n_panel_genes)
    pair = simulate_cells(profiles, 100_000, 800, rng), simulate_cells(panel_profiles, 1_000_000, 120, rng)
    reference, query = add_pair(workspace, pair)
    del pair
    arguments = ["annotate", query.id, "--reference", reference.id, "--library", str(workspace.library.directory)]
    timing = subprocess.check_output([sys.executable, "-c", TIMING_SCRIPT, *arguments], text=True).splitlines()[-1]
    estimated_gb = Annotate(reference=reference.id).estimate_memory_bytes(query.dataset) / 1e9
    yield {"timing": timing, "estimated_gb": estimated_gb, **score_labels(reference, query)}


BENCHMARKS = {
    "accuracy": measure_accuracy,
    "missing": measure_missing_types,
    "rare": measure_rare_types,
    "corrected": measure_corrected_counts,
    "spots": measure_spots,
    "scale": measure_scale,
}

if __name__ == "__main__":
    for benchmark_name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            rows = list(BENCHMARKS[benchmark_name](Workspace(directory, quiet=True)))
        print(pd.DataFrame(rows).round(3).to_string(index=False), flush=True)
