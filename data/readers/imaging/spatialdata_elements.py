"""The elements of a SpatialData store (Zarr v2 or v3), and the regions of a table to which they belong."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nichelens.data.imaging.images.ome_zarr import read_group_attributes
from nichelens.data.readers.common.files import translate_parse_errors
from nichelens.data.readers.common.headers import split_tokens
from nichelens.data.readers.detection.sources import is_zarr_group, list_entries
from nichelens.data.readers.formats.spatialdata_shapes import PREFERRED_SYSTEM, parse_transformations
from nichelens.data.readers.imaging.source_files import SourceFiles
from nichelens.data.runtime.errors import NichelensError

ELEMENT_KINDS = ("images", "shapes", "labels", "points")


@dataclass(frozen=True, eq=False)
class Element:
    """One of `ELEMENT_KINDS`. `matrices` map its intrinsic coordinates to each coordinate system, by name."""

    kind: str
    path: Path
    attributes: dict[str, Any]
    matrices: dict[str, np.ndarray]

    @property
    def name(self) -> str:
        return self.path.name

    def find_transform_to(self, other: Element) -> np.ndarray | None:
        """Return the transform to the intrinsic coordinates of `other`, or None if they share no coordinate system.

        The default system comes last, because an element that was aligned in another one usually remains in it too.
        """
        systems = sorted((name for name in self.matrices if name in other.matrices), key=PREFERRED_SYSTEM.__eq__)
        if self is other:
            return np.eye(3)
        return np.linalg.inv(other.matrices[systems[0]]) @ self.matrices[systems[0]] if systems else None


def list_elements(files: SourceFiles, store: Path) -> list[Element]:
    """Return the readable elements of `store`. The others become problems."""
    elements = (
        files.read_part(f"{kind}/{path.name}", partial(_read_element, files, kind, path))
        for kind in ELEMENT_KINDS
        for path in list_entries(store / kind).values()
        if is_zarr_group(path)
    )
    return list(filter(None, elements))


def _read_element(files: SourceFiles, kind: str, path: Path) -> Element:
    files.register_store(path)
    with translate_parse_errors(f"{kind}/{path.name}", "a SpatialData element"):
        attributes = read_group_attributes(path)
        owner = attributes["multiscales"][0] if kind in ("images", "labels") else attributes
        matrices = {name: transformation.matrix for name, transformation in parse_transformations(owner).items()}
    for name, matrix in matrices.items():
        if not np.isfinite(matrix).all() or not np.linalg.det(matrix):
            raise NichelensError(f"Its transformation to {name!r} is not invertible.")
    return Element(kind, path, attributes, matrices)


def list_annotated_names(files: SourceFiles, store: Path) -> set[str]:
    """Return the names of the elements that any table of `store` annotates."""

    def read_names(path: Path) -> list[str]:
        for metadata_path in path / ".zattrs", path / "zarr.json":
            files.register_path(metadata_path)
        with translate_parse_errors(path.name, "a SpatialData table"):
            return np.atleast_1d(read_group_attributes(path).get("region") or []).tolist()

    tables = filter(is_zarr_group, list_entries(store / "tables").values())
    return {name for path in tables for name in files.read_part(f"tables/{path.name}", partial(read_names, path)) or ()}


def find_distinctive_tokens(regions: Sequence[Element]) -> dict[Element, set[str]]:
    """Return the words of each region's name that not all have, such as "s1" of "cell_circles-s1"."""
    tokens = {region: set(split_tokens(region.name)) for region in regions}
    shared_tokens = set.intersection(*tokens.values())
    return {region: region_tokens - shared_tokens for region, region_tokens in tokens.items()}


def find_owners(element: Element, tokens_by_region: dict[Element, set[str]]) -> Collection[Element]:
    """Return the regions to which `element` belongs.

    These are the regions that share a coordinate system with it, and preferably one other than the default. Merged
    samples often have only the default, and are then told apart by the affixes of their names.
    """
    if element in tokens_by_region:
        return [element]
    candidates = [region for region in tokens_by_region if region.matrices.keys() & element.matrices.keys()]
    if not candidates:
        return []
    regions_by_system = [
        regions
        for name in element.matrices
        if (regions := [region for region in candidates if name in region.matrices])
    ]
    if len(narrowest := min(regions_by_system, key=len)) < len(candidates):
        return narrowest
    tokens = set(split_tokens(element.name))
    matches = [region for region in candidates if set() < tokens_by_region[region] <= tokens]
    return [max(matches, key=lambda region: len(tokens_by_region[region]))] if matches else candidates
