"""Reader for AnnData (.h5ad or Zarr), including files that Nichelens exported."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.layers import GenePanels
from nichelens.data.core.scales import LOG_BASES, ValueScale
from nichelens.data.readers.common.genes import ENSEMBL_ID_PATTERN, GENE_FEATURE_TYPE
from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.import_options import NO_MATRIX, ImportOptions, resolve_choice
from nichelens.data.readers.common.limits import check_size_limits
from nichelens.data.readers.common.positions import find_position_columns
from nichelens.data.readers.common.raw_dataset import (
    PositionScale,
    RawDataset,
    build_feature_table,
    build_id_index,
)
from nichelens.data.readers.common.type_conversion import to_strings
from nichelens.data.readers.formats.anndata_elements import (
    get_matrix_shape,
    iter_matrices,
    open_anndata,
    read_annotations,
    read_matrix,
    read_optional_element,
    select_anndata_matrix,
)
from nichelens.data.readers.formats.anndata_positions import assign_anndata_positions
from nichelens.data.readers.formats.export_info import apply_export_info
from nichelens.data.readers.formats.proseg_ids import assign_proseg_ids
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.filesystem import is_directory

# Conventional `var` columns of gene symbols, in order of preference. The first three always override the index.
UNAMBIGUOUS_SYMBOL_COLUMNS = ("feature_name", "gene_symbol", "gene_symbols")
SYMBOL_COLUMNS = (*UNAMBIGUOUS_SYMBOL_COLUMNS, "symbol", "gene_name", "gene_names", "Gene", "features")
GENE_ID_COLUMNS = ("gene_id", "gene_ids", "ensembl_id", "gene_identifier", "feature_id", "Accession")
INDEX_OPTION = "(index)"  # the value of `ImportOptions.symbols` that selects `var_names`
MAX_EMBEDDING_DIMENSIONS = 256  # wider `obsm` arrays are not imported


def read_anndata(files: dict[str, Path], options: ImportOptions) -> RawDataset:
    """Read `files["counts"]`. `options` can select the matrix, the gene symbol column and the coordinates."""
    path = files["counts"]
    with open_anndata(path) as root:
        export_info = _read_export_info(root)
        dataset = read_anndata_group(root, path, options)
        if not export_info:
            return assign_anndata_positions(assign_proseg_ids(dataset), root, path, options.positions)
        dataset = apply_export_info(dataset, export_info, _read_exported_panels(root, len(dataset.features)))
        if options.positions in (None, "none", "spatial"):
            return dataset
        return assign_anndata_positions(replace(dataset, position_scale=PositionScale()), root, path, options.positions)


def read_anndata_cells(root: Any, path: Path, positions: str | None) -> RawDataset:
    """Read the ids, metadata and coordinates as `read_anndata` does, without the expression."""
    return assign_anndata_positions(assign_proseg_ids(_read_cells(root, path)), root, path, positions)


def read_anndata_group(root: Any, path: Path, options: ImportOptions) -> RawDataset:
    """Read the open AnnData group `root` of the file `path`. Its coordinates are still among the embeddings."""
    if "obs" in root and "var" not in root and path.parent.name == "tables" and is_directory(path):
        return _read_cells(root, path)  # a SpatialData store may have transcripts to count
    if "obs" not in root or "var" not in root:
        raise NichelensError(f"{path.name} is not an AnnData file: it has no 'obs' or no 'var'.")
    matrices = {name: element for name, element in iter_matrices(root) if get_matrix_shape(element)[1]}
    if not matrices or options.matrix == NO_MATRIX:
        return _read_cells(root, path)
    default_matrix = _select_default_matrix(matrices, _read_export_info(root))
    matrix_name = resolve_choice("matrix", list(matrices), options.matrix, default=default_matrix)
    check_size_limits(path.name, *get_matrix_shape(matrices[matrix_name]))
    dataset = _add_expression(_read_cells(root, path), root, matrices[matrix_name], matrix_name, path.name, options)
    return dataset.with_alternatives("matrix", matrix_name, list(matrices))


def _read_export_info(root: Any) -> dict[str, Any]:
    return json.loads(read_optional_element(root, "uns/nichelens") or "{}")


def _read_cells(root: Any, path: Path) -> RawDataset:
    """Read `obs` and `obsm` as a dataset without genes."""
    obs, notes = read_annotations(root, "obs")
    return RawDataset(
        format_name="AnnData (Zarr)" if is_directory(path) else "AnnData",
        features=build_feature_table([]),
        values=sparse.csr_array((len(obs), 0), dtype=np.float32),
        cell_ids=build_id_index(obs.index),
        columns=obs.reset_index(drop=True),
        embeddings=dict(iter_embeddings(root, len(obs))),
        notes=tuple(notes),
    )


def _add_expression(
    dataset: RawDataset, root: Any, element: Any, matrix_name: str, file_name: str, options: ImportOptions
) -> RawDataset:
    """Add the stored matrix `element`, which `iter_matrices` calls `matrix_name`, and its genes."""
    var, _ = read_annotations(root, "raw/var" if matrix_name == "raw" else "var")
    symbol_options = _list_symbol_options(var)
    symbol_column = resolve_choice("symbols", symbol_options, options.symbols, default=_select_symbol_column(var))
    dataset = replace(
        dataset,
        features=_build_features(var, symbol_column),
        values=read_matrix(element, file_name),
        value_kind="expected counts" if "uns/proseg_run" in root else None,
        value_scale=_read_log_scale(root) if matrix_name == "X" else None,
        notes=(f"Expression is read from {matrix_name}.", *dataset.notes),
    )
    if symbol_column != INDEX_OPTION and "uns/nichelens" not in root:
        dataset = dataset.with_notes(f"Gene symbols are read from the column {symbol_column!r}.")
    return dataset.with_alternatives("symbols", symbol_column, symbol_options)


def _select_default_matrix(matrices: dict[str, Any], export_info: dict[str, Any]) -> str:
    """Return the matrix to read by default. An export is searched too, because X may have been normalized later."""
    if export_info and not export_info["is_counts"] and "X" in matrices:
        return "X"
    # resolVI's layers are model estimates.
    observed_matrices = {name: element for name, element in matrices.items() if not name.startswith("layers/resolvi_")}
    return select_anndata_matrix(observed_matrices or matrices)


def _read_log_scale(root: Any) -> ValueScale | None:
    """Return the scale that `scanpy.pp.log1p` recorded, if any."""
    if "uns/log1p" not in root:
        return None
    base = read_optional_element(root, "uns/log1p/base") or math.e
    return next((scale for scale, scale_base in LOG_BASES.items() if math.isclose(base, scale_base)), None)


def _list_symbol_options(var: pd.DataFrame) -> list[str]:
    """Return the valid values of `ImportOptions.symbols`: the index and the non-numeric columns of `var`."""
    return [INDEX_OPTION, *(str(name) for name, values in var.items() if not pd.api.types.is_numeric_dtype(values))]


def _select_symbol_column(var: pd.DataFrame) -> str:
    """Return the column of `var` that holds the gene symbols, or `INDEX_OPTION` if the index does."""
    column = find_column(_list_symbol_options(var)[1:], *SYMBOL_COLUMNS)
    if column is None:
        return INDEX_OPTION
    index = to_strings(var.index)
    has_id_index = _is_mostly_ensembl_ids(index) or index.str.fullmatch(r"\d+").all()
    # If the index was made unique (CD99-1), a column that mostly equals it has the original symbols.
    matches_index = (to_strings(var[column]).fillna("").to_numpy() == index.to_numpy()).sum() > len(index) / 2
    return column if has_id_index or matches_index or column in UNAMBIGUOUS_SYMBOL_COLUMNS else INDEX_OPTION


def _is_mostly_ensembl_ids(names: pd.Series) -> bool:
    return bool(names.str.fullmatch(ENSEMBL_ID_PATTERN).sum() > len(names) / 2)


def _build_features(var: pd.DataFrame, symbol_column: str) -> pd.DataFrame:
    """Build the feature table from `var`, with the symbols of `symbol_column`."""
    symbols = index = to_strings(var.index)
    if symbol_column != INDEX_OPTION:
        symbols = to_strings(var[symbol_column]).reset_index(drop=True).fillna(index)
    ids = index if _is_mostly_ensembl_ids(index) else None
    if id_column := find_column(var, *GENE_ID_COLUMNS):
        ids = var[id_column]
    type_column = find_column(var, "feature_types", "feature_type")
    # CELLxGENE stores gene biotypes under the same name, so the values are checked.
    has_types = type_column and (to_strings(var[type_column]) == GENE_FEATURE_TYPE).any()
    return build_feature_table(symbols, ids, var[type_column] if has_types else None)


def iter_embeddings(root: Any, n_cells: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the numeric `obsm` entries with 2 to `MAX_EMBEDDING_DIMENSIONS` columns, as (key, array)."""
    for key in root["obsm"] if "obsm" in root else ():
        element = root["obsm"][key]
        shape = getattr(element, "shape", None) or (n_cells, len(element.attrs.get("column-order", ())))
        if len(shape) == 2 and shape[0] == n_cells and 2 <= shape[1] <= MAX_EMBEDDING_DIMENSIONS:
            value = read_optional_element(root["obsm"], key)
            if isinstance(value, pd.DataFrame):
                pairs = find_position_columns(value) if shape[1] != 3 else []
                value = value[list(pairs[0])] if pairs else value
            if (array := np.asarray(value)).dtype.kind in "fiu":
                yield key, array


def _read_exported_panels(root: Any, n_genes: int) -> GenePanels | None:
    """Read the gene panels of a Nichelens export, or return None if they are missing or do not match `n_genes`."""
    is_measured = read_optional_element(root, "varm/measured_by_panel")
    cell_panel_indices = read_optional_element(root, "obsm/gene_panel")
    if is_measured is None or cell_panel_indices is None or len(is_measured) != n_genes:
        return None
    return GenePanels(np.asarray(is_measured, bool).T, np.asarray(cell_panel_indices)[:, 0].astype(np.int32))
