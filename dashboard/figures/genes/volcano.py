"""The volcano plot of a comparison between two groups, with non-overlapping gene labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.source_data import plots_table
from nichelens.dashboard.figures.spill_over import format_spill_over_line
from nichelens.dashboard.style import (
    DOWN_COLOUR,
    FAINT_COLOUR,
    MUTED_COLOUR,
    UP_COLOUR,
    escape_text,
    format_tick_label,
    is_printing,
)
from nichelens.models.analysis.expression.differential import FDR_THRESHOLD, get_change_directions
from nichelens.models.analysis.spill_over.columns import SOURCE_COLUMN, is_spill_over

SPILL_OVER = 2  # the category of a significant gene with a flag, besides the directions -1, 0 and 1
MAX_LABELS_PER_DIRECTION = 12
CHARACTER_WIDTH_PX = 6.6
LABEL_HEIGHT_PX = 11
POINT_RADIUS_PX = 2.0


@plots_table
def plot_volcano(
    table: pd.DataFrame, group_names: Sequence[str], highlighted_gene: str, size: tuple[int, int], text_colour: str
) -> go.Figure:
    """Plot the absolute test score against log2 fold change. A point's custom data is its gene.

    The y axis is not -log10 p, because p-values underflow to zero with many cells.

    Parameters
    ----------
    table
        One row per `gene`, with `log2_fold_change`, `q_value` and `score`.
        Significant genes that are flagged as spill-over are hollow and unlabelled, and count for neither group.
    group_names
        The names of the group and the reference.
    highlighted_gene
        The gene to circle and label.
    size
        Width and height of the figure in pixels.
    """
    x, y = table["log2_fold_change"].to_numpy(), table["score"].abs().to_numpy()
    directions = np.where(table["q_value"] < FDR_THRESHOLD, get_change_directions(table), 0)
    directions[is_spill_over(table).to_numpy() & (directions != 0)] = SPILL_OVER
    sources = table[SOURCE_COLUMN].to_numpy() if SOURCE_COLUMN in table else np.full(len(table), None)
    genes, q_values = table["gene"].to_numpy(), table["q_value"].to_numpy()
    traces: list[dict[str, Any]] = []
    up_name, down_name = (f"Higher in {format_tick_label(name, max_length=20)}" for name in group_names)
    categories = [(0, FAINT_COLOUR, ""), (-1, DOWN_COLOUR, down_name), (1, UP_COLOUR, up_name)]
    if SPILL_OVER in directions:
        categories.append((SPILL_OVER, MUTED_COLOUR, "Spill-over"))
    for direction, colour, name in categories:
        rows = np.flatnonzero(directions == direction)
        marker = {"color": colour, "size": 6 if len(table) < 1000 else 4, "opacity": 0.85}
        traces.append(
            {
                "x": x[rows].astype(np.float32),
                "y": y[rows].astype(np.float32),
                "mode": "markers",
                "name": f"{name} ({len(rows):,})" if direction else "Not significant",
                "showlegend": bool(direction),
                "legend": "legend2" if direction == SPILL_OVER else "legend",  # three entries do not fit in one row
                "marker": marker | {"symbol": "circle-open" if direction == SPILL_OVER else "circle"},
                "customdata": genes[rows].tolist(),
                "text": [
                    f"{escape_text(genes[row])}<br>q = {q_values[row]:.2g}{format_spill_over_line(sources[row])}"
                    for row in rows
                ],
                "hovertemplate": "%{text}<br>log2 fold change %{x:.2f}<extra></extra>",
            }
        )
    highlighted_rows = np.flatnonzero(genes == highlighted_gene)
    traces.append(
        {
            "x": x[highlighted_rows],
            "y": y[highlighted_rows],
            "mode": "markers",
            "marker": {"symbol": "circle-open", "size": 13, "color": text_colour, "line": {"width": 1.5}},
            "hoverinfo": "skip",
            "showlegend": False,
            "visible": not is_printing(),
        }
    )
    x_limit, y_limit = 1.25 * np.abs(x).max(initial=0.5), 1.14 * y.max(initial=1)
    ranked_rows = np.argsort(-(y / y_limit + np.abs(x) / x_limit), kind="stable")
    top_rows = [ranked_rows[directions[ranked_rows] == direction][:MAX_LABELS_PER_DIRECTION] for direction in (1, -1)]
    points_px = np.column_stack([x / (2 * x_limit) * (size[0] - 70), y / y_limit * (size[1] - 75)])
    label_offsets = _compute_label_offsets(np.concatenate([highlighted_rows, *top_rows]).tolist(), points_px, genes)
    layout = {
        "xaxis": {"title": "log2 fold change", "range": [-x_limit, x_limit]},
        "yaxis": {
            "title": "Absolute test score",
            "range": [-0.03 * y_limit, y_limit],
        },
        "legend": {
            "orientation": "h",
            "x": 0.5,
            "xanchor": "center",
            "y": 1,
            "yanchor": "bottom",
            "font": {"size": 11},
        },
        "legend2": {
            "x": 0.5,
            "xanchor": "center",
            "y": 1,
            "font": {"size": 11},
            "bgcolor": "rgba(0,0,0,0)",  # it lies inside the axes, and must not hide a gene
            "bordercolor": FAINT_COLOUR,
            "borderwidth": 1,
        },
        "annotations": [
            {"x": x[row], "y": y[row], "text": escape_text(genes[row]), "font": {"size": 11}}
            | {"xshift": x_offset, "yshift": y_offset}
            for row, (x_offset, y_offset) in label_offsets.items()
        ],
        "hovermode": "closest",
        "margin": {"t": 24, "b": 4},
    }
    return go.Figure(traces, layout)


def _compute_label_offsets(rows: list[int], points_px: np.ndarray, names: np.ndarray) -> dict[int, np.ndarray]:
    """Position labels greedily so that they cover no point or other label, and return their offsets in pixels.

    A row whose label does not fit is omitted, except for the first.
    """
    offsets: dict[int, np.ndarray] = {}
    boxes = np.column_stack([points_px, np.full(points_px.shape, POINT_RADIUS_PX)])  # centres and half sizes
    for row in dict.fromkeys(rows):
        half_size = np.array([CHARACTER_WIDTH_PX * len(names[row]), LABEL_HEIGHT_PX]) / 2
        padding_px = 4 if offsets else 8  # the first point is circled
        outward_sign = 1 if points_px[row, 0] >= 0 else -1
        candidates = (half_size + padding_px) * np.array([[outward_sign, 0], [-outward_sign, 0], [0, 1], [0, -1]])
        valid_offsets = [
            offset
            for offset in candidates
            if not (np.abs(boxes[:, :2] - points_px[row] - offset) < boxes[:, 2:] + half_size).all(axis=1).any()
        ]
        if valid_offsets or not offsets:
            offsets[row] = (valid_offsets or candidates)[0]
            boxes = np.vstack([boxes, [*(points_px[row] + offsets[row]), *(half_size + 1)]])
    return offsets
