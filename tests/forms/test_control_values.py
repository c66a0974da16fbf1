"""The content of a tab agrees with the values of its controls."""

import copy
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from nichelens.dashboard.framework.control_records import Control
from nichelens.dashboard.framework.elements import Button, iter_elements
from nichelens.data.core.outputs import info_field
from nichelens.data.core.standard_outputs import LayersOutput
from nichelens.data.editing.columns import set_roles
from nichelens.models.running import run
from nichelens.models.tasks.clusters import Subclusters
from nichelens.models.tasks.denoise import Denoise
from tests.builders import build_imported_dataset, reorder_by_gene, simulate_striped_tissue, store_current_result
from tests.forms.helpers import render_url


@dataclass(frozen=True, kw_only=True)
class MinimalFit(LayersOutput):
    """The parts of a resolVI result that the pages under test read."""

    label_names: tuple[str, ...] = info_field("labels")


def store_fit(dataset, key, corrected=None, input_keys=(), **parameters):
    """Make a resolVI result current without fitting one. `corrected` is aligned with the raw counts' entries."""
    corrected = dataset.sparse_layer().by_cell.data.astype(np.float32) if corrected is None else corrected
    n_cells, n_genes = dataset.n_cells, dataset.n_genes
    output = MinimalFit(
        label_names=(),
        corrected_values=corrected,
        corrected_values_by_gene=reorder_by_gene(dataset, corrected),
        decoder_hidden=np.zeros((n_cells, 1)),
        gene_weights=np.zeros((n_genes, 1)),
        gene_offsets=np.zeros((1, n_genes)),
        batch_codes=np.zeros(n_cells, int),
        log_normalizer=np.zeros(n_cells),
    )
    provenance = {"parameters": Denoise(**parameters).parameters, "task_version": Denoise.version}
    return store_current_result(dataset, "denoise", output, key * 20, input_fingerprints=list(input_keys), **provenance)


