"""Store gene sets and ligand-receptor tables (resources) in the library, and match them to a dataset's genes."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.gene_lookup import GeneLookup
from nichelens.data.core.gene_matching import infer_species
from nichelens.data.library import MAX_NAME_LENGTH, Library
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.hashing import compute_digest, is_digest
from nichelens.data.store.atomic_io import stage_directory
from nichelens.data.store.filesystem import list_directory, make_directory, path_exists
from nichelens.data.store.json_records import read_record, write_record
from nichelens.data.store.parquet import read_parquet, write_parquet

ResourceKind = Literal["gene_sets", "pairs"]
KIND_NAMES: dict[ResourceKind, str] = {"gene_sets": "gene sets", "pairs": "ligand-receptor pairs"}
SUBUNIT_SEPARATOR = "_"
PAIR_SEPARATOR = ":"
# Matches the annotation of a contact-dependent pair, but not "non-contact".
CONTACT_PATTERN = r"(?<!non)(?<!non[-_ ])(?:contact|juxtacrine|adhesion)"
METADATA_FILE, TABLE_FILE = "resource.json", "table.parquet"


class ResourceMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `METADATA_FILE`. `Resource` describes the fields."""

    name: str = msgspec.field(name="name")
    kind: ResourceKind = msgspec.field(name="kind")
    size: int = msgspec.field(name="size")
    source: str = msgspec.field(name="source")
    is_simulated: bool = msgspec.field(name="simulated")
    added_at: str = msgspec.field(name="added")


@dataclass(frozen=True, eq=False)
class Resource:
    """A stored collection of gene sets or of ligand-receptor pairs.

    Attributes
    ----------
    size
        The number of gene sets or pairs.
    source
        The name of the file that it was read from, or its publisher's attribution.
    is_simulated
        Whether it belongs to the demo data.
    added_at
        An ISO 8601 timestamp.
    """

    directory: Path
    name: str
    kind: ResourceKind
    size: int
    source: str
    is_simulated: bool
    added_at: str

    @property
    def id(self) -> str:
        return self.directory.name

    @property
    def fingerprint(self) -> str:
        return self.id

    @property
    def description(self) -> str:
        return f"{self.size:,} {KIND_NAMES[self.kind]}"

    @cached_property
    def table(self) -> pd.DataFrame:
        """The columns `set` and `gene` for gene sets, or `ligand`, `receptor`, `pathway` and `contact` for pairs."""
        return read_parquet(self.directory / TABLE_FILE)

    @cached_property
    def symbols(self) -> np.ndarray:
        """The distinct gene symbols in the table."""
        if self.kind == "gene_sets":
            return self.table["gene"].unique()
        return pd.concat([self.table["ligand"], self.table["receptor"]]).str.split(SUBUNIT_SEPARATOR).explode().unique()

    @cached_property
    def species(self) -> str | None:
        return infer_species(pd.DataFrame({"symbol": self.symbols, "id": ""}))


