"""Select and name the genes to impute. No expression values are read here."""

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.gene_symbols import resolve_symbols
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.alignment.shared_genes import index_measured_genes


def find_target_genes(query: Dataset, reference: Dataset) -> np.ndarray:
    """Return the indices of the genes that all cells of `reference` measured, and some or all of `query` did not."""
    is_missing = index_measured_genes(reference.genes, query, np.arange(query.n_cells)) < 0
    gene_indices = np.flatnonzero(is_missing & reference.get_measured_genes(np.arange(reference.n_cells)))
    if not len(gene_indices):
        raise NichelensError(
            f"{query.name} already measures every gene of {reference.name}, so there is nothing to impute. "
            "Choose a reference with more genes, such as scRNA-seq of the same tissue."
        )
    return gene_indices


def name_target_genes(genes: pd.DataFrame) -> pd.DataFrame:
    """Return the rows `genes` of a reference's gene table, with symbols for the genes that it names only by id."""
    genes = genes[["name", "symbol", "id"]].reset_index(drop=True)
    symbols = resolve_symbols(genes["symbol"])
    is_resolved = symbols != genes["symbol"]
    is_renamed = is_resolved & ~symbols.duplicated(keep=False) & ~symbols.isin(genes["name"])
    ids = genes["id"].mask(is_resolved & (genes["id"] == ""), genes["symbol"])
    return pd.DataFrame({"name": genes["name"].mask(is_renamed, symbols), "symbol": symbols, "id": ids})
