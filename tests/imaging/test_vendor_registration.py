"""Each vendor's image, outlines and transcripts are drawn within one image pixel of their cells, end to end."""

from functools import partial

import numpy as np
import pytest

from nichelens.dashboard.maps.layers import BoundaryLayer, ChannelStyle, ImageLayer, TranscriptLayer
from nichelens.dashboard.maps.rasterization import rasterize_layer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.data.editing.orientation import orient_sections
from nichelens.data.editing.units import change_position_scale
from nichelens.data.imaging.placement import list_placements
from nichelens.models.api import Workspace
from tests.imaging import vendor_builders as builders
from tests.imaging.spatialdata_builders import write_spatialdata
from tests.readers.builders import write_anndata

SLIDES = [builders.plant_slide(seed) for seed in range(2)]
PROBED_CELLS = 5, 10, 17, 18  # one in each CosMx field, and none at the edge, where a grid clips the image
WINDOW_RADIUS_PX = 12  # of the image, in which a cell has no neighbour
MAX_ERROR_PX = 0.4  # below 0.5, so that confusing a pixel's corner with its centre fails too
ALL_KINDS = {"image", "cell outlines", "nucleus outlines", "transcripts"}
WITHOUT_NUCLEI = ALL_KINDS - {"nucleus outlines"}


def write_directories(write, directory, **options):
    return [write(directory / f"slide{index}", slide, **options) for index, slide in enumerate(SLIDES)]


def write_xenium_with_he(directory, slide):
    builders.write_rotated_image(directory, slide)
    return builders.write_xenium(directory, slide)


def write_store(directory, **options):
    return [write_spatialdata(directory / "tissue.zarr", SLIDES, **options)]


# The function that writes both slides and returns the paths to add, and the kinds of attachment that they must give.
LAYOUTS = {
    "xenium": (partial(write_directories, write_xenium_with_he), ALL_KINDS),
    "merscope": (partial(write_directories, builders.write_merscope), WITHOUT_NUCLEI),
    "merscope-early": (partial(write_directories, builders.write_merscope, is_early=True), WITHOUT_NUCLEI),
    **{
        f"cosmx-{name}": (partial(write_directories, builders.write_cosmx, convention=name), WITHOUT_NUCLEI)
        for name in ("early", "atomx", "mirrored")
    },
    "visium": (partial(write_directories, builders.write_visium), {"image"}),
    "visium-hd-bins": (partial(write_directories, builders.write_visium, kind="bins"), {"image"}),
    "visium-hd-cells": (partial(write_directories, builders.write_visium, kind="cells"), ALL_KINDS - {"transcripts"}),
    "spatialdata-v3-shapes": (write_store, ALL_KINDS),
    "spatialdata-v2-labels": (partial(write_store, zarr_format=2, uses_labels=True), WITHOUT_NUCLEI),
    "h5ad": (lambda directory: [write_anndata(builders.build_anndata(SLIDES), directory)], {"image"}),
}


def list_layers(dataset):
    """Return a layer for each image name and for each other kind of attachment."""
    images = list_placements(dataset, "image")
    layers = {
        name: ImageLayer(
            tuple(placement for placement in images if placement.attachment.name == name),
            (ChannelStyle("DAPI", "#ffffff", (0, 255)),),
        )
        for name in {placement.attachment.name for placement in images}
    }
    for kind in "cell outlines", "nucleus outlines":
        if placements := tuple(list_placements(dataset, kind)):
            layers[kind] = BoundaryLayer(placements, None, "#ffffff")
    if placements := tuple(list_placements(dataset, "transcripts")):
        layers["transcripts"] = TranscriptLayer(placements, {0: "#ffffff"})
    return layers


def measure_errors(dataset):
    """Return, for each layer, the largest distance in image pixels between a cell and what is drawn around it."""
    grid, layers = MapSpec.from_layout("", dataset, []).grid, list_layers(dataset)
    assert len(grid.facets) == len(SLIDES)
    points = np.column_stack([grid.x, grid.y])[np.argsort(grid.cell_indices)].reshape(len(SLIDES), -1, 2).astype(float)
    errors, size = dict.fromkeys(layers, 0.0), 8 * WINDOW_RADIUS_PX
    for slide, slide_points in zip(SLIDES, points, strict=True):
        units_per_px = np.hypot(*(slide_points[-1] - slide_points[0])) / np.hypot(
            *(slide.centres[-1] - slide.centres[0])
        )
        for x, y in slide_points[list(PROBED_CELLS)]:
            radius = WINDOW_RADIUS_PX * units_per_px
            window = RasterWindow((x - radius, x + radius, y - radius, y + radius), size, size)
            for name, layer in layers.items():
                pixels = np.asarray(rasterize_layer(grid, layer, window).convert("RGBA"), float)
                weights = pixels[..., 0] * pixels[..., 3]
                assert weights.max() > 255 * 50, f"nothing of {name} is drawn"
                offsets = (np.indices(weights.shape) + 0.5 - size / 2) * 2 * WINDOW_RADIUS_PX / size
                errors[name] = max(errors[name], np.hypot(*(offsets * weights).sum(axis=(1, 2))) / weights.sum())
    return errors


def assert_registered(dataset):
    """Assert the registration in a grid of two sections, and again after a flip, rotations and a scale correction."""
    errors = measure_errors(dataset)
    assert max(errors.values()) < MAX_ERROR_PX, errors
    first_section, second_section = dataset.sections.names
    dataset = orient_sections(dataset, "measured", [first_section], flip=True)
    dataset = orient_sections(dataset, "measured", [first_section], degrees=37)
    dataset = orient_sections(dataset, "measured", [second_section], degrees=90)
    errors = measure_errors(change_position_scale(dataset, 1.7))
    assert max(errors.values()) < MAX_ERROR_PX, errors


@pytest.mark.parametrize("layout", LAYOUTS)
def test_import_registers_every_layer(layout, tmp_path):
    write, expected_kinds = LAYOUTS[layout]
    workspace = Workspace(tmp_path / "library", quiet=True)
    dataset = workspace.add(write(tmp_path), "tissue", um_per_unit=2 if "spatialdata" in layout else None).dataset
    kinds = [attachment.kind for attachment in dataset.manifest.attachments]
    assert {kind: kinds.count(kind) for kind in kinds} == {
        kind: 4 if (layout, kind) == ("xenium", "image") else 2 for kind in expected_kinds
    }
    assert_registered(dataset)


def test_alignment_matrix_registers_single_image(tmp_path):
    workspace = Workspace(tmp_path / "library", quiet=True)
    atlas = workspace.add(write_directories(builders.write_xenium, tmp_path), "tissue", skip="all")
    for section, slide in zip(atlas.dataset.sections.names, SLIDES, strict=True):
        image_path, matrix_path = builders.write_rotated_image(tmp_path / f"scan-{section}", slide)
        atlas.attach(image_path, section=section, matrix=matrix_path)
    assert len(atlas.dataset.manifest.attachments) == 2
    assert_registered(atlas.dataset)
