"""The Cellular neighbourhoods tab: their composition, spatial network and proximity."""

from dataclasses import dataclass
from functools import partial

import pandas as pd

from nichelens.dashboard.components.spatial_cards import (
    COLUMN_WIDTHS,
    get_figure_height,
    get_type_colours,
    mark_if_predicted,
    render_groups_map,
    render_replicate_card,
    require_positions,
)
from nichelens.dashboard.components.spatial_controls import (
    add_group_by_control,
    add_neighbourhood_controls,
    add_visible_groups_control,
    get_clicked_name,
)
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.spatial.colocalization import plot_pair_heatmaps
from nichelens.dashboard.figures.spatial.composition import plot_composition_bars
from nichelens.dashboard.figures.spatial.networks import plot_networks
from nichelens.dashboard.framework.cards import FigureSpec, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Node, Notes, Row, Stack
from nichelens.data.core.group_colours import get_result_colours
from nichelens.models.tasks.cellular_neighbourhoods import (
    NEIGHBOURHOOD_COLUMN,
    CellularNeighbourhoods,
    CellularNeighbourhoodsOutput,
)
from nichelens.models.tasks.common.spatial_task import GroupBy

FIGURE_TITLES = {"composition": "Composition", "network": "Spatial network", "proximity": "Proximity"}
CLICK_HINT = "Click a neighbourhood to see it."
BAR_PX = 34  # a bar with its title


@require_positions
def render_tab(context: RequestContext) -> Node:
    figure_name = context.controls.add_select("figure", "Figure", FIGURE_TITLES)
    by = "all" if figure_name == "composition" else add_group_by_control(context, ("section", "condition"))
    neighbourhood_options = add_neighbourhood_controls(context, CellularNeighbourhoods.neighbours)
    result = context.results.get_or_compute(add_task_form(context, CellularNeighbourhoods, **neighbourhood_options))
    output, colours = CellularNeighbourhoodsOutput.from_result(result), get_result_colours(context.dataset, result)
    highlighted = get_clicked_name(context, "neighbourhood", output.neighbourhood_names)
    renderer = _FigureRenderer(context, output, by, colours, highlighted)
    if figure_name == "composition":
        figure_card, table, name_column = renderer.render_composition(), output.composition_table, "neighbourhood"
    else:
        figure_card = renderer.render_network() if figure_name == "network" else renderer.render_proximity()
        table, name_column = output.pair_table.query("by == @by").drop(columns="by"), "a"
    tissue_map = render_groups_map(
        context,
        output,
        "Cellular neighbourhoods",
        result.get_column(NEIGHBOURHOOD_COLUMN).groups,
        colours,
        highlighted=highlighted,
        reset_parameters=["neighbourhood"] if highlighted else [],
    )
    column, result_keys = context.results.get_column_link(result, NEIGHBOURHOOD_COLUMN)
    replicate_card = render_replicate_card(
        context,
        output,
        "Neighbourhood abundance",
        output.sample_table,
        name_column="neighbourhood",
        value_column="share",
        axis_title="Fraction of cells",
        colours=colours,
        highlighted=highlighted,
        click_parameters=["neighbourhood"],
        compare_query={"tab": "composition", "label": column, "results": result_keys},
    )
    table_card = TableSpec(
        "cellular-neighbourhoods",
        FIGURE_TITLES[figure_name],
        table,
        click_parameters={"neighbourhood": name_column},
        height=340,
    )
    return Stack(
        [
            Row([figure_card, tissue_map], widths=COLUMN_WIDTHS),
            Row([replicate_card, table_card], widths=COLUMN_WIDTHS),
            Notes(output.notes),
        ]
    )


@dataclass(frozen=True)
class _FigureRenderer:
    """Renders any of the tab's three figures. The network and the proximity have a subplot per group of `by`."""

    context: RequestContext
    output: CellularNeighbourhoodsOutput
    by: GroupBy
    colours: dict[str, str]
    highlighted: str | None

    @property
    def size(self) -> tuple[int, int]:
        return self.context.screen.get_body_width(COLUMN_WIDTHS[0]), get_figure_height(self.context)

    def render_composition(self) -> FigureSpec:
        output = self.output
        plot = partial(
            plot_composition_bars,
            output.composition[:, None],
            output.neighbourhood_names,
            colours=self.colours,
            type_colours=get_type_colours(self.context, output),
            highlighted=self.highlighted,
            show_legend=self.context.screen.is_print,
        )
        return FigureSpec(
            "composition",
            mark_if_predicted("Neighbourhood composition", output),
            plot,
            height=max(self.size[1], BAR_PX * len(output.neighbourhood_names) + 50),
            click_parameters=["neighbourhood"],
            caption=f"The cell types among {output.extent}.",
            hint=CLICK_HINT,
        )

    def render_network(self) -> FigureSpec:
        nodes, pairs = self._select_visible_groups()
        plot = partial(
            plot_networks,
            nodes,
            pairs,
            colours=self.colours,
            size=self.size,
            unit=self.output.unit or "units",
            y_down=self.output.y_down,
            highlighted=self.highlighted,
        )
        if nodes["is_map"].all():
            position_note = "Nodes lie at the centroids"
        else:
            position_note = "Nodes approximate the mean centroid distances over sections"
        return FigureSpec(
            "network",
            self._format_title("network"),
            plot,
            height=self.size[1],
            click_parameters=["neighbourhood"],
            caption=f"{position_note}, and are larger if more dispersed. Edges join the closest quarter of pairs.",
            hint=CLICK_HINT,
        )

    def render_proximity(self) -> FigureSpec:
        output, pairs = self.output, self._select_visible_groups()[1]
        names = [output.neighbourhood_names[index] for index in output.neighbourhood_order]
        matrices = {
            str(group): rows.pivot(index="a", columns="b", values="proximity").loc[names, names].to_numpy()
            for group, rows in pairs.groupby("group", sort=False)
        }
        plot = partial(
            plot_pair_heatmaps,
            matrices,
            names,
            title="Mean fraction",
            colours=self.colours,
            size=self.size,
            diverging=False,
            highlighted=(self.highlighted, self.highlighted) if self.highlighted else None,
        )
        return FigureSpec(
            "proximity",
            self._format_title("proximity"),
            plot,
            height=self.size[1],
            click_parameters=["near", "neighbourhood"],  # a click reports the column first
            caption=f"The fraction of the column's cells among the {output.proximity_neighbours:,} nearest neighbours "
            "of the row's cells.",
            hint=CLICK_HINT,
        )

    def _select_visible_groups(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Add the choice of groups, and return their rows of the node table and of the pair table."""
        nodes, pairs = (table[table["by"] == self.by] for table in (self.output.node_table, self.output.pair_table))
        groups = add_visible_groups_control(self.context, list(nodes["group"].unique()), len(self.colours))
        return nodes[nodes["group"].isin(groups)], pairs[pairs["group"].isin(groups)]

    def _format_title(self, figure_name: str) -> str:
        title = FIGURE_TITLES[figure_name] + ("" if self.by == "all" else f", by {self.by}")
        return mark_if_predicted(title, self.output)
