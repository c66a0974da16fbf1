"""The axes of a plotly figure: their categories, ranges and ticks, independent of size."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from nichelens.dashboard.printing.drawing import Box
from nichelens.data.runtime.formatting import format_number

type Properties = dict[str, Any]  # of a plotly trace or layout element
type Interval = tuple[float, float]

RANGE_PADDING = 0.05  # of the data's range, beyond markers and the ends of bars
MAX_DECIMALS = 6


@dataclass(eq=False)
class Axis:
    """One axis. Positions are numbers: the index of a category, or the logarithm of a value on a log axis.

    Attributes
    ----------
    name
        The name by which traces refer to it, such as "x" or "y2".
    categories
        The position of each category. With two levels, a category is a pair of group and name.
    """

    name: str
    properties: Properties
    categories: dict[Any, int] = field(default_factory=dict)
    _extents: list[tuple[float, float, bool]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.categories = {str(name): index for index, name in enumerate(self.properties.get("categoryarray", ()))}

    @property
    def is_vertical(self) -> bool:
        return self.name.startswith("y")

    @property
    def is_visible(self) -> bool:
        return self.properties.get("visible", True)

    @property
    def is_log(self) -> bool:
        return self.properties.get("type") == "log"

    @property
    def title(self) -> str:
        return self.properties.get("title", {}).get("text") or ""

    def convert_values(self, values: Sequence[Any] | np.ndarray) -> np.ndarray:
        """Return the positions of a trace's values, and register any new categories."""
        array = np.asarray(values)
        if array.ndim == 2:
            keys: list[Any] = list(zip(*array.astype(str).tolist(), strict=True))
        else:
            numbers = np.asarray(pd.to_numeric(array, errors="coerce"), float)
            is_missing = pd.isna(array)
            is_categorical = self.categories or self.properties.get("type") == "category"
            if not is_categorical and (np.isnan(numbers) == is_missing).all():
                return np.log10(np.where(numbers > 0, numbers, np.nan)) if self.is_log else numbers
            keys = [None if missing else str(value) for value, missing in zip(array, is_missing, strict=True)]
        positions = [np.nan if key is None else self.categories.setdefault(key, len(self.categories)) for key in keys]
        return np.array(positions, float)

    def locate_value(self, value: Any) -> float:
        """Return the position of a shape's or tick's value. On a category axis, a number is an index."""
        if isinstance(value, str) and self.categories:
            return self.categories.get(value, np.nan)
        return (math.log10(value) if value > 0 else np.nan) if self.is_log else float(value)

    def include_positions(self, positions: np.ndarray | Sequence[float], *, is_padded: bool) -> None:
        """Extend the automatic range."""
        positions = np.asarray(positions, float)
        if (finite_positions := positions[np.isfinite(positions)]).size:
            self._extents.append((finite_positions.min(), finite_positions.max(), is_padded))

    def share_extents(self, other: Axis) -> None:
        """Give this axis and `other` the same automatic range."""
        other._extents += self._extents
        self._extents = other._extents

    @cached_property
    def data_range(self) -> Interval:
        """The automatic range, in ascending order."""
        if not self._extents:
            return 0, 1
        lows, highs, is_padded = np.array(self._extents).T
        padding = RANGE_PADDING * (highs.max() - lows.min()) * is_padded
        if self.categories:
            padding = 0.5 * is_padded
        low, high = (lows - padding).min(), (highs + padding).max()
        if self.properties.get("rangemode") == "tozero" and not self.is_log:
            low, high = (0 if lows.min() >= 0 else low), (0 if highs.max() < 0 else high)
        return (low, high) if high > low else (low - (low != 0), high + 1)

    @cached_property
    def range(self) -> Interval:
        """The positions at the left and right end, or at the bottom and top."""
        limits = self.data_range[:: -1 if self.properties.get("autorange") == "reversed" else 1]
        requested_limits = np.array(self.properties.get("range", limits), float)
        start, end = np.where(np.isfinite(requested_limits), requested_limits, limits).tolist()
        return (start, end) if start != end else (start - 1, end + 1)

    @cached_property
    def fixed_ticks(self) -> list[tuple[float, str]] | None:
        """The positions and markup of the ticks, or None if they depend on the length of the axis."""
        if "tickvals" in self.properties:
            values = list(self.properties["tickvals"])
            texts = self.properties.get("ticktext")
            if texts is None:
                texts = values if self.categories else format_tick_values(values, self.properties)
            return [(self.locate_value(value), str(text)) for value, text in zip(values, texts, strict=False)]
        if self.categories:
            return [(index, key[-1] if isinstance(key, tuple) else key) for key, index in self.categories.items()]
        return None

    @cached_property
    def is_nominal(self) -> bool:
        """Whether the ticks name rows or columns, so that omitting one loses information."""
        if self.categories:
            return True
        if not self.fixed_ticks or "ticktext" not in self.properties:
            return False
        positions, texts = zip(*self.fixed_ticks, strict=True)
        is_index = np.array_equal(positions, np.arange(len(positions)))
        return is_index or not all(re.fullmatch(r"[-−+<>≤≥]?[\d.,]+\s?[%kM]?", text) for text in texts)

    def compute_ticks(self, limits: Interval, max_count: int) -> list[tuple[float, str]]:
        """Return the positions and markup of the ticks within `limits`. `max_count` applies to automatic ticks."""
        low, high = sorted(limits)
        ticks = self.fixed_ticks
        if ticks is None and self.is_log:
            ticks = _compute_log_ticks(low, high, max_count)
        elif ticks is None:
            values = compute_round_values(low, high, max_count, self.properties.get("dtick"))
            ticks = list(zip(values, format_tick_values(values, self.properties), strict=True))
        tolerance = 1e-6 * (high - low)
        return sorted(tick for tick in ticks if low - tolerance <= tick[0] <= high + tolerance)


