"""A library that version 0.1.0 wrote still opens and works."""

import json
import shutil

import numpy as np
import pytest

from nichelens.data.export.h5ad import to_anndata
from nichelens.data.library import Library
from nichelens.data.maintenance.integrity import find_corrupt_entries
from nichelens.data.stories import StoryStore
from nichelens.models.running import run
from nichelens.models.tasks.denoise import Denoise
from nichelens.models.tasks.locate import Locate
from tests.builders import simulate_striped_tissue
from tests.server.clients import create_client, get_page_text, sign_in
from tests.server.fixture_library import LIBRARIES_DIRECTORY, read_reference_values


@pytest.fixture
def library(tmp_path):
    shutil.unpack_archive(LIBRARIES_DIRECTORY / "format-1.zip", tmp_path)
    return Library(tmp_path / "library")


def test_stored_values_and_pages_are_unchanged(library, tmp_path):
    numeric_values, names = read_reference_values(library)
    expected_numeric_values, expected_names = json.loads((tmp_path / "expected.json").read_text())
    assert names == expected_names
    for key, values in expected_numeric_values.items():
        np.testing.assert_allclose(numeric_values[key], values, rtol=1e-4, err_msg=key)
    assert not list(find_corrupt_entries(library, verify_checksums=True))
    assert to_anndata(library.dataset("Tissue")).obsm["X_resolvi"].shape[0] == 300

    client = create_client(library)
    assert sign_in(client, "editor").status_code == 303
    assert "Each type keeps to its stripe." in get_page_text(client, "present")
    assert "Type 1" in get_page_text(client, StoryStore(library).list_stories()[0].pins[0].url)


def test_stored_models_apply_to_new_data(library):
    query = library.add_dataset(simulate_striped_tissue(100, seed=2), "New")
    predicted_positions = run(Locate(model_of="Cells"), query).array("positions")
    assert (
        np.corrcoef(predicted_positions[:, 0], query.layout().positions[:, 0])[0, 1] > 0.8
    )  # each type spans 100 of 400 µm
    assert run(Denoise(reference="Tissue"), query).table("cells")["resolvi_true"].between(0, 1).all()
