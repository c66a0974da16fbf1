"""The two linked maps and the dot plot of the displayed groups."""

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.components.job_status import render_when_ready
from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.components.plotted_groups import PlottedGroups
from nichelens.dashboard.components.spatial_cards import render_layer_badges
from nichelens.dashboard.figures.genes.dotplot import compute_set_label_height, plot_dotplot
from nichelens.dashboard.figures.source_data import attach_source_data
from nichelens.dashboard.framework.cards import Card, DragMode, FigureSpec, MapCard
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, Node
from nichelens.dashboard.maps.colormap import ColourEncoding, encode_groups, encode_values
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.pages.annotate.view import GroupsKey, GroupView
from nichelens.dashboard.pages.explore.sections import add_section_select, fade_other_sections
from nichelens.dashboard.pages.explore.selection import COMBINE_MODES, DRAG_MODES
from nichelens.dashboard.pages.explore.sources import get_source_suffix
from nichelens.dashboard.pages.explore.variables import compute_gene_expression
from nichelens.data.core.dataset import LayoutKind
from nichelens.data.core.gene_lookup import GeneLookup
from nichelens.data.core.groups import select_groups
from nichelens.data.core.layers import SparseLayer
from nichelens.data.core.marker_lists import Marker
from nichelens.data.editing.relabelling import get_column_title
from nichelens.models.tasks.dot_plot import build_dot_table
from nichelens.models.tasks.umap import UmapOutput

