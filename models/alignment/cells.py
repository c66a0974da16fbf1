"""The cells of one side of an alignment, described by the shared genes and by all genes that their dataset measured."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import Groups
from nichelens.data.core.scales import ValueScale
from nichelens.models.alignment.expression import MAX_SAMPLE_CELLS, ExpressionMatrix
from nichelens.models.analysis.embedding.pca import compute_pca
from nichelens.models.stats.arrays import is_on_device
from nichelens.models.stats.distances import normalize_rows

MIN_PCA_CELLS = 3


@dataclass(frozen=True, eq=False)
class ObservedCells:
    """Cells as their own platform measured them.

    The genes that are not shared cannot be compared between platforms, but they show which cells of one dataset are
    alike, and they give a library size that no single marker gene dominates.

    Attributes
    ----------
    expression
        The shared genes.
    scores
        The principal components of all measured genes, scaled to unit length. Shape (n_cells, n_components).
    library_sizes
        The sum over all measured genes. Shape (n_cells,).
    batches
        The section or library of each cell.
    population_codes
        The rare population of each cell, or -1. None if `with_rare_populations` was not called.
    population_markers
        The marker genes of each population, as columns of `expression.values`.
    """

    expression: ExpressionMatrix
    scores: np.ndarray
    library_sizes: np.ndarray
    batches: Groups
    population_codes: np.ndarray | None = None
    population_markers: tuple[np.ndarray, ...] = ()

    @classmethod
    def from_expression(
        cls, expression: ExpressionMatrix, rng: np.random.Generator, batches: Groups | None = None
    ) -> ObservedCells:
        """Describe the cells of `expression`, each of which must express a shared gene. The default is one batch."""
        seed = int(rng.integers(2**31))
        values = expression.values if is_on_device(expression.values) else sparse.csr_array(expression.values)
        gene_mask, scores = _get_measured_mask(expression), np.ones((len(expression), 1), np.float32)
        if len(expression) >= MIN_PCA_CELLS:
            scale = _get_normalization_scale(expression)
            scores = compute_pca(
                values, expression.cell_indices, gene_mask, value_scale=scale, seed=seed, max_fit_cells=MAX_SAMPLE_CELLS
            )
        is_summable = expression.baseline is None  # z-scores have a baseline only for the shared genes
        all_genes = replace(expression, gene_indices=np.flatnonzero(gene_mask)) if is_summable else expression
        batches = batches or Groups.from_single_group(len(expression))
        return cls(expression, normalize_rows(scores), all_genes.compute_library_sizes(), batches)

    def __len__(self) -> int:
        return len(self.expression)

    def with_rare_populations(self, host_values: sparse.csr_array | None = None) -> ObservedCells:
        """Search all cells and measured genes for rare populations, each of which then gets a state of its own.

        `host_values` replaces the matrix of `expression` in the search, which cannot read one on a GPU.
        """
        from nichelens.models.analysis.embedding.rare_populations import find_rare_populations  # loads Numba

        expression = self.expression
        populations = find_rare_populations(
            sparse.csr_array(expression.values if host_values is None else host_values),
            expression.cell_indices,
            _get_measured_mask(expression),
            self.scores,
            value_scale=_get_normalization_scale(expression),
            seed=0,
            batch_codes=self.batches.codes,
        )
        return replace(self, population_codes=populations.codes, population_markers=tuple(populations.marker_indices))

    def list_population_rows(self) -> list[np.ndarray]:
        """Return the rows of each rare population."""
        if self.population_codes is None:
            return []
        rows = np.flatnonzero(self.population_codes >= 0)
        return [rows[self.population_codes[rows] == code] for code in range(len(self.population_markers))]

    def list_marker_columns(self) -> list[np.ndarray]:
        """Return the columns of `expression` that are markers of each rare population, strongest first."""
        gene_indices = self.expression.gene_indices
        if gene_indices is None:
            return list(self.population_markers)
        return [np.nonzero(markers[:, None] == gene_indices)[1] for markers in self.population_markers]

    def select_genes(self, columns: np.ndarray) -> ObservedCells:
        """Restrict the shared genes to `columns`, and drop the cells that express none of them."""
        expression = self.expression.select_genes(columns)
        rows = np.flatnonzero(expression.compute_library_sizes() > 0)
        batches = Groups(self.batches.codes[rows], self.batches.names)
        cells = ObservedCells(expression.select_rows(rows), self.scores[rows], self.library_sizes[rows], batches)
        if self.population_codes is None:
            return cells
        used_codes, codes = np.unique(np.append(self.population_codes[rows], -1), return_inverse=True)
        markers = tuple(self.population_markers[code] for code in used_codes[1:])
        return replace(cells, population_codes=codes[:-1] - 1, population_markers=markers)


def _get_measured_mask(expression: ExpressionMatrix) -> np.ndarray:
    return np.ones(expression.values.shape[1], bool) if expression.measured_mask is None else expression.measured_mask


def _get_normalization_scale(expression: ExpressionMatrix) -> ValueScale:
    return "counts" if expression.scale == "linear" else expression.scale  # normalizes corrected counts too
