"""Add the attached images, outlines and transcripts of a dataset to a map of its measured positions."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal

import numpy as np

from nichelens.dashboard.maps.layers import (
    BoundaryLayer,
    CellLayer,
    CellShapes,
    ChannelStyle,
    Correction,
    ImageLayer,
    Layer,
    LineLayer,
    MarkerLayer,
    TranscriptLayer,
    VectorLayer,
)
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.style import BACKGROUND_COLOURS, TEXT_COLOURS, Theme
from nichelens.data.core.attachments import AttachmentKind
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.palette import iter_unused_colours
from nichelens.data.imaging.images.channels import NUCLEAR_PATTERN, RGB_COLOURS
from nichelens.data.imaging.images.store import open_image
from nichelens.data.imaging.outlines import open_outlines
from nichelens.data.imaging.placement import Placement, list_attachments, place_attachment
from nichelens.data.imaging.transcripts.store import open_transcripts
from nichelens.data.runtime.errors import NichelensError

type CellStyle = Literal["filled", "outlined", "rings", "dots", "hidden"]

SHAPE_STYLES = "filled", "outlined"  # they need cell outlines
MAX_TRANSCRIPT_GENES = 20
MIN_CONTRAST_STEPS = 30
CELL_OPACITY_BELOW_TRANSCRIPTS = 0.7
MIN_LINE_WIDTH_PX, CASING_WIDTH_PX = 1.5, 2  # of a vector line over an image
FLUORESCENCE_BACKGROUND = "#000000"
SINGLE_CHANNEL_COLOUR = "#c8c8c8"
# Saturated and of medium lightness, so that they are visible on fluorescence, on H&E and on paper.
TRANSCRIPT_COLOURS = ("#ffb400", "#00c8e6", "#ff3da6", "#46dc50", "#a878ff", "#ff5a28", "#2f7dff", "#c8d200")
# The colour of plain outlines on a dark background, and on any other.
BOUNDARY_COLOURS: dict[AttachmentKind, tuple[str, str]] = {
    "cell outlines": ("#f2f2f2", "#6b7480"),
    "nucleus outlines": ("#ffe14d", "#c98a00"),
}
# Images whose automatic upper limits differ by more than this factor are on different scales, such as 8 and 16 bits.
MAX_SHARED_LIMIT_RATIO = 4
STORE_OPENERS: dict[AttachmentKind, Callable[..., object]] = {
    "image": open_image,
    "cell outlines": open_outlines,
    "nucleus outlines": open_outlines,
    "transcripts": open_transcripts,
}


@dataclass(frozen=True, kw_only=True)
class TissueStyle:
    """Which attachments a map shows, and how. The default shows none.

    Attributes
    ----------
    image_name
        The name of the images to show, or None.
    cell_style
        How cells are drawn where they are large enough to have a shape.
    outline_kinds
        The outlines that are drawn as plain lines.
    gene_names
        The genes whose transcripts are shown, unless `shows_all_transcripts`.
    shows_probability
        Whether transcripts are coloured by the probability that they belong to their cell.
    """

    image_name: str | None = None
    channels: tuple[ChannelStyle, ...] = ()
    image_opacity: float = 1.0
    cell_style: CellStyle = "dots"
    cell_opacity: float = 1.0
    outline_kinds: tuple[AttachmentKind, ...] = ()
    gene_names: tuple[str, ...] = ()
    shows_all_transcripts: bool = False
    shows_probability: bool = False
    transcript_size: float = 1.0

    @property
    def shows_transcripts(self) -> bool:
        return self.shows_all_transcripts or bool(self.gene_names)

    def choose_cell_style(self, dataset: Dataset) -> CellStyle:
        """Return the default style. Filled cells would hide their nuclei, and make transcripts hard to see."""
        if list_attachments(dataset, "cell outlines"):
            return "outlined" if self.image_name or self.shows_transcripts else "filled"
        return "rings" if self.image_name and dataset.manifest.observation_type != "spots" else "dots"

    @property
    def default_cell_opacity(self) -> float:
        return CELL_OPACITY_BELOW_TRANSCRIPTS if self.shows_transcripts else 1.0


@dataclass(frozen=True)
class PooledChannel:
    """One channel of all images that share a name.

    Attributes
    ----------
    default_limits
        The median of the images' automatic limits.
    dimming
        As in `ImageChannel`.
    has_common_scale
        Whether those limits suit all images. They then apply to all, so that sections can be compared.
    """

    name: str
    colour: str
    is_default: bool
    default_limits: tuple[float, float]
    dimming: float
    has_common_scale: bool
    value_range: tuple[float, float]

    @property
    def decimal_count(self) -> int:
        """The precision of its limits. It resolves the default range into at least `MIN_CONTRAST_STEPS`."""
        return max(0, math.ceil(math.log10(MIN_CONTRAST_STEPS / (self.default_limits[1] - self.default_limits[0]))))

    def get_limits(self, *, is_alone: bool) -> tuple[float, float]:
        low, high = self.default_limits
        high = high if is_alone else low + self.dimming * (high - low)
        return round(low, self.decimal_count), round(high, self.decimal_count)

    def get_default_style(self, *, is_alone: bool) -> ChannelStyle:
        limits = self.get_limits(is_alone=is_alone) if self.has_common_scale else None
        return ChannelStyle(self.name, SINGLE_CHANNEL_COLOUR if is_alone else self.colour, limits)


@dataclass
class PlacementReader:
    """Opens the attachments of a dataset. A damaged one is left out, and adds a sentence to `problems`."""

    dataset: Dataset
    problems: list[str] = field(default_factory=list)

    def list_placements(self, kind: AttachmentKind, name: str | None = None) -> tuple[Placement, ...]:
        placements = []
        for attachment in list_attachments(self.dataset, kind):
            try:
                if name in (None, attachment.name):
                    placement = place_attachment(self.dataset, attachment)
                    STORE_OPENERS[kind](placement.directory)
                    placements.append(placement)
            except NichelensError as error:
                self.problems.append(f"Cannot show the {kind}{f' {name!r}' if name else ''}. {error}")
        return tuple(placements)


def list_image_names(dataset: Dataset) -> list[str]:
    return list(dict.fromkeys(attachment.name for attachment in list_attachments(dataset, "image")))


def choose_default_image(dataset: Dataset) -> str:
    """Return the name of the oldest image that shows nuclei, by a nuclear stain or in colour, else of the oldest."""

    def shows_nuclei(name: str) -> bool:
        placements = PlacementReader(dataset).list_placements("image", name)
        images = [open_image(placement.directory) for placement in placements[:1]]
        return any(
            image.is_rgb or NUCLEAR_PATTERN.search(channel.name) for image in images for channel in image.channels
        )

    names = list_image_names(dataset)
    return next(filter(shows_nuclei, names), names[0]) if len(names) > 1 else names[0]


def pool_channels(dataset: Dataset, image_name: str) -> list[PooledChannel]:
    """Return the channels of the images called `image_name`. RGB images have none."""
    images = [open_image(entry.directory) for entry in PlacementReader(dataset).list_placements("image", image_name)]
    all_channels = [channel for image in images if not image.is_rgb for channel in image.channels]
    pooled_channels = []
    for name in dict.fromkeys(channel.name for channel in all_channels):
        channels = [channel for channel in all_channels if channel.name == name]
        limits = np.array([channel.default_limits for channel in channels])
        low, high = np.median(limits, axis=0).tolist()
        ranges = np.array([channel.value_range for channel in channels])
        pooled_channels.append(
            PooledChannel(
                name,
                channels[0].colour,
                channels[0].is_default,
                (low, high),
                max(channel.dimming for channel in channels),
                bool(limits[:, 1].max() <= MAX_SHARED_LIMIT_RATIO * limits[:, 1].min()) or len(channels) == 1,
                (float(ranges.min()), float(ranges.max())),
            )
        )
    return pooled_channels


def list_default_channels(pooled_channels: Sequence[PooledChannel], *, shows_cells: bool) -> list[str]:
    """Return the channels that a map starts with. Below cells it is one, in grey, so that their colours are legible."""
    defaults = [channel for channel in pooled_channels if channel.is_default]
    names = [channel.name for channel in defaults]
    if not shows_cells or tuple(channel.colour for channel in defaults) == RGB_COLOURS:  # the planes of an H&E image
        return names
    return list(filter(NUCLEAR_PATTERN.search, names))[:1] or names[:1]


def apply_tissue_style(spec: MapSpec, style: TissueStyle) -> MapSpec:
    """Return `spec` with the layers of `style`: the image below its cells, and outlines and transcripts above them.

    A map of other than measured positions is returned unchanged.
    """
    if spec.dataset is None or not spec.is_measured or style == TissueStyle():
        return spec
    dataset, reader = spec.dataset, PlacementReader(spec.dataset)
    section_index = spec.facets.section_index
    images = reader.list_placements("image", style.image_name) if style.image_name else ()
    images = tuple(image for image in images if section_index is None or section_index in image.section_indices)
    is_dark = any(not open_image(image.directory).is_rgb for image in images)

    layers: list[Layer] = [ImageLayer(images, style.channels, style.image_opacity)] if images else []
    if style.cell_style != "hidden":
        layers += _style_cell_layers(spec.layers, style, reader, is_over_image=bool(images))
    for kind in style.outline_kinds:
        if placements := reader.list_placements(kind):
            layers.append(BoundaryLayer(placements, dataset.pass_mask, BOUNDARY_COLOURS[kind][not is_dark]))
    if style.shows_transcripts and (transcript_layer := _build_transcript_layer(style, reader)):
        layers.append(transcript_layer)
    overlays = [layer for layer in spec.layers if not isinstance(layer, CellLayer)]
    imaged_sections = {index for image in images for index in image.section_indices}
    for layer in overlays:
        has_image_background = is_dark or (isinstance(layer, VectorLayer) and layer.section_index in imaged_sections)
        layers += _adapt_overlay(layer, "dark" if is_dark else "light") if has_image_background else [layer]
    return replace(
        spec,
        layers=layers,
        background_colour=FLUORESCENCE_BACKGROUND if is_dark else spec.background_colour,
        notes=tuple(dict.fromkeys([*spec.notes, *reader.problems])),
    )


def _adapt_overlay(layer: Layer, theme: Theme) -> list[Layer]:
    """Give `layer` the text colour of `theme`, which has the lightness of the image, and put a casing below a line."""
    if isinstance(layer, VectorLayer) and layer.colour in TEXT_COLOURS.values():
        layer = replace(layer, colour=TEXT_COLOURS[theme])
    if isinstance(layer, MarkerLayer) and layer.outline_colour in TEXT_COLOURS.values():
        layer = replace(layer, outline_colour=TEXT_COLOURS[theme])
    if not isinstance(layer, LineLayer):
        return [layer]
    width_px = max(layer.width_px, MIN_LINE_WIDTH_PX)
    casing = LineLayer(
        layer.positions, layer.section_index, colour=BACKGROUND_COLOURS[theme], width_px=width_px + CASING_WIDTH_PX
    )
    return [casing, replace(layer, width_px=width_px)]


def _style_cell_layers(
    layers: Sequence[Layer], style: TissueStyle, reader: PlacementReader, *, is_over_image: bool
) -> list[CellLayer]:
    placements = reader.list_placements("cell outlines") if style.cell_style in SHAPE_STYLES else ()
    is_hollow = style.cell_style == "rings" or (style.cell_style == "outlined" and is_over_image)
    shapes = CellShapes(placements, reader.dataset.pass_mask, style.cell_style == "filled") if placements else None
    return [
        replace(layer, shapes=shapes, opacity=style.cell_opacity, is_over_image=is_over_image, is_hollow=is_hollow)
        for layer in layers
        if isinstance(layer, CellLayer)
    ]


def _build_transcript_layer(style: TissueStyle, reader: PlacementReader) -> TranscriptLayer | None:
    dataset, correction = reader.dataset, None
    if style.shows_probability and dataset.get_layers_result():
        correction = Correction(dataset.sparse_layer(), dataset.sparse_layer("corrected"), dataset.pass_mask)
    gene_indices = [index for index in map(dataset.find_gene_index, style.gene_names) if index is not None]
    gene_colours = None if style.shows_all_transcripts else assign_transcript_colours(gene_indices)
    placements = reader.list_placements("transcripts") if gene_colours != {} else ()
    return TranscriptLayer(placements, gene_colours, correction, style.transcript_size) if placements else None


def assign_transcript_colours(gene_indices: Iterable[int]) -> dict[int, str]:
    colours = chain(TRANSCRIPT_COLOURS, iter_unused_colours(()))
    return dict(zip(dict.fromkeys(gene_indices), colours, strict=False))
