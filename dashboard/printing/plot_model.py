"""Read a plotly figure into axes, traces and keys, independent of the size at which it is drawn."""

from dataclasses import dataclass, field

import numpy as np

from nichelens.dashboard.printing.axes import Axis, Interval, Properties
from nichelens.dashboard.printing.colours import ColourScale, parse_colour
from nichelens.dashboard.printing.heatmaps import Heatmap
from nichelens.dashboard.printing.keys import ColourBar, Keys, Legend, LegendEntry
from nichelens.dashboard.printing.markers import get_dashes
from nichelens.dashboard.printing.traces import DEFAULT_LINE_WIDTH_PX, Bars, Scatter, Trace, arrange_bars
from nichelens.dashboard.style import get_categorical_palette
from nichelens.data.runtime.errors import NichelensError

DEFAULT_LEGEND_RANK = 1000
MIN_SWATCH_SIZE_PX = 7
# plotly draws the traces of a subplot in this order of types.
TRACE_CLASSES: dict[str, type[Trace]] = {"heatmap": Heatmap, "bar": Bars, "scatter": Scatter, "scattergl": Scatter}


@dataclass(eq=False)
class Subplot:
    """The traces on one pair of axes. The domains are fractions of the figure, from its left and from its top."""

    x_axis: Axis
    y_axis: Axis
    x_domain: Interval
    y_domain: Interval
    traces: list[Trace] = field(default_factory=list)

    @property
    def has_equal_scales(self) -> bool:
        x_axis, y_axis = self.x_axis, self.y_axis
        return (
            y_axis.properties.get("scaleanchor") == x_axis.name or x_axis.properties.get("scaleanchor") == y_axis.name
        )

    def filter_traces[T: Trace](self, trace_class: type[T]) -> list[T]:
        return [trace for trace in self.traces if isinstance(trace, trace_class)]


