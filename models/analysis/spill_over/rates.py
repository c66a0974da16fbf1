"""The rate at which each cell type receives transcripts from each other type, per unit of exposure.

Spill-over is proportional to the source's whole profile. The estimates are therefore robust averages over genes, on
which the few genes that contact induces have little influence.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.analysis.spill_over.exposure import ExposureGraph, Surroundings

MIN_SOURCE_RATIO = 3.0  # a gene informs a rate if its level in the source is this many times that in the target
GENE_RATE_CV = 0.4  # the variation of a rate between genes, for example between nuclear and cytoplasmic transcripts
PAIR_RATE_CV = 0.5  # the variation of a rate between pairs of types
TYPICAL_RATE = 0.3  # converts these coefficients of variation into standard deviations
MAX_RATE_MULTIPLIER = 5.0
MAX_CONTAMINATION = 0.8  # the fraction of a group's counts that can be spill-over
PURE_MARKER_QUANTILE = 0.3
MULTIPLIER_PRIOR_WEIGHT = 1.0  # in counts
OUTLIER_Z_SCORE = 2.0  # an anchor's counts are truncated here, so that an induced gene does not raise a rate
N_ITERATIONS = 20


@dataclass(frozen=True)
class TypeRates:
    """The spill-over into the cells of one type.

    Attributes
    ----------
    rates
        The rate from each source type, by its code.
    source_codes
        The codes of the type's main sources, to which the rows of the next two arrays belong.
    distant_fields
        The field that every cell of the type receives whatever its neighbours, shape (n_sources, n_genes).
    is_specific
        Whether each gene is much higher in each source than in the type. Such a gene is an *anchor*.
    baselines
        The part of each gene's mean in the type that spill-over does not predict.
    """

    rates: np.ndarray
    source_codes: np.ndarray
    distant_fields: np.ndarray
    is_specific: np.ndarray
    baselines: np.ndarray

    def get_specific_genes(self, source_codes: np.ndarray) -> np.ndarray:
        """Return `is_specific` with a row for each of `source_codes`, which are sorted and include the main sources."""
        is_specific = np.zeros((len(source_codes), len(self.baselines)), bool)
        is_specific[np.searchsorted(source_codes, self.source_codes)] = self.is_specific
        return is_specific


class _GeneRates(NamedTuple):
    """Estimates of the rates into one type. Each array has one entry per source type and informative gene."""

    source_codes: np.ndarray
    rates: np.ndarray
    precisions: np.ndarray


class _TypeSummary(NamedTuple):
    """The sampled cells of one type. `is_specific` marks, for each source, the genes that inform its rate."""

    source_codes: np.ndarray
    fields: np.ndarray
    is_specific: np.ndarray
    profile: np.ndarray
    n_counts: float
    gene_rates: _GeneRates


def estimate_type_rates(
    graph: ExposureGraph, indices_by_type: dict[int, np.ndarray], sections: Groups, gene_mask: np.ndarray
) -> dict[int, TypeRates]:
    """Estimate the rates from the increase of each source's genes with exposure, within each type and section.

    Parameters
    ----------
    graph
        The exposure of the cells.
    indices_by_type
        A sample of the cells of each target type, by its code.
    sections
        The section of every cell.
    gene_mask
        The genes that all these cells measured.
    """
    summaries = parallel_map(
        lambda cell_indices: _summarize_type(graph, cell_indices, sections, gene_mask), indices_by_type.values()
    )
    rates = np.concatenate([summary.gene_rates.rates for summary in summaries])
    precisions = np.concatenate([summary.gene_rates.precisions for summary in summaries])
    common_rate, type_rates = max(float(_compute_quantiles(rates, precisions)), 0), {}
    for code in indices_by_type:
        summary = summaries.pop(0)  # its fields are freed as those of the rates are allocated
        source_rates = _shrink_rates(summary.gene_rates, common_rate, len(graph.cell_types))
        type_rates[code] = _build_type_rates(summary, source_rates)
    return type_rates


def fit_spill_over(
    type_rates: TypeRates, surroundings: Surroundings, profile: np.ndarray, n_counts: float
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the spill-over into some cells of one type, by fitting a multiplier of each rate to the anchor genes.

    The multipliers account for cells that were grouped by their contamination, as sub-clusters often are.

    Parameters
    ----------
    type_rates
        The rates into the cells' type.
    surroundings
        The neighbours of the cells.
    profile
        The cells' mean profile, shape (n_genes,).
    n_counts
        The number of counts whose Poisson noise equals that of `profile`.

    Returns
    -------
    source_codes
        The codes of the source types.
    spill_over
        The fraction of the cells' counts that came from each source type, shape (n_sources, n_genes).
    """
    source_codes = np.union1d(surroundings.source_codes, type_rates.source_codes)
    fields = np.zeros((len(source_codes), len(profile)))
    fields[np.searchsorted(source_codes, type_rates.source_codes)] = type_rates.distant_fields
    fields[np.searchsorted(source_codes, surroundings.source_codes)] += surroundings.fields
    spill_over, is_anchor = type_rates.rates[source_codes, None] * fields, type_rates.is_specific.any(axis=0)
    observed, baselines = n_counts * profile[is_anchor], n_counts * type_rates.baselines[is_anchor]
    predicted = n_counts * spill_over[:, is_anchor]
    multipliers, prior_weight = np.ones(len(source_codes)), MULTIPLIER_PRIOR_WEIGHT
    for _ in range(N_ITERATIONS):
        expected = multipliers @ predicted + baselines + 1e-9
        dispersions = 1 + GENE_RATE_CV**2 * expected  # variance over mean
        limits = OUTLIER_Z_SCORE * np.sqrt(dispersions * (expected + 1))
        ratios = np.minimum(observed, expected + limits) / expected
        weighted_ratios, total_weights = predicted @ (ratios / dispersions), predicted @ (1 / dispersions)
        multipliers = (multipliers * weighted_ratios + prior_weight) / (total_weights + prior_weight)
        multipliers = np.minimum(multipliers, MAX_RATE_MULTIPLIER)
    spill_over *= multipliers[:, None]
    return source_codes, spill_over * min(MAX_CONTAMINATION / max(spill_over.sum(), 1e-12), 1)


