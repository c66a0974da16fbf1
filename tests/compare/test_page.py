"""Browser tests of the Compare page on the demo dataset."""

import pandas as pd
import pytest

from nichelens.dashboard.pages.compare.kinds import COMPARISON_KINDS
from nichelens.dashboard.pages.compare.page import PAGE
from nichelens.data.library import Library
from nichelens.data.simulation import gene_programs
from nichelens.data.simulation.atlas import simulate_atlas
from nichelens.models.demo import add_demo
from nichelens.models.running import run
from nichelens.models.tasks.compare_overview import CompareOverview
from tests.browser import run_server
from tests.compare.studies import ROLES, simulate_study


@pytest.fixture(scope="module")
def demo_dataset(tmp_path_factory):
    """Return the spatial demo dataset, in a library that also has two small simulated studies."""
    library = Library(tmp_path_factory.mktemp("library"))
    dataset, _ = add_demo(library, simulate_atlas(cells_per_specimen=50))
    library.add_dataset(simulate_study(n_cells=200, roles=ROLES | {"replicate": None}), "no replicates")
    library.add_dataset(simulate_study(sizes=(2, 2, 2), n_cells=200, n_genes=10), "unordered")
    return dataset


@pytest.fixture(scope="module")
def server_url(demo_dataset):
    run(CompareOverview(), demo_dataset)
    with run_server(demo_dataset.library) as url:
        yield url


def click_point(session, figure_name, x, y):
    """Click at data coordinates of a figure. Plotly only reports a click on a point that was hovered first."""
    page_x, page_y = session.to_page_coordinates(figure_name, x, y)
    session.page.mouse.move(page_x - 1, page_y)
    session.page.wait_for_timeout(100)
    session.page.mouse.click(page_x, page_y)
    return session.wait_until_idle()


def read_replicate_values(session):
    """Return the plotted value of each replicate. The demo has four each of Control, Acute and Chronic."""
    return session.read_figure("dots")["data"][-1]["y"]


def test_overview_ranks_the_demo_effects_first(demo_dataset):
    top_findings = run(CompareOverview(), demo_dataset).table().head(12)
    assert top_findings["passes"].all()
    assert {"Microglia more abundant", "T cell more abundant", "Spp1:Cd44 more co-expressed"} <= set(
        top_findings["finding"]
    )
    upregulated_genes = top_findings[(top_findings["kind"] == "expression") & (top_findings["effect"] > 0)].set_index(
        "label"
    )["gene"]
    assert upregulated_genes["Microglia"] in gene_programs.parse_symbols(gene_programs.LESION_MICROGLIA)
    assert upregulated_genes["Astrocyte"] in gene_programs.parse_symbols(gene_programs.REACTIVE_ASTROCYTE)


def test_clicking_a_finding_shows_its_replicates_map_and_table(server_url, visit, demo_dataset):
    session, findings = (
        visit(server_url).open_page("compare"),
        run(CompareOverview(), demo_dataset).table()["finding"].tolist(),
    )
    click_point(session, "effects", 150, findings.index("Microglia more abundant"))
    assert session.get_text("#dots-title") == "Microglia"
    assert max(read_replicate_values(session)[:4]) < min(read_replicate_values(session)[4:])
    assert "Microglia" in session.get_text("#tissue-panel .map-legend")

    points = session.read_figure("dots")["data"][-1]
    unmapped_unit_index = next(
        unit_index for unit_index in range(8, 12) if not points["marker"]["line"]["width"][unit_index]
    )
    click_point(session, "dots", points["x"][unmapped_unit_index], points["y"][unmapped_unit_index])
    assert f"Chronic {unmapped_unit_index - 7}" in session.page.text_content("#tissue-panel .map-titles")

    session.click_button("Details")
    assert (session.query["tab"], session.get_text("#dots-title")) == ("composition", "Microglia")
    session.choose_option("versus", "Acute")
    assert len(read_replicate_values(session)) == 8
    with session.page.expect_download() as download:
        session.click_button("CSV")
    table = pd.read_csv(download.value.path()).set_index("label")
    assert table.loc["Microglia", "q_value"] < 0.05 < table.loc["Microglia", "effect"]


