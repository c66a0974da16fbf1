"""Turn a prediction into the cell table, the summary by type and the notes of a result."""

import numpy as np
import pandas as pd

from nichelens.data.core.groups import Groups
from nichelens.data.runtime.errors import format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.models.annotation.output import (
    LABEL_COLUMN,
    PROBABILITY_COLUMN,
    PROPORTION_PREFIX,
    append_unassigned_group,
)
from nichelens.models.annotation.transfer import LabelPrediction

MIN_JUDGED_CELLS = 20  # the notes do not single out a type with fewer cells
LOW_PROBABILITY = 0.5


def build_cell_table(
    prediction: LabelPrediction, cell_indices: np.ndarray, n_cells: int, *, min_probability: float, assign_all: bool
) -> pd.DataFrame:
    """Return `AnnotateOutput.cell_table` for `n_cells` cells, of which `cell_indices` have a prediction.

    A cell that no type fits has the probability 0. A cell below `min_probability` retains that of its best type.
    The proportions of a rejected prediction are omitted, unless `assign_all` is set.
    """
    is_unmatched = (prediction.is_novel | prediction.is_rejected) & (not assign_all)
    probabilities = np.where(is_unmatched, np.float32(0), prediction.probabilities)
    codes = np.where(is_unmatched | (probabilities < min_probability), -1, prediction.labels.codes)
    names = prediction.labels.names
    columns = {LABEL_COLUMN: pd.Categorical.from_codes(codes, pd.Index(names)), PROBABILITY_COLUMN: probabilities}
    if prediction.proportions is not None and not is_unmatched.all():
        columns |= {PROPORTION_PREFIX + name: prediction.proportions[:, code] for code, name in enumerate(names)}
    return pd.DataFrame(columns, cell_indices, copy=False).reindex(pd.RangeIndex(n_cells))


def group_cells(cell_table: pd.DataFrame) -> Groups:
    """Return the predicted types, including the empty ones, followed by the group of unassigned cells."""
    labels = cell_table[LABEL_COLUMN].cat
    return append_unassigned_group(Groups(labels.codes.to_numpy(np.int32), tuple(labels.categories)))


def summarize_types(prediction: LabelPrediction, cell_indices: np.ndarray, cell_table: pd.DataFrame) -> pd.DataFrame:
    """Return the number of cells, the mean probability and the held-out agreement of each group of `group_cells`."""
    groups = group_cells(cell_table)
    values = {"mean_probability": cell_table[PROBABILITY_COLUMN].to_numpy()[cell_indices]}
    means = pd.DataFrame(values | {"agreement": prediction.cell_scores}).groupby(groups.codes[cell_indices]).mean()
    table = pd.DataFrame({"label": groups.names, "n_cells": groups.sizes, "share": groups.sizes / len(cell_table)})
    if prediction.proportions is not None:
        table["mean_proportion"] = [*prediction.proportions.mean(axis=0, dtype=np.float64), np.nan]
    table = table.join(means)
    table["support"] = table["agreement"][:-1].dropna().map(prediction.agreement.judge_group).astype("str")
    return table


def list_notes(prediction: LabelPrediction, type_table: pd.DataFrame, *, assign_all: bool) -> list[str]:
    """Return the verdict on the reference, the outcome, and caveats. `type_table` is from `summarize_types`."""
    types, n_cells = type_table[:-1], type_table["n_cells"].sum()
    noun, n_assigned = "cells" if prediction.proportions is None else "spots", types["n_cells"].sum()
    notes = [prediction.agreement.describe()]
    if prediction.is_rejected:
        if assign_all:
            return [f"{notes[0]} These labels are unreliable."]
        return [f"{notes[0]} All {noun} are unassigned. To see their most similar types anyway, set assign_all."]
    notes.append(
        f"A label was assigned to {n_assigned:,} of {n_cells:,} {noun}, with {np.count_nonzero(types['n_cells'])} of "
        f"the reference's {format_count(len(types), 'type')}."
    )
    if n_empty := n_cells - len(prediction.probabilities):
        notes.append(f"{noun.capitalize()} that express none of the shared genes are unassigned ({n_empty:,}).")
    if assign_all and (n_novel := prediction.is_novel.sum()):
        notes.append(f"Cells that resemble no type of the reference were labelled too ({n_novel:,}).")
    judged_types = types[types["n_cells"] >= MIN_JUDGED_CELLS]
    if prediction.proportions is None:
        if len(names := judged_types["label"][judged_types["support"] == "mismatch"]):
            notes.append(
                f"The cells labelled {format_choices(names)} do not match the reference on held-out genes. They may "
                "be of a type that the reference lacks, so check their markers."
            )
        if len(names := judged_types["label"][judged_types["mean_probability"] < LOW_PROBABILITY]):
            notes.append(
                f"The mean probability is below {LOW_PROBABILITY} for {format_choices(names)}. If the shared genes "
                "cannot separate these types, transfer a coarser column of labels."
            )
    return notes
