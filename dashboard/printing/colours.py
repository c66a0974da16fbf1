"""Parse plotly's colours and colour scales."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib.colors import to_rgba
from numpy.typing import ArrayLike
from plotly.colors import get_colorscale

from nichelens.dashboard.style import SEQUENTIAL_COLORMAP

type Colour = tuple[float, float, float, float]  # red, green, blue and alpha, from 0 to 1


@lru_cache(maxsize=4096)
def parse_colour(text: str, opacity: float = 1) -> Colour:
    """Parse a CSS colour, and multiply its alpha by `opacity`."""
    if text.startswith("rgb"):
        red, green, blue, alpha, *_ = [*map(float, text.partition("(")[2].rstrip(") ").split(",")), 1.0]
        return red / 255, green / 255, blue / 255, alpha * opacity
    red, green, blue, alpha = to_rgba(text)
    return red, green, blue, alpha * opacity


def parse_colours(colours: str | ArrayLike, count: int) -> np.ndarray:
    """Return count x 4 values for one CSS colour, or for one per item."""
    texts, indices = np.unique(np.atleast_1d(colours).astype(str), return_inverse=True)
    values = np.array([parse_colour(text) for text in texts.tolist()]).reshape(-1, 4)[indices]
    return np.broadcast_to(values, (count, 4)).copy()


def flatten_colours(colours: np.ndarray, background: Colour) -> np.ndarray:
    """Return the opaque colours that n x 4 `colours` have on `background`."""
    alphas = colours[:, 3:]
    return np.column_stack([colours[:, :3] * alphas + np.array(background[:3]) * (1 - alphas), np.ones(len(colours))])


@dataclass(frozen=True)
class ColourScale:
    """Colours at `stops` from 0 to 1, which stand for the values from `low` to `high`."""

    stops: tuple[float, ...]
    colours: tuple[Colour, ...]
    low: float
    high: float

    @classmethod
    def from_properties(cls, properties: Mapping[str, Any], values: np.ndarray, prefix: str) -> ColourScale:
        """Read the scale of a marker, colour axis (`prefix` "c") or heatmap ("z"). `values` give default limits."""
        stops, colours = zip(*(properties.get("colorscale") or get_colorscale(SEQUENTIAL_COLORMAP)), strict=True)
        if properties.get("reversescale"):
            stops, colours = tuple(1 - stop for stop in reversed(stops)), colours[::-1]
        finite_values = values[np.isfinite(values)]
        low, high = (finite_values.min(), finite_values.max()) if finite_values.size else (0, 1)
        if (middle := properties.get(f"{prefix}mid")) is not None:
            radius = max(high - middle, middle - low)
            low, high = middle - radius, middle + radius
        low, high = float(properties.get(f"{prefix}min", low)), float(properties.get(f"{prefix}max", high))
        return cls(stops, tuple(map(parse_colour, colours)), low, high if high > low else low + 1)

    def map_values(self, values: np.ndarray) -> np.ndarray:
        """Return n x 4 colours. NaN is transparent."""
        fractions = (values - self.low) / (self.high - self.low)
        channels = [np.interp(fractions, self.stops, channel) for channel in np.transpose(self.colours)]
        return np.nan_to_num(np.column_stack(channels))
