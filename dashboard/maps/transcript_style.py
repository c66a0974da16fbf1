"""Choose between points and a density, and their size or scale, from the zoom and from statistics of a whole layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nichelens.dashboard.maps.layers import TranscriptLayer
from nichelens.data.imaging.affine import compute_scale
from nichelens.data.imaging.transcripts.layout import TILE_LEVEL
from nichelens.data.imaging.transcripts.store import open_transcripts
from nichelens.data.runtime.memory_cache import MemoryCache

MAX_RARE_COUNT = 10_000  # a layer with no more transcripts is drawn as points at every zoom
MAX_RARE_FRACTION = 0.02  # of a layer's transcripts; a gene with fewer would be invisible in the density
MIN_POINT_SPACING_PX = 2.6  # between typical neighbours; closer points merge
MIN_RADIUS_PX, MAX_RADIUS_PX = 1.0, 4.0
SPACING_NEIGHBOUR_COUNT = 32  # the spacing is measured over this many transcripts
DENSITY_SQUARE_PX = 5.0  # the side of the square over which a pixel of the density is effectively averaged
FULL_COLOUR_QUANTILE = 0.8  # of the densities at the transcripts
PROBABILITY_LIMIT_FRACTION = 0.3  # probabilities become opaque earlier, because a faint colour is hard to read
SAMPLE_SIZE = 256
MIN_SAMPLE_SIZE_PER_STORE = 16


@dataclass(frozen=True)
class TranscriptStyle:
    """How a layer is drawn at one zoom.

    Attributes
    ----------
    is_density
        False for points.
    full_density
        The transcripts per square plane unit at and above which a density is opaque.
    radius_px
        The radius of a point, in CSS pixels.
    rare_gene_indices
        The chosen genes that are left out of a density and drawn as points over it.
    """

    is_density: bool
    full_density: float
    radius_px: float
    rare_gene_indices: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class _Abundance:
    """The number of transcripts in squares around a uniform sample of a layer's transcripts.

    Attributes
    ----------
    spacing
        The distance between neighbours around the median transcript, in plane units.
    log_sides, log_high_counts
        Ascending sides of squares, and `FULL_COLOUR_QUANTILE` of the counts in them, as binary logarithms.
    """

    transcript_count: int
    spacing: float
    log_sides: np.ndarray
    log_high_counts: np.ndarray
    rare_gene_indices: tuple[int, ...]


_ABUNDANCE_CACHE = MemoryCache[_Abundance | None](capacity=1024)


def choose_transcript_style(layer: TranscriptLayer, units_per_css_px: float) -> TranscriptStyle:
    """Return the style of `layer`, which is the same in every window and section at this zoom."""
    gene_indices = None if layer.gene_colours is None else tuple(sorted(layer.gene_colours))
    scales = tuple((placement.directory, compute_scale(placement.transform)) for placement in layer.placements)
    abundance = _ABUNDANCE_CACHE.get_or_create((scales, gene_indices), lambda: _measure_abundance(scales, gene_indices))
    if abundance is None:
        return TranscriptStyle(False, 0.0, MAX_RADIUS_PX * layer.point_size)
    spacing_px, side = abundance.spacing / units_per_css_px, DENSITY_SQUARE_PX * units_per_css_px
    high_count = 2 ** float(np.interp(math.log2(side), abundance.log_sides, abundance.log_high_counts))
    radius_px = MIN_RADIUS_PX * math.sqrt(max(spacing_px / MIN_POINT_SPACING_PX, 1))
    is_density = abundance.transcript_count > MAX_RARE_COUNT and spacing_px < MIN_POINT_SPACING_PX
    return TranscriptStyle(
        is_density=is_density,
        full_density=high_count / side**2 * (PROBABILITY_LIMIT_FRACTION if layer.correction else 1),
        radius_px=min(radius_px, MAX_RADIUS_PX) * layer.point_size,
        rare_gene_indices=abundance.rare_gene_indices if is_density else (),
    )


def _measure_abundance(scales: Sequence[tuple[Path, float]], gene_indices: Sequence[int] | None) -> _Abundance | None:
    """Pool samples of the stores in `scales`, each with its plane units per source unit. None without transcripts."""
    stores = [(open_transcripts(directory), scale) for directory, scale in scales]
    counts = [store.count_transcripts(gene_indices) for store, _ in stores]
    if not (total_count := sum(counts)):
        return None
    log_steps = [math.log2(compute_scale(store.lattice_matrix) * scale) for store, scale in stores]
    log_sides = np.arange(min(log_steps), max(log_steps) + 2 * TILE_LEVEL)
    rows, weights = [], []
    for (store, _), count, log_step in zip(stores, counts, log_steps, strict=True):
        sample_size = max(SAMPLE_SIZE * count // total_count, MIN_SAMPLE_SIZE_PER_STORE)
        for bin_counts in store.sample_bin_counts(gene_indices, sample_size):
            rows.append(np.minimum(_interpolate_log_counts(log_sides - log_step, bin_counts), math.log2(count)))
            weights.append(count / sample_size)
    medians, highs = np.quantile(rows, [0.5, FULL_COLOUR_QUANTILE], axis=0, weights=weights, method="inverted_cdf")
    side = 2 ** np.interp(math.log2(SPACING_NEIGHBOUR_COUNT), medians, log_sides)
    gene_counts = {index: sum(store.count_transcripts([index]) for store, _ in stores) for index in gene_indices or ()}
    spacing = float(side) / math.sqrt(SPACING_NEIGHBOUR_COUNT)
    return _Abundance(total_count, spacing, log_sides, highs, _find_rare_genes(gene_counts))


def _find_rare_genes(gene_counts: dict[int, int]) -> tuple[int, ...]:
    """Return the rarest genes below `MAX_RARE_FRACTION` that together have at most `MAX_RARE_COUNT` transcripts."""
    max_count = MAX_RARE_FRACTION * sum(gene_counts.values())
    genes = sorted(
        (index for index, count in gene_counts.items() if 0 < count < max_count), key=gene_counts.__getitem__
    )
    return tuple(genes[: np.searchsorted(np.cumsum([gene_counts[index] for index in genes]), MAX_RARE_COUNT, "right")])


def _interpolate_log_counts(levels: np.ndarray, bin_counts: np.ndarray) -> np.ndarray:
    """Return the binary logarithm of the count at fractional `levels`. Beyond a tile, the density stays constant."""
    return np.interp(levels, np.arange(TILE_LEVEL + 1), np.log2(bin_counts)) + 2 * np.maximum(levels - TILE_LEVEL, 0)
