"""Single image files, and the alignment matrices that place them."""

import re
import zipfile
from pathlib import Path

import numpy as np

from nichelens.data.imaging.sources import ImagePart, ImageSource
from nichelens.data.readers.common.files import open_bytes, open_text, translate_parse_errors
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count

MAX_MATRIX_BYTES = 1 << 16
MAX_CONDITION_NUMBER = 1e6
NUMBER_PATTERN = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"


def build_image_source(path: Path, name: str) -> ImageSource:
    """Describe the image file at `path`, with the identity as its transform."""
    return ImageSource(name, (ImagePart(path),), np.eye(3))


def read_alignment_matrix(path: Path) -> np.ndarray:
    """Read a 2 x 3 or 3 x 3 affine matrix from text, or from the ZIP archive that Xenium Explorer exports.

    Any separator is accepted, as are brackets, a header and row labels.
    """
    with translate_parse_errors(path.name, "an alignment matrix"), open_text(_read_matrix_bytes(path)) as file:
        rows = _parse_rows(file.read(), path.name)
    if len(rows) == 1 and len(rows[0]) in (6, 9):
        raise NichelensError(f"{path.name} has all numbers on one line. Write each row of the matrix on its own line.")
    if len(rows) not in (2, 3) or any(len(row) != 3 for row in rows):
        raise NichelensError(
            f"{path.name} is not an alignment matrix, which has 2 or 3 rows of 3 numbers. It has "
            f"{format_count(len(rows), 'row')} with {format_count(sum(map(len, rows)), 'number')} in all."
        )
    if rows[1:] == [[0, 0, 1]]:
        raise NichelensError(f"The first row of the matrix in {path.name} is missing, or is not 3 numbers.")
    matrix = np.array([*rows, [0, 0, 1]][:3], np.float64)
    if not np.allclose(matrix[2], [0, 0, 1], rtol=0, atol=1e-9):
        raise NichelensError(
            f"The last row of the matrix in {path.name} must be 0, 0, 1. If its last column is, transpose the matrix."
        )
    if not np.isfinite(matrix).all() or np.linalg.cond(matrix[:2, :2]) > MAX_CONDITION_NUMBER:
        raise NichelensError(f"The matrix in {path.name} is not invertible. Align the image and export it again.")
    matrix[2] = 0, 0, 1
    return matrix


def _read_matrix_bytes(path: Path) -> bytes:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if re.search(r"(^|/)(?!\.)[^/]*matrix\.csv$", name)]
            if len(names) != 1:
                raise NichelensError(f"{path.name} must contain one matrix.csv. Save the matrix as a CSV file.")
            with archive.open(names[0]) as member:
                content = member.read(MAX_MATRIX_BYTES + 1)
    else:
        with open_bytes(path) as file:
            content = file.read(MAX_MATRIX_BYTES + 1)
    if len(content) > MAX_MATRIX_BYTES:
        raise NichelensError(f"{path.name} is too large for an alignment matrix, which has 2 or 3 rows of 3 numbers.")
    return content


def _parse_rows(text: str, file_name: str) -> list[list[float]]:
    """Return the rows of numbers, without a title, and without the header and index that pandas or R may have added."""
    lines = re.sub(r"\]\s*,?\s*\[", "\n", text.replace("\N{MINUS SIGN}", "-")).splitlines()
    rows: list[list[float]] = []
    for line in lines:
        if len(row := _parse_line(line)) > 2 or (len(row) == 2 and re.match(r"\W*\d", line)):
            rows.append(row)
        elif rows and re.search(r"\d", line.partition("#")[0]):  # skipping it would move the next row up
            raise NichelensError(f"The line {line[:60]!r} of {file_name} is not a row of 3 numbers.")
    if rows[:1] in ([[0, 1, 2]], [[1, 2, 3]]) and (len(rows) == 4 or len(rows[-1]) == 4):
        rows = rows[1:]
    if [row[0] for row in rows if len(row) == 4] in ([0, 1], [1, 2], [0, 1, 2], [1, 2, 3]):
        return [row[1:] for row in rows]
    return rows


def _parse_line(line: str) -> list[float]:
    line = re.sub(r"\((\d[\d.]*)\)", r"-\1", line.partition("#")[0])  # a spreadsheet's format for negative numbers
    line = re.sub(r"[\[\]()]", " ", line).strip()
    quoted_line = re.sub(r'"([-+]?\d+),(\d+([eE][-+]?\d+)?)"', r"\1.\2", line)
    fields = [field for field in re.split(r"""[\s;|"']+""", quoted_line) if field]
    # Commas are decimal marks if other separators already give a whole row.
    if len(fields) < 3 or not all(
        re.fullmatch(NUMBER_PATTERN, field.replace(",", ".")) and field[-1] != "," for field in fields[-3:]
    ):
        fields = [part for field in fields for part in field.split(",") if part]
    fields = [field.replace(",", ".") for field in fields]
    numbers = fields if fields and re.fullmatch(NUMBER_PATTERN, fields[0]) else fields[1:]
    return list(map(float, numbers)) if all(re.fullmatch(NUMBER_PATTERN, field) for field in numbers) else []
