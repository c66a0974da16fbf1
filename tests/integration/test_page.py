"""The Integration tab, and the integration that Explore, links and pins show."""

from unittest.mock import patch

from nichelens.dashboard.components.integration import add_integration_control, describe_unintegrated_results
from nichelens.dashboard.framework.elements import Notice, Statistic
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.shell.routing import render_tab
from nichelens.data.editing.columns import change_roles
from nichelens.data.editing.transactions import Proposal, commit_edit
from nichelens.models.running import run
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.integrate import Integrate, IntegrationReport
from nichelens.models.tasks.umap import Umap
from tests.browser import run_server
from tests.forms.helpers import create_context, get_button, render_url
from tests.integration.conftest import store_earlier_umap


def get_umap_key(library, url_state):
    return render_url(library, url_state.page, **url_state.query).maps["beside"].spec.facets.key


def test_tab_shows_six_maps_and_measures(library, dataset):
    output = render_url(library, "train", tab="integrate")
    assert list(output.maps) == [
        f"{stage}-{role}" for stage in ("before", "after") for role in ("batch", "condition", "label")
    ]
    statistics = {statistic.label: statistic for statistic in output.find_elements(Statistic)}
    before, after = map(float, statistics["Batch mixing"].value.split(" → "))
    assert before < 0.2 < 0.9 < after
    assert statistics["Condition separation"].detail == "highest in Type 0"


def test_each_card_waits_only_for_its_own_result(library, libraries):
    dataset = store_earlier_umap(library.add_dataset(libraries.to_imported_dataset(label=None), "cells"))

    def render_without_jobs(page, **query):
        context = create_context(library, page, **query)
        with patch.object(context.results, "submit_job", return_value=None) as submit_job:
            return render_tab(context), [call.args[0].name for call in submit_job.call_args_list]

    output, task_names = render_without_jobs("train", tab="integrate", integration="on")
    assert list(output.maps) == ["before-batch", "before-condition"]
    assert task_names[:3] == [IntegrationReport.name, Clusters.name, Umap.name]
    run(IntegrationReport(), dataset, replace_current=False)
    output, _ = render_without_jobs("train", tab="integrate", integration="on")
    assert (len(output.maps), len(output.tables), len(output.find_elements(Statistic))) == (2, 2, 3)

    labelled = library.add_dataset(libraries.to_imported_dataset(), "labelled")
    output, task_names = render_without_jobs("annotate", dataset=labelled.id)
    assert (list(output.figures), task_names) == (["dots"], [Umap.name])


def test_tab_explains_confounded_design(library, libraries):
    store_earlier_umap(library.add_dataset(libraries.to_imported_dataset(section="group"), "two libraries"))
    output = render_url(library, "train", tab="integrate", integration="on")
    assert "nothing can be removed safely" in output.find_elements(Notice)[0].children
    assert all(name.startswith("before") for name in output.maps)


def test_clusters_from_before_the_section_role_are_reported_as_unintegrated(library, libraries):
    dataset = library.add_dataset(libraries.to_imported_dataset(section=None, label=None), "cells")
    run(Clusters(), dataset)
    dataset = commit_edit(dataset, lambda latest: Proposal(change_roles(latest, section="library"), "Set roles"))
    context = create_context(library, "explore")
    add_integration_control(context)
    assert context.controls.main_elements[-1].children[0] == "The saved clusters are not integrated. "
    run(Clusters(), dataset)
    assert describe_unintegrated_results(library.dataset("cells")) is None


def test_pins_keep_their_umap_when_the_choice_changes(library, dataset):
    earlier_key = store_earlier_umap(dataset).get_current_result(Umap.name).key
    run(Integrate(), library.dataset(dataset.id))
    assert get_umap_key(library, UrlState.from_pin_url(f"explore?dataset={dataset.id}")) == earlier_key
    output = render_url(library, "explore")
    assert output.maps["beside"].title == "UMAP (integrated): cell_type"
    run(Integrate(integrate=False), library.dataset(dataset.id))
    pinned_key = get_umap_key(library, UrlState.from_pin_url(str(output.get_pinned_url_state())))
    assert pinned_key == output.maps["beside"].spec.facets.key != earlier_key


def test_choice_is_saved_undone_and_leaves_earlier_links_alone(library, libraries, visit):
    dataset = store_earlier_umap(library.add_dataset(libraries.to_imported_dataset(label=None), "cells"))
    earlier_results = dataset.manifest.current_results | {Clusters.name: run(Clusters(), dataset).key}
    for task_class in Umap, Clusters, IntegrationReport:
        run(task_class(integrate=True), dataset, replace_current=False)
    with run_server(library) as url:
        session = visit(url).open_page("train", tab="integrate")
        assert get_button(session, "In use for this dataset").is_disabled()
        session.choose_option("integration", "On, keep conditions")
        assert library.dataset(dataset.id).manifest.current_results == earlier_results
        session.page.on("dialog", lambda dialog: dialog.accept())
        session.click_button("Use for this dataset")
        assert "The dataset integrates “library” and keeps conditions." in session.get_text()
        assert "UMAP (integrated): marker_cluster (integrated)" in session.click_button("Explore").get_text()

        link_session = visit(url).open_page("explore", dataset=dataset.id, results=earlier_results[Clusters.name])
        assert "UMAP: marker_cluster" in link_session.get_text()
        assert "(integrated)" not in link_session.get_text()
        session.click_button("Undo")
    assert library.dataset(dataset.id).manifest.current_results == earlier_results
