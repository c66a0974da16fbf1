"""The groups of one categorical column, with the edits of the Annotate page as methods."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_chosen_colours, get_column_colours
from nichelens.data.core.groups import Groups
from nichelens.data.core.layers import SparseLayer
from nichelens.data.editing import labelling, splitting
from nichelens.data.editing.colours import choose_colours
from nichelens.data.editing.columns import propose_column_deletion
from nichelens.data.editing.transactions import Edit, commit_edit
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.models.analysis.expression.top_markers import rank_group_markers
from nichelens.models.api.console import report_progress
from nichelens.models.api.masks import select_cells
from nichelens.models.running import run
from nichelens.models.tasks.clusters import Clusters, Subclusters
from nichelens.models.tasks.similarity import Source

N_LISTED_MARKERS = 8

type CountLayerName = Literal["raw", "corrected"]


@dataclass
class Labels:
    """A handle on a categorical column, which `Atlas.get_labels` returns. Each edit can be reverted by `Atlas.undo`.

    An imported or computed column is never modified. Its first edit creates the copy `COLUMN_renamed`, to which
    `column` then refers. A `column` of None stands for the cell types, or for the clusters if there are none.
    """

    library: Library
    dataset_id: str
    column: str | None = None
    quiet: bool = False
    report_edit: Callable[[Edit], object] | None = None

    def __repr__(self) -> str:
        return f"Labels in {self.column or 'the cell types'} of {self.library.dataset(self.dataset_id).name}"

    def summarize(self, *, layer: CountLayerName | None = None) -> pd.DataFrame:
        """Return one row per group, with its `label`, `n_cells`, `colour` and top `markers`.

        The markers are ranked on `layer`, by default the corrected counts of a denoised dataset.
        """
        dataset, column = self._open_column()
        table = _summarize_groups(dataset, labelling.get_editable_groups(dataset, column), layer)
        table.insert(2, "colour", table["label"].map(get_column_colours(dataset, column)))
        return table

    def rename(self, new_names: Mapping[str, str]) -> None:
        """Rename groups in one edit. `new_names` maps present names to new ones, and equal new names merge groups."""
        renames = {str(old_name): new_name for old_name, new_name in new_names.items()}
        self._edit(lambda dataset, column, review: labelling.rename_groups(dataset, column, renames, review=review)[1])

    def merge(self, groups: Sequence[str], into: str) -> None:
        """Merge `groups` into the new or existing group `into`."""
        self.rename(dict.fromkeys([groups] if isinstance(groups, str) else groups, into))

    def split(
        self,
        groups: str | Sequence[str],
        *,
        by_column: str | None = None,
        by_gene: str | None = None,
        threshold: float | None = None,
        resolution: float | None = None,
        source: Source | None = None,
        layer: CountLayerName | None = None,
        names: Mapping[str, str] | None = None,
        dry_run: bool = False,
    ) -> pd.DataFrame:
        """Split one or several groups, by default into sub-clusters, and store the parts as labels in one edit.

        Parameters
        ----------
        groups
            The groups to split. Several groups are sub-clustered together.
        by_column
            Split by the values of this categorical column instead.
        by_gene, threshold
            Split into the cells whose counts of this gene exceed `threshold`, and the others. The default threshold
            is 0, or 0.5 for corrected counts.
        resolution, source
            The options of the sub-clustering. The default resolution is 0.5.
        layer
            The counts for `by_gene` and for the markers. The default is the corrected ones of a denoised dataset.
        names
            New names for the parts, by their suggested names. Parts with equal names are merged.
        dry_run
            Whether to only return the parts, so that they can be named in a second call.

        Returns
        -------
        One row per part, with its suggested `label`, `n_cells` and top `markers`.
        """
        if sum(map(bool, (by_column, by_gene, resolution is not None or source))) > 1:
            raise NichelensError("Split by a column, by a gene or into sub-clusters, but not in several ways at once.")
        if threshold is not None and not by_gene:
            raise NichelensError(f"The threshold {threshold} needs a gene to split by.")
        dataset, column = self._open_column()
        all_groups = labelling.get_editable_groups(dataset, column)
        mask = _get_group_mask(all_groups, [groups] if isinstance(groups, str) else list(map(str, groups)), column)
        if by_column:
            split = splitting.split_by_column(all_groups, mask, dataset, by_column)
        elif by_gene:
            split = splitting.split_by_gene(all_groups, mask, dataset, _get_layer(dataset, layer), by_gene, threshold)
        else:
            resolution = splitting.DEFAULT_SUBCLUSTER_RESOLUTION if resolution is None else resolution
            selection = dataset.create_selection(mask).fingerprint
            task = Subclusters.from_arguments(dataset, selection=selection, resolution=resolution, source=source)
            with report_progress(quiet=self.quiet) as progress:
                result = run(task, dataset, progress, replace_current=False)
                split = splitting.split_by_subclusters(dataset, all_groups, result)
        parts, table = split.rename_parts(names or {}), _summarize_groups(dataset, split.parts, layer)
        if not dry_run:
            self._edit(
                lambda _, column, review: labelling.split_groups(
                    dataset, column, parts, origin=split.origin, methods=split.methods, review=review
                )[1]
            )
        return table

    def reassign(self, cells: ArrayLike | str, label: str) -> None:
        """Move `cells`, a boolean mask or the id of a selection, to the new or existing group `label`."""

        def move_cells(dataset: Dataset, column: str, review: Callable[[Edit], object]) -> str:
            selection = cells if isinstance(cells, str) else select_cells(dataset, cells)
            mask = dataset.get_selection(selection).mask
            return labelling.reassign_cells(dataset, column, label, mask, review=review)[1]

        self._edit(move_cells)

    def set_colours(self, colours: Mapping[str, str | None]) -> None:
        """Choose colours by group name, as hex codes or CSS names. None restores a group's automatic colour."""

        def store_colours(dataset: Dataset, column: str, review: Callable[[Edit], object]) -> str:
            choose_colours(dataset, column, colours, review=review)
            return column

        self._edit(store_colours)

    def reset_colours(self) -> None:
        """Restore the automatic colours of all groups."""
        self.set_colours(dict.fromkeys(get_chosen_colours(*self._open_column())))

    def use_as_cell_types(self) -> None:
        """Make this column the dataset's cell types. A computed column is copied first."""
        self._edit(
            lambda dataset, column, review: labelling.use_as_cell_types(dataset, column, review=review).roles.label
        )

    def copy_to(self, name: str) -> None:
        """Copy the labels and colours to the new editable column `name`, to which `column` then refers."""

        def copy_column(dataset: Dataset, column: str, review: Callable[[Edit], object]) -> str:
            labelling.copy_labels(dataset, column, name, review=review)
            return labelling.validate_name(name, "column")

        self._edit(copy_column)

    def delete(self) -> None:
        """Delete this column, which must be an editable one."""

        def delete_column(dataset: Dataset, column: str, review: Callable[[Edit], object]) -> str:
            if not dataset.is_editable(column):
                raise NichelensError(f"The column {column!r} was imported or computed, so it is not one of your own.")
            commit_edit(dataset, lambda latest: propose_column_deletion(latest, column), review)
            return column

        self._edit(delete_column)

    def _open_column(self) -> tuple[Dataset, str]:
        dataset = self.library.dataset(self.dataset_id)
        if not self.column and not dataset.label_column:
            with report_progress(quiet=self.quiet) as progress:
                run(Clusters(), dataset, progress)
            dataset = self.library.dataset(self.dataset_id)
        dataset.get_labels(self.column)
        return dataset, self.column or dataset.label_column or ""

    def _edit(self, store_edit: Callable[[Dataset, str, Callable[[Edit], object]], str | None]) -> None:
        """Call `store_edit(dataset, column, review)`, which returns the column that holds the change."""
        edits: list[Edit] = []
        self.column = store_edit(*self._open_column(), edits.append)
        if self.report_edit:
            self.report_edit(edits[0])


def _get_group_mask(groups: Groups, names: list[str], column: str) -> np.ndarray:
    if not names or (unknown_names := [name for name in names if name not in groups.names]):
        problem = f"has no group {format_choices(unknown_names)}" if names else "needs a group to split"
        raise NichelensError(f"The column {column!r} {problem}. It has {format_choices(groups.names)}.")
    return np.isin(groups.codes, list(map(groups.names.index, names)))


def _get_layer(dataset: Dataset, name: CountLayerName | None) -> SparseLayer:
    if name not in (None, "raw", "corrected"):
        raise NichelensError(f"layer must be 'raw' or 'corrected', not {name!r}.")
    return dataset.sparse_layer(name or ("corrected" if dataset.get_layers_result() else "raw"))


def _summarize_groups(dataset: Dataset, groups: Groups, layer_name: CountLayerName | None) -> pd.DataFrame:
    table = pd.DataFrame({"label": groups.names, "n_cells": groups.sizes, "markers": ""})
    if dataset.has_expression and dataset.scale != "scaled":
        rankings = rank_group_markers(_get_layer(dataset, layer_name), groups, N_LISTED_MARKERS)
        table["markers"] = [", ".join(dataset.gene_display_names[indices]) for indices in rankings]
    return table
