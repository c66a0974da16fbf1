"""Reader for the RNA modality of a MuData file (.h5mu), which stores one AnnData group per modality."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nichelens.data.readers.common.genes import GENE_FEATURE_TYPE
from nichelens.data.readers.common.headers import normalize_header
from nichelens.data.readers.common.import_options import ImportOptions, resolve_choice
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX, RawDataset, build_id_index
from nichelens.data.readers.common.type_conversion import to_strings
from nichelens.data.readers.formats.anndata_elements import open_anndata, read_annotations, read_optional_element
from nichelens.data.readers.formats.anndata_positions import assign_anndata_positions
from nichelens.data.readers.formats.h5ad import iter_embeddings, read_anndata_group
from nichelens.data.runtime.errors import NichelensError, format_choices

# Normalized names of RNA modalities. It must not match guide RNAs ("gRNA") or the gene activities of ATAC.
RNA_NAME_PATTERN = re.compile(
    r"(sc|sn|m|spatial)?rna(seq)?(counts?|expression)?|gex|(gene)?expr(ession)?|genes?|transcriptom(e|ics)"
)


def read_mudata(files: dict[str, Path], options: ImportOptions) -> RawDataset:
    """Read the modality `options.modality` of `files["counts"]`, with the file's global `obs` and `obsm`."""
    path = files["counts"]
    with open_anndata(path) as root:
        names = list(root.get("mod", ()))
        if not names:
            raise NichelensError(f"{path.name} is not a MuData file: it has no modalities in 'mod'.")
        rna_names = _list_rna_modalities(root["mod"])
        problem = (
            f"{path.name} has several RNA modalities: {format_choices(rna_names)}."
            if rna_names
            else f"None of the modalities of {path.name} is named like RNA."
        )
        name = resolve_choice(
            "modality", names, options.modality, problem, rna_names[0] if len(rna_names) == 1 else None
        )
        dataset = replace(read_anndata_group(root["mod"][name], path, options), format_name="MuData")
        other_names = [other_name for other_name in names if other_name != name]
        note = f"The modality {name!r} is read" + (f", and not {format_choices(other_names)}." if other_names else ".")
        if not (rna_names or options.modality):
            note = (
                f"{WARNING_PREFIX}the only modality, {name!r}, is read as gene expression, but is not named like RNA."
            )
        dataset = _join_global_annotations(dataset.with_notes(note), root, name, path.name)
        dataset = dataset.with_alternatives("modality", name, names)
        return assign_anndata_positions(dataset, root["mod"][name], path, options.positions)


def _list_rna_modalities(modalities: Any) -> list[str]:
    """Return the modalities that are named like RNA, or else those whose features have 10x's type of genes."""

    def has_genes(name: str) -> bool:
        types = read_optional_element(modalities[name], "var/feature_types")
        return types is not None and bool((to_strings(types) == GENE_FEATURE_TYPE).any())

    rna_names = [name for name in modalities if RNA_NAME_PATTERN.fullmatch(normalize_header(name))]
    return rna_names or list(filter(has_genes, modalities))


def _join_global_annotations(dataset: RawDataset, root: Any, modality: str, file_name: str) -> RawDataset:
    """Add the global columns and embeddings, whose rows are the cells of all modalities in another order."""
    if "obs" not in root:
        return dataset
    obs, notes = read_annotations(root, "obs")
    rows = _find_global_rows(dataset.cell_ids, build_id_index(obs.index), root, modality)
    if rows is None:
        raise NichelensError(
            f"The global cells of {file_name} do not match those of its modality {modality!r}. Call update() on the "
            "MuData object, and save it again."
        )
    global_columns = {str(name): values.iloc[rows].reset_index(drop=True) for name, values in obs.items()}
    global_embeddings = {key: array[rows] for key, array in iter_embeddings(root, len(obs))}
    columns = _merge_entries(dict(dataset.columns.rename(columns=str)), global_columns, modality)
    embeddings = _merge_entries(dataset.embeddings, global_embeddings, modality)
    return replace(dataset, columns=pd.DataFrame(columns), embeddings=embeddings).with_notes(*notes)


def _find_global_rows(cell_ids: pd.Index, global_ids: pd.Index, root: Any, modality: str) -> np.ndarray | None:
    """Return the global row of each of the modality's cells, or None if a cell has none.

    `obsmap` holds each global cell's row in the modality, counted from 1, or 0. Ids can repeat, so they are used only
    if that array is missing, as in files from R, or is out of date.
    """
    modality_rows = np.ravel(read_optional_element(root, f"obsmap/{modality}"))
    if len(modality_rows) == len(global_ids) and modality_rows.dtype.kind in "iuf":
        rows = np.flatnonzero(modality_rows > 0)
        rows = rows[np.argsort(modality_rows[rows])]
        if len(rows) == len(cell_ids) and (global_ids[rows] == cell_ids).all():
            return rows
    if global_ids.equals(cell_ids):
        return np.arange(len(cell_ids))
    return rows if global_ids.is_unique and (rows := global_ids.get_indexer(cell_ids)).min(initial=0) >= 0 else None


def _merge_entries[T: (pd.Series, np.ndarray)](
    local_entries: dict[str, T], global_entries: dict[str, T], modality: str
) -> dict[str, T]:
    """Merge columns or embeddings by name, without the prefix `modality:`.

    If a global entry differs from the modality's entry of the same name, the latter retains its prefix.
    """
    prefix = f"{modality}:"
    entries = dict(local_entries)
    for name in filter(lambda name: name.startswith(prefix), global_entries):
        entries.setdefault(name.removeprefix(prefix), global_entries[name])
    for name in filter(lambda name: not name.startswith(prefix), global_entries):
        if name not in entries:
            entries[name] = global_entries[name]
        elif not _are_equal(entries[name], global_entries[name]):
            entries[prefix + name], entries[name] = entries[name], global_entries[name]
    return entries


def _are_equal(first: pd.Series | np.ndarray, second: pd.Series | np.ndarray) -> bool:
    """Compare columns as text, because MuData converts the global copy of a column to a nullable dtype."""
    if isinstance(first, pd.Series):
        return to_strings(first).equals(to_strings(second))
    return np.array_equal(first, second, equal_nan=True)
