"""Transcripts with known positions, genes and cells, and the stores and layers that hold them."""

import uuid
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy import sparse

from nichelens.dashboard.maps.layers import Correction
from nichelens.data.core.cell_masks import PassMask
from nichelens.data.core.layers import GenePanels, SparseLayer
from nichelens.data.imaging.sources import TranscriptBatch, TranscriptSource
from nichelens.data.imaging.transcripts.store import write_transcripts
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.atomic_io import stage_directory


@dataclass
class Transcripts:
    """Gene i is named "Gi", and a negative gene is a control. Cell i has the id "i", and -1 is no cell."""

    x: np.ndarray
    y: np.ndarray
    genes: np.ndarray
    cells: np.ndarray

    def build_source(self, batch_size=7000, has_cell_ids=True):
        def read_batches():
            for index, start in enumerate(range(0, len(self.x), batch_size)):
                rows = slice(start, start + batch_size)
                genes = pa.array([f"G{gene}" if gene >= 0 else f"Blank{gene}" for gene in self.genes[rows].tolist()])
                cell_ids = pa.array(self.cells[rows], mask=self.cells[rows] < 0).cast(pa.string())
                genes = genes.dictionary_encode() if index % 2 else genes
                yield TranscriptBatch(self.x[rows], self.y[rows], genes, cell_ids if has_cell_ids else None)

        return TranscriptSource(read_batches, len(self.x))

    def write(self, directory):
        write_store(directory, self.build_source())
        return directory


def write_store(directory, source, **options):
    lookups = {
        "find_cells": lambda ids: ids.cast(pa.int32()).fill_null(-1).to_numpy(),
        "find_gene": lambda name: int(name[1:]) if name.startswith("G") else None,
        "progress": Progress(),
    }
    with stage_directory(directory) as staging_directory:
        return write_transcripts(staging_directory, source, **lookups | options)


def simulate_transcripts(count, *, gene_count=30, size=400.0, seed=0):
    """Return clustered transcripts in a square, which is divided into 10 x 10 cells."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(0, size, (60, 2))
    x, y = (centres[rng.integers(60, size=count)] + rng.normal(0, size / 20, (count, 2))).T % size
    abundances = 1 / rng.permutation(np.arange(1, gene_count + 1))
    cells = (y * 10 // size * 10 + x * 10 // size).astype(np.int32)
    cells[rng.random(count) < 0.1] = -1
    return Transcripts(x, y, rng.choice(gene_count, count, p=abundances / abundances.sum()), cells)


def build_correction(raw_counts, corrected_counts, is_passing=None):
    """Return the correction of dense (imported cells, genes) counts."""
    pass_mask = None if is_passing is None else PassMask(uuid.uuid4().hex, is_passing)
    rows = slice(None) if is_passing is None else is_passing
    raw = sparse.csr_array(raw_counts[rows].astype(np.float32))
    corrected_values = corrected_counts[rows][raw_counts[rows] > 0].astype(np.float32)
    corrected = sparse.csr_array((corrected_values, raw.indices, raw.indptr), raw.shape)
    panels = GenePanels(np.ones((1, raw.shape[1]), bool), np.zeros(raw.shape[0], int))
    layers = (
        SparseLayer(name, uuid.uuid4().hex, "counts", matrix, matrix.tocsc(), panels)
        for name, matrix in (("raw", raw), ("corrected", corrected))
    )
    return Correction(*layers, pass_mask)
