"""The choice of image, shapes and transcripts reaches every tissue map, and stays with links, pins and exports."""

import shutil

import numpy as np
import pytest

from nichelens.dashboard.api import save_figure
from nichelens.dashboard.components.tissue_controls import get_channel_parameters
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.maps import warm_up
from nichelens.dashboard.maps.layers import CellLayer, ImageLayer, LineLayer, TranscriptLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.tissue_layers import TissueStyle, apply_tissue_style
from nichelens.dashboard.pages.present.editing import create_pin
from nichelens.dashboard.pages.present.rendered_pin import RenderedPin
from nichelens.dashboard.style import BACKGROUND_COLOURS, TEXT_COLOURS
from nichelens.data.editing.attachments import attach_source
from nichelens.data.imaging.affine import build_affine
from nichelens.data.imaging.placement import list_attachments, list_placements
from nichelens.data.imaging.sources import ImagePart, ImageSource, ImagingSource
from nichelens.data.stories import StoryStore
from nichelens.models.api import Workspace
from tests.browser import run_server
from tests.forms.helpers import create_context, render_url
from tests.imaging.planted_tissue import add_planted_tissue, attach_planted_section

EXPLORE_QUERY = {"dataset": "tissue", "beside": "none"}
COLOUR_PARAMETER, LIMITS_PARAMETER = get_channel_parameters("Stains", "DAPI")


def get_spec(output):
    return output.maps["tissue"].spec


def list_layer_types(output):
    return [type(layer) for layer in get_spec(output).layers]


def pin_and_reopen(library, **query):
    """Pin Explore, and return a function that renders the pin as it then is."""
    create_pin(create_context(library, "explore", **EXPLORE_QUERY, **query), None)
    url_state = UrlState.from_pin_url(StoryStore(library).list_stories()[0].pins[0].url)
    return lambda: RenderedPin.from_url_state(create_context(library, "present"), url_state)


def test_pin_keeps_its_picture_when_attachments_are_added_later(library):
    dataset = add_planted_tissue(library)
    render_pin = pin_and_reopen(library)
    attach_planted_section(dataset, "left")
    assert list_layer_types(render_url(library, "explore", **EXPLORE_QUERY)) == [ImageLayer, CellLayer]
    (layer,) = get_spec(render_pin().output).layers
    assert layer.shapes is None


def test_pin_keeps_its_layers_states_its_contrast_and_reports_their_loss(library):
    dataset = attach_planted_section(add_planted_tissue(library), "left")
    render_pin = pin_and_reopen(library, transcripts="Ins", **{LIMITS_PARAMETER: ["10", "900"]})
    assert list_layer_types(render_pin().output) == [ImageLayer, CellLayer, TranscriptLayer]
    assert render_pin().problem is None
    assert "DAPI from 10 to 900" in render_pin().describe_methods()
    library.update_dataset(dataset, lambda latest: latest.with_manifest(attachments=()))
    assert "Stains" in render_pin().problem


def test_pinned_gallery_states_its_contrast_and_reports_a_damaged_image(library):
    dataset = attach_planted_section(add_planted_tissue(library), "left")
    render_pin = pin_and_reopen(library, tab="gallery", **{LIMITS_PARAMETER: ["10", "900"]})
    assert "DAPI from 10 to 900" in render_pin().describe_methods()
    shutil.rmtree(list_placements(dataset, "image")[0].directory)
    assert render_pin().problem.startswith("Cannot show the image")


def test_pin_follows_a_renamed_image_and_keeps_its_contrast(library):
    attach_planted_section(add_planted_tissue(library), "left")
    render_pin = pin_and_reopen(library, image="Stains", **{LIMITS_PARAMETER: ["10", "900"]})
    atlas = Workspace(library.directory, quiet=True)["tissue"]
    atlas.rename_image("Stains", "Second name")
    atlas.rename_image("Second name", "Third name")
    assert render_pin().problem is None
    assert "DAPI from 10 to 900" in render_pin().describe_methods()


@pytest.mark.parametrize(("gain", "is_shared"), [(2, True), (40, False)])
def test_sections_share_their_contrast_unless_their_scales_differ(library, gain, is_shared):
    attach_planted_section(attach_planted_section(add_planted_tissue(library), "left"), "right", gain=gain)
    limits = [
        get_spec(render_url(library, "explore", **EXPLORE_QUERY, section=section)).layers[0].channels[0].limits
        for section in ("left", "right")
    ]
    assert limits[0] == limits[1]
    assert all(limit % 1 == 0 for limit in limits[0] or ())  # a slider with whole steps rejects other values
    assert (limits[0] is not None) == is_shared


@pytest.mark.parametrize("kind", ["image", "cell outlines", "transcripts"])
def test_damaged_attachment_costs_only_its_own_layer(library, kind):
    dataset = attach_planted_section(add_planted_tissue(library), "left")
    shutil.rmtree(list_placements(dataset, kind)[0].directory)
    output = render_url(library, "explore", **EXPLORE_QUERY, transcripts="Ins")
    lost_type = {"image": ImageLayer, "transcripts": TranscriptLayer}.get(kind)
    assert list_layer_types(output) == [
        other for other in (ImageLayer, CellLayer, TranscriptLayer) if other is not lost_type
    ]
    (note,) = get_spec(output).notes
    assert note.startswith(f"Cannot show the {kind}")


