"""The tutorial docs/tutorials/pancreas.md, in a browser, on a window of the Xenium pancreas without its labels."""

import re
import zipfile

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import shapely
from playwright.sync_api import expect

from nichelens.data.core.regions import read_region
from tests.browser import ACTION_TIMEOUT_MS, RENDER_TIMEOUT_MS, run_server
from tests.docs.pages import read_page
from tests.figures.helpers import run_poppler

WINDOW_UM = (2000, 500), (3800, 1700)  # the corners of an area with tumour glands, stroma and lymphoid aggregates
CELL_TYPE_MARKERS = {
    "Tumour": ["GPRC5A", "MALL"],
    "Ductal": ["CFTR", "FXYD2", "TM4SF4"],
    "Acinar": ["AMY2A", "GATM"],
    "Endocrine": ["INS", "GCG"],
    "Fibroblast": ["VCAN", "PDGFRA", "SFRP2"],
    "Vascular": ["PECAM1", "VWF", "MYH11"],
    "Myeloid": ["CD163", "MS4A6A", "AIF1"],
    "T cell": ["TRAC", "CD3E", "IL7R"],
    "B cell": ["MS4A1", "CD79A", "MZB1"],
    "Mast": ["KIT", "CPA3"],
}
T_CELL_MARKERS = {
    "CD8 T": ["CD8A", "CCL5", "GZMK"],
    "CD4 T": ["CD4", "IL7R", "CCR7"],
    "Treg": ["FOXP3", "CTLA4", "IL2RA"],
    "B cell": ["MS4A1", "BANK1"],
    "Other T": ["SFRP2", "SFRP4"],
}
MARGIN_GENES, DISTANT_GENES = ["COL5A2", "THBS2", "ACTG2"], ["C7", "SFRP4"]
MARGIN_UM = 50
POINTS_PER_MM = 72 / 25.4


def format_marker_list(markers):
    return "; ".join(f"{name}: {', '.join(genes)}" for name, genes in markers.items())


@pytest.fixture
def window(shared_data, tmp_path):
    """The cells in `WINDOW_UM`. Their file, pancreas.h5ad in `tmp_path`, lacks the shipped clusters and cell types."""
    adata = ad.read_h5ad(shared_data / "xenium_pancreas.h5ad")
    positions = adata.obsm["spatial"]
    adata = adata[((positions > WINDOW_UM[0]) & (positions < WINDOW_UM[1])).all(axis=1)].copy()
    unlabelled = adata.copy()
    unlabelled.obs = adata.obs.drop(columns=["cluster", "cell_type"])
    unlabelled.write_h5ad(tmp_path / "pancreas.h5ad")
    return adata


def import_and_filter(session):
    """Return the suggested thresholds, by query parameter."""
    session.open_page("datasets").click_button("Add a dataset").click_button("pancreas.h5ad")
    session.click_button("Add to the library").click_button("Check its quality")
    thresholds = {"min-counts": 0, "min-genes": 0, "min-area": 0, "max-area": np.inf, "max-control-fraction": 1}
    thresholds |= {name: float(text) for name in thresholds if (text := session.get_control(name).input_value())}
    session.click_button("Apply suggested thresholds")
    return thresholds


def denoise_cells(session):
    session.click_button("Train").click_button("Denoise", wait_for_jobs=False)
    session.page.get_by_text("Denoising QC").first.wait_for(timeout=RENDER_TIMEOUT_MS)


def name_groups_by_markers(session, markers):
    """Plot `markers`, and type for each group the name of the set with the largest and darkest dots."""
    session.page.get_by_label("Your marker genes").fill(format_marker_list(markers))
    session.click_button("Plot", wait_for_jobs=False)
    dots = session.read_figure("dots")["data"][0]
    table = pd.Series(dots["text"]).str.extract(r"(?P<gene>\w+) in (?P<group>.+)<br>.* in (?P<percent>\d+)%")
    table["score"] = table["percent"].astype(int) * dots["marker"]["color"]
    table["marker_set"] = table["gene"].map({gene: name for name, genes in markers.items() for gene in genes})
    for group, name in table.pivot_table("score", "group", "marker_set").idxmax(axis=1).items():
        session.page.get_by_label(f"Name of {group}", exact=True).fill(name)


