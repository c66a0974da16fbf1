"""Read the outlines of regions from GeoJSON, as QuPath, Xenium Explorer and shapely write it."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import shapely

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.regions import (
    Outlines,
    get_plane_name,
    get_region_planes,
    locate_points,
    merge_polygons,
    scale_polygons,
)
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, format_number

MAX_FILE_BYTES = 100_000_000
MAX_VERTICES = 2_000_000
MAX_COORDINATE = 1e12
SECTION_KEY, SCALE_KEY = "section", "nichelens_scale"  # the properties that an exported feature has besides QuPath's
QUPATH_KEYS = {"objectType", "object_type", "isLocked"}  # a feature with one of these has pixel coordinates
DETECTION_TYPES = ("cell", "detection", "tile")
# Outlines miss the tissue if less than this fraction of their area is within the bounding box of the cells, after
# that box was enlarged by BOX_MARGIN of its size on each side.
MIN_OVERLAP_FRACTION, BOX_MARGIN = 0.6, 0.25
SCALE_HINT = "A pixel of a Xenium morphology image is 0.2125 µm."


@dataclass(frozen=True)
class ImportedOutlines:
    """The outlines of each region in a file, a sentence on their source, and notes for the user."""

    outlines_by_name: dict[str, Outlines]
    source: str
    notes: list[str]


def parse_geojson(content: bytes, file_name: str) -> Any:
    """Return the JSON value in the file `file_name`, which may have any Unicode encoding."""
    if len(content) > MAX_FILE_BYTES:
        raise NichelensError(f"{file_name} is larger than the limit of {MAX_FILE_BYTES // 10**6} MB for GeoJSON.")
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise NichelensError(f"{file_name} is not a GeoJSON file: {error}.") from None


def read_geojson_file(path: Path) -> Any:
    """Return the JSON value in a file, of which no more than the limit is read."""
    with path.open("rb") as file:
        return parse_geojson(file.read(MAX_FILE_BYTES + 1), path.name)


def read_outlines(
    dataset: Dataset,
    document: Any,
    file_name: str,
    *,
    name: str | None = None,
    section: str | None = None,
    scale: float | None = None,
) -> ImportedOutlines:
    """Convert GeoJSON to outlines on the dataset's tissue.

    Parameters
    ----------
    document
        A feature collection, a feature, a geometry, or a list of these.
    file_name
        The name of the file. Its stem is the default of a region's name, and of the section if it names one.
    name
        One name for all outlines. By default each has that of its classification, else its own.
    section
        The section of the outlines that do not have a `section` property.
    scale
        The size of one unit of the file, in the unit of the dataset's positions. The default is 1, except that
        QuPath's pixels need a scale if the positions are in µm.
    """
    if scale is not None and not 0 < scale < math.inf:
        raise NichelensError(f"The scale must be a positive number, not {scale}.")
    stem, skipped_counts, vertex_count = PurePath(file_name).stem, Counter[str](), 0
    grouped_polygons: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
    geometries = list(_iter_geometries(document, {}, file_name))
    # A file of several sections is never moved into one, so its sections must exist.
    named_sections = {str(properties[SECTION_KEY]) for _, properties in geometries if properties.get(SECTION_KEY)}
    for section_name in named_sections if len(named_sections) > 1 else ():
        get_plane_name(dataset.unfiltered, section_name)
    for geometry, properties in geometries:
        if (properties.get("objectType") or properties.get("object_type")) in DETECTION_TYPES:
            skipped_counts["detection"] += 1
        elif not len(polygons := _build_polygons(geometry, file_name)):
            skipped_counts["shape without an area"] += 1
        elif (vertex_count := vertex_count + shapely.get_num_coordinates(polygons).sum()) > MAX_VERTICES:
            raise NichelensError(f"{file_name} has more than the limit of {MAX_VERTICES:,} vertices. Simplify it.")
        else:
            plane_name = _find_plane_name(dataset, properties, section, file_name)
            factor = scale or _get_default_scale(dataset, properties, file_name)
            grouped_polygons[name or _get_name(properties) or stem, plane_name].append(scale_polygons(polygons, factor))
    notes = [f"Skipped, as a {kind}: {format_count(count, 'feature')}." for kind, count in skipped_counts.items()]
    if not grouped_polygons:
        raise NichelensError(" ".join([f"{file_name} has no polygon that outlines a region.", *notes]))
    outlines_by_name: dict[str, Outlines] = defaultdict(dict)
    for (region_name, plane_name), arrays in grouped_polygons.items():
        polygons = np.concatenate(arrays)
        if invalid_count := int((~shapely.is_valid(polygons)).sum()):
            notes.append(f"Repaired {format_count(invalid_count, 'self-intersecting outline')} of {region_name!r}.")
        outlines_by_name[region_name][plane_name] = merge_polygons(polygons)
    notes.append(f"The outlines contain {format_count(count_outlined_cells(dataset, outlines_by_name), 'cell')}.")
    return ImportedOutlines(dict(outlines_by_name), f"Outlines were imported from {file_name}.", notes)


def count_outlined_cells(dataset: Dataset, outlines_by_name: Mapping[str, Outlines]) -> int:
    """Return the number of cells within any outline. Raise NichelensError if the outlines miss a plane's tissue."""
    planes, positions = get_region_planes(dataset.unfiltered), dataset.unfiltered.layout("measured").positions
    cell_count = 0
    for plane_name, cell_indices in zip(planes.names, planes.iter_members(), strict=True):
        arrays = [outlines[plane_name] for outlines in outlines_by_name.values() if plane_name in outlines]
        if not arrays:
            continue
        points = positions[cell_indices, :2][np.isfinite(positions[cell_indices, 0])]
        if not len(points):
            raise NichelensError(f"No cell of the section {plane_name!r} has a position.")
        inside_count = int(np.any([locate_points(polygons, points) >= 0 for polygons in arrays], axis=0).sum())
        polygons, low, high = np.concatenate(arrays), points.min(axis=0), points.max(axis=0)
        box = shapely.box(*(low - BOX_MARGIN * (high - low)), *(high + BOX_MARGIN * (high - low)))
        overlap_area = shapely.area(shapely.intersection(polygons, box)).sum()
        if not inside_count or overlap_area < MIN_OVERLAP_FRACTION * shapely.area(polygons).sum():
            section_text = f" of the section {plane_name!r}" if len(planes) > 1 else ""
            raise NichelensError(
                f"The outlines miss the tissue{section_text}: they span {_format_box(shapely.total_bounds(polygons))}, "
                f"and its cells {_format_box(np.append(low, high))}. Check the scale and the section. {SCALE_HINT}"
            )
        cell_count += inside_count
    return cell_count


