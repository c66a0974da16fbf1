"""Controls, maps and violin plots that the tabs of the Genes page share."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, cast

import numpy as np
import plotly.graph_objects as go

from nichelens.dashboard.components.job_status import render_when_ready
from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.components.spatial_cards import render_layer_badges
from nichelens.dashboard.figures.genes.violins import plot_violins
from nichelens.dashboard.framework.cards import FigureSpec, MapCard
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, Node
from nichelens.dashboard.framework.gene_values import get_expression_key, get_log_expression
from nichelens.dashboard.framework.url_state import QueryValue
from nichelens.dashboard.maps.colormap import ColourEncoding, encode_values
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.data.core.dataset import LayoutKind
from nichelens.data.core.groups import Groups
from nichelens.data.core.layout_verdicts import omit_verdict_notes
from nichelens.data.core.outputs import Output
from nichelens.data.core.results import Result
from nichelens.data.runtime.memory_cache import MemoryCache
from nichelens.models.analysis.expression.distributions import compute_group_distributions
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.umap import Umap, UmapOutput

METHOD_LABELS = {"t-test": "t-test", "wilcoxon": "Wilcoxon"}
MAX_DEFAULT_FACETS = 4  # with more sections, the small map starts with only one
STRONGEST_SECTION, ALL_SECTIONS = "", "*"  # values of the query parameter `section`
CAPTION_PX = 24
CARD_CHROME_PX = 72  # the second row's header and the footnote
NOTICE_PX = 50
FULL_WIDTH_ASPECT = 3.8  # width over height of a half-height map across the whole page
MAX_CACHED_SUMMARIES = 64

_SUMMARIES = MemoryCache[Any](MAX_CACHED_SUMMARIES)


def get_cached_summary[T](key: Hashable, compute: Callable[[], T]) -> T:
    """Return a small summary of all cells. `key` must identify its inputs."""
    return _SUMMARIES.get_or_create(key, compute)


def load_output[OutputT: Output](output_class: type[OutputT], result: Result) -> OutputT:
    """Return the output of `result` with its tables in memory. Callers must not modify them.

    `Output.from_result` reads a table on each access, which is too slow here because every hover renders the tab again.
    """
    cache_key: type = output_class  # mypy does not know that a generic class is hashable
    return cast(OutputT, _load_output(cache_key, result))


@lru_cache(maxsize=8)
def _load_output(output_class: type[Output], result: Result) -> Output:
    reader = output_class.from_result(result)
    names = [field.name for field in fields(reader) if field.name != "files"]
    return output_class(**{name: getattr(reader, name) for name in names})


def add_label_column_control(context: RequestContext, title: str = "Cell types") -> str | None:
    """Add a choice of the label column. The dataset's default is returned as None, as in the command's cache key."""
    if not context.dataset.label_column and context.url_state.get_text("column") not in context.dataset.columns:
        context.results.get_or_compute(Clusters())
    column = context.controls.add_column_select("column", title, context.dataset.label_column)
    return None if column == context.dataset.label_column else column


def add_gene_control(context: RequestContext, default: str) -> str:
    """Add an input for a gene, and return the gene's name as the dataset spells it."""
    text = context.controls.add_gene_input(
        "gene", "Gene", default, help="You can also click a point or a row.", is_single=True
    )
    return context.dataset.genes["name"].iloc[context.dataset.get_gene_index(text)]


def render_explore_button(**query: QueryValue) -> Button:
    return Button("", icon="compass", tooltip="Open in Explore", page="explore", changes=query)


def render_explore_column_button(context: RequestContext, result: Result, name: str) -> Button:
    """Return a link to Explore, coloured by the column `name` of `result`."""
    column, result_keys = context.results.get_column_link(result, name)
    return render_explore_button(colour=f"column:{column}", results=result_keys)


def format_title(context: RequestContext, title: str, *qualifiers: str) -> str:
    """Append `qualifiers`, such as the layer, to the title of an exported figure, which has no badges."""
    return f"{title} ({', '.join(qualifiers)})" if context.screen.is_print else title


def list_contrast_parts(group_names: Sequence[str]) -> list[str]:
    """Return the `subject` of a table that compares a group with a reference."""
    return [f"vs {name}" if index else name for index, name in enumerate(group_names)]


def get_row_heights(context: RequestContext, upper_fraction: float, reserved_px: int = 0) -> tuple[int, int]:
    """Return the figure heights of two rows of cards that fill the page body, less `reserved_px`."""
    total_px = max(context.screen.get_body_height() - CARD_CHROME_PX - reserved_px, 400)
    return round(upper_fraction * total_px), round((1 - upper_fraction) * total_px)


def render_footnote(*sentences: str | None) -> Node:
    """Return the distinct `sentences` as one line of small text."""
    children = [
        text for sentence in omit_verdict_notes(filter(None, dict.fromkeys(sentences))) for text in (sentence, " ")
    ]
    return Container(children, css_class="caption", id="footnote")


