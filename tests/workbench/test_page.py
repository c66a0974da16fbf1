"""The Annotate page and its actions, and the maps of Explore that it shares code with."""

import numpy as np
import pytest
import shapely

from nichelens.dashboard.framework.elements import Button, Notice, TextField
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.present.rendered_pin import RenderedPin
from nichelens.dashboard.shell.layout import render_page
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.editing import labelling
from nichelens.data.editing.history import list_history
from nichelens.data.stories import Pin, Story, StoryStore
from nichelens.models.tasks.umap import Umap, UmapOutput
from tests.browser import run_server
from tests.builders import simulate_striped_tissue
from tests.editing.helpers import store_fit
from tests.forms.helpers import create_context, render_url, serialize_plots
from tests.server.clients import post_action
from tests.workflows.test_irregular_data import CASES, MARKUP, find_unescaped_markup, render_for_print


@pytest.fixture(autouse=True)
def replace_umap(monkeypatch):
    """Embed the cells at their positions, because no test here depends on the UMAP, which takes seconds."""

    def get_positions(task, dataset, progress):
        return UmapOutput(
            coordinates=np.where(task.get_cell_mask(dataset)[:, None], dataset.layout().positions, np.nan)
        )

    monkeypatch.setattr(Umap, "run", get_positions)


def click_button(client, output, label, fields=None):
    """Post the action of a button of the rendered tab, accept its question, and return the response and next query."""
    (button,) = [
        button for button in render_page(output.context.derive_context()).find_elements(Button) if button.label == label
    ]
    url_state, fields = output.get_browser_url_state(), fields or {}
    response = post_action(client, button.action, button.argument, str(url_state), fields=fields).json
    if question := response.get("confirm"):
        fields = fields | {"confirmed": question}
        response = post_action(client, button.action, button.argument, str(url_state), fields=fields).json
    changes = {name: values or None for name, values in response.get("changes", {}).items()}
    return response | {"question": question}, url_state.with_changes(changes).query


def name_by_markers(output):
    """Return the name fields of the table, filled with the planted type of each group's top marker."""
    table = output.downloadable_tables["groups"].rows
    type_names = [f"Type {int(markers.split(',')[0].removeprefix('Gene')) // 5}" for markers in table["markers"]]
    return dict(zip((field.name for field in output.find_elements(TextField)), type_names, strict=True))


def test_clusters_of_chosen_resolution_are_named_and_described(library, client):
    library.add_dataset(simulate_striped_tissue(300, labelled=False), "tissue")
    assert len(render_url(library, "annotate", resolution=8).downloadable_tables["groups"].rows) > 8
    render_url(library, "annotate")
    output = render_url(library, "annotate", resolution=0.3)
    _, query = click_button(client, output, "Save names", name_by_markers(output))
    dataset = library.dataset("tissue")
    assert dataset.get_column(dataset.roles.label).series.tolist() == dataset.get_column("cell_type").series.tolist()
    url_state = UrlState("annotate", query).with_changes({"results": None})
    methods = RenderedPin.from_url_state(output.context, url_state).describe_methods()
    assert ("resolution 0.3" in methods, "resolution 1" in methods) == (True, False)


def test_subclusters_are_previewed_named_and_merged_back(atlas, client):
    library = atlas.library
    _, query = click_button(client, render_url(library, "annotate", chosen="Left"), "Sub-cluster")
    preview = render_url(library, "annotate", **query, markers="A: Gene0\nB: gene5")
    assert [annotation.text for annotation in preview.figures["dots"].plot().layout.annotations] == ["A", "B"]
    assert len(preview.maps["umap"].spec.grid.cell_indices) == atlas.dataset.get_labels().sizes[0]
    assert atlas.list_edits().empty
    fields = name_by_markers(preview)
    click_button(client, preview, "Merge into the labels", fields)
    expected = atlas.cells()["cell_type"].astype(object).replace({"Type 2": "Middle", "Type 3": "Right"})
    assert atlas.cells()[atlas.dataset.label_column].tolist() == expected.tolist()
    first_name, first_colour = next(iter(fields.values())), preview.downloadable_tables["groups"].rows["colour"][0]
    assert get_column_colours(atlas.dataset)[first_name] == first_colour


def test_split_from_stale_tab_is_refused(atlas, client):
    _, query = click_button(client, render_url(atlas.library, "annotate", chosen="Left", gene="Gene0"), "Split")
    preview = render_url(atlas.library, "annotate", **query, labels="column:lineage")
    assert preview.downloadable_tables["groups"].rows["label"].tolist() == ["Left Gene0+", "Left Gene0-"]
    atlas.get_labels().merge(["Middle"], "Left")
    assert "other cells than those shown" in click_button(client, preview, "Merge into the labels")[0]["error"]
    assert len(atlas.list_edits()) == 1


def test_selection_within_chosen_group_is_moved(atlas, client):
    cells = atlas.cells()
    output = render_url(atlas.library, "annotate", chosen="Right", selection=atlas.select(cells["sample"] == "s0"))
    is_moved = (cells["sample"] == "s0") & (cells["lineage"] == "Right")
    np.testing.assert_array_equal(output.maps["tissue"].spec.layers[0].highlight, is_moved)
    click_button(client, output, "Move", {"destination": "Middle"})
    assert atlas.cells()["lineage_renamed"].tolist() == cells["lineage"].mask(is_moved, "Middle").tolist()


