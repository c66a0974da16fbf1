"""Forest, volcano, heatmap and beeswarm plots of effects between conditions.

Each plot takes the table of a comparison (`tests`), the name of the highlighted row (`selected_name`) and the title of
the effect axis. The table has an additional column `name`, whose value a click on a row returns.
"""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.source_data import plots_table
from nichelens.dashboard.figures.spatial.colocalization import NAN_STYLE
from nichelens.dashboard.figures.spill_over import format_spill_over_line
from nichelens.dashboard.style import (
    ACCENT_COLOUR,
    DOWN_COLOUR,
    FAINT_COLOUR,
    JITTER_STEP,
    MUTED_COLOUR,
    UP_COLOUR,
    escape_text,
    is_printing,
    truncate_text,
)
from nichelens.models.analysis.comparison.result import FDR_THRESHOLD
from nichelens.models.analysis.spatial.colocalization import compute_leaf_order
from nichelens.models.analysis.spill_over.columns import SOURCE_COLUMN, is_spill_over

SELECTED_ROW_COLOUR = "rgba(42, 127, 193, 0.13)"
# The midpoint is transparent, so that no change has the background colour in both themes.
EFFECT_COLOUR_SCALE = [
    [0, DOWN_COLOUR],
    [0.4999, "rgba(59, 130, 196, 0.04)"],
    [0.5001, "rgba(214, 87, 63, 0.04)"],
    [1, UP_COLOUR],
]
MAX_GENE_LABELS = 12  # in a volcano plot
MAX_VOLCANO_POINTS = 3000  # beyond this, the less significant genes are subsampled
MAX_MATRIX_TYPES = 24  # for legible tick labels
MIN_FOREST_ROWS = 10  # a forest plot with fewer rows is padded, not stretched


def format_p_value(value: float) -> str:
    """Format a p-value or q-value with two significant digits, or as a power of ten below 0.001."""
    return f"{value:.2g}" if value >= 0.001 else f"{max(value, 1e-300):.0e}".replace("e-0", "e-")


def format_effect(effect: float) -> str:
    """Format an effect or a confidence limit with its sign, and with at least two significant digits."""
    return f"{effect:+{'.2f' if abs(effect) >= 0.1 else '.2g'}}".replace("-", "−")


def get_significance_colours(tests: pd.DataFrame) -> np.ndarray:
    """Return one colour per row: red or blue for a significant increase or decrease, otherwise grey."""
    direction_colours = np.where(tests["effect"] > 0, UP_COLOUR, DOWN_COLOUR)
    return np.where(tests["q_value"] < FDR_THRESHOLD, direction_colours, MUTED_COLOUR)


def build_hover_texts(tests: pd.DataFrame) -> list[str]:
    """Return each row's name, effect, q-value and any source of spill-over as HTML."""
    conditions = tests["condition"] if "condition" in tests else [None] * len(tests)
    sources = tests.get(SOURCE_COLUMN, [None] * len(tests))
    hypothesis = "any difference (F-test): " if "condition" in tests else ""
    return [
        f"<b>{escape_text(name)}</b><br>effect {effect:+.2f}"
        + (f" in {escape_text(condition)}" if condition else "")
        + (f"<br>{hypothesis}q = {format_p_value(q_value)}" if np.isfinite(q_value) else "")
        + format_spill_over_line(source)
        for name, effect, q_value, condition, source in zip(
            tests["name"], tests["effect"], tests["q_value"], conditions, sources, strict=True
        )
    ]


def build_row_highlight(row: float) -> dict[str, Any]:
    """Return a plotly shape that highlights the row at y = `row` over the full width."""
    bounds = {"xref": "paper", "x0": 0, "x1": 1, "y0": row - 0.5, "y1": row + 0.5, "visible": not is_printing()}
    return bounds | {"type": "rect", "fillcolor": SELECTED_ROW_COLOUR, "line": {"width": 0}, "layer": "below"}


