"""The query parameter with which a pin keeps the regions that it showed, whatever is edited later."""

from nichelens.dashboard.framework.url_state import UrlState
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.regions import MAX_REGIONS
from nichelens.data.runtime.hashing import is_digest
from nichelens.data.store.filesystem import path_exists

OUTLINES_PARAMETER = "outlines"  # the regions that a map of another page outlines
VERSIONS_PARAMETER = "region-versions"  # repeated; each value is "<hash of the region's table>:<name>"


def add_region_versions(url_state: UrlState, dataset: Dataset) -> UrlState:
    """Return the URL with the regions of `dataset`, if its page or tab reads them. An empty value means none."""
    if "regions" not in (url_state.page, url_state.get_text("tab")) and OUTLINES_PARAMETER not in url_state:
        return url_state
    values = [f"{version}:{name}" for name, version in dataset.manifest.regions.items()]
    return url_state.with_changes({VERSIONS_PARAMETER: values})


def apply_region_versions(dataset: Dataset, url_state: UrlState) -> Dataset:
    """Return a snapshot with the regions that the URL names, or `dataset` if it names none."""
    if VERSIONS_PARAMETER not in url_state:
        return dataset
    pairs = (value.partition(":")[::2] for value in url_state.get_texts(VERSIONS_PARAMETER)[:MAX_REGIONS])
    regions = {
        name: version
        for version, name in pairs
        if is_digest(version) and path_exists(dataset.paths.get_region_file(version))
    }
    return dataset.with_manifest(regions=regions)
