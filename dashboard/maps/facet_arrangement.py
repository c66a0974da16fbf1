"""Lay out sections as facets on one plane, so that one image, one lasso and one scale bar cover all of them."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from nichelens.dashboard.maps.facets import (
    Facet,
    FacetGrid,
    Viewport,
)
from nichelens.data.core.groups import Groups
from nichelens.data.core.manifest import Orientation, SectionOrientation
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import compute_digest

FACET_GAP_FRACTION = 0.08  # of the longer side of a facet
FACET_MARGIN_FRACTIONS = 0.015, 0.037  # likewise; an image is shown one cell spacing around the cells, within these
TITLE_HEIGHT_FRACTION = 0.16  # of the height of a facet
MIN_TITLE_HEIGHT_FRACTION = 0.035  # of the height of the grid, because titles do not shrink with the facets
SCALE_BAR_HEIGHT_FRACTION = 0.05  # of the longer side of the grid
PLANE_ID_LENGTH = 6


@dataclass(frozen=True)
class FacetSpec:
    """The input of `build_facet_grid`.

    Attributes
    ----------
    key
        Fingerprint of `positions`, used as their cache key.
    positions
        Cells x 2 or 3 coordinates; NaN for a cell without a position. Only x and y are used.
    sections
        The section of each cell. Each section becomes a facet.
    section_index
        The only section to include, or None for all.
    split
        Groups by which the sections are divided further. Each group starts a row of facets.
    y_down
        Whether y grows downwards, as in an image.
    orientation
        Flip and rotation by section name.
    aspect
        Width divided by height of the area that the grid should fill.
    """

    key: str
    positions: np.ndarray = field(compare=False)
    sections: Groups = field(compare=False)
    section_index: int | None = None
    split: Groups | None = field(default=None, compare=False)
    y_down: bool = False
    orientation: Orientation = field(default_factory=dict, compare=False)
    aspect: float = 1.0


def compute_grid_key(spec: FacetSpec) -> str:
    """Return the key of the grid that `spec` describes. Its first `PLANE_ID_LENGTH` characters are the plane id."""
    split = spec.split and spec.split.fingerprint
    return compute_digest(
        spec.key, spec.sections.fingerprint, spec.section_index, split, spec.y_down, spec.orientation, spec.aspect
    )


def build_facet_grid(spec: FacetSpec) -> FacetGrid:
    """Arrange the facets of `spec` in rows and columns, at one scale. Recent grids are cached."""
    return _build_facet_grid(compute_grid_key(spec), spec)


@lru_cache(maxsize=4)
def align_facet_grid(source: FacetGrid, target: FacetGrid) -> FacetGrid:
    """Return the cells of `source` on the plane of `target`, or `source` itself if their facets do not correspond."""
    if source is target or [facet.title for facet in source.facets] != [facet.title for facet in target.facets]:
        return source
    points = np.stack([source.x, source.y], axis=1)
    for index, (source_facet, target_facet) in enumerate(zip(source.facets, target.facets, strict=True)):
        in_facet = source.facet_indices == index
        points[in_facet] = target_facet.to_plane(source_facet.to_section(points[in_facet]))
    x, y = np.ascontiguousarray(points.T)
    left, right, bottom, top = target.viewport
    if not (left < np.median(x) < right and bottom < np.median(y) < top):
        return source  # equal section names, but different coordinate systems
    return replace(
        target,
        key=compute_digest(source.key, target.key),
        cell_indices=source.cell_indices,
        facet_indices=source.facet_indices,
        x=x,
        y=y,
        cell_spacing=source.cell_spacing,
    )


@lru_cache(maxsize=12)
def _build_facet_grid(key: str, spec: FacetSpec) -> FacetGrid:
    facet_cells, split_codes, section_indices = _partition_cells(spec)
    n_facets, titles = len(facet_cells), _build_titles(spec, split_codes, section_indices)
    rotations = [_build_rotation(spec, section_index) for section_index in section_indices]
    facet_points = [_rotate_cells(spec, cells, matrix) for cells, matrix in zip(facet_cells, rotations, strict=True)]
    minima = np.array([[axis.min() for axis in points.T] for points in facet_points])
    maxima = np.array([[axis.max() for axis in points.T] for points in facet_points])
    if len(set(section_indices)) == 1:  # groups of one section share its bounding box, so they stay comparable
        minima[:], maxima[:] = minima.min(axis=0), maxima.max(axis=0)

    facet_size = (maxima - minima).max(axis=0)
    facet_size = np.maximum(facet_size, 0.05 * facet_size.max() or 1.0)
    stride = facet_size + facet_size.max() * FACET_GAP_FRACTION + [0, facet_size[1] * TITLE_HEIGHT_FRACTION]
    centres = _assign_grid_positions(split_codes, stride, spec.aspect) * stride * [1, -1]
    translations = centres - (minima + maxima) / 2
    for points, translation in zip(facet_points, translations, strict=True):
        points += translation
    cell_counts = [len(cells) for cells in facet_cells]
    order = np.random.default_rng(0).permutation(sum(cell_counts))
    x, y = (np.concatenate([points[:, axis].astype(np.float32) for points in facet_points])[order] for axis in (0, 1))
    cell_spacing = _estimate_cell_spacing(x, y, facet_size.prod() * n_facets)

    facets, margin = [], np.clip(cell_spacing, *np.multiply(FACET_MARGIN_FRACTIONS, facet_size.max()))
    for index, (minimum, maximum, translation) in enumerate(zip(minima, maxima, translations, strict=True)):
        title_position = centres[index, 0], centres[index, 1] + (maximum - minimum)[1] / 2
        (left, bottom), (right, top) = minimum + translation - margin, maximum + translation + margin
        bounds = (left, right, bottom, top) if n_facets > 1 else None
        facets.append(
            Facet(titles[index], section_indices[index], rotations[index], translation, title_position, bounds)
        )
    return FacetGrid(
        key=key,
        plane_id=key[:PLANE_ID_LENGTH],
        cell_indices=np.concatenate(facet_cells).astype(np.int32)[order],
        facet_indices=np.repeat(np.arange(n_facets, dtype=np.uint16), cell_counts)[order],
        x=x,
        y=y,
        facets=tuple(facets),
        viewport=_compute_viewport(centres, facet_size),
        cell_spacing=cell_spacing,
    )


def _partition_cells(spec: FacetSpec) -> tuple[list[np.ndarray], np.ndarray, list[int]]:
    """Return the cell indices, the split group and the section index of each non-empty facet."""
    split = spec.split or Groups.from_single_group(len(spec.positions), "")
    has_position = np.isfinite(spec.positions[:, 0] + spec.positions[:, 1])
    is_visible = has_position & (spec.sections.codes >= 0) & (split.codes >= 0)
    if spec.section_index is not None:
        is_visible &= spec.sections.codes == spec.section_index
    if not is_visible.any():
        raise NichelensError("None of these cells has a position.")
    cell_indices = np.flatnonzero(is_visible)
    facet_codes = split.codes[cell_indices].astype(np.int64) * len(spec.sections) + spec.sections.codes[cell_indices]
    facet_codes = facet_codes.astype(np.min_scalar_type(facet_codes.max()))  # up to 16 bits get a radix sort
    order = np.argsort(facet_codes, kind="stable")
    facet_cells = np.split(cell_indices[order], np.flatnonzero(np.diff(facet_codes[order])) + 1)
    first_cells = [cells[0] for cells in facet_cells]
    return facet_cells, split.codes[first_cells], spec.sections.codes[first_cells].tolist()


def _build_titles(spec: FacetSpec, split_codes: np.ndarray, section_indices: list[int]) -> list[str]:
    """Return "group · section" for each facet, without a group name that the section name already contains."""
    titles, has_several_sections = [], len(set(section_indices)) > 1
    for split_code, section_index in zip(split_codes, section_indices, strict=True):
        group = spec.split.names[split_code] if spec.split else ""
        section = spec.sections.names[section_index] if has_several_sections else ""
        titles.append(section if group.casefold() in section.casefold() else " · ".join(filter(None, (group, section))))
    return titles


def _build_rotation(spec: FacetSpec, section_index: int) -> np.ndarray:
    """Return the matrix that first mirrors a section and then rotates it clockwise."""
    orientation = spec.orientation.get(spec.sections.names[section_index], SectionOrientation())
    reflection = np.diag([-1.0 if orientation.is_flipped else 1.0, -1.0 if spec.y_down else 1.0])
    angle = math.radians(orientation.rotation_degrees)
    return reflection @ np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def _rotate_cells(spec: FacetSpec, cells: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """Return n x 2 rotated positions with contiguous columns. A matrix product is slower at this shape."""
    x, y = (spec.positions[:, axis][cells] for axis in (0, 1))
    return (rotation[0, :, None] * x + rotation[1, :, None] * y).T


def _assign_grid_positions(split_codes: np.ndarray, stride: np.ndarray, aspect: float) -> np.ndarray:
    """Return the column and row of each facet in the grid that makes them largest.

    Each split group starts a new row, unless every group has a single facet.
    """
    group_sizes = np.unique(split_codes, return_counts=True)[1]
    if group_sizes.max() == 1:
        group_sizes = np.array([len(split_codes)])

    def compute_required_height(n_columns: int) -> float:
        return max(n_columns * stride[0] / aspect, np.ceil(group_sizes / n_columns).sum() * stride[1])

    n_columns = min(range(1, group_sizes.max() + 1), key=compute_required_height)
    first_rows = np.cumsum([0, *np.ceil(group_sizes / n_columns)])
    return np.array(
        [
            (index % n_columns, first_row + index // n_columns)
            for group_size, first_row in zip(group_sizes, first_rows, strict=False)
            for index in range(group_size)
        ]
    )


def _compute_viewport(centres: np.ndarray, facet_size: np.ndarray) -> Viewport:
    half_size = facet_size * 0.52  # with a margin, so that no cell at an edge is clipped
    (left, bottom), (right, top) = centres.min(axis=0) - half_size, centres.max(axis=0) + half_size
    scale_bar_height = SCALE_BAR_HEIGHT_FRACTION * max(top - bottom, right - left)
    title_height = max(facet_size[1] * TITLE_HEIGHT_FRACTION, (top - bottom) * MIN_TITLE_HEIGHT_FRACTION)
    return left, right, bottom - scale_bar_height, top + (title_height if len(centres) > 1 else 0)


def _estimate_cell_spacing(x: np.ndarray, y: np.ndarray, area: float) -> float:
    """Estimate the spacing from the median cell count in a cell's bin of a coarse grid, which ignores empty space."""
    bin_width = 4 * math.sqrt(area / len(x))
    columns, rows = (((axis - axis.min()) / bin_width).astype(np.int64) for axis in (x, y))
    bin_indices = columns * (rows.max() + 1) + rows
    return bin_width / math.sqrt(np.median(np.bincount(bin_indices)[bin_indices[:100_000]]))
