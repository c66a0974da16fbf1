"""Analyses default to denoised values after a fit, and links and pins keep the values that they showed."""

import numpy as np
import pandas as pd
import pytest

from nichelens.dashboard.framework.url_state import UrlState
from nichelens.data.editing.labelling import rename_groups
from nichelens.data.resources.store import ResourceStore
from nichelens.data.stories import StoryStore
from nichelens.models.api import Workspace
from nichelens.models.framework.registry import get_task_classes
from nichelens.models.running import run
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.common.comparison import DesignTask
from nichelens.models.tasks.common.label_provenance import describe_derivation
from nichelens.models.tasks.common.methods_text import describe_analysis
from nichelens.models.tasks.denoise import Denoise
from nichelens.models.tasks.differential import Markers
from nichelens.models.tasks.umap import Umap, UmapOutput
from tests.browser import run_server
from tests.builders import simulate_striped_tissue, store_current_result
from tests.forms.helpers import get_button, render_url
from tests.forms.test_control_values import store_fit
from tests.server.clients import create_client, get_page_text, post_action, run_command

REMOVED_GENE_INDEX = 0  # a marker of Type 0


@pytest.fixture
def dataset(library):
    pairs = pd.DataFrame({"ligand": ["Gene1", "Gene6"], "receptor": ["Gene2", "Gene7"]})
    ResourceStore(library).add_pairs("Pairs", pairs)
    return library.add_dataset(simulate_striped_tissue(300, n_sections=1), "tissue")


@pytest.fixture
def unlabelled_dataset(library):
    return library.add_dataset(simulate_striped_tissue(200, n_sections=1, labelled=False), "tissue")


def store_gene_removing_fit(dataset, key="1", gene_index=REMOVED_GENE_INDEX):
    raw = dataset.sparse_layer().by_cell
    return store_fit(dataset, key, np.where(raw.indices == gene_index, 0, raw.data).astype(np.float32))


def get_used_values(output):
    """Return the layers and sources of the results that a tab shows."""
    parameters = [result.parameters for result in output.context.results.used]
    return {values.get("layer") or values["source"] for values in parameters}


def render_state(library, url_state):
    return render_url(library, url_state.page, **url_state.query)


@pytest.mark.parametrize(
    ("task_name", "option_name", "raw_value", "options"),
    [
        ("clusters", "source", "expression", {}),
        ("clusters", "source", "expression", {"selection": np.arange(300) < 100}),
        ("markers", "layer", "raw", {}),
        ("differential", "layer", "raw", {"group": "Type 0"}),
        ("gene-modules", "layer", "raw", {}),
        ("ligand-receptor", "layer", "raw", {}),
        ("ligand-receptor-local", "layer", "raw", {}),
    ],
)
def test_default_follows_fit_and_is_recorded(library, dataset, task_name, option_name, raw_value, options):
    atlas = Workspace(library.directory, quiet=True)["tissue"]
    raw_result = atlas.run(task_name, **options)
    assert raw_result.parameters[option_name] == raw_value
    assert "corrected" not in " ".join([raw_result.metadata.methods, *raw_result.notes])

    store_gene_removing_fit(dataset)
    result = atlas.run(task_name, **options)
    assert result.parameters[option_name] == "corrected"
    assert "corrected" in result.metadata.methods
    assert "resolVI-corrected" in " ".join(result.notes)
    assert atlas.run(task_name, **options, **{option_name: "corrected"}).key == result.key
    assert atlas.run(task_name, **options, **{option_name: raw_value}).key == raw_result.key

    store_gene_removing_fit(dataset, "2", gene_index=9)
    assert atlas.run(task_name, **options).key not in (result.key, raw_result.key)


def test_command_uses_corrected_counts_unless_told_otherwise(library, dataset, tmp_path):
    store_gene_removing_fit(dataset)
    for arguments, is_raw in ("", False), ("--layer raw", True):
        result = run_command(library, f"analyze markers tissue --out {tmp_path / 'markers.csv'} {arguments}")
        table = pd.read_csv(tmp_path / "markers.csv")
        assert ("Gene0" in set(table[table["label"] == "Type 0"]["gene"].head(5))) == is_raw
        assert ("resolVI-corrected" in result.stderr) != is_raw


def test_no_test_between_conditions_has_a_denoised_default():
    task_classes = [task_class for task_class in get_task_classes().values() if issubclass(task_class, DesignTask)]
    options = [option for task_class in task_classes for option in task_class.list_options()]
    assert {option.default for option in options if option.name in ("layer", "source")} == {"raw", "expression"}
    assert not any(option.dataset_defaults for option in options)


@pytest.mark.parametrize(
    ("page", "query"),
    [("genes", {}), ("genes", {"tab": "de"}), ("genes", {"tab": "signals"}), ("niches", {"tab": "modules"})],
)
def test_page_defaults_to_corrected_and_earlier_link_stays_raw(library, dataset, page, query):
    assert get_used_values(render_url(library, page, **query)) == {"raw"}
    fit_key = store_gene_removing_fit(dataset).get_layers_result().key
    output = render_url(library, page, **query)
    assert get_used_values(output) == {"corrected"}
    assert get_used_values(render_state(library, output.get_browser_url_state())) == {"corrected"}
    assert get_used_values(render_url(library, page, layer="raw", **query)) == {"raw"}

    earlier_link = render_url(library, page, results=fit_key, **query)
    assert get_used_values(earlier_link) == {"raw"}
    assert get_used_values(render_state(library, earlier_link.get_browser_url_state())) == {"raw"}


