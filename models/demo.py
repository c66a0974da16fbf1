"""Add the simulated atlas to a library and queue its model fits."""

import logging
import threading
from collections import Counter
from typing import get_args

import pandas as pd

from nichelens.data.core.attachments import AttachmentKind
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.attachments import attach_source
from nichelens.data.imaging.placement import COVERED_CELLS_FILE
from nichelens.data.library import Library
from nichelens.data.resources.store import ResourceStore
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.simulation import gene_programs
from nichelens.data.simulation.atlas import N_SECTIONS, SimulatedAtlas, simulate_atlas
from nichelens.data.simulation.imaging import simulate_slide
from nichelens.data.store.atomic_io import read_mapped_array
from nichelens.models.framework.task import Task
from nichelens.models.jobs.queue import submit_task
from nichelens.models.running import get_cached_result
from nichelens.models.tasks.annotate import Annotate
from nichelens.models.tasks.denoise import Denoise
from nichelens.models.tasks.impute import Impute
from nichelens.models.tasks.locate import Locate

SPATIAL_DATASET_NAME = "Demo cortex (spatial)"
DISSOCIATED_DATASET_NAME = "Demo cortex (dissociated)"
DESCRIPTION = "Simulated mouse cortex: four animals each of Control, Acute and Chronic inflammatory lesions."

log = logging.getLogger(__name__)


def add_demo(
    library: Library, atlas: SimulatedAtlas | None = None, *, with_imaging: bool = False
) -> tuple[Dataset, Dataset]:
    """Add the simulated datasets, gene sets and ligand-receptor pairs that `library` does not have yet.

    Parameters
    ----------
    library
        The library to add them to, such as `workspace.library`.
    atlas
        The result of `simulate_atlas`. The default is an atlas of the default size.
    with_imaging
        Whether to attach simulated stains, outlines and transcripts to the sections that lack them.

    Returns
    -------
    The spatial dataset and the dissociated dataset.
    """
    if missing_names := _list_missing_names(library):
        atlas = atlas or simulate_atlas()
        for name, imported in (SPATIAL_DATASET_NAME, atlas.tissue), (DISSOCIATED_DATASET_NAME, atlas.dissociated):
            if name in missing_names:
                library.add_dataset(imported, name, DESCRIPTION)
    if with_imaging:
        _attach_imaging(library.dataset(SPATIAL_DATASET_NAME), atlas)
    resources, pairs = ResourceStore(library), pd.DataFrame(gene_programs.build_ligand_receptor_pairs())
    resources.add_gene_sets("Demo gene sets", gene_programs.build_gene_sets(), is_simulated=True)
    resources.add_pairs("Demo ligands and receptors", pairs, is_simulated=True)
    return library.dataset(SPATIAL_DATASET_NAME), library.dataset(DISSOCIATED_DATASET_NAME)


def _list_missing_names(library: Library) -> set[str]:
    existing_names = {dataset.name for dataset in library.list_datasets() if dataset.manifest.is_simulated}
    return {SPATIAL_DATASET_NAME, DISSOCIATED_DATASET_NAME} - existing_names


def _attach_imaging(dataset: Dataset, atlas: SimulatedAtlas | None) -> None:
    """Attach the imaging of each section that lacks any part of it, if `dataset` has the counts of `atlas`."""
    unfiltered, n_parts = dataset.unfiltered, len(get_args(AttachmentKind))
    attachments = [entry for entry in dataset.manifest.attachments if not entry.source_path]
    if not dataset.manifest.is_simulated or len(attachments) >= N_SECTIONS * n_parts:
        return
    atlas, counts = atlas or simulate_atlas(), unfiltered.sparse_layer().by_cell
    if counts.shape != atlas.tissue.values.shape or (counts != atlas.tissue.values).nnz:
        return  # another size or version of the simulation, whose transcripts are unknown
    section_codes = atlas.tissue.columns[atlas.tissue.roles.section].cat.codes.to_numpy()
    covered_cell_files = (dataset.paths.attachments / entry.id / COVERED_CELLS_FILE for entry in attachments)
    part_counts = Counter(int(section_codes[read_mapped_array(path)[0]]) for path in covered_cell_files)
    for section_index in range(N_SECTIONS):
        if part_counts[section_index] < n_parts:
            dataset = attach_source(dataset, simulate_slide(atlas, section_index).source)


def start_demo(library: Library) -> Dataset:
    """Add the demo, queue the model fits that it lacks, and return the spatial dataset.

    A thread attaches the imaging meanwhile. If the process exits first, the next call attaches the rest.
    """
    atlas = simulate_atlas() if _list_missing_names(library) else None
    spatial, dissociated = add_demo(library, atlas)
    fits: list[tuple[Task, Dataset]] = [
        (Denoise(), spatial),
        (Locate(reference=(spatial.id,), pair_by="sample"), dissociated),
        (Annotate(reference=dissociated.id), spatial),
        (Impute(reference=dissociated.id), spatial),
    ]
    for task, dataset in fits:
        if not dataset.get_current_result(task.name) and not get_cached_result(task, dataset):
            submit_task(task, dataset)

    def attach_imaging() -> None:
        try:
            _attach_imaging(spatial, atlas)
        except NichelensError as error:
            log.warning("The demo's imaging is incomplete. %s", error)

    threading.Thread(target=attach_imaging, daemon=True).start()
    return spatial