@dataclass(frozen=True)
class MapRenderer:
    """Renders a tab's map: of the tissue if the cells have positions, else of their UMAP.

    Attributes
    ----------
    layout
        The layout, or None for the dataset's default.
    section
        The name of a section, `STRONGEST_SECTION` or `ALL_SECTIONS`.
    """

    context: RequestContext
    layout: LayoutKind | None
    section: str

    @classmethod
    def from_controls(cls, context: RequestContext, layout: LayoutKind | None) -> MapRenderer:
        """Add a choice of the section, if there are several, and return a renderer for it."""
        section = ALL_SECTIONS
        if context.dataset.layout_kinds and len(names := context.dataset.layout(layout).facets.names) > 1:
            choices = {ALL_SECTIONS: f"All {len(names)}", STRONGEST_SECTION: "Where it is strongest"}
            choices |= {name: name for name in names}
            default = STRONGEST_SECTION if len(names) > MAX_DEFAULT_FACETS else ALL_SECTIONS
            section = context.controls.add_select("section", "Section on the map", choices, default)
        return cls(context, layout, section)

    def render_map(
        self,
        title: str,
        encoding: ColourEncoding,
        signal: np.ndarray,
        *,
        height: int,
        width_fraction: float,
        highlight: np.ndarray | None = None,
        tools: Sequence[Node] = (),
    ) -> Node:
        """Return the map, or a progress bar while the UMAP is computed.

        `signal` has one value per cell. The strongest section is the one with its highest mean.
        """

        def render_card() -> MapCard:
            spec = self._build_spec(title, CellLayer(encoding, highlight), signal)
            aspect = round(FULL_WIDTH_ASPECT * width_fraction, 1) if self.context.dataset.layout_kinds else None
            return render_map(
                self.context, "tissue", spec, width_fraction=width_fraction, height=height, aspect=aspect, tools=tools
            )

        return Container(render_when_ready(self.context, render_card), id="map", css_class="fill")

    def render_values(
        self,
        title: str,
        legend: str,
        values: np.ndarray,
        *,
        height: int,
        width_fraction: float,
        highlight: np.ndarray | None = None,
        tools: Sequence[Node] = (),
    ) -> Node:
        """Return a map coloured by one number per cell, with `legend` as the title of the colour bar."""
        encoding = encode_values(legend, values)
        return self.render_map(
            title, encoding, values, height=height, width_fraction=width_fraction, highlight=highlight, tools=tools
        )

    def render_gene(self, expression: NormalizedLayer, gene: str, *, height: int, width_fraction: float) -> Node:
        """Return a map coloured by the log expression of `gene`."""
        dataset, layer = self.context.dataset, expression.layer.name
        return self.render_values(
            gene,
            f"{gene}, {layer}: {expression.unit}",
            get_log_expression(expression, dataset.get_gene_index(gene)),
            highlight=dataset.get_selection(self.context.selection).mask if self.context.selection else None,
            tools=[*render_layer_badges(layer), render_explore_button(colour="gene", gene=gene)],
            height=height,
            width_fraction=width_fraction,
        )

    def _build_spec(self, title: str, layer: CellLayer, signal: np.ndarray) -> MapSpec:
        dataset = self.context.dataset
        if not dataset.layout_kinds:
            result = self.context.results.get_or_compute(Umap())
            positions = UmapOutput.from_result(result).coordinates
            return MapSpec.from_embedding(f"{title} on the UMAP", dataset, [layer], key=result.key, positions=positions)
        section = None if self.section == ALL_SECTIONS else self.section
        if section == STRONGEST_SECTION:
            section = _find_strongest_section(dataset.layout(self.layout).facets, signal)
        title = f"{title} in {section}" if section else title
        return MapSpec.from_layout(title, dataset, [layer], layout=self.layout, section=section)


def _find_strongest_section(sections: Groups, signal: np.ndarray) -> str:
    weights = np.nan_to_num(signal) if np.isnan(signal).any() else signal
    sums = np.bincount(sections.codes + 1, weights, len(sections) + 1)[1:]
    # Dividing by at least the median size keeps a tiny section with a noisy mean from being selected.
    return sections.names[np.argmax(sums / np.maximum(sections.sizes, max(np.median(sections.sizes), 1)))]


def render_gene_violins(
    context: RequestContext,
    expression: NormalizedLayer,
    gene: str,
    groups: Groups,
    colours: Mapping[str, str],
    height: int,
) -> FigureSpec:
    """Return a card with the log expression of `gene` in each group."""
    layer, gene_index = expression.layer.name, context.dataset.get_gene_index(gene)
    values, key = get_log_expression(expression, gene_index), (get_expression_key(expression), gene_index)
    title, badges = format_title(context, f"{gene} by group", layer), render_layer_badges(layer)
    return render_violin_card(context, title, values, groups, colours, expression.unit, height, badges, values_key=key)


def render_violin_card(
    context: RequestContext,
    title: str,
    values: np.ndarray,
    groups: Groups,
    colours: Mapping[str, str],
    unit: str,
    height: int,
    tools: Sequence[Node] = (),
    *,
    values_key: Hashable,
) -> FigureSpec:
    """Return a card with a violin per group.

    `values` has one non-negative or NaN entry per cell, and `values_key` identifies them in the cache.
    """
    replicates = context.dataset.replicates

    def plot_distributions() -> go.Figure:
        key = "violins", values_key, groups.fingerprint, replicates and replicates.fingerprint
        distributions = get_cached_summary(key, lambda: compute_group_distributions(values, groups, replicates))
        return plot_violins(distributions, groups.names, colours, unit, context.screen.text_colour)

    caption = "Lines are means; points are replicate means." if replicates else "Lines are means."
    return FigureSpec("violins", title, plot_distributions, height=height - CAPTION_PX, caption=caption, tools=tools)
