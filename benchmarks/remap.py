"""Measure the accuracy, speed and memory of `nichelens locate` on one thread.

    python benchmarks/remap.py command      the CPU time of the whole command on the embryo, with imports, for 3 seeds
    python benchmarks/remap.py speed        the default method, the REMAP paper's method and a plain MLP on the embryo
    python benchmarks/remap.py accuracy     splits with known positions, and the coverage of the 90% credible regions
    python benchmarks/remap.py distances    both methods on a reference that is not stitched
    python benchmarks/remap.py stitching    which sections are stitched, with and without a true overlap
    python benchmarks/remap.py spots        references that are pooled into spots, with and without deconvolution
    python benchmarks/remap.py layers       real dissociated cortex on two references
    python benchmarks/remap.py corrected    raw and resolVI-corrected references

NICHELENS_SHARED must name a directory outside the repository that has the real datasets (data/) and the scripts that
split and score them (checks/).
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
import torch
from scipy import sparse, stats
from scipy.spatial import ConvexHull, KDTree

from nichelens.data.core.groups import Groups
from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.core.manifest import Roles
from nichelens.data.core.results import Result
from nichelens.data.library import Library
from nichelens.data.runtime.progress import Progress
from nichelens.data.simulation.atlas import simulate_atlas
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.alignment.features import FeatureScaler
from nichelens.models.alignment.states import StateClustering
from nichelens.models.nn.mlp import load_mlp, predict_batched
from nichelens.models.remap.inputs.query import MappingQuery
from nichelens.models.remap.model.calibration import is_in_credible_region
from nichelens.models.remap.output import UNCERTAINTY_COLUMN, LocateOutput
from nichelens.models.remap.paper.location import train_regressor
from nichelens.models.remap.storage import load_model
from nichelens.models.stats.kmeans import fit_kmeans

SHARED_DIRECTORY = Path(os.environ["NICHELENS_SHARED"])
sys.path.insert(0, str(SHARED_DIRECTORY / "checks"))

import accept  # noqa: E402
import score_locate  # noqa: E402
import trials  # noqa: E402
from product import ONE_THREAD  # noqa: E402
from simulate import Config, simulate  # noqa: E402

# The imports precede the timing. Peak memory is read from /proc, because getrusage reports the parent's peak if that is
# larger.
TIMING_SCRIPT = """
import json, re, sys, time
import nichelens.models.remap.pipeline, pyarrow.parquet
from nichelens.dashboard.cli import main
cpu_start, wall_start = time.process_time(), time.perf_counter()
main(sys.argv[1:], standalone_mode=False)
cpu_s, wall_s = time.process_time() - cpu_start, time.perf_counter() - wall_start
peak_gb = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1e6
print(json.dumps({"cpu_s": cpu_s, "wall_s": wall_s, "peak_gb": peak_gb}))
"""
REPORTED_SCORES = "distance_r", "cn_nmi", "self_inflation", "self_inflation_types"
CORTICAL_LAYERS = ["L2/3", "L5", "L6"]


def read_dataset(name: str) -> ad.AnnData:
    """Read a real dataset. If it has no cell types, 15 k-means clusters are used instead."""
    adata = trials.read(SHARED_DIRECTORY / "data" / f"{name}.h5ad")
    if "cell_type" not in adata.obs:
        counts = adata.X.toarray().astype(np.float32)
        _, labels = fit_kmeans(FeatureScaler.fit(counts).transform(counts), 15, np.random.default_rng(0))
        adata.obs["cell_type"] = labels.astype(str)
    return adata


def print_metrics(name: str, metrics: dict[str, Any]) -> None:
    rounded_metrics = {key: np.round(np.asarray(value, float), 3).tolist() for key, value in metrics.items()}
    print(name, json.dumps(rounded_metrics), flush=True)


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class BenchmarkCase:
    """A temporary library with a reference, and a query whose true positions are withheld."""

    def __init__(self, reference: ad.AnnData, query: ad.AnnData) -> None:
        self.temporary_directory, self.query = tempfile.TemporaryDirectory(), query
        self.library = Library(Path(self.temporary_directory.name) / "library")
        for name, adata in ("reference", reference), ("query", query):
            values = sparse.csr_array(adata.X)
            imported = ImportedDataset(
                values=values,
                is_counts=bool((values.data[:10_000] % 1 == 0).all()),
                genes=pd.DataFrame({"name": adata.var_names, "symbol": adata.var_names, "id": ""}),
                cell_ids=pd.Index(np.arange(adata.n_obs).astype(str)),
                columns=adata.obs[["sample"]].astype("category").reset_index(drop=True),
                roles=Roles(section="sample"),
                positions=np.asarray(adata.obsm["spatial"]) if name == "reference" else None,
            )
            self.library.add_dataset(imported, name)

    @property
    def result(self) -> Result:
        return self.library.dataset("query").get_current_result("locate")

    @property
    def output(self) -> LocateOutput:
        return LocateOutput.from_result(self.result)

    def run_locate(self, *arguments: str) -> dict[str, float]:
        """Run the command in a subprocess with further `arguments`, and return its time and peak memory.

        `command_cpu_s` is the CPU time of the whole process. The other times exclude the imports and the shutdown.
        """
        environment = os.environ | ONE_THREAD | {"NICHELENS_LIBRARY": str(self.library.directory)}
        command = [sys.executable, "-c", TIMING_SCRIPT, "locate", "query", "--reference", "reference", *arguments]
        cpu_start = get_child_cpu_seconds()
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(process.stderr)
        return json.loads(process.stdout.splitlines()[-1]) | {"command_cpu_s": get_child_cpu_seconds() - cpu_start}

    def score_positions(self, positions: np.ndarray | None = None) -> dict[str, float]:
        """Score `positions`. If it is None, the point estimates of the current result are scored."""
        positions = self.output.mean_positions if positions is None else positions
        scores = score_locate.score_coords(self.query.obsm["spatial"], positions, self.query.obs["cell_type"])
        return {name: getattr(scores, name) for name in REPORTED_SCORES}

    def load_pair_distance_function(self) -> score_locate.PairDistance:
        """Return a function of two index arrays that gives the distances of `--method paper`, before MDS."""
        model = load_model(self.result.directory, 0)
        query = ExpressionMatrix.from_sparse(sparse.csr_array(self.query.X))
        blocks = model.feature_extractor.iter_query_features(query, np.random.default_rng(0))
        embedding = np.vstack([model.encode_cells(expression, covariance) for _, expression, covariance in blocks])
        return lambda first, second: model.predict_distances(embedding, first, second[:, None])[:, 0]

    def score_calibration(self) -> dict[str, float]:
        """Score the credible regions and the uncertainty. The query must have the reference's coordinates and genes."""
        model, output, true_positions = load_model(self.result.directory, 0), self.output, self.query.obsm["spatial"]
        gene_indices = self.query.var_names.get_indexer(output.gene_table["name"])
        layer, rng = self.library.dataset("query").sparse_layer(), np.random.default_rng(0)
        expression = ExpressionMatrix.from_sparse(layer.by_cell, gene_indices=gene_indices, scale=layer.scale)
        clustering = StateClustering.fit(ObservedCells.from_expression(expression, rng), rng)
        posterior = model.build_posterior_function(MappingQuery.from_clustering(clustering, model.states, rng))(
            slice(None)
        )
        true_tiles = KDTree(model.classifier.tiles.centres).query(true_positions)[1]
        is_covered = is_in_credible_region(posterior.tile_probabilities, true_tiles)
        errors = np.linalg.norm(output.mean_positions - true_positions, axis=1)
        uncertainty = output.cell_table[UNCERTAINTY_COLUMN]
        return {
            "coverage": is_covered.mean(),
            "uncertainty_rho": stats.spearmanr(uncertainty, errors).statistic,
            "uncertainty_over_error": uncertainty.mean() / errors.mean(),
        }