@pytest.fixture
def contaminated_tissue(library):
    """Return a dataset, its sub-clustering query, and which of two sources contaminates each cell.

    Genes 0 to 9 distinguish two cell states. Genes 10 to 29 are contamination, which the stored fit removes.
    """
    rng = np.random.default_rng(0)
    state_codes, contamination_codes = rng.integers(2, size=(2, 160))
    rates = np.hstack([np.where(np.arange(10) // 5 == state_codes[:, None], 9, 1), np.zeros((160, 20))])
    rates[:, 10:] = np.where(np.arange(20) // 10 == contamination_codes[:, None], 30, 0)
    columns = {"kind": pd.Categorical(["Glia"] * 160)}
    dataset = library.add_dataset(
        build_imported_dataset(rng.poisson(rates), rng.uniform(0, 99, (160, 2)), columns, label="kind"), "t"
    )
    raw = dataset.sparse_layer().by_cell
    dataset = store_fit(dataset, "1", np.where(raw.indices < 10, raw.data, 0).astype(np.float32))
    query = {
        "focus": dataset.create_selection(np.ones(160, bool)).fingerprint,
        "colour": "subclusters",
        "beside": "none",
    }
    return dataset, query, contamination_codes


def test_subclusters_of_corrected_counts_ignore_contamination(library, contaminated_tissue):
    _, query, contamination_codes = contaminated_tissue
    raw, corrected = (
        render_url(library, "explore", **query, **source) for source in ({"focus-source": "expression"}, {})
    )
    scores = [
        adjusted_rand_score(contamination_codes, output.context.results.used[0].columns[0].groups.codes)
        for output in (raw, corrected)
    ]
    assert scores[0] > 0.3 > 0.05 > scores[1]
    assert corrected.figures["tissue"].title == "Tissue: subcluster (corrected)"
    assert "resolVI-corrected" in corrected.context.results.used[0].metadata.methods


def test_link_to_subclusters_of_raw_counts_sets_source_control(library, contaminated_tissue):
    dataset, query, _ = contaminated_tissue
    stored_result = run(Subclusters(selection=query["focus"], source="expression"), dataset)
    output = render_url(library, "explore", layer="corrected", results=stored_result.key, **query)
    assert output.context.results.used[0].key == stored_result.key
    assert output.context.controls.values["focus-source"] == "expression"
    assert output.url_state.get_text("focus-source") == "expression"


@pytest.mark.parametrize(("section", "expected"), [("s0", {"s0"}), ("s3", {"s0", "s1"})])
def test_map_of_clicked_group_shows_sections_of_its_control(library, section, expected):
    imported = simulate_striped_tissue(600, n_sections=4)
    imported.columns["group"] = pd.Categorical(np.where(imported.columns["sample"].isin(["s0", "s1"]), "A", "B"))
    dataset = library.add_dataset(imported, "tissue")
    set_roles(dataset, copy.replace(dataset.roles, condition="group"))
    output = render_url(library, "colocalization", by="condition", group="A", section=section)
    facets = output.maps["tissue"].spec.grid.facets
    assert {dataset.sections.names[facet.section_index] for facet in facets} == expected
    assert output.context.controls.values["section"] == (section if len(expected) == 1 else "*all")


def test_subpopulation_link_names_its_reference_group(library):
    library.add_dataset(simulate_striped_tissue(600), "tissue")
    query = {"tab": "subpopulations", "anchor": "Type 1", "clusters": 2}
    first, second = render_url(library, "niches", **query).context.results.used[-1].columns[0].groups.names
    buttons = render_url(library, "niches", subpopulation=first, **query).find_elements(Button)
    (changes,) = (button.changes for button in buttons if button.label == "Differential expression")
    assert render_url(library, "genes", **changes).context.results.used[-1].info["names"] == [first, second]
    output = render_url(library, "genes", **changes | {"reference": None})
    assert output.context.results.used[-1].info["names"] == [first, "other labelled cells"]
    controls = iter_elements(output.context.controls.main_elements)
    assert "Other labelled cells" in [control.placeholder for control in controls if isinstance(control, Control)]


@pytest.mark.parametrize("stored_name", ["Second", "A former name"])
def test_training_form_starts_with_parameters_of_current_fit(library, stored_name, monkeypatch):
    monkeypatch.setattr("nichelens.dashboard.pages.train.denoising.render_report", lambda context, fit: None)
    first, second, query = (
        library.add_dataset(simulate_striped_tissue(60), name) for name in ("First", "Second", "Query")
    )
    store_fit(first, "1")
    store_fit(second, "2")
    store_fit(query, "3", input_keys=["2" * 20], reference=stored_name, seed=7)
    values = render_url(library, "train", dataset=query.id, tab="map").context.controls.values
    assert (values["reference"], values["seed"]) == (second.id, 7)
    values = render_url(library, "train", dataset=query.id, tab="map", reference=first.id).context.controls.values
    assert values["reference"] == first.id


@pytest.mark.parametrize("tab", ["factors", "subpopulations", "neighbourhoods", "profile"])
def test_niche_tabs_render_with_missing_label_values(library, tab):
    imported = simulate_striped_tissue(400)
    imported.columns["cell_type"] = imported.columns["cell_type"].cat.rename_categories({"Type 0": "Unassigned"})
    assert "Unassigned" not in library.add_dataset(imported, "tissue").get_labels().names
    assert len(render_url(library, "niches", tab=tab, factors=2, clusters=2).figures) >= 2


def test_colour_parameter_can_name_label_column(library):
    library.add_dataset(simulate_striped_tissue(300), "tissue")
    output = render_url(library, "explore", beside="none", colour="column:cell_type")
    assert output.figures["tissue"].title == "Tissue: cell_type"


def test_repeated_gene_counts_once_in_gene_set(library):
    library.add_dataset(simulate_striped_tissue(300), "tissue")
    repeated, expected = (
        render_url(library, "explore", beside="none", colour="gene-set", genes=genes).maps["tissue"].spec.encoding
        for genes in ("Gene0, gene0, Gene7, Gene0", "Gene0, Gene7")
    )
    assert (repeated.title, repeated.palette_indices.tolist()) == (expected.title, expected.palette_indices.tolist())
