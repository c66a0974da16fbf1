"""Reading of a study's sources with their format readers, and their combination into one dataset."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import pyarrow as pa

from nichelens.data.core.imported_dataset import ImportedSource
from nichelens.data.readers.common.field_roles import check_role_options
from nichelens.data.readers.common.genes import drop_control_features
from nichelens.data.readers.common.import_options import NO_MATRIX, ImportOptions
from nichelens.data.readers.common.limits import check_size_limits
from nichelens.data.readers.common.raw_dataset import PositionScale, RawDataset
from nichelens.data.readers.common.type_conversion import parse_numeric_column
from nichelens.data.readers.detection.format_specs import DERIVED_SUFFIX, FormatRank
from nichelens.data.readers.detection.sources import DataSource
from nichelens.data.readers.formats.cell_bundle import read_cell_bundle
from nichelens.data.readers.formats.cosmx import read_cosmx
from nichelens.data.readers.formats.count_table import read_count_table
from nichelens.data.readers.formats.loom import read_loom
from nichelens.data.readers.formats.merscope import read_merscope
from nichelens.data.readers.formats.proseg import read_proseg
from nichelens.data.readers.formats.stereoseq.reader import read_stereoseq
from nichelens.data.readers.formats.tenx import read_tenx
from nichelens.data.readers.formats.visium import read_visium
from nichelens.data.readers.formats.xenium import read_xenium
from nichelens.data.readers.inference.cosmx_pixel_size import correct_prototype_scale
from nichelens.data.readers.inference.embedding_columns import add_loom_embedding
from nichelens.data.readers.inference.visium_slides import drop_off_tissue_spots, scale_visium_slides
from nichelens.data.readers.pipeline.concatenation import concatenate_datasets
from nichelens.data.readers.pipeline.sections import assign_sections, check_section_column, join_sample_sheet
from nichelens.data.readers.pipeline.study import Study, StudyMember
from nichelens.data.readers.pipeline.validation import resolve_positions, validate_values
from nichelens.data.readers.tables.sample_sheet import SCALE_COLUMN, SampleSheet
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.filesystem import is_directory


def _read_anndata(files: dict[str, Path], options: ImportOptions) -> RawDataset:
    # This import is deferred, because the web process imports this module and must not load anndata.
    from nichelens.data.readers.formats.h5ad import read_anndata

    dataset, path = read_anndata(files, options), files["counts"]
    if is_directory(path) and not is_directory(path / "var") and options.matrix != NO_MATRIX:
        from nichelens.data.readers.imaging.derived_datasets import add_spatialdata_counts

        return add_spatialdata_counts(dataset, path, options)
    return dataset


def _read_derived(vendor_key: str, files: dict[str, Path], options: ImportOptions) -> RawDataset:
    from nichelens.data.readers.imaging.derived_datasets import read_derived_dataset  # loads the image libraries

    return read_derived_dataset(vendor_key, files, options)


def _read_mudata(files: dict[str, Path], options: ImportOptions) -> RawDataset:
    from nichelens.data.readers.formats.h5mu import read_mudata  # loads anndata

    return read_mudata(files, options)


# The reader function for each `FileFormat.reader`.
READERS: dict[str, Callable[[dict[str, Path], ImportOptions], RawDataset]] = {
    "cell_bundle": read_cell_bundle,
    "cosmx": read_cosmx,
    "loom": read_loom,
    "merscope": read_merscope,
    "count_table": read_count_table,
    "proseg": read_proseg,
    "stereoseq": read_stereoseq,
    "tenx": read_tenx,
    "visium": read_visium,
    "xenium": read_xenium,
    "h5ad": _read_anndata,
    "h5mu": _read_mudata,
    **{key + DERIVED_SUFFIX: partial(_read_derived, key) for key in ("cosmx", "merscope", "xenium")},
}


def read_study(study: Study, options: ImportOptions, progress: Progress) -> RawDataset:
    """Read and concatenate the members of `study`, assign their sections, and join the sample sheet."""
    members, sheet = study.members, study.sheet
    datasets = []
    for index, member in enumerate(members):
        progress.start_stage(f"Reading {member.name}", index / len(members), (index + 1) / len(members))
        datasets.append(_override_scale(_read_source(member.source, options), member, sheet, options))
    check_section_column(options.section, datasets, sheet)
    if len(datasets) > 1 or members[0].sheet_row is not None:
        datasets = assign_sections(datasets, members, options.section, sheet)
    dataset = concatenate_datasets(datasets, [member.name for member in members]) if len(datasets) > 1 else datasets[0]
    check_role_options(options, dataset.field_roles)
    if study.parts:
        selected_part, *other_parts = study.parts
        dataset = dataset.with_alternatives("part", selected_part, study.parts)
        dataset = dataset.with_notes(f"Read {selected_part!r}; the other parts are {format_choices(other_parts)}.")
    cell_counts = [len(source_dataset.cell_ids) for source_dataset in datasets]
    sources = (
        ImportedSource(
            path=str(member.source.path), first_cell=end - n_cells, n_cells=n_cells, positions=options.positions
        )
        for member, n_cells, end in zip(members, cell_counts, accumulate(cell_counts), strict=True)
    )
    dataset = replace(dataset, sources=tuple(sources))
    return dataset if sheet is None else join_sample_sheet(dataset, sheet, members, cell_counts, options.section)


def _read_source(source: DataSource, options: ImportOptions) -> RawDataset:
    """Run the format reader, then apply the validation and the heuristics that all formats share."""
    files = source.files | ({"cells": Path(options.cells)} if options.cells else {})
    dataset = READERS[source.format.reader](files, options)
    pa.default_memory_pool().release_unused()  # Arrow would otherwise retain the parser's buffers
    if dataset.cell_ids.empty:
        raise NichelensError(f"{source.path.name} has no cells.")
    check_size_limits(source.path.name, *dataset.values.shape)  # some readers learn the orientation only at the end
    is_export = dataset.roles is not None
    if not is_export:
        dataset = add_loom_embedding(drop_control_features(dataset, keep_controls=options.keep_controls))
        dataset = replace(dataset, is_instrument_output=source.format.rank == FormatRank.INSTRUMENT_OUTPUT)
    dataset = resolve_positions(validate_values(dataset, options.values, source.path.name), options)
    if not (dataset.has_expression or dataset.positions is not None or is_export or options.matrix == NO_MATRIX):
        raise NichelensError(f"{source.path.name} has no expression values, and no coordinates to analyse alone.")
    if not is_export:
        dataset = correct_prototype_scale(scale_visium_slides(dataset))
        dataset = drop_off_tissue_spots(dataset, keep_off_tissue=options.keep_off_tissue)
    if dataset.format_name in ("Baysor", "ProSeg"):
        # Their clusters only guide the segmentation, and must not be inferred as the cell type label.
        dataset = replace(dataset, columns=dataset.columns.rename(columns={"cluster": "segmentation_cluster"}))
    return dataset


def _override_scale(
    dataset: RawDataset, member: StudyMember, sheet: SampleSheet | None, options: ImportOptions
) -> RawDataset:
    """Apply the scale from `options` or the sample sheet. This must precede the conversion to a common unit."""
    if options.um_per_unit is not None:
        return replace(dataset, position_scale=PositionScale(options.um_per_unit or None))
    if sheet and SCALE_COLUMN in sheet.table and member.sheet_row is not None:
        um_per_unit = float(parse_numeric_column(sheet.table, SCALE_COLUMN)[member.sheet_row])
        if um_per_unit > 0:
            return replace(dataset, position_scale=PositionScale(um_per_unit, "according to the sample sheet"))
    return dataset