class ResourceStore:
    """The resources of a library. Each is immutable, and its id is a hash of its name and contents."""

    def __init__(self, library: Library) -> None:
        self.library, self.directory = library, library.paths.resources

    def list_resources(self, kind: ResourceKind | None = None) -> list[Resource]:
        """Return the resources of `kind`, or all of them, oldest first."""
        resources = (_read_resource(path) for path in list_directory(self.directory) if is_digest(path.name))
        return sorted((resource for resource in resources if kind in (None, resource.kind)), key=attrgetter("added_at"))

    def get_resource(self, name_or_id: str, kind: ResourceKind | None = None) -> Resource:
        """Return the resource with this id or case-insensitive name. Raise NichelensError if there is none."""
        resources = self.list_resources(kind)
        for resource in resources:
            if name_or_id.strip().casefold() in (resource.id, resource.name.casefold()):
                return resource
        names = format_choices(resource.name for resource in resources)
        kind_name = KIND_NAMES[kind] if kind else "resource"
        raise NichelensError(f"The library has no {kind_name} {name_or_id!r}. It has {names}.")

    def list_default_candidates(self, kind: ResourceKind, dataset: Dataset) -> list[Resource]:
        """Return the resources that can be the default for `dataset`. Simulated ones apply only to simulated data."""
        resources = self.list_resources(kind)
        return [resource for resource in resources if dataset.manifest.is_simulated or not resource.is_simulated]

    def resolve_resource(self, kind: ResourceKind, dataset: Dataset, name_or_id: str | None = None) -> Resource:
        """Return the resource `name_or_id` or, by default, the one that matches the most genes of `dataset`."""
        if name_or_id:
            return self.get_resource(name_or_id, kind)
        if not (candidates := self.list_default_candidates(kind, dataset)):
            raise NichelensError(
                f"The library has no {KIND_NAMES[kind]} yet. Add a file or download a published collection, on the "
                "Genes page or with `nichelens resources`."
            )
        return max(candidates, key=lambda resource: (resource.is_simulated, compute_gene_coverage(resource, dataset)))

    def add_gene_sets(
        self, name: str, gene_sets: Mapping[str, Iterable[str]], *, source: str = "", is_simulated: bool = False
    ) -> Resource:
        """Store `gene_sets`, which maps each set's name to its gene symbols."""
        rows = [(set_name, gene) for set_name, genes in gene_sets.items() for gene in dict.fromkeys(genes)]
        table = pd.DataFrame(rows, columns=["set", "gene"])
        return self._write_resource(name, "gene_sets", table, table["set"].nunique(), source, is_simulated)

    def add_pairs(self, name: str, pairs: pd.DataFrame, *, source: str = "", is_simulated: bool = False) -> Resource:
        """Store `pairs`, which has the columns `ligand` and `receptor`, and optionally `pathway` and `annotation`."""
        table = pairs.reindex(columns=["ligand", "receptor", "pathway", "annotation"]).astype("string").fillna("")
        table["contact"] = table.pop("annotation").str.contains(CONTACT_PATTERN, case=False).astype(bool)
        table = table.drop_duplicates(["ligand", "receptor"], ignore_index=True)
        return self._write_resource(name, "pairs", table, len(table), source, is_simulated)

    def remove_resource(self, resource: Resource) -> None:
        with self.library.get_lock("resources"):
            shutil.rmtree(resource.directory.rename(resource.directory.with_name(f".removed-{resource.id}")))

    def _write_resource(
        self, name: str, kind: ResourceKind, table: pd.DataFrame, size: int, source: str, is_simulated: bool
    ) -> Resource:
        """Store `table`, unless a resource with the same name and contents exists already."""
        name = name.strip()
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise NichelensError(
                f"A resource's name must have 1 to {MAX_NAME_LENGTH} printable characters, but it is {name!r}."
            )
        if table.empty:
            raise NichelensError(f"{name} contains no {KIND_NAMES[kind]}.")
        row_hashes = pd.util.hash_pandas_object(table, index=False).to_numpy()
        directory = self.directory / compute_digest(name, kind, row_hashes)
        make_directory(self.directory)
        with self.library.get_lock("resources"):
            if not path_exists(directory):
                if any(other.name.casefold() == name.casefold() for other in self.list_resources()):
                    raise NichelensError(f"The library already has a resource named {name!r}. Remove or rename one.")
                added_at = datetime.now(UTC).isoformat()
                metadata = ResourceMetadata(
                    name=name, kind=kind, size=size, source=source, is_simulated=is_simulated, added_at=added_at
                )
                with stage_directory(directory) as staging_directory:
                    write_parquet(staging_directory / TABLE_FILE, table, index=False)
                    write_record(staging_directory / METADATA_FILE, metadata)
        return _read_resource(directory)


@lru_cache(maxsize=64)
def _read_resource(directory: Path) -> Resource:
    return Resource(directory, **msgspec.structs.asdict(read_record(directory / METADATA_FILE, ResourceMetadata)))


class GeneCoverage(NamedTuple):
    """The number of a dataset's genes in a resource. Exact matches distinguish its mouse and human editions."""

    n_exact: int
    n_case_insensitive: int


def compute_gene_coverage(resource: Resource, dataset: Dataset) -> GeneCoverage:
    return _compute_gene_coverage_cached(resource, dataset.gene_lookup)


