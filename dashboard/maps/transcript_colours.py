"""The colours of transcripts, their legend, and the probability that a transcript belongs to its cell."""

from collections.abc import Sequence

import numpy as np

from nichelens.dashboard.maps.colormap import ColourEncoding, LegendEntry
from nichelens.dashboard.maps.layers import Correction, TranscriptLayer
from nichelens.data.core.palette import MAX_COLOURS, parse_hex_colour
from nichelens.data.runtime.memory_cache import MemoryCache

ALL_GENES_COLOUR = "#00e6b8"  # more saturated than any colour of the categorical palette, and unlike eosin
NEUTRAL_COLOUR = "#8b949e"  # of a transcript without a probability
NEUTRAL_LABEL = "Not counted in a cell"
PROBABILITY_TITLE = "Probability of belonging to its cell"
# From 0 to 1. Lightness falls steadily, and stays within the range that is legible on both black and white.
_PROBABILITY_STOPS = "#ffc400", "#fb8324", "#e5455f", "#a83cae", "#3f55c9"


def _interpolate_colours(stops: Sequence[str], count: int) -> tuple[str, ...]:
    channels = np.array([parse_hex_colour(colour) for colour in stops]).T
    positions = np.linspace(0, len(stops) - 1, count)
    rgb = np.column_stack([np.interp(positions, np.arange(len(stops)), channel) for channel in channels])
    return tuple("#" + bytes(colour).hex() for colour in rgb.round().astype(int).tolist())


PROBABILITY_PALETTE = _interpolate_colours(_PROBABILITY_STOPS, MAX_COLOURS)  # evenly spaced from 0 to 1

_CELL_ARRAY_CACHE = MemoryCache[np.ndarray](capacity=192 * 2**20, get_size=lambda array: array.nbytes)


def get_correction_key(correction: Correction) -> tuple[str, str, str]:
    """Return a hashable value that identifies the content of `correction`."""
    mask = correction.pass_mask
    return correction.raw.fingerprint, correction.corrected.fingerprint, mask.fingerprint if mask else ""


def compute_own_probabilities(
    correction: Correction, imported_cells: np.ndarray, gene_indices: np.ndarray | int
) -> np.ndarray:
    """Return the probability that each transcript belongs to the cell to which the segmentation assigned it.

    A corrected count is the part of the raw count that the model attributes to the cell itself. The model does not
    distinguish the transcripts of one gene in one cell, so each has the probability corrected count / raw count.

    Parameters
    ----------
    correction
        The two layers, which have the same sparsity structure.
    imported_cells
        The imported cell of each transcript, or -1.
    gene_indices
        The gene of each transcript, or one gene for all.

    Returns
    -------
    float32 values from 0 to 1. NaN for a transcript outside all cells, in an excluded cell, or in a cell that has no
    raw count of its gene.
    """
    from nichelens.dashboard.maps.transcript_kernels import find_sparse_entries  # imports numba

    if not isinstance(gene_indices, np.ndarray):
        return _get_gene_probabilities(correction, gene_indices).take(imported_cells + 1, mode="clip")
    rows = np.ascontiguousarray(imported_cells, np.int32)
    if mask := correction.pass_mask:
        row_by_cell = _CELL_ARRAY_CACHE.get_or_create(
            (mask.fingerprint, len(mask.is_passing)),
            lambda: _pad_table(mask.expand_array(np.arange(len(mask.indices), dtype=np.int32), -1), -1),
        )
        rows = row_by_cell.take(rows + 1, mode="clip")
    raw, corrected = correction.raw.by_cell, correction.corrected.by_cell
    if not raw.nnz:
        return np.full(len(rows), np.nan, np.float32)
    entries = find_sparse_entries(raw.indptr, raw.indices, rows, np.ascontiguousarray(gene_indices, np.int32))
    return _divide_counts(corrected.data.take(entries), raw.data.take(entries) * (entries >= 0))


def _get_gene_probabilities(correction: Correction, gene_index: int) -> np.ndarray:
    """Return one gene's probability in each imported cell, padded with NaN at both ends."""

    def compute_table() -> np.ndarray:
        values = _divide_counts(
            *(layer.get_gene_values(gene_index) for layer in (correction.corrected, correction.raw))
        )
        return _pad_table(correction.pass_mask.expand_array(values) if correction.pass_mask else values, np.nan)

    return _CELL_ARRAY_CACHE.get_or_create((get_correction_key(correction), gene_index), compute_table)


def _pad_table(values: np.ndarray, fill_value: float) -> np.ndarray:
    """Add an entry at both ends, to which a clipped lookup maps the cell -1 and any invalid one."""
    return np.pad(values, 1, constant_values=fill_value)


def _divide_counts(corrected_counts: np.ndarray, raw_counts: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # 0 / 0 is the NaN of a gene without a raw count
        return np.minimum(corrected_counts, raw_counts) / raw_counts


def quantize_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return the index of each probability in `(*PROBABILITY_PALETTE, NEUTRAL_COLOUR)`, as uint8."""
    return np.fmin(probabilities * (MAX_COLOURS - 1) + 0.5, MAX_COLOURS).astype(np.uint8)


def build_transcript_key(layer: TranscriptLayer, gene_names: Sequence[str]) -> ColourEncoding:
    """Return the legend of `layer`, or its colour bar and one entry for `NEUTRAL_COLOUR`, as an encoding of no cells.

    `gene_names` has the name of each gene of the dataset.
    """
    title, limits = "Transcripts", None
    if layer.correction:
        title, limits, entries = PROBABILITY_TITLE, (0.0, 1.0), [LegendEntry(NEUTRAL_LABEL, NEUTRAL_COLOUR)]
    elif layer.gene_colours is None:
        entries = [LegendEntry("All genes", ALL_GENES_COLOUR)]
    else:
        entries = [LegendEntry(str(gene_names[index]), colour) for index, colour in layer.gene_colours.items()]
    palette = PROBABILITY_PALETTE if layer.correction else tuple(entry.colour for entry in entries)
    return ColourEncoding(title, np.empty(0, np.uint8), palette, lambda cell: "", lambda cells: {}, (*entries,), limits)
