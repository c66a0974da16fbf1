"""Tests that products which skip the features equal those that form them."""

import numpy as np
import pytest
from scipy import sparse

from nichelens.models.alignment.aligned_cells import align_cells
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.expression import ExpressionMatrix


@pytest.mark.parametrize(("mean_count", "is_sparse"), [(0.05, True), (1, False)])
@pytest.mark.parametrize("scale", ["counts", "log"])
def test_projector_equals_the_product_of_the_features(mean_count, is_sparse, scale):
    rng = np.random.default_rng(0)
    counts = rng.poisson(mean_count, (200, 120)).astype(np.float32)
    values = sparse.csr_array(counts if scale == "counts" else np.log1p(counts))
    expression = ExpressionMatrix.from_sparse(values, gene_indices=rng.permutation(120)[:80], scale=scale)
    cells = ObservedCells.from_expression(expression.drop_empty_cells(), rng)
    _, query = align_cells(cells, cells, rng)
    rows, weights = rng.permutation(len(query))[:50], rng.normal(size=(80, 3)).astype(np.float32)
    assert sparse.issparse(cells.expression.read_log_rows(rows, np.ones(50))) == is_sparse
    np.testing.assert_allclose(query.build_projector(weights)(rows), query.compute_features(rows) @ weights, atol=1e-3)
