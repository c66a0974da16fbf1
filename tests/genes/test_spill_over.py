"""Spill-over flags in marker and differential expression tables, on tissues with known transcript ownership."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from nichelens.dashboard.cli import main
from nichelens.data.core.groups import Groups
from nichelens.data.core.layers import GenePanels, SparseLayer
from nichelens.data.library import Library
from nichelens.data.resources.store import ResourceStore
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.expression.differential import compare_groups_to_rest
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.running import run
from nichelens.models.tasks.compare_expression import CompareExpression
from nichelens.models.tasks.differential import Differential, Markers
from nichelens.models.tasks.enrichment import Enrichment
from tests.browser import run_server
from tests.builders import build_imported_dataset, reorder_by_gene, store_current_result
from tests.compare.test_expression_task import CorrectedLayerOutput
from tests.forms.helpers import download_csv, read_column, render_url
from tests.genes.spill_over_cases import (
    LEUKOCYTE_MARKERS,
    build_contact_task,
    compare_contacts,
    find_contacts,
    plant_genes,
    read_tissue,
)
from tests.resolvi.simulation import TYPE_A, TYPE_C, TYPE_D, simulate_tissue

FLAG, SOURCE = "probable_spill_over", "spill_over_source"
A_MARKERS, C_MARKERS, D_MARKERS = ([f"Gene{3 * code + index}" for index in range(3)] for code in (0, 2, 3))
INDUCED_INDEX, INDUCED_GENE = 20, "Gene20"


def raise_induced_gene_in_source(rates, type_codes, section_codes):
    rates[:, INDUCED_INDEX] = np.where(type_codes == TYPE_D, 2, 0.2)


@pytest.fixture(scope="module")
def tissue():
    return simulate_tissue(4000, modify_rates=raise_induced_gene_in_source)


@pytest.fixture(scope="module")
def contacts(tissue):
    """The masks of type C, and of the cells beside type D."""
    section_codes = np.unique(tissue.sections, return_inverse=True)[1]
    return tissue.type_codes == TYPE_C, find_contacts(tissue.positions, tissue.type_codes == TYPE_D, section_codes)


@pytest.fixture(scope="module")
def imported(tissue, contacts):
    """The tissue, in which contact with type D induces a gene in type C that D expresses at a moderate level."""
    is_target, has_contact = contacts
    niches = np.where(is_target, np.where(has_contact, "near", "far"), None)
    return plant_genes(tissue.to_imported_dataset({"niche": niches}), is_target & has_contact, [INDUCED_INDEX], 0.03)


@pytest.fixture(scope="module")
def dataset(imported, tmp_path_factory):
    return Library(tmp_path_factory.mktemp("spill-over")).add_dataset(imported, "tissue")


def assert_only_spill_over_is_flagged(table, source="D"):
    assert table.loc[D_MARKERS, FLAG].all()
    assert table.loc[D_MARKERS, SOURCE].str.fullmatch(source).all()
    assert table[~table[FLAG]].index[0] == INDUCED_GENE


def test_source_markers_are_flagged_and_the_induced_gene_is_not(dataset, contacts):
    table = compare_contacts(dataset, *contacts)
    assert_only_spill_over_is_flagged(table)
    assert table.loc[D_MARKERS, "spill_over_fraction"].min() > 0.8
    assert table.loc[~table[FLAG], [SOURCE, "spill_over_fraction"]].isna().all(axis=None)


def test_flags_are_equal_in_both_directions(dataset, contacts):
    is_target, has_contact = contacts
    table, reversed_table = (compare_contacts(dataset, is_target, mask) for mask in (has_contact, ~has_contact))
    pd.testing.assert_frame_equal(reversed_table.loc[table.index, [FLAG, SOURCE]], table[[FLAG, SOURCE]])


def test_markers_of_niches_name_the_cell_type_as_source(dataset):
    assert_only_spill_over_is_flagged(
        run(Markers(label="niche"), dataset).table().query("label == 'near'").set_index("gene")
    )


def test_own_markers_are_not_flagged_even_in_a_type_that_shares_them(dataset):
    flags = run(Markers(), dataset).table().set_index(["label", "gene"])[FLAG]
    for label, genes in ("A", A_MARKERS), ("AB", A_MARKERS), ("C", C_MARKERS), ("D", D_MARKERS):
        assert not flags[label][genes].any()


def test_tissue_without_spill_over_has_no_flagged_source_markers(library, tissue, contacts):
    is_target, has_contact = contacts
    clean = replace(tissue, counts=tissue.true_counts).to_imported_dataset()
    dataset = library.add_dataset(plant_genes(clean, is_target & has_contact, [3 * TYPE_D], 0.005), "clean")
    table = compare_contacts(dataset, *contacts)
    assert table.index[0] == D_MARKERS[0]
    assert not table[FLAG].any()


@pytest.mark.parametrize(
    ("labelled_types", "fraction", "source"),
    [(range(5), 0.3, "D"), ([TYPE_A, TYPE_C], 1, r"Cluster Gene(9|10|11)/.*"), ([], 1, r"Cluster Gene(9|10|11)/.*")],
)
def test_unlabelled_cells_are_sources(library, tissue, imported, contacts, labelled_types, fraction, source):
    is_labelled = np.isin(tissue.type_codes, labelled_types) & (np.random.default_rng(0).random(4000) < fraction)
    columns = imported.columns.assign(cell_type=imported.columns["cell_type"].where(is_labelled))
    roles = imported.roles if labelled_types else type(imported.roles)(section="sample")
    dataset = library.add_dataset(replace(imported, columns=columns, roles=roles), "partial")
    assert_only_spill_over_is_flagged(compare_contacts(dataset, *contacts), source)


def test_flags_do_not_depend_on_the_unit_or_the_value_scale(library, imported, contacts):
    changes = {"positions": 7 * imported.positions, "values": imported.values.log1p(), "stated_scale": "log"}
    dataset = library.add_dataset(replace(imported, is_counts=False, **changes), "logged")
    assert_only_spill_over_is_flagged(compare_contacts(dataset, *contacts))


def test_gene_missing_from_one_panel_is_flagged_in_the_other(library, tissue, imported, contacts):
    panel_masks, panel_indices = np.ones((2, 50), bool), (tissue.sections == "s1").astype(int)
    panel_masks[1, 3 * TYPE_D] = False
    values = imported.values.multiply(panel_masks[panel_indices]).tocsr()
    values.eliminate_zeros()
    panels = replace(imported, values=values, gene_panel_masks=panel_masks, cell_panel_indices=panel_indices)
    assert_only_spill_over_is_flagged(compare_contacts(library.add_dataset(panels, "panels"), *contacts))


@pytest.mark.parametrize("changes", [{"positions": None, "unit": None}, {"observation_type": "spots"}])
def test_dissociated_cells_and_spots_have_no_flags(library, imported, changes):
    result = run(Markers(label="niche", hide_spill_over=True), library.add_dataset(replace(imported, **changes), "x"))
    assert FLAG not in result.table()
    assert len(result.table()) == 100
    assert any("spots contain several cells" in note for note in result.notes) == ("observation_type" in changes)


@pytest.mark.parametrize("seed", range(16))
def test_degenerate_tissues_give_consistent_columns(library, seed):
    rng = np.random.default_rng(seed)
    n_cells, n_genes, n_types, n_sections = rng.choice([8, 40, 150]), rng.choice([1, 2, 12]), *rng.integers(1, [5, 9])
    counts = rng.poisson(rng.choice([0.1, 3]) * rng.exponential(size=n_genes), (n_cells, n_genes))
    counts[0] += 1
    columns = {
        "type": pd.Categorical.from_codes(rng.integers(-1, n_types, n_cells), list("abcd")),
        "sample": pd.Categorical(rng.integers(n_sections, size=n_cells).astype(str)),
        "half": pd.Categorical((np.arange(n_cells) % 2).astype(str)),
    }
    positions = rng.integers(rng.choice([1, 3, 100]), size=(n_cells, 2)).astype(float)
    imported = build_imported_dataset(counts, positions, columns, section="sample", label=["type", None][seed % 2])
    table = run(Markers(label="half"), library.add_dataset(imported, "degenerate")).table()
    assert len(table) == 2 * n_genes
    assert table[SOURCE].notna().equals(table[FLAG])
    assert table["spill_over_fraction"].between(0, 1).equals(table[FLAG])


def test_source_label_selects_the_column_and_is_validated(dataset, contacts):
    assert "D" not in set(compare_contacts(dataset, *contacts, source_label="sample")[SOURCE])
    with pytest.raises(NichelensError, match="no column 'absent'"):
        compare_contacts(dataset, *contacts, source_label="absent")


def test_remainders_in_corrected_counts_are_flagged(library, tissue, imported, contacts):
    dataset = library.add_dataset(imported, "corrected")
    raw = dataset.sparse_layer().by_cell.tocoo()
    misassigned = (tissue.counts - tissue.true_counts)[raw.row, raw.col]
    values = (raw.data - 0.7 * misassigned).astype(np.float32)
    output = CorrectedLayerOutput(values=values, values_by_gene=reorder_by_gene(dataset, values))
    result = run(build_contact_task(dataset, *contacts), store_current_result(dataset, "denoise", output))
    assert "resolVI-corrected" in result.metadata.methods
    assert_only_spill_over_is_flagged(result.table().set_index("gene"))


@pytest.mark.parametrize("method", ["t-test", "wilcoxon"])
def test_counts_shrunk_to_a_remainder_do_not_rank_as_detections(method):
    rng, codes = np.random.default_rng(0), np.arange(1000) % 2
    counts = rng.poisson([[0.3, 0.3, 50]] * (codes[:, None] == 0) + [[0.02, 0.02, 50]] * (codes[:, None] == 1))
    values = build_imported_dataset(counts * [1, 0.02, 1]).values.astype(np.float32)
    panels = GenePanels(np.ones((1, 3), bool), np.zeros(1000, int))
    layer = NormalizedLayer(SparseLayer("corrected", "", "counts", values, values.tocsc(), panels), codes >= 0)
    stats = compare_groups_to_rest(layer, Groups(codes, ("a", "b")), method=method)
    assert stats.score[0, 0] > 9
    assert abs(stats.score[0, 1]) < 3
    assert stats.fraction_detected[0, 1] < 0.01
    assert stats.log2_fold_change[0, 1] < 1


def test_command_hides_flagged_genes_without_changing_the_others(dataset):
    arguments = ["analyze", "differential", "tissue", "--label", "niche", "--group", "near", "--hide-spill-over"]
    output = CliRunner().invoke(main, [*arguments, "--library", str(dataset.library.directory)])
    table = run(Differential(label="niche", group=("near",)), dataset).table()
    actual, expected = pd.read_csv(io.StringIO(output.stdout)), table[~table[FLAG]]
    assert actual["gene"].tolist() == expected["gene"].tolist()
    assert actual["q_value"].tolist() == pytest.approx(expected["q_value"].tolist(), rel=1e-4)
    assert f"omitted: {table[FLAG].sum()} of 50 genes, mainly from 'D'" in output.stderr


def test_enrichment_excludes_flagged_genes_unless_requested(dataset):
    gene_sets = {
        "source": D_MARKERS,
        "induced": [INDUCED_GENE, "Gene30", "Gene31"],
        "other": ["Gene40", "Gene41", "Gene42"],
    }
    ResourceStore(Library.from_dataset(dataset)).add_gene_sets("sets", gene_sets)
    default_sets, all_sets = (
        set(
            run(Enrichment(label="niche", group=("near",), direction="up", include_spill_over=value), dataset).table()[
                "gene_set"
            ]
        )
        for value in (False, True)
    )
    assert (default_sets, all_sets) == ({"induced"}, {"induced", "source"})


@pytest.fixture
def study(library):
    """Four control and four treated animals. Treatment raises a marker in type D, and induces a gene in type C."""

    def apply_treatment(rates, type_codes, section_codes):
        rates[(section_codes >= 4) & (type_codes == TYPE_D), 3 * TYPE_D] *= 15
        rates[(section_codes >= 4) & (type_codes == TYPE_C), INDUCED_INDEX] *= 6

    tissue = simulate_tissue(4000, n_sections=8, modify_rates=apply_treatment)
    columns = {"condition": np.where(tissue.sections < "s4", "control", "treated")}
    return library.add_dataset(tissue.to_imported_dataset(columns, replicate="sample", condition="condition"), "study")


def test_pseudobulk_names_the_source_of_a_change_in_neighbours(study):
    table = run(CompareExpression(cell_type="C"), study).table().set_index("gene")
    assert (table.loc[[D_MARKERS[0], INDUCED_GENE], "q_value"] < 0.05).all()
    assert table.loc[[D_MARKERS[0], INDUCED_GENE], FLAG].tolist() == [True, False]
    assert table.loc[D_MARKERS[0], SOURCE] == "D"


def test_pseudobulk_hides_flagged_rows_in_both_tables_and_on_the_page(library, study):
    table, result = run(CompareExpression(), study).table(), run(CompareExpression(hide_spill_over=True), study)
    is_flagged = table[FLAG] | table["possible_spill_over"]
    assert table[SOURCE].notna().equals(is_flagged)
    expected = table.loc[~is_flagged, ["label", "gene"]].to_numpy().tolist()
    assert result.table()[["label", "gene"]].to_numpy().tolist() == expected
    assert result.table("values")[["label", "gene"]].drop_duplicates().to_numpy().tolist() == expected
    rows = render_url(library, "compare", tab="expression", expressed_in="C", hide_spill_over=True).tables["tests"].rows
    assert rows["gene"].tolist() == [gene for label, gene in expected if label == "C"]


def test_page_names_the_source_and_hides_flagged_genes(dataset, visit):
    with run_server(dataset.library) as url:
        session = visit(url).open_page("genes", tab="de", column="niche", group="near")
        sources = dict(zip(*(read_column(session, "genes", column) for column in ("gene", SOURCE)), strict=True))
        assert [sources[gene] for gene in (*D_MARKERS, INDUCED_GENE)] == ["D", "D", "D", None]
        (hollow,) = (trace for trace in session.read_figure("volcano")["data"] if trace["name"].startswith("Spill"))
        assert set(hollow["customdata"]) >= set(D_MARKERS)

        session.get_control("hide_spill_over").click()
        session.wait_until_idle()
        expected = [gene for gene, source in sources.items() if source is None]
        assert read_column(session, "genes", "gene") == download_csv(session)["gene"].tolist() == expected
        for name in "volcano", "dots":
            plotted_genes = {
                gene for trace in session.read_figure(name)["data"] for gene in trace.get("customdata", ())
            }
            assert INDUCED_GENE in plotted_genes
            assert plotted_genes <= set(expected)


def test_markers_tab_hides_flagged_rows(dataset):
    for is_hidden in False, True:
        output = render_url(dataset.library, "genes", column="niche", type="near", hide_spill_over=is_hidden)
        assert (D_MARKERS[0] in set(output.tables["markers"].rows["gene"])) != is_hidden
        assert (D_MARKERS[0] in output.figures["dots"].plot().data[0].customdata) != is_hidden


def test_pancreas_fibroblasts_beside_t_cells_keep_only_true_niche_genes(library, shared_data):
    imported = read_tissue(shared_data / "xenium_pancreas.h5ad", "cell_type")
    cell_types = imported.columns["cell_type"].to_numpy()
    is_target, has_contact = cell_types == "Fibroblast", find_contacts(imported.positions, cell_types == "T cell")
    gene_index = imported.genes["name"].tolist().index("CXCL10")  # T cells express it more than fibroblasts do
    dataset = library.add_dataset(plant_genes(imported, is_target & has_contact, [gene_index], 0.01), "pancreas")
    table = compare_contacts(dataset, is_target, has_contact)
    unflagged_genes = table.index[~table[FLAG]][:15]
    assert len(LEUKOCYTE_MARKERS.intersection(table.index[:15])) >= 7
    assert len(LEUKOCYTE_MARKERS.intersection(unflagged_genes)) <= 1
    assert unflagged_genes[0] == "CXCL10"
    assert table.loc[["TRAC", "CD163", "AMY2A"], SOURCE].tolist() == ["T cell", "Macrophage", "Acinar"]
