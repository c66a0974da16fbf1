"""Encode panels as a figure file or as their source data."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from nichelens.dashboard.printing.composition import Panel, compose_page, list_letters, list_page_notes
from nichelens.dashboard.printing.files import encode_pages
from nichelens.data.export.csv import format_csv
from nichelens.data.figure_layouts import FigureFormat, validate_panel_count
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_file_name

type FileFormat = Literal["pdf", "svg", "png", "csv", "zip"]

FILE_FORMATS: tuple[FileFormat, ...] = ("pdf", "svg", "png", "csv", "zip")


@dataclass(frozen=True)
class ExportedFile:
    """The content of a file, and `notes` about anything that it does not show in full."""

    content: bytes
    notes: list[str] = field(default_factory=list)


def encode_figure(panels: Sequence[Panel], figure_format: FigureFormat, file_format: FileFormat) -> ExportedFile:
    """Return a PDF, SVG or PNG figure, the CSV table of a single panel, or a ZIP archive with a table per panel."""
    validate_panel_count(len(panels))
    if file_format == "csv":
        if len(panels) > 1:
            raise NichelensError("A CSV file holds the source data of one panel. For several, write a .zip file.")
        return ExportedFile(format_csv(panels[0].chart.tabulate()).encode())
    if file_format == "zip":
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for panel, letter in zip(panels, list_letters(len(panels), figure_format), strict=True):
                archive.writestr(format_file_name([letter, panel.title], "csv"), format_csv(panel.chart.tabulate()))
        return ExportedFile(buffer.getvalue())
    page = compose_page(panels, figure_format)
    content = encode_pages([page], file_format, dpi=figure_format.dpi, title=panels[0].title * (len(panels) == 1))
    return ExportedFile(content, list_page_notes(page, panels))
