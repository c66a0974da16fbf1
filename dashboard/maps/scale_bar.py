"""The length and the text of the scale bar of an exported map or a crop."""

import math

MAX_SCALE_BAR_PX = 110  # as in assets/map_labels.js


def choose_scale_bar(max_length: float, unit: str) -> tuple[float, str]:
    """Return the largest of 1, 2 or 5 times a power of ten that does not exceed `max_length`, and its text."""
    power_of_ten = 10 ** math.floor(math.log10(max_length))
    length = max(factor * power_of_ten for factor in (1, 2, 5) if factor * power_of_ten <= max_length)
    return length, f"{length / 1000:g} mm" if unit == "µm" and length >= 1000 else f"{length:g} {unit}"