DOT_PX = 13
DOT_PLOT_MARGIN_PX = 210, 70  # for the labels and the legend: horizontal and vertical
MAX_GENES_PER_GROUP = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class LinkedMaps:
    """The UMAP and the tissue, with one encoding. `mask` holds the opaque cells, or is None for all."""

    context: RequestContext
    view: GroupView
    encoding: ColourEncoding
    mask: np.ndarray | None
    gene: str
    layout_kind: LayoutKind | None
    section: str | None
    drag_mode: DragMode

    @classmethod
    def from_controls(cls, context: RequestContext, view: GroupView, mask: np.ndarray | None) -> LinkedMaps:
        """Add the controls of the maps."""
        controls, dataset, gene = context.controls, context.dataset, ""
        encoding = encode_groups(view.title, view.groups, view.colours, missing_label="Other cells")
        if view.layer and (text := controls.add_gene_input("gene", "Gene on the maps", is_single=True)):
            gene_index = dataset.get_gene_index(text)
            gene, unit = (
                dataset.gene_display_names[gene_index],
                "log normalised counts" if dataset.is_counts else "values",
            )
            values = compute_gene_expression(dataset, gene_index, view.layer.name, is_logged=dataset.is_counts)
            encoding = encode_values(f"{gene}, {view.layer.name} ({unit})", values)
        layout_kind = controls.add_layout_select()
        section = add_section_select(context, layout_kind)
        with controls.use_advanced_section():
            drag_mode = controls.add_select("drag", "Drag to", DRAG_MODES)
            controls.add_select("combine", "A new selection", COMBINE_MODES)
        return cls(
            context=context,
            view=view,
            encoding=encoding,
            mask=view.groups.codes >= 0 if mask is None and view.split else mask,
            gene=gene,
            layout_kind=layout_kind,
            section=section,
            drag_mode="lasso" if drag_mode == "lasso" else "select" if drag_mode == "select" else "pan",
        )

    @property
    def subject(self) -> str:
        """What colours the maps, for their titles."""
        view = self.view
        return self.gene or (view.title if view.split else get_column_title(self.context.dataset, view.column))

    def render_maps(self, width_fraction: float, height: int) -> list[Node]:
        """Return the maps that the dataset supports. `height` is that of one map if there are two."""
        renderers = {"umap": self._render_umap} if self.view.layer else {}
        renderers |= {"tissue": self._render_tissue} if self.context.dataset.layout_kinds else {}
        size = width_fraction, height * 2 // max(len(renderers), 1)
        return [
            Container(render_when_ready(self.context, partial(render, *size)), id=f"{name}-map", css_class="map-slot")
            for name, render in renderers.items()
        ]

    def _render_umap(self, width_fraction: float, height: int) -> MapCard:
        result, dataset = self.context.results.get_or_compute(self.view.umap_task), self.context.dataset
        highlight, section_suffix = fade_other_sections(dataset, self.layout_kind, self.section, self.mask)
        title = f"UMAP{get_source_suffix(result, dataset)}{section_suffix}: {self.subject}"
        positions, layers = UmapOutput.from_result(result).coordinates, [CellLayer(self.encoding, highlight)]
        spec = MapSpec.from_embedding(title, dataset, layers, key=result.key, positions=positions)
        return self._render_card("umap", spec, width_fraction, height)

    def _render_tissue(self, width_fraction: float, height: int) -> MapCard:
        title, layers = f"{self.section or 'Tissue'}: {self.subject}", [CellLayer(self.encoding, self.mask)]
        spec = MapSpec.from_layout(title, self.context.dataset, layers, layout=self.layout_kind, section=self.section)
        return self._render_card("tissue", spec, width_fraction, height)

    def _render_card(self, name: str, spec: MapSpec, width_fraction: float, height: int) -> MapCard:
        tools: list[Node] = []
        if self.gene and self.view.layer:
            back_button = Button("", icon="x-lg", tooltip="Colour by group again", changes={"gene": None})
            tools = [*render_layer_badges(self.view.layer.name), back_button]
        return render_map(
            self.context,
            name,
            spec,
            width_fraction=width_fraction,
            height=height,
            aspect=1.6,
            drag_mode=self.drag_mode,
            show_legend=False,  # the table is the legend
            tools=tools,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class DotPlotCard:
    """The dot plot of the user's marker list, or else of the top markers of each group."""

    context: RequestContext
    view: GroupView
    layer: SparseLayer
    group_names: list[str]
    markers: tuple[Marker, ...]
    is_own_list: bool
    omission_note: str

    @classmethod
    def from_markers(
        cls,
        context: RequestContext,
        view: GroupView,
        layer: SparseLayer,
        listed: PlottedGroups,
        own_markers: tuple[Marker, ...],
        width: int,
    ) -> DotPlotCard:
        """Plot the `listed` groups. The default markers are the top ones that fit into `width`."""
        codes, markers = listed.indices.tolist(), own_markers
        if not markers:
            capacity = (width - DOT_PLOT_MARGIN_PX[0]) // DOT_PX
            gene_count, rankings = np.clip(capacity // max(len(codes), 1), 1, MAX_GENES_PER_GROUP), view.rank_markers()
            markers = tuple(dict.fromkeys(Marker("", index) for code in codes for index in rankings[code][:gene_count]))
        return cls(
            context=context,
            view=view,
            layer=layer,
            group_names=[view.groups.names[code] for code in codes],
            markers=markers,
            is_own_list=bool(own_markers),
            omission_note=listed.note,
        )

    @property
    def min_width(self) -> int:
        return DOT_PLOT_MARGIN_PX[0] + (DOT_PX - 2) * len(self.markers)

    def render_card(self, gene: str, width: int, height: int) -> Node:
        """Return the card, which is taller than `height` if the groups need it. `gene` is highlighted."""
        if not self.markers or not self.group_names or self.layer.scale == "scaled":
            text = (
                "There are no markers to show. They need two groups or a list of genes, and values that are not scaled."
            )
            return Card("dots", "Markers", Container(text, css_class="padded muted"))
        set_names = [marker.set_name for marker in self.markers]
        label_height = compute_set_label_height(set_names, width)
        height = max(height, DOT_PX * len(self.group_names) + DOT_PLOT_MARGIN_PX[1] + label_height)
        layer_suffix = f" ({self.layer.name})" if self.context.screen.is_print else ""
        return FigureSpec(
            "dots",
            f"{'Marker genes' if self.is_own_list else 'Top markers'}{layer_suffix}",
            partial(self._plot_dots, gene, (width, height)),
            height=height,
            click_parameters=["gene"],
            tools=render_layer_badges(self.layer.name),
            caption=self.omission_note or None,
        )

    def _plot_dots(self, gene: str, size: tuple[int, int]) -> go.Figure:
        groups = self.view.groups
        table = _build_dot_table(
            self.layer,
            GroupsKey(groups.fingerprint, groups),
            tuple(self.group_names),
            self.markers,
            self.context.dataset.gene_lookup,
        )
        gene_names, shape = table["gene"][: len(self.markers)].tolist(), (-1, len(self.markers))
        means, fractions = (
            pd.DataFrame(table[column].to_numpy().reshape(shape), self.group_names, gene_names)
            for column in ("mean", "share")
        )
        set_names = [marker.set_name for marker in self.markers]
        if self.is_own_list:
            row_order = _order_rows_by_marker_set(table["relative_mean"].to_numpy().reshape(shape), set_names)
            means, fractions = means.iloc[row_order], fractions.iloc[row_order]
        figure = plot_dotplot(means, fractions, gene, size, group_colours=self.view.colours, set_names=set_names)
        return attach_source_data(figure, table)


def _order_rows_by_marker_set(relative_means: np.ndarray, set_names: list[str]) -> np.ndarray:
    """Return the order of the groups that puts their highest sets on the diagonal. A gene without a set is its own.

    `relative_means` has one row per group, and one column per entry of `set_names`.
    """
    set_codes = pd.factorize(np.array([name or index for index, name in enumerate(set_names)], object))[0]
    set_means = pd.DataFrame(np.nan_to_num(relative_means).T).groupby(set_codes).mean().to_numpy()
    return np.lexsort((-set_means.max(axis=0), set_means.argmax(axis=0)))


@lru_cache(maxsize=16)
def _build_dot_table(
    layer: SparseLayer, key: GroupsKey, group_names: tuple[str, ...], markers: tuple[Marker, ...], lookup: GeneLookup
) -> pd.DataFrame:
    return build_dot_table(layer, select_groups(key.groups, list(group_names)), markers, lookup.display_names)
