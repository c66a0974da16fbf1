"""The stored description of an image's channels, with their default colours, contrast and visibility."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import chain, cycle

import numpy as np
from msgspec import Struct, field

from nichelens.data.core.palette import HexColour, is_hex_colour, parse_hex_colour
from nichelens.data.imaging.images.contrast import ChannelSummary

MAX_DEFAULT_CHANNELS = 4  # the sum of more is nearly white
MIN_BRIGHTFIELD_MEDIAN = 110  # of 255, as the mean of the colours
UNSATURATED_QUANTILE = 0.97  # of the tissue's pixels, in the sum of the default channels
MAX_DIMMING = 2.0
RGB_COLOURS = "#ff0000", "#00ff00", "#0000ff"
NUCLEAR_COLOUR, SINGLE_CHANNEL_COLOUR = "#1f4dff", "#ffffff"  # pure blue is too dark to show detail
STAIN_COLOURS = "#ff00c8", "#d9b300", "#00e030", "#00d9e6", "#ff3020", "#ff8000", "#b080ff", "#c8c8c8"
UNNAMED_TRIPLE = ["Channel 1", "Channel 2", "Channel 3"]
UNNAMED_TRIPLE_COLOURS = "#ff3020", "#00e030", NUCLEAR_COLOUR  # by convention, nuclei are the blue of an RGB export
NUCLEAR_PATTERN = re.compile(
    r"dapi|hoechst|draq5|(?<![a-z])(ds)?dna(?![a-z])|^nucle(i|us|ar)$|(191|193)ir|ir(191|193)", re.I
)
BLANK_PATTERN = re.compile(r"blank|empty|autofluor|background|^af\b|^sample af", re.I)


class ImageChannel(Struct, frozen=True, kw_only=True):
    """One stain, or one colour of an RGB image.

    Attributes
    ----------
    default_limits
        The values that automatic contrast maps to black and to `colour`.
    value_range
        The least and the greatest finite value, widened to include `default_limits`.
    is_default
        Whether the channel is visible until the user chooses channels.
    dimming
        The factor by which to widen `default_limits` when channels are added, so that their sum does not saturate.
    """

    name: str = field(name="name")
    colour: HexColour = field(name="colour")
    default_limits: tuple[float, float] = field(name="limits")
    value_range: tuple[float, float] = field(name="range")
    is_default: bool = field(name="default")
    dimming: float = field(default=1.0, name="dimming")


def describe_channels(
    names: Sequence[str],
    file_colours: Sequence[str],
    summaries: Sequence[ChannelSummary],
    read_overview: Callable[[int], np.ndarray],
    *,
    is_rgb: bool,
    is_integer: bool,
) -> tuple[ImageChannel, ...]:
    """Choose the defaults of each channel. `file_colours` are those that the file states, or "".

    `read_overview` returns a coarse level of the channel with a given index.
    """
    dimming = 1.0
    if is_rgb or _is_unlabelled_brightfield(names, summaries):
        maximum = max(summary.value_range[1] for summary in summaries)
        white = 1.0 if maximum < 2 else 255.0 if maximum <= 255 else maximum
        limits, colours, default_indices = [(0.0, white)] * 3, list(RGB_COLOURS), [0, 1, 2]
    else:
        default_indices = _choose_default_channels(names, summaries)
        colours = _choose_colours(names, file_colours, default_indices)
        # In a grey brightfield image, the darkest pixels are the tissue.
        may_be_brightfield = len(names) == 1 and not NUCLEAR_PATTERN.search(names[0])
        limits = [(s.limits[0] if may_be_brightfield else s.haze_level, s.limits[1]) for s in summaries]
        dimming = _compute_dimming([(read_overview(i), limits[i], colours[i]) for i in default_indices])
        if is_integer:
            limits = [(math.floor(low), math.ceil(high)) for low, high in limits]
    return tuple(
        ImageChannel(
            name=name,
            colour=colours[index],
            default_limits=limits[index],
            value_range=(min(summary.value_range[0], limits[index][0]), max(summary.value_range[1], limits[index][1])),
            is_default=index in default_indices,
            dimming=math.ceil(4 * dimming) / 4 if index in default_indices else 1.0,
        )
        for index, (name, summary) in enumerate(zip(names, summaries, strict=True))
    )


def _is_unlabelled_brightfield(names: Sequence[str], summaries: Sequence[ChannelSummary]) -> bool:
    """Return whether the channels are an H&E image whose file does not say that it is RGB."""
    is_8_bit = all(summary.value_range[1] <= 255 for summary in summaries)
    is_bright = sum(summary.median for summary in summaries) >= MIN_BRIGHTFIELD_MEDIAN * len(summaries)
    return list(names) == UNNAMED_TRIPLE and is_8_bit and is_bright


def _compute_dimming(channels: list[tuple[np.ndarray, tuple[float, float], str]]) -> float:
    """Return the factor by which to widen the limits of channels (pixels, limits, colour) whose sum would saturate."""
    rgb = sum(
        np.multiply.outer(
            parse_hex_colour(colour), np.nan_to_num((pixels.astype(float) - low) / (high - low)).clip(0, 1)
        )
        for pixels, (low, high), colour in channels
    )
    peaks = np.max(rgb, axis=0) / 255
    peaks = peaks[peaks > 0.1]  # the tissue
    return float(np.clip(np.quantile(peaks, UNSATURATED_QUANTILE), 1, MAX_DIMMING)) if len(peaks) else 1.0


def _choose_default_channels(names: Sequence[str], summaries: Sequence[ChannelSummary]) -> list[int]:
    """Return the first nuclear stain and the first other stains. Cyclic staining repeats the nuclear one."""
    indices = [
        index for index, name in enumerate(names) if not summaries[index].is_constant and not BLANK_PATTERN.search(name)
    ]
    nuclear_indices = [index for index in indices if NUCLEAR_PATTERN.search(names[index])]
    other_indices = [index for index in indices if index not in nuclear_indices]
    return (nuclear_indices[:1] + other_indices)[:MAX_DEFAULT_CHANNELS] or [0]


def _choose_colours(names: Sequence[str], file_colours: Sequence[str], default_indices: list[int]) -> list[str]:
    """Return the file's colours if they tell the default channels apart, and else colours by name and order."""
    stated_colours = [colour if _is_usable_colour(colour) else "" for colour in file_colours]
    default_colours = [stated_colours[index] for index in default_indices]
    if "" in default_colours or len(set(default_colours)) < len(default_colours):
        stated_colours = list(UNNAMED_TRIPLE_COLOURS) if list(names) == UNNAMED_TRIPLE else [""] * len(names)
    is_nuclear = [bool(NUCLEAR_PATTERN.search(name)) for name in names]
    first_colours = [] if any(is_nuclear) else [SINGLE_CHANNEL_COLOUR if len(names) == 1 else NUCLEAR_COLOUR]
    unused_colours = chain(first_colours, cycle(STAIN_COLOURS))
    colours = {
        index: stated_colours[index] or (NUCLEAR_COLOUR if is_nuclear[index] else next(unused_colours))
        for index in dict.fromkeys([*default_indices, *range(len(names))])
    }
    return [colours[index] for index in range(len(names))]


def _is_usable_colour(colour: str) -> bool:
    """Return False for dark colours, and for white, which many programs write when no colour was chosen."""
    return is_hex_colour(colour) and colour != "#ffffff" and max(parse_hex_colour(colour)) >= 128
