"""The first pass of the external sort: match a source's genes and cells, and write its transcripts in chunks."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from nichelens.data.imaging.sources import CellIndexLookup, CellLocator, TranscriptBatch, TranscriptSource
from nichelens.data.runtime.progress import Progress

CHUNK_SIZE = 2**21  # transcripts; this bounds the memory of every pass
SAMPLE_SIZE_PER_CHUNK = 4096
MAX_COORDINATE = 1e30  # larger values are placeholders for a missing one
SPILL_DTYPE = np.dtype([("x", "f8"), ("y", "f8"), ("gene", "i4"), ("cell", "i4")])


@dataclass(eq=False)
class Spill:
    """The transcripts of a source, in files of `SPILL_DTYPE` records.

    Attributes
    ----------
    sample
        n x 2 positions of evenly spaced records.
    gene_counts
        The number of records of each of the dataset's genes, up to the last one that occurs.
    unmatched_counts
        The number of omitted transcripts of each feature that is no gene of the dataset.
    unplaced_count
        The number of transcripts that were omitted because a coordinate is missing.
    """

    paths: list[Path]
    sample: np.ndarray
    gene_counts: np.ndarray
    unmatched_counts: Counter[str]
    unplaced_count: int = 0
    has_cell_ids: bool = False
    has_cell_assignments: bool = False


class _GeneMatcher:
    """Converts feature names to gene indices, and counts the names that have none."""

    def __init__(self, find_gene: Callable[[str], int | None]) -> None:
        self.unmatched_counts = Counter[str]()
        self._find_gene = cache(lambda name: index if name and (index := find_gene(name)) is not None else -1)
        self._dictionary: pa.Array | None = None
        self._names: list[str] = []
        self._gene_indices = np.empty(0, np.int32)

    def match_genes(self, features: pa.Array) -> np.ndarray:
        """Return the gene index of each of `features`, or -1."""
        features = features.dictionary_encode()
        if self._dictionary is None or not features.dictionary.equals(self._dictionary):
            self._dictionary = features.dictionary
            self._names = [*(name or "" for name in features.dictionary.cast(pa.string()).to_pylist()), ""]
            self._gene_indices = np.array([self._find_gene(name) for name in self._names], np.int32)
        codes = features.indices.cast(pa.int32()).fill_null(len(self._names) - 1).to_numpy()
        gene_indices = self._gene_indices[codes]
        counts = np.bincount(codes[gene_indices < 0])
        for code in np.flatnonzero(counts).tolist():
            self.unmatched_counts[self._names[code]] += int(counts[code])
        return gene_indices


def spill_transcripts(
    directory: Path,
    source: TranscriptSource,
    find_cells: CellIndexLookup,
    find_gene: Callable[[str], int | None],
    find_containing_cells: CellLocator | None,
    progress: Progress,
) -> Spill:
    """Read `source` once, and write its usable transcripts to `directory`. See `write_transcripts` for the lookups."""
    matcher = _GeneMatcher(find_gene)
    spill = Spill([], np.empty((0, 2)), np.zeros(0, np.int64), matcher.unmatched_counts)

    def convert_batch(batch: TranscriptBatch) -> list[np.ndarray]:
        x, y, genes = np.asarray(batch.x, float), np.asarray(batch.y, float), matcher.match_genes(batch.genes)
        is_kept = (genes >= 0) & (np.abs(x) < MAX_COORDINATE) & (np.abs(y) < MAX_COORDINATE)
        spill.unplaced_count += int(np.count_nonzero(genes >= 0) - np.count_nonzero(is_kept))
        x, y, genes = x[is_kept], y[is_kept], genes[is_kept]
        if batch.cell_ids is not None:
            spill.has_cell_ids |= batch.cell_ids.null_count < len(batch.cell_ids)
            return [x, y, genes, find_cells(batch.cell_ids)[is_kept]]
        cells = find_containing_cells(batch)[is_kept] if find_containing_cells else np.full(len(x), -1, np.int32)
        return [x, y, genes, cells]

    def iter_columns() -> Iterator[list[np.ndarray]]:
        read_count = 0
        for batch in source.read_batches():
            if len(batch.x):
                yield convert_batch(batch)
                read_count += len(batch.x)
                progress.report_fraction(read_count / max(source.estimated_count, read_count))

    samples, sample_stride = [spill.sample], 0
    for chunk in _iter_chunks(iter_columns()):
        spill.paths.append(directory / f"chunk-{len(spill.paths)}")
        spill.paths[-1].write_bytes(chunk.data)
        sample_stride = sample_stride or max(len(chunk) // SAMPLE_SIZE_PER_CHUNK, 1)
        samples.append(np.column_stack([chunk["x"][::sample_stride], chunk["y"][::sample_stride]]))
        gene_counts = np.bincount(chunk["gene"], minlength=len(spill.gene_counts))
        gene_counts[: len(spill.gene_counts)] += spill.gene_counts
        spill.gene_counts = gene_counts
        spill.has_cell_assignments |= bool(chunk["cell"].max() >= 0)
    spill.sample = np.concatenate(samples)
    return spill


def _iter_chunks(batches: Iterator[list[np.ndarray]]) -> Iterator[np.ndarray]:
    """Regroup the columns of `batches` into chunks of `CHUNK_SIZE` records. Each chunk overwrites the previous one."""
    chunk, filled_count = np.empty(CHUNK_SIZE, SPILL_DTYPE), 0
    for columns in batches:
        while count := min(len(columns[0]), CHUNK_SIZE - filled_count):
            for name, column in zip(SPILL_DTYPE.names or (), columns, strict=True):
                chunk[name][filled_count : filled_count + count] = column[:count]
            columns, filled_count = [column[count:] for column in columns], (filled_count + count) % CHUNK_SIZE
            if not filled_count:
                yield chunk
    if filled_count:
        yield chunk[:filled_count]
