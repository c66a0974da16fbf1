"""Small Xenium directories with an image, outlines and transcripts, for the tests of attaching."""

import json

import numpy as np
import pandas as pd
import tifffile

from nichelens.data.imaging.affine import transform_points
from nichelens.data.imaging.images.store import open_image
from nichelens.data.imaging.placement import list_placements
from tests.readers.builders import CELL_IDS, GENES, XY, write_xenium

PIXEL_UM = 0.5
SQUARE = np.array([[-2, -2], [2, -2], [2, 2], [-2, 2]])


def draw_cells(brightness, positions=XY):
    """Return an image that is zero, except for the pixel at each cell."""
    pixels = np.zeros((420, 820), np.uint8)
    columns, rows = (positions / PIXEL_UM).astype(int).T
    pixels[rows, columns] = brightness
    return pixels


def write_slide(directory, brightness=200):
    """Write Xenium output whose cells have the same ids and positions on every slide."""
    write_xenium(directory)
    (directory / "experiment.xenium").write_text(json.dumps({"pixel_size": PIXEL_UM}))
    tifffile.imwrite(
        directory / "morphology_focus.ome.tif", draw_cells(brightness), tile=(256, 256), compression="zlib"
    )
    x, y = (XY[:, None] + SQUARE).reshape(-1, 2).T
    outlines = pd.DataFrame({"cell_id": np.repeat(CELL_IDS, len(SQUARE)), "vertex_x": x, "vertex_y": y})
    outlines.to_parquet(directory / "cell_boundaries.parquet")
    transcripts = {"cell_id": CELL_IDS, "feature_name": GENES[0], "x_location": XY[:, 0], "y_location": XY[:, 1]}
    pd.DataFrame(transcripts).to_parquet(directory / "transcripts.parquet")
    return directory


def read_pixels_under_cells(dataset, name="Morphology"):
    """Return the value of the image `name` at each cell, or 0 if the cell's section has no such image."""
    values, positions = np.zeros(dataset.n_cells, int), dataset.layout().positions
    for placement in list_placements(dataset, "image"):
        if placement.attachment.name == name:
            is_covered = np.isin(dataset.sections.codes, list(placement.section_indices))
            columns, rows = (transform_points(np.linalg.inv(placement.transform), positions[is_covered]) + 1e-6).T
            values[is_covered] = open_image(placement.directory).read_region(0, 0)[
                0, rows.astype(int), columns.astype(int)
            ]
    return values
