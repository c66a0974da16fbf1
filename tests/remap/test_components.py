"""REMAP's numerical components, compared with direct computations and with simulated ground truth."""

from itertools import starmap

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.cluster.vq import kmeans2
from scipy.spatial.distance import cdist, pdist

from nichelens.data.core.groups import Groups
from nichelens.data.runtime.progress import Progress
from nichelens.models.nn.device import fixed_seed
from nichelens.models.nn.mlp import Dropout
from nichelens.models.remap.inputs.covariance import compute_reduced_covariance, find_neighbour_indices
from nichelens.models.remap.inputs.reference import SpatialReference
from nichelens.models.remap.model.calibration import Calibration
from nichelens.models.remap.model.distance_embedding import DistanceEmbedding
from nichelens.models.remap.model.mds import LandmarkMds
from nichelens.models.remap.model.tiles import Tiles
from nichelens.models.remap.paper.harmony import Harmony
from nichelens.models.remap.paper.pair_distance import GRID_SIZE, compute_section_weights, subsample_on_grid
from nichelens.models.remap.registration import overlaps
from nichelens.models.remap.registration.stitching import Overlap, RigidTransform, Stitching
from nichelens.models.stats import dense_pca
from nichelens.models.stats.categorical import sample_categorical, softmax
from nichelens.models.stats.kmeans import KMEANS_ITERATIONS, fit_kmeans

HYPOTHESIS_SETTINGS = settings(max_examples=20, deadline=None, derandomize=True)
SEEDS = st.integers(0, 2**31)


@pytest.mark.parametrize("offset", [0, 1e7])
def test_kmeans_matches_scipy_and_consumes_same_random_stream(offset):
    points = np.random.default_rng(0).normal(offset, 1, (500, 2))
    rng, scipy_rng = np.random.default_rng(1), np.random.default_rng(1)
    centres, labels = fit_kmeans(points, 20, rng)
    scipy_rng.standard_normal(2)  # the random projection that counts the distinct points
    expected_centres, expected_labels = kmeans2(points, 20, iter=KMEANS_ITERATIONS, minit="++", rng=scipy_rng)
    np.testing.assert_array_equal(centres, expected_centres)
    np.testing.assert_array_equal(labels, expected_labels)
    assert rng.random() == scipy_rng.random()


@pytest.mark.parametrize("max_gram_size", [10, 1500])
@pytest.mark.parametrize("shape", [(200, 30), (30, 200), (4, 9), (9, 4), (1, 3)])
def test_pca_matches_singular_value_decomposition(monkeypatch, shape, max_gram_size):
    monkeypatch.setattr(dense_pca, "MAX_GRAM_SIZE", max_gram_size)
    rng = np.random.default_rng(0)
    points = (5 + rng.normal(size=shape) * 0.8 ** np.arange(shape[1])).astype("f4")
    axes, variance = dense_pca.fit_pca(points, 6, rng)
    expected_variance = np.linalg.svdvals(points - points.mean(axis=0))[:6] ** 2 / len(points)
    assert axes.dtype == np.float32
    np.testing.assert_allclose(axes.T @ axes, np.eye(len(expected_variance)), atol=1e-4)
    np.testing.assert_allclose(variance, expected_variance, atol=1e-4)
    np.testing.assert_allclose((points @ axes).var(axis=0), expected_variance, atol=1e-4)


@pytest.mark.parametrize("max_gram_size", [10, 1500])
@pytest.mark.parametrize("rank", [0, 2])
def test_pca_of_rank_deficient_points_has_orthonormal_axes(monkeypatch, rank, max_gram_size):
    monkeypatch.setattr(dense_pca, "MAX_GRAM_SIZE", max_gram_size)
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(20, rank)) @ rng.normal(size=(rank, 40))).astype("f4")
    axes, variance = dense_pca.fit_pca(points, 5, rng)
    np.testing.assert_allclose(axes.T @ axes, np.eye(5), atol=1e-4)
    assert (variance > 1e-3).sum() == rank


