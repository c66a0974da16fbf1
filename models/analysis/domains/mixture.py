"""A Gaussian mixture whose components share one covariance matrix."""

from dataclasses import dataclass

import numpy as np

from nichelens.models.stats.categorical import MIN_LOGIT

MAX_ITERATIONS = 40
TOLERANCE = 3e-4  # of the mean log-likelihood
# The fraction of the total covariance that is added to the shared one. Without it, slicing one smooth gradient ever
# more finely is more likely than separating domains along other axes.
VARIANCE_FLOOR = 0.07
RIDGE = 1e-6  # added to the variances, which are at most 1
# The likelihood charges each cell for its label, although neighbours share theirs, and so it favours one large domain
# with a few specks. The score returns this fraction of the information that the labels carry.
INFORMATION_WEIGHT = 0.3


@dataclass(frozen=True, eq=False)
class TiedMixture:
    """The parameters of the mixture. All methods take centred float32 `points` of shape (n_points, n_features).

    Attributes
    ----------
    weights, means, covariance
        Shapes (n_components,), (n_components, n_features) and (n_features, n_features).
    """

    weights: np.ndarray
    means: np.ndarray
    covariance: np.ndarray

    @classmethod
    def from_responsibilities(
        cls, points: np.ndarray, responsibilities: np.ndarray, max_iterations: int = 0
    ) -> TiedMixture:
        """Estimate the parameters from `responsibilities` (n_components, n_points), and improve them by EM."""
        moments, previous_likelihood = _compute_second_moments(points), -np.inf
        mixture = cls._estimate(points, moments, responsibilities)
        for _ in range(max_iterations):
            responsibilities, log_totals = mixture._evaluate(points)
            likelihood = mixture._compute_likelihood(log_totals, moments)
            if likelihood - previous_likelihood < TOLERANCE:
                break
            mixture, previous_likelihood = cls._estimate(points, moments, responsibilities), likelihood
        return mixture

    @classmethod
    def _estimate(cls, points: np.ndarray, moments: np.ndarray, responsibilities: np.ndarray) -> TiedMixture:
        sizes = responsibilities.sum(axis=1, dtype=np.float64) + 1e-3
        weights, means = sizes / sizes.sum(), responsibilities @ points / sizes[:, None]
        return cls(weights, means, moments - (means.T * weights) @ means + RIDGE * np.eye(len(moments)))

    def __len__(self) -> int:
        return len(self.weights)

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """Return `points` in coordinates in which the shared covariance is the identity."""
        return points @ np.linalg.inv(np.linalg.cholesky(self.covariance)).T

    def compute_discriminants(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the slopes (n_components, n_features) and intercepts of the log densities, up to a common term."""
        slopes = np.linalg.solve(self.covariance, self.means.T).T
        return slopes.astype(np.float32), (-0.5 * (slopes * self.means).sum(axis=1)).astype(np.float32)

    def compute_responsibilities(self, points: np.ndarray) -> np.ndarray:
        """Return the posterior probabilities, of shape (n_components, n_points)."""
        return self._evaluate(points)[0]

    def compute_score(self, points: np.ndarray) -> float:
        """Return the mean log-likelihood, up to a constant, plus a part of the mutual information with the labels."""
        responsibilities, log_totals = self._evaluate(points)
        fractions = responsibilities.mean(axis=1, dtype=np.float64)
        conditional_entropy = -(responsibilities * np.log(responsibilities)).sum(dtype=np.float64) / len(points)
        information = -fractions @ np.log(fractions) - conditional_entropy
        return self._compute_likelihood(log_totals, _compute_second_moments(points)) + INFORMATION_WEIGHT * information

    def measure_separation(self) -> float:
        """Return the least distance, in standard deviations, of a mean from another one or from a blend of two others.

        It is small if a component is a slice of noise, or the band in which smoothing blends two adjacent domains.
        """
        means = self.whiten(self.means)
        starts, ends = np.triu_indices(len(means))
        directions, offsets = means[ends] - means[starts], means[:, None] - means[starts]
        positions = ((offsets * directions).sum(axis=2) / ((directions**2).sum(axis=1) + 1e-12)).clip(0, 1)
        distances = np.linalg.norm(offsets - positions[:, :, None] * directions, axis=2)
        components = np.arange(len(means))[:, None]
        return float(distances[(starts != components) & (ends != components)].min()) if len(means) > 1 else 0.0

    def _evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the responsibilities, and each point's log density without the term that the components share."""
        slopes, intercepts = self.compute_discriminants()
        densities = slopes @ points.T
        densities += (intercepts + np.log(self.weights).astype(np.float32))[:, None]
        maxima = densities.max(axis=0)
        densities -= maxima
        np.exp(np.maximum(densities, MIN_LOGIT, out=densities), out=densities)
        totals = densities.sum(axis=0)
        densities /= totals
        return densities, maxima + np.log(totals)

    def _compute_likelihood(self, log_totals: np.ndarray, moments: np.ndarray) -> float:
        shared_term = np.trace(np.linalg.solve(self.covariance, moments)) + np.linalg.slogdet(self.covariance)[1]
        return float(log_totals.mean(dtype=np.float64) - shared_term / 2)


def _compute_second_moments(points: np.ndarray) -> np.ndarray:
    return (1 + VARIANCE_FLOOR) * (points.T @ points).astype(np.float64) / len(points)
