"""Return freed heap memory to the operating system."""

import ctypes
import sys


def trim_heap() -> None:
    """Release the free pages of glibc's heaps. With another C library, do nothing.

    The blocks that threads have freed stay resident, and a later large array is mapped anew instead of reusing them.
    """
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(ctypes.c_size_t(0))
