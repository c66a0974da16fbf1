"""Tests of the false positive rate: under the null hypothesis, at most about 5% of p-values are below 0.05."""

import numpy as np
import pytest

from nichelens.data.core.groups import Groups
from nichelens.data.library import Library
from nichelens.models.analysis.comparison.composition import compare_composition
from nichelens.models.stats.count_model import fit_count_model
from nichelens.models.stats.size_factors import estimate_size_factors
from tests.compare.null_studies import KINDS, run_shuffled_spinal_cord, run_simulated_nulls
from tests.compare.studies import make_design

# Each entry holds the `sizes` and the keyword arguments of `make_design`.
DESIGNS = [
    ((2, 2), {}),
    ((4, 4), {}),
    ((2, 6), {}),
    ((4, 4), {"paired": True}),
    ((3, 3, 3), {}),
    ((2, 2, 2, 2), {"trend": True}),
]


def assert_calibrated(p_values):
    """Assert a false positive rate of at most 5% plus 2.5 standard errors, and that p-values are not all large."""
    assert len(p_values) >= 60
    assert (p_values < 0.05).mean() <= 0.05 + 2.5 * np.sqrt(0.05 * 0.95 / len(p_values))
    assert (p_values < 0.5).mean() > 0.2


@pytest.fixture(scope="module")
def simulated_tests(tmp_path_factory):
    return run_simulated_nulls(Library(tmp_path_factory.mktemp("library")), n_studies=1, n_shuffles=3)


@pytest.fixture(scope="module")
def spinal_cord_tests(tmp_path_factory, shared_data):
    library = Library(tmp_path_factory.mktemp("library"))
    return run_shuffled_spinal_cord(library, shared_data, n_outliers=1, n_shuffles=2)


@pytest.mark.parametrize("kind", KINDS)
def test_p_values_are_calibrated_on_simulated_studies(simulated_tests, kind):
    assert_calibrated(simulated_tests.loc[simulated_tests["kind"] == kind, "p_value"])


@pytest.mark.parametrize("kind", KINDS)
def test_p_values_are_calibrated_on_real_data_with_shuffled_conditions(spinal_cord_tests, kind):
    assert_calibrated(spinal_cord_tests.loc[spinal_cord_tests["kind"] == kind, "p_value"])


@pytest.mark.parametrize("fixture_name", ["simulated_tests", "spinal_cord_tests"])
def test_overview_has_few_false_discoveries(request, fixture_name):
    overview_rows = request.getfixturevalue(fixture_name).query("kind == 'overview'")
    has_finding = overview_rows.groupby(["design", "repeat"])["q_value"].min() < 0.05
    assert len(has_finding) >= 12
    assert has_finding.sum() <= 2


@pytest.mark.parametrize(("sizes", "options"), DESIGNS)
def test_count_model_is_calibrated_when_library_size_depends_on_condition(sizes, options):
    rng, design = np.random.default_rng(0), make_design(sizes, **options)
    dispersions = 0.15 * rng.lognormal(0, 0.7, (2000, 1))
    means = rng.lognormal(3, 1.5, (2000, 1)) * np.where(design.condition_codes == len(sizes) - 1, 5, 1)
    counts = rng.poisson(means * rng.gamma(1 / dispersions, dispersions, means.shape)).astype(float)
    estimates, _ = fit_count_model(counts, estimate_size_factors(counts), design)
    assert_calibrated(estimates.to_table(design)["p_value"].dropna().to_numpy())


@pytest.mark.parametrize(("sizes", "options"), DESIGNS)
def test_composition_is_calibrated_when_one_cell_type_expands(sizes, options):
    rng, type_names, p_values = np.random.default_rng(0), tuple("ABCDEFGHIJKLMNOP"), []
    cells_per_unit = np.repeat([600] * (len(sizes) - 1) + [4000], sizes)
    design, mean_abundances = make_design(sizes, cells_per_unit, **options), rng.lognormal(0, 1.2, len(type_names))
    for _ in range(30):
        abundances = mean_abundances * rng.lognormal(0, 0.25, (len(design), len(type_names)))
        abundances[:, 0] *= 6.0 ** (design.condition_codes / design.condition_codes.max())
        counts = rng.multinomial(cells_per_unit, abundances / abundances.sum(axis=1, keepdims=True))
        labels = Groups(np.repeat(np.tile(np.arange(len(type_names)), len(design)), counts.ravel()), type_names)
        p_values.append(compare_composition(labels, design).table.query("label != 'A'")["p_value"].dropna())
    assert_calibrated(np.concatenate(p_values))
