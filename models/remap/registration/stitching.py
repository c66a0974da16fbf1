"""Rigid transforms, and the stitching of overlapping sections into common coordinate systems."""

from dataclasses import dataclass, replace

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.models.remap.inputs.reference import SpatialReference
from nichelens.models.remap.model.tiles import Tiles


@dataclass(frozen=True, eq=False)
class RigidTransform:
    """The map `points @ rotation + translation`, or a batch of such maps if both arrays have a leading axis.

    Attributes
    ----------
    rotation
        An orthogonal matrix (n_axes, n_axes). It may include a reflection, since a section can be mounted face down.
    translation
        Shape (n_axes,).
    """

    rotation: np.ndarray
    translation: np.ndarray

    @classmethod
    def fit(cls, source: np.ndarray, target: np.ndarray, weights: np.ndarray | None = None) -> RigidTransform:
        """Solve the weighted orthogonal Procrustes problem from `source` to `target`, both (..., n_points, n_axes)."""
        weights = np.ones(source.shape[-2]) if weights is None else weights + 1e-12
        weights = weights / weights.sum()
        source_mean, target_mean = weights @ source, weights @ target
        covariance = (source - source_mean[..., None, :]).mT * weights @ (target - target_mean[..., None, :])
        left_vectors, _, right_vectors = np.linalg.svd(covariance)
        rotation = left_vectors @ right_vectors
        return cls(rotation, target_mean - np.vecmat(source_mean, rotation))

    def __getitem__(self, index: int | np.integer) -> RigidTransform:
        return RigidTransform(self.rotation[index], self.translation[index])

    def apply(self, points: np.ndarray) -> np.ndarray:
        """Transform `points` (n_points, n_axes). A batch returns (n_transforms, n_points, n_axes)."""
        return points @ self.rotation + self.translation[..., None, :]

    def invert(self) -> RigidTransform:
        return RigidTransform(self.rotation.mT, -np.matvec(self.rotation, self.translation))

    def compose_with(self, other: RigidTransform) -> RigidTransform:
        """Return the transform that applies this one first and `other` second."""
        return RigidTransform(self.rotation @ other.rotation, self.translation @ other.rotation + other.translation)


@dataclass(frozen=True)
class Overlap:
    """Two overlapping coordinate systems. `score` is the total log-likelihood gain of the cells in the overlap."""

    source_system: int
    target_system: int
    transform: RigidTransform
    score: float

    @property
    def systems(self) -> tuple[int, int]:
        return self.source_system, self.target_system


@dataclass(frozen=True, eq=False)
class Stitching:
    """The map from the original coordinate systems to the stitched ones.

    Attributes
    ----------
    stitched_indices
        The stitched system that contains each original system. Shape (n_coordinate_systems,).
    transforms
        The transform from each original system to its stitched system.
    """

    stitched_indices: np.ndarray
    transforms: list[RigidTransform]

    @classmethod
    def from_overlaps(cls, overlaps: list[Overlap], n_coordinate_systems: int, n_axes: int) -> Stitching:
        """Join systems along the maximum spanning forest of `overlaps`, in the coordinates of the lowest index."""
        roots = np.arange(n_coordinate_systems)
        transforms_to_root = [RigidTransform(np.eye(n_axes), np.zeros(n_axes))] * n_coordinate_systems
        for overlap in sorted(overlaps, key=lambda overlap: -overlap.score):
            moving_system, fixed_system, transform = overlap.source_system, overlap.target_system, overlap.transform
            if roots[moving_system] == roots[fixed_system]:
                continue
            if roots[moving_system] < roots[fixed_system]:
                moving_system, fixed_system, transform = fixed_system, moving_system, transform.invert()
            root_transform = (
                transforms_to_root[moving_system]
                .invert()
                .compose_with(transform)
                .compose_with(transforms_to_root[fixed_system])
            )
            for system in np.flatnonzero(roots == roots[moving_system]):
                roots[system] = roots[fixed_system]
                transforms_to_root[system] = transforms_to_root[system].compose_with(root_transform)
        return cls(np.unique(roots, return_inverse=True)[1], transforms_to_root)

    def transform_reference(self, reference: SpatialReference) -> SpatialReference:
        """Return `reference` in the stitched systems, each of which is named after its parts."""
        codes, names = reference.coordinate_systems.codes, np.array(reference.coordinate_systems.names)
        stitched_names = tuple(
            " + ".join(names[self.stitched_indices == system]) for system in np.unique(self.stitched_indices)
        )
        systems = Groups(self.stitched_indices[codes], stitched_names)
        positions = self._transform_points(reference.positions, codes)
        return replace(reference, positions=positions, coordinate_systems=systems, may_overlap=None)

    def transform_tiles(self, tiles: Tiles) -> Tiles:
        """Return `tiles` in the stitched systems, in the same order, so that a trained network remains valid.

        A region of overlap retains the tiles of both of its sections.
        """
        centres = self._transform_points(tiles.centres, tiles.coordinate_system_indices)
        return Tiles(centres, self.stitched_indices[tiles.coordinate_system_indices], tiles.spacing)

    def _transform_points(self, points: np.ndarray, coordinate_system_indices: np.ndarray) -> np.ndarray:
        transformed_points = np.empty_like(points)
        for system, transform in enumerate(self.transforms):
            transformed_points[coordinate_system_indices == system] = transform.apply(
                points[coordinate_system_indices == system]
            )
        return transformed_points