def measure_command() -> None:
    case = BenchmarkCase(*accept.embryo())
    for seed in range(3):
        print_metrics(f"seed {seed}", case.run_locate("--seed", str(seed)) | case.score_positions())


def measure_speed() -> None:
    reference, query = accept.embryo()
    case = BenchmarkCase(reference, query)
    print_metrics("default", case.run_locate() | case.score_positions())
    print_metrics("paper", case.run_locate("--method", "paper") | case.score_positions())
    torch.set_num_threads(1)
    cpu_start, positions = time.process_time(), reference.obsm["spatial"]
    reference_counts, query_counts = (adata.X.toarray().astype(np.float32) for adata in (reference, query))
    scaler, rng = FeatureScaler.fit(reference_counts), np.random.default_rng(0)
    inputs, targets = scaler.transform(reference_counts), (positions - positions.mean(axis=0)) / positions.std()
    weights = train_regressor(inputs, targets, torch.nn.Identity(), step_multiplier=1, rng=rng, progress=Progress())
    predicted_positions = predict_batched(load_mlp(weights), scaler.transform(query_counts))
    print_metrics("plain MLP", {"cpu_s": time.process_time() - cpu_start} | case.score_positions(predicted_positions))


def measure_accuracy() -> None:
    splits = {
        "embryo": accept.embryo,
        "hypothalamus": lambda: trials.halves(read_dataset("merfish_hypothalamus")),
        "adjacent": accept.adjacent,
        "platform": lambda: trials.other_platform(accept.embryo()),
        "partial": lambda: trials.partial(accept.embryo()),
        "brain": lambda: trials.halves(read_dataset("xenium_mouse_brain")),
        "pancreas": lambda: trials.halves(read_dataset("xenium_pancreas_crop")),
        "fly, 3D": lambda: trials.halves(read_dataset("bdtnp_drosophila_3d")),
        "other animal": lambda: trials.sections(read_dataset("starmap_mpfc_3samples"), "BZ5", "BZ9"),
        "Visium": lambda: trials.sections(read_dataset("visium_dlpfc_4slices"), "151673", "151674"),
    }
    for name, load_split in splits.items():
        case = BenchmarkCase(*load_split())
        print_metrics(name, case.run_locate() | case.score_positions() | case.score_calibration())
    case = BenchmarkCase(*trials.captures(accept.embryo()))
    print_metrics("captures", case.run_locate() | case.score_positions())


