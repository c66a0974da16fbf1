"""The second and third pass of the external sort: distribute transcripts to buckets of tiles, and sort each bucket.

Files are accessed with plain reads and writes, because mapped pages would count as resident memory.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd

from nichelens.data.imaging.transcripts import spilling
from nichelens.data.imaging.transcripts.layout import (
    ARRAY_DTYPES,
    TILE_LEVEL,
    Lattice,
    TranscriptMetadata,
    get_array_file_name,
)
from nichelens.data.imaging.transcripts.spilling import SPILL_DTYPE, Spill
from nichelens.data.runtime.progress import Progress

MAX_TYPICAL_TILE_SIZE = 2**15  # transcripts; a query scans whole tiles
MIN_TILE_COUNT = 256  # the lattice then has a million steps across the tissue
MIN_SAMPLES_PER_TILE = 16  # fewer do not measure a tile's size
MAX_SAMPLE_SIZE = 2**22
MIN_TILE_SIDE = 2.0**-40
MAX_BAND_COUNT = 16
MIN_BAND_SIZE = 10**6  # transcripts
MIN_OVERVIEW_BIN_SIZE = 8  # transcripts in a typical bin; a finer overview would save too little
MIN_OVERVIEW_LEVEL = 11
TILE_INDEX_BITS = 31  # of a tile's column or row in its key
RECORD_INDEX_BITS = 22  # of the index of a record in a sort key; a bucket is sorted in pieces of at most this size
BUCKET_DTYPE = np.dtype([("tile", "i8"), ("position", "u4"), ("cell", "i4"), ("code", "u2")], align=True)


def sort_transcripts(directory: Path, spill: Spill, progress: Progress) -> TranscriptMetadata:
    """Write the arrays of a store to `directory`. The buckets are written beside the chunks, and both are removed."""
    transcript_count = int(spill.gene_counts.sum())
    lattice, typical_tile_size = _choose_lattice(spill.sample, transcript_count)
    gene_indices = np.argsort(-spill.gene_counts, kind="stable")[: np.count_nonzero(spill.gene_counts)]
    bucket_paths, counts = _distribute_chunks(
        spill, lattice, gene_indices, progress.start_stage(progress.stage, 0, 0.4)
    )
    band_count = min(max(transcript_count // MIN_BAND_SIZE, 1), MAX_BAND_COUNT)
    bands = np.unique((counts.cumsum() - counts) * band_count // counts.sum(), return_inverse=True)[1]
    overview_levels = [
        level
        for level in range(MIN_OVERVIEW_LEVEL, TILE_LEVEL + 1)
        if typical_tile_size / 4 ** (TILE_LEVEL - level) >= MIN_OVERVIEW_BIN_SIZE
    ]
    add_sorted_count = progress.start_stage(progress.stage, 0.4, 1).create_counter(int(counts.sum()))
    with ExitStack() as stack:
        files = {name: stack.enter_context((directory / get_array_file_name(name)).open("wb")) for name in ARRAY_DTYPES}
        writer = _RecordWriter(files, counts, bands, overview_levels)
        for records in _iter_bucket_pieces(bucket_paths):
            writer.write_records(records)
            add_sorted_count(len(records))
    return TranscriptMetadata(
        lattice=lattice,
        gene_indices=gene_indices.tolist(),
        counts=counts.tolist(),
        bands=bands.tolist(),
        overview_levels=overview_levels,
        has_cell_assignments=spill.has_cell_assignments,
    )


def _choose_lattice(sample: np.ndarray, transcript_count: int) -> tuple[Lattice, float]:
    """Return a lattice, and the number of transcripts in the tile of the median transcript.

    Only medians of distinct positions are used, so the result holds for any unit and is robust to outliers.
    """
    sample = sample[:: -(-len(sample) // MAX_SAMPLE_SIZE)]
    transcripts_per_sample = transcript_count / len(sample)
    points = np.unique(sample[:, 0] + 1j * sample[:, 1]).view(float).reshape(-1, 2)
    centre = np.quantile(sample, 0.5, axis=0, method="lower")
    radius = np.quantile(np.abs(points - np.median(points, axis=0)).max(axis=1), 0.5, method="lower")
    side = 2.0 ** math.floor(math.log2(max(radius / 4, MIN_TILE_SIDE))) if radius else 1.0
    max_tile_size = min(MAX_TYPICAL_TILE_SIZE, transcript_count / MIN_TILE_COUNT)
    while True:
        x, y = (np.floor(centre / side) * side).tolist()
        lattice = Lattice(origin=(x, y), step=side / 2**TILE_LEVEL)
        tile_indices = pd.factorize(np.floor(points / side).view(complex).ravel())[0]
        sample_count = float(np.median(np.bincount(tile_indices)[tile_indices]))
        tile_size = sample_count * transcripts_per_sample
        if tile_size <= max_tile_size or sample_count <= MIN_SAMPLES_PER_TILE or side <= MIN_TILE_SIDE:
            return lattice, tile_size
        side /= 2


def _locate_points(lattice: Lattice, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each point's row-major tile key and position in that tile, and whether the lattice reaches it."""
    limit = 2 ** (TILE_INDEX_BITS + TILE_LEVEL - 1)
    tile_keys, positions, is_reached = np.zeros(len(x), np.int64), np.zeros(len(x), np.uint32), np.ones(len(x), bool)
    for axis, (values, origin) in enumerate(zip((x, y), lattice.origin, strict=True)):
        steps = np.floor((values - origin) / lattice.step)
        is_reached &= np.abs(steps) < limit
        indices = steps.clip(-limit, limit - 1, out=steps).astype(np.int64) + limit
        positions |= indices.astype(np.uint16).astype(np.uint32) << (axis * TILE_LEVEL)
        tile_keys |= indices >> TILE_LEVEL << (axis * TILE_INDEX_BITS)
    return tile_keys, positions, is_reached


