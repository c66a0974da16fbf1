"""The JSON keys of stories, and the tab keys and query parameters that pins and links store, do not change."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

from nichelens.dashboard.components.builder import build_components
from nichelens.dashboard.framework.cards import TableSpec
from nichelens.dashboard.framework.registry import load_pages
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.stories import Pin, Story, StoryStore
from tests.forms.helpers import render_url

TAB_KEYS = {
    "datasets": "library add details qc storage",
    "train": "denoise map locate reuse annotate integrate impute jobs",
    "explore": "maps",
    "colocalization": "pairs surroundings agreement",
    "niches": "factors subpopulations neighbourhoods abundance modules profile",
    "regions": "find draw distances genes",
    "genes": "markers de enrichment signals pseudotime resources",
    "compare": "overview composition expression colocalization neighbourhood niches ligand-receptor milo "
    "replicates maps regions",
    "present": "story figure",
}
QUERY_PARAMETERS = tomllib.loads(Path(__file__).with_name("query_parameters.toml").read_text(encoding="utf-8"))
STORY_ID = "0" * 20
STORED_PIN = {"title": "Pairs", "address": "colocalization?a=T", "note": "Note", "results": ["a" * 20], "id": "b" * 20}


@pytest.fixture(scope="module")
def fitted_library(release_directory, tmp_path_factory):
    return Library(shutil.copytree(release_directory / "library", tmp_path_factory.mktemp("keys") / "library"))


def write_story_file(library, stored_story):
    path = StoryStore(library).directory / f"{STORY_ID}.json"
    path.parent.mkdir()
    path.write_text(json.dumps(stored_story))


def test_story_is_written_with_stored_keys(library):
    pin = Pin(*STORED_PIN.values())
    story = Story("Findings", [pin, pin], STORY_ID)
    story.remove_pin(pin.id)
    StoryStore(library).save_story(story)
    assert json.loads(StoryStore(library).list_files()[0].read_text()) == {
        "title": "Findings",
        "pins": [STORED_PIN],
        "id": STORY_ID,
        "changed": story.modified_at,
        "removed_pins": [{"pin": STORED_PIN, "index": 0}],
        "figures": [],
        "created_by": "",
    }


def test_story_without_removed_pins_key_loads(library):
    write_story_file(library, {"title": "Findings", "pins": [STORED_PIN], "id": STORY_ID, "changed": "2026-01-01"})
    assert StoryStore(library).get_story(STORY_ID) == Story(
        "Findings", [Pin(*STORED_PIN.values())], STORY_ID, "2026-01-01"
    )


def test_story_with_wrong_field_type_is_reported_and_not_listed(library):
    write_story_file(library, {"title": "Findings", "pins": "none", "id": STORY_ID})
    assert StoryStore(library).list_stories() == []
    with pytest.raises(NichelensError, match=f"{STORY_ID}.json"):
        StoryStore(library).get_story(STORY_ID)


@pytest.mark.parametrize("page_name", TAB_KEYS)
def test_tab_keys_are_stable(page_name):
    expected_keys = TAB_KEYS[page_name].split()
    tab_keys = [tab.name for tab in load_pages()[page_name].tabs]
    assert set(expected_keys) <= set(tab_keys)
    assert tab_keys[0] == expected_keys[0], "a URL without a tab parameter opens the first tab"


@pytest.mark.parametrize("url", QUERY_PARAMETERS)
def test_page_reads_stored_query_parameters(fitted_library, monkeypatch, url):
    read_names = set()

    def record_reads(method):
        def read_parameter(url_state, name):
            read_names.add(name)
            return method(url_state, name)

        monkeypatch.setattr(UrlState, method.__name__, read_parameter)

    for method in UrlState.get_text, UrlState.get_texts, UrlState.__contains__:
        record_reads(method)
    url_state = UrlState.from_url(url)
    output = render_url(fitted_library, url_state.page, **url_state.query)
    build_components(output.find_elements(TableSpec), output.context)  # a table reads its parameters when it is built
    assert set(QUERY_PARAMETERS[url].split()) <= read_names
