"""Write and open the transcripts of one attachment. `layout.py` describes the files."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nichelens.data.imaging.sources import CellIndexLookup, CellLocator, TranscriptSource
from nichelens.data.imaging.transcripts.layout import MAX_GENE_COUNT, METADATA_FILE
from nichelens.data.imaging.transcripts.sorting import sort_transcripts
from nichelens.data.imaging.transcripts.spilling import SPILL_DTYPE, Spill, spill_transcripts
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, pluralize
from nichelens.data.runtime.memory_cache import MemoryCache
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.atomic_io import create_scratch_directory, get_directory_signature
from nichelens.data.store.json_records import write_record

if TYPE_CHECKING:
    from nichelens.data.imaging.transcripts.queries import StoredTranscripts

STORED_BYTES_PER_TRANSCRIPT = 12  # 10 for the record, and the rest for the overviews and the index

_STORE_CACHE = MemoryCache["StoredTranscripts"](capacity=512)


def estimate_transcript_bytes(source: TranscriptSource) -> int:
    """Return the approximate size of the finished store."""
    return source.estimated_count * STORED_BYTES_PER_TRANSCRIPT


def estimate_peak_transcript_bytes(source: TranscriptSource) -> int:
    """Return the approximate disk space that `write_transcripts` needs, including its temporary files."""
    return source.estimated_count * SPILL_DTYPE.itemsize


def write_transcripts(
    directory: Path,
    source: TranscriptSource,
    *,
    find_cells: CellIndexLookup,
    find_gene: Callable[[str], int | None],
    progress: Progress,
    find_containing_cells: CellLocator | None = None,
) -> list[str]:
    """Read `source` once, in bounded memory, and store its transcripts.

    Parameters
    ----------
    directory
        An existing staging directory. It also holds the temporary files.
    source
        The transcripts, in any order.
    find_cells
        Converts the source's cell ids.
    find_gene
        Returns the index in the dataset of the gene with a given name, or None.
    progress
        Receives the completed fraction.
    find_containing_cells
        Assigns the batches that have no cell ids.

    Returns
    -------
    Notes for the user about the transcripts that were left out.

    Raises
    ------
    NichelensError
        If no transcript has both a position and a gene of the dataset.
    """
    with create_scratch_directory(directory) as scratch_directory:
        reading_progress = progress.start_stage("Reading transcripts", 0, 0.55)
        spill = spill_transcripts(
            scratch_directory, source, find_cells, find_gene, find_containing_cells, reading_progress
        )
        _validate_spill(spill, source)
        metadata = sort_transcripts(directory, spill, progress.start_stage("Indexing transcripts", 0.55, 1))
    write_record(directory / METADATA_FILE, metadata)
    return _build_notes(spill, sum(metadata.counts))


def open_transcripts(directory: Path) -> StoredTranscripts:
    """Return the store in `directory`, which all threads share. Raise NichelensError if it is missing or damaged."""
    from nichelens.data.imaging.transcripts.queries import StoredTranscripts  # imports numba

    key = directory, get_directory_signature(directory)
    return _STORE_CACHE.get_or_create(key, lambda: StoredTranscripts(directory))


def _validate_spill(spill: Spill, source: TranscriptSource) -> None:
    origin = source.paths[0].name if source.paths else "the source"
    if (gene_count := np.count_nonzero(spill.gene_counts)) > MAX_GENE_COUNT:
        raise NichelensError(
            f"The transcripts in {origin} have {format_count(gene_count, 'gene')}; the limit is {MAX_GENE_COUNT:,}."
        )
    if gene_count:
        return
    if spill.unplaced_count:
        raise NichelensError(f"No transcript in {origin} has a position. Check the columns of its x and y coordinates.")
    if spill.unmatched_counts:
        raise NichelensError(
            f"No transcript in {origin} is of a gene of this dataset: its features are {_list_unmatched(spill)}. "
            "Check that it belongs to this dataset, and that both name their genes in the same way."
        )
    raise NichelensError(f"No transcript was found in {origin}. Check that the file is complete.")


def _build_notes(spill: Spill, stored_count: int) -> list[str]:
    notes = []
    if unmatched_count := spill.unmatched_counts.total():
        notes.append(
            f"Left out {format_count(unmatched_count, 'transcript')} of "
            f"{format_count(len(spill.unmatched_counts), 'feature')} that the dataset lacks, such as controls: "
            f"{_list_unmatched(spill)}."
        )
    if unplaced_count := spill.unplaced_count + int(spill.gene_counts.sum()) - stored_count:
        notes.append(
            f"Left out {format_count(unplaced_count, 'transcript')} whose "
            f"{pluralize(unplaced_count, 'position is', 'positions are')} missing or far outside any slide."
        )
    if spill.has_cell_ids and not spill.has_cell_assignments:
        notes.append(
            "No cell id of the transcripts is a cell of the dataset, so they cannot be coloured by probability."
        )
    return notes


def _list_unmatched(spill: Spill) -> str:
    return format_choices(name for name, _ in spill.unmatched_counts.most_common())
