"""Exports a dataset and its current results as AnnData, in a form that `nichelens add` reads back unchanged."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.cell_filters import QC_PASS_COLUMN
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.layers import GenePanels, GeneratedLayer, SparseLayer
from nichelens.data.core.layout_verdicts import list_dataset_verdicts
from nichelens.data.core.outdated import list_outdated_warnings
from nichelens.data.core.results import Result
from nichelens.data.export.annotations import (
    CellAnnotations,
    assign_unique_keys,
    collect_annotations,
    list_category_colours,
    read_result_tables,
)
from nichelens.data.export.imported_cells import expand_rows, read_corrected_rows
from nichelens.data.export.imputed_expression import (
    IMPUTED_EXPRESSION_KEY,
    build_imputed_expression,
    require_imputed_genes,
    split_gene_names,
)
from nichelens.data.export.planning import (
    FLOAT32_BYTES,
    FillValue,
    count_nan_entries,
    get_raw_layer,
    should_include_generated,
)
from nichelens.data.readers.common.matrices import stack_blocks
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count, pluralize
from nichelens.data.store.atomic_io import stage_file

BLOCK_VALUES = 1_000_000  # n_cells * n_genes per block, which bounds the temporary arrays
MEASURED_COLUMN = "measured_in_all_cells"
RESERVED_KEYS = ("", ".", "_index", "__categories")  # invalid in HDF5, or reserved by anndata


def to_anndata(
    dataset: Dataset,
    *,
    generated: bool | None = None,
    unmeasured: FillValue | None = None,
    imputed_genes: str | Sequence[str] = (),
) -> ad.AnnData:
    """Return all imported cells in input order as an AnnData that shares no memory with the library.

    See `write_h5ad` for the parameters.
    """
    adata = _build_anndata(dataset, generated, None, unmeasured, imputed_genes)
    adata.X = _copy_mapped_arrays(adata.X)
    for key in _list_sparse_layers(adata):
        adata.layers[key] = _copy_mapped_arrays(adata.layers[key])
    return adata


def write_h5ad(
    dataset: Dataset,
    path: Path,
    *,
    generated: bool | None = None,
    cells: np.ndarray | None = None,
    unmeasured: FillValue | None = None,
    imputed_genes: str | Sequence[str] = (),
) -> list[str]:
    """Write a dataset and its current results to an .h5ad file, atomically.

    Parameters
    ----------
    generated
        Whether to include the dense generated layer. None includes it up to `MAX_DEFAULT_GENERATED_SIZE` entries.
    cells
        The indices, among the passing cells, of those to export. None exports every imported cell, with NaN for the
        results of excluded ones. The tables of results are exported only with all cells.
    unmeasured
        The value of a gene that is not on a cell's panel. None selects NaN up to `MAX_DEFAULT_NAN_COUNT` such entries,
        and zero above that.
    imputed_genes
        The imputed genes to write to `obsm`, as `resolve_imputed_genes` takes them.

    Returns
    -------
    Notes for the user about the mapping verdict, outdated results, omitted layers, and imputed and unmeasured genes.
    """
    adata = _build_anndata(dataset, generated, cells, unmeasured, imputed_genes)
    with stage_file(path) as temporary_path, ad.settings.override(allow_write_nullable_strings=False):
        adata.write_h5ad(temporary_path, convert_strings_to_categoricals=False)
    notes = [*list_dataset_verdicts(dataset), *list_outdated_warnings(dataset)]
    if cells is None and dataset.filter_fingerprint:
        notes.append(
            f"The file includes the cells that the filter excludes. To drop them: adata[adata.obs[{QC_PASS_COLUMN!r}]]."
        )
    if IMPUTED_EXPRESSION_KEY in adata.obsm:
        notes += require_imputed_genes(dataset).result.notes
    if generated is None and dataset.get_layers_result() and not should_include_generated(*adata.shape, None):
        size_gb = adata.n_obs * adata.n_vars * FLOAT32_BYTES / 1e9
        notes.append(f"The generated layer ({size_gb:.1f} GB) is left out; --generated adds it.")
    if MEASURED_COLUMN in adata.var and (incomplete_count := int((~adata.var[MEASURED_COLUMN]).sum())):
        fill_text = "NaN" if count_nan_entries(_get_source(dataset, cells), cells, unmeasured) else "0"
        notes.append(
            f"{format_count(incomplete_count, 'gene')} {pluralize(incomplete_count, 'was', 'were')} not measured in "
            f"some cells, and {pluralize(incomplete_count, 'is', 'are')} {fill_text} there. Before normalising or "
            f"testing, subset to the other genes: adata[:, adata.var[{MEASURED_COLUMN!r}]]."
        )
    return notes


def _build_anndata(
    dataset: Dataset,
    generated: bool | None,
    cell_indices: np.ndarray | None,
    unmeasured: FillValue | None,
    imputed_genes: str | Sequence[str],
) -> ad.AnnData:
    """Build the export. With all cells and no NaN entries, its sparse matrices are the library's read-only files."""
    if unmeasured not in (None, "nan", "zero"):
        raise NichelensError(f"unmeasured={unmeasured!r} is not valid. Use 'nan' or 'zero'.")
    source = _get_source(dataset, cell_indices)
    row_indices = np.arange(source.n_cells) if cell_indices is None else cell_indices
    result_indices = np.arange(dataset.n_cells) if cell_indices is None else cell_indices
    expand = partial(expand_rows, dataset) if cell_indices is None else np.asarray
    annotations = collect_annotations(dataset, cell_indices, escape_name=_escape_hdf5_name)
    raw_layer = get_raw_layer(source)
    raw_matrix = _subset_layer(raw_layer, cell_indices)
    adata = ad.AnnData(raw_matrix, obs=_build_obs(annotations, source.cell_ids[row_indices]), var=_build_var(dataset))
    gene_panels = GenePanels(raw_layer.gene_panels.is_measured, raw_layer.gene_panels.cell_panel_indices[row_indices])
    if not gene_panels.is_measured.all():
        adata.var[MEASURED_COLUMN] = source.get_measured_genes(row_indices)
        adata.varm["measured_by_panel"] = gene_panels.is_measured.T.copy()
        adata.obsm["gene_panel"] = gene_panels.cell_panel_indices[:, None]
    if split_gene_names(imputed_genes):
        table = build_imputed_expression(dataset, imputed_genes, cell_indices)
        column_names = pd.Index(list(_assign_hdf5_keys(table).values()), dtype=object)
        adata.obsm[IMPUTED_EXPRESSION_KEY] = pd.DataFrame(expand(table.to_numpy()), adata.obs_names, column_names)
    adata.obsm.update({key: np.array(array) for key, array in annotations.arrays.items()})
    if dataset.is_spatial:
        adata.uns["spatial_units"] = "um" if dataset.manifest.unit else "unknown"
    if result := dataset.get_layers_result():
        prefix = result.provides.layer_prefix
        corrected_matrix = adata.layers[f"{prefix}_corrected"] = (
            sparse.csr_matrix(read_corrected_rows(dataset, 0, source.n_cells))
            if cell_indices is None
            else _subset_layer(dataset.sparse_layer("corrected"), cell_indices)
        )
        residuals = raw_matrix.data - corrected_matrix.data  # the two matrices have the same sparsity pattern
        adata.layers[f"{prefix}_residual"] = sparse.csr_matrix(
            (residuals, raw_matrix.indices, raw_matrix.indptr), raw_matrix.shape
        )
        if should_include_generated(*adata.shape, generated):
            generated_layer = GeneratedLayer(result, dataset.sparse_layer().gene_panels)
            adata.layers[f"{prefix}_generated"] = expand(_decode_layer(generated_layer, result_indices))
    if count_nan_entries(source, cell_indices, unmeasured):
        adata.X = _fill_unmeasured(raw_matrix, gene_panels)
        for key in _list_sparse_layers(adata):
            adata.layers[key] = _fill_unmeasured(adata.layers[key], gene_panels)
    if cell_indices is None:  # the tables describe all cells
        adata.uns["nichelens_tables"] = {result.task: _read_tables(result) for result in dataset.list_current_results()}
    for name, key in annotations.column_keys.items():
        if dataset.columns[name].kind == "category":
            categories = adata.obs[key].astype("category").cat.categories
            adata.uns[f"{key}_colors"] = np.array(list_category_colours(dataset, name, categories), "U7")
    adata.uns["nichelens"] = json.dumps(annotations.description)
    return adata


