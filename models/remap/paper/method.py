"""Train REMAP as published, holding out part of the reference for validation."""

import numpy as np

from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.states import StateClustering
from nichelens.models.remap.inputs.query import MappingQuery
from nichelens.models.remap.inputs.reference import SpatialReference
from nichelens.models.remap.model.prediction import TrainingResult
from nichelens.models.remap.model.validation import MAX_HELD_OUT_CELLS, ValidationSet
from nichelens.models.remap.paper.features import FeatureExtractor
from nichelens.models.remap.paper.location import LocationModel, fit_location_model
from nichelens.models.remap.paper.pair_distance import PairDistanceModel, fit_pair_distance_model

HELD_OUT_FRACTION = 0.1
ENVI_PROGRESS_FRACTION = 0.45


def fit_paper_method(
    reference: SpatialReference,
    clustering: StateClustering,
    query: MappingQuery,
    *,
    step_multiplier: float = 1.0,
    rng: np.random.Generator,
    progress: Progress,
) -> TrainingResult:
    """Train a `LocationModel` or, if `reference` has several coordinate systems, a `PairDistanceModel`.

    `clustering` holds the reference's states. ENVI is trained on a sample of `query` too.
    `step_multiplier` multiplies the number of optimizer steps.
    """
    reference = reference.to_memory()
    held_out_fraction = min(HELD_OUT_FRACTION, MAX_HELD_OUT_CELLS / len(reference))
    (held_out_rows,) = reference.sample_validation_folds(1, held_out_fraction, rng)
    training_set = reference.select_rows(np.delete(np.arange(len(reference)), held_out_rows))
    held_out = reference.select_rows(held_out_rows)
    systems = reference.coordinate_systems

    states = clustering.states
    stage = progress.start_stage("ENVI", 0, ENVI_PROGRESS_FRACTION)
    extractor, covariance = FeatureExtractor.fit(
        training_set, query.expression, step_multiplier=step_multiplier, rng=rng, progress=stage
    )
    model: LocationModel | PairDistanceModel
    if len(systems) == 1:
        stage = progress.start_stage("Location networks", ENVI_PROGRESS_FRACTION, 1)
        model = fit_location_model(
            training_set, states, extractor, covariance, step_multiplier=step_multiplier, rng=rng, progress=stage
        )
    else:
        stage = progress.start_stage("Pair-distance network", ENVI_PROGRESS_FRACTION, 1)
        model = fit_pair_distance_model(
            training_set, query.expression, states, extractor, step_multiplier=step_multiplier, rng=rng, progress=stage
        )

    counts = held_out.expression.read_rows()
    predicted_positions = model.predict_positions(
        extractor.standardize_expression(counts), extractor.estimate_covariance(counts)
    )
    validation = ValidationSet(
        held_out_rows, held_out.positions, held_out.coordinate_systems.codes, predicted_positions
    )
    return TrainingResult(model, validation, n_input_systems=len(systems), coordinate_system_names=systems.names)
