"""Render a dataset's thumbnail, summary and QC plot, both for an import preview and for a stored dataset."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial

from dash import html
from scipy import sparse

from nichelens.dashboard.components.blocks import build_icon
from nichelens.dashboard.figures.reports.dataset_qc import (
    MAX_THUMBNAIL_SECTIONS,
    compute_control_fraction,
    plot_library_sizes,
    render_thumbnail_image,
)
from nichelens.dashboard.framework.cards import Card, FigureSpec
from nichelens.dashboard.framework.elements import Badge, Container, Node, Notice, Row
from nichelens.dashboard.framework.page_wording import reword_for_page
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import Groups
from nichelens.data.core.palette import assign_colours
from nichelens.data.readers.common.genes import CONTROL_COUNTS_COLUMN
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX, strip_warning_prefix
from nichelens.data.readers.pipeline.summary import QcSample, build_qc_sample
from nichelens.data.runtime.formatting import format_count
from nichelens.models.framework.registry import get_task_classes

MAX_LABEL_BARS = 8
LABEL_BAR_HEIGHT_PX = 24
THUMBNAIL_SIZE_PX = 460, 270


def sample_dataset(dataset: Dataset) -> QcSample:
    """Return a random sample of the dataset's cells for its thumbnail and QC plot."""
    layout = dataset.layout() if dataset.layout_kinds else None
    control_column = dataset.columns.get(CONTROL_COUNTS_COLUMN)
    return build_qc_sample(
        dataset.sparse_layer().by_cell if dataset.has_expression else sparse.csr_array((dataset.n_cells, 0)),
        control_counts=control_column.numeric_values if control_column and control_column.kind == "number" else None,
        sections=dataset.sections,
        labels=dataset.get_labels() if dataset.label_column else None,
        label_colours=get_column_colours(dataset) if dataset.label_column else None,
        positions=layout.positions if layout else None,
        facets=layout.facets if layout else None,
        y_down=bool(layout and layout.y_down),
        is_counts=dataset.is_counts,
        is_predicted=bool(layout and layout.kind == "predicted"),
        orientation=dataset.manifest.orientations.get(layout.kind, {}) if layout else {},
    )


def render_thumbnail(qc_sample: QcSample, width_px: int, height_px: int) -> Node:
    """Render an image of the tissue or, for dissociated cells, a bar chart of the most frequent cell types."""
    content: Node = build_icon("droplet")
    if image_url := render_thumbnail_image(qc_sample, width_px, height_px):
        badge = Badge("Predicted", "model") if qc_sample.is_predicted else None
        content = [html.Img(src=image_url, alt="The cells at their coordinates"), badge]
    elif qc_sample.labels:
        colours = qc_sample.label_colours or assign_colours(qc_sample.labels.names)
        content = _build_label_bars(qc_sample.labels, colours, min(MAX_LABEL_BARS, height_px // LABEL_BAR_HEIGHT_PX))
    return Container(content, css_class="thumbnail", attributes={"style": {"height": f"{height_px}px"}})


def render_summary(qc_sample: QcSample, properties: Mapping[str, str], notes: Sequence[str], title: str) -> list[Node]:
    """Render a dataset's warnings, and below them its thumbnail beside a summary card.

    Parameters
    ----------
    qc_sample
        The cells for the thumbnail.
    properties
        The rows of the summary, as text by heading.
    notes
        The import's messages. Those that start with `WARNING_PREFIX` are displayed as warnings.
    title
        The title of the summary card.
    """
    warnings = [
        Notice(strip_warning_prefix(note), variant="warning") for note in notes if note.startswith(WARNING_PREFIX)
    ]
    if (control_fraction := compute_control_fraction(qc_sample)) is not None:
        properties = {**properties, "Controls": f"{control_fraction:.2%} of all counts"}
    definitions = []
    for heading, text in properties.items():
        definitions += [html.Dt(heading), html.Dd(text, className="muted" if text == "none" else "")]
    items = [html.Li(reword_for_page(note, {})) for note in notes if not note.startswith(WARNING_PREFIX)]
    note_list = html.Ul(items, className="note-list")
    summary = html.Div([html.Dl(definitions, className="properties"), note_list], className="padded", id="summary-body")
    thumbnail = Container(render_thumbnail(qc_sample, *THUMBNAIL_SIZE_PX), css_class="padded", id="thumbnail-body")
    cards = [Card("thumbnail", _get_thumbnail_title(qc_sample), thumbnail), Card("summary", title, summary)]
    return [Container(warnings, css_class="stack", id="import-warnings"), Row(cards, widths=(4, 5))]


def render_plain_table(headers: list[str], rows: list[list[Node]], css_class: str = "") -> Node:
    if not rows:
        return html.P("None yet.", className="padded muted")
    head = html.Thead(html.Tr([html.Th(header) for header in headers]))
    body = [Container([Container(cell, tag="Td") for cell in cells], tag="Tr") for cells in rows]
    return Container(
        [head, Container(body, tag="Tbody")], tag="Table", css_class=f"table table-sm size-table {css_class}".strip()
    )


def render_qc_plot(qc_sample: QcSample) -> FigureSpec | None:
    if not qc_sample.has_expression:
        return None
    return FigureSpec("quality", "QC metrics", partial(plot_library_sizes, qc_sample), height=180)


def describe_size(dataset: Dataset) -> str:
    """Return the numbers of cells, genes and sections as one line."""
    parts = [
        dataset.describe_cell_count(),
        format_count(dataset.n_genes, "gene") if dataset.has_expression else "no expression",
    ]
    if (n_sections := len(dataset.sections)) > 1:
        parts.append(f"{n_sections} {'sections' if dataset.is_spatial else 'specimens'}")
    return " · ".join(parts)


def format_timestamp(iso_time: str) -> str:
    """Format an ISO 8601 time in the server's time zone."""
    return datetime.fromisoformat(iso_time).astimezone().strftime("%d %b %Y, %H:%M")


def get_task_title(task_name: str) -> str:
    """Return the task's title, or `task_name` if its plug-in is no longer installed."""
    task_class = get_task_classes().get(task_name)
    return task_class.title if task_class else task_name


def _get_thumbnail_title(qc_sample: QcSample) -> str:
    if qc_sample.positions is None:
        return "Most frequent cell types" if qc_sample.labels else "Dissociated cells"
    title = "Predicted positions" if qc_sample.is_predicted else "Tissue"
    if (n_sections := len(qc_sample.facets or qc_sample.sections)) > MAX_THUMBNAIL_SECTIONS:
        title += f" ({MAX_THUMBNAIL_SECTIONS} of {n_sections} sections)"
    if not (qc_sample.labels or qc_sample.has_expression):
        return title
    colour_variable = "cell type" if qc_sample.labels else "counts" if qc_sample.is_counts else "sum of values"
    return f"{title}, coloured by {colour_variable}"


def _build_label_bars(labels: Groups, colours: Mapping[str, str], n_bars: int) -> html.Div:
    max_size = max(1, labels.sizes.max())
    cells = []
    for index in labels.sizes.argsort()[::-1][:n_bars]:
        name = labels.names[index]
        bar_style = {"width": f"{labels.sizes[index] / max_size:.0%}", "background": colours[name]}
        cells += [html.Span(name), html.I(style=bar_style)]
    return html.Div(cells, className="label-bars")
