"""The marker selection and the metrics of the denoising QC report."""

import tracemalloc

import numpy as np
import pytest

from nichelens.data.runtime.errors import NichelensError
from nichelens.models.metrics.marker_specificity import MarkerSet, select_enriched_markers
from nichelens.models.running import run
from nichelens.models.tasks.denoise_report import DenoiseReport, DenoiseReportOutput
from tests.builders import build_imported_dataset
from tests.resolvi.simulation import CELL_TYPES, TYPE_C, get_corrected_counts


def run_report(dataset, **options):
    return DenoiseReportOutput.from_result(run(DenoiseReport(**options), dataset))


def test_report_selects_markers_and_measures_removal_and_retention(denoised_dataset, tissue):
    report = run_report(denoised_dataset)
    markers, summary = report.retention_table.set_index("gene"), report.summary_table.set_index("measure")
    assert list(markers["type"][[f"Gene{gene_index}" for gene_index in range(12)]]) == list("AAABBBCCCDDD")
    assert summary["after"]["exclusive_pairs"] < summary["before"]["exclusive_pairs"] / 4
    assert summary["after"]["coexpressed_pairs"] >= summary["before"]["coexpressed_pairs"]
    assert summary["after"]["batch_mixing"] > summary["before"]["batch_mixing"]

    is_type_c = tissue.type_codes == TYPE_C
    raw_counts, corrected_counts = tissue.counts[is_type_c], get_corrected_counts(denoised_dataset)[is_type_c]
    assert markers["kept_share"]["Gene6"] == pytest.approx(corrected_counts[:, 6].sum() / raw_counts[:, 6].sum(), 1e-3)
    true_fractions = report.type_table.set_index("label")["true_share"]
    assert true_fractions["C"] == pytest.approx(corrected_counts.sum() / raw_counts.sum(), 1e-3)
    raw_rates = report.bin_table.query("kind == 'exclusive'")["raw"]
    assert raw_rates.iloc[0] > 3 * raw_rates.iloc[-1]


def test_report_uses_a_marker_list(denoised_dataset, tissue):
    report = run_report(denoised_dataset, markers=("First: Gene6, gene7", "Second: Gene9"))
    assert list(report.pair_table["kind"]) == ["exclusive", "exclusive", "co-expressed"]
    fractions = tissue.counts / tissue.counts.sum(axis=1, keepdims=True)
    first_scores, second_scores = fractions[:, 6:8].sum(axis=1), fractions[:, 9]
    expected = first_scores @ second_scores / np.linalg.norm(first_scores) / np.linalg.norm(second_scores)
    similarity = report.similarity_table.set_index(["a", "b"]).loc["First", "Second"]
    assert similarity["raw"] == pytest.approx(expected, abs=0.005)
    assert similarity["corrected"] < similarity["raw"] / 4


@pytest.mark.parametrize(
    ("markers", "message"), [("Gene6", "a type, a colon"), ("A: Gene1, B: Gene1", "twice"), ("A: Gene1", "two cell")]
)
def test_invalid_marker_list_is_rejected(denoised_dataset, markers, message):
    with pytest.raises(NichelensError, match=message):
        run_report(denoised_dataset, markers=(markers,))


def test_markers_of_300_types_are_bounded_in_number_and_memory():
    n_types, n_genes = 300, 5000
    mean_expression = np.full((n_types, n_genes), 0.01)
    mean_expression[np.arange(n_genes) % n_types, np.arange(n_genes)] = 5
    tracemalloc.start()
    gene_indices = select_enriched_markers(mean_expression, np.minimum(mean_expression, 1))
    markers = MarkerSet.from_genes_by_type(
        dict(zip(map(str, range(n_types)), gene_indices, strict=True)), mean_expression
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 6 * mean_expression.nbytes
    np.testing.assert_array_equal(markers.gene_indices % n_types, np.repeat(np.arange(n_types), 2))
    assert markers.is_coexpressed.sum() == n_types


def test_report_selects_markers_from_dissociated_cells(denoised_dataset, tissue):
    imported = build_imported_dataset(tissue.true_counts, None, {"kind": CELL_TYPES[tissue.type_codes]}, label="kind")
    denoised_dataset.library.add_dataset(imported, "dissociated")
    markers = run_report(denoised_dataset, markers_from="dissociated").retention_table
    markers_by_type = markers.groupby("type")["gene"].agg(set)
    assert markers_by_type["C"] >= {"Gene6", "Gene7", "Gene8"}
    assert markers_by_type["D"] == {"Gene9", "Gene10", "Gene11"}
    assert not set(markers["gene"]) & {f"Gene{gene_index}" for gene_index in range(6)}  # type AB also expresses these
