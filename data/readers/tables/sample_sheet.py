"""Parsing of sample sheets, which have one row per input path, section or field of view."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from nichelens.data.readers.common.headers import find_column, get_table_name
from nichelens.data.readers.common.metadata import ROLE_COLUMN_NAMES
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX
from nichelens.data.readers.common.type_conversion import STRING_DTYPE, to_strings
from nichelens.data.readers.tables.table_reader import read_table
from nichelens.data.runtime.errors import NichelensError, format_choices

# Accepted names of the column of paths.
PATH_COLUMN_NAMES = ("path", "file", "folder", "directory", "file_path", "file_name", "dir")
# Roles that a sheet column of the same name takes automatically.
DESIGN_ROLES = ("replicate", "condition")
SECTION_COLUMN = "section"
SCALE_COLUMN = "um_per_unit"
# Two alleles per gene, as in "Aa" or "aaBb", where letter case is significant.
GENOTYPE_PATTERN = re.compile(r"(([a-z])/?\2)+", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class SampleSheet:
    """A parsed sample sheet.

    Attributes
    ----------
    table
        The sheet's rows. Where present, the standard columns are renamed to `path`, `section`, `fov`, `replicate`,
        `condition` and `um_per_unit`.
    directory
        The directory of the file, to which its paths are relative.
    notes
        Warnings about spellings that were merged.
    section_header
        The original name of the section column.
    """

    table: pd.DataFrame
    directory: Path
    notes: tuple[str, ...]
    section_header: str | None

    @property
    def name(self) -> str:
        """The file name."""
        return self.table.attrs["name"]

    def has_section(self, section: object) -> bool:
        """Return whether the sheet is keyed by section, not by path, and has a row for `section`."""
        if SECTION_COLUMN not in self.table or "path" in self.table:
            return False
        return find_sheet_rows(pd.Series([section]), self.table[SECTION_COLUMN].drop_duplicates(), self.name)[0] >= 0


def read_sample_sheet(path: Path, section: str | None = None) -> SampleSheet:
    """Read the sample sheet at `path`. `section` is the name of its section column, if the user gave one."""
    table = read_table(path, expected=[*PATH_COLUMN_NAMES, *ROLE_COLUMN_NAMES[SECTION_COLUMN], *DESIGN_ROLES, "fov"])
    aliases_by_name = {"path": PATH_COLUMN_NAMES} | {name: (name,) for name in (*DESIGN_ROLES, "fov", SCALE_COLUMN)}
    standard_names = {
        column: name for name, aliases in aliases_by_name.items() if (column := find_column(table, *aliases))
    }
    table = table.rename(columns=standard_names)
    explicit_header = find_column(table, section or SECTION_COLUMN, SECTION_COLUMN)
    if section_header := explicit_header or find_column(table, *ROLE_COLUMN_NAMES[SECTION_COLUMN]):
        # In a sheet with paths, one value of a column such as `sample` or `slide` may span several sections.
        if explicit_header or "path" not in table:
            table[SECTION_COLUMN] = table.pop(section_header)
        elif table[section_header].is_unique:
            table[SECTION_COLUMN] = table[section_header]
    if not {"path", SECTION_COLUMN, "fov"} & set(table):
        raise NichelensError(
            f"{path.name} needs a column 'path' or 'section'. Its columns are {format_choices(table.columns)}."
        )
    table, notes = unify_spellings(table, exclude=("path", SECTION_COLUMN, "fov", section_header or SECTION_COLUMN))
    return SampleSheet(table, path.parent, tuple(notes), section_header)


def unify_spellings(table: pd.DataFrame, exclude: Collection[str]) -> tuple[pd.DataFrame, list[str]]:
    """Replace spelling variants, such as "Control" and "control.", with the most frequent variant.

    Parameters
    ----------
    table
        A table that was typed by hand.
    exclude
        Names of columns to leave unchanged.

    Returns
    -------
    A copy of `table`, and a warning for each column that changed.
    """
    table, notes = table.copy(), []
    for name in [name for name in table if name not in exclude and _is_text_column(table[name])]:
        if replacements := _map_spelling_variants(table[name].dropna()):
            table[name] = table[name].astype(STRING_DTYPE).replace(replacements)
            changes = ", ".join(f"{variant!r} as {canonical!r}" for variant, canonical in replacements.items())
            notes.append(f"{WARNING_PREFIX}the column {name!r} of {get_table_name(table)} is read with {changes}.")
    return table, notes


def _is_text_column(values: pd.Series) -> bool:
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.categories.inferred_type == "string"
    return values.dtype == STRING_DTYPE


def _map_spelling_variants(values: pd.Series) -> dict[str, str]:
    """Map each value to the most frequent value with the same normalized spelling, if that is a different one."""
    canonical_by_key: dict[str, str] = {}
    sizes = values.astype(STRING_DTYPE).value_counts(sort=False)
    for value in sizes.sort_values(ascending=False, kind="stable").index:
        canonical_by_key.setdefault(_normalize_spelling(value), value)
    mapping = {value: canonical_by_key[_normalize_spelling(value)] for value in sizes.index}
    return {value: canonical for value, canonical in mapping.items() if value != canonical}


def _normalize_spelling(value: str) -> str:
    """Remove whitespace, a trailing full stop and letter case. Genotypes such as Aa and aa keep their case."""
    normalized_value = "".join(unicodedata.normalize("NFKC", value).split()).removesuffix(".")
    return normalized_value if GENOTYPE_PATTERN.fullmatch(normalized_value) else normalized_value.lower()


def find_sheet_rows(values: pd.Series, keys: pd.Series, sheet_name: str) -> np.ndarray:
    """Look up `values` in a key column of a sample sheet, ignoring letter case and leading zeros.

    Parameters
    ----------
    values
        The values to look up, such as each cell's section.
    keys
        The sheet's key column, which must not have duplicates.
    sheet_name
        The file name, for the error message.

    Returns
    -------
    The sheet row of each value, or -1 if it has none.
    """
    codes, unique_values = pd.factorize(values)
    # macOS stores accents in directory names as combining characters.
    queries = to_strings(np.asarray(unique_values)).str.normalize("NFC")
    sheet_keys = to_strings(keys).reset_index(drop=True).dropna().str.normalize("NFC")
    if queries.str.lower().is_unique:
        queries, sheet_keys = queries.str.lower(), sheet_keys.str.lower()
    if not sheet_keys.is_unique:
        duplicates = format_choices(keys.iloc[sheet_keys.index[sheet_keys.duplicated()]].unique())
        raise NichelensError(f"{sheet_name} has more than one row for {duplicates}. Keep one row for each {keys.name}.")
    row_by_key = {key: row for row, key in sheet_keys.items()}
    # Spreadsheet programs drop leading zeros.
    row_by_number = {key.lstrip("0"): row for key, row in row_by_key.items() if key.isdigit()}

    def find_row(key: str) -> int:
        return row_by_key.get(key, row_by_number.get(key.lstrip("0"), -1))

    return np.array([*map(find_row, queries), -1])[codes]
