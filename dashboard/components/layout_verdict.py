"""The banner with the verdict of the predicted layout, which the shell adds to every tab that uses that layout."""

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, Notice, NoticeVariant
from nichelens.dashboard.framework.render_output import RenderOutput
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.layout_verdicts import (
    describe_type_levels,
    find_judged_layouts,
    format_headline,
    get_foreign_name,
)
from nichelens.data.core.results import Result
from nichelens.data.core.standard_outputs import LayoutVerdict, VerdictLevel
from nichelens.models.tasks.locate import Locate

BANNER_HEIGHT_PX = 42  # while it is collapsed, with its margin
VERDICT_VARIANTS: dict[VerdictLevel, NoticeVariant] = {
    "rejected": "bad",
    "unverified": "warning",
    "rough": "warning",
    "good": "good",
}


def is_banner_expected(context: RequestContext) -> bool:
    """Return whether the URL selects a layout with a verdict. This is known before the tab is rendered."""
    dataset = context.dataset
    is_predicted = not dataset.is_spatial or context.url_state.get_text("layout") == "predicted"
    return is_predicted and bool(find_judged_layouts(filter(None, [dataset.get_layout_result()]), dataset.library))


def list_layout_sources(tab_output: RenderOutput) -> list[Result]:
    """Return the results that the tab shows, and the layout result of each of its maps of predicted positions."""
    specs = [card.spec for card in tab_output.maps.values()]
    map_results = [spec.dataset.get_layout_result() for spec in specs if spec.is_predicted and spec.dataset]
    other_results = [result for result in tab_output.list_underlying_results() if not result.provides.has_layout]
    return [*filter(None, map_results), *other_results]


def render_verdict_banners(tab_output: RenderOutput) -> list[Notice]:
    dataset = tab_output.context.dataset
    verdicts = find_judged_layouts(list_layout_sources(tab_output), dataset.library)
    return [_render_banner(result, verdict, dataset) for result, verdict in verdicts.items()]


def _render_banner(result: Result, verdict: LayoutVerdict, dataset: Dataset) -> Notice:
    """Return one line, which expands to the evidence."""
    foreign_name, type_text = get_foreign_name(result, dataset), describe_type_levels(result, dataset)
    summary = format_headline(verdict, foreign_name) + (f" By type: {type_text}" if type_text else "")
    has_report = result.task == Locate.name and foreign_name is None
    button = Button("Open the report", variant="link", page="train", changes={"tab": "locate"}) if has_report else None
    details = [Container(summary, tag="Summary"), Container([" ".join(verdict.reasons), button])]
    return Notice(Container(details, tag="Details", css_class="verdict"), variant=VERDICT_VARIANTS[verdict.level])