def _regress_on_exposure(
    graph: ExposureGraph,
    cell_indices: np.ndarray,
    surroundings: Surroundings,
    profile: np.ndarray,
    sections: Groups,
    is_specific: np.ndarray,
) -> _GeneRates:
    """Regress the profiles of one type's cells on their exposures, and divide the slopes by the sources' profiles."""
    library_sizes, exposures = graph.library_sizes[cell_indices], surroundings.exposures
    weights = library_sizes / (library_sizes + np.median(library_sizes))
    membership = Groups(sections.codes[cell_indices], sections.names).to_indicator_matrix()
    section_means = membership @ (weights[:, None] * exposures) / np.maximum(membership @ weights, 1e-12)[:, None]
    centred = exposures - membership.T @ section_means
    weighted = weights[:, None] * centred
    inverse = np.linalg.inv(weighted.T @ centred + 1e-6 * np.eye(centred.shape[1]))
    coefficients = inverse @ weighted.T
    slopes = graph.sum_profiles(coefficients, cell_indices)
    sources, genes = np.nonzero(is_specific)
    contrasts = surroundings.profiles[sources, genes] - profile[genes]
    # The Poisson variance of a slope. The floor keeps an undetected gene from having an exact rate of 0.
    levels = profile[genes] + TYPICAL_RATE * surroundings.fields[sources, genes] + 1 / library_sizes.sum()
    variances = (coefficients**2 @ (1 / library_sizes))[sources] * levels / contrasts**2
    precisions = 1 / (variances + (GENE_RATE_CV * TYPICAL_RATE) ** 2)
    return _GeneRates(surroundings.source_codes[sources], slopes[sources, genes] / contrasts, precisions)


def count_effective_counts(library_sizes: np.ndarray) -> float:
    """Return the number of counts whose Poisson noise equals that of the mean profile of these cells."""
    return len(library_sizes) ** 2 / (1 / library_sizes).sum()


def _summarize_type(
    graph: ExposureGraph, cell_indices: np.ndarray, sections: Groups, gene_mask: np.ndarray
) -> _TypeSummary:
    surroundings, profile = graph.compute_surroundings(cell_indices), graph.compute_mean_profile(cell_indices)
    is_specific = gene_mask & (surroundings.profiles > MIN_SOURCE_RATIO * profile)
    return _TypeSummary(
        source_codes=surroundings.source_codes,
        fields=surroundings.fields.astype(np.float32),
        is_specific=is_specific,
        profile=profile,
        n_counts=count_effective_counts(graph.library_sizes[cell_indices]),
        gene_rates=_regress_on_exposure(graph, cell_indices, surroundings, profile, sections, is_specific),
    )


def _build_type_rates(summary: _TypeSummary, rates: np.ndarray) -> TypeRates:
    """Add the spill-over that does not depend on exposure, as from cells outside the section's plane.

    It is what remains of each source's purest markers, which are those with the lowest ratio of their level in the
    type to the spill-over from its neighbours.
    """
    local_spill_over = rates[summary.source_codes, None] * summary.fields
    predicted = local_spill_over.sum(axis=0) + 1e-12
    weights = local_spill_over * summary.is_specific / (1 / summary.n_counts + GENE_RATE_CV**2 * predicted)
    ratios = _compute_quantiles(summary.profile / predicted, weights, PURE_MARKER_QUANTILE).clip(1, MAX_RATE_MULTIPLIER)
    return TypeRates(
        rates=rates,
        source_codes=summary.source_codes,
        distant_fields=((ratios[:, None] - 1) * summary.fields).astype(np.float32),
        is_specific=summary.is_specific,
        baselines=np.maximum(summary.profile - ratios @ local_spill_over, 0),
    )


def _shrink_rates(gene_rates: _GeneRates, common_rate: float, n_types: int) -> np.ndarray:
    """Return the median rate of each source type, shrunk towards `common_rate`."""
    rates, prior_precision = np.full(n_types, common_rate), (PAIR_RATE_CV * TYPICAL_RATE) ** -2
    for code in np.unique(gene_rates.source_codes):
        is_source = gene_rates.source_codes == code
        precisions = gene_rates.precisions[is_source]
        median = _compute_quantiles(gene_rates.rates[is_source], precisions)
        rates[code] += (median - common_rate) * precisions.sum() / (precisions.sum() + prior_precision)
    return np.maximum(rates, 0)


def _compute_quantiles(values: np.ndarray, weights: np.ndarray, quantile: float = 0.5) -> np.ndarray:
    """Return a weighted quantile of `values` for each row of `weights` (..., n_values), or 0 for a row of zeros."""
    if not len(values):
        return np.zeros(weights.shape[:-1])
    order = np.argsort(values)
    cumulative_weights = weights.take(order, axis=-1).cumsum(axis=-1)
    ranks = (cumulative_weights >= quantile * cumulative_weights[..., -1:]).argmax(axis=-1)
    return np.where(cumulative_weights[..., -1] > 0, values[order[ranks]], 0)
