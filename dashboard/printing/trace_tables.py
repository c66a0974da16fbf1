"""Read the source data of a figure from its traces."""

from typing import Any

import numpy as np
import pandas as pd

from nichelens.dashboard.printing.axes import Axis
from nichelens.dashboard.printing.heatmaps import Heatmap
from nichelens.dashboard.printing.overlays import find_annotated_subplot, get_shared_title_axis
from nichelens.dashboard.printing.plot_model import PlotModel, Subplot
from nichelens.dashboard.printing.text import strip_markup
from nichelens.dashboard.printing.traces import Trace


def tabulate_traces(model: PlotModel) -> pd.DataFrame:
    """Return one row per point, bar or heatmap entry, in columns that are named after the axes."""
    tables = []
    for number, subplot in enumerate(model.subplots, 1):
        for trace in subplot.traces:
            table = _tabulate_trace(trace, model)
            if name := trace.properties.get("name"):
                table.insert(0, "series", strip_markup(name), allow_duplicates=True)
            if len(model.subplots) > 1:
                table.insert(0, "subplot", _get_subplot_title(subplot, model) or str(number), allow_duplicates=True)
            tables += [table] if len(table) else []
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["x", "y"])


def _get_subplot_title(subplot: Subplot, model: PlotModel) -> str:
    titles = (
        strip_markup(annotation["text"])
        for annotation in model.annotations
        if annotation.get("yanchor") == "bottom"
        and annotation.get("yref", "y").endswith(("paper", "domain"))
        and find_annotated_subplot(annotation, model) is subplot
    )
    return next(titles, "")


def _get_column_name(axis: Axis, model: PlotModel) -> str:
    """Return the title of the axis, else the one that it shares with others, else "x" or "y"."""
    key = axis.name[0]
    titles = [axis.title, *(note["text"] for note in model.annotations if get_shared_title_axis(note) == key)]
    if leader := model.axes.get(axis.properties.get("matches", "")):
        titles.append(leader.title)
    return strip_markup(next(filter(None, titles), key))


def _tabulate_trace(trace: Trace, model: PlotModel) -> pd.DataFrame:
    x_name, y_name = _get_column_name(trace.x_axis, model), _get_column_name(trace.y_axis, model)
    y_name += " (y)" * (x_name == y_name)
    properties = trace.properties
    if isinstance(trace, Heatmap):
        rows, columns = np.nonzero(np.isfinite(trace.z))
        x, y = ((edges[1:] + edges[:-1]) / 2 for edges in (trace.x_edges, trace.y_edges))
        value_name = strip_markup(properties.get("colorbar", {}).get("title", {}).get("text", "value"))
        values = _name_positions(trace.y_axis, y[rows], y_name) | _name_positions(trace.x_axis, x[columns], x_name)
        return pd.DataFrame(values | {value_name: trace.z[rows, columns]})
    values = {}
    for key, axis, name in ("x", trace.x_axis, x_name), ("y", trace.y_axis, y_name):
        if key in properties:
            positions = axis.convert_values(properties[key])
            values |= _name_positions(axis, positions, name)
            if "array" in (error := properties.get(f"error_{key}", {})):
                centres = np.asarray(properties[key], float)
                values[f"{name}, lower"] = centres - np.asarray(error.get("arrayminus", error["array"]), float)
                values[f"{name}, upper"] = centres + np.asarray(error["array"], float)
    table = pd.DataFrame(values)
    is_complete = table[[name for name in (x_name, y_name) if name in table]].notna().all(axis=1)
    if (colour_values := trace.colour_values) is not None:
        table[strip_markup(trace.marker.get("colorbar", {}).get("title", {}).get("text", "colour"))] = colour_values
    names = np.asarray(properties.get("customdata", ()), object)
    if names.shape == (len(table),) and not (names == properties.get("name")).all():
        table.insert(0, "item", names, allow_duplicates=True)
    return table[is_complete]


def _name_positions(axis: Axis, positions: np.ndarray, name: str) -> dict[str, Any]:
    """Return a column with the values at `positions`, or with the nearest label if the axis has names."""
    if not (axis.is_nominal and axis.fixed_ticks):
        return {name: 10**positions if axis.is_log else positions}
    ticks: list[tuple[float, Any]] = [(index, key) for key, index in axis.categories.items()]
    ticks = ticks or sorted(axis.fixed_ticks)
    tick_positions = np.array([position for position, _ in ticks])
    indices = np.searchsorted((tick_positions[1:] + tick_positions[:-1]) / 2, positions)
    levels = np.array([[strip_markup(text) for text in np.atleast_1d(key)] for _, key in ticks], object)
    level_names = [f"{name} group", name][-levels.shape[1] :]
    return {
        level_name: np.where(np.isfinite(positions), level[indices], None)
        for level_name, level in zip(level_names, levels.T, strict=True)
    }
