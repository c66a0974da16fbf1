"""Pins and links show the same cells after sections are flipped or rotated, and after groups are renamed."""

import json

import numpy as np
import pytest

from nichelens.dashboard.components.graphs import build_map
from nichelens.dashboard.framework.renamed_groups import find_renamed_value
from nichelens.data.editing.labelling import rename_groups
from nichelens.data.editing.orientation import orient_sections
from tests.builders import simulate_striped_tissue
from tests.forms.helpers import render_url


def get_visible_cells(output):
    card = output.maps["tissue"]
    view = json.loads(getattr(build_map(card, output.context.url_state), "data-view"))
    grid = card.spec.grid
    points = grid.find_points_in_viewport(view["viewport"])
    return set(grid.cell_indices[points].tolist())


def create_zoomed_query(library, section_index, **query):
    """Return the query of a map that is zoomed to a corner of a section."""
    query |= {"beside": "none"}
    grid = render_url(library, "explore", **query).maps["tissue"].spec.grid
    (facet,) = (facet for facet in grid.facets if facet.section_index == section_index)
    x, y = np.array([90, 80]) @ facet.rotation + facet.translation
    return query | {"zoom-tissue": f"{x - 50},{x + 50},{y - 30},{y + 30}", "zoom-tissue-of": grid.plane_id}


@pytest.mark.parametrize("query", [{}, {"section": "s1"}])
@pytest.mark.parametrize("seed", range(3))
def test_viewport_shows_same_cells_after_flips_and_right_angle_rotations(library, seed, query):
    dataset = library.add_dataset(simulate_striped_tissue(900, n_sections=3), "tissue")
    rng = np.random.default_rng(seed)

    def apply_random_orientation():
        sections = rng.choice(["s0", "s1", "s2"], rng.integers(1, 4), replace=False).tolist()
        orient_sections(dataset, "measured", sections, flip=bool(rng.integers(2)), degrees=90)

    for _ in range(seed):
        apply_random_orientation()
    query = create_zoomed_query(library, 1, **query)
    expected = get_visible_cells(render_url(library, "explore", **query))
    assert 5 < len(expected) < 40
    for _ in range(3):
        apply_random_orientation()
        assert get_visible_cells(render_url(library, "explore", **query)) == expected


def test_viewport_contains_its_cells_after_oblique_rotation(library):
    dataset = library.add_dataset(simulate_striped_tissue(900), "tissue")
    query = create_zoomed_query(library, 0)
    expected = get_visible_cells(render_url(library, "explore", **query))
    orient_sections(dataset, "measured", ["s0"], degrees=15)
    actual = get_visible_cells(render_url(library, "explore", **query))
    assert expected <= actual
    assert len(actual) < 2.5 * len(expected)


def test_viewport_survives_renaming_of_split_groups(library):
    dataset = library.add_dataset(simulate_striped_tissue(900), "tissue")
    dataset, column = rename_groups(dataset, "sample", {"s0": "Left"})
    query = create_zoomed_query(library, 1, split=column)
    expected = get_visible_cells(render_url(library, "explore", **query))
    dataset, _ = rename_groups(dataset, column, {"s1": "Right"})
    dataset, _ = rename_groups(dataset, column, {"Left": "Control"})
    orient_sections(dataset, "measured", ["s1"], flip=True)
    assert get_visible_cells(render_url(library, "explore", **query)) == expected


def test_viewport_of_one_section_is_not_applied_to_another(library):
    dataset = library.add_dataset(simulate_striped_tissue(300), "tissue")
    query = create_zoomed_query(library, 0, section="s0") | {"section": "s1"}
    assert len(get_visible_cells(render_url(library, "explore", **query))) == dataset.sections.sizes[1]


@pytest.mark.parametrize(
    ("page", "query", "figure", "expected"),
    [
        ("genes", {"type": "Type 2"}, "dots", "Top markers of Glia"),
        ("genes", {"tab": "de", "group": "Type 2", "reference": "Type 0"}, "violins", "by group"),
        ("colocalization", {"a": "Type 2", "b": "Type 0"}, "tissue", "Glia and Type 0"),
        ("colocalization", {"tab": "surroundings", "a": "Type 2"}, "samples", "Neighbours of Glia"),
    ],
)
def test_link_resolves_group_after_two_renames(library, page, query, figure, expected):
    dataset = library.add_dataset(simulate_striped_tissue(300), "tissue")
    dataset, column = rename_groups(dataset, "cell_type", {"Type 2": "Other"})
    rename_groups(dataset, column, {"Other": "Glia"})
    output = render_url(library, page, **query)
    assert expected in output.figures[figure].title
    assert output.context.controls.unmatched_values == {}
    assert output.context.controls.values.get("group", ["Glia"]) == ["Glia"]


def test_renamed_groups_are_resolved_within_longer_values(library):
    dataset = library.add_dataset(simulate_striped_tissue(300), "tissue")
    dataset, column = rename_groups(dataset, "cell_type", {"Type 1": "T"})
    dataset, _ = rename_groups(dataset, column, {"Type 2": "CD4 T"})
    dataset, _ = rename_groups(dataset, column, {"T": "NK"})
    choices = ["NK with CD4 T", "NK with Type 3", "Tcf7 in NK"]
    assert find_renamed_value(dataset, "Type 1 with Type 2", choices) == "NK with CD4 T"
    assert find_renamed_value(dataset, "T with CD4 T", choices) == "NK with CD4 T"
    assert find_renamed_value(dataset, "Tcf7 in T", choices) == "Tcf7 in NK"
    assert find_renamed_value(dataset, "Tcf7 in Type 0", choices) is None
