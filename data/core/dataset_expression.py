"""The genes and expression layers of a `Dataset`."""

from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.data.core.arrays import DatasetArrays, open_arrays
from nichelens.data.core.dataset_columns import DatasetColumns
from nichelens.data.core.gene_lookup import GeneLookup, read_gene_lookup
from nichelens.data.core.groups import Groups
from nichelens.data.core.imputed_genes import ImputedGenes, open_imputed_genes
from nichelens.data.core.layers import GeneratedLayer, Layer, LayerName, SparseLayer
from nichelens.data.core.results import Result
from nichelens.data.core.scales import ValueScale, detect_scale
from nichelens.data.core.standard_outputs import LayersOutput
from nichelens.data.runtime.errors import NichelensError, NoExpressionError


class DatasetExpression(DatasetColumns):
    """The methods of a `Dataset` that return a gene or a layer."""

    # Genes

    @property
    def n_genes(self) -> int:
        return self.manifest.n_genes

    @property
    def genes(self) -> pd.DataFrame:
        """One row per gene, with the text columns `name` (unique), `symbol` and `id`."""
        return self.gene_lookup.genes

    @cached_property
    def gene_lookup(self) -> GeneLookup:
        """The search among the imported genes or, if symbols were added, in the table that has them."""
        if (fingerprint := self.manifest.gene_table) is None:
            return self._arrays.gene_lookup
        if fingerprint in self.unsaved_columns:
            return GeneLookup(self.unsaved_columns[fingerprint])
        return read_gene_lookup(self.paths.get_column_file(fingerprint))

    @property
    def gene_display_names(self) -> np.ndarray:
        """The name of each gene, or its symbol if it is named by an id. See `GeneLookup.display_names`."""
        return self.gene_lookup.display_names

    def find_gene_index(self, name: str) -> int | None:
        """Return the index of a measured gene, or None. See `GeneLookup.find_index`."""
        return self.gene_lookup.find_index(name)

    def get_gene_index(self, name: str) -> int:
        """Return the index of the measured gene with this name, symbol or id, or raise NichelensError."""
        self.require_expression()
        if (gene_index := self.find_gene_index(name)) is not None:
            return gene_index
        if self.find_imputed_gene_index(name) is not None:
            raise NichelensError(
                f"{name!r} is imputed, and tests and scores use only measured genes. To see it, colour by Gene in "
                "Explore."
            )
        raise self.gene_lookup.build_unknown_error(name, self.name)

    def get_imputed_genes(self) -> ImputedGenes | None:
        """Return the imputed genes of the current result that supplies them, or None."""
        results = self.list_current_results(lambda provides: provides.has_imputed_genes)
        return open_imputed_genes(results[0]) if results else None

    def find_imputed_gene_index(self, name: str) -> int | None:
        """Return the index of `name` in `get_imputed_genes`, or None if it names a measured gene or none."""
        imputed_genes = self.get_imputed_genes()
        return imputed_genes.find_gene_index(name) if imputed_genes and self.find_gene_index(name) is None else None

    # Layers

    @property
    def has_expression(self) -> bool:
        """Whether the dataset has genes. A table of coordinates and cell types has none."""
        return self.n_genes > 0

    def require_expression(self) -> None:
        """Raise NoExpressionError unless `has_expression`. Every method that returns a layer or a gene calls this."""
        if not self.has_expression:
            raise NoExpressionError(
                f"This needs gene expression, and {self.name} was imported without it. What works is every analysis "
                "of cell types and positions: maps, colocalization, niches, regions, distances, and their comparison "
                "between conditions."
                + ("" if self.label_column else " First choose the column of cell types on the Datasets page.")
            )

    @property
    def is_counts(self) -> bool:
        return self.manifest.is_counts

    @property
    def scale(self) -> ValueScale:
        """The scale of the raw values. It is detected if the manifest, from an earlier version, does not record it."""
        return self.manifest.scale or ("counts" if self.is_counts else _detect_raw_scale(self.directory))

    @property
    def layer_names(self) -> list[LayerName]:
        return ["raw", "corrected", "generated"] if self.get_layers_result() else ["raw"]

    def get_layer(self, name: LayerName = "raw") -> Layer:
        """Return the layer `name`. Raise NichelensError if it is not in `layer_names`."""
        if name == "generated":
            return GeneratedLayer(self._require_layers_result(name), self._arrays.gene_panels)
        return self.sparse_layer(name)

    def sparse_layer(self, name: Literal["raw", "corrected"] = "raw") -> SparseLayer:
        """Return the raw or the corrected layer, which hold read-only sparse matrices of shape (n_cells, n_genes)."""
        self.require_expression()
        if name == "corrected":
            return _open_corrected_layer(self._arrays, self._require_layers_result(name))
        return _open_raw_layer(self._arrays, self.id, self.filter_fingerprint, self.scale)

    def get_measured_genes(self, cells: np.ndarray) -> np.ndarray:
        """Return whether each gene was measured in all `cells` (indices or a mask), shape (n_genes,)."""
        gene_panels = self._arrays.gene_panels
        return gene_panels.is_measured[np.unique(gene_panels.cell_panel_indices[cells])].all(axis=0)

    def get_measured_genes_by_group(self, groups: Groups) -> np.ndarray:
        """Return whether each gene was measured in all cells of each group, shape (n_groups, n_genes)."""
        gene_panels = self._arrays.gene_panels
        has_panel = np.zeros((len(groups) + 1, len(gene_panels.is_measured)), bool)  # the last row is for code -1
        has_panel[groups.codes, gene_panels.cell_panel_indices] = True
        return ~(has_panel[:-1] @ ~gene_panels.is_measured)

    def get_layers_result(self) -> Result | None:
        """Return the current result that supplies the corrected and generated layers, or None."""
        return next(iter(self.list_current_results(lambda provides: provides.layer_prefix)), None)

    def _require_layers_result(self, layer_name: LayerName) -> Result:
        self.require_expression()
        if (result := self.get_layers_result()) is None:
            raise NichelensError(
                f"{self.name} has not been denoised, so it has no {layer_name} layer. Denoise it first, or use the "
                "raw layer."
            )
        return result


# Every request creates new snapshots. These caches let them share what is expensive to load or derive.


@lru_cache(maxsize=128)
def _detect_raw_scale(directory: Path) -> ValueScale:
    by_cell, _ = open_arrays(directory).read_raw_matrices()
    return detect_scale(by_cell).scale


@lru_cache(maxsize=32)
def _open_raw_layer(
    arrays: DatasetArrays, dataset_id: str, filter_fingerprint: str | None, scale: ValueScale
) -> SparseLayer:
    # The id comes last, because `Result.input_keys` reduces the fingerprint to it.
    fingerprint = "-".join(filter(None, ["raw", None if scale == "counts" else scale, filter_fingerprint, dataset_id]))
    return SparseLayer("raw", fingerprint, scale, *arrays.read_raw_matrices(), arrays.gene_panels)


@lru_cache(maxsize=16)
def _open_corrected_layer(arrays: DatasetArrays, result: Result) -> SparseLayer:
    output = LayersOutput.from_result(result)
    matrices = arrays.build_matrices(output.corrected_values, output.corrected_values_by_gene)
    return SparseLayer("corrected", f"corrected-{result.key}", "counts", *matrices, arrays.gene_panels)
