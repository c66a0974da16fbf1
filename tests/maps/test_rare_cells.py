"""Thirty cells among many are visible on maps, in legends and in the figures that show only some groups."""

import base64

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image
from scipy import sparse

from nichelens.dashboard.cli import main
from nichelens.dashboard.components.plotted_groups import add_plotted_groups_control
from nichelens.dashboard.figures.map_figure import build_key_traces
from nichelens.dashboard.figures.map_scene import build_vector_shapes
from nichelens.dashboard.figures.minor_types import MAX_STACKED_TYPES, pool_minor_types
from nichelens.dashboard.framework.elements import Button
from nichelens.dashboard.maps.colormap import compute_default_limits
from nichelens.dashboard.pages.explore.selection_actions import select_group
from nichelens.data.core.palette import assign_colours
from nichelens.data.library import Library
from tests.builders import build_imported_dataset
from tests.forms.helpers import create_context, render_url

N_CELLS, N_RARE_CELLS, N_TYPES = 90_000, 30, 150
RARE_TYPE = f"Type {N_TYPES - 1}"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """The first cells are of the last type, and only they express Gene1."""
    rng, is_rare = np.random.default_rng(0), np.arange(N_CELLS) < N_RARE_CELLS
    codes = np.where(is_rare, N_TYPES - 1, rng.integers(N_TYPES - 1, size=N_CELLS))
    columns = {"cell_type": pd.Categorical.from_codes(codes, [f"Type {code}" for code in range(N_TYPES)])}
    counts = sparse.csr_array(np.column_stack([np.full(N_CELLS, 9), 9 * is_rare]))
    imported = build_imported_dataset(counts, rng.uniform(0, 3000, (N_CELLS, 2)), columns, label="cell_type")
    return Library(tmp_path_factory.mktemp("library")).add_dataset(imported, "atlas")


def list_marked_cells(output):
    spec = output.maps["tissue"].spec
    points = [np.frombuffer(base64.b64decode(shape["points"]), "<f4") for shape in build_vector_shapes(spec)]
    return sorted(spec.grid.find_nearest_cell(x, y, 0.01) for x, y in np.reshape(points, (-1, 2)))


@pytest.mark.parametrize("query", [{}, {"colour": "gene", "gene": "Gene1"}])
def test_rare_cells_are_enlarged_unless_turned_off(dataset, query):
    output = render_url(dataset.library, "explore", beside="none", **query)
    assert list_marked_cells(output) == list(range(N_RARE_CELLS))
    [button] = [button for button in output.find_elements(Button) if button.label == "Rare cells enlarged"]
    assert list_marked_cells(render_url(dataset.library, "explore", beside="none", **query, **button.changes)) == []


def test_render_command_enlarges_rare_cells_unless_turned_off(dataset, tmp_path):
    command = ["render", "atlas", str(tmp_path / "map.png"), "--library", str(dataset.library.directory), "--bare"]
    images = []
    for flags, is_enlarged in ([], True), (["--no-enlarge-rare"], False):
        result = CliRunner().invoke(main, [*command, "--width", "300", "--region", "0", "0", "3000", "3000", *flags])
        assert ("--no-enlarge-rare" in result.output) == is_enlarged, result.output
        images.append(np.array(Image.open(tmp_path / "map.png")))
    rows, columns = np.nonzero((images[0] != images[1]).any(axis=2))
    rare_pixels = dataset.layout().positions[:N_RARE_CELLS] / 10
    distances = np.hypot(columns[:, None] - rare_pixels[:, 0], 300 - rows[:, None] - rare_pixels[:, 1])
    assert distances.min(axis=1).max() < 6  # only the markers differ
    assert (distances < 6).sum(axis=0).min() >= 10


def test_common_cells_are_not_enlarged(dataset):
    assert list_marked_cells(render_url(dataset.library, "explore", beside="none", colour="total", high=9)) == []


def test_small_selection_is_enlarged(dataset):
    selection = dataset.create_selection(np.arange(N_CELLS) // 100 == 5).fingerprint
    output = render_url(dataset.library, "explore", beside="none", selection=selection)
    assert list_marked_cells(output) == list(range(500, 600))


def test_rare_group_leads_the_legend_and_is_in_the_exported_one(dataset):
    output = render_url(dataset.library, "explore", beside="none")
    entries = [button for button in output.find_elements(Button) if button.action == "select-group"]
    assert (len(entries), entries[0].label) == (N_TYPES, RARE_TYPE)
    selection = select_group(output.context, entries[0].argument).changes["selection"]
    assert dataset.get_selection(selection).mask.sum() == N_RARE_CELLS
    assert build_key_traces(output.maps["tissue"].spec.encoding)[-1]["name"] == RARE_TYPE


def test_limits_of_a_rare_gene_do_not_depend_on_the_sample():
    values = np.zeros(1_000_000, np.float32)
    values[1:181:6] = 40  # between the sampled cells
    assert compute_default_limits(values) == (0, 40)


def test_first_page_of_groups_has_the_rare_one_and_all_pages_have_every_group(dataset):
    sizes = dataset.get_labels().sizes
    pages = [
        add_plotted_groups_control(create_context(dataset.library, "genes", plotted=number), sizes)
        for number in range(1, 6)
    ]
    assert {N_TYPES - 1, sizes.argmax()} <= set(pages[0].indices)
    assert pages[0].note == "Of 150 types, the 35 largest and 1 rarest are shown."
    assert sorted(np.concatenate([page.indices for page in pages])) == list(range(N_TYPES))


def test_stacked_bars_retain_the_rare_type_and_their_total(dataset):
    labels = dataset.get_labels()
    fractions = pd.DataFrame([labels.sizes / N_CELLS], columns=labels.names)
    pooled, colours = pool_minor_types(fractions, assign_colours(labels.names), labels.sizes)
    assert list(pooled.columns[-2:]) == list(colours)[-2:] == [RARE_TYPE, f"{N_TYPES - MAX_STACKED_TYPES} other types"]
    assert pooled.sum(axis=1).item() == pytest.approx(1)


def test_default_sections_of_a_map_have_the_highlighted_type(library):
    sections = np.arange(800) // 100
    codes = {"section": sections, "condition": sections % 2, "cell_type": (sections == 5) & (np.arange(800) % 10 == 0)}
    columns = {name: pd.Categorical([f"{name} {code:d}" for code in values.tolist()]) for name, values in codes.items()}
    positions = np.random.default_rng(0).uniform(0, 100, (800, 2))
    roles = {"label": "cell_type", "section": "section", "condition": "condition"}
    library.add_dataset(build_imported_dataset(np.ones((800, 2), int), positions, columns, **roles), "study")
    grid = render_url(library, "colocalization", a="cell_type 1", b="cell_type 1").maps["tissue"].spec.grid
    assert [facet.section_index for facet in grid.facets] == [0, 5]
