"""Discs, shapes and boundaries: their positions against shapely, their colours, and their independence of windows."""

from dataclasses import replace

import numpy as np
import pytest
import shapely

from nichelens.dashboard.maps import raster, rasterization
from nichelens.dashboard.maps.colormap import encode_groups, encode_values
from nichelens.dashboard.maps.facet_arrangement import FacetSpec
from nichelens.dashboard.maps.layers import BoundaryLayer, CellLayer, CellShapes
from nichelens.dashboard.maps.raster import FADED_ALPHA
from nichelens.dashboard.maps.rasterization import composite_layers, find_cell_at, rasterize_layer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.data.core.cell_masks import PassMask
from nichelens.data.core.groups import Groups
from nichelens.data.core.manifest import SectionOrientation
from nichelens.data.core.palette import parse_hex_colour
from nichelens.data.imaging.affine import build_affine, transform_points
from nichelens.data.runtime.hashing import generate_id
from tests.imaging.outline_builders import place_outlines, simulate_rings, write_outline_store
from tests.maps.builders import build_grid

N_CELLS = 144
CENTRES = np.indices((12, 12)).reshape(2, -1).T * 14.0
RINGS = simulate_rings(CENTRES, 6)  # they do not touch
CELL_WITHOUT_OUTLINE = 77
TRANSFORM = build_affine(1.5, (300, -40))
GROUPS = Groups(np.arange(N_CELLS) % 5, tuple("abcde"))
ENCODING = encode_groups("type", GROUPS)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    directory, cells = tmp_path_factory.mktemp("outlines") / "store", np.delete(range(N_CELLS), CELL_WITHOUT_OUTLINE)
    write_outline_store(directory, [RINGS[cell] for cell in cells], cells, N_CELLS)
    return CellShapes((place_outlines(directory, TRANSFORM),), None)


def build_map(*layers, cells=slice(None), **options):
    positions = transform_points(TRANSFORM, CENTRES)[cells]
    return MapSpec("", FacetSpec(generate_id(), positions, Groups.from_single_group(len(positions)), **options), layers)


def build_window(centre, units_per_px, size=96, pixel_ratio=1):
    (x, y), half_side = centre, size * units_per_px / pixel_ratio / 2
    return RasterWindow((x - half_side, x + half_side, y - half_side, y + half_side), size, size, pixel_ratio)


def read_pixels(grid, layer, window):
    return np.array(rasterize_layer(grid, layer, window).convert("RGBA")).astype(int)


def to_plane(grid, points, facet_index=0):
    return transform_points(grid.facets[facet_index].matrix @ TRANSFORM, points)


def read_colour(spec, point, units_per_px=0.3):
    return read_pixels(spec.grid, spec.layers[0], build_window(point, units_per_px, size=1))[0, 0].tolist()


def get_colour(encoding, cell, alpha=255):
    return [*parse_hex_colour(encoding.palette[encoding.palette_indices[cell]]), alpha]


