"""Cross-validate the imputation on panel genes, which also selects its blend and calibrates its expected r."""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import Groups
from nichelens.data.core.layouts import Layout
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_insufficient_count, pluralize
from nichelens.data.runtime.parallel import parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.aligned_cells import AlignedCells, align_query
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.expression import MAX_SAMPLE_CELLS, ExpressionMatrix
from nichelens.models.alignment.states import StateClustering
from nichelens.models.imputation.neighbourhoods import build_smoother, find_neighbourhoods
from nichelens.models.imputation.output import MAP_CELLS, MIN_QUERY_CELLS, N_FOLDS
from nichelens.models.imputation.regression import fit_gene_regression, read_log_normalized
from nichelens.models.stats.blocks import build_sparse_weights

MAX_FOLD_GENES = 40
MAX_VALIDATION_CELLS = 40_000
PATCH_CELLS = 200  # a larger tissue is sampled in patches, so that the sampled cells keep their neighbours
KERNEL_FRACTIONS = (0.1, 0.3, 0.5, 0.7, 0.9)
SPATIAL_FRACTIONS = (0.0, 0.25, 0.5, 0.75, 1.0)
MAX_MAP_NEIGHBOURHOODS = 4000
MAX_EXPECTED_R = 0.95


class Blend(NamedTuple):
    """The weight of the kernel regression against the non-negative one, and that of the spatial average."""

    kernel_fraction: float
    spatial_fraction: float


@dataclass(frozen=True, eq=False)
class GeneValidation:
    """The outcome of `validate_imputation`.

    Attributes
    ----------
    rows, columns
        The validated cells and the held-out genes, which index the query's `ExpressionMatrix`.
    imputed_values
        The predictions of the held-out genes. Shape (n_rows, n_columns).
    expected_r, cell_r, map_r
        Each held-out gene's expected correlation, and the observed ones by cell and between neighbourhood means. The
        blend and calibration of a gene come from the other folds. `map_r` is NaN without positions.
    blend, calibration_slope
        The best blend over all folds, and its factor from estimated to observed correlations.
    """

    rows: np.ndarray
    columns: np.ndarray
    imputed_values: np.ndarray
    expected_r: np.ndarray
    cell_r: np.ndarray
    map_r: np.ndarray
    blend: Blend
    calibration_slope: float


@dataclass(frozen=True, eq=False)
class _FoldPrediction:
    """The predictions (2, n_rows, n_genes) of both regressions, their spatial averages, and the estimated r."""

    values: np.ndarray
    smoothed_values: np.ndarray
    estimated_r: np.ndarray

    def blend_values(self, blend: Blend) -> np.ndarray:
        values = self.values + blend.spatial_fraction * (self.smoothed_values - self.values)
        return np.maximum(blend.kernel_fraction * values[0] + (1 - blend.kernel_fraction) * values[1], 0)


def calibrate_correlations(estimated_r: np.ndarray, slope: float) -> np.ndarray:
    """Return the expected correlations of genes for which `GeneRegression` estimated `estimated_r`."""
    return np.clip(slope * estimated_r, 0, MAX_EXPECTED_R)


