"""The cell inspector and the gallery of the Explore page."""

import shutil

import numpy as np
import pyarrow as pa
import pytest

from nichelens.dashboard.components.double_positives import show_double_positives
from nichelens.dashboard.framework.elements import Button, Notice
from nichelens.dashboard.maps.layers import LineLayer, TranscriptLayer
from nichelens.dashboard.pages.present.panels import build_panel
from nichelens.dashboard.printing.composition import compose_page
from nichelens.dashboard.printing.drawing import Raster
from nichelens.data.editing.attachments import attach_source
from nichelens.data.editing.orientation import orient_sections
from nichelens.data.figure_layouts import FigureFormat
from nichelens.data.imaging.sources import ImagingSource, SourceCells, TranscriptBatch, TranscriptSource
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.simulation.atlas import simulate_atlas
from nichelens.data.simulation.imaging import simulate_slide
from nichelens.models.api import Workspace
from nichelens.models.resolvi.inspection import inspect_cell
from tests.browser import run_server
from tests.builders import build_imported_dataset
from tests.figures.helpers import list_items, list_layout_faults
from tests.forms.helpers import create_context, render_url


@pytest.fixture(scope="module")
def study(release_directory, tmp_path_factory):
    """A library with the denoised "Tissue" and with "Cortex", whose second section has imaging and is rotated."""
    directory = tmp_path_factory.mktemp("cells") / "library"
    library = Library(
        shutil.copytree(release_directory / "library", directory, ignore=shutil.ignore_patterns("accounts"))
    )
    atlas = simulate_atlas(80, 5)
    cortex = attach_source(library.add_dataset(atlas.tissue, "Cortex"), simulate_slide(atlas, 1).source)
    orient_sections(cortex, "measured", [cortex.sections.names[1]], flip=True, degrees=30)
    Workspace(library.directory, quiet=True)["Cortex"].filter(min_counts=80)
    return library


def select_imaged_cells(library):
    dataset = library.dataset("Cortex")
    return dataset.create_selection(dataset.sections.codes == 1)


def render_gallery(library, dataset="Cortex", **query):
    return render_url(library, "explore", dataset=dataset, tab="gallery", **query).figures["gallery"]


def render_maps(library, dataset, cell_id, **query):
    return render_url(library, "explore", dataset=dataset, beside="none", **{"cell-id": cell_id}, **query)


def test_crops_are_registered_to_image_after_filter_and_rotation(study):
    query = {"selection": select_imaged_cells(study).fingerprint, "channels": "Membrane", "cell-style": "hidden"}
    sheet = render_gallery(study, **query).sheet
    assert study.dataset("Cortex").pass_mask is not None
    for crop in sheet.crops[:6]:
        pixels, outline = np.asarray(sheet.rasterize_crop(crop, 168, 1, "light").convert("L")), crop.lines[0].points
        assert np.abs(outline.mean(axis=0) - 0.5).max() < 0.08
        offsets = [(0, 0), (7, 0), (-7, 0), (0, 7), (0, -7)]
        brightnesses = [pixels[*(168 * outline + offset).astype(int).T[::-1]].mean() for offset in offsets]
        assert np.argmax(brightnesses) == 0


def test_random_pages_partition_selection_and_depend_on_seed(study):
    dataset, selection = study.dataset("Cortex"), select_imaged_cells(study)

    def list_cells(**query):
        return render_gallery(study, selection=selection.fingerprint, **{"per-page": "48"}, **query).sheet.table["cell"]

    expected_ids = dataset.cell_ids[selection.mask].tolist()
    assert 48 < len(expected_ids) <= 96
    assert sorted([*list_cells(), *list_cells(**{"gallery-page": 99})]) == sorted(expected_ids)
    assert list_cells().tolist() == list_cells(seed=0).tolist() != list_cells(seed=1).tolist()


def test_sorted_gallery_exports_counts_of_its_captions(study):
    dataset = study.dataset("Tissue")
    output = render_url(study, "explore", dataset="Tissue", tab="gallery", genes="Gene0", order="removed:Gene0")
    panel = build_panel(output.context, output.figures["gallery"])
    raw, corrected = (dataset.get_layer(name).get_gene_values(0) for name in ("raw", "corrected"))
    table, expected_indices = panel.chart.tabulate(), np.argsort(corrected - raw)[:24]
    assert table["cell"].tolist() == dataset.cell_ids[expected_indices].tolist()
    np.testing.assert_array_equal(
        table[["Gene0 raw", "Gene0 corrected"]].T, [raw[expected_indices], corrected[expected_indices]]
    )
    page = compose_page([panel], FigureFormat())
    assert len(list_items(page, Raster)) == 24
    assert list_layout_faults(page) == []
    caption = f"Gene0 {raw[expected_indices[0]]:g} → {corrected[expected_indices[0]]:.1f}"
    assert caption in " ".join(run.text for run in page.drawing.iter_texts())


