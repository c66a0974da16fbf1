"""Read and validate what the options of a resolVI fit name: covariates, labels, the reference and the anchor."""

from typing import TYPE_CHECKING

import numpy as np

from nichelens.data.core.columns import Column
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.gene_matching import GeneMatch, match_genes
from nichelens.data.core.groups import Groups
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.resolvi.output import (
    DENOISE_TASK_NAME,
)

if TYPE_CHECKING:
    from nichelens.models.resolvi.anchor import AnchorCells

MIN_GENES = 5
MAX_CATEGORIES = 1000  # distinct values in a batch, covariate or label column
MIN_GENE_OVERLAP = 0.3  # the fraction of the reference's genes that a query must have
MIN_ANCHOR_GENES = 20  # in common with the dataset


def _get_input_column(dataset: Dataset, name: str) -> Column:
    column = dataset.get_column(name)
    if column.source_task == DENOISE_TASK_NAME:
        raise NichelensError(
            f"Column {name!r} comes from resolVI itself, and the new fit would replace it. Choose another column."
        )
    return column


def get_categorical_covariates(dataset: Dataset, names: tuple[str, ...], batch_name: str | None) -> list[Groups]:
    """Return the categorical columns among `names`, followed by the batch, which is the section by default."""
    columns = [_get_input_column(dataset, name) for name in names]
    columns = [column for column in columns if column.kind != "number"]
    columns += [_get_input_column(dataset, batch_name)] if batch_name else []
    max_categories = min(MAX_CATEGORIES, dataset.n_cells // 2)
    for column in columns:
        if len(column.groups) > max_categories:
            raise NichelensError(
                f"Column {column.name!r} has {len(column.groups):,} values, which is too many for batches. "
                f"Choose a column with at most {max_categories:,}."
            )
    return [column.groups for column in columns] + ([] if batch_name else [dataset.sections])


def get_continuous_covariates(dataset: Dataset, names: tuple[str, ...]) -> list[Column]:
    """Return the numeric columns among `names`."""
    columns = [_get_input_column(dataset, name) for name in names]
    columns = [column for column in columns if column.kind == "number"]
    for column in columns:
        if np.isinf(column.numeric_values).any() or np.isnan(column.numeric_values).all():
            raise NichelensError(
                f"Column {column.name!r} is empty or holds infinite values. Remove it from the covariates."
            )
    return columns


def get_preserved_conditions(dataset: Dataset, names: tuple[str, ...], batch_name: str | None) -> Groups | None:
    """Return the conditions if their effects are identifiable: batches are nested in them, with several in each."""
    conditions = dataset.conditions
    if conditions is None or dataset.roles.condition in (batch_name, *names):
        return None
    batches = get_categorical_covariates(dataset, names, batch_name)[-1]
    has_batch = (conditions.to_indicator_matrix() @ batches.to_indicator_matrix().T).toarray() > 0
    is_nested, is_replicated = (has_batch.sum(axis=0) <= 1).all(), (has_batch.sum(axis=1) > 1).all()
    return conditions if len(conditions) > 1 and is_nested and is_replicated else None


def get_training_labels(dataset: Dataset, name: str | None) -> Groups:
    """Return the labels in the column `name`, by default in the dataset's label column."""
    name = name or dataset.label_column
    if name is None:
        raise NichelensError(f"{dataset.name} has no labels. Choose a column of labels, or denoise without them.")
    labels = dataset.get_labels(_get_input_column(dataset, name).name)
    if not 2 <= len(labels) <= MAX_CATEGORIES:
        raise NichelensError(
            f"Column {name!r} has {len(labels):,} labels, and resolVI needs 2 to {MAX_CATEGORIES:,}. "
            "Choose another column."
        )
    return labels


def match_reference_genes(dataset: Dataset, reference: Dataset) -> np.ndarray:
    """Return the (n_genes,) index of each gene in the reference, or -1 where the reference lacks it."""
    if reference.id == dataset.id:
        raise NichelensError(f"{dataset.name} cannot be its own reference. Choose another dataset, or none.")
    match = match_genes(dataset.genes, reference.genes)
    if len(match) < max(MIN_GENES, MIN_GENE_OVERLAP * reference.n_genes):
        raise NichelensError(
            f"{dataset.name} has only {len(match)} of the {format_count(reference.n_genes, 'gene')} of "
            f"{reference.name}, and mapping needs {MIN_GENE_OVERLAP:.0%} of them and at least {MIN_GENES}. "
            "Denoise it separately."
        )
    reference_indices = np.full(dataset.n_genes, -1)
    reference_indices[match.first_indices] = match.second_indices
    return reference_indices


def match_anchor_genes(dataset: Dataset, anchor: Dataset) -> GeneMatch:
    """Return the common genes, or raise NichelensError if `anchor` cannot be the anchor of `dataset`."""
    if anchor.is_spatial:
        raise NichelensError(
            f"The anchor {anchor.name} is a spatial dataset, which has misassigned transcripts of its own. "
            "Choose a dataset of dissociated cells, or none."
        )
    if not anchor.is_counts:
        raise NichelensError(f"The anchor {anchor.name} holds {anchor.scale} values. Import its raw counts.")
    if dataset.manifest.observation_type != "cells":
        raise NichelensError(
            f"An anchor needs single cells, and {dataset.name} holds {dataset.manifest.observation_type}. "
            "Denoise it without an anchor."
        )
    match = match_genes(dataset.genes, anchor.genes)
    if len(match) < MIN_ANCHOR_GENES:
        raise NichelensError(
            f"The anchor {anchor.name} has only {len(match)} of the genes of {dataset.name}, and needs at least "
            f"{MIN_ANCHOR_GENES}. Choose another anchor, or none."
        )
    return match


def read_anchor_cells(dataset: Dataset, anchor: Dataset, seed: int) -> AnchorCells:
    """Return the cells of `anchor`, with the genes of `dataset` that all its sections measured."""
    from nichelens.models.resolvi.anchor import AnchorCells

    match = match_anchor_genes(dataset, anchor)
    is_measured = anchor.get_measured_genes_by_group(anchor.sections).all(axis=0)[match.second_indices]
    return AnchorCells.from_counts(
        anchor.sparse_layer().by_cell,
        match.second_indices[is_measured],
        match.first_indices[is_measured],
        seed,
    )
