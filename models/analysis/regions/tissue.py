"""The cells of a tissue as points in planes, and the length scale that all defaults of regions derive from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, mask_groups
from nichelens.data.core.neighbours.search import find_nearest_neighbours
from nichelens.data.core.regions import get_region_planes
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import compute_digest
from nichelens.models.stats.sampling import subsample_indices

SPACING_RANK = 8  # the neighbour whose distance estimates the local density
MAX_SAMPLE_CELLS = 4000


@dataclass(frozen=True)
class Tissue:
    """The measured positions in x and y, shape (n_cells, 2), and the plane of each cell that has a position."""

    fingerprint: str
    points: np.ndarray = field(compare=False)
    planes: Groups = field(compare=False)

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Tissue:
        planes, layout = get_region_planes(dataset), dataset.layout("measured")
        points = layout.positions[:, :2]
        fingerprint = compute_digest(layout.fingerprint, planes.fingerprint)
        return cls(fingerprint, points, mask_groups(planes, np.isfinite(points[:, 0] + points[:, 1])))

    @property
    def spacing(self) -> float:
        """The side of the square that one cell typically has to itself."""
        return _estimate_overall_spacing(self)

    def iter_planes(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the cell indices of each plane that has cells."""
        for name, cell_indices in zip(self.planes.names, self.planes.iter_members(), strict=True):
            if len(cell_indices):
                yield name, cell_indices

    def sample_neighbours(self, k: int, *masks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a seeded sample of the cells of each mask, with the indices and distances of their `k` neighbours."""
        query_mask = np.zeros(len(self.points), bool)
        for mask in masks:
            query_mask[subsample_indices(np.flatnonzero(mask & (self.planes.codes >= 0)), MAX_SAMPLE_CELLS, 0)] = True
        blocks = list(find_nearest_neighbours(self.points, self.planes, k, query_mask=query_mask))
        if not blocks:
            raise NichelensError("None of these cells has a position.")
        cells, indices, distances = zip(
            *((block.cells, block.indices, block.distances) for block in blocks), strict=True
        )
        return np.concatenate(cells), np.concatenate(indices), np.concatenate(distances)


def estimate_spacing(neighbour_distances: np.ndarray) -> float:
    """Return the cell spacing from the sorted distances of some cells to at least `SPACING_RANK` neighbours."""
    radii = neighbour_distances[:, SPACING_RANK - 1]
    if not len(radii := radii[np.isfinite(radii) & (radii > 0)]):
        raise NichelensError(
            f"Regions and distances need a section with over {SPACING_RANK} cells at distinct positions."
        )
    return float(np.median(radii)) * math.sqrt(math.pi / SPACING_RANK)


def round_length(length: float) -> float:
    """Return the value of the form 1, 2 or 5 times a power of ten that is closest to `length` on a log scale."""
    exponent = math.floor(math.log10(length))
    candidates = [float(f"{factor}e{exponent}") for factor in (1, 2, 5, 10)]
    return min(candidates, key=lambda candidate: abs(math.log(candidate / length)))


@lru_cache(maxsize=8)
def _estimate_overall_spacing(tissue: Tissue) -> float:
    return estimate_spacing(tissue.sample_neighbours(SPACING_RANK, tissue.planes.codes >= 0)[2])
