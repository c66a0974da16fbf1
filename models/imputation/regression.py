"""Regress the reference's log-normalized genes on the features that both platforms share.

Two regressions are fitted. A kernel ridge regression follows the reference closely where it has similar cells. A
non-negative one only adds up positive markers, so it predicts little for a cell that expresses none of them.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import linalg

from nichelens.data.runtime.parallel import parallel_map, prefetch_map
from nichelens.models.alignment.aligned_cells import AlignedCells
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.alignment.matching import pad_and_normalize
from nichelens.models.stats.blocks import split_into_blocks

REFERENCE_STATE_WEIGHT = 0.3  # lower than the query's, so that covariation within states is learnt too
N_LANDMARKS = 300
KERNEL_WIDTH = 0.3  # in units of cosine similarity
LINEAR_SCALE = 0.3  # the root of the shared genes' total variance, relative to the kernel columns'
KERNEL_PENALTY = 0.15  # relative to the mean variance of a column
NON_NEGATIVE_PENALTY = 0.7  # relative to each gene's variance
MAX_NON_NEGATIVE_GENES = 300  # an iteration takes quadratic time in this number
N_NON_NEGATIVE_ITERATIONS = 60
N_NULL_TARGETS = 16
BLOCK_SIZE = 1024  # cells whose targets are densified at a time


@dataclass(frozen=True, eq=False)
class GeneRegression:
    """Both regressions of each target gene on a design of kernel values and shared genes.

    Attributes
    ----------
    landmarks
        The reference states and cells on which the kernels are centred. Shape (n_landmarks, n_dimensions).
    design_mean
        The mean of each column in the reference. Shape (n_columns,).
    kernel_weights, non_negative_weights
        The coefficients, of shape (n_columns, n_targets).
    null_weights
        The mean coefficients of both regressions for targets of unit-variance noise. Shape (n_columns, n_null_targets).
    target_mean, residual_variance
        The mean of each target in the reference, and its variance around the kernel regression. Shape (n_targets,).
    """

    landmarks: np.ndarray
    design_mean: np.ndarray
    kernel_weights: np.ndarray
    non_negative_weights: np.ndarray
    null_weights: np.ndarray
    target_mean: np.ndarray
    residual_variance: np.ndarray

    def build_design(self, query: AlignedCells, rows: np.ndarray | slice) -> np.ndarray:
        """Return the centred design (n_rows, n_columns) of the `rows` of `query`."""
        design = _build_design(query.compute_features(rows), query, self.landmarks)
        design -= self.design_mean
        return design

    def predict_cells(
        self, query: AlignedCells, weights: np.ndarray, output: np.ndarray, output_rows: np.ndarray
    ) -> np.ndarray:
        """Write the centred design of `query` times `weights` to the `output_rows` of `output`. Return the points."""
        kernel_weights, gene_weights = np.vsplit(weights, [len(self.landmarks)])
        axes, offsets = query.alignment.axes, self.design_mean @ weights
        project_rows = query.build_projector(np.hstack([axes, gene_weights]))

        def predict_block(rows: slice) -> np.ndarray:
            coordinates, linear_terms = np.hsplit(project_rows(rows), [axes.shape[1]])
            points = pad_and_normalize(coordinates, query.alignment.padding)
            predictions = _compute_kernel_values(points, self.landmarks) @ kernel_weights
            predictions += linear_terms
            predictions -= offsets
            output[output_rows[rows]] = predictions
            return points

        return query.map_blocks(predict_block)

    def blend_weights(self, kernel_fraction: float) -> np.ndarray:
        """Return the coefficients (n_columns, n_targets) of the weighted mean of both regressions."""
        return kernel_fraction * self.kernel_weights + (1 - kernel_fraction) * self.non_negative_weights

    def estimate_correlations(self, variance: np.ndarray, null_variance: np.ndarray) -> np.ndarray:
        """Return each target's correlation with its prediction, if the query differed only in its mix of cells.

        The arguments are the variances in the query of the predictions of `blend_weights(0.5)` and of `null_weights`.
        The variance that fitting noise would produce does not count as signal.
        """
        signal_variance = np.maximum(variance - null_variance.mean() * self.residual_variance, 0)
        return signal_variance / np.sqrt(variance * (signal_variance + self.residual_variance) + 1e-30)


def compute_prediction_variance(weights: np.ndarray, design_covariance: np.ndarray) -> np.ndarray:
    """Return the variance (n_targets,) of the predictions that `weights` (n_columns, n_targets) give."""
    return np.maximum(np.einsum("ct,ct->t", weights, design_covariance @ weights), 0)


def compute_covariance(design: np.ndarray) -> np.ndarray:
    """Return the covariance of the columns of `design`, in its dtype."""
    deviations = design - design.mean(axis=0)
    return deviations.T @ deviations / len(design)


def read_log_normalized(expression: ExpressionMatrix, library_sizes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return log1p of the `rows` of `expression` after each cell is scaled to the median of `library_sizes`."""
    values = expression.read_log_rows(rows, np.median(library_sizes) / library_sizes[rows])
    return values if isinstance(values, np.ndarray) else values.toarray()


