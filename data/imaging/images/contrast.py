"""The automatic contrast of a channel, from a regular sample of its full-resolution pixels."""

from dataclasses import dataclass

import numpy as np

SAMPLE_SIZE = 1_000_000  # of each channel
MAX_TOTAL_SAMPLE_SIZE = 8_000_000  # of the channels that are read together
MIN_SAMPLE_SIZE = 50  # for a quantile
LOW_QUANTILE, HIGH_QUANTILE = 0.01, 0.998
MAX_HAZE_QUANTILE = 0.2
MAX_MEDIAN_BRIGHTNESS = 0.25  # the haze level is chosen so that the median is no brighter
FOREGROUND_QUANTILE = 0.97
FOREGROUND_NOISE_FACTOR = 6  # foreground exceeds the median by this multiple of the noise


@dataclass(frozen=True)
class ChannelSummary:
    """The statistics of a channel.

    Attributes
    ----------
    limits
        The range of the values, without outliers.
    haze_level
        A lower limit that also removes the diffuse signal that fills dense tissue.
    """

    value_range: tuple[float, float]
    limits: tuple[float, float]
    median: float
    haze_level: float
    is_constant: bool


def choose_sample_stride(n_pixels: int, n_channels: int) -> int:
    """Return the distance between sampled pixels. It is odd, so that they do not line up in the columns of a block."""
    return n_pixels // min(SAMPLE_SIZE, MAX_TOTAL_SAMPLE_SIZE // max(n_channels, 1)) | 1


class ChannelSample:
    """Collects pixels from the blocks of a channel, from any thread. The result does not depend on their order."""

    def __init__(self) -> None:
        self._triples: list[np.ndarray] = []  # 3 x n: sampled pixels between their left and right neighbours
        self._extrema: list[float] = []

    def add_block(self, pixels: np.ndarray, stride: int) -> None:
        values = pixels.ravel()
        if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
            values = values[is_finite]
        if len(values):
            self._extrema.extend([float(values.min()), float(values.max())])
            triples = np.stack([values[:-2:stride], values[1:-1:stride], values[2::stride]])
            self._triples.append(triples.compress(triples[1] != 0, axis=1))  # zero pads the area that was not scanned

    def summarize(self) -> ChannelSummary:
        minimum, maximum = min(self._extrema, default=0.0), max(self._extrema, default=0.0)
        triples = np.concatenate(self._triples or [np.empty((3, 0), np.uint8)], axis=1)
        low, max_haze_level, median, high = _estimate_quantiles(triples) or (minimum, minimum, minimum, maximum)
        if high <= low:  # a mask, or a constant
            low, high = min(low, 0.0), high if high > 0 else high + max(abs(high), 1.0)
        haze_level = min((median - MAX_MEDIAN_BRIGHTNESS * high) / (1 - MAX_MEDIAN_BRIGHTNESS), max_haze_level)
        haze_level = haze_level if low < haze_level < median < high else low
        value_range = min(minimum, low), max(maximum, high)
        return ChannelSummary(value_range, (low, high), median, haze_level, is_constant=minimum == maximum)


def _estimate_quantiles(triples: np.ndarray) -> tuple[float, float, float, float] | None:
    """Return the lower limit, the greatest haze level, the median and the upper limit; None for too few pixels."""
    left, centre, right = triples
    values = np.clip(centre, np.minimum(left, right), np.maximum(left, right))  # the median of 3 removes hot pixels
    values = values[values != 0]
    if len(values) < max(MIN_SAMPLE_SIZE, len(centre) // 2):  # the signal itself is isolated pixels, as in ion counts
        values = centre
    if len(values) < MIN_SAMPLE_SIZE:
        return None
    quantiles = [LOW_QUANTILE, MAX_HAZE_QUANTILE, 0.5, HIGH_QUANTILE]
    low, max_haze_level, median, high = np.quantile(values, quantiles, method="nearest").tolist()
    # Where tissue covers little of a noisy background, a quantile of all pixels would saturate it.
    noise = max(float(np.median(np.abs(centre.astype(np.float64) - left))), 1 if values.dtype.kind == "u" else 0)
    foreground = values[values > np.float64(median + FOREGROUND_NOISE_FACTOR * noise)]
    if len(foreground) >= max(MIN_SAMPLE_SIZE, len(values) // 10_000):
        high = max(high, np.quantile(foreground, FOREGROUND_QUANTILE, method="nearest").item())
    return float(low), float(max_haze_level), float(median), float(high)
