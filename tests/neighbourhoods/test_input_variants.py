"""Every spatial analysis and tab on predicted layouts, selections, missing values, extreme sizes and real data."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from plotly.io.json import to_json_plotly
from sklearn.metrics import adjusted_rand_score

from nichelens.dashboard.components.builder import build_components
from nichelens.data.core.results import CELL_TABLE
from nichelens.data.readers.pipeline.importer import read_dataset
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.running import run
from nichelens.models.tasks.agreement import Agreement
from nichelens.models.tasks.cellular_neighbourhoods import CellularNeighbourhoods
from nichelens.models.tasks.colocalization import Colocalization
from nichelens.models.tasks.denoise import Denoise
from nichelens.models.tasks.gene_modules import GeneModules
from nichelens.models.tasks.line_profile import LineProfile
from nichelens.models.tasks.neighbourhood_composition import NeighbourhoodComposition
from nichelens.models.tasks.niches import Niches, NichesOutput, Subpopulations
from tests.forms.helpers import render_url, serialize_figures
from tests.neighbourhoods.builders import add_predicted_layout, simulate_lesioned_tissue

TASK_CLASSES = (
    Colocalization,
    NeighbourhoodComposition,
    Niches,
    Subpopulations,
    CellularNeighbourhoods,
    GeneModules,
    LineProfile,
)
TAB_QUERIES = [
    ("colocalization", {"tab": "pairs", "by": "section"}),
    ("colocalization", {"tab": "surroundings"}),
    ("niches", {"tab": "factors"}),
    ("niches", {"tab": "subpopulations"}),
    ("niches", {"tab": "neighbourhoods"}),
    ("niches", {"tab": "neighbourhoods", "figure": "network", "by": "section"}),
    ("niches", {"tab": "neighbourhoods", "figure": "proximity", "by": "condition"}),
    ("niches", {"tab": "modules"}),
    ("niches", {"tab": "profile"}),
]


def render_and_plot(library, page, **query):
    """Render a tab and build all its figures, which are otherwise built only for a browser."""
    output = render_url(library, page, **query)
    serialize_figures(output)
    return output


@pytest.fixture(params=["position samples", "table"])
def predicted_tissue(request, library):
    return add_predicted_layout(library.add_dataset(simulate_lesioned_tissue(600), "tissue"), request.param)


def test_predicted_layout_reproduces_the_measured_structure(predicted_tissue):
    assert run(Agreement(), predicted_tissue).table()["off_diagonal"].min() > 0.97
    niches = NichesOutput.from_result(run(Niches(factors=3, layout="predicted"), predicted_tissue))
    assert set(niches.factor_names[2].removeprefix("3: ").split(" + ")) >= {"Astro", "Micro"}


@pytest.mark.usefixtures("predicted_tissue")
def test_every_tab_marks_a_predicted_layout(library):
    for page, query in TAB_QUERIES:
        output = render_and_plot(library, page, layout="predicted", **query)
        assert "predicted from expression" in output.context.results.used[-1].notes[-1]
        assert any("predicted positions" in figure.title for figure in output.figures.values())


@pytest.mark.parametrize("options", [{"neighbours": 101}, {"radius": 300}])
def test_requesting_more_neighbours_than_a_table_stores_raises(tissue, options):
    with pytest.raises(NichelensError, match=r"100 nearest cells|more than 99 cells"):
        run(Colocalization(layout="predicted", **options), add_predicted_layout(tissue, "table"))


def test_cells_outside_the_selection_or_without_a_position_get_no_values(library):
    imported, rng = simulate_lesioned_tissue(600), np.random.default_rng(1)
    lacks_position = rng.random(2400) < 0.1
    columns = imported.columns.apply(lambda values: values.mask(rng.random(2400) < 0.05))
    positions = np.where(lacks_position[:, None], np.nan, imported.positions)
    dataset = library.add_dataset(replace(imported, columns=columns, positions=positions), "missing values")
    selection = dataset.create_selection(imported.positions[:, 0] < 250)
    for page, query in TAB_QUERIES:
        output = render_and_plot(library, page, selection=selection.fingerprint, **query)
        assert output.maps
        if (result := output.context.results.used[-1]).has_item(CELL_TABLE):
            has_value = result.table(CELL_TABLE).notna().any(axis=1)
            assert has_value.any()
            assert not has_value[lacks_position | ~selection.mask].any()


@pytest.mark.parametrize("n_cells", [1, 3, 12])
@pytest.mark.parametrize("task_class", TASK_CLASSES)
def test_tiny_selection_gives_a_table_or_an_error_message(library, task_class, n_cells):
    dataset = library.add_dataset(simulate_lesioned_tissue(60, 2), "small")
    selection = dataset.create_selection(np.arange(120) < n_cells).fingerprint
    try:
        table_or_message = run(task_class(selection=selection), dataset).table()
    except NichelensError as error:
        table_or_message = str(error)
    assert len(table_or_message)


def test_niche_abundance_tab_needs_denoising_and_finds_the_lesion_types(library):
    dataset = library.add_dataset(simulate_lesioned_tissue(500, 2), "tissue")
    assert not render_url(library, "niches", tab="abundance").figures
    run(Denoise(), dataset)
    output = render_and_plot(library, "niches", tab="abundance", column="region", group="lesion", neighbour="Astro")
    fold_changes = output.tables["niche-abundance"].rows.set_index("label")["log2_fold_change"]
    assert fold_changes["Astro"] > 1 > -1 > fold_changes["Outer"]
    assert [entry.name for entry in output.maps["tissue"].spec.encoding.legend_entries][::2] == ["lesion", "Astro"]


def test_200_types_give_a_small_response_and_a_complete_table(library):
    imported = simulate_lesioned_tissue(2000, 2)
    imported.columns["cell_type"] = pd.Categorical([f"<Type {cell % 200}>" for cell in range(4000)])
    library.add_dataset(imported, "many types")
    # A click on an axis reports an HTML-escaped name, and a click on a table row a plain one.
    output = render_url(library, "colocalization", types="all", a="&lt;Type 7&gt;", b="<Type 9>")
    assert len(to_json_plotly(build_components(output.root, output.context))) < 1_500_000
    assert len(output.tables["pairs"].rows) == 200**2
    assert output.figures["tissue"].title == "<Type 7> and <Type 9>"
    assert len(render_url(library, "colocalization").figures["colocalization"].plot().data[0].x) == 40


def test_task_that_would_replace_its_label_column_raises(library, tissue):
    run(Niches(factors=3), tissue)
    with pytest.raises(NichelensError, match="would replace 'niche'"):
        run(Subpopulations(label="niche"), library.dataset("tissue"))


def test_niches_and_neighbourhoods_match_the_published_layers_of_real_cortex(library, shared_data):
    dataset = library.add_dataset(read_dataset([shared_data / "starmap_mpfc_3samples.h5ad"]), "cortex")
    for task in Niches(factors=4), CellularNeighbourhoods(clusters=4):
        clusters = run(task, dataset).columns[0].groups
        assert adjusted_rand_score(dataset.get_labels("layer").codes, clusters.codes) > 0.5
