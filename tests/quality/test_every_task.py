"""Every task gives the same result on a filtered dataset as on the passing cells imported alone."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from nichelens.data.library import Library
from nichelens.data.resources.store import ResourceStore
from nichelens.models.api import Workspace
from nichelens.models.framework.registry import get_task_classes
from nichelens.models.running import run
from nichelens.models.tasks.annotate import Annotate
from tests.quality.builders import apply_filter, simulate_study, subset_imported

TASK_ARGUMENTS = {
    "agreement": {"other": "Reference"},
    "annotate": {"reference": "Reference"},
    "compare-distances": {"target": "Type 0"},
    "compare-domains": {"column": "cell_type"},
    "compare-within": {"region": "Stripe", "band": "Outer margin"},
    "distances": {"region": "Stripe"},
    "distance-genes": {"target": "Type 0"},
    "find-regions": {"values": "Type 0"},
    "compare-neighbourhood": {"cell_type": "Type 0"},
    "differential": {"group": ("Type 0",)},
    "dot-plot": {"genes": ("Gene0, Gene7",)},
    "enrichment": {"group": ("Type 0",), "resource": "sets"},
    "impute": {"reference": "Reference"},
    "pseudotime": {"root": "Type 0"},
    "profile": {"section": "s0"},
}
# These train a network or compile UMAP, or read the result of a task that does.
SLOW_TASKS = {
    *("denoise", "denoise-report", "lvm-de", "niche-abundance", "niche-embedding"),
    *("locate", "locate-report", "umap", "selection-umap"),
}
# These report on the excluded cells too, or read another task's result by its key. Other tests cover them.
OTHER_TASKS = {"export", "qc", "changed-genes"}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """The filtered study and its passing cells alone, each in a library with a reference that was treated alike."""
    filtered_library, alone_library = (Library(tmp_path_factory.mktemp("library")) for _ in range(2))
    study = simulate_study()
    study = replace(study, values=study.values[:, :-1], genes=study.genes[:-1])  # leaves a gene to impute
    for name, imported in {"Study": study, "Reference": simulate_study(400, seed=1)}.items():
        is_passing = (imported.values.sum(axis=1) >= 52) & (imported.columns["sample"] != "s2").to_numpy()
        apply_filter(filtered_library.add_dataset(imported, name), ("sample", "s2"), min_counts=52)
        alone_library.add_dataset(subset_imported(imported, is_passing), name)
    for store in map(ResourceStore, (filtered_library, alone_library)):
        store.add_gene_sets("sets", {f"set {start}": [f"Gene{start + i}" for i in range(5)] for start in (0, 5, 10)})
        store.add_pairs("pairs", pd.DataFrame({"ligand": ["Gene0", "Gene5"], "receptor": ["Gene6", "Gene20"]}))
    for library in filtered_library, alone_library:
        Workspace(library.directory, quiet=True)["Study"].find_region("Type 0", name="Stripe")
    return filtered_library.dataset("Study"), alone_library.dataset("Study")


@pytest.mark.parametrize("name", sorted(get_task_classes().keys() - SLOW_TASKS - OTHER_TASKS))
def test_task_sees_only_the_passing_cells(datasets, name):
    task = get_task_classes()[name](**TASK_ARGUMENTS.get(name, {}))
    if name == "annotate-report":
        datasets = [
            dataset.with_results({"annotate": run(Annotate(reference="Reference"), dataset).key})
            for dataset in datasets
        ]
    actual, expected = (run(task, dataset, replace_current=False) for dataset in datasets)
    assert (actual.metadata.table_keys, actual.notes) == (expected.metadata.table_keys, expected.notes)
    for key in expected.metadata.table_keys:
        pd.testing.assert_frame_equal(actual.table(key), expected.table(key))
    for key in expected.metadata.array_keys:
        np.testing.assert_array_equal(actual.array(key), expected.array(key))
    if expected.metadata.methods:
        assert actual.metadata.methods.startswith(datasets[0].describe_filter())
        assert "Quality control" not in expected.metadata.methods
