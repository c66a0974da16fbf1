"""Rare populations with known members, for benchmarks and tests: planted marker programmes and thinned real types."""

from collections.abc import Sequence
from dataclasses import dataclass

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

POPULATION_SIZE = 30
LABEL_COLUMN, SECTION_COLUMN = "cell_type", "section"


@dataclass(frozen=True)
class MarkerProgramme:
    """Genes that a planted population expresses in addition to those of its host type.

    Attributes
    ----------
    name
        The cell type label of the population.
    gene_indices
        The raised genes.
    strength
        The expected number of added transcripts per cell, as a fraction of the median library size.
    """

    name: str
    gene_indices: np.ndarray
    strength: float


def create_programmes(
    n_panel_genes: int, strengths: Sequence[float] = (0.5,), *, n_genes: int = 12, seed: int = 0
) -> list[MarkerProgramme]:
    """Return one programme of `n_genes` random genes per strength, named "rare 1", "rare 2" and so on."""
    gene_sets = np.random.default_rng(seed).choice(n_panel_genes, (len(strengths), n_genes), replace=False)
    return [
        MarkerProgramme(f"rare {index + 1}", np.sort(genes), strength)
        for index, (genes, strength) in enumerate(zip(gene_sets, strengths, strict=True))
    ]


def plant_populations(
    adata: ad.AnnData,
    programmes: Sequence[MarkerProgramme],
    *,
    population_size: int = POPULATION_SIZE,
    is_localized: bool = False,
    seed: int = 0,
) -> None:
    """Add each programme to cells of the most frequent type, and label them with its name. Modifies `adata`.

    Parameters
    ----------
    adata
        Raw counts with `obs["cell_type"]`. The same programmes give the same populations in a reference and a query.
    programmes
        One per population.
    population_size
        The number of cells of each population.
    is_localized
        Whether a population consists of the host cells nearest to one point of one section, instead of random ones.
    seed
        The seed of the members and of their added counts.
    """
    rng, counts = np.random.default_rng(seed), sparse.csr_matrix(adata.X)
    labels = adata.obs[LABEL_COLUMN].to_numpy(object, copy=True)
    host_type, median_library_size = adata.obs[LABEL_COLUMN].mode()[0], np.median(np.asarray(counts.sum(axis=1)))
    added_entries = []
    for programme in programmes:
        host_indices = rng.permutation(np.flatnonzero(labels == host_type))
        members = (_sort_by_distance(adata, host_indices) if is_localized else host_indices)[:population_size]
        rows, genes = (indices.ravel() for indices in np.meshgrid(members, programme.gene_indices))
        rate = programme.strength * median_library_size / len(programme.gene_indices)
        added_entries.append((rng.poisson(rate, len(rows)), rows, genes))
        labels[members] = programme.name
    values, rows, genes = np.hstack(added_entries)
    adata.X = counts + sparse.csr_matrix((values, (rows, genes)), counts.shape, counts.dtype)
    adata.obs[LABEL_COLUMN] = pd.Categorical(labels)


def select_thinned_cells(
    labels: np.ndarray, type_names: Sequence[str], *, population_size: int = POPULATION_SIZE, seed: int = 0
) -> np.ndarray:
    """Return the mask that keeps `population_size` random cells of each of `type_names`, and all other cells."""
    rng, is_kept = np.random.default_rng(seed), ~np.isin(labels, type_names)
    for name in type_names:
        is_kept[rng.permutation(np.flatnonzero(labels == name))[:population_size]] = True
    return is_kept


def score_recovery(groups: np.ndarray, is_member: np.ndarray) -> float:
    """Return the highest F1 score of any value of `groups` (clusters or labels) for the cells in `is_member`."""
    codes = pd.factorize(groups, use_na_sentinel=False)[0]
    sizes = np.bincount(codes)
    return float((2 * np.bincount(codes[is_member], minlength=len(sizes)) / (sizes + is_member.sum())).max())


def score_island(coordinates: np.ndarray, is_member: np.ndarray) -> float:
    """Return the mean fraction of members among each member's nearest cells, as many as the population has."""
    fractions = []
    for position in coordinates[is_member]:
        squared_distances = ((coordinates - position) ** 2).sum(axis=1)
        fractions.append(is_member[np.argpartition(squared_distances, is_member.sum())[: is_member.sum()]].mean())
    return float(np.mean(fractions))


def _sort_by_distance(adata: ad.AnnData, cell_indices: np.ndarray) -> np.ndarray:
    """Sort the cells that share a section with the first of `cell_indices` by their distance from it."""
    if SECTION_COLUMN in adata.obs:
        sections = adata.obs[SECTION_COLUMN].to_numpy()[cell_indices]
        cell_indices = cell_indices[sections == sections[0]]
    positions = np.asarray(adata.obsm["spatial"])[cell_indices]
    return cell_indices[np.argsort(np.linalg.norm(positions - positions[0], axis=1))]
