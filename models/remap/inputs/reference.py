"""The spatial reference on which a REMAP model is trained."""

from dataclasses import dataclass, replace

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.models.alignment.expression import ExpressionMatrix


@dataclass(frozen=True, eq=False)
class SpatialReference:
    """Cells or spots with measured positions, on which a model is trained.

    Attributes
    ----------
    expression
        The expression of the genes that are shared with the query.
    positions
        Shape (n_cells, n_axes).
    coordinate_systems
        The coordinate system of each cell. Positions in different systems are not comparable.
    spot_indices
        For pseudo-cells, the spot from which each was sampled. Shape (n_cells,).
    may_overlap
        False for systems that are known not to overlap. Shape (n_coordinate_systems, n_coordinate_systems).
    spot_expression
        For pseudo-cells, the expression of the whole spot from which each was sampled.
    """

    expression: ExpressionMatrix
    positions: np.ndarray
    coordinate_systems: Groups
    spot_indices: np.ndarray | None = None
    may_overlap: np.ndarray | None = None
    spot_expression: ExpressionMatrix | None = None

    def __len__(self) -> int:
        return len(self.positions)

    def select_rows(self, rows: np.ndarray) -> SpatialReference:
        return SpatialReference(
            self.expression.select_rows(rows),
            self.positions[rows],
            Groups(self.coordinate_systems.codes[rows], self.coordinate_systems.names),
            None if self.spot_indices is None else self.spot_indices[rows],
            self.may_overlap,
            self.spot_expression and self.spot_expression.select_rows(rows),
        )

    def to_memory(self) -> SpatialReference:
        return replace(self, expression=self.expression.to_memory())

    def sample_validation_folds(self, n_folds: int, fraction: float, rng: np.random.Generator) -> list[np.ndarray]:
        """Return `n_folds` disjoint, shuffled sets of row indices, each with `fraction` of all rows.

        The pseudo-cells of one spot are always in the same fold.
        """
        group_ids = np.arange(len(self)) if self.spot_indices is None else self.spot_indices
        shuffled_ids = rng.permutation(np.unique(group_ids))
        n_held_out = max(n_folds, round(n_folds * fraction * len(shuffled_ids)))
        fold_ids = np.array_split(shuffled_ids[:n_held_out], n_folds)
        return [rng.permutation(np.flatnonzero(np.isin(group_ids, ids))) for ids in fold_ids]
