"""A table, its filters, its search box, its sort order and its CSV download agree."""

import io

import numpy as np
import pandas as pd
import pytest

from nichelens.dashboard.components.builder import build_components
from nichelens.dashboard.framework.cards import TableSpec
from nichelens.dashboard.framework.table_rows import search_rows, sort_rows
from nichelens.dashboard.shell.downloads import download_table
from tests.forms.helpers import create_context, delay_responses, download_csv, get_row_data, read_column, render_url


def test_search_text_is_retained_when_another_control_changes(server, visit):
    session = visit(server[0]).open_page("genes")
    session.get_control("search-markers").press_sequentially("ene2", delay=120)
    session.wait_until_idle().choose_option("type", "Type 1")
    assert session.get_control("search-markers").input_value() == "ene2"
    assert set(read_column(session, "markers", "gene")) == {"Gene2", *(f"Gene2{digit}" for digit in range(10))}
    session.get_control("search-markers").clear()
    assert len(read_column(session.wait_until_idle(), "markers", "gene")) == 30


def test_csv_has_rows_of_grid_in_same_order(server, visit):
    session = visit(server[0]).open_page("genes", type="Type 1")
    for _ in range(2):
        session.page.click("#markers-panel .ag-header-cell[col-id='share']")
        session.wait_until_idle()
    delay_responses(session).get_control("search-markers").fill("gene1")
    rows = download_csv(session)
    assert (set(rows["label"]), len(rows)) == ({"Type 1"}, 11)
    assert rows["share"].is_monotonic_decreasing
    assert rows["gene"].tolist() == read_column(session, "markers", "gene")


def test_filter_popups_write_url_and_restore_it(server, visit):
    session = visit(server[0]).open_page("genes")
    popup = session.page.locator(".column-filter")

    def open_popup(column):
        session.wait_until_idle().page.click(f"#markers-panel [col-id='{column}'] .ag-header-cell-filter-button")

    open_popup("log2_fold_change")
    popup.get_by_label("Value", exact=True).first.fill("2")
    popup.get_by_text("Apply").click()
    open_popup("label")
    for label in ("All", "Type 1"):
        popup.get_by_label(label).click()
    popup.get_by_text("Apply").click()
    session.wait_until_idle().page.reload()
    genes = read_column(session, "markers", "gene")
    assert set(genes) == {f"Gene{index}" for index in range(5, 10)}
    assert download_csv(session)["gene"].tolist() == genes
    open_popup("log2_fold_change")
    assert popup.get_by_label("Value", exact=True).first.input_value() == "2"
    popup.get_by_text("Clear").click()
    assert len(read_column(session.wait_until_idle(), "markers", "gene")) == 30
    assert "filter-markers" not in session.click_button("Cell type = Type 1").query


def test_filters_cover_rows_beyond_max_rows_and_report_invalid_ones(library):
    rows = pd.DataFrame({"gene": [f"G{index}" for index in range(100)], "rank": np.arange(100.0)})
    context = create_context(library, "genes", **{"filter-genes": ["98 < rank <= 99", "score > 1", "gene"]})
    _, grid, chips, caption = build_components(TableSpec("genes", "Genes", rows, max_rows=2), context).children
    assert [row["gene"] for row in get_row_data(grid)] == ["G99"]
    labels = [getattr(chip, "aria-label") for chip in chips.children]
    assert labels == ["Rank > 98", "Rank ≤ 99", "Not applied: score > 1", "Not applied: gene"]
    assert caption.children == "1 of 100 rows matches the filters."


@pytest.mark.parametrize(
    ("page", "table_name", "query", "expected"),
    [
        ("genes", "markers", {"type": "Type 1"}, "stripes_Markers_Type-1.csv"),
        ("genes", "markers", {"filter-markers": "q_value < 0.05"}, "stripes_Markers_all-types_filtered.csv"),
        (
            "genes",
            "genes",
            {"tab": "de", "group": "Type 1", "reference": "Type 2"},
            "stripes_Differential-expression_Type-1_vs-Type-2.csv",
        ),
        ("niches", "niche-factors", {"anchor": "Type 3"}, "stripes_Niche-factors_Weights_around-Type-3.csv"),
    ],
)
def test_download_is_named_after_its_content(server, page, table_name, query, expected):
    library = server[1].library
    output = render_url(library, page, **query)
    file_name, text = download_table(create_context(library, page, **query), table_name).download
    assert file_name == expected
    assert len(pd.read_csv(io.StringIO(text))) == len(output.tables[table_name].select_rows(output.url_state))