def test_pin_made_before_fit_stays_raw(library, dataset):
    client = create_client(library)
    post_action(client, "pin-view", url="genes")
    store_gene_removing_fit(dataset)
    post_action(client, "pin-view", url="genes", fields={"pin-story": StoryStore(library).list_stories()[0].id})
    (story,) = StoryStore(library).list_stories()
    texts = [get_page_text(client, f"present?story={story.id}&pin={pin.id}") for pin in story.pins]
    assert ["resolVI-corrected" in text for text in texts] == [False, True]


def test_released_pin_shows_its_stored_umap(release_library):
    (story,) = StoryStore(release_library).list_stories()
    pin = next(pin for pin in story.pins if "layer=corrected" in pin.url)
    for url_state in UrlState.from_url(pin.url), UrlState.from_pin_url(pin.url):
        (umap,) = render_state(release_library, url_state).context.results.used
        assert umap.key in pin.result_keys


def test_fit_replaces_default_clusters(unlabelled_dataset):
    run(Clusters(), unlabelled_dataset)
    fit = run(Denoise(), unlabelled_dataset)
    clusters = unlabelled_dataset.library.dataset("tissue").get_current_result(Clusters.name)
    assert clusters.parameters["source"] == "corrected"
    assert fit.key in clusters.input_keys


@pytest.mark.parametrize("task", [Clusters(resolution=0.5), Markers()])
def test_fit_keeps_clusters_that_were_customized_or_used(library, unlabelled_dataset, task):
    run(task, unlabelled_dataset)
    expected = library.dataset("tissue").manifest.current_results
    run(Denoise(), library.dataset("tissue"))
    assert expected.items() <= library.dataset("tissue").manifest.current_results.items()


def test_methods_of_renamed_clusters_describe_the_fit_that_they_read(library, unlabelled_dataset):
    fit = run(Denoise(), unlabelled_dataset)
    clusters = run(Clusters(), library.dataset("tissue"))
    dataset, _ = rename_groups(
        library.dataset("tissue"), Clusters.column, {clusters.columns[0].groups.names[0]: "Glia"}
    )
    assert f"{fit.task_methods} {clusters.task_methods}" in describe_analysis(dataset, [])


def test_fit_keeps_clusters_that_were_renamed(library, unlabelled_dataset):
    clusters = run(Clusters(), unlabelled_dataset)
    dataset, _ = rename_groups(
        library.dataset("tissue"), Clusters.column, {clusters.columns[0].groups.names[0]: "Glia"}
    )
    run(Denoise(), dataset)
    assert library.dataset("tissue").get_current_result(Clusters.name).key == clusters.key


def test_refit_keeps_clusters_on_which_it_was_trained(library, unlabelled_dataset):
    clusters = run(Clusters(), store_gene_removing_fit(unlabelled_dataset))
    task = Denoise(use_labels=True)
    fit = run(task, library.dataset("tissue"))
    dataset = library.dataset("tissue")
    assert dataset.manifest.current_results == {Denoise.name: fit.key, Clusters.name: clusters.key}
    assert task.compute_key(dataset) == fit.key


def test_report_names_corrected_counts_as_source_of_default_clusters(library, unlabelled_dataset):
    run(Clusters(), store_gene_removing_fit(unlabelled_dataset))
    derivation = describe_derivation(library.dataset("tissue"), Clusters.column)
    assert derivation == "are clusters of resolVI's own corrected counts"


def test_form_names_results_that_refit_withdraws(library, dataset):
    run(Clusters(source="expression"), store_gene_removing_fit(dataset))
    assert "A new fit withdraws" not in get_page_text(create_client(library), "train?tab=denoise")
    run(Markers(), library.dataset("tissue"))
    assert f"that use this one ({Markers.title})" in get_page_text(create_client(library), "train?tab=denoise")


def test_top_markers_of_selection_name_their_layer(library, dataset):
    selection = store_gene_removing_fit(dataset).create_selection(dataset.get_labels().codes == 0).fingerprint
    for layer in "raw", "corrected":
        text = get_page_text(create_client(library), f"explore?selection={selection}&layer={layer}")
        assert f"Top markers ({layer})" in text
        assert "Not checked for spill-over" in text


def test_link_to_earlier_fit_gets_clusters_of_that_fit(library, unlabelled_dataset):
    earlier_key = store_gene_removing_fit(unlabelled_dataset).get_layers_result().key
    store_gene_removing_fit(unlabelled_dataset, "2")
    output = render_url(library, "colocalization", results=earlier_key, defaults="denoised")
    assert output.figures
    assert earlier_key in output.context.dataset.get_current_result(Clusters.name).input_keys
    assert library.dataset("tissue").get_current_result(Clusters.name) is None


def test_raw_values_are_one_click_away_in_browser(library, unlabelled_dataset, visit):
    dataset = store_gene_removing_fit(unlabelled_dataset)
    for source in "expression", "corrected":
        run(Clusters(source=source), dataset)
        umap_task, umap_output = Umap(source=source), UmapOutput(coordinates=dataset.layout().positions)
        store_current_result(
            dataset, Umap.name, umap_output, umap_task.compute_key(dataset), parameters=umap_task.parameters
        )
    with run_server(library) as url:
        session = visit(url).open_page("explore")
        assert "marker_cluster (corrected)" in session.get_text("#first-map")
        assert "UMAP (corrected)" in session.get_text("#second-map")
        session.choose_option("cluster-source", "Raw").choose_option("umap-source", "Raw")
        assert "UMAP (raw): marker_cluster (raw)" in session.get_text("#second-map")

        session.click_button("Genes")
        for layer in "Corrected", "Raw":
            session.choose_option("layer", layer)
            with session.page.expect_download() as download:
                get_button(session, "CSV").click()
            assert download.value.suggested_filename.endswith(f"-{layer.lower()}.csv")
            session.wait_until_idle()
