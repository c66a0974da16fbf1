"""Write a small library that holds every storage format: `python -m tests.releases.write_library`.

Run it once for each release, with the code of that release. Never replace the archive of a released version.
"""

import json
import shutil
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd

from nichelens.data.editing.labelling import label_cells, rename_groups
from nichelens.data.editing.transactions import Proposal, commit_edit
from nichelens.data.editing.trash import move_to_trash
from nichelens.data.editing.units import change_position_scale
from nichelens.data.library import Library
from nichelens.data.resources.store import ResourceStore
from nichelens.data.spot_tables import store_spot_table
from nichelens.data.stories import StoryStore
from nichelens.models.framework.registry import get_task_class
from nichelens.models.jobs.launchers.slurm import SlurmSettings
from nichelens.models.running import run
from tests.builders import build_imported_dataset, simulate_striped_tissue
from tests.releases import ARCHIVE_DIRECTORY
from tests.releases.snapshot import read_snapshot
from tests.server.clients import add_accounts, create_client, post_action, request_page, sign_in

# The dataset that holds each REMAP model class, and the options that produce that class.
REMAP_FITS = {
    "Positions": {"section": ("s0",), "effort": 0.3},
    "Distances": {"stitch": False, "effort": 0.3},
    "Paper positions": {"section": ("s0",), "method": "paper", "effort": 0.3},
    "Paper distances": {"method": "paper", "effort": 0.3},
}
RESOLVI_FITS = ("Tissue", "Labelled", "Wide panel")


def simulate_wide_panel(seed):
    """Return a tissue with 630 genes, which is enough for resolVI to pool them."""
    tissue = simulate_striped_tissue(150, seed=seed)
    counts = np.random.default_rng(seed).poisson(np.tile(tissue.values.toarray(), 21) / 8)
    return build_imported_dataset(counts, tissue.positions, tissue.columns, section="sample", label="cell_type")


def simulate_new_data(name):
    """Return cells that the models of dataset `name` have not seen."""
    return simulate_wide_panel(seed=9) if name == "Wide panel" else simulate_striped_tissue(100, seed=9)


def simulate_study():
    """Return three control and three treated animals. Treatment triples Gene0, and some cells have no label."""
    tissue = simulate_striped_tissue(900, n_sections=6, seed=3)
    columns, counts = tissue.columns.copy(), tissue.values.toarray()
    is_treated = columns["sample"].isin(["s3", "s4", "s5"]).to_numpy()
    counts[is_treated, 0] *= 3
    columns["animal"] = columns["sample"].cat.rename_categories("animal {}".format)
    columns["group"] = pd.Categorical(np.where(is_treated, "treated", "control"))
    columns["annotation"] = pd.Categorical(np.where(np.arange(900) % 7, columns["cell_type"], "Unlabelled"))
    columns["area"], columns["comment"] = np.linspace(20, 90, 900), [f"µ {index}" for index in range(900)]
    roles = {"section": "sample", "replicate": "animal", "condition": "group", "label": "cell_type"}
    return replace(
        build_imported_dataset(counts, tissue.positions, columns, **roles), embeddings={"X_pca": counts[:, :3] / 2}
    )


def run_task(library, dataset_name, task_name, **options):
    return run(get_task_class(task_name)(**options), library.dataset(dataset_name))


def add_fits(library):
    library.add_dataset(simulate_striped_tissue(300), "Tissue", "Four stripes.")
    library.add_dataset(simulate_striped_tissue(200, seed=4), "Labelled")
    library.add_dataset(simulate_striped_tissue(100, seed=5), "Query")
    library.add_dataset(simulate_wide_panel(seed=6), "Wide panel")
    run_task(library, "Tissue", "denoise")
    run_task(library, "Labelled", "denoise", use_labels=True)
    run_task(library, "Query", "denoise", reference="Labelled", use_labels=True)
    run_task(library, "Wide panel", "denoise")
    for name, options in REMAP_FITS.items():
        library.add_dataset(simulate_striped_tissue(100, seed=1, spatial=False), name)
        run_task(library, name, "locate", reference=("Tissue",), **options)


