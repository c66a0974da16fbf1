"""Tests of the block-wise storage of matrices that do not fit in memory."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from nichelens.data.core import transposition
from nichelens.data.readers.common import matrices
from nichelens.data.readers.common.raw_dataset import RawDataset
from nichelens.data.readers.pipeline.importer import read_dataset
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store import scratch_arrays
from nichelens.data.store.array_files import write_blocks
from tests.readers.builders import COUNTS, build_anndata, write_anndata


def build_matrix(n_cells, n_genes):
    counts = np.random.default_rng(0).poisson(0.5, (n_cells, n_genes))
    counts[:7] = counts[-3:] = counts[:, 2] = 0
    return sparse.csr_array(counts, dtype=np.float32)


def is_memory_mapped(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return isinstance(array, np.memmap)


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("values_per_block", [3, 100, 10**6])
def test_transposition_equals_scipy(tmp_path, monkeypatch, index_dtype, values_per_block):
    monkeypatch.setattr(transposition, "MAX_VALUES_PER_BLOCK", values_per_block)
    monkeypatch.setattr(transposition, "select_index_dtype", lambda _: index_dtype)
    matrix = build_matrix(200, 20)
    matrix.indices, matrix.indptr = matrix.indices.astype(index_dtype), matrix.indptr.astype(index_dtype)
    indptr = transposition.write_by_gene(matrix, matrix.data, tmp_path / "values.npy", tmp_path / "indices.npy")
    indices, expected = np.load(tmp_path / "indices.npy"), matrix.tocsc()
    assert indices.dtype == indptr.dtype == index_dtype
    np.testing.assert_array_equal(indptr, expected.indptr)
    np.testing.assert_array_equal(indices, expected.indices)
    np.testing.assert_array_equal(np.load(tmp_path / "values.npy"), expected.data)


def test_row_ranges_cover_more_entries_than_int32_counts():
    indptr = np.arange(7) * 10**9
    assert list(transposition.split_by_entries(indptr, 2 * 10**9)) == [(0, 2), (2, 4), (4, 6)]


def test_transposition_allocates_only_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(transposition, "MIN_VALUES_PER_BLOCK", 5000)
    monkeypatch.setattr(transposition, "MAX_VALUES_PER_BLOCK", 5000)
    matrix = build_matrix(100_000, 20)
    tracemalloc.start()
    transposition.defer_by_gene_values(matrix, matrix.data).write(tmp_path / "values.npy")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < matrix.data.nbytes / 2
    np.testing.assert_array_equal(np.load(tmp_path / "values.npy"), matrix.tocsc().data)


def test_incomplete_array_file_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="3 elements were written"):
        write_blocks(tmp_path / "array.npy", [np.ones(3)], np.float32, (4,))


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix])
def test_large_matrix_is_read_into_a_temporary_file(tmp_path, monkeypatch, storage):
    monkeypatch.setattr(matrices, "VALUES_PER_BLOCK", 16)
    monkeypatch.setattr(scratch_arrays, "get_memory_limit_bytes", lambda: 800)
    path = write_anndata(build_anndata(storage(COUNTS)), tmp_path)
    values = read_dataset([path], scratch_directory=tmp_path).values
    np.testing.assert_array_equal(values.toarray(), COUNTS)
    assert is_memory_mapped(values.data)
    with pytest.raises(NichelensError, match="Cannot write a temporary file"):
        read_dataset([path], scratch_directory=tmp_path / "missing")


def test_removing_cells_does_not_copy_a_large_matrix_into_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "VALUES_PER_BLOCK", 50)
    monkeypatch.setattr(scratch_arrays, "get_memory_limit_bytes", lambda: 800)
    matrix, cell_mask = build_matrix(200, 20), (np.arange(200) % 3 > 0) & (np.arange(200) > 30)
    dataset = RawDataset(
        format_name="test",
        values=matrix,
        features=pd.DataFrame(index=range(20)),
        cell_ids=pd.RangeIndex(200).astype(str),
        columns=pd.DataFrame(index=range(200)),
    )
    with scratch_arrays.use_scratch_directory(tmp_path):
        values = dataset.select_cells(cell_mask).values
    np.testing.assert_array_equal(values.toarray(), matrix.toarray()[cell_mask])
    assert is_memory_mapped(values.data)
    assert is_memory_mapped(values.indices)
