"""Tests of the statistical models against SciPy, statsmodels, PyDESeq2 and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from pydeseq2.dds import DeseqDataSet
from scipy import stats
from statsmodels.api import GLM, OLS, WLS, families

from nichelens.models.analysis.comparison.replicate_similarity import compute_replicate_similarity
from nichelens.models.analysis.comparison.result import build_comparison
from nichelens.models.stats import linear_model, outliers
from nichelens.models.stats.count_model import fit_count_model
from nichelens.models.stats.dispersions import compute_dispersion_grid
from nichelens.models.stats.linear_model import fit_moderated_linear_model
from nichelens.models.stats.shrinkage import shrink_effects
from nichelens.models.stats.size_factors import estimate_size_factors
from nichelens.models.stats.variance_prior import fit_variance_prior
from tests.compare.studies import make_design, make_groups

# One feature in 12 units. With a single feature there is no variance prior, so the classical tests apply.
FEATURE_VALUES = np.random.default_rng(0).normal(size=12) + np.arange(12) / 6


@pytest.fixture(autouse=True)
def disable_outlier_detection(monkeypatch):
    """The reference implementations have no outlier detection. It is tested in test_outliers.py."""
    monkeypatch.setattr(outliers, "OUTLIER_P_VALUE", 1e-30)
    monkeypatch.setattr(outliers, "SUSPECT_P_VALUE", 1e-30)


def tabulate_linear_model(values, design):
    features = pd.DataFrame({"label": range(len(values))})
    return build_comparison(features, fit_moderated_linear_model(values, design), values, design).table


def fit_single_feature(design):
    return tabulate_linear_model(FEATURE_VALUES[None], design).iloc[0]


def fit_pydeseq2(counts, design, formula="~condition"):
    metadata = design.unit_table.rename(index=str)
    deseq = DeseqDataSet(
        counts=pd.DataFrame(counts.T, metadata.index), metadata=metadata, design=formula, n_cpus=1, quiet=True
    )
    deseq.deseq2()
    return deseq


def test_two_conditions_match_t_test_and_rank_sum_test():
    row, samples = fit_single_feature(make_design((5, 7))), (FEATURE_VALUES[5:], FEATURE_VALUES[:5])
    expected = stats.ttest_ind(*samples)
    assert row["p_value"] == pytest.approx(expected.pvalue)
    assert (row["ci_low"], row["ci_high"]) == pytest.approx(tuple(expected.confidence_interval()))
    assert row["rank_p_value"] == pytest.approx(stats.mannwhitneyu(*samples).pvalue)


def test_pairs_match_paired_t_test_and_signed_rank_test():
    row, samples = fit_single_feature(make_design((6, 6), paired=True)), (FEATURE_VALUES[6:], FEATURE_VALUES[:6])
    assert row["p_value"] == pytest.approx(stats.ttest_rel(*samples).pvalue)
    assert row["rank_p_value"] == pytest.approx(stats.wilcoxon(*samples).pvalue)


def test_three_conditions_match_anova_and_kruskal_wallis_test():
    row, samples = fit_single_feature(make_design((4, 4, 4))), FEATURE_VALUES.reshape(3, 4)
    assert row["p_value"] == pytest.approx(stats.f_oneway(*samples).pvalue)
    assert row["rank_p_value"] == pytest.approx(stats.kruskal(*samples).pvalue)
    assert (row["condition"], row["effect"]) == ("g1", pytest.approx(samples[1].mean() - samples[0].mean()))


def test_trend_matches_linear_regression():
    row = fit_single_feature(make_design((4, 4, 4), trend=True))
    expected = stats.linregress(np.arange(12) // 4, FEATURE_VALUES)
    assert (row["effect"], row["p_value"]) == pytest.approx((2 * expected.slope, expected.pvalue))


def test_moderated_t_test_with_covariates_and_missing_values_matches_limma_formula():
    rng = np.random.default_rng(1)
    age, sex, is_treated = rng.normal(50, 10, 10), np.arange(10) % 2, np.arange(10) >= 5
    values = rng.normal(size=(30, 10)) * rng.lognormal(0, 0.6, (30, 1)) + 0.1 * age
    values[:5, 2] = np.nan
    table = tabulate_linear_model(values, make_design((5, 5), covariates={"age": age, "sex": make_groups(sex)}))

    fits = [OLS(row, np.column_stack([np.ones(10), age, sex, is_treated]), missing="drop").fit() for row in values]
    variances, df = np.array([[fit.scale, fit.df_resid] for fit in fits]).T
    prior_df, prior_variance = fit_variance_prior(variances, df)
    moderated_variances = (df * variances + prior_df * prior_variance) / (df + prior_df)
    t_statistics = [fit.tvalues[-1] for fit in fits] * np.sqrt(variances / moderated_variances)
    assert table["effect"].tolist() == pytest.approx([fit.params[-1] for fit in fits])
    assert table["p_value"].tolist() == pytest.approx(2 * stats.t.sf(np.abs(t_statistics), df + prior_df))
    assert table["q_value"].tolist() == pytest.approx(stats.false_discovery_control(table["p_value"]))


def test_variance_prior_recovers_simulated_parameters():
    rng, n_features = np.random.default_rng(2), 20_000
    true_variances = 0.3 * 4 / rng.chisquare(4, n_features)
    sample_variances = true_variances * rng.chisquare(6, n_features) / 6
    assert fit_variance_prior(sample_variances, np.full(n_features, 6.0)) == pytest.approx((4, 0.3), rel=0.06)


def test_sampling_variance_weights_match_weighted_least_squares(monkeypatch):
    monkeypatch.setattr(linear_model, "_estimate_replicate_variance", lambda *_: 0.5)
    rng = np.random.default_rng(3)
    values, sampling_variance = rng.normal(size=(1, 8)), rng.uniform(0, 5, (1, 8))
    estimates = fit_moderated_linear_model(values, make_design((4, 4)), sampling_variance)
    expected = WLS(values[0], np.column_stack([np.ones(8), np.arange(8) >= 4]), 1 / (0.5 + sampling_variance[0])).fit()
    assert estimates.effects[0, 0] == pytest.approx(expected.params[1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("paired", [False, True])
def test_count_model_matches_pydeseq2(paired):
    rng, design = np.random.default_rng(4), make_design((5, 5), paired=paired)
    means = rng.lognormal(5, 1, (120, 1)) * rng.uniform(0.6, 1.6, 10)
    means *= np.where(design.condition_codes, rng.lognormal(0, 0.4, (120, 1)), 1)
    counts = rng.negative_binomial(10, 10 / (10 + means)).astype(float)
    size_factors = estimate_size_factors(counts)
    estimates, dispersions = fit_count_model(counts, size_factors, design)

    deseq = fit_pydeseq2(counts, design, "~replicate + condition" if paired else "~condition")
    expected_size_factors = deseq.obs["size_factors"].to_numpy()
    assert size_factors / size_factors[0] == pytest.approx(expected_size_factors / expected_size_factors[0])
    expected_unshrunk_dispersions = deseq.var["genewise_dispersions"].to_numpy()
    grid = compute_dispersion_grid(counts.T, deseq.layers["_mu_hat"], deseq.obsm["design_matrix"].to_numpy())
    unshrunk_dispersions = grid.find_optima()
    # With few residual degrees of freedom, PyDESeq2's optimizer can stop at its lower bound, which biases its trend.
    has_converged = expected_unshrunk_dispersions > 1e-6
    assert unshrunk_dispersions[has_converged] == pytest.approx(expected_unshrunk_dispersions[has_converged], rel=0.02)
    assert np.median(np.abs(np.log(dispersions / deseq.var["dispersions"]))) < (0.05 if paired else 0.01)
    assert estimates.effects[:, 0] == pytest.approx(deseq.varm["LFC"].iloc[:, -1].to_numpy() / np.log(2), abs=0.04)


def test_count_statistic_matches_statsmodels_likelihood_ratio():
    rng, age = np.random.default_rng(9), np.arange(8.0) ** 2 % 7
    design, size_factors = make_design((4, 4), covariates={"age": age}), rng.uniform(0.5, 2, 8)
    counts = rng.negative_binomial(8, 0.3, (20, 8)).astype(float)
    counts[0, :4] = 0
    estimates, dispersions = fit_count_model(counts, size_factors, design)

    predictors = np.column_stack([np.ones(8), age, design.condition_codes])
    leverage = OLS(counts[0], predictors * np.sqrt(size_factors)[:, None]).fit().get_influence().hat_matrix_diag
    for gene_index in range(3):
        family = families.NegativeBinomial(alpha=dispersions[gene_index])
        full_fit, null_fit = (
            GLM(counts[gene_index] + leverage / 2, columns, family, offset=np.log(size_factors)).fit(tol=1e-12)
            for columns in (predictors, predictors[:, :2])
        )
        statistic = (estimates.effects[gene_index, 0] / estimates.standard_errors[gene_index]) ** 2
        assert estimates.effects[gene_index, 0] == pytest.approx(full_fit.params[-1] / np.log(2), rel=1e-3)
        assert statistic == pytest.approx(null_fit.deviance - full_fit.deviance, rel=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_dispersions_with_parametric_trend_match_pydeseq2():
    rng, design = np.random.default_rng(8), make_design((6, 6))
    means = rng.lognormal(4, 1.2, (150, 1))
    true_dispersions = (0.05 + 4 / means) * rng.lognormal(0, 0.4, means.shape)
    counts = rng.poisson(means * rng.gamma(1 / true_dispersions, true_dispersions, (150, 12)))
    deseq = fit_pydeseq2(counts, design)
    _, dispersions = fit_count_model(counts.astype(float), deseq.obs["size_factors"].to_numpy(), design)
    assert deseq.uns["disp_function_type"] == "parametric"
    assert dispersions == pytest.approx(deseq.var["dispersions"].to_numpy(), rel=0.02)


def test_shrinkage_reduces_squared_error_and_preserves_signs():
    rng = np.random.default_rng(5)
    true_effects, standard_errors = rng.normal(0, 2, 2000) * (rng.random(2000) < 0.1), rng.uniform(0.1, 1.5, 2000)
    observed_effects = true_effects + rng.normal(0, standard_errors)
    shrunk_effects = shrink_effects(observed_effects, standard_errors)
    assert ((shrunk_effects - true_effects) ** 2).mean() < 0.3 * ((observed_effects - true_effects) ** 2).mean()
    assert ((shrunk_effects / observed_effects >= 0) & (shrunk_effects / observed_effects <= 1)).all()


def test_replicate_pca_and_clusters_match_scikit_learn():
    from sklearn.cluster import AgglomerativeClustering
    from sklearn.decomposition import PCA
    from sklearn.metrics import adjusted_rand_score

    profiles = np.random.default_rng(7).normal(size=(20, 11))
    similarity, pca = compute_replicate_similarity(profiles, 3), PCA(2).fit(profiles.T)
    assert np.abs(similarity.scores) == pytest.approx(np.abs(pca.transform(profiles.T)))
    assert similarity.explained_variance_ratio == pytest.approx(pca.explained_variance_ratio_)
    assert adjusted_rand_score(similarity.subgroups, AgglomerativeClustering(3).fit_predict(profiles.T)) == 1
