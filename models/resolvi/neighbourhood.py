"""Rebuild the inputs of a fit for one cell and its neighbours, without reading those of all other cells."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, build_groups_from_codes
from nichelens.data.core.layouts import Layout
from nichelens.data.runtime.memory_cache import MemoryCache
from nichelens.models.resolvi.batch_design import BatchDesign
from nichelens.models.resolvi.geometry import MAX_DISTANCE, N_NEIGHBOURS, compute_geometry, estimate_length_scale
from nichelens.models.resolvi.training_data import TrainingData, build_background_profiles
from nichelens.models.stats.sampling import subsample_indices

MAX_SAMPLED_CELLS = 20_000  # the statistics of a larger section are estimated from a sample of this size


@dataclass(frozen=True, eq=False)
class _SectionStatistics:
    median_log_size: float
    background_profiles: np.ndarray  # shape (2, n_genes)
    is_measured: np.ndarray  # shape (n_genes,)


@dataclass(frozen=True, eq=False, kw_only=True)
class Neighbourhood(TrainingData):
    """The data of a few cells, with the statistics of their whole sections. Row 0 is the cell at the centre.

    `cell_indices` holds the index in the dataset of each row.
    """

    cell_indices: np.ndarray
    section_statistics: tuple[_SectionStatistics, ...]

    @property
    def log_size_factors(self) -> np.ndarray:
        medians = np.array([statistics.median_log_size for statistics in self.section_statistics], np.float32)
        return np.log(np.maximum(self.library_sizes, 1)) - medians[self.section_codes]

    @property
    def background_profiles(self) -> np.ndarray:
        return np.stack([statistics.background_profiles for statistics in self.section_statistics])


_LENGTH_SCALES = MemoryCache[float](capacity=4096)
_SECTION_STATISTICS = MemoryCache[_SectionStatistics](50_000_000, lambda entry: entry.background_profiles.nbytes)


def build_neighbourhood(dataset: Dataset, cell_index: int) -> Neighbourhood:
    """Return the data of a cell that has a position, of its neighbours and of theirs."""
    layout = dataset.layout("measured")
    system_code = int(layout.coordinate_systems.codes[cell_index])
    length_scale = _LENGTH_SCALES.get_or_create(
        (layout.fingerprint, system_code), lambda: estimate_length_scale(layout, system_code, MAX_SAMPLED_CELLS)
    )
    cell_indices = _find_nearby_cells(layout, cell_index, length_scale)
    single_group = Groups.from_single_group(len(cell_indices))
    local_layout = replace(
        layout, positions=layout.positions[cell_indices], coordinate_systems=single_group, facets=single_group
    )
    section_codes, local_codes = np.unique(dataset.sections.codes[cell_indices], return_inverse=True)
    statistics = tuple(_get_section_statistics(dataset, code) for code in section_codes.tolist())
    return Neighbourhood(
        counts=dataset.sparse_layer().by_cell[cell_indices],
        get_geometry=partial(compute_geometry, local_layout, length_scale),
        design=BatchDesign.from_covariates(build_groups_from_codes(local_codes), []),
        n_measured_genes=np.stack([entry.is_measured for entry in statistics]),
        cell_indices=cell_indices,
        section_statistics=statistics,
    )


def _find_nearby_cells(layout: Layout, cell_index: int, length_scale: float) -> np.ndarray:
    """Return the cell, followed by at least all cells that are its neighbours or theirs."""
    positions, system_codes = layout.positions, layout.coordinate_systems.codes
    centre, max_distance = positions[cell_index], 2.01 * MAX_DISTANCE * length_scale
    x = positions[:, 0]
    candidates = np.flatnonzero((x > centre[0] - max_distance) & (x < centre[0] + max_distance))
    candidates = candidates[(system_codes[candidates] == system_codes[cell_index]) & (candidates != cell_index)]
    distances = np.linalg.norm(positions[candidates] - centre, axis=1)
    if len(candidates) > N_NEIGHBOURS:
        # By the triangle inequality, a neighbour's neighbours are within three times the distance of the last one.
        max_distance = min(max_distance, 3.01 * np.partition(distances, N_NEIGHBOURS - 1)[N_NEIGHBOURS - 1])
    return np.append(cell_index, candidates[distances <= max_distance])


def _get_section_statistics(dataset: Dataset, section_code: int) -> _SectionStatistics:
    layer, sections = dataset.sparse_layer(), dataset.sections

    def compute_statistics() -> _SectionStatistics:
        members = np.flatnonzero(sections.codes == section_code)
        counts = layer.by_cell[subsample_indices(members, MAX_SAMPLED_CELLS, seed=0)]
        sizes, is_measured = counts.sum(axis=1), dataset.get_measured_genes(members)
        median_log_size = float(np.median(np.log(np.maximum(sizes[sizes > 0], 1)))) if sizes.any() else 0
        profiles = build_background_profiles(counts.sum(axis=0)[None], is_measured[None])
        return _SectionStatistics(median_log_size, profiles[0], is_measured)

    key = layer.fingerprint, sections.fingerprint, section_code
    return _SECTION_STATISTICS.get_or_create(key, compute_statistics)
