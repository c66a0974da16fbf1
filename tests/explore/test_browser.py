"""The Explore page in a browser: selection, hover, zoom, figure export and stories."""

import hashlib
import io
from xml.etree import ElementTree

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from nichelens.data.library import Library
from nichelens.models.running import run
from nichelens.models.tasks.umap import Umap
from tests.browser import run_server
from tests.builders import simulate_striped_tissue

MARKUP = "<b>T</b> & <a href='x'>NK</a>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    library, imported = Library(tmp_path_factory.mktemp("library")), simulate_striped_tissue(1500, n_sections=1)
    imported.columns["markup"] = pd.Categorical(np.where(imported.positions[:, 0] < 200, MARKUP, None))
    dataset = library.add_dataset(imported, "stripes")
    run(Umap(), dataset)
    with run_server(library) as url:
        yield url, dataset


def to_plane(dataset, x, y):
    """Convert section coordinates to those of the map, on which a single section is centred."""
    positions = dataset.layout().positions
    return np.array([x, y]) - (positions.min(axis=0) + positions.max(axis=0)) / 2


def read_raster(session, name):
    return hashlib.sha256(session.read_map_pixels(name)).hexdigest()


def read_selection_mask(session, dataset):
    return dataset.get_selection(session.query["selection"]).mask


def test_lasso_selects_in_both_maps_and_is_stored_in_url(server, visit):
    url, dataset = server
    session, x = visit(url).open_page("explore"), dataset.layout().positions[:, 0]
    unselected_raster = read_raster(session, "beside")
    session.drag_through(
        "tissue", [to_plane(dataset, *corner) for corner in [(100, -9), (200, -9), (200, 309), (100, 309), (100, 0)]]
    )
    mask = read_selection_mask(session, dataset)
    assert mask[(x > 103) & (x < 197)].all()
    assert not mask[(x < 97) | (x > 203)].any()
    assert f"{mask.sum():,} cells selected" in session.get_text("#state")
    assert set(session.get_text(".gene-links").replace("Gene", " ").split()[:5]) == set("56789")
    selected_raster = read_raster(session, "beside")
    assert selected_raster != unselected_raster

    second_session = visit(url).open_page("explore", **session.query)
    assert read_raster(second_session, "beside") == selected_raster
    session.page.go_back()
    assert read_raster(session.wait_until_idle(), "beside") == unselected_raster


def test_legend_box_and_range_selections_combine(server, visit):
    url, dataset = server
    session, type_codes, y = (
        visit(url).open_page("explore"),
        dataset.get_labels().codes,
        dataset.layout().positions[:, 1],
    )
    session.click_button("Type 0").choose_option("combine", "Adds to it").click_button("Type 2")
    np.testing.assert_array_equal(read_selection_mask(session, dataset), np.isin(type_codes, [0, 2]))
    session.choose_option("combine", "Is taken from it").choose_option("drag", "Box")
    session.drag_through("tissue", [to_plane(dataset, 150, 150), to_plane(dataset, 350, 320)])
    mask = read_selection_mask(session, dataset)
    assert mask[type_codes == 0].all()
    assert mask[(type_codes == 2) & (y < 147)].all()
    assert not mask[(type_codes == 2) & (y > 153)].any()
    session.choose_option("combine", "Intersects it").choose_option("colour", "Total counts")
    session.page.get_by_text("More options").click()
    session.page.get_by_label("Select values from").fill("65")
    session.click_button("Select")
    np.testing.assert_array_equal(
        read_selection_mask(session, dataset), mask & (dataset.sparse_layer().cell_totals >= 65)
    )


def test_selection_can_be_exported_subclustered_and_saved_as_label(server, visit):
    url, dataset = server
    session, is_outer_type = visit(url), np.isin(dataset.get_labels().codes, [0, 3])
    selection = dataset.create_selection(is_outer_type).fingerprint
    session.open_page("explore", selection=selection).click_button("Export")
    with session.page.expect_download() as download:
        session.page.get_by_text("Download the selected cells").click()
    assert ad.read_h5ad(download.value.path()).obs_names.tolist() == dataset.cell_ids[is_outer_type].tolist()
    session.click_button("Sub-cluster")
    assert "UMAP of the selection: subcluster" in session.get_text()
    session.click_button("Save to dataset")
    np.testing.assert_array_equal(dataset.library.dataset("stripes").get_labels("subcluster").codes >= 0, is_outer_type)
    session.open_page("explore", selection=selection).page.get_by_text("Save as a label").click()
    session.page.get_by_label("Name of these cells").fill("Edge")
    assert "Edge" in session.click_button("Save").get_text("#legends")
    np.testing.assert_array_equal(dataset.library.dataset("stripes").get_labels("my_labels").codes == 0, is_outer_type)


