"""Compare the marker genes of the transferred types with those of the same types in the reference."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.groups import Groups, mask_groups
from nichelens.data.core.layers import SparseLayer
from nichelens.models.analysis.expression.differential import DifferentialStats, compare_groups_to_rest
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.annotation.labelled_cells import sample_by_type

MAX_MARKER_CELLS = 20_000
N_LISTED_MARKERS, N_PLOTTED_MARKERS = 5, 3  # per type
MARKER_COLUMNS = ["label", "marker_of", "gene", "mean", "share", "reference_mean", "reference_share"]


@dataclass(frozen=True, eq=False)
class TypeExpression:
    """The test of each type against the others in one dataset, on the shared genes in the order of the alignment."""

    stats: DifferentialStats

    @classmethod
    def from_layer(
        cls, layer: SparseLayer, labels: Groups, gene_indices: np.ndarray, rng: np.random.Generator
    ) -> TypeExpression:
        """Test a sample of each type. `labels` covers all cells of `layer`, whose values must not be z-scores."""
        mask = np.zeros(len(labels.codes), bool)
        mask[sample_by_type(labels, MAX_MARKER_CELLS, rng)] = True
        stats = compare_groups_to_rest(NormalizedLayer(layer, mask), mask_groups(labels, mask))
        return cls(DifferentialStats(**{name: values[:, gene_indices] for name, values in vars(stats).items()}))

    def find_markers(self, n_markers: int) -> list[np.ndarray]:
        """Return, for each type, the columns of its `n_markers` most upregulated genes at most."""
        scores = np.where((self.stats.score > 0) & (self.stats.log2_fold_change > 0), self.stats.score, 0)
        top_columns = np.argsort(-scores, axis=1, kind="stable")[:, :n_markers]
        return [columns[type_scores[columns] > 0] for columns, type_scores in zip(top_columns, scores, strict=True)]

    def format_markers(self, gene_names: np.ndarray) -> list[str]:
        """Return the comma-separated names of each type's markers."""
        return [", ".join(gene_names[columns]) for columns in self.find_markers(N_LISTED_MARKERS)]


def build_marker_table(
    query: TypeExpression, reference: TypeExpression, type_names: tuple[str, ...], gene_names: np.ndarray
) -> pd.DataFrame:
    """Return `AnnotateOutput.marker_table`. Both sides have the groups `type_names`."""
    markers = reference.find_markers(N_PLOTTED_MARKERS)
    columns, owner_names = np.concatenate(markers), np.repeat(type_names, list(map(len, markers)))
    stats = query.stats.mean, query.stats.fraction_detected, reference.stats.mean, reference.stats.fraction_detected
    values = [
        np.repeat(type_names, len(columns)),
        np.tile(owner_names, len(type_names)),
        np.tile(gene_names[columns], len(type_names)),
        *(matrix[:, columns].astype(np.float32).ravel() for matrix in stats),
    ]
    return pd.DataFrame(dict(zip(MARKER_COLUMNS, values, strict=True)))