def measure_pair_distances() -> None:
    case = BenchmarkCase(*trials.captures(accept.embryo()))
    true_positions, cell_types = case.query.obsm["spatial"], case.query.obs["cell_type"]
    for name, arguments in ("default", ["--no-stitch"]), ("paper", ["--method", "paper"]):
        metrics = case.run_locate(*arguments) | case.score_positions()
        mds_distances = score_locate.euclidean(case.output.mean_positions)
        scores = score_locate.score_graph(true_positions, case.output.neighbour_indices[0], mds_distances, cell_types)
        if name == "paper":
            metrics["network_r"] = score_locate.distance_correlation(
                score_locate.euclidean(true_positions), case.load_pair_distance_function(), len(true_positions)
            )
        print_metrics(name, metrics | {"table_nmi": scores.cn_nmi, "table_inflation": scores.self_inflation})


def measure_stitching() -> None:
    """Count the coordinate systems after stitching. No replicate column is set, so only expression decides."""

    def split_into_captures(name: str) -> trials.Split:
        return trials.captures(trials.halves(read_dataset(name)))

    def split_into_bands(name: str, n_bands: int) -> trials.Split:
        reference, query = trials.halves(read_dataset(name))
        ranks = reference.obsm["spatial"][:, 0].argsort().argsort()
        reference.obs["sample"] = (ranks * n_bands // reference.n_obs).astype(str)
        return reference, query

    def subsample_sections(name: str) -> trials.Split:
        adata = read_dataset(name)
        order = np.random.default_rng(0).permutation(adata.n_obs)
        return adata[order[500:6500]].copy(), adata[order[:500]].copy()

    splits = {
        "overlapping: brain": lambda: split_into_captures("xenium_mouse_brain"),
        "overlapping: pancreas": lambda: split_into_captures("xenium_pancreas_crop"),
        "overlapping: hypothalamus": lambda: split_into_captures("merfish_hypothalamus"),
        "disjoint: hypothalamus, left and right": lambda: split_into_bands("merfish_hypothalamus", 2),
        "disjoint: brain, adjoining bands": lambda: split_into_bands("xenium_mouse_brain", 4),
        "disjoint: embryo, adjoining bands": lambda: split_into_bands("seqfish_embryo_2planes", 5),
        "disjoint: pancreas, adjoining bands": lambda: split_into_bands("xenium_pancreas_crop", 3),
        "disjoint: STARmap samples": lambda: subsample_sections("starmap_mpfc_3samples"),
        "disjoint: Visium sections": lambda: subsample_sections("visium_dlpfc_4slices"),
    }
    for name, load_split in splits.items():
        case = BenchmarkCase(*load_split())
        metrics, pairing = case.run_locate() | case.score_positions(), case.output.pairings[0]
        system_counts = {
            "systems_before": pairing.n_input_systems,
            "systems_after": len(pairing.coordinate_system_names),
        }
        print_metrics(name, metrics | system_counts)


def measure_spot_references() -> None:
    for name in "seqfish_embryo_2planes", "xenium_mouse_brain", "merfish_hypothalamus":
        cells, query = trials.halves(read_dataset(name))
        centres, spot_indices = fit_kmeans(cells.obsm["spatial"], cells.n_obs // 8, np.random.default_rng(0))
        spot_counts = Groups(spot_indices, ("",) * len(centres)).to_indicator_matrix() @ cells.X
        reference = ad.AnnData(sparse.csr_matrix(spot_counts), var=cells.var, obsm={"spatial": centres})
        reference.obs["sample"] = "one"
        case = BenchmarkCase(reference, query)
        for mode in "split", "whole":
            metrics = case.run_locate("--spots", mode) | case.score_positions() | case.score_calibration()
            print_metrics(f"{name}, {mode}", metrics | {"flagged": case.output.pairings[0].novel_fraction})


def estimate_cortical_depths(reference: ad.AnnData, positions: np.ndarray, layer_codes: np.ndarray) -> np.ndarray:
    """Return a depth for each of the predicted `positions`, by the best measure that `reference` allows."""
    if reference.obs["sample"].nunique() > 1:
        # A pair-distance layout has no tissue coordinates, so cells are projected on its axis from L2/3 to L6.
        top, bottom = (positions[layer_codes == code].mean(axis=0) for code in (0, 2))
        return (positions - top) @ (bottom - top) / ((bottom - top) ** 2).sum()
    if "layer" in reference.obs:
        # The mean layer of the nearest reference cells, from 0 for L1 to 3 for L6.
        reference_codes = pd.Index(["L1", *CORTICAL_LAYERS]).get_indexer(reference.obs["layer"])
        return reference_codes[KDTree(reference.obsm["spatial"]).query(positions, 15)[1]].mean(axis=1)
    # The distance in µm from the pia, which in this section is the part of the convex hull that faces low x and y.
    equations = ConvexHull(reference.obsm["spatial"]).equations
    pia_equations = equations[(equations[:, :2] < -0.05).all(axis=1)]
    return -(positions @ pia_equations[:, :2].T + pia_equations[:, 2]).max(axis=1)


def measure_layer_order(reference: ad.AnnData, name: str, *arguments: str) -> None:
    """Print the Spearman correlation between an excitatory neuron's annotated layer and its predicted depth."""
    query = read_dataset("scrna_mop_cortex")
    case = BenchmarkCase(reference, query)
    metrics: dict[str, Any] = case.run_locate(*arguments)
    positions = case.output.mean_positions
    cell_mask = query.obs["layer"].isin(CORTICAL_LAYERS).to_numpy() & np.isfinite(positions[:, 0])
    layer_codes = pd.Index(CORTICAL_LAYERS).get_indexer(query.obs["layer"][cell_mask])
    depths = estimate_cortical_depths(reference, positions[cell_mask], layer_codes)
    metrics["rho"] = stats.spearmanr(layer_codes, depths).statistic
    metrics["mean_depths"] = [depths[layer_codes == code].mean() for code in range(len(CORTICAL_LAYERS))]
    print_metrics(name, metrics | {"flagged": case.output.pairings[0].novel_fraction})


def measure_cortical_layers() -> None:
    measure_layer_order(read_dataset("xenium_mouse_brain"), "Xenium")
    starmap = read_dataset("starmap_mpfc_3samples")
    for section in starmap.obs["sample"].unique():
        measure_layer_order(starmap[starmap.obs["sample"] == section].copy(), f"STARmap {section}")
    measure_layer_order(starmap, "STARmap, all sections")


def extract_demo_section(imported: ImportedDataset, positions: np.ndarray) -> ad.AnnData:
    obs, var = imported.columns.set_axis(imported.cell_ids), imported.genes.set_index("name")
    adata = ad.AnnData(sparse.csr_matrix(imported.values), obs=obs, var=var, obsm={"spatial": positions})
    return adata[adata.obs["sample"] == "Acute 1"].copy()


def measure_corrected_references() -> None:
    """Compare the two reference layers on queries that, like dissociated cells, have no misassigned transcripts."""
    atlas = simulate_atlas()
    demo_reference = extract_demo_section(atlas.tissue, atlas.tissue.positions)
    demo_query = extract_demo_section(atlas.dissociated, atlas.true_positions)
    tissue = simulate(Config(n_slices=1, n_cells=8000))
    is_left = tissue.obsm["spatial"][:, 0] < np.median(tissue.obsm["spatial"][:, 0])
    clean_query = tissue[~is_left].copy()
    clean_query.X = clean_query.layers["own"]
    cases = {
        "demo": BenchmarkCase(demo_reference, demo_query),
        "other half of a simulation": BenchmarkCase(tissue[is_left].copy(), clean_query),
    }
    for layer in "raw", "corrected":
        for name, case in cases.items():
            print_metrics(f"{name}, {layer}", case.run_locate("--layer", layer) | case.score_positions())
    measure_layer_order(read_dataset("xenium_mouse_brain"), "cortex on Xenium, corrected", "--layer", "corrected")
    starmap = read_dataset("starmap_mpfc_3samples")
    section = starmap[starmap.obs["sample"] == "BZ5"].copy()
    measure_layer_order(section, "cortex on STARmap BZ5, corrected", "--layer", "corrected")


BENCHMARKS = {
    "command": measure_command,
    "speed": measure_speed,
    "accuracy": measure_accuracy,
    "distances": measure_pair_distances,
    "stitching": measure_stitching,
    "spots": measure_spot_references,
    "layers": measure_cortical_layers,
    "corrected": measure_corrected_references,
}

if __name__ == "__main__":
    BENCHMARKS[sys.argv[1]]()
