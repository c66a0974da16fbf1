"""A population too small for the network to learn is mapped to its niche, or flagged if the reference lacks it."""

import numpy as np
import pytest

from nichelens.models.alignment import states
from nichelens.models.remap.inputs import pairing
from nichelens.models.remap.model import schedule
from nichelens.models.remap.output import NOVELTY_COLUMN, SECTION_COLUMN, VERDICT_COLUMN
from tests.remap.synthetic_tissue import add_dataset, map_dataset, run_locate, simulate_cells

NICHE_CENTRE, N_MEMBERS, N_MARKERS = np.array([60.0, 300.0]), 30, 8


def simulate_hosts(n_cells, seed):
    """Return cells whose first rows are of the type that is everywhere, so that a population has one host type."""
    cells = simulate_cells(n_cells, seed)
    host_rows = np.flatnonzero(cells.cell_types == 3)[: 2 * N_MEMBERS]
    return cells[np.append(host_rows, np.delete(np.arange(n_cells), host_rows))]


def add_markers(cells, *populations):
    """Append nearly silent genes, and raise a different set of them in the rows of each of two `populations`."""
    rates = np.full((len(cells), 2, N_MARKERS), 0.1)
    for index, rows in enumerate(populations):
        rates[rows, index] = 5
    marker_counts = np.random.default_rng(len(cells)).poisson(rates).reshape(len(cells), -1)
    return cells.with_counts(np.hstack([cells.counts, marker_counts]))


@pytest.fixture
def reference():
    """The population lies around `NICHE_CENTRE`, in even rows. Only its markers are related to that position."""
    cells = simulate_hosts(10_500, 0)
    members = np.arange(0, 2 * N_MEMBERS, 2)
    cells.positions[members] = np.random.default_rng(0).normal(NICHE_CENTRE, 3, (N_MEMBERS, 2))
    return add_markers(cells, members)


@pytest.fixture
def query():
    """The first rows are the reference's population, and the next ones a population that it lacks."""
    return add_markers(simulate_hosts(4000, 1), slice(N_MEMBERS), slice(N_MEMBERS, 2 * N_MEMBERS))


def is_in_niche(positions, radius=12):
    return np.linalg.norm(positions - NICHE_CENTRE, axis=-1) < radius


def test_population_is_mapped_to_its_niche_and_a_missing_one_is_flagged(library, reference, query, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_TRAINING_CELLS", 2000)
    output = run_locate(library, reference, query, effort=0.1)
    # Uncertain point estimates gather in this area with or without the population, but only members are at its centre.
    is_at_centre = is_in_niche(output.mean_positions, radius=3)
    assert is_at_centre[:N_MEMBERS].mean() > 0.9
    assert is_at_centre[N_MEMBERS:].mean() < 0.003
    for positions in output.positions, output.position_samples[0]:
        assert is_in_niche(positions[:N_MEMBERS]).mean() > 0.9
        assert is_in_niche(positions[N_MEMBERS:]).mean() < 0.01
    assert output.pairings[0].held_out_correlation > 0.5  # the held-out rows index the reference, not its sample
    is_novel = output.cell_table[NOVELTY_COLUMN].to_numpy()
    assert is_novel[N_MEMBERS : 2 * N_MEMBERS].mean() > 0.9
    assert not is_novel[:N_MEMBERS].any()
    assert is_novel[2 * N_MEMBERS :].mean() < 0.01

    # Three cells are too few to form a population in the query.
    few_cells = add_dataset(library, "few", query[np.r_[:3, 100:400]], spatial=False)
    assert is_in_niche(map_dataset(few_cells, model_of="query").mean_positions[:3]).all()


def test_population_members_are_neighbours_in_a_pair_distance_layout(library, reference, query):
    sections = (np.arange(len(reference)) % 2).astype(str)
    output = run_locate(library, reference, query, sections=sections, stitch=False, effort=0.02)
    assert (output.cell_table[SECTION_COLUMN][:N_MEMBERS] == "0").mean() > 0.9
    assert (output.neighbour_indices[:, :N_MEMBERS, :15] < N_MEMBERS).mean() > 0.9
    assert np.median(output.neighbour_distances[:, :N_MEMBERS, :15]) < 6  # the niche's standard deviation is 3


def test_reused_model_does_not_flag_a_population_that_has_no_state(library, monkeypatch):
    """The reference has the population, as if the search had missed it."""
    monkeypatch.setattr(states, "MAX_SAMPLE_CELLS", 300)
    reference = add_markers(simulate_hosts(4000, 0), slice(15))
    query = add_markers(simulate_hosts(3000, 1), slice(20))
    run_locate(library, reference, query[-100:], effort=0.02)
    monkeypatch.setattr(pairing, "MAX_SAMPLE_CELLS", 300)
    output = map_dataset(add_dataset(library, "second", query, spatial=False), model_of="query")
    assert not output.cell_table[NOVELTY_COLUMN][:20].any()
    assert (output.cell_table[VERDICT_COLUMN][:20] == "unverified").all()
    assert any(reason.startswith("20 cells in rare populations") for reason in output.verdict.reasons)