@plots_table
def plot_forest(tests: pd.DataFrame, selected_name: str, axis_title: str) -> go.Figure:
    """Plot effects with their 95% confidence intervals, largest first. Rows with `abundance_changed` are hollow."""
    tests = tests.sort_values("effect", ascending=False, ignore_index=True)
    colours, figure = get_significance_colours(tests), go.Figure()
    for colour in dict.fromkeys(colours):
        rows = tests[colours == colour]
        limits = np.column_stack([rows["ci_low"], rows["ci_high"], np.full(len(rows), np.nan)]).ravel()
        line = {"color": colour, "width": 2}
        figure.add_scatter(x=limits, y=np.repeat(rows.index, 3), mode="lines", line=line, hoverinfo="skip")
    is_hollow = tests.get("abundance_changed", np.zeros(len(tests), bool))
    figure.add_scatter(
        x=tests["effect"],
        y=tests.index,
        mode="markers",
        marker={
            "color": colours,
            "size": 11,
            "symbol": np.where(is_hollow, "circle-open", "circle"),
            "line": {"width": np.where(is_hollow, 2, 0)},
        },
        customdata=tests["name"],
        hovertext=build_hover_texts(tests),
        hoverinfo="text",
    )
    x_limit = 1.08 * np.nanmax(np.abs(tests[["effect", "ci_low", "ci_high"]].to_numpy()), initial=1e-3)
    padding_rows = max(MIN_FOREST_ROWS - len(tests), 0) / 2
    return figure.update_layout(
        xaxis={"title": axis_title, "range": [-x_limit, x_limit], "zerolinecolor": MUTED_COLOUR, "fixedrange": True},
        yaxis={
            "tickvals": tests.index,
            "ticktext": [truncate_text(name, 32) for name in tests["name"]],
            "range": [len(tests) - 0.5 + padding_rows, -0.5 - padding_rows],
            "showgrid": False,
            "zeroline": False,
            "fixedrange": True,
        },
        shapes=[build_row_highlight(row) for row in tests.index[tests["name"] == selected_name]],
        hovermode="y",
        hoverdistance=-1,
        showlegend=False,
    )


