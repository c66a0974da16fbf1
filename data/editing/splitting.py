"""The parts into which groups can be split, with their suggested names. `labelling.split_groups` stores them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import MISSING_GROUP_NAME, Groups, mask_groups
from nichelens.data.core.layers import SparseLayer
from nichelens.data.core.results import Result
from nichelens.data.editing.labelling import MAX_LABEL_LENGTH, list_overlapping_groups
from nichelens.data.editing.relabelling import list_result_methods
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_number

MAX_PARTS = 500  # a column with more values among the cells holds ids or measurements
DEFAULT_SUBCLUSTER_RESOLUTION = 0.5  # one cell type has fewer real subtypes than a tissue has types


@dataclass(frozen=True)
class Split:
    """A proposed split. Cells outside its `parts` retain their label. See `split_groups` for the rest."""

    parts: Groups
    origin: str
    methods: tuple[str, ...] = ()

    def rename_parts(self, new_names: Mapping[str, str]) -> Groups:
        """Return the parts with `new_names`, which may repeat, in place of some suggested names."""
        if unknown_names := [name for name in new_names if name not in self.parts.names]:
            raise NichelensError(
                f"The split has no part {format_choices(unknown_names)}. It has {format_choices(self.parts.names)}."
            )
        return Groups(self.parts.codes, tuple(new_names.get(name, name) for name in self.parts.names))


def split_by_subclusters(dataset: Dataset, groups: Groups, result: Result) -> Split:
    """Return the sub-clusters of `result`. Those within one of `groups` are named like "T cell: CD8A/GZMK"."""
    subclusters = result.columns[0].groups
    parents = list_overlapping_groups(groups, subclusters.codes >= 0)
    names = tuple(_join_names(parents[0], ": ", name) if len(parents) == 1 else name for name in subclusters.names)
    origin = f"Leiden sub-clustering (resolution {result.parameters['resolution']:g})"
    return Split(Groups(subclusters.codes, names), origin, list_result_methods(dataset, result))


def split_by_column(groups: Groups, mask: np.ndarray, dataset: Dataset, column: str) -> Split:
    """Divide the cells in `mask` of each of `groups` by their labels in another categorical `column`."""
    parts = _cross_groups(groups, mask_groups(dataset.get_labels(column), mask), ": ")
    return Split(parts, f"the column {column!r}")


def get_default_threshold(layer: SparseLayer) -> float:
    """Return the value above which a gene counts as detected. Smaller corrected counts are remainders."""
    return 0.5 if layer.name == "corrected" else 0


def split_by_gene(
    groups: Groups, mask: np.ndarray, dataset: Dataset, layer: SparseLayer, gene: str, threshold: float | None
) -> Split:
    """Divide the cells in `mask` of each of `groups` into those whose stored value is above `threshold`, and the rest.

    A cell whose gene panel lacks the gene is in neither part. The default `threshold` is `get_default_threshold`.
    """
    gene_index = dataset.get_gene_index(gene)
    name, values = dataset.gene_display_names[gene_index], layer.get_gene_values(gene_index)
    threshold = get_default_threshold(layer) if threshold is None else threshold
    if not np.isfinite(threshold):
        raise NichelensError(f"The threshold must be a finite number, not {threshold}.")
    sides = Groups((values <= threshold).astype(np.int32), (f"{name}+", f"{name}-"))
    origin = f"{name} above {format_number(threshold)} ({f'{layer.name} counts' if layer.is_counts else 'values'})"
    sides = mask_groups(sides, mask & ~np.isnan(values))
    if not sides.sizes.all():
        quantifier = "All" if sides.sizes[0] else "None"
        raise NichelensError(f"{quantifier} of these cells have {origin}. Choose another threshold or gene.")
    return Split(_cross_groups(groups, sides, " "), origin)


def _cross_groups(groups: Groups, others: Groups, separator: str) -> Groups:
    """Return one part for each pair of a group and one of `others` that has cells."""
    cell_indices = np.flatnonzero(others.codes >= 0)
    pair_codes = groups.codes[cell_indices].astype(np.int64) * len(others) + others.codes[cell_indices]
    pairs, part_codes = np.unique(pair_codes, return_inverse=True)
    if not 0 < len(pairs) <= MAX_PARTS:
        raise NichelensError(f"A split can have 1 to {MAX_PARTS} parts, and this one has {len(pairs):,}.")
    codes = np.full(len(groups.codes), -1, np.int32)
    codes[cell_indices] = part_codes
    names = (
        _join_names(groups.names[pair // len(others)], separator, others.names[pair % len(others)]) for pair in pairs
    )
    return Groups(codes, tuple(names))


def _join_names(parent: str, separator: str, name: str) -> str:
    """Prefix `name` with as much of `parent` as fits into a label."""
    prefix = parent[: max(MAX_LABEL_LENGTH - len(separator) - len(name), 0)]
    return name if parent == MISSING_GROUP_NAME or not prefix else f"{prefix}{separator}{name}"