def _get_source(dataset: Dataset, cell_indices: np.ndarray | None) -> Dataset:
    """Return the snapshot whose cells are exported: all imported cells, or the passing ones for a selection."""
    return dataset.unfiltered if cell_indices is None else dataset


def _build_obs(annotations: CellAnnotations, cell_ids: pd.Index) -> pd.DataFrame:
    columns = {key: _to_portable_dtype(values) for key, values in annotations.columns.items()}
    return pd.DataFrame(columns).set_axis(cell_ids.astype(object))


def _build_var(dataset: Dataset) -> pd.DataFrame:
    var = dataset.genes.astype(object).rename(columns={"symbol": "gene_symbol", "id": "gene_id"})
    return var.set_axis(pd.Index(var.pop("name"), dtype=object).rename(None))


def _subset_layer(layer: SparseLayer, cell_indices: np.ndarray | None) -> sparse.csr_matrix:
    return sparse.csr_matrix(layer.by_cell if cell_indices is None else layer.by_cell[cell_indices])


def _copy_mapped_arrays(matrix: Any) -> sparse.csr_matrix:
    """Return `matrix` with copies of its read-only arrays, which are the library's."""
    arrays = (np.require(array, requirements="W") for array in (matrix.data, matrix.indices, matrix.indptr))
    return sparse.csr_matrix(tuple(arrays), matrix.shape)


