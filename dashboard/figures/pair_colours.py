"""Colours for a map of only two cell types, on which two shades of one hue cannot be told apart."""

from collections.abc import Sequence

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_chosen_colours, get_column_colours
from nichelens.data.core.palette import convert_to_oklab, get_categorical_palette, parse_hex_colour

# Small dots are told apart by hue more than by lightness, so the Oklab axes are weighted.
OKLAB_WEIGHTS = 0.35, 1, 1
MIN_DISTANCE = 0.13  # the palette's greens, blues and oranges are closer than this
SUBSTITUTE_INDICES = 0, 1, 4  # the palette's blue, orange and purple; red beside green would fail colour-blind readers


def get_pair_colours(dataset: Dataset, column: str | None, names: Sequence[str]) -> dict[str, str]:
    """Return the colours of a column. If `names` are two similar ones, one that the user did not choose is replaced."""
    colours = get_column_colours(dataset, column)
    chosen_colours = get_chosen_colours(dataset, column or dataset.label_column or "")
    if len(names) != 2 or compute_colour_distance(*(colours[name] for name in names)) >= MIN_DISTANCE:
        return colours
    retained_name, replaced_name = sorted(names, key=lambda name: name not in chosen_colours)
    if replaced_name in chosen_colours:
        return colours
    substitutes = [get_categorical_palette()[index] for index in SUBSTITUTE_INDICES]
    substitute = max(substitutes, key=lambda colour: compute_colour_distance(colour, colours[retained_name]))
    return colours | {replaced_name: substitute}


def compute_colour_distance(first_colour: str, second_colour: str) -> float:
    first, second = convert_to_oklab(np.array([parse_hex_colour(first_colour), parse_hex_colour(second_colour)]))
    return float(np.linalg.norm((first - second) * OKLAB_WEIGHTS))
