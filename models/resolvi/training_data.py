"""The inputs of a fit, and the samples of cells in which they are processed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.data.store.scratch_arrays import allocate_array
from nichelens.models.resolvi.batch_design import BatchDesign
from nichelens.models.resolvi.geometry import N_NEIGHBOURS, NeighbourGeometry
from nichelens.models.stats.arrays import (
    is_on_device,
    replace_entries,
    scale_block_size,
    sum_rows_by_group,
)
from nichelens.models.stats.blocks import split_into_blocks
from nichelens.models.stats.sampling import compute_group_size_limit

# The maximum size of a subgraph's dense arrays, of shape (n_targets, n_genes) or (n_entries, N_NEIGHBOURS).
MAX_SUBGRAPH_ENTRIES = 12_000_000
# A sample is supplemented until each state has the first fraction of it, by at most the second fraction in total.
MIN_STATE_FRACTION, MAX_SUPPLEMENT_FRACTION = 0.004, 0.08
SHARED_GENE, OWN_MARKER, FOREIGN_MARKER = range(3)  # the roles of a gene in a cell state


def build_background_profiles(section_counts: np.ndarray, n_measured_genes: np.ndarray) -> np.ndarray:
    """Return `TrainingData.background_profiles`, given two arrays of shape (n_sections, n_genes)."""
    profiles = np.stack([section_counts + n_measured_genes, n_measured_genes], axis=1)
    return (profiles / np.maximum(profiles.sum(axis=2, keepdims=True), 1)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class AdmixtureEstimates:
    """What the admixture model passes on to the VAE. `sum_gene_pools` pools only `label_free_values`.

    Attributes
    ----------
    cleaned_values
        The positive counts that other cell types do not explain, aligned with `TrainingData.counts.data`.
        `correct_counts` overwrites them.
    label_free_values
        The same if no cell's label is evidence of its type. The VAE is trained on these, because its classifier would
        otherwise learn to recognize the effect of a label.
    state_codes
        The state of each cell. State 0 holds the cells that the model skipped. Shape (n_cells,).
    gene_roles
        `OWN_MARKER`, `FOREIGN_MARKER` or `SHARED_GENE`. Shape (n_states, n_genes).
    n_types, n_anchored_types
        The number of cell types and of those that the anchor bounds, in the gene panel that has most.
    rare_marker_indices
        The marker genes of each rare population that the search of all cells found.
    unconfirmed_states
        The states that are neither a type nor hold cells of such a population. Each is a metacell with a poor fit,
        which may only have unusual contamination.
    """

    cleaned_values: np.ndarray
    label_free_values: np.ndarray
    state_codes: np.ndarray
    gene_roles: np.ndarray
    n_types: int
    n_anchored_types: int
    rare_marker_indices: tuple[np.ndarray, ...] = ()
    unconfirmed_states: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class TrainingData:
    """All inputs of a fit.

    Attributes
    ----------
    counts
        The raw counts. After `sum_gene_pools`, each column is a pool of genes. They may be on a GPU, and so is then
        every array with one element per entry. Shape (n_cells, n_genes).
    get_geometry
        Returns the spatial neighbour graph. It may wait for a thread that is still computing it.
    design
        The technical covariates.
    n_measured_genes
        The number of measured genes in each column: 0 or 1, or more for a pool. Shape (n_sections, n_genes).
    has_single_cells
        False for spots and bins, which have no single cell type.
    admixture
        The estimates of the admixture model, or None if it is not used.
    scratch_directory
        The directory for large temporary arrays, or None to keep them in memory.
    """

    counts: sparse.csr_array
    get_geometry: Callable[[], NeighbourGeometry]
    design: BatchDesign
    n_measured_genes: np.ndarray
    has_single_cells: bool = True
    admixture: AdmixtureEstimates | None = None
    scratch_directory: Path | None = None

    @cached_property
    def geometry(self) -> NeighbourGeometry:
        return self.get_geometry()

    @cached_property
    def cleaned_counts(self) -> sparse.csr_array:
        """`AdmixtureEstimates.label_free_values` as a matrix: the encoder's input and the upper bound in training."""
        return replace_entries(self.counts, self.admixture.label_free_values) if self.admixture else self.counts

    @property
    def n_genes(self) -> int:
        return self.counts.shape[1]

    @property
    def n_sections(self) -> int:
        return len(self.n_measured_genes)

    @cached_property
    def library_sizes(self) -> np.ndarray:
        """(n_cells,) total counts."""
        return np.asarray(self.counts @ np.ones(self.n_genes, np.float32))

    @cached_property
    def nonempty_cells(self) -> np.ndarray:
        """Indices of the cells with at least one count. Other cells get no estimates."""
        return np.flatnonzero(self.library_sizes > 0)

    @cached_property
    def section_codes(self) -> np.ndarray:
        """(n_cells,) section of each cell."""
        return self.design.batch_sections[self.design.batch_indices]

    @cached_property
    def log_size_factors(self) -> np.ndarray:
        """(n_cells,) log of the library size relative to the median of the cell's section."""
        log_sizes = np.log(np.maximum(self.library_sizes, 1))
        nonempty_log_sizes = pd.Series(np.where(self.library_sizes > 0, log_sizes, np.nan))
        section_medians = nonempty_log_sizes.groupby(self.section_codes).transform("median")
        return (log_sizes - section_medians.fillna(0).to_numpy()).astype(np.float32)

    @cached_property
    def background_profiles(self) -> np.ndarray:
        """(n_sections, 2, n_genes) gene probabilities of ambient RNA (the section's mean) and of uniform noise."""
        section_counts = sum_rows_by_group(self.counts, self.section_codes, self.n_sections)
        return build_background_profiles(section_counts, self.n_measured_genes)

    @property
    def max_subgraph_cells(self) -> int:
        """The number of target cells that fit into one subgraph."""
        elements_per_cell = max(self.n_genes, N_NEIGHBOURS * self.counts.nnz // len(self.nonempty_cells))
        return max(MAX_SUBGRAPH_ENTRIES // elements_per_cell, 256)

    def allocate_array(self, shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
        """Return an array of zeros on the device of the counts. On the CPU, a large one is in `scratch_directory`."""
        if is_on_device(self.counts):
            return np.zeros(shape, dtype, like=self.counts.data)
        return allocate_array(shape, dtype, self.scratch_directory)

    def partition_cells(self, cell_indices: np.ndarray) -> list[np.ndarray]:
        """Partition `cell_indices` into the sorted targets of spatially compact subgraphs."""
        spatial_order = self.geometry.spatial_order
        ordered_indices = spatial_order[np.isin(spatial_order, cell_indices)]
        max_cells = scale_block_size(self.max_subgraph_cells, self.counts)
        return [np.sort(block) for block in split_into_blocks(ordered_indices, max_cells)]

    @cached_property
    def rare_state_members(self) -> list[np.ndarray]:
        """The cell indices of each state that has less than `MIN_STATE_FRACTION` of the cells.

        Among hundreds of labels most are that small, so only the smallest count, up to `MAX_SUPPLEMENT_FRACTION`.
        """
        if self.admixture is None:
            return []
        states = build_groups_from_codes(self.admixture.state_codes - 1)
        fractions = states.sizes / len(self.nonempty_cells)
        order = np.argsort(fractions, kind="stable")
        is_rare = (fractions > 0) & (fractions < MIN_STATE_FRACTION)
        is_rare[order] &= fractions[order].cumsum() <= MAX_SUPPLEMENT_FRACTION
        return list(compress(states.iter_members(), is_rare))

    @cached_property
    def is_in_rare_state(self) -> np.ndarray:
        """(n_cells,) mask of the cells in `rare_state_members`."""
        is_member = np.zeros(self.counts.shape[0], bool)
        for cell_indices in self.rare_state_members:
            is_member[cell_indices] = True
        return is_member

    @cached_property
    def is_in_rare_population(self) -> np.ndarray:
        """(n_cells,) mask of the cells in a rare state that is not in `AdmixtureEstimates.unconfirmed_states`."""
        if self.admixture is None:
            return self.is_in_rare_state
        return self.is_in_rare_state & ~np.isin(self.admixture.state_codes, self.admixture.unconfirmed_states)

    def sample_with_rare_states(self, n_cells: int, rng: np.random.Generator) -> np.ndarray:
        """Return the sorted indices of about `n_cells` cells: patches, and additional cells of each rare state."""
        shortfalls = [
            min(len(cells), math.ceil(n_cells * (MIN_STATE_FRACTION - len(cells) / len(self.nonempty_cells))))
            for cells in self.rare_state_members
        ]
        limit = compute_group_size_limit(np.array([0, *shortfalls]), int(MAX_SUPPLEMENT_FRACTION * n_cells))
        samples = [
            rng.choice(cells, min(shortfall, max(limit, 1)), replace=False)
            for cells, shortfall in zip(self.rare_state_members, shortfalls, strict=True)
        ]
        return np.unique(np.concatenate([self.sample_patches(n_cells, rng, n_hops=2), *samples]))

    def sample_patches(self, n_cells: int, rng: np.random.Generator, *, n_hops: int) -> np.ndarray:
        """Return the sorted indices of `n_cells` non-empty cells from `n_hops`-hop neighbourhoods of random cells.

        Cells in larger patches have more neighbours in common, so their subgraph is cheaper to decode.
        """
        if n_cells >= len(self.nonempty_cells):
            return self.nonempty_cells
        cell_indices = np.empty(0, np.intp)
        while len(cell_indices) < n_cells:
            patches = rng.choice(self.nonempty_cells, (n_cells // N_NEIGHBOURS + 1, 1))
            for _ in range(n_hops):
                neighbour_indices = np.where(patches[..., None] >= 0, self.geometry.neighbour_indices[patches], -1)
                patches = np.hstack([patches, neighbour_indices.reshape(len(patches), -1)])
            is_valid = (patches >= 0) & (self.library_sizes[patches] > 0)
            cell_indices = pd.unique(np.append(cell_indices, patches[is_valid]))
        return np.sort(cell_indices[:n_cells])
