"""Compute import previews in worker processes, so that the web process loads neither anndata nor the data."""

import multiprocessing
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import Any

from nichelens.data.core.dataset import Dataset
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.runtime.hashing import compute_digest
from nichelens.models.ingestion.imaging_preview import ImagingPreview, preview_attachment
from nichelens.models.ingestion.preview import ImportPreview, compute_preview, get_modification_times, initialize_worker
from nichelens.models.jobs.attach_options import AttachArguments

MAX_CACHED_PREVIEWS = 16
MAX_WORKERS = 3  # each holds one raw dataset in memory
WORKER_CRASH_MESSAGE = "Reading the files ran out of memory or crashed. Import a smaller part, or use a larger machine."


class _Worker:
    """One worker process. It caches the raw dataset of the `paths` that it read last."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        self._executor = _start_executor()
        self._latest_future: Future[Any] | None = None

    @property
    def is_idle(self) -> bool:
        return self._latest_future is None or self._latest_future.done()

    def submit_preview[T](self, paths: list[Path], compute: Callable[[], T]) -> Future[T]:
        try:
            self._latest_future = self._executor.submit(compute)
        except BrokenProcessPool:
            self._executor = _start_executor()
            self._latest_future = self._executor.submit(compute)
        self.paths = paths
        return self._latest_future


def _start_executor() -> ProcessPoolExecutor:
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initialize_worker)
    executor.submit(int)  # a no-op, because the process is only spawned for the first call
    return executor


class PreviewPool:
    """A server's preview workers and cache. A new worker starts when all are busy, so a large file blocks nobody."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers: list[_Worker] = []  # least recently used first
        self._futures: dict[str, Future[Any]] = {}

    def warm_up(self) -> None:
        """Start the first worker ahead of the first preview."""
        with self._lock:
            if not self._workers:
                self._workers.append(_Worker())

    def get_preview(
        self,
        paths: list[Path],
        options: ImportOptions,
        permitted_directories: list[Path],
        *,
        attempt: str = "",
        timeout_s: float = 0,
    ) -> ImportPreview | None:
        """Return the preview of an import, and start computing it if it is not cached.

        Parameters
        ----------
        paths, options, permitted_directories
            As for `submit_import`.
        attempt
            Part of the cache key. Pass a new value to compute the preview again.
        timeout_s
            How long to wait for the preview.

        Returns
        -------
        The preview, or None if it is not ready within `timeout_s`. In that case, call again later.
        """
        key = compute_digest(get_modification_times([*paths, *options.table_paths]), options.to_dict(), attempt)
        compute = partial(compute_preview, paths, options, permitted_directories)
        return self._wait_for_preview(key, paths, compute, timeout_s, ImportPreview(WORKER_CRASH_MESSAGE))

    def get_attachment_preview(
        self, dataset: Dataset, arguments: AttachArguments, *, attempt: str = "", timeout_s: float = 0
    ) -> ImagingPreview | None:
        """Return the preview of attaching files to `dataset`, as `get_preview` does for an import."""
        paths = [Path(path) for path in arguments.paths]
        dataset_state = dataset.unfiltered.sections.fingerprint, dataset.position_scale
        key = compute_digest(get_modification_times(paths), arguments, dataset_state, attempt)
        compute = partial(preview_attachment, dataset.library.directory, arguments)
        return self._wait_for_preview(
            key, paths, compute, timeout_s, ImagingPreview(error_message=WORKER_CRASH_MESSAGE)
        )

    def _wait_for_preview[T](
        self, key: str, paths: list[Path], compute: Callable[[], T], timeout_s: float, crash_preview: T
    ) -> T | None:
        with self._lock:
            if key not in self._futures:
                self._futures[key] = self._select_worker(paths).submit_preview(paths, compute)
                if len(self._futures) > MAX_CACHED_PREVIEWS:
                    del self._futures[next(iter(self._futures))]
            future = self._futures[key]
        try:
            return future.result(timeout_s)
        except TimeoutError:
            return None
        except BrokenProcessPool:
            return crash_preview

    def _select_worker(self, paths: list[Path]) -> _Worker:
        """Return a worker, in order of preference: with `paths` cached, idle, new, or least recently used."""
        candidates = [worker for worker in self._workers if paths and worker.paths == paths]
        candidates += [worker for worker in self._workers if worker.is_idle]
        if not candidates:
            candidates = [_Worker()] if len(self._workers) < MAX_WORKERS else self._workers
        selected_worker = candidates[0]
        self._workers = [*(worker for worker in self._workers if worker is not selected_worker), selected_worker]
        return selected_worker
