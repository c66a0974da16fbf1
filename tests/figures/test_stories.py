"""Journal figures are composed from pins and stored with their story, which also exports as a real PDF file."""

import base64
import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import msgspec
import pytest
from click.testing import CliRunner

from nichelens.dashboard.access.accounts import User
from nichelens.dashboard.cli import main
from nichelens.dashboard.framework.elements import Button, EmptyState, Field
from nichelens.dashboard.framework.registry import ACTIONS
from nichelens.dashboard.framework.render_output import RenderOutput
from nichelens.dashboard.shell.layout import render_page
from nichelens.dashboard.shell.routing import render_tab
from nichelens.dashboard.shell.slides import compute_tour_id, render_pin_form
from nichelens.data.figure_layouts import FigureLayout, PanelLayout, Titles
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.stories import Pin, Story, StoryStore
from tests.builders import simulate_striped_tissue
from tests.figures.helpers import run_poppler
from tests.forms.helpers import create_context
from tests.server.clients import add_accounts, create_client, post_action, sign_in


@pytest.fixture
def story(library):
    library.add_dataset(simulate_striped_tissue(200), "tissue")
    pins = [Pin("Map", "explore?beside=none", "A note"), Pin("Pairs", "colocalization")]
    return StoryStore(library).save_story(Story("Findings", pins))


def render_composer(library):
    return render_page(create_context(library, "present", tab="figure"))


def click_button(output, action, index=0, *, confirmed=None, **edits):
    """Run the action of a rendered button, with the page's fields. `edits` replace those of the button's form."""
    button = [button for button in output.find_elements(Button) if button.action == action][index]
    suffix = button.argument.get("panel", button.argument["figure"])
    fields = {field.name: field.value for field in output.find_elements(Field)} | {"confirmed": confirmed}
    fields |= {f"{name}-{suffix}": text for name, text in edits.items()}
    return ACTIONS[action].handler(replace(output.context, fields=fields), button.argument)


def load_figures(library, story):
    return StoryStore(library).get_story(story.id).figures


def read_svg_texts(content):
    return [text.text for text in ElementTree.fromstring(content).findall(".//{*}text")]


def test_figure_has_stored_keys():
    figure = FigureLayout("Figure 1", [PanelLayout("p", "dots", 2, Titles("T"), "q")], id="f")
    assert json.loads(msgspec.json.encode(figure)) == {
        "name": "Figure 1",
        "panels": [
            {
                "pin": "p",
                "figure": "dots",
                "span": 2,
                "titles": {"title": "T", "x_title": None, "y_title": None, "legend_title": None},
                "id": "q",
            }
        ],
        "format": {
            "width_mm": 183,
            "height_mm": None,
            "font_size_pt": 7,
            "dpi": 600,
            "theme": "light",
            "columns": 2,
            "letters": "lower",
        },
        "id": "f",
    }


def test_edits_are_stored_and_written_by_the_command(library, story, tmp_path):
    output = render_composer(library)
    assert load_figures(library, story) == []  # the default figure is stored by its first edit
    click_button(output, "edit-panel", 1, title="Heatmap", span="2")
    click_button(output, "edit-figure", width_mm="120,5", letter_case="upper")
    click_button(output, "move-panel", 2)
    (figure,) = load_figures(library, story)
    assert [(panel.span, panel.titles) for panel in figure.panels] == [(2, Titles("Heatmap")), (1, Titles())]
    assert figure.format.width_mm == 120.5
    arguments = [
        "figure",
        tmp_path / "figure.svg",
        "--story",
        "Findings",
        "--font-size",
        9,
        "--library",
        library.directory,
    ]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    content = (tmp_path / "figure.svg").read_text()
    texts = read_svg_texts(content)
    assert (texts[:2], texts[texts.index("B") + 1]) == (["A", "Heatmap"], "Tissue: cell type")
    assert float(ElementTree.fromstring(content).get("width").removesuffix("pt")) == pytest.approx(120.5 * 72 / 25.4)
    assert "font-size: 9px" in content


