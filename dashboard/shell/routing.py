"""Find the page and the tab that a URL names, and render that tab."""

from functools import partial

from nichelens.dashboard.components.job_status import render_when_ready
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, EmptyState, Node
from nichelens.dashboard.framework.registry import Page, Tab, load_pages
from nichelens.dashboard.framework.render_output import RenderOutput
from nichelens.data.runtime.errors import NichelensError


def get_page(context: RequestContext) -> Page:
    """Return the page in the URL, or the first page if there is no such page."""
    pages = load_pages()
    return pages.get(context.url_state.page) or next(iter(pages.values()))


def get_tab(context: RequestContext) -> Tab:
    """Return the tab in the URL, or the page's first tab if there is no such tab."""
    tabs = get_page(context).tabs
    return next((tab for tab in tabs if tab.name == context.url_state.get_text("tab")), tabs[0])


def uses_dataset(context: RequestContext) -> bool:
    """Return whether the tab in the URL shows the dataset that is selected in the header."""
    return get_page(context).uses_dataset or get_tab(context).uses_dataset


def has_dataset(context: RequestContext) -> bool:
    """Return whether the page shows a dataset, and that dataset exists."""
    try:
        return uses_dataset(context) and bool(context.dataset)
    except NichelensError:
        return False


def is_simulated(context: RequestContext) -> bool:
    """Return whether the page shows a simulated dataset."""
    return has_dataset(context) and context.dataset.manifest.is_simulated


def render_tab(context: RequestContext) -> RenderOutput:
    """Return the elements of the tab's body. No figure, raster or data grid is built."""
    if uses_dataset(context) and not has_dataset(context.probe) and not context.library.list_datasets():
        add_button = Button("Add a dataset", variant="primary", page="datasets")
        text = "Add your own, or try the simulated atlas: nichelens demo."
        return RenderOutput(context, EmptyState("No datasets yet", text, add_button))
    return RenderOutput(context, render_when_ready(context, partial(_render_body, context)))


def _render_body(context: RequestContext) -> Node:
    tab = get_tab(context)
    if tab.requires_expression:
        context.probe.dataset.require_expression()
    return tab.render(context)
