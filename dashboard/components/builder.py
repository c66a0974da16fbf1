"""Convert a tree of element records to Dash components."""

from collections import Counter
from dataclasses import replace
from typing import Any

from dash import dcc, html

from nichelens.dashboard.components import blocks, inputs
from nichelens.dashboard.components.column_filters import render_filter_chips
from nichelens.dashboard.components.data_grid import (
    build_data_grid,
    build_search_box,
    describe_row_counts,
    render_more_rows_button,
)
from nichelens.dashboard.components.graphs import build_export_button, build_graph, build_map
from nichelens.dashboard.framework.cards import Card, CardSpec, FigureSpec, MapCard, TableDownload, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.control_records import Control
from nichelens.dashboard.framework.elements import (
    AutoRefresh,
    Badge,
    Button,
    Container,
    Element,
    EmptyState,
    Field,
    FileUpload,
    FormGroup,
    Inline,
    Node,
    Notes,
    Notice,
    ParentElement,
    ProgressBar,
    Row,
    Stack,
    Statistic,
    UrlUpdate,
)
from nichelens.dashboard.framework.page_wording import reword_for_page
from nichelens.dashboard.framework.registry import ACTIONS
from nichelens.data.core.layout_verdicts import omit_verdict_notes


def build_components(root: Node, context: RequestContext) -> Any:
    """Return the Dash components for `root`. This builds its figures, and disables what the user may not do."""
    return _ComponentBuilder(context).build_node(root)


class _ComponentBuilder:
    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._progress_bar_counts = Counter[str]()

    def build_node(self, node: Node) -> Any:
        match node:
            case list() | tuple():
                return self._build_list(node)
            case Notice(str() as text):
                return self._build_parent(node, self._reword(text))
            case ParentElement():
                return self._build_parent(node, self.build_node(node.children))
            case CardSpec():
                return self._build_card(node)
            case Element():
                return self._build_leaf(node)
            case _:
                return node

    def _build_list(self, node: Node) -> list[Any]:
        """Return the visible components of a node as a flat list, because Dash does not accept nested lists."""
        if isinstance(node, list | tuple):
            return [component for child in node for component in self._build_list(child)]
        return [] if (component := self.build_node(node)) is None else [component]

    def _build_parent(self, element: ParentElement, children: Any) -> Any:
        match element:
            case Container():
                return blocks.build_container(element, children)
            case Row():
                return blocks.build_row(children, element.widths)
            case Stack():
                return html.Div(children, className="stack")
            case Inline():
                return html.Div(children, className="inline")
            case FormGroup():
                return blocks.build_form_group(children, element.autosave_key)
            case Notice():
                return blocks.build_notice(children, element.variant)
            case FileUpload():
                can_edit = self._context.user.can_edit
                upload = dcc.Upload(children, id=element.id, disabled=not can_edit)
                return upload if can_edit else html.Div(upload, title=blocks.VIEWER_TOOLTIP, className="not-permitted")
        raise TypeError(f"No component is defined for {type(element).__name__}.")

    def _build_leaf(self, element: Element) -> Any:
        match element:
            case Button():
                return blocks.build_button(element, is_permitted=self._is_permitted(element))
            case Badge():
                return html.Span(element.text, className=f"tag tag-{element.variant}")
            case Statistic():
                return blocks.build_statistic(element)
            case Notes():
                texts = map(self._reword, omit_verdict_notes(element.texts))
                return html.Div([blocks.build_notice(text) for text in texts], className="stack", id="notices")
            case EmptyState():
                return blocks.build_empty_state(
                    replace(element, text=element.text and self._reword(element.text)),
                    self._build_list(element.buttons),
                )
            case Control():
                return inputs.build_control(element)
            case Field():
                return inputs.build_field(element)
            case TableDownload():
                return self.build_node(element.get_children())
            case ProgressBar():
                # Several parts of a page can wait for one job, and component ids must be unique.
                self._progress_bar_counts[element.name] += 1
                return blocks.build_progress_bar(element, f"{element.name}-{self._progress_bar_counts[element.name]}")
            case AutoRefresh() | UrlUpdate():
                return None
        raise TypeError(f"No component is defined for {type(element).__name__}.")

    def _build_card(self, card: CardSpec) -> html.Section:
        screen, url_state = self._context.screen, self._context.url_state
        tools, sentences = self._build_list(card.tools), [card.caption, card.hint]
        match card:
            case Card():
                content = self._build_list(card.children)
            case FigureSpec() | MapCard():
                figure = build_map(card, url_state) if isinstance(card, MapCard) else build_graph(card, screen)
                content = [figure, html.Div(self.build_node(card.footer), id=f"{card.name}-below")]
                tools.append(build_export_button(card.name))
            case TableSpec():
                rows = card.select_rows(url_state)
                chips = self._build_list(render_filter_chips(card, card.get_filters(url_state)))
                chip_bar = html.Div(chips, className="filter-chips", id=f"{card.name}-filters")
                content = [build_data_grid(card, rows, url_state, screen), chip_bar]
                more_button = render_more_rows_button(card, len(rows), url_state)
                tools += self._build_list([more_button, build_search_box(card, url_state), card.download_button])
                sentences += describe_row_counts(card, len(rows), url_state)
            case _:
                raise TypeError(f"No component is defined for {type(card).__name__}.")
        return blocks.build_card(card.name, card.title, content, tools, " ".join(filter(None, sentences)))

    def _reword(self, message: str) -> str:
        return reword_for_page(message, self._context.controls.labels)

    def _is_permitted(self, button: Button) -> bool:
        """Return whether the server would accept the button's action from this user."""
        action = ACTIONS.get(button.action or "")
        return self._context.user.can_edit or not (action and action.changes_library)
