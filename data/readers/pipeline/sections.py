"""Assignment of cells to sections, and joining of the sample sheet's columns."""

from dataclasses import replace

import numpy as np
import pandas as pd

from nichelens.data.readers.common.headers import find_column, normalize_header
from nichelens.data.readers.common.metadata import infer_role_column
from nichelens.data.readers.common.raw_dataset import RawDataset
from nichelens.data.readers.common.type_conversion import infer_numeric_columns, to_strings
from nichelens.data.readers.inference.section_splitting import get_base_section
from nichelens.data.readers.pipeline.study import StudyMember
from nichelens.data.readers.tables.sample_sheet import SECTION_COLUMN, SampleSheet, find_sheet_rows
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, pluralize


def find_section_column(dataset: RawDataset, requested: str | None) -> str | None:
    """Return the first that exists: the column of source names, the `requested` column or an inferred column."""
    requested_column = find_column(dataset.columns, requested) if requested else None
    return dataset.section_column or requested_column or infer_role_column(dataset.columns, SECTION_COLUMN)


def check_section_column(requested: str | None, datasets: list[RawDataset], sheet: SampleSheet | None) -> None:
    """Raise `NichelensError` if the `requested` section column is in none of `datasets` and not in `sheet`."""
    if not requested or requested == SECTION_COLUMN:
        return
    if sheet and normalize_header(sheet.section_header) == normalize_header(requested):
        return
    for dataset in datasets:
        if find_column(dataset.columns, requested) or get_base_section(requested, dataset.columns) != requested:
            return
    raise NichelensError(
        f"There is no column {requested!r} to use as the section. Choose from {format_choices(datasets[0].columns)}."
    )


def assign_sections(
    datasets: list[RawDataset], members: list[StudyMember], requested: str | None, sheet: SampleSheet | None
) -> list[RawDataset]:
    """Add the column `section` to each source of a study.

    A source is one section, named after its member, unless it contains several. If section names then collide between
    sources, they are prefixed with the member's name.

    Parameters
    ----------
    datasets, members
        The sources and their names, in the same order.
    requested
        The section column that the user named, if any.
    sheet
        The sample sheet, if any.
    """
    sections_by_member = [
        _find_internal_sections(dataset, member, requested, sheet)
        for dataset, member in zip(datasets, members, strict=True)
    ]
    names: list[str] = []
    for member, sections in zip(members, sections_by_member, strict=True):
        names += [member.name] if sections is None else list(sections.dropna().unique())
    has_duplicate_names = len(set(names)) < len(names)
    labelled_datasets = []
    for dataset, member, sections in zip(datasets, members, sections_by_member, strict=True):
        if sections is None:
            columns = dataset.columns.rename(columns={SECTION_COLUMN: "section_in_file"}).assign(section=member.name)
        else:
            prefix = f"{member.name}/" if has_duplicate_names else ""
            columns = dataset.columns.assign(section=(prefix + sections).fillna(member.name))
        labelled_datasets.append(replace(dataset, columns=columns, section_column=SECTION_COLUMN))
    return labelled_datasets


def _find_internal_sections(
    dataset: RawDataset, member: StudyMember, requested: str | None, sheet: SampleSheet | None
) -> pd.Series | None:
    """Return the sections within one source, or None if the source as a whole is the section."""
    if requested and (requested_column := find_column(dataset.columns, requested)):
        return to_strings(dataset.columns[requested_column])
    column = dataset.roles.section if dataset.roles else infer_role_column(dataset.columns, SECTION_COLUMN)
    if column is None:
        return None
    sections = to_strings(dataset.columns[column])
    is_listed_by_section = sheet and not sheet.has_section(member.name) and sheet.has_section(sections[0])
    return sections if is_listed_by_section or sections.nunique() > 1 else None


