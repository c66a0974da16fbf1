"""Which results are current, and which of them a page, link, pin or role refers to."""

import copy
from dataclasses import fields, replace

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

from nichelens.dashboard.access.accounts import User
from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.shell.layout import render_page
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.manifest import SectionOrientation
from nichelens.data.core.outputs import Output
from nichelens.data.core.palette import assign_colours
from nichelens.data.core.provides import Provides
from nichelens.data.core.standard_outputs import LayoutOutput
from nichelens.data.editing.columns import set_roles
from nichelens.data.maintenance.stored_results import find_protected_keys
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.stories import Pin, Story, StoryStore
from nichelens.models.running import run
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.colocalization import Colocalization
from nichelens.models.tasks.denoise import Denoise
from nichelens.models.tasks.niches import Niches, Subpopulations
from tests.builders import simulate_striped_tissue, store_current_result
from tests.neighbourhoods.builders import add_predicted_layout, simulate_lesioned_tissue


def render_url(library, url, **context_options):
    context = RequestContext(ServerSettings(library), UrlState.from_url(str(url)), **context_options)
    return render_page(context)


def simulate_tissue_with_niche_column(roles):
    imported = simulate_lesioned_tissue(150)
    columns = imported.columns.rename(columns={"region": "niche"})
    return replace(imported, columns=columns, roles=copy.replace(imported.roles, **roles))


@pytest.mark.parametrize("role", ["label", "condition"])
def test_result_column_does_not_replace_role_column_of_same_name(library, role):
    before = library.add_dataset(simulate_tissue_with_niche_column({role: "niche"}), "tissue")
    fit = run(Niches(factors=2), before)
    after = library.dataset("tissue")
    assert after.get_labels("niche").fingerprint == before.get_labels("niche").fingerprint
    assert after.get_labels("niche_computed").names == tuple(fit.info["factors"])
    assert render_url(library, "niches?factors=2").context.results.used[-1].key == fit.key


def test_role_assigned_to_suffixed_column_survives_end_of_name_collision(library):
    before = library.add_dataset(simulate_tissue_with_niche_column({}), "tissue")
    run(Niches(factors=2), before)
    after = set_roles(library.dataset("tissue"), copy.replace(before.roles, label="niche_imported"))
    assert after.get_current_result("niches") is None
    assert after.get_labels().fingerprint == before.get_labels("niche").fingerprint


def test_link_to_earlier_clusters_does_not_change_current_results(library):
    dataset = library.add_dataset(simulate_striped_tissue(400, labelled=False), "tissue")
    earlier = run(Clusters(), dataset)
    run(Clusters(resolution=4), dataset)
    latest = run(Niches(factors=2), library.dataset("tissue"))
    assert render_url(library, f"niches?factors=2&results={earlier.key}").context.results.used[-1].key != latest.key
    assert library.dataset("tissue").get_current_result("niches").key == latest.key


def test_new_clusters_invalidate_dependent_results(library):
    dataset = library.add_dataset(simulate_striped_tissue(400, labelled=False), "tissue")
    run(Subpopulations(factors=2), dataset)
    run(Colocalization(label="cell_type"), dataset)
    assert "niche" in library.dataset("tissue").columns
    run(Clusters(resolution=4), dataset)
    assert set(library.dataset("tissue").manifest.current_results) == {"clusters", "colocalization"}


def test_new_layout_invalidates_niches_but_new_clusters_do_not_invalidate_fit(library):
    dataset = library.add_dataset(simulate_striped_tissue(400, labelled=False), "tissue")
    clusters = run(Clusters(), dataset)
    first = add_predicted_layout(dataset, "draws").get_current_result("locate")
    run(Niches(factors=2, label="cell_type", layout="predicted"), library.dataset("tissue"))
    stored = LayoutOutput.from_result(first)
    output = LayoutOutput(**{item.name: getattr(stored, item.name) for item in fields(stored) if item.name != "files"})
    cluster_fingerprint = clusters.columns[0].groups.fingerprint
    updated = store_current_result(dataset, "locate", output, input_fingerprints=[cluster_fingerprint])
    second = updated.get_current_result("locate")
    assert "niche" not in updated.columns
    run(Clusters(resolution=4), dataset)
    assert library.dataset("tissue").get_current_result("locate").key == second.key


def test_genes_button_links_to_displayed_subpopulation_instead_of_current_one(library):
    dataset = library.add_dataset(simulate_lesioned_tissue(150), "tissue")
    displayed = run(Subpopulations(anchor="Micro"), dataset)
    run(Subpopulations(anchor="Outer"), dataset)
    name = displayed.columns[0].groups.names[0]
    url = UrlState("niches", {}).with_changes({"tab": "subpopulations", "anchor": "Micro", "subpopulation": name})
    buttons = render_url(library, url, user=User("ada", "viewer")).find_elements(Button)
    (button,) = (button for button in buttons if button.label == "Differential expression")
    genes_output = render_url(library, UrlState("genes", {}).with_changes(button.changes))
    assert genes_output.context.results.used[-1].info["names"][0] == name


