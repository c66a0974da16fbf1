"""Spill-over flags and their source types for pseudobulk differential expression between conditions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from nichelens.data.core.groups import Groups, build_groups_from_codes
from nichelens.models.analysis.comparison.pseudobulk import Pseudobulk, group_by_label_and_unit
from nichelens.models.analysis.comparison.result import Comparison, is_flaggable
from nichelens.models.analysis.spill_over.columns import FLAG_COLUMN, SOURCE_COLUMN, is_spill_over
from nichelens.models.analysis.spill_over.flags import SpillOverFlagger
from nichelens.models.stats.design import Design


def group_by_label_and_condition(labels: Groups, design: Design) -> Groups:
    """Return one group for each combination of a label and a condition. Conditions vary fastest."""
    condition_codes = np.append(design.condition_codes, -1)[design.units.codes]
    return group_by_label_and_unit(labels, Groups(condition_codes, tuple(design.condition_names)))


def flag_comparison(
    comparison: Comparison,
    flagger: SpillOverFlagger,
    type_names: Sequence[str],
    design: Design,
    all_types: Pseudobulk,
    gene_names: pd.Index,
) -> Comparison:
    """Add the flags of the neighbour model to those that a comparison has, and name the source of every flag.

    Parameters
    ----------
    comparison
        The output of `compare_expression`.
    flagger
        The spill-over into the groups of `group_by_label_and_condition`.
    type_names
        The tested cell types.
    design
        The compared conditions.
    all_types
        The sums of every cell type in one unit. Where `flagger` names no source for a flagged gene, the source is the
        other type with the highest mean.
    gene_names
        The name of each gene.
    """
    table, n_conditions = comparison.table, len(design.condition_names)
    tests = table[["effect", "p_value"]].rename(columns={"effect": "log2_fold_change"})
    tests["gene_index"] = gene_names.get_indexer(table["gene"])
    # All conditions of a trend have the same description, which therefore maps to the last one.
    code_by_contrast = {design.describe_contrast(name): code for code, name in enumerate(design.condition_names)}
    condition_codes = table["contrast"].map(code_by_contrast).to_numpy(int)
    group_codes = pd.Index(type_names).get_indexer(table["label"]) * n_conditions + condition_codes
    flags = pd.concat(
        flagger.flag_genes(tests.iloc[rows], code, code - code % n_conditions, has_dilution=False)
        for code, rows in enumerate(build_groups_from_codes(group_codes).iter_members())
        if len(rows)
    ).sort_index()
    is_flagged = flags[FLAG_COLUMN] & is_flaggable(table)
    table = table.assign(**{FLAG_COLUMN: is_flagged | table.get(FLAG_COLUMN, False)})
    table = table.join(flags.drop(columns=FLAG_COLUMN).where(is_flagged))
    rows = table.index[is_spill_over(table) & ~is_flagged]
    table.loc[rows, SOURCE_COLUMN] = _find_highest_types(all_types, table["label"][rows], tests["gene_index"][rows])
    return replace(comparison, table=table)


def _find_highest_types(all_types: Pseudobulk, labels: pd.Series, gene_indices: pd.Series) -> np.ndarray:
    """Return the type other than each of `labels` with the highest mean of the gene, or None if none expresses it."""
    # The first row stands for no type, and wins a tie at zero.
    means = np.pad(np.nan_to_num(all_types.sums[:, 0]) / np.maximum(all_types.n_cells, 1), ((1, 0), (0, 0)))
    first_rows, second_rows = np.argsort(-means, axis=0, kind="stable")[:2, gene_indices.to_numpy()]
    own_rows = pd.Index(all_types.type_names).get_indexer(labels) + 1
    return np.array([None, *all_types.type_names], object)[np.where(first_rows == own_rows, second_rows, first_rows)]
