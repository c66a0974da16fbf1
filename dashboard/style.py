"""Colours, fonts and label formatting that all figures and maps share."""

import html
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Literal

import numpy as np
import plotly.graph_objects as go

from nichelens.data.core.palette import get_categorical_palette, parse_hex_colour

Theme = Literal["light", "dark"]

# These colours are legible on both themes, so a figure that uses only them needs no theme parameter.
ACCENT_COLOUR = "#2a7fc1"
UP_COLOUR = "#d6573f"
DOWN_COLOUR = "#3b82c4"
MUTED_COLOUR = "#8b949e"
FAINT_COLOUR = "rgba(139, 148, 158, 0.35)"
SEQUENTIAL_COLORMAP = "Viridis"
DIVERGING_COLORMAP = "RdBu_r"  # always centred on zero
JITTER_STEP = 0.618034  # multiples of the inverse golden ratio fill [0, 1) evenly

TEXT_COLOURS = {"light": "#22282f", "dark": "#dde2e8"}
BACKGROUND_COLOURS = {"light": "#ffffff", "dark": "#1b2027"}
FONT_FAMILY = "Inter, Helvetica Neue, Arial, Liberation Sans, DejaVu Sans, sans-serif"
_LUMA_WEIGHTS = 0.299, 0.587, 0.114  # of red, green and blue (ITU-R BT.601)
_FINAL_NUMBER = re.compile(r"(?<![\d.])\d{1,4}\Z")
_IS_PRINTING: ContextVar[bool] = ContextVar("is_printing", default=False)


@contextmanager
def use_print_mode(is_enabled: bool = True) -> Iterator[None]:
    """Build the block's figures for a file: with complete labels, and without the highlight of the clicked item."""
    token = _IS_PRINTING.set(is_enabled)
    try:
        yield
    finally:
        _IS_PRINTING.reset(token)


def is_printing() -> bool:
    """Return whether the current figure is being built for a file."""
    return _IS_PRINTING.get()


def escape_text(text: object) -> str:
    """Escape user-supplied text for a plotly title, label or hover template, which would parse it as markup."""
    return html.escape(str(text), quote=False).replace("%{", "%&#123;")


def truncate_text(text: str, max_length: int) -> str:
    """Return `text` escaped for plotly and cut to `max_length` characters, including the ellipsis.

    A final number is retained, because subtypes often differ only in that. In print mode the text stays complete,
    because the layout of a file measures its labels.
    """
    if len(text) <= max_length or is_printing():
        return escape_text(text)
    suffix = match[0] if (match := _FINAL_NUMBER.search(text)) and max_length >= 2 * len(match[0]) + 2 else ""
    return escape_text(f"{text[: max_length - 1 - len(suffix)]}…{suffix}")


def format_tick_label(name: str, colour: str | None = None, max_length: int = 26) -> str:
    """Return a truncated axis label, followed by a dot in `colour` if there is one."""
    text = truncate_text(name, max_length)
    return text if colour is None else f'{text} <span style="color:{colour}">●</span>'


def get_contrast_colour(colour: str) -> str:
    """Return a dark or a white text colour, whichever is legible on the background `colour`."""
    return "#14181d" if np.dot(parse_hex_colour(colour), _LUMA_WEIGHTS) > 145 else "#ffffff"


@cache
def get_plotly_template(theme: Theme) -> go.layout.Template:
    """Return the fonts, colours and margins that are applied to every figure in `theme`."""
    text_colour, background_colour = TEXT_COLOURS[theme], BACKGROUND_COLOURS[theme]
    axis = {
        "automargin": True,
        "gridcolor": "rgba(139, 148, 158, 0.16)",
        "zerolinecolor": FAINT_COLOUR,
        "linecolor": FAINT_COLOUR,
        "title": {"standoff": 8},
    }
    colour_bar = {"thickness": 10, "outlinewidth": 0, "len": 0.7, "title": {"side": "right"}}
    layout = {
        "font": {"family": FONT_FAMILY, "size": 12, "color": text_colour},
        "paper_bgcolor": background_colour,
        "plot_bgcolor": background_colour,
        "colorway": get_categorical_palette()[:14],
        "margin": {"l": 12, "r": 12, "t": 16, "b": 12},
        "xaxis": axis,
        "yaxis": axis,
        "coloraxis": {"colorbar": colour_bar},
        "hoverlabel": {
            "bgcolor": background_colour,
            "bordercolor": MUTED_COLOUR,
            "font": {"color": text_colour, "family": FONT_FAMILY},
        },
        "modebar": {"bgcolor": "rgba(0, 0, 0, 0)", "color": MUTED_COLOUR, "activecolor": ACCENT_COLOUR},
        "annotationdefaults": {"showarrow": False},
    }
    traces = {"heatmap": [{"colorbar": colour_bar}], "scatter": [{"marker": {"colorbar": colour_bar}}]}
    return go.layout.Template(layout=layout, data=traces)
