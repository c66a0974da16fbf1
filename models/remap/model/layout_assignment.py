"""Exchange the sampled sites of query cells within random groups, so that their joint posterior is highest.

Some cells draw an improbable site. Exchanges correct those cells and leave the set of occupied sites as it is. A
site's score is its log posterior, less its squared distance from the cell's mean over a scale. That normal
approximation of the posterior prefers the nearer of two improbable sites.
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.remap.model import tile_kernels
from nichelens.models.remap.model.assignment import solve_assignment
from nichelens.models.remap.model.posterior import Posterior, Sites
from nichelens.models.remap.model.tile_probabilities import select_columns
from nichelens.models.stats.arrays import is_on_device
from nichelens.models.stats.blocks import split_into_blocks
from nichelens.models.stats.distances import compute_squared_distances

ASSIGNMENT_SIZE = 400  # cells that exchange their sites in one assignment problem, whose time is cubic in this size


@dataclass(frozen=True, eq=False)
class SiteAssignment:
    """One of `sites` for each cell of `posterior`, with the `means` (n_cells, n_axes) and `scales` of the scores."""

    sites: Sites
    posterior: Posterior
    means: np.ndarray
    scales: np.ndarray

    def exchange_sites(self, rng: np.random.Generator) -> Sites:
        """Return the sites in their most probable permutation.

        A cell of a rare population retains its site. Its niche may be much smaller than a tile, which is all that the
        scores resolve.
        """
        site_indices, population_indices = np.arange(len(self.sites.positions)), self.posterior.population_indices
        movable_rows = site_indices if population_indices is None else np.flatnonzero(population_indices < 0)
        groups = split_into_blocks(rng.permutation(movable_rows), ASSIGNMENT_SIZE) if len(movable_rows) else []
        for _, equal_groups in groupby(groups, len):
            all_rows = np.stack(list(equal_groups))
            if is_on_device(self.posterior.tile_probabilities):  # its blocks are too few to occupy all CPUs
                permutations = parallel_map(solve_assignment, np.asarray(self.score_groups(all_rows)))
            else:
                permutations = [solve_assignment(self.score_group(rows)) for rows in all_rows]
            site_indices[all_rows] = np.take_along_axis(all_rows, np.stack(permutations), axis=1)
        return self.sites.select_rows(site_indices)

    def score_groups(self, rows: np.ndarray) -> np.ndarray:
        """Return the scores (n_groups, n_cells, n_sites) within each group of `rows` (n_groups, n_cells), on a GPU."""
        scores = select_columns(self.posterior.tile_probabilities[rows], self.sites.tile_indices[rows])
        scores *= select_columns(self.posterior.state_likelihoods[rows], self.sites.state_indices[rows])
        scores += np.finfo(np.float32).tiny
        np.log(scores, out=scores)
        scores -= compute_squared_distances(self.means[rows], self.sites.positions[rows]) / self.scales[rows][..., None]
        return scores

    def score_group(self, rows: np.ndarray) -> np.ndarray:
        """Return the scores of `score_groups` for one group, on the CPU."""
        sites, scores = self.sites.select_rows(rows), np.empty((len(rows), len(rows)), np.float32)
        origin = sites.positions[0]  # without centring, float32 loses precision on large coordinates
        tile_kernels.score_sites(
            self.posterior.tile_probabilities,
            self.posterior.state_likelihoods,
            rows,
            (self.means[rows] - origin).astype(np.float32),
            self.scales[rows],
            sites.tile_indices.astype(np.uint32),
            sites.state_indices.astype(np.uint32),
            np.ascontiguousarray((sites.positions - origin).T, np.float32),
            scores,
        )
        return scores
