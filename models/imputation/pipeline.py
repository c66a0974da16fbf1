"""Impute a dataset's missing genes: align, validate on panel genes, regress, and store factors."""

from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.standard_outputs import IMPUTATION_NOVELTY_COLUMN
from nichelens.data.runtime.parallel import parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.agreement import Agreement
from nichelens.models.alignment.aligned_cells import AlignedCells, align_cells
from nichelens.models.alignment.datasets import load_dataset_pair
from nichelens.models.alignment.expression import MAX_SAMPLE_CELLS
from nichelens.models.alignment.novelty import flag_novel_cells
from nichelens.models.alignment.shared_genes import describe_species_mismatch
from nichelens.models.alignment.validation import validate_alignment
from nichelens.models.imputation.factors import factorize_predictions
from nichelens.models.imputation.neighbourhoods import SMOOTHING_CELLS, build_smoother, find_neighbourhoods
from nichelens.models.imputation.output import AGREEMENT_COLUMN, MAX_TRAINING_CELLS, ImputeOutput
from nichelens.models.imputation.populations import append_population_factors, predict_populations
from nichelens.models.imputation.regression import (
    GeneRegression,
    compute_covariance,
    compute_prediction_variance,
    fit_gene_regression,
)
from nichelens.models.imputation.target_genes import find_target_genes, name_target_genes
from nichelens.models.imputation.validation import Blend, calibrate_correlations, validate_imputation

FACTOR_BLOCK_SIZE = 16  # factors that are smoothed at a time, so that the matrix is never copied whole
MIN_NOTED_NOVEL_FRACTION = 0.01


def impute_genes(
    dataset: Dataset,
    reference_dataset: Dataset,
    *,
    layer: Literal["raw", "corrected"],
    seed: int,
    progress: Progress,
) -> ImputeOutput:
    """Predict the genes of `reference_dataset` that `dataset` lacks, from its `layer`."""
    rng, layout = np.random.default_rng(seed), dataset.layout("measured") if dataset.is_spatial else None
    gene_indices = find_target_genes(dataset, reference_dataset)
    progress.start_stage("Aligning the datasets", 0, 0.3)
    reference, query = align_cells(*load_dataset_pair(reference_dataset, dataset, rng, query_layer=layer), rng)
    agreement, cell_table = _compare_with_reference(query, reference, dataset.n_cells)
    stage = progress.start_stage("Validating on held-out genes", 0.3, 0.55)
    validation = validate_imputation(reference, query, layout, rng, stage)

    progress.start_stage("Fitting the reference's genes", 0.55, 0.8)
    targets = replace(reference.cells.expression, gene_indices=gene_indices)
    regression = fit_gene_regression(reference, targets, MAX_TRAINING_CELLS, rng)
    design = regression.build_design(query, rng.permutation(len(query))[:MAX_SAMPLE_CELLS])
    design_mean, covariance = design.mean(axis=0), compute_covariance(design)
    weights = regression.blend_weights(validation.blend.kernel_fraction)
    factorization = factorize_predictions(regression, weights, covariance)
    variances = (
        compute_prediction_variance(matrix, covariance)
        for matrix in (regression.blend_weights(0.5), regression.null_weights)
    )
    estimated_r = regression.estimate_correlations(*variances) * np.sqrt(factorization.retained_fraction)
    gene_table = name_target_genes(reference_dataset.genes.iloc[gene_indices])
    gene_table["expected_r"] = calibrate_correlations(estimated_r, validation.calibration_slope)

    progress.start_stage("Predicting the cells", 0.8, 1)
    populations = predict_populations(reference, query, targets, regression, weights)
    n_factors, gene_means = len(factorization.loadings), regression.target_mean + design_mean @ weights
    cell_factors = np.zeros((dataset.n_cells, n_factors + len(populations)), np.float32)
    _predict_factors(dataset, query, regression, factorization.projection, validation.blend, cell_factors)
    cell_factors[:, :n_factors] -= design_mean @ factorization.projection
    loadings = append_population_factors(populations, cell_factors, factorization.loadings, gene_means)
    expression, is_novel = query.cells.expression, cell_table[IMPUTATION_NOVELTY_COLUMN].to_numpy()
    assert expression.gene_indices is not None
    held_out_names = dataset.gene_display_names[expression.gene_indices[validation.columns]]
    scores = {"expected_r": validation.expected_r, "cell_r": validation.cell_r, "map_r": validation.map_r}
    return ImputeOutput(
        gene_table=gene_table,
        cell_table=cell_table,
        cell_factors=cell_factors,
        gene_loadings=np.ascontiguousarray(loadings.T),
        gene_means=gene_means,
        reference_name=reference_dataset.name,
        validation_table=pd.DataFrame({"gene": held_out_names, **scores}),
        validation_cells=expression.cell_indices[validation.rows],
        validation_values=np.ascontiguousarray(validation.imputed_values.T, np.float16),
        agreement=agreement,
        n_shared_genes=expression.n_genes,
        kernel_fraction=validation.blend.kernel_fraction,
        spatial_fraction=validation.blend.spatial_fraction,
        notes=_list_notes(dataset, reference_dataset, agreement, is_novel, len(query), layer),
    )


