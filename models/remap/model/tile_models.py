"""The two trained models of the default method. Each combines a distribution over tiles with a decoder."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from nichelens.data.runtime.parallel import parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.states import ExpressionStates, temper_log_likelihood
from nichelens.models.remap.inputs.query import MappingQuery
from nichelens.models.remap.model.calibration import choose_tempering_exponent
from nichelens.models.remap.model.classifier import TileClassifier
from nichelens.models.remap.model.distance_embedding import DistanceEmbedding
from nichelens.models.remap.model.mds import embed_with_mds
from nichelens.models.remap.model.population_sites import PopulationSites
from nichelens.models.remap.model.positions import PositionEstimator
from nichelens.models.remap.model.posterior import Posterior
from nichelens.models.remap.model.prediction import Prediction, TileProbabilities, choose_table_count
from nichelens.models.remap.model.sites import PositionSampler
from nichelens.models.remap.model.state_matcher import StateMatcher
from nichelens.models.remap.model.tile_probabilities import compute_tile_probabilities, find_top_tiles
from nichelens.models.stats.arrays import is_on_device
from nichelens.models.stats.distances import compute_distances

MAX_CPU_BLOCK_ENTRIES = 1_600_000  # cells times tiles; larger blocks fall out of the cache
N_TOP_TILES = 48  # tiles whose probability is stored for each cell
# Bounds on `PlatformEffect.misfit`. Below them only the classifier is used, and above them only the state matcher.
MISFIT_RANGE = (0.02, 0.06)

# Arguments: the block's rows in the query, its posterior, and a random generator.
type BlockDecoder = Callable[[slice, Posterior, np.random.Generator], None]


@dataclass(frozen=True, eq=False)
class TileModel:
    """Two predictors of a cell's tile, with the statistics that adapt a new query to them.

    Attributes
    ----------
    states
        The reference's expression states, on the reference's platform.
    thinning_rates
        The rate at which each gene was thinned during training. Shape (n_genes,).
    matcher
        None in the models of versions before 0.6.0.
    populations
        None if the reference has no rare population, or was not searched for one.
    """

    states: ExpressionStates
    thinning_rates: np.ndarray
    classifier: TileClassifier
    matcher: StateMatcher | None
    populations: PopulationSites | None

    def compute_state_likelihoods(self, counts: np.ndarray) -> np.ndarray:
        """Return the relative likelihoods (n_cells, n_states) of `counts`, which are on the training platform."""
        log_likelihood = self._thinned_states.compute_log_likelihood(counts)
        return compute_tile_probabilities(temper_log_likelihood(log_likelihood, counts))

    @cached_property
    def _thinned_states(self) -> ExpressionStates:
        return self.states.scale_genes(self.thinning_rates)

    def build_posterior_function(self, query: MappingQuery) -> Callable[[slice], Posterior]:
        """Return a function that computes the posterior of some rows of `query`."""
        compute_posterior = self._mix_predictors(query)
        if self.populations is None:
            return compute_posterior
        return self.populations.wrap_posterior_function(compute_posterior, query)

    def _mix_predictors(self, query: MappingQuery) -> Callable[[slice], Posterior]:
        """Return a function of rows of `query` that mixes the two predictors.

        The matcher's weight grows with the difference between the platforms that gene efficiencies leave unexplained.
        """
        matcher_weight = np.float32(np.interp(query.platform_effect.misfit, MISFIT_RANGE, (0, 1)))
        classify_rows = partial(self._classify_rows, query)
        if self.matcher is None or matcher_weight == 0:
            return classify_rows
        match_rows = self.matcher.match_query(query.aligned_cells).compute_posterior
        if matcher_weight == 1:
            return match_rows
        return lambda rows: classify_rows(rows).mix_with(match_rows(rows), matcher_weight)

    def _classify_rows(self, query: MappingQuery, rows: slice) -> Posterior:
        effect = query.platform_effect
        counts = query.expression.read_block(rows) * (self.thinning_rates / effect.efficiency)
        exponent = choose_tempering_exponent(effect.log_efficiency_std)
        probabilities = self.classifier.predict_probabilities(counts, exponent)
        return Posterior(probabilities, self.compute_state_likelihoods(counts))

    def decode_blocks(
        self, decode_block: BlockDecoder, query: MappingQuery, rng: np.random.Generator, progress: Progress
    ) -> None:
        """Pass the posterior of each block of `query` to `decode_block`.

        Blocks interleave, so that each represents the whole query even if that is sorted by type. They run in parallel,
        and each has a separate generator, so the result does not depend on the thread count.
        """
        compute_posterior = self.build_posterior_function(query)
        block_size = query.expression.block_size
        if not is_on_device(query.expression.values):
            block_size = min(block_size, MAX_CPU_BLOCK_ENTRIES // len(self.classifier.tiles))
        n_blocks, count_cells = math.ceil(len(query) / block_size), progress.create_counter(len(query))

        def decode_rows(start: int, block_rng: np.random.Generator) -> None:
            rows = slice(start, None, n_blocks)
            posterior = compute_posterior(rows)
            decode_block(rows, posterior, block_rng)
            count_cells(len(posterior.tile_probabilities))

        parallel_map(decode_rows, range(n_blocks), rng.spawn(n_blocks))


@dataclass(frozen=True, eq=False)
class PositionModel(TileModel):
    """The `MappingModel` for a reference with one coordinate system. It predicts positions in that system."""

    estimator: PositionEstimator
    sampler: PositionSampler

    def predict(
        self, query: MappingQuery, *, n_samples: int, rng: np.random.Generator, progress: Progress
    ) -> Prediction:
        centres, n_cells = self.classifier.tiles.centres, len(query)
        k = min(N_TOP_TILES, len(centres))
        positions, layout_positions = np.empty((2, n_cells, centres.shape[1]))
        uncertainty = np.empty(n_cells, np.float32)
        samples = np.empty((n_samples, *positions.shape))
        top_tiles = TileProbabilities(centres, np.empty((n_cells, k), np.uint16), np.empty((n_cells, k), np.float16))

        def decode_block(rows: slice, posterior: Posterior, rng: np.random.Generator) -> None:
            probabilities = posterior.tile_probabilities
            positions[rows], uncertainty[rows] = self.estimator.estimate_positions(probabilities, rng)
            samples[:, rows] = self.sampler.sample_positions(posterior, n_samples, rng)
            layout_positions[rows] = self.sampler.sample_layout(posterior, rng).positions
            if self.populations and posterior.population_indices is not None:
                positions[rows] = self.populations.refine_positions(
                    positions[rows], layout_positions[rows], posterior.population_indices, self.classifier.tiles.spacing
                )
            top_tiles.tile_indices[rows] = top_indices = find_top_tiles(probabilities, k)
            top_tiles.probabilities[rows] = np.take_along_axis(probabilities, top_indices, axis=1).astype(np.float16)

        self.decode_blocks(decode_block, query, rng, progress)
        return Prediction(positions, layout_positions, uncertainty, samples, top_tiles)


@dataclass(frozen=True, eq=False)
class DistanceModel(TileModel):
    """The `MappingModel` for a reference with several coordinate systems. It predicts pair distances.

    Attributes
    ----------
    sampler
        Samples the displayed layout, in which the sections lie side by side. None in versions before 0.6.0.
    """

    embedding: DistanceEmbedding
    sampler: PositionSampler | None

    def predict(
        self, query: MappingQuery, *, n_samples: int, rng: np.random.Generator, progress: Progress
    ) -> Prediction:
        n_axes = self.classifier.tiles.centres.shape[1]
        means = np.empty((len(query), self.embedding.axes.shape[1]), np.float32)
        samples = np.empty((choose_table_count(n_samples), *means.shape), np.float32)
        layout_positions, layout_systems = np.empty((len(query), n_axes)), np.empty(len(query), np.int32)

        def decode_block(rows: slice, posterior: Posterior, rng: np.random.Generator) -> None:
            means[rows], samples[:, rows] = self.embedding.embed_cells(posterior.tile_probabilities, len(samples), rng)
            if self.populations and posterior.population_indices is not None:
                spacing = self.classifier.tiles.spacing
                factors = self.populations.compute_spread_factors(posterior.population_indices, spacing)
                samples[:, rows] -= (1 - factors[:, None]) * (samples[:, rows] - means[rows])
            if self.sampler:
                sites = self.sampler.sample_layout(posterior, rng)
                layout_positions[rows] = sites.positions
                layout_systems[rows] = self.classifier.tiles.coordinate_system_indices[sites.tile_indices]

        def get_distances(row_indices: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
            return compute_distances(means[row_indices], means[column_indices])

        self.decode_blocks(decode_block, query, rng, progress)
        positions = embed_with_mds(get_distances, len(query), n_axes, rng)
        prediction = Prediction(positions, position_samples=samples, is_distance_based=True)
        if self.sampler is None:
            return prediction
        return replace(prediction, layout_positions=layout_positions, layout_system_indices=layout_systems)
