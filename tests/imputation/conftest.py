import shutil

import pytest

from nichelens.data.library import Library
from nichelens.models.running import run
from nichelens.models.tasks.impute import Impute
from tests.imputation.simulation import simulate_pair


@pytest.fixture(scope="package")
def pair():
    return simulate_pair()


@pytest.fixture(scope="package")
def imputed_directory(pair, tmp_path_factory):
    library = Library(tmp_path_factory.mktemp("imputed") / "library")
    library.add_dataset(pair.reference, "Reference")
    run(Impute(reference="Reference"), library.add_dataset(pair.query, "Tissue"))
    return library.directory


@pytest.fixture
def tissue(imputed_directory, tmp_path):
    """The imputed dataset, in a copy of its library."""
    return Library(shutil.copytree(imputed_directory, tmp_path / "imputed")).dataset("Tissue")
