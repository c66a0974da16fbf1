"""The tutorial docs/tutorials/spinal-cord.md in a browser: exclude a failed run, compare the sexes, continue in R."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.browser import run_server
from tests.forms.helpers import read_column
from tests.readers.test_r_exports import run_r, to_numbers

FILE_NAME = "merfish_spinal_cord_sex_10mice.h5ad"
EXCLUSION_TEXT = "Quality control excluded 302 of 10,000 cells (3.02%) and retained 9,698: 302 with run '20240422'"
CELL_TYPE, GENE = "astrocyte_2", "Ptgds"
READ_PSEUDOBULK = f"""
pseudobulk <- read_pseudobulk(directory)
emit("animals", pseudobulk$design$replicate)
emit("genes", rownames(pseudobulk$counts))
emit("counts", as.matrix(pseudobulk$counts))
samples <- subset(pseudobulk$group_design, group == "{CELL_TYPE}" & has_enough_cells)
counts <- as.matrix(pseudobulk$group_counts[, samples$sample])
model <- glm(counts["{GENE}", ] ~ condition, quasipoisson, samples, offset = log(colSums(counts)))
emit("effect", coef(model)[["conditionmale"]] / log(2))
emit("methods", paste(readLines(file.path(directory, "methods.txt")), collapse = " "))
"""
READ_CELLS = """
cells <- read_cells(directory)
emit("cell_ids", colnames(cells$counts))
emit("gene_totals", Matrix::rowSums(cells$counts))
emit("runs", cells$metadata$run)
emit("coordinates", cells$coordinates)
emit("results", names(unlist(cells$results, recursive = FALSE)))
emit("methods", paste(cells$methods, collapse = " "))
"""


def get_counts(adata):
    return pd.DataFrame(adata.X.toarray(), adata.obs_names, adata.var_names)


def import_study(session):
    session.open_page("datasets").click_button("Add a dataset").click_button(FILE_NAME)
    session.choose_option("replicate", "animal").choose_option("condition", "condition")
    session.page.get_by_label("Name", exact=True).fill("Cord")
    assert "Quality control flags run 20240422." in session.click_button("Add to the library").get_text()


def exclude_run(session, library):
    outlier_text = session.click_button("Show").get_text("#outliers-panel")
    assert outlier_text.count("Exclude") == 1
    assert "run 20240422 (302 cells): median counts 11" in outlier_text
    assert "9,698 of 10,000 cells" in session.click_button("Exclude").get_text("#state")
    assert "9,698" not in session.click_button("Undo").get_text("#state")
    assert library.dataset("Cord").n_cells == 10_000
    session.click_button("Exclude")


def check_composition(session, cells):
    """No type changes, and the rank test of the top type equals SciPy's on the passing cells."""
    session.click_button("Composition")
    labels, q_values, rank_p_values = (
        read_column(session, "tests", name) for name in ("label", "q_value", "rank_p_value")
    )
    assert min(filter(None, q_values)) > 0.05
    labelled = cells[cells["cell_type"] != "Unlabelled"]
    fractions = (labelled["cell_type"] == labels[0]).groupby([labelled["condition"], labelled["animal"]]).mean()
    expected = stats.mannwhitneyu(fractions["male"], fractions["female"]).pvalue
    assert rank_p_values[0] == pytest.approx(expected, rel=0.05)


def download_filtered_genes(session):
    """Filter the genes of all cell types by p-value, and return the downloaded table."""
    session.page.get_by_text("All cell types in the table").click()
    session.wait_until_idle().page.click("#tests-panel [col-id='p_value'] .ag-header-cell-filter-button")
    session.page.locator(".column-filter").get_by_label("Value", exact=True).first.fill("0.05")
    with session.click_button("Apply").page.expect_download() as download:
        session.click_button("CSV")
    assert download.value.suggested_filename == "Cord_Pseudobulk-DE_male-vs-female_filtered.csv"
    genes = pd.read_csv(download.value.path())
    assert genes["gene"].tolist() == read_column(session, "tests", "gene")
    return genes


def download_export(session, label):
    link = session.click_button(label).page.get_by_role("link", name="Download Cord")
    assert link.bounding_box()["y"] > 0  # the body scrolls up to it
    with session.page.expect_download() as download:
        link.click()
    return download.value.path()


def check_pseudobulk_in_r(path, passing, expected_effect):
    values = run_r(READ_PSEUDOBULK, path)
    expected_counts = get_counts(passing).groupby(passing.obs["animal"]).sum().loc[values["animals"], values["genes"]]
    np.testing.assert_array_equal(to_numbers(values["counts"], (200, 10)), expected_counts.T)
    assert float(values["effect"][0]) == pytest.approx(expected_effect, abs=0.3)
    assert EXCLUSION_TEXT in values["methods"][0]


def check_bundle_in_r(path, passing):
    values = run_r(READ_CELLS, path)
    assert values["cell_ids"] == passing.obs_names.tolist()
    assert values["runs"] == passing.obs["run"].tolist()
    np.testing.assert_array_equal(to_numbers(values["gene_totals"], 200), get_counts(passing).sum())
    np.testing.assert_allclose(to_numbers(values["coordinates"], (-1, 2)), passing.obsm["spatial"], atol=0.01)
    assert any("expression" in name for name in values["results"])
    assert EXCLUSION_TEXT in values["methods"][0]


def test_failed_run_is_excluded_and_the_comparison_of_sexes_opens_in_r(library, visit, shared_data):
    adata = ad.read_h5ad(shared_data / FILE_NAME)
    passing = adata[adata.obs["run"] != get_counts(adata).sum(axis=1).groupby(adata.obs["run"]).median().idxmin()]
    with run_server(library, "--allow", shared_data) as url:
        import_study(session := visit(url))

        # A second tab makes a pin and a link before the exclusion.
        earlier_tab = visit(url).open_page("compare", tab="composition")
        earlier_url, earlier_effects = earlier_tab.page.url, read_column(earlier_tab, "tests", "effect")
        earlier_tab.pin_view("All runs")

        exclude_run(session.click_button("Check its quality"), library)
        assert "No significant changes, male vs female" in session.click_button("Compare").get_text()
        check_composition(session, passing.obs)
        effects = read_column(session, "tests", "effect")
        assert effects != earlier_effects

        earlier_tab.page.goto(earlier_url)
        assert read_column(earlier_tab, "tests", "effect") == earlier_effects
        assert read_column(earlier_tab.click_button("Show the current filter"), "tests", "effect") == effects
        earlier_tab.page.close()

        genes = download_filtered_genes(session.click_button("Pseudobulk DE"))
        assert genes["label"].nunique() > 1
        assert genes["p_value"].max() < 0.05 < genes["q_value"].min()
        top_gene = genes.loc[genes["p_value"].idxmin()]
        assert top_gene[["label", "gene", "spill_over_source"]].tolist() == [CELL_TYPE, GENE, "meninges_1"]
        pseudobulk_path = download_export(session, "Export pseudobulk")
        session.click_button("Close").click_button("Save to dataset").pin_view("Without the failed run")

        first_methods = session.click_button("Present").get_text("#body")
        assert "Cord has 10,000 cells in 108 sections" in first_methods
        assert "Quality control excluded" not in first_methods
        session.page.get_by_text("Without the failed run").click()
        assert EXCLUSION_TEXT in session.wait_until_idle().get_text("#body")

        bundle_path = download_export(session.click_button("Datasets").click_button("Details"), "Export for R (.mtx)")

    check_pseudobulk_in_r(pseudobulk_path, passing, top_gene["log2_fold_change"])
    check_bundle_in_r(bundle_path, passing)
