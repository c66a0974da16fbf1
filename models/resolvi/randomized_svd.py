"""A randomized SVD (Halko et al. 2011) of a sparse matrix. Unlike scikit-learn's, its products run in threads."""

import numpy as np
from scipy import sparse

from nichelens.data.core.transposition import split_by_entries
from nichelens.data.runtime.parallel import parallel_map

N_POWER_ITERATIONS, N_OVERSAMPLES = 3, 10
BLOCK_ENTRIES = 600_000  # fixed, so that the order of summation does not depend on the number of threads
MIN_RELATIVE_EIGENVALUE = 1e-6  # smaller ones are rounding errors of float32 products


def compute_randomized_svd(matrix: sparse.csr_array, n_components: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest singular values of `matrix`, and its (n_columns, n_components) right singular vectors."""
    blocks = [matrix[start:stop] for start, stop in split_by_entries(matrix.indptr, BLOCK_ENTRIES)]

    def multiply_by_gram_matrix(vectors: np.ndarray) -> np.ndarray:
        vectors = np.ascontiguousarray(vectors, matrix.dtype)
        return sum(parallel_map(lambda block: block.T @ (block @ vectors), blocks), np.zeros(vectors.shape))

    basis = np.random.default_rng(seed).standard_normal((matrix.shape[1], n_components + N_OVERSAMPLES))
    for _ in range(N_POWER_ITERATIONS):
        basis = np.linalg.qr(multiply_by_gram_matrix(basis))[0]
    # This is `matrix.T` times an orthonormal basis of `matrix @ basis`, without forming that tall array.
    product = multiply_by_gram_matrix(basis)
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ product)
    projection = product @ (eigenvectors / np.sqrt(np.maximum(eigenvalues, MIN_RELATIVE_EIGENVALUE * eigenvalues[-1])))
    singular_vectors, singular_values, _ = np.linalg.svd(projection, full_matrices=False)
    return singular_values[:n_components], singular_vectors[:, :n_components]
