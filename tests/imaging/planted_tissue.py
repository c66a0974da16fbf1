"""Two sections of square cells, with an image, outlines and transcripts whose positions and values are known."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from nichelens.data.editing.attachments import attach_source
from nichelens.data.imaging.affine import build_affine
from nichelens.data.imaging.sources import (
    ImagePart,
    ImageSource,
    ImagingSource,
    OutlineBatch,
    OutlineSource,
    SourceCells,
    TranscriptBatch,
    TranscriptSource,
)
from tests.builders import build_imported_dataset

SECTION_NAMES = ("left", "right")
CENTRES = 20.0 * (np.array(list(np.ndindex(4, 3))) + 0.5)  # of the cells in each section, in µm
HALF_SIDE_UM, PIXEL_UM = 8, 0.5
NUCLEUS_VALUE, MEMBRANE_VALUE = 1000, 400
MEMBRANE_END_UM = 40  # the membrane stain covers the part of the image left of this
# Each cell has one transcript of each gene, at this offset from its centre.
TRANSCRIPT_OFFSETS = {"Ins": (-5, -5), "Gcg": (5, 5)}


def add_planted_tissue(library, name="tissue"):
    columns = {
        "sample": pd.Categorical(np.repeat(SECTION_NAMES, len(CENTRES))),
        "cell_type": pd.Categorical(np.tile(["A", "B"], len(CENTRES))),
    }
    counts, positions = np.ones((2 * len(CENTRES), 2)), np.vstack([CENTRES] * 2)
    imported = build_imported_dataset(
        counts, positions, columns, TRANSCRIPT_OFFSETS, section="sample", label="cell_type"
    )
    return library.add_dataset(replace(imported, y_down=True), name)


def attach_planted_section(dataset, section, *, gain=1):
    """Attach all parts to a section. `gain` multiplies the image's values."""
    ids = pa.array(dataset.cell_ids[dataset.sections.codes == SECTION_NAMES.index(section)], pa.string())
    x, y = np.meshgrid((np.arange(160) + 0.5) * PIXEL_UM, (np.arange(120) + 0.5) * PIXEL_UM)
    is_nucleus = (np.abs(x % 20 - 10) < 3) & (np.abs(y % 20 - 10) < 3)
    pixels = gain * np.stack([MEMBRANE_VALUE * (x < MEMBRANE_END_UM), NUCLEUS_VALUE * is_nucleus], axis=-1)
    part = ImagePart(pixels.astype(np.uint16), ("<b>Membrane</b>", "DAPI"))
    corners = CENTRES[:, None] + HALF_SIDE_UM * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    outlines = OutlineBatch(ids, 4 * np.arange(len(ids) + 1), corners.reshape(-1, 2))
    transcripts = [
        TranscriptBatch(*(CENTRES + offset).T, pa.array([gene] * len(ids)), ids)
        for gene, offset in TRANSCRIPT_OFFSETS.items()
    ]
    source = ImagingSource(
        "Planted",
        None,
        partial(SourceCells, ids, CENTRES),
        images=(ImageSource("Stains", (part,), build_affine(PIXEL_UM)),),
        outlines=(OutlineSource(False, partial(iter, [outlines]), corners.size // 2),),
        transcripts=TranscriptSource(partial(iter, transcripts), 2 * len(ids)),
    )
    return attach_source(dataset, source, section=section)