@lru_cache(maxsize=256)
def _compute_gene_coverage_cached(resource: Resource, lookup: GeneLookup) -> GeneCoverage:
    genes = lookup.genes
    matched_indices = set(find_gene_indices(resource.symbols, genes)) - {-1}
    return GeneCoverage(int(genes["symbol"].isin(resource.symbols).sum()), len(matched_indices))


def find_gene_indices(names: Iterable[str], genes: pd.DataFrame) -> np.ndarray:
    """Return the row index of each of `names` in a dataset's `genes` table, or -1 if there is none.

    Names, symbols and ids (with or without their version) are matched exactly first, and then case-insensitively.
    """
    keys = pd.concat([genes["name"], genes["symbol"], genes["id"], genes["id"].str.replace(r"\.\d+$", "", regex=True)])
    # Reversed, so that the first occurrence of a key overwrites the later ones.
    entries = [(key, index % len(genes)) for index, key in enumerate(keys) if key][::-1]
    exact_indices = dict(entries)
    casefolded_indices = {key.casefold(): index for key, index in entries}
    return np.array([exact_indices.get(name, casefolded_indices.get(name.casefold(), -1)) for name in names], np.int64)


def match_gene_sets(resource: Resource, genes: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return the row indices of each gene set's genes in a dataset's `genes` table. Sets with no match are omitted."""
    codes, symbols = pd.factorize(resource.table["gene"])
    memberships = (
        resource.table.assign(gene=find_gene_indices(symbols, genes)[codes]).query("gene >= 0").drop_duplicates()
    )
    gene_indices = memberships["gene"].to_numpy()
    return {
        str(name): gene_indices[row_indices]
        for name, row_indices in memberships.groupby("set", sort=False).indices.items()
    }


def match_pairs(resource: Resource, dataset: Dataset, whole_complexes: bool = True) -> pd.DataFrame:
    """Return the pairs of `resource` whose ligand and receptor `dataset` measured.

    Parameters
    ----------
    whole_complexes
        Whether every subunit of a complex must be measured. Otherwise one is enough.

    Returns
    -------
    A cached table, which must not be modified. `pair`, `ligand` and `receptor` use the dataset's gene names, `ligands`
    and `receptors` hold tuples of gene indices, and `pathway` and `contact` come from the resource.
    """
    return _match_pairs_cached(resource, dataset.gene_lookup, whole_complexes)


@lru_cache(maxsize=32)
def _match_pairs_cached(resource: Resource, lookup: GeneLookup, whole_complexes: bool) -> pd.DataFrame:
    genes, table = lookup.genes, resource.table[["pathway", "contact"]].copy()
    index_by_symbol = dict(zip(resource.symbols, find_gene_indices(resource.symbols, genes), strict=True))
    gene_names = list(genes["name"])

    def index_subunits(partner: str) -> tuple[int, ...]:
        indices = [index_by_symbol[symbol] for symbol in partner.split(SUBUNIT_SEPARATOR)]
        if whole_complexes and -1 in indices:
            return ()
        return tuple(dict.fromkeys(index for index in indices if index >= 0))

    for role in "ligand", "receptor":
        table[f"{role}s"] = subunits = [index_subunits(partner) for partner in resource.table[role]]
        table[role] = [SUBUNIT_SEPARATOR.join(gene_names[index] for index in indices) for indices in subunits]
    table["pair"] = table["ligand"] + PAIR_SEPARATOR + table["receptor"]
    return table[(table["ligand"] != "") & (table["receptor"] != "")].drop_duplicates("pair", ignore_index=True)


def get_species_notes(resource: Resource, genes: pd.DataFrame) -> list[str]:
    """Return a warning if `resource` and a dataset's `genes` appear to be from different species."""
    resource_species, dataset_species = resource.species, infer_species(genes)
    if resource_species is None or dataset_species is None or resource_species == dataset_species:
        return []
    return [
        f"The collection looks {resource_species} and the dataset {dataset_species}. Symbols were matched "
        "case-insensitively, which misses orthologues that have different symbols."
    ]