def _list_sparse_layers(adata: ad.AnnData) -> list[str]:
    return [key for key, layer in adata.layers.items() if key is not None and sparse.issparse(layer)]


def _decode_layer(layer: GeneratedLayer, cell_indices: np.ndarray) -> np.ndarray:
    """Return the dense generated layer of the cells `cell_indices`, with NaN for unmeasured genes."""
    gene_panels = layer.gene_panels
    n_genes = gene_panels.is_measured.shape[1]
    values = np.empty((len(cell_indices), n_genes), np.float32)
    block_size = max(1, BLOCK_VALUES // n_genes)
    for start in range(0, len(cell_indices), block_size):
        block = slice(start, start + block_size)
        is_measured = gene_panels.is_measured[gene_panels.cell_panel_indices[cell_indices[block]]]
        values[block] = np.where(is_measured, layer.decode_block(cell_indices[block], slice(None)), np.nan)
    return values


def _fill_unmeasured(matrix: Any, gene_panels: GenePanels) -> sparse.csr_matrix:
    """Return a copy of the sparse `matrix` with explicit NaN entries, so that no tool mistakes them for zero counts."""
    n_cells, n_genes = matrix.shape
    nan_rows = sparse.csr_array(np.where(gene_panels.is_measured, 0, np.nan), dtype=np.float32)  # one per panel
    block_size = max(1, BLOCK_VALUES // n_genes)
    blocks = (slice(start, start + block_size) for start in range(0, n_cells, block_size))
    filled_blocks = (
        sparse.csr_array(matrix[block]) + nan_rows[gene_panels.cell_panel_indices[block]] for block in blocks
    )
    return sparse.csr_matrix(stack_blocks(filled_blocks, n_genes))


def _read_tables(result: Result) -> dict[str, pd.DataFrame]:
    return {key: _to_portable_table(table) for key, table in read_result_tables(result).items()}


def _to_portable_table(table: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({key: _to_portable_dtype(table[name]) for name, key in _assign_hdf5_keys(table).items()})


def _to_portable_dtype(values: pd.Series) -> pd.Series:
    """Convert pandas' string and nullable float dtypes to dtypes that every version of anndata reads."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        categories = values.cat.categories
        if not pd.api.types.is_numeric_dtype(categories):
            categories = pd.Index([str(name) for name in categories], dtype=object)
        return pd.Series(pd.Categorical.from_codes(values.cat.codes, categories, values.cat.ordered))
    if pd.api.types.is_float_dtype(values):
        return values.astype(getattr(values.dtype, "numpy_dtype", values.dtype))
    if pd.api.types.is_numeric_dtype(values):
        return values
    strings = values.astype("string")
    return _to_portable_dtype(strings.astype("category")) if strings.hasnans else strings.astype(object)


def _assign_hdf5_keys(names: Iterable[str]) -> dict[str, str]:
    return assign_unique_keys(names, (), _escape_hdf5_name)


def _escape_hdf5_name(name: str) -> str:
    """Return a valid HDF5 key. A slash is replaced, because it would create a nested group."""
    return f"column{name}" if name in RESERVED_KEYS else name.replace("/", "_")