def test_two_tabs_merge_different_edits_and_confirm_conflicting_ones(library, story):
    output = render_composer(library)
    click_button(output, "edit-panel", title="Theirs")
    assert click_button(output, "edit-panel", x_title="Mine") is None
    question = click_button(output, "edit-panel", title="Mine").confirm
    assert "“Theirs”" in question
    assert load_figures(library, story)[0].panels[0].titles == Titles("Theirs", "Mine")
    click_button(output, "edit-panel", title="Mine", confirmed=question)
    assert load_figures(library, story)[0].panels[0].titles.title == "Mine"
    for text, expected in ("wide", "Width \\(mm\\) must be a number"), ("1000", "from 30 to 300 mm"):
        with pytest.raises(NichelensError, match=expected):
            click_button(output, "edit-figure", width_mm=text)
    assert load_figures(library, story)[0].format.width_mm == 183


def test_removal_and_deletion_can_be_undone(library, story):
    click_button(render_composer(library), "edit-panel", title="Edited")
    expected, output = load_figures(library, story), render_composer(library)
    for action in "remove-panel", "delete-figure":
        undo_action, argument = click_button(output, action).undo
        assert load_figures(library, story) != expected
        ACTIONS[undo_action].handler(output.context, json.loads(json.dumps(argument)))
        assert load_figures(library, story) == expected


def test_viewer_downloads_figure_unless_a_panel_is_missing(library, story):
    click_button(render_composer(library), "set-figure-width", 1)
    add_accounts(library)
    sign_in(client := create_client(library), "viewer")
    request = {"story": story.id, "figure": load_figures(library, story)[0].id, "format": "svg"}
    file = post_action(client, "download-story-figure", request, "present").json["data"]
    assert file["name"] == "Findings_Figure-1.svg"
    assert {"a", "b"} <= set(read_svg_texts(base64.b64decode(file["content"])))
    assert post_action(client, "delete-figure", request, "present").status_code == 403
    StoryStore(library).update_story(story.id, lambda story: story.remove_pin(story.pins[1].id))
    error = post_action(client, "download-story-figure", request, "present").json["error"]
    assert error.startswith("Panel b cannot be drawn. Its pin was removed.")
    assert render_composer(library).find_elements(EmptyState)[0].text == error


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"settings": {"font_size_pt": 4}}, "from 5 to 24 pt"),
        ({"settings": {"width_mm": "wide"}}, "not valid"),
        ({"ranges": {"xaxis": [0, 1e300]}}, "not valid"),
        ({"titles": {"title": "x" * 201}}, "up to 200 characters"),
    ],
)
def test_invalid_export_settings_are_refused(library, options, expected):
    with pytest.raises(NichelensError, match=expected):
        ACTIONS["export-figure"].handler(
            create_context(library, "explore"), {"name": "tissue", "format": "pdf"} | options
        )


def test_handout_is_a_pdf_with_a_page_per_pin_and_no_small_text(library, story, tmp_path):
    path = tmp_path / "story.pdf"
    assert (
        CliRunner().invoke(main, ["story", "Findings", str(path), "--library", str(library.directory)]).exit_code == 0
    )
    first, second = run_poppler("pdftotext", path, "-").split("\f")[:-1]
    assert all(text in first for text in ("1. Map", "A note", "Type 3", "Methods. The dataset tissue has 200 cells"))
    assert "2. Pairs" in second
    outline = run_poppler("pdftohtml", "-xml", "-i", "-stdout", "-zoom", 1, path)
    assert min(map(int, re.findall(r'<fontspec id="\d+" size="(\d+)"', outline))) == 7


def test_first_pin_starts_own_story_with_unique_title(library):
    dataset, store = library.add_dataset(simulate_striped_tissue(100), "tissue"), StoryStore(library)
    store.save_story(Story("Tour", [Pin("Map", f"explore?dataset={dataset.id}")], compute_tour_id(dataset.id)))
    for user_name in "", "second", "second", "":
        context = replace(create_context(library, "explore", beside="none"), user=User(user_name))
        form = RenderOutput(context, render_pin_form(render_tab(context)))
        fields = {field.name: field.value for field in form.find_elements(Field)}
        ACTIONS["pin-view"].handler(replace(context, fields=fields), None)
    pin_counts = {story.title: len(story.pins) for story in store.list_stories()}
    assert pin_counts == {"Tour": 1, "Findings in tissue": 2, "Findings in tissue (2)": 2}
