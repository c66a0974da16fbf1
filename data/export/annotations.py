"""The metadata, coordinates, embeddings and result tables that every export of cells contains."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_chosen_colours, get_column_colours
from nichelens.data.core.layout_verdicts import list_dataset_verdicts
from nichelens.data.core.outdated import list_outdated_notes
from nichelens.data.core.palette import MISSING_COLOUR
from nichelens.data.core.results import CELL_TABLE, Result
from nichelens.data.export.imported_cells import build_qc_columns, expand_rows
from nichelens.data.export.planning import iter_cell_arrays

POSITIONS_KEY = "spatial"
# The stored keys of the manifest that go into the description.
EXPORTED_MANIFEST_KEYS = (
    *("name", "description", "roles", "is_counts", "simulated", "observations"),
    *("is_spatial", "unit", "y_down", "registered", "orientation", "missing_labels"),
)


@dataclass(frozen=True, eq=False)
class CellAnnotations:
    """Everything but expression that is exported for each cell.

    Attributes
    ----------
    columns
        The metadata, the columns of the current results and `qc_pass`, by key. They are indexed from 0.
    column_keys
        The key of each of the dataset's columns, by name.
    arrays
        The measured positions under `POSITIONS_KEY`, and all embeddings, by key.
    description
        The settings and names that an import restores, and each result's parameters and methods text.
    """

    columns: dict[str, pd.Series]
    column_keys: dict[str, str]
    arrays: dict[str, np.ndarray]
    description: dict[str, Any]


def escape_empty_name(name: str) -> str:
    return name or "column"


def collect_annotations(
    dataset: Dataset,
    cell_indices: np.ndarray | None = None,
    *,
    reserved_keys: Iterable[str] = (),
    escape_name: Callable[[str], str] = escape_empty_name,
) -> CellAnnotations:
    """Collect the annotations of some passing cells or, by default, of every imported cell.

    Parameters
    ----------
    cell_indices
        The indices among the passing cells. With None, an excluded cell has missing values for all results, and the
        arrays may be the library's read-only files.
    reserved_keys
        Keys that no column may have.
    escape_name
        Converts a name to a key that the file format allows.
    """
    source, rows = (dataset.unfiltered, slice(None)) if cell_indices is None else (dataset, cell_indices)
    qc_columns = build_qc_columns(dataset, include_excluded=cell_indices is None)
    column_keys = assign_unique_keys(dataset.columns, [*reserved_keys, *qc_columns], escape_name)
    columns = {key: source.columns[name].series for name, key in column_keys.items()} | {
        key: qc_columns[key] for key in qc_columns
    }
    arrays = {POSITIONS_KEY: source.layout("measured").positions[rows]} if dataset.is_spatial else {}
    for key, array in iter_cell_arrays(dataset):
        arrays[key] = expand_rows(dataset, array) if cell_indices is None else array[cell_indices]
    embedding_keys = assign_unique_keys(dataset.manifest.embedding_names, arrays, escape_name)
    arrays |= {key: source.get_embedding(name)[rows] for name, key in embedding_keys.items()}
    columns = {key: values.iloc[rows].reset_index(drop=True) for key, values in columns.items()}
    return CellAnnotations(columns, column_keys, arrays, _build_description(dataset, column_keys, embedding_keys))


def assign_unique_keys(
    names: Iterable[str], used_keys: Iterable[str] = (), escape_name: Callable[[str], str] = escape_empty_name
) -> dict[str, str]:
    """Return a key for each name: its escaped form, with a suffix if that is in `used_keys` or is another name."""
    names, used_keys = list(names), set(used_keys)
    keys: dict[str, str] = {}
    for name in names:
        key = escape_name(name)
        if key in used_keys:
            key += "_imported"
        while key != name and (key in names or key in used_keys or key in keys.values()):
            key += "_"
        keys[name] = key
    return keys


def build_gene_table(dataset: Dataset) -> pd.DataFrame:
    """Return the columns `gene` (the unique name), `symbol` and `id`."""
    return dataset.genes[["name", "symbol", "id"]].rename(columns={"name": "gene"})


def read_result_tables(result: Result) -> dict[str, pd.DataFrame]:
    """Return the tables of a result, except for its cell table, whose columns are in `CellAnnotations.columns`."""
    return {key: result.table(key) for key in result.metadata.table_keys if key != CELL_TABLE}


def list_category_colours(dataset: Dataset, column: str, categories: Iterable[object]) -> list[str]:
    """Return the hex colour of each of the `categories` that are exported for a categorical column."""
    colours = get_column_colours(dataset.unfiltered if column in dataset.column_entries else dataset, column)
    return [colours.get(str(category), MISSING_COLOUR) for category in categories]


def _get_stored_colours(dataset: Dataset, column: str) -> dict[str, str]:
    """Return the colours that an import cannot derive: those that were chosen, or inherited through an edit."""
    entry = dataset.column_entries.get(column)
    return {**((entry.colours if entry else None) or {}), **get_chosen_colours(dataset, column)}


def _build_description(dataset: Dataset, column_keys: dict[str, str], embedding_keys: dict[str, str]) -> dict[str, Any]:
    stored_manifest = dataset.manifest.to_dict()
    return {key: stored_manifest[key] for key in EXPORTED_MANIFEST_KEYS if key in stored_manifest} | {
        "scale": dataset.scale,
        "quality_control": dataset.describe_filter(),
        "outdated": list_outdated_notes(dataset),
        "mapping_verdict": list_dataset_verdicts(dataset),
        "renamed_columns": {key: name for name, key in column_keys.items() if key != name},
        "renamed_embeddings": {key: name for name, key in embedding_keys.items() if "/" in name},
        "text_columns": [name for name, column in dataset.columns.items() if column.kind == "text"],
        "colours": {name: colours for name in dataset.columns if (colours := _get_stored_colours(dataset, name))},
        "label_methods": {
            name: " ".join(entry.methods) for name, entry in dataset.column_entries.items() if entry.methods
        },
        "model_labelled_columns": [
            f"{name}: {entry.provenance}" for name, entry in dataset.column_entries.items() if entry.provenance
        ],
        "results": {
            result.task: {
                "parameters": result.parameters,
                "methods": result.metadata.methods,
                "notes": result.notes,
                "versions": result.metadata.package_versions,
                "device": result.metadata.device,
            }
            for result in dataset.list_current_results()
        },
    }
