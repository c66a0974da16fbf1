"""Simulate a fluorescence image of nuclei, membranes and interior RNA from the outlines of cells."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from nichelens.data.imaging.affine import build_affine
from nichelens.data.simulation.cell_shapes import CellShapes
from nichelens.data.simulation.gene_programs import CELL_TYPES, NEURON_TYPES

CHANNEL_NAMES = "DAPI", "Membrane", "Interior RNA"
PIXEL_SIZE_UM = 0.5
MARGIN_UM = 12.0
SUPERSAMPLING = 2  # polygons are drawn without antialiasing, so at this multiple of the resolution
MEMBRANE_WIDTH_UM = 0.7
N_CHROMOCENTRES = 3
TEXTURE_SIZE_PX = 509
HAZE_REDUCTION = 12  # out-of-focus light is the image at this fraction of its resolution

# The brightness, from 0 to 255, of each channel.
BRIGHTNESSES = dict.fromkeys(NEURON_TYPES, (115, 95, 125)) | {
    "Astrocyte": (135, 150, 55),
    "Oligodendrocyte": (175, 85, 75),
    "OPC": (160, 100, 60),
    "Microglia": (180, 165, 45),
    "Endothelial": (150, 190, 40),
    "Pericyte": (160, 150, 40),
    "Fibroblast": (140, 140, 65),
    "T cell": (200, 190, 35),
}


@dataclass(frozen=True)
class _Optics:
    """How a channel is imaged: the grain and contrast of its texture, and the strength of its out-of-focus light."""

    grain_px: float
    contrast: float
    haze: float


_OPTICS = _Optics(1.1, 0.17, 0.12), _Optics(2.2, 0.33, 0.35), _Optics(1.3, 0.24, 0.25)


def simulate_stains(
    shapes: CellShapes, type_codes: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 image of shape (height, width, len(CHANNEL_NAMES)), and the matrix from its pixels to µm."""
    origin = shapes.positions.min(axis=0) - MARGIN_UM
    width, height = np.ceil((shapes.positions.max(axis=0) + MARGIN_UM - origin) / PIXEL_SIZE_UM).astype(int).tolist()
    brightnesses = np.array([BRIGHTNESSES[name] for name in CELL_TYPES])[type_codes]
    nuclear, membrane, interior = (brightnesses * rng.lognormal(0, 0.2, brightnesses.shape)).T

    outlines, nuclei = shapes.outlines, shapes.nuclei
    centres = nuclei.mean(axis=1, keepdims=True)
    distances = np.linalg.norm(outlines - centres, axis=2, keepdims=True)
    cytoplasm = centres + (outlines - centres) * np.maximum(1 - MEMBRANE_WIDTH_UM / distances, 0)
    nucleoplasm, nucleolus, *chromocentres = (
        centres
        + (nuclei - centres)[:, ::2] * size
        + (nuclei - centres)[:, [vertex]] * rng.uniform(-offset, offset, (len(nuclei), 1, 1))
        for size, offset, vertex in [(0.8, 0, 0), (0.24, 0.3, 0), *((0.19, 0.7, 4 * k) for k in range(N_CHROMOCENTRES))]
    )
    polygons_by_channel = (
        [(nuclei, nuclear), (nucleoplasm, 0.85 * nuclear), *((spots, 1.55 * nuclear) for spots in chromocentres)],
        [(outlines, membrane), (cytoplasm, 0.14 * membrane), (nuclei, 0.05 * membrane)],
        [
            (outlines, 0.6 * interior),
            (0.5 * (outlines + nuclei), interior),
            (nuclei, 0.2 * interior),
            (nucleolus, 0.8 * interior),
        ],
    )
    channels = []
    for polygon_sets, optics in zip(polygons_by_channel, _OPTICS, strict=True):
        canvas = Image.new("L", (width * SUPERSAMPLING, height * SUPERSAMPLING))
        draw = ImageDraw.Draw(canvas)
        for polygons, values in polygon_sets:
            vertices = ((polygons - origin) * (SUPERSAMPLING / PIXEL_SIZE_UM)).astype(np.float32, order="C")
            for polygon, value in zip(vertices, values.clip(0, 255).astype(int).tolist(), strict=True):
                draw.polygon(polygon, value)
        channels.append(_apply_optics(canvas.reduce(SUPERSAMPLING), optics))
    return np.dstack(channels), build_affine(PIXEL_SIZE_UM, tuple(origin))


def _apply_optics(image: Image.Image, optics: _Optics) -> np.ndarray:
    """Blur by the point spread function, add out-of-focus light, and multiply by a texture."""
    haze = image.reduce(HAZE_REDUCTION).resize(image.size, Image.Resampling.BICUBIC)
    pixels = np.array(image, np.float32)
    for view in pixels, pixels.T:  # the kernel (1, 4, 1) along each axis
        view[1:-1] += 0.25 * (view[:-2] + view[2:])
    pixels *= 1 / 1.5**2
    pixels += np.float32(optics.haze) * np.asarray(haze)
    pixels *= np.pad(_build_texture(optics), [(0, length) for length in pixels.shape], "wrap")[
        : image.height, : image.width
    ]
    return pixels.clip(0, 255).astype(np.uint8)


@cache
def _build_texture(optics: _Optics) -> np.ndarray:
    """Return periodic log-normal noise with a median of 1."""
    noise = np.random.default_rng(_OPTICS.index(optics)).standard_normal((TEXTURE_SIZE_PX,) * 2, np.float32)
    noise = ndimage.gaussian_filter(noise, optics.grain_px, mode="wrap")
    return np.exp(optics.contrast * noise / noise.std())
