"""The partitions of the imported cells in which a technical failure shows: batches, replicates, sections and fields."""

import re
from functools import lru_cache

import numpy as np
import pandas as pd

from nichelens.data.core.columns import Column
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, combine_groups
from nichelens.data.runtime.hashing import compute_digest

FIELD_COLUMN = "field_of_view"  # names the derived column of fields whose numbers restart in each section
FIELD_NAME_PATTERN = re.compile(r"(fov|field([ _.]?of[ _.]?view)?|tile)([ _.]?(id|name|index|number))?", re.IGNORECASE)
BATCH_NAME_PATTERN = re.compile(r"(^|[ _.])(batch|run|slide|lane|plate|library|flow_?cell)($|[ _.]|id$)", re.IGNORECASE)
MAX_GROUPS = 20_000  # a column with more values identifies cells


def list_technical_columns(dataset: Dataset) -> list[Column]:
    """Return the distinct technical partitions of all imported cells that have several groups, coarsest first.

    These are the section, the replicate, the field of view, and each categorical metadata column that is named like a
    batch or is constant within each section. The condition and the cell type are biological, and are left out.
    """
    dataset, roles = dataset.unfiltered, dataset.roles
    sections = dataset.get_column(roles.section).groups if roles.section else None
    batch_names = [
        name
        for name, entry in dataset.column_entries.items()
        if entry.kind == "category" and name not in (roles.condition, roles.label)
        if BATCH_NAME_PATTERN.search(name) or (sections and _is_nested(sections, dataset.get_column(name).groups))
    ]
    role_columns = map(dataset.get_column, filter(None, (roles.section, roles.replicate)))
    columns: list[Column] = []
    for column in filter(None, [*role_columns, find_field_column(dataset), *map(dataset.get_column, batch_names)]):
        groups = column.groups
        is_duplicate = any(len(other.groups) == len(groups) and _is_nested(other.groups, groups) for other in columns)
        if 1 < len(groups) <= MAX_GROUPS and not is_duplicate:
            columns.append(column)
    return sorted(columns, key=lambda column: len(column.groups))


def find_field_column(dataset: Dataset) -> Column | None:
    """Return the field of view of each imported cell. A field is named with its section if its number is ambiguous."""
    dataset, section = dataset.unfiltered, dataset.roles.section
    name = next(filter(FIELD_NAME_PATTERN.fullmatch, dataset.column_entries), None)
    if name is None or len((fields := dataset.get_column(name)).groups) > MAX_GROUPS:
        return None
    if section is None or _is_nested(fields.groups, dataset.get_column(section).groups):
        return fields
    return _qualify_fields(dataset.get_column(section).groups, fields.groups)


def get_grouping_column(dataset: Dataset, name: str) -> Column:
    """Return the column `name` of all imported cells, which may also be `FIELD_COLUMN` or the name of a role."""
    if name not in dataset.columns:
        if name == FIELD_COLUMN and (fields := find_field_column(dataset)):
            return fields
        name = dataset.roles.to_dict().get(name.lower()) or name
    return dataset.unfiltered.get_column(name)


@lru_cache(maxsize=256)  # a column retains its `Groups`, and every rendering of the QC tab compares them
def _is_nested(inner: Groups, outer: Groups) -> bool:
    """Return whether each group of `inner` lies within one group of `outer`."""
    outer_codes = np.zeros(len(inner) + 1, outer.codes.dtype)  # the last entry serves the code -1
    outer_codes[inner.codes] = outer.codes
    return np.array_equal(outer_codes[inner.codes], outer.codes)


@lru_cache(maxsize=8)
def _qualify_fields(sections: Groups, fields: Groups) -> Column:
    pair_codes = combine_groups(sections, fields)
    example_cells = np.zeros(pair_codes.max() + 1, int)
    example_cells[pair_codes] = np.arange(len(pair_codes))
    names = [
        f"{sections.names[section_code]}/{fields.names[field_code]}" if min(section_code, field_code) >= 0 else None
        for section_code, field_code in zip(sections.codes[example_cells], fields.codes[example_cells], strict=True)
    ]
    codes, categories = pd.factorize(pd.Index(names))
    values = pd.Series(pd.Categorical.from_codes(codes[pair_codes], categories))
    return Column(FIELD_COLUMN, "category", compute_digest(sections.fingerprint, fields.fingerprint), None, values.copy)