def add_edited_datasets(library):
    study = library.add_dataset(simulate_study(), "Study")
    study = commit_edit(study, lambda latest_dataset: Proposal(change_position_scale(latest_dataset, 0.5)))
    study = label_cells(study, "region", "left", study.layout().positions[:, 0] < 50)
    spots = pd.DataFrame(np.random.default_rng(0).dirichlet(np.ones(4), 60), columns=study.get_labels().names)
    store_spot_table(study, spots.to_csv(index=False).encode(), "proportions.csv")
    run_task(library, "Study", "compare-composition", label="annotation")

    unlabelled_dataset = library.add_dataset(simulate_striped_tissue(200, seed=7, labelled=False), "Clustered")
    run_task(library, "Clustered", "clusters")
    clustered_dataset = library.dataset(unlabelled_dataset.id)
    rename_groups(clustered_dataset, "marker_cluster", {clustered_dataset.get_labels().names[0]: "Renamed"})

    tissue = simulate_striped_tissue(120, seed=8, spatial=False)
    counts = tissue.values.toarray()
    log_values = np.log2(counts / counts.sum(axis=1, keepdims=True) * 1e6 + 1)
    log_dataset = build_imported_dataset(log_values, None, tissue.columns, is_counts=False, label="cell_type")
    gene_panel_masks = np.arange(30) < np.array([[30], [25]])
    cell_panel_indices = tissue.columns["sample"].cat.codes.to_numpy(np.int32)
    library.add_dataset(log_dataset, "Log values")
    run_task(library, "Log values", "markers")
    two_panel_dataset = build_imported_dataset(
        counts * gene_panel_masks[cell_panel_indices], None, tissue.columns, section="sample"
    )
    library.add_dataset(
        replace(two_panel_dataset, gene_panel_masks=gene_panel_masks, cell_panel_indices=cell_panel_indices),
        "Two panels",
    )
    move_to_trash(library.add_dataset(simulate_striped_tissue(50), "Deleted"))


def add_resources(library):
    gene_sets = {
        f"Type {type_index}": [f"Gene{5 * type_index + index}" for index in range(5)] for type_index in range(4)
    }
    ResourceStore(library).add_gene_sets("Markers", gene_sets)
    pairs = pd.DataFrame({"ligand": ["Gene0", "Gene6"], "receptor": ["Gene1", "Gene12"]})
    ResourceStore(library).add_pairs("Pairs", pairs)


def wait_until_rendered(client, url):
    while request_page(client, url).json["response"]["response"]["data"]["poll"]:
        time.sleep(0.3)


def add_pins(library):
    """Pin a view of each page that has figures. Rendering them queues and finishes jobs."""
    client = create_client(library)
    sign_in(client, "editor")
    study_id, tissue_id, query_id = (library.dataset(name).id for name in ("Study", "Tissue", "Positions"))
    selection = library.dataset(study_id).create_selection(library.dataset(study_id).get_labels().codes < 2).fingerprint
    orientation = {"layout": "measured", "sections": ["s1"], "flip": True}
    assert "error" not in post_action(client, "orient", orientation, f"explore?dataset={study_id}").json
    urls = [
        f"train?dataset={tissue_id}&tab=denoise",
        f"train?dataset={query_id}&tab=locate",
        f"explore?dataset={tissue_id}&colour=gene&gene=Gene3&layer=corrected",
        f"explore?dataset={study_id}&selection={selection}",
        f"explore?dataset={query_id}",
        f"colocalization?dataset={study_id}",
        f"niches?dataset={study_id}&factors=3",
        f"niches?dataset={study_id}&tab=neighbourhoods&clusters=3",
        f"genes?dataset={study_id}&tab=markers",
        f"genes?dataset={study_id}&tab=signals",
        f"compare?dataset={study_id}&tab=expression",
    ]
    for index, url in enumerate(urls):
        wait_until_rendered(client, url)
        story_id = next((story.id for story in StoryStore(library).list_stories()), "new")
        fields = {"pin-title": f"Pin {index}", "pin-note": f"Note {index}.", "pin-story": story_id}
        response = post_action(client, "pin-view", None, url, fields=fields).json
        assert "error" not in response, (url, response)


def predict_new_data(library):
    """Return the positions that each stored REMAP model predicts for new cells, by dataset name."""
    library.add_dataset(simulate_new_data("Positions"), "New cells")
    fits = {name: run_task(library, "New cells", "locate", model_of=name) for name in REMAP_FITS}
    return {name: np.asarray(fit.array("positions"), float).round(3).tolist() for name, fit in fits.items()}


def write_archive(directory):
    library = Library(directory / "library")
    for add_records in add_fits, add_edited_datasets, add_resources, add_accounts, add_pins:
        add_records(library)
    SlurmSettings(partition="gpu", memory_gb=48).save(library)
    for transient_directory in library.paths.locks, library.paths.cache:
        shutil.rmtree(transient_directory)
    (directory / "snapshot.json").write_text(json.dumps(read_snapshot(library), indent=0))
    with tempfile.TemporaryDirectory() as scratch_directory:
        library_copy = Library(shutil.copytree(library.directory, Path(scratch_directory) / "library"))
        (directory / "predictions.json").write_text(json.dumps(predict_new_data(library_copy)))
    shutil.make_archive(str(ARCHIVE_DIRECTORY / version("nichelens")), "xztar", directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_archive(Path(temporary_directory))
