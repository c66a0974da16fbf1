"""Row filters select the rows that plain pandas selects, in a URL and on the command line."""

import io

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from nichelens.dashboard.cli import main
from nichelens.data.core.row_filters import MAX_FILTER_LENGTH, RowFilter, filter_rows, parse_row_filters
from nichelens.data.runtime.errors import NichelensError
from tests.builders import simulate_striped_tissue


@pytest.fixture(scope="module")
def rows():
    rng, row_count = np.random.default_rng(0), 300
    labels = np.array(["T and NK cells", "B, naive", "Peyer's patch", 'L2/3 "IT"', "1", None], object)
    return pd.DataFrame(
        {
            "label": pd.Categorical(rng.choice(labels, row_count)),
            "gene": [f"Cd{index}" for index in range(row_count)],
            "effect": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(0, 2, row_count)),
            "q_value": rng.choice([0.001, 0.05, 0.1, np.nan], row_count).astype(np.float32),
            "mean share": rng.choice([0.007, 0.2, 0.9], row_count),
            "module": pd.array(rng.choice(np.array([1, 2, None], object), row_count), "Int64"),
            "passes": rng.random(row_count) < 0.5,
            "flag": rng.choice(np.array([True, False, None], object), row_count),
        }
    )


@pytest.mark.parametrize(
    ("text", "get_expected_mask"),
    [
        ("q_value<0.05", lambda rows: rows.q_value < 0.05),
        ("q_value ≤ 5e-2", lambda rows: rows.q_value <= 0.05),
        ("q_value == 0.1", lambda rows: rows.q_value == 0.1),
        ('q_value != ""', lambda rows: rows.q_value.notna()),
        ("abs(effect) > 1", lambda rows: rows.effect.abs() > 1),
        ("|effect| >= 1 and q_value < .05", lambda rows: (rows.effect.abs() >= 1) & (rows.q_value < 0.05)),
        ("-1 <= effect < 2", lambda rows: rows.effect.between(-1, 2, "left")),
        ("'mean share' = 0.7%", lambda rows: rows["mean share"] == 0.007),
        ("module > 1", lambda rows: (rows.module > 1).fillna(False)),
        ("module = 1, 2", lambda rows: rows.module.notna()),
        ("label = T and NK cells", lambda rows: rows.label == "T and NK cells"),
        ("label = T and NK cells & passes = no", lambda rows: (rows.label == "T and NK cells") & ~rows.passes),
        ("""label = "B, naive", Peyer's patch""", lambda rows: rows.label.isin(["B, naive", "Peyer's patch"])),
        ("""label != 'L2/3 "IT"', 1""", lambda rows: ~rows.label.isin(['L2/3 "IT"', "1"])),
        ('label = ""', lambda rows: rows.label.isna()),
        ("gene contains D29, 77", lambda rows: rows.gene.str.contains("d29|77")),
        ("gene starts with cd1 AND gene does not contain 0", lambda rows: rows.gene.str.fullmatch("Cd1[1-9]*")),
        ("passes = True", lambda rows: rows.passes),
        ("flag = no", lambda rows: rows.flag.eq(False)),
    ],
)
def test_filter_selects_same_rows_as_pandas(rows, text, get_expected_mask):
    expected = rows[get_expected_mask(rows)]
    assert 0 < len(expected) < len(rows)
    pd.testing.assert_frame_equal(filter_rows(rows, parse_row_filters(text)), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q_value", "cannot be read"),
        ("q_value <", "cannot be read"),
        ("label = 'A", "cannot be read"),
        ("label = A or label = B", "cannot be read"),
        ("q_value < 0,05", "one number"),
        ("q_value < nan", "needs a number"),
        ("q_value < 1e9999999999%", "needs a number"),
        ("effect > q_value", "needs a number, not 'q_value'"),
        ("fdr < 0.05", "The columns are label, gene"),
        ("gene > 1", "'gene' holds text"),
        ("effect contains 1", "'effect' holds numbers"),
        ("passes = maybe", "yes or no"),
        ("gene contains " + "a," * 60 + "a", "up to 50"),
        pytest.param("gene = " + "a" * MAX_FILTER_LENGTH, "20,000 characters", id="too-long"),
    ],
)
def test_invalid_filter_names_its_cause(rows, text, message):
    with pytest.raises(NichelensError, match=message):
        filter_rows(rows, parse_row_filters(text))


def test_any_column_and_values_survive_formatting_and_parsing():
    rng, fragments = np.random.default_rng(0), ["a", "1", " ", ",", '"', "'", "<", "=", " and ", "|", "é", "%", "\n"]
    for _ in range(500):
        column, *values = ("".join(rng.choice(fragments, rng.integers(4))) for _ in range(rng.integers(2, 5)))
        row_filter = RowFilter(column, str(rng.choice(["=", "!=", "contains"])), tuple(values), rng.random() < 0.5)
        assert parse_row_filters(str(row_filter)) == [row_filter]


def test_where_option_filters_table_of_analysis(library):
    library.add_dataset(simulate_striped_tissue(300), "stripes")

    def run_markers(*options):
        return CliRunner().invoke(
            main, ["analyze", "markers", "stripes", "--library", str(library.directory), *options]
        )

    table = pd.read_csv(io.StringIO(run_markers().stdout))
    invocation = run_markers("--where", "q_value < 0.05 and log2_fold_change > 1", "--where", "label = Type 1")
    expected = table.query("q_value < 0.05 and log2_fold_change > 1 and label == 'Type 1'").reset_index(drop=True)
    assert set(expected["gene"]) == {f"Gene{index}" for index in range(5, 10)}
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(invocation.stdout)), expected, check_dtype=False)
    assert "retains 5 of 120 rows" in invocation.stderr
    invocation = run_markers("--where", "fdr < 0.05")
    assert (invocation.exit_code, invocation.stdout) == (1, "")
    assert "q_value" in invocation.stderr
