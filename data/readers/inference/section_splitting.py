"""Splitting of sections that contain several cores, images or slides, each in its own local coordinates."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.manifest import Roles
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX
from nichelens.data.readers.common.type_conversion import to_strings
from nichelens.data.readers.inference.overlap_columns import OverlapDetector, combine_codes, is_nested_in
from nichelens.data.readers.inference.spatial_overlap import (
    MIN_GROUP_SIZE,
)
from nichelens.data.runtime.errors import format_choices

DERIVED_NAME_SEPARATOR = "_by_"  # as in "patient_by_core"
MAX_SPLIT_COLUMNS = 6  # nested columns by which sections are split


@dataclass(frozen=True, eq=False)
class SectionSplit:
    """Sections that separate overlapping images.

    Attributes
    ----------
    name
        The column to use as the section.
    sections
        The values of that column, or None if it already exists.
    note
        A warning that explains the decision.
    """

    name: str | None
    sections: pd.Series | None = None
    note: str = ""


def split_overlapping_sections(
    positions: np.ndarray,
    columns: pd.DataFrame,
    roles: Roles,
    values: sparse.csr_array | None = None,
    *,
    is_grid: bool = False,
) -> SectionSplit | None:
    """Find the columns whose groups are separate images within a section, and derive finer sections from them.

    Parameters
    ----------
    positions
        Coordinates of shape (n_cells, 2) or (n_cells, 3).
    columns
        The metadata columns to test, including those that `roles` names.
    roles
        The current section, replicate and label columns.
    values
        Expression matrix of shape (n_cells, n_genes). Without it, the tests on expression are skipped.
    is_grid
        Whether the observations are spots or bins, which have no z-planes.

    Returns
    -------
    The new sections, or the current ones with a warning if the evidence is ambiguous, or None if nothing overlaps.
    """
    if len(positions) < 2 * MIN_GROUP_SIZE or not np.isfinite(positions).all(axis=1).any():
        return None
    detector = OverlapDetector(
        positions, columns, roles, values if values is not None and values.shape[1] else None, is_grid
    )
    key_columns = {roles.section: columns[roles.section]} if roles.section else {}
    section_codes = combine_codes(
        np.zeros(len(columns), np.int64), *(pd.factorize(column)[0] for column in key_columns.values())
    )
    split_names: list[str] = []
    while len(split_names) < MAX_SPLIT_COLUMNS and (split := detector.find_split_column(section_codes)):
        candidate, is_split = split
        split_names.append(candidate.name)
        key_columns[candidate.name] = columns[candidate.name].astype("category").where(is_split)
        section_codes = combine_codes(section_codes, np.where(is_split, candidate.codes, -1))
    if split_names:
        return _build_section_split(key_columns, section_codes, columns, roles, split_names)
    if not detector.ambiguous_columns:
        return None
    return SectionSplit(
        roles.section,
        note=f"{WARNING_PREFIX}the groups of {format_choices(detector.ambiguous_columns)} overlap in space and have "
        "similar expression, like z-planes of one tissue, so they share a section. If they are separate slides, select "
        "that column as the section.",
    )


def _build_section_split(
    key_columns: dict[str, pd.Series],
    section_codes: np.ndarray,
    columns: pd.DataFrame,
    roles: Roles,
    split_names: list[str],
) -> SectionSplit:
    """Name the sections by an existing column, or else by joining the non-redundant `key_columns`."""
    codes_by_name = {name: pd.factorize(column)[0] for name, column in key_columns.items()}
    for name in key_columns:
        other_codes = [codes for other_name, codes in codes_by_name.items() if other_name != name]
        has_complete_column = any(codes.min() >= 0 for codes in other_codes)
        if has_complete_column and is_nested_in(combine_codes(*other_codes), section_codes):
            del codes_by_name[name]
    names = list(codes_by_name)
    reported_names = [name for name in split_names if name in names] or split_names
    note = (
        f"{WARNING_PREFIX}the groups of {format_choices(reported_names)} overlap in space, like images in local "
        "coordinates, so each is a separate section"
    )
    if len(names) == 1 and key_columns[names[0]].count() == columns[names[0]].count():
        return SectionSplit(names[0], note=f"{note}.")

    first_cell_indices = np.unique(section_codes, return_index=True)[1]
    ordered_names = sorted(names, key=lambda name: name != roles.replicate)
    keys = zip(*(to_strings(key_columns[name].iloc[first_cell_indices]) for name in ordered_names), strict=True)
    section_names = pd.array(["/".join(filter(pd.notna, key)) or None for key in keys], "string")
    new_name = DERIVED_NAME_SEPARATOR.join(names if len(names) > 1 else ["section", *names])
    while new_name in columns:
        new_name += "_"
    sections = pd.Series(section_names[section_codes], columns.index, name=new_name)
    return SectionSplit(new_name, sections, f"{note}, in the new column {new_name!r}.")


def get_base_section(name: str, columns: pd.DataFrame) -> str | None:
    """Return the section column from which a split derived the column `name`, or `name` if it is not derived.

    An import preview offers derived columns as the section, although they do not exist in the input files.
    """
    base, _, derived_from = name.partition(DERIVED_NAME_SEPARATOR)
    if name in columns or derived_from.partition(DERIVED_NAME_SEPARATOR)[0].rstrip("_") not in columns:
        return name
    return base if base in columns else None
