"""The neighbour search and the type fractions, against a brute-force search."""

from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nichelens.data.core.groups import combine_groups
from nichelens.data.core.neighbours import search
from nichelens.data.core.neighbours.search import find_nearest_neighbours
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.spatial.neighbours import (
    NeighbourhoodSpec,
    build_neighbour_graph,
)
from nichelens.models.analysis.spatial.type_fractions import compute_type_fractions
from tests.neighbourhoods.builders import (
    build_dense_graph,
    build_groups,
    build_layout,
    encode_one_hot,
    simulate_random_cells,
)

NEIGHBOURHOODS = [
    NeighbourhoodSpec((1,)),
    NeighbourhoodSpec((3, 8, 20)),
    NeighbourhoodSpec((5.0, 12.0), "radius"),
    NeighbourhoodSpec((200.0,), "radius"),
]
POSITION_GENERATORS = {
    "uniform 2D": lambda rng, n_cells: rng.uniform(0, 100, (n_cells, 2)),
    "uniform 3D": lambda rng, n_cells: rng.uniform(0, 40, (n_cells, 3)),
    "heavy-tailed": lambda rng, n_cells: rng.standard_cauchy((n_cells, 2)) ** 3,
    "duplicates on a grid": lambda rng, n_cells: rng.integers(4, size=(n_cells, 2)) * 3.0,
    "collinear float32": lambda rng, n_cells: (rng.uniform(0, 100, (n_cells, 1)) * [1, 0]).astype(np.float32),
}


@pytest.fixture(params=[0, np.inf], ids=["compiled", "scipy"])
def search_backend(request, monkeypatch):
    monkeypatch.setattr(search, "MIN_COMPILED_NEIGHBOURS", request.param)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(2, 200), st.integers(1, 5), st.sampled_from(NEIGHBOURHOODS))
def test_graph_and_type_fractions_match_brute_force(seed, n_cells, n_sections, neighbourhood):
    layout, labels = simulate_random_cells(seed, n_cells, n_sections=n_sections)
    query_mask, mode = np.random.default_rng(seed).random(n_cells) < 0.7, neighbourhood.mode
    expected_graph = build_dense_graph(layout, neighbourhood.ring_edges[-1], mode) & query_mask[:, None]
    assert (build_neighbour_graph(layout, neighbourhood, query_mask=query_mask).toarray() == expected_graph).all()

    rings = [
        build_dense_graph(layout, outer_edge, mode, inner_edge)
        for inner_edge, outer_edge in pairwise((0, *neighbourhood.ring_edges))
    ]
    counts = np.stack([ring @ encode_one_hot(labels) for ring in rings], axis=1)
    cell_indices, fractions = compute_type_fractions(layout, labels, neighbourhood, query_mask=query_mask)
    assert list(cell_indices) == list(np.flatnonzero(query_mask & counts.any(axis=(1, 2))))
    expected_fractions = counts / np.maximum(counts.sum(axis=2, keepdims=True), 1)
    np.testing.assert_allclose(fractions, expected_fractions[cell_indices], atol=1e-6)


def test_radius_search_is_complete_in_a_dense_cluster():
    rng = np.random.default_rng(0)
    layout = build_layout(np.vstack([rng.uniform(0, 1000, (1500, 2)), rng.normal(500, 2, (100, 2))]))
    graph = build_neighbour_graph(layout, NeighbourhoodSpec((10,), "radius"))
    assert (graph.toarray() == build_dense_graph(layout, 10, "radius")).all()


@pytest.mark.usefixtures("search_backend")
def test_graph_is_averaged_over_position_samples():
    position_samples = np.random.default_rng(0).uniform(0, 100, (3, 80, 2))
    layout = build_layout(position_samples.mean(axis=0), position_samples=position_samples)
    expected = np.mean([build_dense_graph(layout, 5, positions=positions) for positions in position_samples], axis=0)
    np.testing.assert_allclose(build_neighbour_graph(layout, NeighbourhoodSpec((5,))).toarray(), expected, atol=1e-6)


def test_radius_with_too_many_neighbours_raises():
    layout = build_layout(np.random.default_rng(0).uniform(0, 1, (4200, 2)))
    with pytest.raises(NichelensError, match="radius of 40 µm holds more than 4,096 cells"):
        build_neighbour_graph(layout, NeighbourhoodSpec((40,), "radius"), query_mask=np.arange(4200) < 10)


@pytest.mark.parametrize("ring_edges", [(), (0,), (50, 15), (15, 15)])
def test_ring_edges_must_be_positive_and_increasing(ring_edges):
    with pytest.raises(NichelensError, match="above the one before"):
        NeighbourhoodSpec(ring_edges)


def test_combine_groups_treats_a_missing_code_as_a_group():
    codes = combine_groups(build_groups([0, 0, 1, 1, 0]), None, build_groups([-1, 0, -1, 90, 0]))
    assert list(codes) == [0, 1, 2, 3, 1]


@pytest.mark.usefixtures("search_backend")
def test_radius_includes_grid_points_at_exactly_that_distance():
    layout, centre_index = build_layout(8.0 * np.argwhere(np.ones((9, 9)))), 40
    graphs = [build_neighbour_graph(layout, NeighbourhoodSpec((radius,), "radius")) for radius in (8, 16)]
    assert [graph[[centre_index]].nnz for graph in graphs] == [4, 12]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(POSITION_GENERATORS)),
    st.integers(1, 1500),
    st.sampled_from([1, 15, 200]),
    st.sampled_from([5, np.inf]),
)
def test_compiled_search_matches_scipy(distribution, n_cells, k, radius):
    rng = np.random.default_rng(n_cells)
    positions, sections = POSITION_GENERATORS[distribution](rng, n_cells), build_groups(rng.integers(-1, 2, n_cells))
    positions[rng.random(n_cells) < 0.05] = np.nan
    query_mask = rng.random(n_cells) < 0.8
    scipy_distances, compiled_distances = np.zeros((2, n_cells, k))
    for block in find_nearest_neighbours(positions, sections, k, query_mask=query_mask, radius=radius):
        scipy_distances[block.cells] = block.distances
    with patch.object(search, "MIN_COMPILED_NEIGHBOURS", 0):
        compiled_blocks = list(find_nearest_neighbours(positions, sections, k, query_mask=query_mask, radius=radius))
    # Ties make the indices ambiguous, so they are checked against the distances and not against SciPy's indices.
    for block in compiled_blocks:
        compiled_distances[block.cells] = block.distances
        rows, ranks = np.nonzero(block.indices >= 0)
        centre_indices, neighbour_indices = block.cells[rows], block.indices[rows, ranks]
        assert len({*zip(centre_indices, neighbour_indices, strict=True)}) == np.isfinite(block.distances).sum()
        assert (
            (centre_indices != neighbour_indices)
            & (sections.codes[centre_indices] == sections.codes[neighbour_indices])
        ).all()
        expected_distances = np.linalg.norm(positions[centre_indices] - positions[neighbour_indices], axis=1)
        np.testing.assert_allclose(block.distances[rows, ranks], expected_distances, rtol=1e-5)
    np.testing.assert_allclose(compiled_distances, scipy_distances, rtol=1e-6)
