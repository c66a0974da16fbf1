"""Find the coordinate systems of a reference that overlap, and register them coarsely.

A classifier that is trained on all systems together predicts where a cell of one system would lie in another. If two
systems overlap, one rigid transform explains these predictions about as well as the true positions explain the
predictions within a system. Sections that merely have the same anatomy pass this test too, so `overlap_check` makes the
final decision.

A `gain` is the log-likelihood of a cell's tile relative to a uniform distribution over the system's tiles.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from nichelens.data.runtime.parallel import parallel_map, prefetch_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.features import ExpressionPca
from nichelens.models.remap.inputs.reference import SpatialReference
from nichelens.models.remap.model.classifier import HeldOutCells, TileClassifier
from nichelens.models.remap.model.tiles import Tiles
from nichelens.models.remap.registration.nearest_points import NearestPointGrid
from nichelens.models.remap.registration.overlap_check import SAMPLE_SIZES, CellSample, refine_and_check_transform
from nichelens.models.remap.registration.stitching import Overlap, RigidTransform
from nichelens.models.stats.distances import compute_squared_distances

MAX_CELLS_PER_SYSTEM, MAX_TOTAL_CELLS = 1500, 30_000  # cells that are classified
MAX_CANDIDATES_PER_SYSTEM = 4  # only the most similar systems are tested
N_RANSAC_TRIALS = 400
N_CONFIDENT_CELLS = 200  # per system: the cells on which RANSAC is run
EM_BANDWIDTHS = np.linspace(2, 1, 20)  # in tile spacings, one per iteration
BORDER_BANDWIDTH = 2.0  # in tile spacings: the distance from a border within which cells are down-weighted
BORDER_EXPONENT = 8  # the steepness of that down-weighting
TILE_RADIUS = 0.7  # in tile spacings: a position that is further from every centre is outside the system
COARSE_REGISTRATION_ERROR = 1.5  # in tile spacings
MIN_OVERLAP_FRACTION, MIN_OVERLAP_CELLS = 0.1, 30
MIN_WITHIN_SYSTEM_GAIN = 0.3  # below this, the classifier is too weak to register sections
MIN_GAIN_RATIO = 0.6  # ratio of the gain across two systems to the gain within systems


class _CrossPrediction:
    """Cells of one coordinate system with their predicted distribution over the tiles of a target system.

    Attributes
    ----------
    positions
        The cells' positions in their original system. Shape (n_cells, n_axes).
    centres
        The tile centres of the target system. Shape (n_target_tiles, n_axes).
    system_probabilities
        Each cell's total probability of the target system. Shape (n_cells,).
    probabilities
        The tile probabilities conditional on the target system. Shape (n_cells, n_target_tiles).
    confident_rows
        The row indices of the cells whose best target tile has the highest unconditional probability.
    """

    def __init__(self, positions: np.ndarray, probabilities: np.ndarray, tiles: Tiles, target_system: int) -> None:
        target_probabilities = probabilities[:, tiles.indices_by_system[target_system]]
        self.positions = positions
        self.centres = tiles.centres[tiles.indices_by_system[target_system]]
        self.spacing = tiles.spacing
        self.grid = NearestPointGrid(self.centres, TILE_RADIUS * self.spacing)
        self.system_probabilities = target_probabilities.sum(axis=1)
        self.probabilities = target_probabilities / self.system_probabilities[:, None]
        self.confident_rows = np.argsort(-target_probabilities.max(axis=1))[:N_CONFIDENT_CELLS]

    def __len__(self) -> int:
        return len(self.positions)

    def compute_gains(self, transform: RigidTransform, rows: np.ndarray) -> np.ndarray:
        """Return the gains (..., n_rows) of `rows`, with NaN where `transform` maps a cell outside the target."""
        tile_indices = self.grid.find_nearest(transform.apply(self.positions[rows]))
        gains = _compute_gains(self.probabilities[rows], len(self.centres))
        return np.pad(gains, ((0, 0), (0, 1)), constant_values=np.nan)[np.arange(len(rows)), tile_indices]

    def compute_inside_gains(self, transform: RigidTransform) -> np.ndarray:
        """Return the gain of each cell that `transform` maps into a tile of the target system."""
        gains = self.compute_gains(transform, np.arange(len(self)))
        return gains[~np.isnan(gains)]

    def get_confident_matches(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of the confident cells and the centres of their most probable target tiles."""
        rows = self.confident_rows
        return self.positions[rows], self.centres[self.probabilities[rows].argmax(axis=1)]

    def compute_soft_matches(self, transform: RigidTransform, bandwidth: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's expected target position near its transformed position, and a weight (the E-step)."""
        squared_distances = compute_squared_distances(transform.apply(self.positions), self.centres)
        squared_distances = squared_distances / np.float32(self.spacing**2)
        local_probabilities = self.probabilities * np.exp(-np.minimum(squared_distances / (2 * bandwidth**2), 30))
        local_mass = local_probabilities.sum(axis=1, dtype=np.float64)
        # At the target's border a cell's distribution is truncated, which would bias the fit towards more overlap.
        tile_density = np.exp(-np.minimum(squared_distances / (2 * BORDER_BANDWIDTH**2), 30)).sum(axis=1)
        is_inside = squared_distances.min(axis=1) < 0.5
        interior_weights = (tile_density / tile_density.max()) ** BORDER_EXPONENT * is_inside
        weights = local_mass * np.sqrt(self.system_probabilities) * interior_weights
        return local_probabilities @ self.centres / local_mass[:, None], weights


def find_overlaps(
    reference: SpatialReference,
    classifier: TileClassifier,
    held_out: HeldOutCells,
    rng: np.random.Generator,
    progress: Progress,
) -> list[Overlap]:
    """Return the maximum spanning forest of the overlaps between the coordinate systems of `reference`.

    `classifier` and `held_out` must come from training on all of `reference`.
    """
    tiles = classifier.tiles
    within_system_gain = _compute_within_system_gain(tiles, held_out)
    if within_system_gain < MIN_WITHIN_SYSTEM_GAIN:
        return []
    systems = reference.coordinate_systems
    sampled_rows = [rng.permutation(cell_indices)[: max(SAMPLE_SIZES)] for cell_indices in systems.iter_members()]
    classified_rows = [rows[: min(MAX_CELLS_PER_SYSTEM, MAX_TOTAL_CELLS // len(systems))] for rows in sampled_rows]
    probabilities = [classifier.predict_probabilities(reference.expression.read_rows(rows)) for rows in classified_rows]
    pca = ExpressionPca.fit(reference.expression.sample_rows(rng), rng)

    def predict_across(source: int, target: int) -> _CrossPrediction:
        return _CrossPrediction(reference.positions[classified_rows[source]], probabilities[source], tiles, target)

    @cache
    def load_sample(system: int) -> CellSample:
        rows = sampled_rows[system]
        scores = pca.transform(reference.expression.read_rows(rows))
        return CellSample(reference.positions[rows], pca.whiten_partially(scores))

    def find_coarse_overlap(source: int, target: int, subsets: np.ndarray) -> Overlap | None:
        forward, backward = predict_across(source, target), predict_across(target, source)
        transform = _register_coarsely(forward, backward, subsets)
        gains = _compute_overlap_gains(forward, backward, transform)
        count_pair(1)
        if gains is None or not gains.mean() >= MIN_GAIN_RATIO * within_system_gain:
            return None
        # The score is a sum: sections that barely touch have a high mean gain but a poorly determined rotation.
        return Overlap(source, target, transform, float(gains.sum()))

    pairs, ransac_subsets = [], []
    for pair in _list_candidate_pairs(tiles, probabilities, reference.may_overlap):
        sizes = [len(classified_rows[system]) for system in pair]
        if min(sizes) >= MIN_OVERLAP_CELLS:
            pairs.append(pair)
            n_matches = sum(min(size, N_CONFIDENT_CELLS) for size in sizes)
            ransac_subsets.append(rng.integers(n_matches, size=(N_RANSAC_TRIALS, reference.positions.shape[1] + 1)))
    count_pair = progress.create_counter(2 * len(pairs))
    sources, targets = ([pair[index] for pair in pairs] for index in range(2))
    coarse_overlaps = list(filter(None, parallel_map(find_coarse_overlap, sources, targets, ransac_subsets)))
    return _confirm_overlaps(coarse_overlaps, load_sample, COARSE_REGISTRATION_ERROR * tiles.spacing, rng, progress)


def _confirm_overlaps(
    coarse_overlaps: list[Overlap],
    load_sample: Callable[[int], CellSample],
    max_error: float,
    rng: np.random.Generator,
    progress: Progress,
) -> list[Overlap]:
    """Refine and test `coarse_overlaps` by descending score, except those whose systems are already connected.

    Threads test the next pairs speculatively. Each has its own generator, so the thread count changes no result.
    """
    candidates = sorted(coarse_overlaps, key=lambda overlap: -overlap.score)
    overlaps: list[Overlap] = []
    connected_systems = DisjointSet(system for overlap in candidates for system in overlap.systems)

    def check_overlap(overlap: Overlap, pair_rng: np.random.Generator) -> Overlap | None:
        source, target = map(load_sample, overlap.systems)
        transform = refine_and_check_transform(source, target, overlap.transform, max_error, pair_rng)
        return None if transform is None else replace(overlap, transform=transform)

    def iter_unconnected() -> Iterator[tuple[Overlap, np.random.Generator]]:
        for index, (overlap, pair_rng) in enumerate(zip(candidates, rng.spawn(len(candidates)), strict=True)):
            progress.report_fraction(0.5 + 0.5 * index / len(candidates))
            if not connected_systems.connected(*overlap.systems):
                yield overlap, pair_rng

    for overlap in filter(None, prefetch_map(check_overlap, iter_unconnected())):
        if connected_systems.merge(*overlap.systems):
            overlaps.append(overlap)
    return overlaps


def _compute_gains(probabilities: np.ndarray, n_tiles: np.ndarray | int) -> np.ndarray:
    """Return the gains of tile `probabilities`, mixed with 5% of a uniform distribution to bound outliers."""
    return np.log(0.05 + 0.95 * n_tiles * probabilities)


def _compute_within_system_gain(tiles: Tiles, held_out: HeldOutCells) -> float:
    """Return the mean gain of the held-out cells' true tiles, conditional on their true systems."""
    rows, true_systems = np.arange(len(held_out.rows)), tiles.coordinate_system_indices[held_out.true_tiles]
    tile_probabilities = held_out.probabilities[rows, held_out.true_tiles]
    system_probabilities = tiles.sum_by_system(held_out.probabilities)[rows, true_systems]
    n_tiles = np.bincount(tiles.coordinate_system_indices)[true_systems]
    return float(_compute_gains(tile_probabilities / system_probabilities, n_tiles).mean())


def _compute_overlap_gains(
    forward: _CrossPrediction, backward: _CrossPrediction, transform: RigidTransform
) -> np.ndarray | None:
    """Return the gains of both systems' cells in the overlap, or None if the overlap is too small."""
    forward_gains = forward.compute_inside_gains(transform)
    backward_gains = backward.compute_inside_gains(transform.invert())
    overlap_fraction = max(len(forward_gains) / len(forward), len(backward_gains) / len(backward))
    if overlap_fraction < MIN_OVERLAP_FRACTION or min(len(forward_gains), len(backward_gains)) < MIN_OVERLAP_CELLS:
        return None
    return np.concatenate([forward_gains, backward_gains])


def _list_candidate_pairs(
    tiles: Tiles, probabilities_by_system: list[np.ndarray], may_overlap: np.ndarray | None
) -> list[tuple[int, int]]:
    """Pair each system with the other systems in which its cells are most probable. Each pair is listed once."""
    pairs = set()
    for system, probabilities in enumerate(probabilities_by_system):
        ranking = np.argsort(-tiles.sum_by_system(probabilities).mean(axis=0)).tolist()
        other_systems = [
            other_system
            for other_system in ranking
            if other_system != system and (may_overlap is None or may_overlap[system, other_system])
        ]
        pairs |= {
            (min(system, other_system), max(system, other_system))
            for other_system in other_systems[:MAX_CANDIDATES_PER_SYSTEM]
        }
    return sorted(pairs)


def _register_coarsely(forward: _CrossPrediction, backward: _CrossPrediction, subsets: np.ndarray) -> RigidTransform:
    """Estimate the forward transform by RANSAC on `subsets` of the confident cells, then by EM on all cells."""
    forward_positions, forward_matches = forward.get_confident_matches()
    backward_positions, backward_matches = backward.get_confident_matches()
    source, target = np.vstack([forward_positions, backward_matches]), np.vstack([forward_matches, backward_positions])
    candidates = RigidTransform.fit(source[subsets], target[subsets])
    scores = np.nansum(forward.compute_gains(candidates, forward.confident_rows), axis=1)
    scores += np.nansum(backward.compute_gains(candidates.invert(), backward.confident_rows), axis=1)
    transform = candidates[scores.argmax()]
    for bandwidth in EM_BANDWIDTHS:
        forward_matches, forward_weights = forward.compute_soft_matches(transform, bandwidth)
        backward_matches, backward_weights = backward.compute_soft_matches(transform.invert(), bandwidth)
        source = np.vstack([forward.positions, backward_matches])
        target = np.vstack([forward_matches, backward.positions])
        transform = RigidTransform.fit(source, target, np.concatenate([forward_weights, backward_weights]))
    return transform
