"""Detection of coordinate columns, their length unit and the direction of their y axis."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from nichelens.data.readers.common.headers import find_column, normalize_header
from nichelens.data.readers.common.raw_dataset import PositionScale, RawDataset
from nichelens.data.readers.common.type_conversion import parse_numeric_column

# Pixel size of commercial CosMx instruments.
COSMX_PIXEL_UM = 0.120281
COSMX_GLOBAL = "CenterX_global_px", "CenterY_global_px"
XENIUM_PIXEL_UM = 0.2125  # pixel size of Xenium's morphology image
XENIUM_SCALE = PositionScale(1.0, "as in all Xenium output")
MERSCOPE_SCALE = PositionScale(1.0, "as in all MERSCOPE output")
PROSEG_SCALE = PositionScale(1.0, "assumed from ProSeg's platform presets")
# Micrometres per unit, by a regular expression for the unit's name.
UM_PER_UNIT_BY_PATTERN = {
    "um|µm|μm|microns?|micromet(er|re)s?": 1.0,
    "mm|millimet(er|re)s?": 1000.0,
    "nm|nanomet(er|re)s?": 0.001,
}
# Known (x, y) column names in order of preference. Global coordinates precede `x` and `y`, which may be local to a
# field of view.
POSITION_COLUMNS = (
    *(COSMX_GLOBAL, ("x_global_px", "y_global_px"), ("global_x", "global_y"), ("x_centroid", "y_centroid")),
    *(("center_x", "center_y"), ("centroid_x", "centroid_y"), ("pxl_col_in_fullres", "pxl_row_in_fullres")),
    *(("x_um", "y_um"), ("x_µm", "y_µm"), ("x_mm", "y_mm"), ("x_slide_mm", "y_slide_mm"), ("x", "y")),
    *(("spatial_x", "spatial_y"), ("x_coord", "y_coord"), ("x_position", "y_position"), ("x_location", "y_location")),
    *(("x_px", "y_px"), ("pos_x", "pos_y"), ("imagecol", "imagerow"), ("sdimx", "sdimy")),
    *(("spatial_0", "spatial_1"), ("spatial_1", "spatial_2")),
)
# The (x, y) column names of QuPath, inForm, CellProfiler, scikit-image, CODEX, MATLAB and ImageJ, whose y axis points
# down.
IMAGE_POSITION_COLUMNS = (
    *((f"Centroid X {unit}", f"Centroid Y {unit}") for unit in ("µm", "um", "px")),
    *(("Cell X Position", "Cell Y Position"), ("Location_Center_X", "Location_Center_Y")),
    *(("AreaShape_Center_X", "AreaShape_Center_Y"), ("centroid-1", "centroid-0"), ("x:x", "y:y")),
    *(("box_center_x", "box_center_y"), ("centroid_col", "centroid_row"), ("Centroid_1", "Centroid_2"), ("XM", "YM")),
)
POSITION_TOKEN_PATTERN = (
    "cent(roid|er|re)?|ofmass|pos(ition)?|loc(ation)?|coor(d|ds|dinate)?|cor|cell|nucleus|spatial|global|abs(olute)?"
    "|stage|wsi|c"
)
# Any other normalized name of an x column, such as "centerofmassx" or "xpositionum".
X_COLUMN_PATTERN = re.compile(
    rf"(?P<before>(?:{POSITION_TOKEN_PATTERN})*)x"
    rf"(?P<after>(?:{POSITION_TOKEN_PATTERN})*(?:{'|'.join(UM_PER_UNIT_BY_PATTERN)}|px|pix(els?)?)?)"
)


def find_position_columns(columns: Collection[str]) -> list[tuple[str, str]]:
    """Return the (x, y) pairs among `columns` that are named like coordinates, in order of preference."""
    column_by_key: dict[str, str] = {}
    for column in columns:
        column_by_key.setdefault(normalize_header(column), column)
    exact_names = set(columns)
    pattern_pairs = [
        (key, f"{match['before']}y{match['after']}")
        for key in column_by_key
        if (match := X_COLUMN_PATTERN.fullmatch(key))
    ]
    # In 3D, scikit-image numbers the axes z, y and x from 0.
    volume_pairs = [("centroid-2", "centroid-1")] if "centroid0" in column_by_key else []
    pairs = (
        [name if name in exact_names else column_by_key.get(normalize_header(name)) for name in pair]
        for pair in (*POSITION_COLUMNS, *volume_pairs, *IMAGE_POSITION_COLUMNS, *pattern_pairs)
    )
    return list(dict.fromkeys((x, y) for x, y in pairs if x and y))


def find_box_columns(columns: Collection[str]) -> list[str]:
    """Return the columns of the minimum and maximum x and then y of a bounding box, or none if any is missing."""
    names = [find_column(columns, f"{axis}{end}", f"{end}{axis}") for axis in "xy" for end in ("min", "max")]
    return list(filter(None, names)) if all(names) else []


def add_box_centres(columns: pd.DataFrame) -> pd.DataFrame:
    """Add the centres of the cells' bounding boxes (as in HALO exports) if there are no coordinate columns."""
    if find_position_columns(columns) or not (names := find_box_columns(columns)):
        return columns
    x_min, x_max, y_min, y_max = (parse_numeric_column(columns, name) for name in names)
    return columns.assign(box_center_x=(x_min + x_max) / 2, box_center_y=(y_min + y_max) / 2)


