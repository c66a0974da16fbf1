"""Parse a list of marker genes as people paste it: separated genes, "Type: genes" entries, or spreadsheet cells."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from nichelens.data.core.gene_lookup import GeneLookup
from nichelens.data.runtime.errors import NichelensError

MAX_TEXT_LENGTH = 20_000
MAX_MARKERS = 500  # a dot plot of more is unreadable
MAX_EXPLAINED_NAMES = 30  # each one costs a search for similar names
HEADER_PATTERN = re.compile(r"(marker ?)?(genes?|markers?|symbols?|features?)([ _](names?|symbols?|ids?))?", re.I)
# Quotes, brackets, bullets and the list syntax of R, which come with text from a script or a document.
DECORATION_PATTERN = re.compile(r"""\b(c|list)\(|["“”‘’'`\[\]{}•\u200b\ufeff]|^ *([-*]|\d+[.)]) """, re.M)
SEPARATOR_PATTERN = re.compile(r"[,;|\t]")

type Entry = tuple[str, str]  # the name of a marker set, which may be empty, and text with any number of genes


class Marker(NamedTuple):
    """A gene of the dataset, and the name of the set in which it was listed, or "" if it was in none."""

    set_name: str
    gene_index: int


@dataclass(frozen=True)
class MarkerList:
    """The measured genes of a list, with those of one set adjacent, and the names that match no gene or several."""

    markers: tuple[Marker, ...]
    unknown_names: tuple[str, ...]

    def describe_unknown_names(self, lookup: GeneLookup) -> str | None:
        """Return a sentence that lists `unknown_names` with similar names, or None if there are none."""
        phrases = []
        for index, name in enumerate(self.unknown_names):
            matches = lookup.genes["name"].iloc[lookup.list_indices(name)].tolist()
            close_names = matches or (lookup.list_close_names(name) if index < MAX_EXPLAINED_NAMES else [])
            phrases.append(f"{name} (did you mean {' or '.join(close_names)}?)" if close_names else name)
        return f"Not among the measured genes: {', '.join(phrases)}." if phrases else None


@lru_cache(maxsize=32)
def parse_marker_list(text: str, lookup: GeneLookup) -> MarkerList:
    """Return the genes in `text`, in any letter case. The genes of `lookup` tell names of sets from names of genes."""
    if len(text) > MAX_TEXT_LENGTH:
        raise NichelensError(f"A marker list can have {MAX_TEXT_LENGTH:,} characters, not {len(text):,}.")
    lines = DECORATION_PATTERN.sub("", unicodedata.normalize("NFKC", text)).replace("=", ":").splitlines()
    parser = _Parser(lookup)
    markers_by_set: dict[str, dict[Marker, None]] = {}
    unknown_names: dict[str, None] = {}
    for set_name, gene_text in parser.read_table(lines) or parser.iter_entries(lines):
        for name in parser.iter_gene_names(gene_text):
            if len(indices := lookup.list_indices(name)) == 1:
                markers_by_set.setdefault(set_name, {})[Marker(set_name, indices[0])] = None
            elif not HEADER_PATTERN.fullmatch(name):
                unknown_names[name] = None
    markers = tuple(marker for set_markers in markers_by_set.values() for marker in set_markers)
    if len(markers) > MAX_MARKERS:
        raise NichelensError(f"A marker list can have {MAX_MARKERS} genes, not {len(markers):,}.")
    return MarkerList(markers, tuple(unknown_names))


@dataclass(frozen=True)
class _Parser:
    lookup: GeneLookup

    def is_gene(self, name: str) -> bool:
        return bool(self.lookup.list_indices(name.strip()))

    def holds_genes(self, field: str) -> bool:
        """Return whether a field lists genes. "CD4 T cell" does not, although it contains one."""
        words = field.split()
        return any(map(self.is_gene, SEPARATOR_PATTERN.split(field))) or bool(words and all(map(self.is_gene, words)))

    def iter_gene_names(self, text: str) -> Iterator[str]:
        for field in map(str.strip, SEPARATOR_PATTERN.split(text)):
            if HEADER_PATTERN.fullmatch(field) and not self.is_gene(field):
                continue
            for word in [field] if self.is_gene(field) else field.split():
                names = [word] if self.is_gene(word) else [part.strip("()+.&") for part in word.split("/")]
                yield from (name for name in names if self.is_gene(name) or _is_possible_gene(name))

    def iter_entries(self, lines: Sequence[str]) -> Iterator[Entry]:
        """Read free text. A name before a colon applies until the next such name or an empty line."""
        set_name = ""
        for line in lines:
            set_name = set_name if line.strip() else ""
            fields = SEPARATOR_PATTERN.split(line)
            head, _, tail = line.partition(":")
            if (
                tail
                and not self.holds_genes(head)
                and not self.is_gene(next(field for field in fields if ":" in field))
            ):
                fields = [f"{head}:", *SEPARATOR_PATTERN.split(tail)]  # the name of a set may contain commas
            for field in fields:
                if ":" in field and not self.is_gene(field):  # some genes of fly and zebrafish contain a colon
                    name, _, field = field.partition(":")
                    set_name = " ".join(name.split())
                yield set_name, field

    def read_table(self, lines: Sequence[str]) -> list[Entry]:
        """Read rows of cells that name their sets in one column or in a header. Return nothing for other text."""
        lines = [line for line in lines if line.strip(" \t,;")]
        delimiter = next((mark for mark in "\t;," if any(mark in line for line in lines)), None)
        if delimiter is None or (delimiter != "\t" and len(lines) < 2):
            return []
        rows = [[field.strip() for field in line.split(delimiter)] for line in lines]
        if any(":" in field and not self.holds_genes(field) for field in rows[0]):
            return []
        header = rows[0] if len(rows) > 1 and self._is_header(rows[0], delimiter) else []
        columns = list(zip_longest(*rows[bool(header) :], fillvalue=""))
        gene_columns = [index for index, column in enumerate(columns) if self._is_gene_column(column)]
        name_columns = [
            index
            for index, column in enumerate(columns)
            if index not in gene_columns and _is_name_column(column, is_likely=delimiter == "\t" and index == 0)
        ]
        has_row_names = bool(name_columns) and (len(gene_columns) < 2 or _has_set_name(columns[0]))
        if header and not has_row_names and not any(map(HEADER_PATTERN.fullmatch, header)):
            return [(name, "\t".join(column)) for name, column in zip_longest(header, columns, fillvalue="")]
        if not name_columns or not gene_columns:
            return []
        entries, set_name = [], ""
        for row in zip(*columns, strict=True):
            set_name = row[name_columns[0]] or set_name  # a merged cell fills only its first row
            is_row_form = not header or len(gene_columns) > 1
            indices = [index for index in range(len(row)) if index != name_columns[0]] if is_row_form else gene_columns
            entries += [(set_name, row[index]) for index in indices]
        return entries

    def _is_header(self, row: Sequence[str], delimiter: str) -> bool:
        is_named = delimiter == "\t" or _has_set_name(row) or any(map(HEADER_PATTERN.fullmatch, row))
        return is_named and not any(map(self.holds_genes, row))

    def _is_gene_column(self, column: Sequence[str]) -> bool:
        fields = list(filter(None, column))
        return 3 * sum(map(self.holds_genes, fields)) > len(fields) * _has_set_name(fields)


def _is_possible_gene(name: str) -> bool:
    """Return whether an unknown `name` is worth reporting: it is no number, punctuation or conjunction."""
    return any(map(str.isalpha, name)) and name != "and" and not re.fullmatch(r"[-+]?[\d.]+[eE][-+]?\d+", name)


def _is_name_column(column: Sequence[str], *, is_likely: bool) -> bool:
    return any(column) and (is_likely or _has_set_name(column))


def _has_set_name(fields: Sequence[str]) -> bool:
    """Return whether `fields` look like names of cell types, and not like genes that the dataset lacks."""
    names = [field for field in fields if _is_possible_gene(field) and not SEPARATOR_PATTERN.search(field)]
    is_long_word = (name.isalpha() and len(name) > 6 and not name.isupper() for name in names)
    return len(set(names)) < len(names) or any(" " in name for name in names) or any(is_long_word)
