"""Checks of registration on real files, by properties of the tissue that no convention of the readers can produce."""

import numpy as np
import pandas as pd
import pytest
import shapely
from scipy import ndimage

from nichelens.data.imaging.affine import compute_scale, transform_points
from nichelens.data.imaging.images.pixel_readers import Region, create_chunk_cache
from nichelens.data.imaging.images.source_image import SourceImage
from nichelens.data.readers.imaging.cosmx_fields import read_field_frames
from tests.imaging.test_vendor_readers import find_source, read_rings, read_transcripts
from tests.readers.builders import read_paths

MAX_SHIFT_PX = 8


def read_channel(image, channel_index, points):
    """Return one channel around `points`, and their pixel coordinates in it. RGB gives darkness in the red channel."""
    source, pixels = SourceImage(image.name, image.parts), transform_points(np.linalg.inv(image.transform), points)
    (left, top), (right, bottom) = np.floor([pixels.min(axis=0) - 20, pixels.max(axis=0) + 20]).astype(int).tolist()
    region = source.bounds.intersect(Region(top, left, bottom, right))
    channel = source.read_bands([channel_index], region, create_chunk_cache(1 << 26))[0][0].astype(float)
    return -channel if source.is_rgb else channel, pixels - (region.left, region.top)


def find_best_shift(channel, pixels):
    """Return the shift in pixels at which the mean of `channel` at `pixels` is highest."""
    is_inside = ((pixels > MAX_SHIFT_PX + 1) & (pixels < np.array(channel.shape[::-1]) - MAX_SHIFT_PX - 1)).all(axis=1)
    pixels = pixels[is_inside][:: max(1, is_inside.sum() // 3000)]
    shifts = np.mgrid[-MAX_SHIFT_PX : MAX_SHIFT_PX + 1, -MAX_SHIFT_PX : MAX_SHIFT_PX + 1].reshape(2, -1).T
    means = [ndimage.map_coordinates(channel, (pixels + shift - 0.5).T[::-1], order=1).mean() for shift in shifts]
    return shifts[np.argmax(means)]


def sample_interiors(outlines, spacing):
    """Return points on a grid of this `spacing` within the first outlines."""
    points = []
    for _, ring in read_rings(outlines)[:400]:
        left, top, right, bottom = (polygon := shapely.Polygon(ring)).bounds
        grid = np.mgrid[left + spacing / 2 : right : spacing, top + spacing / 2 : bottom : spacing].reshape(2, -1).T
        points.append(grid[shapely.contains_xy(polygon, *grid.T)])
    return np.concatenate(points)


@pytest.mark.parametrize(
    ("name", "image_name"),
    [
        ("xenium_v3_tiny", "Morphology"),
        *(("xenium_sp_subset.zarr", name) for name in ("morphology_focus", "he_image")),
    ],
)
def test_nuclear_stain_within_outlines_peaks_at_zero_shift(shared_data, name, image_name):
    source = find_source(shared_data / "imaging" / name)
    image = next(image for image in source.images if image.name == image_name)
    points = sample_interiors(source.outlines[-1], compute_scale(image.transform))
    assert np.abs(find_best_shift(*read_channel(image, 0, points))).max() <= 1


@pytest.mark.parametrize(("name", "channel_index"), [("xenium_pancreas", 1), ("merscope_cellbound", 3)])
def test_membrane_stain_on_outlines_peaks_at_zero_shift(shared_data, name, channel_index):
    source = find_source(shared_data / "imaging" / name)
    vertices = np.concatenate([ring for _, ring in read_rings(source.outlines[0])])
    channel, pixels = read_channel(source.images[0], channel_index, vertices)
    assert np.abs(find_best_shift(channel - ndimage.gaussian_filter(channel, 8), pixels)).max() <= 1


def test_spatialdata_table_gets_unit_and_direction_of_its_shapes(shared_data):
    imported = read_paths(shared_data / "imaging/xenium_sp_subset.zarr")
    assert (imported.unit, imported.y_down, len(imported.genes)) == ("µm", True, 313)


def test_visium_spots_in_tissue_cover_stained_area(shared_data):
    directory = shared_data / "vendor/visium_v1"
    source = find_source(directory)
    channel, pixels = read_channel(source.images[0], 0, source.read_cells().positions)
    darkness = ndimage.map_coordinates(ndimage.gaussian_filter(channel, 2), (pixels - 0.5).T[::-1], order=1)
    is_in_tissue = pd.read_csv(directory / "spatial/tissue_positions_list.csv", header=None)[1]
    assert np.corrcoef(darkness, is_in_tissue)[0, 1] > 0.7


@pytest.mark.parametrize("name", ["imaging/xenium_v3_tiny", "vendor/cosmx_mouse_brain_quarter"])
def test_assigned_transcripts_lie_within_their_outlines(shared_data, name):
    source = find_source(shared_data / name)
    polygons = {cell_id: shapely.Polygon(ring) for cell_id, ring in read_rings(source.outlines[0])}
    table = read_transcripts(source).query("cell in @polygons")
    assert shapely.contains_xy(table["cell"].map(polygons), table["x"], table["y"]).mean() > 0.9


def test_xenium_transcripts_sum_to_count_matrix(shared_data):
    directory = shared_data / "imaging/xenium_v3_tiny"
    imported, table = read_paths(directory), read_transcripts(find_source(directory))
    counts = pd.crosstab(table["cell"], table["gene"]).reindex(imported.cell_ids, columns=imported.genes["name"])
    np.testing.assert_array_equal(counts.fillna(0), imported.values.toarray())


def test_early_cosmx_frames_match_positions_file_and_scan_order(shared_data):
    directory = shared_data / "imaging/cosmx_lung12_mini"
    frames = read_field_frames(directory / "Lung12_tx_file.csv.gz")
    np.testing.assert_allclose(
        frames.origins, pd.read_csv(directory / "Lung12_fov_positions_file.csv", index_col=0), atol=0.01
    )
    # The segmentation numbers cells from the top of the image.
    cells = find_source(directory).read_cells()
    fields, numbers = np.array([cell_id.split("_") for cell_id in cells.ids.to_pylist()], int).T
    rows = transform_points(np.linalg.inv(frames.build_image_transform(2, 3648)), cells.positions[fields == 2])[:, 1]
    assert (np.diff(rows[np.argsort(numbers[fields == 2])]) > 0).mean() > 0.7
