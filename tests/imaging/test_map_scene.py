"""The JSON from which the browser draws a map."""

import base64
from dataclasses import replace

import numpy as np
import pytest

from nichelens.dashboard.components.zoom import read_viewport
from nichelens.dashboard.figures.map_scene import build_map_scene, build_vector_shapes
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.maps.colormap import encode_values
from nichelens.dashboard.maps.facet_arrangement import FacetSpec
from nichelens.dashboard.maps.layers import CellLayer, LineLayer, MarkerLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.data.core.groups import Groups

FACETS = FacetSpec("scene", np.array([[0.0, 0.0], [100.0, 40.0]]), Groups.from_single_group(2), y_down=True)
CELLS = CellLayer(encode_values("Value", np.array([1.0, 2.0])))


def test_shapes_have_plane_coordinates_and_retain_breaks():
    positions = np.array([[0, 0], [100, 0], [np.nan, np.nan], [50, 40]])
    markers = MarkerLayer(positions[:2], 0, colour="#ff0000", size_px=np.array([3, 9]), labels=("1", "2"))
    layers = [CELLS, LineLayer(positions, 0, colour="#000000"), markers, LineLayer(positions, 1, colour="#000000")]
    line, circles = build_vector_shapes(MapSpec("Map", FACETS, layers))
    points = np.frombuffer(base64.b64decode(line["points"]), "<f4").reshape(-1, 2)
    np.testing.assert_array_equal(points, [[-50, 20], [50, 20], [np.nan, np.nan], [0, -20]])
    assert (circles["sizePx"], circles["labels"]) == ([3, 9], ["1", "2"])


def test_layer_retains_its_name_and_changes_its_key_only_with_its_pixels():
    recoloured = CellLayer(encode_values("Value", np.array([2.0, 1.0])))
    first, faded, other, transparent = (
        build_map_scene(MapSpec("Map", FACETS, [layer]))["tileLayers"]
        for layer in (CELLS, replace(CELLS, opacity=0.5), recoloured, replace(CELLS, opacity=0))
    )
    assert faded == [first[0] | {"opacity": 0.5}]
    assert (other[0]["name"] == first[0]["name"], other[0]["key"] == first[0]["key"]) == (True, False)
    assert transparent == []


@pytest.mark.parametrize(("left", "is_valid"), [(-5000, True), (1e20, False)])
def test_viewport_far_from_the_map_is_ignored(left, is_valid):
    spec = MapSpec("Map", FACETS, [CELLS])
    query = {"zoom": f"{left!r},{left + 32768.0!r},0,50", "zoom-of": spec.grid.plane_id}
    assert (read_viewport(UrlState("explore", {}).with_changes(query), "zoom", spec) is not None) == is_valid
