"""UMAP's stochastic gradient descent.

It is implemented here because umap-learn compiles for 40 s on first use, and repeats part of that in every process.
Forces are read from a table by squared distance, because evaluating their powers would take most of the time.
"""

import numba
import numpy as np
from scipy import sparse

from nichelens.data.runtime.progress import Progress

# The parameters of the embedding similarity 1 / (1 + a * distance^(2b)), fitted for min_dist = 0.3.
CURVE_A, CURVE_B = 0.9922, 1.1122
N_NEGATIVE_SAMPLES = 5  # per edge
GRADIENT_CLIP = np.float32(4)
# A table is indexed by the exponent and the first 7 mantissa bits of a float32, so its relative error is below 1%.
TABLE_SHIFT = 16
LCG_MULTIPLIER, LCG_INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)  # Knuth's MMIX


def optimize_embedding(embedding: np.ndarray, edge_weights: sparse.csr_array, seed: int, progress: Progress) -> None:
    """Minimize UMAP's cross-entropy over the float32 `embedding` (n_points, 2), in place."""
    edges, tables = edge_weights.tocoo(), build_force_tables()
    # Consecutive edges with different heads do not wait for each other's updates.
    order = np.argsort(np.arange(edges.nnz) - edge_weights.indptr[edges.row], kind="stable")
    heads, tails = edges.row[order].astype(np.uint32), edges.col[order].astype(np.uint32)
    weights, n_epochs = edges.data[order].astype(np.float32), 500 if len(embedding) <= 5000 else 200
    for epoch, state in enumerate(np.random.default_rng(seed).integers(2**64, size=n_epochs, dtype=np.uint64)):
        _run_epoch(embedding, heads, tails, weights, *tables, epoch, n_epochs, state)
        progress.report_fraction((epoch + 1) / n_epochs)


def build_force_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return the attraction and the repulsion per unit of distance, for each bin of the squared distance."""
    bin_centres = (np.arange(1 << (32 - TABLE_SHIFT), dtype=np.uint32) << TABLE_SHIFT) + (1 << (TABLE_SHIFT - 1))
    max_bits = np.float32(1e30).view(np.uint32)  # any bit pattern has an entry, because the kernel checks no index
    squared_distances = np.minimum(bin_centres, max_bits).view(np.float32).astype(np.float64) + 1e-12
    powers = CURVE_A * squared_distances**CURVE_B
    factors = 2 * CURVE_B / (1 + powers)
    attraction, repulsion = -factors * powers / squared_distances, factors / (squared_distances + 0.001)
    return attraction.astype(np.float32), repulsion.astype(np.float32)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _run_epoch(
    embedding: np.ndarray,
    heads: np.ndarray,
    tails: np.ndarray,
    weights: np.ndarray,
    attraction: np.ndarray,
    repulsion: np.ndarray,
    epoch: int,
    n_epochs: int,
    random_state: np.uint64,
) -> None:
    """Update `embedding` in place. An edge with weight w is sampled once every 1 / w epochs."""
    sampled_edges, n_sampled = np.empty(len(weights), np.uint32), np.uint64(0)
    for edge in range(len(weights)):
        sampled_edges[n_sampled] = edge
        n_sampled += np.uint64(np.int32(weights[edge] * (epoch + 1)) > np.int32(weights[edge] * epoch))
    learning_rate, n_points = np.float32(1 - epoch / n_epochs), np.uint64(len(embedding))
    for edge in sampled_edges[:n_sampled]:
        head, tail = heads[edge], tails[edge]
        x, y = embedding[head, 0], embedding[head, 1]
        attraction_x, attraction_y = _compute_force(x - embedding[tail, 0], y - embedding[tail, 1], attraction)
        step_x, step_y = attraction_x, attraction_y
        for _ in range(N_NEGATIVE_SAMPLES):
            random_state = random_state * LCG_MULTIPLIER + LCG_INCREMENT
            negative = (random_state >> np.uint64(32)) * n_points >> np.uint64(32)
            force_x, force_y = _compute_force(x - embedding[negative, 0], y - embedding[negative, 1], repulsion)
            step_x, step_y = step_x + force_x, step_y + force_y
        embedding[head, 0], embedding[head, 1] = x + learning_rate * step_x, y + learning_rate * step_y
        embedding[tail, 0] -= learning_rate * attraction_x
        embedding[tail, 1] -= learning_rate * attraction_y


@numba.njit(inline="always")
def _compute_force(dx: np.float32, dy: np.float32, table: np.ndarray) -> tuple[np.float32, np.float32]:
    """Return the clipped negative gradient of the cross-entropy for one pair of points."""
    force = table[np.uint64(np.float32(dx * dx + dy * dy).view(np.uint32)) >> np.uint64(TABLE_SHIFT)]
    return min(max(force * dx, -GRADIENT_CLIP), GRADIENT_CLIP), min(max(force * dy, -GRADIENT_CLIP), GRADIENT_CLIP)
