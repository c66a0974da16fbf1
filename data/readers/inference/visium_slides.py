"""Per-slide scale estimation and off-tissue spot removal for Visium data in any file format."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX, PositionScale, RawDataset
from nichelens.data.readers.common.type_conversion import to_strings
from nichelens.data.runtime.errors import format_choices
from nichelens.data.runtime.formatting import format_count, pluralize

SPOT_PITCH_UM = 100
# Distance between adjacent array rows and between adjacent array columns. Spots in a row are two columns apart.
SPOT_STEPS_UM = (SPOT_PITCH_UM * np.sqrt(3) / 2, SPOT_PITCH_UM / 2)
MAX_RESIDUAL_STEPS = 0.5  # distance of a spot from its fitted position, in units of the shorter array step
MAX_WARP = 0.03  # the same distance as a fraction of the slide's extent, to allow for non-rigid alignment
MAX_ANISOTROPY = 1.08  # ratio of the singular values of the fitted transform
MAX_SLIDES = 1000
MIN_ARRAY_SIZE = 10  # rows and columns, to distinguish a spot array from the wells of a plate
SLIDE_COLUMN = "slide"  # this column is created if the slides are detected from the row order


@dataclass(frozen=True, eq=False)
class _ArrayGrid:
    """The spots that have both array indices and coordinates.

    Attributes
    ----------
    array_um
        Nominal (row, column) positions on the array in µm, of shape (n_spots, 2).
    positions
        Coordinates in the file's unit, of shape (n_spots, 2).
    tolerance_um
        The largest allowed residual of a linear fit.
    """

    array_um: np.ndarray
    positions: np.ndarray
    tolerance_um: float

    def fit_linear_map(self, spot_indices: np.ndarray, max_warp: float = 0) -> np.ndarray | None:
        """Return the linear map from `array_um` to `positions`, or None if the spots are not from one slide."""
        array_um, positions = (
            points[spot_indices] - points[spot_indices].mean(axis=0) for points in (self.array_um, self.positions)
        )
        transform = np.linalg.lstsq(array_um, positions)[0]
        max_residual = np.linalg.norm(array_um @ transform - positions, axis=1).max()
        tolerance_um = max(self.tolerance_um, max_warp * np.ptp(array_um, axis=0).max())
        is_fitted = max_residual <= tolerance_um * np.linalg.norm(transform, 2)
        # Complex numbers make the pairs hashable. A slide has no duplicate array positions.
        return transform if is_fitted and pd.Index(array_um @ [1, 1j]).is_unique else None

    def measure_scales(self, slide_codes: np.ndarray) -> np.ndarray | None:
        """Return each slide's µm per unit, or None if any slide is not a similarity transform of the array."""
        scales = []
        for spot_indices in build_groups_from_codes(slide_codes).iter_members():
            if (transform := self.fit_linear_map(spot_indices, MAX_WARP)) is None:
                return None
            max_singular_value, min_singular_value = np.linalg.svd(transform, compute_uv=False)
            if not 0 < max_singular_value <= MAX_ANISOTROPY * min_singular_value:
                return None
            scales.append(1 / np.linalg.norm(transform[1]))  # the pitch is exact along a row
        return np.array(scales)

    def split_into_runs(self) -> np.ndarray | None:
        """Return a slide code per spot by splitting the rows into runs that each fit one array, or None."""
        slide_codes, start = np.zeros(len(self.positions), np.int32), 0
        for code in range(MAX_SLIDES):
            slide_codes[start:] = code
            length = self._measure_run(np.arange(start, len(slide_codes)))
            run_positions = pd.Index(self.array_um[slide_codes == code][:length] @ [1, 1j])
            # Different slides reuse array positions, so disjoint runs are parts of one distorted slide.
            if code and not run_positions.isin(self.array_um[slide_codes == code - 1] @ [1, 1j]).any():
                return None
            if (start := start + length) == len(slide_codes):
                return slide_codes
        return None

    def _measure_run(self, spot_indices: np.ndarray) -> int:
        """Return the length of the longest prefix of `spot_indices` that fits one array."""
        limit = 2
        while limit < len(spot_indices) and self.fit_linear_map(spot_indices[:limit]) is not None:
            limit *= 2
        lengths = range(1, min(limit, len(spot_indices)) + 1)
        return bisect_left(lengths, True, key=lambda length: self.fit_linear_map(spot_indices[:length]) is None)


