"""The denoising QC report on the Train page, in a browser."""

import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from nichelens.dashboard.framework.cards import Card
from nichelens.dashboard.framework.elements import Statistic
from nichelens.dashboard.pages.train import launching, leakage_cards
from nichelens.dashboard.pages.train.denoise_cards import ReportCards
from nichelens.data.library import Library
from nichelens.models.jobs.records import JobStatus
from tests.browser import run_server
from tests.forms.helpers import create_context, render_url
from tests.resolvi.simulation import TYPE_C, add_and_denoise, simulate_tissue
from tests.resolvi.test_report import run_report


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Return a library with two segmentations of a tissue. "Loose" misassigns more transcripts than "Tight"."""
    library, tissue = Library(tmp_path_factory.mktemp("library")), simulate_tissue(800)
    lineages = np.where(tissue.type_codes == TYPE_C, "C", "not C")
    add_and_denoise(library, tissue.to_imported_dataset({"lineage": lineages}), "Loose")
    add_and_denoise(library, simulate_tissue(800, transcript_std=2).to_imported_dataset(), "Tight")
    return library


@pytest.fixture(scope="module")
def server_url(library):
    with run_server(library) as url:
        yield url


def get_first_trace(session, figure_name):
    return session.read_figure(figure_name)["data"][0]


def test_report_shows_the_stored_metrics_and_any_gene_pair(library, server_url, visit):
    report = run_report(library.dataset("Loose"))
    session = visit(server_url).open_page("train", dataset="Loose")
    true_fraction = report.summary_table.set_index("measure")["after"]["true_share"]
    assert f"{true_fraction:.0%}" in session.get_text(".statistic:has-text('Counts retained')")
    np.testing.assert_allclose(get_first_trace(session, "kept")["x"], report.retention_table["kept_share"], 1e-5)
    assert session.enter_text("x", "gene30").read_figure("two-genes")["layout"]["xaxis"]["title"]["text"] == "Gene30"
    assert "has no gene 'Nonesuch'" in session.enter_text("x", "Nonesuch").get_text()
    assert session.get_plot("cosines").is_visible()


def test_every_score_says_which_direction_is_good(library):
    statistics = render_url(library, "train", dataset="Loose").find_elements(Statistic)
    goals = {statistic.label: statistic.goal for statistic in statistics}
    assert (goals["Leakage removed"], goals["Double positives"]) == ("Higher is better", "Lower is better")
    assert all(goals.values())


def test_similarity_labels_have_space_with_many_types(library):
    dataset, names = library.dataset("Loose"), [f"Type {index}" for index in range(80)]
    table = pd.MultiIndex.from_product([names, names], names=["a", "b"]).to_frame(index=False)
    table["raw"] = table["corrected"] = np.where(table[["a", "b"]].isin(names[-2:]).all(axis=1), 0.9, 0.1)
    report = SimpleNamespace(similarity_table=table)
    card = ReportCards(create_context(library, "train"), dataset, report, "corrected").render_similarity()
    axis = card.plot().layout.yaxis
    assert (card.height - 130) / len(axis.ticktext) > 1.2 * axis.tickfont.size
    assert "Type 79" in axis.ticktext
    assert "most similar of 80 types" in card.caption


@pytest.mark.parametrize(
    ("state", "is_after_fit", "has_card"),
    [("cancelled", True, False), ("failed", False, False), ("failed", True, True)],
)
def test_ended_job_has_card_above_report_only_if_it_failed_since(library, monkeypatch, state, is_after_fit, has_card):
    arguments = SimpleNamespace(task_name="denoise", dataset_id=library.dataset("Loose").id, parameters={})
    job = SimpleNamespace(request=SimpleNamespace(task_arguments=arguments))
    status = JobStatus(state, ended_at=time.time() + 60 if is_after_fit else 1.0)
    monkeypatch.setattr(launching, "list_jobs", lambda _: [(job, status)])
    monkeypatch.setattr(launching, "render_job_card", lambda *_: Card("job", state, None))
    output = render_url(library, "train", dataset="Loose")
    assert "loss" in output.figures
    assert any(card.name == "job" for card in output.find_elements(Card)) == has_card


def get_heatmaps(session, figure_name):
    return {trace["name"]: trace for trace in session.read_figure(figure_name)["data"] if trace.get("coloraxis")}


def test_report_opens_with_the_verdict_and_a_click_selects_a_pair(library, server_url, visit):
    report = run_report(library.dataset("Loose"))
    session = visit(server_url).open_page("train", dataset="Loose")
    assert session.get_text("#fit-report").startswith(report.verdict.headline)
    first_pair, last_pair = report.leakage_table.iloc[0], report.leakage_table.iloc[-1]
    assert session.get_text("#exposure-title") == f"{first_pair.source} markers in {first_pair.target}"

    row, column = map(list(report.own_marker_table["label"]).index, (last_pair.source, last_pair.target))
    heatmaps = get_heatmaps(session, "leakage")
    assert heatmaps["raw"]["coloraxis"] == heatmaps["corrected"]["coloraxis"]
    for layer, heatmap in heatmaps.items():
        assert heatmap["z"][row][column] ** 2 == pytest.approx(last_pair[f"{layer}_rate"])
    session.page.mouse.move(*session.to_page_coordinates("leakage", column, row), steps=3)
    session.page.mouse.click(*session.to_page_coordinates("leakage", column, row))
    assert session.wait_until_idle().get_text("#exposure-title") == f"{last_pair.source} markers in {last_pair.target}"

    session.choose_option("pair", f"{first_pair.source} → {first_pair.target}")
    rows = report.exposure_table.query("source == @first_pair.source and target == @first_pair.target")
    sums = rows.groupby("exposure").agg({"raw_counts": "sum", "corrected_counts": "sum", "total_counts": "first"})
    for trace in session.read_figure("exposure")["data"][:2]:
        expected = 1000 * sums[f"{trace['name'].lower()}_counts"] / sums["total_counts"]
        np.testing.assert_allclose(np.array(trace["y"], float), expected)
    np.testing.assert_allclose(
        get_first_trace(session, "own-markers")["x"], report.own_marker_table["kept_share"].dropna()
    )


def test_two_reports_share_the_colour_scale(library):
    figures = render_url(library, "train", dataset="Loose", beside=library.dataset("Tight").id).figures
    max_rate = run_report(library.dataset("Loose")).leakage_table["raw_rate"].max()
    for name in "leakage-a", "leakage-b":
        assert figures[name].plot().layout.coloraxis.cmax ** 2 == pytest.approx(max_rate)


def test_heatmap_of_many_types_includes_the_selected_pair(library, monkeypatch):
    monkeypatch.setattr(leakage_cards, "MAX_DISPLAYED_TYPES", 1)
    pair = run_report(library.dataset("Loose")).leakage_table.iloc[-1]
    figures = render_url(library, "train", dataset="Loose", pair=f"{pair.source} → {pair.target}").figures
    layout = figures["leakage"].plot().layout
    assert (layout.yaxis.ticktext, layout.xaxis.ticktext) == ((pair.source,), (pair.target,))


def test_report_has_no_save_button(server_url, visit):
    assert visit(server_url).open_page("train", dataset="Tight").get_text("#state") == "Pin"


def test_two_segmentations_are_compared_with_the_same_markers(server_url, visit):
    session = visit(server_url).open_page("train", dataset="Loose").choose_option("beside", "Tight")
    loose_true_fraction = np.mean(get_first_trace(session, "types-a")["x"])
    assert np.mean(get_first_trace(session, "types-b")["x"]) > loose_true_fraction + 0.05
    assert get_first_trace(session, "kept-a")["hovertext"] == get_first_trace(session, "kept-b")["hovertext"]
    session.open_page("train", dataset="Loose", types="lineage").choose_option("beside", "Tight")
    markers = get_first_trace(session, "kept-a")["hovertext"]
    assert "Gene6 (C)" in markers
    assert get_first_trace(session, "kept-b")["hovertext"] == markers
