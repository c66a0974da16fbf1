"""Train REMAP's default method: a calibrated classifier over tiles of the reference, with optional stitching."""

from dataclasses import replace

import numpy as np

from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.states import StateClustering
from nichelens.models.remap.concurrency import run_concurrently
from nichelens.models.remap.inputs.query import MappingQuery
from nichelens.models.remap.inputs.reference import SpatialReference
from nichelens.models.remap.model.calibration import is_in_credible_region
from nichelens.models.remap.model.classifier import HeldOutCells, TileClassifier, train_tile_classifier
from nichelens.models.remap.model.distance_embedding import DistanceEmbedding
from nichelens.models.remap.model.population_sites import PopulationSites
from nichelens.models.remap.model.positions import PositionEstimator
from nichelens.models.remap.model.posterior import Posterior, Sites
from nichelens.models.remap.model.prediction import MappingModel, TrainingResult
from nichelens.models.remap.model.schedule import sample_training_rows
from nichelens.models.remap.model.sites import PositionSampler, arrange_side_by_side
from nichelens.models.remap.model.state_matcher import StateMatcher
from nichelens.models.remap.model.tile_models import DistanceModel, PositionModel, TileModel
from nichelens.models.remap.model.tiles import Tiles
from nichelens.models.remap.model.validation import ValidationSet
from nichelens.models.remap.registration.overlaps import find_overlaps
from nichelens.models.remap.registration.stitching import Stitching

N_VALIDATION_SAMPLES = 4  # posterior samples of the held-out cells

type _Predictors = tuple[TileClassifier, HeldOutCells, StateMatcher, Sites]


def fit_default_method(
    reference: SpatialReference,
    clustering: StateClustering,
    query: MappingQuery,
    *,
    stitch: bool = True,
    step_multiplier: float = 1.0,
    rng: np.random.Generator,
    progress: Progress,
) -> TrainingResult:
    """Train a `PositionModel` or, if several coordinate systems remain after stitching, a `DistanceModel`.

    Parameters
    ----------
    clustering
        The states of the cells of `reference`.
    query
        Used only for its platform effect.
    stitch
        Whether to join the coordinate systems of `reference` that overlap.
    step_multiplier
        Multiplies the number of optimizer steps.
    """
    platform_effect = query.platform_effect
    n_input_systems = len(reference.coordinate_systems)

    def train_predictors(reference: SpatialReference, stage: Progress) -> _Predictors:
        tiles = Tiles.from_positions(reference.positions, reference.coordinate_systems, rng)
        rows, matcher_rng = sample_training_rows(len(reference), step_multiplier, rng), rng.spawn(1)[0]

        def train_classifier() -> tuple[TileClassifier, HeldOutCells]:
            sample = reference.select_rows(rows).to_memory()
            classifier, held_out = train_tile_classifier(
                sample, tiles, platform_effect, step_multiplier=step_multiplier, rng=rng, progress=stage
            )
            return classifier, replace(held_out, rows=rows[held_out.rows])

        (classifier, held_out), (matcher, sites) = run_concurrently(
            train_classifier, lambda: _match_states_to_tiles(reference, clustering, tiles, matcher_rng)
        )
        return classifier, held_out, matcher, sites

    stage = progress.start_stage(progress.stage, 0, 0.85) if n_input_systems > 1 else progress
    classifier, held_out, matcher, sites = train_predictors(reference, stage)
    # A separate generator makes the result equal to that of `stitch=False` if no overlap is found.
    overlaps, overlap_rng = [], rng.spawn(1)[0]
    if stitch and n_input_systems > 1:
        stage = progress.start_stage("Searching for overlapping sections", 0.85, 0.9)
        overlaps = find_overlaps(reference, classifier, held_out, overlap_rng, stage)
    if overlaps:
        stitching = Stitching.from_overlaps(overlaps, n_input_systems, reference.positions.shape[1])
        reference = stitching.transform_reference(reference)
        if len(reference.coordinate_systems) == 1:
            # Retraining gives one set of tiles, and neighbourhoods that extend across section borders.
            stage = progress.start_stage("Training on the stitched sections", 0.9, 1)
            classifier, held_out, matcher, sites = train_predictors(reference, stage)
        else:
            classifier = replace(classifier, tiles=stitching.transform_tiles(classifier.tiles))
            matcher, sites = _match_states_to_tiles(reference, clustering, classifier.tiles, rng)

    fit_decoder = _fit_distance_model if len(reference.coordinate_systems) > 1 else _fit_position_model
    populations = PopulationSites.fit(clustering, sites, len(classifier.tiles))
    tile_model = TileModel(clustering.states, platform_effect.thinning_rates, classifier, matcher, populations)
    model, validation = fit_decoder(tile_model, reference, sites, held_out, rng)
    return TrainingResult(
        model,
        validation,
        n_input_systems=n_input_systems,
        coordinate_system_names=reference.coordinate_systems.names,
        n_tiles=len(classifier.tiles),
        n_refinement_rounds=classifier.calibration.n_refinement_rounds,
    )


