"""A library that version 0.2.0 wrote opens with the same values, and its models can be applied to new data."""

import json

import numpy as np
import pytest

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.server.app import create_app
from nichelens.data.export.h5ad import to_anndata
from nichelens.data.maintenance.integrity import find_corrupt_entries
from nichelens.data.stories import StoryStore
from tests.releases.snapshot import read_snapshot
from tests.releases.write_library import (
    REMAP_FITS,
    RESOLVI_FITS,
    run_task,
    simulate_new_data,
    wait_until_rendered,
)
from tests.server.clients import get_page_text, post_action, sign_in


def flatten_snapshot(value, path=""):
    """Return the leaves of a nested JSON value by their path."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: value}
    return {key: leaf for name, item in value.items() for key, leaf in flatten_snapshot(item, f"{path}/{name}").items()}


def test_stored_values_match_release_snapshot(library, release_directory):
    expected = flatten_snapshot(json.loads((release_directory / "snapshot.json").read_text()))
    expected |= {key: pytest.approx(value, rel=1e-6) for key, value in expected.items() if isinstance(value, float)}
    assert flatten_snapshot(read_snapshot(library)) == expected
    assert not list(find_corrupt_entries(library, verify_checksums=True))


def test_every_dataset_can_be_exported(library):
    for dataset in library.list_datasets():
        adata = to_anndata(dataset)
        assert adata.shape == (dataset.n_cells, dataset.n_genes)
        assert ("X_resolvi" in adata.obsm) == (dataset.name in (*RESOLVI_FITS, "Query"))
        assert ("remap_spatial" in adata.obsm) == (dataset.name in REMAP_FITS)


def test_every_pin_renders_figures(library):
    client = create_app(ServerSettings(library)).server.test_client()
    assert sign_in(client, "viewer").status_code == 303
    (story,) = StoryStore(library).list_stories()
    pages = {pin.url.partition("?")[0] for pin in story.pins}
    assert pages == {"train", "explore", "colocalization", "niches", "genes", "compare"}
    for pin in story.pins:
        wait_until_rendered(client, pin.url)
        page_text = get_page_text(client, pin.url)
        assert '"graph"' in page_text or "map-container" in page_text, pin.url
        text = get_page_text(client, f"present?story={story.id}&pin={pin.id}")
        assert pin.note in text
        assert "which is not there now" not in text
    assert "error" not in post_action(client, "story-handout", {"story": story.id, "format": "html"}, "present").json


@pytest.mark.parametrize("name", REMAP_FITS)
def test_stored_remap_model_reproduces_predictions_for_new_cells(library, release_directory, name):
    library.add_dataset(simulate_new_data(name), "New cells")
    actual = run_task(library, "New cells", "locate", model_of=name).array("mean_positions")
    expected = np.array(json.loads((release_directory / "predictions.json").read_text())[name])
    # Processors differ in floating-point precision, and a pair-distance layout has no fixed orientation.
    distances = [np.linalg.norm(points[:, None] - points, axis=2).ravel() for points in (actual, expected)]
    assert np.corrcoef(*distances)[0, 1] > 0.9


@pytest.mark.parametrize("name", RESOLVI_FITS)
def test_stored_resolvi_model_denoises_new_cells(library, name):
    stored_key = library.dataset(name).get_current_result("denoise").key
    new_dataset = library.add_dataset(simulate_new_data(name), "New cells")
    fit = run_task(library, "New cells", "denoise", reference=name, use_labels=name == "Labelled")
    assert stored_key in fit.record["reads"]
    # The simulation misassigns no transcripts, and gives each of four types distinct markers.
    assert fit.table("cells")["resolvi_true"].mean() > 0.6
    latent, type_codes = to_anndata(library.dataset("New cells")).obsm["X_resolvi"], new_dataset.get_labels().codes
    centroids = np.array([latent[type_codes == code].mean(axis=0) for code in range(4)])
    assert np.mean(np.linalg.norm(latent[:, None] - centroids, axis=2).argmin(axis=1) == type_codes) > 0.9
    if name == "Labelled":
        assert np.mean(fit.table("cells")["resolvi_label"] == new_dataset.get_column("cell_type").series) > 0.9