def annotate_cells(session):
    session.page.on("dialog", lambda dialog: dialog.accept())
    session.click_button("Annotate", wait_for_jobs=False)
    session.page.wait_for_selector("#group-rows", timeout=RENDER_TIMEOUT_MS)
    name_groups_by_markers(session, CELL_TYPE_MARKERS)
    session.click_button("Save names", wait_for_jobs=False).page.get_by_label("Choose T cell").click()
    session.wait_until_idle(wait_for_jobs=False).click_button("Sub-cluster")
    name_groups_by_markers(session, T_CELL_MARKERS)
    session.click_button("Merge into the labels").pin_view("Cell types")


def analyze_margin(session):
    session.click_button("Regions").page.get_by_label("Region name").fill("Tumour nests")
    session.click_button("Save as region").select_options("show", "Myeloid", "CD8 T").pin_view("Immune cells")
    session.click_button("DE").choose_option("cell_type", "Fibroblast").pin_view("Fibroblasts at the margin")


def find_fibroblast_niches(session):
    session.click_button("Niches", wait_for_jobs=False).click_button("Subpopulations", wait_for_jobs=False)
    session.choose_option("anchor", "Fibroblast").pin_view("Fibroblast niches")


def compose_figure(session):
    """Return the path of the PDF file, and the source data by panel letter."""
    session.click_button("Present", wait_for_jobs=False).click_button("Journal figure")
    for letter, figure_title in ("a", "Tissue: cell type"), ("d", "Fibroblast by niche"):
        card = session.page.locator(".panel", has_text=f"Panel {letter}")
        card.get_by_label("Figure").select_option(label=figure_title)
        expect(card.get_by_label("Title", exact=True)).to_have_value(figure_title, timeout=ACTION_TIMEOUT_MS)
    pdf_path = session.wait_until_idle().download_file("PDF")
    archive_path = session.wait_until_idle().download_file("Source data")
    session.wait_until_idle()  # a download renders the page again
    with zipfile.ZipFile(archive_path) as archive:
        return pdf_path, {name[0]: pd.read_csv(archive.open(name)) for name in archive.namelist()}


def select_passing_cells(window, thresholds):
    counts, areas, control_counts = window.to_df(), window.obs["area_um2"], window.obs["control_counts"]
    totals = counts.sum(axis=1)
    return window[
        (totals >= thresholds["min-counts"])
        & ((counts > 0).sum(axis=1) >= thresholds["min-genes"])
        & areas.between(thresholds["min-area"], thresholds["max-area"])
        & (control_counts / (totals + control_counts) <= thresholds["max-control-fraction"])
    ]


def compute_nest_distances(dataset, adata):
    """Return each cell's distance to the saved outlines, which is 0 inside."""
    (polygons,) = read_region(dataset, "Tumour nests").outlines.values()
    distances = shapely.distance(shapely.MultiPolygon(list(polygons)), shapely.points(adata.obsm["spatial"]))
    return pd.Series(distances, adata.obs_names)


def check_denoising(dataset, adata):
    gene_index = dataset.get_gene_index("GPRC5A")
    corrected = dataset.sparse_layer("corrected").by_cell[:, [gene_index]].toarray().ravel()
    totals = pd.DataFrame({"raw": adata.to_df()["GPRC5A"], "corrected": corrected})
    totals = totals.groupby(adata.obs["cell_type"]).sum()
    retained_fractions = totals["corrected"] / totals["raw"]
    assert retained_fractions["Tumour"] > 0.9
    assert retained_fractions["Fibroblast"] < 0.5


def check_cell_types(labels, adata):
    # The shipped labels are model-labelled from another clustering, so they are no ground truth.
    for name, shipped_name in ("Tumour", "Tumour"), ("Fibroblast", "Fibroblast"), ("CD8 T", "T cell"):
        assert (adata.obs["cell_type"][labels == name] == shipped_name).mean() > 0.7
    assert "T cell" not in set(labels)
    detected_fractions = (adata.to_df()["CD8A"] > 0).groupby(labels).mean()
    assert detected_fractions["CD8 T"] > 3 * detected_fractions.drop("CD8 T").max()


