"""Attach a table to a figure as its source data, where the numbers in its traces are not the data."""

import functools
from collections.abc import Callable
from typing import Concatenate

import pandas as pd
import plotly.graph_objects as go

type TableBuilder = Callable[[], pd.DataFrame]


def attach_source_data(figure: go.Figure, table: pd.DataFrame | TableBuilder) -> go.Figure:
    """Return `figure` with `table` attached. A function is called only if the source data is exported."""
    figure._source_data = table  # plotly neither validates nor serializes private attributes
    return figure


def get_source_data(figure: go.Figure) -> pd.DataFrame | None:
    """Return the attached table, or None if there is none."""
    table = getattr(figure, "_source_data", None)
    return table() if callable(table) else table


def plots_table[**P](
    plot: Callable[Concatenate[pd.DataFrame, P], go.Figure],
) -> Callable[Concatenate[pd.DataFrame, P], go.Figure]:
    """Decorate a plot function whose first argument is its source data."""

    @functools.wraps(plot)
    def plot_with_source_data(table: pd.DataFrame, /, *args: P.args, **kwargs: P.kwargs) -> go.Figure:
        return attach_source_data(plot(table, *args, **kwargs), table)

    return plot_with_source_data
