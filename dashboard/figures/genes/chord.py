"""A chord diagram of the signal between cell types.

Points are complex numbers, and angles are in radians, clockwise from the top.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.source_data import plots_table
from nichelens.dashboard.style import MUTED_COLOUR, escape_text, format_tick_label

MAX_TYPES = 12
MIN_TYPE_FRACTION = 0.02  # of the signal, sent plus received; smaller types are pooled as OTHER_TYPES_LABEL
MIN_FLOW_FRACTION = 0.002  # smaller ribbons are omitted
OTHER_TYPES_LABEL = "Other types"
ARC_GAP_RADIANS = 0.035
# Lengths, relative to the inner radius of the ring.
INNER_RADIUS, OUTER_RADIUS, RIBBON_RADIUS, LABEL_RADIUS = 1.0, 1.07, 0.98, 1.15
ARROWHEAD_LENGTH, MIN_LABEL_SPACING = 0.09, 0.13

type AngleRange = tuple[float, float]
type TypePair = tuple[str, str]  # sender and receiver


@plots_table
def plot_chord_diagram(flows: pd.DataFrame, colours: Mapping[str, str]) -> go.Figure:
    """Plot one ribbon per pair of cell types, in the sender's colour and pointing at the receiver.

    Parameters
    ----------
    flows
        The columns `sender`, `receiver` and `share` (the fraction of the signal).
    colours
        The colour of each cell type, in the order in which the types appear on the ring.
    """
    fractions = _pool_minor_types(flows)
    type_names = [
        name for name in dict.fromkeys([*colours, OTHER_TYPES_LABEL]) if any(name in pair for pair in fractions.index)
    ]
    arcs, sender_ranges, receiver_ranges = _assign_angles(fractions, type_names)
    traces = []
    for pair, fraction in zip(fractions.index, fractions, strict=True):
        sender, receiver = pair
        outline = _compute_ribbon_outline(sender_ranges[pair], receiver_ranges[pair])
        hover_text = f"{escape_text(sender)} → {escape_text(receiver)}<br>{fraction:.1%} of the signal"
        traces.append(_build_polygon_trace(outline, colours.get(sender, MUTED_COLOUR), 0.62, hover_text))
    for name, arc in arcs.items():
        outline = np.r_[_sample_arc(*arc, INNER_RADIUS), _sample_arc(*arc, OUTER_RADIUS)[::-1]]
        traces.append(_build_polygon_trace(outline, colours.get(name, MUTED_COLOUR), 1, escape_text(name)))
    hidden_axis = {"visible": False, "fixedrange": True}
    layout = {
        "xaxis": hidden_axis | {"range": [-1.9, 1.9]},
        "yaxis": hidden_axis | {"range": [-1.24, 1.24], "scaleanchor": "x"},
        "annotations": _build_labels({name: sum(arc) / 2 for name, arc in arcs.items()}, colours),
        "showlegend": False,
        "margin": {"l": 0, "r": 0, "t": 0, "b": 0},
    }
    return go.Figure(traces, layout)


def _pool_minor_types(flows: pd.DataFrame) -> pd.Series:
    """Return the fraction of each (sender, receiver) that is large enough to plot, in ascending order."""
    roles = "sender", "receiver"
    totals = pd.concat([flows.groupby(role)["share"].sum() for role in roles]).groupby(level=0).sum()
    major_types = totals[totals >= MIN_TYPE_FRACTION].nlargest(MAX_TYPES).index
    keys = [flows[role].where(flows[role].isin(major_types), OTHER_TYPES_LABEL) for role in roles]
    fractions = flows.groupby(keys)["share"].sum()
    return fractions[fractions >= min(MIN_FLOW_FRACTION, fractions.max())].sort_values()


def _assign_angles(
    fractions: pd.Series, type_names: list[str]
) -> tuple[dict[str, AngleRange], dict[TypePair, AngleRange], dict[TypePair, AngleRange]]:
    """Return the arc of each type, and the ranges in which each ribbon meets its sender's and its receiver's arc."""
    n_types = len(type_names)
    radians_per_unit = (2 * np.pi - ARC_GAP_RADIANS * n_types) / (2 * fractions.sum())
    arcs: dict[str, AngleRange] = {}
    sender_ranges: dict[TypePair, AngleRange] = {}
    receiver_ranges: dict[TypePair, AngleRange] = {}
    angle = 0.0
    for index, name in enumerate(type_names):
        start_angle = angle
        # Ordering the partners anticlockwise reduces the number of crossings.
        partners = [type_names[(index - offset) % n_types] for offset in range(1, n_types + 1)]
        ribbon_ends = [(sender_ranges, (name, partner)) for partner in partners]
        ribbon_ends += [(receiver_ranges, (partner, name)) for partner in partners]
        for ranges, pair in ribbon_ends:
            if pair in fractions.index:
                ranges[pair] = angle, angle + fractions[pair] * radians_per_unit
                angle = ranges[pair][1]
        arcs[name] = start_angle, angle
        angle += ARC_GAP_RADIANS
    return arcs, sender_ranges, receiver_ranges


def _polar_to_complex(angles: np.ndarray, radius: float) -> np.ndarray:
    return radius * 1j * np.exp(-1j * angles)


def _sample_arc(start_angle: float, end_angle: float, radius: float) -> np.ndarray:
    return _polar_to_complex(np.linspace(start_angle, end_angle, 2 + int(20 * (end_angle - start_angle))), radius)


def _sample_bezier_curve(start: complex, end: complex) -> np.ndarray:
    """Return points on the quadratic Bézier curve whose control point is the centre of the ring."""
    t = np.linspace(0, 1, 20)
    return (1 - t) ** 2 * start + t**2 * end


def _compute_ribbon_outline(sender_range: AngleRange, receiver_range: AngleRange) -> np.ndarray:
    base = _sample_arc(*sender_range, RIBBON_RADIUS)
    head = _polar_to_complex(np.linspace(*receiver_range, 3), RIBBON_RADIUS)
    head *= [1 - ARROWHEAD_LENGTH, 1, 1 - ARROWHEAD_LENGTH]
    return np.r_[base, _sample_bezier_curve(base[-1], head[0]), head, _sample_bezier_curve(head[-1], base[0])]


def _build_polygon_trace(outline: np.ndarray, colour: str, opacity: float, hover_text: str) -> dict[str, object]:
    return {
        "x": outline.real.astype(np.float32),
        "y": outline.imag.astype(np.float32),
        "mode": "lines",
        "fill": "toself",
        "fillcolor": colour,
        "opacity": opacity,
        "line": {"width": 0, "color": colour},
        "text": hover_text,
        "hoveron": "fills",
        "hoverinfo": "text",
    }


def _build_labels(angles: Mapping[str, float], colours: Mapping[str, str]) -> list[dict[str, object]]:
    """Return a horizontal annotation for each type, shifted vertically where labels on one side would overlap."""
    annotations: list[dict[str, object]] = []
    for direction in 1, -1:  # right, then left
        names = [name for name, angle in angles.items() if (angle < np.pi) == (direction > 0)]
        names.sort(key=lambda name: np.cos(angles[name]))
        heights = LABEL_RADIUS * np.cos([angles[name] for name in names])
        offsets = MIN_LABEL_SPACING * np.arange(len(names))
        heights = np.maximum.accumulate(heights - offsets)
        heights = np.minimum(heights, 1.17 - offsets.max(initial=0)) + offsets
        for name, y in zip(names, heights, strict=True):
            swatch = f'<span style="color: {colours.get(name, MUTED_COLOUR)}">●</span>'
            annotations.append(
                {
                    "x": direction * max(np.sqrt(max(LABEL_RADIUS**2 - y**2, 0)), 0.04),
                    "y": y,
                    "text": " ".join([swatch, format_tick_label(name, max_length=16)][::direction]),
                    "xanchor": "left" if direction > 0 else "right",
                    "font": {"size": 11},
                }
            )
    return annotations
