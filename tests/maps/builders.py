"""Build facet grids from plain positions."""

import numpy as np

from nichelens.dashboard.maps.facet_arrangement import FacetSpec, build_facet_grid
from nichelens.data.core.groups import Groups
from nichelens.data.runtime.hashing import compute_digest


def simulate_positions(n_cells):
    """Return uniform positions in a square with a side of 100."""
    return np.random.default_rng(0).uniform(0, 100, (n_cells, 2))


def build_grid(positions, section_codes=None, *, y_down=False, orientation=None):
    """Return the grid of sections named s0, s1... Without `section_codes`, all cells are in one section."""
    codes = np.zeros(len(positions), int) if section_codes is None else section_codes
    sections = Groups(codes, tuple(f"s{code}" for code in range(codes.max() + 1)))
    spec = FacetSpec(compute_digest(positions), positions, sections, y_down=y_down, orientation=orientation or {})
    return build_facet_grid(spec)
