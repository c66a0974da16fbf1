"""Suggest the largest number of domains at which all are distinct and the last one still improves the fit."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.domains.mixture import TiedMixture
from nichelens.models.analysis.domains.search import MixtureSearch

MAX_SUGGESTED_DOMAINS = 20
MIN_CELLS_PER_SUGGESTED_DOMAIN = 50
MIN_SEPARATION = 2.4  # standard deviations
MIN_GAIN = 0.15  # nats per cell
MAX_UNSUPPORTED_COUNTS = 3  # in a row, after which larger numbers are not tried
N_STARTS, N_MOVES = 2, 4


@dataclass(frozen=True, eq=False)
class Suggestion:
    """The evidence for each number of domains.

    Attributes
    ----------
    evidence
        One row per number of `domains`, with its mixture's `separation`, its `gain` in score over one domain fewer, and
        whether both reach their thresholds (`is_supported`).
    mixtures
        The best mixture for each number.
    """

    evidence: pd.DataFrame
    mixtures: dict[int, TiedMixture]

    @property
    def is_supported(self) -> bool:
        return bool(self.evidence["is_supported"].any())

    @property
    def count(self) -> int:
        """The largest supported number, or 2 if there is none."""
        return int(max(self.evidence["domains"][self.evidence["is_supported"]], default=2))


def suggest_domain_count(search: MixtureSearch, effective_size: float, progress: Progress) -> Suggestion:
    """Fit mixtures with more and more domains, until several in a row are not supported.

    `effective_size` is the number of independent values that the smoothed points amount to.
    """
    points = search.points
    chance_gain = (points.shape[1] + 1) / (2 * effective_size)  # from fitting one more component's parameters to noise
    max_count = int(np.clip(len(points) // MIN_CELLS_PER_SUGGESTED_DOMAIN, 2, MAX_SUGGESTED_DOMAINS))
    mixtures = {1: TiedMixture.from_responsibilities(points, np.ones((1, len(points)), np.float32))}
    rows, previous_score, last_supported_count = [], mixtures[1].compute_score(points), 1
    for count in range(2, max_count + 1):
        mixtures[count] = search.find_best(count, n_starts=N_STARTS, n_moves=N_MOVES, smaller=mixtures[count - 1])
        score, separation = mixtures[count].compute_score(points), mixtures[count].measure_separation()
        gain = score - previous_score - chance_gain
        is_supported = bool(separation >= MIN_SEPARATION and gain >= MIN_GAIN)
        rows.append((count, separation, gain, is_supported))
        previous_score, last_supported_count = score, count if is_supported else last_supported_count
        progress.report_fraction(count / max_count)
        if count - last_supported_count == MAX_UNSUPPORTED_COUNTS:
            break
    return Suggestion(pd.DataFrame(rows, columns=["domains", "separation", "gain", "is_supported"]), mixtures)
