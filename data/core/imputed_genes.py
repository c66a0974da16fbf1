"""The imputed genes of a dataset. They are no layer and have no gene index in it, so no analysis can read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from nichelens.data.core.gene_lookup import GeneLookup
from nichelens.data.core.results import Result
from nichelens.data.core.standard_outputs import IMPUTATION_NOVELTY_COLUMN, ImputedGenesOutput

IMPUTED_SUFFIX = " (imputed)"  # selects the imputed version of a gene that some cells measured
IMPUTED_SELECTION_NOTE = (
    "An imputed gene is computed from the measured ones. If cells were selected by one, they differ in those genes by "
    "construction, so their markers are no evidence about it."
)


@dataclass(frozen=True, eq=False)
class ImputedGenes:
    """Predicted log-normalized expression, which is computed on demand from the factors of `result`."""

    result: Result

    @cached_property
    def output(self) -> ImputedGenesOutput:
        return ImputedGenesOutput.from_result(self.result)

    @cached_property
    def genes(self) -> pd.DataFrame:
        """One row per gene, with the columns `name` (unique), `symbol`, `id` and `expected_r`."""
        return self.output.gene_table

    @cached_property
    def is_novel(self) -> np.ndarray:
        """Whether each cell is unlike the reference, so that its values are extrapolated."""
        return self.output.cell_table[IMPUTATION_NOVELTY_COLUMN].to_numpy(bool)

    @cached_property
    def _lookup(self) -> GeneLookup:
        return GeneLookup(self.genes)

    def find_gene_index(self, name: str) -> int | None:
        """Return the index of the gene with this name, symbol or id, which may end with `IMPUTED_SUFFIX`."""
        return self._lookup.find_index(name.removesuffix(IMPUTED_SUFFIX))

    def compute_values(self, gene_indices: Sequence[int], cells: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the float32 values (n_cells, n_genes). A cell that expresses no gene of the reference has NaN."""
        output, gene_indices = self.output, list(gene_indices)
        values = output.cell_factors[cells] @ output.gene_loadings[gene_indices].T
        values += output.gene_means[gene_indices]
        return np.maximum(values, 0, out=values)

    def get_map_values(self, gene_index: int, *, hide_novel: bool = True) -> np.ndarray:
        """Return one gene's value in every cell. With `hide_novel`, the cells unlike the reference have NaN."""
        values = self.compute_values([gene_index])[:, 0]
        return np.where(self.is_novel, np.float32(np.nan), values) if hide_novel else values

    def describe_gene(self, gene_index: int) -> str:
        """Return the label that marks a gene as imputed wherever it is shown."""
        gene = self.genes.iloc[gene_index]
        return f"{gene['name']} (imputed, expected r {gene['expected_r']:.2f})"

    def describe_scale(self, *, hide_novel: bool = True) -> str:
        """Return the unit of `get_map_values`, for a colour bar."""
        return "log normalised" + ("; grey: unlike the reference" if hide_novel and self.is_novel.any() else "")


@lru_cache(maxsize=16)
def open_imputed_genes(result: Result) -> ImputedGenes:
    """Return the genes of a result whose output is an `ImputedGenesOutput`. Requests share its loaded tables."""
    return ImputedGenes(result)
