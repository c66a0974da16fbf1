"""The tasks that export every cell: as an .h5ad file, and as a Matrix Market bundle."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.provides import Provides
from nichelens.data.export.cell_bundle import write_cell_bundle
from nichelens.data.export.imputed_expression import resolve_imputed_genes
from nichelens.data.export.planning import estimate_annotation_bytes, estimate_export_bytes
from nichelens.data.runtime.progress import Progress
from nichelens.models.framework.options import option, selection_option
from nichelens.models.tasks.common.export_task import ExportTask
from nichelens.models.tasks.common.methods_text import describe_analysis

EXPORT_FILE_NAME = "dataset.h5ad"
BASE_MEMORY_BYTES = 110_000_000  # the interpreter, with anndata and its dependencies imported


@dataclass(frozen=True, kw_only=True)
class Export(ExportTask):
    """Write the dataset with its current results as an .h5ad file, for scanpy and squidpy."""

    name, title, command = "export", "Export", None
    provides = Provides(is_download=True)
    version = 2
    file_name = EXPORT_FILE_NAME

    selection: str | None = selection_option()
    generated: bool = option(False, help="Include the dense generated layer, regardless of its size.")
    imputed_genes: tuple[str, ...] = option((), help="The imputed genes to include.")

    def validate_dataset(self, dataset: Dataset) -> None:
        dataset.get_selection(self.selection)
        resolve_imputed_genes(dataset, self.imputed_genes)

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        cell_indices = self._get_cell_indices(dataset)
        return BASE_MEMORY_BYTES + estimate_export_bytes(
            dataset, self.generated or None, cell_indices, len(self.imputed_genes)
        )

    def write_export(self, dataset: Dataset, target: Path, progress: Progress) -> list[str]:
        from nichelens.data.export.h5ad import write_h5ad

        generated, cell_indices = self.generated or None, self._get_cell_indices(dataset)
        return write_h5ad(dataset, target, generated=generated, cells=cell_indices, imputed_genes=self.imputed_genes)

    def _get_cell_indices(self, dataset: Dataset) -> np.ndarray | None:
        return None if self.selection is None else np.flatnonzero(dataset.get_selection(self.selection).mask)


@dataclass(frozen=True, kw_only=True)
class ExportMatrixMarket(ExportTask):
    """Write the counts in 10x's Matrix Market layout, with metadata, coordinates, results and an R script."""

    name, title, command = "export-mtx", "Matrix Market export", None
    provides = Provides(is_download=True)
    file_name, content_name = "cells.zip", "mtx"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        return BASE_MEMORY_BYTES + estimate_annotation_bytes(dataset, 0)

    def write_export(self, dataset: Dataset, target: Path, progress: Progress) -> list[str]:
        return write_cell_bundle(dataset, target, describe_analysis(dataset, dataset.list_current_results()), progress)
