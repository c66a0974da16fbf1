"""The content of a story's handout, also for pins whose data has changed."""

import copy
from html import unescape
from types import SimpleNamespace

import pytest

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.present.editing import create_pin
from nichelens.dashboard.pages.present.handout import encode_handout
from nichelens.data.editing.columns import set_roles
from nichelens.data.editing.labelling import rename_groups
from nichelens.data.editing.trash import move_to_trash
from nichelens.data.stories import StoryStore
from nichelens.models.running import run
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.compare_expression import CompareExpression
from tests.builders import simulate_striped_tissue
from tests.compare.studies import simulate_study
from tests.forms.helpers import render_url


def add_pin(library, page, **query):
    stories = StoryStore(library).list_stories()
    fields = {"pin-story": stories[0].id} if stories else {}
    create_pin(RequestContext(ServerSettings(library), UrlState(page, {}).with_changes(query), fields=fields), None)


def export_story(library):
    (story,) = StoryStore(library).list_stories()
    file = encode_handout(RequestContext(ServerSettings(library), UrlState("present", {})), story, "html")
    return SimpleNamespace(html=file.content.decode(), message=" ".join(file.notes) or None)


def test_pin_of_renamed_type_shows_new_name(library):
    dataset = library.add_dataset(simulate_striped_tissue(300), "tissue")
    add_pin(library, "explore", colour="share", type="Type 2", beside="none", section="stale")
    assert 'alt="Tissue: Type 2, fraction of' in export_story(library).html
    rename_groups(dataset, "cell_type", {"Type 2": "Glia"})
    response = export_story(library)
    assert response.message is None
    assert 'alt="Tissue: Glia, fraction of' in response.html


def test_handout_table_has_filters_of_its_pin(library):
    library.add_dataset(simulate_striped_tissue(300), "tissue")
    add_pin(library, "genes", type="Type 1", **{"filter-markers": "log2_fold_change > 2"})
    html = export_story(library).html
    assert "Markers, log2 FC &gt; 2" in html
    assert html.count("<td>Type 1</td>") == 5


def test_pin_of_missing_type_has_no_figures(library):
    dataset = library.add_dataset(simulate_striped_tissue(300), "tissue")
    add_pin(library, "explore", colour="share", type="Type 2", beside="none")
    set_roles(dataset, copy.replace(dataset.roles, label="sample"))
    response = export_story(library)
    assert "names 'Type 2', which is not there now" in response.message
    assert "could no longer be drawn" in response.html
    assert "<img" not in response.html


def test_pin_of_deleted_dataset_does_not_affect_other_pins(library):
    deleted, retained = (library.add_dataset(simulate_striped_tissue(300), name) for name in ("deleted", "retained"))
    for dataset in deleted, retained:
        add_pin(library, "explore", dataset=dataset.id, beside="none")
    move_to_trash(deleted)
    response = export_story(library)
    first, second = response.html.split("<section>")[1:]
    assert "has no figures in the handout" in response.message
    assert "could no longer be drawn" in first
    assert (first.count("<img"), second.count("<img")) == (0, 1)


def test_handout_has_statistics_and_first_table_rows(library):
    dataset = library.add_dataset(simulate_study(n_cells=200), "study")
    rename_groups(dataset, "cell_type", {"Astro": "<b>Astro"})
    add_pin(library, "compare", tab="expression", expressed_in="<b>Astro")
    html, top_row = (
        export_story(library).html,
        run(CompareExpression(), library.dataset("study")).table().iloc[0],
    )
    assert "95% interval" in html
    assert "Results in &lt;b&gt;Astro: the first 20 of 60 rows" in html
    assert "<th>Gene</th><th>log2 fold change</th>" in html
    row = html.partition(f"<td>&lt;b&gt;Astro</td><td>{top_row['gene']}</td><td>")[2]
    assert float(row.partition("<")[0]) == pytest.approx(top_row["log2_fold_change"], abs=0.01)


def test_handout_explains_missing_p_values(library):
    library.add_dataset(simulate_study(sizes=(1, 1), n_cells=200), "study")
    add_pin(library, "compare", tab="composition")
    assert StoryStore(library).list_stories()[0].pins[0].title == "Abundance, treated vs control"
    assert "No p-values" in export_story(library).html


def test_methods_describe_selection_and_only_displayed_analyses(library):
    dataset = library.add_dataset(simulate_study(n_cells=200), "study")
    selection = dataset.create_selection(dataset.layout().positions[:, 0] < 200)
    add_pin(library, "compare", tab="neighbourhood", selection=selection.fingerprint)
    html = export_story(library).html
    assert f"A selection of {selection.mask.sum():,} cells was analysed." in html
    assert "15 nearest" in html
    assert "centred log2 ratios" not in html


def test_methods_describe_clustering_after_clusters_are_renamed(library):
    run(Clusters(), library.add_dataset(simulate_striped_tissue(300, labelled=False), "tissue"))
    dataset = library.dataset("tissue")
    rename_groups(dataset, dataset.label_column, {dataset.get_labels().names[0]: "Glia"})
    add_pin(library, "explore", beside="none")
    html = export_story(library).html
    assert html.index("Leiden") < html.index("then renamed or merged")


def test_handout_prints_caption_without_interaction_hint(library):
    library.add_dataset(simulate_striped_tissue(300), "tissue")
    figure = render_url(library, "colocalization").figures["colocalization"]
    add_pin(library, "colocalization")
    html = unescape(export_story(library).html)
    assert figure.caption in html
    assert figure.hint not in html


def test_handout_retains_caption_that_contains_the_word_click(library):
    imported = simulate_striped_tissue(600)
    imported.genes["name"] = imported.genes["symbol"] = [f"Click{index}" for index in range(len(imported.genes))]
    library.add_dataset(imported, "tissue")
    caption = render_url(library, "niches", tab="modules").figures["modules"].caption
    add_pin(library, "niches", tab="modules")
    assert "Click" in caption
    assert caption in unescape(export_story(library).html)
