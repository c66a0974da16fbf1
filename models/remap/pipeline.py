"""Map each group of a query's cells, either by training a model for its pairing or with a stored model."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.gene_matching import match_genes
from nichelens.data.core.groups import build_groups_from_codes
from nichelens.data.core.results import Result
from nichelens.data.runtime.heap import trim_heap
from nichelens.data.runtime.parallel import BLAS_LIMIT
from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.platform_effect import PlatformEffect
from nichelens.models.alignment.shared_genes import describe_species_mismatch
from nichelens.models.alignment.states import StateClustering
from nichelens.models.metrics.spatial_mapping import (
    SupportLevel,
    classify_correlation,
    compute_distance_correlation,
    score_mapping,
)
from nichelens.models.nn.device import fixed_seed
from nichelens.models.remap.concurrency import run_concurrently
from nichelens.models.remap.inputs.deconvolution import split_spots
from nichelens.models.remap.inputs.loading import LoadedReference, QueryLoader, load_pairing
from nichelens.models.remap.inputs.pairing import ALL_CELLS_GROUP, Pairing, assign_trained_models, exceeds_state_sample
from nichelens.models.remap.inputs.query import MappingQuery
from nichelens.models.remap.model.prediction import MappingModel, TrainingResult, choose_sample_count
from nichelens.models.remap.model.validation import StoredValidationSet, ValidationSet
from nichelens.models.remap.output import LocateOutput, PairingSummary
from nichelens.models.remap.output_assembly import MappedCells, PairingResult
from nichelens.models.remap.storage import load_model
from nichelens.models.remap.verdict import assess_query
from nichelens.models.stats.kmeans import fit_kmeans

TRAINING_PROGRESS_FRACTION = 0.9
N_VALIDATION_TYPES = 12  # groups of reference states that serve as cell types in the held-out validation


def train_and_predict(
    query: Dataset,
    pairings: list[Pairing],
    fit_method: Callable[..., TrainingResult],
    *,
    layer: Literal["raw", "corrected"],
    should_split_spots: bool,
    seed: int,
    progress: Progress,
) -> list[PairingResult]:
    """Train a model for each of `pairings` and predict the positions of its query cells.

    Parameters
    ----------
    fit_method
        `fit_default_method` or `fit_paper_method`, with its options bound.
    layer
        The reference layer to train on.
    should_split_spots
        Whether to deconvolve the reference's spots into pseudo-cells.
    seed
        Every pairing starts from this seed, so its result does not depend on the other pairings.
    """
    results, query_loader = [], QueryLoader.from_dataset(query)
    for index in progress.partition_work(len(pairings)):
        pairing, rng = pairings[index], np.random.default_rng(seed)
        suffix, start, end = pairing.message_suffix, index / len(pairings), (index + 1) / len(pairings)
        pairing_progress = progress.start_stage(f"Reading the reference{suffix}", start, end)
        find_populations = pairing.is_large and not should_split_spots  # spots blur any rare population
        query_rng = np.random.default_rng(seed)
        query_cells, loaded_reference = load_pairing(
            query_loader, pairing, layer, find_populations=find_populations, query_rng=query_rng, rng=rng
        )
        reference, reference_cells = loaded_reference.reference, loaded_reference.cells
        if should_split_spots:
            reference = split_spots(reference, query_cells, rng)
            reference_cells = ObservedCells.from_expression(reference.expression, rng, reference.coordinate_systems)
        mapper, clustering = run_concurrently(
            partial(_QueryMapper, query, query_cells, query_rng),
            partial(StateClustering.fit, reference_cells, rng),
            captures_graphs=False,
        )
        mapping_query = MappingQuery.from_clustering(mapper.clustering, clustering.states, mapper.rng)

        trim_heap()
        stage = pairing_progress.start_stage(f"Training{suffix}", 0.02, TRAINING_PROGRESS_FRACTION)
        with fixed_seed(seed):
            training_result = fit_method(reference, clustering, mapping_query, rng=rng, progress=stage)
        validation = training_result.validation
        if reference.spot_indices is not None:
            validation = validation.select_one_per_spot(reference.spot_indices)
        correlation = _correlate_distances(validation, rng)
        get_support_level = partial(
            _rate_support, correlation, len(validation.rows), training_result.validation, clustering, rng
        )

        stage = pairing_progress.start_stage(f"Mapping cells{suffix}", TRAINING_PROGRESS_FRACTION, 1)
        cells = mapper.map_cells(mapping_query, training_result.model, get_support_level, reference_cells, stage)
        summary = _summarize_pairing(
            query,
            pairing,
            loaded_reference,
            training_result,
            mapping_query.platform_effect,
            cells,
            held_out_correlation=correlation,
            has_split_spots=should_split_spots,
        )
        rows = validation.rows
        stored_validation = StoredValidationSet(
            validation, loaded_reference.reference_indices[rows], loaded_reference.cell_indices[rows]
        )
        gene_table = query.genes.iloc[loaded_reference.query_gene_indices]
        results.append(PairingResult(summary, training_result.model, gene_table, stored_validation, cells))
    return results


def predict_with_trained_models(
    query: Dataset, trained_result: Result, pair_by: str | None, seed: int, progress: Progress
) -> list[PairingResult]:
    """Predict the positions of `query` with the models of `trained_result`, another dataset's `locate` result."""
    trained_output = LocateOutput.from_result(trained_result)
    summaries, model_genes = trained_output.pairings, trained_output.get_model_genes()
    assignments, results = assign_trained_models(query, model_genes, pair_by), []
    query_loader = QueryLoader.from_dataset(query)
    for index, assignment in enumerate(assignments):
        stage = progress.start_stage("Mapping cells", index / len(assignments), (index + 1) / len(assignments))
        model, summary = (
            load_model(trained_result.directory, assignment.pairing_index),
            summaries[assignment.pairing_index],
        )
        validation = StoredValidationSet.load(trained_result.directory, assignment.pairing_index)
        cell_indices, rng = assignment.cell_indices, np.random.default_rng(seed)
        is_large = exceeds_state_sample(len(cell_indices), summary.n_reference_cells)
        find_populations = is_large and not summary.has_split_spots
        query_cells = query_loader.observe_group(
            cell_indices, assignment.gene_indices, rng, find_populations=find_populations
        )
        mapper = _QueryMapper(query, query_cells, rng)
        mapping_query = MappingQuery.from_clustering(mapper.clustering, model.states, mapper.rng)
        cells = mapper.map_cells(
            mapping_query, model, partial(_get_stored_support_level, summary, validation), None, stage
        )
        n_missing_genes = int((assignment.gene_indices < 0).sum())
        summary = msgspec.structs.replace(summary, n_missing_genes=n_missing_genes, **_summarize_cells(cells))
        results.append(PairingResult(summary, model, model_genes[summary.group], validation, cells))
    return results


