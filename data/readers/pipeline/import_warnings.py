"""Notes on properties of an imported dataset that limit its analysis."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX
from nichelens.data.runtime.errors import format_choices
from nichelens.data.runtime.formatting import format_count, pluralize


def iter_import_warnings(imported: ImportedDataset) -> Iterator[str]:
    """Yield notes on empty cells, missing coordinates, an unknown unit and an incomplete experimental design."""
    n_cells, noun = len(imported.cell_ids), imported.observation_type
    if noun != "cells":
        yield f"These are {noun}, not cells: each can contain several cells, and resolVI and REMAP assume single cells."
    if imported.genes.empty:
        yield "There is no expression, so only the analyses of cell types and positions are available."
        if imported.roles.label is None:
            yield f"{WARNING_PREFIX}no column is named like cell types. Choose one as the label."
    elif n_empty := int((np.diff(imported.values.indptr) == 0).sum()):
        yield (
            f"{n_empty:,} of {n_cells:,} {noun} {pluralize(n_empty, 'has', 'have')} no counts. They are imported, but "
            "the models skip them."
        )
    if imported.positions is None:
        yield "There are no coordinates, so the cells are treated as dissociated."
    else:
        if n_missing := int(np.isnan(imported.positions[:, 0]).sum()):
            yield (
                f"{n_missing:,} of {n_cells:,} {noun} {pluralize(n_missing, 'has', 'have')} no coordinates, so maps "
                "and neighbourhoods exclude them."
            )
        if imported.unit is None:
            yield "The unit of the coordinates is unknown, so no distance is given in µm. Set it if you know it."
    yield from iter_design_warnings(imported.columns, imported.roles.replicate, imported.roles.condition)


def iter_design_warnings(columns: pd.DataFrame, replicate: str | None, condition: str | None) -> Iterator[str]:
    """Yield notes on problems that affect comparisons between conditions.

    Parameters
    ----------
    columns
        Cell metadata.
    replicate, condition
        The names of the columns with these roles, or None if a role is unassigned.
    """
    for role, column in ("replicate", replicate), ("condition", condition):
        if column and (n_missing := int(columns[column].isna().sum())):
            yield (
                f"{WARNING_PREFIX}{format_count(n_missing, 'cell')} {pluralize(n_missing, 'has', 'have')} no {role}, "
                f"and {pluralize(n_missing, 'is', 'are')} excluded from comparisons."
            )
    if condition and not replicate:
        yield "Conditions can be compared once a column is selected as the replicate."
    if condition and replicate and condition != replicate:
        n_conditions = columns[condition].groupby(columns[replicate], observed=True).nunique()
        if len(paired_replicates := n_conditions.index[n_conditions > 1]):
            yield (
                f"{WARNING_PREFIX}the replicates {format_choices(paired_replicates)} occur in more than one "
                "condition. If they are different animals or patients, give each a unique name."
            )
