"""Fixtures for the tests of the Annotate page and of its commands."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from nichelens.models.api import Atlas
from tests.builders import simulate_striped_tissue
from tests.editing.conftest import client, run_command  # noqa: F401  (fixtures)


@pytest.fixture
def atlas(library):
    """Return "tissue": four planted types, and the cell types "lineage", in which "Left" holds types 0 and 1."""
    imported = simulate_striped_tissue(400)
    type_codes = imported.columns["cell_type"].cat.codes.to_numpy()
    lineage = pd.Categorical.from_codes(np.maximum(type_codes - 1, 0), ["Left", "Middle", "Right"])
    roles = type(imported.roles)(section="sample", label="lineage")
    dataset = library.add_dataset(
        replace(imported, columns=imported.columns.assign(lineage=lineage), roles=roles), "tissue"
    )
    return Atlas(library, dataset.id, quiet=True)