def test_gene_input_suggests_names_and_reports_unknown_gene(server, visit):
    session = visit(server[0]).open_page("explore").choose_option("colour", "Gene")
    session.get_control("gene").fill("")
    session.get_control("gene").press_sequentially("ne21")
    session.page.wait_for_function("document.querySelector('#gene-suggestions').options[0]?.value === 'Gene21'")
    assert "has no gene 'ne21'" in session.enter_text("gene", "ne21").get_text("#messages")
    assert "Gene7, raw" in session.enter_text("gene", "gene7").get_text("#tissue-title")
    session.page.go_back()
    assert session.wait_until_idle().get_control("gene").input_value() == "ne21"


def test_hover_identifies_cell_and_zoom_is_synchronized(server, visit):
    url, dataset = server
    session = visit(url).open_page("explore", beside="tissue")
    session.page.mouse.move(*session.to_page_coordinates("tissue", *to_plane(dataset, *dataset.layout().positions[7])))
    assert session.get_text(".hover-tooltip").split()[-1] == "cell7"
    initial_width = np.ptp(session.read_map("tissue")["viewport"][:2])
    session.page.mouse.wheel(0, -300)
    assert "zoom-tissue" in session.wait_until_idle().query
    first_range, second_range = (session.read_map(name)["viewport"][:2] for name in ("tissue", "beside"))
    assert np.ptp(first_range) < 0.95 * initial_width
    assert second_range == pytest.approx(first_range, abs=1)
    session.page.mouse.dblclick(*session.to_page_coordinates("tissue", np.mean(first_range), 0))
    assert "zoom-tissue" not in session.wait_until_idle().query


@pytest.mark.parametrize("query", [{"colour": "total"}, {"beside": "none"}], ids=["with colour bar", "full width"])
def test_hover_identifies_cell_after_window_resize(server, visit, query):
    url, dataset = server
    session = visit(url).open_page("explore", **query)
    session.page.set_viewport_size({"width": 1000, "height": 900})
    session.page.wait_for_timeout(500)  # resizing is debounced, and shows no busy indicator
    position = to_plane(dataset, *dataset.layout().positions[7])
    session.wait_until_idle().page.mouse.move(*session.to_page_coordinates("tissue", *position))
    assert session.get_text(".hover-tooltip").split()[-1] == "cell7"


@pytest.mark.parametrize("colour", ["blend", "difference", "share", "share-difference", "gene-set"])
def test_computed_variable_is_rendered(server, visit, colour):
    session = visit(server[0]).open_page(
        "explore", colour=colour, genes="Gene0, Gene1", gene="Gene0", gene2="Gene15", beside="none"
    )
    assert session.get_text("#messages") == ""
    assert ("Gene" if colour in ("blend", "difference", "gene-set") else "Type 0") in session.get_text("#tissue-title")


def test_exported_figure_has_vector_text_and_escaped_labels(server, visit):
    session, exported_files = visit(server[0]).open_page("explore", colour="column:markup"), {}
    assert session.get_text("#legends").splitlines() == [MARKUP, "(missing)"]
    for format_label in "SVG", "PNG, print resolution":
        session.page.locator("#tissue-panel").get_by_role("button", name="Export figure").click()
        with session.page.expect_download() as download:
            session.page.get_by_role("button", name=format_label).click()
        exported_files[format_label[:3]] = download.value.path().read_bytes()
    assert Image.open(io.BytesIO(exported_files["PNG"])).width > 2000
    texts = {"".join(text.itertext()) for text in ElementTree.fromstring(exported_files["SVG"]).findall(".//{*}text")}
    assert texts == {"Tissue: markup", "100 µm", MARKUP, "(missing)"}


def test_story_can_be_reordered_exported_and_presented(server, visit):
    session = visit(server[0], theme="dark")
    for title, query in ("Types", {}), (MARKUP, {"colour": "gene", "gene": "Gene3"}):
        session.open_page("explore", **query).page.locator("#pin-form summary").click()
        session.page.get_by_label("Title").fill(title)
        session.page.get_by_label("Note").fill("Seen in stripes")
        session.click_button("Pin this view")
    session.click_button("Present").click_button("Move later")
    assert session.get_text("#pins").splitlines() == [MARKUP, "Types"]
    assert "1,500 cells" in session.get_text("#methods-text")
    assert "UMAP (McInnes" in session.get_text("#methods-text")

    with session.page.expect_download() as download:
        session.click_button("HTML")
    handout = visit(server[0])
    handout.page.set_content(download.value.path().read_text())
    assert handout.page.locator("h2").all_inner_texts() == [f"1. {MARKUP}", "2. Types"]
    assert handout.page.evaluate("[...document.images].map((image) => image.naturalWidth > 0)") == [True] * 4
    assert handout.page.pdf(prefer_css_page_size=True).count(b"/Type /Page\n") == 2

    assert "Gene3" in session.click_button("Show").get_text("#tissue-title")
    session.page.keyboard.press("ArrowRight")
    assert session.wait_until_idle().get_text(".slide-bar h1") == "Types"
    assert "selection" in session.click_button("Type 1").query
    session.page.keyboard.press("Escape")
    assert "Pin 2 of 2" in session.wait_until_idle().get_text()