def join_sample_sheet(
    dataset: RawDataset, sheet: SampleSheet, members: list[StudyMember], cell_counts: list[int], requested: str | None
) -> RawDataset:
    """Add the columns of `sheet` to the cells, matching its rows by path, by field of view or by section.

    Parameters
    ----------
    dataset
        The concatenated sources.
    sheet
        The sample sheet.
    members, cell_counts
        The sources, and the number of cells of each.
    requested
        The section column that the user named, if any.
    """
    if "path" in sheet.table:
        row_indices = np.repeat(np.array([member.sheet_row for member in members]), cell_counts)
        return _join_sheet_rows(dataset, sheet, row_indices, keys=["path", SECTION_COLUMN])
    if "fov" in sheet.table and (SECTION_COLUMN not in sheet.table or find_column(dataset.columns, "fov")):
        return _join_sheet_by_fov(dataset, sheet, requested)
    return _join_sheet_by_section(dataset, sheet, requested, members[0].name)


def _join_sheet_by_section(
    dataset: RawDataset, sheet: SampleSheet, requested: str | None, source_name: str
) -> RawDataset:
    """Join by section name. A dataset without a section column is one section named `source_name`."""
    column = find_section_column(dataset, requested)
    if column is None:
        column = SECTION_COLUMN
        dataset = replace(dataset, columns=dataset.columns.assign(section=source_name))
    row_indices = _require_sheet_rows(dataset.columns[column], sheet, SECTION_COLUMN)
    return _join_sheet_rows(replace(dataset, section_column=column), sheet, row_indices, keys=[SECTION_COLUMN])


def _join_sheet_by_fov(dataset: RawDataset, sheet: SampleSheet, requested: str | None) -> RawDataset:
    """Join by field of view, which divides a single slide into specimens."""
    column = find_column(dataset.columns, "fov")
    if column is None:
        raise NichelensError(f"{sheet.name} lists fields of view, but the cells have no column 'fov'.")
    fovs, slide_column = dataset.columns[column], find_section_column(dataset, requested)
    if slide_column and dataset.columns[slide_column].groupby(fovs, observed=True).nunique().max() > 1:
        raise NichelensError(
            f"{sheet.name} lists fields of view, but their numbers repeat between the slides. Add the slides without "
            "the sheet, then join a table of cells that names the specimen of each cell."
        )
    dataset = replace(dataset, section_column=SECTION_COLUMN if SECTION_COLUMN in sheet.table else None)
    return _join_sheet_rows(dataset, sheet, _require_sheet_rows(fovs, sheet, "fov"), keys=["fov"])


def _require_sheet_rows(values: pd.Series, sheet: SampleSheet, key: str) -> np.ndarray:
    """Return the row of `sheet` whose column `key` equals each of `values`. Raise if a value has no row."""
    row_indices = find_sheet_rows(values, sheet.table[key], sheet.name)
    if len(unlisted_values := values[row_indices < 0].dropna().unique()):
        raise NichelensError(
            f"{sheet.name} has no row for the {key} {format_choices(unlisted_values.tolist())}. "
            f"It lists {format_choices(sheet.table[key].dropna())}."
        )
    return row_indices


def _join_sheet_rows(dataset: RawDataset, sheet: SampleSheet, row_indices: np.ndarray, keys: list[str]) -> RawDataset:
    """Add the sheet's columns except `keys`, given each cell's row in `row_indices`."""
    used_rows = np.unique(row_indices[row_indices >= 0])
    sample_table = infer_numeric_columns(sheet.table.drop(columns=keys, errors="ignore").iloc[used_rows])
    columns = sample_table.reindex(row_indices).reset_index(drop=True)
    notes = [f"Columns from {sheet.name}: {format_choices(columns)}.", *sheet.notes]
    if n_unused := len(sheet.table) - len(used_rows):
        notes.append(
            f"{format_count(n_unused, 'row')} of {sheet.name} {pluralize(n_unused, 'matches', 'match')} nothing in "
            "the imported data."
        )
    return replace(dataset.with_columns(columns), sheet_columns=tuple(columns)).with_notes(*notes)
