"""The layout of a whole page: the header, the sidebar of controls, the tab bar and the body."""

import json
import math
from collections.abc import Hashable
from dataclasses import replace

from nichelens.dashboard.components.layout_verdict import BANNER_HEIGHT_PX, is_banner_expected, render_verdict_banners
from nichelens.dashboard.components.outdated_results import describe_outdated_results
from nichelens.dashboard.components.tissue_controls import render_attachment_progress
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Badge, Button, Container, Node, Notice, get_link_attributes
from nichelens.dashboard.framework.filter_state import is_filter_current
from nichelens.dashboard.framework.render_output import RenderOutput
from nichelens.dashboard.framework.result_service import list_always_pinned_tasks
from nichelens.dashboard.framework.screen import SIDEBAR_WIDTH_PX
from nichelens.dashboard.framework.url_state import UNPIN_RESULTS
from nichelens.dashboard.shell.header import render_header
from nichelens.dashboard.shell.routing import get_page, get_tab, has_dataset, is_simulated, render_tab
from nichelens.dashboard.shell.saving import render_save_button
from nichelens.dashboard.shell.slides import Slide, render_pin_form
from nichelens.data.core.dataset import Dataset
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.store.filesystem import path_exists

ROOT_ID = "root"
SLIDE_HEADER_EXCESS_PX = 8  # by which the header of a slide is taller than the page header and the tab bar
NOTICE_PADDING_PX, NOTICE_LINE_HEIGHT_PX, NOTICE_CHARACTER_WIDTH_PX = 24, 21, 6.8

_NOTICE_HEIGHTS: dict[Hashable, int] = {}  # only tabs of existing datasets that have had an outdated result


def render_page(context: RequestContext) -> RenderOutput:
    """Return the elements of the page in the URL, or of a slide if a story is being shown."""
    slide = Slide.from_context(context)
    is_sidebar_hidden = slide is not None and not context.url_state.get_flag("controls")
    if slide:
        width = context.screen.width + (SIDEBAR_WIDTH_PX if is_sidebar_hidden else 0)
        height = context.screen.height - SLIDE_HEADER_EXCESS_PX
        context = context.derive_context(screen=replace(context.screen, width=width, height=height))
    if has_dataset(probe := context.probe) and is_banner_expected(probe):
        context = _reserve_height(context, BANNER_HEIGHT_PX)

    # Before the tab opens the dataset, so that a job that ends meanwhile causes one more rendering.
    progress = (
        render_attachment_progress(probe.dataset) if get_page(probe).uses_dataset and has_dataset(probe) else None
    )

    tab_output = _render_tab_below_notices(context)
    context = tab_output.context
    header = slide.render_header(tab_output) if slide else render_header(context)
    content = Container([None if slide else _render_tab_bar(tab_output), _render_body(tab_output)], css_class="work")
    workspace = Container(
        [_render_sidebar(context, progress, is_hidden=is_sidebar_hidden), content], css_class="workspace"
    )
    shared_parameters = {tab.name: list(tab.shared_parameters) for tab in get_page(context).tabs}
    attributes = {"data-tabs": json.dumps(shared_parameters)}
    return RenderOutput(context, Container([Container(header, id="top"), workspace], id=ROOT_ID, attributes=attributes))


def _reserve_height(context: RequestContext, height_px: int) -> RequestContext:
    return context.derive_context(screen=replace(context.screen, height=context.screen.height - height_px))


def _render_tab_below_notices(context: RequestContext) -> RenderOutput:
    """Render the tab in the height that the notices about outdated results leave.

    Only a rendering shows which results are outdated, so this assumes the notices that the tab had last time.
    """
    key = (
        context.library.directory,
        context.url_state.get_text("dataset"),
        get_page(context).name,
        get_tab(context).name,
    )
    assumed_px = _NOTICE_HEIGHTS.get(key, 0)
    tab_output = render_tab(_reserve_height(context, assumed_px) if assumed_px else context)
    if (height_px := _estimate_notice_height(tab_output)) == assumed_px:
        return tab_output
    _NOTICE_HEIGHTS[key] = height_px
    return render_tab(_reserve_height(context, height_px))


