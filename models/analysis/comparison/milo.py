"""Differential abundance of cell states, tested in k-nearest-neighbour neighbourhoods (Milo, Dann et al. 2022)."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from nichelens.data.core.groups import Groups, compute_contingency_table
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.comparison.result import Comparison, build_comparison
from nichelens.models.analysis.embedding.knn import find_nearest_neighbours
from nichelens.models.stats.blocks import split_into_blocks
from nichelens.models.stats.count_model import fit_count_model
from nichelens.models.stats.design import Design
from nichelens.models.stats.estimates import Estimates
from nichelens.models.stats.multiple_testing import compute_weighted_q_values
from nichelens.models.stats.sampling import subsample_indices

INDEX_CELL_FRACTION = 0.1  # the fraction of cells that are sampled as candidates for index cells
MAX_NEIGHBOURHOODS = 5000
MEDIAN_BLOCK_SIZE = 100  # neighbourhoods whose coordinates are copied at a time
MIN_PURITY = 0.4  # a neighbourhood in which no cell type reaches this fraction gets `MIXED_LABEL`
MIXED_LABEL = "Mixed"
MAX_MODE_CANDIDATES = 200  # starting points for the mean shift
N_MEAN_SHIFT_ITERATIONS = 30
BASELINE_NOTE = "Effects are relative to the states that hold most cells of every condition, taken as unchanged."
NO_BASELINE_NOTE = (
    "Effects are changes in the share of the compared cells, as no set of states holds most cells of every condition. "
    "One state that expands lowers the share of all others."
)


@dataclass(frozen=True)
class MiloResult:
    """The result of `run_milo`.

    Attributes
    ----------
    comparison
        One row per neighbourhood. The column `neighbourhood` is a row index into `members`.
    members
        The cell indices, of shape (n_neighbourhoods, 1 + n_neighbours), with the index cell first.
    """

    comparison: Comparison
    members: np.ndarray


def run_milo(
    embedding: np.ndarray,
    cell_indices: np.ndarray,
    labels: Groups,
    design: Design,
    *,
    n_neighbours: int = 100,
    seed: int = 0,
    progress: Progress | None = None,
) -> MiloResult:
    """Sample neighbourhoods in expression space, and test each for differential abundance.

    Parameters
    ----------
    embedding
        The coordinates of the cells in `cell_indices`, such as principal components, with one row per cell.
    cell_indices
        The indices of the cells to use. Each must belong to a unit of `design`.
    labels
        The cell type of each cell of the dataset, from which neighbourhoods are labelled.
    design
        The units and conditions to compare.
    n_neighbours
        The number of cells in a neighbourhood, besides its index cell.
    seed
        The seed for sampling index cells.
    progress
        Receives the start of the sampling stage and of the testing stage.
    """
    if len(cell_indices) < 3 * n_neighbours:
        raise NichelensError(
            f"{len(cell_indices)} cells are too few for neighbourhoods of {n_neighbours}. Lower the option "
            "'neighbours' to at most a third of the cells."
        )
    progress = progress or Progress()
    progress.start_stage("Finding neighbourhoods", 0, 0.8)
    members, radii = sample_neighbourhoods(embedding, cell_indices, n_neighbours, seed)
    progress.start_stage("Testing neighbourhoods", 0.8, 1)
    return MiloResult(compare_neighbourhood_counts(members, radii, cell_indices, labels, design), members)


def sample_neighbourhoods(
    embedding: np.ndarray, cell_indices: np.ndarray, n_neighbours: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sample cells, and move each to the cell that is closest to the median of its neighbours.

    Returns
    -------
    The members of the neighbourhood of each distinct index cell, as in `MiloResult`, and each neighbourhood's radius.
    """
    n_sampled = min(int(INDEX_CELL_FRACTION * len(cell_indices)) + 1, MAX_NEIGHBOURHOODS)
    sampled_rows = subsample_indices(np.arange(len(cell_indices)), n_sampled, seed)
    neighbour_rows = find_nearest_neighbours(embedding, embedding[sampled_rows], n_neighbours + 1)
    medians = np.vstack(
        [np.median(embedding[rows], axis=1) for rows in split_into_blocks(neighbour_rows, MEDIAN_BLOCK_SIZE)]
    )
    index_rows = np.unique(find_nearest_neighbours(embedding, medians, 1))
    member_rows = find_nearest_neighbours(embedding, embedding[index_rows], n_neighbours + 1)
    return cell_indices[member_rows], np.linalg.norm(embedding[member_rows[:, -1]] - embedding[index_rows], axis=1)


