"""Size limits of an import. Readers check them from a file's header, before they load its values."""

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.memory import check_memory

MAX_CELLS = 50_000_000
MAX_GENES = 250_000
MAX_NONZERO_VALUES = 8_000_000_000
MAX_CATEGORIES = 20_000  # the maximum number of categories in one column
MAX_UPLOAD_BYTES = 200 * 10**9

BYTES_PER_VALUE = 8  # a float32 and an int32 index
BYTES_PER_CELL = 250  # the id, the metadata, the position and its entry in a k-d tree


def check_size_limits(source_name: str, n_cells: int, n_genes: int, n_values: int = 0, *, n_copies: int = 2) -> None:
    """Raise `NichelensError` if a matrix exceeds a size limit or the available memory.

    Parameters
    ----------
    source_name
        Name of the input, for the error message.
    n_cells, n_genes
        Shape of the matrix.
    n_values
        Number of non-zero values, if known.
    n_copies
        The number of copies of the matrix that the reader holds in memory at a time.
    """
    sizes = (
        (n_cells, MAX_CELLS, "cells"),
        (n_genes, MAX_GENES, "genes"),
        (n_values, MAX_NONZERO_VALUES, "stored values"),
    )
    for size, limit, quantity in sizes:
        if size > limit:
            raise NichelensError(
                f"{source_name} has {size:,} {quantity}, and the limit is {limit:,}. Import a subset of it."
            )
    check_memory(f"Adding {source_name}", n_copies * n_values * BYTES_PER_VALUE + n_cells * BYTES_PER_CELL)
