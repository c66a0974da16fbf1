"""Where the fields of view of a CosMx run lie, and in which direction their images' axes point.

Exports differ in both, and their positions file is often shifted against their cells. The frames are therefore derived
from a table that has local and global coordinates. These three conventions are known:

| Export | global x | global y | image row |
|---|---|---|---|
| early public data | origin + local | origin + local | height - local y |
| AtoMx 1.3.2 and later | origin + local | origin - local | local y |
| some exports of 2023 | origin - local | origin + local | local y |
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from nichelens.data.imaging.affine import build_affine
from nichelens.data.readers.imaging.table_streams import (
    Batch,
    Column,
    iter_table_batches,
    read_table_columns,
    to_numbers,
    to_points,
)
from nichelens.data.runtime.errors import NichelensError

FIELD_COLUMN = Column(("fov",))
COORDINATE_COLUMNS = {
    "field": FIELD_COLUMN,
    "x": Column(("CenterX_global_px", "x_global_px")),
    "y": Column(("CenterY_global_px", "y_global_px")),
    "local_x": Column(("CenterX_local_px", "x_local_px")),
    "local_y": Column(("CenterY_local_px", "y_local_px")),
}
POSITION_COLUMNS = {
    "field": FIELD_COLUMN,
    "x": Column(("x_global_px", "x_global_mm", "X_mm")),
    "y": Column(("y_global_px", "y_global_mm", "Y_mm")),
    "x_px": Column(("x_global_px",), is_required=False),
}
SAMPLED_ROWS_PER_BATCH = 512
MAX_ORIGIN_ERROR_PX = 2  # the median disagreement of the rows of a field about its origin
MAX_POSITION_ERROR_PX = 16  # of an origin that the positions file predicts, which may be rounded to 1 µm


@dataclass(frozen=True, eq=False)
class FieldFrames:
    """The relation `global = origin + signs * local` of each field of view.

    Attributes
    ----------
    origins
        The columns x and y, by field number.
    local_extent
        The largest local x and y that were seen.
    """

    origins: pd.DataFrame
    signs: np.ndarray
    local_extent: np.ndarray

    def get_origins(self, fields: np.ndarray) -> np.ndarray:
        """Return the n x 2 origins of `fields`, with NaN for unknown ones."""
        return self.origins.reindex(fields).to_numpy()

    def build_image_transform(self, field: int, height: int) -> np.ndarray:
        """Return the transform from the pixels of a field's image to global coordinates."""
        to_local = build_affine((1, -1), (0, height)) if (self.signs > 0).all() else np.eye(3)
        return build_affine(tuple(self.signs), tuple(self.origins.loc[field])) @ to_local


def read_field_frames(
    path: Path, positions_path: Path | None = None, fields: Collection[int] | None = None
) -> FieldFrames:
    """Derive the frames from the table at `path`.

    Parameters
    ----------
    positions_path
        The positions file, which places the fields that have no row in the table.
    fields
        If given, the table is read only until these fields are placed.
    """
    samples: list[pd.DataFrame] = []
    for batch in iter_table_batches(path, COORDINATE_COLUMNS):
        samples.append(_sample_rows(batch))
        if fields is not None and len(samples).bit_count() == 1 and any(len(sample) for sample in samples):
            frames = _add_listed_fields(_fit_frames(pd.concat(samples), path), positions_path)
            if frames.origins.index.isin(fields).sum() == len(fields):
                return frames
    if not any(len(sample) for sample in samples):
        raise NichelensError(f"{path.name} has no rows with coordinates.")
    return _add_listed_fields(_fit_frames(pd.concat(samples), path), positions_path)


def _sample_rows(batch: Batch) -> pd.DataFrame:
    table = pd.DataFrame({key: to_numbers(values) for key, values in batch.items()}).dropna()
    is_sampled = np.arange(len(table)) % max(1, len(table) // SAMPLED_ROWS_PER_BATCH) == 0
    return table[is_sampled | ~table["field"].duplicated()]


def _fit_frames(rows: pd.DataFrame, path: Path) -> FieldFrames:
    fields = rows["field"].to_numpy(np.int64)
    local, global_ = rows[["local_x", "local_y"]].to_numpy(), rows[["x", "y"]].to_numpy()

    def measure_error(origins: np.ndarray) -> np.ndarray:
        return np.abs(origins - pd.DataFrame(origins).groupby(fields).transform("median").to_numpy())

    signs = np.where(measure_error(global_ - local).sum(axis=0) <= measure_error(global_ + local).sum(axis=0), 1, -1)
    if np.median(measure_error(origins := global_ - signs * local), axis=0).max() > MAX_ORIGIN_ERROR_PX:
        raise NichelensError(
            f"The global coordinates in {path.name} are not its local ones plus an offset for each field of view. Use "
            "the table as it was exported."
        )
    return FieldFrames(pd.DataFrame(origins, columns=["x", "y"]).groupby(fields).median(), signs, local.max(axis=0))


def _add_listed_fields(frames: FieldFrames, positions_path: Path | None) -> FieldFrames:
    """Add the fields of the positions file, calibrating its unit, axes and offset on the fields that are placed."""
    if positions_path is None:
        return frames
    table = read_table_columns(positions_path, POSITION_COLUMNS)
    listed = pd.DataFrame(to_points(table), to_numbers(table["field"]), ["x", "y"]).dropna()
    is_placed = listed.index.isin(frames.origins.index)
    # A file of several slides repeats the field numbers.
    if not listed.index.is_unique or is_placed.all() or not is_placed.any():
        return frames
    positions, origins = (
        listed.to_numpy() - listed[is_placed].mean().to_numpy(),
        frames.get_origins(listed.index[is_placed]),
    )
    mean_origin = origins.mean(axis=0)
    # Along a direction in which the placed fields do not differ, pixels are taken as they are. Millimetres cannot be.
    prior = np.eye(2) if "x_px" in table else np.zeros((2, 2))
    inverse = np.linalg.pinv(positions[is_placed], rtol=0.01)
    predicted = mean_origin + positions @ (prior + inverse @ (origins - mean_origin - positions[is_placed] @ prior))
    if np.abs(predicted[is_placed] - origins).max() > MAX_POSITION_ERROR_PX:
        return frames
    is_determined = np.isclose(positions @ inverse @ positions[is_placed], positions, atol=0.002).all(axis=1)
    is_added = ~is_placed & (is_determined | ("x_px" in table))
    added = pd.DataFrame(predicted[is_added], listed.index[is_added].astype(np.int64), ["x", "y"])
    return replace(frames, origins=pd.concat([frames.origins, added]))


def read_prototype_frames(positions_path: Path) -> FieldFrames:
    """Return the frames of the prototype's data, whose positions file lists the origins themselves."""
    table = read_table_columns(positions_path, POSITION_COLUMNS | {"x_px": Column(("x_global_px",))})
    origins = pd.DataFrame(to_points(table), to_numbers(table["field"]), ["x", "y"]).dropna()
    return FieldFrames(origins[~origins.index.duplicated()], np.ones(2, int), np.zeros(2))
