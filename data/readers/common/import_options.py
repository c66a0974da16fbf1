"""The options with which a user overrides what the readers detect."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from nichelens.data.core.scales import SCALE_TITLES, ValueScale
from nichelens.data.runtime.errors import NichelensError, format_choices

# "normalised" declares that the values are not counts, and leaves their scale to be detected.
DeclaredScale = ValueScale | Literal["normalised"]
DECLARED_SCALES = (*SCALE_TITLES, "normalised")
# The options that take several values.
REPEATABLE_OPTIONS = (
    *("xy", "categorical", "numeric", "missing_label", "real_label"),
    *("expression", "metadata", "ignore", "measured_genes"),
)
NO_MATRIX = "none"  # the value of `ImportOptions.matrix` that imports the cells without expression
MAX_BIN_SIZE = 10_000  # Stereo-seq spots, which is 5 mm


class ImportOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `nichelens add` and `Workspace.add`. None means that the setting is detected from the files.

    Attributes
    ----------
    sheet
        Path of the sample sheet.
    cells
        Path of a cell metadata table, which is joined by cell id.
    section, replicate, condition, label
        The column for each role, or "" for none.
    part
        One of several datasets in a directory, or "all".
    modality
        The modality of a MuData file.
    matrix
        The matrix to read, such as "X", "raw" or "layers/counts". "none" reads a table or AnnData without expression.
    values
        The value scale. "counts" rounds fractional values.
    genes_in
        Orientation of a count table: "rows" or "columns".
    symbols
        The `var` column of gene symbols.
    keep_controls
        Whether to import control probes as genes.
    positions
        The `obsm` key of the coordinates, or "none" for dissociated cells.
    xy
        The two metadata columns that hold the coordinates.
    um_per_unit
        Micrometres per coordinate unit, or 0 if unknown.
    y_down
        Whether the y axis points down.
    registered
        Whether all sections share one coordinate system.
    bin_size
        Side of a Stereo-seq bin, in spots.
    categorical, numeric
        Metadata columns to convert to that type.
    missing_label
        Label values that mean "unlabelled".
    real_label
        Label values, such as "Unknown", that are cell types despite their names.
    ids
        The column of a count table that names its rows.
    expression, metadata, ignore
        Columns or rows of a count table to give that role. `*` is a wildcard.
    absent_genes
        How to read genes that are zero in every cell of some samples.
    measured_genes
        Genes whose zeros are true zeros in every sample.
    split_sections
        Whether overlapping cores, images or fields of view become separate sections.
    keep_off_tissue
        Whether to import Visium spots whose `in_tissue` is 0.
    """

    sheet: str | None = msgspec.field(default=None, name="sheet")
    cells: str | None = msgspec.field(default=None, name="cells")
    section: str | None = msgspec.field(default=None, name="section")
    replicate: str | None = msgspec.field(default=None, name="replicate")
    condition: str | None = msgspec.field(default=None, name="condition")
    label: str | None = msgspec.field(default=None, name="label")
    part: str | None = msgspec.field(default=None, name="part")
    modality: str | None = msgspec.field(default=None, name="modality")
    matrix: str | None = msgspec.field(default=None, name="matrix")
    values: DeclaredScale | None = msgspec.field(default=None, name="values")
    genes_in: str | None = msgspec.field(default=None, name="genes_in")
    symbols: str | None = msgspec.field(default=None, name="symbols")
    keep_controls: bool = msgspec.field(default=False, name="keep_controls")
    positions: str | None = msgspec.field(default=None, name="positions")
    xy: tuple[str, ...] = msgspec.field(default=(), name="xy")
    um_per_unit: float | None = msgspec.field(default=None, name="um_per_unit")
    y_down: bool | None = msgspec.field(default=None, name="y_down")
    registered: bool | None = msgspec.field(default=None, name="registered")
    bin_size: int | None = msgspec.field(default=None, name="bin_size")
    categorical: tuple[str, ...] = msgspec.field(default=(), name="categorical")
    numeric: tuple[str, ...] = msgspec.field(default=(), name="numeric")
    missing_label: tuple[str, ...] = msgspec.field(default=(), name="missing_label")
    real_label: tuple[str, ...] = msgspec.field(default=(), name="real_label")
    ids: str | None = msgspec.field(default=None, name="ids")
    expression: tuple[str, ...] = msgspec.field(default=(), name="expression")
    metadata: tuple[str, ...] = msgspec.field(default=(), name="metadata")
    ignore: tuple[str, ...] = msgspec.field(default=(), name="ignore")
    absent_genes: Literal["unmeasured", "zero"] | None = msgspec.field(default=None, name="absent_genes")
    measured_genes: tuple[str, ...] = msgspec.field(default=(), name="measured_genes")
    split_sections: bool = msgspec.field(default=True, name="split_sections")
    keep_off_tissue: bool = msgspec.field(default=False, name="keep_off_tissue")

    def __post_init__(self) -> None:
        for name in REPEATABLE_OPTIONS:
            value = getattr(self, name) or ()
            msgspec.structs.force_setattr(self, name, (value,) if isinstance(value, str) else tuple(value))
        if self.values not in (None, *DECLARED_SCALES):
            raise NichelensError(
                f"values={self.values!r} is not a value scale. Choose from {format_choices(DECLARED_SCALES)}."
            )
        if self.absent_genes not in (None, "unmeasured", "zero"):
            raise NichelensError(f"absent_genes={self.absent_genes!r} must be 'unmeasured' or 'zero'.")
        if self.um_per_unit is not None and not 0 <= self.um_per_unit < math.inf:
            raise NichelensError(f"um_per_unit={self.um_per_unit} must be a positive number, or 0 if unknown.")
        if self.bin_size is not None and not 1 <= self.bin_size <= MAX_BIN_SIZE:
            raise NichelensError(f"bin_size={self.bin_size} must be from 1 to {MAX_BIN_SIZE:,} spots.")
        if len(self.xy) not in (0, 2):
            raise NichelensError(f"xy={self.xy!r} must name two columns, one for x and one for y.")

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> ImportOptions:
        """Build the options from their stored keys. Missing keys get their defaults."""
        return msgspec.convert(stored, cls)

    def to_dict(self) -> dict[str, Any]:
        """Return the options by stored key, as import jobs store them and previews hash them."""
        return msgspec.to_builtins(self)

    @property
    def table_paths(self) -> list[Path]:
        """The paths of the sample sheet and the cell table, where set."""
        return [Path(table) for table in (self.sheet, self.cells) if table]


