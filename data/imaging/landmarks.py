"""Alignment of an image to the tissue by pairs of landmarks."""

from dataclasses import dataclass

import numpy as np

from nichelens.data.imaging.fitting import compute_residuals, fit_affine
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count, format_insufficient_count, format_number

MIN_LANDMARKS = 3
MAX_LANDMARKS = 200  # they are part of a page's URL
MIN_SPREAD_RATIO = 0.02  # of the landmarks' width across their main direction to their length along it
MAX_PLAUSIBLE_STRETCH = 0.1  # sections of one block differ by less


@dataclass(frozen=True, eq=False)
class LandmarkFit:
    """The affine `transform` from image pixels to the tissue, and each landmark's residual in the tissue's unit."""

    transform: np.ndarray
    residuals: np.ndarray

    @property
    def stretch(self) -> float:
        """The fraction by which the transform magnifies one direction more than the perpendicular one."""
        largest, smallest = np.linalg.svd(self.transform[:2, :2], compute_uv=False)
        return float(largest / smallest - 1)

    def describe(self, unit: str | None) -> str:
        """Return sentences on the quality of the fit."""
        if len(self.residuals) == MIN_LANDMARKS:
            text = "Three landmarks always fit exactly. A fourth one measures the error."
        else:
            mean, largest = (f"{format_number(value)} {unit or 'units'}" for value in self._summarize_residuals())
            text = (
                f"The residual of {format_count(len(self.residuals), 'landmark')} is {mean} (root mean square), and "
                f"at most {largest}, at landmark {self.residuals.argmax() + 1}."
            )
        if self.stretch > MAX_PLAUSIBLE_STRETCH:
            text += f" The image is stretched by {self.stretch:.0%} in one direction, so a landmark may be misplaced."
        return text

    def _summarize_residuals(self) -> tuple[float, float]:
        residuals = self.residuals.round(6)
        return float(np.sqrt(np.square(residuals).mean())), float(residuals.max())


def fit_landmarks(image_points: np.ndarray, tissue_points: np.ndarray) -> LandmarkFit:
    """Fit the transform between two n x 2 arrays. Raise NichelensError if the points do not determine one."""
    if len(image_points) < MIN_LANDMARKS:
        raise NichelensError(
            f"{format_insufficient_count(len(image_points), 'landmark')} given, and an alignment needs {MIN_LANDMARKS}."
        )
    for side, points in ("image", image_points), ("tissue", tissue_points):
        if not np.isfinite(points).all():
            number = np.isfinite(points).all(axis=1).argmin() + 1
            raise NichelensError(f"Landmark {number} has a coordinate on the {side} that is missing or not a number.")
        length, width = np.linalg.svd(points - points.mean(axis=0), compute_uv=False)
        if width <= MIN_SPREAD_RATIO * length:
            raise NichelensError(
                f"The landmarks on the {side} lie on one line, which leaves the alignment undetermined. Add one far "
                "from that line."
            )
    transform = fit_affine(image_points, tissue_points)
    if np.linalg.cond(transform[:2, :2]) > 1 / MIN_SPREAD_RATIO:
        raise NichelensError("The landmarks contradict each other. Check that both sides have them in the same order.")
    return LandmarkFit(transform, compute_residuals(transform, image_points, tissue_points))
