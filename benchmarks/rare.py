"""Time and score the recovery of rare populations by clusters, UMAP, denoising, label transfer and mapping.

    python -m benchmarks.rare [TEMPLATE.h5ad] [--cells N] [--only STEP]... [--library DIRECTORY]

A spatial and a dissociated study are generated from the template (see `benchmarks.study_generator`), which is the
seqFISH embryo of $NICHELENS_SHARED by default. Each has populations of 30 cells: three planted marker programmes, and
one thinned type of the template. Every task runs with its defaults, through Python, and the best score is 1.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import rare_denoise, rare_mapping, rare_transfer
from benchmarks.rare_populations import (
    LABEL_COLUMN,
    create_programmes,
    plant_populations,
    score_island,
    score_recovery,
    select_thinned_cells,
)
from benchmarks.study_generator import ROLES, TemplateSection, generate_study
from nichelens.models.api import Atlas, Workspace
from nichelens.models.tasks.clusters import Clusters, ClustersOutput
from nichelens.models.tasks.umap import UmapOutput

STRENGTHS = 0.5, 0.25, 0.12
DEFAULT_TEMPLATE, DEFAULT_THINNED_TYPE = "data/seqfish_embryo_2planes.h5ad", "Erythroid"

type Scores = dict[str, dict[str, float]]  # score title -> population name -> score


def add_study(workspace: Workspace, template: TemplateSection, n_cells: int, thinned_type: str, name: str) -> Atlas:
    """Return the study "tissue", whose planted populations each lie in one spot, or the dissociated study "cells"."""
    if any(atlas.dataset.name == name for atlas in workspace):
        return workspace[name]
    adata = generate_study(template, n_cells, spatial=name == "tissue")
    adata = adata[select_thinned_cells(adata.obs[LABEL_COLUMN].to_numpy(), [thinned_type])].copy()
    plant_populations(adata, create_programmes(adata.n_vars, STRENGTHS), is_localized=name == "tissue")
    return workspace.add(adata, name=name, **ROLES)  # type: ignore[arg-type]


def measure_clusters(atlas: Atlas, population_names: list[str], source: str = "expression") -> Scores:
    cell_table = ClustersOutput.from_result(atlas.run("clusters", source=source)).cell_table
    clusters = cell_table[Clusters.column].cat.codes.to_numpy()
    return {"F1 of the best cluster": _score_populations(atlas, population_names, partial(score_recovery, clusters))}


def measure_umap(atlas: Atlas, population_names: list[str], source: str = "expression") -> Scores:
    coordinates = UmapOutput.from_result(atlas.run("umap", source=source)).coordinates
    return {"Purity of the neighbours": _score_populations(atlas, population_names, partial(score_island, coordinates))}


def _score_populations(atlas: Atlas, population_names: list[str], score: Callable[..., float]) -> dict[str, float]:
    labels = atlas.dataset.get_labels(LABEL_COLUMN)
    return {name: score(labels.codes == labels.names.index(name)) for name in population_names}


def list_steps(tissue: Atlas, cells: Atlas) -> dict[str, Callable[[list[str]], Scores]]:
    """Return the steps in order. The raw ones come last, or denoising would recompute their results in its time."""
    return {
        "integrated clusters": partial(measure_clusters, cells),
        "integrated umap": partial(measure_umap, cells),
        "label transfer": partial(rare_transfer.measure, tissue, cells),
        "mapping": partial(rare_mapping.measure, tissue, cells),
        "denoising": partial(rare_denoise.measure, tissue, cells),
        "denoised clusters": partial(measure_clusters, tissue, source="corrected"),
        "denoised umap": partial(measure_umap, tissue, source="corrected"),
        "clusters": partial(measure_clusters, tissue),
        "umap": partial(measure_umap, tissue),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_template = Path(os.environ.get("NICHELENS_SHARED", "")) / DEFAULT_TEMPLATE
    parser.add_argument("template", type=Path, nargs="?", default=default_template)
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--thinned-type", default=DEFAULT_THINNED_TYPE)
    parser.add_argument("--only", metavar="STEP", action="append")
    parser.add_argument("--library", type=Path, help="keep the studies and results here; stored results are not timed")
    arguments = parser.parse_args()
    template = TemplateSection(arguments.template)
    names = [*(programme.name for programme in create_programmes(len(template.gene_names), STRENGTHS))]
    names.append(arguments.thinned_type)
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace = Workspace(arguments.library or temporary_directory, quiet=True)
        tissue, cells = (
            add_study(workspace, template, arguments.cells, arguments.thinned_type, name)
            for name in ("tissue", "cells")
        )
        headers = ["Step", "Seconds", "Score", *(f"Strength {strength}" for strength in STRENGTHS), names[-1]]
        print(f"| {' | '.join(headers)} |\n|{'---|' * len(headers)}", flush=True)
        for step, measure in list_steps(tissue, cells).items():
            if arguments.only and step not in arguments.only:
                continue
            start_time = time.perf_counter()
            scores = measure(names)
            duration_s = time.perf_counter() - start_time
            for title, values in scores.items():
                columns = " | ".join(f"{values[name]:.2f}" if name in values else "" for name in names)
                print(f"| {step} | {duration_s:.1f} | {title} | {columns} |", flush=True)


if __name__ == "__main__":
    main()
