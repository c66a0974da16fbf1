"""Gene matching between datasets, and species inference."""

import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from nichelens.data.core.gene_matching import infer_species, match_genes

SYMBOL_LISTS = st.lists(st.sampled_from(["a", "A", "b", "B", "c", "d", ""]), min_size=1, max_size=8)


def build_gene_table(symbols, ids=None):
    return pd.DataFrame({"symbol": symbols, "id": ids or [""] * len(symbols)})


def test_genes_match_by_id_then_symbol_then_case_insensitive_symbol():
    first_table = build_gene_table(["Sept4", "Actb", "cd4", "Cd99", "Cd99", "Ab", "AB", ""], ["ENSMUSG01.3"] + [""] * 7)
    second_table = build_gene_table(
        ["CD4", "Cd99", "Actb", "Septin4", "ab", "Sept4", ""], ["", "", "", "ENSMUSG01.7", "", "", ""]
    )
    match = match_genes(first_table, second_table)
    assert (list(match.first_indices), list(match.second_indices)) == ([0, 1, 2], [3, 2, 0])
    assert list(match.counts_by_rule.values()) == [1, 1, 1, 0]


def test_id_in_symbol_column_matches_versioned_id():
    assert len(match_genes(build_gene_table(["ENSG07"]), build_gene_table(["TP53"], ["ENSG07.2"]))) == 1


def test_bare_ids_match_bare_symbols():
    ids = build_gene_table(["ENSMUSG00000070880.11", "ENSMUSG99999999999", "ENSG00000141510", "FBgn0000606"])
    match = match_genes(ids, build_gene_table(["eve", "TP53", "Actb", "Gad1"]))
    assert (list(match.first_indices), list(match.second_indices)) == ([0, 2, 3], [3, 1, 0])
    assert match.describe_rules() == "3 by the symbol of an id"


def test_species_is_inferred_from_ids_then_capitalization():
    assert infer_species(build_gene_table(["ACTB", "CD4"])) == "human"
    assert infer_species(build_gene_table(["Actb", "Cd4"])) == "mouse"
    assert infer_species(build_gene_table(["Actb", "Cd4"], ["ENSRNOG1", "ENSRNOG2"])) == "rat"
    assert infer_species(build_gene_table(["eve", "ftz"])) is None


@settings(max_examples=20, deadline=None, derandomize=True)
@given(SYMBOL_LISTS, SYMBOL_LISTS)
def test_matching_is_symmetric_and_one_to_one(first_symbols, second_symbols):
    first_table, second_table = build_gene_table(first_symbols), build_gene_table(second_symbols)
    forward_match, backward_match = match_genes(first_table, second_table), match_genes(second_table, first_table)
    index_pairs = set(zip(forward_match.first_indices, forward_match.second_indices, strict=True))
    assert index_pairs == set(zip(backward_match.second_indices, backward_match.first_indices, strict=True))
    assert len(set(forward_match.first_indices)) == len(set(forward_match.second_indices)) == len(forward_match)
    for first_index, second_index in index_pairs:
        assert first_symbols[first_index].lower() == second_symbols[second_index].lower() != ""
