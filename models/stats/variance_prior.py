"""The scaled inverse chi-square prior that moderates residual variances across features (Smyth 2004)."""

import numpy as np
from scipy import optimize, special

# Cell types and their pairs are few and heterogeneous, so the prior counts for at most this many replicates.
MAX_PRIOR_DF = 6.0


def fit_variance_prior(variances: np.ndarray, df: np.ndarray) -> tuple[float, float]:
    """Fit the distribution of the true variances to the moments of the log sample variances.

    Parameters
    ----------
    variances
        The sample variance of each feature.
    df
        The degrees of freedom of each sample variance.

    Returns
    -------
    The prior's degrees of freedom and scale. Both are 0 if fewer than three features vary.
    """
    is_variable = variances > 1e-9 * variances.max()
    if is_variable.sum() < 3:
        return 0.0, 0.0
    half_df = df[is_variable] / 2
    if (half_df == half_df[0]).all():  # the usual case, in which the special functions are evaluated only once
        half_df = half_df[:1]
    log_variances = np.log(variances[is_variable]) - special.digamma(half_df) + np.log(half_df)
    excess_variance = log_variances.var(ddof=1) - compute_trigamma(half_df).mean()
    # The scale uses the uncapped degrees of freedom, because the capped ones would make it too small.
    fitted_df = solve_chi_square_df(excess_variance, max_df=1e4)
    scale = np.exp(log_variances.mean() + special.digamma(fitted_df / 2) - np.log(fitted_df / 2))
    return min(fitted_df, MAX_PRIOR_DF, len(log_variances) - 1), float(scale)


def solve_chi_square_df(variance_of_log: float, max_df: float) -> float:
    """Return the degrees of freedom, up to `max_df`, of the chi-square variable whose logarithm has this variance."""
    if variance_of_log <= compute_trigamma(max_df / 2):
        return max_df
    return optimize.brentq(lambda df: compute_trigamma(df / 2) - variance_of_log, 1e-3, max_df)


def compute_trigamma(values: np.ndarray | float) -> np.ndarray:
    """Return `special.polygamma(1, values)`, without its overhead per call."""
    return special.zeta(2, values)
