"""Chosen colours: in figures, through edits, and in exports."""

import re

import numpy as np
import pytest
from PIL import Image

from nichelens.dashboard.maps.colormap import MISSING_INDEX, encode_groups
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import build_groups_from_codes
from nichelens.data.editing.colours import choose_colours, parse_colour
from nichelens.data.export.h5ad import write_h5ad
from nichelens.models.api import Workspace
from tests.compare.studies import simulate_study
from tests.forms.helpers import render_url, serialize_figures
from tests.server.clients import get_page_text


@pytest.mark.parametrize("text", ["#008080", "008080", " Teal ", "rgb(0, 128, 128)", "#008080FF"])
def test_colour_notations(text):
    assert parse_colour(text) == "#008080"


def test_colours_survive_edits_invalidate_nothing_and_are_undone_singly(atlas):
    atlas.analyze("niches", factors=3)
    results, labels = atlas.dataset.manifest.current_results, atlas.get_labels()
    labels.set_colours({"Left": "#010101"})
    labels.set_colours({"Right": "#020202"})
    assert atlas.dataset.manifest.current_results == results
    assert {"#010101", "#020202"} < set(get_column_colours(atlas.dataset, "niche").values())
    labels.rename({"Left": "Core"})
    labels.merge(["Middle"], "Right")
    assert get_column_colours(atlas.dataset) == {"Core": "#010101", "Right": "#020202"}
    atlas.undo(atlas.list_edits()["id"].iloc[-1])
    colours = get_column_colours(atlas.dataset, "lineage")
    assert (colours["Left"] != "#010101", colours["Right"]) == (True, "#020202")


def test_export_has_colours_of_imported_and_computed_columns(atlas, tmp_path):
    atlas.analyze("niches", factors=3)
    atlas.get_labels("niche").set_colours({atlas.dataset.get_labels("niche").names[1]: "#030303"})
    atlas.get_labels().set_colours({"Middle": "#010101"})
    adata = atlas.to_anndata()
    for column in "lineage", "niche", "sample":
        exported = dict(zip(adata.obs[column].cat.categories, adata.uns[f"{column}_colors"], strict=True))
        assert exported == get_column_colours(atlas.dataset, column)
    assert (adata.uns["lineage_colors"][1], adata.uns["niche_colors"][1]) == ("#010101", "#030303")
    write_h5ad(atlas.dataset, tmp_path / "tissue.h5ad")
    reimported = Workspace(atlas.library.directory, quiet=True).add(tmp_path / "tissue.h5ad", "again").dataset
    assert get_column_colours(reimported) == get_column_colours(atlas.dataset)


@pytest.mark.parametrize(
    ("page", "query"),
    [
        ("explore", {"beside": "none"}),
        ("colocalization", {}),
        ("niches", {"tab": "factors", "factors": 3}),
        ("genes", {"tab": "markers"}),
        ("compare", {"tab": "composition"}),
    ],
)
def test_no_figure_retains_replaced_colours(library, page, query):
    dataset = library.add_dataset(simulate_study(n_cells=60), "study")
    old_colours = set()
    for digit, column in enumerate([dataset.roles.label, dataset.roles.condition], 1):
        colours = get_column_colours(dataset, column)
        old_colours |= set(colours.values())
        choose_colours(dataset, column, {name: f"#0{digit}00{index:02}" for index, name in enumerate(colours)})
    output = render_url(library, page, **query)
    texts = [str(card.spec.encoding.palette) for card in output.maps.values()]
    texts.append(str(serialize_figures(output)))
    assert "#0100" in "".join(texts)
    # The first colour of the palette also marks decreases.
    assert [colour for colour in old_colours - {"#3b82c4"} if colour in "".join(texts)] == []


def test_thumbnail_and_rendered_map_have_chosen_colour(atlas, client, run_command, tmp_path):
    old_page = get_page_text(client, "datasets")
    atlas.get_labels().set_colours({"Left": "#102030"})
    old_image, new_image = (
        re.search(r"data:image[^\"]+", page)[0] for page in (old_page, get_page_text(client, "datasets"))
    )
    assert new_image != old_image
    run_command("render", "tissue", tmp_path / "map.png", "--bare", "--section", "s0")
    assert (np.asarray(Image.open(tmp_path / "map.png").convert("RGB")) == [16, 32, 48]).all(axis=2).any()


def test_map_approximates_colours_beyond_its_palette():
    colours = {str(index): f"#{index:02x}0000" for index in [*range(0, 256, 2), *range(1, 256, 2)]}
    encoding = encode_groups("Type", build_groups_from_codes(np.arange(256)), {**colours, "255": "#010000"})
    assert encoding.palette_indices.max() < MISSING_INDEX
    assert encoding.palette[encoding.palette_indices[255]] == "#010000"
    assert encoding.palette[encoding.palette_indices[200]] == "#780000"
