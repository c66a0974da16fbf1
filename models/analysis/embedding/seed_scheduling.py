"""Evaluate seeds speculatively in threads, and yield the results that a serial loop over them would give."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from nichelens.data.runtime.parallel import BLAS_LIMIT, N_THREADS

MAX_VISITED_FRACTION = 0.25  # a seed with more cells that were already examined is skipped
MIN_PARALLEL_CELLS = 100_000  # with fewer cells, an evaluation holds the GIL for most of its time


def is_new_seed(rows: np.ndarray, is_visited: np.ndarray) -> bool:
    """Return whether at most `MAX_VISITED_FRACTION` of `rows` are set in the mask `is_visited`."""
    return bool(np.count_nonzero(is_visited[rows]) <= MAX_VISITED_FRACTION * len(rows))


def map_new_seeds[T](function: Callable[[np.ndarray], T], seeds: np.ndarray, is_visited: np.ndarray) -> Generator[T]:
    """Yield `function(rows)` for each of `seeds` that is new at its turn, and set its rows in `is_visited`.

    The consumer may set more of `is_visited` between results. `function` may be called early, and for seeds that are
    then skipped, so it must have no side effects. Closing the iterator stops the threads.
    """
    max_pending = 2 * N_THREADS if N_THREADS > 1 and len(is_visited) >= MIN_PARALLEL_CELLS else 0
    pending: deque[tuple[int, Future[T]]] = deque()
    # A seed that overlaps a submitted one will probably be skipped. If it is not, it is evaluated at its turn.
    is_submitted = np.zeros_like(is_visited)
    candidates = (
        (index, rows)
        for index, rows in enumerate(seeds)
        if is_new_seed(rows, is_visited) and is_new_seed(rows, is_submitted)
    )
    with BLAS_LIMIT, ThreadPoolExecutor(N_THREADS) as pool:
        try:
            for index, rows in enumerate(seeds):
                if not is_new_seed(rows, is_visited):
                    continue
                while pending and pending[0][0] < index:
                    pending.popleft()[1].cancel()
                while len(pending) < max_pending and (candidate := next(candidates, None)):
                    if candidate[0] >= index:
                        is_submitted[candidate[1]] = True
                        pending.append((candidate[0], pool.submit(function, candidate[1])))
                result = pending.popleft()[1].result() if pending and pending[0][0] == index else function(rows)
                is_visited[rows] = True
                yield result
        finally:
            pool.shutdown(cancel_futures=True)
