import numpy as np
import pytest

from nichelens.models.tasks.umap import Umap, UmapOutput
from tests.builders import store_current_result
from tests.integration.simulation import simulate_libraries


@pytest.fixture(scope="session")
def libraries():
    return simulate_libraries((150,) * 6, n_types=3, fold_change=5)


@pytest.fixture
def dataset(library, libraries):
    return library.add_dataset(libraries.to_imported_dataset(), "cells")


def store_earlier_umap(dataset):
    """Store a UMAP with the parameters that versions without integration wrote."""
    output = UmapOutput(coordinates=np.random.default_rng(0).random((dataset.n_cells, 2), np.float32))
    parameters = {"source": "expression", "selection": None, "seed": 0}
    key = Umap(integrate=False).list_valid_keys(dataset)[-1]
    return store_current_result(dataset, Umap.name, output, key, parameters=parameters, task_version=1)
