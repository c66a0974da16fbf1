"""Datasets from output that lacks its count matrix or its cell table, which its transcripts or outlines replace."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from nichelens.data.imaging.sources import ImagingSource, TranscriptSource
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.common.limits import check_size_limits
from nichelens.data.readers.common.positions import MERSCOPE_SCALE, XENIUM_SCALE, infer_cosmx_scale
from nichelens.data.readers.common.raw_dataset import (
    WARNING_PREFIX,
    PositionScale,
    RawDataset,
    build_feature_table,
    build_id_index,
)
from nichelens.data.readers.common.type_conversion import infer_numeric_columns
from nichelens.data.readers.detection.format_specs import (
    COSMX_TRANSCRIPTS,
    MERSCOPE_OUTLINES,
    MERSCOPE_TRANSCRIPTS,
    XENIUM_OUTLINES,
    XENIUM_TRANSCRIPTS,
    FilePattern,
)
from nichelens.data.readers.formats.merscope import read_merscope_counts
from nichelens.data.readers.formats.tenx import read_tenx
from nichelens.data.readers.imaging.cosmx import read_cosmx_imaging
from nichelens.data.readers.imaging.cosmx_fields import COORDINATE_COLUMNS, read_field_frames
from nichelens.data.readers.imaging.merscope import read_merscope_imaging
from nichelens.data.readers.imaging.source_cells import to_arrow_ids
from nichelens.data.readers.imaging.source_files import NO_AFFIXES, SourceFiles
from nichelens.data.readers.imaging.table_streams import encode_text, has_columns, to_numbers
from nichelens.data.readers.imaging.xenium import read_xenium_imaging
from nichelens.data.readers.tables.table_reader import UNNAMED_FIRST_COLUMN, read_table
from nichelens.data.runtime.errors import NichelensError


@dataclass(frozen=True)
class _Vendor:
    read_imaging: Callable[[SourceFiles], list[ImagingSource]]
    transcripts: FilePattern
    scale: PositionScale
    outlines: FilePattern | None = None
    read_counts: Callable[[dict[str, Path], ImportOptions], RawDataset] | None = None


VENDORS = {
    "xenium": _Vendor(read_xenium_imaging, XENIUM_TRANSCRIPTS, XENIUM_SCALE, XENIUM_OUTLINES, read_tenx),
    "merscope": _Vendor(
        read_merscope_imaging, MERSCOPE_TRANSCRIPTS, MERSCOPE_SCALE, MERSCOPE_OUTLINES, read_merscope_counts
    ),
    "cosmx": _Vendor(read_cosmx_imaging, COSMX_TRANSCRIPTS, infer_cosmx_scale(pd.DataFrame())),
}


def read_derived_dataset(vendor_key: str, files: dict[str, Path], options: ImportOptions) -> RawDataset:
    """Read a format whose `files["counts"]` is a table of transcripts, or a matrix with only `files["outlines"]`."""
    vendor, path = VENDORS[vendor_key], files["counts"]
    affixes = vendor.transcripts.match_affixes(path.name)
    is_counted = affixes is not None
    if vendor.outlines and not is_counted:
        affixes = vendor.outlines.match_affixes(files["outlines"].name)
    # Only these files were checked against the permitted directories.
    source_files = SourceFiles(path.parent, affixes or NO_AFFIXES, files, True, list(files.values()))
    (source,) = vendor.read_imaging(source_files)
    if not source.read_cells or (is_counted and not source.transcripts):
        used_name = path.name if is_counted else files["outlines"].name
        raise NichelensError(next((text for text in source.problems if used_name in text), f"{used_name} is empty."))
    cells = source.read_cells()
    if is_counted and source.transcripts:
        values, genes = count_transcripts(source.transcripts, cells.ids, path.name)
        dataset = RawDataset(
            source.format_name, values, build_feature_table(genes), build_id_index(cells.ids.to_pandas())
        )
        dataset = dataset.with_notes(
            f"{WARNING_PREFIX}there is no count matrix, so the assigned transcripts in {path.name} are counted."
        )
    else:
        assert vendor.read_counts
        dataset = replace(vendor.read_counts(files, options), format_name=source.format_name)
    if "cells" in files and len(table := read_table(files["cells"])) == len(dataset.cell_ids):
        dataset = dataset.with_columns(
            infer_numeric_columns(table.drop(columns=["cell_id", "EntityID", UNNAMED_FIRST_COLUMN], errors="ignore"))
        )
    elif "cells" not in files:
        origin = f"outlines in {files['outlines'].name}" if source.outlines else "transcripts"
        dataset = dataset.with_notes(
            f"There is no cell table, so coordinates are the centroids of the cells' {origin}."
        )
    rows = to_numbers(pc.index_in(to_arrow_ids(dataset.cell_ids), cells.ids.cast(pa.string())).fill_null(-1))
    if not (rows >= 0).any():
        raise NichelensError(f"No cell of {path.name} has an outline. Check that the files come from one segmentation.")
    positions = np.vstack([cells.positions, [np.nan, np.nan]])[rows]
    dataset = replace(dataset, positions=positions, position_scale=vendor.scale, y_down=vendor_key != "cosmx")
    if vendor_key != "cosmx":
        return dataset
    return (
        replace(dataset, position_scale=infer_cosmx_scale(dataset.columns))
        if "fov" in dataset.columns
        else _add_cosmx_columns(dataset, path)
    )


def _add_cosmx_columns(dataset: RawDataset, transcript_path: Path) -> RawDataset:
    """Add the field of view, and the local x coordinate from which the pipeline recognises the prototype's pixels."""
    assert dataset.positions is not None
    columns = pd.DataFrame({"fov": [int(cell_id.partition("_")[0]) for cell_id in dataset.cell_ids]})
    if has_columns(transcript_path, COORDINATE_COLUMNS):
        frames = read_field_frames(transcript_path, fields=set(columns["fov"]))
        local_positions = (dataset.positions - frames.get_origins(columns["fov"].to_numpy())) * frames.signs
        columns[["CenterX_local_px", "CenterY_local_px"]] = local_positions
    return dataset.with_columns(columns)


