"""The statistical test of whether two registered sections overlap."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from nichelens.models.alignment.features import ExpressionPca
from nichelens.models.remap.registration.nearest_points import NearestPointGrid
from nichelens.models.remap.registration.overlap_check import CellSample, refine_and_check_transform
from nichelens.models.remap.registration.stitching import RigidTransform
from tests.remap.synthetic_tissue import TISSUE_WIDTH_UM, add_foci, simulate_cells


def register_arrays(section_counts, section_positions, seed=0, *, translation=(0.0, 0.0)):
    """Refine an initial `translation` between two sections. Return None if the overlap test rejects it."""
    rng, section_counts = np.random.default_rng(seed), [np.asarray(counts, np.float32) for counts in section_counts]
    pca = ExpressionPca.fit(np.vstack(section_counts), rng)
    source, target = (
        CellSample(positions, pca.whiten_partially(pca.transform(counts)))
        for counts, positions in zip(section_counts, section_positions, strict=True)
    )
    initial_transform = RigidTransform(np.eye(2), np.array(translation))
    return refine_and_check_transform(source, target, initial_transform, np.ptp(section_positions[0]) / 15, rng)


def register_sections(source, target, seed=0, *, translation=(0.0, 0.0)):
    counts, positions = (source.counts, target.counts), (source.positions, target.positions)
    return register_arrays(counts, positions, seed, translation=translation)


def test_true_overlap_is_accepted_and_registered():
    source, target = (add_foci(simulate_cells(800, seed), 0) for seed in (1, 2))
    transform = register_sections(source, target, translation=(15, -10))
    errors = np.linalg.norm(transform.apply(source.positions) - source.positions, axis=1)
    assert errors.mean() < 0.02 * TISSUE_WIDTH_UM


def test_cells_imaged_twice_are_accepted_without_fine_structure():
    source = simulate_cells(300, 1)
    target = source.with_counts(np.random.default_rng(0).binomial(source.counts, 0.6))
    assert register_sections(source, target, translation=(5, 5)) is not None


@pytest.mark.parametrize("seed", range(3))
def test_sections_with_equal_anatomy_and_different_foci_are_rejected(seed):
    source, target = (add_foci(simulate_cells(500, section_seed), section_seed) for section_seed in (seed, seed + 10))
    assert register_sections(source, target, seed) is None


@pytest.mark.parametrize("seed", range(3))
def test_random_noise_is_rejected(seed):
    rng = np.random.default_rng(seed)
    assert register_arrays(rng.poisson(3, (2, 200, 60)), rng.uniform(0, TISSUE_WIDTH_UM, (2, 200, 2)), seed) is None


def test_adjacent_bands_of_real_tissue_are_rejected_when_translated_to_overlap(shared_data):
    import anndata

    embryo = anndata.read_h5ad(shared_data / "seqfish_embryo_2planes.h5ad")
    embryo = embryo[np.random.default_rng(0).permutation(embryo.n_obs)[:5000]]
    counts, positions = embryo.X.toarray(), np.asarray(embryo.obsm["spatial"])
    band_edges = np.quantile(positions[:, 0], [0.25, 0.5, 0.75])
    band_masks = [np.searchsorted(band_edges, positions[:, 0]) == band_index for band_index in (1, 2)]
    band_counts, band_positions = [counts[mask] for mask in band_masks], [positions[mask] for mask in band_masks]
    assert register_arrays(band_counts, band_positions, translation=((band_edges[1] - band_edges[0]) / 3, 0)) is None


@pytest.mark.parametrize(("n_points", "n_axes", "radius"), [(1, 2, 1.0), (500, 2, 0.2), (500, 3, 0.5), (500, 2, 0.004)])
def test_grid_finds_the_nearest_points_of_a_kd_tree(n_points, n_axes, radius):
    rng = np.random.default_rng(0)
    points, queries = rng.normal(1000, 1, (n_points, n_axes)), rng.normal(1000, 2, (4, 5000, n_axes))
    distances, expected_indices = KDTree(points).query(queries, distance_upper_bound=radius)
    assert np.isfinite(distances).any()
    actual_indices = NearestPointGrid(points, radius).find_nearest(queries)
    np.testing.assert_array_equal(actual_indices, np.where(np.isfinite(distances), expected_indices, -1))
