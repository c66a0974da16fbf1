"""A result on a page becomes the dataset's current one only through "Save to dataset"."""

import pytest

from nichelens.models.running import run
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.niches import Niches
from nichelens.models.tasks.umap import Umap
from tests.browser import run_server
from tests.builders import simulate_striped_tissue
from tests.neighbourhoods.builders import simulate_lesioned_tissue
from tests.server.clients import create_client, post_action


def get_saved_factor_count(library):
    fit = library.dataset("tissue").get_current_result("niches")
    return fit and fit.parameters["factors"]


def test_save_to_dataset_confirms_replacement_and_can_be_undone(library, visit):
    library.add_dataset(simulate_lesioned_tissue(150), "tissue")
    with run_server(library) as url:
        tab, questions = visit(url).open_page("niches", factors=2), []
        tab.page.on("dialog", lambda dialog: (questions.append(dialog.message), dialog.accept()))
        assert get_saved_factor_count(library) is None
        tab.click_button("Save to dataset")
        assert (get_saved_factor_count(library), questions) == (2, [])
        assert "Save to dataset" not in tab.get_text()

        tab.enter_text("factors", 3)
        assert get_saved_factor_count(library) == 2
        tab.click_button("Save to dataset")
        assert get_saved_factor_count(library) == 3
        assert "replaces what is saved for Niches, with the columns 'niche'" in questions[0]
        tab.click_button("Undo")
        assert get_saved_factor_count(library) == 2


def test_save_rejects_result_of_earlier_clusters(library):
    dataset = library.add_dataset(simulate_striped_tissue(400, labelled=False), "tissue")
    earlier_niches = run(Niches(factors=2), dataset, replace_current=False)
    run(Clusters(resolution=4), dataset)
    response = post_action(create_client(library), "save-results", [earlier_niches.key]).json
    assert "nothing was saved" in response["error"]
    assert get_saved_factor_count(library) is None


@pytest.mark.parametrize("task_class", [Clusters, Umap])
def test_task_on_selection_does_not_replace_result_for_all_cells(library, task_class):
    dataset = library.add_dataset(simulate_striped_tissue(400, labelled=False), "tissue")
    expected = run(task_class(), dataset)
    selection = dataset.create_selection(dataset.get_labels("cell_type").codes < 2).fingerprint
    run(task_class.from_arguments(dataset, selection=selection), library.dataset("tissue"))
    assert library.dataset("tissue").get_current_result(task_class.name).key == expected.key
