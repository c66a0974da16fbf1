"""Adding symbols to the genes of a dataset that names them by id."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.gene_symbols import resolve_symbols
from nichelens.data.editing.relabelling import Relabelling, apply_relabelling
from nichelens.data.editing.transactions import Proposal, ReviewCallback, commit_edit
from nichelens.data.readers.common.genes import build_gene_table
from nichelens.data.readers.common.headers import find_column, get_table_name
from nichelens.data.readers.tables.table_reader import read_table
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.hashing import compute_digest

SYMBOL_HEADERS = ("symbol", "gene symbol", "gene name", "external gene name", "hgnc symbol", "mgi symbol", "name")
# Placeholders, an empty field in the first row, and symbols such as SEPT2 that a spreadsheet turned into dates.
NO_SYMBOL_PATTERN = re.compile(
    r"|NA|N/A|#N/A|NaN|<NA>|None|NULL|null|[-.?]+|column \d+|\d{4}-\d\d-\d\d|\d{1,2}-[A-Z][a-z]{2}|(Mar|Sep|Dec)-\d\d"
)
VERSION_PATTERN = re.compile(r"\.\d+$")

type SymbolSource = Path | pd.DataFrame | pd.Series | Mapping[str, str]


def read_symbol_table(source: Path | bytes, name: str = "") -> pd.DataFrame:
    """Read a table of gene ids and symbols. It may have no header, so the header is also returned as the first row."""
    table = read_table(source, name, expected=SYMBOL_HEADERS)
    rows = pd.concat([pd.DataFrame([list(table)], columns=table.columns), table], ignore_index=True)
    if rows.shape[1] == 1:  # two fields that a space separates
        rows = rows.iloc[:, 0].str.split(n=1, expand=True).rename(columns=str)
    rows.attrs = table.attrs
    return rows


def add_gene_symbols(
    dataset: Dataset, source: SymbolSource | None = None, *, review: ReviewCallback | None = None
) -> Dataset:
    """Name genes by their symbols, and return the stored snapshot. Ids remain valid wherever a gene is typed.

    Parameters
    ----------
    source
        A file or table with a column of ids and one of symbols, or the symbols by id. The default is the bundled
        table of `data.core.gene_symbols`.
    review
        See `commit_edit`.
    """
    dataset.require_expression()
    table = None if source is None else _to_table(source)

    def propose_symbols(latest: Dataset) -> Proposal:
        genes = latest.genes
        symbols = resolve_symbols(genes["symbol"]) if table is None else _match_symbols(genes, table)
        is_changed = symbols != genes["symbol"]
        origin = "the bundled table" if table is None else get_table_name(table)
        if not is_changed.any():
            raise NichelensError(
                f"No gene of {dataset.name} gets a new symbol from {origin}. Its genes are named like "
                f"{format_choices(genes['name'][:3])}."
            )
        ids = genes["id"].mask(is_changed & (genes["id"] == ""), genes["symbol"])
        new_genes = build_gene_table(pd.DataFrame({"symbol": symbols, "id": ids}).astype("str"))
        fingerprint = compute_digest(new_genes.to_dict("list"))
        edited = replace(latest.with_manifest(gene_table=fingerprint), unsaved_columns={fingerprint: new_genes})
        edited = _translate_group_names(edited, dict(zip(genes["name"], new_genes["name"], strict=True)))
        count = f"{is_changed.sum():,} of {format_count(len(genes), 'gene')}"
        return Proposal(edited, f"Added symbols to {count} from {origin}.")

    return commit_edit(dataset, propose_symbols, review)


def _to_table(source: SymbolSource) -> pd.DataFrame:
    if isinstance(source, Path):
        return read_symbol_table(source)
    if isinstance(source, pd.DataFrame):
        return source.reset_index(drop=isinstance(source.index, pd.RangeIndex)).rename(columns=str)
    return pd.DataFrame(list(source.items()), columns=["id", "symbol"])


def _match_symbols(genes: pd.DataFrame, table: pd.DataFrame) -> pd.Series:
    """Return each gene's symbol in `table`, or its present one. The ids are in the column that matches most genes."""
    table_name = get_table_name(table)
    if table.shape[1] < 2:
        raise NichelensError(f"{table_name} needs two columns: gene ids and their symbols.")
    table = table.astype("string").fillna("").apply(lambda column: column.str.strip())
    gene_ids = genes["id"].mask(genes["id"] == "", genes["symbol"])
    gene_keys = set(_normalize_ids(gene_ids))
    id_column = max(table, key=lambda name: len(gene_keys.intersection(_normalize_ids(table[name]))))
    other_columns = [name for name in table if name != id_column]
    symbols = table[find_column(other_columns, *SYMBOL_HEADERS) or other_columns[0]]
    has_symbol = ~symbols.str.fullmatch(NO_SYMBOL_PATTERN.pattern).astype(bool)
    # The first row of an id wins. A suffix such as ".1" may be no version, so the exact id takes precedence.
    ids, symbols = table[id_column][has_symbol][::-1], symbols[has_symbol][::-1]
    exact = gene_ids.map(dict(zip(ids, symbols, strict=True)))
    unversioned = _normalize_ids(gene_ids).map(dict(zip(_normalize_ids(ids), symbols, strict=True)))
    is_unambiguous = ~_normalize_ids(gene_ids).duplicated(keep=False)
    return exact.astype(object).fillna(unversioned.where(is_unambiguous)).fillna(genes["symbol"])


def _normalize_ids(ids: pd.Series) -> pd.Series:
    return ids.str.replace(VERSION_PATTERN.pattern, "", regex=True).str.casefold()


def _translate_group_names(dataset: Dataset, gene_names: Mapping[str, str]) -> Dataset:
    """Replace the ids in cluster names such as "ENSG01/ENSG02", in editable columns and in the chosen colours."""

    def translate(name: str) -> str:
        return re.sub(r"[^\s/]+(?=/)|(?<=/)[^\s/]+", lambda match: gene_names.get(match[0], match[0]), name)

    for column in [name for name in dataset.column_entries if dataset.is_editable(name)]:
        group_names = dataset.unfiltered.get_column(column).groups.names
        if renames := {name: translate(name) for name in group_names if translate(name) not in group_names}:
            dataset = apply_relabelling(dataset, dataset, column, column, Relabelling(renames=renames))
    entry_names = {entry.name for entry in dataset.manifest.columns}
    colours = {
        key: chosen if key in entry_names else {translate(name): colour for name, colour in chosen.items()}
        for key, chosen in dataset.manifest.colours.items()
    }
    return dataset.with_manifest(colours=colours)