class _QueryMapper:
    """Clusters and maps one group of query cells.

    It has its own generator, so that a stored model reproduces the prediction that followed its training.
    """

    def __init__(self, dataset: Dataset, cells: ObservedCells, rng: np.random.Generator) -> None:
        self.rng, self.n_samples = rng, choose_sample_count(dataset.n_cells)
        self.clustering = StateClustering.fit(cells, rng)

    def map_cells(
        self,
        query: MappingQuery,
        model: MappingModel,
        get_support_level: Callable[[], SupportLevel],
        reference: ObservedCells | None,
        progress: Progress,
    ) -> MappedCells:
        """Predict the positions of `query`, and assess it meanwhile. See `assess_query` for `reference`."""
        prediction, assessment = run_concurrently(
            partial(model.predict, query, n_samples=self.n_samples, rng=self.rng, progress=progress),
            lambda: assess_query(query, model, get_support_level(), reference),
            captures_graphs=False,
        )
        return MappedCells(query.expression.cell_indices, prediction, assessment)


def _get_stored_support_level(summary: PairingSummary, validation: StoredValidationSet) -> SupportLevel:
    return summary.support_level or classify_correlation(summary.held_out_correlation, len(validation.cell_indices))


def _correlate_distances(validation: ValidationSet, rng: np.random.Generator) -> float:
    """Return the pair-distance r of `validation`, or 0 if it is undefined."""
    correlation = compute_distance_correlation(
        validation.true_positions, validation.predicted_positions, validation.coordinate_system_indices, rng
    )
    return float(np.nan_to_num(correlation))