def test_reduced_covariance_matches_direct_computation():
    rng = np.random.default_rng(0)
    values, positions, system_codes = rng.normal(size=(90, 4)).astype("f4"), rng.random((90, 2)), np.arange(90) % 2
    values -= values.mean(axis=0)
    # The large offsets exclude the cell itself and the cells of the other coordinate system.
    distances = cdist(positions, positions) + 9 * (system_codes != system_codes[:, None]) + 9 * np.eye(90)
    expected = [
        (values[row_indices].T @ values[row_indices] / 7)[np.tril_indices(4)]
        for row_indices in distances.argsort(axis=1)[:, :7]
    ]
    neighbour_indices = find_neighbour_indices(positions, Groups(system_codes, ("a", "b")), 7)
    scores, axes = compute_reduced_covariance(values, neighbour_indices, max_components=10, rng=rng)
    np.testing.assert_allclose(scores @ axes.T, expected, atol=1e-4)
    scores, _ = compute_reduced_covariance(values, neighbour_indices, max_components=10, variance_fraction=0.8, rng=rng)
    variance_fractions = scores.var(axis=0) / np.var(expected, 0).sum()
    assert variance_fractions[:-1].sum() < 0.8 <= variance_fractions.sum()


@pytest.mark.parametrize("is_informative", [True, False])
def test_calibration_recovers_temperature_and_refines_only_with_informative_covariance(is_informative):
    rng = np.random.default_rng(0)
    logits, tile_covariance = rng.normal(0, 2, (2000, 20)).astype("f4"), rng.normal(size=(20, 4)).astype("f4")
    true_tile_indices = sample_categorical(softmax(logits), 1, rng)[0]
    covariance = (is_informative * tile_covariance[true_tile_indices] + rng.normal(size=(2000, 4))).astype("f4")
    calibration = Calibration.fit(np.hstack([4 * logits, covariance]), true_tile_indices, tile_covariance)
    assert calibration.weights[0] == pytest.approx(0.25, rel=0.1)
    assert (calibration.n_refinement_rounds > 0) == is_informative


@HYPOTHESIS_SETTINGS
@given(SEEDS, st.sampled_from([2, 3]), st.permutations([(0, 2), (3, 1), (2, 1)]))
def test_stitching_inverts_rigid_transforms_in_any_order(seed, n_axes, system_pairs):
    rng = np.random.default_rng(seed)
    points, system_codes = rng.normal(size=(40, n_axes)), np.arange(40) % 4
    transformed_points = np.stack(
        [points @ np.linalg.qr(rng.normal(size=(n_axes,) * 2))[0] + rng.normal(size=n_axes) for _ in range(4)]
    )
    known_overlaps = [
        Overlap(source, target, RigidTransform.fit(transformed_points[source], transformed_points[target]), 1.0)
        for source, target in system_pairs
    ]
    reference = SpatialReference(
        None, transformed_points[system_codes, np.arange(40)], Groups(system_codes, tuple("abcd"))
    )
    stitched_reference = Stitching.from_overlaps(known_overlaps, 4, n_axes).transform_reference(reference)
    assert len(stitched_reference.coordinate_systems) == 1
    np.testing.assert_allclose(stitched_reference.positions, transformed_points[0], atol=1e-8)


@HYPOTHESIS_SETTINGS
@given(SEEDS, st.sampled_from([2, 3]))
def test_batch_of_rigid_transforms_is_recovered_and_inverted(seed, n_axes):
    rng = np.random.default_rng(seed)
    points, rotations = rng.normal(size=(8, n_axes)), np.linalg.qr(rng.normal(size=(5, n_axes, n_axes)))[0]
    expected = points @ rotations + rng.normal(size=(5, 1, n_axes))
    transforms = RigidTransform.fit(np.broadcast_to(points, expected.shape), expected)
    np.testing.assert_allclose(transforms.apply(points), expected, atol=1e-8)
    np.testing.assert_allclose(transforms.invert()[3].apply(expected[3]), points, atol=1e-8)


def test_overlap_is_tested_only_while_its_systems_are_unconnected(monkeypatch):
    tested_pairs = []

    def check_transform(source, target, transform, max_error, rng):
        tested_pairs.append((source, target))
        return None if (source, target) == (0, 1) else transform

    monkeypatch.setattr(overlaps, "refine_and_check_transform", check_transform)
    scores = {(0, 3): 1.0, (0, 1): 5.0, (1, 3): 2.0, (1, 2): 4.0, (2, 3): 3.0, (0, 2): 0.5}
    identity = RigidTransform(np.eye(2), np.zeros(2))
    coarse_overlaps = [Overlap(*pair, identity, score) for pair, score in scores.items()]
    speculated = overlaps._confirm_overlaps(coarse_overlaps, int, 1.0, np.random.default_rng(0), Progress())
    tested_pairs.clear()
    monkeypatch.setattr(overlaps, "prefetch_map", starmap)  # without threads, no pair is tested speculatively
    confirmed = overlaps._confirm_overlaps(coarse_overlaps, int, 1.0, np.random.default_rng(0), Progress())
    assert [overlap.systems for overlap in speculated] == [overlap.systems for overlap in confirmed]
    assert tested_pairs == [(0, 1), (1, 2), (2, 3), (0, 3)]
    assert [(overlap.source_system, overlap.target_system) for overlap in confirmed] == tested_pairs[1:]


