"""Results of version 0.2.0 that a known bug may have affected are marked as outdated, and recomputed on request."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from nichelens.dashboard.cli import main
from nichelens.data.core.outdated import get_import_note, get_outdated_note, list_outdated_notes
from nichelens.data.export.h5ad import to_anndata
from nichelens.data.stories import StoryStore
from tests.releases.write_library import REMAP_FITS, run_task, wait_until_rendered
from tests.server.clients import create_client, get_page_text, sign_in


@pytest.fixture
def client(library):
    client = create_client(library)
    sign_in(client, "editor")
    return client


def test_only_affected_results_are_outdated(library):
    actual = {(dataset.name, task) for dataset in library.list_datasets() for task in list_outdated_notes(dataset)}
    study_tasks = "compare-composition", "compare-expression", "ligand-receptor", "ligand-receptor-local"
    assert actual == {
        *(("Study", task) for task in study_tasks),
        ("Tissue", "denoise-report"),
        ("Log values", "markers"),
        ("Positions", "locate-report"),
        *((name, "locate") for name in REMAP_FITS),
    }


@pytest.mark.parametrize(("name", "task"), [("Log values", "markers"), ("Study", "compare-composition")])
def test_outdated_result_is_recomputed_and_stays_readable(library, name, task):
    old_result = library.dataset(name).get_current_result(task)
    new_result = run_task(library, name, task, **old_result.parameters)
    assert new_result.key != old_result.key
    assert get_outdated_note(new_result, library.dataset(name)) is None
    assert len(library.get_result(old_result.key).table())


@pytest.mark.parametrize("name", REMAP_FITS)
def test_earlier_mapping_shows_and_exports_its_point_estimates(library, name):
    dataset = library.dataset(name)
    adata = to_anndata(dataset)
    np.testing.assert_array_equal(adata.obsm["remap_spatial_mean"], dataset.layout("predicted").positions)
    np.testing.assert_array_equal(adata.obsm["remap_spatial"], adata.obsm["remap_spatial_mean"])
    assert "did not check that the query matches" in list_outdated_notes(dataset)["locate"]


def test_outdated_note_appears_in_list_details_and_export(library, client):
    dataset, reason = library.dataset("Log values"), "guessed the scale"
    assert reason in CliRunner().invoke(main, ["list", "--library", str(library.directory)]).output
    assert reason in get_page_text(client, f"datasets?tab=details&dataset={dataset.id}")
    assert reason in json.loads(to_anndata(dataset).uns["nichelens"])["outdated"]["markers"]


def test_page_warns_of_displayed_outdated_result(library, client):
    study = library.dataset("Study")
    url = f"explore?dataset={study.id}&beside=none"
    assert "Outdated result" not in get_page_text(client, url)
    score_column = study.get_current_result("ligand-receptor-local").columns[0].name
    assert "Outdated result" in get_page_text(client, f"{url}&colour=column:{score_column}")


def test_pin_reports_recomputed_result(library, client):
    (story,) = StoryStore(library).list_stories()
    for page, is_recomputed in ("compare", True), ("colocalization", False):
        pin = next(pin for pin in story.pins if pin.url.startswith(page))
        wait_until_rendered(client, pin.url)
        assert ("computed anew" in get_page_text(client, f"present?story={story.id}&pin={pin.id}")) == is_recomputed


def test_release_import_of_affected_format_has_note(library):
    dataset = library.dataset("Tissue")
    assert "embedding" in get_import_note(dataset.with_manifest(source_format="loom"))
    assert get_import_note(dataset.with_manifest(source_format="Xenium")) is None
    assert get_import_note(dataset.with_manifest(source_format="loom", source_paths=())) is None
