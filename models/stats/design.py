"""The experimental design of a comparison between conditions, and its design matrices.

A unit is one biological replicate in one condition, so a paired replicate has several units. Units are the observations
of every model in this package.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.data.core.groups import Groups, build_groups_from_codes
from nichelens.data.runtime.errors import format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.hashing import compute_digest
from nichelens.models.stats.condition_series import Spacing, compute_trend_positions

MIN_TREND_REPLICATES = 4  # in all conditions together
# An adjusted effect is not estimable if it exceeds both limits.
MAX_VARIANCE_INFLATION = 10.0  # the conventional limit for a variance inflation factor
# The variance of a difference between two single replicates, relative to the replicate variance.
MAX_EFFECT_VARIANCE = 2.0
NO_ADJUSTMENT = "nothing"  # the value of the column `adjusted_for` if there are no covariates
PAIRING = "the pairing"  # the covariate name for replicates that are paired with themselves
NO_P_VALUES_PREFIX = "No p-values"

# A difference between two conditions, any difference among more conditions, or a linear trend
Hypothesis = Literal["difference", "any", "trend"]


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """A full-rank design matrix for a subset of the units.

    Attributes
    ----------
    values
        The values, of shape (n_units, n_coefficients). The last `n_effects` columns are the tested effects. The others
        are an orthogonal basis of the intercept, pairs and covariates, so the matrix is well conditioned for any scale
        or correlation of these.
    n_effects
        The number of tested coefficients.
    untestable_reason
        Why a fit gives effects but no p-values, or None if it gives both.
    is_adjusted
        False if the pairs and covariates had to be omitted.
    """

    values: np.ndarray
    n_effects: int
    untestable_reason: str | None
    is_adjusted: bool = True

    @property
    def residual_df(self) -> int:
        return self.values.shape[0] - self.values.shape[1]


@dataclass(frozen=True, eq=False)
class Design:
    """The units, conditions and covariates of a comparison. Its length is the number of units.

    Attributes
    ----------
    units
        The unit of each cell.
    replicate_names
        The replicate of each unit.
    condition_codes
        The condition of each unit, as an index into `condition_names`.
    condition_names
        The compared conditions. The first is the reference.
    hypothesis
        What the p-values test.
    pair_codes
        The pair of each unit, or None if the design is unpaired.
    nuisance_matrix
        The columns that encode the pairs and covariates, with one row per unit.
    adjusted_for
        The names of the pairing and the covariates.
    invalid_reason
        Why no subset of the units can be tested, such as pseudoreplication, or None.
    warnings
        Notes on the design that do not prevent a test.
    spacing
        The requested spacing of conditions in a trend.
    """

    units: Groups
    replicate_names: tuple[str, ...]
    condition_codes: np.ndarray
    condition_names: tuple[str, ...]
    hypothesis: Hypothesis
    pair_codes: np.ndarray | None
    nuisance_matrix: np.ndarray
    adjusted_for: tuple[str, ...]
    invalid_reason: str | None
    warnings: tuple[str, ...]
    spacing: Spacing = "auto"

    def __len__(self) -> int:
        return len(self.units)

    @cached_property
    def fingerprint(self) -> str:
        """The design's part of a result key. It covers `notes`, so rewording a note invalidates stored results."""
        metadata = [
            self.units.fingerprint,
            self.condition_names,
            self.hypothesis,
            self.adjusted_for,
            self.notes,
            self.spacing,
        ]
        return compute_digest(self.condition_codes, np.ascontiguousarray(self.nuisance_matrix), metadata)

    @cached_property
    def effect_matrix(self) -> np.ndarray:
        """The columns of the tested effects, with shape (n_units, n_effects).

        A trend has one column, from 0 in the first condition to 1 in the last.
        """
        if self.hypothesis != "trend":
            return (self.condition_codes[:, None] == np.arange(1, len(self.condition_names))).astype(float)
        return compute_trend_positions(self.condition_names, self.spacing)[0][self.condition_codes, None]

    @cached_property
    def untestable_reason(self) -> str | None:
        """Why a feature that is observed in all units has no p-value, or None."""
        design_matrix = self.build_matrix(np.ones(len(self), bool))
        return design_matrix.untestable_reason if design_matrix else None

    @property
    def notes(self) -> tuple[str, ...]:
        """The reason for missing p-values, if there is one, followed by the warnings."""
        reasons = (f"{NO_P_VALUES_PREFIX}: {self.untestable_reason}",) if self.untestable_reason else ()
        return reasons + self.warnings

    @property
    def adjustment_description(self) -> str:
        """The pairing and the covariates, formatted for use in a sentence."""
        return " and ".join(name if name == PAIRING else repr(name) for name in self.adjusted_for)

    @property
    def trend_spacing(self) -> Spacing:
        """The spacing that is applied, which is never "auto"."""
        return compute_trend_positions(self.condition_names, self.spacing)[1]

    @property
    def test_description(self) -> str:
        """The hypothesis, as the column `test` states it."""
        if self.hypothesis == "trend":
            return f"Trend along {', '.join(self.condition_names)} ({self.trend_spacing} spacing)"
        if self.hypothesis == "any":
            return f"Any difference among {format_count(len(self.condition_names), 'condition')} (F-test)"
        return "Difference between 2 conditions"

    @property
    def unit_table(self) -> pd.DataFrame:
        """One row per unit, with the columns `replicate`, `condition` and `n_cells`."""
        conditions = [self.condition_names[code] for code in self.condition_codes]
        return pd.DataFrame({"replicate": self.replicate_names, "condition": conditions, "n_cells": self.units.sizes})

    def describe_contrast(self, condition: str) -> str:
        """Describe the direction of the effect in `condition`. A trend runs from the first condition to the last."""
        if self.hypothesis == "trend":
            return f"trend from {self.condition_names[0]} to {self.condition_names[-1]}"
        return f"{condition} vs {self.condition_names[0]}"

    def build_matrix(self, unit_mask: np.ndarray) -> DesignMatrix | None:
        """Build the design matrix of the units in `unit_mask`, or return None if they cover too few conditions."""
        effect_matrix = self.effect_matrix[unit_mask]
        units_per_condition = np.bincount(self.condition_codes[unit_mask], minlength=len(self.condition_names))
        n_effects, intercept = effect_matrix.shape[1], np.ones((len(effect_matrix), 1))
        if np.count_nonzero(units_per_condition) <= n_effects:
            return None
        basis = _orthonormalize_columns(np.hstack([intercept, self.nuisance_matrix[unit_mask]]))
        adjusted_matrix = effect_matrix - basis @ (basis.T @ effect_matrix)
        reason = self.invalid_reason or self._check_replicate_counts(units_per_condition)
        if (
            n_effects
            and self.adjusted_for
            and (adjustment_error := self._check_adjustment(effect_matrix, adjusted_matrix, basis.shape[1]))
        ):
            reason = reason or f"{adjustment_error} The effects shown are not adjusted."
            return DesignMatrix(np.hstack([intercept, effect_matrix]), n_effects, reason, is_adjusted=False)
        return DesignMatrix(np.hstack([basis * np.sqrt(len(basis)), adjusted_matrix]), n_effects, reason)

    def iter_matrices(self, is_observed: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, DesignMatrix]]:
        """Group features by the units in which they are observed, and build one design matrix per group.

        Parameters
        ----------
        is_observed
            A mask of shape (n_features, n_units).

        Yields
        ------
        The indices of the features, the mask of their units, and the design matrix. Groups without one are skipped.
        """
        # `np.unique(axis=0)` would sort the rows, which takes longer than most fits.
        mask_codes = np.zeros(len(is_observed), np.intp)
        for column in np.packbits(is_observed[:, (is_observed != is_observed[:1]).any(axis=0)], axis=1).T:
            mask_codes = pd.factorize(mask_codes << 8 | column)[0]
        for rows in build_groups_from_codes(mask_codes).iter_members() if len(mask_codes) else ():
            if design_matrix := self.build_matrix(unit_mask := is_observed[rows[0]]):
                yield rows, unit_mask, design_matrix

    def _check_adjustment(
        self, effect_matrix: np.ndarray, adjusted_matrix: np.ndarray, nuisance_rank: int
    ) -> str | None:
        """Return why adjusted effects are not estimable, or None. `adjusted_matrix` has the covariates removed."""
        covariates, (n_units, n_effects) = self.adjustment_description, effect_matrix.shape
        if nuisance_rank + n_effects >= n_units and nuisance_rank > 1:
            return (
                f"adjusting for {covariates} uses up all {format_count(n_units, 'replicate')}, and none is left to "
                "show how much replicates vary. Adjust for less."
            )
        if np.linalg.matrix_rank(adjusted_matrix, tol=1e-6) < n_effects:
            return f"the condition is confounded with {covariates}, so their effects cannot be told apart."
        # The contrasts of all pairs of conditions are checked, so that the choice of reference does not matter.
        levels = np.unique(effect_matrix, axis=0)[[0, -1] if n_effects == 1 else slice(None)]
        contrasts = np.subtract(*levels[np.array(np.triu_indices(len(levels), 1))])
        variance, unadjusted_variance = (
            (contrasts @ np.linalg.inv(columns.T @ columns) * contrasts).sum(axis=1)
            for columns in (adjusted_matrix, effect_matrix - effect_matrix.mean(axis=0))
        )
        inflation = np.where(variance > MAX_EFFECT_VARIANCE, variance / unadjusted_variance, 1).max()
        if inflation > MAX_VARIANCE_INFLATION:
            return (
                f"the condition is almost confounded with {covariates} (variance inflation factor above "
                f"{MAX_VARIANCE_INFLATION:g}), so their effects cannot be told apart."
            )
        return None

    def _check_replicate_counts(self, units_per_condition: np.ndarray) -> str | None:
        """Return why there are too few replicates for a test, or None."""
        if self.hypothesis == "trend" and np.count_nonzero(units_per_condition) > 2:
            has_enough_units = units_per_condition.sum() >= MIN_TREND_REPLICATES
            return None if has_enough_units else f"a trend needs at least {MIN_TREND_REPLICATES} replicates in all."
        unreplicated_names = [
            name for name, n_units in zip(self.condition_names, units_per_condition, strict=True) if n_units == 1
        ]
        if not unreplicated_names:
            return None
        predicate = "has one replicate" if len(unreplicated_names) == 1 else "have one replicate each"
        return (
            f"{format_choices(unreplicated_names)} {predicate}, so a difference between conditions cannot be told from "
            "one between individuals. More cells or sections do not help: a test needs at least two replicates in each "
            "condition."
        )


def _orthonormalize_columns(matrix: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the column space of `matrix`."""
    vectors, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
    return vectors[:, singular_values > 1e-7 * singular_values[0]]
