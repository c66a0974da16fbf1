"""The task that exports pseudobulk counts and their design, for edgeR, DESeq2 or limma."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, compute_contingency_table
from nichelens.data.core.provides import Provides
from nichelens.data.export.annotations import assign_unique_keys, build_gene_table
from nichelens.data.export.pseudobulk import PseudobulkTables, write_pseudobulk
from nichelens.data.readers.common.genes import make_names_unique
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.comparison.unit_covariates import average_unit_values, find_unit_values
from nichelens.models.framework.options import option, selection_option
from nichelens.models.stats.design import Design
from nichelens.models.tasks.common.comparison import DesignTask
from nichelens.models.tasks.common.export_task import ExportTask
from nichelens.models.tasks.common.methods_text import describe_analysis
from nichelens.models.tasks.compare_expression import aggregate_pseudobulk

DESIGN_COLUMNS = ("sample", "group", "replicate", "condition", "n_cells", "has_enough_cells")
BYTES_PER_SUM = 40  # the sum, and its copies in the table


@dataclass(frozen=True, kw_only=True)
class _ExportDesign(DesignTask):
    """The design of Compare's tests, which an export also accepts with a single condition."""

    min_conditions = 1


@dataclass(frozen=True, kw_only=True)
class ExportPseudobulk(ExportTask):
    """Write raw counts summed by replicate, and by replicate and cell type, with their design and an R script."""

    name, title, command = "export-pseudobulk", "Pseudobulk export", None
    provides = Provides(is_download=True)
    file_name, content_name = "pseudobulk.zip", "pseudobulk"

    label: str | None = option(
        None, help="The column that groups the cells of a replicate. By default the cell types.", refers_to="column"
    )
    replicate: str | None = option(
        None, help="The column of animals or patients. By default the dataset's.", refers_to="column"
    )
    condition: str | None = option(None, help="The column of conditions. By default the dataset's.", refers_to="column")
    order: tuple[str, ...] = option((), help="A condition to export, with the reference first. By default all.")
    covariates: tuple[str, ...] = option(
        (),
        help="A column to average, if it varies within replicates. Constant ones are always written.",
        refers_to="column",
    )
    fewest_cells: int = option(10, help="The cells that a group needs to be marked has_enough_cells.", minimum=1)
    selection: str | None = selection_option()

    def validate_dataset(self, dataset: Dataset) -> None:
        dataset.require_expression()
        if not dataset.is_counts:
            raise NichelensError(
                f"Pseudobulk tools need raw counts, and {dataset.name} holds {dataset.scale} values. Import its counts."
            )
        self._get_labels(dataset)
        self._get_design(dataset)

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        n_sums = (len(self._get_labels(dataset) or ()) + 1) * len(self._get_design(dataset)) * dataset.n_genes
        return super().estimate_memory_bytes(dataset) + BYTES_PER_SUM * n_sums

    def list_name_parts(self) -> list[str | None]:
        return [*super().list_name_parts(), self.label and f"by {self.label}", *self.order]

    def write_export(self, dataset: Dataset, target: Path, progress: Progress) -> list[str]:
        tables = self.build_tables(dataset)
        progress.start_stage("Writing the tables", 0.5, 1)
        write_pseudobulk(tables, target)
        return tables.notes

    def build_tables(self, dataset: Dataset) -> PseudobulkTables:
        """Return the sums that `CompareExpression` tests with the same options, and their design."""
        design, labels, genes = self._get_design(dataset), self._get_labels(dataset), build_gene_table(dataset)
        unit_table = self._build_unit_table(dataset, design)
        all_cells = Groups.from_single_group(dataset.n_cells)
        unit_sums = aggregate_pseudobulk(dataset, all_cells, design.units).sums[0]
        group_table = group_counts = None
        if labels is not None:
            pseudobulk = aggregate_pseudobulk(dataset, labels, design.units)
            group_table = self._build_group_table(unit_table, labels.names, pseudobulk.n_cells)
            group_counts = _build_count_table(pseudobulk.sums[pseudobulk.n_cells > 0], genes["gene"], group_table.index)
        notes = self._list_notes(dataset, design)
        if any(table is not None and table.isna().any(axis=None) for table in (group_counts, pd.DataFrame(unit_sums))):
            notes.append("A count is missing (NA), not 0, where a gene was not measured in all cells of a sample.")
        return PseudobulkTables(
            counts=_build_count_table(unit_sums, genes["gene"], unit_table.index),
            design=unit_table,
            group_counts=group_counts,
            group_design=group_table,
            genes=genes.set_index("gene"),
            methods=self._describe_sums(dataset, design, labels),
            notes=notes,
        )

    def _get_labels(self, dataset: Dataset) -> Groups | None:
        return dataset.get_labels(self.label) if self.label or dataset.label_column else None

    def _get_design(self, dataset: Dataset) -> Design:
        return self.derive_task(_ExportDesign).get_design(dataset)

    def _build_unit_table(self, dataset: Dataset, design: Design) -> pd.DataFrame:
        """Return `Design.unit_table`, followed by the metadata that describe the units."""
        table = design.unit_table
        table["replicate"] = pd.Categorical(table["replicate"], list(dict.fromkeys(design.replicate_names)))
        table["condition"] = pd.Categorical(table["condition"], design.condition_names)
        role_columns = self.replicate or dataset.roles.replicate, self.condition or dataset.roles.condition
        covariates = {}
        for name in dict.fromkeys([*dataset.column_entries, *self.covariates]):
            column = dataset.get_column(name)
            if name in role_columns:
                continue
            if (values := find_unit_values(column.series, design.units)) is not None:
                covariates[name] = values
            elif name in self.covariates:
                is_numeric = column.kind == "number"
                cell_values = column.series.to_numpy(np.float64, na_value=np.nan) if is_numeric else column.groups
                covariates |= average_unit_values(name, cell_values, design.units)
        names = assign_unique_keys(covariates, DESIGN_COLUMNS)
        table = pd.concat([table, pd.DataFrame(covariates, table.index).rename(columns=names)], axis=1)
        return table.set_axis(pd.Index(make_names_unique(pd.Series(design.units.names)), name="sample"))

    def _build_group_table(self, unit_table: pd.DataFrame, names: tuple[str, ...], n_cells: np.ndarray) -> pd.DataFrame:
        """Return one row for each non-zero entry of `n_cells`, which has the shape (n_groups, n_units)."""
        group_codes, unit_codes = np.nonzero(n_cells)
        table = unit_table.iloc[unit_codes].assign(n_cells=n_cells[group_codes, unit_codes])
        table.insert(0, "group", pd.Categorical.from_codes(group_codes, pd.Index(names)).remove_unused_categories())
        table.insert(4, "has_enough_cells", table["n_cells"].to_numpy() >= self.fewest_cells)
        sample_names = pd.Series([f"{group} | {unit}" for unit, group in table["group"].items()], dtype="str")
        return table.set_axis(pd.Index(make_names_unique(sample_names), name="sample"))

    def _list_notes(self, dataset: Dataset, design: Design) -> list[str]:
        if not (self.replicate or dataset.roles.replicate):
            return [
                "The dataset has no replicate column, so each sample is a section. Sections of one individual "
                "are not independent."
            ]
        reasons = (
            [f"Compare gives no p-values for this design: {design.invalid_reason}"] if design.invalid_reason else []
        )
        return [*reasons, *design.warnings]

    def _describe_sums(self, dataset: Dataset, design: Design, labels: Groups | None) -> str:
        """Return the methods text, which accounts for every replicate and cell that is in no sum."""
        replicate, label = self.replicate or dataset.roles.replicate, self.label or dataset.label_column
        sizes = zip(design.condition_names, np.bincount(design.condition_codes), strict=True)
        texts = [
            f"Raw counts of {format_count(int(design.units.sizes.sum()), 'cell')} were summed by "
            + (f"replicate ({replicate!r})" if replicate else "section")
            + f" (pseudobulk), in these conditions: {', '.join(f'{name} (n = {size})' for name, size in sizes)}."
        ]
        if self.selection:
            texts.append("The cells were a selection.")
        if labels is not None:
            labelled_count = compute_contingency_table(labels, design.units).sum()
            texts.append(f"The {labelled_count:,} of them that have a {label!r} were also summed by its groups.")
        imported_names, passing_names = (
            (source.get_labels(replicate) if replicate else source.sections).names
            for source in (dataset.unfiltered, dataset)
        )
        for names, reason in (
            (set(imported_names) - set(passing_names), "quality control excluded all of their cells"),
            (
                set(passing_names) - set(design.replicate_names),
                "none of their cells is selected and in exactly one of these conditions",
            ),
        ):
            if names:
                texts.append(f"These samples are left out because {reason}: {', '.join(map(repr, sorted(names)))}.")
        source_task = dataset.get_column(label).source_task if label else None
        results = list(filter(None, [dataset.get_current_result(source_task or "")]))
        return describe_analysis(dataset, results, texts)


def _build_count_table(sums: np.ndarray, gene_names: pd.Series, sample_names: pd.Index) -> pd.DataFrame:
    """Convert `sums` of shape (n_samples, n_genes), with NaN for unmeasured genes, to nullable integer columns."""
    columns = [pd.arrays.IntegerArray(np.nan_to_num(row).astype(np.int64), np.isnan(row)) for row in sums]
    return pd.DataFrame(dict(zip(sample_names, columns, strict=True)), pd.Index(gene_names, name="gene"), copy=False)