def _match_states_to_tiles(
    reference: SpatialReference, clustering: StateClustering, tiles: Tiles, rng: np.random.Generator
) -> tuple[StateMatcher, Sites]:
    tile_indices = tiles.assign_cells(reference.positions, reference.coordinate_systems)
    matcher = StateMatcher.fit(reference, clustering, tile_indices, len(tiles), rng)
    return matcher, Sites(reference.positions, tile_indices, clustering.assign_states())


def _fit_distance_model(
    tile_model: TileModel, reference: SpatialReference, sites: Sites, held_out: HeldOutCells, rng: np.random.Generator
) -> tuple[MappingModel, ValidationSet]:
    embedding = DistanceEmbedding.fit(tile_model.classifier.tiles, held_out.probabilities, rng)
    means, samples = embedding.embed_cells(held_out.probabilities, N_VALIDATION_SAMPLES, rng)
    sites = replace(sites, positions=arrange_side_by_side(sites.positions, reference.coordinate_systems))
    sampler = PositionSampler.from_sites(sites, len(tile_model.classifier.tiles), len(tile_model.states))
    model = DistanceModel(**vars(tile_model), embedding=embedding, sampler=sampler)
    return model, _build_validation_set(reference, held_out, means, samples)


def _fit_position_model(
    tile_model: TileModel, reference: SpatialReference, sites: Sites, held_out: HeldOutCells, rng: np.random.Generator
) -> tuple[MappingModel, ValidationSet]:
    tiles, n_states = tile_model.classifier.tiles, len(tile_model.states)
    estimator = PositionEstimator.fit(tiles, held_out.probabilities, reference.positions[held_out.rows], rng)
    sampler = PositionSampler.from_sites(sites, len(tiles), n_states)
    model = PositionModel(**vars(tile_model), estimator=estimator, sampler=sampler)
    # For validation the sampler excludes the held-out cells, or a cell could be sampled at its true position.
    validation_sampler = PositionSampler.from_sites(sites.delete_rows(held_out.rows), len(tiles), n_states)
    posterior = Posterior(held_out.probabilities, model.compute_state_likelihoods(held_out.counts))
    samples = validation_sampler.sample_positions(posterior, N_VALIDATION_SAMPLES, rng)
    predicted_positions, uncertainty = estimator.estimate_positions(held_out.probabilities, rng)
    return model, _build_validation_set(reference, held_out, predicted_positions, samples, uncertainty)


def _build_validation_set(
    reference: SpatialReference,
    held_out: HeldOutCells,
    predicted_positions: np.ndarray,
    position_samples: np.ndarray,
    uncertainty: np.ndarray | None = None,
) -> ValidationSet:
    return ValidationSet(
        rows=held_out.rows,
        true_positions=reference.positions[held_out.rows],
        coordinate_system_indices=reference.coordinate_systems.codes[held_out.rows],
        predicted_positions=predicted_positions,
        position_samples=position_samples,
        in_credible_region=is_in_credible_region(held_out.probabilities, held_out.true_tiles),
        uncertainty=uncertainty,
    )
