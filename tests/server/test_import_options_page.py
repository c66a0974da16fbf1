"""Browser test of the value scale and missing label controls on the Add tab."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

from tests.browser import run_server

CELL_TYPES = ["Neuron", "Astrocyte", "Debris"] * 20


@pytest.fixture
def session(library, tmp_path, visit):
    """Yield a browser session that shows the preview of log-normalized values with a `Debris` label."""
    counts = np.random.default_rng(0).poisson(3, (len(CELL_TYPES), 20))
    values = np.log1p(100 * counts / counts.sum(axis=1, keepdims=True)).astype(np.float32)
    obs = pd.DataFrame({"cell_type": pd.Categorical(CELL_TYPES)}, [f"cell{index}" for index in range(len(values))])
    path = tmp_path / "data" / "cortex.h5ad"
    path.parent.mkdir()
    ad.AnnData(values, obs).write_h5ad(path)
    with run_server(library, "--allow", path.parent) as url:
        yield visit(url).open_page("datasets", tab="add", path=path)


def test_value_scale_control_overrides_detected_scale(library, session):
    assert "ln(1 + x)" in session.get_text("#summary-panel")
    session.page.locator("#more summary").click()
    session.choose_option("values", "log2(1 + x)")
    assert "log2(1 + x)" in session.get_text("#summary-panel")
    assert "cortex is in the library" in session.click_button("Add to the library").get_text()
    assert library.dataset("cortex").scale == "log2"


def test_missing_label_control_unlabels_cells(library, session):
    session.get_control("missing_label").click()
    session.page.locator(".dash-dropdown-option").get_by_text("Debris", exact=True).click()
    session.page.keyboard.press("Escape")
    assert session.wait_until_idle().query["missing_label"] == "Debris"
    assert "cortex is in the library" in session.click_button("Add to the library").get_text()
    labels = library.dataset("cortex").get_labels()
    assert set(labels.names) == {"Neuron", "Astrocyte"}
    np.testing.assert_array_equal(labels.codes < 0, np.array(CELL_TYPES) == "Debris")
