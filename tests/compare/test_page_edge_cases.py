"""Tests that every tab of the Compare page renders figures or an explanation for unusual datasets and URLs."""

from dataclasses import replace

import pandas as pd
import pytest

from nichelens.dashboard.framework.render_output import RenderOutput
from nichelens.dashboard.framework.result_service import ResultService
from nichelens.dashboard.pages.compare import tabs
from nichelens.dashboard.pages.compare.page import PAGE
from nichelens.dashboard.shell.layout import render_page
from nichelens.dashboard.shell.routing import render_tab
from nichelens.data.maintenance.stored_results import remove_results
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.running import run
from nichelens.models.tasks.compare_spatial import CompareNiches, NicheComparisonOutput
from nichelens.models.tasks.niches import Niches
from tests.compare.null_studies import add_ligand_receptor_pairs
from tests.compare.studies import ROLES, simulate_study
from tests.forms.helpers import create_context, render_url, serialize_figures

ALL_TABS = {tab.name for tab in PAGE.tabs}
SPATIAL_TABS = {"colocalization", "neighbourhood", "niches", "ligand-receptor", "regions", "maps"}


def simulate_small_study(**options):
    return simulate_study(n_cells=150, n_genes=24, **options)


def assign_columns(imported, **columns):
    """Return a copy of `imported` with changed metadata. `columns` are passed to `DataFrame.assign`."""
    return replace(imported, columns=imported.columns.assign(**columns))


def simulate_single_type_study():
    return assign_columns(simulate_small_study(), cell_type=lambda table: pd.Categorical(["All"] * len(table)))


def simulate_paired_study_with_markup():
    return assign_columns(
        simulate_small_study(),
        animal=lambda table: (table["animal"].cat.codes % 4).astype("category"),
        cell_type=lambda table: table["cell_type"].cat.rename_categories(lambda name: f"<b>{name}%{{x}}"),
    )


def simulate_study_without_control_microglia():
    imported = simulate_small_study()
    is_excluded = (imported.columns["cell_type"] == "Micro") & (imported.columns["condition"] == "control")
    return assign_columns(imported, cell_type=imported.columns["cell_type"].mask(is_excluded))


INVALID_QUERY = {"unit": "1e9"} | dict.fromkeys(["pick", "reference", "around", "expressed_in", "covariates"], "x")
# Each case maps to a dataset factory, the URL's query parameters, and the tabs that are expected to raise an error.
CASES = {
    "one replicate per condition": (lambda: simulate_small_study(sizes=(1, 1)), {}, {"replicates"}),
    "no condition": (lambda: simulate_small_study(roles=ROLES | {"condition": None}), {}, ALL_TABS - {"replicates"}),
    "no labels": (lambda: simulate_small_study(roles=ROLES | {"label": None}), {}, set()),
    "dissociated": (lambda: simulate_small_study(is_spatial=False), {}, SPATIAL_TABS),
    "not counts": (lambda: replace(simulate_small_study(), is_counts=False), {}, set()),
    "one cell type": (
        simulate_single_type_study,
        {},
        {"composition", "colocalization", "neighbourhood", "niches", "regions"},
    ),
    "paired with markup in names": (simulate_paired_study_with_markup, {"all_sections": "true"}, set()),
    "cell type in one condition": (simulate_study_without_control_microglia, {}, {"regions"}),
    "trend with invalid query values": (
        lambda: simulate_small_study(sizes=(2, 2, 2)),
        {"versus": "trend", "order": ["control", "early", "treated"]} | INVALID_QUERY,
        set(),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_tab_renders_figures_or_raises_a_user_error(library, monkeypatch, case):
    def compute_synchronously(service, task, _dataset=None):
        result = run(task, service.dataset)
        service._dataset = library.dataset(service.dataset.id)
        return result

    monkeypatch.setattr(ResultService, "get_or_compute", compute_synchronously)
    simulate_dataset, query, expected_failures = CASES[case]
    dataset = library.add_dataset(simulate_dataset(), "study")
    add_ligand_receptor_pairs(library, dataset.genes["name"].to_numpy())
    error_messages = {}
    for tab in PAGE.tabs:
        context = create_context(library, "compare", **query)
        try:
            output = RenderOutput(context, tab.render(context))
        except NichelensError as error:
            error_messages[tab.name] = str(error)
        else:
            assert serialize_figures(output)
    assert set(error_messages) == expected_failures, error_messages


def test_maps_tab_defaults_to_the_largest_section_per_replicate_if_there_are_many(library):
    imported = assign_columns(
        simulate_small_study(),
        sample=lambda table: (table["sample"].astype(str) + (table.index % 3).astype(str)).astype("category"),
    )
    library.add_dataset(imported, "many sections")
    section_sizes = imported.columns.groupby(["animal", "sample"], observed=True).size()
    n_cells_in_largest = section_sizes.groupby(level="animal", observed=True).max().sum()
    for query, expected_n_cells in ({}, n_cells_in_largest), ({"sections": "all"}, len(imported.columns)):
        output = render_url(library, "compare", tab="maps", **query)
        assert len(output.maps["tissues"].spec.grid.cell_indices) == expected_n_cells


def test_milo_figure_omits_types_only_on_the_page_and_says_so_in_its_title(library, monkeypatch):
    monkeypatch.setattr(tabs, "get_main_figure_height", lambda *_: tabs.FOREST_AXIS_PX + 2 * tabs.BEESWARM_ROW_PX)
    library.add_dataset(simulate_small_study(), "study")
    page = render_url(library, "compare", tab="milo")
    printed = render_tab(page.context.derive_context(screen=replace(page.context.screen, is_print=True)))
    page_figure, printed_figure = page.figures["effects"], printed.figures["effects"]
    type_count = len(printed_figure.plot().layout.yaxis.ticktext)
    assert len(page_figure.plot().layout.yaxis.ticktext) == 2 < type_count
    assert page_figure.title == f"{printed_figure.title}: 2 of {type_count} types"


def test_niches_tab_refits_removed_niches_without_replacing_the_current_ones(library):
    niches = run(Niches(factors=2, anchor="Micro"), library.add_dataset(simulate_study(n_cells=200), "study"))
    comparison = NicheComparisonOutput.from_result(run(CompareNiches(), library.dataset("study")))
    remove_results(library, [comparison.niches_key])
    assert "shares" in render_page(create_context(library, "compare", tab="niches")).figures
    assert library.dataset("study").get_current_result("niches").key == niches.key
