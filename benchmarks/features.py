"""Time every feature through the dashboard, the command line and Python, and print the tables of docs/benchmarks.md.

    python -m benchmarks.features TEMPLATE.h5ad DIRECTORY [--study NAME]... [--through INTERFACE]... [--only TITLE]...

The studies are generated from the template (see `benchmarks.study_generator`). DIRECTORY holds them, their libraries
and all measurements so far, so that single rows can be repeated. Before each measurement, all stored results except
the model fits are removed.
"""

import argparse
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.feature_list import Feature, list_features
from benchmarks.interfaces import Interface, Measurements, open_interface
from benchmarks.study_generator import ROLES, StudySize, TemplateSection, add_extra_genes, iter_sections, write_study
from nichelens.data.core.manifest import Roles
from nichelens.data.editing.columns import set_roles
from nichelens.data.library import Library
from nichelens.data.maintenance.housekeeping import remove_orphaned_files
from nichelens.data.maintenance.stored_results import list_stored_results
from nichelens.data.resources.store import ResourceStore
from nichelens.data.store.atomic_io import remove_directory
from nichelens.models.framework.registry import get_task_class

STUDIES = {
    "small": StudySize(5_000),
    "large": StudySize(1_000_000),
    "wide": StudySize(500_000, n_sections=100, n_genes=5_000, n_types=100),
}
INTERFACE_NAMES = "page", "command", "python"
MAX_TRANSCRIPTOME_CELLS = 100_000
N_LIGAND_RECEPTOR_PAIRS = 300
N_GENE_SETS, GENES_PER_SET = 6000, 20
IMPORT_TITLE = "Add an .h5ad"  # the first row, which is measured while the library is filled
MEASUREMENTS_FILE = "times.jsonl"
COLUMN_TITLES = {
    "page": "Page",
    "cached": "Stored",
    "command": "Command",
    "python": "Python",
    "resident_gb": "GB",
    "allocated_gb": "Allocated",
    "estimated_gb": "Estimated",
}


def write_inputs(template: TemplateSection, input_directory: Path, size: StudySize) -> None:
    """Generate the spatial study, the dissociated study and the reference for imputation, unless they exist."""
    input_directory.mkdir(parents=True, exist_ok=True)
    transcriptome_size = replace(size, n_cells=min(size.n_cells, MAX_TRANSCRIPTOME_CELLS))
    studies = {
        "tissue": iter_sections(template, size, spatial=True),
        "cells": iter_sections(template, size, spatial=False),
        "transcriptome": map(add_extra_genes, iter_sections(template, transcriptome_size, spatial=False)),
    }
    for dataset_name, sections in studies.items():
        if not (path := input_directory / f"{dataset_name}.h5ad").exists():
            write_study(path, sections)


def add_resources(library: Library) -> None:
    """Add random ligand-receptor pairs and gene sets, because a real table has few pairs within one gene panel."""
    gene_names, rng = library.dataset("tissue").genes["name"].to_numpy(), np.random.default_rng(0)
    ligands, receptors = (rng.choice(half, N_LIGAND_RECEPTOR_PAIRS) for half in np.array_split(gene_names, 2))
    gene_sets = {f"Set {index}": rng.choice(gene_names, GENES_PER_SET) for index in range(N_GENE_SETS)}
    ResourceStore(library).add_pairs("Pairs", pd.DataFrame({"ligand": ligands, "receptor": receptors}))
    ResourceStore(library).add_gene_sets("Sets", gene_sets)


def prepare_library(library: Library, feature: Feature) -> None:
    """Remove all results and checkpoints, except model fits other than the one that `feature` times."""
    # The page only clusters a dataset that has no cell types.
    roles = Roles(**ROLES | ({"label": None} if feature.task_name == "clusters" else {}))
    set_roles(library.dataset("tissue"), roles)
    dataset = library.dataset(feature.dataset_name)
    remove_orphaned_files(library, max_checkpoint_age_days=0)
    for result in list_stored_results(library):
        is_timed = (result.task_name, result.dataset_id) == (feature.task_name, dataset.id)
        if is_timed or not get_task_class(result.task_name).provides.is_model:
            remove_directory(library.paths.results / result.key)


def record_measurements(directory: Path, study_name: str, title: str, measurements: Measurements) -> None:
    print(f"{study_name}, {title}: {format_measurements(measurements)}", flush=True)
    with (directory / MEASUREMENTS_FILE).open("a") as file:
        print(json.dumps({"study": study_name, "title": title} | measurements), file=file)


def fill_library(
    library: Library, input_directory: Path, interfaces: list[Interface], record: Callable[[str, Measurements], None]
) -> None:
    """Time the import of the spatial study through each interface, and then add the other inputs."""
    for interface in interfaces:
        for dataset in library.list_datasets():
            remove_directory(library.paths.datasets / dataset.id)
        record(IMPORT_TITLE, interface.add_dataset(input_directory / "tissue.h5ad"))
    for dataset_name in "cells", "transcriptome":
        interfaces[-1].add_dataset(input_directory / f"{dataset_name}.h5ad")
    add_resources(library)


def measure_study(directory: Path, study_name: str, interface_names: list[str], selected_titles: list[str]) -> None:
    """Time the features in `selected_titles`, or all if it is empty, through one interface after the other."""
    input_directory, library = directory / study_name / "inputs", Library(directory / study_name / "library")
    record = partial(record_measurements, directory, study_name)
    with ExitStack() as stack:
        interfaces = [stack.enter_context(open_interface(name, library, input_directory)) for name in interface_names]
        if not library.list_datasets():
            fill_library(library, input_directory, interfaces, record)
        for feature in list_features(library):
            if not selected_titles or feature.title in selected_titles:
                for interface in interfaces:
                    prepare_library(library, feature)
                    record(feature.title, interface.run_feature(feature))


def format_tables(measurements_path: Path) -> str:
    """Format the latest value of each measurement as one Markdown table per study."""
    lines = []
    for study_name, records in pd.read_json(measurements_path, lines=True).groupby("study", sort=False):
        table = records.groupby("title", sort=False).last().reindex(columns=list(COLUMN_TITLES))
        rows = [["Feature", *COLUMN_TITLES.values()], ["---", *["---:"] * len(COLUMN_TITLES)]]
        rows += [[title, *map(format_measurement, values)] for title, values in table.iterrows()]
        lines += ["", study_name, "", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines)


def format_measurements(measurements: Measurements) -> str:
    return ", ".join(f"{name} {format_measurement(value)}" for name, value in measurements.items())


def format_measurement(value: float) -> str:
    """Format `value` with two decimals below 1, one below 10 and none above. NaN gives an empty string."""
    if np.isnan(value):
        return ""
    n_decimals = 0 if value >= 9.95 else 1 if value >= 0.995 else 2
    return f"{value:.{n_decimals}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("template", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--study", choices=STUDIES, action="append")
    parser.add_argument("--through", choices=INTERFACE_NAMES, action="append")
    parser.add_argument("--only", metavar="TITLE", action="append", default=[])
    arguments = parser.parse_args()
    directory, template = arguments.directory.resolve(), TemplateSection(arguments.template)
    for study_name in arguments.study or STUDIES:
        write_inputs(template, directory / study_name / "inputs", STUDIES[study_name])
        measure_study(directory, study_name, arguments.through or INTERFACE_NAMES, arguments.only)
    print(format_tables(directory / MEASUREMENTS_FILE))


if __name__ == "__main__":
    main()
