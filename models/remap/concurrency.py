"""Overlap independent stages of a fit in threads. No result depends on whether they overlap."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from nichelens.data.runtime.parallel import N_THREADS
from nichelens.models.nn.device import CPU, get_device


def _can_use_second_thread(*, captures_graphs: bool = True) -> bool:
    """On a GPU, a kernel from another thread would invalidate the capture of a CUDA graph."""
    return N_THREADS > 1 and (get_device() == CPU or not captures_graphs)


def run_concurrently[First, Second](
    first: Callable[[], First], second: Callable[[], Second], *, captures_graphs: bool = True
) -> tuple[First, Second]:
    """Return the results of two functions that share no random generator. `first` runs in the calling thread.

    They overlap on a GPU only if `captures_graphs` is False, which requires that neither trains a network.
    """
    if not _can_use_second_thread(captures_graphs=captures_graphs):
        return first(), second()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(second)
        return first(), future.result()


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, none of which is None, while another thread computes the next one."""
    if not _can_use_second_thread():
        yield from items
        return
    with ThreadPoolExecutor(1) as pool:
        item = next(items, None)
        while item is not None:
            future = pool.submit(next, items, None)
            yield item
            item = future.result()
