"""Imputed genes on the Train page and in Explore."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from nichelens.dashboard.shell.actions import suggest_genes
from nichelens.data.core.imputed_genes import IMPUTED_SELECTION_NOTE
from nichelens.data.export.imputed_expression import build_imputed_expression
from nichelens.models.running import run
from nichelens.models.tasks.impute import Impute
from tests.builders import build_imported_dataset
from tests.forms.helpers import create_context, render_url
from tests.imputation.simulation import PANEL_GENES


def render_explore(tissue, **query):
    return render_url(tissue.library, "explore", dataset=tissue.id, beside="none", **query)


def test_map_shows_imputed_values_and_greys_out_novel_cells(tissue):
    output = render_explore(tissue, colour="gene", gene="ID064")
    spec, is_novel = next(iter(output.maps.values())).spec, tissue.get_imputed_genes().is_novel
    assert "Gradient (imputed, expected r 0." in spec.title
    assert "grey: unlike the reference" in spec.encoding.title
    values, novel_index = build_imputed_expression(tissue, "Gradient")["Gradient"].to_numpy(), is_novel.argmax()
    known_index = np.flatnonzero(~is_novel)[1]
    assert float(spec.encoding.format_value(known_index)) == pytest.approx(values[known_index], rel=0.01)
    unmasked = next(
        iter(render_explore(tissue, colour="gene", gene="Gradient", **{"hide-unlike": False}).maps.values())
    )
    assert float(unmasked.spec.encoding.format_value(novel_index)) == pytest.approx(values[novel_index], rel=0.01)
    assert unmasked.spec.encoding.format_value(novel_index) != spec.encoding.format_value(novel_index)
    assert tissue.get_current_result("impute").key in output.get_browser_url_state().get_texts("results")


def test_blend_marks_only_its_imputed_gene(tissue):
    output = render_explore(tissue, colour="blend", gene="Panel1", gene2="Marker2")
    names = [entry.name for entry in next(iter(output.maps.values())).spec.encoding.legend_entries]
    assert names[1] == "Panel1"
    assert names[2].startswith("Marker2 (imputed")


@pytest.mark.parametrize(
    ("page", "query"),
    [
        ("explore", {"colour": "gene-set", "genes": "Panel1, Marker0", "beside": "none"}),
        ("genes", {"tab": "markers", "gene": "Marker0"}),
        ("compare", {"tab": "maps", "gene": "Marker0"}),
    ],
)
def test_scores_and_tests_refuse_an_imputed_gene(tissue, page, query):
    controls = render_url(tissue.library, page, dataset=tissue.id, **query).context.controls
    assert "is imputed, and tests and scores use only" in str(controls.main_elements)
    assert list(controls.unmatched_values.values()) == ["Marker0"]


def test_suggestions_follow_the_scope_of_the_input(tissue):
    context = create_context(tissue.library, "explore", dataset=tissue.id)
    names = {
        scope: [name for name, _ in suggest_genes(context, {"text": "N", "scope": scope}).data]
        for scope in ("measured", "imputed")
    }
    assert names["imputed"] == ["Silent", "Constant", "Gradient"]
    assert all(name.startswith("Panel") for name in names["measured"])


def test_gene_that_has_only_an_id_is_found_and_shown_by_its_symbol(library):
    gene_ids = ["ENSG00000197971", "ENSG00000123560", "ENSG00000000000"]
    spots = library.add_dataset(build_imported_dataset(np.eye(3), np.eye(3)[:, :2], genes=gene_ids), "Spots")
    context = create_context(library, "explore", dataset=spots.id)
    assert suggest_genes(context, {"text": "mb", "scope": "all"}).data == [("MBP", gene_ids[0])]
    assert spots.gene_display_names.tolist() == ["MBP", "PLP1", gene_ids[2]]
    assert spots.get_gene_index("Plp1") == spots.get_gene_index(gene_ids[1]) == 1
    assert "PLP1" in next(iter(render_explore(spots, colour="gene", gene=gene_ids[1]).maps.values())).spec.title


def test_markers_of_a_selection_have_the_circularity_note(tissue):
    selection = tissue.create_selection(np.arange(tissue.n_cells) < 100).fingerprint
    output = render_url(tissue.library, "genes", dataset=tissue.id, tab="de", group_selection=selection)
    assert IMPUTED_SELECTION_NOTE in str(output.context.controls.main_elements)


def test_report_lists_the_least_reliable_gene_last(tissue):
    output = render_url(tissue.library, "train", dataset=tissue.id, tab="impute")
    assert output.tables["imputed-genes"].rows["name"].iloc[-1] == "Silent"


def test_export_refuses_a_measured_gene(tissue):
    query = {"tab": "details", "export": "true", "export-imputed": "Panel1"}
    assert "It was measured" in str(render_url(tissue.library, "datasets", dataset=tissue.id, **query).root)


def test_gene_that_only_some_cells_measured_has_both_versions(library, pair):
    panel_indices, masks = np.arange(pair.query.values.shape[0]) % 2, np.ones((2, len(PANEL_GENES)), bool)
    masks[1, 9] = False
    values = sparse.csr_array(pair.query.values.toarray() * masks[panel_indices])
    query = replace(pair.query, values=values, gene_panel_masks=masks, cell_panel_indices=panel_indices)
    library.add_dataset(pair.reference, "Reference")
    run(Impute(reference="Reference"), library.add_dataset(query, "Tissue"))
    tissue = library.dataset("Tissue")
    suggestions = suggest_genes(
        create_context(library, "explore", dataset=tissue.id), {"text": "panel9", "scope": "all"}
    )
    names = [name for name, _ in suggestions.data]
    assert names == ["Panel9", "Panel9 (imputed)"]
    titles = [next(iter(render_explore(tissue, colour="gene", gene=name).maps.values())).title for name in names]
    assert ["imputed" in title for title in titles] == [False, True]
    assert build_imputed_expression(tissue, "Panel9")[1:].notna().all(axis=None)


def test_selection_on_an_imputed_gene_is_marked_as_circular(tissue):
    selection = tissue.create_selection(np.arange(tissue.n_cells) < 300).fingerprint
    for gene, expected in ("Gradient", True), ("Panel1", False):
        output = render_explore(tissue, colour="gene", gene=gene, selection=selection)
        assert ("by construction" in str(output.context.controls.main_elements)) == expected