@pytest.mark.parametrize("kind", ["values", "dense", "huge discs", "rings", "filled", "outlined", "boundaries"])
@pytest.mark.parametrize("pixel_ratio", [1, 2])
def test_picture_does_not_depend_on_windows(shapes, monkeypatch, kind, pixel_ratio):
    rng, highlight = np.random.default_rng(0), GROUPS.codes < 2
    grid, units_per_px = build_map(split=Groups(np.arange(N_CELLS) // 72, ("x", "y"))).grid, 1.3
    if kind in ("values", "dense"):  # a lattice, whose points lie on the edges of pixels, and many to a point
        monkeypatch.setattr(raster, "MAX_SUPERSAMPLED_CELLS", 0 if kind == "dense" else 10**6)
        grid, units_per_px = build_grid(rng.integers(0, 101, (20_000, 2)).astype(float)), 2 / 3
        layer = CellLayer(encode_values("", rng.random(20_000)), rng.random(20_000) < 0.7, point_size=2)
    elif kind == "huge discs":
        layer = CellLayer(ENCODING, highlight, point_size=9)
    elif kind == "rings":
        layer = CellLayer(ENCODING, highlight, point_size=1.5, is_hollow=True)
    elif kind == "boundaries":
        layer = BoundaryLayer(shapes.placements, None, "#ff0000")
    else:
        layer = CellLayer(ENCODING, highlight, shapes=replace(shapes, is_filled=kind == "filled"))
    window = build_window((0, 0), units_per_px, 180, pixel_ratio)
    expected, (left, _, _, top), step = read_pixels(grid, layer, window), window.viewport, window.units_per_pixel
    assert len(np.unique(expected.view(np.void(32)))) > 3
    for x0, x1, y0, y1 in np.sort([rng.choice(181, (2, 2), replace=False) for _ in range(12)]).reshape(-1, 4).tolist():
        viewport = left + x0 * step, left + x1 * step, top - y1 * step, top - y0 * step
        actual = read_pixels(grid, layer, RasterWindow(viewport, x1 - x0, y1 - y0, pixel_ratio))
        is_visible = expected[y0:y1, x0:x1, 3:] + actual[..., 3:] > 0
        np.testing.assert_array_equal(actual * is_visible, expected[y0:y1, x0:x1] * is_visible)
    monkeypatch.setattr(rasterization, "MAX_STRIP_PIXELS", 5000)
    np.testing.assert_array_equal(read_pixels(grid, layer, window), expected)


@pytest.mark.parametrize("units_per_px", [0.11, 0.6])
@pytest.mark.parametrize(
    "orientation", [SectionOrientation(), SectionOrientation(is_flipped=True, rotation_degrees=37)]
)
def test_alpha_is_the_area_that_a_polygon_covers(shapes, orientation, units_per_px):
    grid = build_map(y_down=True, orientation={Groups.from_single_group(1).names[0]: orientation}).grid
    window = build_window(to_plane(grid, CENTRES[40]) + 0.123, units_per_px, size=int(19.5 / units_per_px))
    polygon = shapely.Polygon(transform_points(window.matrix, to_plane(grid, RINGS[40])))
    rows, columns = np.indices((window.height, window.width))
    boxes = shapely.box(columns, rows, columns + 1, rows + 1)
    is_near = shapely.dwithin(boxes, polygon, 1.5)
    for layer, shape in (
        (CellLayer(ENCODING, shapes=shapes), polygon),
        (BoundaryLayer(shapes.placements, None, "#ffffff"), polygon.exterior.buffer(0.5)),
    ):
        alphas = (read_pixels(grid, layer, window)[..., 3] / 255)[is_near]
        assert np.abs(alphas - shapely.area(shapely.intersection(boxes[is_near], shape))).max() < 0.3
        assert alphas.sum() == pytest.approx(shape.area, rel=0.05)
        centroid = [np.average(axis[is_near] + 0.5, weights=alphas) for axis in (columns, rows)]
        assert centroid == pytest.approx(shape.centroid.coords[0], abs=0.02 if shape is polygon else 0.5)


def test_disc_is_centred_smooth_and_of_the_stated_size():
    grid, window = build_map().grid, build_window((10.77, 10.2), 0.5, size=30)
    for layer in CellLayer(ENCODING), CellLayer(ENCODING, is_over_image=True, point_size=0.5):
        alphas = read_pixels(grid, layer, window)[..., 3] / 255
        centroid = [np.average(axis + 0.5, weights=alphas) for axis in np.indices(alphas.shape)[::-1]]
        assert centroid == pytest.approx(transform_points(window.matrix, np.array([10.5, 10.5])), abs=0.05)
        radius = raster.compute_disc_radius_px(grid, layer, 0.5)
        assert alphas.sum() == pytest.approx(np.pi * radius**2, rel=0.02)
        assert ((alphas > 0) & (alphas < 1)).sum() > 2 * radius


@pytest.mark.parametrize(("units_per_px", "is_ring"), [(1.5, False), (0.5, True)])
def test_hollow_disc_becomes_a_ring_when_it_is_large(units_per_px, is_ring):
    grid, layer = build_map().grid, CellLayer(ENCODING, is_over_image=True, is_hollow=True)
    window = build_window((10.5, 10.5), units_per_px, size=int(20 / units_per_px))
    radius = raster.compute_disc_radius_px(grid, layer, units_per_px)
    expected_area = np.pi * (radius**2 - is_ring * (radius - raster.RING_WIDTH_PX) ** 2)
    assert read_pixels(grid, layer, window)[..., 3].sum() / 255 == pytest.approx(expected_area, rel=0.04)


def test_visium_spots_have_their_true_size_over_an_image():
    rows, columns = np.indices((60, 60)).reshape(2, -1)
    grid = build_grid(np.c_[100 * columns + 50 * (rows % 2), 86.6 * rows])
    layer = CellLayer(encode_values("", np.zeros(3600)), is_over_image=True)
    for units_per_px in 1, 10:
        assert 2 * raster.compute_disc_radius_px(grid, layer, units_per_px) * units_per_px == pytest.approx(55, rel=0.1)


def test_nearest_disc_wins_and_faded_discs_lie_below():
    grid, encoding = build_grid(np.array([[-1.0, 0], [1, 0]])), encode_groups("", Groups(np.arange(2), ("a", "b")))
    window = RasterWindow((-1, 1, -0.125, 0.125), 8, 1, pixel_ratio=2)
    for highlight, expected_cells in (None, [0] * 4 + [1] * 4), (np.array([False, True]), [1] * 8):
        pixels = read_pixels(grid, CellLayer(encoding, highlight, point_size=10), window)
        assert pixels[0].tolist() == [get_colour(encoding, cell) for cell in expected_cells]


def test_shapes_follow_colouring_highlight_and_filter(shapes):
    is_passing = np.arange(N_CELLS) % 3 > 0
    passing_cells = np.flatnonzero(is_passing)
    encoding, highlight = encode_values("", passing_cells.astype(float)), passing_cells % 2 > 0
    layer = CellLayer(encoding, highlight, shapes=replace(shapes, pass_mask=PassMask("mask", is_passing)))
    spec = build_map(layer, cells=is_passing)
    points = to_plane(spec.grid, CENTRES)
    for cell, imported_cell in enumerate(passing_cells):  # which include the one that remains a disc
        expected = get_colour(encoding, cell, 255 if highlight[cell] else FADED_ALPHA)
        assert read_colour(spec, points[imported_cell]) == pytest.approx(expected, abs=0 if highlight[cell] else 5)
        assert find_cell_at(spec, *points[imported_cell], 0.01) == cell
    for point in points[~is_passing]:
        assert read_colour(spec, point)[3] == 0
        assert find_cell_at(spec, *point, 0.01) is None


def test_each_facet_shows_only_its_own_cells(shapes):
    spec = build_map(CellLayer(ENCODING, shapes=shapes), split=GROUPS)
    for facet_index in 0, 3:
        alphas = [read_colour(spec, point)[3] for point in to_plane(spec.grid, CENTRES[:30], facet_index)]
        assert alphas == [255 * (code == facet_index) for code in GROUPS.codes[:30]]


def test_appearance_depends_on_the_zoom(shapes):
    grid, boundaries = build_map().grid, BoundaryLayer(shapes.placements, None, "#ffffff")
    far_window = build_window((0, 0), 4)
    discs = read_pixels(grid, CellLayer(ENCODING), far_window)
    np.testing.assert_array_equal(read_pixels(grid, CellLayer(ENCODING, shapes=shapes), far_window), discs)
    max_alphas = [read_pixels(grid, boundaries, build_window((0, 0), zoom))[..., 3].max() for zoom in (4, 2.4, 1)]
    assert max_alphas[0] == 0 < max_alphas[1] < max_alphas[2] == 255
    spec = build_map(CellLayer(ENCODING, shapes=replace(shapes, is_filled=False)))
    fill_alphas = [read_colour(spec, to_plane(spec.grid, CENTRES[40]), zoom)[3] for zoom in (1.8, 0.7, 0.2)]
    assert fill_alphas[0] > 180 > fill_alphas[1] > fill_alphas[2] == 0


def test_border_separates_touching_cells_of_one_colour(tmp_path):
    square = np.array([[0, -10], [20, -10], [20, 10], [0, 10.0]])
    write_outline_store(tmp_path / "store", [square - [20, 0], square])
    encoding = encode_groups("", Groups.from_single_group(2))
    layer = CellLayer(encoding, shapes=CellShapes((place_outlines(tmp_path / "store"),), None))
    row = read_pixels(build_grid(np.array([[-10.0, 0], [10, 0]])), layer, build_window((0, 0), 0.25, size=8))[4]
    assert row[0].tolist() == row[7].tolist() == get_colour(encoding, 0)
    assert row[3, :3].sum() == row[4, :3].sum() < 0.7 * row[0, :3].sum()


def test_pointer_hits_anywhere_within_a_polygon_or_a_disc(shapes):
    spec, disc_spec = build_map(CellLayer(ENCODING, shapes=shapes)), build_map(CellLayer(ENCODING, is_over_image=True))
    for vertex in RINGS[40]:
        inside, outside = (to_plane(spec.grid, CENTRES[40] + scale * (vertex - CENTRES[40])) for scale in (0.98, 1.02))
        assert [find_cell_at(spec, *point, 0.1) for point in (inside, outside)] == [40, None]
    x, y = to_plane(disc_spec.grid, CENTRES[40])
    assert [find_cell_at(disc_spec, x + offset, y, 0.8) for offset in (5, 9)] == [40, None]
    assert [find_cell_at(spec, value, 0, 1) for value in (np.nan, np.inf, 1e300)] == [None] * 3


def test_composite_applies_opacities_in_order():
    grid, other = build_map().grid, encode_values("", np.zeros(N_CELLS))
    layers = CellLayer(ENCODING), CellLayer(other, opacity=0.25), CellLayer(ENCODING, opacity=0)
    pixel = composite_layers(grid, layers, build_window(to_plane(grid, CENTRES[3]), 0.3, size=1)).getpixel((0, 0))
    assert pixel == pytest.approx(np.array([0.75, 0.25]) @ [get_colour(ENCODING, 3), get_colour(other, 3)], abs=1)
