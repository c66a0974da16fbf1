"""Match the genes of two gene tables by id and symbol, and infer a gene table's species."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.gene_symbols import STABLE_ID_PATTERN, resolve_symbols

SPECIES_BY_ID_PREFIX = {"ENSG": "human", "ENSMUSG": "mouse", "ENSRNOG": "rat", "ENSDARG": "zebrafish", "FBgn": "fly"}
CASE_INSENSITIVE_RULE = "symbol in another letter case"
MIN_CONVENTION_FRACTION = 0.8  # the fraction of symbols that must follow a species' capitalization


@dataclass(frozen=True, eq=False)
class GeneMatch:
    """A one-to-one match between two gene tables.

    Attributes
    ----------
    first_indices, second_indices
        The row of each matched gene in the two tables, sorted by the first.
    counts_by_rule
        The number of genes that each of `MATCH_RULES` matched.
    """

    first_indices: np.ndarray
    second_indices: np.ndarray
    counts_by_rule: dict[str, int]

    def __len__(self) -> int:
        return len(self.first_indices)

    def describe_rules(self) -> str:
        """Return a phrase such as "300 by id, 12 by symbol"."""
        return ", ".join(f"{count:,} by {rule}" for rule, count in self.counts_by_rule.items() if count) or "none"


def _extract_stable_ids(genes: pd.DataFrame) -> pd.Series:
    """Return each gene's stable id, or "". A table that was indexed only by ids has them in its `symbol` column."""
    ids, symbols = (genes[column].astype("string").str.extract(STABLE_ID_PATTERN)[0] for column in ("id", "symbol"))
    return ids.fillna(symbols).fillna("").astype(object)


# In order of precedence: each rule's name, and the function that returns its key for every gene.
MATCH_RULES: dict[str, Callable[[pd.DataFrame], pd.Series]] = {
    "id": _extract_stable_ids,
    "symbol": lambda genes: genes["symbol"],
    CASE_INSENSITIVE_RULE: lambda genes: genes["symbol"].str.casefold(),
    "the symbol of an id": lambda genes: resolve_symbols(genes["symbol"]).str.casefold(),
}


def match_genes(first: pd.DataFrame, second: pd.DataFrame) -> GeneMatch:
    """Match two tables with the columns `symbol` and `id`.

    Each of `MATCH_RULES` is applied to the genes that earlier rules left unmatched. Duplicated keys match nothing.
    """
    unmatched = [table[["symbol", "id"]].reset_index(drop=True).fillna("").astype(str) for table in (first, second)]
    matches, counts_by_rule = [np.empty((2, 0), np.int64)], dict.fromkeys(MATCH_RULES, 0)
    for rule, get_keys in MATCH_RULES.items():
        if any(table.empty for table in unmatched):
            break
        first_rows, second_rows = (_index_unique_keys(get_keys(table)) for table in unmatched)
        common_keys = first_rows.index.intersection(second_rows.index)
        matched_rows = np.stack([rows[common_keys].to_numpy(np.int64) for rows in (first_rows, second_rows)])
        unmatched = [table.drop(index=rows) for table, rows in zip(unmatched, matched_rows, strict=True)]
        matches.append(matched_rows)
        counts_by_rule[rule] = len(common_keys)
    indices = np.hstack(matches)
    indices = indices[:, np.argsort(indices[0])]
    return GeneMatch(indices[0], indices[1], counts_by_rule)


def _index_unique_keys(keys: pd.Series) -> pd.Series:
    """Return the row of each non-empty key that occurs exactly once, indexed by the key."""
    return pd.Series(keys.index, keys)[((keys != "") & ~keys.duplicated(keep=False)).to_numpy()]


def infer_species(genes: pd.DataFrame) -> str | None:
    """Infer the species from the most common id prefix, or from the symbols' case (ACTB: human, Actb: mouse)."""
    prefixes = _extract_stable_ids(genes).str.replace(r"\d+", "", regex=True)
    if len(genes) and (species := SPECIES_BY_ID_PREFIX.get(prefixes.mode()[0])):
        return species
    symbols = genes["symbol"].astype(str)
    if symbols.str.fullmatch(r"[A-Z][A-Z0-9.-]+").mean() > MIN_CONVENTION_FRACTION:
        return "human"
    return "mouse" if symbols.str.fullmatch(r"[A-Z][a-z0-9.-]+").mean() > MIN_CONVENTION_FRACTION else None
