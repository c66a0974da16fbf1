"""The Regions tab: distances to a target, the composition within an area, and the fractions of regions and domains."""

from collections.abc import Callable

from nichelens.dashboard.components.region_controls import (
    add_edges_control,
    add_target_controls,
    require_measured_positions,
)
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, EmptyState, Node
from nichelens.dashboard.pages.compare.design_controls import (
    add_cell_type_control,
    add_comparison_form,
    add_design_controls,
)
from nichelens.dashboard.pages.compare.loading import load_comparison
from nichelens.dashboard.pages.compare.tabs import render_forest_tab, render_fractions
from nichelens.data.core.group_colours import get_column_colours
from nichelens.models.analysis.regions.distances import name_bands
from nichelens.models.tasks.common.target_task import TargetTask
from nichelens.models.tasks.compare_regions import CompareDistances, CompareDomains, CompareRegions, CompareWithin
from nichelens.models.tasks.domains import DOMAIN_COLUMN

TEST_LABELS = {
    "distances": "Distance to a target",
    "within": "Composition within a region",
    "regions": "Fraction in each region",
    "domains": "Fraction in each domain",
    "within-domain": "Composition within a domain",
}
NO_TARGET = {"region": None, "target": (), "target_column": None, "edges": ()}


def render_regions_tab(context: RequestContext) -> Node:
    default = "distances" if context.dataset.is_spatial else "domains"
    return RENDERERS[context.controls.add_select("test", "Test", TEST_LABELS, default)](context)


@require_measured_positions
def _render_distances(context: RequestContext) -> Node:
    options = add_target_controls(context) | add_design_controls(context)
    task = add_comparison_form(context, CompareDistances, options | {"edges": ()})
    comparison = load_comparison(context.results.get_or_compute(task))
    title = f"Proximity to {task.target_name}"
    return render_forest_tab(context, task, comparison, title, row_suffix=f" near {task.target_name}")


@require_measured_positions
def _render_within_band(context: RequestContext) -> Node:
    options = add_target_controls(context)
    target = TargetTask(**options, edges=add_edges_control(context, options))
    band_names = name_bands(target.get_edges(context.dataset), context.dataset.manifest.unit)
    choices = ({"": "All of the inside"} if target.region else {}) | {name: name for name in band_names}
    band = context.controls.add_select("band", "Band", choices, allow_radio=False) or None
    return _render_within(
        context, options | {"edges": target.edges, "band": band, "domain": None, "column": DOMAIN_COLUMN}
    )


def _render_within_domain(context: RequestContext) -> Node:
    if (column := _add_domain_column_control(context)) is None:
        return _render_missing_domains(context)
    domain = context.controls.add_select(
        "domain", "Domain", context.dataset.get_labels(column).names, allow_radio=False
    )
    return _render_within(context, NO_TARGET | {"band": None, "domain": domain, "column": column})


def _render_within(context: RequestContext, area_options: dict) -> Node:
    options = add_design_controls(context)
    options["relative_to"] = add_cell_type_control(
        context, options, "relative_to", "Relative to", none_label="The median cell type"
    )
    task = add_comparison_form(context, CompareWithin, options | area_options)
    comparison, area = load_comparison(context.results.get_or_compute(task)), task.area_description
    colours = get_column_colours(context.dataset, comparison.output.label_column)
    fractions_card = render_fractions(comparison, f"Cell types in {area} in each replicate", colours)
    return render_forest_tab(
        context, task, comparison, f"Abundance in {area}", fractions_card, row_suffix=f" in {area}"
    )


@require_measured_positions
def _render_regions(context: RequestContext) -> Node:
    if not context.dataset.manifest.regions:
        button = Button("Find or draw regions", variant="primary", page="regions")
        return EmptyState("No regions yet", "This test compares the dataset's named regions.", button)
    task = add_comparison_form(context, CompareRegions, add_design_controls(context) | {"region": ()})
    return render_forest_tab(context, task, load_comparison(context.results.get_or_compute(task)), "Regions")


def _render_domains(context: RequestContext) -> Node:
    if (column := _add_domain_column_control(context)) is None:
        return _render_missing_domains(context)
    task = add_comparison_form(context, CompareDomains, add_design_controls(context) | {"column": column})
    comparison = load_comparison(context.results.get_or_compute(task))
    fractions_card = render_fractions(
        comparison, "Domains in each replicate", get_column_colours(context.dataset, column)
    )
    return render_forest_tab(context, task, comparison, "Domains", fractions_card)


def _add_domain_column_control(context: RequestContext) -> str | None:
    none_label = "" if DOMAIN_COLUMN in context.dataset.columns else "Choose a column"
    return context.controls.add_column_select("domains", "Domains", DOMAIN_COLUMN, none_label=none_label)


def _render_missing_domains(context: RequestContext) -> EmptyState:
    context.dataset.layout()  # raises without positions, where no domains can be found
    button = Button("Find spatial domains", variant="primary", page="niches", changes={"tab": "domains"})
    return EmptyState("No domains yet", "Find spatial domains and save them, or choose a column on the left.", button)


RENDERERS: dict[str, Callable[[RequestContext], Node]] = {
    "distances": _render_distances,
    "within": _render_within_band,
    "regions": _render_regions,
    "domains": _render_domains,
    "within-domain": _render_within_domain,
}
