"""Find a gene in a gene table by the text that a user typed, and suggest similar names if there is none."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from nichelens.data.core.gene_symbols import resolve_symbols
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.store.atomic_io import translate_read_errors
from nichelens.data.store.parquet import read_parquet

MAX_CLOSE_NAMES = 3
MIN_SIMILARITY = 0.66  # the ratio of `difflib`; one wrong character in three passes
MAX_LENGTH_DIFFERENCE = 3


class UnknownGeneError(NichelensError):
    """A text names no gene, or several. `close_names` are the names that the user may have meant."""

    def __init__(self, message: str, close_names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.close_names = close_names


@dataclass(frozen=True, eq=False)
class GeneLookup:
    """Searches a table that has the text columns `name` (unique), `symbol` and `id`."""

    genes: pd.DataFrame

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.genes["name"].tolist())}

    @cached_property
    def _indices_by_identifier(self) -> dict[str, list[int]]:
        return _index_casefolded_keys(self.genes[column] for column in ("name", "symbol", "id"))

    @cached_property
    def _indices_by_resolved_symbol(self) -> dict[str, list[int]]:
        return _index_casefolded_keys([self._resolved_symbols])

    @cached_property
    def _resolved_symbols(self) -> pd.Series:
        return resolve_symbols(self.genes["symbol"])

    @cached_property
    def display_names(self) -> np.ndarray:
        """Each gene's symbol if `find_index` finds only that gene by it, and otherwise the gene's name."""
        symbols, names = self._resolved_symbols, self.genes["name"]
        is_name = symbols.astype(object).isin(names.astype(object))  # `isin` is slow for Arrow strings
        is_ambiguous = (symbols == "") | symbols.str.casefold().duplicated(keep=False) | is_name
        return symbols.mask(is_ambiguous, names).to_numpy()

    @cached_property
    def n_resolvable(self) -> int:
        """The number of genes that are named by an id for which the bundled table has a symbol."""
        return int((self._resolved_symbols != self.genes["symbol"]).sum())

    def list_indices(self, name: str) -> list[int]:
        """Return the rows of the genes that `name` matches.

        Without an exact match, search all columns, ignoring case, and then the symbols of genes that have only an id.
        """
        if name in self._index_by_name:
            return [self._index_by_name[name]]
        key = name.casefold()
        return self._indices_by_identifier.get(key) or self._indices_by_resolved_symbol.get(key, [])

    def find_index(self, name: str) -> int | None:
        """Return the row of the gene `name`, or None. Raise UnknownGeneError if `list_indices` finds several."""
        indices = self.list_indices(name)
        if len(indices) > 1:
            names = self.genes["name"].iloc[indices].tolist()
            raise UnknownGeneError(f"{name!r} matches several genes. Use one of {format_choices(names)}.", names)
        return indices[0] if indices else None

    def list_close_names(self, name: str) -> list[str]:
        """Return the display names that are most similar to `name`, ignoring case, the closest first."""
        indices = _find_close_indices(self, name.casefold())
        return self.display_names[list(indices[:MAX_CLOSE_NAMES])].tolist()

    def build_unknown_error(self, name: str, dataset_name: str) -> UnknownGeneError:
        """Return the error for a `name` that matches no gene."""
        close_names = self.list_close_names(name)
        question = f" Did you mean {' or '.join(close_names)}?" if close_names else ""
        return UnknownGeneError(f"{dataset_name} has no gene {name!r}.{question}", close_names)


@lru_cache(maxsize=32)
def read_gene_lookup(path: Path) -> GeneLookup:
    """Return the search in the gene table that is stored at `path`. Requests share it."""
    with translate_read_errors(path):
        return GeneLookup(read_parquet(path))


def _index_casefolded_keys(columns: Iterable[pd.Series]) -> dict[str, list[int]]:
    indices_by_key: dict[str, list[int]] = {}
    for index, keys in enumerate(zip(*(column.str.casefold().tolist() for column in columns), strict=True)):
        for key in set(keys) - {""}:
            indices_by_key.setdefault(key, []).append(index)
    return indices_by_key


@lru_cache(maxsize=1024)
def _find_close_indices(lookup: GeneLookup, query: str) -> tuple[int, ...]:
    indices_by_symbol = lookup._indices_by_resolved_symbol
    # After one typing error, the first or the last two characters are still right. This skips most of a genome.
    candidates = [
        symbol
        for symbol in indices_by_symbol
        if (symbol[0] == query[:1] or symbol[-2:] == query[-2:])
        and abs(len(symbol) - len(query)) <= MAX_LENGTH_DIFFERENCE
    ]
    matches = difflib.get_close_matches(query, candidates, 10 * MAX_CLOSE_NAMES, MIN_SIMILARITY)
    # `difflib` penalizes two swapped characters more than a missing one, although all characters are right.
    matches.sort(key=lambda symbol: sorted(symbol) != sorted(query))
    return tuple(index for symbol in matches for index in indices_by_symbol[symbol])