def test_deletion_names_what_depends_on_the_column(atlas, client):
    atlas.get_labels().rename({"Left": "Core"})
    atlas.analyze("colocalization")
    pin = Pin("Overview", f"explore?dataset={atlas.id}&colour=column:lineage_renamed")
    StoryStore(atlas.library).save_story(Story("Findings", [pin]))
    question = click_button(client, render_url(atlas.library, "annotate"), "Delete column")[0]["question"]
    for text in "will then be the column 'lineage'", "'Overview'", "This drops":
        assert text in question
    assert "lineage_renamed" not in atlas.dataset.columns


@pytest.mark.parametrize(("page", "name"), [("explore", "beside"), ("annotate", "umap")])
def test_umap_fades_other_sections_and_says_so(atlas, page, name):
    card = render_url(atlas.library, page, section="s1").maps[name]
    assert "of s1, other sections faded" in card.title
    np.testing.assert_array_equal(card.spec.layers[0].highlight, atlas.cells()["sample"] == "s1")


@pytest.mark.parametrize("case", ["markup in names", "no metadata", "scaled values"])
def test_irregular_data_has_figures_with_escaped_text(library, case):
    dataset = library.add_dataset(CASES[case][0](), "tissue")
    output = render_for_print(library, "annotate", markers=f"{MARKUP}: {dataset.genes['name'][0]}")
    figures = serialize_plots(output)
    assert "tissue" in output.maps
    assert find_unescaped_markup(figures) == set()


def test_facets_of_split_umap_have_separate_frames(atlas):
    spec = render_url(atlas.library, "explore", split="sample").maps["beside"].spec
    frames = [shapely.Polygon(corners) for corners in spec.layers[1].project_onto_grid(spec.grid)]
    assert frames[0].distance(frames[1]) > 0
    for index, frame in enumerate(frames):
        is_inside = shapely.contains_xy(frame, spec.grid.x, spec.grid.y)
        np.testing.assert_array_equal(is_inside, spec.grid.facet_indices == index)


def test_second_map_of_explore_shows_the_other_layer(atlas):
    store_fit(atlas.library, "tissue", "denoise")
    for layer, other_layer in ("raw", "corrected"), ("corrected", "raw"):
        maps = render_url(atlas.library, "explore", beside="raw", colour="gene", gene="Gene0", layer=layer).maps
        assert [card.title for card in maps.values()] == [f"Tissue: Gene0, {layer}", f"Tissue: Gene0, {other_layer}"]
    assert "Both maps are equal" in str(render_url(atlas.library, "explore", beside="raw").find_elements(Notice))


def test_outdated_notice_shortens_the_maps_of_explore(atlas, monkeypatch):
    def get_map_height():
        return render_page(create_context(atlas.library, "explore", beside="none")).maps["tissue"].height

    full_height = get_map_height()
    monkeypatch.setattr("nichelens.dashboard.shell.layout.describe_outdated_results", lambda *_: ["Outdated result."])
    assert get_map_height() <= full_height - 40


def test_table_chooses_colours_and_names_groups_in_a_browser(atlas, visit):
    render_url(atlas.library, "annotate")  # stores the replaced UMAP, which the server then finds
    with run_server(atlas.library) as url:
        session = visit(url).open_page("annotate")
        page = session.page
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_label("Name of Left").fill("Core")
        page.get_by_label("Colour of Left").fill("#102030")
        session.wait_until_idle()
        for name in "Middle", "Right":
            page.get_by_label(f"Choose {name}").click()
        session.wait_until_idle().page.get_by_label("Merge into").fill("Edge")
        session.click_button("Merge").page.get_by_label("Name of Left").press("Enter")
        session.wait_until_idle()
        assert atlas.dataset.get_labels().names == ("Core", "Edge")
        assert page.get_by_label("Colour of Core").input_value() == "#102030"
        page.click("#undo-latest")
        assert session.wait_until_idle().page.get_by_label("Name of Left").input_value() == "Left"


@pytest.mark.parametrize(
    ("markers", "expected_order"),
    [
        ("C: Gene15, Gene16\nA: Gene0\nB: Gene10", ["Right", "Left", "Middle"]),
        ("Gene10 Gene15 Gene0", ["Middle", "Right", "Left"]),
    ],
)
def test_dot_plot_orders_groups_by_the_marker_list(atlas, markers, expected_order):
    figure = render_url(atlas.library, "annotate", markers=markers).figures["dots"].plot()
    assert [name for text in figure.layout.yaxis.ticktext for name in expected_order if name in text] == expected_order


@pytest.mark.parametrize("page", ["annotate", "explore"])
def test_map_title_omits_the_generated_name_of_edited_cell_types(atlas, page):
    labelling.rename_groups(atlas.dataset, "lineage", {"Left": "Core"})
    assert render_url(atlas.library, page).maps["tissue"].title == "Tissue: cell type"


def test_summary_of_many_renames_lists_only_the_new_names(library):
    dataset = library.add_dataset(simulate_striped_tissue(300, n_types=10), "tissue")
    new_names = {f"Type {index}": "Odd" if index % 2 else "Even" for index in range(10)}
    dataset, column = labelling.rename_groups(dataset, "cell_type", new_names)
    assert list_history(dataset)[0].summary == f"Renamed 10 groups to 'Even' and 'Odd' in the column {column!r}."
