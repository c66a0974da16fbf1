"""The size, resolution and theme for which a page is rendered."""

from dataclasses import dataclass

from nichelens.dashboard.style import TEXT_COLOURS, Theme

# Sizes of the page shell, as assets/style.css sets them.
HEADER_HEIGHT_PX = 100  # header, tab bar and bottom padding
CARD_CHROME_HEIGHT_PX = 72  # title, border and one line of caption
SIDEBAR_WIDTH_PX = 250
BODY_PADDING_PX = 40  # both sides and a scroll bar
MIN_FIGURE_HEIGHT_PX = 220
MIN_FIGURE_WIDTH_PX = 200


@dataclass(frozen=True)
class Screen:
    """The browser window, in CSS pixels.

    With `is_print`, figures are meant for export: they contain their legends, and their titles name the layer.
    """

    width: int = 1366
    height: int = 768
    pixel_ratio: float = 1.0
    theme: Theme = "light"
    is_print: bool = False

    @property
    def text_colour(self) -> str:
        return TEXT_COLOURS[self.theme]

    def get_body_height(self, fraction: float = 1.0) -> int:
        """Return the height of a figure whose card fills `fraction` of the visible page body."""
        return max(MIN_FIGURE_HEIGHT_PX, round(fraction * (self.height - HEADER_HEIGHT_PX) - CARD_CHROME_HEIGHT_PX))

    def get_body_width(self, fraction: float = 1.0) -> int:
        """Return `fraction` of the width of the page body."""
        return max(MIN_FIGURE_WIDTH_PX, round(fraction * (self.width - SIDEBAR_WIDTH_PX - BODY_PADDING_PX)))
