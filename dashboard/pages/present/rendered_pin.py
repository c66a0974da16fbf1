"""Render the URL of a pin, and describe what it shows: its problems, caveats and methods."""

from dataclasses import dataclass, replace
from functools import cached_property

from nichelens.dashboard.components.crops import CropCard
from nichelens.dashboard.components.layout_verdict import list_layout_sources
from nichelens.dashboard.components.outdated_results import describe_outdated_results
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.render_output import RenderOutput
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.tissue_keys import list_display_sentences
from nichelens.dashboard.shell.routing import has_dataset, render_tab
from nichelens.dashboard.shell.slides import describe_unmatched_values
from nichelens.data.core.layout_verdicts import list_verdict_notes
from nichelens.data.core.outdated import get_outdated_note
from nichelens.data.core.results import Result
from nichelens.data.runtime.formatting import format_count
from nichelens.models.tasks.common.methods_text import describe_analysis

PIN_SCREEN_SIZE_PX = 1366, 768  # fixed, so that a handout does not depend on the window from which it is exported
RECOMPUTED_WARNING = (
    "This pin was made from a result that a fault of an earlier Nichelens may have made wrong, and shows it "
    "computed anew. Check that its title and note still hold, then pin the view again."
)


@dataclass(frozen=True)
class RenderedPin:
    """The tab of a pin, rendered for print."""

    output: RenderOutput

    @classmethod
    def from_url_state(cls, context: RequestContext, url_state: UrlState) -> RenderedPin:
        width, height = PIN_SCREEN_SIZE_PX
        screen = replace(context.screen, is_print=True, width=width, height=height)
        return cls(render_tab(context.derive_context(url_state=url_state, screen=screen)))

    @property
    def context(self) -> RequestContext:
        return self.output.context

    @cached_property
    def results(self) -> list[Result]:
        """The results that the pin shows or depends on."""
        return self.output.list_underlying_results() if has_dataset(self.context) else []

    @property
    def problem(self) -> str | None:
        """The reason why the tab does not show what was pinned, if there is one."""
        if self.output.needs_polling:
            return "This view is still being computed."
        if not self.output.figures:
            return f"This view has nothing to show. {self.output.empty_state_text}".strip()
        map_notes = (note for spec in self._list_map_specs() for note in spec.notes)
        return describe_unmatched_values(self.context) or next(map_notes, None)

    def list_notes(self) -> list[str]:
        """Return the distinct warnings and notes of the results."""
        warnings = []
        if self.results:
            warnings += list_verdict_notes(list_layout_sources(self.output), self.context.dataset)
            warnings += describe_outdated_results(self.results, self.context.dataset)
        return list(
            dict.fromkeys([*warnings, *(note for result in self.context.results.used for note in result.notes)])
        )

    def list_recomputation_warnings(self, pinned_keys: list[str]) -> list[str]:
        """Return a warning if results among `pinned_keys` are outdated, and the tab shows new ones instead."""
        displayed_keys = {result.key for result in self.results}
        displayed_tasks = {result.task for result in self.results}
        replaced_results = (self.context.library.get_result(key) for key in pinned_keys if key not in displayed_keys)
        is_recomputed = any(
            result and result.task in displayed_tasks and get_outdated_note(result, self.context.dataset)
            for result in replaced_results
        )
        return [RECOMPUTED_WARNING] if is_recomputed else []

    def describe_methods(self) -> str:
        """Return a methods paragraph: the dataset, any selection, each result's methods and the software versions."""
        if not has_dataset(self.context):
            return ""
        display_sentences = (text for spec in self._list_map_specs() for text in list_display_sentences(spec))
        sentences = [*self._describe_selections(), *dict.fromkeys(display_sentences)]
        return describe_analysis(self.context.dataset, self.results, sentences)

    def _list_map_specs(self) -> list[MapSpec]:
        """Return the maps of the view, and those from which its crops are cut."""
        crop_cards = self.output.find_elements(CropCard)
        return [*(card.spec for card in self.output.maps.values()), *(card.sheet.spec for card in crop_cards)]

    def _describe_selections(self) -> list[str]:
        dataset = self.context.dataset
        results = (result for result in self.context.results.used if result.metadata.dataset_id == dataset.id)
        fingerprints = dict.fromkeys(filter(None, (result.parameters.get("selection") for result in results)))
        cell_counts = (dataset.get_selection(fingerprint).mask.sum() for fingerprint in fingerprints)
        return [f"A selection of {format_count(cell_count, 'cell')} was analysed." for cell_count in cell_counts]