def correlate_columns(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return Pearson's r of each pair of columns, or 0 if either is constant."""
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    products = [
        np.einsum("ng,ng->g", *pair).astype(float) for pair in ((first, second), (first, first), (second, second))
    ]
    return products[0] / np.sqrt(products[1] * products[2] + 1e-20)


def validate_imputation(
    reference: AlignedCells, query: AlignedCells, layout: Layout | None, rng: np.random.Generator, progress: Progress
) -> GeneValidation:
    """Hide each fold of shared genes from the query, impute it, and compare the result with the measurement."""
    expression = query.cells.expression
    folds = [fold[:MAX_FOLD_GENES] for fold in np.array_split(rng.permutation(expression.n_genes), N_FOLDS)]
    rows = _drop_dependent_cells(expression, _sample_rows(expression, layout, rng), folds)
    neighbourhoods = None if layout is None else find_neighbourhoods(layout, expression.cell_indices[rows], MAP_CELLS)
    adjacency = None if neighbourhoods is None else _sample_adjacency(neighbourhoods, rng)
    blends = [Blend(*pair) for pair in product(KERNEL_FRACTIONS, SPATIAL_FRACTIONS if layout else (0.0,))]
    add_count = progress.create_counter(len(folds))

    def validate_fold(fold: np.ndarray, fold_rng: np.random.Generator) -> tuple[_FoldPrediction, np.ndarray, list]:
        prediction = _predict_fold(*hide_genes(reference, query, rows, fold, fold_rng), neighbourhoods, fold_rng)
        measured = read_log_normalized(expression.select_genes(fold), query.cells.library_sizes, rows)
        blend_scores = [_score_genes(prediction.blend_values(blend), measured, adjacency) for blend in blends]
        add_count(1)
        return prediction, measured, blend_scores

    fold_results = parallel_map(validate_fold, folds, rng.spawn(len(folds)))
    predictions, measured_values, fold_scores = zip(*fold_results, strict=True)
    scores = np.concatenate(fold_scores, axis=-1)  # shape (n_blends, 2, n_genes)
    estimated_r = np.concatenate([prediction.estimated_r for prediction in predictions])
    fold_indices = np.repeat(np.arange(len(folds)), list(map(len, folds)))

    def select_blend(gene_mask: np.ndarray) -> tuple[Blend, float]:
        index, estimates = np.nanmean(scores[..., gene_mask], axis=(1, 2)).argmax(), estimated_r[gene_mask]
        slope = scores[index, 0, gene_mask] @ estimates / (estimates @ estimates + 1e-12)
        return blends[index], max(float(slope), 0.0)

    imputed_blocks, expected_blocks = [], []
    for fold_index, prediction in enumerate(predictions):
        blend, slope = select_blend(fold_indices != fold_index)
        imputed_blocks.append(prediction.blend_values(blend))
        expected_blocks.append(calibrate_correlations(prediction.estimated_r, slope))
    imputed, measured = np.hstack(imputed_blocks), np.hstack(measured_values)
    cell_r, map_r = _score_genes(imputed, measured, adjacency)
    blend, slope = select_blend(np.ones(len(estimated_r), bool))
    return GeneValidation(
        rows=rows,
        columns=np.concatenate(folds),
        imputed_values=imputed,
        expected_r=np.concatenate(expected_blocks),
        cell_r=cell_r,
        map_r=map_r,
        blend=blend,
        calibration_slope=slope,
    )


def hide_genes(
    reference: AlignedCells, query: AlignedCells, rows: np.ndarray, columns: np.ndarray, rng: np.random.Generator
) -> tuple[AlignedCells, AlignedCells, ExpressionMatrix]:
    """Align the `rows` of `query` as if its panel lacked the shared genes `columns`.

    The query is clustered again, because its states and library sizes would reveal those genes.

    Returns
    -------
    The reference, the query, and the reference's expression of the hidden genes.
    """
    expression, batches = query.cells.expression, query.cells.batches
    assert expression.gene_indices is not None
    assert expression.measured_mask is not None
    retained_columns = np.setdiff1d(np.arange(expression.n_genes), columns)
    measured_mask = expression.measured_mask.copy()
    measured_mask[expression.gene_indices[columns]] = False
    expression = replace(expression.select_rows(rows).select_genes(retained_columns), measured_mask=measured_mask)
    query_cells = ObservedCells.from_expression(expression, rng, Groups(batches.codes[rows], batches.names))
    clustering = replace(
        reference.clustering,
        cells=replace(reference.cells, expression=reference.cells.expression.select_genes(retained_columns)),
        states=reference.clustering.states.select_genes(retained_columns),
    )
    fold_query = align_query(clustering.states, StateClustering.fit(query_cells, rng))
    fold_reference = AlignedCells(clustering, fold_query.alignment.reference_translation, fold_query.alignment)
    return fold_reference, fold_query, reference.cells.expression.select_genes(columns)


def _sample_rows(expression: ExpressionMatrix, layout: Layout | None, rng: np.random.Generator) -> np.ndarray:
    rows = rng.permutation(len(expression))
    if layout is None or len(rows) <= MAX_VALIDATION_CELLS:
        return np.sort(rows[:MAX_VALIDATION_CELLS])
    centre_rows = rows[: MAX_VALIDATION_CELLS // PATCH_CELLS]
    return np.unique(find_neighbourhoods(layout, expression.cell_indices, PATCH_CELLS, centre_rows))


def _drop_dependent_cells(expression: ExpressionMatrix, rows: np.ndarray, folds: list[np.ndarray]) -> np.ndarray:
    """Return the `rows` that express a shared gene whichever fold is hidden."""
    is_expressed = np.vstack([values > 0 for _, values in expression.select_rows(rows).iter_blocks()])
    rows = rows[is_expressed.sum(axis=1) > np.max([is_expressed[:, fold].sum(axis=1) for fold in folds], axis=0)]
    if len(rows) < MIN_QUERY_CELLS:
        raise NichelensError(
            f"{format_insufficient_count(len(rows), 'cell')} {pluralize(len(rows), 'expresses', 'express')} several "
            f"genes of the reference, and validating the imputation needs at least {MIN_QUERY_CELLS}. Choose a "
            "reference that shares more genes."
        )
    return rows


def _predict_fold(
    reference: AlignedCells,
    query: AlignedCells,
    targets: ExpressionMatrix,
    neighbourhoods: np.ndarray | None,
    rng: np.random.Generator,
) -> _FoldPrediction:
    regression = fit_gene_regression(reference, targets, MAX_SAMPLE_CELLS, rng)
    weights = np.hstack([regression.kernel_weights, regression.non_negative_weights, regression.null_weights])
    predictions = np.empty((len(query), weights.shape[1]), np.float32)
    points = regression.predict_cells(query, weights, predictions, np.arange(len(query)))
    values, null_values = np.hsplit(predictions, [2 * targets.n_genes])
    smoothed_values = values if neighbourhoods is None else build_smoother(neighbourhoods, points) @ values
    values, smoothed_values = (
        np.stack(np.hsplit(array, 2)) + regression.target_mean for array in (values, smoothed_values)
    )
    estimated_r = regression.estimate_correlations(values.mean(axis=0).var(axis=0), null_values.var(axis=0))
    return _FoldPrediction(values, smoothed_values, estimated_r)


def _sample_adjacency(neighbourhoods: np.ndarray, rng: np.random.Generator) -> sparse.csr_array:
    """Return the matrix (n_sampled_neighbourhoods, n_cells) that sums over a sample of `neighbourhoods`."""
    sample = neighbourhoods[rng.permutation(len(neighbourhoods))[:MAX_MAP_NEIGHBOURHOODS]]
    return build_sparse_weights(sample, np.ones(sample.shape, np.float32), len(neighbourhoods))


def _score_genes(imputed: np.ndarray, measured: np.ndarray, adjacency: sparse.csr_array | None) -> np.ndarray:
    """Return the correlations (2, n_genes) over cells and over neighbourhoods. The latter are NaN without positions."""
    scores = np.full((2, imputed.shape[1]), np.nan)
    scores[0] = correlate_columns(imputed, measured)
    if adjacency is not None:
        scores[1] = correlate_columns(adjacency @ imputed, adjacency @ measured)
    return scores
