"""Write a dataset's regions as GeoJSON that QuPath and `read_outlines` read."""

import math
from collections.abc import Sequence
from typing import Any

import shapely

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.regions import get_plane_name, read_region, scale_polygons
from nichelens.data.readers.geojson import SCALE_KEY, SECTION_KEY
from nichelens.data.runtime.errors import NichelensError


def build_feature_collection(
    dataset: Dataset, names: Sequence[str] = (), *, section: str | None = None, scale: float = 1
) -> dict[str, Any]:
    """Return a GeoJSON feature collection with one polygon feature per object.

    Parameters
    ----------
    names
        The regions. By default all of them.
    section
        The only section to include. By default all, since each feature names its section.
    scale
        The size of one unit of the file, such as a pixel, in the unit of the dataset's positions.
    """
    if not 0 < scale < math.inf:
        raise NichelensError(f"The scale must be a positive number, not {scale}.")
    dataset = dataset.unfiltered
    selected_plane = section and get_plane_name(dataset, section)
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(polygon),
            "properties": {
                "objectType": "annotation",
                "name": name,
                "classification": {"name": name},
                SECTION_KEY: plane_name,
                SCALE_KEY: scale,
            },
        }
        for name in names or dataset.manifest.regions
        for plane_name, polygons in read_region(dataset, name).outlines.items()
        if selected_plane in (None, plane_name)
        for polygon in shapely.orient_polygons(scale_polygons(polygons, 1 / scale))
    ]
    if not features:
        raise NichelensError(f"{dataset.name} has no outline to export{f' in {section!r}' if section else ''}.")
    return {"type": "FeatureCollection", "features": features}
