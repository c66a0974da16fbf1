"""Read a transcript store: transcripts in a rectangle, sums over bins, and local abundance."""

import math
import mmap
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from nichelens.data.imaging.affine import Bounds, build_affine
from nichelens.data.imaging.transcripts import kernels
from nichelens.data.imaging.transcripts.layout import (
    ARRAY_DTYPES,
    METADATA_FILE,
    TILE_LEVEL,
    TranscriptMetadata,
    get_array_file_name,
)
from nichelens.data.store.atomic_io import find_corrupt_file, translate_read_errors
from nichelens.data.store.json_records import read_record

type LatticeBox = tuple[int, int, int, int]  # like `Bounds`, and inclusive
# From the imported cells of transcripts and their gene indices (or the one index of all) to float32 values or NaN.
type ValueFunction = Callable[[np.ndarray, np.ndarray | int], np.ndarray]

MAX_BATCH_SIZE = 2**15  # records whose values are computed at once; their arrays fit in the CPU's cache
MAX_SMALL_TABLE_SIZE = 2**20  # records


class StoredTranscripts:
    """An open store. All methods are thread-safe, and `gene_indices=None` selects all genes.

    Attributes
    ----------
    gene_counts
        The number of transcripts by gene index. The array ends with the last gene that has any.
    has_cell_assignments
        Whether any transcript is assigned to a cell.
    lattice_matrix
        The 3 x 3 matrix from lattice coordinates to source coordinates.
    lattice_box
        A box that contains all transcripts.
    """

    def __init__(self, directory: Path) -> None:
        """Map the files in `directory`. Raise NichelensError if one is missing or damaged."""
        if corrupt_path := find_corrupt_file(directory):
            with translate_read_errors(corrupt_path):
                raise ValueError("it differs from the file that was written")
        metadata = read_record(directory / METADATA_FILE, TranscriptMetadata)
        self._positions, self._codes, self._cells, self._weights, tiles, ranges = (
            _map_array(directory / get_array_file_name(name), dtype) for name, dtype in ARRAY_DTYPES.items()
        )
        self._overview_levels, self._transcript_count = metadata.overview_levels, sum(metadata.counts)
        self._gene_indices, self._bands = np.array(metadata.gene_indices, np.int32), np.array(metadata.bands)
        with translate_read_errors(directory):
            self._band_count = max(metadata.bands) + 1
            self._tiles = tiles.reshape(-1, 2)
            self._ranges = ranges.reshape(len(self._tiles), self._band_count + len(self._overview_levels), 2)
            self._validate_ranges()
            self.gene_counts = np.bincount(self._gene_indices, metadata.counts).astype(np.int64)
        overview_sizes = np.diff(self._ranges[:, self._band_count :]).sum(axis=(0, 2)).tolist()
        self._table_sizes = [self._transcript_count, *overview_sizes]
        self._code_by_gene = {gene_index: code for code, gene_index in enumerate(metadata.gene_indices)}
        self.has_cell_assignments = metadata.has_cell_assignments
        self._lattice = metadata.lattice
        self.lattice_matrix = build_affine(self._lattice.step, self._lattice.origin)
        (x0, y0), (x1, y1) = self._tiles.min(axis=0).tolist(), (self._tiles.max(axis=0) + 1).tolist()
        self.lattice_box = x0 << TILE_LEVEL, y0 << TILE_LEVEL, (x1 << TILE_LEVEL) - 1, (y1 << TILE_LEVEL) - 1

    def _validate_ranges(self) -> None:
        """Raise ValueError unless all ranges lie within the arrays, because the kernels do not check indices."""
        record_count = self._transcript_count + len(self._weights)
        starts, stops = self._ranges[..., 0], self._ranges[..., 1]
        has_all_records = len(self._positions) == len(self._codes) == len(self._cells) == record_count
        are_within_arrays = starts.min() >= 0 and (starts <= stops).all() and stops.max() <= record_count
        if (
            not (has_all_records and are_within_arrays)
            or (starts[:, self._band_count :] < self._transcript_count).any()
        ):
            raise ValueError("its index does not match its arrays")

    def count_transcripts(self, gene_indices: Iterable[int] | None = None) -> int:
        if gene_indices is None:
            return self._transcript_count
        return sum(int(self.gene_counts[index]) for index in set(gene_indices) if index in self._code_by_gene)

    def query(
        self, bounds: Bounds, gene_indices: Iterable[int] | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return x, y, the gene index and the imported cell (or -1) of each transcript within the inclusive `bounds`.

        Chosen genes come in the order of `gene_indices`. The relative order of two transcripts is independent of
        `bounds`, which may be infinite.
        """
        (x_origin, y_origin), step = self._lattice.origin, self._lattice.step
        steps = (np.reshape(bounds, (2, 2)) - self._lattice.origin) / step - 0.5
        (x0, y0), (x1, y1) = steps.clip(-(2.0**52), 2.0**52).tolist()
        box = math.ceil(x0), math.ceil(y0), math.floor(x1), math.floor(y1)
        runs = self._find_runs(box, None if gene_indices is None else list(dict.fromkeys(gene_indices)))
        records, x, y = kernels.select_records(runs, self._positions, box)
        genes = self._gene_indices.take(self._codes[records], mode="clip")
        return (x + 0.5) * step + x_origin, (y + 0.5) * step + y_origin, genes, self._cells[records]

    def sum_bins(
        self,
        level: int,
        first_bin: tuple[int, int],
        size: int,
        gene_indices: Sequence[int] | None,
        *,
        gene_vectors: np.ndarray | None = None,
        compute_values: ValueFunction | None = None,
    ) -> np.ndarray:
        """Return four sums over the transcripts in each bin of a square. Shape (size, size, 4), with y first.

        The first sum is the exact count.

        Parameters
        ----------
        level
            A bin has a side of `2 ** level` lattice steps.
        first_bin
            The column and row of the square's first bin.
        size
            The number of bins along a side.
        gene_indices
            Distinct genes.
        gene_vectors
            Shape (len(gene_indices), 3). The other sums are those of each transcript's vector.
        compute_values
            Replaces `gene_vectors`. The second sum counts the transcripts whose value is not NaN, and the third is the
            sum of these non-negative values. For all genes in large bins of a large store, both are unbiased estimates
            from at least one random transcript in each quarter of a bin.
        """
        x0, y0 = first_bin[0] << level, first_bin[1] << level
        box = x0, y0, x0 + (size << level) - 1, y0 + (size << level) - 1
        overview_index = self._choose_overview(level, compute_values is not None) if gene_indices is None else None
        runs = self._find_runs(box, gene_indices, overview_index)
        run_vectors = np.zeros((self._band_count if gene_indices is None else len(gene_indices), 3))
        if gene_vectors is not None:
            run_vectors[:] = gene_vectors
        sums, weights, values = np.zeros((size, size, 4)), np.empty(0, np.uint32), np.empty(0, np.float32)
        if compute_values and gene_indices is None:
            runs = runs[np.lexsort((runs[:, 2], runs[:, 3]))]  # the cells of one tile then stay in the CPU's cache
        for batch in _split_runs(runs, by_gene=gene_indices is not None) if compute_values else [runs]:
            if overview_index is not None:
                weights = kernels.concatenate_runs(batch, self._weights, self._transcript_count)
            if compute_values:
                cells = kernels.concatenate_runs(batch, self._cells, 0)
                if gene_indices is None:
                    codes = kernels.concatenate_runs(batch, self._codes, 0)
                    values = compute_values(cells, self._gene_indices.take(codes, mode="clip"))
                else:
                    values = compute_values(cells, gene_indices[batch[0, 4]])
            kernels.accumulate_bins(sums, level, (x0, y0), batch, self._positions, weights, values, run_vectors)
        return sums

    def sample_bin_counts(self, gene_indices: Sequence[int] | None, sample_size: int) -> np.ndarray:
        """Draw transcripts of the genes uniformly, and count the transcripts of these genes in the bins around each.

        Returns
        -------
        The counts at the levels from 0 to `TILE_LEVEL`, including the drawn transcript. Shape (sample_size, n_levels),
        or no rows if the genes have no transcripts. Equal arguments give equal results. All genes are read from the
        finest overview, within whose bins the density is taken to be constant.
        """
        is_overview = gene_indices is None and bool(self._overview_levels)
        runs = self._find_runs(self.lattice_box, gene_indices, 0 if is_overview else None)
        if not len(runs):
            return np.empty((0, TILE_LEVEL + 1))
        sizes = runs[:, 1] - runs[:, 0]
        if is_overview:  # it has one run for each tile
            sizes = np.diff(self._ranges[:, : self._band_count]).sum(axis=(1, 2))
        tile_keys = (runs[:, 3] >> TILE_LEVEL << 32) + (runs[:, 2] >> TILE_LEVEL)
        order = np.argsort(tile_keys, kind="stable")
        runs, tile_keys, offsets = runs[order], tile_keys[order], np.concatenate([[0], sizes[order].cumsum()])
        quantiles = (np.arange(sample_size) + np.random.default_rng(0).random(sample_size)) / sample_size
        counts = np.empty((sample_size, TILE_LEVEL + 1))
        for index, rank in enumerate((quantiles * offsets[-1]).astype(np.int64)):
            tile_key = tile_keys[offsets.searchsorted(rank, "right") - 1]
            start, stop = tile_keys.searchsorted([tile_key, tile_key + 1])
            positions = kernels.concatenate_runs(runs[start:stop], self._positions, 0)
            record, weights = rank - offsets[start], None
            if is_overview:
                weights = kernels.concatenate_runs(runs[start:stop], self._weights, self._transcript_count)
                record = weights.cumsum().searchsorted(record, "right")
            differences = positions ^ positions.take(record, mode="clip")
            # Two records share the bins of all levels above the highest bit in which their x or y differ.
            levels = np.frexp((differences | differences >> TILE_LEVEL).astype(np.uint16))[1]
            counts[index] = np.bincount(levels, weights, TILE_LEVEL + 1).cumsum()
        if is_overview:
            level = self._overview_levels[0]
            counts[:, :level] = np.maximum(counts[:, [level]] / 4.0 ** np.arange(level, 0, -1), 1)
        return counts

    def _choose_overview(self, level: int, has_values: bool) -> int | None:
        """Return the index of the overview from which bins of `level` are summed, or None for the transcripts."""
        count = sum(overview_level <= level - has_values for overview_level in self._overview_levels)
        if has_values:  # a finer table gives better estimates, and a small one is quick at any level
            count = min(count, sum(size > MAX_SMALL_TABLE_SIZE for size in self._table_sizes))
        return count - 1 if count else None

    def _find_runs(
        self, box: LatticeBox, gene_indices: Sequence[int] | None, overview_index: int | None = None
    ) -> np.ndarray:
        if gene_indices is not None:
            absent_code = 2**16  # no record has it
            codes = np.array([self._code_by_gene.get(index, absent_code) for index in gene_indices], np.int64)
            range_indices = self._bands.take(codes, mode="clip")
        elif overview_index is not None:
            codes, range_indices = np.array([-1]), np.array([self._band_count + overview_index])
        else:
            codes, range_indices = np.full(self._band_count, -1), np.arange(self._band_count)
        return kernels.find_runs(self._tiles, self._ranges, self._codes, box, range_indices, codes)


def _split_runs(runs: np.ndarray, *, by_gene: bool) -> list[np.ndarray]:
    """Split `runs` into batches of about `MAX_BATCH_SIZE` records. With `by_gene`, each batch has only one gene."""
    batch_indices = np.cumsum(runs[:, 1] - runs[:, 0]) // MAX_BATCH_SIZE + by_gene * runs[:, 4]
    starts = np.flatnonzero(np.diff(batch_indices, prepend=-1)).tolist()
    return [runs[start:stop] for start, stop in pairwise([*starts, len(runs)])]


def _map_array(path: Path, dtype: np.dtype) -> np.ndarray:
    """Map a file without retaining its descriptor, because a dataset may have hundreds of stores."""
    with translate_read_errors(path), path.open("rb") as file:
        is_empty = not path.stat().st_size  # an empty file cannot be mapped
        options = {} if sys.platform == "win32" else {"trackfd": False}  # Python 3.14 has no trackfd on Windows
        content = b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, **options)
        return np.frombuffer(content, dtype)
