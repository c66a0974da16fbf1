"""Load the expression and positions of a pairing from the library's datasets."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.alignment.aligned_cells import align_query
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.datasets import (
    load_query,
    observe_cells,
    require_query_cells,
    require_reference_cells,
    select_gene_columns,
)
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.alignment.platform_effect import PlatformEffect, estimate_platform_effect
from nichelens.models.alignment.shared_genes import MAX_GENES
from nichelens.models.alignment.states import StateClustering
from nichelens.models.nn.device import to_device
from nichelens.models.remap.concurrency import run_concurrently
from nichelens.models.remap.inputs.pairing import Pairing, ReferenceSubset
from nichelens.models.remap.inputs.reference import SpatialReference

# The standard deviation of log efficiencies above which two references count as different platforms. Regions of one
# tissue reach 0.5, and that biological difference must not be corrected away.
MAX_SAME_PLATFORM_STD = 0.7


@dataclass(frozen=True, eq=False)
class LoadedReference:
    """The references of a pairing, concatenated, with the indices of their cells and genes in the datasets.

    Attributes
    ----------
    reference
        The cells that express at least one of the selected genes.
    cells
        The same cells, with the scores on which their states are clustered.
    query_gene_indices
        The query's index of each selected gene. Shape (n_genes,).
    reference_indices, cell_indices
        For each row of `reference`, the index into `Pairing.references` and the cell's index in that dataset.
    constant_z
        The z coordinate of a 3D reference that is flat, and is therefore fitted in 2D. Otherwise None.
    """

    reference: SpatialReference
    cells: ObservedCells
    query_gene_indices: np.ndarray
    reference_indices: np.ndarray
    cell_indices: np.ndarray
    constant_z: float | None


@dataclass(frozen=True, eq=False)
class QueryLoader:
    """Loads groups of the cells of `dataset`, whose raw counts on the current device are `values`."""

    dataset: Dataset
    values: sparse.csr_array

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> QueryLoader:
        return cls(dataset, to_device(dataset.sparse_layer().by_cell))

    def observe_group(
        self,
        cell_indices: np.ndarray,
        gene_indices: np.ndarray,
        rng: np.random.Generator,
        *,
        find_populations: bool,
        message_suffix: str = "",
    ) -> ObservedCells:
        """Return those of `cell_indices` that express any of `gene_indices`."""
        expression = load_query(self.dataset, cell_indices, gene_indices, message_suffix, values=self.values)
        cells = observe_cells(self.dataset, expression, rng)
        return cells.with_rare_populations(self.dataset.sparse_layer().by_cell) if find_populations else cells


def load_pairing(
    query_loader: QueryLoader,
    pairing: Pairing,
    layer: Literal["raw", "corrected"],
    *,
    find_populations: bool,
    query_rng: np.random.Generator,
    rng: np.random.Generator,
) -> tuple[ObservedCells, LoadedReference]:
    """Return the query's cells of `pairing`, and `layer` of its references.

    If more than `MAX_GENES` genes are shared, both have the most variable ones and the markers of rare populations.
    `query_rng` is used for the query alone, as it is when a stored model is reused.
    """
    suffix, gene_indices = pairing.message_suffix, pairing.gene_indices
    references, query = run_concurrently(
        lambda: _observe_references(pairing, layer, find_populations, rng),
        lambda: query_loader.observe_group(
            pairing.cell_indices, gene_indices, query_rng, find_populations=find_populations, message_suffix=suffix
        ),
        captures_graphs=False,
    )
    if len(gene_indices) > MAX_GENES:
        columns = select_gene_columns(list(references.values()), query, rng)
        references = {index: cells.select_genes(columns) for index, cells in references.items()}
        query, gene_indices = query.select_genes(columns), gene_indices[columns]
        require_reference_cells(sum(map(len, references.values())))
        require_query_cells(query_loader.dataset, len(query), suffix)
    references = {index: cells for index, cells in references.items() if len(cells)}
    return query, _join_references(pairing, references, gene_indices, rng)


def _observe_references(
    pairing: Pairing, layer: Literal["raw", "corrected"], find_populations: bool, rng: np.random.Generator
) -> dict[int, ObservedCells]:
    """Return the cells that express a shared gene, for each index in `pairing.references` that has any."""
    references = {}
    for index, subset in enumerate(pairing.references):
        host_matrix = ExpressionMatrix.from_dataset(subset.dataset, subset.cell_indices, subset.gene_indices, layer)
        if len(matrix := replace(host_matrix, values=to_device(host_matrix.values)).drop_empty_cells()):
            cells = observe_cells(subset.dataset, matrix, rng)
            references[index] = cells.with_rare_populations(host_matrix.values) if find_populations else cells
    require_reference_cells(sum(map(len, references.values())))
    return references


def _join_references(
    pairing: Pairing, references: dict[int, ObservedCells], query_gene_indices: np.ndarray, rng: np.random.Generator
) -> LoadedReference:
    subsets = [
        replace(pairing.references[index], cell_indices=cells.expression.cell_indices)
        for index, cells in references.items()
    ]
    systems = _concatenate_coordinate_systems(subsets)
    positions, constant_z = _load_positions(subsets, systems)
    cells = _concatenate_cells(list(references.values()), systems, rng)
    return LoadedReference(
        reference=SpatialReference(cells.expression, positions, systems, None, _compute_overlap_mask(subsets)),
        cells=cells,
        query_gene_indices=query_gene_indices,
        reference_indices=np.repeat(list(references), list(map(len, references.values()))),
        cell_indices=np.concatenate([subset.cell_indices for subset in subsets]),
        constant_z=constant_z,
    )


def _load_positions(subsets: list[ReferenceSubset], systems: Groups) -> tuple[np.ndarray, float | None]:
    """Return the positions (n_cells, n_axes) and, if z is constant in every system, the z that was dropped."""
    positions = np.vstack(
        [subset.dataset.layout("measured").positions[subset.cell_indices] for subset in subsets], dtype=float
    )
    constant_z = None
    if positions.shape[1] == 3 and not any(
        np.ptp(positions[cell_indices, 2]) for cell_indices in systems.iter_members()
    ):
        constant_z = float(positions[next(systems.iter_members())[0], 2])
        positions = positions[:, :2]
    if not any(np.ptp(positions[cell_indices], axis=0).any() for cell_indices in systems.iter_members()):
        raise NichelensError("All cells of the reference have the same position. Add it again with its real positions.")
    return positions, constant_z


def _concatenate_coordinate_systems(subsets: list[ReferenceSubset]) -> Groups:
    """Return the coordinate system of every cell, with the systems of all subsets numbered consecutively."""
    codes: list[np.ndarray] = []
    names: list[str] = []
    for subset in subsets:
        systems, dataset_name = subset.dataset.coordinate_systems, subset.dataset.name
        used_codes, local_codes = np.unique(systems.codes[subset.cell_indices], return_inverse=True)
        codes.append(len(names) + local_codes)
        prefix = f"{dataset_name}: " if len(subsets) > 1 else ""
        names += [prefix + systems.names[code] if len(systems) > 1 else dataset_name for code in used_codes]
    return Groups(np.concatenate(codes), tuple(names))


def _compute_overlap_mask(subsets: list[ReferenceSubset]) -> np.ndarray:
    """Return a square mask that is False for coordinate systems from different replicates of one dataset.

    Replicates are not compared across datasets, which may name the same replicate differently.
    """
    disjoint_blocks = []
    for subset in subsets:
        systems = subset.dataset.coordinate_systems
        replicates = subset.dataset.replicates or Groups.from_single_group(subset.dataset.n_cells)
        system_indicator = systems.to_indicator_matrix()[np.unique(systems.codes[subset.cell_indices])]
        contains_replicate = (system_indicator @ replicates.to_indicator_matrix().T).toarray() > 0
        has_replicate = contains_replicate.any(axis=1)
        disjoint_blocks.append(np.outer(has_replicate, has_replicate) & ~(contains_replicate @ contains_replicate.T))
    return ~block_diag(*disjoint_blocks)


def _concatenate_cells(references: list[ObservedCells], batches: Groups, rng: np.random.Generator) -> ObservedCells:
    """Stack `references`, rescaling any that differ from the first in platform or sequencing depth."""
    if len(references) == 1:
        return references[0]
    matrices = [cells.expression for cells in references]
    clusterings = [StateClustering.fit(cells, rng) for cells in references]
    is_counts = all(matrix.scale == "counts" for matrix in matrices)
    blocks = []
    for matrix, clustering in zip(matrices, clusterings, strict=True):
        divisor = _get_divisor(estimate_platform_effect(align_query(clusterings[0].states, clustering), rng))
        blocks += [sparse.csr_array(block if divisor is None else block / divisor) for _, block in matrix.iter_blocks()]
        is_counts &= divisor is None
    values = sparse.vstack(blocks, format="csr")
    matrix = ExpressionMatrix(to_device(values), np.arange(values.shape[0]), scale="counts" if is_counts else "linear")
    cells = ObservedCells.from_expression(matrix, rng, batches)
    # A population that several references share must become one state, so the search is repeated on all of them.
    return cells if references[0].population_codes is None else cells.with_rare_populations(values)


def _get_divisor(platform_effect: PlatformEffect) -> np.ndarray | None:
    """Return the divisor that removes `platform_effect` from counts, or None if they need no rescaling.

    It is the gene efficiencies if the platforms differ, and otherwise the depth ratio if that is twofold or more.
    """
    if platform_effect.log_efficiency_std > MAX_SAME_PLATFORM_STD:
        return platform_effect.efficiency
    depth_ratio = np.median(platform_effect.efficiency)
    return None if 0.5 < depth_ratio < 2 else depth_ratio
