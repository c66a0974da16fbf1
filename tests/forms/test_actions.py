"""An action runs with the values that its form displays when its button is clicked."""

import anndata as ad
import pytest

from nichelens.data.stories import StoryStore
from nichelens.models.running import run
from nichelens.models.tasks.colocalization import Colocalization
from tests.browser import run_server
from tests.builders import simulate_striped_tissue
from tests.forms.helpers import delay_responses, download_csv, get_button


@pytest.fixture
def train_page(server, visit):
    """Return the Denoise form on a slow connection, and the parameters of the fits that it requests. None is run."""
    session, requests = delay_responses(visit(server[0]).open_page("train")), []

    def record_request(route):
        requests.append(route.request.post_data_json["argument"]["parameters"])
        route.fulfill(json={"message": "Recorded."})

    session.page.route("**/_action/train", record_request)
    session.page.get_by_text("More options").click()
    return session, requests


def test_fit_uses_control_values_that_are_not_yet_rendered(train_page):
    session, requests = train_page
    session.get_control("use_labels").click()
    session.get_control("likelihood").select_option(label="Poisson")
    session.get_control("min_counts").fill("3")
    session.get_control("seed").fill("7")
    session.click_button("Denoise")
    (request,) = requests
    assert [request[name] for name in ("use_labels", "likelihood", "min_counts", "seed")] == [True, "poisson", 3, 7]
    assert session.get_control("seed").input_value() == "7"


def test_action_runs_when_page_is_left_immediately(train_page):
    session, requests = train_page
    session.get_control("seed").fill("7")
    get_button(session, "Denoise").click()
    session.click_button("Datasets")
    assert [request["seed"] for request in requests] == [7]


@pytest.mark.parametrize(
    ("text", "expected"), [("2.5", "whole number"), ("1e", "whole number"), ("-1", "must be at least 0")]
)
def test_invalid_value_shows_error_and_sends_no_request(train_page, text, expected):
    session, requests = train_page
    session.get_control("seed").clear()
    session.get_control("seed").press_sequentially(text)
    message = session.click_button("Denoise").get_text(".message.bad")
    assert "Seed" in message
    assert expected in message
    assert requests == []


def test_number_input_arrows_update_the_tab(server, visit):
    session = visit(server[0]).open_page("colocalization")
    number_input = session.get_control("neighbours")
    number_input.hover()
    for _ in range(2):
        number_input.click(position={"x": number_input.bounding_box()["width"] - 16, "y": 10})
    assert session.wait_until_idle().get_control("neighbours").input_value() == "17"
    assert "17 nearest" in session.get_text("#colocalization-caption")


def test_csv_download_uses_typed_value(server, visit):
    url, dataset = server
    session = delay_responses(visit(url).open_page("colocalization"))
    session.get_control("neighbours").fill("4")
    expected = run(Colocalization(neighbours=4), dataset).table()["observed"]
    assert sorted(download_csv(session)["observed"]) == pytest.approx(sorted(expected))


def test_pin_stores_typed_value(server, visit):
    url, dataset = server
    session = delay_responses(visit(url).open_page("colocalization"))
    session.get_control("neighbours").fill("5")
    session.page.click("#pin-form summary")
    session.page.fill("#pin-form textarea", "Five neighbours")
    session.click_button("Pin this view")
    pin = StoryStore(dataset.library).list_stories()[0].pins[-1]
    assert "neighbours=5" in pin.url
    assert pin.note == "Five neighbours"


def test_replacing_controls_preserves_typed_text_and_focus(server, visit):
    session = delay_responses(visit(server[0]).open_page("niches", tab="neighbourhoods", clusters=3))
    session.get_control("figure").select_option(label="Proximity")
    session.get_control("neighbours").fill("1")
    session.wait_until_idle().page.keyboard.type("2")
    assert session.get_control("by").is_visible()
    assert session.get_control("neighbours").input_value() == "12"


def test_import_uses_typed_scale(visit, tmp_path, library):
    imported = simulate_striped_tissue(200)
    path = tmp_path / "tissue.h5ad"
    ad.AnnData(imported.values.astype("float32"), obsm={"spatial": imported.positions}).write_h5ad(path)
    with run_server(library, "--allow", tmp_path) as url:
        session = delay_responses(visit(url).open_page("datasets", tab="add", path=str(path)))
        session.get_control("um_per_unit").fill("0.5")
        session.click_button("Add to the library")
    assert library.list_datasets()[0].layout().positions == pytest.approx(imported.positions * 0.5, abs=1e-3)


def test_figure_export_waits_for_job_of_typed_value(server, visit):
    session = visit(server[0]).open_page("niches", tab="subpopulations", factors=2, clusters=2)
    session.page.locator("#subpopulations-panel").get_by_role("button", name="Export figure").click()
    delay_responses(session).get_control("factors").fill("3")  # subpopulations of another fit need a job
    session.get_control("clusters").fill("3")
    with session.page.expect_download() as download:
        session.page.locator("#subpopulations-panel").get_by_text("SVG").click()
    assert "3: Type" in download.value.path().read_text()


def test_export_button_toggles_its_menu(server, visit):
    page = visit(server[0]).open_page("genes").page
    for expected_count in 1, 0, 1:
        page.locator("#dots-panel").get_by_role("button", name="Export figure").click()
        assert page.locator(":popover-open").count() == expected_count
