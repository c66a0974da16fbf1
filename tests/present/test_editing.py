"""Edits of a story lose no text, detect concurrent changes and can be undone."""

import pytest

from nichelens.data.library import Library
from nichelens.data.stories import Pin, Story, StoryStore
from tests.browser import run_server
from tests.builders import simulate_striped_tissue
from tests.forms.helpers import delay_responses, get_button
from tests.server.clients import create_client, get_page_text, post_action


def add_story(library):
    return StoryStore(library).save_story(
        Story("Findings", [Pin(title, "explore?beside=none", "Old") for title in "ABC"])
    )


def read_pins(library, story):
    return [(pin.title, pin.note) for pin in StoryStore(library).get_story(story.id).pins]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    library = Library(tmp_path_factory.mktemp("library"))
    library.add_dataset(simulate_striped_tissue(100), "tissue")
    with run_server(library) as url:
        yield url, library


@pytest.fixture
def editor(server, visit):
    """Return a browser session on the first pin of a new story, the library and that story."""
    url, library = server
    story = add_story(library)
    return visit(url).open_page("present", story=story.id), library, story


def test_edited_note_is_saved_when_another_pin_is_clicked(editor):
    session, library, story = editor
    session.page.get_by_label("Note").fill("New")
    session.page.locator("#pins button").nth(1).click()
    assert session.wait_until_idle().page.get_by_label("Note").input_value() == "Old"
    assert read_pins(library, story) == [("A", "New"), ("B", "Old"), ("C", "Old")]


def test_successive_edits_from_one_tab_do_not_conflict(editor):
    session, library, story = editor
    delay_responses(session, 1500)
    for label, text in ("Note", "First"), ("Title", "Z"), ("Note", "Second"), ("Title", "A"):
        session.page.locator("#pin-text").get_by_label(label).fill(text)
    session.click_button("Save")
    assert read_pins(library, story)[0] == ("A", "Second")


def test_conflicting_note_stays_in_form_until_confirmed(editor):
    session, library, story = editor
    session.page.get_by_label("Note").fill("Mine")
    StoryStore(library).update_story(story.id, lambda story: setattr(story.pins[0], "note", "Theirs"))
    for index in 1, 0:  # Playwright dismisses the confirmation dialog
        session.page.locator("#pins button").nth(index).click()
        session.wait_until_idle()
    assert (session.page.get_by_label("Note").input_value(), read_pins(library, story)[0]) == ("Mine", ("A", "Theirs"))
    session.page.once("dialog", lambda dialog: dialog.accept())
    session.click_button("Save")
    assert read_pins(library, story)[0] == ("A", "Mine")


@pytest.mark.parametrize("waits_for_render", [True, False])
def test_successive_moves_accumulate(editor, waits_for_render):
    session, library, story = editor
    delay_responses(session)
    get_button(session, "Move later").click()
    if waits_for_render:
        session.wait_until_idle()
    assert session.click_button("Move later").get_text("#pins").splitlines() == ["B", "C", "A"]
    assert [title for title, _ in read_pins(library, story)] == ["B", "C", "A"]


def test_undo_restores_removed_pin_at_its_index(editor):
    session, library, story = editor
    session.page.on("dialog", lambda dialog: dialog.accept())
    session.page.locator("#pins button").nth(1).click()
    assert session.wait_until_idle().click_button("Remove the pin").get_text("#pins").splitlines() == ["A", "C"]
    assert session.click_button("Undo").get_text("#pins").splitlines() == ["A", "B", "C"]
    assert StoryStore(library).get_story(story.id).pins == story.pins


def test_deleted_story_is_listed_and_can_be_restored(library):
    story, client = add_story(library), create_client(library)
    response = post_action(client, "delete-story", {"story": story.id, "version": story.modified_at}, "present").json
    assert StoryStore(library).list_stories() == []
    assert "Restore “Findings”" in get_page_text(client, "present")
    post_action(client, *response["undo"], "present")
    assert (StoryStore(library).list_stories(), StoryStore(library).list_deleted_stories()) == ([story], [])


@pytest.mark.parametrize("name", ["edit-pin", "move-pin", "remove-pin", "rename-story", "delete-story"])
def test_edit_from_stale_page_changes_nothing(library, name):
    displayed, store = add_story(library), StoryStore(library)
    first_id, *other_ids = (pin.id for pin in displayed.pins)
    with store.edit_story(displayed.id) as latest:
        latest.title, latest.pins[0].note, latest.pins[1:] = "Theirs", "Theirs", latest.pins[:0:-1]
    arguments = {
        "edit-pin": {"story": displayed.id, "pin": first_id, "title": "A", "note": "Old"},
        "move-pin": {"story": displayed.id, "pin": first_id, "by": 1, "others": other_ids},
        "remove-pin": [displayed.id, first_id],
        "rename-story": {"story": displayed.id, "title": displayed.title},
        "delete-story": {"story": displayed.id, "version": displayed.modified_at},
    }
    fields = {f"title-{first_id}": "Mine", f"note-{first_id}": "Mine", f"title-{displayed.id}": "Mine"}
    response = post_action(create_client(library), name, arguments[name], "present", fields=fields).json
    assert response.get("error") or "Theirs" in response["confirm"]
    assert store.list_stories() == [latest]


def test_concurrent_edits_of_title_and_note_are_both_stored(library):
    story, client = add_story(library), create_client(library)
    pin_id = story.pins[0].id
    displayed = {"story": story.id, "pin": pin_id, "title": "A", "note": "Old"}
    for title, note in ("New title", "Old"), ("A", "New note"):
        post_action(client, "edit-pin", displayed, "present", fields={f"title-{pin_id}": title, f"note-{pin_id}": note})
    assert read_pins(library, story)[0] == ("New title", "New note")


def test_export_dialog_and_journal_figure_download_what_was_typed(server, visit):
    def download_svg(container):
        with session.page.expect_download() as download:
            container.get_by_role("button", name="SVG").click()
        return download.value.path().read_text()

    session = visit(server[0], theme="dark").open_page("explore", beside="none")
    dialog = session.click_button("Export figure").click_button("Size and titles…").page.get_by_role("dialog")
    dialog.get_by_role("img").wait_for()
    assert dialog.get_by_label("Title").input_value() == "Tissue: cell type"
    dialog.get_by_label("Title").fill("Stripes")
    dialog.get_by_label("Width").fill("127")
    content = download_svg(dialog)
    assert all(text in content for text in (">Stripes<", 'width="360pt"', "fill: #ffffff"))

    session.open_page("present", tab="figure", story=add_story(server[1]).id)
    session.page.get_by_label("Letters").select_option(label="A, B, C")
    session.wait_until_idle().page.get_by_label("Title").first.fill("Typed last")
    content = download_svg(session.page.locator("#figure-preview"))
    assert all(text in content for text in (">C<", ">Typed last<"))
    session.wait_until_idle()
