"""Every figure of every tab can be exported: completely, legibly and with source data."""

import importlib
import inspect
import pkgutil
import shutil
import sys
from contextlib import contextmanager

import pytest

from nichelens.dashboard import figures
from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.framework.foreground import ForegroundContext
from nichelens.dashboard.framework.registry import load_pages
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.present.panels import build_panel, render_link
from nichelens.dashboard.printing.composition import compose_page
from nichelens.dashboard.printing.files import encode_pages
from nichelens.data.figure_layouts import FigureFormat
from nichelens.data.library import Library
from tests.figures.helpers import list_layout_faults
from tests.figures.views import LINKS, build_report_panels


@contextmanager
def record_plot_functions():
    """Yield the set of the functions `plot_*` in `dashboard/figures` that the block has not called."""
    modules = [
        importlib.import_module(module.name)
        for module in pkgutil.walk_packages(figures.__path__, f"{figures.__name__}.")
    ]
    functions = [
        value
        for module in modules
        for name, value in vars(module).items()
        if name.startswith("plot_") and inspect.isfunction(value)
    ]
    codes, monitoring = {inspect.unwrap(function).__code__ for function in functions}, sys.monitoring
    monitoring.use_tool_id(tool_id := monitoring.OPTIMIZER_ID, "plot functions")
    monitoring.register_callback(tool_id, monitoring.events.PY_START, lambda code, _: codes.discard(code))
    for code in codes:
        monitoring.set_local_events(tool_id, code, monitoring.events.PY_START)
    try:
        yield codes
    finally:
        monitoring.free_tool_id(tool_id)


@pytest.fixture(scope="module")
def exports(release_directory, tmp_path_factory):
    """Return the panel of every figure by its link, and the plot functions that no link reached."""
    library = Library(shutil.copytree(release_directory / "library", tmp_path_factory.mktemp("figures") / "library"))
    context, panels = ForegroundContext(ServerSettings(library), UrlState("present", {})), {}
    tab_links = [
        f"{page.name}?dataset=Study&tab={tab.name}"
        for page in load_pages().values()
        for tab in page.tabs
        if page.name != "present"
    ]
    with record_plot_functions() as unreached_codes:
        for link in [*tab_links, *LINKS]:
            rendered = render_link(context, UrlState.from_url(link), "light")
            panels |= {
                f"{link}#{name}": build_panel(rendered.context, spec) for name, spec in rendered.output.figures.items()
            }
        panels |= build_report_panels()
    return panels, {code.co_name for code in unreached_codes}


@pytest.fixture(scope="module")
def pages(exports):
    return {link: compose_page([panel], FigureFormat()) for link, panel in exports[0].items()}


def test_every_plot_function_is_covered(exports):
    assert exports[1] == set(), "Add a link that shows the figure to tests/figures/views.py."


def test_no_plotly_property_is_ignored(exports):
    assert {link: names for link, panel in exports[0].items() if (names := panel.chart.unsupported_properties)} == {}


def test_texts_are_legible_and_complete(pages):
    assert {
        link: faults for link, page in pages.items() if (faults := list_layout_faults(page) + page.drawing.notes)
    } == {}


def test_every_figure_has_source_data(exports):
    assert [link for link, panel in exports[0].items() if panel.chart.tabulate().select_dtypes("number").empty] == []


def test_every_kind_of_figure_is_written(pages):
    pages_by_kind = {(link.partition("?")[0], link.rpartition("#")[2]): page for link, page in pages.items()}
    assert encode_pages(list(pages_by_kind.values()), "pdf", dpi=300).count(b"/Type /Page ") == len(pages_by_kind)
