"""The overlap of two datasets' genes, by which the training tabs choose their default reference."""

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.gene_matching import match_genes
from nichelens.data.runtime.memory_cache import MemoryCache

# A tab is rendered again on every poll of its job. The keys open no file, because a library may have many datasets.
_SHARED_GENE_COUNTS = MemoryCache[int](10_000)


def compute_gene_overlap(first: Dataset, second: Dataset) -> float:
    """Return the fraction of the smaller gene panel that the other dataset has.

    It is rounded to one decimal, so that a difference of a few genes leaves the choice to other criteria.
    """
    key = tuple((dataset.directory, dataset.manifest.gene_table) for dataset in (first, second))
    shared_count = _SHARED_GENE_COUNTS.get_or_create(key, lambda: len(match_genes(first.genes, second.genes)))
    return round(shared_count / max(min(first.n_genes, second.n_genes), 1), 1)
