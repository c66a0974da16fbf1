"""Plot a dataset's thumbnail and its QC metrics: library size and number of detected genes per cell."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from nichelens.dashboard.maps.colormap import encode_groups, encode_values
from nichelens.dashboard.maps.facet_arrangement import FacetSpec, build_facet_grid
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.raster import compute_units_per_px, encode_data_url, rasterize_discs
from nichelens.dashboard.maps.tile_encoding import encode_png
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.dashboard.style import ACCENT_COLOUR, MUTED_COLOUR, escape_text
from nichelens.data.core.groups import Groups
from nichelens.data.readers.pipeline.summary import QcSample
from nichelens.data.runtime.hashing import compute_digest

N_BINS = 40
MAX_HISTOGRAM_QUANTILE = 0.995  # higher values are omitted, so that outliers do not compress the histogram
MAX_THUMBNAIL_SECTIONS = 12
MAX_TICK_LABEL_LENGTH = 14  # longer section names would overlap


def render_thumbnail_image(qc_sample: QcSample, width_px: int, height_px: int) -> str | None:
    """Return a PNG data URL of the first sections, or None if no cell has coordinates.

    The cells are coloured by cell type, or by library size if they have no labels.
    """
    positions = qc_sample.positions
    if positions is None:
        return None
    sections = qc_sample.facets or qc_sample.sections
    has_position = np.isfinite(positions[:, :2]).all(axis=1) & (sections.codes >= 0)
    if not has_position.any():
        return None
    visible_codes = np.unique(sections.codes[has_position])[:MAX_THUMBNAIL_SECTIONS]
    visible_sections = Groups(np.where(np.isin(sections.codes, visible_codes), sections.codes, -1), sections.names)
    facet_spec = FacetSpec(
        compute_digest(positions),
        positions,
        visible_sections,
        y_down=qc_sample.y_down,
        orientation=qc_sample.orientation,
        aspect=width_px / height_px,
    )
    grid = build_facet_grid(facet_spec)
    if qc_sample.labels:
        encoding = encode_groups("", qc_sample.labels, qc_sample.label_colours)
    else:
        encoding = encode_values("", qc_sample.total_counts)
    units_per_px = compute_units_per_px(grid.viewport, (width_px, height_px))
    window = RasterWindow.from_zoom(grid.viewport, units_per_px, pixel_ratio=2)
    return encode_data_url(encode_png(rasterize_discs(grid, CellLayer(encoding), window)))


def plot_library_sizes(qc_sample: QcSample) -> go.Figure:
    """Plot histograms of the counts and genes per cell and, if there are several sections, the counts of each."""
    sections = qc_sample.sections
    has_several_sections = len(sections) > 1
    figure = make_subplots(1, 3 if has_several_sections else 2, horizontal_spacing=0.07)
    metrics = {
        "Counts per cell" if qc_sample.is_counts else "Sum of values per cell": qc_sample.total_counts,
        "Genes per cell": qc_sample.n_genes_detected,
    }
    median_line = {"color": MUTED_COLOUR, "width": 1, "dash": "dot"}
    for column, (title, values) in enumerate(metrics.items(), 1):
        figure.add_trace(_build_histogram(values), 1, column)
        figure.add_vline(float(np.median(values)), line=median_line, row=1, col=column)
        figure.update_xaxes(title=f"{title} (dotted: median)", showgrid=False, row=1, col=column)
    figure.update_yaxes(title="% of cells", row=1, col=1)
    if has_several_sections:
        figure.add_trace(_build_section_quartiles(qc_sample), 1, 3)
        show_names = len(sections) <= MAX_THUMBNAIL_SECTIONS and max(map(len, sections.names)) <= MAX_TICK_LABEL_LENGTH
        x_title = None if show_names else "Sections (median and quartiles)"
        figure.update_xaxes(title=x_title, type="category", showticklabels=show_names, showgrid=False, row=1, col=3)
        figure.update_yaxes(title="Counts", rangemode="tozero", row=1, col=3)
    return figure.update_layout(showlegend=False, bargap=0.08, dragmode=False)


def compute_control_fraction(qc_sample: QcSample) -> float | None:
    """Return the fraction of all counts that come from control probes, or None if it is undefined."""
    if qc_sample.control_counts is None:
        return None
    control_total = float(np.nansum(qc_sample.control_counts))
    total = control_total + float(qc_sample.total_counts.sum())
    return control_total / total if total else None


def _build_histogram(values: np.ndarray) -> go.Bar:
    low, high = min(0.0, float(values.min())), float(np.quantile(values, MAX_HISTOGRAM_QUANTILE))
    # With a fractional bin width, the bars of integer counts would alternate in height.
    bin_width = max(1.0, np.ceil((high - low) / N_BINS))
    bin_counts = np.bincount(((values[values <= high] - low) // bin_width).astype(int))
    return go.Bar(
        x=low + (np.arange(len(bin_counts)) + 0.5) * bin_width - 0.5,
        y=100 * bin_counts / len(values),
        marker={"color": ACCENT_COLOUR, "line": {"width": 0}},
        hovertemplate="about %{x:,.0f}: %{y:.1f}% of cells<extra></extra>",
    )


def _build_section_quartiles(qc_sample: QcSample) -> go.Scatter:
    """Return the median library size of each non-empty section, with its quartiles as error bars."""
    quartiles = {
        name: np.quantile(qc_sample.total_counts[cell_indices], [0.25, 0.5, 0.75])
        for name, cell_indices in zip(qc_sample.sections.names, qc_sample.sections.iter_members(), strict=True)
        if len(cell_indices)
    }
    lower, median, upper = np.array(list(quartiles.values())).T
    error_bar_style = {"width": 0, "thickness": 1, "color": MUTED_COLOUR}
    return go.Scatter(
        x=[escape_text(name) for name in quartiles],
        y=median,
        mode="markers",
        marker={"color": ACCENT_COLOUR, "size": 7 if len(quartiles) < 30 else 4},
        error_y={"array": upper - median, "arrayminus": median - lower, **error_bar_style},
        hovertemplate="%{x}: median %{y:,.0f}<extra></extra>",
    )