def _distribute_chunks(
    spill: Spill, lattice: Lattice, gene_indices: np.ndarray, progress: Progress
) -> tuple[list[Path], np.ndarray]:
    """Move the chunks' records to bucket files of about a chunk's size. Return those, and the count of each code."""
    code_by_gene = np.zeros(len(spill.gene_counts), np.uint16)
    code_by_gene[gene_indices] = np.arange(len(gene_indices))
    sample_keys = np.sort(_locate_points(lattice, *spill.sample.T)[0])
    splitters = np.unique(sample_keys[np.arange(1, len(spill.paths)) * len(sample_keys) // len(spill.paths)])
    bucket_paths = [spill.paths[0].with_name(f"bucket-{index}") for index in range(len(splitters) + 1)]
    counts = np.zeros(len(gene_indices), np.int64)
    for chunk_index, chunk_path in enumerate(spill.paths):
        chunk = np.fromfile(chunk_path, SPILL_DTYPE)
        chunk_path.unlink()
        records = np.empty(len(chunk), BUCKET_DTYPE)
        records["tile"], records["position"], is_reached = _locate_points(lattice, chunk["x"], chunk["y"])
        records["cell"], records["code"] = chunk["cell"], code_by_gene[chunk["gene"]]
        records = records if is_reached.all() else records[is_reached]
        counts += np.bincount(records["code"], minlength=len(counts))
        buckets, order = _sort_keys(np.searchsorted(splitters, records["tile"], "right"))
        records = records.take(order)
        boundaries = np.searchsorted(buckets, np.arange(len(bucket_paths) + 1))
        for path, (start, stop) in zip(bucket_paths, pairwise(boundaries), strict=True):
            with path.open("ab") as file:
                file.write(records[start:stop].view(np.uint8).data)
        progress.report_fraction((chunk_index + 1) / len(spill.paths))
    return bucket_paths, counts


def _iter_bucket_pieces(paths: list[Path]) -> Iterator[np.ndarray]:
    """Yield the records of each bucket, and remove its file. Only a bucket with a huge tile has several pieces."""
    for path in paths:
        with path.open("rb") as file:
            while content := file.read(2 * spilling.CHUNK_SIZE * BUCKET_DTYPE.itemsize):
                yield np.frombuffer(content, BUCKET_DTYPE)
        path.unlink()


def _sort_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted `keys` (of up to 42 bits) and their stable order, several times faster than an argsort."""
    packed = keys.view(np.uint64) << RECORD_INDEX_BITS | np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    return (packed >> RECORD_INDEX_BITS).view(np.int64), (packed & (2**RECORD_INDEX_BITS - 1)).view(np.int64)


class _RecordWriter:
    """Appends the records of whole tiles to their bands and to the overviews."""

    def __init__(self, files: Mapping[str, BinaryIO], counts: np.ndarray, bands: np.ndarray, levels: list[int]) -> None:
        self._files, self._bands, self._overview_levels = files, bands, levels
        band_sizes = np.bincount(bands, counts).astype(np.int64)
        # The index of the next record of each band, and then that of the overviews.
        self._cursors = np.concatenate([[0], band_sizes.cumsum()])
        self._rng = np.random.default_rng(0)

    def write_records(self, records: np.ndarray) -> None:
        tile_indices, tile_keys = pd.factorize(np.ascontiguousarray(records["tile"]), sort=True)
        ranges = [
            *self._write_bands(records, tile_indices, len(tile_keys)),
            *self._write_overviews(records, tile_indices, len(tile_keys)),
        ]
        rows, columns = np.divmod(tile_keys, 2**TILE_INDEX_BITS)
        self._write_array("tiles", np.column_stack([columns, rows]) - 2 ** (TILE_INDEX_BITS - 1))
        self._write_array("ranges", np.stack(ranges, axis=1))

    def _write_bands(self, records: np.ndarray, tile_indices: np.ndarray, tile_count: int) -> Iterator[np.ndarray]:
        """Write each band's records, and yield the (tile_count, 2) ranges of its tiles."""
        codes = records["code"]
        keys, order = _sort_keys((self._bands[codes] * tile_count + tile_indices) << 16 | codes)
        for band in range(len(self._cursors) - 1):
            offsets = np.searchsorted(keys, (band * tile_count + np.arange(tile_count + 1)) << 16)
            yield self._append_records(band, records.take(order[offsets[0] : offsets[-1]]), offsets - offsets[0])

    def _write_overviews(self, records: np.ndarray, tile_indices: np.ndarray, tile_count: int) -> Iterator[np.ndarray]:
        """Write each overview's records, and yield the (tile_count, 2) ranges of its tiles."""
        if not self._overview_levels:
            return
        # In Morton order, the bins of every level are contiguous.
        bit_count = TILE_LEVEL - MIN_OVERVIEW_LEVEL
        spread_bits = sum((np.arange(2**bit_count) >> bit & 1) << 2 * bit for bit in range(bit_count))
        rows, columns = np.divmod(records["position"] >> MIN_OVERVIEW_LEVEL, 2**TILE_LEVEL)
        morton_codes = np.take(spread_bits, rows) << 1 | np.take(spread_bits, columns & (2**bit_count - 1))
        keys, order = _sort_keys(tile_indices << 2 * bit_count | morton_codes)
        starts = np.arange(len(keys))
        for level in self._overview_levels:
            starts = starts[np.diff(keys[starts] >> 2 * (level - MIN_OVERVIEW_LEVEL), prepend=-1) > 0]
            weights = np.diff(starts, append=len(keys))
            self._write_array("weights", weights)
            offsets = np.searchsorted(keys[starts], np.arange(tile_count + 1) << 2 * bit_count)
            yield self._append_records(-1, records.take(order[starts + self._rng.integers(weights)]), offsets)

    def _append_records(self, cursor_index: int, records: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        start = int(self._cursors[cursor_index])
        for name, field_name in ("positions", "position"), ("codes", "code"), ("cells", "cell"):
            self._files[name].seek(start * ARRAY_DTYPES[name].itemsize)
            self._write_array(name, records[field_name])
        self._cursors[cursor_index] += len(records)
        return start + np.column_stack([offsets[:-1], offsets[1:]])

    def _write_array(self, name: str, values: np.ndarray) -> None:
        self._files[name].write(np.ascontiguousarray(values, ARRAY_DTYPES[name]).data)
