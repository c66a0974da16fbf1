"""Storing, editing, importing and exporting named regions, in Python and on the command line."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shapely

from nichelens.data.core.regions import read_region
from nichelens.data.editing.columns import add_column, change_roles
from nichelens.data.editing.transactions import Proposal, commit_edit
from nichelens.data.editing.undo import propose_undo
from nichelens.data.editing.units import change_position_scale
from nichelens.data.readers import geojson
from nichelens.models.api import NichelensError
from nichelens.models.tasks.common.region_helpers import get_region_mask
from tests.quality.builders import apply_filter
from tests.regions.studies import simulate_nests
from tests.server.clients import run_command

RING = shapely.box(100, 100, 400, 300).difference(shapely.box(200, 150, 300, 250))
GEOMETRY = shapely.geometry.mapping(RING)
OPEN_RINGS = [[[*vertex, 5] for vertex in ring[:-1]] for ring in GEOMETRY["coordinates"]]


def build_feature(geometry=GEOMETRY, **properties):
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def get_expected_mask(atlas, polygon=RING, section="s1"):
    is_inside = shapely.contains_xy(polygon, *atlas.dataset.layout().positions[:, :2].T)
    return is_inside & (atlas.cells()["sample"] == section).to_numpy()


def write_geojson(directory, document, encoding="utf-8", name="drawing.geojson"):
    (directory / name).write_text(json.dumps(document), encoding=encoding)
    return directory / name


def test_forms_of_geojson_give_the_same_cells(tissue, tmp_path):
    point, cell = {"type": "Point", "coordinates": [1, 1]}, shapely.geometry.mapping(shapely.box(0, 0, 90, 90))
    features = [
        build_feature(name="retained"),
        build_feature(point),
        build_feature(None),
        build_feature(cell, objectType="cell"),
    ]
    documents = {
        "drawing": GEOMETRY,
        "own": build_feature(name="own"),
        "class": [build_feature(name="ignored", classification={"name": "class", "colorRGB": -1})],
        "a: b": build_feature(classification={"names": ["a", "b"]}),
        "retained": {"type": "FeatureCollection", "features": features},
        "multi": build_feature({"type": "MultiPolygon", "coordinates": [OPEN_RINGS, [[[0, 0], [1, 1]]]]}, name="multi"),
        "nested": build_feature(
            {"type": "GeometryCollection", "geometries": [GEOMETRY, GEOMETRY, point]}, name="nested"
        ),
    }
    for (name, document), encoding in zip(documents.items(), ["utf-8-sig", "utf-16"] * 4, strict=False):
        assert tissue.import_regions(write_geojson(tmp_path, document, encoding), section="s1") == [name]
        assert np.array_equal(get_region_mask(tissue.dataset, name), get_expected_mask(tissue)), name


def test_section_comes_from_a_property_or_the_file_name(tissue, tmp_path):
    tissue.import_regions(build_feature(name="A", section="s1"), section="s0")
    tissue.import_regions(write_geojson(tmp_path, GEOMETRY, name="s1.geojson"), name="B")
    assert all(np.array_equal(get_region_mask(tissue.dataset, name), get_expected_mask(tissue)) for name in "AB")


def test_self_intersecting_ring_keeps_both_lobes(tissue):
    tissue.import_regions(shapely.Polygon([(0, 0), (400, 400), (400, 0), (0, 400)]), name="Bow", section="s0")
    assert tissue.analyze("regions")["area"].tolist() == [40_000, 40_000]


def test_invalid_geojson_is_refused_with_its_cause(tissue, tmp_path, monkeypatch):
    in_pixels = shapely.transform(RING, lambda vertices: vertices / 0.2125)
    (tmp_path / "table.geojson").write_text("x,y\n1,2")
    cases = [
        (RING, {"section": None}, "does not say which section"),
        (RING, {"section": "s9"}, "no section 's9'"),
        ([build_feature(section="x"), build_feature(section="y")], {}, "no section '[xy]'"),
        (RING, {"scale": -1}, "must be a positive number"),
        (RING, {"name": "x" * 81}, "at most 80 printable characters"),
        (build_feature(name="a\ud800"), {}, "printable characters"),
        (in_pixels, {}, r"miss the tissue of the section 's1': they span x 471 to 1,882"),
        (build_feature(objectType="annotation"), {}, "coordinates are pixels"),
        (build_feature(objectType="detection"), {}, "has no polygon"),
        ({"type": "Polygon", "coordinates": [[[0, 0], [1, None], [2, 5]]]}, {}, "finite"),
        ({"type": "Polygon", "coordinates": [1, 2]}, {}, "finite"),
        ({"cells": 3}, {}, "is not GeoJSON"),
        (tmp_path / "table.geojson", {}, "table.geojson is not a GeoJSON file"),
    ]
    for source, options, message in cases:
        with pytest.raises(NichelensError, match=message):
            tissue.import_regions(source, **{"section": "s1"} | options)
    monkeypatch.setattr(geojson, "MAX_VERTICES", 9)
    with pytest.raises(NichelensError, match="limit of 9 vertices"):
        tissue.import_regions(RING, section="s1")
    assert tissue.list_regions() == []


def test_region_stays_on_its_cells_through_edits_of_the_dataset(tissue):
    tissue.import_regions(RING, name="Ring", section="s1")
    expected, distances = (
        get_expected_mask(tissue),
        tissue.analyze("distances", region="Ring", table="cells").iloc[:, 0],
    )
    commit_edit(tissue.dataset, lambda latest: Proposal(change_position_scale(latest, 0.25)))
    assert "distance_to_Ring" not in tissue.dataset.columns
    add_column(tissue.dataset, "slide", pd.Series(np.where(tissue.cells()["sample"] == "s0", "s1", "s0")))
    commit_edit(tissue.dataset, lambda latest: Proposal(change_roles(latest, section="slide")))
    assert np.array_equal(get_region_mask(tissue.dataset, "Ring"), expected)
    scaled_distances = tissue.analyze("distances", region="Ring", table="cells").iloc[:, 0]
    np.testing.assert_allclose(scaled_distances, distances / 4, atol=0.1)


def test_parts_of_a_divided_section_inherit_its_outlines(tissue):
    tissue.import_regions(RING, name="Ring", section="s1")
    expected, positions = get_expected_mask(tissue), tissue.dataset.layout().positions
    cores = tissue.cells()["sample"].astype(str).to_numpy() + np.digitize(positions[:, 0], [250, 450]).astype(str)
    add_column(tissue.dataset, "core", pd.Series(cores))
    commit_edit(tissue.dataset, lambda latest: Proposal(change_roles(latest, section="core")))
    outlines = read_region(tissue.dataset, "Ring").outlines
    assert {name: len(polygons) for name, polygons in outlines.items()} == {"s10": 1, "s11": 1, "s12": 0}
    assert np.array_equal(get_region_mask(tissue.dataset, "Ring"), expected)


def test_edit_under_a_filter_keeps_the_outlines_of_excluded_sections(tissue):
    tissue.import_regions(RING, name="Ring", section="s0")
    expected = get_expected_mask(tissue, section="s0") | get_expected_mask(tissue, shapely.box(0, 0, 200, 200))
    apply_filter(tissue.dataset, ("sample", "s0"))
    assert tissue.analyze("regions", table="summary")["n_objects"].tolist() == [0]
    tissue.import_regions(shapely.box(0, 0, 200, 200), name="Ring", section="s1")
    assert tissue.analyze("regions")["section"].tolist() == ["s1"]
    apply_filter(tissue.dataset, is_cleared=True)
    assert np.array_equal(get_region_mask(tissue.dataset, "Ring"), expected)


def test_change_of_a_region_drops_its_columns_and_undo_restores_them(tissue):
    tissue.find_region("Tumour")
    tissue.run("distances", region="Tumour")
    tissue.import_regions(RING, name="Other", section="s0")
    assert {"distance_to_Tumour", "band_of_Tumour"} <= set(tissue.to_anndata().obs)
    with pytest.raises(NichelensError, match="already has a region 'Other'"):
        tissue.rename_region("Tumour", "Other")
    for edit_region in (
        lambda: tissue.import_regions(RING, name="Tumour", section="s0"),
        lambda: tissue.rename_region("Tumour", "Nests"),
        lambda: tissue.delete_region("Tumour"),
    ):
        edit_region()
        assert "distance_to_Tumour" not in tissue.dataset.columns
        commit_edit(tissue.dataset, propose_undo)
        assert ("distance_to_Tumour" in tissue.dataset.columns, tissue.list_regions()) == (True, ["Tumour", "Other"])


def test_cell_belongs_to_the_smallest_object_and_is_unknown_in_other_sections(tissue):
    tissue.import_regions(
        [build_feature(name="Ring"), build_feature(shapely.box(0, 0, 150, 150), name="Small")], section="s1"
    )
    objects, cells = tissue.analyze("regions").set_index("region"), tissue.cells()
    is_inside, is_small = get_expected_mask(tissue), get_expected_mask(tissue, shapely.box(0, 0, 150, 150))
    expected = np.select([is_small, is_inside, cells["sample"] == "s1"], ["Small", "Ring", "Outside"], "unknown")
    assert cells["named_region"].astype(object).fillna("unknown").tolist() == expected.tolist()
    assert objects.loc["Ring", ["area", "n_cells", "replicate"]].tolist() == [50_000, is_inside.sum(), "a1"]
    assert objects.loc["Ring", "fraction_Tumour"] == (cells["cell_type"][is_inside] == "Tumour").mean()


@pytest.mark.parametrize(("dimension_count", "expected_sections"), [(2, {"s0", "s1"}), (3, {"s1"})])
def test_outline_covers_registered_sections_unless_they_are_stacked(workspace, dimension_count, expected_sections):
    imported = simulate_nests(2, 500)
    positions = np.column_stack([imported.positions, np.repeat([0, 50], 500)])[:, :dimension_count]
    workspace.library.add_dataset(replace(imported, positions=positions, is_registered=True), "stack")
    (stack := workspace["stack"]).import_regions(RING, name="Ring", section="s1")
    assert set(stack.cells()["sample"][get_region_mask(stack.dataset, "Ring")]) == expected_sections


def test_commands_find_export_import_rename_and_delete(tissue, tmp_path):
    def run_successfully(arguments):
        invocation = run_command(tissue.library, arguments)
        assert invocation.exit_code == 0, invocation.output
        return invocation.output

    assert "with 4 objects" in run_successfully("regions find tissue --values Tumour --name Nests")
    expected, path = get_region_mask(tissue.dataset, "Nests"), tmp_path / "nests.geojson"
    run_successfully(f"regions export tissue {path} --scale 0.5")
    assert shapely.from_geojson(path.read_text()).bounds[2] == pytest.approx(2 * 462, rel=0.03)
    run_successfully("regions rename tissue Nests Old")
    run_successfully(f"regions import tissue {path}")
    run_successfully("regions delete tissue Old")
    assert np.array_equal(get_region_mask(tissue.dataset, "Nests"), expected)
    assert run_successfully("regions list tissue") == "Nests: 4 objects. Outlines were imported from nests.geojson.\n"
    assert "Inner margin" in run_successfully("analyze distances tissue --region Nests --edges -20 --edges 0 --edges 9")
    assert "already exists" in run_command(tissue.library, f"regions export tissue {path}").output
