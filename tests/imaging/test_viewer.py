"""The map in a browser: gestures, the URL, the loading of tiles, and failures."""

import json
import re
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.palette import parse_hex_colour
from nichelens.data.library import Library
from nichelens.data.stories import StoryStore
from tests.browser import BrowserSession, run_server
from tests.builders import build_imported_dataset
from tests.forms.helpers import delay_responses

MARKUP = "<b>A</b> & <img src=x>"
SPACING_UM, SIDE_COUNT = 20, 30
TILE_URL_PATTERN = re.compile("/_tiles/")
CENTRE = 520, 420  # of the page, within the first map


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Serve, under a URL prefix, a lattice of cells with random types. Its centre is the origin of the plane."""
    library, rng = Library(tmp_path_factory.mktemp("library")), np.random.default_rng(0)
    positions = SPACING_UM * (np.indices((SIDE_COUNT, SIDE_COUNT)).reshape(2, -1).T - (SIDE_COUNT - 1) / 2)
    columns = {name: pd.Categorical(rng.choice(list("abcde"), len(positions))) for name in ("cell_type", "other")}
    columns["half"] = pd.Categorical(np.where(positions[:, 0] < 0, MARKUP, "B"))
    columns[MARKUP] = positions[:, 0] + 290.0
    imported = build_imported_dataset(rng.poisson(2, (len(positions), 6)), positions, columns, label="cell_type")
    dataset = library.add_dataset(imported, "lattice")
    with run_server(library, "--prefix", "lab") as url:
        yield url, dataset


def open_maps(session, **query):
    """Open two linked maps, and record the paths of all later requests in `session.paths`."""
    session.open_page("explore", **{"beside": "tissue", "drag": "pan"} | query)
    session.paths = []
    session.page.on("request", lambda request: session.paths.append(urlsplit(request.url).path))
    return session


def drag_pointer(session, start, offset, button="left"):
    session.page.mouse.move(*start)
    session.page.mouse.down(button=button)
    session.page.mouse.move(start[0] + offset[0], start[1] + offset[1], steps=3)
    session.page.mouse.up(button=button)
    return session


def scroll_wheel(session, delta_y, position=CENTRE):
    session.page.mouse.move(*position)
    session.page.mouse.wheel(0, delta_y)
    return session.wait_for_maps()


def read_viewport(session, name="tissue"):
    return np.array(session.read_map(name)["viewport"])


def read_url_viewport(session):
    url = session.page.evaluate("location.href")
    return np.array(re.search(r"zoom-tissue=([^&]+)", url)[1].split(","), float)


def count_renders(session):
    return sum(path.endswith("_dash-update-component") for path in session.paths)


def assert_cells_are_drawn(session, dataset, column="cell_type", name="tissue", pixels=None):
    """Assert that the pixel at each cell within the URL's viewport has its colour, and that its dot is centred."""
    pixels = session.read_map_pixels(name) if pixels is None else pixels
    left, right, bottom, top = read_url_viewport(session)
    height, width, _ = pixels.shape
    x, y = dataset.layout().positions.T
    cell_pixels = np.column_stack([(top - y) / (top - bottom) * height, (x - left) / (right - left) * width])
    radius = round(SPACING_UM / (right - left) * width * 0.45)
    is_visible = ((cell_pixels > radius + 1) & (cell_pixels < np.array([height, width]) - radius - 1)).all(axis=1)
    assert is_visible.sum() >= 9
    colours = get_column_colours(dataset, column)
    for cell_pixel, group in zip(cell_pixels[is_visible], dataset.get_column(column).series[is_visible], strict=True):
        row, column_index = cell_pixel.astype(int)
        np.testing.assert_allclose(pixels[row, column_index], [*parse_hex_colour(colours[group]), 255], atol=3)
        alpha = pixels[row - radius : row + radius + 1, column_index - radius : column_index + radius + 1, 3]
        centroid = (np.indices(alpha.shape) * alpha).sum(axis=(1, 2)) / alpha.sum() - radius + 0.5
        np.testing.assert_allclose(centroid + cell_pixel.astype(int), cell_pixel, atol=1)


