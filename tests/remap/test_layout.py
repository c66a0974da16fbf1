"""The displayed layout is a plausible tissue, also for a query from another technology."""

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.models.remap.model.assignment import COST_RESOLUTION, solve_assignment
from nichelens.models.remap.model.posterior import Posterior, Sites
from nichelens.models.remap.model.sites import PositionSampler, arrange_side_by_side
from nichelens.models.running import run
from nichelens.models.tasks.line_profile import DISTANCE_COLUMN, LineProfile, LineProfileOutput
from tests.alignment.two_platforms import TwoPlatforms, sample_counts
from tests.forms.helpers import render_url
from tests.remap.synthetic_tissue import TISSUE_WIDTH_UM, SyntheticCells, run_locate

N_LAYERS = 6


def get_layers(positions):
    """Layers are mirrored about the vertical midline, so the mean position of every type is that line."""
    return np.minimum(np.abs(2 * positions[:, 0] / TISSUE_WIDTH_UM - 1) * N_LAYERS, N_LAYERS - 1).astype(int)


def simulate_layered_pair():
    """Return an imaged reference, and a sequenced query that is mostly the outer layer and lacks the inner one."""
    rng, platforms = np.random.default_rng(0), TwoPlatforms.simulate(3)
    positions = rng.uniform(0, TISSUE_WIDTH_UM, (1200, 2))
    reference_types, query_types = get_layers(positions), np.sort(rng.choice([1, 2, 3, 4] + [5] * 6, 800))
    return (
        SyntheticCells(sample_counts(platforms.imaging_rates, reference_types, rng), positions, reference_types),
        SyntheticCells(sample_counts(platforms.sequencing_rates, query_types, rng), np.zeros((800, 2)), query_types),
    )


def test_types_from_another_technology_fill_both_sides_of_their_layer(library):
    reference, query = simulate_layered_pair()
    output = run_locate(library, reference, query, effort=0.1)
    for cell_type in np.unique(query.cell_types):
        positions = output.positions[query.cell_types == cell_type]
        assert (get_layers(positions) == cell_type).mean() > 0.8
        measured_positions = reference.positions[reference.cell_types == cell_type]
        assert stats.ks_2samp(positions, measured_positions).statistic.max() < 0.2
    assert (get_layers(output.positions) == 0).mean() < 0.02


def test_unstitched_sections_are_displayed_side_by_side(library):
    reference, query = simulate_layered_pair()
    section_codes = np.arange(len(reference)) % 2
    output = run_locate(library, reference, query, sections=section_codes.astype(str), stitch=False, effort=0.1)
    sites = arrange_side_by_side(reference.positions, build_groups_from_codes(section_codes))
    assert sites[section_codes == 0, 0].max() < sites[section_codes == 1, 0].min()
    nearest_rows = KDTree(sites).query(output.positions)[1]
    assert (reference.cell_types[nearest_rows] == query.cell_types).mean() > 0.8
    assert section_codes[nearest_rows].mean() == pytest.approx(0.5, abs=0.1)

    dataset = library.dataset("query")
    layout = dataset.layout()
    assert layout.facets.names == ("0", "1")
    np.testing.assert_array_equal(layout.facets.codes, section_codes[nearest_rows])
    np.testing.assert_array_equal(layout.metric_positions, output.mean_positions)
    for second_kind, expected_titles in ("reference", ["0", "1"]), ("estimates", [""]):
        first_map, second_map = render_url(library, "explore", dataset=dataset.id, beside=second_kind).maps.values()
        assert [facet.title for facet in first_map.spec.grid.facets] == ["0", "1"]
        assert [facet.title for facet in second_map.spec.grid.facets] == expected_titles
        assert first_map.spec.align_to is None
    profile = LineProfileOutput.from_result(run(LineProfile(section="1"), dataset))
    assert set(layout.facets.codes[np.isfinite(profile.cell_table[DISTANCE_COLUMN])]) == {1}


def build_line_sampler(n_tiles):
    """Return a sampler with one state and ten cells in each tile, of which tile i spans i - 0.5 to i + 0.5 in x."""
    x = (np.arange(10 * n_tiles) + 0.5) / 10 - 0.5
    sites = Sites(np.column_stack([x, np.zeros_like(x)]), np.rint(x).astype(int), np.zeros(len(x), int))
    return PositionSampler.from_sites(sites, n_tiles, 1)


@pytest.mark.parametrize("seed", range(3))
def test_layout_has_the_posterior_density_with_less_noise_than_a_sample(seed):
    rng, sampler = np.random.default_rng(seed), build_line_sampler(10)
    probabilities = rng.dirichlet(np.full(10, 3.0)).astype(np.float32)
    posterior = Posterior(np.tile(probabilities, (1000, 1)), np.ones((1000, 1), np.float32))
    layout, sample = sampler.sample_layout(posterior, rng).positions, sampler.sample_positions(posterior, 1, rng)[0]
    layout_error, sample_error = (
        np.abs(np.histogram(positions[:, 0].clip(0, 9), np.arange(11) - 0.5)[0] - 1000 * probabilities).sum()
        for positions in (layout, sample)
    )
    assert layout_error < min(sample_error, 45)


def test_cells_exchange_sites_that_suit_another_cell_better():
    prefers_right = np.arange(400) % 2 == 1
    probabilities = np.where(prefers_right[:, None], [0.3, 0.7], [0.7, 0.3]).astype(np.float32)
    posterior = Posterior(probabilities, np.ones((400, 1), np.float32))
    is_right = build_line_sampler(2).sample_layout(posterior, np.random.default_rng(0)).positions[:, 0] > 0.5
    assert (is_right == prefers_right).mean() > 0.9


@pytest.mark.parametrize("n_members", [10, 400])
def test_members_of_a_population_retain_their_sites_in_a_tile_of_many_cells(n_members):
    """The niche is at the edge of its tile, so every other site is nearer to the posterior mean."""
    x = np.arange(1000.0)
    sites = Sites(np.column_stack([x, np.zeros_like(x)]), (x >= 500).astype(int), (x >= 990).astype(int))
    is_member = np.arange(400) < n_members
    likelihoods = np.where(is_member[:, None], [1e-17, 1], [1, 1e-17]).astype(np.float32)
    probabilities = np.where(is_member[:, None], [1e-17, 1], [0.5, 0.5]).astype(np.float32)
    posterior = Posterior(probabilities, likelihoods, np.where(is_member, 0, -1))
    positions = PositionSampler.from_sites(sites, 2, 2).sample_layout(posterior, np.random.default_rng(0)).positions
    assert positions[is_member, 0].min() > 987


@pytest.mark.parametrize("size", [1, 2, 400])
@pytest.mark.parametrize("scale", [0, 1, 30])
def test_compiled_assignment_reaches_the_optimum_of_scipy(size, scale):
    rng = np.random.default_rng(size)
    scores = (scale * rng.normal(size=(size, 20)))[:, rng.integers(20, size=size)].astype(np.float32)  # equal sites
    columns = solve_assignment(scores)
    assert sorted(columns) == list(range(size))
    optimum = scores[linear_sum_assignment(scores, maximize=True)].mean()
    assert scores[np.arange(size), columns].mean() == pytest.approx(optimum, abs=COST_RESOLUTION)
