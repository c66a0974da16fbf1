"""The imputation recovers planted expression, and its validation neither leaks nor flatters."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse

from nichelens.data.export.imputed_expression import build_imputed_expression
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.alignment.aligned_cells import align_cells
from nichelens.models.alignment.datasets import load_dataset_pair
from nichelens.models.imputation import validation
from nichelens.models.imputation.output import ImputeOutput
from nichelens.models.imputation.regression import solve_non_negative
from nichelens.models.imputation.target_genes import name_target_genes
from nichelens.models.running import run
from nichelens.models.tasks.impute import Impute
from tests.builders import build_imported_dataset
from tests.imputation.simulation import MARKER_GENES, N_TYPES, PANEL_GENES, TARGET_GENES, simulate_pair


def impute_pair(library, query, reference):
    library.add_dataset(reference, "Reference")
    return ImputeOutput.from_result(run(Impute(reference="Reference"), library.add_dataset(query, "Tissue")))


def test_imputed_values_follow_the_planted_rates(tissue, pair):
    imputed = build_imputed_expression(tissue, TARGET_GENES).reset_index(drop=True)
    rates, is_known = pd.DataFrame(pair.target_rates, columns=TARGET_GENES), pair.type_codes < N_TYPES - 1
    genes = [*MARKER_GENES, "Gradient"]
    assert imputed.loc[is_known, genes].corrwith(rates[genes]).min() > 0.85
    assert (imputed["Silent"][1:] == 0).all()
    assert imputed.iloc[0].isna().all(), "the first cell has no counts"


def test_values_are_on_the_log_normalized_scale_of_the_reference(tissue, pair):
    counts = pair.reference.values.toarray()
    library_sizes = counts.sum(axis=1)
    expected = np.log1p(counts[:, len(PANEL_GENES)] / library_sizes * np.median(library_sizes))
    imputed = build_imputed_expression(tissue, "Marker0")["Marker0"]
    is_type = counts[:, :10].sum(axis=1) > 20
    assert imputed[pair.type_codes == 0].mean() == pytest.approx(expected[is_type].mean(), rel=0.15)
    # Types are intermixed, so spatial averaging must not give a cell its neighbours' markers.
    assert imputed[pair.type_codes == 1].mean() < 0.15 * expected[is_type].mean()


def test_expected_r_predicts_the_correlation_with_a_measurement(tissue, pair):
    imputed = build_imputed_expression(tissue, TARGET_GENES[:-1]).reset_index(drop=True)
    library_sizes = (pair.query.values.sum(axis=1) + pair.target_counts.sum(axis=1))[:, None]
    measured = pd.DataFrame(
        np.log1p(pair.target_counts / library_sizes * np.median(library_sizes)), columns=TARGET_GENES
    )
    expected_r = tissue.get_imputed_genes().genes.set_index("name")["expected_r"]
    assert (expected_r - imputed.corrwith(measured)).abs().mean() < 0.1
    assert expected_r[MARKER_GENES].min() > 0.6 > expected_r["Weak"]
    assert expected_r["Silent"] == 0


def test_type_that_the_reference_lacks_is_flagged(tissue, pair):
    is_flagged, is_absent = tissue.get_imputed_genes().is_novel, pair.type_codes == N_TYPES - 1
    assert is_flagged[is_absent].mean() > 0.9
    assert is_flagged[~is_absent].mean() < 0.03
    agreement = tissue.get_column("imputation_agreement").numeric_values
    assert np.nanmean(agreement[is_absent]) < np.nanmean(agreement[~is_absent]) - 0.3


def test_hidden_genes_have_no_influence_on_their_fold(library, pair):
    reference_dataset, columns, rows = (
        library.add_dataset(pair.reference, "Reference"),
        np.arange(5, 15),
        np.arange(900),
    )
    shuffled_counts = pair.query.values.toarray()
    shuffled_counts[1:, columns] = np.random.default_rng(0).permutation(shuffled_counts[1:, columns]) * 3
    features = []
    for name, imported in ("a", pair.query), ("b", replace(pair.query, values=sparse.csr_array(shuffled_counts))):
        rng, dataset = np.random.default_rng(0), library.add_dataset(imported, name)
        reference, query = align_cells(*load_dataset_pair(reference_dataset, dataset, rng), rng)
        _, fold_query, _ = validation.hide_genes(reference, query, rows, columns, np.random.default_rng(1))
        features.append(fold_query.compute_features(slice(None)))
    np.testing.assert_array_equal(*features)


def test_unrelated_reference_gives_low_expected_r_and_a_warning(library, pair):
    counts = np.random.default_rng(0).permutation(pair.query.values.toarray(), axis=1)
    output = impute_pair(library, replace(pair.query, values=sparse.csr_array(counts)), pair.reference)
    assert output.gene_table["expected_r"].max() < 0.2
    assert output.notes[0] == output.agreement.describe()


def test_large_tissue_is_validated_on_patches(library, pair, monkeypatch):
    monkeypatch.setattr(validation, "MAX_VALIDATION_CELLS", 400)
    monkeypatch.setattr(validation, "PATCH_CELLS", 50)
    output = impute_pair(library, pair.query, pair.reference)
    assert 200 < len(output.validation_cells) <= 400
    counts = pair.query.values.toarray()[1:]
    measured = np.log1p(counts / counts.sum(axis=1, keepdims=True) * np.median(counts.sum(axis=1)))
    table = output.validation_table
    measured = pd.DataFrame(measured[output.validation_cells - 1], columns=PANEL_GENES)[table["gene"]]
    imputed = pd.DataFrame(output.validation_values.T, columns=table["gene"], dtype=float)
    np.testing.assert_allclose(table["cell_r"], imputed.corrwith(measured).fillna(0), atol=0.01)


def test_dissociated_query_is_imputed_without_maps(library):
    pair = simulate_pair(300, spatial=False)
    output = impute_pair(library, pair.query, pair.reference)
    assert output.spatial_fraction == 0
    assert output.validation_table["map_r"].isna().all()
    assert output.validation_table["cell_r"].median() > 0.5


@pytest.mark.parametrize("seed", range(3))
def test_non_negative_solver_agrees_with_scipy(seed):
    rng = np.random.default_rng(seed)
    design, targets = rng.normal(size=(80, 12)), rng.normal(size=(80, 4))
    expected = np.column_stack([optimize.nnls(design, target)[0] for target in targets.T])
    np.testing.assert_allclose(solve_non_negative(design.T @ design, design.T @ targets), expected, atol=1e-4)


def test_genes_with_only_an_id_are_named_by_symbol():
    names = ["ENSMUSG00000070880.9", "ENSMUSG99999999999", "Actb"]
    genes = name_target_genes(pd.DataFrame({"name": names, "symbol": names, "id": ""}))
    assert genes["name"].tolist() == ["Gad1", *names[1:]]
    assert genes["id"].tolist() == [names[0], "", ""]


def test_unusable_references_are_refused_with_the_cause(library, pair):
    tissue, counts = library.add_dataset(pair.query, "Tissue"), pair.reference.values.toarray()
    references = {
        "nothing to impute": build_imported_dataset(counts[:, :40], genes=PANEL_GENES[:40]),
        "share 0 measured genes": build_imported_dataset(counts),
        "scaled values": build_imported_dataset(counts - 0.5, genes=PANEL_GENES + TARGET_GENES, is_counts=False),
    }
    for index, (message, imported) in enumerate(references.items()):
        with pytest.raises(NichelensError, match=message):
            run(Impute(reference=library.add_dataset(imported, f"r{index}").name), tissue)
    with pytest.raises(NichelensError, match="Tissue itself"):
        run(Impute(reference="Tissue"), tissue)
