"""The files of a transcript store.

Positions are integers on a *lattice*. The lattice is cut into square *tiles* of 65,536 steps, and a record holds its
position within its tile as two 16-bit integers. A gene's *code* is its rank by abundance, and consecutive codes form
*bands* with similar numbers of transcripts.

Records are sorted by band, tile and code. One gene is therefore confined to a small part of each file, and one tile is
a few contiguous ranges. *Overviews* follow the transcripts in the same files. They have one record for each occupied
bin of `2 ** level` steps: a random transcript of the bin, with the bin's count as its weight.
"""

import numpy as np
from msgspec import Struct, field

TILE_LEVEL = 16  # a tile is a bin of this level
MAX_GENE_COUNT = 2**16

METADATA_FILE = "transcripts.json"
# The arrays have no header, so that they can be written in any order before their length is known.
ARRAY_DTYPES: dict[str, np.dtype] = {
    "positions": np.dtype("<u4"),  # x in the lower 16 bits, and y in the upper ones
    "codes": np.dtype("<u2"),
    "cells": np.dtype("<i4"),  # the index of the imported cell, or -1
    "weights": np.dtype("<u4"),  # of the overview records only
    "tiles": np.dtype("<i4"),  # (n_tiles, 2): column and row; a very dense tile may have several entries
    "ranges": np.dtype("<i8"),  # (n_tiles, n_bands + n_overviews, 2): the first record and the one after the last
}


def get_array_file_name(array_name: str) -> str:
    return f"{array_name}.bin"


class Lattice(Struct, frozen=True, kw_only=True):
    """Lattice point (i, j) stands for the square of side `step` whose lowest corner is `origin + (i, j) * step`."""

    origin: tuple[float, float] = field(name="origin")
    step: float = field(name="step")


class TranscriptMetadata(Struct, frozen=True, kw_only=True):
    """The content of `METADATA_FILE`.

    Attributes
    ----------
    gene_indices, counts, bands
        For each code: the gene's index in the dataset, its number of transcripts, and its band.
    overview_levels
        The ascending levels of the overviews.
    """

    lattice: Lattice = field(name="lattice")
    gene_indices: list[int] = field(name="genes")
    counts: list[int] = field(name="counts")
    bands: list[int] = field(name="bands")
    overview_levels: list[int] = field(name="overview_levels")
    has_cell_assignments: bool = field(name="has_cells")
