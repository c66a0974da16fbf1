"""Find the genes that a query and its references all measured.

No expression values are read here, so a request can be validated before a job is queued.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.gene_matching import infer_species, match_genes
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count

MIN_GENES = 10
MAX_GENES = 1000  # if more genes are shared, the most variable are used
MIN_REFERENCE_CELLS = 30


def find_shared_genes(
    query: Dataset, query_cells: np.ndarray, references: Sequence[tuple[Dataset, np.ndarray]], message_suffix: str = ""
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the indices of the shared genes in the query and, in the same order, in each reference.

    A gene is shared if all `query_cells` and all listed cells of each of the `references` measured it. Raises
    NichelensError if there are too few. `message_suffix` identifies the group of cells in that error.
    """
    # Shape (n_references, n_query_genes).
    reference_indices = np.stack([index_measured_genes(query.genes, *reference) for reference in references])
    query_indices = np.flatnonzero(query.get_measured_genes(query_cells) & (reference_indices >= 0).all(axis=0))
    datasets = [dataset for dataset, _ in references]
    min_panel_size = min(dataset.n_genes for dataset in [query, *datasets])
    if len(query_indices) < (min_genes := max(MIN_GENES, min(30, min_panel_size // 20))):
        names = " and ".join(dataset.name for dataset in datasets) + message_suffix
        reference = datasets[(reference_indices >= 0).sum(axis=1).argmin()]
        hint = describe_species_mismatch(query.genes, reference.genes) or "Check that both use the same gene names:"
        raise NichelensError(
            f"{query.name} and {names} share {format_count(len(query_indices), 'measured gene')}, and aligning them "
            f"needs at least {min_genes}. {hint} {query.name} has {format_choices(query.genes['name'][:3])}; "
            f"{reference.name} has {format_choices(reference.genes['name'][:3])}."
        )
    return query_indices, list(reference_indices[:, query_indices])


def index_measured_genes(genes: pd.DataFrame, dataset: Dataset, cell_indices: np.ndarray) -> np.ndarray:
    """Return the index in `dataset` of each row of `genes`, or -1 if not all of `cell_indices` measured that gene."""
    match, gene_indices = match_genes(genes, dataset.genes), np.full(len(genes), -1)
    is_measured = dataset.get_measured_genes(cell_indices)[match.second_indices]
    gene_indices[match.first_indices] = np.where(is_measured, match.second_indices, -1)
    return gene_indices


def describe_species_mismatch(query_genes: pd.DataFrame, reference_genes: pd.DataFrame) -> str | None:
    """Return a warning if the two gene tables appear to be from different species."""
    query_species, reference_species = infer_species(query_genes), infer_species(reference_genes)
    if query_species and reference_species and query_species != reference_species:
        return (
            f"The query's genes appear to be {query_species} and the reference's {reference_species}. "
            "Genes with matching symbols are not always orthologues."
        )
    return None
