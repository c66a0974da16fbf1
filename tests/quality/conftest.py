import pytest

from tests.editing.conftest import client, run_command  # noqa: F401
from tests.quality.builders import simulate_study


@pytest.fixture
def study(library):
    return library.add_dataset(simulate_study(), "Study")
