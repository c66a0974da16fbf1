"""Non-negative matrix factorization (NMF) and non-negative least squares, by coordinate descent.

The fit is scikit-learn's default solver with an NNDSVD start (Boutsidis and Gallopoulos 2008). Importing scikit-learn
would take longer than the fit.
"""

import numpy as np

# Convergence is not required, since late iterations only move weight between overlapping factors.
MAX_FIT_ITERATIONS = 400
MAX_PROJECTION_ITERATIONS = 300
TOLERANCE = 1e-4
N_POWER_ITERATIONS, N_EXTRA_AXES = 7, 10  # of the randomized singular value decomposition
MIN_START_VALUE = 1e-6


def fit_nmf(features: np.ndarray, n_factors: int, seed: int) -> tuple[np.ndarray, float]:
    """Factorize the float32 `features` of shape (n_rows, n_features).

    Returns
    -------
    factors
        The factors that any row uses. Shape (at most n_factors, n_features).
    explained_variance
        The fraction of the variance that they reproduce.
    """
    loadings, factors = _initialize_nndsvd(features, n_factors, seed)
    initial_violation = None
    for _ in range(MAX_FIT_ITERATIONS):
        violation = _update_rows(loadings, factors @ factors.T, np.ascontiguousarray((features @ factors.T).T))
        violation += _update_rows(factors, loadings @ loadings.T, loadings @ features)
        initial_violation = initial_violation or violation
        if violation <= TOLERANCE * initial_violation:
            break
    residuals = loadings.T @ factors
    residuals -= features
    error = np.einsum("ij,ij->i", residuals, residuals).sum(dtype=np.float64)
    np.subtract(features, features.mean(axis=0, dtype=np.float64).astype(np.float32), out=residuals)
    sum_of_squares = np.einsum("ij,ij->i", residuals, residuals).sum(dtype=np.float64)
    explained_variance = 1 - error / sum_of_squares if sum_of_squares > 1e-9 else 1.0
    return factors[loadings.any(axis=1) & factors.any(axis=1)].astype(np.float64), float(max(explained_variance, 0))


def solve_loadings(products: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return the non-negative least squares loadings (n_rows, n_factors), given `products = features @ factors.T`."""
    gram = (factors @ factors.T).astype(np.float32)
    scaled_gram, targets = gram / np.diag(gram)[:, None], np.ascontiguousarray((products / np.diag(gram)).T)
    loadings = np.zeros_like(targets)
    for _ in range(MAX_PROJECTION_ITERATIONS):
        previous_loadings = loadings.copy()
        for factor in range(len(factors)):
            loadings[factor] = np.maximum(loadings[factor] + targets[factor] - scaled_gram[factor] @ loadings, 0)
        if np.abs(loadings - previous_loadings).max() < TOLERANCE:
            break
    return loadings.T


def _update_rows(rows: np.ndarray, gram: np.ndarray, targets: np.ndarray) -> float:
    """Minimize over each of `rows` in turn, in place. Return the 1-norm of the projected gradient."""
    violation = 0.0
    for index in np.flatnonzero(np.diag(gram)):
        gradient = gram[index] @ rows - targets[index]
        violation += float(np.abs(gradient) @ ((rows[index] > 0) | (gradient < 0)))
        np.maximum(rows[index] - gradient / gram[index, index], 0, out=rows[index])
    return violation


def _initialize_nndsvd(features: np.ndarray, n_factors: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return loadings (n_factors, n_rows) and factors from the larger signed part of each pair of singular vectors."""
    axes = np.random.default_rng(seed).standard_normal((features.shape[1], n_factors + N_EXTRA_AXES), np.float32)
    for _ in range(N_POWER_ITERATIONS):
        axes = np.linalg.qr(features.T @ (features @ axes))[0]
    scores = features @ axes
    rotation = np.linalg.eigh(scores.T.astype(np.float64) @ scores)[1][:, ::-1][:, :n_factors].astype(np.float32)
    loadings, factors = (np.zeros((n_factors, size), np.float32) for size in features.shape)
    for index, (score, axis) in enumerate(zip((scores @ rotation).T, (axes @ rotation).T, strict=True)):
        parts = [(np.maximum(sign * score, 0), np.maximum(sign * axis, 0)) for sign in (1, -1)]
        left, right = max(parts, key=lambda part: float(np.linalg.norm(part[0]) * np.linalg.norm(part[1])))
        if left.any() and right.any():
            balance = np.sqrt(np.linalg.norm(right) / np.linalg.norm(left))
            loadings[index], factors[index] = left * balance, right / balance
    return loadings * (loadings >= MIN_START_VALUE), factors * (factors >= MIN_START_VALUE)
