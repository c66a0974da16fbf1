import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from nichelens.data.library import Library
from tests.browser import BrowserSession, launch_chromium
from tests.reference_process import start_reference_process
from tests.releases import ARCHIVE_DIRECTORY


def pytest_collection_modifyitems(items):
    """Run the files with browser tests first. They are the slowest, and would leave workers idle at the end."""
    browser_paths = {item.path for item in items if "chromium" in item.fixturenames}
    items.sort(key=lambda item: item.path not in browser_paths)


@pytest.fixture
def library(tmp_path):
    return Library(tmp_path / "library")


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(ARCHIVE_DIRECTORY / "0.2.0.tar.xz", directory)
    return directory


@pytest.fixture
def release_library(release_directory, tmp_path):
    """A copy of the library that version 0.2.0 wrote, in the directory of `library`."""
    return Library(shutil.copytree(release_directory / "library", tmp_path / "library", dirs_exist_ok=True))


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real datasets. In CI a test fails without it, so that a missing mount cannot pass."""
    shared_directory = os.environ.get("NICHELENS_SHARED")
    if not shared_directory or not (Path(shared_directory) / "data").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"NICHELENS_SHARED={shared_directory!r} holds no data directory"
        )
    return Path(shared_directory) / "data"


@pytest.fixture(scope="session")
def run_without_jit():
    """`run_without_jit(function, *arguments)` calls a module-level function with numba's compiler turned off."""
    with start_reference_process(NUMBA_DISABLE_JIT="1") as executor:
        yield lambda function, *arguments: executor.submit(function, *arguments).result()


@pytest.fixture(scope="session")
def chromium():
    with sync_playwright() as playwright:
        yield launch_chromium(playwright)


@pytest.fixture
def visit(chromium):
    """`visit(url)` opens a tab. The test fails if any tab saw a console error or sent a request to another host."""
    sessions = []

    def open_tab(url, **screen):
        sessions.append(BrowserSession(chromium, url, **screen))
        return sessions[-1]

    yield open_tab
    for session in sessions:
        session.page.context.close()
    assert [error for session in sessions for error in session.errors] == []
