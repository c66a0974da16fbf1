"""Transcripts from tables with one row per molecule."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nichelens.data.imaging.sources import TranscriptBatch, TranscriptSource
from nichelens.data.readers.imaging.table_streams import (
    Batch,
    Column,
    Columns,
    filter_batch,
    inspect_table,
    iter_table_batches,
    to_numbers,
)

MIN_QUALITY = 20  # the Phred score from which Xenium counts a transcript
QUALITY_COLUMN = Column(("qv",), is_required=False)
UNASSIGNED_IDS = ("UNASSIGNED", "-1", "4294967295", "")  # the third is -1 as uint32


def build_transcript_source(
    paths: Sequence[Path], columns: Columns, convert_batch: Callable[[Batch], Batch] = lambda batch: batch
) -> TranscriptSource:
    """Describe the transcripts in the tables at `paths`.

    Parameters
    ----------
    columns
        The keys "x", "y" and "gene", and optionally "cell", "plane" and "quality".
    convert_batch
        Converts the coordinates and cell ids of a batch to those of the source.
    """

    def read_batches() -> Iterator[TranscriptBatch]:
        for path in paths:
            for batch in iter_table_batches(path, columns):
                batch = convert_batch(filter_batch(batch, _select_valid_rows(batch)))
                cell_ids = mask_ids(batch["cell"], UNASSIGNED_IDS) if "cell" in batch else None
                planes = to_numbers(batch["plane"]) if "plane" in batch else None
                yield TranscriptBatch(to_numbers(batch["x"]), to_numbers(batch["y"]), batch["gene"], cell_ids, planes)

    return TranscriptSource(read_batches, sum(inspect_table(path, columns) for path in paths), tuple(paths))


def mask_ids(ids: pa.DictionaryArray, masked_ids: Sequence[str]) -> pa.DictionaryArray:
    """Return `ids` with null in place of the `masked_ids`."""
    is_masked = pc.is_in(ids.dictionary, pa.array(masked_ids))
    if not is_masked.true_count:
        return ids
    new_indices = pa.array(np.arange(len(is_masked), dtype=np.int32), mask=to_numbers(is_masked))
    return pa.DictionaryArray.from_arrays(new_indices.take(ids.indices), ids.dictionary, safe=False)


def _select_valid_rows(batch: Batch) -> np.ndarray:
    is_valid = np.isfinite(to_numbers(batch["x"])) & np.isfinite(to_numbers(batch["y"]))
    if batch["gene"].null_count:
        is_valid &= to_numbers(batch["gene"].is_valid())
    return is_valid & (to_numbers(batch["quality"]) >= MIN_QUALITY) if "quality" in batch else is_valid