def count_transcripts(
    transcripts: TranscriptSource, cell_ids: pa.Array, file_name: str
) -> tuple[sparse.csr_array, list[str]]:
    """Return the cells x genes counts of the assigned transcripts, and the genes in alphabetical order."""
    cell_indices, gene_indices = pd.Index(cell_ids.to_pandas()), dict[str, int]()
    blocks: list[sparse.csr_array] = []
    for batch in transcripts.read_batches():
        if batch.cell_ids is None:
            continue
        ids, genes = encode_text(batch.cell_ids), encode_text(batch.genes)
        rows = np.append(cell_indices.get_indexer(ids.dictionary.to_pandas()), -1)[
            to_numbers(ids.indices.fill_null(-1))
        ]
        gene_codes = [gene_indices.setdefault(gene, len(gene_indices)) for gene in genes.dictionary.to_pylist()]
        columns = np.array(gene_codes, np.int32)[to_numbers(genes.indices)[rows >= 0]]
        shape = len(cell_ids), len(gene_indices)
        blocks.append(sparse.csr_array((np.ones(len(columns), np.float32), (rows[rows >= 0], columns)), shape))
        # Merging blocks of similar size sums each entry a logarithmic number of times.
        while len(blocks) > 1 and blocks[-2].nnz <= 2 * blocks[-1].nnz:
            blocks[-2].resize(shape)
            blocks[-2:] = [blocks[-2] + blocks[-1]]
        check_size_limits(file_name, *shape, sum(block.nnz for block in blocks))
    if not any(block.nnz for block in blocks):
        raise NichelensError(
            f"{file_name} lists single molecules, and assigns none to a cell. Segment the run first (with the vendor's "
            "software, Baysor or ProSeg), then add the output of the segmentation."
        )
    for block in blocks:
        block.resize(len(cell_ids), len(gene_indices))
    gene_names = sorted(gene_indices)
    return sum(blocks[1:], blocks[0])[:, [gene_indices[gene] for gene in gene_names]], gene_names


def add_spatialdata_counts(dataset: RawDataset, table_path: Path, options: ImportOptions) -> RawDataset:
    """Give a SpatialData table without gene names the counts of the store's transcripts, if these have cells."""
    from nichelens.data.readers.imaging.spatialdata import read_spatialdata_imaging  # loads anndata

    store = table_path.parent.parent
    # `DataSource.iter_files` has checked these directories.
    files = SourceFiles(
        store, permitted_directories=[table_path, *(store / kind for kind in ("shapes", "labels", "points"))]
    )
    sources = [
        source.transcripts for source in read_spatialdata_imaging(files, table_path, options) if source.transcripts
    ]
    note = f"{WARNING_PREFIX}the table has no gene names ('var')"
    if not dataset.cell_ids.is_unique or not any(
        next((batch.cell_ids is not None for batch in source.read_batches()), False) for source in sources
    ):
        return dataset.with_notes(f"{note}, so it is imported without expression.")
    transcripts = TranscriptSource(lambda: (batch for source in sources for batch in source.read_batches()), 0)
    values, genes = count_transcripts(transcripts, to_arrow_ids(dataset.cell_ids), store.name)
    dataset = replace(dataset, values=values, features=build_feature_table(genes))
    return dataset.with_notes(f"{note}, so the transcripts that the store assigns to each cell are counted instead.")
