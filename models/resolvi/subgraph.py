"""A set of cells with their spatial neighbours, which is the unit in which counts are attributed."""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.models.resolvi.training_data import SHARED_GENE, TrainingData
from nichelens.models.stats.arrays import get_entry_indices, get_entry_rows


class CellSubgraph:
    """Target cells together with their spatial neighbours, as in neighbour sampling for graph networks.

    The nodes are the n_targets target cells followed by their other neighbours. Each `entry_` array describes the
    n_entries non-zero counts of the targets, and is a prefix of the `node_entry_` array for all nodes.

    Attributes
    ----------
    target_cells, node_cells
        The cell indices in `data`. Shapes (n_targets,) and (n_nodes,).
    library_sizes
        The total counts. Shape (n_targets,).
    neighbour_mask
        A mask that is False for padding and for neighbours with no counts. Shape (n_targets, N_NEIGHBOURS).
    neighbour_cells, neighbour_nodes
        The indices in `data` and in `node_cells`. A masked neighbour points to the target itself.
        Shape (n_targets, N_NEIGHBOURS).
    node_counts
        The sparse counts. Shape (n_nodes, n_genes).
    indptr
        (n_targets + 1,) CSR row pointers of the entries.
    entry_counts, entry_rows, entry_genes
        The value, row and column of each entry. Shape (n_entries,).
    entry_flat_indices
        The index of each entry in a flattened (n_nodes, n_genes) array. Shape (n_entries,).
    """

    def __init__(self, data: TrainingData, target_cells: np.ndarray) -> None:
        self.data, self.target_cells, self.n_targets = data, target_cells, len(target_cells)
        neighbour_indices = data.geometry.neighbour_indices[target_cells]
        self.neighbour_mask = (neighbour_indices >= 0) & (data.library_sizes[neighbour_indices] > 0)
        self.neighbour_cells = np.where(self.neighbour_mask, neighbour_indices, target_cells[:, None])
        node_indices, self.node_cells = pd.factorize(np.concatenate([target_cells, self.neighbour_cells.ravel()]))
        neighbour_nodes = node_indices[self.n_targets :].reshape(neighbour_indices.shape).astype(np.int32)

        self.node_counts = data.counts[self.node_cells]
        self.neighbour_nodes = self.to_device(neighbour_nodes)
        self.library_sizes = self.to_device(data.library_sizes[target_cells])
        self.node_entry_rows = get_entry_rows(self.node_counts.indptr)
        self.node_entry_flat_indices = self.node_entry_rows * data.n_genes + self.node_counts.indices

        self.indptr = self.node_counts.indptr[: self.n_targets + 1]
        self.n_entries = int(self.indptr[-1])
        self.entry_counts = self.node_counts.data[: self.n_entries]
        self.entry_genes = self.node_counts.indices[: self.n_entries]
        self.entry_rows = self.node_entry_rows[: self.n_entries]
        self.entry_flat_indices = self.node_entry_flat_indices[: self.n_entries]

    def to_device(self, array: np.ndarray) -> np.ndarray:
        """Return `array` on the device of the counts."""
        return np.asarray(array, like=self.node_counts.data)

    @cached_property
    def node_cleaned_counts(self) -> sparse.csr_array:
        """(n_nodes, n_genes) rows of `TrainingData.cleaned_counts`."""
        return self.data.cleaned_counts[self.node_cells]

    @cached_property
    def entry_cleaned_counts(self) -> np.ndarray:
        """(n_entries,) values of `TrainingData.cleaned_counts`."""
        return self.data.cleaned_counts.data[self.entry_data_indices]

    @cached_property
    def entry_roles(self) -> np.ndarray:
        """(n_entries,) role of each entry's gene in its cell; see `AdmixtureEstimates`."""
        if (admixture := self.data.admixture) is None:
            return np.full(self.n_entries, SHARED_GENE, like=self.entry_counts)
        states = self.to_device(admixture.state_codes[self.target_cells])[self.entry_rows]
        return self.to_device(admixture.gene_roles)[states, self.entry_genes]

    @cached_property
    def entry_data_indices(self) -> np.ndarray:
        """(n_entries,) index of each entry in `data.counts.data`."""
        return get_entry_indices(self.data.counts, self.target_cells)

    def sum_by_cell(self, entry_values: np.ndarray) -> np.ndarray:
        """Sum (n_entries,) values to shape (n_targets,)."""
        return np.add.reduceat(entry_values, self.indptr[:-1])

    def to_sparse(self, entry_values: np.ndarray) -> sparse.csr_array:
        """Return (n_entries,) values as a (n_targets, n_genes) CSR matrix."""
        arrays = entry_values, self.entry_genes, self.indptr
        return type(self.node_counts)(arrays, (self.n_targets, self.data.n_genes))

    def to_dense(self, entry_values: np.ndarray) -> np.ndarray:
        """Scatter (n_entries,) values into a (n_targets, n_genes) array of zeros."""
        dense = np.zeros((self.n_targets, self.data.n_genes), np.float32, like=entry_values)
        dense.ravel()[self.entry_flat_indices] = entry_values
        return dense
