"""Parse gene sets and ligand-receptor pairs from GMT files and from tables with common column names."""

import csv
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from nichelens.data.readers.common.files import normalize_file_name, open_text, translate_parse_errors
from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.type_conversion import to_strings
from nichelens.data.readers.tables.table_reader import read_table
from nichelens.data.resources.store import SUBUNIT_SEPARATOR, Resource, ResourceStore
from nichelens.data.resources.subsets import TableSubsets
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, pluralize

# Columns of gene symbols come first: in CellChatDB the plain `receptor` column holds names of complexes.
SYMBOL_SUFFIXES = (" genes", " gene", " symbol", " symbols", " gene symbol", " approved symbol", " complex", "", "s")
LIGAND_COLUMNS = (*(f"ligand{suffix}" for suffix in SYMBOL_SUFFIXES), "source genesymbol", "from")
RECEPTOR_COLUMNS = (*(f"receptor{suffix}" for suffix in SYMBOL_SUFFIXES), "target genesymbol", "to")
PATHWAY_COLUMNS = ("pathway name", "pathway", "classification")
ANNOTATION_COLUMNS = ("annotation", "signalling type", "signaling type", "category", "type")
SET_COLUMNS = ("gene set", "set", "set name", "gs name", "term", "term name", "pathway", "signature", "cell type")
GENE_COLUMNS = ("gene symbol", "gene symbols", "symbol", "gene", "genes", "gene name", "marker", "markers")
GENE_SEPARATOR_PATTERN = r"[,;|/\s]+"
SUBUNIT_SEPARATOR_PATTERN = r"[_+&,;|\s]+"
MISSING_VALUES = ("", "NA", "N/A", "#N/A", "-")


@dataclass(frozen=True)
class ParsedResource:
    """The contents of a file, in either `gene_sets` or `pairs`.

    Attributes
    ----------
    notes
        Sentences that tell the user which columns and rows were read.
    subsets, subset
        For a table with several resources or species: all of its subsets, and the name of the one that was read.
    """

    gene_sets: dict[str, list[str]] | None = None
    pairs: pd.DataFrame | None = None
    notes: tuple[str, ...] = ()
    subsets: TableSubsets | None = None
    subset: str | None = None

    def add_as_user_file(self, store: ResourceStore, file_name: str, name: str | None = None) -> Resource:
        """Add a user's file under `name`. The default name and the source are the file name and the subset."""
        suffix = f", {self.subset}" if self.subset else ""
        return self.add_to_store(store, name or get_default_name(file_name) + suffix, file_name + suffix)

    def add_to_store(self, store: ResourceStore, name: str, source: str) -> Resource:
        if self.pairs is not None:
            return store.add_pairs(name, self.pairs, source=source)
        return store.add_gene_sets(name, self.gene_sets or {}, source=source)


def get_default_name(file_name: str) -> str:
    """Return `file_name` without its format and compression extensions."""
    return re.sub(r"(\.(gmt|csv|tsv|txt|xlsx|parquet))*(\.gz)?$", "", file_name, flags=re.IGNORECASE)


def read_resource(
    source: Path | bytes, name: str, *, subset: str | None = None, species: str | None = None
) -> ParsedResource:
    """Read a GMT file, a table of sets and genes, or a table of ligands and receptors.

    Parameters
    ----------
    source, name
        The file's path or contents, and its name.
    subset
        Which resource or species to read from a table that holds several, or "all" to pool them. LIANA's table
        defaults to its consensus resource; any other such table raises `SubsetRequiredError`.
    species
        "human" (the default) or "mouse": which of LIANA's consensus resources is the default.
    """
    if normalize_file_name(name).removesuffix(".txt").endswith(".gmt"):
        if subset is not None:
            raise NichelensError(f"There is no subset {subset!r}: {name} is a GMT file, which has no subsets.")
        return ParsedResource(gene_sets=_read_gmt(source, name))
    table = read_table(source, name, expected=(*LIGAND_COLUMNS, *RECEPTOR_COLUMNS, *SET_COLUMNS, *GENE_COLUMNS))
    ligand_column, receptor_column = find_column(table, *LIGAND_COLUMNS), find_column(table, *RECEPTOR_COLUMNS)
    set_column, gene_column = find_column(table, *SET_COLUMNS), find_column(table, *GENE_COLUMNS)
    if ligand_column and receptor_column:
        entry_ids = table.index.to_series()
        parse_table = partial(_parse_pairs, ligand_column=ligand_column, receptor_column=receptor_column)
    elif set_column and gene_column:
        # Spreadsheets often have a set's name only in the row of its first gene.
        entry_ids = to_strings(table[set_column]).notna().cumsum()
        table[set_column] = to_strings(table[set_column]).ffill()
        parse_table = partial(_parse_gene_sets, set_column=set_column, gene_column=gene_column)
    else:
        raise NichelensError(
            f"{name} needs the columns 'ligand' and 'receptor', or 'gene set' and 'gene', but has "
            f"{format_choices(table.columns)}. Rename the columns or, if it is a GMT file, give it the extension .gmt."
        )
    subsets = TableSubsets(table, entry_ids)
    subset = subsets.resolve_name(subset, species, name)
    parsed_resource = parse_table(table.loc[subsets.get_rows(subset)])
    if not subsets.columns:
        return parsed_resource
    subset_text = f"Only {subset!r} was read." if subset in subsets.row_counts else "All were pooled."
    note = f"The file has {len(subsets.row_counts):,} subsets. {subset_text}"
    return replace(parsed_resource, notes=(note, *parsed_resource.notes), subsets=subsets, subset=subset)


