"""Recognition of the full-resolution image from which a preview was downsampled."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from nichelens.data.imaging.images.pixel_readers import Region, create_chunk_cache
from nichelens.data.imaging.images.source_image import SourceImage
from nichelens.data.imaging.sources import ImagePart
from nichelens.data.runtime.errors import NichelensError

MAX_SIZE_ERROR_PX = 1.5  # in the preview, whose size was rounded
MAX_CHUNK_BYTES = 1 << 31  # a JPEG or PNG file is one chunk
PATCH_SIDE_PX = 16  # in the preview
PATCH_COUNT = 12
MIN_CORRELATION = 0.7  # a neighbouring section, or a mirrored or shifted scan, has about 0


def is_original_image(path: Path, preview: np.ndarray, factor: float) -> bool:
    """Return whether the image at `path`, reduced by `factor`, has the size and the texture of the RGB `preview`."""
    try:
        image = SourceImage(path.name, [ImagePart(path)])
        size_error = np.abs(np.divide(image.bounds.shape, factor) - preview.shape[:2]).max()
        chunk_bytes = max(
            math.prod(placed.reader.chunk_shape or (1,)) * placed.reader.n_samples * placed.reader.dtype.itemsize
            for placed in image.placed_readers
        )
        is_comparable = (
            factor > 1 and image.is_rgb and size_error <= MAX_SIZE_ERROR_PX and chunk_bytes < MAX_CHUNK_BYTES
        )
        return is_comparable and _correlate_patches(image, preview, factor, chunk_bytes) >= MIN_CORRELATION
    except NichelensError:  # an unreadable file is no candidate
        return False


def _correlate_patches(image: SourceImage, preview: np.ndarray, factor: float, chunk_bytes: int) -> float:
    """Return the median correlation of the preview's most textured patches with the same areas of `image`."""
    # The last row and column are left out, because they may reach past the image.
    row_count, column_count = ((size - 2) // PATCH_SIDE_PX for size in preview.shape[:2])
    brightness = preview[: row_count * PATCH_SIDE_PX, : column_count * PATCH_SIDE_PX].mean(axis=2, dtype=np.float32)
    patches = brightness.reshape(row_count, PATCH_SIDE_PX, column_count, PATCH_SIDE_PX).swapaxes(1, 2)
    # Fiducials have more contrast than tissue, but lie elsewhere in each scan too.
    indices = np.argsort(-patches.std(axis=(2, 3)), axis=None)[:PATCH_COUNT]
    cache, correlations = create_chunk_cache(2 * chunk_bytes + (1 << 26)), []
    for row, column in zip(*np.unravel_index(np.sort(indices), (row_count, column_count)), strict=True):
        edges = np.array([row, column, row + 1, column + 1]) * PATCH_SIDE_PX * factor
        (pixels,) = image.read_bands([0], Region(*np.rint(edges).astype(int).tolist()), cache)
        reduced = Image.fromarray(pixels.mean(axis=0, dtype=np.float32)).resize(
            (PATCH_SIDE_PX,) * 2, Image.Resampling.BOX
        )
        first, second = (patch - patch.mean() for patch in (np.asarray(reduced), patches[row, column]))
        if second.any():
            correlations.append((first * second).sum() / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-9))
    return float(np.median(correlations)) if correlations else 0.0