def fit_gene_regression(
    reference: AlignedCells, targets: ExpressionMatrix, max_cells: int, rng: np.random.Generator
) -> GeneRegression:
    """Fit the genes of `targets`, which has the rows of `reference`, on a sample of at most `max_cells` cells."""
    rows = np.sort(rng.permutation(len(reference))[:max_cells])
    compute_features = partial(reference.compute_features, state_weight=REFERENCE_STATE_WEIGHT)
    features = np.vstack(parallel_map(compute_features, split_into_blocks(rows, BLOCK_SIZE)))
    # The states cover rare types, which a random sample of cells could miss.
    landmark_features = np.vstack([reference.state_features, features[rng.permutation(len(rows))[:N_LANDMARKS]]])
    landmarks = reference.alignment.project_features(landmark_features[:N_LANDMARKS])
    design = _build_design(features, reference, landmarks)
    design -= (design_mean := design.mean(axis=0))
    covariance = design.T @ design / len(design)
    cross_covariance, target_mean, target_variance = _compute_target_moments(design, rows, reference, targets)
    null_targets = rng.standard_normal((len(rows), N_NULL_TARGETS), np.float32)
    right_hand_sides = np.hstack([cross_covariance, design.T @ null_targets / len(rows)])
    del design, features
    solutions = _solve_regressions(covariance, len(landmarks), right_hand_sides)
    kernel_weights, non_negative_weights = (weights[:, :-N_NULL_TARGETS] for weights in solutions)
    explained_variance = np.einsum("ct,ct->t", kernel_weights, 2 * cross_covariance - covariance @ kernel_weights)
    return GeneRegression(
        landmarks=landmarks,
        design_mean=design_mean,
        kernel_weights=kernel_weights,
        non_negative_weights=non_negative_weights,
        null_weights=np.mean([weights[:, -N_NULL_TARGETS:] for weights in solutions], axis=0),
        target_mean=target_mean,
        residual_variance=np.maximum(target_variance - explained_variance, 0),
    )


def solve_non_negative(gram: np.ndarray, right_hand_sides: np.ndarray) -> np.ndarray:
    """Minimize `x @ gram @ x / 2 - b @ x` over x >= 0 for each column b, by accelerated projected gradient descent.

    SciPy's exact solver takes one column at a time, which is too slow for a transcriptome.
    """
    step_size = 1 / float(linalg.eigvalsh(gram)[-1])
    transition, offsets = np.eye(len(gram), dtype=gram.dtype) - step_size * gram, step_size * right_hand_sides
    solution = extrapolated = np.zeros_like(offsets)
    for iteration in range(N_NON_NEGATIVE_ITERATIONS):
        previous, solution = solution, transition @ extrapolated
        solution += offsets
        np.maximum(solution, 0, out=solution)
        extrapolated = solution - previous
        extrapolated *= iteration / (iteration + 3)
        extrapolated += solution
    return solution


def _build_design(features: np.ndarray, cells: AlignedCells, landmarks: np.ndarray) -> np.ndarray:
    points = cells.alignment.project_features(features).astype(np.float32)
    return np.hstack([_compute_kernel_values(points, landmarks), features], dtype=np.float32)


def _compute_kernel_values(points: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    kernel_values = points @ (landmarks.T / KERNEL_WIDTH).astype(np.float32)
    kernel_values -= 1 / KERNEL_WIDTH
    return np.exp(kernel_values, out=kernel_values)


def _compute_target_moments(
    design: np.ndarray, rows: np.ndarray, reference: AlignedCells, targets: ExpressionMatrix
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the targets' covariance (n_columns, n_targets) with the centred `design`, their means and variances."""
    library_sizes, n_blocks = reference.cells.library_sizes, math.ceil(len(rows) / BLOCK_SIZE)
    factors = np.median(library_sizes) / library_sizes[rows]

    def sum_block(block_design: np.ndarray, block_rows: np.ndarray, block_factors: np.ndarray) -> tuple:
        values = targets.read_log_rows(block_rows, block_factors)
        return values.T @ block_design, values.sum(axis=0), (values * values).sum(axis=0)

    moments = [np.zeros((targets.n_genes, *shape), np.float32) for shape in (design.shape[1:], (), ())]
    blocks = zip(*(np.array_split(array, n_blocks) for array in (design, rows, factors)), strict=True)
    for block_sums in prefetch_map(sum_block, blocks):
        for moment, block_sum in zip(moments, block_sums, strict=True):
            moment += block_sum
    products, means, mean_squares = (np.divide(moment, len(rows), out=moment) for moment in moments)
    return products.T, means, mean_squares - means**2


def _solve_regressions(
    covariance: np.ndarray, n_landmarks: int, cross_covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients of the kernel ridge regression and of the non-negative regression."""
    variances = np.diag(covariance).astype(np.float64) + 1e-8
    kernel_variance, gene_variances = variances[:n_landmarks].sum(), variances[n_landmarks:]
    penalties = np.full(len(variances), KERNEL_PENALTY * (1 + LINEAR_SCALE**2) * kernel_variance / len(variances))
    penalties[n_landmarks:] *= gene_variances.sum() / (LINEAR_SCALE**2 * kernel_variance)
    kernel_weights = linalg.cho_solve(
        linalg.cho_factor(covariance + np.diag(penalties.astype(np.float32))), cross_covariance
    )
    columns = n_landmarks + np.argsort(-gene_variances)[:MAX_NON_NEGATIVE_GENES]
    scales = np.sqrt(variances[columns, None] + 1e-3 * gene_variances.mean()).astype(np.float32)
    gram = covariance[np.ix_(columns, columns)] / (scales * scales.T)
    gram[np.diag_indices(len(columns))] += NON_NEGATIVE_PENALTY
    non_negative_weights = np.zeros(kernel_weights.shape, np.float32)
    non_negative_weights[columns] = solve_non_negative(gram, cross_covariance[columns] / scales) / scales
    return kernel_weights, non_negative_weights