def _parse_pairs(table: pd.DataFrame, ligand_column: str, receptor_column: str) -> ParsedResource:
    ligands, receptors = _normalize_complexes(table[ligand_column]), _normalize_complexes(table[receptor_column])
    pairs = pd.DataFrame({"ligand": ligands, "receptor": receptors})
    for name, candidates in ("pathway", PATHWAY_COLUMNS), ("annotation", ANNOTATION_COLUMNS):
        if column := find_column(table, *candidates):
            pairs[name] = table[column]
    pairs = pairs.dropna(subset=["ligand", "receptor"])
    note = _describe_columns(ligand_column, receptor_column, len(table) - len(pairs))
    return ParsedResource(pairs=pairs, notes=(note,))


def _parse_gene_sets(table: pd.DataFrame, set_column: str, gene_column: str) -> ParsedResource:
    rows = pd.DataFrame({"set": table[set_column], "gene": to_strings(table[gene_column])}).dropna()
    gene_sets = _group_genes_by_set(zip(rows["set"], rows["gene"], strict=True))
    note = _describe_columns(set_column, gene_column, len(table) - len(rows))
    return ParsedResource(gene_sets=gene_sets, notes=(note,))


def _normalize_complexes(partners: pd.Series) -> pd.Series:
    """Join the subunits of each of `partners` with `SUBUNIT_SEPARATOR`, and convert `MISSING_VALUES` to NA."""
    texts = to_strings(partners).fillna("")
    subunits = (re.split(SUBUNIT_SEPARATOR_PATTERN, text.removeprefix("COMPLEX:")) for text in texts)
    complex_names = pd.Series(
        [SUBUNIT_SEPARATOR.join(filter(None, genes)) for genes in subunits], partners.index, "string"
    )
    return complex_names.mask(complex_names.isin(MISSING_VALUES))


def _describe_columns(first_column: str, second_column: str, n_skipped_rows: int) -> str:
    skipped_rows_text = (
        f" {format_count(n_skipped_rows, 'row')} {pluralize(n_skipped_rows, 'lacks', 'lack')} a value in one of them "
        f"and {pluralize(n_skipped_rows, 'was', 'were')} skipped."
        if n_skipped_rows
        else ""
    )
    return f"Read the columns {first_column!r} and {second_column!r}.{skipped_rows_text}"


def _read_gmt(source: Path | bytes, name: str) -> dict[str, list[str]]:
    """Read a GMT file, in which each line has a set's name, a description and its genes, separated by tabs."""
    rows = []
    with translate_parse_errors(name, "GMT"), open_text(source) as file:
        for line_number, line in enumerate(file, 1):
            # Each line is parsed separately, so that an unmatched quotation mark cannot affect the following ones.
            fields = [field.strip() for field in next(csv.reader([line.rstrip("\r\n")], delimiter="\t"), [])]
            if not any(fields) or fields[0].startswith("#"):
                continue
            if len(fields) < 2 or not fields[0]:
                raise NichelensError(
                    f"Line {line_number} of {name} ({line.strip()[:40]!r}) is not in GMT format, which has a set's "
                    "name, a description and its genes, separated by tabs. Save the file as tab-separated text."
                )
            # Enrichr may append a weight to a gene, as in "ACTB,1.0".
            genes = (re.sub(r",\s*[\d.]+$", "", field) for field in fields[2:])
            rows.append((fields[0], " ".join(genes)))
    return _group_genes_by_set(rows)


def _group_genes_by_set(rows: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Merge rows of (set name, delimited genes). Names that differ only in case or a final full stop are one set."""
    first_spellings: dict[str, str] = {}
    gene_sets: dict[str, list[str]] = {}
    for raw_name, genes in rows:
        set_name = " ".join(unicodedata.normalize("NFKC", raw_name).split())
        set_name = first_spellings.setdefault(set_name.casefold().rstrip("."), set_name)
        gene_sets.setdefault(set_name, []).extend(filter(None, re.split(GENE_SEPARATOR_PATTERN, genes)))
    return gene_sets
