"""The simulated stains, outlines and transcripts of the demo."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import shapely

from nichelens.data.imaging.affine import transform_points
from nichelens.data.simulation.atlas import simulate_atlas
from nichelens.data.simulation.imaging import simulate_slide
from nichelens.models import demo

SECTION_INDEX = 9


@pytest.fixture(scope="module")
def atlas():
    return simulate_atlas(120, 5)


@pytest.fixture(scope="module")
def slide(atlas):
    return simulate_slide(atlas, SECTION_INDEX)


def read_polygons(outline_source):
    (batch,) = outline_source.read_batches()
    return shapely.polygons(np.split(batch.vertices, batch.offsets[1:-1]))


def test_transcripts_within_outlines_sum_to_raw_counts(atlas, slide):
    (batch,), cells = slide.source.transcripts.read_batches(), read_polygons(slide.source.outlines[0])
    transcripts, containing_cells = shapely.STRtree(cells).query(shapely.points(batch.x, batch.y), "within")
    cell_ids, gene_names = slide.source.read_cells().ids.to_numpy(False), atlas.tissue.genes["name"]
    counts = np.zeros((len(cells), len(gene_names)), int)
    np.add.at(counts, (containing_cells, np.searchsorted(gene_names, batch.genes.take(transcripts).to_pylist())), 1)
    np.testing.assert_array_equal(counts, atlas.tissue.values[atlas.tissue.cell_ids.get_indexer(cell_ids)].toarray())
    assert batch.cell_ids.take(transcripts).to_pylist() == cell_ids[containing_cells].tolist()
    assert batch.cell_ids.null_count == len(batch.x) - len(transcripts) > 100


def test_spilled_transcripts_lie_at_border_towards_their_origin(atlas, slide):
    (batch,), positions = slide.source.transcripts.read_batches(), atlas.tissue.positions @ [1, 1j]
    assigned, origins = slide.assigned_indices, slide.origin_indices
    is_own, is_spilled = (
        (assigned == origins) & (assigned >= 0),
        (assigned != origins) & (assigned >= 0) & (origins >= 0),
    )
    offsets = batch.x + 1j * batch.y - positions[assigned]
    angles = np.angle(offsets[is_spilled] / (positions[origins] - positions[assigned])[is_spilled], deg=True)
    assert np.median(np.abs(angles)) < 30  # random directions would give 90
    polygon_indices = assigned[assigned >= 0] - assigned[assigned >= 0].min()
    outlines = shapely.boundary(read_polygons(slide.source.outlines[0]))[polygon_indices]
    depths = shapely.distance(outlines, shapely.points(batch.x, batch.y)[assigned >= 0])
    assert np.median(depths[is_spilled[assigned >= 0]]) < 0.5 * np.median(depths[is_own[assigned >= 0]])


def test_stains_are_registered_to_outlines(slide):
    (image,), (cells, nuclei) = slide.source.images, map(read_polygons, slide.source.outlines)
    assert shapely.contains(cells, nuclei).mean() > 0.99
    dapi, membrane, _ = np.moveaxis(image.parts[0].pixels.astype(float), 2, 0)
    rows, columns = np.indices(dapi.shape).reshape(2, -1)
    x, y = transform_points(image.transform, np.column_stack([columns, rows]) + 0.5).T
    is_nuclear = shapely.contains_xy(shapely.union_all(nuclei), x, y).reshape(dapi.shape)
    shifts = [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]
    assert np.argmax([np.roll(dapi, shift, (0, 1))[is_nuclear].mean() for shift in shifts]) == 0
    is_border = shapely.contains_xy(shapely.union_all(cells).boundary.buffer(0.4), x, y).reshape(dapi.shape)
    assert membrane[is_border].mean() > 3 * membrane[is_nuclear].mean()


def test_existing_demo_gets_only_missing_sections(library, atlas, monkeypatch):
    def attach_and_count(source_atlas):
        return len(demo.add_demo(library, source_atlas, with_imaging=True)[0].manifest.attachments)

    demo.add_demo(library, atlas)
    assert attach_and_count(replace(atlas, tissue=replace(atlas.tissue, values=2 * atlas.tissue.values))) == 0
    monkeypatch.setattr(demo, "N_SECTIONS", 1)
    assert attach_and_count(atlas) == 4
    first_attachments = library.dataset(demo.SPATIAL_DATASET_NAME).manifest.attachments

    thread_class = Mock()
    for name, value in ("N_SECTIONS", 2), ("simulate_atlas", lambda: atlas), ("submit_task", Mock()):
        monkeypatch.setattr(demo, name, value)
    monkeypatch.setattr(demo, "threading", Mock(Thread=thread_class))
    assert demo.start_demo(library).manifest.attachments == first_attachments
    thread_class.call_args.kwargs["target"]()
    attachments = library.dataset(demo.SPATIAL_DATASET_NAME).manifest.attachments
    assert (len(attachments), attachments[:4]) == (8, first_attachments)
