"""A simulated square of tissue in which expression determines position, and helpers that run REMAP on it."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist, pdist

from nichelens.models.remap.output import LocateOutput
from nichelens.models.running import run
from nichelens.models.tasks.locate import Locate
from nichelens.models.tasks.locate_report import LocateReport, LocateReportOutput
from tests.builders import build_imported_dataset

TISSUE_WIDTH_UM = 400.0
N_TYPES, MARKERS_PER_TYPE, N_SPATIAL_GENES = 4, 5, 40


@dataclass(frozen=True)
class SyntheticCells:
    counts: np.ndarray
    positions: np.ndarray
    cell_types: np.ndarray

    def __len__(self):
        return len(self.cell_types)

    def __getitem__(self, rows):
        return SyntheticCells(self.counts[rows], self.positions[rows], self.cell_types[rows])

    def with_counts(self, counts):
        return replace(self, counts=counts)

    def with_positions(self, positions):
        return replace(self, positions=positions)


def simulate_cells(n_cells, seed, *, n_axes=2, anatomy_seed=0, mirrored=False):
    """Simulate types 0 to 2 as stripes along x and type 3 everywhere, plus sinusoidal genes set by `anatomy_seed`.

    With `mirrored`, expression is symmetric about the horizontal midline.
    """
    rng, anatomy_rng = np.random.default_rng(seed), np.random.default_rng(1000 + anatomy_seed)
    positions = rng.uniform(0, TISSUE_WIDTH_UM, (n_cells, n_axes))
    unit_positions = positions / TISSUE_WIDTH_UM
    if mirrored:
        unit_positions[:, 1] = np.abs(2 * unit_positions[:, 1] - 1)
    cell_types = np.where(rng.random(n_cells) < 0.15, 3, (3 * unit_positions[:, 0]).astype(int))
    frequencies = anatomy_rng.normal(0, 3, (n_axes, N_SPATIAL_GENES))
    phases = anatomy_rng.uniform(0, 7, N_SPATIAL_GENES)
    spatial_rates = 2 * np.exp(1.2 * np.sin(unit_positions @ frequencies + phases))
    counts = rng.poisson(np.hstack([_compute_marker_rates(cell_types), spatial_rates]))
    return SyntheticCells(counts, positions, cell_types)


def add_foci(cells, seed):
    """Confine type 3 to small foci, like vessels, whose positions depend on `seed`."""
    focus_centres = np.random.default_rng(2000 + seed).uniform(0, TISSUE_WIDTH_UM, (40, 2))
    is_in_focus = cdist(cells.positions, focus_centres).min(axis=1) < 0.04 * TISSUE_WIDTH_UM
    cell_types = np.where(is_in_focus, 3, (3 * cells.positions[:, 0] / TISSUE_WIDTH_UM).astype(int))
    counts = cells.counts.copy()
    counts[:, : N_TYPES * MARKERS_PER_TYPE] = np.random.default_rng(seed).poisson(_compute_marker_rates(cell_types))
    return SyntheticCells(counts, cells.positions, cell_types)


def _compute_marker_rates(cell_types):
    return np.where(np.arange(N_TYPES * MARKERS_PER_TYPE) // MARKERS_PER_TYPE == cell_types[:, None], 12.0, 0.3)


def concatenate_cells(*cell_sets):
    return SyntheticCells(
        np.concatenate([cells.counts for cells in cell_sets]),
        np.concatenate([cells.positions for cells in cell_sets]),
        np.concatenate([cells.cell_types for cells in cell_sets]),
    )


def add_dataset(library, name, cells, *, spatial=True, sample="one", **builder_options):
    """Add `cells` to `library`. `sample` is one section name, or one per cell."""
    columns = {
        "sample": pd.Categorical(np.broadcast_to(sample, len(cells))),
        "cell_type": pd.Categorical([f"Type {code}" for code in cells.cell_types]),
    }
    positions = cells.positions if spatial else None
    imported = build_imported_dataset(
        cells.counts, positions, columns, section="sample", label="cell_type", **builder_options
    )
    return library.add_dataset(imported, name)


def map_dataset(dataset, **task_options):
    """Run `Locate` on `dataset` and return its typed output."""
    return LocateOutput.from_result(run(Locate(**task_options), dataset))


def run_locate(library, reference, query, *, sections="one", specimens="one", **task_options):
    """Add the datasets "reference" and "query", map the query, and return the `LocateOutput`.

    `sections` and `specimens` fill the "sample" column of the reference and of the query, respectively.
    """
    add_dataset(library, "reference", reference, sample=sections)
    query_dataset = add_dataset(library, "query", query, spatial=False, sample=specimens)
    return map_dataset(query_dataset, reference=("reference",), **task_options)


def run_report(library):
    """Run the held-out validation of the dataset "query" and return its typed output."""
    return LocateReportOutput.from_result(run(LocateReport(), library.dataset("query")))


def compute_position_errors(output, query):
    return np.linalg.norm(output.mean_positions - query.positions, axis=1)


def correlate_pair_distances(predicted_positions, true_positions):
    return np.corrcoef(pdist(predicted_positions), pdist(true_positions))[0, 1]


def rotate_points(points, degrees, translation=0.0):
    angle = np.deg2rad(degrees)
    return points @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) + translation
