"""The tutorial docs/tutorials/hypothalamus.md in a browser: labels, imputed genes, domains and spatial mapping.

The dissociated cells have no gene that the panel lacks, so the section is imported without `WITHHELD_GENES`, and
without the authors' labels. Both are the ground truth.
"""

import shutil

import anndata as ad
import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from tests.browser import RENDER_TIMEOUT_MS, run_server
from tests.forms.helpers import read_column

WITHHELD_GENES = ["Aqp4", "Cd24a", "Ermn", "Fn1"]  # astrocytes, ependyma, myelin, vessels
# The authors' class of a MERFISH cell -> its label among the dissociated cells
REFERENCE_LABELS = {
    "Astrocyte": "Astrocytes",
    "OD Immature": "Immature oligodendrocyte",
    "OD Mature": "Mature oligodendrocyte",
    "Pericytes": "Mural",
    **{name: name for name in ("Endothelial", "Ependymal", "Excitatory", "Inhibitory", "Microglia")},
}
REMAP_EFFORT = 0.3  # shortens the training
VENTRICLE_MARGIN_UM = 50


def write_input_files(directory, section, shared_data):
    directory.mkdir()
    reduced = section[:, ~section.var_names.isin(WITHHELD_GENES)].copy()
    reduced.obs = reduced.obs[["sample"]]
    reduced.write_h5ad(directory / "section.h5ad")
    shutil.copyfile(shared_data / "scrna_hypothalamus.h5ad", directory / "cells.h5ad")


def run_fit(session, button_label, report_text):
    session.click_button(button_label, wait_for_jobs=False)
    session.page.locator("#fit-report").get_by_text(report_text).first.wait_for(timeout=RENDER_TIMEOUT_MS)
    return session.wait_until_idle()


def transfer_labels(session, library):
    """Transfer and adopt the labels, and return the report's number of cells by label."""
    run_fit(session.click_button("Train").click_button("Label transfer"), "Transfer labels", "The two datasets match")
    cell_counts = dict(zip(*(read_column(session, "types", name) for name in ("label", "n_cells")), strict=True))
    del cell_counts["(unassigned)"]
    assert sum(session.read_figure("histogram")["data"][0]["y"]) == sum(cell_counts.values())
    assert "These labels are the dataset's cell types" in session.click_button("Use as cell types").get_text()
    session.click_button("Undo")
    assert library.dataset("section").roles.label is None
    session.click_button("Use as cell types")
    return cell_counts


def impute_genes(session):
    """Impute the withheld genes, and return the report's expected r by gene."""
    run_fit(session.click_button("Imputation"), "Impute genes", "Held-out r by cell")
    assert "Sgk1, held out and imputed" in session.choose_option("held-out", "Sgk1").get_text()
    return dict(zip(*(read_column(session, "imputed-genes", name) for name in ("name", "expected_r")), strict=True))


def map_cells(session):
    session.click_button("Train").choose_option("dataset", "cells").click_button("Spatial mapping (REMAP)")
    session.page.get_by_text("More options").click()
    run_fit(session.enter_text("effort", REMAP_EFFORT), "Map cells", "Verdict by cell type")
    assert "Mapping verdict: rough" in session.get_text()
    assert "rejected for 'Fibroblast'" in session.get_text()


def download_section(session):
    session.click_button("Datasets").click_button("Details").enter_text("export-imputed", ", ".join(WITHHELD_GENES))
    with session.click_button("Export as .h5ad").page.expect_download() as download:
        session.page.get_by_role("link", name="Download section").click()
    session.click_button("Close")
    return ad.read_h5ad(download.value.path())


def explore_imputed_gene(session):
    session.click_button("Train").choose_option("dataset", "section").click_button("Imputation")
    session.page.locator("#imputed-genes-panel .ag-cell", has_text="Cd24a").click()
    session.wait_until_idle().click_button("Explore Cd24a", wait_for_jobs=False)
    assert "Cd24a (imputed, expected r" in session.get_text("#first-map")
    session.get_control("gene").fill("erm")
    assert session.page.locator("#gene-suggestions option[value='Ermn']").text_content().startswith("imputed")


