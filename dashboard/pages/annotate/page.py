"""The layout of the Annotate page: the table of groups and their dot plot, beside the UMAP and the tissue."""

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Container, Node, Row, Stack
from nichelens.dashboard.framework.registry import Page, Tab
from nichelens.dashboard.pages.annotate import sidebar, symbols_tab
from nichelens.dashboard.pages.annotate.actions import add_chosen_control, get_active_mask
from nichelens.dashboard.pages.annotate.group_table import add_listing_controls, render_group_table
from nichelens.dashboard.pages.annotate.plots import DotPlotCard, LinkedMaps
from nichelens.dashboard.pages.annotate.view import add_view_controls
from nichelens.dashboard.pages.datasets.history import render_history_card
from nichelens.dashboard.pages.explore.sources import clear_cluster_source

COLUMN_WIDTHS = 0.6, 0.4
SECOND_CARD_PX = 28  # what a second row of cards takes beyond the chrome that `get_body_height` allows for
NOTICE_PX = 46
CAPTION_PX = 24


def render_groups_tab(context: RequestContext) -> Node:
    controls, screen = context.controls, context.screen
    view = add_view_controls(context)
    if view.split is None:
        controls.add_element(sidebar.render_column_buttons(context, view.column))
    listed, chosen_names = add_listing_controls(context, view.groups), add_chosen_control(context, view)
    mask = get_active_mask(context, view, chosen_names)
    if view.split is None:
        sidebar.add_cell_forms(context, view, chosen_names, mask)

    controls.add_heading("Markers and maps" if view.layer else "Map")
    left_width, dot_plot = screen.get_body_width(COLUMN_WIDTHS[0]), None
    if view.layer:
        markers = sidebar.add_marker_form(context)
        dot_plot = DotPlotCard.from_markers(context, view, view.layer, listed, markers, left_width)
    maps = LinkedMaps.from_controls(context, view, mask)
    if view.split is None:
        sidebar.add_column_forms(context, view.column)

    notice = symbols_tab.render_symbols_notice(context.dataset)
    full_height = screen.get_body_height() - (NOTICE_PX if notice else 0)
    half_height = (full_height - SECOND_CARD_PX) // 2
    # A long list of genes needs the whole width, below the other cards.
    is_stacked = dot_plot is not None and dot_plot.min_width <= left_width
    dot_width = left_width if is_stacked else screen.get_body_width()
    dot_card = dot_plot.render_card(maps.gene, dot_width, half_height) if dot_plot else None
    table_height = half_height - CAPTION_PX if is_stacked else full_height
    table = render_group_table(context, view, listed, chosen_names, table_height)
    left_column = Stack([table, dot_card if is_stacked else None])
    return [
        clear_cluster_source(context),
        notice,
        Row([left_column, Stack(maps.render_maps(COLUMN_WIDTHS[1], half_height))], widths=COLUMN_WIDTHS),
        Container(None if is_stacked else dot_card, id="wide-dots"),
        render_history_card(context.dataset),
    ]


TABS = [
    Tab("groups", "Cell types", render_groups_tab),
    Tab("symbols", "Gene symbols", symbols_tab.render_symbols_tab, requires_expression=True),
]
PAGE = Page("annotate", "Annotate", icon="tags", order=35, tabs=TABS, register_routes=symbols_tab.register_callbacks)
