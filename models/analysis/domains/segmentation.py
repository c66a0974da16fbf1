"""Divide the cells of a spatial graph into domains, and suggest how many there are."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.domains.features import CellFeatures
from nichelens.models.analysis.domains.graph import smooth_values
from nichelens.models.analysis.domains.potts import refine_domains
from nichelens.models.analysis.domains.search import MixtureSearch
from nichelens.models.analysis.domains.suggestion import Suggestion, suggest_domain_count
from nichelens.models.analysis.spatial.row_blocks import sum_row_blocks
from nichelens.models.stats.blocks import split_into_blocks
from nichelens.models.stats.sampling import subsample_indices

MIN_CELLS_PER_DOMAIN = 10
MAX_SAMPLE_CELLS = 20_000
MAX_SMOOTHING_STEPS = 8
STEPS_AT_EQUAL_NOISE = 1.4  # where the variance of the noise equals that of the spatial signal
N_LEADING_FACTORS = 3
MIN_SUPPORT = 0.01  # the fraction of observed cells around a cell, below which it gets no domain
N_STARTS, MOVES_PER_DOMAIN, MAX_MOVES = 10, 4, 60


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The domains of the cells of a graph.

    Attributes
    ----------
    codes
        Each cell's domain, or -1 if no cell near it is observed. Adjacent domains have close numbers.
    suggestion
        The suggested number of domains, with its evidence.
    n_smoothing_steps
        How often the factors were averaged over each cell's neighbours.
    """

    codes: np.ndarray
    suggestion: Suggestion
    n_smoothing_steps: int


def find_domains(
    features: CellFeatures,
    graph: sparse.csr_array,
    n_domains: int | None = None,
    *,
    seed: int = 0,
    progress: Progress | None = None,
) -> Segmentation:
    """Divide cells into spatial domains.

    Parameters
    ----------
    features
        The description of the cells.
    graph
        Their neighbours, from `build_averaging_graph`.
    n_domains
        The number of domains. The default is the suggested one. Cells with few distinct neighbourhoods give fewer.
    seed
        The seed of the samples of cells and of the mixtures' starts.
    """
    progress = progress or Progress()
    n_steps = _choose_smoothing_steps(features)
    support = smooth_values(features.is_observed.astype(np.float32), graph, n_steps)
    is_supported = (support >= MIN_SUPPORT) | features.is_observed
    points = smooth_values(features.factors, graph, n_steps)
    points /= np.maximum(support, 1e-9)[:, None]
    points = points if is_supported.all() else points[is_supported]
    points -= points.mean(axis=0, dtype=np.float64).astype(np.float32)
    sample = points[subsample_indices(np.arange(len(points)), MAX_SAMPLE_CELLS, seed)]
    rng = np.random.default_rng(seed)
    smoothed_noise = smooth_values(rng.standard_normal(len(support), np.float32), graph, n_steps)
    effective_size = min(float(smoothed_noise.var() * features.is_observed.sum()), len(sample))
    search = MixtureSearch(sample, rng)
    stage = progress.start_stage("Comparing numbers of domains", 0.1, 0.5)
    suggestion = suggest_domain_count(search, effective_size, stage)
    n_domains = n_domains or suggestion.count
    progress.start_stage("Fitting domains", 0.5, 0.75)
    n_moves = min(MOVES_PER_DOMAIN * n_domains, MAX_MOVES)
    mixture = search.find_best(
        n_domains, n_starts=N_STARTS, n_moves=n_moves, smaller=suggestion.mixtures.get(n_domains - 1)
    )
    codes = np.full(len(is_supported), -1)
    blocks = split_into_blocks(points, MAX_SAMPLE_CELLS)
    codes[is_supported] = np.concatenate([mixture.compute_responsibilities(block).argmax(axis=0) for block in blocks])
    del points, blocks
    progress.start_stage("Refining boundaries", 0.75, 1)
    return Segmentation(_order_domains(refine_domains(codes, features, graph), graph), suggestion, n_steps)


def _choose_smoothing_steps(features: CellFeatures) -> int:
    """Return more steps for noisier input, such as intermixed cell types or bins with few counts.

    The noise falls as 1 / steps and the blurred area grows as sqrt(steps), so their sum is least at noise ** (2 / 3).
    """
    autocorrelation = features.factors[features.is_observed, :N_LEADING_FACTORS].var(axis=0).mean()
    noise_ratio = max(1 - autocorrelation, 0) / max(autocorrelation, 1e-6)
    return int(np.clip(np.ceil(STEPS_AT_EQUAL_NOISE * noise_ratio ** (2 / 3)), 1, MAX_SMOOTHING_STEPS))


def _order_domains(codes: np.ndarray, graph: sparse.csr_array) -> np.ndarray:
    """Number the domains along the Fiedler vector of their contacts, from the end that has the larger domain."""
    used_codes = np.flatnonzero(build_groups_from_codes(codes).sizes)
    domains = build_groups_from_codes(np.where(codes < 0, -1, np.searchsorted(used_codes, codes)))
    if len(domains) == 1:
        return domains.codes
    indicator = domains.to_indicator_matrix().T.tocsr().astype(np.float32)
    contacts = sum_row_blocks(lambda rows: (indicator[rows].T @ (graph[rows] @ indicator)).toarray(), len(codes))
    contacts = contacts + contacts.T + 1e-3  # the constant connects domains that never touch
    fiedler_vector = np.linalg.eigh(np.diag(contacts.sum(axis=1)) - contacts)[1][:, 1]
    order = np.argsort(fiedler_vector, kind="stable")
    order = order if domains.sizes[order[0]] >= domains.sizes[order[-1]] else order[::-1]
    return np.append(np.argsort(order), -1)[domains.codes]
