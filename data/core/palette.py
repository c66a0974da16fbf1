"""The categorical palette, from which a group gets its colour unless the user has chosen one."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, cycle
from typing import Annotated

import msgspec
import numpy as np

MAX_COLOURS = 120  # an 8-bit map image holds each colour twice, opaque and faded
MISSING_COLOUR = "#a9afb6"  # of cells that are unlabelled or not measured
_BASE_PALETTE = "3b82c4 f08a24 3aa657 d9453d 9568c9 22b8c4 e877b8 c2b720 96603f 9fc7ee 8fd47a f6bf8a 1d7a70 b0307a"
_HEX_COLOUR_PATTERN = r"\A#[0-9a-f]{6}\Z"

type HexColour = Annotated[str, msgspec.Meta(pattern=_HEX_COLOUR_PATTERN)]  # msgspec rejects any other text


def is_hex_colour(text: str) -> bool:
    """Return whether `text` is a colour in the stored form, such as "#2a7fc1"."""
    return re.match(_HEX_COLOUR_PATTERN, text) is not None


def parse_hex_colour(colour: str) -> list[int]:
    """Return the red, green and blue values (0 to 255) of a colour such as "#2a7fc1"."""
    return list(bytes.fromhex(colour.removeprefix("#")))


def assign_colours(names: Sequence[str]) -> dict[str, str]:
    """Map each name to the palette colour at its index.

    This is for genes, modules and other names that no column holds. For the groups of a column, which can have chosen
    colours, use `get_column_colours`.
    """
    palette = get_categorical_palette()
    return {name: palette[index % len(palette)] for index, name in enumerate(names)}


def iter_unused_colours(used_colours: Iterable[str]) -> Iterator[str]:
    """Yield the palette colours that are not in `used_colours`, and then the whole palette again and again."""
    palette, used = get_categorical_palette(), set(used_colours)
    return chain((colour for colour in palette if colour not in used), cycle(palette))


@cache
def get_categorical_palette() -> tuple[str, ...]:
    """Return `MAX_COLOURS` hex colours: a fixed base palette, extended by farthest-point sampling in Oklab."""
    base_rgb = np.array([parse_hex_colour(colour) for colour in _BASE_PALETTE.split()])
    candidate_rgb = np.stack(np.meshgrid(*[np.arange(15, 256, 16)] * 3), axis=-1).reshape(-1, 3)
    candidate_lab = convert_to_oklab(candidate_rgb)
    lightness, chroma = candidate_lab[:, 0], np.hypot(candidate_lab[:, 1], candidate_lab[:, 2])
    is_legible = (lightness > 0.45) & (lightness < 0.88) & (chroma > 0.05) & (chroma < 0.22)
    candidate_rgb, candidate_lab = candidate_rgb[is_legible], candidate_lab[is_legible]

    palette_rgb = list(base_rgb)
    min_distances = np.linalg.norm(candidate_lab[:, None] - convert_to_oklab(base_rgb), axis=2).min(axis=1)
    while len(palette_rgb) < MAX_COLOURS:
        farthest = min_distances.argmax()
        palette_rgb.append(candidate_rgb[farthest])
        min_distances = np.minimum(min_distances, np.linalg.norm(candidate_lab - candidate_lab[farthest], axis=1))
    return tuple("#" + bytes(rgb.tolist()).hex() for rgb in palette_rgb)


def convert_to_oklab(rgb: np.ndarray) -> np.ndarray:
    """Convert sRGB values (n x 3, 0 to 255) to Oklab, in which distances approximate perceived differences."""
    rgb_to_lms = [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
    lms_to_lab = [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]
    return np.cbrt((rgb / 255) ** 2.2 @ np.transpose(rgb_to_lms)) @ np.transpose(lms_to_lab)
