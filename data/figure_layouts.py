"""The size, titles and panel arrangement of an exported figure, as stories store them."""

from typing import Literal

import msgspec

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import generate_id

SINGLE_COLUMN_MM, DOUBLE_COLUMN_MM = 89, 183
WIDTH_RANGE_MM = 30, 300
HEIGHT_RANGE_MM = 20, 350
FONT_SIZE_RANGE_PT = 5, 24
DPI_RANGE = 72, 1200
MAX_COLUMNS = 6
MAX_PANELS = 26  # one per letter
MAX_TITLE_LENGTH = 200  # characters


def _validate_range(subject: str, value: float | None, limits: tuple[float, float], unit: str = "") -> None:
    if value is not None and not limits[0] <= value <= limits[1]:
        raise NichelensError(f"{subject} must be from {limits[0]} to {limits[1]:,}{unit}, not {value:g}.")


class Titles(msgspec.Struct, frozen=True):
    """The editable texts of a panel. None stands for the default text, and "" for no text."""

    title: str | None = msgspec.field(name="title", default=None)
    x_title: str | None = msgspec.field(name="x_title", default=None)
    y_title: str | None = msgspec.field(name="y_title", default=None)
    legend_title: str | None = msgspec.field(name="legend_title", default=None)

    def __post_init__(self) -> None:
        for text in msgspec.structs.astuple(self):
            if text is not None and len(text) > MAX_TITLE_LENGTH:
                raise NichelensError(f"A title takes up to {MAX_TITLE_LENGTH} characters, not {len(text):,}.")

    def with_defaults(self, defaults: Titles) -> Titles:
        """Return a copy in which each None is replaced by the text in `defaults`."""
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(defaults), strict=True)
        return Titles(*(default if text is None else text for text, default in pairs))


class FigureFormat(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of a whole figure.

    Attributes
    ----------
    width_mm
        None gives one journal column if the labels fit into it, and otherwise two.
    height_mm
        None gives the height that the content needs.
    font_size_pt
        The size of the text in the file. Crowded labels are set smaller, but never below 5 pt.
    dpi
        The resolution of a PNG file, and of the cell rasters in other formats, which have at least 300 dpi.
    column_count
        The number of columns in the grid of panels.
    letter_case
        The case of the panels' letters. A single panel has no letter.
    """

    width_mm: float | None = msgspec.field(name="width_mm", default=None)
    height_mm: float | None = msgspec.field(name="height_mm", default=None)
    font_size_pt: float = msgspec.field(name="font_size_pt", default=7)
    dpi: int = msgspec.field(name="dpi", default=600)
    theme: Literal["light", "dark"] = msgspec.field(name="theme", default="light")
    column_count: int = msgspec.field(name="columns", default=2)
    letter_case: Literal["lower", "upper"] = msgspec.field(name="letters", default="lower")

    def __post_init__(self) -> None:
        _validate_range("The width", self.width_mm, WIDTH_RANGE_MM, " mm")
        _validate_range("The height", self.height_mm, HEIGHT_RANGE_MM, " mm")
        _validate_range("The font size", self.font_size_pt, FONT_SIZE_RANGE_PT, " pt")
        _validate_range("The resolution", self.dpi, DPI_RANGE, " dpi")
        _validate_range("The number of columns", self.column_count, (1, MAX_COLUMNS))
        if self.theme not in ("light", "dark"):
            raise NichelensError(f"The theme must be 'light' or 'dark', not {self.theme!r}.")
        if self.letter_case not in ("lower", "upper"):
            raise NichelensError(f"The letter case must be 'lower' or 'upper', not {self.letter_case!r}.")


class PanelLayout(msgspec.Struct, frozen=True):
    """One figure of a pin, as a panel.

    Attributes
    ----------
    figure_name
        The name of the figure on the pin's tab. "" stands for its first figure.
    span
        The number of columns that the panel covers, or all if the grid has fewer.
    """

    pin_id: str = msgspec.field(name="pin")
    figure_name: str = msgspec.field(name="figure", default="")
    span: int = msgspec.field(name="span", default=1)
    titles: Titles = msgspec.field(name="titles", default=Titles())
    id: str = msgspec.field(name="id", default_factory=generate_id)

    def __post_init__(self) -> None:
        validate_span(self.span)


class FigureLayout(msgspec.Struct):
    """A figure that is composed of panels, which fill its grid row by row."""

    name: str = msgspec.field(name="name")
    panels: list[PanelLayout] = msgspec.field(name="panels", default_factory=list)
    format: FigureFormat = msgspec.field(name="format", default=FigureFormat(width_mm=DOUBLE_COLUMN_MM))
    id: str = msgspec.field(name="id", default_factory=generate_id)

    def get_panel_index(self, panel_id: str) -> int:
        for index, panel in enumerate(self.panels):
            if panel.id == panel_id:
                return index
        raise NichelensError("That panel is no longer in the figure. Someone may have removed it.")


def validate_span(span: int) -> None:
    _validate_range("The span of a panel", span, (1, MAX_COLUMNS), " columns")


def validate_panel_count(panel_count: int) -> None:
    _validate_range("The number of panels", panel_count, (1, MAX_PANELS))
