"""The Genes page, mostly in a real browser."""

import io

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from nichelens.dashboard.cli import main
from nichelens.dashboard.framework.screen import Screen
from nichelens.dashboard.shell.routing import render_tab
from nichelens.data.core.standard_outputs import LayersOutput, LayoutOutput
from nichelens.data.library import Library
from nichelens.data.simulation.atlas import simulate_atlas
from nichelens.models.demo import add_demo
from nichelens.models.running import run
from nichelens.models.tasks.differential import Differential
from nichelens.models.tasks.ligand_receptor import LigandReceptor
from tests.browser import run_server
from tests.builders import reorder_by_gene, simulate_striped_tissue, store_current_result
from tests.forms.helpers import create_context, download_csv
from tests.genes.builders import add_pairs, simulate_signalling_tissue
from tests.genes.test_resources import HALLMARK

READ_ROWS_SCRIPT = """(cells) => cells.map(
    (cell) => [Number(cell.closest(".ag-row").getAttribute("row-index")), cell.innerText]
)"""


@pytest.fixture(scope="module")
def demo_library(tmp_path_factory):
    library = Library(tmp_path_factory.mktemp("demo"))
    add_demo(library, simulate_atlas(cells_per_section=700, cells_per_specimen=50))
    return library


@pytest.fixture(scope="module")
def cortex(demo_library):
    return demo_library.list_datasets()[0]


@pytest.fixture(scope="module")
def url(demo_library):
    with run_server(demo_library) as server_url:
        yield server_url


@pytest.fixture
def fitted_dataset(library):
    """Return a signalling tissue with synthetic fits of both models.

    The corrected layer lacks the ligand's background counts, and the predicted layout has the positions permuted.
    """
    imported = simulate_signalling_tissue(seed=1)[0]
    add_pairs(library, [(0, 1)])
    dataset = library.add_dataset(imported, "tissue")
    counts, sections = dataset.sparse_layer().by_cell, dataset.sections
    corrected_values = np.where((counts.indices == 0) & (counts.data < 3), 0.001, counts.data).astype(np.float32)
    layers = LayersOutput(
        corrected_values=corrected_values,
        corrected_values_by_gene=reorder_by_gene(dataset, corrected_values),
        decoder_hidden=np.zeros((dataset.n_cells, 1), np.float32),
        gene_weights=np.zeros((dataset.n_genes, 1), np.float32),
        gene_offsets=np.zeros((1, dataset.n_genes), np.float32),
        batch_codes=np.zeros(dataset.n_cells, np.int32),
        log_normalizer=np.full(dataset.n_cells, np.log(dataset.n_genes), np.float32),
    )
    layout = LayoutOutput(
        positions=imported.positions[::-1],
        coordinate_system_codes=sections.codes,
        coordinate_system_names=sections.names,
        facet_codes=sections.codes,
        facet_names=sections.names,
        unit="µm",
        y_down=False,
    )
    return store_current_result(store_current_result(dataset, "denoise", layers), "locate", layout)


def read_visible_column(session, table_name, column):
    """Return the texts of a column in the rows that the grid displays, from top to bottom."""
    session.page.wait_for_selector(f"#{table_name}-panel .ag-row")
    cells = session.page.locator(f"#{table_name}-panel .ag-row [col-id='{column}']")
    return [text for _, text in sorted(cells.evaluate_all(READ_ROWS_SCRIPT))]


def click_point(session, figure_name, x, y):
    """Click at the data coordinates `x` and `y`, after hovering there, since plotly reports only hovered points."""
    page_x, page_y = session.to_page_coordinates(figure_name, x, y)
    session.page.mouse.move(page_x + 1, page_y)
    session.page.wait_for_timeout(200)
    session.page.mouse.click(page_x, page_y, delay=50)
    session.wait_until_idle()


def test_gene_table_matches_the_command_and_supports_sort_search_and_click(demo_library, cortex, url, visit):
    session = visit(url).open_page("genes", tab="de", group="Microglia", reference="Astrocyte")
    table = download_csv(session)
    arguments = ["analyze", "differential", cortex.id, "--group", "Microglia", "--reference", "Astrocyte"]
    expected_csv = CliRunner().invoke(main, [*arguments, "--library", str(demo_library.directory)]).stdout
    pd.testing.assert_frame_equal(table, pd.read_csv(io.StringIO(expected_csv)))
    assert read_visible_column(session, "genes", "gene")[0] == table["gene"][0]

    session.page.locator("#genes-panel .ag-header-cell[col-id='score']").click()
    assert read_visible_column(session.wait_until_idle(), "genes", "gene")[0] == table["gene"].iloc[-1]

    session.page.locator("#genes-panel input[type='search']").fill("aqp4")
    session.page.wait_for_function("document.querySelectorAll('#genes-panel .ag-row').length === 1")
    session.page.locator("#genes-panel .ag-row").click()
    assert session.wait_until_idle().get_text("#tissue-title").startswith("Aqp4 in ")
    assert session.get_text("#violins-title") == "Aqp4 by group"
    assert "no evidence about conditions" in session.get_text("#footnote")


def test_click_on_the_dot_plot_maps_the_gene(url, visit):
    session = visit(url, theme="dark").open_page("genes")
    gene = session.read_figure("dots")["layout"]["xaxis"]["ticktext"][4]
    click_point(session, "dots", 4, 2)
    assert session.get_text("#tissue-title").startswith(f"{gene} in ")


