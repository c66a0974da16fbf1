"""Take ten million cells through import, denoising, clusters, domains and Compare, and print each command's memory.

    python -m benchmarks.atlas TEMPLATE.h5ad DIRECTORY [--copies N] [--only TITLE]...

The atlas holds the million-cell study of `benchmarks.features` ten times, as 120 sections, because generating cells
is slower than analysing them. DIRECTORY needs about 45 GB for it.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import anndata as ad

from benchmarks.feature_list import list_features
from benchmarks.features import IMPORT_TITLE, STUDIES, format_measurements
from benchmarks.interfaces import CommandInterface
from benchmarks.study_generator import TemplateSection, iter_sections, write_study
from nichelens.data.library import Library
from nichelens.data.runtime.memory import MEMORY_LIMIT_VARIABLE

MEMORY_LIMIT_GB = 16
TITLES = [
    "resolVI",
    "Clustering",
    "Spatial domains",
    "Compare: overview",
    "Compare: Milo",
]


def iter_copied_sections(template: TemplateSection, n_copies: int) -> Iterator[ad.AnnData]:
    for section in iter_sections(template, STUDIES["large"], spatial=True):
        for copy_index in range(n_copies):
            copy = section.copy()
            copy.obs_names += f"-{copy_index}"
            copy.obs["section"] = copy.obs["section"].cat.rename_categories(f"{{}}.{copy_index}".format)
            yield copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("template", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--copies", type=int, default=10)
    parser.add_argument("--only", choices=[IMPORT_TITLE, *TITLES], action="append")
    arguments = parser.parse_args()
    os.environ[MEMORY_LIMIT_VARIABLE] = str(MEMORY_LIMIT_GB)
    library, path = Library(arguments.directory / "library"), arguments.directory / "tissue.h5ad"
    interface = CommandInterface(library)
    if not library.list_datasets():
        if not path.exists():
            write_study(path, iter_copied_sections(TemplateSection(arguments.template), arguments.copies))
        print(f"{IMPORT_TITLE}: {format_measurements(interface.add_dataset(path))}", flush=True)
        path.unlink()
    features = {feature.title: feature for feature in list_features(library)}
    for title in TITLES:
        if title in (arguments.only or TITLES):
            print(f"{title}: {format_measurements(interface.run_feature(features[title]))}", flush=True)


if __name__ == "__main__":
    main()