def test_sort_indicator_follows_back_button(server, visit):
    session = visit(server[0]).open_page("genes")
    header = session.page.locator("#markers-panel .ag-header-cell[col-id='gene']")
    header.click()
    assert session.wait_until_idle().query["sort-markers"] == "gene:asc"
    assert header.get_attribute("aria-sort") == "ascending"
    session.page.go_back()
    session.wait_until_idle()
    assert header.get_attribute("aria-sort") == "none"


def test_row_can_be_clicked_again_after_typing_another_gene(server, visit):
    session = visit(server[0]).open_page("genes", **{"search-markers": "Gene27"})
    row = session.page.locator("#markers-panel .ag-row").first
    row.click()
    session.wait_until_idle().enter_text("gene", "Gene3")
    row.click()
    assert session.wait_until_idle().get_text("#violins-title") == "Gene27 by group"
    expected_texts = {
        "number": {-1234567: "−1,234,567", 999.4: "999", 0.1236: "0.124", 2: "2"},
        "fraction": {0.0123: "1.2%", 0.987: "99%"},
        "p-value": {0: "<1e-300", 3.14e-7: "3.1e-7", 0.05: "0.050"},
    }
    for name, texts in expected_texts.items():
        script = "([name, values]) => values.map(NUMBER_FORMATTERS[name])"
        assert session.page.evaluate(script, [name, list(texts)]) == list(texts.values())


@pytest.mark.parametrize(
    ("query", "expected"), [({"search-genes": "g99"}, ["G99"]), ({"sort-genes": "rank:desc"}, ["G99", "G98"])]
)
def test_search_and_sort_cover_rows_beyond_max_rows(library, query, expected):
    rows = pd.DataFrame({"gene": [f"G{index}" for index in range(100)], "rank": np.arange(100.0)})
    context, table = create_context(library, "genes", **query), TableSpec("genes", "Genes", rows, max_rows=2)
    grid = build_components(table, context).children[1]
    assert [row["gene"] for row in get_row_data(grid)] == expected
    assert len(table.select_rows(context.url_state)) == (100 if "sort-genes" in query else 1)


@pytest.mark.parametrize("query", ["a", "A b", "(", "a.", "1", "nan", "b  B c"])
def test_search_matches_row_by_row_implementation(query):
    rng = np.random.default_rng(0)
    names = np.array(["Ab", "b(c)", "a.1", "C", None], object)
    rows = pd.DataFrame(
        {"x": rng.choice(names, 80), "y": pd.Categorical(rng.choice(names, 80)), "n": rng.integers(20, size=80)}
    )
    texts = [" ".join(str(value).lower() for value in row if pd.notna(value)) for row in rows.to_numpy()]
    expected = [index for index, text in enumerate(texts) if all(term in text for term in query.lower().split())]
    assert search_rows(rows.assign(p=0.1), ["x", "y", "n", "p"], query).index.tolist() == expected


def test_sort_ignores_case_and_puts_missing_values_last():
    rows = pd.DataFrame({"gene": pd.Categorical(["mt-Co1", None, "Actb", "Zic1"], ["Zic1", "mt-Co1", "Actb"])})
    assert sort_rows(rows, {"gene": "desc"}).index.tolist() == [3, 0, 2, 1]


def test_grid_retains_all_integer_digits_of_large_float(library):
    table = TableSpec("counts", "Counts", pd.DataFrame({"observed": [1234567.4, 0.123456, np.nan]}))
    grid = build_components(table, create_context(library, "genes")).children[1]
    assert [row["observed"] for row in get_row_data(grid)] == [1234567, 0.1235, None]