@dataclass(frozen=True)
class Frame:
    """The rectangle of a subplot, and the positions at its edges."""

    box: Box
    x_range: Interval
    y_range: Interval

    def convert_x(self, x: Any) -> Any:
        return self.box.left + (x - self.x_range[0]) * (self.box.width / (self.x_range[1] - self.x_range[0]))

    def convert_y(self, y: Any) -> Any:
        return self.box.bottom - (y - self.y_range[0]) * (self.box.height / (self.y_range[1] - self.y_range[0]))

    def convert_points(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the n x 2 page coordinates of positions."""
        return np.column_stack([self.convert_x(x), self.convert_y(y)])


def compute_round_values(low: float, high: float, max_count: int, step: float | None = None) -> list[float]:
    """Return round values from `low` to `high`: multiples of `step` if they fit, else at most `max_count`."""
    values = np.asarray(MaxNLocator(max_count, steps=[1, 2, 5, 10]).tick_values(low, high))
    if step and (high - low) / step <= 2 * max_count:
        values = step * np.arange(math.floor(low / step), math.ceil(high / step) + 1)
    tolerance = 1e-6 * (high - low)
    return [value for value in values.tolist() if low - tolerance <= value <= high + tolerance]


def format_tick_values(values: Sequence[float], properties: Properties) -> list[str]:
    """Format ticks with the fewest decimals that show them exactly, as percentages if `tickformat` asks for that."""
    is_percentage = properties.get("tickformat", "").endswith("%")
    numbers = np.array(values, float) * (100 if is_percentage else 1)
    magnitude = np.abs(numbers).max(initial=0)
    decimals = next(
        (count for count in range(MAX_DECIMALS) if np.allclose(numbers.round(count), numbers, 0, 1e-6 * magnitude)),
        None,
    )
    suffix = "%" * is_percentage + properties.get("ticksuffix", "")
    texts = (
        format_number(0 if abs(number) < 1e-9 * magnitude else number)
        if decimals is None
        else f"{number:z,.{decimals}f}"
        for number in numbers.tolist()
    )
    return [properties.get("tickprefix", "") + re.sub("^-", "−", text) + suffix for text in texts]


def _compute_log_ticks(low: float, high: float, max_count: int) -> list[tuple[float, str]]:
    exponents = np.arange(math.floor(low), math.ceil(high) + 1)
    if high - low < 0.7:
        values = compute_round_values(10**low, 10**high, max_count)
    elif 3 * (high - low) <= max_count or high - low < 2:
        values = np.outer(10.0**exponents, [1, 2, 5]).ravel().tolist()
    else:
        values = (10.0 ** exponents[:: math.ceil((high - low) / max_count)]).tolist()
    return [(math.log10(value), format_number(value)) for value in values]