def compare_neighbourhood_counts(
    members: np.ndarray, radii: np.ndarray, cell_indices: np.ndarray, labels: Groups, design: Design
) -> Comparison:
    """Test each unit's cell count in each neighbourhood, relative to the unit's count in `cell_indices`.

    `members` and `radii` are the result of `sample_neighbourhoods`. The other parameters are those of `run_milo`.
    """
    totals = np.bincount(design.units.codes[cell_indices] + 1, minlength=len(design) + 1)[1:]
    counts = np.where(totals > 0, _count_members(design.units, members), np.nan)
    size_factors = np.maximum(totals, 1) / totals.mean()
    estimates, _ = fit_count_model(counts, size_factors, design)
    # The counts are compositional: a state that expands lowers the fraction of every other state.
    if (baseline_effect := _find_baseline_effect(estimates, members, design)) is not None:
        log2_offsets = design.effect_matrix @ baseline_effect
        estimates, _ = fit_count_model(counts, size_factors * 2 ** (log2_offsets - log2_offsets.mean()), design)
    comparison = build_comparison(
        _label_neighbourhoods(members, labels), estimates, counts / np.maximum(totals, 1), design
    )
    # Milo's spatial FDR: neighbourhoods overlap more in dense regions of the embedding.
    weights = 1 / np.maximum(radii, 1e-3 * radii.mean() + 1e-12)
    comparison.table["q_value"] = compute_weighted_q_values(comparison.table["p_value"].to_numpy(), weights)
    note = NO_BASELINE_NOTE if baseline_effect is None else BASELINE_NOTE
    return replace(comparison, notes=(note,)).sort_by_significance()


def _label_neighbourhoods(member_indices: np.ndarray, labels: Groups) -> pd.DataFrame:
    """Return each neighbourhood's index, its most frequent cell type, and the fraction of that type."""
    type_counts = _count_members(labels, member_indices)
    purity = type_counts.max(axis=1) / member_indices.shape[1]
    type_names = np.where(purity >= MIN_PURITY, np.array(labels.names)[type_counts.argmax(axis=1)], MIXED_LABEL)
    return pd.DataFrame({"neighbourhood": np.arange(len(member_indices)), "label": type_names, "purity": purity})


def _count_members(groups: Groups, member_indices: np.ndarray) -> np.ndarray:
    """Return the cell counts, with shape (n_neighbourhoods, n_groups)."""
    neighbourhoods = Groups(
        np.repeat(np.arange(len(member_indices)), member_indices.shape[1]), ("",) * len(member_indices)
    )
    return compute_contingency_table(neighbourhoods, Groups(groups.codes[member_indices].ravel(), groups.names))


def _find_baseline_effect(estimates: Estimates, member_indices: np.ndarray, design: Design) -> np.ndarray | None:
    """Return the modal effect if its neighbourhoods contain over half of the cells of every condition, else None.

    A state that is absent from one condition cannot be the baseline, however many neighbourhoods it has.
    """
    if not (is_fitted := np.isfinite(estimates.effects).all(axis=1)).any():
        return None
    effects, cell_fractions = estimates.effects[is_fitted], _compute_cell_fractions(member_indices[is_fitted], design)
    weights = cell_fractions.min(axis=1) + 1e-12
    precision = np.average(np.linalg.inv(estimates.covariance[is_fitted]), axis=0, weights=weights)

    def compute_squared_distances(centre: np.ndarray) -> np.ndarray:
        return ((effects - centre) @ precision * (effects - centre)).sum(axis=1)

    def compute_kernel(centre: np.ndarray) -> np.ndarray:
        return weights * np.exp(-compute_squared_distances(centre) / 2)

    candidates = effects[:: len(effects) // MAX_MODE_CANDIDATES + 1]
    mode = max(candidates, key=lambda candidate: compute_kernel(candidate).sum())
    for _ in range(N_MEAN_SHIFT_ITERATIONS):
        mode = np.average(effects, axis=0, weights=compute_kernel(mode))
    is_consistent = compute_squared_distances(mode) < special.chdtri(len(mode), 0.01)
    return mode if cell_fractions[is_consistent].sum(axis=0).min() > 0.5 else None


def _compute_cell_fractions(member_indices: np.ndarray, design: Design) -> np.ndarray:
    """Return the fraction of each non-empty condition's cells (columns) in each neighbourhood (rows).

    Neighbourhoods overlap, so each cell is divided equally among those that contain it.
    """
    member_weights = 1 / np.bincount(member_indices.ravel())[member_indices]
    member_conditions = np.append(design.condition_codes, -1)[design.units.codes[member_indices]]
    counts = np.column_stack(
        [(member_weights * (member_conditions == code)).sum(axis=1) for code in range(len(design.condition_names))]
    )
    counts = counts[:, counts.any(axis=0)]
    return counts / counts.sum(axis=0)
