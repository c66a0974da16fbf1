"""Property-based and example tests of the table parsers and of number parsing."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nichelens.data.readers.common import limits
from nichelens.data.readers.common.genes import CONTROL_NAME_PATTERN, make_names_unique
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.common.type_conversion import infer_numeric_columns, parse_numeric_column
from nichelens.data.readers.pipeline.importer import read_dataset
from nichelens.data.readers.tables.table_reader import read_table
from nichelens.data.readers.tables.wide_table import read_wide_table
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.spot_tables import store_spot_table
from tests.builders import simulate_striped_tissue

QUICK_SETTINGS = settings(max_examples=60, deadline=None, derandomize=True)
TEXT_VALUES = st.text("abcµß0 ,;\"'/-_.", min_size=1, max_size=8).map(lambda text: f"v{text}w")


@QUICK_SETTINGS
@given(
    st.lists(st.tuples(TEXT_VALUES, TEXT_VALUES, st.floats(-1e6, 1e6)), min_size=1, max_size=8),
    st.sampled_from([(",", "."), ("\t", "."), (";", ","), (";", "."), ("\t", ","), (",", ",")]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([[], [["A title"]], [["A title", "", ""], ["", "", ""]], [["Exported", "Monday"], []]]),
    st.booleans(),
)
def test_read_table_round_trips_any_csv_dialect(rows, dialect, newline, title, has_padding):
    (delimiter, decimal_mark), text, padding = dialect, io.StringIO(), " " * has_padding
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline)
    writer.writerows([*title, ["id", f"{padding}kind{padding}", "x"]])
    for name, kind, value in rows:
        writer.writerows(
            [[name, kind + padding, f"{value:.4f}".replace(".", decimal_mark)], *[["", "", ""], []] * has_padding]
        )
    table = read_table(text.getvalue().encode("utf-8-sig" if has_padding else "utf-8"), "t.csv")
    assert table[["id", "kind"]].to_numpy().tolist() == [list(row[:2]) for row in rows]
    np.testing.assert_allclose(parse_numeric_column(table, "x"), [row[2] for row in rows], atol=1e-4)


@settings(QUICK_SETTINGS, max_examples=300)
@given(st.one_of(st.binary(max_size=40), st.text('ab1,;\t"\n\r. ', max_size=40).map(str.encode)))
def test_arbitrary_bytes_give_table_or_error_naming_file(content):
    try:
        table = infer_numeric_columns(read_table(content, "t.csv"))
    except NichelensError as error:
        is_valid = "t.csv" in str(error)
    else:
        is_valid = len(table) > 0 and table.columns.is_unique
    assert is_valid


@QUICK_SETTINGS
@given(
    arrays(int, st.tuples(st.integers(1, 150), st.integers(1, 6)), elements=st.integers(0, 70_000)),
    st.sampled_from(",\t;"),
    st.booleans(),
)
def test_wide_table_equals_matrix_across_blocks(tmp_path_factory, counts, delimiter, is_gzipped):
    path = tmp_path_factory.mktemp("wide") / ("t.csv.gz" if is_gzipped else "t.csv")
    ids = [f"{index:020d}" for index in range(len(counts))]
    pd.DataFrame(counts, ids, ["same"] * counts.shape[1]).to_csv(path, sep=delimiter)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nichelens.data.readers.tables.wide_table.BLOCK_BYTES", 1)
        patch.setattr("nichelens.data.readers.tables.wide_table.MIN_LINES_PER_BLOCK", 8)
        table = read_wide_table(path, lambda header, rows: [0])
    np.testing.assert_array_equal(table.values.toarray(), counts)
    assert list(table.text_columns.iloc[:, 0]) == ids


@QUICK_SETTINGS
@given(st.lists(st.sampled_from(["a", "b", "a #2", "a #3", "a #2 #2"])))
def test_make_names_unique_preserves_prefixes(names):
    unique_names = make_names_unique(pd.Series(names, dtype=object))
    assert unique_names.is_unique
    assert all(unique_name.startswith(name) for unique_name, name in zip(unique_names, names, strict=True))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x;n\n1,234;a\n", [1.234]),
        ("x;y\n1.234;2,5\n", [1234]),
        ('x,y\n"1,234",2.5\n', [1234]),
        ("x;n\n1.234,5;a\n−2;b\nNA;c\n", [1234.5, -2, np.nan]),
        ("x,n\n1.234,a\n1e-3,b\n,c\n", [1.234, 0.001, np.nan]),
    ],
)
def test_decimal_and_thousands_separators_are_parsed(text, expected):
    np.testing.assert_array_equal(parse_numeric_column(read_table(text.encode(), "t.csv"), "x"), expected)


def test_unicode_spaces_and_spreadsheet_errors_are_normalized():
    table = infer_numeric_columns(read_table("a,b\nT\u00a0cell,\uff12\nT cell\0,#DIV/0!\n".encode(), "t.csv"))
    assert list(table["a"]) == ["T cell"] * 2
    np.testing.assert_array_equal(table["b"], [2, np.nan])


def test_numeric_ids_and_na_label_stay_text():
    table = infer_numeric_columns(read_table(b"a,b,c,d\n007,2317032900000100001,NA,1\n8,2,None,2\n", "t.csv"))
    assert table.to_numpy().tolist() == [["007", "2317032900000100001", "NA", 1], ["8", "2", "None", 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"x,y\n", "no rows"),
        (b'x,n\n"1,234",a\n', "decimal mark or a thousands separator"),
        (b"x,n\n1,a\nfive,b\n", "must be numeric, but contains 'five'"),
        (b"x,x\n1,2\n", "two columns named 'x'"),
        (b"x,y,z\n1,2,3\n4,5", "ends in the middle of a row"),
        (b'x,y\n1,"a\n2,b\n', "never closed"),
        (b"x,y\n1,2\n3,4\n5,6\n7,8,9\n", "3 fields, but its header has 2"),
        ("x,y\n1,µ\n".encode("latin-1"), "CSV UTF-8"),
    ],
)
def test_malformed_table_is_rejected_with_reason(content, message):
    with pytest.raises(NichelensError, match=message):
        parse_numeric_column(read_table(content, "t.csv"), "x")


def test_control_pattern_matches_controls_but_not_genes():
    controls = [
        "NegControlProbe_00042",
        "BLANK_0001",
        "Blank-7",
        "NegPrb3",
        "Negative10",
        "SystemControl1",
        "antisense_X",
    ]
    assert all(map(CONTROL_NAME_PATTERN.match, controls))
    assert not any(map(CONTROL_NAME_PATTERN.match, ["NEGR1", "Negr1", "BLNK", "Blank", "NEG"]))


def test_non_numeric_value_in_spot_table_is_reported(library):
    rows = "".join(f"s{spot},0.{spot},0.{9 - spot},0.05\n" for spot in range(1, 9))
    with pytest.raises(NichelensError, match=r"'T' .* must be numeric, but contains 'low'"):
        store_spot_table(
            library.add_dataset(simulate_striped_tissue(50), "t"),
            f"spot,T,B,NK\ns0,low,0.9,0\n{rows}".encode(),
            "t.csv",
        )


def test_gene_limit_applies_to_the_longer_axis_of_a_table(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_GENES", 20)
    cells, genes = [f"cell_{index}" for index in range(4)], [f"Gene{index}" for index in range(21)]
    pd.DataFrame(1, pd.Index(cells, name="cell_id"), genes).to_csv(tmp_path / "counts.csv")
    with pytest.raises(NichelensError, match=r"counts\.csv has 21 genes, and the limit is 20"):
        read_dataset([tmp_path / "counts.csv"], ImportOptions())