def test_linked_maps_follow_the_pointer_without_a_render(server, visit):
    url, dataset = server
    session = open_maps(visit(url, device_scale_factor=2, reduced_motion="no-preference"))
    initial_viewport, anchor = read_viewport(session), session.to_page_coordinates("tissue", 50, 70)
    # In one task, so that the load of the machine cannot separate the notches.
    session.page.evaluate(
        """([clientX, clientY]) => {
            const event = { clientX, clientY, deltaY: -100, bubbles: true, cancelable: true };
            const surface = document.querySelector(".map-surface");
            for (const _ of Array(4)) surface.dispatchEvent(new WheelEvent("wheel", event));
        }""",
        np.round(anchor).tolist(),
    )
    session.wait_for_maps()
    assert session.to_page_coordinates("tissue", 50, 70) == pytest.approx(anchor, abs=3)
    assert np.ptp(initial_viewport[:2]) / np.ptp(read_viewport(session)[:2]) == pytest.approx(4, rel=0.2)
    assert_cells_are_drawn(session, dataset)
    ratios, levels = zip(*(map(int, path.split("/")[-4:-2]) for path in session.paths if "_tiles" in path), strict=True)
    assert set(ratios) == {2}
    assert len({level for level in levels if level >= 0}) == 1  # the overview has a negative one

    start = session.to_page_coordinates("tissue", 50, 70)
    drag_pointer(session, CENTRE, (-83, 41)).wait_for_maps()
    assert np.subtract(session.to_page_coordinates("tissue", 50, 70), start) == pytest.approx([-83, 41], abs=0.01)
    assert_cells_are_drawn(session, dataset, name="beside")
    bar_width_px = session.get_map("tissue").locator(".map-scale i").bounding_box()["width"]
    length, unit = session.get_map("tissue").locator(".map-scale").inner_text().split()
    assert (bar_width_px * session.read_map("tissue")["unitsPerPx"], unit) == (pytest.approx(int(length), 0.01), "µm")
    assert count_renders(session) == 0

    viewport = read_viewport(session)
    session.page.go_back()
    assert read_viewport(session.wait_until_idle()) == pytest.approx(initial_viewport)
    session.page.go_forward()
    assert read_viewport(session.wait_until_idle()) == pytest.approx(viewport, abs=0.01)
    session.click_button("Show all (or double-click)")
    assert read_viewport(session, "beside") == pytest.approx(initial_viewport)


def test_pan_survives_an_earlier_render_and_is_pinned_and_previewed(server, visit):
    url, dataset = server
    session = scroll_wheel(delay_responses(open_maps(visit(url)), 500), -400)
    session.get_control("colour").select_option(label="other")
    viewport = read_viewport(drag_pointer(session, CENTRE, (60, 90)))
    assert "other" in session.wait_until_idle().get_text("#tissue-title")
    assert read_url_viewport(session) == pytest.approx(viewport, abs=0.01)
    assert_cells_are_drawn(session, dataset, "other")

    # The wheel turns in the task of the click, so its viewport is not yet in the URL.
    session.page.locator("#pin-form summary").click()
    session.page.evaluate("""() => {
        document.querySelector(".map-surface").dispatchEvent(new WheelEvent("wheel", { deltaX: 70, bubbles: true }));
        document.querySelector("#pin-form [data-click]").click();
    }""")
    viewport = read_viewport(session.wait_until_idle())
    (pin,) = StoryStore(dataset.library).list_stories()[0].pins
    pinned_viewport = np.array(re.search(r"zoom-tissue=([^&]+)", pin.url)[1].split(","), float)
    assert pinned_viewport == pytest.approx(viewport, abs=0.01)
    preview_viewport = read_viewport(session.click_button("Present"), "preview-tissue")
    assert preview_viewport.reshape(2, 2).mean(axis=1) == pytest.approx(viewport.reshape(2, 2).mean(axis=1), abs=0.01)
    assert session.read_map_pixels("preview-tissue").any()
    session.page.wait_for_function("[...mapViewers.keys()].every((name) => name.startsWith('preview-'))")


# Between two levels, the edges of each tile are rounded to pixels, which moves its content by up to half a pixel.
@pytest.mark.parametrize(("wheel_deltas", "max_shift_px"), [([-300], 0), ([-300, -40], 1)])
def test_picture_after_pans_equals_that_of_its_link(server, visit, wheel_deltas, max_shift_px):
    session = open_maps(visit(server[0]), beside="none", dots=3)
    for delta_y in wheel_deltas:
        scroll_wheel(session, delta_y)
    for offset in (-170, 31), (13, -260), (90, 75):
        drag_pointer(session, CENTRE, offset)
    panned_pixels = session.wait_for_maps().read_map_pixels("tissue")
    session.page.reload()
    session.page.wait_for_selector(".map-viewer")
    assert (panned_pixels[..., 3] > 0).mean() > 0.1
    alphas, reloaded_alphas = panned_pixels[..., 3].astype(int), session.read_map_pixels("tissue")[..., 3].astype(int)
    size, interior = 2 * max_shift_px + 1, np.s_[1:-1, 1:-1]
    assert (alphas >= ndimage.minimum_filter(reloaded_alphas, size) - 24)[interior].all()
    assert (alphas <= ndimage.maximum_filter(reloaded_alphas, size) + 24)[interior].all()


