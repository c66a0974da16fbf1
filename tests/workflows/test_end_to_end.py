"""A new user's workflow in a browser: import two files, denoise one, map the other onto it, and open every page."""

import anndata as ad
import numpy as np
import psutil
import pytest
from scipy import sparse

from nichelens.dashboard.framework.registry import load_pages
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.present.rendered_pin import RenderedPin
from nichelens.dashboard.pages.present.tour import add_tour
from nichelens.data.simulation.atlas import simulate_atlas
from nichelens.models.demo import add_demo
from tests.browser import run_server
from tests.forms.helpers import create_context


def write_unlabelled_h5ad(path, imported, cell_indices):
    adata = ad.AnnData(sparse.csr_matrix(imported.values[cell_indices]))
    adata.obs_names, adata.var_names = imported.cell_ids[cell_indices], imported.genes["name"].tolist()
    if imported.positions is not None:
        adata.obsm["spatial"] = imported.positions[cell_indices]
    adata.write_h5ad(path)


def list_mapped_files(library):
    """Return the files that the server has mapped into memory. No other child process has this library and a port."""
    arguments = {str(library.directory), "--port"}
    (server,) = (child for child in psutil.Process().children() if arguments <= set(child.cmdline()))
    return [region.path for region in server.memory_maps()]


def import_files(session):
    assert "No datasets yet" in session.open_page("explore").get_text()
    for name in "tissue", "nuclei":
        session.open_page("datasets", tab="add").click_button(f"{name}.h5ad").click_button("Add to the library")


def start_denoising_and_close_tab(session):
    session.click_button("Train").choose_option("dataset", "tissue").click_button("Denoise", wait_for_jobs=False)
    session.page.wait_for_selector("#fit-jobs .js-plotly-plot", timeout=240_000)  # the live loss curve
    session.page.close()


def map_nuclei(session):
    session.choose_option("dataset", "nuclei").click_button("Spatial mapping (REMAP)")
    session.click_button("Map cells", wait_for_jobs=False).page.wait_for_selector("#fit-jobs .panel")
    assert "Pair-distance r" in session.wait_until_idle().get_text()


def check_analysis_pages(session):
    for name in "tissue", "nuclei":
        for page in "explore", "colocalization", "niches", "genes":
            session.open_page(page, dataset=name)
            assert session.page.locator("#body .empty-state").count() == 0, session.get_text("#body")
            plots = session.get_map("beside") if page == "explore" else session.page.locator(".js-plotly-plot")
            assert plots.count()
            assert ("Predicted positions" in session.get_text()) == (name == "nuclei")
    with session.page.expect_download() as download:
        session.click_button("CSV")
    assert download.value.path().read_text().startswith("label,gene,log2_fold_change,score")


def check_layers(session):
    session.open_page("explore", dataset="tissue", colour="gene", gene="Mbp", beside="raw", layer="raw")
    raw_pixels = session.read_map_pixels("tissue")
    for layer in "Generated", "Corrected", "Raw":
        pixels = session.choose_option("layer", layer).read_map_pixels("tissue")
        assert np.array_equal(pixels, raw_pixels) == (layer == "Raw")
        assert not np.array_equal(pixels, session.read_map_pixels("beside"))  # it shows the other layer
    assert "Mbp, residual" in session.choose_option("colour", "Gene, residual").get_text()


def check_posterior_of_a_clicked_cell(session, library):
    session.open_page("explore", dataset="nuclei", beside="reference", dots=2)
    reference_positions = library.dataset("tissue").layout().positions
    centre = (reference_positions.min(axis=0) + reference_positions.max(axis=0)) / 2
    x, y = library.dataset("nuclei").layout().positions[0] - centre
    session.page.mouse.click(*session.to_page_coordinates("tissue", x, y))
    session.page.wait_for_url("**cell=**")
    shapes = session.wait_until_idle().read_map("tissue")["shapes"]
    assert len(shapes) == 2  # the probable positions and the cell


@pytest.mark.skipif(not psutil.LINUX, reason="reads the server's memory map")
def test_workflow_from_unlabelled_files_recovers_the_simulated_truth(library, visit, tmp_path):
    atlas = simulate_atlas(1500, 600)
    tissue_indices = np.flatnonzero(atlas.tissue.columns["sample"] == "Chronic 1")
    nuclei_indices = np.flatnonzero(atlas.dissociated.columns["sample"] == "Chronic 1")
    write_unlabelled_h5ad(tmp_path / "tissue.h5ad", atlas.tissue, tissue_indices)
    write_unlabelled_h5ad(tmp_path / "nuclei.h5ad", atlas.dissociated, nuclei_indices)
    with run_server(library, "--allow", tmp_path) as url:
        import_files(session := visit(url))
        start_denoising_and_close_tab(session)
        session = visit(url).open_page("train", dataset="tissue")
        assert "already in the library" in session.click_button("Denoise").get_text(".message")
        map_nuclei(session)
        check_analysis_pages(session)
        check_layers(session)
        check_posterior_of_a_clicked_cell(session, library)
        for page in load_pages():
            session.open_page(page, dataset="tissue")
        mapped_files = " ".join(list_mapped_files(library))

    assert "/numpy/" in mapped_files
    # anndata and scanpy are pure Python, but both import h5py.
    assert [package for package in ("torch", "h5py") if f"/{package}/" in mapped_files] == []
    tissue, nuclei = library.dataset("tissue"), library.dataset("nuclei")
    raw_error, corrected_error = (
        (tissue.sparse_layer(layer).by_cell - atlas.true_counts[tissue_indices]).power(2).sum()
        for layer in ("raw", "corrected")
    )
    assert corrected_error < 0.7 * raw_error  # transcripts of genes that neighbours share are retained
    position_errors = np.linalg.norm(
        nuclei.get_current_result("locate").array("mean_positions") - atlas.true_positions[nuclei_indices], axis=1
    )
    assert np.median(position_errors) < 0.12 * np.ptp(tissue.layout().positions[:, 0])


def test_tour_pins_refer_to_existing_pages_and_tabs(library):
    tissue, _ = add_demo(library, simulate_atlas(300, 40))
    tour = add_tour(tissue)
    assert add_tour(tissue) == tour
    for pin in tour.pins:
        url_state = UrlState.from_url(pin.url)
        assert url_state.get_text("tab") in [None, *(tab.name for tab in load_pages()[url_state.page].tabs)]
    rendered_pin = RenderedPin.from_url_state(
        create_context(library, "present"), UrlState.from_pin_url(tour.pins[3].url)
    )
    assert rendered_pin.context.controls.values["a"] == "Microglia"
    assert rendered_pin.describe_methods().startswith("The simulated dataset")
