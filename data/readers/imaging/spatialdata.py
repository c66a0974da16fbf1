"""Images, shapes, labels and points of a SpatialData store. Source coordinates are those of its table's positions."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from nichelens.data.imaging.images.source_image import RGB_NAMES
from nichelens.data.imaging.sources import ImagePart, ImageSource, ImagingSource, SourceCells
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.formats.spatialdata_shapes import has_polygons
from nichelens.data.readers.imaging.image_files import inspect_image
from nichelens.data.readers.imaging.source_files import SourceFiles
from nichelens.data.readers.imaging.spatialdata_elements import (
    Element,
    find_distinctive_tokens,
    find_owners,
    list_annotated_names,
    list_elements,
)
from nichelens.data.readers.imaging.spatialdata_parts import (
    CELL_NAME_PATTERN,
    build_outline_source,
    build_points_source,
    get_element_transform,
    select_outline_elements,
    select_points_element,
)
from nichelens.data.readers.imaging.spatialdata_regions import Region, read_annotated_cells
from nichelens.data.runtime.errors import NichelensError, format_choices

FORMAT_NAME = "SpatialData"
BRIGHTFIELD_NAME_PATTERN = re.compile(r"(^|[\W_])(h[&n]?e|hires|lowres|full|cytassist)($|[\W_])", re.IGNORECASE)


def read_spatialdata_imaging(
    files: SourceFiles, table_path: Path | None, options: ImportOptions
) -> list[ImagingSource]:
    """Return the sources of the store `files.directory`.

    Each region that the table annotates is a source, with the elements that belong to it alone. Elements that several
    regions share, such as the image of a slide with one region per field of view, form a further source.
    """
    elements = list_elements(files, files.directory)
    regions = files.read_part("the store's elements", partial(_list_regions, files, elements, table_path, options))
    if not regions:
        return [files.build_source(FORMAT_NAME, None)]
    # The regions of other tables are other samples as often as not, so they compete for the elements.
    names = list_annotated_names(files, files.directory)
    tokens = find_distinctive_tokens([*(element for element in elements if element.name in names), *regions])
    elements_by_owners: dict[tuple[Region, ...], list[Element]] = {}
    for element in elements:
        if owners := tuple(regions[owner] for owner in find_owners(element, tokens) if owner in regions):
            elements_by_owners.setdefault(owners, []).append(element)
    sources = [
        _build_source(replace(files), owners, owned_elements, tokens[owners[0].element] if len(owners) == 1 else ())
        for owners, owned_elements in elements_by_owners.items()
    ]
    problems = [*files.problems, *sources[0].problems]
    sources[0] = replace(sources[0], problems=tuple(problems))
    table_paths = (table_path,) if table_path else ()
    return [replace(source, paths=(*table_paths, *source.paths)) for source in sources]


def _list_regions(
    files: SourceFiles, elements: Sequence[Element], table_path: Path | None, options: ImportOptions
) -> dict[Element, Region]:
    masks = {element.name: element for element in elements if element.kind in ("shapes", "labels")}
    if table_path is None:
        cells = [element for element in masks.values() if CELL_NAME_PATTERN.search(element.name)]
        cells.sort(
            key=lambda element: (element.kind != "shapes" or not has_polygons(element.path), "cell" not in element.name)
        )
        if elements and not cells:
            raise NichelensError("It has neither a table nor cell shapes, by which they could be placed.")
        return {element: Region(element, None) for element in cells[:1]}
    if not elements:
        return {}
    tables = read_annotated_cells(files.register_store(table_path), options).group_by_region()
    regions = {masks[name]: Region(masks[name], table) for name, table in tables.items() if name in masks}
    if not regions and any(element.kind in ("images", "points") for element in elements):
        raise NichelensError(
            f"The table {table_path.name!r} annotates none of its shapes or labels ({format_choices(masks)}), so "
            "nothing links them to the cells. Attach an image by itself, with an alignment matrix or landmarks."
        )
    return regions


def _build_source(
    files: SourceFiles, regions: Sequence[Region], elements: Sequence[Element], name_tokens: Collection[str]
) -> ImagingSource:
    region, is_shared = regions[0], len(regions) > 1
    slide_name = "" if is_shared else region.element.name
    elements = [
        element
        for element in elements
        if files.read_part(f"{element.kind}/{element.name}", partial(_check_placement, element, regions))
    ]
    images = [
        files.read_part(f"images/{element.name}", partial(_build_image, files, region, element, name_tokens))
        for element in _select_image_elements(elements)
    ]
    outline_elements = (
        {} if is_shared else files.read_part("the outlines", partial(select_outline_elements, region, elements)) or {}
    )
    outlines = [
        files.read_part(
            f"{element.kind}/{element.name}", partial(build_outline_source, region, element, is_nucleus=is_nucleus)
        )
        for is_nucleus, element in sorted(outline_elements.items())
    ]
    transcripts = None
    if points := select_points_element(elements):
        build_points = partial(build_points_source, region, points, has_cell_ids=not is_shared)
        transcripts = files.read_part(f"points/{points.name}", build_points)
    return files.build_source(FORMAT_NAME, partial(_read_cells, regions), images, outlines, transcripts, slide_name)


def _check_placement(element: Element, regions: Sequence[Region]) -> bool:
    """Return True, or raise NichelensError if `regions` would place `element` differently among the table's cells."""
    transforms = np.array([get_element_transform(element, region) for region in regions])
    if not np.allclose(transforms, transforms[0], atol=1e-6):
        raise NichelensError(
            f"It is shared by regions whose positions in the table are not in one coordinate system "
            f"({format_choices(region.element.name for region in regions)}). Import the table with --positions shapes."
        )
    return True


def _read_cells(regions: Sequence[Region]) -> SourceCells:
    cells = [region.read_cells() for region in regions]
    return SourceCells(
        pa.concat_arrays([part.ids for part in cells]), np.concatenate([part.positions for part in cells])
    )


def _select_image_elements(elements: Sequence[Element]) -> list[Element]:
    """Return the images without reduced copies. The instrument's own comes first."""
    images = [element for element in elements if element.kind == "images"]
    names = {element.name for element in images}
    return sorted(
        (
            element
            for element in images
            if "lowres" not in element.name or element.name.replace("lowres", "hires") not in names
        ),
        key=lambda element: not re.search("morphology|full|hires", element.name),
    )


def _build_image(files: SourceFiles, region: Region, element: Element, name_tokens: Collection[str]) -> ImageSource:
    header = inspect_image(files, element.path)
    has_unnamed_colours = header.channel_names == tuple(f"Channel {number}" for number in (1, 2, 3))
    channel_names = RGB_NAMES if has_unnamed_colours and BRIGHTFIELD_NAME_PATTERN.search(element.name) else None
    # Without the sample's name, the images of all sections share a name, and are shown together.
    words = re.split(r"[\W_]+", element.name)
    has_sample_name = name_tokens and set(name_tokens) < {word.lower() for word in words}
    name = "_".join(word for word in words if word.lower() not in name_tokens) if has_sample_name else element.name
    return ImageSource(name, (ImagePart(element.path, channel_names),), get_element_transform(element, region))
