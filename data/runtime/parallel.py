"""Thread counts, and thread-pool maps for functions that release the GIL, such as NumPy, torch and Numba code."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any

from threadpoolctl import threadpool_limits

from nichelens.data.runtime.cgroups import read_cpu_quotas

# OpenMP, torch and Arrow read the first, which a BLAS library's own variable would override.
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def count_allocated_cpus() -> int:
    """Return the number of CPUs that the affinity mask, the cgroup quotas and the Slurm allocation all permit."""
    limits = [os.process_cpu_count() or 1, *map(math.ceil, read_cpu_quotas())]
    if (slurm_cpu_count := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        limits.append(int(slurm_cpu_count))
    return max(1, min(limits))


N_CPUS = count_allocated_cpus()
N_THREADS = min(N_CPUS, 8)  # capped because every thread holds a block of data in memory


def limit_native_threads() -> None:
    """Limit BLAS, OpenMP, torch and Arrow to `N_CPUS` threads in this process and its children.

    By themselves they follow the affinity mask at most. A user's OMP_NUM_THREADS takes precedence.
    """
    if (os.cpu_count() or 1) > N_CPUS and not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = str(N_CPUS)
        threadpool_limits(N_CPUS)  # for the libraries that are already loaded


class _SharedBlasLimit:
    """A context manager that limits BLAS to one thread until the last of its overlapping blocks ends.

    The limit is process-wide. If each block restored the count that it found, the server's concurrent requests could
    leave it at 1 permanently.
    """

    def __init__(self) -> None:
        self._lock, self._limits, self._block_count = threading.Lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            self._limits.enter_context(threadpool_limits(1, "blas"))  # each time, for libraries that were loaded since
            self._block_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._block_count -= 1
            if not self._block_count:
                self._limits.close()


BLAS_LIMIT = _SharedBlasLimit()


def prefetch_map[T](function: Callable[..., T], argument_tuples: Iterable[tuple[Any, ...]]) -> Iterator[T]:
    """Yield `function(*arguments)` for each tuple in order, while threads compute the next `N_THREADS` results."""
    pending_futures: deque[Future[T]] = deque()
    with ThreadPoolExecutor(N_THREADS) as pool:
        for arguments in argument_tuples:
            pending_futures.append(pool.submit(function, *arguments))
            if len(pending_futures) > N_THREADS:
                yield pending_futures.popleft().result()
        yield from (future.result() for future in pending_futures)


def parallel_map[T](function: Callable[..., T], *iterables: Iterable[Any]) -> list[T]:
    """Return `list(map(function, *iterables))`, computed in threads.

    BLAS is limited to one thread meanwhile, so that the cores are not oversubscribed. A single call runs in the
    calling thread without that limit.
    """
    argument_tuples = zip(*iterables, strict=True)
    if len(first_tuples := list(islice(argument_tuples, 2))) < 2:
        return [function(*arguments) for arguments in first_tuples]
    with BLAS_LIMIT:
        return list(prefetch_map(function, chain(first_tuples, argument_tuples)))
