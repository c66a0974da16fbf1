"""The arrangement of sections on one plane, and spatial queries on it."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.path import Path

from nichelens.dashboard.maps.facet_arrangement import align_facet_grid
from nichelens.data.core.manifest import SectionOrientation
from tests.maps.builders import build_grid, simulate_positions

CELLS_PER_SECTION = 20


def get_points_by_cell(grid):
    return np.column_stack([grid.x, grid.y])[np.argsort(grid.cell_indices)]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 30), st.floats(1e-2, 1e5), st.booleans(), st.integers(0, 359), st.booleans())
def test_facets_preserve_distances_and_do_not_overlap(n_sections, scale, y_down, degrees, is_flipped):
    rng, section_codes = np.random.default_rng(n_sections), np.repeat(np.arange(n_sections), CELLS_PER_SECTION)
    positions = scale * (rng.random((len(section_codes), 2)) + 1000 * rng.random((n_sections, 2))[section_codes])
    orientation = {"s0": SectionOrientation(is_flipped=is_flipped, rotation_degrees=degrees)}
    grid = build_grid(positions, section_codes, y_down=y_down, orientation=orientation)

    points = get_points_by_cell(grid).reshape(n_sections, CELLS_PER_SECTION, 2)
    expected_distances = np.linalg.norm(np.diff(positions.reshape(points.shape), axis=1), axis=2)
    np.testing.assert_allclose(np.linalg.norm(np.diff(points, axis=1), axis=2), expected_distances, atol=1e-4 * scale)
    minima, maxima = points.min(axis=1), points.max(axis=1)
    is_overlapping = ((minima[:, None] <= maxima) & (maxima[:, None] >= minima)).all(axis=2)
    assert is_overlapping.sum() == n_sections  # each facet overlaps only itself
    assert len(grid.find_points_in_viewport(grid.viewport)) == len(positions)


def test_polygon_query_matches_matplotlib_and_skips_cells_without_position():
    positions = simulate_positions(200_000)
    positions[:100] = np.nan
    grid, polygon = build_grid(positions), np.array([[10, 10], [50, 30], [90, 5], [70, 50], [95, 90], [20, 70.0]])
    actual = grid.find_cells_in_polygon(grid.facets[0].to_plane(polygon))
    expected = np.flatnonzero(Path(polygon).contains_points(positions))
    assert len(np.setxor1d(actual, expected)) <= 2  # float32 rounding on an edge


def test_aligned_grid_uses_transform_and_plane_id_of_target():
    positions = simulate_positions(1000)
    target = build_grid(positions, orientation={"s0": SectionOrientation(rotation_degrees=90)})
    aligned = align_facet_grid(build_grid(positions[:10]), target)
    np.testing.assert_allclose(get_points_by_cell(aligned), get_points_by_cell(target)[:10], atol=1e-3)
    assert aligned.plane_id == target.plane_id


def test_titles_of_the_first_row_fit_above_many_facets():
    section_codes = np.repeat(np.arange(120), CELLS_PER_SECTION)
    grid = build_grid(simulate_positions(len(section_codes)), section_codes)
    _, _, bottom, top = grid.viewport
    margin_fraction = (top - max(facet.title_position[1] for facet in grid.facets)) / (top - bottom)
    assert margin_fraction * 450 > 13  # one line of text, in a map 450 px high
