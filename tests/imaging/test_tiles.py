"""The keys of tiles, their route, their request limits, and the hover action."""

import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from urllib.parse import urlencode

import numpy as np
import pytest
from PIL import Image
from werkzeug.exceptions import TooManyRequests

from nichelens.dashboard.access import rate_limits
from nichelens.dashboard.access.rate_limits import RequestLimiter, RequestLimits
from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.maps import tiles
from nichelens.dashboard.maps.colormap import encode_values
from nichelens.dashboard.maps.layers import (
    BoundaryLayer,
    CellLayer,
    CellShapes,
    ChannelStyle,
    ImageLayer,
    TranscriptLayer,
)
from nichelens.dashboard.maps.rasterization import rasterize_layer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.tiles import TILE_SIZE_PX, register_tile_layer
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.dashboard.server.app import create_app
from nichelens.dashboard.shell import hover
from nichelens.dashboard.shell.actions import STALE_PAGE_MESSAGE
from nichelens.data.core.cell_masks import PassMask
from nichelens.data.editing.trash import move_to_trash
from nichelens.data.library import Library
from tests.builders import simulate_striped_tissue
from tests.forms.helpers import render_url
from tests.imaging.outline_builders import place_outlines
from tests.imaging.transcript_builders import Transcripts
from tests.server.clients import add_accounts, post_action, request_page, sign_in

N_CELLS = 300
PREFIX = "/lab/"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    library = Library(tmp_path_factory.mktemp("tiles") / "library")
    add_accounts(library)
    return library.add_dataset(simulate_striped_tissue(N_CELLS), "Tissue")


@pytest.fixture(scope="module")
def viewer(dataset):
    client = create_app(ServerSettings(dataset.library, prefix=PREFIX)).server.test_client()
    sign_in(client, "viewer", root=PREFIX)
    return client


@pytest.fixture
def spec(dataset):
    return MapSpec.from_layout("", dataset, [CellLayer(encode_values("", np.arange(N_CELLS) / 7))])


def request_tile(client, key, address="1/0/0/0", **options):
    return client.get(f"{PREFIX}_tiles/{key}/{address}", **options)


@pytest.mark.parametrize("pixel_ratio", [1, 2])
def test_tiles_join_into_the_picture_of_one_window(viewer, spec, pixel_ratio):
    key, side, size = register_tile_layer(spec, spec.layers[0]), TILE_SIZE_PX * 2**0.5, TILE_SIZE_PX * pixel_ratio
    mosaic = Image.new("RGBA", (2 * size, 2 * size))
    for column, row in np.ndindex(2, 2):
        response = request_tile(
            viewer, key, f"{pixel_ratio}/-1/{column - 1}/{row - 1}", headers={"Accept-Encoding": "gzip"}
        )
        assert (response.mimetype, response.content_encoding) == ("image/png", None)
        cache_control = response.cache_control
        assert (cache_control.private, cache_control.immutable, cache_control.public) == (True, True, False)
        mosaic.paste(Image.open(io.BytesIO(response.data)).convert("RGBA"), (column * size, row * size))
    window = RasterWindow((-side, side, -side, side), 2 * size, 2 * size, pixel_ratio)
    assert mosaic.getbbox()
    assert mosaic == rasterize_layer(spec.grid, spec.layers[0], window).convert("RGBA")
    view_tile = Image.open(io.BytesIO(request_tile(viewer, key, f"{pixel_ratio}/-1/-71,150/-33,101").data))
    view_box = size + pixel_ratio * np.array([-71, -33, 79, 68])
    assert view_tile.getbbox()
    assert view_tile.convert("RGBA").tobytes() == mosaic.crop(view_box.tolist()).tobytes()


def test_empty_tile_is_one_transparent_pixel(viewer, spec):
    response = request_tile(viewer, register_tile_layer(spec, spec.layers[0]), "2/0/5000/-5000")
    assert np.array(Image.open(io.BytesIO(response.data))).tolist() == [[[0, 0, 0, 0]]]


@pytest.mark.parametrize(
    "address",
    [
        *("3/0/0/0", "0/0/0/0", "1/9999/0/0", "1/-9999/0/0", "1/0/9999999999/0", "1/0/0", "1/nan/0/0", "1/0/0/0/0"),
        *("1/0/0,0/0,9", "1/0/0,-9/0,-9", "2/0/0,1025/0,1024", "1/0/0,99999/0,1", "1/0/0,9/0"),
    ],
)
def test_invalid_address_is_not_found(viewer, spec, address):
    response = request_tile(viewer, register_tile_layer(spec, spec.layers[0]), address)
    assert (response.status_code, response.cache_control.no_store) == (404, True)


