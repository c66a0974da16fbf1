"""Compute the rectangles of subplots, so that their labels fit between and around them."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nichelens.dashboard.printing.axes import Frame, Interval
from nichelens.dashboard.printing.drawing import Box
from nichelens.dashboard.printing.heatmaps import Heatmap
from nichelens.dashboard.printing.plot_model import PlotModel, Subplot
from nichelens.dashboard.printing.traces import Bars
from nichelens.data.runtime.errors import NichelensError

# Lengths are relative to the font size.
GAP_EM = 0.8
MIN_LENGTH_EM = 1.5
HEIGHT_RANGE_EM = 11, 22  # of a plot with a numeric y axis, before its width is considered
MAX_SQUARE_HEIGHT_EM = 46
MAX_HEIGHT_EM = 90
DEFAULT_ASPECT = 0.72  # height divided by width


class NoSpaceError(NichelensError):
    """The labels and the legend of a panel leave no space for its data."""


@dataclass(frozen=True)
class Tracks:
    """The columns or the rows of a grid. Between adjacent `edges` lies either part of a subplot or a gap.

    Attributes
    ----------
    fixed_offsets
        The margins and gaps before each edge, in points.
    flexible_offsets
        The fraction of the figure that subplots cover before each edge.
    fixed_length
        All margins and gaps.
    """

    edges: list[float]
    fixed_offsets: np.ndarray
    flexible_offsets: np.ndarray
    fixed_length: float

    @classmethod
    def from_domains(cls, domains: list[Interval], margins: np.ndarray, gap: float) -> Tracks:
        """`margins` has the space that each subplot needs before and after its domain."""
        edges, (starts, ends) = sorted({edge for domain in domains for edge in domain}), np.transpose(domains)
        fixed, flexible = [margins[starts == edges[0], 0].max()], [0.0]
        for start, end in pairwise(edges):
            is_covered = ((starts <= start) & (ends >= end)).any()
            needed = margins[ends == start, 1].max(initial=0) + gap + margins[starts == end, 0].max(initial=0)
            fixed.append(0 if is_covered else needed)
            flexible.append(end - start if is_covered else 0)
        return cls(edges, np.cumsum(fixed), np.cumsum(flexible), sum(fixed) + margins[ends == edges[-1], 1].max())

    def compute_scale(self, length: float) -> float:
        """Return the points per unit of domain at which the tracks have this total length."""
        return (length - self.fixed_length) / self.flexible_offsets[-1]

    def locate_fraction(self, fraction: float, scale: float) -> float:
        return float(np.interp(fraction, self.edges, self.fixed_offsets + scale * self.flexible_offsets))


@dataclass(frozen=True)
class SubplotGrid:
    """The frames of all subplots."""

    frames: dict[Subplot, Frame]
    columns: Tracks
    rows: Tracks
    x_scale: float
    y_scale: float

    @property
    def area(self) -> Box:
        return Box.from_points([corner for frame in self.frames.values() for corner in frame.box.corners])

    def locate_paper_x(self, fraction: float) -> float:
        return self.columns.locate_fraction(fraction, self.x_scale)

    def locate_paper_y(self, fraction: float) -> float:
        return self.rows.locate_fraction(1 - fraction, self.y_scale)


def arrange_subplots(
    model: PlotModel, margins: np.ndarray, font_size: float, width: float, height: float | None
) -> SubplotGrid:
    """Fit the subplots and their `margins` (left, top, right and bottom of each) into a width and a height.

    Without `height`, the subplots get the one that their content needs.
    """
    subplots, gap = model.subplots, GAP_EM * font_size
    columns = Tracks.from_domains([subplot.x_domain for subplot in subplots], margins[:, ::2], gap)
    rows = Tracks.from_domains([subplot.y_domain for subplot in subplots], margins[:, 1::2], gap)
    ranges = [_select_ranges(model, subplot) for subplot in subplots]
    fractions = np.array([(np.ptp(subplot.x_domain), np.ptp(subplot.y_domain)) for subplot in subplots])
    spans = np.ptp(ranges, axis=2)
    x_scale = columns.compute_scale(width)
    is_rigid = np.array([_has_rigid_aspect(subplot) for subplot in subplots])
    # The ratio of `y_scale` to `x_scale` at which both axes of a subplot have equal scales.
    rigid_ratio = (fractions[:, 0] / spans[:, 0] * spans[:, 1] / fractions[:, 1])[is_rigid].max(initial=0)
    if height is None:
        row_count = len({subplot.y_domain for subplot in subplots})
        y_scale = max(
            _estimate_height(subplot, x_scale * x_fraction, subplot_spans, font_size, row_count) / y_fraction
            for subplot, (x_fraction, y_fraction), subplot_spans in zip(subplots, fractions, spans, strict=True)
        )
        if rigid_ratio:
            y_scale = max(y_scale, min(1.2 * x_scale, MAX_SQUARE_HEIGHT_EM * font_size))
        y_scale = min(y_scale, MAX_HEIGHT_EM * font_size)
    else:
        y_scale = rows.compute_scale(height)
    if (fractions * (x_scale, y_scale)).min() < MIN_LENGTH_EM * font_size:
        raise NoSpaceError
    if rigid_ratio:
        x_scale = min(x_scale, y_scale / rigid_ratio)
        y_scale = x_scale * rigid_ratio

    frames = {}
    for subplot, (x_range, y_range) in zip(subplots, ranges, strict=True):
        left, right = (columns.locate_fraction(edge, x_scale) for edge in subplot.x_domain)
        top, bottom = (rows.locate_fraction(edge, y_scale) for edge in subplot.y_domain)
        frame = Frame(Box(left, top, right, bottom), x_range, y_range)
        frames[subplot] = _equalize_scales(frame) if subplot.has_equal_scales else frame
    return SubplotGrid(frames, columns, rows, x_scale, y_scale)


def _has_rigid_aspect(subplot: Subplot) -> bool:
    """Return whether equal scales change the shape of the subplot, and not the ranges of its axes."""
    y_axis = subplot.y_axis
    return subplot.has_equal_scales and (y_axis.properties.get("constrain") == "domain" or not y_axis.is_visible)


def _select_ranges(model: PlotModel, subplot: Subplot) -> tuple[Interval, Interval]:
    """Return the ranges of both axes, without the empty space with which a figure fills its card on a page."""
    x_axis, y_axis = subplot.x_axis, subplot.y_axis
    if subplot.has_equal_scales and not y_axis.is_visible:
        return x_axis.data_range, y_axis.data_range
    if y_axis.is_nominal and y_axis.fixed_ticks and not model.annotations and not subplot.filter_traces(Heatmap):
        positions = [position for position, _ in y_axis.fixed_ticks]
        low, high = min(min(positions) - 0.6, y_axis.data_range[0]), max(max(positions) + 0.6, y_axis.data_range[1])
        start, end = np.clip(y_axis.range, low, high).tolist()
        return x_axis.range, (start, end) if start != end else y_axis.range
    return x_axis.range, y_axis.range


def _estimate_height(subplot: Subplot, width: float, spans: np.ndarray, font_size: float, row_count: int) -> float:
    """Return the height at which a subplot's rows are legible, or a default for a numeric y axis."""
    y_axis = subplot.y_axis
    if not (y_axis.is_nominal and y_axis.fixed_ticks):
        height = np.clip(DEFAULT_ASPECT * width / font_size, *HEIGHT_RANGE_EM) * font_size
        return height if row_count == 1 else 1.4 * height * np.ptp(subplot.y_domain) * np.sqrt(row_count / 2)
    positions = np.unique([position for position, _ in y_axis.fixed_ticks])
    label_pitch_em = np.interp(len(positions), (6, 30), (1.9, 1.15))
    unit_height_em = label_pitch_em / np.diff(positions).min(initial=spans[1])
    for bars in subplot.filter_traces(Bars):
        if bars.is_horizontal and len(bars.thicknesses):
            unit_height_em = max(unit_height_em, (1.3 if "text" in bars.properties else 0.6) / bars.thicknesses.min())
    if subplot.filter_traces(Heatmap) and subplot.x_axis.is_nominal:  # square entries
        unit_height_em = max(unit_height_em, min(width / spans[0] / font_size, 2.5, MAX_SQUARE_HEIGHT_EM / spans[1]))
    return max(unit_height_em * spans[1], 4) * font_size


def _equalize_scales(frame: Frame) -> Frame:
    """Widen one range about its centre, so that a unit is equally long on both axes."""
    lengths, ranges = np.array([frame.box.width, frame.box.height]), np.array([frame.x_range, frame.y_range])
    units_per_point, centres = np.ptp(ranges, axis=1) / lengths, ranges.mean(axis=1, keepdims=True)
    x_range, y_range = (centres + (ranges - centres) * (units_per_point.max() / units_per_point)[:, None]).tolist()
    return Frame(frame.box, tuple(x_range), tuple(y_range))
