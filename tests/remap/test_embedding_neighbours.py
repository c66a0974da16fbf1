"""The neighbour search of pair-distance layouts agrees with an exact search."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.models.remap.model.embedding_neighbours import find_embedding_neighbours
from nichelens.models.remap.model.selection import find_smallest


def search_table(points, specimen_codes, k):
    indices, distances = np.full((len(points), k), -2), np.full((len(points), k), np.nan)
    for block in find_embedding_neighbours(points, build_groups_from_codes(specimen_codes), k):
        indices[block.cells], distances[block.cells] = block.indices, block.distances
    return indices, distances


def test_search_is_exact_within_small_specimens_and_pads_missing_neighbours():
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.repeat([0, 1, 2, 3], [1, 17, 33, 700]))
    points = 1000 + rng.normal(size=(len(codes), 8))
    indices, distances = search_table(points, codes, 20)
    for code in range(4):
        cells = np.flatnonzero(codes == code)
        expected_distances, expected_rows = KDTree(points[cells]).query(points[cells], 21)
        np.testing.assert_allclose(distances[cells], expected_distances[:, 1:], rtol=1e-4)
        assert (indices[cells] == np.append(cells, -1)[expected_rows[:, 1:]]).mean() > 0.999


def test_search_finds_most_neighbours_in_a_large_specimen_and_all_in_a_small_cluster():
    rng = np.random.default_rng(0)
    points = np.vstack([1 + 0.01 * rng.normal(size=(30, 8)), rng.normal(size=(12_000, 8))])
    indices, _ = search_table(points, np.zeros(len(points), int), 29)
    assert (indices[:30] < 30).all()
    expected_indices = KDTree(points).query(points[::40], 30)[1][:, 1:]
    assert (indices[::40, :, None] == expected_indices[:, None]).any(axis=2).mean() > 0.95


def test_cells_at_one_point_are_neighbours_of_each_other_but_not_of_themselves():
    indices, distances = search_table(np.ones((300, 8)), np.zeros(300, int), 10)
    assert (indices >= 0).all()
    assert (indices != np.arange(300)[:, None]).all()
    assert not distances.any()


@pytest.mark.parametrize(("k", "n_columns"), [(1, 1), (1, 500), (7, 500), (500, 500), (3, 5000), (100, 4100)])
@pytest.mark.parametrize("n_decimals", [1, 7])
def test_smallest_values_equal_those_of_a_sort(k, n_columns, n_decimals):
    values = np.random.default_rng(0).normal(size=(40, n_columns)).round(n_decimals).astype(np.float32)
    columns, smallest_values = find_smallest(values, k)
    np.testing.assert_array_equal(smallest_values, np.sort(values, axis=1)[:, :k])
    np.testing.assert_array_equal(np.take_along_axis(values, columns, axis=1), smallest_values)
    assert (np.diff(np.sort(columns, axis=1)) > 0).all()


def test_smallest_values_are_found_in_a_full_block_of_ties():
    values, expected_columns = np.zeros((4096, 390), np.float32), np.arange(4096) % 390
    values[np.arange(4096), expected_columns] = -1
    np.testing.assert_array_equal(find_smallest(values, 48)[0][:, 0], expected_columns)
