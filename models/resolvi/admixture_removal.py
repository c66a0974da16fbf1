"""Fit the admixture model to each gene panel of a dataset, and apply it to all cells."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from scipy import sparse

from nichelens.data.runtime.parallel import parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.resolvi.admixture import AdmixtureModel, fit_admixture
from nichelens.models.resolvi.anchor import AnchorCells
from nichelens.models.resolvi.cell_typing import CellTypeClassifier
from nichelens.models.resolvi.exposure import TypeExposure
from nichelens.models.resolvi.rare_states import RareStates, prepare_rare_search
from nichelens.models.resolvi.training_data import SHARED_GENE, AdmixtureEstimates, TrainingData
from nichelens.models.stats.arrays import get_entry_indices, scale_block_size, to_host_csr

MIN_CELLS = 200  # per gene panel; fewer cells do not define profiles, and only the VAE corrects them
MIN_RETAINED_FRACTION = 1e-6  # sparse products drop exact zeros, which would misalign the pooled counts
CHUNK_ENTRIES = 1_000_000


def remove_admixture(
    data: TrainingData,
    gene_pools: np.ndarray,
    label_codes: np.ndarray | None,
    anchor: AnchorCells | None,
    seed: int,
    progress: Progress,
    *,
    host_counts: sparse.csr_array | None = None,
) -> TrainingData:
    """Return `data` with the estimates of the admixture model, or unchanged if it holds spots.

    Parameters
    ----------
    data
        The unpooled data.
    gene_pools
        The pool index of each gene. Cell types are found on the pools. Shape (n_genes,).
    label_codes
        The labels with -1 for unlabelled cells, or None. Shape (n_cells,).
    anchor
        Dissociated cells of the same tissue, or None.
    seed
        The seed of all random sampling.
    progress
        Receives the fraction of cells that is done.
    host_counts
        The counts in host memory, which saves a copy if those of `data` are on a device.
    """
    if not data.has_single_cells:
        return data
    n_cells, has_labels = data.counts.shape[0], label_codes is not None
    label_codes = np.full(n_cells, -1) if label_codes is None else label_codes
    section_panels = np.unique(data.n_measured_genes, axis=0, return_inverse=True)[1].ravel()
    cell_panels = section_panels[data.section_codes[data.nonempty_cells]]
    label_free_values = _copy_count_values(data)
    state_codes = np.zeros(n_cells, np.int32)
    cleaned_values = _copy_count_values(data) if has_labels else label_free_values
    values_by_label_use = {True: cleaned_values, False: label_free_values} if has_labels else {False: cleaned_values}
    gene_roles, type_counts = np.full((1, data.n_genes), SHARED_GENE, np.int8), (0, 0)
    rare_marker_indices: list[np.ndarray] = []
    unconfirmed_states: list[int] = []
    host_counts = to_host_csr(data.counts) if host_counts is None else host_counts
    report_finished_cells = progress.create_counter(len(cell_panels) * len(values_by_label_use))
    for panel in np.flatnonzero(np.bincount(cell_panels) >= MIN_CELLS):
        cell_indices = data.nonempty_cells[cell_panels == panel]
        classifier = CellTypeClassifier(data, gene_pools, cell_indices, label_codes, seed)
        # The search overlaps with the cleaning of all cells, and the few that get a new state are cleaned again.
        with ThreadPoolExecutor(1) as pool:
            populations = pool.submit(prepare_rare_search(data, classifier, host_counts, seed))
            exposures = [
                TypeExposure(data, classifier, classifier.list_candidates(use_labels=use_labels))
                for use_labels in values_by_label_use
            ]
            sampled_cells = exposures[0].select_cells(classifier.sampled_indices)
            model = fit_admixture(sampled_cells, classifier.metacell_types, anchor, seed)
            for exposure, values in zip(exposures, values_by_label_use.values(), strict=True):
                _clean_cells(model, exposure, cell_indices, values, report_finished_cells)
        rare_states = RareStates(model, exposures[0], populations.result(), cell_indices, seed)
        model = rare_states.model
        for exposure, values in zip(exposures, values_by_label_use.values(), strict=True):
            if len(member_indices := rare_states.assign_cells(exposure.candidates)):
                _clean_cells(model, exposure, member_indices, values, lambda _: None)
        rare_marker_indices += rare_states.marker_indices
        states = model.metacell_states[exposures[0].candidates.metacells[cell_indices, 0]]
        state_codes[cell_indices] = len(gene_roles) + states
        metacell_states = np.arange(classifier.n_types, len(model.state_types))
        confirmed_states = states[populations.result().codes >= 0]
        unconfirmed_states += (len(gene_roles) + np.setdiff1d(metacell_states, confirmed_states)).tolist()
        gene_roles = np.concatenate([gene_roles, rare_states.classify_genes()])
        type_counts = max(type_counts, (classifier.n_types, int((model.max_rates < 1).any(axis=1).sum())))
    estimates = AdmixtureEstimates(
        cleaned_values,
        label_free_values,
        state_codes,
        gene_roles,
        *type_counts,
        tuple(rare_marker_indices),
        tuple(unconfirmed_states),
    )
    return replace(data, admixture=estimates)


def _copy_count_values(data: TrainingData) -> np.ndarray:
    values = data.allocate_array((data.counts.nnz,))
    values[:] = data.counts.data
    return values


def _clean_cells(
    model: AdmixtureModel,
    exposure: TypeExposure,
    cell_indices: np.ndarray,
    cleaned_values: np.ndarray,
    report_finished_cells: Callable[[int], None],
) -> None:
    """Write the counts that other cell types do not explain into the cells' entries of `cleaned_values`."""
    counts = exposure.data.counts

    def clean_chunk(indices: np.ndarray) -> None:
        cells = exposure.select_cells(indices)
        retained_fractions = np.maximum(1 - model.attribute_counts(cells)[1], MIN_RETAINED_FRACTION)
        cleaned_values[get_entry_indices(counts, indices)] = cells.counts.data * retained_fractions
        report_finished_cells(len(indices))

    n_entries = np.diff(counts.indptr)[cell_indices].sum()
    parallel_map(clean_chunk, np.array_split(cell_indices, -(-n_entries // scale_block_size(CHUNK_ENTRIES, counts))))
