"""A cache of the values of genes in all cells. Several cards show one gene, and every hover renders their tab again."""

from collections.abc import Callable, Hashable

import numpy as np

from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.memory_cache import MemoryCache
from nichelens.models.analysis.expression.normalization import NormalizedLayer

MAX_CACHED_BYTES = 160_000_000  # two maps of two blended genes, at 10 million cells

_VALUES = MemoryCache[np.ndarray](MAX_CACHED_BYTES, lambda values: values.nbytes)


def get_expression_key(expression: NormalizedLayer) -> Hashable:
    """Return a cache key that is equal for normalized layers with equal values."""
    return expression.layer.fingerprint, compute_digest(np.packbits(expression.cell_mask))


def get_cached_values(key: Hashable, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the array of `compute` as a read-only one, whose colour encoding is therefore cached too."""

    def compute_read_only() -> np.ndarray:
        values = compute()
        values.flags.writeable = False
        return values

    return _VALUES.get_or_create(key, compute_read_only)


def get_log_expression(expression: NormalizedLayer, gene_index: int) -> np.ndarray:
    """Return `expression.get_gene_values` from the cache."""
    key = get_expression_key(expression), gene_index
    return get_cached_values(key, lambda: expression.get_gene_values(gene_index))
