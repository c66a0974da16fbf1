"""Build outline stores and maps of them from plain polygons. Cell i has the id "i"."""

import numpy as np
import pyarrow as pa

from nichelens.data.core.attachments import Attachment
from nichelens.data.imaging.affine import encode_affine
from nichelens.data.imaging.outlines import write_outlines
from nichelens.data.imaging.placement import Placement
from nichelens.data.imaging.sources import OutlineBatch, OutlineSource
from nichelens.data.runtime.hashing import generate_id
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.atomic_io import stage_directory


def simulate_rings(centres, radius, seed=0):
    """Return a concave, star-shaped ring within `radius` of each centre, in either direction."""
    rng, rings = np.random.default_rng(seed), []
    for centre in centres:
        count = rng.integers(5, 14)
        angles = (np.arange(count) + rng.uniform(0, 0.6, count)) / count * 2 * np.pi * rng.choice([-1, 1])
        rings.append(centre + radius * rng.uniform(0.6, 1, (count, 1)) * np.c_[np.cos(angles), np.sin(angles)])
    return rings


def build_outline_source(rings, cell_ids=None, batch_size=7):
    cell_ids = [str(cell) for cell in (range(len(rings)) if cell_ids is None else cell_ids)]

    def read_batches():
        for start in range(0, len(rings), batch_size):
            batch = [np.reshape(ring, (-1, 2)) for ring in rings[start : start + batch_size]]
            offsets = np.cumsum([0, *map(len, batch)])
            yield OutlineBatch(pa.array(cell_ids[start : start + batch_size]), offsets, np.concatenate(batch))

    return OutlineSource(False, read_batches, sum(map(len, rings)))


def write_outline_store(directory, rings, cell_ids=None, n_cells=None):
    """Return the notes. An id that is not a number is unknown."""

    def find_cells(ids):
        return np.array([int(text) if text.isdigit() else -1 for text in ids.to_pylist()], np.int32)

    with stage_directory(directory) as staging_directory:
        source = build_outline_source(rings, cell_ids)
        return write_outlines(
            staging_directory, source, find_cells=find_cells, n_cells=n_cells or len(rings), progress=Progress()
        )


def place_outlines(directory, transform=None, section_indices=(0,)):
    transform = np.eye(3) if transform is None else transform
    attachment = Attachment(id=generate_id(), kind="cell outlines", name="", transform=encode_affine(transform))
    return Placement(attachment, directory, transform, frozenset(section_indices))
