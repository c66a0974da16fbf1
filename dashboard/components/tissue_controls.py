"""The sidebar section that chooses the image, cell shapes, outlines and transcripts of every measured tissue map."""

import math
from dataclasses import replace
from typing import cast

from nichelens.dashboard.components.job_status import render_job_progress
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.controls import Controls
from nichelens.dashboard.framework.elements import Button, Container, Notice
from nichelens.dashboard.framework.unknown_genes import check_gene_text
from nichelens.dashboard.framework.url_state import CHANNEL_PARAMETER_PREFIX, PLAIN_TISSUE_PARAMETER
from nichelens.dashboard.maps.layers import ChannelStyle, ImageLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.tissue_layers import (
    MAX_TRANSCRIPT_GENES,
    SHAPE_STYLES,
    CellStyle,
    PooledChannel,
    TissueStyle,
    apply_tissue_style,
    choose_default_image,
    list_default_channels,
    list_image_names,
    pool_channels,
)
from nichelens.data.core.attachments import AttachmentKind, get_original_name
from nichelens.data.core.dataset import Dataset
from nichelens.data.imaging.placement import list_attachments
from nichelens.data.runtime.hashing import compute_digest
from nichelens.models.jobs.queue import list_pending_attachments

OUTLINE_KINDS: dict[str, AttachmentKind] = {"cells": "cell outlines", "nuclei": "nucleus outlines"}
CELL_STYLE_LABELS = {
    "filled": "Filled shapes",
    "outlined": "Outlined shapes",
    "rings": "Rings",
    "dots": "Dots",
    "hidden": "Hidden",
}
SLIDER_RANGE_FACTOR = 3  # the contrast slider ends at this multiple of the upper limit, or at the largest value
PROBABILITY_HELP = (
    "Own-cell probability: resolVI's estimate that a transcript belongs to the cell to which it was assigned. It is "
    "the cell's corrected count of the gene divided by its raw count."
)


def add_tissue_layers(context: RequestContext, spec: MapSpec) -> MapSpec:
    """Return `spec` with the attachments that the user chose, unless it already has an image."""
    if spec.dataset is None or not spec.is_measured or any(isinstance(layer, ImageLayer) for layer in spec.layers):
        return spec
    return apply_tissue_style(spec, add_tissue_controls(context, spec.dataset))


def add_tissue_controls(context: RequestContext, dataset: Dataset) -> TissueStyle:
    """Return the style in the URL. The first call for a dataset with attachments adds the controls."""
    styles = context.controls.tissue_styles
    if dataset.id not in styles:
        styles[dataset.id] = _add_style_controls(context, dataset)
    return styles[dataset.id]


def _add_style_controls(context: RequestContext, dataset: Dataset) -> TissueStyle:
    kinds = {attachment.kind for attachment in list_attachments(dataset)}
    if dataset.id == context.url_state.get_text("dataset"):
        _record_missing_attachments(context, kinds)
    if not kinds:
        return TissueStyle()
    if context.controls.tissue_elements:
        context = context.derive_context()  # its controls are not displayed
    controls = context.controls
    is_plain = context.url_state.get_flag(PLAIN_TISSUE_PARAMETER)
    with controls.collect_into(controls.tissue_elements):
        style = _add_image_controls(context, dataset, is_plain) if "image" in kinds else TissueStyle()
        if "transcripts" in kinds:
            style = _add_transcript_controls(controls, dataset, style)
        return _add_cell_controls(controls, kinds, style, "dots" if is_plain else style.choose_cell_style(dataset))


def render_attachment_progress(dataset: Dataset) -> Container:
    """Return the progress of the jobs that attach files to the dataset. It makes the page show each finished part."""
    bars = [render_job_progress(f"attaching-{job.key}", job.get_status()) for job in list_pending_attachments(dataset)]
    return Container(bars, id="attachment-progress", css_class="stack mb-3", hidden=not bars)


def _record_missing_attachments(context: RequestContext, kinds: set[AttachmentKind]) -> None:
    """Record what the URL asks of attachments that were removed, so that a pin reports it."""
    for kind in {"image", "transcripts"} - kinds:
        if requested := context.url_state.get_text(kind):
            context.controls.unmatched_values[kind] = requested


def _add_image_controls(context: RequestContext, dataset: Dataset, is_plain: bool) -> TissueStyle:
    controls, names = context.controls, list_image_names(dataset)
    choices = {name: name for name in names} | {"": "None"}
    if not (
        image_name := controls.add_select("image", "Image", choices, "" if is_plain else choose_default_image(dataset))
    ):
        return TissueStyle()
    pooled_channels = {pooled.name: pooled for pooled in pool_channels(dataset, image_name)}
    shows_cells = context.url_state.get_text("cell-style") != "hidden"
    channel_names = list_default_channels(list(pooled_channels.values()), shows_cells=shows_cells)
    if len(pooled_channels) > 1:
        channel_names = controls.add_multiselect("channels", "Channels", list(pooled_channels), channel_names)
    original_name = get_original_name(dataset.manifest.attachments, image_name)  # a rename changes no parameter
    channels = tuple(
        _add_channel_controls(context, original_name, pooled_channels[name], is_alone=len(channel_names) == 1)
        for name in channel_names
    )
    opacity = controls.add_slider("image-opacity", "Image opacity (%)", 100, (0, 100), step=5)
    return TissueStyle(image_name=image_name, channels=channels, image_opacity=opacity / 100)


