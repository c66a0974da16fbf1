"""Convert the layer options of `nichelens render` to the layers of a map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from PIL import ImageColor

from nichelens.dashboard.maps.layers import BoundaryLayer, ImageLayer, Layer, TranscriptLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.tissue_layers import (
    MAX_TRANSCRIPT_GENES,
    SHAPE_STYLES,
    CellStyle,
    TissueStyle,
    apply_tissue_style,
    choose_default_image,
    list_default_channels,
    list_image_names,
    pool_channels,
)
from nichelens.data.core.attachments import AttachmentKind
from nichelens.data.core.dataset import Dataset
from nichelens.data.imaging.placement import list_placements
from nichelens.data.runtime.errors import NichelensError, format_choices

KIND_BY_LAYER_NAME: dict[str, AttachmentKind] = {
    "image": "image",
    "outlines": "cell outlines",
    "nuclei": "nucleus outlines",
    "transcripts": "transcripts",
}
LAYER_NAME_BY_KIND = {kind: name for name, kind in KIND_BY_LAYER_NAME.items()}


@dataclass(frozen=True, kw_only=True)
class LayerOptions:
    """The values of the command's options of the same names. None stands for an option that was not given."""

    image: str | None
    channels: str | None
    contrast: Sequence[tuple[str, float, float]]
    channel_colour: Sequence[tuple[str, str]]
    image_opacity: float | None
    cell_style: CellStyle | None
    cell_opacity: float | None
    genes: str | None
    transcript_colour: str | None

    def validate(self, layer_names: Sequence[str]) -> None:
        """Raise NichelensError if an option was given for a layer that is not drawn."""
        names_by_layer = {
            "image": ("image", "channels", "contrast", "channel_colour", "image_opacity"),
            "cells": ("cell_style", "cell_opacity"),
            "transcripts": ("genes", "transcript_colour"),
        }
        for layer_name, names in names_by_layer.items():
            for name in names:
                if getattr(self, name) not in (None, ()) and layer_name not in layer_names:
                    raise NichelensError(f"--{name.replace('_', '-')} needs the layer {layer_name!r} in --layers.")


def add_layers(spec: MapSpec, dataset: Dataset, layer_names: Sequence[str], options: LayerOptions) -> MapSpec:
    """Return `spec`, a map of the cells of `dataset`, with exactly the named layers from bottom to top."""
    options.validate(layer_names)
    for name in layer_names:
        if name in KIND_BY_LAYER_NAME:
            _require_attachment(spec, dataset, name)
    style = TissueStyle(
        outline_kinds=tuple(KIND_BY_LAYER_NAME[name] for name in ("outlines", "nuclei") if name in layer_names)
    )
    if "image" in layer_names:
        style = _add_image(style, dataset, options, shows_cells="cells" in layer_names)
    if "transcripts" in layer_names:
        style = _add_transcripts(style, dataset, options)
    if options.cell_style in SHAPE_STYLES:
        _require_attachment(spec, dataset, "outlines")
    cell_style = (options.cell_style or style.choose_cell_style(dataset)) if "cells" in layer_names else "hidden"
    cell_opacity = style.default_cell_opacity if options.cell_opacity is None else options.cell_opacity
    spec = apply_tissue_style(spec, replace(style, cell_style=cell_style, cell_opacity=cell_opacity))
    if spec.notes:
        raise NichelensError(spec.notes[0])
    return replace(spec, layers=sorted(spec.layers, key=lambda layer: layer_names.index(_get_layer_name(layer))))


def _get_layer_name(layer: Layer) -> str:
    if isinstance(layer, ImageLayer | BoundaryLayer | TranscriptLayer):
        return LAYER_NAME_BY_KIND[layer.placements[0].attachment.kind]
    return "cells"


def _require_attachment(spec: MapSpec, dataset: Dataset, layer_name: str) -> None:
    kind, section_index = KIND_BY_LAYER_NAME[layer_name], spec.facets.section_index
    if not spec.is_measured:
        raise NichelensError(f"The layer {layer_name!r} needs measured positions, and this map has predicted ones.")
    placements = list_placements(dataset, kind)
    if not any(section_index is None or section_index in placement.section_indices for placement in placements):
        owner = dataset.name if section_index is None else f"Section {dataset.sections.names[section_index]!r}"
        raise NichelensError(f"{owner} has no {kind}. Attach the files with `nichelens attach`.")


def _add_image(style: TissueStyle, dataset: Dataset, options: LayerOptions, *, shows_cells: bool) -> TissueStyle:
    image_names = list_image_names(dataset)
    image_name = _match_name(options.image, image_names, "--image") if options.image else choose_default_image(dataset)
    pooled_channels = {pooled.name: pooled for pooled in pool_channels(dataset, image_name)}
    if not pooled_channels and (options.channels or options.contrast or options.channel_colour):
        raise NichelensError(f"The image {image_name!r} is in colour, so it has no channels to choose or adjust.")
    channel_names = list_default_channels(list(pooled_channels.values()), shows_cells=shows_cells)
    if options.channels is not None:
        texts = [options.channels] if options.channels in pooled_channels else options.channels.split(",")
        channel_names = [_match_name(text, list(pooled_channels), "--channels") for text in texts]
    channels = {
        name: pooled_channels[name].get_default_style(is_alone=len(set(channel_names)) == 1) for name in channel_names
    }
    for text, low, high in options.contrast:
        name = _match_name(text, list(channels), "--contrast")
        if not (math.isfinite(low + high) and low < high):
            raise NichelensError(f"--contrast needs finite LOW < HIGH, but has {low:g} {high:g} for {name!r}.")
        channels[name] = replace(channels[name], limits=(low, high))
    for text, colour in options.channel_colour:
        name = _match_name(text, list(channels), "--channel-colour")
        channels[name] = replace(channels[name], colour=_parse_colour(colour))
    opacity = 1 if options.image_opacity is None else options.image_opacity
    return replace(style, image_name=image_name, channels=tuple(channels.values()), image_opacity=opacity)


def _add_transcripts(style: TissueStyle, dataset: Dataset, options: LayerOptions) -> TissueStyle:
    gene_names = tuple(filter(None, map(str.strip, (options.genes or "").split(","))))
    if len(gene_names) > MAX_TRANSCRIPT_GENES:
        raise NichelensError(f"--genes has {len(gene_names)} genes; the limit is {MAX_TRANSCRIPT_GENES}.")
    for name in gene_names:
        dataset.get_gene_index(name)
    if shows_probability := options.transcript_colour == "probability":
        dataset.sparse_layer("corrected")  # raises if the dataset has not been denoised
    return replace(
        style, gene_names=gene_names, shows_all_transcripts=not gene_names, shows_probability=shows_probability
    )


def _match_name(text: str, names: Sequence[str], flag: str) -> str:
    matches = [text] if text in names else [name for name in names if name.casefold() == text.strip().casefold()]
    if len(matches) != 1:
        raise NichelensError(f"{flag} has no {text.strip()!r}. Choose from {format_choices(names)}.")
    return matches[0]


def _parse_colour(text: str) -> str:
    try:
        return "#" + bytes(ImageColor.getrgb(text)[:3]).hex()
    except ValueError:
        raise NichelensError(f"--channel-colour needs a colour such as green or #00ff00, not {text!r}.") from None
