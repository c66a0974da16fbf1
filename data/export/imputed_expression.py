"""Selects imputed genes by name, and returns their values as a table."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.imputed_genes import IMPUTED_SUFFIX, ImputedGenes
from nichelens.data.runtime.errors import NichelensError

IMPUTED_EXPRESSION_KEY = "imputed_expression"


def require_imputed_genes(dataset: Dataset) -> ImputedGenes:
    """Return the imputed genes of `dataset`, or raise NichelensError."""
    if (imputed_genes := dataset.get_imputed_genes()) is None:
        raise NichelensError(f"{dataset.name} has no imputed genes. Impute them from a reference first.")
    return imputed_genes


def split_gene_names(names: str | Sequence[str]) -> list[str]:
    """Return the non-empty `names` without surrounding whitespace. One string is split at commas."""
    return [name for name in map(str.strip, names.split(",") if isinstance(names, str) else names) if name]


def resolve_imputed_genes(dataset: Dataset, names: str | Sequence[str]) -> dict[str, int]:
    """Return the index of the imputed gene for each distinct name, symbol or id."""
    gene_indices = {}
    for name in split_gene_names(names):
        imputed_genes = require_imputed_genes(dataset)
        if (gene_index := imputed_genes.find_gene_index(name)) is None:
            reason = f"The reference {imputed_genes.output.reference_name} did not measure it in all cells."
            if dataset.find_gene_index(name) is not None:
                reason = "It was measured, so an export has it in X."
            raise NichelensError(f"{dataset.name} has no imputed gene {name!r}. {reason}")
        gene_indices[name.removesuffix(IMPUTED_SUFFIX)] = gene_index
    return gene_indices


def build_imputed_expression(
    dataset: Dataset, names: str | Sequence[str], cell_indices: np.ndarray | None = None
) -> pd.DataFrame:
    """Return the log-normalized values of the genes `names`, indexed by cell id. The columns are spelt as given."""
    imputed_genes, gene_indices = require_imputed_genes(dataset), resolve_imputed_genes(dataset, names)
    cells = slice(None) if cell_indices is None else cell_indices
    values = imputed_genes.compute_values(list(gene_indices.values()), cells)
    index, columns = dataset.cell_ids[cells].astype(object), pd.Index(list(gene_indices), dtype=object)
    return pd.DataFrame(values, index, columns, copy=False)
