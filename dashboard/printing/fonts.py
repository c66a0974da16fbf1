"""Choose a font for each character, and measure it. The main font is Liberation Sans, which has Arial's metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font, LoadFlags

SVG_FONT_FAMILIES = ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"]
MISSING_CHARACTER = "□"
MEASURING_SIZE_PT = 100
# The suffixes of the file names of Liberation Sans and DejaVu Sans, by (is_bold, is_italic).
STYLE_SUFFIXES = {
    (False, False): ("-Regular", ""),
    (True, False): ("-Bold", "-Bold"),
    (False, True): ("-Italic", "-Oblique"),
    (True, True): ("-BoldItalic", "-BoldOblique"),
}


@dataclass(frozen=True)
class Font:
    """A font file. With `lacks_glyphs`, no font has the characters, so `MISSING_CHARACTER` stands in for them."""

    path: str
    is_bold: bool
    is_italic: bool
    lacks_glyphs: bool = False


@lru_cache(maxsize=2**16)
def measure_character(character: str, is_bold: bool, is_italic: bool) -> tuple[Font, float]:
    """Return the first font that has `character`, and its advance width relative to the font size."""
    for path in _iter_font_paths(is_bold, is_italic):
        if ord(character) in _read_code_points(path):
            face = font_manager.get_font(path)  # cached for each thread
            face.set_size(MEASURING_SIZE_PT, 72)
            advance = face.load_char(ord(character), LoadFlags.NO_HINTING).linearHoriAdvance / 2**16
            return Font(path, is_bold, is_italic), advance / MEASURING_SIZE_PT
    font, _ = measure_character(MISSING_CHARACTER, is_bold, is_italic)
    return Font(font.path, is_bold, is_italic, lacks_glyphs=True), 1.0


def _iter_font_paths(is_bold: bool, is_italic: bool) -> Iterator[str]:
    """Yield the two fonts that every installation has, and then those of the system, such as CJK fonts."""
    liberation_suffix, dejavu_suffix = STYLE_SUFFIXES[is_bold, is_italic]
    matplotlib_directory = Path(matplotlib.get_data_path())
    yield str(files("nichelens.assets") / f"vendor/fonts/LiberationSans{liberation_suffix}.ttf")
    yield str(matplotlib_directory / f"fonts/ttf/DejaVuSans{dejavu_suffix}.ttf")
    for entry in sorted(font_manager.fontManager.ttflist, key=lambda entry: ("Sans" not in entry.name, entry.fname)):
        is_regular = entry.style == "normal" and entry.weight in (400, 500)
        if is_regular and not Path(entry.fname).is_relative_to(matplotlib_directory):
            yield entry.fname


@cache
def _read_code_points(path: str) -> frozenset[int]:
    try:
        return frozenset(FT2Font(path).get_charmap())
    except OSError, RuntimeError:  # matplotlib's list of fonts may name one that has been uninstalled
        return frozenset()
