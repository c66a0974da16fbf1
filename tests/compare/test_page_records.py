"""The units, cell counts and file names that the Compare page states, without a browser."""

import numpy as np
import pandas as pd
import pytest

from nichelens.dashboard.components.builder import build_components
from nichelens.dashboard.figures.compare.effects import format_p_value
from nichelens.dashboard.framework.elements import Notice
from nichelens.dashboard.pages.compare.detail import group_cells_by_condition
from nichelens.dashboard.shell.downloads import download_table
from nichelens.data.core.groups import Groups
from nichelens.data.library import Library
from nichelens.models.tasks.compare_abundance import CompareComposition
from tests.compare.studies import simulate_study
from tests.forms.helpers import create_context, render_url


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A study whose first animal has almost no astrocytes."""
    type_factors = np.ones((8, 5))
    type_factors[0, 0] = 0.05
    study = simulate_study(n_cells=200, n_genes=24, type_factors=type_factors)
    return Library(tmp_path_factory.mktemp("library")).add_dataset(study, "study")


def count_cells(dataset):
    return pd.crosstab(dataset.get_column("animal").series, dataset.get_column("cell_type").series)


@pytest.mark.parametrize(
    "query", [{"tab": "expression", "expressed_in": "Astro"}, {"tab": "neighbourhood", "around": "Astro"}]
)
def test_hover_counts_averaged_cells_and_caption_names_dropped_replicate(dataset, query):
    counts, card = count_cells(dataset)["Astro"], render_url(dataset.library, "compare", **query).figures["dots"]
    assert 1 < counts.iloc[0] < 10 <= counts.iloc[1:].min()
    texts = [f"{animal} ({count} cells of Astro)" for animal, count in counts.items()]
    assert list(card.plot().data[-1].text) == texts
    assert card.caption.endswith(f"left out, for lack of data: {texts[0]}")


def test_untested_pairs_are_grey_and_not_blank(dataset):
    plot = render_url(dataset.library, "compare", tab="colocalization").figures["effects"].plot
    tests, *arguments = plot.args
    figure = plot.func(tests.iloc[:-1], *arguments)
    effects, grey_cells = (np.array(trace.z, float) for trace in figure.data[:2])
    assert 0 < np.isnan(effects).sum() < effects.size
    np.testing.assert_array_equal(grey_cells == 1, np.isnan(effects))
    np.testing.assert_array_equal(figure.data[1].customdata, figure.data[0].customdata)


def test_replicate_without_selected_cells_is_named(dataset):
    replicates = dataset.replicates
    selection = dataset.create_selection(replicates.codes != 1).fingerprint
    context = render_url(dataset.library, "compare", tab="composition", selection=selection).context
    sidebar_text = str(build_components(context.controls.main_elements, context))
    assert f"none of their cells is selected: '{replicates.names[1]}'." in sidebar_text


def test_effects_have_units_and_largest_change_is_named(dataset):
    def get_titles(**query):
        return list(render_url(dataset.library, "compare", **query).tables["tests"].column_titles.values())

    assert "Effect (log2)" in get_titles(tab="composition")
    overview_titles = get_titles(tab="overview")
    assert overview_titles[overview_titles.index("Effect") + 1] == "Unit"
    assert "Largest change in" in get_titles(tab="composition", condition="cell_type", label="condition")


def test_overview_with_p_values_does_not_deny_them(dataset):
    output = render_url(dataset.library, "compare")
    assert output.tables["tests"].rows["p_value"].notna().any()
    assert not any(notice.children.startswith("No p-values") for notice in output.find_elements(Notice))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"tab": "composition", "reference": "treated"}, "study_Composition_Abundance_control-vs-treated.csv"),
        ({"tab": "expression", "expressed_in": "T cell"}, "study_Pseudobulk-DE_T-cell_treated-vs-control.csv"),
        ({"tab": "neighbourhood", "around": "Micro"}, "study_Neighbourhood_Neighbours-of-Micro_treated-vs-control.csv"),
    ],
)
def test_download_names_analysis_cell_type_and_contrast(dataset, query, expected):
    render_url(dataset.library, "compare", **query)
    assert download_table(create_context(dataset.library, "compare", **query), "tests").download[0] == expected


def test_expression_table_lists_one_or_all_cell_types(dataset):
    one_type, all_types = (
        render_url(dataset.library, "compare", tab="expression", expressed_in="Astro", all_types=flag).tables["tests"]
        for flag in (False, True)
    )
    assert (one_type.title, set(one_type.rows["label"])) == ("Results in Astro", {"Astro"})
    assert set(all_types.rows["label"]) == set(count_cells(dataset).columns)
    assert all_types.click_parameters["expressed_in"] == "label"


def test_overview_states_one_q_value_for_the_selected_finding(dataset):
    output = render_url(dataset.library, "compare", tab="overview")
    q_value = format_p_value(output.tables["tests"].rows["q_value"].iloc[0])
    assert f"q = {q_value}," in output.figures["dots"].caption.replace("\N{NO-BREAK SPACE}", " ")


def test_map_shows_the_largest_section_that_has_highlighted_cells(dataset):
    design = CompareComposition().get_design(dataset)
    cell_indices = np.arange(dataset.n_cells)
    sections = Groups((cell_indices % 4 == 0).astype(np.int32), ("large", "small"))
    highlight = (sections.codes == 1) & (design.units.codes == 0)
    is_shown = group_cells_by_condition(design, sections, [0, 7], highlight).codes >= 0
    np.testing.assert_array_equal(is_shown, highlight | ((sections.codes == 0) & (design.units.codes == 7)))
