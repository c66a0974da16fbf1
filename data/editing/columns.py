"""Edits of a dataset's metadata columns and their roles.

`add_column` and `set_roles` store their edit. The other functions return an unsaved snapshot, so that several of them
can be combined in one `commit_edit`.
"""

import copy
from collections.abc import Sequence

import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.manifest import Roles
from nichelens.data.editing.colours import replace_chosen_colours
from nichelens.data.editing.transactions import Proposal, ReviewCallback, commit_edit
from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.metadata import to_categorical, to_numeric
from nichelens.data.readers.inference.section_splitting import split_overlapping_sections
from nichelens.data.readers.pipeline.import_warnings import iter_design_warnings
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count


def list_metadata_columns(dataset: Dataset) -> list[str]:
    """Return the names of the columns that were imported, joined or labelled, but not those of results."""
    return list(dataset.column_entries)


def list_categorical_columns(dataset: Dataset) -> list[str]:
    """Return the names of the categorical metadata columns."""
    return [name for name in list_metadata_columns(dataset) if dataset.get_column(name).kind == "category"]


def add_column(
    dataset: Dataset, name: str, values: pd.Series, *, replace: bool = False, review: ReviewCallback | None = None
) -> Dataset:
    """Store a new metadata column.

    Parameters
    ----------
    values
        One value per cell, in the dataset's order.
    replace
        Whether an existing metadata column called `name` may be replaced. A result's column never is.
    review
        See `commit_edit`.

    Returns
    -------
    The stored snapshot.
    """
    name = name.strip()
    if not name:
        raise NichelensError("A column needs a name that is not empty.")
    if len(values) != dataset.n_cells:
        raise NichelensError(
            f"Column {name!r} has {format_count(len(values), 'value')}, but needs one for each of the "
            f"{format_count(dataset.n_cells, 'cell')}."
        )

    def propose_column(latest: Dataset) -> Proposal:
        existing_column = latest.columns.get(name)
        if existing_column and (existing_column.source_task or not replace):
            raise NichelensError(f"{dataset.name} already has a column {name!r}. Choose another name.")
        warnings = [f"This replaces the column {name!r}."] if existing_column else []
        return Proposal(latest.with_column(name, values), warnings=warnings)

    return commit_edit(dataset, propose_column, review)


def convert_column_kind(dataset: Dataset, name: str, *, categorical: bool) -> Dataset:
    """Convert a metadata column to categories, or to numbers if `categorical` is False."""
    name = _resolve_column_name(dataset, name)
    if dataset.get_column(name).kind == ("category" if categorical else "number"):
        return dataset
    if not categorical:
        _validate_has_no_role(dataset, name, "must be categorical")
    values = dataset.unfiltered.get_column(name).series.rename(name)
    return dataset.with_column(name, to_categorical(values) if categorical else to_numeric(values))


def drop_column(dataset: Dataset, name: str) -> Dataset:
    """Remove a metadata column from the manifest. Its file stays, so that the edit can be undone.

    If it is an editable column with the label role, that role returns to the column of which it is a copy, if any.
    """
    if name in dataset.columns and name not in dataset.column_entries:
        raise NichelensError(f"Column {name!r} belongs to a result, so it cannot be deleted.")
    name = _resolve_column_name(dataset, name)
    if name == dataset.roles.label and dataset.is_editable(name):
        record = dataset.manifest.renames.get(name)
        source = record.source_column if record and record.source_column != name else None
        label = source if source in list_categorical_columns(dataset) else None
        dataset = dataset.with_manifest(roles=copy.replace(dataset.roles, label=label))
    _validate_has_no_role(dataset, name, "cannot be deleted")
    dataset = replace_chosen_colours(dataset, name, {})
    return dataset.with_manifest(columns=tuple(entry for key, entry in dataset.column_entries.items() if key != name))


