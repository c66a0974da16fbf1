"""Where the attachments of a dataset lie in its measured layout."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nichelens.data.core.attachments import Attachment, AttachmentKind
from nichelens.data.core.dataset import Dataset
from nichelens.data.imaging.affine import build_affine, decode_affine, encode_affine
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.memory_cache import MemoryCache
from nichelens.data.store.atomic_io import read_mapped_array

COVERED_CELLS_FILE = "covered_cells.npy"  # in each attachment: the sorted indices of the imported cells of its slide

_SECTION_CACHE = MemoryCache[frozenset[int]](capacity=2**14)
_CELL_RANGE_CACHE = MemoryCache[list[int]](capacity=2**14)


@dataclass(frozen=True, eq=False)
class Placement:
    """An attachment in one snapshot of its dataset.

    Attributes
    ----------
    transform
        The 3 x 3 matrix from the attachment's coordinates to the positions of the measured layout.
    section_indices
        The indices in `Dataset.sections` of the sections that have cells of the attachment.
    """

    attachment: Attachment
    directory: Path
    transform: np.ndarray
    section_indices: frozenset[int]

    @property
    def key(self) -> str:
        """A digest of everything that determines what is drawn where."""
        return compute_digest(self.attachment.id, encode_affine(self.transform), sorted(self.section_indices))


def list_attachments(dataset: Dataset, kind: AttachmentKind | None = None) -> list[Attachment]:
    """Return the attachments that maps can show, of one kind or of all, oldest first."""
    return [entry for entry in dataset.manifest.attachments if kind in (None, entry.kind) and entry.is_aligned]


def list_placements(dataset: Dataset, kind: AttachmentKind) -> list[Placement]:
    """Return the placements of the dataset's attachments of one kind, oldest first."""
    return [place_attachment(dataset, entry) for entry in list_attachments(dataset, kind)]


def place_attachment(dataset: Dataset, attachment: Attachment) -> Placement:
    """Return the placement of `attachment`. Raise NichelensError if its list of cells is missing or corrupt."""
    directory = dataset.paths.attachments / attachment.id
    key = directory, dataset.sections.fingerprint, dataset.filter_fingerprint
    section_indices = _SECTION_CACHE.get_or_create(key, lambda: _find_sections(dataset, directory))
    transform = build_affine(dataset.position_scale) @ decode_affine(attachment.transform)
    return Placement(attachment, directory, transform, section_indices)


def list_overlapping_attachments(dataset: Dataset, cells: np.ndarray, *kinds: AttachmentKind) -> list[Attachment]:
    """Return the attachments of some `kinds` that cover any of the sorted imported `cells`."""
    directory = dataset.paths.attachments
    return [
        entry
        for entry in dataset.manifest.attachments
        if entry.kind in kinds and _shares_cells(directory / entry.id, cells)
    ]


def _find_sections(dataset: Dataset, directory: Path) -> frozenset[int]:
    cells = read_mapped_array(directory / COVERED_CELLS_FILE)
    if mask := dataset.pass_mask:
        cells = mask.indices.searchsorted(cells[mask.is_passing[cells]])
    return frozenset(np.flatnonzero(np.bincount(dataset.sections.codes[cells])).tolist())


def _shares_cells(directory: Path, cells: np.ndarray) -> bool:
    path = directory / COVERED_CELLS_FILE
    try:
        first, last = _CELL_RANGE_CACHE.get_or_create(path, lambda: read_mapped_array(path)[[0, -1]].tolist())
        return first <= cells[-1] and cells[0] <= last and bool(np.isin(cells, read_mapped_array(path)).any())
    except NichelensError:
        return False
