"""Store and read tables of cell type proportions per spot, from a deconvolution tool or from a result."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.core.results import CELL_TABLE, Result
from nichelens.data.readers.common.type_conversion import (
    STRING_DTYPE,
    infer_numeric_columns,
    is_mostly_numeric,
    list_non_numeric_values,
    parse_numeric_column,
)
from nichelens.data.readers.tables.table_reader import read_table
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import compute_digest, is_digest
from nichelens.data.store.atomic_io import read_json, stage_directory, write_json
from nichelens.data.store.filesystem import list_directory, make_directory, path_exists
from nichelens.data.store.parquet import read_parquet, write_parquet

TABLE_FILE = "table.parquet"
METADATA_FILE = "about.json"
REMOVED_MARKER_FILE = "removed.json"
# The key in a result's `info` that maps each cell type to the column of the cell table with its proportions.
PROPORTION_COLUMNS_KEY = "proportion_columns"


@dataclass(frozen=True, eq=False)
class SpotTable:
    """A stored table with one row per spot and one numeric column per cell type.

    Attributes
    ----------
    directory
        Where the table is stored. Its name is the hash of the table's content and file name.
    name
        The name of the file that the table was read from.
    """

    directory: Path
    name: str

    @property
    def fingerprint(self) -> str:
        return self.directory.name

    @property
    def is_removed(self) -> bool:
        """Whether the table is no longer offered. It stays readable for the pins and results that use it."""
        return path_exists(self.directory / REMOVED_MARKER_FILE)

    @property
    def inputs(self) -> list[SpotTable]:
        """What a task that reads `table` depends on."""
        return [self]

    @cached_property
    def table(self) -> pd.DataFrame:
        return read_parquet(self.directory / TABLE_FILE)


@dataclass(frozen=True, eq=False)
class DeconvolvedSpots:
    """The proportions that `result` estimated for the spots of `dataset`, with the interface of a `SpotTable`."""

    dataset: Dataset
    result: Result

    @property
    def name(self) -> str:
        return self.dataset.name

    @property
    def fingerprint(self) -> str:
        return self.result.key

    @property
    def inputs(self) -> list[Result | Groups]:
        """What a task that reads `table` depends on."""
        return [self.result, *self._get_partitions().values()]

    @cached_property
    def table(self) -> pd.DataFrame:
        """The proportions of the spots that have any, and a categorical column for each partition into samples."""
        column_names = self.result.info[PROPORTION_COLUMNS_KEY]
        proportions = self.result.table(CELL_TABLE, list(column_names.values())).set_axis(list(column_names), axis=1)
        partitions = {
            f"({role})": pd.Categorical.from_codes(groups.codes, pd.Index(groups.names))
            for role, groups in self._get_partitions().items()
        }
        return proportions.dropna().join(pd.DataFrame(partitions))

    def _get_partitions(self) -> dict[str, Groups]:
        dataset = self.dataset
        partitions = {"section": dataset.sections, "replicate": dataset.replicates, "condition": dataset.conditions}
        return {role: groups for role, groups in partitions.items() if groups is not None}


def list_deconvolved_spots(datasets: Iterable[Dataset]) -> list[DeconvolvedSpots]:
    """Return the proportions in the current results of `datasets`."""
    return [
        DeconvolvedSpots(dataset, result)
        for dataset in datasets
        for result in dataset.list_current_results(lambda provides: provides.is_model)
        if result.info.get(PROPORTION_COLUMNS_KEY)
    ]


def store_spot_table(dataset: Dataset, content: bytes, file_name: str) -> SpotTable:
    """Parse the `content` of a CSV or Excel file and store it with `dataset`, unless it is stored already."""
    table = infer_numeric_columns(read_table(content, file_name))
    for name, values in table.items():
        if values.dtype == STRING_DTYPE and is_mostly_numeric(values) and list_non_numeric_values(values):
            # This raises an error that names the value. Left as text, the column's cell type would be dropped silently.
            table[name] = parse_numeric_column(table, name)
    if table.select_dtypes("number").shape[1] < 2:
        raise NichelensError(
            f"{file_name} has fewer than two numeric columns. It needs a row per spot and a column per cell type."
        )
    row_hashes = pd.util.hash_pandas_object(table, index=False).to_numpy()
    directory = dataset.paths.spot_tables / compute_digest(file_name, list(table.columns), row_hashes)
    make_directory(directory.parent)
    with dataset.library.get_lock(directory.name):
        if not path_exists(directory):
            with stage_directory(directory) as staging_directory:
                write_parquet(staging_directory / TABLE_FILE, table, index=False)
                write_json(staging_directory / METADATA_FILE, {"name": file_name})
    return set_spot_table_removed(dataset, directory.name, is_removed=False)


def set_spot_table_removed(dataset: Dataset, fingerprint: str, *, is_removed: bool) -> SpotTable:
    """Set `SpotTable.is_removed` of one of the dataset's tables, and return that table."""
    spot_table = _find_spot_table(dataset, fingerprint)
    if is_removed:
        write_json(spot_table.directory / REMOVED_MARKER_FILE, None)
    elif spot_table.is_removed:
        (spot_table.directory / REMOVED_MARKER_FILE).unlink(missing_ok=True)
    return spot_table


def list_spot_tables(dataset: Dataset) -> list[SpotTable]:
    """Return the dataset's spot tables, also the removed ones, sorted by name."""
    directories = [path for path in list_directory(dataset.paths.spot_tables) if is_digest(path.name)]
    return sorted(map(_open_spot_table, directories), key=lambda spot_table: spot_table.name)


def read_spot_table(dataset: Dataset, fingerprint: str) -> SpotTable | DeconvolvedSpots:
    """Return the dataset's spot table or the library's proportions with this fingerprint, or raise NichelensError."""
    result = dataset.library.get_result(fingerprint)
    if result and result.info.get(PROPORTION_COLUMNS_KEY):
        return DeconvolvedSpots(dataset.library.dataset(result.metadata.dataset_id).with_filter_of(result), result)
    return _find_spot_table(dataset, fingerprint)


def _find_spot_table(dataset: Dataset, fingerprint: str) -> SpotTable:
    if not is_digest(fingerprint) or not path_exists(dataset.paths.spot_tables / fingerprint):
        raise NichelensError(f"{dataset.name} has no spot table {fingerprint!r}. Add it on the Colocalization page.")
    return _open_spot_table(dataset.paths.spot_tables / fingerprint)


@lru_cache(maxsize=16)
def _open_spot_table(directory: Path) -> SpotTable:
    return SpotTable(directory, read_json(directory / METADATA_FILE)["name"])