def test_lines_in_the_text_colour_stay_visible_on_fluorescence(library):
    dataset = attach_planted_section(add_planted_tissue(library), "left")
    lines = [LineLayer(np.eye(2), 0, colour=colour) for colour in (TEXT_COLOURS["light"], "#ff0000")]
    spec = apply_tissue_style(MapSpec.from_layout("", dataset, lines), TissueStyle(image_name="Stains"))
    assert [layer.colour for layer in spec.layers[2::2]] == [TEXT_COLOURS["dark"], "#ff0000"]
    casing, line = spec.layers[1:3]
    assert casing.colour == BACKGROUND_COLOURS["dark"]
    assert casing.width_px > line.width_px


def test_default_image_is_one_that_shows_nuclei(library):
    dataset = add_planted_tissue(library)
    pixels = np.random.default_rng(0).integers(1, 255, (120, 160, 1), np.uint8)
    images = [ImageSource(name, (ImagePart(pixels, (name,)),), build_affine(0.5)) for name in ("CD3", "Hoechst")]
    dataset = attach_source(dataset, ImagingSource("Planted", None, None, images=tuple(images)), section="left")
    assert get_spec(render_url(library, "explore", **EXPLORE_QUERY)).layers[0].channels[0].name == "Hoechst"


def test_cells_without_outlines_are_rings_over_an_image_and_hidden_cells_can_be_shown_again(library):
    dataset = attach_planted_section(add_planted_tissue(library), "left")
    images = tuple(list_attachments(dataset, "image"))
    library.update_dataset(dataset, lambda latest: latest.with_manifest(attachments=images))
    for query, is_hollow in ({}, True), ({"cell-style": "dots"}, False), ({"image": ""}, False):
        assert get_spec(render_url(library, "explore", **EXPLORE_QUERY, **query)).layers[-1].is_hollow == is_hollow
    card = render_url(library, "explore", **EXPLORE_QUERY, **{"cell-style": "hidden"}).maps["tissue"]
    assert {"cell-style": None} in [getattr(tool, "changes", None) for tool in card.tools]


def test_warm_up_draws_each_kind_of_layer_and_skips_a_damaged_store(library, monkeypatch):
    dataset = attach_planted_section(add_planted_tissue(library), "left")
    layer_types = set()
    monkeypatch.setattr(warm_up, "rasterize_layer", lambda grid, layer, window: layer_types.add(type(layer)))
    warm_up.warm_up_rasterizer(library)
    assert layer_types == {ImageLayer, CellLayer, TranscriptLayer}
    shutil.rmtree(list_placements(dataset, "image")[0].directory)
    layer_types.clear()
    warm_up.warm_up_rasterizer(library)
    assert layer_types == {CellLayer, TranscriptLayer}


def test_exported_legend_names_channels_outlines_and_transcripts(library, tmp_path):
    attach_planted_section(add_planted_tissue(library), "left")
    link = "explore?beside=none&channels=DAPI&channels=<b>Membrane</b>&plain-outlines=cells&transcripts=Gcg"
    save_figure(Workspace(library.directory)["tissue"], link, tmp_path / "map.svg")
    svg = (tmp_path / "map.svg").read_text()
    for text in "DAPI", "&lt;b&gt;Membrane&lt;/b&gt;", "Cell outlines", "Gcg transcripts":
        assert f">{text}<" in svg


def test_controls_change_the_picture_and_follow_to_another_page(library, visit):
    attach_planted_section(add_planted_tissue(library), "left")
    with run_server(library) as url:
        session = visit(url).open_page("explore", **EXPLORE_QUERY, section="left")
        session.page.click("#tissue-section summary")
        session.choose_option("cell-style", "Hidden").select_options("channels", "<b>Membrane</b>")
        session.get_control(COLOUR_PARAMETER).fill("#00ff00")
        session.wait_until_idle()
        upper_limit = session.get_control(LIMITS_PARAMETER).locator("input").last
        upper_limit.fill("500")
        upper_limit.blur()
        colours, counts = np.unique(
            session.wait_until_idle().read_map_pixels("tissue").reshape(-1, 4), axis=0, return_counts=True
        )
        is_saturated = (colours[:, 1] > 240) & (colours[:, [0, 2]].max(axis=1) < 16)
        is_opaque = colours[:, 3] == 255
        assert counts[is_saturated].sum() / counts[is_opaque].sum() == pytest.approx(6**2 / 20**2, rel=0.25)

        session.choose_option("cell-style", "Dots").click_button("Datasets").click_button("Quality control")
        assert (session.query[COLOUR_PARAMETER], session.query[LIMITS_PARAMETER]) == ("#00ff00", "500")
        assert "DAPI" in session.get_text(".tissue-legend")