def _compare_with_reference(
    query: AlignedCells, reference: AlignedCells, n_cells: int
) -> tuple[Agreement, pd.DataFrame]:
    """Return the agreement of the whole query, and the novelty flag and the agreement of each of `n_cells` cells."""
    validation = validate_alignment(query.alignment.reference_states, query.alignment.query_states)
    is_novel, scores = np.zeros(n_cells, bool), np.full(n_cells, np.nan, np.float32)
    is_novel[query.cells.expression.cell_indices] = flag_novel_cells(query, validation, reference=reference.cells)
    scores[query.cells.expression.cell_indices] = validation.compute_cell_scores(query)
    return validation.agreement, pd.DataFrame({IMPUTATION_NOVELTY_COLUMN: is_novel, AGREEMENT_COLUMN: scores})


def _predict_factors(
    dataset: Dataset,
    query: AlignedCells,
    regression: GeneRegression,
    projection: np.ndarray,
    blend: Blend,
    output: np.ndarray,
) -> None:
    """Write each cell's factors, blended with their spatial averages, to the first columns of `output`.

    A cell of `dataset` that is not in `query` gets NaN in every column.
    """
    cell_indices, factors = query.cells.expression.cell_indices, output[:, : projection.shape[1]]
    points = regression.predict_cells(query, projection, factors, cell_indices)
    if blend.spatial_fraction:
        neighbourhoods = find_neighbourhoods(dataset.layout("measured"), cell_indices, SMOOTHING_CELLS)
        smoother = build_smoother(neighbourhoods, points)
        del points, neighbourhoods

        def smooth_columns(start: int) -> None:
            columns = slice(start, start + FACTOR_BLOCK_SIZE)
            block = factors[cell_indices, columns]
            smoothed_block = smoother @ block
            smoothed_block *= blend.spatial_fraction
            block *= 1 - blend.spatial_fraction
            block += smoothed_block
            factors[cell_indices, columns] = block

        parallel_map(smooth_columns, range(0, factors.shape[1], FACTOR_BLOCK_SIZE))
    is_omitted = np.ones(dataset.n_cells, bool)
    is_omitted[cell_indices] = False
    output[is_omitted] = np.nan


def _list_notes(
    dataset: Dataset, reference: Dataset, agreement: Agreement, is_novel: np.ndarray, n_imputed_cells: int, layer: str
) -> list[str]:
    notes = [] if agreement.level == "strong" else [agreement.describe()]
    if species_note := describe_species_mismatch(dataset.genes, reference.genes):
        notes.append(species_note)
    if is_novel.mean() >= MIN_NOTED_NOVEL_FRACTION:
        notes.append(
            f"{is_novel.mean():.0%} of the cells are unlike any in {reference.name}, so their imputed values are "
            f"extrapolated. The column {IMPUTATION_NOVELTY_COLUMN} marks them."
        )
    if n_empty_cells := dataset.n_cells - n_imputed_cells:
        notes.append(f"Cells that express none of the shared genes have no imputed values ({n_empty_cells:,}).")
    if layer == "corrected":
        notes.append(
            "resolVI saw the held-out genes when it corrected the counts, so their r may be slightly too high."
        )
    return notes