def _render_sidebar(context: RequestContext, progress: Node, *, is_hidden: bool) -> Container:
    main_elements, advanced_elements = context.controls.main_elements, context.controls.advanced_elements
    advanced_section = Container(
        [Container("More options", tag="Summary"), Container(advanced_elements, id="advanced-controls")],
        tag="Details",
        id="more",
    )
    tissue_elements = context.controls.tissue_elements
    tissue_section = Container(
        [Container("Image, outlines, transcripts", tag="Summary"), Container(tissue_elements, id="tissue-controls")],
        tag="Details",
        id="tissue-section",
        hidden=not tissue_elements,
    )
    return Container(
        [
            progress,
            tissue_section,
            Container(main_elements, id="main-controls"),
            advanced_section if advanced_elements else None,
        ],
        tag="Aside",
        id="controls",
        hidden=is_hidden or not (main_elements or advanced_elements or tissue_elements),
    )


def _estimate_notice_height(tab_output: RenderOutput) -> int:
    """Return the pixels that the notices about outdated results take above the tab's body."""
    context = tab_output.context
    if not has_dataset(context):
        return 0
    texts = describe_outdated_results(tab_output.list_underlying_results(), context.dataset)
    line_length = context.screen.get_body_width() / NOTICE_CHARACTER_WIDTH_PX
    return sum(NOTICE_PADDING_PX + NOTICE_LINE_HEIGHT_PX * math.ceil(len(text) / line_length) for text in texts)


def _render_body(tab_output: RenderOutput) -> Container:
    context, warnings, banners = tab_output.context, [], []
    if has_dataset(context):
        warnings = describe_outdated_results(tab_output.list_underlying_results(), context.dataset)
        banners = render_verdict_banners(tab_output)
    verdicts = Container(banners, id="layout-verdict", css_class="stack mb-2", hidden=not banners)
    notices = Container([Notice(text, variant="warning") for text in warnings], id="outdated", css_class="stack mb-2")
    body_id = f"body-{get_page(context).name}-{get_tab(context).name}"
    return Container(
        [notices, verdicts, Container(tab_output.root, id=body_id, css_class="stack")], tag="Main", id="body"
    )


def _render_tab_bar(tab_output: RenderOutput) -> Container:
    context = tab_output.context
    current_tab = get_tab(context)
    tab_buttons = [
        Container(
            tab.title,
            tag="Button",
            css_class="active" if tab is current_tab else "",
            attributes=get_link_attributes(changes={"tab": tab.name}),
        )
        for tab in get_page(context).tabs
    ]
    tools = Container(_render_dataset_tools(tab_output) if has_dataset(context) else [], id="state", css_class="inline")
    return Container([Container(tab_buttons, tag="Nav", id="tabs"), tools], css_class="tab-bar")


def _render_dataset_tools(tab_output: RenderOutput) -> list[Node]:
    """Return the badges and buttons at the right of the tab bar."""
    context = tab_output.context
    library, dataset = context.library, context.dataset
    displayed_keys = dataset.manifest.current_results
    saved_keys = library.dataset(dataset.id).manifest.current_results
    tools: list[Node] = []
    if is_simulated(context):
        tools.append(Badge("Simulated data", "warning"))
    if any(library.get_result(key) is None and path_exists(library.paths.results / key) for key in saved_keys.values()):
        tools.append(Button("A result is damaged", variant="danger", page="datasets", changes={"tab": "storage"}))
    if dataset.filter_fingerprint:
        tools.append(_render_filter_button(dataset))
    if not is_filter_current(dataset):
        tooltip = "This view shows the cells that passed the filter when its link was made"
        tools.append(Button("Show the current filter", icon="arrow-repeat", tooltip=tooltip, changes=UNPIN_RESULTS))
    elif any(saved_keys.get(task_name) != displayed_keys.get(task_name) for task_name in list_always_pinned_tasks()):
        tools.append(Button("Show the latest fit", icon="arrow-repeat", changes=UNPIN_RESULTS))
    if context.selection:
        tools.append(_render_selection_button(context))
    tools.append(render_save_button(context))
    if tab_output.figures:
        tools.append(render_pin_form(tab_output))
    return tools


def _render_filter_button(dataset: Dataset) -> Button:
    label, tooltip = dataset.describe_cell_count(), dataset.describe_filter()
    return Button(label, icon="funnel", tooltip=tooltip, id="filter-status", page="datasets", changes={"tab": "qc"})


def _render_selection_button(context: RequestContext) -> Button:
    try:
        label = f"{format_count(context.dataset.get_selection(context.selection).mask.sum(), 'cell')} selected"
    except NichelensError:
        label = "Unknown selection"
    return Button(label, icon="x-lg", variant="primary", tooltip="Clear the selection", changes={"selection": None})
