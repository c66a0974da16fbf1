"""QC metrics, suggested thresholds and flags recover planted problems, and leave clean data alone."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from nichelens.data.core.cell_metrics import CellMetric, get_cell_metrics
from nichelens.data.core.columns import Column
from nichelens.data.core.groups import build_groups_from_codes
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.quality.outliers import find_outlying_groups, summarize_by_group
from nichelens.models.analysis.quality.thresholds import suggest_thresholds
from nichelens.models.running import run
from nichelens.models.tasks.qc import Qc
from tests.builders import build_imported_dataset
from tests.quality.builders import apply_filter, simulate_study


def create_metric(name, values):
    return CellMetric(name, name, name, np.asarray(values, np.float32))


def find_flagged_codes(metric, codes):
    column = Column("group", "category", "", None, lambda: pd.Series(codes))
    return {outlier.code for outlier in find_outlying_groups((metric,), (column,))}


def test_metrics_equal_their_definitions(library):
    counts = np.array([[6, 2, 0, 2], [0, 0, 0, 0], [1, 0, 3, 0]])
    columns = {"Area.um2": [50, -1, 20], "control_probe_counts": [1, 0, 0], "control_codeword_counts": [1, 0, 0]}
    imported = build_imported_dataset(counts, columns=columns, genes=["MTOR", "MT-CO1", "mt-Nd1", "MT1A"])
    dataset = apply_filter(library.add_dataset(imported, "Cells"), max_mito_fraction=0.2)
    expected = {
        "counts": [10, 0, 4],
        "genes": [3, 0, 2],
        "area": [50, np.nan, 20],
        "control-fraction": [2 / 12, np.nan, 0],
        "mito-fraction": [0.2, np.nan, 0.75],
    }
    metrics = get_cell_metrics(dataset)
    assert list(metrics) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(metrics[name].values, values, rtol=1e-6)
    assert dataset.cell_ids.tolist() == ["cell0", "cell1"], "a cell at the threshold or without a value passes"
    with pytest.raises(NichelensError, match=r"20% is 0\.2"):
        apply_filter(dataset, max_mito_fraction=20)


def test_normalized_values_are_no_counts(library):
    values = np.log1p(np.random.default_rng(0).poisson(2, (30, 8)) * 1.7)
    assert "counts" not in get_cell_metrics(library.add_dataset(build_imported_dataset(values, is_counts=False), "A"))
    columns = {"nCount_RNA": np.arange(30), "percent.mt": np.full(30, 4.0)}
    metrics = get_cell_metrics(library.add_dataset(build_imported_dataset(values, None, columns, is_counts=False), "B"))
    assert (metrics["counts"].values[7], metrics["mito-fraction"].values[0]) == pytest.approx((7, 0.04))


@pytest.mark.parametrize("median", [30, 250, 5000, 20_000])  # Xenium, MERFISH, droplets and Visium
def test_suggested_threshold_separates_debris_from_cells(median):
    rng = np.random.default_rng(0)
    cells, debris = (
        rng.poisson(rng.lognormal(np.log(mean), 0.5, n)) for mean, n in ((median, 9500), (median / 40, 500))
    )
    mito_fractions = np.append(rng.beta(8, 92, 9500), rng.beta(6, 4, 500))
    metrics = create_metric("counts", np.append(cells, debris)), create_metric("mito-fraction", mito_fractions)
    thresholds = suggest_thresholds({metric.name: metric for metric in metrics})
    assert np.mean(cells < thresholds["min-counts"]) < 0.02 < 0.95 < np.mean(debris < thresholds["min-counts"])
    is_dying = mito_fractions > thresholds["max-mito-fraction"]
    assert is_dying[:9500].mean() < 0.005 < 0.95 < is_dying[9500:].mean()


@pytest.mark.parametrize("seed", range(3))
def test_group_summary_equals_pandas(seed):
    rng = np.random.default_rng(seed)
    codes, values = rng.integers(-1, 30, 200), np.where(rng.random(200) < 0.2, np.nan, rng.poisson(9, 200))
    summary = summarize_by_group(create_metric("counts", values), build_groups_from_codes(codes, 32))
    for quantile, actual in (0.25, summary.lower_quartiles), (0.5, summary.centres), (0.75, summary.upper_quartiles):
        np.testing.assert_allclose(actual, pd.Series(values).groupby(codes).quantile(quantile).reindex(range(32)))


@pytest.mark.parametrize("n_groups", [2, 3, 8, 100])
def test_only_a_planted_failure_is_flagged(n_groups):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        codes = rng.integers(n_groups, size=80 * n_groups)
        means = 100 * rng.lognormal(0, 0.08, n_groups)[codes] * rng.lognormal(0, 0.6, len(codes))
        assert find_flagged_codes(create_metric("counts", rng.poisson(means)), codes) == set()
        assert find_flagged_codes(create_metric("counts", rng.poisson(means / (1 + 4 * (codes == 1)))), codes) == {1}
        for control_rate, expected in (0.002, set()), (0.05, {1}):  # both are many times the others' rate
            fractions = rng.binomial(100, np.where(codes == 1, control_rate, 0.0002)) / 100
            assert find_flagged_codes(create_metric("control-fraction", fractions), codes) == expected


def test_run_and_field_are_found_without_being_named(library, run_command):
    imported = simulate_study(3200)
    section_codes = imported.columns["sample"].cat.codes.to_numpy()
    fields, types = np.arange(3200) % 4, imported.columns["cell_type"]
    is_failed = np.isin(section_codes, [2, 3]) | ((section_codes == 6) & (fields == 1))
    retention = np.where(is_failed, 0.25, 1) * np.where(types == "Type 0", 0.7, 1)
    values = np.random.default_rng(0).binomial(imported.values.toarray(), retention[:, None])
    columns = imported.columns.assign(day=pd.Categorical(section_codes // 2), fov=fields, lineage=types)
    dataset = library.add_dataset(replace(imported, values=type(imported.values)(values), columns=columns), "Study")
    result = run(Qc(), dataset)
    assert [note.partition(" is an outlier")[0] for note in result.notes] == ["day '1'", "field_of_view 's6/1'"]
    sections = result.table().query("column == 'sample'").set_index("group")
    assert sections.index[sections["flag"] != ""].tolist() == ["s2", "s3"]
    assert sections.loc["s5", "counts"] == np.median(values[section_codes == 5].sum(axis=1))
    assert set(result.table()["column"]) == {"day", "sample", "field_of_view"}
    run_command("filter", "Study", "--exclude", "day=1", "--exclude", "field_of_view=s6/1")
    np.testing.assert_array_equal(library.dataset("Study").pass_mask.is_passing, ~is_failed)
    losses = run(Qc(), library.dataset("Study")).table("losses").set_index("group")
    assert losses.loc["Type 1", "n_excluded"] == (is_failed & (types == "Type 1")).sum()


def test_real_low_count_run_is_the_only_flag(library, run_command, shared_data):
    run_command("add", shared_data / "merfish_spinal_cord_sex_10mice.h5ad", "--name", "cord")
    (note,) = run(Qc(), library.dataset("cord")).notes
    assert note.startswith("run '20240422' is an outlier")
