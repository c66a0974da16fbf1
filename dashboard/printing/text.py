"""Measure, fit and draw text with plotly's markup."""

import html
import math
import re
import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from nichelens.dashboard.printing.colours import Colour
from nichelens.dashboard.printing.drawing import (
    ANCHOR_FRACTIONS,
    MIN_FONT_SIZE_PT,
    Box,
    Drawing,
    HorizontalAnchor,
    PrintStyle,
    TextRun,
    VerticalAnchor,
)
from nichelens.dashboard.printing.fonts import Font, measure_character

LINE_HEIGHT_EM = 1.15
ASCENT_EM = 0.92
MAX_TEXT_LENGTH = 20_000  # characters; a methods paragraph has a few thousand
TAG_PATTERN = re.compile(r"<(/?)(b|i|em|strong|span|br)\b([^<>]*)>")
COLOUR_PATTERN = re.compile(r"""(?<![\w-])color:\s*([^;"']+)""")
SHORTENED_NOTE = "Long labels were shortened."


class Glyph(NamedTuple):
    character: str
    font: Font
    colour: Colour
    advance: float  # relative to the font size


type Line = tuple[Glyph, ...]


@dataclass(frozen=True)
class Text:
    """Lines of styled characters. `is_shortened` says that some were replaced by an ellipsis."""

    lines: tuple[Line, ...]
    size: float
    is_shortened: bool = False

    @classmethod
    def from_plain(cls, text: str, style: PrintStyle, *, is_bold: bool = False, colour: Colour | None = None) -> Text:
        """Return `text` literally, with a line for each of its lines."""
        lines = (_build_glyphs(line, is_bold, False, colour or style.text_colour) for line in text.split("\n"))
        return cls(tuple(lines), style.font_size)

    @classmethod
    def from_markup(
        cls, markup: object, style: PrintStyle, *, is_bold: bool = False, colour: str | None = None
    ) -> Text:
        """Parse plotly's tags for bold, italic and coloured text and for line breaks. Other tags stay text."""
        states = [(is_bold, False, style.parse_text_colour(colour))]
        lines: list[Line] = [()]
        parts = TAG_PATTERN.split(str(markup))
        for index in range(0, len(parts), 4):
            lines[-1] += _build_glyphs(html.unescape(parts[index]), *states[-1])
            match parts[index + 1 : index + 4]:
                case [_, "br", _]:
                    lines.append(())
                case ["/", _, _]:
                    states = states[:-1] or states
                case [_, tag, attributes]:
                    was_bold, was_italic, text_colour = states[-1]
                    if colour_match := COLOUR_PATTERN.search(attributes):
                        text_colour = style.parse_text_colour(colour_match[1].strip())
                    states.append((was_bold or tag in ("b", "strong"), was_italic or tag in ("i", "em"), text_colour))
        return cls(tuple(lines), style.font_size)

    def __bool__(self) -> bool:
        return any(self.lines)

    @cached_property
    def width(self) -> float:
        return self.size * max(map(_measure_line, self.lines))

    @property
    def height(self) -> float:
        return self.size * LINE_HEIGHT_EM * len(self.lines)

    def resize(self, size: float) -> Text:
        """Return a copy that is no larger than `size`, unless that is below `MIN_FONT_SIZE_PT`."""
        return replace(self, size=min(self.size, round_font_size(size)))

    def shrink(self, max_width: float) -> Text:
        """Reduce the font size until the text fits into `max_width` or has the minimum size."""
        return self.resize(self.size * max_width / self.width) if self.width > max(max_width, 0) else self

    def elide(self, max_width: float) -> Text:
        """Replace the middle of each line that exceeds `max_width`. Names often differ only in their suffix."""
        if self.width <= max_width + 1e-6:
            return self
        return Text(tuple(_elide_line(line, max_width / self.size) for line in self.lines), self.size, True)

    def wrap(self, max_width: float) -> Text:
        """Break lines at spaces, and within words that exceed `max_width`."""
        return replace(
            self, lines=tuple(part for line in self.lines for part in _wrap_line(line, max_width / self.size))
        )

    def draw(
        self,
        x: float = 0,
        y: float = 0,
        horizontal: HorizontalAnchor = "left",
        vertical: VerticalAnchor = "top",
        *,
        angle: float = 0,
        align: HorizontalAnchor | None = None,
    ) -> Drawing:
        """Draw the text with its anchor at `x`, `y`, rotated about that point. `align` defaults to `horizontal`."""
        drawing = Drawing(notes=[SHORTENED_NOTE] if self.is_shortened else [])
        if not self:
            return drawing
        cosine, sine = math.cos(math.radians(angle)), math.sin(math.radians(angle))

        def rotate_point(dx: float, dy: float) -> tuple[float, float]:
            return x + cosine * dx + sine * dy, y - sine * dx + cosine * dy

        left, top = -ANCHOR_FRACTIONS[horizontal] * self.width, -ANCHOR_FRACTIONS[vertical] * self.height
        for index, line in enumerate(self.lines):
            dx = left + ANCHOR_FRACTIONS[align or horizontal] * (self.width - self.size * _measure_line(line))
            dy = top + self.size * (index * LINE_HEIGHT_EM + ASCENT_EM)
            for (font, colour), group in groupby(line, lambda glyph: (glyph.font, glyph.colour)):
                glyphs = tuple(group)
                if (characters := "".join(glyph.character for glyph in glyphs)).strip():
                    drawing.add_item(TextRun(characters, *rotate_point(dx, dy), angle, font, self.size, colour), None)
                dx += self.size * _measure_line(glyphs)
        x_values, y_values = zip(
            *(rotate_point(*corner) for corner in Box(left, top, left + self.width, top + self.height).corners),
            strict=True,
        )
        drawing.include_box(Box(min(x_values), min(y_values), max(x_values), max(y_values)))
        return drawing


