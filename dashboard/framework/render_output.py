"""The output of rendering a tab or a page, and the queries that actions and exports make on it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nichelens.dashboard.framework.cards import FigureCard, MapCard, TableDownload, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import AutoRefresh, Element, EmptyState, Node, UrlUpdate, iter_elements
from nichelens.dashboard.framework.filter_state import encode_filter
from nichelens.dashboard.framework.integration_state import encode_integration
from nichelens.dashboard.framework.result_service import list_always_pinned_tasks
from nichelens.dashboard.framework.url_state import (
    ATTACHMENT_DEPENDENT_PARAMETERS,
    DEFAULTS_PARAMETER,
    QueryValue,
    UrlState,
)
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.results import Result
from nichelens.models.tasks.clusters import Clusters


@dataclass(frozen=True)
class RenderOutput:
    """A tree of elements, and the context in which it was rendered. All collections are in reading order."""

    context: RequestContext
    root: Node

    def find_elements[T: Element](self, element_type: type[T]) -> list[T]:
        return [element for element in self._elements if isinstance(element, element_type)]

    @cached_property
    def _elements(self) -> list[Element]:
        return list(iter_elements(self.root))

    @property
    def figures(self) -> dict[str, FigureCard]:
        """The figures by name, including the maps."""
        return {card.name: card for card in self._elements if isinstance(card, FigureCard)}

    @property
    def maps(self) -> dict[str, MapCard]:
        return {card.name: card for card in self.find_elements(MapCard)}

    @property
    def tables(self) -> dict[str, TableSpec]:
        """The displayed tables by name."""
        return {table.name: table for table in self.find_elements(TableSpec)}

    @property
    def downloadable_tables(self) -> dict[str, TableSpec]:
        return self.tables | {download.table.name: download.table for download in self.find_elements(TableDownload)}

    @property
    def needs_polling(self) -> bool:
        """Whether the page waits for a job."""
        return bool(self.find_elements(AutoRefresh))

    @property
    def empty_state_text(self) -> str:
        """The explanation in the first empty state, if there is one."""
        return next((empty_state.text or "" for empty_state in self.find_elements(EmptyState)), "")

    @property
    def control_values(self) -> dict[str, Any]:
        """The values of the controls and of the tables' search boxes, by query parameter."""
        url_state = self.context.url_state
        search_texts = {table.search_parameter: table.get_search_text(url_state) for table in self.tables.values()}
        return self.context.controls.values | search_texts

    @property
    def url_state(self) -> UrlState:
        """The requested URL with the page's `UrlUpdate` elements applied."""
        url_state = self.context.url_state
        for update in self.find_elements(UrlUpdate):
            url_state = url_state.with_changes(update.changes)
        return url_state

    def get_pinned_url_state(self) -> UrlState:
        """Return the URL with explicit values for all that later work could change, including the attachments shown."""
        values = self.context.controls.values
        return self._pin_results().with_changes(
            {name: values[name] for name in ATTACHMENT_DEPENDENT_PARAMETERS if name in values}
            | ({"image": ""} if "cell-style" in values and "image" not in values else {})
        )

    def _pin_results(self) -> UrlState:
        """Return the URL with an explicit dataset, filter and result keys."""
        results = self.context.results
        changes: dict[str, QueryValue] = {"dataset": results.dataset.id, "results": results.list_pinned_keys() or None}
        changes |= encode_filter(results.dataset)
        return self.url_state.with_changes(encode_integration(results.integration, results.dataset)).with_changes(
            changes | {DEFAULTS_PARAMETER: "denoised" if results.prefers_denoised else None}
        )

    def get_browser_url_state(self) -> UrlState:
        """Return the URL with its results, plus the unsaved ones whose columns the controls offer but do not use."""
        url_state = self._pin_results()
        result_keys = [*url_state.get_texts("results"), *self.context.results.list_unpinned_keys()]
        return url_state.with_changes({"results": result_keys or None})

    def list_underlying_results(self) -> list[Result]:
        """Return the fits and clusterings that the page depends on, followed by the results that it shows."""
        dataset, results, values = self.context.dataset, self.context.results, self.context.controls.values
        input_keys = {key for result in results.used for key in result.input_keys}
        pinned_by_controls = results.pinned_tasks - list_always_pinned_tasks()  # one of their columns is selected
        # Each candidate is paired with whether the page displays it directly.
        shows_correction = values.get("layer", "raw") != "raw" or values.get("transcript-colour") == "probability"
        candidates = [
            (dataset.get_layers_result(), shows_correction),
            (dataset.get_layout_result(), not dataset.is_spatial or values.get("layout") == "predicted"),
            (dataset.get_current_result(Clusters.name), _is_labelled_by_clusters(dataset)),
            *((dataset.get_current_result(task_name), True) for task_name in sorted(pinned_by_controls)),
        ]
        dependencies = [
            result for result, is_displayed in candidates if result and (is_displayed or result.key in input_keys)
        ]
        return list({result.key: result for result in [*dependencies, *results.used]}.values())


def _is_labelled_by_clusters(dataset: Dataset) -> bool:
    """Return whether the cell types are the current clusters, or a copy that does not record its own clustering."""
    name = dataset.label_column or ""
    return name.startswith(Clusters.column) and not (
        name in dataset.column_entries and dataset.column_entries[name].methods
    )