def test_tile_needs_a_session_a_known_key_and_its_dataset(viewer, dataset):
    other_dataset = dataset.library.add_dataset(simulate_striped_tissue(N_CELLS), "Other")
    spec = MapSpec.from_layout("", other_dataset, [CellLayer(encode_values("", np.zeros(N_CELLS)))])
    key = register_tile_layer(spec, spec.layers[0])
    assert request_tile(viewer, key).status_code == 200
    assert request_tile(viewer.application.test_client(), key).status_code == 401
    assert request_tile(viewer, "0" * 20).status_code == 410
    move_to_trash(other_dataset)
    assert request_tile(viewer, key).status_code == 410


def test_missing_store_is_reported_and_costs_no_other_layer(viewer, spec, tmp_path):
    layer = BoundaryLayer((place_outlines(tmp_path / "missing", section_indices=range(9)),), None, "#ffffff")
    response = request_tile(viewer, register_tile_layer(spec, layer))
    assert (response.status_code, response.cache_control.no_store) == (409, True)
    assert "missing or damaged" in response.json["error"]
    assert request_tile(viewer, register_tile_layer(spec, spec.layers[0])).status_code == 200


def test_disconnected_client_causes_no_drawing(viewer, spec, monkeypatch):
    windows = []
    monkeypatch.setattr(
        tiles, "rasterize_layer", lambda *arguments: windows.append(arguments) or Image.new("RGB", (8, 8))
    )
    key = register_tile_layer(spec, replace(spec.layers[0], point_size=1.234))
    request_tile(viewer, key, environ_overrides={"waitress.client_disconnected": lambda: True})
    assert not windows
    assert [request_tile(viewer, key).mimetype for _ in range(2)] == ["image/jpeg"] * 2
    assert len(windows) == 1


def test_key_changes_with_everything_but_opacity(spec, tmp_path):
    cells, placements = spec.layers[0], (place_outlines(tmp_path),)
    moved = (replace(placements[0], transform=2 * np.eye(3)),)
    mask, style = PassMask("mask", np.ones(N_CELLS, bool)), ChannelStyle("DAPI", "#0000ff")
    layers = [
        cells,
        replace(cells, encoding=encode_values("", -np.arange(N_CELLS) / 7)),
        replace(cells, encoding=replace(cells.encoding, palette=cells.encoding.palette[::-1])),
        replace(cells, encoding=replace(cells.encoding, limits=None)),
        replace(cells, highlight=np.arange(N_CELLS) > 5),
        replace(cells, point_size=2),
        replace(cells, is_over_image=True),
        *(replace(cells, shapes=CellShapes(*fields)) for fields in [(placements, None), (placements, mask, False)]),
        replace(cells, shapes=CellShapes(placements, None, False)),
        *(BoundaryLayer(entries, None, colour) for entries in (placements, moved) for colour in ("#000000", "#ffffff")),
        *(ImageLayer(placements, channels) for channels in [(), (style,), (replace(style, limits=(0, 9)),)]),
        *(TranscriptLayer(placements, colours) for colours in (None, {}, {0: "#000000"}, {1: "#000000"})),
        TranscriptLayer(placements, None, point_size=2),
    ]
    keys = [register_tile_layer(spec, layer) for layer in layers]
    assert len(set(keys)) == len(layers)
    recoloured_spec = replace(spec, title="Other", layers=layers[1:2])
    assert [register_tile_layer(recoloured_spec, replace(layer, opacity=0.5)) for layer in layers] == keys
    flipped_spec = replace(spec, facets=replace(spec.facets, y_down=not spec.facets.y_down))
    assert not {register_tile_layer(flipped_spec, layer) for layer in layers} & set(keys)


def test_maps_on_one_plane_share_image_tiles(spec):
    aligned_spec = replace(spec, facets=replace(spec.facets, key="other positions"), align_to=spec)
    assert register_tile_layer(aligned_spec, ImageLayer(())) == register_tile_layer(spec, ImageLayer(()))
    assert register_tile_layer(aligned_spec, spec.layers[0]) != register_tile_layer(spec, spec.layers[0])


