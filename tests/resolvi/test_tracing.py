"""The attribution of one cell's removed counts to its neighbours, from a stored fit."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from nichelens.dashboard.cli import main
from nichelens.models.api import Workspace
from nichelens.models.resolvi.geometry import compute_geometry
from nichelens.models.resolvi.inspection import inspect_cell
from nichelens.models.resolvi.mixing_prior import MixingFeatures
from nichelens.models.resolvi.neighbourhood import build_neighbourhood
from nichelens.models.resolvi.output import require_fit
from nichelens.models.resolvi.subgraph import CellSubgraph
from nichelens.models.resolvi.tracing import trace_removed_counts
from nichelens.models.tasks.denoise import Denoise


def test_top_donor_of_removed_gene_is_planted_donor(tissue, denoised_dataset):
    is_correct, is_nearest_correct = [], []
    for cell_index in range(0, len(tissue.counts), 37):
        traced, gene_indices = (
            trace_removed_counts(denoised_dataset, cell_index),
            tissue.counts[cell_index].nonzero()[0],
        )
        donors = tissue.donors[cell_index, gene_indices]
        is_scored = (donors >= 0) & (traced.neighbour_counts.sum(axis=0) > 0.5)
        is_correct += list((traced.neighbour_indices[traced.neighbour_counts.argmax(axis=0)] == donors)[is_scored])
        is_nearest_correct += list((traced.neighbour_indices[0] == donors)[is_scored])
    assert len(is_correct) > 100
    assert np.mean(is_correct) > max(0.6, np.mean(is_nearest_correct) + 0.15)


@pytest.mark.parametrize("is_registered", [False, True])
def test_neighbourhood_has_features_of_whole_dataset(release_library, is_registered):
    dataset = release_library.dataset("Study").with_manifest(is_registered=is_registered)
    data = Denoise()._build_training_data(dataset, lambda: compute_geometry(dataset.layout("measured")))
    for cell_index in np.random.default_rng(0).choice(dataset.n_cells, 8):
        neighbourhood = build_neighbourhood(dataset, cell_index)
        local, expected = CellSubgraph(neighbourhood, np.array([0])), CellSubgraph(data, np.array([cell_index]))
        np.testing.assert_array_equal(neighbourhood.cell_indices[local.neighbour_cells], expected.neighbour_cells)
        np.testing.assert_allclose(MixingFeatures(local).values, MixingFeatures(expected).values, atol=1e-4)
        np.testing.assert_allclose(
            neighbourhood.background_profiles[neighbourhood.section_codes[0]],
            data.background_profiles[data.section_codes[cell_index]],
        )


@pytest.mark.parametrize("dataset_name", ["Tissue", "Query", "Wide panel"])
def test_parts_sum_to_stored_values_of_release_0_2(release_library, dataset_name):
    dataset = release_library.dataset(dataset_name)
    stored = require_fit(dataset).table("cells")
    for cell_index in range(0, dataset.n_cells, dataset.n_cells // 6):
        inspection = inspect_cell(dataset, cell_index)
        genes, library_size = inspection.genes, dataset.sparse_layer().cell_totals[cell_index]
        parts = genes[["corrected", "from_neighbours", "from_background"]]
        assert parts.min(axis=None) >= 0
        np.testing.assert_allclose(parts.sum(axis=1), genes["raw"], atol=1e-5)
        totals = inspection.neighbours["counts"].sum(), genes["from_background"].sum()
        expected = stored.loc[cell_index, ["resolvi_diffusion", "resolvi_background"]].to_numpy(float) * library_size
        np.testing.assert_allclose(totals, expected, atol=1e-4)


def test_command_prints_table_of_python_api_without_torch(release_library):
    atlas = Workspace(release_library.directory)["Tissue"]
    cell_id = atlas.dataset.cell_ids[7]
    script = (
        "import sys; from nichelens.dashboard.cli import main; "
        "main(sys.argv[1:], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    arguments = ["inspect", "Tissue", cell_id, "--library", release_library.directory]
    printed = pd.read_csv(io.BytesIO(subprocess.check_output([sys.executable, "-c", script, *arguments])))
    expected = atlas.inspect_cell(cell_id).neighbours
    assert printed["cell"].tolist() == expected["cell"].tolist()
    np.testing.assert_allclose(printed["counts"], expected["counts"])


def test_command_explains_unknown_cell_and_missing_fit(release_library):
    def run_inspect(*arguments):
        return CliRunner().invoke(main, ["inspect", "Study", *arguments, "--library", str(release_library.directory)])

    cell_id = release_library.dataset("Study").cell_ids[0]
    assert "has no cell 'absent'" in run_inspect("absent").output
    assert "has not been denoised" in run_inspect(cell_id).output
    assert run_inspect(cell_id, "--table", "genes").output.startswith("gene,raw\n")