def propose_column_deletion(dataset: Dataset, name: str) -> Proposal:
    """Propose `drop_column`, with warnings that say what happens to the cell types."""
    edited, warnings = drop_column(dataset, name), [f"This deletes the column {name!r}."]
    if edited.roles != dataset.roles:
        successor = f"the column {edited.label_column!r}" if edited.label_column else "new clusters"
        warnings.append(f"It holds the cell types, which will then be {successor}.")
    return Proposal(edited, warnings=warnings)


def set_roles(dataset: Dataset, roles: Roles) -> Dataset:
    """Store `roles` exactly as they are, and return the stored snapshot."""
    return commit_edit(dataset, lambda latest: Proposal(latest.with_manifest(roles=roles)))


def change_roles(
    dataset: Dataset,
    *,
    section: str | None = None,
    replicate: str | None = None,
    condition: str | None = None,
    label: str | None = None,
) -> Dataset:
    """Assign roles to columns, and convert those columns to categories.

    A new replicate column can also split the sections; see `split_sections`.

    Parameters
    ----------
    section, replicate, condition, label
        The name of a metadata column, "" to remove the role, or None to leave it unchanged.
    """
    roles = dataset.roles.to_dict()
    requested_roles = Roles(section=section, replicate=replicate, condition=condition, label=label)
    for role, name in requested_roles.to_dict().items():
        if name is not None:
            roles[role] = _resolve_column_name(dataset, name) if name else None
    for name in filter(None, roles.values()):
        if dataset.get_column(name).kind != "category":
            dataset = convert_column_kind(dataset, name, categorical=True)
    is_section_removed = dataset.roles.section is not None and section == ""
    dataset = dataset.with_manifest(roles=Roles(**roles))
    return split_sections(dataset) if replicate and not is_section_removed else dataset


def split_sections(dataset: Dataset, column_names: Sequence[str] = ()) -> Dataset:
    """Split the sections in which replicates, or groups of `column_names`, overlap in space, as the import does."""
    if not dataset.is_spatial or dataset.manifest.is_registered:
        return dataset
    imported = dataset.unfiltered  # an excluded cell needs a section too, because it can be restored
    roles, positions = dataset.roles, imported.layout("measured").positions
    columns = _build_table(imported, roles.section, roles.replicate, roles.label, *column_names)
    is_grid = dataset.manifest.observation_type != "cells"
    values = imported.sparse_layer().by_cell if dataset.has_expression else None
    split = split_overlapping_sections(positions, columns, roles, values, is_grid=is_grid)
    if split is None or (name := split.name) is None:
        return dataset
    if split.sections is not None:
        sections = to_categorical(split.sections)
        while name in dataset.columns and not imported.get_column(name).series.equals(sections):
            name += "_"
        dataset = dataset if name in dataset.columns else dataset.with_column(name, sections)
    return dataset.with_manifest(roles=copy.replace(roles, section=name))


def list_design_notes(before: Dataset, after: Dataset) -> list[str]:
    """Return warnings and notes about the experimental design after a change of roles."""
    replicate, condition = after.roles.replicate, after.roles.condition
    notes = list(iter_design_warnings(_build_table(after, replicate, condition), replicate, condition))
    if after.roles.section and after.roles.section != before.roles.section:
        notes.append(
            f"Sections now come from the column {after.roles.section!r}. Cells in different sections are never "
            "neighbours."
        )
    return notes


def _build_table(dataset: Dataset, *column_names: str | None) -> pd.DataFrame:
    return pd.DataFrame({name: dataset.get_column(name).series for name in column_names if name})


def _resolve_column_name(dataset: Dataset, name: str) -> str:
    """Return the metadata column that matches `name`, ignoring letter case and separators."""
    column_names = list_metadata_columns(dataset)
    if (column_name := find_column(column_names, name)) is None:
        raise NichelensError(f"{dataset.name} has no column {name!r}. It has {format_choices(column_names)}.")
    return column_name


def _validate_has_no_role(dataset: Dataset, name: str, consequence: str) -> None:
    for role, column_name in dataset.roles.to_dict().items():
        if column_name == name:
            raise NichelensError(f"Column {name!r} is the {role}, so it {consequence}. Change that role first.")