def _rate_support(
    correlation: float, n_points: int, validation: ValidationSet, clustering: StateClustering, rng: np.random.Generator
) -> SupportLevel:
    """Rate `validation` by its pair-distance `correlation` on `n_points` cells or spots or, if that is low, in full.

    A tissue of repeated units has a low correlation, but right neighbourhoods.
    """
    if (support_level := classify_correlation(correlation, n_points)) != "none":
        return support_level
    state_types = fit_kmeans(clustering.centres, N_VALIDATION_TYPES, rng)[1]
    with BLAS_LIMIT:  # otherwise scikit-learn could restore the temporary limit of another thread
        return score_mapping(
            validation.true_positions,
            validation.predicted_positions,
            validation.position_samples,
            build_groups_from_codes(validation.coordinate_system_indices),
            build_groups_from_codes(state_types[clustering.assign_states()[validation.rows]]),
            int(rng.integers(2**31)),
        ).support_level


def _summarize_cells(cells: MappedCells) -> dict[str, Any]:
    """Return the fields of a `PairingSummary` that describe the query's cells."""
    return {
        "n_cells": len(cells.cell_indices),
        "novel_fraction": float(cells.assessment.is_novel.mean()),
        "is_distance_based": cells.prediction.is_distance_based,
        "verdict": cells.assessment.verdict,
    }


def _summarize_pairing(
    query: Dataset,
    pairing: Pairing,
    loaded_reference: LoadedReference,
    training_result: TrainingResult,
    platform_effect: PlatformEffect,
    cells: MappedCells,
    *,
    held_out_correlation: float,
    has_split_spots: bool,
) -> PairingSummary:
    references = [subset.dataset for subset in pairing.references]
    gene_match = match_genes(query.genes.iloc[pairing.gene_indices], references[0].genes)
    return PairingSummary(
        name=_get_pairing_name(pairing),
        group=pairing.group,
        reference_ids=[reference.id for reference in references],
        n_reference_cells=len(loaded_reference.reference),
        n_input_systems=training_result.n_input_systems,
        coordinate_system_names=training_result.coordinate_system_names,
        constant_z=loaded_reference.constant_z,
        has_split_spots=has_split_spots,
        n_reference_genes=min(reference.n_genes for reference in references),
        n_shared_genes=len(pairing.gene_indices),
        n_model_genes=len(loaded_reference.query_gene_indices),
        gene_match_description=gene_match.describe_rules(),
        species_warning=describe_species_mismatch(query.genes, references[0].genes),
        log_efficiency_std=platform_effect.log_efficiency_std,
        depth_ratio=platform_effect.depth_ratio,
        n_tiles=training_result.n_tiles,
        n_refinement_rounds=training_result.n_refinement_rounds,
        held_out_correlation=held_out_correlation,
        support_level=cells.assessment.support_level,
        **_summarize_cells(cells),
    )


def _get_pairing_name(pairing: Pairing) -> str:
    """Return the display name of `pairing`.

    A pairing with a single reference section takes that section's name, by which pages link the two facets.
    """
    first_subset = pairing.references[0]
    section_codes = np.unique(first_subset.dataset.sections.codes[first_subset.cell_indices])
    if len(pairing.references) == 1 and len(section_codes) == 1:
        return first_subset.dataset.sections.names[section_codes[0]]
    if pairing.group == ALL_CELLS_GROUP:
        return " + ".join(subset.dataset.name for subset in pairing.references)
    return pairing.group