def check_labels(exported, section, cell_counts):
    labels = exported.obs["transferred_label"]
    assert labels.value_counts().to_dict() == cell_counts
    expected = section.obs["cell_class"].astype(str).map(REFERENCE_LABELS).dropna()  # without "Ambiguous"
    is_correct = labels[expected.index].astype(str) == expected
    assert is_correct.mean() > 0.85
    assert is_correct.groupby(expected).mean().min() > 0.7


def check_imputed_genes(exported, section, expected_r):
    assert sorted(expected_r) == WITHHELD_GENES
    counts = pd.DataFrame(section.X.toarray(), section.obs_names, section.var_names)
    measured = np.log1p(counts.div(counts.sum(axis=1), axis=0) * counts.sum(axis=1).median()).fillna(0)
    _, neighbours = KDTree(section.obsm["spatial"]).query(section.obsm["spatial"], 30)
    for gene in WITHHELD_GENES:
        values = np.stack([exported.obsm["imputed_expression"][gene].fillna(0), measured[gene]])
        cell_r, map_r = np.corrcoef(values)[0, 1], np.corrcoef(values[:, neighbours].mean(axis=2))[0, 1]
        assert cell_r > max(0.5, expected_r[gene] - 0.15), gene
        assert map_r > 0.7, gene


def check_domains(exported, section):
    """One domain is the wall of the third ventricle, and another a fibre tract on both sides of it."""
    domains, classes = exported.obs["spatial_domain"], section.obs["cell_class"]
    fractions = pd.crosstab(domains, classes, normalize="index")
    is_wall, is_tract = (domains == fractions[name].idxmax() for name in ("Ependymal", "OD Mature"))
    assert fractions["Ependymal"].max() > 0.7
    assert is_wall[classes == "Ependymal"].mean() > 0.85
    assert fractions["OD Mature"].max() > 0.5
    x = section.obsm["spatial"][:, 0]
    assert 0.25 < (x[is_tract] < np.median(x[is_wall])).mean() < 0.75


def check_mapping(cells, section):
    """Dissociated ependymal cells lie at the ventricle, and neurons do not."""
    positions, labels = cells.layout().positions, cells.get_column("cell_type").series.to_numpy()
    is_mapped = np.isfinite(positions).all(axis=1)
    distances, _ = KDTree(section.obsm["spatial"][section.obs["cell_class"] == "Ependymal"]).query(positions[is_mapped])
    fractions = pd.Series(distances < VENTRICLE_MARGIN_UM).groupby(labels[is_mapped]).mean()
    assert fractions["Ependymal"] > 0.4
    assert fractions[["Excitatory", "Inhibitory"]].max() < 0.15


def test_dissociated_cells_recover_withheld_labels_and_genes(library, visit, shared_data, tmp_path):
    section = ad.read_h5ad(shared_data / "merfish_hypothalamus.h5ad")
    write_input_files(tmp_path / "input", section, shared_data)
    with run_server(library, "--allow", tmp_path / "input") as url:
        session = visit(url).open_page("datasets").click_button("Add a dataset")
        session.click_button("cells.h5ad").click_button("Add to the library").click_button("Add another")
        session.click_button("section.h5ad").click_button("Add to the library")
        cell_counts, expected_r = transfer_labels(session, library), impute_genes(session)
        session.click_button("Niches", wait_for_jobs=False).click_button("Spatial domains")
        assert "with the column 'spatial_domain'" in session.click_button("Save to dataset").get_text(".message")
        exported = download_section(session)
        map_cells(session)
        explore_imputed_gene(session)
        session.page.close()  # it polls the UMAP job, which would fail once the server stops

    assert exported.obs_names.equals(section.obs_names)
    check_labels(exported, section, cell_counts)
    check_imputed_genes(exported, section, expected_r)
    check_domains(exported, section)
    check_mapping(library.dataset("cells"), section)