def _format_box(bounds: np.ndarray) -> str:
    left, bottom, right, top = map(format_number, bounds)
    return f"x {left} to {right}, y {bottom} to {top}"


def _iter_geometries(node: Any, properties: dict[str, Any], file_name: str) -> Iterator[tuple[dict, dict[str, Any]]]:
    """Yield each geometry below `node`, with the properties of its feature."""
    match getattr(node, "__geo_interface__", node):
        case None:  # a feature may have no geometry
            return
        case list(children) | {"features": list(children)} | {"geometries": list(children)}:
            for child in children:
                yield from _iter_geometries(child, properties, file_name)
        case {"geometry": geometry} as feature:
            own_properties = feature.get("properties")
            yield from _iter_geometries(geometry, own_properties if isinstance(own_properties, dict) else {}, file_name)
        case {"type": str(), "coordinates": _} as geometry:
            yield geometry, properties
        case _:
            raise NichelensError(f"{file_name} is not GeoJSON: {str(node)[:60]!r} is neither a feature nor a geometry.")


def _build_polygons(geometry: dict[str, Any], file_name: str) -> np.ndarray:
    """Return the polygons of a geometry. Open rings are closed, and rings without an area are omitted."""
    coordinates, polygons = geometry["coordinates"], []
    try:
        for rings in {"Polygon": [coordinates], "MultiPolygon": coordinates}.get(geometry["type"], []):
            arrays = [np.array([vertex[:2] for vertex in ring], float).reshape(len(ring), 2) for ring in rings]
            if not all((np.abs(array) < MAX_COORDINATE).all() for array in arrays):
                raise ValueError
            if arrays and _has_area(arrays[0]):
                polygons.append(shapely.Polygon(arrays[0], list(filter(_has_area, arrays[1:]))))
    except TypeError, ValueError, KeyError, OverflowError:
        raise NichelensError(
            f"A {geometry['type']} in {file_name} has coordinates that are not rings of finite [x, y] pairs."
        ) from None
    return np.array(polygons, object)


def _has_area(ring: np.ndarray) -> bool:
    return len(ring) > 2 and np.linalg.matrix_rank(ring - ring[0]) == 2


def _get_name(properties: dict[str, Any]) -> str:
    match properties.get("classification"):
        case {"name": str(class_name)} | str(class_name) if class_name.strip():
            return class_name.strip()
        case {"names": [*class_names]} if class_names:  # a derived class of QuPath
            return ": ".join(map(str, class_names))
    return str(properties.get("name") or "").strip()


def _find_plane_name(dataset: Dataset, properties: dict[str, Any], section: str | None, file_name: str) -> str:
    all_cells = dataset.unfiltered
    plane_names, own_section = get_region_planes(all_cells).names, properties.get(SECTION_KEY)
    if own_section is not None and (str(own_section) in plane_names or section is None):
        return get_plane_name(all_cells, str(own_section))
    if section is not None:
        return get_plane_name(all_cells, section)
    if len(plane_names) == 1:
        return plane_names[0]
    if (stem := PurePath(file_name).stem) in plane_names:
        return stem
    raise NichelensError(
        f"{file_name} does not say which section it outlines. Choose the section among {format_choices(plane_names)}."
    )


def _get_default_scale(dataset: Dataset, properties: dict[str, Any], file_name: str) -> float:
    if isinstance(scale := properties.get(SCALE_KEY), int | float) and 0 < scale < MAX_COORDINATE:
        return scale
    if dataset.manifest.unit and QUPATH_KEYS & properties.keys():
        raise NichelensError(
            f"{file_name} has QuPath's format, whose coordinates are pixels. Give the scale, which is the size of a "
            f"pixel in µm. {SCALE_HINT}"
        )
    return 1