def test_every_tab_selects_a_default_row_and_fits_the_screen(server_url, visit):
    session = visit(server_url, theme="dark").open_page("compare")
    for tab_title in [tab.title for tab in PAGE.tabs if tab.name in COMPARISON_KINDS]:
        session.page.locator("#tabs").get_by_text(tab_title).click()
        assert len(read_replicate_values(session.wait_until_idle())) == 12
        assert "95% interval" in session.get_text("#dots-caption")
        map_bounds = session.page.locator("#tissue-panel").bounding_box()
        assert map_bounds["y"] + map_bounds["height"] <= 768
    session.click_button("Maps").enter_text("gene", "Spp1")
    assert "Spp1 by condition" in session.get_text("#tissues-title")


def test_enrichment_button_opens_gene_set_enrichment(server_url, visit):
    session = (
        visit(server_url).open_page("compare", tab="expression", expressed_in="Microglia").click_button("Enrichment")
    )
    assert "Lesion-associated microglia" in session.get_text("#gene-sets-panel")


def test_p_values_appear_once_a_replicate_column_is_selected(server_url, visit):
    session = visit(server_url).open_page("compare", dataset="no replicates", tab="composition")
    assert "No p-values" in session.get_text(".notice-warning")
    assert "not tested" in session.get_text("#dots-caption")
    session.choose_option("replicate", "animal")
    assert "No p-values" not in session.get_text()
    assert len(read_replicate_values(session)) == 8


def test_trend_uses_the_order_in_which_conditions_are_selected(server_url, visit):
    session = visit(server_url).open_page("compare", dataset="unordered", tab="composition")
    session.choose_option("versus", "A trend across conditions")
    assert "cannot be determined from their names" in session.get_text()
    session.get_control("order").click()
    for name in "treated", "control", "early":
        session.page.locator(".dash-dropdown-option", has_text=name).click()
        session.wait_until_idle()
    assert "trend along treated, control, early" in session.get_text("#effects-caption")


def test_saved_subgroups_become_the_conditions(server_url, visit):
    session = (
        visit(server_url)
        .open_page("compare", tab="replicates", among="Chronic")
        .click_button("Save as conditions", wait_for_jobs=False)
    )
    session.click_button("Composition")
    assert session.read_figure("dots")["layout"]["xaxis"]["ticktext"] == ["Control", "Acute", "Chronic 1", "Chronic 2"]
    assert "differ by construction" in session.get_text(".notice-warning")


def test_every_tab_is_visible_beside_the_save_button(server_url, visit):
    session = visit(server_url).open_page("compare", tab="composition")
    assert session.page.get_by_role("button", name="Save to dataset").is_visible()
    assert len({tab.bounding_box()["y"] for tab in session.page.locator("#tabs button").all()}) == 1
    session.open_page("compare", tab="composition", selection="0" * 20)  # adds a button to the tab bar
    assert session.page.locator("#tabs").evaluate("(tabs) => tabs.scrollWidth <= tabs.clientWidth")


def test_workflow_from_neighbourhood_to_gene_sets_finds_lesion_microglia(server_url, visit):
    """Follow the REMAP paper's analysis: neighbours, niches, a subpopulation, its genes and their gene sets."""
    session = visit(server_url).open_page("compare").click_button("Neighbourhood")
    assert session.get_text("#dots-title") == "Microglia around Microglia"
    assert 3 * max(read_replicate_values(session)[:4]) < min(read_replicate_values(session)[4:])

    session.click_button("Niches").choose_option("anchor", "Microglia")
    assert session.get_text("#body h2").startswith("Niches around Microglia")
    assert "Microglia" in session.get_text("#factors-panel")

    session.click_button("Subpopulations")
    bars = session.read_figure("subpopulations")["data"]
    microglia_bars = next(bar for bar in bars if bar["hovertext"][0].startswith("Microglia"))
    row = max(range(len(microglia_bars["x"])), key=microglia_bars["x"].__getitem__)
    click_point(session, "subpopulations", 0.5, microglia_bars["y"][row])
    assert "near Microglia" in session.query["subpopulation"]

    session.click_button("Differential expression")
    lesion_genes = gene_programs.parse_symbols(gene_programs.LESION_MICROGLIA)
    assert sum(gene in session.get_text("#genes-panel") for gene in lesion_genes) >= 4

    session.page.locator("#volcano-panel").get_by_role("button", name="Enrichment").click()
    assert "Lesion-associated microglia" in session.wait_until_idle().get_text(
        "#gene-sets-panel .ag-row[row-index='0']"
    )
