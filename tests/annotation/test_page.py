"""The Train page's label transfer tab."""

import numpy as np
import pandas as pd
import pytest

from nichelens.dashboard.components.builder import build_components
from nichelens.dashboard.framework.elements import Button, Notice
from nichelens.dashboard.framework.url_state import to_query_strings
from nichelens.dashboard.pages.present.rendered_pin import RenderedPin
from nichelens.dashboard.pages.train.annotation import adopt_displayed_labels
from nichelens.data.editing.labelling import rename_groups
from nichelens.models.running import run
from nichelens.models.tasks.annotate import Annotate
from nichelens.models.tasks.clusters import Clusters
from tests.annotation.builders import add_query, add_reference, add_spots, read_cells, sample_profiles
from tests.builders import build_imported_dataset
from tests.forms.helpers import create_context, render_url


def test_report_counts_the_cells_of_a_label_with_markup(library):
    add_reference(library)
    run(Annotate(reference="reference"), query := add_query(library))
    output = render_url(library, "train", dataset=query.id, tab="annotate", against="truth")
    build_components(output.root, output.context)
    counts = output.tables["types"].rows.set_index("label")["n_cells"]
    assert counts["L2/3 <b>"] == (read_cells(query)["predicted_label"] == "L2/3 <b>").sum()


@pytest.mark.parametrize("tab", ["annotate", "impute", "locate"])
def test_default_reference_shares_the_genes_of_the_query(library, tab):
    rng, positions = np.random.default_rng(0), np.arange(80.0).reshape(40, 2)
    for name, first_gene, gene_count in ("other tissue", 45, 90), ("reference", 0, 70), ("query", 0, 60):
        genes = [f"Gene{index}" for index in range(first_gene, first_gene + gene_count)]
        counts, columns = rng.poisson(2, (40, gene_count)), {"type": pd.Categorical(["a", "b"] * 20)}
        library.add_dataset(build_imported_dataset(counts, positions, columns, genes, label="type"), name)
    value = render_url(library, "train", dataset="query", tab=tab).control_values["reference"]
    assert to_query_strings(value) == [library.dataset("reference").id]


def test_button_adopts_the_displayed_result_after_another_run(library):
    add_reference(library)
    query = add_query(library, depth=20)
    displayed_result = run(Annotate(reference="reference"), query)
    run(Annotate(reference="reference", min_probability=0.9), query)
    adopt_displayed_labels(create_context(library, "train", dataset=query.id), displayed_result.key)
    expected = displayed_result.get_column("predicted_label").groups
    assert library.dataset("query").get_labels().fingerprint == expected.fingerprint
    context = create_context(library, "explore", dataset=query.id, beside="none")
    methods = RenderedPin.from_url_state(context, context.url_state).describe_methods()
    assert "model-labelled: transferred from the column 'truth' of reference" in methods


def test_form_defaults_to_the_request_of_the_command(library):
    reference, query = add_reference(library), add_query(library)
    output = render_url(library, "train", dataset=query.id, tab="annotate")
    button = next(node for node in output.context.controls.main_elements if isinstance(node, Button))
    assert Annotate(**button.argument["parameters"]) == Annotate(reference=reference.id)


def test_rejected_reference_shows_the_verdict_without_figures(library):
    add_reference(library, profiles=sample_profiles(seed=9))
    run(Annotate(reference="reference"), query := add_query(library))
    output = render_url(library, "train", dataset=query.id, tab="annotate")
    assert [notice.variant for notice in output.find_elements(Notice)] == ["bad"]
    assert not output.figures


def test_report_against_clusters_follows_the_next_run_and_its_pin_does_not(library):
    add_reference(library)
    first_result = run(Annotate(reference="reference"), query := add_query(library))
    run(Clusters(), query)
    url_state = create_context(library, "train", dataset=query.id, tab="annotate", against=Clusters.column).url_state
    for _ in range(2):  # the page is rendered again from its own URL while a job runs
        url_state = render_url(library, "train", **url_state.query).get_browser_url_state()
    pin = RenderedPin.from_url_state(create_context(library, "present"), url_state)
    assert first_result.key in pin.output.get_pinned_url_state().get_texts("results")
    assert "were transferred to query" in pin.describe_methods()
    assert first_result.notes[0] in pin.list_notes()
    second_result = run(Annotate(reference="reference", min_probability=0.9), query)
    used_results = render_url(library, "train", **url_state.query).context.results.used
    assert second_result.key in [result.key for result in used_results]


def test_report_warns_after_an_edit_of_the_reference_labels(library):
    reference = add_reference(library)
    run(Annotate(reference="reference"), query := add_query(library))
    assert "changed after this transfer" not in str(render_url(library, "train", dataset=query.id, tab="annotate").root)
    rename_groups(reference, "truth", {"Astro": "Astrocyte"})
    assert "changed after this transfer" in str(render_url(library, "train", dataset=query.id, tab="annotate").root)


def test_proportions_are_mapped_and_offered_for_agreement(library):
    add_reference(library)
    (spots, _), tissue = add_spots(library), add_query(library)
    result = run(Annotate(reference="reference"), spots)
    output = render_url(library, "train", dataset=spots.id, tab="annotate", type="Oligo", against="sample")
    assert "Proportion of Oligo" in [figure.title for figure in output.figures.values()]
    output = render_url(library, "colocalization", dataset=tissue.id, tab="agreement", **{"with": result.key})
    assert output.context.results.used[-1].info["other"] == "spots of spots"
