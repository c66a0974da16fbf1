"""A population that is too rare for the samples on which resolVI is trained keeps its markers."""

from dataclasses import replace

import numpy as np
import pytest

from nichelens.models.resolvi import cell_typing, gene_pooling, training, training_data
from nichelens.models.resolvi.attribution import SourceProfiles
from nichelens.models.resolvi.mixing_prior import MixingPrior
from nichelens.models.resolvi.output import read_fit
from nichelens.models.resolvi.subgraph import CellSubgraph
from nichelens.models.resolvi.training_data import AdmixtureEstimates
from nichelens.models.resolvi.training_tensors import build_training_tensors, update_sources
from nichelens.models.resolvi.vae import ResolVAE
from tests.resolvi.simulation import (
    add_and_denoise,
    build_training_data,
    compute_neighbour_agreement,
    get_corrected_counts,
    get_generated_expression,
    get_latent,
    simulate_tissue,
)

N_CELLS, GRID_SIZE = 4900, 70
RARE_MARKERS = np.arange(40, 48)
NEST_INDICES = (GRID_SIZE * np.arange(30, 34)[:, None] + np.arange(50, 54)).ravel()  # 4 x 4 adjacent cells


def plant_nest(rates, type_codes, section_codes):
    rates[:, RARE_MARKERS] = 0.1
    rates[np.ix_(NEST_INDICES, RARE_MARKERS)] = 6


def test_nest_keeps_its_markers_in_both_layers_and_is_separate_in_the_latent_space(library, monkeypatch):
    monkeypatch.setattr(cell_typing, "MAX_SAMPLED_CELLS", 800)
    monkeypatch.setattr(training_data, "MAX_SUBGRAPH_ENTRIES", 1_000_000)
    monkeypatch.setattr(training, "BASE_STEPS_PER_ROUND", 60)
    monkeypatch.setattr(training, "MAX_CONSTANT_LR_ROUNDS", 1)
    monkeypatch.setattr(gene_pooling, "MAX_SAMPLED_ENTRIES", 10_000)
    monkeypatch.setattr(gene_pooling, "MAX_UNPOOLED_GENES", 40)
    monkeypatch.setattr(gene_pooling, "N_POOLS", 12)
    tissue = simulate_tissue(N_CELLS, n_sections=1, modify_rates=plant_nest)
    dataset, entries = add_and_denoise(library, tissue.to_imported_dataset()), np.ix_(NEST_INDICES, RARE_MARKERS)

    assert get_corrected_counts(dataset)[entries].sum() > 0.95 * tissue.counts[entries].sum()
    ratios = get_generated_expression(dataset)[entries].sum(axis=1) / tissue.expression[entries].sum(axis=1)
    assert ratios.mean() == pytest.approx(1, abs=0.35)
    assert np.abs(np.log2(ratios)).max() < 1.5
    is_member, gene_pools = np.isin(np.arange(N_CELLS), NEST_INDICES), read_fit(dataset).gene_pools
    assert compute_neighbour_agreement(get_latent(dataset), is_member)[is_member].mean() > 0.8
    assert np.flatnonzero(gene_pools == gene_pools[RARE_MARKERS[0]]).tolist() == RARE_MARKERS.tolist()


@pytest.mark.parametrize(("n_rare_states", "expected_count"), [(3, 8), (80, 2)])
def test_sample_contains_every_rare_state_within_its_limit(n_rare_states, expected_count):
    rng, n_cells, sample_size = np.random.default_rng(0), 30_000, 2000
    state_codes = np.ones(n_cells, np.int32)
    state_codes[: 10 * n_rare_states] = 2 + np.arange(10 * n_rare_states) // 10
    data = build_training_data(np.ones((n_cells, 1)), rng.random((n_cells, 2)))
    data = replace(data, admixture=AdmixtureEstimates(None, None, state_codes, None, 0, 0))
    cell_indices = data.sample_with_rare_states(sample_size, rng)
    assert np.bincount(state_codes[cell_indices], minlength=2 + n_rare_states)[2:].min() == expected_count
    assert len(cell_indices) <= (1 + training_data.MAX_SUPPLEMENT_FRACTION) * sample_size


def test_only_the_smallest_of_hundreds_of_states_are_rare():
    state_codes = np.repeat(np.arange(1, 302, dtype=np.int32), [100] * 300 + [30])
    data = build_training_data(np.ones((len(state_codes), 1)), np.random.default_rng(0).random((len(state_codes), 2)))
    data = replace(data, admixture=AdmixtureEstimates(None, None, state_codes, None, 0, 0))
    assert data.is_in_rare_state[-30:].all()
    assert data.is_in_rare_state.mean() <= 0.08


def test_only_a_confirmed_rare_state_is_trained_without_contamination():
    state_codes, rng = np.repeat(np.arange(1, 4, dtype=np.int32), [2980, 10, 10]), np.random.default_rng(0)
    data = build_training_data(1 + rng.poisson(1, (3000, 5)), rng.random((3000, 2)))
    estimates = AdmixtureEstimates(None, data.counts.data, state_codes, None, 1, 0, unconfirmed_states=(2,))
    data = replace(data, admixture=estimates)
    vae, sources = ResolVAE.from_data(data, 0, rng), SourceProfiles(CellSubgraph(data, np.array([0, 2980, 2990])))
    prior_weights = MixingPrior.from_coefficients(1).predict_weights(sources.features)
    tensors = build_training_tensors(vae, sources, update_sources(vae, sources, 0), prior_weights, None)
    assert (tensors.contamination_rates.sum(1) > 1e-3).tolist() == [True, True, False]