class ChoiceRequiredError(NichelensError):
    """Raised if the input is ambiguous, and the user must set `option_name` to one of `alternatives`."""

    def __init__(self, problem: str, option_name: str, alternatives: Sequence[str]) -> None:
        super().__init__(
            f"{problem} Choose one of {format_choices(alternatives)} with --{option_name.replace('_', '-')}."
        )
        self.problem, self.option_name, self.alternatives = problem, option_name, list(alternatives)


def resolve_choice(
    option_name: str, alternatives: Sequence[str], requested: str | None, problem: str = "", default: str | None = None
) -> str:
    """Select the value of an import option that has a fixed set of alternatives.

    Parameters
    ----------
    option_name
        The field of `ImportOptions`.
    alternatives
        The valid values for the input files.
    requested
        The user's value, if any.
    problem
        Description of the ambiguity, for the error message.
    default
        The value to use if `requested` is None.

    Returns
    -------
    `requested` if it is set, or otherwise `default`. If neither is set, the only alternative is returned.

    Raises
    ------
    ChoiceRequiredError
        If `requested` is invalid, or if there are several alternatives and no default.
    """
    if requested is not None and requested not in alternatives:
        raise ChoiceRequiredError(f"There is no {option_name} {requested!r}.", option_name, alternatives)
    if requested is None and default is None and len(alternatives) > 1:
        raise ChoiceRequiredError(problem, option_name, alternatives)
    return requested or default or alternatives[0]
