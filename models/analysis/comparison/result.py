"""The result that every comparison between conditions returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from nichelens.models.analysis.spill_over.columns import FLAG_COLUMN, WEAK_FLAG_COLUMN
from nichelens.models.stats.design import NO_ADJUSTMENT, Design
from nichelens.models.stats.estimates import Estimates
from nichelens.models.stats.rank_tests import compute_rank_p_values

FDR_THRESHOLD = 0.05  # a q-value below this is significant
FLAG_P_VALUE = 0.05  # a row with a larger p-value shows no change, so it gets no caveat
UNTESTED_PREFIX = "Not tested: "  # precedes the reason in the column `test`
MEDIAN_PREFIX = "median_distance_"  # precedes a condition in the columns of a comparison of distances
# The Boolean columns that flag a possible cause other than the condition, and their text in the column `caveat`
CAVEAT_LABELS = {
    WEAK_FLAG_COLUMN: "possible spill-over",
    FLAG_COLUMN: "probable spill-over",
    "abundance_changed": "abundance also changed",
    "explained_by_abundance": "explained by the target's abundance",
    "partners_apart": "mostly apart in all conditions",
}


@dataclass(frozen=True)
class Comparison:
    """The tests of one analysis.

    Attributes
    ----------
    table
        One row per feature: the columns that name it, then `effect`, `ci_low`, `ci_high`, `p_value`, `q_value` and
        further statistics.
    values
        The value that a figure shows for each replicate, NaN where there is none. Shape (n_features, n_units).
    notes
        Sentences for the user, such as which features were not tested.
    """

    table: pd.DataFrame
    values: np.ndarray
    notes: tuple[str, ...] = ()

    def sort_by_significance(self) -> Comparison:
        """Sort features by p-value. Untested features come last, by decreasing absolute effect."""
        effects = self.table.get("shrunk_effect", self.table["effect"])
        order = np.lexsort((-effects.abs().fillna(0), self.table["p_value"].fillna(2)))
        return self.select_rows(order)

    def select_rows(self, indices: np.ndarray) -> Comparison:
        """Return the features at `indices`, in that order."""
        return replace(self, table=self.table.iloc[indices].reset_index(drop=True), values=self.values[indices])


def build_comparison(features: pd.DataFrame, estimates: Estimates, values: np.ndarray, design: Design) -> Comparison:
    """Tabulate a fitted model together with rank tests, outliers and a description of each test.

    Parameters
    ----------
    features
        One row per feature, with the columns that name it.
    estimates
        The fitted effects of the features.
    values
        The values, of shape (n_features, n_units), on the scale that figures show. The rank tests use these values.
    design
        The design under which `estimates` were fitted.
    """
    table = pd.concat([features.reset_index(drop=True), estimates.to_table(design)], axis=1)
    table["rank_p_value"] = compute_rank_p_values(np.where(np.isfinite(estimates.df)[:, None], values, np.nan), design)
    table["n_replicates"] = np.isfinite(values).sum(axis=1)
    table["outlier"] = _build_text_column([*design.units.names, None], estimates.outlier_indices)
    table["outlier_omitted"] = estimates.is_outlier_omitted
    return Comparison(table.assign(**_describe_tests(estimates, design)), values)


def is_flaggable(table: pd.DataFrame) -> pd.Series:
    """Return a mask of the rows that may get a caveat: those that are nominally significant or untested."""
    return ~(table["p_value"] >= FLAG_P_VALUE)


def _describe_tests(estimates: Estimates, design: Design) -> dict[str, pd.Series]:
    """Return the columns that state each row's reference, contrast, covariates and hypothesis."""
    contrasts = [design.describe_contrast(name) for name in design.condition_names[1:]]
    matrix_codes, design_matrices = pd.factorize(estimates.design_matrices)  # the code of None is -1
    tests = [
        f"{UNTESTED_PREFIX}{matrix.untestable_reason}" if matrix.untestable_reason else design.test_description
        for matrix in design_matrices
    ]
    covariates = ", ".join(design.adjusted_for) or NO_ADJUSTMENT
    adjustments = [covariates if matrix.is_adjusted else NO_ADJUSTMENT for matrix in design_matrices]
    return {
        "reference": _build_text_column([design.condition_names[0]], np.zeros(len(estimates.df), int)),
        "contrast": _build_text_column(contrasts, estimates.largest_effect_indices),
        "adjusted_for": _build_text_column([*adjustments, None], matrix_codes),
        "test": _build_text_column([*tests, f"{UNTESTED_PREFIX}too few cells or counts in a condition."], matrix_codes),
    }


def _build_text_column(texts: Sequence[str | None], codes: np.ndarray) -> pd.Series:
    """Return `texts[code]` for each code. Rows refer to the same string objects, so a long text is stored once."""
    return pd.Series(np.array(texts, object)[codes], dtype=object)
