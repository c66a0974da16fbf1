"""On irregular but valid data, every analysis tab shows figures or an explanation."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from plotly.io.json import to_json_plotly
from scipy import sparse

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.components.builder import build_components
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button
from nichelens.dashboard.framework.registry import load_pages
from nichelens.dashboard.framework.screen import Screen
from nichelens.dashboard.shell.layout import render_page
from nichelens.data.core.manifest import Roles
from nichelens.data.resources.store import ResourceStore
from nichelens.models.running import run
from nichelens.models.tasks.denoise import Denoise
from tests.forms.helpers import render_url, serialize_plots
from tests.neighbourhoods.builders import simulate_lesioned_tissue

MARKUP = "<i>%{x}"  # an HTML tag and a plotly template variable
N_ANIMALS, N_CELLS = 4, 600
CELL_TYPE_TABS = ["pairs", "surroundings", "factors", "subpopulations", "neighbourhoods"]
SPATIAL_TABS = [*CELL_TYPE_TABS, "modules", "profile", "signals"]
EXPRESSION_TABS = ["markers", "de", "enrichment"]


def simulate_tissue(**categorical_columns):
    tissue = simulate_lesioned_tissue(N_CELLS // N_ANIMALS, N_ANIMALS)
    new_columns = {name: pd.Categorical(values) for name, values in categorical_columns.items()}
    return replace(tissue, columns=tissue.columns.assign(**new_columns))


def simulate_missing_values():
    """Return 3D tissue with integer labels, two gene panels, a five-cell section, and missing values of every kind."""
    tissue, rng = simulate_tissue(), np.random.default_rng(0)
    columns = tissue.columns.assign(
        cell_type=pd.Categorical(tissue.columns["cell_type"].cat.codes * 5),
        sample=pd.Categorical(np.where(np.arange(N_CELLS) < 5, "fragment", tissue.columns["sample"])),
    ).apply(lambda values: values.mask(rng.random(N_CELLS) < 0.03))
    positions = np.column_stack([tissue.positions, rng.uniform(0, 20, N_CELLS)])
    positions[rng.random(N_CELLS) < 0.05] = np.nan
    gene_panels, panel_indices = np.array([np.arange(40) < 34, np.arange(40) > 2]), np.arange(N_CELLS) // (N_CELLS // 2)
    counts = tissue.values.toarray() * gene_panels[panel_indices] * (rng.random((N_CELLS, 1)) > 0.05)
    return replace(
        tissue,
        values=sparse.csr_array(counts),
        columns=columns,
        positions=positions,
        gene_panel_masks=gene_panels,
        cell_panel_indices=panel_indices,
    )


def simulate_markup_in_names():
    tissue = simulate_tissue()
    columns = tissue.columns.apply(lambda values: values.cat.rename_categories(lambda name: MARKUP + name))
    return replace(
        tissue,
        columns=columns.add_prefix(MARKUP),
        roles=Roles(**{role: MARKUP + name for role, name in tissue.roles.to_dict().items()}),
        genes=tissue.genes.assign(name=MARKUP + tissue.genes["name"]),
    )


def simulate_scaled_values():
    tissue = simulate_tissue()
    values = np.log1p(tissue.values.toarray())
    return replace(tissue, values=sparse.csr_array((values - values.mean(0)) / values.std(0)), is_counts=False)


def simulate_missing_metadata():
    return replace(simulate_tissue(), columns=pd.DataFrame(index=range(N_CELLS)), roles=Roles(), unit=None)


def simulate_dissociated_cells():
    return replace(simulate_tissue(), positions=None, unit=None)


def add_dataset_and_resources(library, imported):
    symbols, resources = imported.genes["symbol"].tolist(), ResourceStore(library)
    resources.add_gene_sets("Sets", {f"{MARKUP}set {start}": symbols[start : start + 5] for start in range(0, 40, 5)})
    resources.add_pairs("Pairs", pd.DataFrame({"ligand": symbols[:10:2], "receptor": symbols[1:10:2]}))
    return library.add_dataset(imported, "irregular")


def render_for_print(library, page, **query):
    """Return the whole page as an export renders it, after its jobs have run. It must also serialize for a browser."""
    url_state = render_url(library, page, **query).context.url_state
    output = render_page(RequestContext(ServerSettings(library), url_state, Screen(is_print=True)))
    to_json_plotly(build_components(output.root, output.context))
    return output


def find_unescaped_markup(node, path=""):
    """Return the paths in a figure's JSON that hold MARKUP. Plotly never displays `customdata` or `legendgroup`."""
    if isinstance(node, dict):
        keys = node.keys() - {"customdata", "legendgroup"}
        return set().union(*(find_unescaped_markup(node[key], f"{path}.{key}") for key in keys))
    if isinstance(node, list):
        return set().union(*(find_unescaped_markup(item, path) for item in node))
    return {path} if isinstance(node, str) and MARKUP in node else set()


# For each case, a function that returns the data, and the tabs that are expected to have no figure.
CASES = {
    "missing values": (simulate_missing_values, []),
    "markup in names": (simulate_markup_in_names, []),
    "one cell type": (lambda: simulate_tissue(cell_type=["All"] * N_CELLS), [*CELL_TYPE_TABS, *EXPRESSION_TABS]),
    "one type per section": (lambda: simulate_tissue(cell_type=np.arange(N_CELLS) * N_ANIMALS // N_CELLS), []),
    "no metadata": (simulate_missing_metadata, []),
    "scaled values": (simulate_scaled_values, ["signals", *EXPRESSION_TABS]),
    "100 sections of six cells": (lambda: simulate_tissue(sample=np.arange(N_CELLS) // 6), ["profile", "signals"]),
    "no positions": (simulate_dissociated_cells, SPATIAL_TABS),
}


@pytest.mark.parametrize("case", CASES)
def test_every_tab_has_figures_with_escaped_text_or_an_explanation(library, case):
    simulate_data, expected_empty_tabs = CASES[case]
    add_dataset_and_resources(library, simulate_data())
    page_by_tab = {tab.name: page for page in ("colocalization", "niches", "genes") for tab in load_pages()[page].tabs}
    outputs = {tab: render_for_print(library, page_by_tab[tab], tab=tab) for tab in SPATIAL_TABS + EXPRESSION_TABS}
    assert [tab for tab, output in outputs.items() if set(output.figures) <= {"line"}] == expected_empty_tabs
    assert all(outputs[tab].empty_state_text for tab in expected_empty_tabs)
    figures = [serialize_plots(output) for output in outputs.values()]
    assert find_unescaped_markup(figures) == set()


def test_spatial_tab_offers_remap_for_dissociated_cells(library):
    library.add_dataset(simulate_dissociated_cells(), "nuclei")
    assert "Map them with REMAP" in [button.label for button in render_url(library, "niches").find_elements(Button)]


def test_enrichment_of_lvm_de_is_titled_as_corrected(library):
    run(Denoise(), add_dataset_and_resources(library, simulate_tissue()))
    output = render_for_print(library, "genes", tab="enrichment", method="lvm-de", max_q=1, min_log2_fold_change=0)
    assert output.figures["bars"].title.endswith("(corrected)")


def test_default_radius_includes_cells_when_sections_are_smaller_than_the_neighbourhood(library):
    library.add_dataset(simulate_tissue(sample=np.arange(N_CELLS) // 60), "cores")
    output = render_url(library, "niches", tab="neighbourhoods", reach="radius")
    assert output.control_values["radius"] > 200
    assert output.figures
