"""Gene set enrichment, against Fisher's exact test, planted sets and null data."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nichelens.data.editing.settings import change_scale
from nichelens.data.editing.transactions import Proposal, commit_edit
from nichelens.data.editing.undo import propose_undo
from nichelens.data.resources.store import ResourceStore
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.expression.enrichment import find_enriched_sets
from nichelens.models.running import run
from nichelens.models.tasks.differential import Differential, Markers
from nichelens.models.tasks.enrichment import Enrichment, EnrichmentOutput
from tests.builders import build_imported_dataset, simulate_striped_tissue


def format_symbols(*gene_indices):
    """Return upper-case symbols, as a human collection spells the simulated mouse-style names."""
    return [f"GENE{index}" for index in gene_indices]


@pytest.fixture
def dataset(library):
    """Return a striped tissue, in a library that has a gene set for each type's markers."""
    gene_sets = {f"Programme {code}": format_symbols(*range(5 * code, 5 * code + 5)) for code in range(4)}
    gene_sets["Programme 1, in part"] = format_symbols(5, 6, 7, 8, 25)
    gene_sets["Housekeeping"] = format_symbols(*range(20, 30), *range(100, 400))
    ResourceStore(library).add_gene_sets("programmes", gene_sets)
    return library.add_dataset(simulate_striped_tissue(), "stripes")


def test_planted_set_ranks_first_and_represents_its_redundant_set(dataset):
    result = run(Enrichment(group=("Type 1",), direction="up"), dataset)
    assert result.record["tables"] == ["gene_sets", "all"]
    output = EnrichmentOutput.from_result(result)
    (row,) = output.collapsed_table.to_dict("records")
    assert (row["gene_set"], row["n_hits"], row["n_similar"]) == ("Programme 1", 5, 1)
    assert row["p_value"] == pytest.approx(stats.fisher_exact([[5, 0], [0, 25]], alternative="greater").pvalue)
    assert row["q_value"] == pytest.approx(6 * row["p_value"])
    assert list(output.full_table["representative"]) == ["Programme 1"] * 2
    assert "100% of those" in output.notes[0]
    assert "looks human and the dataset mouse" in output.notes[1]


def test_saved_enrichment_is_invalidated_with_the_inputs_of_its_unsaved_comparison(library, dataset):
    result = run(Enrichment(group=("Type 1",)), dataset, replace_current=False)
    library.make_current(dataset, result)
    rescaled_dataset = commit_edit(dataset, lambda latest: Proposal(change_scale(latest, "linear")))
    assert rescaled_dataset.manifest.current_results == {}
    assert commit_edit(rescaled_dataset, propose_undo).manifest.current_results == {"enrichment": result.key}


def test_stored_comparison_is_tested_in_both_directions(dataset):
    comparison = run(Differential(group=("Type 1",), reference=("Type 3",)), dataset)
    top_rows = run(Enrichment(result=comparison.key), dataset).table()[["direction", "gene_set"]].head(2)
    assert top_rows.to_numpy().tolist() == [["up", "Programme 1"], ["down", "Programme 3"]]


def test_stored_result_with_several_rows_per_gene_raises(dataset):
    with pytest.raises(NichelensError, match="one row per gene"):
        run(Enrichment(result=run(Markers(), dataset).key), dataset)


def test_collection_with_few_matching_genes_raises(library, dataset):
    symbols = [*format_symbols(5, 6, 7), *(f"FBgn{number}" for number in range(200))]
    ResourceStore(library).add_gene_sets("fly", {"Set": symbols})
    with pytest.raises(NichelensError, match="has 3 of the 30 tested genes"):
        run(Enrichment(group=("Type 1",), resource="fly"), dataset)


def test_empty_gene_list_raises(dataset):
    with pytest.raises(NichelensError, match="No gene is up"):
        run(Enrichment(label="sample", group=("s0",)), dataset)


def test_p_values_are_calibrated_and_match_fisher_exact_within_the_background():
    rng = np.random.default_rng(0)
    background_mask = np.arange(4000) < 1500
    hit_mask = background_mask & (rng.random(4000) < 0.15)
    # The sets favour the background genes, which a genome-wide background would report as enrichment.
    gene_sets = {f"set {index}": rng.choice(2000, rng.integers(20, 200), replace=False) for index in range(1500)}
    table = find_enriched_sets(gene_sets, hit_mask, background_mask, min_set_size=3, max_set_size=500)
    assert 0.02 < (table["p_value"] < 0.05).sum() / len(gene_sets) < 0.055
    assert (table["p_value"] < 0.005).sum() / len(gene_sets) < 0.0075
    for row in table.head(5).itertuples():
        is_member = np.isin(np.arange(4000), gene_sets[row.gene_set])[background_mask]
        counts = stats.contingency.crosstab(is_member, hit_mask[background_mask]).count
        assert row.p_value == pytest.approx(stats.fisher_exact(counts, alternative="greater").pvalue)


def test_gene_with_discordant_score_and_fold_change_is_in_neither_list(library):
    # Genes 0-4 are low in all of the group and very high in a tenth of the reference. Genes 5-9 are downregulated.
    rates, is_in_group = np.full((1000, 60), 20.0), np.arange(1000) < 500
    rates[:, :5] = np.where(is_in_group, 2, 60 * (np.arange(1000) % 10 == 0))[:, None]
    rates[is_in_group, 5:10] = 5
    counts, columns = np.random.default_rng(0).poisson(rates), {"kind": pd.Categorical(np.where(is_in_group, "a", "b"))}
    dataset = library.add_dataset(build_imported_dataset(counts, None, columns, label="kind"), "discordant")
    gene_sets = {"Discordant": format_symbols(*range(5)), "Downregulated": format_symbols(*range(5, 10))}
    ResourceStore(library).add_gene_sets("sets", gene_sets)
    discordant_gene = run(Differential(group=("a",)), dataset).table().set_index("gene").loc["Gene0"]
    assert discordant_gene["log2_fold_change"] < -1 < 5 < discordant_gene["score"]
    output = EnrichmentOutput.from_result(run(Enrichment(group=("a",)), dataset))
    assert list(output.full_table["gene_set"]) == ["Downregulated"]