def set_positions_from_columns(dataset: RawDataset, x_column: str, y_column: str) -> RawDataset:
    """Return `dataset` with coordinates from two metadata columns, and with their inferred scale and y direction."""
    scale, y_down = infer_coordinate_convention(dataset.columns, x_column)
    note = f"Coordinates are read from the columns {x_column!r} and {y_column!r}."
    return dataset.with_positions(x_column, y_column, scale, y_down=y_down).with_notes(note)


def infer_coordinate_convention(columns: pd.DataFrame, x_column: str) -> tuple[PositionScale, bool]:
    """Return the scale of `x_column` and whether y points down, from its name and the platform's other `columns`."""
    if find_column([x_column], COSMX_GLOBAL[0], "x_global_px"):
        return infer_cosmx_scale(columns), False
    if find_column([x_column], "x_centroid") and find_column(columns, "transcript_counts", "control_probe_counts"):
        return XENIUM_SCALE, True
    if find_column([x_column], "center_x") and find_column(columns, "volume"):
        return MERSCOPE_SCALE, True
    # inForm reports positions in the unit of its other measurements, such as "Nucleus Area (square microns)".
    if find_column([x_column], "Cell X Position") and any(str(name).endswith("microns)") for name in columns):
        return PositionScale(1.0, "like inForm's other measurements"), True
    unit_token = re.split(r"[\W_]+", x_column.strip(" )]"))[-1]
    has_image_prefix = x_column.lower().startswith(("pxl", "image", "centroid-"))
    y_down = has_image_prefix or bool(find_column([x_column], *(x for x, _ in IMAGE_POSITION_COLUMNS)))
    return parse_length_unit(unit_token, f"according to the column name {x_column!r}"), y_down


def parse_length_unit(unit: str, evidence: str) -> PositionScale:
    """Return the scale for a `unit` such as "mm" or "micron", or an unknown scale for any other text."""
    for pattern, um_per_unit in UM_PER_UNIT_BY_PATTERN.items():
        if re.match(rf"({pattern})\b", unit.strip(), re.IGNORECASE):
            return PositionScale(um_per_unit, evidence)
    return PositionScale()


def infer_cosmx_scale(columns: pd.DataFrame) -> PositionScale:
    """Return the CosMx pixel size from the cell areas in pixels and µm², or else that of commercial instruments."""
    if "Area.um2" in columns and "Area" in columns:
        area_um2, area_px = parse_numeric_column(columns, "Area.um2"), parse_numeric_column(columns, "Area")
        if (has_area := (area_px > 0) & (area_um2 > 0)).any():
            pixel_um = float(np.median(np.sqrt(area_um2[has_area] / area_px[has_area])))
            return PositionScale(pixel_um, "computed from the cell areas")
    return PositionScale(COSMX_PIXEL_UM, "assumed from commercial CosMx instruments; the public lung data has 0.18")