@pytest.mark.parametrize("query", [{"crop-size": 0}, {"crop-size": 1e9}, {"seed": -1}])
def test_invalid_gallery_setting_gets_message(study, query):
    assert "must be" in render_url(study, "explore", dataset="Tissue", tab="gallery", **query).empty_state_text


def test_double_positives_open_with_their_transcripts(study):
    dataset, context = study.dataset("Cortex"), create_context(study, "train", dataset="Cortex")
    response = show_double_positives(context, {"dataset": dataset.id, "genes": ["Gfap", "Snap25"], "rule": "detected"})
    counts = dataset.sparse_layer().by_cell[:, [dataset.get_gene_index(name) for name in ("Gfap", "Snap25")]].toarray()
    np.testing.assert_array_equal(
        dataset.get_selection(response.redirect.get_text("selection")).mask, counts.all(axis=1)
    )
    sheet = render_url(study, response.redirect.page, **response.redirect.query).figures["gallery"].sheet
    (layer,) = (layer for layer in sheet.spec.layers if isinstance(layer, TranscriptLayer))
    assert dataset.genes["name"][list(layer.gene_colours)].tolist() == ["Gfap", "Snap25"]
    assert sheet.table[["Gfap raw", "Snap25 raw"]].min(axis=None) >= 1


def test_genes_without_double_positives_get_message(library):
    dataset = library.add_dataset(build_imported_dataset(np.eye(3, dtype=int), np.eye(3)[:, :2]), "Disjoint")
    request = {"dataset": dataset.id, "genes": dataset.genes["name"][:2].tolist(), "rule": "mixture"}
    with pytest.raises(NichelensError, match="There is no cell"):
        show_double_positives(create_context(library, "explore"), request)


def test_link_names_same_cell_under_filter_and_offers_denoising(study):
    dataset = study.dataset("Cortex")
    imported_index = dataset.pass_mask.indices[-1]
    output = render_maps(study, "Cortex", dataset.unfiltered.cell_ids[imported_index])
    assert (
        output.tables["cell-genes"].rows["raw"].sum() == dataset.unfiltered.sparse_layer().cell_totals[imported_index]
    )
    assert "Denoise" in [button.label for button in output.find_elements(Button)]

    output = render_maps(study, "Cortex", dataset.unfiltered.cell_ids[dataset.pass_mask.is_passing.argmin()])
    assert "cell" not in output.figures
    assert "excludes the cell" in output.find_elements(Notice)[0].children[0]


def test_inspector_shows_probabilities_and_arrows_from_donors(release_library):
    dataset = release_library.dataset("Tissue")
    cells = SourceCells(pa.array(dataset.cell_ids.tolist()), dataset.layout().positions)
    batch = TranscriptBatch(*cells.positions.T, pa.array(["Gene0"] * dataset.n_cells), cells.ids)
    attach_source(
        dataset, ImagingSource("Test", None, lambda: cells, transcripts=TranscriptSource(lambda: iter([batch]), 300))
    )
    cell_index = int(np.nanargmax(dataset.get_column("resolvi_diffusion").numeric_values))
    output = render_maps(release_library, "Tissue", dataset.cell_ids[cell_index])
    (layer,) = (layer for layer in output.figures["cell"].sheet.spec.layers if isinstance(layer, TranscriptLayer))
    assert layer.correction
    assert layer.gene_colours is None
    arrows = [layer for layer in output.maps["tissue"].spec.layers if isinstance(layer, LineLayer)]
    donor_indices = inspect_cell(dataset, cell_index).neighbours.index[: len(arrows)]
    assert arrows
    np.testing.assert_array_equal([arrow.positions[0] for arrow in arrows], cells.positions[donor_indices])


def test_clicks_lead_from_gallery_to_cell_and_to_its_neighbour(study, visit):
    dataset = study.dataset("Tissue")
    first_id = render_gallery(study, "Tissue", order="column:resolvi_diffusion").sheet.table["cell"][0]
    cell_index = dataset.cell_ids.get_loc(first_id)
    with run_server(study) as url:
        session = visit(url).open_page("explore", dataset="Tissue", tab="gallery", order="column:resolvi_diffusion")
        session.page.mouse.click(*session.to_page_coordinates("gallery", 60, 50))
        assert session.wait_until_idle().query["cell-id"] == first_id
        assert "centre" not in session.query

        session.page.locator(".donor").first.click()
        assert (
            session.wait_until_idle().query["cell-id"] == inspect_cell(dataset, cell_index).neighbours["cell"].iloc[0]
        )

        left, right, bottom, top = session.read_map("tissue")["viewport"]  # it is still centred on the first cell
        session.page.mouse.click(*session.to_page_coordinates("tissue", (left + right) / 2, (bottom + top) / 2))
        session.page.locator("#cell-title", has_text=f"{first_id} ·").wait_for()
        assert not session.click_button("Close the cell").page.locator("#inspector").is_visible()
