"""The intermediate dataset that format readers return and that the import pipeline transforms."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.imported_dataset import ImportedSource
from nichelens.data.core.layers import GenePanels
from nichelens.data.core.manifest import ObservationType, Roles
from nichelens.data.core.scales import ValueScale
from nichelens.data.readers.common.field_roles import FieldRole
from nichelens.data.readers.common.headers import require_column
from nichelens.data.readers.common.matrices import ValueKind, select_rows
from nichelens.data.readers.common.type_conversion import parse_numeric_column, to_strings
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count

WARNING_PREFIX = "Check: "  # marks a note as a warning about an assumption that may be wrong
EXPORT_FORMAT = "Nichelens export"  # the `format_name` of a file that Nichelens wrote


@dataclass(frozen=True)
class PositionScale:
    """The size of a coordinate unit.

    Attributes
    ----------
    um_per_unit
        Micrometres per unit, or None if unknown. If the scale differs between slides, this is their median.
    evidence
        A phrase for the import notes that says how the scale was determined.
    um_per_unit_by_cell
        The scale of each cell, if it differs between slides.
    """

    um_per_unit: float | None = None
    evidence: str = ""
    um_per_unit_by_cell: np.ndarray | None = field(default=None, compare=False)


@dataclass(frozen=True, eq=False)
class RawDataset:
    """The content of one or more input files, before validation and unit conversion.

    Attributes that are not listed here have the same meaning as in `ImportedDataset`.

    Attributes
    ----------
    format_name
        Display name of the file format.
    values
        Expression matrix of shape (n_cells, n_features).
    features
        One row per feature, with the string columns `symbol`, `id` and optionally `type`.
    cell_ids
        String ids, which may be duplicated.
    value_kind
        The kind of values that the format defines, or None to classify them from the matrix.
    positions, position_scale
        Coordinates in the file's unit, and the size of that unit.
    gene_panels
        The genes that are measured in each cell, or None if all are.
    roles
        The roles that a Nichelens export records, else None. If set, the pipeline skips its heuristics.
    section_column
        The column that identifies each cell's source file or sample sheet row.
    sheet_columns
        The columns that came from the sample sheet.
    option_choices
        The valid values of import options, by option name. The value in use comes first.
    value_scale
        The scale that the file records. `validate_values` replaces it with the final scale.
    field_roles
        The roles of the columns and rows, if the file is a count table.
    is_instrument_output
        Whether the features are known to be the gene panel, and the coordinates to be global.
    um_per_file_unit
        Factor by which the coordinates have been multiplied so far, or None if it differs between cells.
    """

    format_name: str
    values: sparse.csr_array
    features: pd.DataFrame
    cell_ids: pd.Index
    columns: pd.DataFrame = field(default_factory=pd.DataFrame)
    value_kind: ValueKind | None = None
    positions: np.ndarray | None = None
    position_scale: PositionScale = field(default_factory=PositionScale)
    y_down: bool = False
    observation_type: ObservationType = "cells"
    embeddings: dict[str, np.ndarray] = field(default_factory=dict)
    gene_panels: GenePanels | None = None
    roles: Roles | None = None
    section_column: str | None = None
    sheet_columns: tuple[str, ...] = ()
    is_registered: bool = False
    orientation: dict[str, Any] = field(default_factory=dict)
    is_simulated: bool = False
    notes: tuple[str, ...] = ()
    option_choices: dict[str, list[str]] = field(default_factory=dict)
    value_scale: ValueScale | None = None
    missing_labels: dict[str, bool] = field(default_factory=dict)
    colours: dict[str, dict[str, str]] = field(default_factory=dict)  # that a user chose, by column and group
    field_roles: tuple[FieldRole, ...] = ()
    is_instrument_output: bool = False
    um_per_file_unit: float | None = 1.0
    sources: tuple[ImportedSource, ...] = ()

    def __post_init__(self) -> None:
        if self.values.shape != (len(self.cell_ids), len(self.features)):
            raise NichelensError(
                f"The {self.format_name} matrix has {format_count(self.values.shape[0], 'cell')} x "
                f"{format_count(self.values.shape[1], 'gene')}, but there are "
                f"{format_count(len(self.cell_ids), 'cell id')} and {len(self.features):,} gene names. Check that the "
                "files come from one run."
            )
        if self.columns.columns.empty:
            object.__setattr__(self, "columns", pd.DataFrame(index=range(len(self.cell_ids))))

    @property
    def has_expression(self) -> bool:
        return len(self.features) > 0

    def with_notes(self, *notes: str) -> RawDataset:
        """Return a copy with `notes` appended."""
        return replace(self, notes=(*self.notes, *notes))

    def with_alternatives(self, option_name: str, selected: str, alternatives: list[str]) -> RawDataset:
        """Return a copy that records the `alternatives` to the `selected` value of an import option, if any."""
        ordered_choices = [selected, *(option for option in alternatives if option != selected)]
        return (
            replace(self, option_choices=self.option_choices | {option_name: ordered_choices})
            if len(ordered_choices) > 1
            else self
        )

    def select_cells(self, cell_mask: np.ndarray) -> RawDataset:
        """Return the dataset restricted to the cells in the boolean `cell_mask`."""
        if cell_mask.all():
            return self
        scale, panels = self.position_scale, self.gene_panels
        if scale.um_per_unit_by_cell is not None:
            scale = replace(scale, um_per_unit_by_cell=scale.um_per_unit_by_cell[cell_mask])
        return replace(
            self,
            position_scale=scale,
            values=select_rows(self.values, cell_mask),
            cell_ids=self.cell_ids[cell_mask],
            columns=self.columns[cell_mask].reset_index(drop=True),
            positions=None if self.positions is None else self.positions[cell_mask],
            embeddings={name: array[cell_mask] for name, array in self.embeddings.items()},
            gene_panels=panels and GenePanels(panels.is_measured, panels.cell_panel_indices[cell_mask]),
        )

    def with_columns(self, new_columns: pd.DataFrame) -> RawDataset:
        """Return a copy with `new_columns` added. They replace existing columns of the same name."""
        columns = pd.concat([self.columns.drop(columns=new_columns.columns, errors="ignore"), new_columns], axis=1)
        columns.attrs = new_columns.attrs  # holds the file name for error messages
        return replace(self, columns=columns)

    def with_positions(self, x_column: str, y_column: str, scale: PositionScale, *, y_down: bool) -> RawDataset:
        """Return a copy whose coordinates are parsed from two metadata columns."""
        x, y = (parse_numeric_column(self.columns, require_column(self.columns, name)) for name in (x_column, y_column))
        return replace(self, positions=np.column_stack([x, y]), position_scale=scale, y_down=y_down)


def strip_warning_prefix(note: str) -> str:
    """Return `note` without `WARNING_PREFIX`, for pages that mark warnings by colour."""
    text = note.removeprefix(WARNING_PREFIX)
    return text[:1].upper() + text[1:] if note.startswith(WARNING_PREFIX) else note


def build_feature_table(symbols: object, ids: object = None, types: object = None) -> pd.DataFrame:
    """Build `RawDataset.features` from array-likes of symbols and, optionally, ids and feature types."""
    columns = {"symbol": symbols, "id": ids, "type": types}
    string_columns = {
        key: to_strings(np.asarray(values)).fillna("") for key, values in columns.items() if values is not None
    }
    return pd.DataFrame({"id": ""} | string_columns).astype(object)


def build_id_index(values: object) -> pd.Index:
    """Convert an array-like of ids of any dtype to a string index. Missing ids become ""."""
    return pd.Index(to_strings(values if isinstance(values, pd.Series) else np.asarray(values)).fillna(""), name=None)
