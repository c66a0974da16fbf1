"""The denoising report's tables of cell types and of embeddings, and its summary."""

from typing import Any

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.models.analysis.embedding.pca import compute_pca
from nichelens.models.metrics.integration import IntegrationScores, score_embedding
from nichelens.models.resolvi.output import (
    FRACTION_COLUMNS,
    GENE_COUNT_COLUMNS,
    read_fit,
)
from nichelens.models.stats.sampling import subsample_indices
from nichelens.models.tasks.common.denoise_verdict import (
    BenchmarkEvidence,
    select_reliable_types,
)
from nichelens.models.tasks.common.qc_markers import get_common_gene_mask

MIN_EMBEDDING_CELLS, MAX_EMBEDDING_CELLS = 20, 8000  # the sample size for the integration metrics


def build_type_table(dataset: Dataset, labels: Groups) -> pd.DataFrame:
    """Return each cell type's fraction of counts from each source."""
    indicator, library_sizes = labels.to_indicator_matrix(), dataset.sparse_layer().cell_totals
    type_totals = np.where(indicator @ library_sizes > 0, indicator @ library_sizes, np.nan)
    table = pd.DataFrame({"label": labels.names, "n_cells": labels.sizes})
    for source, column in FRACTION_COLUMNS.items():
        source_counts = np.nan_to_num(dataset.get_column(column).numeric_values) * library_sizes
        table[f"{source}_share"] = indicator @ source_counts / type_totals
    return table


def build_embedding_table(dataset: Dataset, labels: Groups, cell_indices: np.ndarray, seed: int) -> pd.DataFrame:
    """Score the PCA of raw counts and the latent space. The scores are NaN if too few cells are labelled."""
    cell_indices = subsample_indices(cell_indices[labels.codes[cell_indices] >= 0], MAX_EMBEDDING_CELLS, seed)
    gene_mask, scores = get_common_gene_mask(dataset), {}
    if len(cell_indices) >= MIN_EMBEDDING_CELLS and gene_mask.sum() > 1:
        fit = read_fit(dataset)
        pca = compute_pca(dataset.sparse_layer().by_cell, cell_indices, gene_mask, value_scale="counts", seed=seed)
        for name, points in {"PCA": pca, "resolVI": fit.latent_mean[cell_indices]}.items():
            scores[name] = score_embedding(points, labels.codes[cell_indices], fit.batch_codes[cell_indices])
    table = pd.DataFrame.from_dict(scores, "index", float, list(IntegrationScores._fields))
    return table.reindex(["PCA", "resolVI"]).rename_axis("space").reset_index()


def build_summary_table(
    dataset: Dataset,
    pair_table: pd.DataFrame | None,
    retention_table: pd.DataFrame | None,
    embedding_table: pd.DataFrame,
    evidence: BenchmarkEvidence,
) -> pd.DataFrame:
    """Return one row per measure, with its value before and after denoising."""
    source_totals = read_fit(dataset).gene_table[list(GENE_COUNT_COLUMNS.values())].sum()
    rows: list[tuple[Any, ...]] = [
        (f"{source}_share", np.nan, source_totals[column] / source_totals.sum())
        for source, column in GENE_COUNT_COLUMNS.items()
    ]
    if pair_table is not None and retention_table is not None:
        mean_rates = pair_table.groupby("kind")[["raw", "corrected"]].mean().reindex(["exclusive", "co-expressed"])
        rows += [
            ("exclusive_pairs", *mean_rates.loc["exclusive"]),
            ("coexpressed_pairs", *mean_rates.loc["co-expressed"]),
            ("markers_in_own_type", 1, retention_table["kept_share"].mean()),
            ("markers_in_other_types", 1, 1 - retention_table["removed_share"].mean()),
        ]
    rows += [(score, *embedding_table[score]) for score in ("label_agreement", "batch_mixing")]
    rows += [
        ("leakage_removed", 0, evidence.scores.leakage_removed),
        ("own_markers_retained", 1, evidence.scores.own_markers_retained),
        ("worst_type_markers_retained", 1, select_reliable_types(evidence.own_marker_table)["kept_share"].min()),
    ]
    return pd.DataFrame(rows, columns=["measure", "before", "after"])