@plots_table
def plot_volcano(tests: pd.DataFrame, selected_name: str, axis_title: str) -> go.Figure:
    """Plot genes, which are sorted by significance. Without p-values, plot mean expression against shrunk effects."""
    is_tested = tests["p_value"].notna().any()
    tests = tests.assign(
        x=tests["effect" if is_tested else "shrunk_effect"],
        y=-np.log10(tests["p_value"].clip(1e-300)) if is_tested else np.log10(tests["mean"].abs() + 1e-3),
        colour=get_significance_colours(tests),
    ).dropna(subset=["x", "y"])
    is_selected, is_significant = tests["name"] == selected_name, tests["colour"] != MUTED_COLOUR
    ranks, stride = np.arange(len(tests)), 1 if is_printing() else len(tests) // MAX_VOLCANO_POINTS + 1
    is_visible = (ranks < MAX_VOLCANO_POINTS // 3) | (ranks % stride == 0) | is_selected
    figure = go.Figure(_build_gene_points(tests[is_visible][::-1], is_tested))
    figure.add_trace(_build_selection_ring(tests["x"][is_selected], tests["y"][is_selected], size=17))
    if is_significant.any():
        threshold_line = {"color": FAINT_COLOUR, "dash": "dot", "width": 1}
        figure.add_hline(tests["y"][is_significant].min() * 0.98, line=threshold_line)
    x_limit = 1.3 * max(tests["x"].abs().max(), 0.8)
    label_candidates = pd.concat([tests[is_selected], tests[is_significant] if is_tested else tests])
    label_candidates = label_candidates.drop_duplicates("name").head(4 * MAX_GENE_LABELS)
    return figure.update_layout(
        xaxis={"title": axis_title if is_tested else f"{axis_title} (shrunk)", "range": [-x_limit, x_limit]},
        yaxis={"title": "−log10 p" if is_tested else "log10 mean expression", "rangemode": "tozero", "zeroline": False},
        annotations=_build_gene_labels(label_candidates, x_limit, np.ptp(tests["y"]) or 1),
        showlegend=False,
    )


@plots_table
def plot_pair_matrix(tests: pd.DataFrame, selected_name: str, axis_title: str, text_colour: str) -> go.Figure:
    """Plot a heatmap of the cell types in the most significant pairs.

    A dot in `text_colour` marks a significant pair. It is hollow if the pair has the flag `abundance_changed`.
    """
    prioritised = pd.concat([tests[tests["name"] == selected_name], tests[tests["effect"].notna()]])
    type_names = pd.unique(prioritised[["a", "b"]].to_numpy().ravel())[:MAX_MATRIX_TYPES]
    tests = tests[tests["a"].isin(type_names) & tests["b"].isin(type_names)]
    tests = tests.assign(text=build_hover_texts(tests))
    symmetric = pd.concat([tests, tests.rename(columns={"a": "b", "b": "a"})]).drop_duplicates(["a", "b"])
    matrices = [symmetric.pivot(index="a", columns="b", values=column) for column in ("effect", "name", "text")]
    order = compute_leaf_order(matrices[0].to_numpy(float))
    effects, pair_names, hover_texts = (matrix.iloc[order, order] for matrix in matrices)
    index_by_type, n_types = {name: index for index, name in enumerate(effects.index)}, len(effects)
    colour_limit = max(float(np.nanquantile(np.abs(effects), 0.99)), 0.5)
    colorbar_position = {"orientation": "h", "y": -0.02, "yanchor": "top", "len": 0.8}
    figure = go.Figure()
    figure.add_heatmap(
        z=effects,
        zmin=-colour_limit,
        zmax=colour_limit,
        colorscale=EFFECT_COLOUR_SCALE,
        colorbar={"title": {"text": axis_title, "side": "bottom"}} | colorbar_position,
        xgap=1,
        ygap=1,
        customdata=pair_names.fillna(""),
        hovertext=hover_texts,
        hoverinfo="text",
        hoverongaps=False,
    )
    if (is_untested := effects.isna().to_numpy()).any():  # a gap would look like no change
        z, names = np.where(is_untested, 1, np.nan), pair_names.fillna("")  # without names, a click sends coordinates
        figure.add_heatmap(z=z, customdata=names, xgap=1, ygap=1, hoverongaps=False, **NAN_STYLE)
    significant = symmetric[symmetric["q_value"] < FDR_THRESHOLD]
    figure.add_scatter(
        x=significant["b"].map(index_by_type),
        y=significant["a"].map(index_by_type),
        mode="markers",
        marker={
            "symbol": np.where(significant["abundance_changed"], "circle-open", "circle"),
            "size": float(np.clip(130 / n_types, 3, 8)),
            "color": text_colour,
            "line": {"width": significant["abundance_changed"] * 1.2},
        },
        hoverinfo="skip",
    )
    selected = symmetric[(symmetric["name"] == selected_name) & (not is_printing())]
    for x, y in zip(selected["b"].map(index_by_type), selected["a"].map(index_by_type), strict=True):
        figure.add_shape(x0=x - 0.5, x1=x + 0.5, y0=y - 0.5, y1=y + 0.5, line={"color": ACCENT_COLOUR, "width": 2.5})
    axis = _build_matrix_axis(list(index_by_type))
    return figure.update_layout(
        xaxis=axis | {"side": "top", "tickangle": -90, "range": [-0.5, n_types - 0.5]},
        yaxis=axis | {"scaleanchor": "x", "range": [n_types - 0.5, -0.5]},
        showlegend=False,
    )


@plots_table
def plot_beeswarm(tests: pd.DataFrame, selected_name: str, axis_title: str) -> go.Figure:
    """Plot the effect of each Milo neighbourhood, with one row per cell type."""
    type_names = tests.groupby("label")["effect"].median().sort_values(ascending=False).index
    tests = tests[::-1]
    y = type_names.get_indexer(tests["label"]) + (tests["neighbourhood"] * JITTER_STEP % 1 - 0.5) * 0.62
    colours, is_selected = get_significance_colours(tests), tests["name"] == selected_name
    figure = go.Figure()
    for colour in dict.fromkeys(colours):  # plotly validates and renders per-point colours much more slowly
        rows = tests[colours == colour]
        figure.add_scatter(
            x=rows["effect"],
            y=y[rows.index],
            mode="markers",
            marker={"color": colour, "size": 5, "opacity": 0.4 if colour == MUTED_COLOUR else 0.85},
            customdata=rows["name"],
            hovertext=build_hover_texts(rows),
            hoverinfo="text",
        )
    figure.add_trace(_build_selection_ring(tests["effect"][is_selected], y[is_selected], size=14))
    ticks = {"tickvals": np.arange(len(type_names)), "ticktext": [truncate_text(name, 28) for name in type_names]}
    return figure.update_layout(
        xaxis={"title": axis_title, "zerolinecolor": MUTED_COLOUR},
        yaxis=ticks | {"range": [len(type_names) - 0.5, -0.5], "showgrid": False, "zeroline": False},
        showlegend=False,
    )


def _build_selection_ring(x: pd.Series, y: pd.Series, size: int) -> go.Scatter:
    marker = {"symbol": "circle-open", "size": size, "color": ACCENT_COLOUR, "line": {"width": 2}}
    return go.Scatter(x=x, y=y, mode="markers", marker=marker, hoverinfo="skip", visible=not is_printing())


def _build_gene_points(genes: pd.DataFrame, is_tested: bool) -> go.Scatter:
    """Return the points of a volcano plot. Genes that are flagged as spill-over are hollow."""
    is_grey, is_spillover = genes["colour"] == MUTED_COLOUR, is_spill_over(genes)
    return go.Scatter(
        x=genes["x"],
        y=genes["y"],
        mode="markers",
        marker={
            "color": genes["colour"],
            "size": np.where(is_grey, 5, 8),
            "opacity": np.where(is_grey & is_tested, 0.5, 0.95),
            "symbol": np.where(is_spillover, "circle-open", "circle"),
            "line": {"width": is_spillover * 1.5},
        },
        customdata=genes["name"],
        hovertext=build_hover_texts(genes),
        hoverinfo="text",
    )


def _build_gene_labels(genes: pd.DataFrame, x_scale: float, y_scale: float) -> list[dict[str, Any]]:
    """Label each gene beside its point, unless both sides would overlap a point or a label.

    Overlaps are tested in coordinates that are divided by `x_scale` and `y_scale`.
    """
    annotations: list[dict[str, Any]] = []
    points, label_centres = np.column_stack([genes["x"] / x_scale, genes["y"] / y_scale]), np.empty((0, 2))
    for gene, x, y in zip(genes["gene"], genes["x"], genes["y"], strict=True):
        for side in (1, -1) if x > 0 else (-1, 1):
            centre = x / x_scale + 0.14 * side, y / y_scale
            overlaps_point = (np.abs(points - centre) < (0.12, 0.012)).all(axis=1).any()
            overlaps_label = (np.abs(label_centres - centre) <= (0.24, 0.03)).all(axis=1).any()
            if not (overlaps_point or overlaps_label):
                label_centres = np.vstack([label_centres, centre])
                position = {"x": x, "y": y, "xanchor": "left" if side > 0 else "right", "xshift": 7 * side}
                annotations.append(position | {"text": f"<i>{truncate_text(gene, 16)}</i>", "font": {"size": 11}})
                break
    return annotations[:MAX_GENE_LABELS]


def _build_matrix_axis(type_names: list[str]) -> dict[str, Any]:
    return {
        "tickvals": list(range(len(type_names))),
        "ticktext": [truncate_text(name, 28) for name in type_names],
        "tickfont": {"size": float(np.clip(230 / len(type_names), 6, 12))},
        "ticks": "",
        "showgrid": False,
        "zeroline": False,
        "constrain": "domain",
    }
