"""The outline store and its spatial index, against shapely and full scans."""

import numpy as np
import pytest
import shapely

from nichelens.data.imaging import outlines
from nichelens.data.imaging.outlines import open_outlines
from nichelens.data.runtime.errors import NichelensError
from tests.imaging.outline_builders import simulate_rings, write_outline_store
from tests.maps.builders import build_grid

SQUARE = np.array([[0, 0], [4, 0], [4, 4], [0, 4.0]])


@pytest.mark.parametrize("origin", [0, -3e7])
def test_rings_survive_the_round_trip_at_any_origin(tmp_path, monkeypatch, origin):
    monkeypatch.setattr(outlines, "VERTICES_PER_BLOCK", 100)
    rng = np.random.default_rng(0)
    rings, cells = simulate_rings(origin + rng.uniform(0, 500, (200, 2)), 8), rng.integers(0, 150, 200)
    closed_rings = [np.vstack([ring, ring[:1]]) if index % 2 else ring for index, ring in enumerate(rings)]
    assert write_outline_store(tmp_path / "store", closed_rings, cells, n_cells=160) == []
    store = open_outlines(tmp_path / "store")
    assert store.has_outline(np.arange(160)).tolist() == np.isin(np.arange(160), cells).tolist()
    for cell in range(160):
        expected = sorted((rings[index] for index in np.flatnonzero(cells == cell)), key=lambda ring: ring[0, 0])
        actual = sorted(store.get_rings(cell), key=lambda ring: ring[0, 0])
        for actual_ring, expected_ring in zip(actual, expected, strict=True):
            np.testing.assert_allclose(actual_ring, expected_ring, atol=1e-3, rtol=0)


def test_positions_find_the_smallest_enclosing_ring(tmp_path):
    rng = np.random.default_rng(1)
    rings = simulate_rings(rng.uniform(0, 300, (400, 2)), 8) + simulate_rings(rng.uniform(0, 300, (5, 2)), 90)
    write_outline_store(tmp_path / "store", rings)
    store, (x, y) = open_outlines(tmp_path / "store"), rng.uniform(-50, 350, (2, 2000))
    is_inside = shapely.contains_xy(np.array([shapely.Polygon(ring) for ring in rings])[:, None], x, y)
    areas = np.where(is_inside, np.array([np.ptp(ring, axis=0).prod() for ring in rings])[:, None], np.inf)
    expected = np.where(is_inside.any(axis=0), areas.argmin(axis=0), -1)
    assert min(np.sum(expected < 0), np.sum(expected >= 400), np.sum(is_inside.sum(axis=0) > 1)) > 100
    assert store.find_cells(x, y).tolist() == expected.tolist()
    assert list(map(store.find_cell, x[:200], y[:200], strict=True)) == [
        None if cell < 0 else cell for cell in expected[:200]
    ]
    assert store.find_cells(np.array([np.nan, np.inf]), np.zeros(2)).tolist() == [-1, -1]


def test_invalid_rings_are_left_out_with_notes(tmp_path):
    bow_tie = SQUARE[[0, 2, 1, 3]]
    invalid_rings = [[], [[1, 1]], SQUARE[:2], [[0, 0], [1, 1], [3, 3]], [[2, 2]] * 5, SQUARE * np.nan, SQUARE * 1e300]
    rings = [*invalid_rings, SQUARE * 1000, SQUARE, bow_tie, *[SQUARE + 10] * 20]
    cell_ids = [*range(8), "unknown", *range(9, 30)]
    assert write_outline_store(tmp_path / "store", rings, cell_ids) == [
        "1 cell outline was left out, because the cell id is not in the dataset.",
        "7 cell outlines were left out, because the polygon has no area or an invalid vertex.",
        "1 cell outline was left out, because the polygon is over 100 times as wide as the others.",
    ]
    assert np.flatnonzero(open_outlines(tmp_path / "store").has_outline(np.arange(30))).tolist() == [*range(9, 30)]


@pytest.mark.parametrize(
    ("rings", "cell_ids", "message"),
    [
        ([SQUARE, SQUARE], ["abc-1", "abd-1"], "No cell outline belongs to a cell.*'abc-1', 'abd-1'"),
        ([SQUARE[:2]], [0], "no cell outline with an area"),
        ([], [], "no cell outline with an area"),
    ],
)
def test_source_without_a_usable_ring_is_rejected(tmp_path, rings, cell_ids, message):
    with pytest.raises(NichelensError, match=message):
        write_outline_store(tmp_path / "store", rings, cell_ids, n_cells=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [outlines.HEADER_FILE, *(f"{name}.npy" for name in outlines.ARRAY_NAMES)])
def test_damage_to_an_open_store_names_the_file(tmp_path, name):
    write_outline_store(tmp_path / "store", [SQUARE, SQUARE + 5])
    open_outlines(tmp_path / "store")
    path = tmp_path / "store" / name
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(NichelensError, match=name):
        open_outlines(tmp_path / "store")
    path.unlink()
    with pytest.raises(NichelensError, match=name):
        open_outlines(tmp_path / "store")


def test_corrupt_offsets_are_detected_without_a_checksum(tmp_path):
    write_outline_store(tmp_path / "store", [SQUARE, SQUARE + 5])
    (tmp_path / "store" / "inventory.json").unlink()
    np.save(tmp_path / "store" / "vertex_offsets.npy", np.array([0, 2**40, 8]))
    with pytest.raises(NichelensError, match="out of range"):
        open_outlines(tmp_path / "store")


@pytest.mark.parametrize("distribution", ["uniform", "outliers", "line", "lattice", "point"])
def test_viewport_query_equals_a_full_scan(distribution):
    rng = np.random.default_rng(2)
    positions = {
        "uniform": rng.uniform(0, 100, (5000, 2)),
        "outliers": np.vstack([rng.normal(0, 10, (5000, 2)), [[3000, -2000], [-900, 5]]]),
        "line": np.c_[rng.uniform(0, 100, 5000), np.zeros(5000)],
        "lattice": np.indices((70, 70)).reshape(2, -1).T.astype(float),
        "point": np.ones((40, 2)),
    }[distribution]
    grid = build_grid(positions)
    for point in [grid.x.argmin(), grid.x.argmax(), *rng.integers(0, len(positions), 60)]:
        x, y, (width, height) = grid.x[point], grid.y[point], rng.choice([0, 1, 7, 500], 2).astype(np.float32)
        is_inside = (grid.x >= x) & (grid.x <= x + width) & (grid.y >= y - height) & (grid.y <= y)
        assert (
            grid.find_points_in_viewport((x, x + width, y - height, y)).tolist() == np.flatnonzero(is_inside).tolist()
        )
    assert not len(grid.find_points_in_viewport((5, -5, 5, -5)))
    assert grid.find_nearest_cell(np.nan, 0, 1) is None