def round_font_size(size: float) -> float:
    """Round down to half a point, but not below `MIN_FONT_SIZE_PT`."""
    return max(math.floor(2 * size) / 2, MIN_FONT_SIZE_PT)


def strip_markup(markup: object) -> str:
    """Return plotly text without its tags and colour swatches."""
    text = re.sub(r"<span[^<>]*>●</span>", "", str(markup)).replace("<br>", " ")
    return html.unescape(TAG_PATTERN.sub("", text)).strip()


def _build_glyphs(text: str, is_bold: bool, is_italic: bool, colour: Colour) -> Line:
    glyphs = []
    for character in unicodedata.normalize("NFC", text[:MAX_TEXT_LENGTH]):
        if unicodedata.category(character) in ("Cc", "Cs", "Cn", "Zl", "Zp"):  # these are not valid in an SVG file
            character = " "
        font, advance = measure_character(character, is_bold, is_italic)
        glyphs.append(Glyph(character, font, colour, advance))
    return tuple(glyphs)


def _measure_line(line: Line) -> float:
    return sum(glyph.advance for glyph in line)


def _count_fitting_glyphs(line: Line, max_width_em: float) -> int:
    width = 0.0
    for index, glyph in enumerate(line):
        if (width := width + glyph.advance) > max_width_em:
            return index
    return len(line)


def _elide_line(line: Line, max_width_em: float) -> Line:
    if _measure_line(line) <= max_width_em:
        return line
    middle = line[len(line) // 2]
    ellipsis = _build_glyphs("…", middle.font.is_bold, middle.font.is_italic, middle.colour)
    free_width = max_width_em - _measure_line(ellipsis)
    prefix = line[: _count_fitting_glyphs(line, 0.6 * free_width)]
    suffix_length = _count_fitting_glyphs(line[::-1], free_width - _measure_line(prefix))
    return prefix + ellipsis + line[len(line) - suffix_length :]


def _wrap_line(line: Line, max_width_em: float) -> list[Line]:
    lines = []
    while (count := max(_count_fitting_glyphs(line, max_width_em + 1e-6), 1)) < len(line):
        space_index = next((index for index in range(count, 0, -1) if line[index].character == " "), None)
        lines.append(line[: space_index or count])
        line = line[space_index + 1 if space_index else count :]
    return [*lines, line]
