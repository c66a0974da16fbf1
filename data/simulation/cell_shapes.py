"""Simulate the outlines of cells and nuclei. Each cell is a rounded polygon within its Voronoi region."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from nichelens.data.simulation.gene_programs import CELL_TYPES, NEURON_TYPES

N_VERTICES = 24
N_BOUNDING_NEIGHBOURS = 14
ANGLES = np.arange(N_VERTICES) * (2 * np.pi / N_VERTICES)
DIRECTIONS = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])
MAX_REGION_RADIUS_UM = 12.0  # bounds the Voronoi regions at the edge of the tissue
ROUNDING_EXPONENT = 7  # of the soft minimum over the borders of a region; a higher one leaves sharper corners
FILL_FRACTION = 0.98  # of the distance to the region's border, so that adjacent outlines do not touch

# The radius in µm that a cell has if no neighbour is in the way, its elongation, and the relative size of its nucleus.
MORPHOLOGIES = dict.fromkeys(NEURON_TYPES, (9.0, 0.12, 0.6)) | {
    "Astrocyte": (7.5, 0.15, 0.52),
    "Oligodendrocyte": (6.2, 0.1, 0.58),
    "OPC": (6.2, 0.2, 0.55),
    "Microglia": (6.5, 0.25, 0.52),
    "Endothelial": (6.0, 0.4, 0.58),
    "Pericyte": (5.5, 0.35, 0.6),
    "Fibroblast": (6.5, 0.4, 0.55),
    "T cell": (4.6, 0.03, 0.75),
}


@dataclass(frozen=True, eq=False)
class CellShapes:
    """The polygons of one section. Vertex k of a cell lies in `DIRECTIONS[k]` from its position.

    Attributes
    ----------
    positions
        In µm. Shape (n_cells, 2).
    radii, region_radii
        The distances to the vertices of the outline and of the Voronoi region. Shape (n_cells, N_VERTICES).
    nuclei
        The vertices of the nuclei. Shape (n_cells, N_VERTICES, 2).
    """

    positions: np.ndarray
    radii: np.ndarray
    region_radii: np.ndarray
    nuclei: np.ndarray

    @property
    def outlines(self) -> np.ndarray:
        """The vertices of the cells. Shape (n_cells, N_VERTICES, 2)."""
        return self.positions[:, None] + self.radii[..., None] * DIRECTIONS


def sample_cell_shapes(positions: np.ndarray, type_codes: np.ndarray, rng: np.random.Generator) -> CellShapes:
    """Sample outlines that do not overlap, for cells at `positions` with `type_codes` into `CELL_TYPES`."""
    n_cells = len(positions)
    ranks = np.arange(2, min(N_BOUNDING_NEIGHBOURS + 1, n_cells) + 1)
    offsets = positions[KDTree(positions).query(positions, ranks)[1]] - positions[:, None]
    # The inverse distance, along each direction, to the perpendicular bisector towards each neighbour.
    inverse_distances = np.maximum(2 * (offsets / np.square(offsets).sum(axis=2, keepdims=True)) @ DIRECTIONS.T, 0)
    region_radii = 1 / inverse_distances.max(axis=1, initial=1 / MAX_REGION_RADIUS_UM)

    radius, elongation, nucleus_size = np.array([MORPHOLOGIES[name] for name in CELL_TYPES])[type_codes].T[..., None]
    phases = rng.uniform(0, 2 * np.pi, (3, n_cells, 1))
    log_radii = elongation * np.cos(2 * ANGLES + phases[0]) + rng.normal(0, 0.08, (n_cells, 1))
    log_radii += 0.06 * np.cos(3 * ANGLES + phases[1]) + 0.03 * np.cos(5 * ANGLES + phases[2])
    free_radii = np.minimum(radius * np.exp(log_radii), MAX_REGION_RADIUS_UM)
    inverse_powers = (inverse_distances**ROUNDING_EXPONENT).sum(axis=1) + free_radii**-ROUNDING_EXPONENT
    radii = FILL_FRACTION * inverse_powers ** (-1 / ROUNDING_EXPONENT)

    # The lowest harmonics of a closed curve are an ellipse.
    harmonics = np.fft.fft(radii * np.exp(1j * ANGLES), axis=1)
    harmonics[:, 2:-1] = 0
    harmonics[:, 1:] *= nucleus_size * rng.uniform(0.9, 1.05, (n_cells, 1))
    ellipses = np.fft.ifft(harmonics, axis=1)
    return CellShapes(positions, radii, region_radii, positions[:, None] + np.dstack([ellipses.real, ellipses.imag]))
