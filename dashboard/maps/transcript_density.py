"""Draw transcripts as a density.

They are counted in bins of the store's lattice, whose size depends only on the zoom. Blocks of bins are cached, and a
window smooths, colours and resamples the bins that it covers.
"""

import math
from functools import partial
from itertools import product

import numpy as np

from nichelens.dashboard.maps.layers import TranscriptLayer
from nichelens.dashboard.maps.transcript_colours import (
    ALL_GENES_COLOUR,
    NEUTRAL_COLOUR,
    PROBABILITY_PALETTE,
    compute_own_probabilities,
    get_correction_key,
)
from nichelens.dashboard.maps.transcript_kernels import draw_resampled, shade_bins
from nichelens.dashboard.maps.window import Projection, RasterWindow
from nichelens.data.core.palette import parse_hex_colour
from nichelens.data.imaging.affine import build_affine, compute_scale, transform_bounds
from nichelens.data.imaging.transcripts.queries import StoredTranscripts
from nichelens.data.imaging.transcripts.store import open_transcripts
from nichelens.data.runtime.memory_cache import MemoryCache

MAX_BIN_SIDE_PX = 2.7  # bins are between half of this and this; no zoom level of the map lies at the transition
MAX_LEVEL = 48  # one such bin holds the whole lattice
BLOCK_SIZE = 128  # bins along a side
BIN_MARGIN = 2  # one for the smoothing and one for the interpolation
PIECE_SIZE = 1024  # pixels; a large window is drawn in pieces to bound the memory
OPACITY_EXPONENT = 0.7  # below 1, so that sparse expression is still visible
MIN_SMOOTHING_WEIGHT, MAX_SMOOTHING_WEIGHT = 0.08, 0.25
MAX_NOISY_COUNT = 10  # in a bin of full colour; higher counts have less Poisson noise, and are smoothed less

_ALPHAS = np.linspace(0, 1, 4096, dtype=np.float32) ** OPACITY_EXPONENT
_PROBABILITY_RGB = np.array([parse_hex_colour(colour) for colour in (*PROBABILITY_PALETTE, NEUTRAL_COLOUR)], np.float32)
_BLOCK_CACHE = MemoryCache[np.ndarray](capacity=128 * 2**20, get_size=lambda block: block.nbytes)


def draw_density(
    image: np.ndarray, projection: Projection, layer: TranscriptLayer, window: RasterWindow, full_density: float
) -> None:
    """Draw one projection over the premultiplied `image`. It is opaque at `full_density` per square plane unit."""
    store = open_transcripts(projection.placement.directory)
    step = compute_scale(projection.placement.transform @ store.lattice_matrix)  # in plane units
    level = min(max(math.floor(math.log2(MAX_BIN_SIDE_PX * window.units_per_css_px / step)), 0), MAX_LEVEL)
    to_bins = np.linalg.inv(projection.matrix @ store.lattice_matrix @ build_affine(2.0**level))
    full_count = full_density * (step * 2**level) ** 2
    noise = 1 if layer.correction else min(math.sqrt(MAX_NOISY_COUNT / full_count), 1)
    side_weight = max(MAX_SMOOTHING_WEIGHT * noise, MIN_SMOOTHING_WEIGHT)
    palette = _PROBABILITY_RGB if layer.correction else _PROBABILITY_RGB[:0]
    occupied_bins = np.array(store.lattice_box).reshape(2, 2) >> level

    left, top, right, bottom = projection.clip
    for x, y in product(range(left, right, PIECE_SIZE), range(top, bottom, PIECE_SIZE)):
        clip = x, y, min(x + PIECE_SIZE, right), min(y + PIECE_SIZE, bottom)
        visible_bins = np.floor(transform_bounds(to_bins, clip)).reshape(2, 2)
        first_bin = np.maximum(visible_bins[0], occupied_bins[0] - BIN_MARGIN)
        last_bin = np.minimum(visible_bins[1], occupied_bins[1] + BIN_MARGIN)
        if (first_bin <= last_bin).all():
            (x0, y0), (x1, y1) = map(int, first_bin - BIN_MARGIN), map(int, last_bin + BIN_MARGIN + 1)
            sums = _assemble_blocks(store, layer, level, (x0, y0, x1, y1))
            colours = shade_bins(sums, side_weight, full_count, _ALPHAS, palette)
            # Indices refer to the centres of pixels and bins, and `colours` lacks the outermost bins.
            matrix = build_affine(1, (-x0 - 1.5, -y0 - 1.5)) @ to_bins @ build_affine(1, (0.5, 0.5))
            draw_resampled(image, clip, colours, matrix)


def _assemble_blocks(
    store: StoredTranscripts, layer: TranscriptLayer, level: int, bins: tuple[int, int, int, int]
) -> np.ndarray:
    """Return the float32 sums of the `bins` from the first column and row up to those after the last."""
    x0, y0, x1, y1 = bins
    gene_colours = dict(sorted(layer.gene_colours.items())) if layer.gene_colours is not None else None
    gene_indices = None if gene_colours is None else tuple(gene_colours)
    if correction := layer.correction:
        content_key: tuple[str, ...] = get_correction_key(correction)
        sum_bins = partial(store.sum_bins, compute_values=partial(compute_own_probabilities, correction))
    else:
        content_key = tuple(gene_colours.values()) if gene_colours else (ALL_GENES_COLOUR,)
        sum_bins = partial(store.sum_bins, gene_vectors=np.array([parse_hex_colour(colour) for colour in content_key]))

    def compute_block(x: int, y: int) -> np.ndarray:
        return sum_bins(level, (x, y), BLOCK_SIZE, gene_indices).astype(np.float32)

    sums = np.empty((y1 - y0, x1 - x0, 4), np.float32)
    for y, x in product(range(y0 - y0 % BLOCK_SIZE, y1, BLOCK_SIZE), range(x0 - x0 % BLOCK_SIZE, x1, BLOCK_SIZE)):
        key = store, gene_indices, content_key, level, x, y
        block = _BLOCK_CACHE.get_or_create(key, partial(compute_block, x, y))
        left, top, right, bottom = max(x, x0), max(y, y0), min(x + BLOCK_SIZE, x1), min(y + BLOCK_SIZE, y1)
        sums[top - y0 : bottom - y0, left - x0 : right - x0] = block[top - y : bottom - y, left - x : right - x]
    return sums
