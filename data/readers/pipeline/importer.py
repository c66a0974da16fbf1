"""The entry point of an import, which turns paths and options into an `ImportedDataset`.

The work has two stages, so that a preview can cache the first: `read_raw_dataset` reads the files, and
`finalize_dataset` applies the options that need no file access.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.core.manifest import Roles
from nichelens.data.core.missing_labels import MissingLabels, merge_overrides, validate_label_values
from nichelens.data.readers.common.genes import build_gene_table, make_names_unique
from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.common.metadata import (
    coerce_mostly_numeric_columns,
    convert_column_types,
    infer_role_column,
)
from nichelens.data.readers.common.raw_dataset import EXPORT_FORMAT, WARNING_PREFIX, RawDataset
from nichelens.data.readers.common.type_conversion import to_strings
from nichelens.data.readers.detection.format_specs import COUNT_TABLE
from nichelens.data.readers.inference.phenotypes import add_phenotype_column, find_phenotype_column
from nichelens.data.readers.inference.section_splitting import get_base_section, split_overlapping_sections
from nichelens.data.readers.inference.zero_filling import mark_zero_filled_genes
from nichelens.data.readers.pipeline.import_warnings import iter_import_warnings
from nichelens.data.readers.pipeline.sections import find_section_column
from nichelens.data.readers.pipeline.study import Study, resolve_study
from nichelens.data.readers.pipeline.study_reader import read_study
from nichelens.data.readers.pipeline.validation import convert_to_micrometres, resolve_positions
from nichelens.data.readers.tables.cell_tables import ID_COLUMN_NAMES, LOCAL_ID_COLUMN, join_cell_table
from nichelens.data.readers.tables.sample_sheet import DESIGN_ROLES
from nichelens.data.readers.tables.table_reader import read_table
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, pluralize
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.scratch_arrays import use_scratch_directory

# The fraction of an import's progress bar that reading takes. Storing takes the rest.
READ_PROGRESS_FRACTION = 0.75


def read_dataset(
    paths: Sequence[str | Path],
    options: ImportOptions | None = None,
    progress: Progress | None = None,
    permitted_directories: Sequence[Path] | None = None,
    scratch_directory: Path | None = None,
) -> ImportedDataset:
    """Read files or directories of any supported format as one dataset.

    Parameters
    ----------
    paths
        The inputs. Several paths become the sections of one dataset. It may be empty if the sample sheet lists paths.
    options
        Overrides for what the readers detect.
    progress
        Receives one stage per source.
    permitted_directories
        If given, reading any file outside these directories is an error.
    scratch_directory
        If given, a matrix that would fill over a quarter of the memory is held in temporary files there.

    Returns
    -------
    The dataset, ready to be stored with `Library.add_dataset`.
    """
    options = options or ImportOptions()
    study = resolve_study([Path(path).expanduser().absolute() for path in paths], options, permitted_directories)
    with use_scratch_directory(scratch_directory):
        imported = finalize_dataset(read_raw_dataset(study, options, progress or Progress()), options)
    source_paths = dict.fromkeys(str(path.resolve()) for path in (*study.files, *options.table_paths))
    return replace(imported, source_paths=tuple(source_paths))


def read_raw_dataset(study: Study, options: ImportOptions, progress: Progress) -> RawDataset:
    """Read all sources of `study`, and join the sample sheet and the cell table. This is the slow stage."""
    readers = [member.source.format.reader for member in study.members]
    # The count table reader joins the cell table itself, because it needs the ids to infer the orientation.
    if not options.cells or readers == [COUNT_TABLE.reader]:
        return read_study(study, options, progress)
    cell_table = read_table(Path(options.cells), expected=ID_COLUMN_NAMES)
    dataset = read_study(study, copy.replace(options, cells=None, xy=()), progress)
    section = find_section_column(dataset, options.section)
    return resolve_positions(join_cell_table(_make_cell_ids_unique(dataset, section), cell_table, section), options)


def finalize_dataset(dataset: RawDataset, options: ImportOptions) -> ImportedDataset:
    """Resolve the roles, unit, sections, gene panels and column types. `dataset` is not modified."""
    if not dataset.has_expression and dataset.roles is None:
        dataset = add_phenotype_column(dataset)
    roles, role_notes = _resolve_roles(dataset, options)
    dataset = convert_to_micrometres(dataset, options.um_per_unit).with_notes(*role_notes)
    dataset, roles = _split_overlapping_images(dataset, roles, options)
    dataset, is_zero_filled = mark_zero_filled_genes(_make_cell_ids_unique(dataset, roles.section), roles, options)
    gene_table, panels = build_gene_table(dataset.features), dataset.gene_panels
    columns, column_notes = _resolve_column_types(dataset, roles, options)
    positions = None if dataset.positions is None else _mask_invalid_positions(dataset.positions)
    imported = ImportedDataset(
        values=dataset.values,
        is_counts=dataset.value_kind == "counts",
        genes=gene_table,
        cell_ids=pd.Index(dataset.cell_ids, name=None),
        columns=columns,
        roles=roles,
        positions=positions,
        unit="µm" if positions is not None and dataset.position_scale.um_per_unit else None,
        y_down=dataset.y_down if options.y_down is None else options.y_down,
        is_registered=dataset.is_registered if options.registered is None else options.registered,
        embeddings=dataset.embeddings,
        gene_panel_masks=panels.is_measured if panels else None,
        cell_panel_indices=panels.cell_panel_indices if panels else None,
        source=dataset.format_name,
        orientation=dataset.orientation,
        is_simulated=dataset.is_simulated,
        observation_type=dataset.observation_type,
        um_per_file_unit=dataset.um_per_file_unit,
        zero_filled_genes=tuple(gene_table["name"][is_zero_filled]),
        stated_scale=dataset.value_scale,
        missing_labels=merge_overrides(dataset.missing_labels, options.missing_label, options.real_label),
        colours=dataset.colours,
        sources=dataset.sources,
    )
    validate_label_values((values for _, values in columns.items()), (*options.missing_label, *options.real_label))
    notes = (*dataset.notes, *column_notes, *_describe_missing_labels(imported), *iter_import_warnings(imported))
    return replace(imported, notes=notes)


def _resolve_column_types(dataset: RawDataset, roles: Roles, options: ImportOptions) -> tuple[pd.DataFrame, list[str]]:
    """Return the metadata with its final dtypes, and notes. Types are not inferred for a Nichelens export."""
    categorical_columns = {_require_column(dataset, name) for name in options.categorical}
    categorical_columns.update(filter(None, roles.to_dict().values()))
    numeric_columns = {_require_column(dataset, name) for name in options.numeric}
    is_export = dataset.format_name == EXPORT_FORMAT
    fixed_columns = set(dataset.columns) if is_export else categorical_columns | numeric_columns
    columns, notes = coerce_mostly_numeric_columns(dataset.columns, exclude=fixed_columns)
    return convert_column_types(columns, categorical_columns, numeric_columns, infer=not is_export), notes


def _mask_invalid_positions(positions: np.ndarray) -> np.ndarray:
    """Set all coordinates of a cell to NaN if any is not finite. Raise if that applies to every cell."""
    positions = np.where(np.isfinite(positions).all(axis=1, keepdims=True), positions, np.nan)
    if np.isnan(positions).all():
        raise NichelensError(
            "No cell has valid coordinates. Select others with --positions or --xy, or use --positions none for "
            "dissociated cells."
        )
    return positions


def _split_overlapping_images(dataset: RawDataset, roles: Roles, options: ImportOptions) -> tuple[RawDataset, Roles]:
    """Replace the sections with finer ones if they contain superimposed images, unless `options` prevent it."""
    is_disabled = options.section == "" or options.registered or not options.split_sections
    if dataset.positions is None or dataset.format_name == EXPORT_FORMAT or is_disabled:
        return dataset, roles
    columns = dataset.columns
    if dataset.is_instrument_output and not (options.xy or options.cells):
        # Instruments write global coordinates, so only separate specimens can overlap.
        columns = columns[list(dict.fromkeys(filter(None, (roles.section, roles.replicate))))]
    is_grid = dataset.observation_type != "cells"
    split = split_overlapping_sections(dataset.positions, columns, roles, dataset.values, is_grid=is_grid)
    if split is None:
        return dataset, roles
    if split.sections is not None:
        dataset = dataset.with_columns(split.sections.to_frame())
    return dataset.with_notes(split.note), copy.replace(roles, section=split.name)


def _describe_missing_labels(imported: ImportedDataset) -> list[str]:
    """Return a note on the cells whose label, such as "Unknown", is treated as missing, if there are any."""
    if imported.roles.label is None:
        return []
    missing_labels = MissingLabels(tuple(imported.missing_labels.items()), is_cell_type=True)
    sizes = imported.columns[imported.roles.label].value_counts()
    sizes = sizes[[size > 0 and str(name) in missing_labels for name, size in sizes.items()]]
    if sizes.empty:
        return []
    label_names = format_choices(map(str, sizes.index))
    return [
        f"{format_count(sizes.sum(), 'cell')} labelled {label_names} {pluralize(sizes.sum(), 'counts', 'count')} as "
        "unlabelled, not as a cell type."
    ]


def _require_column(dataset: RawDataset, name: str, purpose: str = "") -> str:
    if (column := find_column(dataset.columns, name)) is None:
        raise NichelensError(f"There is no column {name!r}{purpose}. Choose from {format_choices(dataset.columns)}.")
    return column


def _resolve_roles(dataset: RawDataset, options: ImportOptions) -> tuple[Roles, list[str]]:
    """Return the role columns, and a note for each that was inferred from its name.

    Replicate and condition determine every statistical test, so they come only from the user or the sample sheet.
    """
    roles, notes = (dataset.roles or Roles()).to_dict(), []
    for role in roles:
        requested_column = getattr(options, role)
        if role == "section" and requested_column:
            requested_column = get_base_section(requested_column, dataset.columns)
        if role == "section" and dataset.section_column and requested_column != "":
            roles[role] = dataset.section_column
        elif requested_column is not None:
            roles[role] = (
                _require_column(dataset, requested_column, f" to use as the {role}") if requested_column else None
            )
        elif role in DESIGN_ROLES and role in dataset.sheet_columns:
            roles[role] = role
        elif dataset.roles is None and (column := _infer_role(dataset, role)):
            roles[role] = column
            notes.append(f"The column {column!r} is used as the {role} because of its name.")
    return Roles(**roles), notes


def _infer_role(dataset: RawDataset, role: str) -> str | None:
    column = infer_role_column(dataset.columns, role)
    return column or (
        find_phenotype_column(dataset.columns) if role == "label" and not dataset.has_expression else None
    )


def _make_cell_ids_unique(dataset: RawDataset, section_column: str | None) -> RawDataset:
    """Prefix duplicated cell ids with their section, then number any that still repeat. The originals are stored."""
    ids = to_strings(dataset.cell_ids)
    if ids.is_unique:
        return dataset
    unique_ids = ids if section_column is None else to_strings(dataset.columns[section_column]).fillna("") + ":" + ids
    note = "Cell ids repeat between sections, so each is prefixed with its section."
    if n_duplicates := unique_ids.duplicated().sum():
        note = (
            f"{WARNING_PREFIX}{format_count(n_duplicates, 'cell id')} {pluralize(n_duplicates, 'repeats', 'repeat')} "
            f"and {pluralize(n_duplicates, 'was', 'were')} numbered. Are there several sections?"
        )
        unique_ids = make_names_unique(unique_ids)
    columns = dataset.columns.assign(**{LOCAL_ID_COLUMN: ids})
    return replace(dataset, cell_ids=pd.Index(unique_ids), columns=columns).with_notes(note)
