"""Pair groups of query cells with reference cells or with trained models, and match their genes.

No expression values are read here, so a request can be validated before a job is queued.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.models.alignment.expression import MAX_SAMPLE_CELLS
from nichelens.models.alignment.shared_genes import MIN_REFERENCE_CELLS, find_shared_genes, index_measured_genes

MAX_MISSING_GENE_FRACTION = 0.05  # fraction of a trained model's genes; input dropout removes more during training
ALL_CELLS_GROUP = "all"  # the name of the only group if `pair_by` is None


@dataclass(frozen=True, eq=False)
class ReferenceSubset:
    """The cells and genes of one reference dataset that a pairing uses."""

    dataset: Dataset
    cell_indices: np.ndarray
    gene_indices: np.ndarray


@dataclass(frozen=True, eq=False)
class Pairing:
    """A group of query cells and the reference cells on which its model is trained.

    Attributes
    ----------
    group
        The value of the `pair_by` column, or `ALL_CELLS_GROUP`.
    cell_indices, gene_indices
        The indices of the group's cells and of the shared genes in the query. Every reference has the same gene order.
    references
        The subset of each reference dataset that has cells of this group.
    """

    group: str
    cell_indices: np.ndarray
    gene_indices: np.ndarray
    references: list[ReferenceSubset]

    @property
    def message_suffix(self) -> str:
        """The text that follows a name in a message to identify this pairing."""
        return _format_suffix(self.group)

    @property
    def n_reference_cells(self) -> int:
        return sum(len(subset.cell_indices) for subset in self.references)

    @property
    def is_large(self) -> bool:
        """The value of `exceeds_state_sample` for this pairing."""
        return exceeds_state_sample(len(self.cell_indices), self.n_reference_cells)

    @property
    def n_coordinate_systems(self) -> int:
        """The number of coordinate systems in the reference, before any stitching."""
        return sum(
            len(np.unique(subset.dataset.coordinate_systems.codes[subset.cell_indices])) for subset in self.references
        )


@dataclass(frozen=True, eq=False)
class ModelAssignment:
    """A group of query cells and the trained model that maps them.

    Attributes
    ----------
    pairing_index
        The index of the model within the stored result.
    cell_indices
        The indices of the group's cells in the query.
    gene_indices
        The query's index of each of the model's genes, or -1 if the query lacks it.
    """

    pairing_index: int
    cell_indices: np.ndarray
    gene_indices: np.ndarray


def exceeds_state_sample(n_query_cells: int, n_reference_cells: int) -> bool:
    """Return whether either side's expression states are fitted to a sample, which can miss a rare population."""
    return max(n_query_cells, n_reference_cells) > MAX_SAMPLE_CELLS


def measure_largest_reference(
    references: Sequence[Dataset], pair_by: str | None, sections: Sequence[str]
) -> tuple[int, int]:
    """Return the largest numbers of reference cells and of coordinate systems in any pairing."""
    cell_counts, system_counts = Counter[str](), Counter[str]()
    for reference in references:
        for group, cell_indices in _group_reference_cells(reference, pair_by, sections).items():
            cell_counts[group] += len(cell_indices)
            system_counts[group] += len(pd.unique(reference.coordinate_systems.codes[cell_indices]))
    return max(cell_counts.values(), default=0), max(system_counts.values(), default=0)


def get_query_groups(query: Dataset, pair_by: str | None) -> Groups:
    """Group the query's cells by the column `pair_by`."""
    return query.get_labels(pair_by) if pair_by else Groups.from_single_group(query.n_cells, ALL_CELLS_GROUP)


def get_reference_groups(reference: Dataset, pair_by: str | None) -> Groups:
    """Group the reference's cells by the column `pair_by` if it exists, else by section, else by dataset name."""
    if pair_by is None:
        return Groups.from_single_group(reference.n_cells, ALL_CELLS_GROUP)
    if pair_by in reference.columns:
        return reference.get_labels(pair_by)
    if reference.roles.section:
        return reference.sections
    return Groups.from_single_group(reference.n_cells, reference.name)


def build_pairings(
    query: Dataset, references: Sequence[Dataset], pair_by: str | None, sections: Sequence[str]
) -> list[Pairing]:
    """Return one pairing for each group of query cells. Raise NichelensError if any of them cannot be trained.

    Parameters
    ----------
    query, references
        The dataset to map, and the spatial datasets to train on.
    pair_by
        The column whose values pair query cells with reference cells. None pairs all cells with all cells.
    sections
        The names of the reference sections to use. Empty means all.
    """
    _validate_references(query, references, sections)
    reference_cells = [_group_reference_cells(reference, pair_by, sections) for reference in references]
    query_cells = _group_query_cells(query, pair_by)
    reference_groups = dict.fromkeys(group for cells_by_group in reference_cells for group in cells_by_group)
    if unpaired_groups := [group for group in query_cells if group not in reference_groups]:
        raise NichelensError(
            f"No reference has cells with the {pair_by} {format_choices(unpaired_groups)}. The references have "
            f"{format_choices(reference_groups)}. Set pair_by to a column that has the same values in the query and "
            "the reference, or leave it empty to map all cells to a common reference."
        )
    pairings = []
    for group, cell_indices in query_cells.items():
        candidates = [
            (reference, cells_by_group[group])
            for reference, cells_by_group in zip(references, reference_cells, strict=True)
            if group in cells_by_group
        ]
        pairings.append(_build_pairing(query, group, cell_indices, candidates))
    return pairings