def test_registry_does_not_retain_the_values_of_cells(spec):
    values = np.random.default_rng(0).random(N_CELLS)
    reference = weakref.ref(values)
    register_tile_layer(spec, CellLayer(encode_values("", values)))
    del values
    assert reference() is None


def test_waiting_users_are_served_round_robin(monkeypatch):
    monkeypatch.setattr(rate_limits, "CONNECTION_CHECK_INTERVAL_S", 0.005)
    limiter, served_names = RequestLimiter(RequestLimits(1, 1, max_open=6, max_open_per_user=5)), []

    def send_request(name, waiting_event):
        with limiter.acquire_slot(name, waiting_event.set):
            served_names.append(name)

    with ThreadPoolExecutor(5) as pool, ExitStack() as first_request:
        first_request.enter_context(limiter.acquire_slot("first", lambda: None))
        for name in "aaabb":
            pool.submit(send_request, name, waiting_event := threading.Event())
            waiting_event.wait()
        with pytest.raises(TooManyRequests):
            send_request("c", threading.Event())
    assert "".join(served_names) == "ababa"


def test_hover_renders_the_tab_once_for_each_rendered_page(viewer, dataset, monkeypatch):
    specs, get_map_spec = [], hover.get_map_spec
    monkeypatch.setattr(hover, "get_map_spec", lambda *arguments: specs.append(get_map_spec(*arguments)) or specs[-1])
    url = f"explore?dataset={dataset.id}&beside=none"

    def read_tooltip(x, y, max_distance):
        pointer = {"name": "tissue", "x": float(x), "y": float(y), "max_distance": max_distance}
        return post_action(viewer, "hover", pointer, url, PREFIX).json.get("data")

    assert read_tooltip(1e9, 0, 1) is None
    grid = specs[0].grid
    for point in range(3):
        assert read_tooltip(grid.x[point], grid.y[point], 1)[-1] == ["cell", dataset.cell_ids[grid.cell_indices[point]]]
    url += f"&zoom-tissue=0,50,0,50&zoom-tissue-of={grid.plane_id}"  # a pan changes the URL without a render
    read_tooltip(0, 0, 1)
    assert len(specs) == 1
    request_page(viewer, url, PREFIX)
    read_tooltip(0, 0, 1)
    assert len(specs) == 2


@pytest.mark.parametrize("action", ["hover", "inspect-cell", "lasso"])
def test_coordinates_on_an_outdated_plane_are_refused(viewer, dataset, action):
    query = {"dataset": dataset.id, "beside": "none"}
    grid = render_url(dataset.library, "explore", **query).maps["tissue"].spec.grid
    x, y = float(grid.x[0]), float(grid.y[0])
    polygon = [[x - 1, y - 1], [x + 1, y - 1], [x, y + 1]]
    argument = {"name": "tissue"} | ({"polygon": polygon} if action == "lasso" else {"x": x, "y": y, "max_distance": 1})
    for plane_id, expected_error in (grid.plane_id, None), ("000000", STALE_PAGE_MESSAGE):
        response = post_action(viewer, action, argument | {"plane": plane_id}, f"explore?{urlencode(query)}", PREFIX)
        assert response.json.get("error") == expected_error


def test_hover_names_the_transcript_under_the_pointer(viewer, spec, tmp_path, monkeypatch):
    transcripts = Transcripts(np.array([-500.0, -490]), np.array([20.0, 20]), np.array([1, 3]), np.array([-1, -1]))
    placement = place_outlines(transcripts.write(tmp_path / "store"))
    layers = [TranscriptLayer((placement,), {1: "#ff0000", 3: "#00ff00"})]
    spec = replace(spec, facets=replace(spec.facets, section_index=0), layers=layers)
    monkeypatch.setattr(hover, "get_map_spec", lambda *_: spec)

    def read_tooltip(section_x):
        x, y = spec.grid.facets[0].to_plane(np.array([section_x, 20])).tolist()
        pointer = {"name": "transcripts", "x": x, "y": y, "max_distance": 1}
        return post_action(viewer, "hover", pointer, root=PREFIX).json.get("data")

    names = spec.dataset.gene_display_names
    assert [read_tooltip(x) for x in (-500, -495, -490)] == [
        [["transcript", names[1]]],
        None,
        [["transcript", names[3]]],
    ]
