"""Cell types and genes by distance: planted gradients, independent computations, and the coverage of intervals."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.models.analysis.regions.profiles import BinnedExpression, estimate_ratios
from nichelens.models.api import NichelensError
from tests.builders import build_imported_dataset
from tests.regions.studies import compute_true_distances, simulate_nests


def test_band_fractions_equal_a_cross_tabulation(study):
    bands, cells = study.analyze("distances", region="Nests"), study.cells()
    expected = pd.crosstab(cells["cell_type"], cells["band_of_Nests"], normalize="columns")
    np.testing.assert_allclose(
        bands.pivot(index="label", columns="band", values="fraction").loc[expected.index, expected.columns], expected
    )
    is_control = (cells["group"] == "control").to_numpy()
    errors = cells["distance_to_Nests"] - compute_true_distances(study.dataset.layout().positions)
    assert np.median(np.abs(errors[is_control])) < 4


def test_interval_is_wide_where_the_animals_differ(study):
    profile = (
        study.analyze("distances", region="Nests", table="profile").query("label == 'T cell'").set_index("distance")
    )
    widths = profile["ci_high"] - profile["ci_low"]
    assert profile.loc[25, "fraction"] > 2 * profile.loc[105, "fraction"]
    assert widths[25] > 3 * widths[105]


def test_intervals_cover_the_mean_of_heterogeneous_blocks():
    rng = np.random.default_rng(0)
    totals = rng.integers(100, 400, (8, 2000, 1))
    intervals = estimate_ratios(rng.binomial(totals, rng.beta(4, 16, totals.shape)), totals, is_fraction=True)
    assert 0.93 < np.mean((intervals.low < 0.2) & (intervals.high > 0.2)) < 0.98


def test_planted_gradients_rank_first_with_their_fold_changes(study):
    genes = study.analyze("distance-genes", region="Nests", cell_type="Fibroblast").set_index("gene")
    assert set(genes.index[:2]) == {"Gene0", "Gene1"}
    assert genes.loc["Gene0", "log2_fold_change"] - genes.loc["Gene1", "log2_fold_change"] == pytest.approx(
        2 * np.log2(3) * 0.85, abs=0.3
    )
    assert (genes.loc["Gene0", "ci_low"] > 0, genes["probable_spill_over"].iloc[:2].any()) == (True, False)
    assert study.analyze("distance-genes", region="Nests", cell_type="Macrophage")["q_value"].min() > 0.05


def test_gradient_equals_a_poisson_regression_and_is_calibrated_for_patchy_genes():
    import statsmodels.api as sm

    rng, x = np.random.default_rng(1), np.linspace(0, 1, 10)
    sizes = rng.uniform(5, 50, (20, 10))
    # Each gene has a level and a slope in each tile, and no slope on average.
    log_rates = rng.normal(0, 0.5, (20, 1, 1000)) + rng.normal(0, 0.6, (20, 1, 1000)) * (x[:, None] - 0.5)
    counts = rng.poisson(sizes[:, :, None] * np.exp(log_rates))
    binned = BinnedExpression(sparse.csc_array(counts.reshape(200, -1)), sizes, np.ones((20, 1000), bool))
    gradients = binned.fit_gradients(x, build_groups_from_codes(np.arange(20)))
    design = np.column_stack([np.tile(x, 20), np.repeat(np.eye(20), 10, axis=0)])
    expected = sm.GLM(counts[..., 0].ravel(), design, sm.families.Poisson(), exposure=sizes.ravel()).fit().params[0]
    assert gradients.effects[0] == pytest.approx(expected / np.log(2), abs=1e-3)
    p_values = 2 * stats.t.sf(np.abs(gradients.effects / gradients.standard_errors), gradients.df)
    assert 0.025 < np.mean(p_values < 0.05) < 0.075


def test_spill_over_from_the_nests_is_flagged(workspace):
    imported, rng = simulate_nests(1, 6000), np.random.default_rng(2)
    is_tumour = (imported.columns["cell_type"] == "Tumour").to_numpy()
    leakage = np.where(is_tumour, 1, 0.3 * np.exp(-compute_true_distances(imported.positions).clip(0) / 5))
    counts = imported.values.toarray()
    counts[:, 20:] = rng.poisson(0.02 + 10 * leakage[:, None], (6000, 10))
    workspace.library.add_dataset(replace(imported, values=sparse.csr_array(counts)), "tissue")
    genes = workspace["tissue"].analyze("distance-genes", target="Tumour", cell_type="Fibroblast").set_index("gene")
    assert set(genes.loc[[f"Gene{index}" for index in range(20, 30)], "spill_over_source"]) == {"Tumour"}
    assert not genes.loc["Gene0", "probable_spill_over"]


def test_unknown_unit_gives_the_same_bands_at_any_scale(workspace):
    for name, scale in ("small", 0.01), ("large", 100):
        workspace.library.add_dataset(simulate_nests(unit=None, scale=scale), name)
        workspace[name].find_region("Tumour")
    small, large = (workspace[name].analyze("distances", region="Tumour") for name in ("small", "large"))
    np.testing.assert_allclose(small["n_cells"], large["n_cells"], atol=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either the option 'region', one of 'Nests'"),
        ({"region": "Nests", "target": "Tumour"}, "either the option"),
        ({"region": "Nest"}, "no region 'Nest'"),
        ({"target": "Neuron"}, "no value 'Neuron'"),
        ({"region": "Nests", "edges": [5, 5]}, "must increase"),
        ({"region": "Nests", "max_distance": 0}, "must be positive"),
    ],
)
def test_invalid_target_is_refused(study, options, message):
    with pytest.raises(NichelensError, match=message):
        study.analyze("distances", **options)


def test_cells_without_measured_positions_are_refused(workspace):
    workspace.library.add_dataset(build_imported_dataset(np.ones((9, 2)), None, {"t": ["A"] * 9}, label="t"), "nuclei")
    with pytest.raises(NichelensError, match="no measured positions"):
        workspace["nuclei"].analyze("distances", target="A")