def assign_trained_models(
    query: Dataset, model_genes: Mapping[str, pd.DataFrame], pair_by: str | None
) -> list[ModelAssignment]:
    """Assign a trained model to each group of query cells. Raise NichelensError if a group has no usable model.

    Parameters
    ----------
    model_genes
        The gene table of each trained model by the name of its group, in the order of the stored models.
    """
    model_groups = list(model_genes)
    if pair_by is None and len(model_groups) > 1:
        raise NichelensError(
            f"That spatial mapping has one model for each of {format_choices(model_groups)}. "
            "Set pair_by to say which column to pair by."
        )
    assignments = []
    for group, cell_indices in _group_query_cells(query, pair_by).items():
        if pair_by and group not in model_groups:
            raise NichelensError(
                f"That spatial mapping has no model for the {pair_by} {group!r}. It has {format_choices(model_groups)}."
            )
        pairing_index = model_groups.index(group) if pair_by else 0
        gene_table = model_genes[model_groups[pairing_index]]
        gene_indices = index_measured_genes(gene_table, query, cell_indices)
        if (is_missing := gene_indices < 0).mean() > MAX_MISSING_GENE_FRACTION:
            raise NichelensError(
                f"{query.name} lacks {is_missing.sum()} of the {format_count(len(gene_table), 'gene')} of the trained "
                f"model, such as {format_choices(gene_table['name'][is_missing][:3])}. Map it to the reference to "
                "train a new model."
            )
        assignments.append(ModelAssignment(pairing_index, cell_indices, gene_indices))
    return assignments


def _format_suffix(group: str) -> str:
    return "" if group == ALL_CELLS_GROUP else f" ({group})"


def _index_cells_by_group(groups: Groups) -> dict[str, np.ndarray]:
    """Return the cell indices of each non-empty group."""
    return {name: indices for name, indices in zip(groups.names, groups.iter_members(), strict=True) if len(indices)}


def _group_query_cells(query: Dataset, pair_by: str | None) -> dict[str, np.ndarray]:
    if not (cells_by_group := _index_cells_by_group(get_query_groups(query, pair_by))):
        raise NichelensError(f"Column {pair_by!r} of {query.name} is empty. Set pair_by to another column.")
    return cells_by_group


def _group_reference_cells(reference: Dataset, pair_by: str | None, sections: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the indices of each group's cells that have a position and lie in one of `sections`."""
    is_usable = np.isfinite(reference.layout("measured").positions).all(axis=1)
    if sections:
        is_usable &= np.isin(reference.sections.names, sections)[reference.sections.codes]
    groups = get_reference_groups(reference, pair_by)
    return _index_cells_by_group(Groups(np.where(is_usable, groups.codes, -1), groups.names))


def _validate_references(query: Dataset, references: Sequence[Dataset], sections: Sequence[str]) -> None:
    for reference in references:
        if reference.id == query.id:
            raise NichelensError(f"{query.name} cannot be its own reference. Choose another spatial dataset.")
        if not reference.is_spatial:
            raise NichelensError(
                f"{reference.name} has no measured positions. Choose a spatial dataset as the reference."
            )
    if len({reference.id for reference in references}) < len(references):
        names = format_choices(reference.name for reference in references)
        raise NichelensError(f"A reference is named twice in {names}. Name each dataset once.")
    layouts = [reference.layout("measured") for reference in references]
    if len({(layout.unit, layout.positions.shape[1]) for layout in layouts}) > 1:
        descriptions = ", ".join(
            f"{reference.name} is {layout.positions.shape[1]}D in {layout.unit or 'an unknown unit'}"
            for reference, layout in zip(references, layouts, strict=True)
        )
        raise NichelensError(f"Distances in these references cannot be compared: {descriptions}. Use one of them.")
    section_names = [name for reference in references for name in reference.sections.names]
    if unknown_sections := [name for name in sections if name not in section_names]:
        raise NichelensError(
            f"No reference has the section {format_choices(unknown_sections)}. "
            f"They have {format_choices(section_names)}."
        )


def _build_pairing(
    query: Dataset, group: str, cell_indices: np.ndarray, references: list[tuple[Dataset, np.ndarray]]
) -> Pairing:
    """`references` are the datasets that have cells of `group`, each with the indices of those cells."""
    suffix = _format_suffix(group)
    if (n_cells := sum(len(indices) for _, indices in references)) < MIN_REFERENCE_CELLS:
        raise NichelensError(
            f"{' and '.join(dataset.name for dataset, _ in references)}{suffix} has {format_count(n_cells, 'cell')} "
            f"with a position. A reference needs at least {MIN_REFERENCE_CELLS}."
        )
    gene_indices, reference_genes = find_shared_genes(query, cell_indices, references, suffix)
    subsets = [ReferenceSubset(*reference, genes) for reference, genes in zip(references, reference_genes, strict=True)]
    return Pairing(group, cell_indices, gene_indices, subsets)
