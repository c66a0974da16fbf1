"""Assignment of transcripts that have no cell ids to the cells whose outlines contain them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.imaging.affine import decode_affine, transform_bounds, transform_points
from nichelens.data.imaging.outlines import StoredOutlines, open_outlines, read_outlines, write_outlines
from nichelens.data.imaging.placement import list_overlapping_attachments
from nichelens.data.imaging.registration import Registration
from nichelens.data.imaging.sources import CellLocator, TranscriptBatch, TranscriptSource
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.atomic_io import create_scratch_directory
from nichelens.data.store.filesystem import make_directory


@contextmanager
def open_cell_locator(
    directory: Path, source: TranscriptSource, dataset: Dataset, registration: Registration
) -> Iterator[CellLocator]:
    """Yield the locator for the batches of `source`. Its temporary files are in `directory`.

    It uses the outlines of each transcript's focal plane if the source has these, and else the attached outlines.
    """
    with create_scratch_directory(directory) as scratch_directory:
        get_planes = cache(lambda: _store_planes(scratch_directory, source, dataset, registration))
        get_attached_locators = cache(lambda: _list_attached_locators(dataset, registration))

        def locate_cells(batch: TranscriptBatch) -> np.ndarray:
            cells = np.full(len(batch.x), -1, np.int32)
            if batch.planes is not None and get_planes():
                for plane, outlines in get_planes().items():
                    rows = np.flatnonzero(batch.planes == plane)
                    cells[rows] = outlines.find_cells(batch.x[rows], batch.y[rows])
            else:
                for assign_cells in get_attached_locators():
                    assign_cells(batch, cells)
            return cells

        yield locate_cells
        get_planes.cache_clear()  # closes the memory maps


def _store_planes(
    directory: Path, source: TranscriptSource, dataset: Dataset, registration: Registration
) -> Mapping[int, StoredOutlines]:
    """Index the outlines of each focal plane of `source`."""
    if not (source.list_plane_outlines and (find_cells := registration.find_cells)):
        return {}
    stores = {}
    for plane, outlines in source.list_plane_outlines().items():
        make_directory(plane_directory := directory / str(plane))
        with suppress(NichelensError):  # no cell of the dataset has an outline in this plane
            n_cells = dataset.manifest.n_cells
            write_outlines(plane_directory, outlines, find_cells=find_cells, n_cells=n_cells, progress=Progress())
            stores[plane] = read_outlines(plane_directory)
    return stores


def _list_attached_locators(
    dataset: Dataset, registration: Registration
) -> list[Callable[[TranscriptBatch, np.ndarray], None]]:
    """Return a function for each intact set of outlines on the slide, which may have one for each field of view."""
    locators = []
    for attachment in list_overlapping_attachments(dataset, registration.covered_cells, "cell outlines"):
        with suppress(NichelensError):
            outlines = open_outlines(dataset.paths.attachments / attachment.id)
            to_outlines = np.linalg.inv(decode_affine(attachment.transform)) @ registration.transform
            locators.append(_build_attached_locator(outlines, to_outlines))
    return locators


def _build_attached_locator(
    outlines: StoredOutlines, to_outlines: np.ndarray
) -> Callable[[TranscriptBatch, np.ndarray], None]:
    """Return a function that fills in the negative entries of an array of cells."""
    bounds = *outlines.ring_bounds[:, :2].min(axis=0), *outlines.ring_bounds[:, 2:].max(axis=0)
    x0, y0, x1, y1 = transform_bounds(np.linalg.inv(to_outlines), bounds)

    def assign_cells(batch: TranscriptBatch, cells: np.ndarray) -> None:
        rows = np.flatnonzero((cells < 0) & (batch.x >= x0) & (batch.x <= x1) & (batch.y >= y0) & (batch.y <= y1))
        cells[rows] = outlines.find_cells(
            *transform_points(to_outlines, np.column_stack([batch.x[rows], batch.y[rows]])).T
        )

    return assign_cells
