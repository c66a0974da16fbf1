"""The marker genes of spatial domains, and the names that they give."""

import numpy as np
import pandas as pd

from nichelens.data.core.groups import Groups
from nichelens.data.core.layers import SparseLayer
from nichelens.models.analysis.embedding.clustering import N_MARKERS_PER_NAME
from nichelens.models.analysis.expression.differential import compare_groups_to_rest
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.stats.sampling import subsample_indices

MAX_CELLS_PER_DOMAIN = 5000
MAX_MARKERS_PER_DOMAIN = 25


def find_domain_markers(layer: SparseLayer, domains: Groups, gene_names: np.ndarray, seed: int) -> pd.DataFrame:
    """Compare each domain with the others, on a sample of their cells.

    Returns
    -------
    One row for each `domain` (its code) and each `gene` that is a marker of any domain. `rank` counts a domain's own
    markers from 1, and is missing for the other genes. Genes whose mean is highest in the domain come first.
    """
    codes = np.full(len(domains.codes), -1, np.int32)
    for code, cell_indices in enumerate(domains.iter_members()):
        codes[subsample_indices(cell_indices, MAX_CELLS_PER_DOMAIN, seed)] = code
    stats = compare_groups_to_rest(NormalizedLayer(layer, codes >= 0), Groups(codes, domains.names))
    is_upregulated = (stats.score > 0) & (stats.log2_fold_change > 0)
    is_highest = stats.mean >= np.nan_to_num(stats.mean).max(axis=0)
    # The t statistic alone favours abundant genes with a small change.
    priorities = np.where(is_upregulated, stats.score * np.sqrt(np.abs(stats.log2_fold_change)), 0)
    ranks = np.lexsort((-priorities, ~(is_highest & is_upregulated))).argsort(axis=1) + 1
    is_marker = is_upregulated & (ranks <= MAX_MARKERS_PER_DOMAIN)
    gene_indices = np.flatnonzero(is_marker.any(axis=0))
    columns = {
        "rank": np.where(is_marker, ranks, np.nan),
        "log2_fold_change": stats.log2_fold_change,
        "score": stats.score,
        "mean": stats.mean,
        "fraction_detected": stats.fraction_detected,
    }
    index = pd.MultiIndex.from_product([range(len(domains)), gene_names[gene_indices]], names=["domain", "gene"])
    table = pd.DataFrame({name: values[:, gene_indices].ravel() for name, values in columns.items()}, index)
    return table.reset_index().sort_values(["domain", "rank"], ignore_index=True)


def name_domains_by_markers(marker_table: pd.DataFrame, n_domains: int) -> tuple[str, ...]:
    """Return names such as "2: Mbp/Plp1", or "Domain 2" for a domain that has no marker."""
    top_markers = marker_table[marker_table["rank"] <= N_MARKERS_PER_NAME].groupby("domain")["gene"].agg("/".join)
    return tuple(
        f"{code + 1}: {top_markers[code]}" if code in top_markers else f"Domain {code + 1}" for code in range(n_domains)
    )