def test_click_on_the_volcano_selects_the_gene(cortex, url, visit):
    session = visit(url).open_page("genes", tab="de", group="Astrocyte")
    last_row = run(Differential(group=("Astrocyte",)), cortex).table().iloc[-1]
    click_point(session, "volcano", last_row["log2_fold_change"], -last_row["score"])
    assert session.query["gene"] == last_row["gene"]


def test_selection_is_compared_and_enriched_with_a_warning_only_across_conditions(cortex, url, visit):
    labels = cortex.get_labels()
    microglia_selection = cortex.create_selection(labels.codes == labels.names.index("Microglia")).fingerprint
    session = (
        visit(url).open_page("genes", selection=microglia_selection).click_button("Compare it with all other cells")
    )
    assert session.get_text("#genes-title") == "selection against other cells"
    assert "different conditions" not in session.get_text()

    session.open_page(
        "genes", tab="de", selection=microglia_selection, column="condition", group="Chronic", reference="Control"
    )
    assert {"Spp1", "Cst7"} <= set(read_visible_column(session, "genes", "gene")[:8])
    assert "different conditions" in session.get_text()

    session.click_button("Enrichment")
    assert read_visible_column(session, "gene-sets", "gene_set")[0] == "Lesion-associated microglia"
    assert "different conditions" in session.get_text()
    session.page.locator("#gene-sets-panel .ag-row", has_text="Homeostatic microglia").first.click()
    assert session.wait_until_idle().get_text("#tissue-title").startswith("Homeostatic microglia")


def test_click_on_a_ligand_receptor_pair_shows_its_map_and_chord_diagram(url, visit):
    session = visit(url).open_page("genes", tab="signals")
    session.page.locator("#pairs-panel input[type='search']").fill("Spp1")
    session.page.locator("#pairs-panel .ag-row", has_text="Cd44").click()
    assert session.wait_until_idle().get_text("#tissue-title").startswith("Spp1:Cd44 in ")
    ribbon_labels = [trace["text"] for trace in session.read_figure("chord")["data"] if "→" in trace["text"]]
    assert ribbon_labels[-1].startswith("Microglia → Astrocyte")
    assert "Both" in session.choose_option("shows", "Both genes").get_text("#tissue-panel")


def test_pseudotime_tab_defaults_to_the_affected_type_and_runs_as_a_job(url, visit):
    session = visit(url).open_page("genes", tab="pseudotime")
    assert "Microglia" in session.get_control("types").inner_text()
    assert "Control" in session.get_control("root").inner_text()
    assert {"Spp1", "Cst7"} <= set(read_visible_column(session, "pseudotime", "gene")[:8])
    control_mean, _, chronic_mean = session.read_figure("violins")["data"][-2]["y"][::3]
    assert chronic_mean > control_mean + 0.2


def test_resources_are_fetched_on_a_click_or_uploaded_and_then_listed(library, publisher, visit, tmp_path):
    library.add_dataset(simulate_striped_tissue(), "stripes")
    gmt_lines = [
        f"HALLMARK_STRIPE_{code}\t\t" + "\t".join(f"Gene{5 * code + offset}" for offset in range(5))
        for code in range(4)
    ]
    publisher.files = {HALLMARK: "\n".join(gmt_lines).encode()}
    (tmp_path / "pairs.csv").write_text("Ligand;Receptor\nGene0;Gene1\n")
    (tmp_path / "cells.csv").write_text("x,y\n1,2\n")
    with run_server(library) as server_url:
        session = visit(server_url).open_page("genes", tab="enrichment", group="Type 2")
        assert publisher.requested_paths == []
        session.click_button("Fetch Hallmark, mouse")
        assert session.get_text("#tissue-title") == "Stripe 2"
        session.click_button("Cell-cell communication").click_button("Add your own file")
        for file_name, message in ("cells.csv", "needs the columns"), ("pairs.csv", "Added pairs"):
            session.page.set_input_files("#resource-upload input", tmp_path / file_name)
            session.page.wait_for_selector(f".message:has-text('{message}')")
        assert "Hallmark, mouse" in session.wait_until_idle().get_text("#resource-list")
        assert read_visible_column(session.click_button("Cell-cell communication"), "pairs", "ligand") == ["Gene0"]


def test_ligand_receptor_task_uses_the_requested_layer_and_layout(fitted_dataset):
    raw_row, corrected_row, predicted_row = (
        run(LigandReceptor(**options), fitted_dataset).table().iloc[0]
        for options in ({"layer": "raw"}, {"layer": "corrected"}, {"layout": "predicted"})
    )
    assert corrected_row["moran_r"] > raw_row["moran_r"] > 0.1 > 0.02 > predicted_row["moran_r"]
    assert corrected_row["ligand_share"] < raw_row["ligand_share"] - 0.05


def test_differential_task_uses_the_requested_layer(fitted_dataset):
    raw_table, corrected_table = (
        run(Differential(group=("Bystander",), layer=layer, method="wilcoxon"), fitted_dataset)
        .table()
        .set_index("gene")
        for layer in ("raw", "corrected")
    )
    assert corrected_table["share"]["Gene0"] < 0.01 < 0.05 < raw_table["share"]["Gene0"]


@pytest.mark.usefixtures("fitted_dataset")
def test_exported_titles_name_the_layer_and_the_predicted_layout(library):
    context = create_context(library, "genes", tab="signals", layer="corrected", layout="predicted")
    figures = render_tab(context.derive_context(screen=Screen(is_print=True))).figures
    assert figures["chord"].title == "Gene0:Gene1, by cell type (corrected, predicted positions)"
    assert "predicted positions" in figures["tissue"].title
