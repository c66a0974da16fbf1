"""The methods of `Atlas` that copy a dataset into tables, an AnnData or files."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import pandas as pd

from nichelens.data.core.layout_verdicts import list_dataset_verdicts
from nichelens.data.core.outdated import list_outdated_warnings
from nichelens.data.export.imported_cells import build_qc_columns
from nichelens.data.export.imputed_expression import build_imputed_expression
from nichelens.data.export.pseudobulk import PseudobulkTables
from nichelens.models.api.console import report_progress
from nichelens.models.api.handle import DatasetHandle
from nichelens.models.tasks.common.export_task import ExportTask
from nichelens.models.tasks.export import ExportMatrixMarket
from nichelens.models.tasks.export_pseudobulk import ExportPseudobulk

if TYPE_CHECKING:
    from anndata import AnnData


class ExportMethods(DatasetHandle):
    """A base class of `Atlas`."""

    def cells(self, *, include_excluded: bool = False) -> pd.DataFrame:
        """Return the imported and computed cell metadata.

        Parameters
        ----------
        include_excluded
            Whether to add the cells that `filter` excluded, and the columns `qc_pass` and `qc_reason`.

        Returns
        -------
        One row per cell, indexed by cell id in input order.
        """
        latest = self.dataset
        dataset = latest.unfiltered if include_excluded else latest
        columns = {name: column.series for name, column in dataset.columns.items()}
        if include_excluded:
            columns |= {str(name): values for name, values in build_qc_columns(latest).items()}
        return pd.DataFrame(columns, index=range(dataset.n_cells)).set_axis(dataset.cell_ids)

    def get_imputed_expression(self, genes: str | Sequence[str]) -> pd.DataFrame:
        """Compute the values of some genes that `impute` predicted.

        Parameters
        ----------
        genes
            Names, symbols or ids, in any letter case. One string is split at commas.

        Returns
        -------
        The log-normalized values, indexed by cell id in input order, with one column per gene.
        """
        return build_imputed_expression(self.dataset, genes)

    def to_anndata(
        self,
        *,
        generated: bool | None = None,
        unmeasured: Literal["nan", "zero"] | None = None,
        imputed_genes: str | Sequence[str] = (),
    ) -> AnnData:
        """Copy the dataset and its current results into an AnnData, as `nichelens export` writes them.

        Parameters
        ----------
        generated
            Whether to include the dense generated layer. By default it is included up to 1 GB.
        unmeasured
            The value of the genes that a cell's gene panel lacks. The default is NaN unless that takes over 2 GB.
        imputed_genes
            The genes to put into `obsm["imputed_expression"]`, as for `get_imputed_expression`.

        Returns
        -------
        Every imported cell in input order, with the raw values in `X`. `obs["qc_pass"]` marks those that pass.
        """
        from nichelens.data.export.h5ad import to_anndata  # loads anndata

        dataset = self.dataset
        with report_progress(quiet=self.quiet) as progress:
            for warning in [*list_dataset_verdicts(dataset), *list_outdated_warnings(dataset)]:
                progress.log_message(warning)
        return to_anndata(dataset, generated=generated, unmeasured=unmeasured, imputed_genes=imputed_genes)

    def get_pseudobulk(self, **options: object) -> PseudobulkTables:
        """Sum the raw counts of the passing cells by replicate, and by replicate and cell type, as Compare does.

        Parameters
        ----------
        options
            Those of `ExportPseudobulk`, such as `label`, `replicate`, `condition`, `order` and `selection`.

        Returns
        -------
        The tables of counts and their designs.
        """
        task, dataset = ExportPseudobulk(**self._convert_options(ExportPseudobulk.name, options)), self.dataset
        task.validate_dataset(dataset)
        tables = task.build_tables(dataset)
        with report_progress(quiet=self.quiet) as progress:
            for note in tables.notes:
                progress.log_message(note)
        return tables

    def export_pseudobulk(self, path: str | Path, *, overwrite: bool = False, **options: object) -> None:
        """Write the tables of `get_pseudobulk` as CSV files, with a script that loads them in R.

        Parameters
        ----------
        path, overwrite
            As for `export_mtx`.
        options
            As for `get_pseudobulk`.
        """
        self._write_bundle(ExportPseudobulk(**self._convert_options(ExportPseudobulk.name, options)), path, overwrite)

    def export_mtx(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write every cell in 10x's Matrix Market layout, with metadata, coordinates, results and an R script.

        Parameters
        ----------
        path
            A new directory, or a .zip file.
        overwrite
            Whether to replace a .zip file, or a directory that holds only an earlier export.
        """
        self._write_bundle(ExportMatrixMarket(), path, overwrite)

    def _write_bundle(self, task: ExportTask, path: str | Path, overwrite: bool) -> None:
        with report_progress(quiet=self.quiet) as progress:
            for note in task.write_bundle(self.dataset, Path(path).expanduser(), progress, overwrite=overwrite):
                progress.log_message(note)
