"""The placement of a single image file, from a matrix, a table of landmarks or a pixel size."""

import math
import re
from pathlib import Path

import numpy as np
import shapely

from nichelens.data.core.arrays import open_arrays
from nichelens.data.core.dataset import Dataset
from nichelens.data.imaging.affine import build_affine, compute_scale, decode_affine, transform_bounds, transform_points
from nichelens.data.imaging.images.headers import ImageHeader
from nichelens.data.imaging.landmarks import fit_landmarks
from nichelens.data.imaging.placement import list_overlapping_attachments
from nichelens.data.imaging.registration import find_file_transform
from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.positions import XENIUM_PIXEL_UM
from nichelens.data.readers.common.type_conversion import parse_numeric_column
from nichelens.data.readers.imaging.standalone import read_alignment_matrix
from nichelens.data.readers.tables.table_reader import read_table
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.progress import Progress
from nichelens.models.jobs.attach_options import AttachOptions

EXPLORER_MATRIX_PATTERN = re.compile("imagealignment|alignment_files", re.IGNORECASE)
MERSCOPE_MATRIX_PATTERN = re.compile("micron_to_mosaic", re.IGNORECASE)  # this matrix maps µm to pixels
OTHER_INSTRUMENT_PATTERN = re.compile("MERSCOPE|CosMx|Visium|Stereo")
LANDMARK_COLUMNS = ("image_x", "image_y", "tissue_x", "tissue_y")
KEYPOINT_COLUMNS = ("alignmentX", "alignmentY", "fixedX", "fixedY")  # Xenium Explorer's, in the same order
MAX_PIXEL_SIZE_RATIO = 1.5
MIN_OVERLAP_RATIO = 0.5  # of the intersection to the union of an image's and the cells' bounding boxes


def find_image_transform(
    dataset: Dataset, cells: np.ndarray, header: ImageHeader, options: AttachOptions, progress: Progress
) -> np.ndarray | None:
    """Return the matrix from the image's pixels to the imported positions, or None if `options` give no alignment.

    Raise NichelensError if the aligned image covers none of the imported `cells`.
    """
    positions = open_arrays(dataset.directory).positions[cells, :2]
    from_pixel_size = build_affine(options.pixel_size / dataset.position_scale) if options.pixel_size else None
    from_instrument = _find_instrument_transform(dataset, cells)
    from_morphology = from_instrument @ build_affine(XENIUM_PIXEL_UM)
    if options.landmarks:
        transform = _fit_landmark_file(dataset, options.alignment_paths[0], from_morphology, progress)
    elif options.matrix or options.matrix_rows:
        path = Path(options.matrix or "").expanduser()
        matrix = _validate_matrix(np.array(options.matrix_rows)) if options.matrix_rows else read_alignment_matrix(path)
        if from_pixel_size is not None:
            transform = from_pixel_size @ matrix
        elif MERSCOPE_MATRIX_PATTERN.search(path.name):
            transform = from_instrument @ np.linalg.inv(matrix)
        elif options.matrix and _is_explorer_matrix(dataset, path, matrix, from_morphology, header, positions):
            progress.log_message(f"The matrix is read as Xenium Explorer's, with pixels of {XENIUM_PIXEL_UM} µm.")
            transform = from_morphology @ matrix
        else:
            transform = _require_file_transform(dataset) @ matrix
    elif from_pixel_size is not None:
        transform = from_pixel_size
    else:
        return None
    pixels = transform_points(np.linalg.inv(transform), positions)
    if not ((pixels >= 0) & (pixels <= (header.width, header.height))).all(axis=1).any():
        raise NichelensError(
            "With this alignment, no cell lies on the image. Check that it maps the image's pixels to the positions "
            "of this section, or attach the image without it and align it by landmarks."
        )
    return transform


def _validate_matrix(rows: np.ndarray) -> np.ndarray:
    matrix = np.vstack([rows[:2], [0, 0, 1]])
    if (
        len(rows) not in (2, 3)
        or not np.allclose(rows, matrix[: len(rows)])
        or not 0 < compute_scale(matrix) < math.inf
    ):
        raise NichelensError("matrix must be invertible, with 2 rows, or with 3 of which the last is 0, 0, 1.")
    return matrix


def _require_file_transform(dataset: Dataset) -> np.ndarray:
    if (transform := find_file_transform(dataset)) is None:
        raise NichelensError(
            f"The sections of {dataset.name} were imported at different scales, so the unit of the matrix is unknown. "
            "Give its size in µm with --pixel-size."
        )
    return transform


def _find_instrument_transform(dataset: Dataset, cells: np.ndarray) -> np.ndarray:
    """Return the transform from the instrument's µm to the imported positions, which may have been moved."""
    if attachments := list_overlapping_attachments(dataset, cells, "cell outlines", "nucleus outlines", "transcripts"):
        return decode_affine(attachments[0].transform)
    return np.eye(3) if (transform := find_file_transform(dataset)) is None else transform


def _is_explorer_matrix(
    dataset: Dataset,
    path: Path,
    matrix: np.ndarray,
    from_morphology: np.ndarray,
    header: ImageHeader,
    positions: np.ndarray,
) -> bool:
    """Return whether the matrix maps to Xenium's morphology pixels rather than to the imported file's coordinates."""
    if EXPLORER_MATRIX_PATTERN.search(f"{path.parent.name}/{path.name}"):
        return True
    is_xenium, from_file = "Xenium" in dataset.manifest.source_format, find_file_transform(dataset)
    if not is_xenium and OTHER_INSTRUMENT_PATTERN.search(dataset.manifest.source_format):
        return False
    if header.pixel_size_um and (is_xenium or dataset.manifest.um_per_file_unit == 1):
        errors = [abs(math.log(compute_scale(matrix) * unit / header.pixel_size_um)) for unit in (1, XENIUM_PIXEL_UM)]
        if min(errors) < math.log(MAX_PIXEL_SIZE_RATIO):
            return errors[1] < errors[0]
    # The format decides, unless the image matches the extent of the cells under the other reading.
    if (other_transform := from_file if is_xenium else from_morphology) is None:
        return is_xenium
    image_box = shapely.box(*transform_bounds(other_transform @ matrix, (0, 0, header.width, header.height)))
    cell_box = shapely.box(*np.nanmin(positions, axis=0), *np.nanmax(positions, axis=0))
    return is_xenium != (image_box.intersection(cell_box).area > MIN_OVERLAP_RATIO * image_box.union(cell_box).area)


def _fit_landmark_file(dataset: Dataset, path: Path, from_morphology: np.ndarray, progress: Progress) -> np.ndarray:
    table = read_table(path, expected=(*LANDMARK_COLUMNS, *KEYPOINT_COLUMNS)).dropna(how="all")
    keypoint_transform = build_affine(dataset.position_scale) @ from_morphology
    for names, to_tissue in (LANDMARK_COLUMNS, np.eye(3)), (KEYPOINT_COLUMNS, keypoint_transform):
        columns = list(filter(None, (find_column(table, name) for name in names)))
        if len(columns) == len(names):
            points = np.column_stack([parse_numeric_column(table, column) for column in columns])
            fit = fit_landmarks(points[:, :2], transform_points(to_tissue, points[:, 2:]))
            progress.log_message(fit.describe(dataset.manifest.unit))
            return build_affine(1 / dataset.position_scale) @ fit.transform
    raise NichelensError(
        f"{path.name} needs the columns {format_choices(LANDMARK_COLUMNS)}, with one row per landmark. It has "
        f"{format_choices(table)}."
    )
