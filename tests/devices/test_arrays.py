"""Arrays on a device give the values and the types of NumPy and SciPy."""

import numpy as np
import pytest
from scipy import sparse, special

from nichelens.models.nn.arrays import sparse as device_sparse
from nichelens.models.nn.arrays.functions import UFUNCS
from nichelens.models.nn.device import to_device, use_device
from nichelens.models.stats.arrays import build_one_hot, is_on_device, sum_rows_by_group, to_host_csr
from nichelens.models.stats.categorical import find_top_k, sample_categorical, softmax
from nichelens.models.stats.distances import compute_distances

RNG = np.random.default_rng(0)
VALUES = RNG.uniform(0.1, 2, (6, 5)).astype(np.float32)
COUNTS = sparse.csr_array(RNG.poisson(0.7, (30, 8)) * (np.arange(30) % 7 > 0)[:, None], dtype=np.float32)
ROWS = np.array([4, 0, 4, 2])


def assign_elements(values):
    values = values.copy()
    values[ROWS[1:], 1:3] = VALUES[:3, :2].astype(float)
    values[values > 1.5] = 0
    values.ravel()[np.array([0, 7])] *= 2
    values[:, 1:] /= np.float64(3)
    return values


DENSE_OPERATIONS = {
    "Python scalars keep float32": lambda x: 2 / (1 - x * 0.1) ** 2,
    "NumPy scalars promote": lambda x: x * np.float64(2),
    "host operands promote": lambda x: np.arange(5) + x @ np.eye(5),
    "booleans": lambda x: (x > 1) * x + ~(x < 0.5) @ np.ones(5, np.float32)[:, None],
    "integer division": lambda x: (x * 10).astype(np.int32) / 4,
    "indexing": lambda x: x[ROWS[:, None], ROWS][None, ::2].T,
    "assignment": assign_elements,
    "reductions": lambda x: np.stack([x.sum(axis=0), x.mean(axis=0), x.std(axis=0), x.max(axis=0), x.min(axis=0)]),
    "sum in float64": lambda x: x.sum(axis=1, keepdims=True, dtype=np.float64),
    "positions of extremes": lambda x: np.column_stack([(x > 1).argmax(axis=1), x.argmin(axis=1), (x > 1.9).any(1)]),
    "norm": lambda x: np.linalg.norm(x, axis=1),
    "selection": lambda x: np.where(x > 1, x, np.inf) * np.where(x > 0.5, np.float32(2), np.float32(3)).clip(2.5, 4),
    "segments": lambda x: np.add.reduceat(np.add.reduceat(x, np.array([0, 1, 4])), [0, 2], axis=1),
    "bins": lambda x: np.bincount(x.argmax(axis=1), x[:, 0], 7),
    "repetition": lambda x: np.repeat(x[:, 0], np.diff(np.flatnonzero(x > 0.3))[:6]),
    "contractions": lambda x: np.tensordot(VALUES[0], x.T, 1) + np.einsum("ij,ij->i", x, VALUES),
    "joining": lambda x: np.vstack([np.hstack(np.array_split(x, 2)), np.dstack([x, VALUES]).reshape(6, 10)]),
    "creation": lambda x: np.full((2, 3), 1.5, np.float32, like=x) + np.zeros(3, like=x) + np.arange(3, like=x),
    "taking": lambda x: np.take_along_axis(x.take(ROWS, axis=1), x[:, :4].argsort(axis=1), axis=1),
    "softmax": lambda x: softmax(30 * x),
    "top k": lambda x: find_top_k(x, 3),
    "sampling": lambda x: sample_categorical(x * (x > 0.6), 20, np.random.default_rng(0)),
    "distances": lambda x: compute_distances(x, VALUES[:2] + 1.0),
}
SPARSE_OPERATIONS = {
    "rows": lambda matrix: matrix[np.array([7, 3, 3, 0])].toarray(),
    "no rows": lambda matrix: matrix[ROWS[:0]].toarray(),
    "columns": lambda matrix: matrix[:, np.arange(8) % 3 > 0].toarray(),
    "dense product": lambda matrix: matrix @ VALUES.ravel()[:24].reshape(8, 3),
    "sparse product": lambda matrix: to_host_csr(matrix @ build_one_hot(np.arange(8) % 3, 3)).toarray(),
    "row sums": lambda matrix: matrix.sum(axis=1),
    "group sums": lambda matrix: sum_rows_by_group(matrix, np.arange(30) % 4, 5),
}


def assert_matches(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("operation", DENSE_OPERATIONS.values(), ids=DENSE_OPERATIONS)
def test_dense_operation_matches_numpy_and_stays_on_the_device(accelerator, operation):
    with use_device(accelerator):
        actual = operation(to_device(VALUES))
    assert is_on_device(actual)
    assert_matches(actual, operation(VALUES))


def test_every_ufunc_matches_numpy(accelerator):
    for ufunc in UFUNCS:
        is_bitwise = ufunc in (np.invert, np.bitwise_and, np.bitwise_or)
        operands = [values > 1 if is_bitwise else values for values in (VALUES[:5], VALUES[1:])][: ufunc.nin]
        with use_device(accelerator):
            assert_matches(ufunc(*map(to_device, operands)), ufunc(*operands))


@pytest.mark.parametrize("operation", SPARSE_OPERATIONS.values(), ids=SPARSE_OPERATIONS)
def test_sparse_operation_matches_scipy_across_blocks(accelerator, monkeypatch, operation):
    monkeypatch.setattr(device_sparse, "MAX_BLOCK_ELEMENTS", 30)
    with use_device(accelerator):
        assert_matches(operation(to_device(COUNTS)), operation(COUNTS))


def test_unlisted_function_runs_on_the_host_and_cannot_lose_a_write(accelerator):
    with use_device(accelerator):
        values = to_device(VALUES)
    assert np.median(values) == np.median(VALUES)
    np.testing.assert_array_equal(special.erf(values), special.erf(VALUES))
    with pytest.raises(ValueError, match="read-only"):
        np.fill_diagonal(values, 0)
    with pytest.raises(ValueError, match="read-only"):
        np.sin(VALUES, out=values)


def test_cpu_uses_the_arrays_themselves():
    assert to_device(VALUES) is VALUES
    assert to_device(COUNTS) is COUNTS
