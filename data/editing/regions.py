"""Proposals that create, change, rename and delete the named regions of a dataset."""

from collections.abc import Mapping

import numpy as np
import shapely

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.regions import Outlines, merge_polygons, read_region, split_polygons, write_region
from nichelens.data.editing.labelling import validate_name
from nichelens.data.editing.transactions import Proposal
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count

MAX_REGIONS = 100  # per dataset; a pin lists all of them
MAX_NAME_LENGTH = 80
DRAWN_SOURCE = "Outlines were drawn on the map."
ERASED_SOURCE = "Parts were erased on the map."


def propose_replacing_region(dataset: Dataset, name: str, outlines: Outlines, source: str) -> Proposal:
    """Propose that the region `name`, which may exist, consists of `outlines`. `source` says how they were made."""
    name = _validate_name(name)
    warnings = [f"This replaces the region {name!r}."] if name in dataset.manifest.regions else []
    summary = f"Saved the region {name!r}, with {format_count(sum(map(len, outlines.values())), 'object')}."
    return Proposal(_with_versions(dataset, {name: write_region(dataset, outlines, source)}), summary, warnings)


def propose_adding_outlines(dataset: Dataset, outlines_by_name: Mapping[str, Outlines], source: str) -> Proposal:
    """Propose to add outlines to regions, which are created if necessary. Overlapping outlines of a region merge."""
    versions, polygon_count = {}, 0
    for requested_name, new_outlines in outlines_by_name.items():
        name, outlines, full_source = _validate_name(requested_name), dict(new_outlines), source
        if name in dataset.manifest.regions:
            region = read_region(dataset.unfiltered, name)
            for plane_name, polygons in region.outlines.items():
                has_new_polygons = plane_name in new_outlines
                outlines[plane_name] = (
                    merge_polygons(np.append(polygons, new_outlines[plane_name])) if has_new_polygons else polygons
                )
            full_source = _append_source(region.source, source)
        versions[name] = write_region(dataset, outlines, full_source)
        polygon_count += sum(map(len, new_outlines.values()))
    summary = f"Added {format_count(polygon_count, 'outline')} to {format_choices(versions)}."
    return Proposal(_with_versions(dataset, versions), summary)


def propose_erasing_outlines(dataset: Dataset, name: str, erased_outlines: Outlines) -> Proposal:
    """Propose to subtract `erased_outlines` from the region `name`, which can cut holes or remove objects."""
    region = read_region(dataset.unfiltered, name)
    outlines, is_changed = dict(region.outlines), False
    for plane_name in erased_outlines.keys() & outlines.keys():
        polygons, erased_area = outlines[plane_name], shapely.union_all(erased_outlines[plane_name])
        is_hit = shapely.intersects(polygons, erased_area)
        remainders = split_polygons(shapely.difference(polygons[is_hit], erased_area))
        outlines[plane_name], is_changed = np.append(polygons[~is_hit], remainders), is_changed or is_hit.any()
    if not is_changed:
        raise NichelensError(f"The outline does not touch the region {name!r}, so nothing was erased.")
    version = write_region(dataset, outlines, _append_source(region.source, ERASED_SOURCE))
    return Proposal(_with_versions(dataset, {name: version}), f"Erased a part of the region {name!r}.")


def propose_renaming_region(dataset: Dataset, name: str, new_name: str) -> Proposal:
    """Propose to give the region `name` an unused name."""
    read_region(dataset, name)
    if (new_name := _validate_name(new_name)) != name and new_name in dataset.manifest.regions:
        raise NichelensError(f"{dataset.name} already has a region {new_name!r}. Choose another name.")
    regions = {new_name if key == name else key: version for key, version in dataset.manifest.regions.items()}
    return Proposal(dataset.with_manifest(regions=regions), f"Renamed the region {name!r} to {new_name!r}.")


def propose_deleting_region(dataset: Dataset, name: str) -> Proposal:
    """Propose to remove the region `name` from the manifest. Its file stays, for an undo and for pins."""
    if name not in dataset.manifest.regions:  # a region whose file is corrupt can be deleted
        read_region(dataset, name)
    regions = {key: version for key, version in dataset.manifest.regions.items() if key != name}
    return Proposal(dataset.with_manifest(regions=regions), f"Deleted the region {name!r}.")


def _with_versions(dataset: Dataset, versions: dict[str, str]) -> Dataset:
    if len(regions := {**dataset.manifest.regions, **versions}) > MAX_REGIONS:
        raise NichelensError(
            f"A dataset can have {MAX_REGIONS} regions, and this would make {len(regions):,}. Delete some, or give "
            "the outlines one common name."
        )
    return dataset.with_manifest(regions=regions)


def _validate_name(name: str) -> str:
    return validate_name(name, "region", MAX_NAME_LENGTH)


def _append_source(source: str, sentence: str) -> str:
    return source if sentence in source else f"{source} {sentence}"
