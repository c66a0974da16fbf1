"""Streams an expression layer to the three files of a 10x Genomics matrix directory."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from nichelens.data.core.transposition import split_by_entries
from nichelens.data.export.bundle import BundleWriter
from nichelens.data.readers.common.genes import GENE_FEATURE_TYPE
from nichelens.data.readers.tables.bundle_tables import sanitize_names, to_barcodes
from nichelens.data.runtime.parallel import prefetch_map
from nichelens.data.runtime.progress import Progress

ENTRIES_PER_BLOCK = 250_000  # a thread holds about 100 bytes for each
# Seurat and scanpy put the genes of another feature type aside, so their zeros are not mistaken for counts.
PARTLY_MEASURED_TYPE = "Not Measured In All Cells"
UNSAFE_FEATURE_PATTERN = r'[\x00-\x1f"]'  # features.tsv has no quoting

type RowReader = Callable[[int, int], sparse.csr_array]


def write_name_lists(
    bundle: BundleWriter, prefix: str, genes: pd.DataFrame, is_complete: np.ndarray, cell_ids: pd.Index
) -> None:
    """Write features.tsv.gz and barcodes.tsv.gz. `is_complete` marks the `genes` that all cells' panels have."""
    names = sanitize_names(genes["gene"], UNSAFE_FEATURE_PATTERN)
    ids = sanitize_names(genes["id"].mask(genes["id"] == "", genes["gene"]), UNSAFE_FEATURE_PATTERN)
    types = np.where(is_complete, GENE_FEATURE_TYPE, PARTLY_MEASURED_TYPE)
    bundle.write_text(
        f"{prefix}features.tsv.gz", "".join(f"{'\t'.join(row)}\n" for row in zip(ids, names, types, strict=True))
    )
    bundle.write_text(f"{prefix}barcodes.tsv.gz", to_barcodes(cell_ids).str.cat(sep="\n") + "\n")


def _format_fields(numbers: pa.Array, terminator: str) -> np.ndarray:
    """Return each of `numbers` as text followed by `terminator`, padded to one width with NUL bytes."""
    text = pc.binary_join_element_wise(numbers.cast(pa.string()), terminator, "")
    width = pc.max(pc.binary_length(text)).as_py() or 1
    return np.frombuffer(pc.ascii_rpad(text, width, "\0").buffers()[2] or b"", f"V{width}", len(text))


def write_matrix(
    bundle: BundleWriter,
    prefix: str,
    read_rows: RowReader,
    indptr: np.ndarray,
    n_genes: int,
    *,
    is_integer: bool,
    progress: Progress,
) -> None:
    """Write matrix.mtx.gz, with genes in rows and cells in columns.

    Parameters
    ----------
    bundle, prefix
        The export, and the directory within it.
    read_rows
        Returns the cells from a start to an end index, as a matrix of shape (n_block_cells, n_genes).
    indptr
        The row pointers of the whole matrix, which determine the blocks.
    n_genes, is_integer
        The number of columns of each block, and whether the values are counts.
    progress
        Advanced once per block.
    """
    shape, row_ranges = (n_genes, len(indptr) - 1), list(split_by_entries(indptr, ENTRIES_PER_BLOCK))
    gene_fields = _format_fields(pa.array(np.arange(1, n_genes + 1)), " ")
    entry_count = sum(prefetch_map(lambda *bounds: np.count_nonzero(read_rows(*bounds).data), row_ranges))
    header = f"%%MatrixMarket matrix coordinate {'integer' if is_integer else 'real'} general\n"
    header += f"{shape[0]} {shape[1]} {entry_count}\n"

    def format_block(start: int, end: int) -> bytes:
        """Assemble lines from fields that are formatted once per distinct number, which is faster than `mmwrite`."""
        entries = read_rows(start, end).tocoo()
        is_nonzero = entries.data != 0  # the corrected layer stores the zeros of counts that it removed
        values = pa.array(entries.data[is_nonzero].astype(np.int64 if is_integer else np.float32)).dictionary_encode()
        fields = [
            gene_fields.take(entries.col[is_nonzero]),
            _format_fields(pa.array(np.arange(start + 1, end + 1)), " ").take(entries.row[is_nonzero]),
            _format_fields(values.dictionary, "\n").take(values.indices),
        ]
        lines = np.rec.fromarrays(fields).tobytes().translate(None, b"\0")
        return lines if start else header.encode() + lines

    def iter_row_ranges() -> Iterator[tuple[int, int]]:
        for index, row_range in enumerate(row_ranges, 1):
            yield row_range
            progress.report_fraction(index / len(row_ranges))

    bundle.write_blocks(f"{prefix}matrix.mtx.gz", format_block, iter_row_ranges())
