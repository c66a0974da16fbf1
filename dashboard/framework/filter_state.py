"""The cell filter that a page uses: the dataset's current one, unless the URL names an earlier one."""

from collections.abc import Sequence
from contextlib import suppress

from nichelens.dashboard.framework.url_state import CURRENT_FILTER, FILTER_PARAMETER, NO_FILTER, QueryValue, UrlState
from nichelens.data.core.cell_filters import find_cell_filter
from nichelens.data.core.dataset import Catalog, Dataset
from nichelens.data.core.results import Result
from nichelens.data.runtime.errors import NichelensError


def apply_linked_filter(url_state: UrlState, dataset: Dataset, linked_results: Sequence[Result]) -> Dataset:
    """Return `dataset` with the filter that the URL names, else with that of the last of the URL's results."""
    requested = url_state.get_text(FILTER_PARAMETER)
    if requested == NO_FILTER:
        return dataset.with_filter(None)
    if requested == CURRENT_FILTER:
        return dataset
    if requested and find_cell_filter(dataset.paths, requested):
        return dataset.with_filter(requested)
    results = [result for result in linked_results if result.depends_on_cells]
    return dataset.with_filter_of(results[-1]) if results else dataset


def is_filter_current(dataset: Dataset) -> bool:
    """Return whether the snapshot of a page has the cells of the stored dataset."""
    return dataset.filter_fingerprint == dataset.library.dataset(dataset.id).filter_fingerprint


def encode_filter(dataset: Dataset) -> dict[str, QueryValue]:
    """Return the query parameter that fixes the filter of `dataset` in a link. An unfiltered dataset needs none."""
    return {FILTER_PARAMETER: dataset.filter_fingerprint or (None if is_filter_current(dataset) else NO_FILTER)}


def encode_current_filter(url_state: UrlState, library: Catalog) -> dict[str, QueryValue]:
    """Return the query parameter with which a link to another page shows the current filter, if there is one."""
    with suppress(NichelensError):
        if (name := url_state.get_text("dataset")) and library.dataset(name).filter_fingerprint:
            return {FILTER_PARAMETER: CURRENT_FILTER}
    return {}


def complete_filter_of_link(url_state: UrlState, dataset: Dataset) -> UrlState:
    """Show all cells for a link that is older than the dataset's filter, as it did when it was made.

    Every link that the dashboard writes names the dataset by id and, once there is a filter, has the parameter.
    """
    is_older_link = url_state.get_text("dataset") == dataset.id and not (
        FILTER_PARAMETER in url_state or "results" in url_state
    )
    return (
        url_state.with_changes({FILTER_PARAMETER: NO_FILTER})
        if dataset.filter_fingerprint and is_older_link
        else url_state
    )
