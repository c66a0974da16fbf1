"""The compiled scoring of ligand-receptor pairs equals the NumPy code that small inputs use."""

from dataclasses import replace

import numpy as np
import pytest

from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.communication.coexpression import compute_subgraph_sums
from nichelens.models.analysis.communication.local_coexpression import compute_local_coexpression
from nichelens.models.analysis.communication.partner_expression import LigandReceptorPairs
from nichelens.models.analysis.communication.spatial_graph import build_communication_graph, estimate_interaction_range
from nichelens.models.analysis.expression import row_sums
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.stats.arrays import replace_entries
from tests.genes.builders import simulate_signalling_tissue


@pytest.mark.parametrize(("name", "scale"), [("raw", "counts"), ("corrected", "counts"), ("raw", "linear")])
def test_compiled_sums_equal_those_of_numpy(library, monkeypatch, name, scale):
    dataset = library.add_dataset(simulate_signalling_tissue(n_cells=501, n_sections=1)[0], "tissue")
    layer, layout, cell_mask = dataset.sparse_layer(), dataset.layout(), np.ones(dataset.n_cells, bool)
    layer = replace(layer, name=name, scale=scale, by_cell=replace_entries(layer.by_cell, 0.3 * layer.by_cell.data))
    ligands, receptors = [(0,), (2, 3), (0,), (7,)], [(1,), (1,), (4, 5, 9), (7, 8)]
    pairs = LigandReceptorPairs.from_subunits(ligands, receptors, np.array([0, 0, 1, 0]), dataset.n_genes)
    interaction_range, codes = estimate_interaction_range(layout, cell_mask, None), np.zeros(dataset.n_cells, int)
    graph = build_communication_graph(layout, codes, interaction_range, Progress())
    expression = NormalizedLayer(layer, cell_mask)

    def score_pairs():
        _, sums = compute_subgraph_sums(expression, graph.iter_subgraphs(), layout.positions, pairs, Progress())
        return sums, compute_local_coexpression(expression, graph, pairs, dataset.get_labels()).flows

    expected, expected_flows = score_pairs()
    monkeypatch.setattr(row_sums, "MIN_COMPILED_ENTRIES", 0)
    sums, flows = score_pairs()
    np.testing.assert_allclose(flows, expected_flows, rtol=1e-4)
    for field in expected.dtype.names:
        np.testing.assert_allclose(sums[field], expected[field], rtol=1e-3, equal_nan=False, err_msg=field)
