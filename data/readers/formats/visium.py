"""Reader for Space Ranger output: Visium spots, Visium HD bins and segmented Visium HD cells."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import batched, chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from nichelens.data.readers.common.files import (
    normalize_file_name,
    open_bytes,
    open_text,
    read_json_object,
    translate_parse_errors,
)
from nichelens.data.readers.common.headers import require_column
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.common.raw_dataset import PositionScale, RawDataset
from nichelens.data.readers.formats.tenx import read_tenx
from nichelens.data.readers.tables.cell_tables import join_by_cell_ids
from nichelens.data.readers.tables.table_reader import read_table

X_COLUMN = "pxl_col_in_fullres"
Y_COLUMN = "pxl_row_in_fullres"
POSITION_HEADER = ("barcode", "in_tissue", "array_row", "array_col", Y_COLUMN, X_COLUMN)
FEATURES_PER_BATCH = 10_000


class _FeatureCollection(msgspec.Struct):
    features: list[msgspec.Raw] = msgspec.field(name="features")


def read_visium(files: dict[str, Path], options: ImportOptions) -> RawDataset:
    """Read a 10x matrix with coordinates from the `files` "cells" (spot positions) or "outlines" (GeoJSON).

    The optional file "scale" supplies the pixel size.
    """
    dataset = read_tenx(files, options)
    scale_factors = read_json_object(files["scale"]) if "scale" in files else {}
    um_per_pixel = scale_factors.get("microns_per_pixel")
    scale = PositionScale(float(um_per_pixel), "according to the scale factors") if um_per_pixel else PositionScale()
    if "outlines" in files:
        table = read_cell_centroids(files["outlines"], "".join(dataset.cell_ids[:1]).rpartition("-")[2])
        dataset = replace(dataset, format_name="Visium HD, segmented")
    else:
        table = read_spot_table(files["cells"])
        if bin_match := re.match(r"s_0*(\d+)um_", "".join(dataset.cell_ids[:1])):
            dataset = replace(dataset, format_name=f"Visium HD, {bin_match[1]} µm bins", observation_type="bins")
        else:
            dataset = replace(dataset, format_name="Visium", observation_type="spots")
    barcodes = table.pop(require_column(table, "barcode"))
    dataset = join_by_cell_ids(dataset, table, barcodes, allow_extra_rows=True)
    return dataset.with_positions(X_COLUMN, Y_COLUMN, scale, y_down=True)


def read_spot_table(path: Path) -> pd.DataFrame:
    """Read `tissue_positions`, adding the header that files from before Space Ranger 2 lack."""
    if normalize_file_name(path.name).endswith(".csv"):
        with translate_parse_errors(path.name, "a table of spots"), open_text(path) as file:
            if "barcode" not in (first_line := file.readline()).lower():
                return read_table(f"{','.join(POSITION_HEADER)}\n{first_line}{file.read()}".encode(), path.name)
    return read_table(path, expected=POSITION_HEADER)


def read_cell_centroids(path: Path, barcode_suffix: str = "1") -> pd.DataFrame:
    """Read the barcodes and the centroids of GeoJSON cell outlines."""
    import shapely

    barcodes, centroids = [], [np.zeros((0, 2))]
    for batch_barcodes, geometries in iter_cell_geometries(path, barcode_suffix):
        barcodes += batch_barcodes
        centroids.append(shapely.bounds(shapely.centroid(geometries))[:, :2])
    x, y = np.concatenate(centroids).T
    table = pd.DataFrame({"barcode": barcodes, X_COLUMN: x, Y_COLUMN: y})
    table.attrs["name"] = path.name
    return table


def iter_cell_geometries(path: Path, barcode_suffix: str = "1") -> Iterator[tuple[list[str], np.ndarray]]:
    """Yield batches of GeoJSON outlines as shapely geometries, with their ids formatted like the matrix's barcodes."""
    with translate_parse_errors(path.name, "cell outlines"):
        with open_bytes(path) as file:
            content = file.read().removeprefix(codecs.BOM_UTF8)
        # The features stay text until they are needed, because as Python objects they take ten times the memory.
        for batch in batched(
            msgspec.json.decode(content, type=_FeatureCollection).features, FEATURES_PER_BATCH, strict=False
        ):
            features = list(map(msgspec.json.decode, batch))
            ids = (feature["properties"]["cell_id"] for feature in features)
            barcodes = [
                cell_id if str(cell_id).startswith("cellid_") else f"cellid_{int(cell_id):09d}-{barcode_suffix}"
                for cell_id in ids
            ]
            yield barcodes, _build_geometries([feature["geometry"] for feature in features])


def _build_geometries(geometries: list[dict[str, Any]]) -> np.ndarray:
    import shapely

    if any(geometry["type"] != "Polygon" or len(geometry["coordinates"]) != 1 for geometry in geometries):
        return np.array(list(map(shapely.geometry.shape, geometries)), object)
    # Space Ranger writes single rings, which are several times faster to build together.
    rings = [geometry["coordinates"][0] for geometry in geometries]
    ring_indices = np.repeat(np.arange(len(rings)), list(map(len, rings)))
    return shapely.polygons(shapely.linearrings(np.array(list(chain(*rings)), np.float64), indices=ring_indices))
