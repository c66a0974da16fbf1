"""Writes pseudobulk counts and their design as CSV files for edgeR, DESeq2 or limma."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from nichelens.data.export.bundle import stage_bundle
from nichelens.data.readers.tables.bundle_tables import GENE_FILE


@dataclass(frozen=True, eq=False)
class PseudobulkTables:
    """Raw counts summed by replicate, and by replicate and group, with the design of each.

    Attributes
    ----------
    counts
        Integer sums, with one row per gene and one column per sample. A sample is a replicate in one condition. A sum
        is missing if the gene was not measured in all of its cells.
    design
        One row per sample, indexed like the columns of `counts`: `replicate`, `condition` (whose first category is the
        reference), `n_cells`, and every metadata column that has one value per sample.
    group_counts, group_design
        The same for each group, such as a cell type, that occurs in a sample. The design also has `group` and
        `has_enough_cells`. Both are None if the cells have no groups.
    genes
        The `symbol` and `id` of each gene.
    methods
        A paragraph on what was summed and excluded.
    notes
        Warnings on the design.
    """

    counts: pd.DataFrame
    design: pd.DataFrame
    group_counts: pd.DataFrame | None
    group_design: pd.DataFrame | None
    genes: pd.DataFrame
    methods: str
    notes: list[str]


def write_pseudobulk(tables: PseudobulkTables, target: Path) -> None:
    """Write `tables` to the directory or .zip file `target`, atomically."""
    tables_by_file = {
        "counts.csv": tables.counts,
        "design.csv": tables.design,
        "group_counts.csv": tables.group_counts,
        "group_design.csv": tables.group_design,
        GENE_FILE: tables.genes,
    }
    with stage_bundle(target) as bundle:
        for file_name, table in tables_by_file.items():
            if table is not None:
                bundle.write_table(file_name, table.reset_index())
        bundle.finish_bundle("pseudobulk.R", "\n\n".join([tables.methods, *tables.notes]), {"content": "pseudobulk"})