@pytest.mark.parametrize(
    ("tab", "column"),
    [("factors", "niche"), ("subpopulations", "niche_subpopulation"), ("neighbourhoods", "cellular_neighbourhood")],
)
def test_niche_column_has_same_colours_as_niche_map(library, tab, column):
    run(Niches(), library.add_dataset(simulate_lesioned_tissue(150), "tissue"))
    output = render_url(library, f"niches?tab={tab}&anchor=")
    dataset, entries = output.context.dataset, output.maps["tissue"].spec.encoding.legend_entries
    names, colours = dataset.get_labels(column).names, get_column_colours(dataset, column)
    assert [colours[name] for name in names] == [entry.colour for entry in entries]
    assert colours != assign_colours(names)


def test_line_profile_selects_same_cells_after_section_rotation(library):
    dataset = library.add_dataset(simulate_striped_tissue(400, n_sections=1), "tissue")
    first = render_url(library, "niches?tab=profile&line=-150,0,150,0")
    library.update_dataset(
        dataset,
        lambda latest: latest.with_manifest(orientations={"measured": {"s0": SectionOrientation(rotation_degrees=90)}}),
    )
    assert first.context.results.used[-1].parameters["line"]
    assert (
        render_url(library, first.get_pinned_url_state()).context.results.used[-1].key
        == first.context.results.used[-1].key
    )


def test_corrupt_story_is_skipped_by_pages_and_blocks_cleanup(library):
    library.add_dataset(simulate_striped_tissue(200), "tissue")
    stories = StoryStore(library)
    intact, corrupt = (stories.save_story(Story(title, [Pin("Pairs", "colocalization")])) for title in "AB")
    (stories.directory / f"{corrupt.id}.json").write_text("{")
    assert render_url(library, "colocalization").figures
    assert [story.id for story in stories.list_stories()] == [intact.id]
    with pytest.raises(NichelensError):
        find_protected_keys(library)


def test_linear_values_are_log_transformed_before_clustering(library):
    imported, rng = simulate_striped_tissue(400, labelled=False), np.random.default_rng(0)
    values = imported.values.toarray().astype(float)
    values[:, -10:] = rng.lognormal(7, 0.3, (400, 10))  # abundant, uninformative genes
    dataset = library.add_dataset(replace(imported, values=sparse.csr_array(values), is_counts=False), "tpm")
    clusters = run(Clusters(resolution=0.5), dataset).columns[0].groups
    assert adjusted_rand_score(dataset.get_labels("cell_type").codes, clusters.codes) > 0.9


@pytest.mark.parametrize(
    "url",
    [
        "niches?factors=4",
        "niches?tab=subpopulations&anchor=",
        "niches?tab=neighbourhoods",
        "colocalization?neighbours=9",
        "genes",
    ],
)
def test_rendering_page_does_not_modify_manifest(library, url):
    dataset = library.add_dataset(simulate_lesioned_tissue(150), "tissue")
    run(Subpopulations(factors=2), dataset)
    run(Niches(), dataset, replace_current=False)  # so that Subpopulations needs no job
    expected = library.dataset("tissue").manifest
    assert render_url(library, url).figures
    assert library.dataset("tissue").manifest == expected


def test_dependency_does_not_replace_current_result(library):
    dataset = library.add_dataset(simulate_lesioned_tissue(150), "tissue")
    expected = run(Niches(factors=2), dataset)
    run(Subpopulations(anchor="Micro"), library.dataset("tissue"))
    assert library.dataset("tissue").get_current_result("niches").key == expected.key


def test_only_default_clusters_become_current_without_saving(library):
    dataset = library.add_dataset(simulate_striped_tissue(400, labelled=False), "tissue")
    run(Clusters(resolution=3), dataset, replace_current=False)
    assert library.dataset("tissue").manifest.current_results == {}
    run(Colocalization(), dataset, replace_current=False)
    assert list(library.dataset("tissue").manifest.current_results) == ["clusters"]


@pytest.mark.parametrize(("roles", "is_refitted"), [({"condition": "sample"}, False), ({"section": None}, True)])
def test_fit_is_current_after_concurrent_edit(library, monkeypatch, roles, is_refitted):
    dataset, section_counts = library.add_dataset(simulate_striped_tissue(200), "tissue"), []

    def fit_during_edit(task, fitted_dataset, progress):
        set_roles(dataset, copy.replace(dataset.roles, **roles))
        section_counts.append(len(fitted_dataset.sections))
        return Output()

    monkeypatch.setattr(Denoise, "run", fit_during_edit)
    monkeypatch.setattr(Denoise, "provides", Provides(is_model=True))  # the replacement supplies no layers
    assert run(Denoise(), dataset).key == library.dataset("tissue").get_current_result("denoise").key
    assert section_counts == ([2, 1] if is_refitted else [2])