def check_immune_profiles(profile, labels, distances):
    is_inside = distances == 0
    assert is_inside[labels == "Tumour"].mean() > 0.8
    assert (labels[is_inside] == "CD8 T").mean() < 0.2 * (labels[~is_inside] == "CD8 T").mean()
    assert set(profile["label"]) == {"Myeloid", "CD8 T"}
    half_width = np.diff(np.unique(profile["distance"])).min() / 2
    outside_rows = profile[profile["distance"] > 0]
    expected = [
        (labels[distances.between(centre - half_width, centre + half_width, "right")] == name).mean()
        for name, centre in zip(outside_rows["label"], outside_rows["distance"], strict=True)
    ]
    assert len(expected) > 10
    assert outside_rows["fraction"].tolist() == pytest.approx(expected, abs=0.01)


def check_margin_genes(gene_table, adata, labels, distances):
    gene_table = gene_table.set_index("gene").loc[MARGIN_GENES + DISTANT_GENES]
    expected_signs = [1] * len(MARGIN_GENES) + [-1] * len(DISTANT_GENES)
    assert np.sign(gene_table["log2_fold_change"]).tolist() == expected_signs
    assert (gene_table["q_value"] < 0.01).all()
    assert not gene_table["probable_spill_over"].any()
    counts = adata.to_df()[(labels == "Fibroblast") & (distances > 0)]
    means = counts.div(counts.sum(axis=1), axis=0).groupby(distances < MARGIN_UM).mean()[gene_table.index]
    raw_fold_changes = np.log2(means.loc[True] / means.loc[False])
    assert gene_table["log2_fold_change"].tolist() == pytest.approx(raw_fold_changes.tolist(), abs=0.4)


def check_niches(niches, labels, distances):
    assert ((niches != "Other cells") == (labels == "Fibroblast")).all()
    median_distances = distances.groupby(niches).median().drop("Other cells")
    assert "near Tumour" in median_distances.idxmin()
    assert median_distances.min() < MARGIN_UM < median_distances.max()


def check_pdf(pdf_path):
    summary = run_poppler("pdfinfo", pdf_path)
    assert float(re.search(r"Page size: +([\d.]+)", summary)[1]) == pytest.approx(183 * POINTS_PER_MM, abs=0.1)
    text = run_poppler("pdftotext", "-raw", pdf_path, "-")
    assert set("abcd") | {"SFRP4", "Myeloid"} <= set(text.split())
    for title in "Tissue: cell type", "distance to Tumour nests", "within Fibroblast", "Fibroblast by niche":
        assert title in " ".join(text.split())


def test_tumour_margin_from_import_to_journal_figure(window, library, visit, tmp_path):
    with run_server(library, "--allow", tmp_path) as url:
        thresholds = import_and_filter(session := visit(url))
        denoise_cells(session)
        annotate_cells(session)
        analyze_margin(session)
        find_fibroblast_niches(session)
        pdf_path, source_data = compose_figure(session)

    adata, dataset = select_passing_cells(window, thresholds), library.dataset("pancreas")
    labels, niches = (source_data[letter].set_index("cell").iloc[:, 3] for letter in "ad")
    assert labels.index.tolist() == adata.obs_names.tolist()
    assert 0.8 < adata.n_obs / window.n_obs < 1
    distances = compute_nest_distances(dataset, adata)
    check_denoising(dataset, adata)
    check_cell_types(labels, adata)
    check_immune_profiles(source_data["b"], labels, distances)
    check_margin_genes(source_data["c"], adata, labels, distances)
    check_niches(niches, labels, distances)
    check_pdf(pdf_path)


@pytest.mark.parametrize("markers", [CELL_TYPE_MARKERS, T_CELL_MARKERS], ids=["cell types", "T cells"])
def test_tutorial_has_the_tested_marker_list(markers):
    assert format_marker_list(markers) in read_page("docs/tutorials/pancreas.md")
