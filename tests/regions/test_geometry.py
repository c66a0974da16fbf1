"""Outlines and distances, against planted shapes and against shapely's and SciPy's own computations."""

import numpy as np
import pytest
import shapely
from scipy.spatial.distance import cdist

from nichelens.data.core.groups import Groups
from nichelens.data.core.layouts import Layout
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.regions.distances import (
    assign_bands,
    compute_boundary_distances,
    compute_nearest_distances,
    get_default_margin,
    locate_cells,
)
from nichelens.models.analysis.regions.outlining import find_outlines, resolve_settings
from nichelens.models.analysis.regions.tissue import Tissue
from tests.regions.studies import NEST_CENTRES, NEST_RADII, compute_true_distances

POINTS = np.random.default_rng(0).uniform(0, 600, (3600, 2))  # with a spacing of 10


def build_tissue(points=POINTS, codes=None):
    planes = Groups.from_single_group(len(points)) if codes is None else Groups(codes, ("all", "other"))
    return Tissue(f"{hash(points.tobytes())}{planes.fingerprint}", points, planes)


def outline_members(is_member, points=POINTS, is_labelled=None):
    tissue, is_labelled = build_tissue(points), np.ones(len(points), bool) if is_labelled is None else is_labelled
    settings = resolve_settings(tissue, is_member, is_labelled, smoothing=None, min_fraction=None, min_cells=10)
    return find_outlines(tissue, is_member, is_labelled, settings, Progress())["all"]


@pytest.mark.parametrize(("scale", "labelled_fraction"), [(1, 1), (0.001, 1), (37, 1), (1, 0.6)])
def test_outlines_recover_impure_nests_among_scattered_cells(scale, labelled_fraction):
    rng = np.random.default_rng(1)
    is_labelled = rng.random(len(POINTS)) < labelled_fraction
    is_member = is_labelled & (rng.random(len(POINTS)) < np.where(compute_true_distances(POINTS) < 0, 0.85, 0.02))
    polygons = outline_members(is_member, POINTS * scale, is_labelled)
    actual = shapely.union_all(polygons)
    expected = shapely.union_all(shapely.buffer(shapely.points(NEST_CENTRES * scale), NEST_RADII * scale))
    assert len(polygons) == 2
    assert actual.intersection(expected).area / actual.union(expected).area > 0.8


@pytest.mark.parametrize("fraction", [0.02, 0.1, 0.2])
def test_randomly_scattered_cells_give_no_outline(fraction):
    assert len(outline_members(np.random.default_rng(2).random(len(POINTS)) < fraction)) == 0


def test_outline_follows_a_vessel_that_is_one_cell_wide():
    vessel = np.column_stack([np.arange(100, 500, 7.0), np.full(58, 300.0)])
    points = np.vstack([POINTS[np.abs(POINTS[:, 1] - 300) > 5], vessel])
    polygons = outline_members(np.arange(len(points)) >= len(points) - 58, points)
    assert shapely.contains_xy(shapely.union_all(polygons), *vessel.T).mean() > 0.8
    assert shapely.area(polygons).sum() < 400 * 40


@pytest.mark.parametrize(("is_lumen_empty", "expected_hole_count"), [(True, 0), (False, 1)])
def test_empty_lumen_is_filled_and_enclosed_tissue_is_a_hole(is_lumen_empty, expected_hole_count):
    radii = np.linalg.norm(POINTS - 300, axis=1)
    is_present = (radii > 70) | (not is_lumen_empty)
    (polygon,) = outline_members(((radii > 70) & (radii < 140))[is_present], POINTS[is_present])
    assert len(polygon.interiors) == expected_hole_count


def test_distant_pieces_of_tissue_are_outlined_without_the_space_between_them():
    is_member = np.tile(compute_true_distances(POINTS) < 0, 2)
    assert len(outline_members(is_member, np.vstack([POINTS, POINTS + 1e8]))) == 4


@pytest.mark.parametrize("seed", range(4))
def test_signed_distances_equal_those_of_shapely(seed):
    rng = np.random.default_rng(seed)
    polygon = shapely.convex_hull(shapely.multipoints(rng.uniform(100, 500, (25, 2))))
    polygon = polygon.difference(polygon.centroid.buffer(90, quad_segs=2))
    outlines, is_inside = {"all": shapely.get_parts(polygon)}, shapely.contains_xy(polygon, *POINTS.T)
    expected = shapely.distance(polygon.boundary, shapely.points(POINTS)) * np.where(is_inside, -1, 1)
    np.testing.assert_allclose(compute_boundary_distances(build_tissue(), outlines), expected, atol=0.25)
    assert np.array_equal(locate_cells(build_tissue(), outlines) >= 0, is_inside)


@pytest.mark.parametrize("overhang", [0, 5, 1e7])
def test_edge_of_the_tissue_is_not_a_margin(overhang):
    outlines = {"all": np.array([shapely.box(-overhang, -overhang, 300, 600 + overhang)])}
    np.testing.assert_allclose(compute_boundary_distances(build_tissue(), outlines), POINTS[:, 0] - 300, atol=0.01)


def test_section_without_a_margin_has_missing_distances():
    tissue = build_tissue(codes=np.arange(len(POINTS)) % 2)
    distances = compute_boundary_distances(tissue, {"all": np.array([shapely.box(200, 200, 400, 400)])})
    assert np.array_equal(np.isnan(distances), tissue.planes.codes == 1)
    assert np.isnan(compute_boundary_distances(tissue, {"all": np.array([shapely.box(-9, -9, 700, 700)])})).all()


@pytest.mark.parametrize("dimension_count", [2, 3])
def test_nearest_distances_exclude_the_cell_itself_and_other_sections(dimension_count):
    rng = np.random.default_rng(3)
    positions, systems = rng.random((200, dimension_count)), Groups(np.arange(200) // 50, tuple("abcd"))
    is_target = (rng.random(200) < 0.2) & (systems.codes < 2)
    is_target[100], positions[7] = True, np.nan  # the only target of its section, and a cell without a position
    is_candidate = is_target & (systems.codes == systems.codes[:, None]) & ~np.eye(200, dtype=bool)
    expected = np.fmin.reduce(np.where(is_candidate, cdist(positions, positions), np.nan), axis=1)
    layout = Layout("measured", positions, systems, systems, None, False, "")
    np.testing.assert_allclose(compute_nearest_distances(layout, is_target), expected, rtol=1e-5)
    assert np.isnan(expected[[7, 100, *range(150, 200)]]).all()


def test_bands_include_their_upper_edge():
    bands = assign_bands(np.array([-51, -50, 0, 1e-9, 50, 51, np.nan]), (-50, 0, 50), "µm")
    assert bands.codes.tolist() == [0, 0, 1, 2, 2, 3, -1]
    assert bands.names == ("Core", "Inner margin", "Outer margin", "Distant")
    assert assign_bands(np.zeros(1), (10, 1000), "µm").names == ("Up to 10 µm", "10 to 1,000 µm", "Over 1,000 µm")


@pytest.mark.parametrize(("scale", "unit", "expected"), [(1, "µm", 50), (10, "µm", 500), (0.01, None, 0.5)])
def test_default_margin_follows_the_spacing_of_spots_and_unknown_units(scale, unit, expected):
    assert get_default_margin(build_tissue(POINTS * scale), unit) == expected
