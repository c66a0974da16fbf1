import pytest

from nichelens.models.api import Workspace
from tests.regions.studies import simulate_nests


@pytest.fixture
def workspace(library):
    return Workspace(library.directory, quiet=True)


@pytest.fixture
def tissue(workspace):
    """Two sections with two tumour nests each, and no regions yet."""
    workspace.library.add_dataset(simulate_nests(2), "tissue")
    return workspace["tissue"]


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """Four control and four treated animals, with the region "Nests". Tests must not edit it."""
    workspace = Workspace(tmp_path_factory.mktemp("library"), quiet=True)
    workspace.library.add_dataset(simulate_nests(8), "study")
    workspace["study"].find_region("Tumour", name="Nests")
    return workspace["study"]