@pytest.mark.parametrize("n_coordinate_systems", [1, 12])
def test_embedding_sample_variance_is_independent_of_system_count(n_coordinate_systems):
    rng = np.random.default_rng(0)
    grid = np.indices((10, 10)).reshape(2, -1).T.astype(float)
    tiles = Tiles(np.tile(grid, (n_coordinate_systems, 1)), np.repeat(np.arange(n_coordinate_systems), 100), 1.0)
    grid_probabilities = softmax(-cdist(rng.uniform(0, 9, (500, 2)), grid, "sqeuclidean") / 8)
    probabilities = np.tile(grid_probabilities / n_coordinate_systems, n_coordinate_systems).astype("f4")
    means, samples = DistanceEmbedding.fit(tiles, probabilities, rng).embed_cells(probabilities, 4, rng)
    expected = (grid_probabilities * cdist(grid_probabilities @ grid, grid, "sqeuclidean")).sum(axis=1).mean()
    assert ((samples - means) ** 2).sum(axis=2).mean() == pytest.approx(expected, rel=0.1)


@HYPOTHESIS_SETTINGS
@given(SEEDS)
def test_landmark_mds_preserves_planar_distances(seed):
    points = np.random.default_rng(seed).normal(size=(80, 2))
    landmark_distances = cdist(points, points[:20]).astype("f4")
    coordinates = LandmarkMds.fit(landmark_distances[:20], 2).transform(landmark_distances)
    np.testing.assert_allclose(pdist(coordinates), pdist(points), atol=0.05)


def test_harmony_removes_batch_shift_and_preserves_type_means():
    rng = np.random.default_rng(0)
    type_means, batch_shift = 5 * np.eye(8, dtype="f4")[:3], 1.5 * np.eye(8, dtype="f4")[5]
    query_type_codes = rng.choice(3, 900, p=[0.5, 0.3, 0.2])
    reference, query = (
        type_means[cell_types] + rng.normal(0, 0.5, (900, 8)).astype("f4")
        for cell_types in (np.arange(900) % 3, query_type_codes)
    )
    query += batch_shift
    corrected_query = query - Harmony.fit(reference, query, rng).compute_correction(query)
    corrected_means = [corrected_query[query_type_codes == code].mean(axis=0) for code in range(3)]
    np.testing.assert_allclose(corrected_means, type_means, atol=0.35)


def test_section_weights_equal_query_composition():
    rng = np.random.default_rng(0)
    sections = [rng.normal(mean, 1, (n_cells, 3)) for mean, n_cells in ((0, 100), (20, 300), (40, 200))]
    query = rng.normal(np.repeat([0, 20], [75, 25])[:, None], 1, (100, 3))
    np.testing.assert_allclose(compute_section_weights(sections, query), [0.75, 0.25, 0])


def test_grid_subsample_selects_largest_library_size_per_bin():
    rng = np.random.default_rng(0)
    positions, library_sizes = np.vstack([rng.random((6000, 2)), [[0, 0], [1, 1]]]), rng.random(6002)
    bin_ids = np.minimum(positions * GRID_SIZE, GRID_SIZE - 1).astype(int) @ [GRID_SIZE, 1]
    assert sorted(subsample_on_grid(positions, library_sizes)) == sorted(
        pd.Series(library_sizes).groupby(bin_ids).idxmax()
    )


def test_dropout_zeroes_requested_fraction_and_preserves_mean():
    with fixed_seed(0):
        outputs = Dropout(0.25)(torch.ones(20_001, 8))
    np.testing.assert_allclose((outputs == 0).float().mean(0), 0.25, atol=0.015)
    assert outputs.mean() == pytest.approx(1, abs=0.01)
