"""A statistical test of whether genes that are zero in a whole group of cells were measured in that group.

Biological silencing affects few genes or is leaky: some genes are exactly zero and others are nearly zero. An outer
join of gene panels sets many well-detected genes to exactly zero and leaves the other genes at their usual level.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.data.readers.common.matrices import VALUES_PER_BLOCK
from nichelens.data.runtime.parallel import prefetch_map

# A gene is absent if -ln P(no detection) reaches this value, which is about the expected number of positive cells.
MIN_SURPRISAL = 15
MIN_GROUP_SURPRISAL = 6  # a group joins a panel only if its surprisal over the panel's absent genes reaches this
MIN_ABSENT_GENES = 4  # up to three absent genes can be knock-outs
MIN_ABSENT_FRACTION = 0.002  # the minimum grows with the gene count, as a transcriptome may include a pathogen's genes
# A gene is leaky if it is detected in less than this fraction of the expected cells and in fewer than this many cells.
MAX_LEAK_FRACTION = 0.1
MAX_LEAK_CELLS = 20
MIN_ABSENT_PER_LEAKY_GENE = 3  # a lower ratio of absent to leaky genes indicates biological silencing
SCALING_ITERATIONS = 4  # the number of iterations of proportional fitting


@dataclass(frozen=True, eq=False)
class GeneAbsence:
    """Evidence for the absence of each gene in each group. All arrays have shape (n_groups, n_genes).

    Attributes
    ----------
    is_zero
        Whether no cell of the group has the gene.
    surprisal
        Negative log probability of that zero, given the groups that detect the gene. It is 0 for detected genes.
    is_leaky
        Whether the gene is detected, but in far fewer cells than expected.
    """

    is_zero: np.ndarray
    surprisal: np.ndarray
    is_leaky: np.ndarray

    @property
    def is_absent(self) -> np.ndarray:
        """Whether the zero is too improbable to be sampling noise."""
        return self.surprisal >= MIN_SURPRISAL


@dataclass(frozen=True, eq=False)
class PanelFit:
    """An assignment of groups of cells to gene panels.

    Attributes
    ----------
    panel_of_group
        The panel index of each group.
    is_unmeasured
        Whether each panel lacks each gene, of shape (n_panels, n_genes).
    score
        Total surprisal of the zeros that the panels explain.
    """

    panel_of_group: np.ndarray
    is_unmeasured: np.ndarray
    score: float


def count_detections(values: sparse.csr_array, codes: np.ndarray) -> np.ndarray:
    """Return the number of cells with a non-zero value, of shape (n_groups, n_genes).

    `codes` gives the group of each cell, or -1 to skip the cell.
    """
    cell_indices = np.flatnonzero(codes >= 0)
    cell_indices = cell_indices[np.argsort(codes[cell_indices], kind="stable")]
    block_size = max(1, VALUES_PER_BLOCK * values.shape[0] // max(1, values.nnz))

    def count_block(start: int) -> tuple[np.ndarray, np.ndarray]:
        rows = cell_indices[start : start + block_size]
        if (np.diff(rows) == 1).all():  # consecutive rows need no copy
            indptr = values.indptr[rows[0] : rows[-1] + 2]
            indices, indptr = values.indices[indptr[0] : indptr[-1]], indptr - indptr[0]
        else:
            block = values[rows]
            indices, indptr = block.indices, block.indptr
        group_codes, first_rows = np.unique(codes[rows], return_index=True)
        group_indices = np.split(indices, indptr[first_rows[1:]])
        return group_codes, np.array([np.bincount(genes, minlength=values.shape[1]) for genes in group_indices])

    detections = np.zeros((codes.max() + 1, values.shape[1]))
    for group_codes, counts in prefetch_map(count_block, zip(range(0, len(cell_indices), block_size))):
        detections[group_codes] += counts
    return detections


def measure_absence(detections: np.ndarray) -> GeneAbsence:
    """Compare `detections`, of shape (n_groups, n_genes), with a model of group depth times gene rate.

    The model is fitted to the non-zero entries only, so that unmeasured genes do not bias it.
    """
    is_detected = detections > 0
    weights, gene_totals, group_totals = is_detected.astype(np.float64), detections.sum(axis=0), detections.sum(axis=1)
    depths = group_totals
    for _ in range(SCALING_ITERATIONS):
        depths = _divide_or_zero(group_totals, weights @ _divide_or_zero(gene_totals, depths @ weights))
    exposures = depths @ weights
    surprisal = np.minimum(gene_totals * np.log1p(_divide_or_zero(depths[:, None], exposures)), gene_totals**2 / 4)
    expected_detections = depths[:, None] * _divide_or_zero(gene_totals - detections, exposures - depths[:, None])
    is_leaky = (
        is_detected
        & (expected_detections >= MIN_SURPRISAL)
        & (detections < np.minimum(MAX_LEAK_FRACTION * expected_detections, MAX_LEAK_CELLS))
    )
    return GeneAbsence(~is_detected, np.where(is_detected, 0, surprisal), is_leaky)


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    numerator, denominator = np.broadcast_arrays(numerator, denominator)
    return np.divide(numerator, denominator, out=np.zeros(numerator.shape), where=denominator > 1e-9)


def get_min_absent_genes(gene_count: int) -> int:
    """Return how many of `gene_count` genes must be absent from a group to indicate a different panel."""
    return max(MIN_ABSENT_GENES, round(MIN_ABSENT_FRACTION * gene_count))


def fit_gene_panels(
    detections: np.ndarray,
    is_exempt: np.ndarray,
    is_known_leaky: np.ndarray | None = None,
    *,
    are_samples: bool = False,
    force: bool = False,
) -> PanelFit | None:
    """Assign groups of cells to gene panels.

    Parameters
    ----------
    detections
        Number of cells with a non-zero value, of shape (n_groups, n_genes).
    is_exempt
        For each gene, whether it counts as measured everywhere.
    is_known_leaky
        For each gene, whether other evidence shows it to be leaky.
    are_samples
        Whether the groups are known to be samples, not cell types.
    force
        Whether to treat every absent gene as unmeasured, regardless of the other evidence.

    Returns
    -------
    The fitted panels, or None if there is no evidence of zero filling.
    """
    detections = detections * ~is_exempt
    absence = measure_absence(detections)
    min_genes = 1 if force else get_min_absent_genes(len(is_exempt))
    if force:
        is_seed = absence.is_absent.any(axis=1)
    else:
        is_seed = _is_zero_filled(absence, min_genes, are_samples, is_known_leaky)
    if not is_seed.any():
        return None
    panel_of_group = _assign_panels(absence, is_seed, min_genes)
    pooled_absence = measure_absence(build_groups_from_codes(panel_of_group).to_indicator_matrix() @ detections)
    if not force and not _is_zero_filled(pooled_absence, min_genes, are_samples).any():
        return None
    # The threshold follows the prior odds: the more genes a panel lacks, the less evidence a rare gene needs.
    absent_counts = pooled_absence.is_absent.sum(axis=1, keepdims=True)
    present_counts = (~pooled_absence.is_zero & (detections.sum(axis=0) >= MIN_SURPRISAL)).sum(axis=1, keepdims=True)
    threshold = np.log((present_counts + 1) / (absent_counts + 1)) + 2
    # A panel with a single absent gene is treated as a knock-out.
    is_unmeasured = (pooled_absence.surprisal > np.maximum(threshold, 0)) & (absent_counts >= min(2, min_genes))
    return PanelFit(panel_of_group, is_unmeasured, float(pooled_absence.surprisal[is_unmeasured].sum()))


def _is_zero_filled(
    absence: GeneAbsence, min_genes: int, are_samples: bool, is_known_leaky: np.ndarray | None = None
) -> np.ndarray:
    """Return, for each group, whether it has enough absent genes that are not leaky in any group.

    If two panels each lack genes that the other has, their absent genes are counted together.
    """
    is_leaky_gene = absence.is_leaky.any(axis=0) | (False if is_known_leaky is None else is_known_leaky)
    is_strictly_absent = absence.is_absent & ~is_leaky_gene
    absent_counts = is_strictly_absent.sum(axis=1)
    leaky_counts = (absence.is_leaky | (absence.is_absent & is_leaky_gene)).sum(axis=1)
    is_candidate = (2 * absent_counts >= min_genes) & (absent_counts >= MIN_ABSENT_PER_LEAKY_GENE * leaky_counts)
    # If panels swap genes, no group has both sets, whereas separate knock-outs come with a wild type.
    is_swapped_gene = is_strictly_absent[is_candidate].any(axis=0)
    has_swapped_genes = (
        is_swapped_gene.sum() >= min_genes and (absence.is_zero[:, is_swapped_gene].sum(axis=1) > 1).all()
    )
    return is_candidate & ((absent_counts >= min_genes) | (are_samples and has_swapped_genes))


def _assign_panels(absence: GeneAbsence, is_seed: np.ndarray, min_genes: int) -> np.ndarray:
    """Return the panel index of each group.

    Each seed group is pooled with the groups whose absent genes differ from its own by fewer than `min_genes`. All
    remaining groups form one panel.
    """
    is_absent = absence.is_absent
    panel_of_group = np.full(len(is_seed), -1)
    for seed_group in np.argsort(-is_absent.sum(axis=1), kind="stable"):
        if not is_seed[seed_group] or panel_of_group[seed_group] >= 0:
            continue
        is_zero = absence.is_zero[:, is_absent[seed_group]]
        detected_counts = (~is_zero).sum(axis=1)
        is_member = (
            (panel_of_group < 0)
            & (detected_counts < min(min_genes, is_zero.shape[1] / 4))
            & ((detected_counts == 0) | is_seed)
            & (is_absent[:, ~absence.is_zero[seed_group]].sum(axis=1) < min_genes)
            & (absence.surprisal[:, is_absent[seed_group]].sum(axis=1) >= MIN_GROUP_SURPRISAL)
        )
        panel_of_group[is_member] = panel_of_group.max() + 1
    return np.unique(panel_of_group, return_inverse=True)[1]
