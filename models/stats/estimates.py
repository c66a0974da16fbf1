"""Fitted effects with their covariance, and the confidence intervals and p-values that follow from them."""

from dataclasses import dataclass, fields

import numpy as np
import pandas as pd
from scipy import special

from nichelens.models.stats.design import Design
from nichelens.models.stats.matrix_stacks import solve_systems
from nichelens.models.stats.multiple_testing import compute_q_values


@dataclass(frozen=True)
class Estimates:
    """The tested coefficients of a model that was fitted to each feature.

    Attributes
    ----------
    effects
        The effects, of shape (n_features, n_effects), NaN for a feature that could not be fitted.
    covariance
        The covariance of the effects, of shape (n_features, n_effects, n_effects).
    df
        The denominator degrees of freedom of each feature, NaN if it has no test.
    design_matrices
        The `DesignMatrix` of each feature, or None if it could not be fitted.
    outlier_indices
        The index of each feature's outlying unit, or -1.
    is_outlier_omitted
        Whether each feature was fitted without its outlying unit.
    """

    effects: np.ndarray
    covariance: np.ndarray
    df: np.ndarray
    design_matrices: np.ndarray
    outlier_indices: np.ndarray
    is_outlier_omitted: np.ndarray

    @classmethod
    def create_empty(cls, n_features: int, design: Design) -> Estimates:
        """Allocate estimates in which no feature is fitted yet."""
        n_effects = design.effect_matrix.shape[1]
        return cls(
            effects=np.full((n_features, n_effects), np.nan),
            covariance=np.full((n_features, n_effects, n_effects), np.nan),
            df=np.full(n_features, np.nan),
            design_matrices=np.full(n_features, None),
            outlier_indices=np.full(n_features, -1),
            is_outlier_omitted=np.zeros(n_features, bool),
        )

    def select_rows(self, rows: np.ndarray) -> Estimates:
        return Estimates(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def largest_effect_indices(self) -> np.ndarray:
        """The index of each feature's effect with the largest magnitude, which is the one that tables report."""
        return np.abs(np.nan_to_num(self.effects)).argmax(axis=1)

    @property
    def standard_errors(self) -> np.ndarray:
        """The standard error of each feature's largest effect. Without a test, it only reflects sampling variance."""
        effect_indices = self.largest_effect_indices
        return np.sqrt(self.covariance[np.arange(len(self.df)), effect_indices, effect_indices])

    def compute_p_values(self) -> np.ndarray:
        """Refer Wald statistics to the F distribution. For one effect, this equals a two-sided t-test."""
        is_tested, n_effects = np.isfinite(self.df), self.effects.shape[1]
        statistics = compute_wald_statistics(self.effects[is_tested], self.covariance[is_tested])
        p_values = np.full(len(self.df), np.nan)
        p_values[is_tested] = special.fdtrc(n_effects, self.df[is_tested], statistics / n_effects)
        return p_values

    def to_table(self, design: Design) -> pd.DataFrame:
        """Tabulate each feature's largest effect with its 95% confidence interval, p-value and q-value.

        If `design` tests for any difference among several conditions, the column `condition` names the effect's
        condition.
        """
        effects, p_values = self.effects[np.arange(len(self.df)), self.largest_effect_indices], self.compute_p_values()
        standard_errors = np.where(np.isfinite(self.df), self.standard_errors, np.nan)
        margins = standard_errors * special.stdtrit(self.df, 0.975)
        table = pd.DataFrame(
            {
                "effect": effects,
                "ci_low": effects - margins,
                "ci_high": effects + margins,
                "p_value": p_values,
                "q_value": compute_q_values(p_values),
                "standard_error": standard_errors,
            }
        )
        if design.hypothesis == "any":
            conditions = np.array(design.condition_names[1:])[self.largest_effect_indices]
            table["condition"] = pd.Series(conditions).where(np.isfinite(effects))
        return table


def compute_wald_statistics(effects: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the squared Mahalanobis length of each row of `effects`, given one covariance matrix per row."""
    return (solve_systems(covariance, effects[:, :, None])[:, :, 0] * effects).sum(axis=1)