class PlotModel:
    """The visible content of a figure. `traces` are in the order of the figure."""

    def __init__(self, traces: list[Properties], layout: Properties) -> None:
        self.layout = layout
        self.axes: dict[str, Axis] = {}
        self.traces: list[Trace] = []
        self._subplots: dict[tuple[str, str], Subplot] = {}
        palette = layout.get("colorway", get_categorical_palette())
        for index, properties in enumerate(traces):
            if properties.get("visible", True) is True:
                self._add_trace(properties, palette[index % len(palette)])
        self.shapes, self.annotations = (
            [element for element in layout.get(key, ()) if element.get("visible", True)]
            for key in ("shapes", "annotations")
        )
        self.subplots = list(self._subplots.values()) or [self._get_subplot("x", "y")]
        class_order = list(TRACE_CLASSES.values())
        for subplot in self.subplots:
            subplot.traces.sort(key=lambda trace: class_order.index(type(trace)))
            if bars := subplot.filter_traces(Bars):
                arrange_bars(bars, layout)
        self._include_shapes()
        for axis in list(self.axes.values()):
            if (name := axis.properties.get("matches")) and name != axis.name:
                axis.share_extents(leader := self._get_axis(name))
                axis.properties = axis.properties | {
                    key: leader.properties[key] for key in {"range", "autorange"} & set(leader.properties)
                }
        self.keys = Keys(self._build_legend(), self._assign_colour_scales())

    def find_subplot(self, element: Properties) -> Subplot:
        """Return the subplot to whose axes a shape or an annotation refers."""
        x_name, y_name = (element.get(f"{key}ref", key).split()[0] for key in "xy")
        return max(self.subplots, key=lambda plot: (plot.x_axis.name == x_name) + (plot.y_axis.name == y_name))

    def get_anchor(self, axis: Axis) -> Subplot:
        """Return the subplot beside which `axis` is drawn."""
        subplots = [subplot for subplot in self.subplots if axis in (subplot.x_axis, subplot.y_axis)]
        return max(subplots, key=lambda plot: axis.properties.get("anchor") in (plot.x_axis.name, plot.y_axis.name))

    def _get_axis(self, name: str) -> Axis:
        if name not in self.axes:
            self.axes[name] = Axis(name, self.layout.get(f"{name[0]}axis{name[1:]}", {}))
        return self.axes[name]

    def _get_subplot(self, x_name: str, y_name: str) -> Subplot:
        if (x_name, y_name) not in self._subplots:
            axes = self._get_axis(x_name), self._get_axis(y_name)
            (left, right), (bottom, top) = (
                self._get_axis(axis.properties.get("overlaying", axis.name)).properties.get("domain", (0, 1))
                for axis in axes
            )
            domains = (round(left, 4), round(right, 4)), (round(1 - top, 4), round(1 - bottom, 4))
            self._subplots[x_name, y_name] = Subplot(*axes, *domains)
        return self._subplots[x_name, y_name]

    def _add_trace(self, properties: Properties, colour: str) -> None:
        if (trace_class := TRACE_CLASSES.get(trace_type := properties.get("type", "scatter"))) is None:
            raise NichelensError(f"A figure with a {trace_type!r} trace cannot be exported.")
        subplot = self._get_subplot(properties.get("xaxis", "x"), properties.get("yaxis", "y"))
        if trace_class is Scatter:
            group = properties.get("stackgroup")
            peers = [other for other in subplot.filter_traces(Scatter) if other.properties.get("stackgroup") == group]
            trace: Trace = Scatter(properties, subplot.x_axis, subplot.y_axis, colour, peers[-1] if peers else None)
        else:
            trace = trace_class(properties, subplot.x_axis, subplot.y_axis, colour)
        subplot.traces.append(trace)
        self.traces.append(trace)

    def _include_shapes(self) -> None:
        for shape in self.shapes:
            for key in "xy":
                if axis := self.axes.get(shape.get(f"{key}ref", key)):
                    positions = [axis.locate_value(shape[f"{key}{end}"]) for end in (0, 1)]
                    axis.include_positions(positions, is_padded=shape.get("type") == "line")

    def _assign_colour_scales(self) -> tuple[ColourBar, ...]:
        """Give each trace with numeric colours its scale, and return the colour bars."""
        groups: dict[str | int, list[tuple[Trace, Properties, np.ndarray]]] = {}
        for index, trace in enumerate(self.traces):
            if (values := trace.colour_values) is not None:
                properties = trace.properties if isinstance(trace, Heatmap) else trace.marker
                groups.setdefault(properties.get("coloraxis", index), []).append((trace, properties, values.ravel()))
        colour_bars = []
        for key, members in groups.items():
            traces, (properties, *_), value_arrays = zip(*members, strict=True)
            properties = self.layout.get(key, {}) if isinstance(key, str) else properties
            is_heatmap = isinstance(key, int) and isinstance(traces[0], Heatmap)
            scale = ColourScale.from_properties(properties, np.concatenate(value_arrays), "z" if is_heatmap else "c")
            for trace in traces:
                trace.colour_scale = scale
            if properties.get("showscale", is_heatmap or isinstance(key, str) or "colorbar" in properties):
                bar = properties.get("colorbar", {})
                colour_bars.append(ColourBar(scale, bar, bar.get("title", {}).get("text", "")))
        return tuple(colour_bars)

    def _build_legend(self) -> Legend | None:
        candidates = [
            trace for trace in self.traces if trace.properties.get("showlegend", not isinstance(trace, Heatmap))
        ]
        is_requested = len(candidates) > 1 or any(trace.properties.get("showlegend") for trace in candidates)
        candidates.sort(key=lambda trace: trace.properties.get("legendrank", DEFAULT_LEGEND_RANK))
        entries = [_build_legend_entry(trace) for trace in candidates if trace.properties.get("name")]
        if not entries or not self.layout.get("showlegend", is_requested):
            return None
        legend = self.layout.get("legend", {})
        prefers_top = legend.get("orientation") == "h" and legend.get("y", 0) >= 1
        return Legend(tuple(entries), legend.get("title", {}).get("text", ""), "top" if prefers_top else "side")


def _build_legend_entry(trace: Trace) -> LegendEntry:
    name, marker, line = trace.properties["name"], trace.marker, trace.properties.get("line", {})
    colour = tuple(trace.get_marker_colours(np.size(marker.get("color", "")) or 1)[0].tolist())
    if not isinstance(trace, Scatter):
        return LegendEntry(name, colour, "square")
    if fill_colour := trace.fill_colour:
        return LegendEntry(name, fill_colour, "square")
    line_width_px = line.get("width", DEFAULT_LINE_WIDTH_PX) * ("lines" in trace.mode)
    if "markers" not in trace.mode:
        return LegendEntry(name, parse_colour(trace.line_colour), line_width_px=line_width_px, dashes=get_dashes(line))
    size_px = marker["size"] if np.isscalar(marker.get("size")) else LegendEntry.size_px
    if np.isfinite(trace.x).any():  # the size of a trace without points is what its entry explains
        size_px = max(size_px, MIN_SWATCH_SIZE_PX)
    outline_colour = marker.get("line", {}).get("color")
    return LegendEntry(
        name,
        colour,
        symbol=next(iter(np.ravel(marker.get("symbol", ())).tolist()), "circle"),
        size_px=size_px,
        outline_colour=outline_colour if isinstance(outline_colour, str) else None,
        line_width_px=line_width_px,
        dashes=get_dashes(line),
    )
