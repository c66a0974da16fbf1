"""Plot the local correlation between spatially variable genes, with their modules outlined."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.source_data import attach_source_data
from nichelens.dashboard.style import DIVERGING_COLORMAP, escape_text, is_printing

MAX_GENE_LABELS = 55  # on the x axis; more would overlap
MAX_MODULE_LABELS = 45  # on the y axis; a module gets a label if it spans at least one of so many rows


def plot_module_heatmap(
    similarity: np.ndarray, module_by_gene: pd.Series, colours: Mapping[str, str], highlighted: str | None
) -> go.Figure:
    """Plot a genes x genes heatmap. An entry's custom data is the module number of its row.

    Parameters
    ----------
    similarity
        The correlation of the genes' spatial patterns.
    module_by_gene
        Each gene's module name, in the order of `similarity`. A module's genes are adjacent.
    colours
        The colour of each module.
    highlighted
        The module with a thicker outline.
    """
    n_genes, gene_labels = len(module_by_gene), [escape_text(gene) for gene in module_by_gene.index]
    row_ranges = pd.Series(np.arange(n_genes)).groupby(module_by_gene.to_numpy(), sort=False).agg(["min", "max"])
    module_numbers = np.array([int(module.partition(":")[0]) for module in module_by_gene], np.uint8)
    heatmap = go.Heatmap(
        z=similarity.astype(np.float32),
        x=gene_labels,
        y=gene_labels,
        customdata=np.repeat(module_numbers[:, None], n_genes, axis=1),
        colorscale=DIVERGING_COLORMAP,
        zmin=-1,
        zmax=1,
        colorbar={"title": "Local correlation", "len": 0.6},
        hovertemplate="%{y} and %{x}: %{z:.2f}<br>Module %{customdata}<extra></extra>",
    )
    outlines = [
        {"x0": first - 0.5, "x1": last + 0.5, "y0": first - 0.5, "y1": last + 0.5}
        | {"line": {"color": colours[module], "width": 4 if module == highlighted and not is_printing() else 2}}
        for module, first, last in row_ranges.itertuples()
    ]
    labelled_ranges = row_ranges[(row_ranges["max"] - row_ranges["min"] + 1) >= n_genes / MAX_MODULE_LABELS]
    axis_style = {"type": "category", "showgrid": False, "ticks": ""}
    x_axis = {
        "range": [-0.5, n_genes - 0.5],
        "showticklabels": n_genes <= MAX_GENE_LABELS,
        "dtick": 1,
        "tickangle": -90,
        "tickfont": {"size": 9},
    }
    y_axis = {
        "range": [n_genes - 0.5, -0.5],
        "tickvals": [gene_labels[(first + last) // 2] for first, last in labelled_ranges.to_numpy()],
        "ticktext": [
            f'{escape_text(module)} <span style="color:{colours[module]}">●</span>' for module in labelled_ranges.index
        ],
        "tickfont": {"size": 10},
    }
    figure = go.Figure(heatmap, {"xaxis": axis_style | x_axis, "yaxis": axis_style | y_axis, "shapes": outlines})
    rows = pd.MultiIndex.from_arrays([module_by_gene.index, module_by_gene], names=["gene", "module"])
    return attach_source_data(figure, lambda: pd.DataFrame(similarity, rows, module_by_gene.index).reset_index())
