"""Measure how well the verdict of `nichelens locate` tells right references from wrong ones.

    python -m benchmarks.mapping_verdict agreement    the agreement on held-out genes, for right and wrong pairs
    python -m benchmarks.mapping_verdict novelty      the flagged fraction of a type that is removed from the reference
    python -m benchmarks.mapping_verdict verdicts     the verdict of complete runs

NICHELENS_SHARED must name a directory outside the repository that has the real datasets (data/).
"""

import os
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd

from benchmarks.transfer import build_library
from nichelens.models.alignment.aligned_cells import AlignedCells, align_cells
from nichelens.models.alignment.datasets import load_dataset_pair
from nichelens.models.alignment.novelty import flag_novel_cells
from nichelens.models.alignment.validation import validate_alignment
from nichelens.models.remap.output import LocateOutput
from nichelens.models.running import run
from nichelens.models.tasks.locate import Locate

MAX_CELLS, MIN_TYPE_CELLS = 4000, 25
FILE_NAMES = {
    "cortex": "scrna_mop_cortex",
    "hypothalamus": "scrna_hypothalamus",
    "merfish": "merfish_hypothalamus",
    "brain": "xenium_mouse_brain",
    "starmap": "starmap_mpfc_3samples",
    "seqfish+": "seqfishplus_cortex_10kgenes",
    "embryo": "seqfish_embryo_2planes",
    "pancreas": "xenium_pancreas_crop",
}
# Each pair is (reference, query). Equal names stand for disjoint halves.
RIGHT_PAIRS = [("merfish", "hypothalamus"), ("brain", "cortex"), ("starmap", "cortex"), ("seqfish+", "cortex")]
RIGHT_PAIRS += [("embryo", "embryo"), ("pancreas", "pancreas")]
WRONG_PAIRS = [("pancreas", "cortex"), ("pancreas", "hypothalamus"), ("pancreas", "embryo"), ("embryo", "hypothalamus")]
WRONG_PAIRS += [("pancreas", "seqfish+"), ("seqfish+", "embryo"), ("cortex", "pancreas")]
# For each pair, substrings of the reference's labels to remove, and of the query's labels that are then novel.
REMOVED_TYPES = {
    ("embryo", "embryo"): {"Cardiomyocytes": "Cardiomyocytes", "Gut tube": "Gut tube", "ndothel": "ndothel"},
    ("pancreas", "pancreas"): {"Endocrine": "Endocrine", "Ductal": "Ductal", "Macrophage": "Macrophage"},
    ("cortex", "cortex"): {"Astro": "Astro", "L6 CT": "L6 CT", "Vip": "Vip"},
    ("merfish", "hypothalamus"): {"Microglia": "Microglia", "Astrocyte": "Astrocyte", "OD": "ligodendrocyte"},
    ("seqfish+", "cortex"): {"Microglia": "Macrophage", "Astrocyte": "Astro", "Endothelial": "Endo"},
    ("brain", "cortex"): {},
    ("starmap", "cortex"): {},
}


@cache
def read_dataset(name: str) -> ad.AnnData:
    """Return the cells in random order, with `cell_type` as text."""
    adata = ad.read_h5ad(Path(os.environ["NICHELENS_SHARED"]) / "data" / f"{FILE_NAMES[name]}.h5ad")
    adata.obs["cell_type"] = adata.obs.get("cell_class" if name == "merfish" else "cell_type", "")
    adata.obs["cell_type"] = adata.obs["cell_type"].astype(str)
    return adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()


def read_pair(reference_name: str, query_name: str, max_cells: int | None = MAX_CELLS) -> tuple[ad.AnnData, ad.AnnData]:
    reference, query = read_dataset(reference_name), read_dataset(query_name)
    if reference_name == query_name:
        reference, query = reference[::2], query[1::2]
    return reference[:max_cells].copy(), query[:max_cells].copy()


def align_pair(reference: ad.AnnData, query: ad.AnnData) -> tuple[AlignedCells, AlignedCells]:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        library = build_library(directory, reference, query)
        return align_cells(*load_dataset_pair(library.dataset("reference"), library.dataset("query"), rng), rng)


def measure_agreement() -> None:
    pairs = {" <- ".join(names): read_pair(*names) for names in RIGHT_PAIRS + WRONG_PAIRS}
    reference, query = read_pair("brain", "cortex")
    pairs["brain <- cortex, L6 CT only"] = reference, query[query.obs["cell_type"] == "L6 CT"].copy()
    query.var_names = np.random.default_rng(0).permutation(query.var_names)
    pairs["brain <- cortex, shuffled gene names"] = reference, query
    for name, pair in pairs.items():
        alignment, start_s = align_pair(*pair)[1].alignment, time.process_time()
        agreement = validate_alignment(alignment.reference_states, alignment.query_states).agreement
        print(f"{name}: {agreement.level}, {agreement}, {time.process_time() - start_s:.2f} CPU s", flush=True)


def measure_novelty() -> None:
    for names, removed_types in REMOVED_TYPES.items():
        reference, query = read_pair(*names)
        flags = _flag_cells(reference, query)
        by_type = flags.groupby(level=0).agg(["mean", "size"]).query(f"size >= {MIN_TYPE_CELLS}")["mean"]
        print(f"{' <- '.join(names)}: {flags.mean():.1%} flagged, most of {by_type.nlargest(2).round(2).to_dict()}")
        for reference_type, query_type in removed_types.items():
            flags = _flag_cells(reference[~reference.obs["cell_type"].str.contains(reference_type)].copy(), query)
            is_missing = flags.index.str.contains(query_type)
            print(f"  without {reference_type}: {flags[is_missing].mean():.0%}, others {flags[~is_missing].mean():.1%}")


def _flag_cells(reference: ad.AnnData, query: ad.AnnData) -> pd.Series:
    """Return the novelty flags, indexed by cell type."""
    aligned_reference, cells = align_pair(reference, query)
    is_novel = flag_novel_cells(cells, reference=aligned_reference.cells)
    return pd.Series(is_novel, query.obs["cell_type"].iloc[cells.cells.expression.cell_indices])


def measure_verdicts() -> None:
    for names in [*RIGHT_PAIRS[:3], RIGHT_PAIRS[4], WRONG_PAIRS[0]]:
        reference, query = read_pair(*names, max_cells=None)
        if names[0] == "embryo":  # its planes share one coordinate system
            reference.obs["sample"] = "embryo"
        with tempfile.TemporaryDirectory() as directory:
            dataset = build_library(directory, reference, query).dataset("query")
            (pairing,) = LocateOutput.from_result(run(Locate(reference=("reference",)), dataset)).pairings
        print(f"{' <- '.join(names)}: held-out cells {pairing.support_level}, {pairing.verdict}", flush=True)


if __name__ == "__main__":
    {"agreement": measure_agreement, "novelty": measure_novelty, "verdicts": measure_verdicts}[sys.argv[1]]()
