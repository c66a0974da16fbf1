"""The Train page's REMAP tabs."""

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.train import launching
from nichelens.dashboard.shell.layout import render_page
from nichelens.data.stories import StoryStore
from nichelens.models.running import run
from nichelens.models.tasks.locate import Locate
from tests.browser import run_server
from tests.present.test_handout import add_pin
from tests.remap.synthetic_tissue import add_dataset, concatenate_cells, run_locate, simulate_cells


def test_report_shows_selected_pairing_and_reuse_tab_maps_new_query(library, visit):
    ordered_cells = simulate_cells(500, 0)
    random_cells = simulate_cells(500, 1).with_positions(ordered_cells.positions)
    run_locate(
        library,
        concatenate_cells(ordered_cells, random_cells),
        simulate_cells(200, 2),
        sections=["ordered"] * 500 + ["random"] * 500,
        specimens=["ordered", "random"] * 100,
        pair_by="sample",
        effort=0.5,
    )
    new_query = add_dataset(library, "new", simulate_cells(100, 3), spatial=False, sample="ordered")
    with run_server(library) as url:
        session = visit(url).open_page("train", dataset=library.dataset("query").id, tab="locate")
        assert "ordered: The reference supports spatial mapping" in session.get_text()
        assert "upper bound" in session.get_text()
        assert [trace["name"] for trace in session.read_figure("self")["data"]] == ["True", "Predicted", "Shuffled"]
        session.choose_option("panel", "random")
        assert session.get_text("#fit-report .notice-bad").startswith("random: The reference does not support")
        session.open_page("colocalization", dataset=library.dataset("query").id)
        assert session.get_text("#layout-verdict").startswith("Mapping verdict: rejected.")
        session.page.locator("#layout-verdict summary").click()
        assert "rejected for 'random'" in session.get_text("#layout-verdict")

        session.open_page("train", dataset=new_query.id, tab="reuse")
        assert "which column to pair by" in session.get_text("#problem")
        session.choose_option("pair_by", "sample").click_button("Map cells")
        session.page.get_by_text("without retraining").wait_for(timeout=240_000)
        assert library.dataset("new").layout().facets.names == ("ordered",)


def test_page_shows_latest_result_and_pin_shows_pinned_result(library):
    run_locate(library, simulate_cells(200, 0), simulate_cells(50, 1), effort=0.05)
    query = library.dataset("query")
    pinned_result = query.get_current_result("locate")
    add_pin(library, "train", dataset=query.id, tab="locate")
    latest_result = run(Locate(**pinned_result.parameters | {"seed": 1}), query)
    pinned_state = UrlState.from_url(StoryStore(library).list_stories()[0].pins[0].url)
    cases = [
        (pinned_state, pinned_result, [pinned_result.key]),
        (pinned_state.with_changes({"results": None}), latest_result, []),
    ]
    for url_state, expected_result, expected_pinned_keys in cases:
        output = render_page(RequestContext(ServerSettings(library), url_state))
        assert output.context.dataset.get_current_result("locate").key == expected_result.key
        assert output.get_pinned_url_state().get_texts("results") == expected_pinned_keys


def test_result_that_finishes_during_rendering_is_displayed(library, monkeypatch):
    add_dataset(library, "reference", simulate_cells(200, 0))
    query = add_dataset(library, "query", simulate_cells(50, 1), spatial=False)

    def finish_training_then_list_jobs(library):
        run(Locate(reference=("reference",), effort=0.05), query)
        return []

    monkeypatch.setattr(launching, "list_jobs", finish_training_then_list_jobs)
    url_state = UrlState.from_url(f"train?tab=locate&dataset={query.id}")
    output = render_page(RequestContext(ServerSettings(library), url_state))
    assert [result.task for result in output.context.results.used] == ["locate-report"]
