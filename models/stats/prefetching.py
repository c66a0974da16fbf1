"""Software prefetching for numba loops over scattered rows of a CSR matrix, which would wait for memory at each row."""

from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

ROW_LOOKAHEAD = 3  # the row pointers are requested twice as far ahead
ENTRIES_PER_CACHE_LINE, MAX_PREFETCHED_ENTRIES = 16, 256  # the hardware detects the rest of a longer row


def _define_prefetch(_: Any, array: Any, index: Any) -> Any:
    """Return the signature and the code of a request to read `array[index]` into all levels of the cache."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        function_type = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])

    return numba.void(array, index), generate_code


_prefetch_element: Any = intrinsic(_define_prefetch)  # numba supplies the first argument


@numba.njit(inline="always")
def prefetch_next_rows(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, rows: np.ndarray, index: int) -> None:
    """Request the rows that a loop over `rows` reads shortly after `rows[index]`."""
    last_index = len(rows) - 1
    _prefetch_element(indptr, rows[min(index + 2 * ROW_LOOKAHEAD, last_index)])
    row = rows[min(index + ROW_LOOKAHEAD, last_index)]
    for entry in range(indptr[row], min(indptr[row + 1], indptr[row] + MAX_PREFETCHED_ENTRIES), ENTRIES_PER_CACHE_LINE):
        _prefetch_element(indices, entry)
        _prefetch_element(data, entry)
