"""Tests of the pseudobulk differential expression task on simulated studies."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from nichelens.data.core.outputs import Output, array_field
from nichelens.models.running import run
from nichelens.models.tasks.compare_expression import ChangedGenes, CompareExpression
from tests.builders import reorder_by_gene, store_current_result
from tests.compare.studies import CHANGED_GENES, N_CHANGED_GENES, add_counts, get_significant_rows, simulate_study


@dataclass(frozen=True, kw_only=True)
class CorrectedLayerOutput(Output):
    """The part of `LayersOutput` that supplies the corrected layer."""

    values: np.ndarray = array_field("corrected")
    values_by_gene: np.ndarray = array_field("corrected_by_gene")


def test_expression_detects_the_changed_genes(study_dataset):
    significant_rows = get_significant_rows(CompareExpression(), study_dataset)
    true_positives = significant_rows[
        (significant_rows["label"] == "Astro") & significant_rows["gene"].isin(CHANGED_GENES)
    ]
    assert len(true_positives) == N_CHANGED_GENES >= len(significant_rows) - 2
    assert true_positives["log2_fold_change"].mean() == pytest.approx(np.log2(3), abs=0.2)


@pytest.mark.parametrize("options", [{"covariates": ("litter",)}, {"pair_by": "litter"}])
def test_adjusting_for_litter_recovers_masked_effects(library, options):
    imported = simulate_study(animal_columns={"litter": "abcdabcd"})
    counts = imported.values.toarray().astype(float)
    counts[:, :N_CHANGED_GENES] *= 4.0 ** imported.columns["litter"].cat.codes.to_numpy()[:, None]
    dataset = library.add_dataset(replace(imported, values=sparse.csr_array(counts)), "litters")
    assert len(get_significant_rows(CompareExpression(cell_type="Astro"), dataset)) < N_CHANGED_GENES / 2
    adjusted_rows = get_significant_rows(CompareExpression(cell_type="Astro", **options), dataset)
    assert set(adjusted_rows["gene"]) >= set(CHANGED_GENES)


def test_gene_missing_from_a_panel_is_treated_as_unmeasured(library):
    imported = simulate_study(has_effects=False)
    # The treated animals lack Gene50, and one of them also lacks Gene51.
    gene_panel_masks = np.ones((3, 60), bool)
    gene_panel_masks[1:, 50], gene_panel_masks[2, 51] = False, False
    panel_indices = np.array(imported.columns["condition"] == "treated", int) + np.array(
        imported.columns["animal"] == "m7"
    )
    counts = sparse.csr_array(imported.values.toarray() * gene_panel_masks[panel_indices].astype(float))
    imported = replace(imported, values=counts, gene_panel_masks=gene_panel_masks, cell_panel_indices=panel_indices)
    table = (
        run(CompareExpression(cell_type="Neuron"), library.add_dataset(imported, "panels")).table().set_index("gene")
    )
    assert table.loc["Gene50", ["log2_fold_change", "p_value"]].isna().all()
    assert table.loc["Gene51", "n_replicates"] == 7
    assert table.loc["Gene51", "q_value"] > 0.05


def test_change_removed_by_correction_is_flagged_as_spillover(library):
    clean_study = simulate_study()
    is_contaminated = (clean_study.columns["cell_type"] == "Astro") & (clean_study.columns["condition"] == "treated")
    dataset = library.add_dataset(add_counts(clean_study, is_contaminated, 40, 4), "contaminated")
    raw_counts = dataset.sparse_layer().by_cell.tocoo()
    corrected_values = clean_study.values.toarray()[raw_counts.row, raw_counts.col].astype(np.float32)
    output = CorrectedLayerOutput(values=corrected_values, values_by_gene=reorder_by_gene(dataset, corrected_values))
    dataset = store_current_result(dataset, "denoise", output)

    result = run(CompareExpression(cell_type="Astro"), dataset)
    significant_rows = result.table().query("q_value < 0.05").set_index("gene")
    assert significant_rows.index[significant_rows["probable_spill_over"]].tolist() == ["Gene40"]
    assert abs(significant_rows.loc["Gene40", "corrected_log2_fold_change"]) < 0.5
    changed_genes = get_significant_rows(ChangedGenes(comparison=result.key, cell_type="Astro"), dataset)
    assert set(changed_genes["gene"]) == set(significant_rows.index) - {"Gene40"}


@pytest.mark.parametrize("is_spatial", [True, False])
def test_marker_of_another_type_is_flagged_as_spillover_only_in_spatial_data(library, is_spatial):
    imported = simulate_study(is_spatial=is_spatial)
    dataset = library.add_dataset(add_counts(imported, imported.columns["cell_type"] == "Neuron", 0, 100), "study")
    task = ChangedGenes(comparison=run(CompareExpression(), dataset).key, cell_type="Astro")
    assert ("Gene0" in set(get_significant_rows(task, dataset)["gene"])) != is_spatial


def test_non_count_values_use_the_linear_model(library):
    imported = simulate_study()
    dataset = library.add_dataset(replace(imported, values=imported.values * 0.37, is_counts=False), "intensities")
    result = run(CompareExpression(cell_type="Astro"), dataset)
    assert set(result.table()["gene"][:N_CHANGED_GENES]) == set(CHANGED_GENES)
    assert "not counts" in result.notes[0]


@pytest.mark.parametrize(("scale", "base"), [("log", np.e), ("log2", 2), ("log10", 10)])
def test_log_values_give_fold_changes_of_linear_values(library, scale, base):
    imported = simulate_study()
    log_values = imported.values.log1p() / np.log(base)
    dataset = library.add_dataset(replace(imported, values=log_values, is_counts=False, stated_scale=scale), "logged")
    table = run(CompareExpression(cell_type="Astro"), dataset).table().set_index("gene")
    assert table.loc[CHANGED_GENES, "log2_fold_change"].mean() == pytest.approx(np.log2(3), abs=0.2)


def test_scaled_values_give_differences_with_a_note(library):
    imported = simulate_study()
    z_scores = stats.zscore(imported.values.toarray())
    dataset = library.add_dataset(replace(imported, values=sparse.csr_array(z_scores), is_counts=False), "scaled")
    result = run(CompareExpression(cell_type="Astro"), dataset)
    top_row, astrocytes = result.table().iloc[0], imported.columns.query("cell_type == 'Astro'")
    gene_values = pd.Series(z_scores[:, dataset.get_gene_index(top_row["gene"])])
    means = gene_values.groupby(astrocytes["animal"], observed=True).mean()
    assert top_row["log2_fold_change"] == pytest.approx(means[4:].mean() - means[:4].mean(), abs=1e-4)
    assert "differences between means, not fold changes" in result.notes[0]
