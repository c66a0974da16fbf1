"""Results of a valid earlier version of a task stay on pages and in pins."""

from contextlib import contextmanager

import pytest

from nichelens.dashboard.framework.elements import Notice
from nichelens.dashboard.framework.pin_state import read_pin_url_state
from nichelens.dashboard.pages.train.annotation_report import STALE_INPUT_WARNING
from nichelens.dashboard.shell.slides import Slide
from nichelens.data.library import Library
from nichelens.data.stories import Pin, Story
from nichelens.models.running import is_up_to_date, run
from nichelens.models.tasks.annotate import Annotate
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.similarity import RarePopulationTask
from nichelens.models.tasks.umap import Umap
from tests.builders import simulate_striped_tissue
from tests.forms.helpers import render_url


@pytest.fixture
def library(tmp_path):
    library = Library(tmp_path / "library")
    library.add_dataset(simulate_striped_tissue(200, spatial=False), "cells")
    return library


@contextmanager
def use_first_version(task_class):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(task_class, "version", 1)
        patch.setattr(task_class, "valid_earlier_versions", ())
        yield


def get_umap_key(library, **query):
    return render_url(library, "explore", **query).maps["beside"].spec.facets.key


def test_page_keeps_the_umap_until_a_command_replaces_it_and_a_pin_keeps_it_afterwards(library):
    with use_first_version(RarePopulationTask):
        url = str(render_url(library, "explore").get_pinned_url_state())
    earlier_key = library.dataset("cells").get_current_result(Umap.name).key
    pin = Pin("UMAP", url, result_keys=[earlier_key])
    assert get_umap_key(library) == earlier_key

    new_key = run(Umap(), library.dataset("cells")).key
    assert get_umap_key(library) == new_key != earlier_key
    assert get_umap_key(library, **read_pin_url_state(library, pin).query) == earlier_key
    assert get_umap_key(library, **Slide(library, Story("Story", [pin]), 0).url_state.query) == earlier_key
    assert library.dataset("cells").get_current_result(Umap.name).key == new_key


def test_page_keeps_clusters_that_are_not_current(library):
    task = Clusters(resolution=0.3)
    with use_first_version(RarePopulationTask):
        earlier_result = run(task, library.dataset("cells"), replace_current=False)
    assert run(task, library.dataset("cells"), replace_current=False).key == earlier_result.key
    assert is_up_to_date(earlier_result, library.dataset("cells"))
    assert run(task, library.dataset("cells")).metadata.task_version == Clusters.version


def test_label_transfer_of_an_earlier_version_has_no_warning_about_its_inputs(library):
    query = library.add_dataset(simulate_striped_tissue(200, seed=1), "query")
    with use_first_version(Annotate):
        run(Annotate(reference="cells"), query)
    output = render_url(library, "train", dataset="query", tab="annotate")
    assert output.figures
    assert STALE_INPUT_WARNING not in [notice.children for notice in output.find_elements(Notice)]