def get_channel_parameters(image_name: str, channel_name: str) -> tuple[str, str]:
    """Return the query parameters of a channel's colour and limits. They are component ids, so they hold no name."""
    prefix = CHANNEL_PARAMETER_PREFIX + compute_digest(image_name, channel_name)[:6]
    return f"{prefix}-colour", f"{prefix}-limits"


def _add_channel_controls(
    context: RequestContext, image_name: str, pooled: PooledChannel, *, is_alone: bool
) -> ChannelStyle:
    controls, default_style = context.controls, pooled.get_default_style(is_alone=is_alone)
    colour_parameter, limits_parameter = get_channel_parameters(image_name, pooled.name)
    manual_limits = context.url_state.get_range(limits_parameter)
    low, high = manual_limits or pooled.get_limits(is_alone=is_alone)
    step = 10.0**-pooled.decimal_count
    slider_end = min(SLIDER_RANGE_FACTOR * max(high, pooled.default_limits[1]), pooled.value_range[1])
    bounds = math.floor(min(pooled.value_range[0], low, 0)), max(round(slider_end, pooled.decimal_count), high)

    with controls.collect_into([]) as elements:
        colour = controls.add_colour_input(colour_parameter, pooled.name, default_style.colour)
        reset_button = Button(
            "Auto",
            variant="link",
            tooltip=f"Use the automatic contrast for {pooled.name}",
            disabled=manual_limits is None,
            disabled_reason="The contrast is automatic.",
            changes={limits_parameter: None},
        )
        controls.add_element(reset_button)
        controls.add_range_slider(limits_parameter, f"Contrast of {pooled.name}", (low, high), bounds, step=step)
    controls.add_element(Container(elements, id=f"{colour_parameter}-row", css_class="channel-row"))
    return ChannelStyle(pooled.name, colour, manual_limits or default_style.limits)


def _add_transcript_controls(controls: Controls, dataset: Dataset, style: TissueStyle) -> TissueStyle:
    help_text = "Genes, separated by commas. They show as a density from afar, and as points up close."
    text = controls.add_gene_input("transcripts", "Transcripts of", help=help_text, dataset=dataset)
    gene_names = tuple(check_gene_text(dataset, "transcripts", text, is_single=False).known) if text else ()
    if len(gene_names) > MAX_TRANSCRIPT_GENES:
        controls.add_element(Notice(f"Only the first {MAX_TRANSCRIPT_GENES} genes are shown.", variant="warning"))
    shows_all = controls.add_switch("all-transcripts", "All transcripts")
    shows_probability = False
    if dataset.get_layers_result():
        choices = {"gene": "Gene", "probability": "Own-cell probability"}
        colouring = controls.add_select("transcript-colour", "Colour transcripts by", choices, help=PROBABILITY_HELP)
        shows_probability = colouring == "probability"
    style = replace(
        style,
        gene_names=gene_names[:MAX_TRANSCRIPT_GENES],
        shows_all_transcripts=shows_all or (shows_probability and not gene_names),
        shows_probability=shows_probability,
    )
    if not style.shows_transcripts:
        return style
    size = controls.add_slider("transcript-size", "Transcript size", 1, (0.5, 3), step=0.25)
    return replace(style, transcript_size=size)


def _add_cell_controls(
    controls: Controls, kinds: set[AttachmentKind], style: TissueStyle, default: CellStyle
) -> TissueStyle:
    labels = {
        name: label for name, label in CELL_STYLE_LABELS.items() if "cell outlines" in kinds or name not in SHAPE_STYLES
    }
    help_text = "Cells are dots until they are large enough on the screen to show another style."
    cell_style = cast(CellStyle, controls.add_select("cell-style", "Cells", labels, default, help=help_text))
    opacity = 100 * style.default_cell_opacity
    if cell_style != "hidden":
        opacity = controls.add_slider("cell-opacity", "Cell opacity (%)", opacity, (0, 100), step=5)
    choices = {name: name.capitalize() for name, kind in OUTLINE_KINDS.items() if kind in kinds}
    outlines = controls.add_multiselect("plain-outlines", "Plain outlines of", choices) if choices else []
    outline_kinds = tuple(OUTLINE_KINDS[name] for name in outlines)
    return replace(style, cell_style=cell_style, cell_opacity=opacity / 100, outline_kinds=outline_kinds)
