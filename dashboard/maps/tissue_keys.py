"""The legend and the methods text of a map's image, outlines and transcripts, for pages and files alike."""

from dataclasses import dataclass, replace
from typing import Literal

from nichelens.dashboard.maps.colormap import ColourEncoding
from nichelens.dashboard.maps.layers import BoundaryLayer, ChannelStyle, ImageLayer, TranscriptLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.transcript_colours import build_transcript_key
from nichelens.dashboard.maps.transcript_style import choose_transcript_style
from nichelens.data.imaging.images.store import open_image
from nichelens.data.runtime.formatting import format_number

MAX_LISTED_GENES = 4  # in the title of a colour bar
PROBABILITY_SENTENCE = (
    "The own-cell probability of a transcript is its cell's corrected count of the gene divided by the raw count."
)


@dataclass(frozen=True)
class TissueKeyEntry:
    text: str
    colour: str
    swatch: Literal["channel", "line", "point"]


@dataclass(frozen=True)
class TissueKeys:
    """`colour_bar` is the scale of the transcripts' probabilities, if they are coloured by it."""

    entries: tuple[TissueKeyEntry, ...]
    colour_bar: ColourEncoding | None


def build_tissue_keys(spec: MapSpec) -> TissueKeys:
    entries, colour_bar = list[TissueKeyEntry](), None
    for layer in spec.layers:
        match layer:
            case ImageLayer():
                entries += [TissueKeyEntry(entry.name, entry.colour, "channel") for entry in _list_channels(layer)]
            case BoundaryLayer():
                entries.append(TissueKeyEntry(layer.placements[0].attachment.kind.capitalize(), layer.colour, "line"))
            case TranscriptLayer() if spec.dataset:
                gene_names = spec.dataset.gene_display_names.tolist()
                key = build_transcript_key(layer, gene_names)
                if layer.correction:
                    names = [gene_names[index] for index in layer.gene_colours or ()]
                    subject = ", ".join(names) if len(names) <= MAX_LISTED_GENES else "the chosen"
                    colour_bar = replace(key, title=f"Own-cell probability (resolVI) of {subject or 'all'} transcripts")
                    entries += [TissueKeyEntry(entry.name, entry.colour, "point") for entry in key.legend_entries]
                else:
                    entries += [
                        TissueKeyEntry(
                            f"{entry.name if layer.gene_colours else 'All'} transcripts", entry.colour, "point"
                        )
                        for entry in key.legend_entries
                    ]
    return TissueKeys(tuple(entries), colour_bar)


def _list_channels(layer: ImageLayer) -> list[ChannelStyle]:
    """Return the layer's channels that at least one of its images shows."""
    images = [open_image(placement.directory) for placement in layer.placements]
    names = {channel.name for image in images if not image.is_rgb for channel in image.channels}
    return [channel for channel in layer.channels if channel.name in names and layer.opacity > 0]


def describe_transcript_density(spec: MapSpec, units_per_css_px: float) -> str:
    """Return what the opacity of the transcripts means at this zoom, or "" if they are not drawn as a density."""
    for layer in spec.layers:
        if (
            isinstance(layer, TranscriptLayer)
            and (style := choose_transcript_style(layer, units_per_css_px)).is_density
        ):
            text = f"Density: opaque from {format_number(100 * style.full_density, 2)} per 100 {spec.unit or 'units'}²"
            return text + ("; rare genes as points" if style.rare_gene_indices else "")
    return ""


def list_display_sentences(spec: MapSpec) -> list[str]:
    """Return the methods sentences on the contrast of the map's channels and on the colours of its transcripts."""
    phrases = [
        f"{channel.name} from {channel.limits[0]:g} to {channel.limits[1]:g}"
        if channel.limits
        else f"{channel.name} between automatic limits for each image"
        for layer in spec.layers
        if isinstance(layer, ImageLayer)
        for channel in _list_channels(layer)
    ]
    sentences = [f"Image channels are displayed on a linear scale: {'; '.join(phrases)}."] if phrases else []
    shows_probability = any(isinstance(layer, TranscriptLayer) and layer.correction for layer in spec.layers)
    return [*sentences, PROBABILITY_SENTENCE] if shows_probability else sentences