def scale_visium_slides(dataset: RawDataset) -> RawDataset:
    """Mark a dataset with Visium array indices as spots or bins, and estimate its scale if that is unknown.

    Each slide gets a separate scale, because concatenated slides usually have images of different resolutions.
    """
    positions = dataset.positions
    if positions is None or (index_columns := _find_index_columns(dataset.columns)) is None:
        return dataset
    # Visium HD barcodes contain the bin size.
    hd_match = re.search(r"(?:^|\W|_)s_(\d+)um_", dataset.cell_ids[0])
    pitch_um = int(hd_match[1]) if hd_match else SPOT_PITCH_UM
    steps_um = (pitch_um, pitch_um) if hd_match else SPOT_STEPS_UM
    dataset = replace(dataset, y_down=True, observation_type="bins" if hd_match else "spots")
    indices = [pd.to_numeric(dataset.columns[name], errors="coerce").astype(float) for name in index_columns]
    array_um, positions = np.column_stack(indices) * steps_um, positions[:, :2]
    is_valid = np.isfinite(array_um).all(axis=1) & np.isfinite(positions).all(axis=1)
    if dataset.position_scale.um_per_unit is not None or not is_valid.any():
        return dataset

    grid = _ArrayGrid(array_um[is_valid], positions[is_valid], MAX_RESIDUAL_STEPS * min(steps_um))
    evidence = f"computed from the {pitch_um} µm between {dataset.observation_type}"
    for slide_column, slide_codes in _propose_slides(grid, dataset.columns[is_valid]):
        if (scales := grid.measure_scales(slide_codes)) is None:
            continue
        if len(scales) == 1:
            return replace(dataset, position_scale=PositionScale(float(scales[0]), evidence))
        # A spot without array indices is assigned to the slide of the preceding spot.
        slide_codes = slide_codes[np.maximum(np.cumsum(is_valid) - 1, 0)]
        if slide_column is None:
            dataset = _add_slide_column(dataset, slide_codes)
        return replace(dataset, position_scale=PositionScale(float(np.median(scales)), evidence, scales[slide_codes]))
    return dataset.with_notes(
        f"{WARNING_PREFIX}the coordinates do not match the array indices {format_choices(index_columns)}, so the "
        "scale cannot be computed."
    )


def _find_index_columns(columns: pd.DataFrame) -> tuple[str, str] | None:
    """Return the names of the array row and column indices, or None if there are none.

    Seurat and spatialLIBD call them `row` and `col`. These are accepted only if they form a hexagonal lattice.
    """
    if (row := find_column(columns, "array_row")) and (column := find_column(columns, "array_col")):
        return row, column
    if not ((row := find_column(columns, "row")) and (column := find_column(columns, "col"))):
        return None
    indices = columns[[row, column]].select_dtypes("number")
    parities = indices.dropna() % 2
    is_lattice = indices.shape[1] == 2 and set(parities.drop_duplicates().itertuples(False, None)) == {(0, 0), (1, 1)}
    return (row, column) if is_lattice and indices.nunique().min() >= MIN_ARRAY_SIZE else None


def _propose_slides(grid: _ArrayGrid, columns: pd.DataFrame) -> Iterator[tuple[str | None, np.ndarray]]:
    """Yield candidate partitions into slides, coarsest first, as (column name or None, slide codes)."""
    yield None, np.zeros(len(columns), np.int32)
    run_codes = grid.split_into_runs()
    has_runs = run_codes is not None and grid.measure_scales(run_codes) is not None
    max_groups = run_codes.max() + 1 if run_codes is not None and has_runs else MAX_SLIDES
    group_counts = {name: values.nunique(dropna=False) for name, values in columns.items()}
    for name in sorted(group_counts, key=group_counts.__getitem__):
        if 1 < group_counts[name] <= max_groups:
            yield str(name), pd.factorize(columns[name], use_na_sentinel=False)[0]
    if run_codes is not None:
        yield None, run_codes


def _add_slide_column(dataset: RawDataset, slide_codes: np.ndarray) -> RawDataset:
    name = SLIDE_COLUMN
    while name in dataset.columns:
        name += "_detected"
    names = [f"slide {number}" for number in range(1, slide_codes.max() + 2)]
    columns = dataset.columns.assign(**{name: pd.Categorical.from_codes(slide_codes, names)})
    note = (
        f"{WARNING_PREFIX}the spots come from {len(names)} slides that no column identifies. "
        f"They are numbered in the new column {name!r}."
    )
    return replace(dataset, columns=columns).with_notes(note)


def drop_off_tissue_spots(dataset: RawDataset, *, keep_off_tissue: bool) -> RawDataset:
    """Remove the spots whose `in_tissue` is 0, as Space Ranger does, or only warn if `keep_off_tissue` is set."""
    if (column := find_column(dataset.columns, "in_tissue")) is None:
        return dataset
    is_off_tissue = to_strings(dataset.columns[column]).str.lower().isin(["0", "false"]).to_numpy(bool)
    if not is_off_tissue.any():
        return dataset
    summary = (
        f"{is_off_tissue.sum():,} of {format_count(len(is_off_tissue), 'spot')} "
        f"{pluralize(is_off_tissue.sum(), 'lies', 'lie')} outside the tissue ({column} is 0)"
    )
    if keep_off_tissue or is_off_tissue.all():
        return dataset.with_notes(f"{WARNING_PREFIX}{summary}. They are included in every analysis.")
    return dataset.select_cells(~is_off_tissue).with_notes(f"{summary} and were removed.")