def test_old_tiles_stay_until_new_ones_arrive_and_failures_are_reported(server, chromium):
    url, dataset = server
    session = scroll_wheel(open_maps(BrowserSession(chromium, url), beside="none"), -200)
    page, held_routes = session.page, []
    page.route(TILE_URL_PATTERN, lambda route: held_routes.append(route))
    session.get_control("colour").select_option(label="other")
    page.locator(".is-waiting").wait_for()
    assert_cells_are_drawn(session, dataset, pixels=session.read_map_pixels("tissue", wait_until_sharp=False))

    def respond_with(handle_route):
        page.unroute(TILE_URL_PATTERN)
        page.route(TILE_URL_PATTERN, handle_route)

    render_count = count_renders(session)  # a restarted server knows no key until the page is rendered again
    respond_with(
        lambda route: route.continue_() if count_renders(session) > render_count else route.fulfill(status=410)
    )
    assert_cells_are_drawn(scroll_wheel(session, -100), dataset, "other")
    assert count_renders(session) == render_count + 1

    respond_with(lambda route: route.abort())
    drag_pointer(session, CENTRE, (400, 0))
    session.get_map("tissue").get_by_text("The server is not answering").wait_for()
    respond_with(lambda route: route.continue_())
    assert_cells_are_drawn(session.wait_for_maps(), dataset, "other")
    assert session.get_text(".map-messages") == ""

    respond_with(lambda route: route.fulfill(status=409, json={"error": MARKUP}))
    assert scroll_wheel(session, -100).get_text(".map-messages") == MARKUP
    respond_with(lambda route: route.continue_())
    page.locator("[data-theme-toggle]").click()
    page.wait_for_function("!document.querySelector('.map-messages p')")
    assert_cells_are_drawn(session, dataset, "other")
    assert [error for error in session.errors if "Failed to load resource" not in error] == []
    page.context.close()


def test_lasso_mode_can_pan_and_zoom(server, visit):
    url, dataset = server
    session = open_maps(visit(url, has_touch=True), drag="lasso")
    page, start = session.page, np.array(session.to_page_coordinates("tissue", 0, 0))

    def get_offset():
        return session.to_page_coordinates("tissue", 0, 0) - start

    drag_pointer(session, CENTRE, (30, 0), "right")
    page.keyboard.down("Space")
    drag_pointer(session, CENTRE, (0, 20))
    page.keyboard.up("Space")
    assert get_offset() == pytest.approx([30, 20], abs=0.01)
    page.keyboard.press("ArrowRight")
    assert get_offset()[0] < -30
    page.keyboard.press("0")
    assert get_offset() == pytest.approx([0, 0], abs=0.01)

    units_per_px, touch = session.read_map("tissue")["unitsPerPx"], page.context.new_cdp_session(page)
    for event_type, distance_px in ("touchStart", 40), ("touchMove", 80), ("touchMove", 120), ("touchEnd", None):
        points = [{"x": CENTRE[0] + sign * distance_px, "y": CENTRE[1]} for sign in (-1, 1)] if distance_px else []
        touch.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    assert units_per_px / session.wait_for_maps().read_map("tissue")["unitsPerPx"] == pytest.approx(3)

    inset = session.get_map("tissue").locator(".map-overview canvas").bounding_box()
    page.mouse.click(inset["x"] + 0.25 * inset["width"], inset["y"] + 0.25 * inset["height"])
    left, right, bottom, top = session.read_map("tissue")["scene"]["extent"]
    x, y = read_viewport(session).reshape(2, 2).mean(axis=1)
    assert [x, y] == pytest.approx([left + (right - left) / 4, top - (top - bottom) / 4], abs=6)
    assert "selection" not in session.wait_for_maps().query
    assert count_renders(session) == 0

    session.drag_through("tissue", [(-200, 120), (-120, 120), (-120, 180), (-200, 180)])
    cell_x, cell_y = dataset.layout().positions.T
    expected_mask = (abs(cell_x + 160) < 40) & (abs(cell_y - 150) < 30)
    np.testing.assert_array_equal(dataset.get_selection(session.query["selection"]).mask, expected_mask)

    for _ in range(4):
        page.mouse.wheel(0, -600)
    assert session.wait_for_maps().read_map("tissue")["unitsPerPx"] == pytest.approx(1 / 20)
    assert session.get_map("tissue").get_by_role("button", name="Zoom in").is_disabled()
    session.get_map("tissue").get_by_role("button", name="Zoom out").click()
    assert session.wait_for_maps().read_map("tissue")["unitsPerPx"] == pytest.approx(1 / 10, rel=0.2)


def test_click_fires_neither_for_a_drag_nor_for_a_double_click(server, visit):
    session = open_maps(visit(server[0]), beside="none", split="half", colour=f"column:{MARKUP}")
    page, clicks = session.page, []
    assert [title.replace("\n", "") for title in page.locator(".map-title").all_inner_texts()] == [MARKUP, "B"]
    assert session.get_text(".map-colour-title") == MARKUP
    assert page.locator(".map-ticks span").all_inner_texts() == ["0", "100", "200", "300", "400", "500"]

    view = session.read_map("tissue")["view"] | {"clickAction": "record-click"}
    page.locator(".map-container").evaluate("(container, view) => (container.dataset.view = view)", json.dumps(view))
    page.route("**/record-click", lambda route: clicks.append(route.request.post_data_json) or route.fulfill(json={}))
    assert "zoom-tissue" in drag_pointer(session, CENTRE, (40, 0)).wait_until_idle().query
    page.mouse.dblclick(*CENTRE)
    assert "zoom-tissue" not in session.wait_until_idle().query
    with page.expect_response("**/record-click"):
        page.mouse.click(*session.to_page_coordinates("tissue", 123, -45))
    (click,) = (request["argument"] for request in clicks)
    assert [click["name"], click["x"], click["y"]] == ["tissue", pytest.approx(123, abs=2), pytest.approx(-45, abs=2)]
